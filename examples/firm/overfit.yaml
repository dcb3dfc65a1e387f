version: 1
extends: floor.yaml
families: [equities, macro, allocation, momentum]
teams:
  equities:
    paths: ["tests/equities/**"]
    max_fwer: 0.01
  macro:
    paths: ["tests/macro/**"]
    min_sharpe: 0.6
  allocation:
    paths: ["allocation/**"]
    cost: 0.0005
waivers:
  - claim: tests/macro/test_timing.py::test_timing
    check: min_sharpe
    reason: held as a hedge, not for its own return
    approved_by: risk committee
    expires: 2099-12-31
