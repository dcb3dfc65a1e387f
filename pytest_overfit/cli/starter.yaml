# The policy of pytest-overfit. `pytest-overfit policy show` prints what applies to a test.
version: 1
# extends: ../firm/overfit.yaml

ledger: required       # a checkout without the record of earlier trials fails
require_claims: true   # a skipped claim or a run without claims fails
# families: [default, holdout]   # the only names allowed, so that a new one cannot reset the count

defaults:
  max_fwer: 0.05       # luck passes at most 5% of the time
  min_dsr: 0.5         # the winner beats the expected max Sharpe
  # The customary min_dsr: 0.95 is far stricter: at 100 independent trials it is a 0.2% gate,
  # and passes about half as many real strategies.
  # min_sharpe: 0.5
  # min_observations: 500
  # max_trials: 1000
  # max_k_eff: 50
  # max_pbo: 0.5
  # require_replay: true     # a claim must have been checked for look-ahead
  # require_turnover: true   # a claim must come with its turnover
  # cost: 0.0005             # charged on each unit of turnover
  # factors: data/factors.csv   # judge alpha over these returns, so that the market earns nothing
  # risk_free_rate: 0.0
  # benchmark_sharpe: 0.0
  # prior_trials: 0    # tried before recording began

# locked: [max_fwer, method]   # teams and extending files may only tighten these

# teams:
#   equities:
#     paths: ["tests/equities/**"]
#     max_fwer: 0.01

# waivers:
#   - claim: tests/equities/test_carry.py::test_carry
#     check: max_fwer
#     reason: paper trading only
#     approved_by: risk committee
#     expires: 2030-06-30

# lint:
#   edge-ended: error
