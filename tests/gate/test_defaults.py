"""What the gate requires without any setting but a cost."""

import numpy as np
import pandas as pd
import pytest

from pytest_overfit import evaluate
from tests.gate.test_approvals import get_findings, list_failed_checks

RECORD = "@claim\ndef test_it(strategy_trials): strategy_trials.record(make_noise(1, 4), {})"
INTRADAY = """
shocks = np.random.default_rng(0).normal(0, 1e-3, 20_000)
times = pd.date_range("2024-01-01", periods=19_999, freq="15min")
prices = pd.Series(100 * np.cumprod(1 + shocks[1:] - 0.1 * shocks[:-1]), times)

def trade(prices): return -np.sign(prices.diff()).shift() * prices.pct_change()

@claim
def test_it(strategy_trials): strategy_trials.{}
"""


@pytest.mark.parametrize(
    ("options", "failed", "cost"),
    [
        ("", ["cost"], 0),
        ("net=True", [], 0),
        ("turnover=0.1", [], 1e-4),
        ("turnover=0.1, net=True", [], 0),
    ],
)
def test_cost_needs_turnover_or_net_and_is_charged_once(repo, options, failed, cost):
    repo.write_policy("defaults: {cost: 0.001}")
    repo.write_tests(RECORD.format(options))
    expected = (4 / 500**0.5 - cost * 100) * 252**0.5
    for result in (repo.run(), repo.run_cli("check")):
        assert list_failed_checks(result) == failed
        assert result.claim["sharpe"] == pytest.approx(expected, rel=0.002)


def test_net_corrects_returns_that_were_charged_twice(repo):
    repo.write_policy("defaults: {cost: 0.001}")
    repo.write_tests(RECORD.format("turnover=2"))
    assert repo.run().ret == 1
    repo.write_tests(RECORD.format("turnover=2, net=True"))
    result = repo.run()
    assert (result.ret, list(get_findings(result))) == (0, ["turnover-lowered"])


def test_files_and_notebooks_need_net_too(repo):
    repo.write_policy("defaults: {cost: 0.001}")
    returns = pd.Series(np.random.default_rng(0).normal(0.002, 0.01, 500), name="idea")
    returns.to_csv("idea.csv", index=False)
    assert [repo.run_cli("check", "idea.csv", *args).ret for args in ([], ["--net"])] == [1, 0]
    assert "does not pass" in str(evaluate(returns))
    assert "It passes" in str(evaluate(returns, net=True))


@pytest.mark.parametrize(
    ("call", "failed"),
    [("record(trade(prices))", ["too-good-to-be-true"]), ("replay(trade, prices)", [])],
)
def test_implausible_sharpe_ratio_needs_a_replay(repo, call, failed):
    repo.write_tests(INTRADAY.format(call))
    result = repo.run()
    assert (list_failed_checks(result), result.claim["sharpe"] > 10) == (failed, True)
    assert "too-good-to-be-true" in get_findings(result)


def test_sharpe_ratio_just_above_three_warns_on_a_long_history(repo):
    repo.write_tests(RECORD.replace("1, 4", "1, 11.5, 3000").format(""))
    result = repo.run()
    assert (result.ret, list(get_findings(result))) == (0, ["too-good-to-be-true"])


def test_notebook_agrees_on_an_implausible_sharpe_ratio(repo):
    returns = np.random.default_rng(0).normal(0.004, 0.01, 1500)
    assert "does not pass the default policy: too-good" in str(evaluate(returns))


def test_check_records_whenever_the_project_has_a_ledger(repo):
    sweep = pd.DataFrame(np.random.default_rng(0).normal(0, 0.01, (500, 100))).add_prefix("run")
    sweep.to_csv("sweep.csv", index=False)
    sweep[sweep.mean().idxmax()].to_csv("winner.csv", index=False)
    assert [repo.run_cli("check", name).ret for name in ("sweep.csv", "winner.csv")] == [1, 0]
    repo.run_cli("init")
    repo.write_policy("version: 1")
    assert [repo.run_cli("check", name).ret for name in ("sweep.csv", "winner.csv")] == [1, 1]
