import numpy as np
import pytest

from pytest_overfit import evaluate

HISTORY = "r = add_dates(np.append(make_noise(1, -1.2), make_noise(2, 3.2)))"


def run_claim(repo, *lines):
    body = "\n    ".join(["record = strategy_trials.record", *lines])
    repo.write_tests(f"@claim\ndef test_it(strategy_trials):\n    {body}")
    result = repo.run("--overfit-report")
    result.rules = {finding["name"] for finding in result.report["findings"]}
    return result


@pytest.mark.parametrize("conversion", ["", ".to_numpy()"])
@pytest.mark.parametrize(
    ("copy", "is_censored"),
    [
        ("r.mask(r <= r.nsmallest(10).max())", True),
        ("2 * r.mask(r <= r.nsmallest(10).max(), 0)", True),
        ("r[500:]", True),
        ("r.mask(np.arange(1000) % 500 < 400, 0).mask(np.arange(1000) < 500, 0) + 0", False),
        ("r.mask(np.arange(1000) < 500, 0)", False),
    ],
    ids=["gaps", "zeros", "late start", "filter", "inactive prefix"],
)
def test_renamed_copy_with_masked_losses_is_detected(repo, copy, is_censored, conversion):
    result = run_claim(
        repo,
        HISTORY,
        f"record(r{conversion}, name='a')",
        f"record(({copy}){conversion}, name='b', selected=True)",
    )
    assert ("flattering-window" in result.rules) == is_censored
    assert result.ret == 1 or not is_censored


def test_shared_exposure_is_reported_until_factors_are_set(repo):
    lines = [
        "market = add_dates(make_noise(0, 4))",
        "market.rename('market').to_csv('market.csv')",
        "for i in range(30): record(market + 0.3 * make_noise(i + 1), params={'i': i})",
    ]
    result = run_claim(repo, *lines)
    assert (result.ret, result.rules, result.claim["measured_against"]) == (
        0,
        {"shared-exposure"},
        "cash",
    )
    repo.write_policy("defaults: {factors: market.csv}")
    result = run_claim(repo, *lines)
    assert (result.ret, result.rules, result.claim["n_trials"]) == (1, set(), 30)
    assert result.claim["loadings"] == {"market": pytest.approx(1, abs=0.05)}


@pytest.mark.parametrize(("alpha", "is_blocked"), [(0, True), (0.0002, False)])
def test_alpha_from_risk_free_rate_is_blocked(repo, alpha, is_blocked):
    repo.write_policy("defaults: {factors: factors.csv}\nlint: {too-good-to-be-true: off}")
    result = run_claim(
        repo,
        "factors = pd.DataFrame({'Mkt-RF': add_dates(make_noise(0, 1)), 'RF': 0.0002})",
        "factors.to_csv('factors.csv')",
        f"record(factors.sum(axis=1) + 0.1 * make_noise(1) + {alpha})",
    )
    assert (result.ret, "alpha-is-interest" in result.rules) == (is_blocked, is_blocked)


def test_cost_change_keeps_trial_count_and_fails_above_reported_limit(repo):
    line = "record(add_dates(make_noise(1, 4)), turnover=0.5 + np.abs(make_noise(2)))"
    repo.write_policy("defaults: {require_turnover: true}")
    assert run_claim(repo, "record(add_dates(make_noise(1, 4)))").ret == 1
    limit = run_claim(repo, line).claim["bearable_cost"]
    for factor in (0.9, 1.1):
        repo.write_policy(f"defaults: {{cost: {factor * limit:.6f}}}")
        result = run_claim(repo, line)
        assert (result.ret, result.claim["n_trials"]) == (factor > 1, 1)


def test_equity_curve_with_compound_loss_is_rejected():
    returns = np.random.default_rng(0).permutation([0.21, -0.18] * 1000)
    assert evaluate(returns).fwer < 0.05
    assert "losing curve" in evaluate(equity=1e9 * np.cumprod(1 + returns)).unjudged


@pytest.mark.parametrize(("deducted_cost", "is_reported"), [(3e-5, True), (5e-4, False)])
def test_removed_turnover_is_reported_unless_cost_is_deducted(repo, deducted_cost, is_reported):
    repo.write_policy("defaults: {cost: 0.001}")
    run_claim(repo, "record(add_dates(make_noise(1, 4)), turnover=np.full(500, 0.5))")
    result = run_claim(repo, f"record(add_dates(make_noise(1, 4)) - {deducted_cost})")
    assert ("turnover-lowered" in result.rules) == is_reported
