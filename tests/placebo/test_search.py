"""The Monte Carlo p-value of a search that is rerun on placebos."""

import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Client, LocalCluster

from benchmarks.replay_searches import (
    search_window,
    simulate_market,
    to_returns,
    trade_moving_average,
)
from pytest_overfit import Ledger, evaluate, replay
from pytest_overfit.analysis.replayed_searches import get_search_reruns
from pytest_overfit.inputs.conversion import to_trials
from pytest_overfit.trials.model import ReplayResult, SearchReruns

MOMENTUM_PRICES = simulate_market(np.random.default_rng(0), momentum=0.3)
DRIFT_PRICES = simulate_market(np.random.default_rng(1), drift=0.15)


def replay_search(prices, **options):
    return replay(trade_moving_average, prices, **{"search": search_window} | options)


def build_reruns(placebos, sharpe=1.0):
    return SearchReruns(sharpe=sharpe, volatility=1, periods=100, placebos=placebos)


def test_sequential_p_values_have_nominal_size():
    """Under the null the real result is one more draw, so P(p <= level) <= level."""
    draws = np.random.default_rng(0).random((4000, 61)).tolist()
    p_values = np.array([build_reruns(sample[1:], sample[0]).compute_p_value() for sample in draws])
    for level, size in ((1 / 61, 1 / 61), (0.05, 3 / 61), (0.2, 0.2), (0.5, 0.5)):
        assert np.mean(p_values <= level) == pytest.approx(size, abs=3 * np.sqrt(size / 4000))


def test_predictive_search_passes_with_monte_carlo_p_value():
    assessment = replay_search(MOMENTUM_PRICES)
    assert (assessment.reruns, assessment.n_trials, assessment.look_ahead) == (60, 1, None)
    assert assessment.fwer == pytest.approx(1 / 61)
    assert assessment.textbook.fwer == pytest.approx(1 / 61, rel=0.7)


@pytest.mark.parametrize(
    ("options", "reruns"),
    [({"max_fwer": 0.01}, 300), ({"prior_trials": 1}, 119), ({"max_reruns": 30}, 30)],
)
def test_rerun_count_depends_on_level_family_size_and_limit(options, reruns):
    assert replay_search(MOMENTUM_PRICES, **options).reruns == reruns


def test_drift_alone_is_not_significant_and_stops_early():
    assessment = replay_search(DRIFT_PRICES)
    assert evaluate(trade_moving_average(DRIFT_PRICES, **assessment.params)).fwer < 0.001
    assert assessment.fwer == pytest.approx(3 / assessment.reruns)
    assert assessment.reruns < 20
    assert assessment.forecast_sharpe < assessment.sharpe / 2


def test_search_is_not_rerun_if_best_trial_fails():
    calls = []
    falling_prices = simulate_market(np.random.default_rng(1), drift=-0.1)
    assessment = replay_search(
        falling_prices, search=lambda prices: calls.append(1) or search_window(prices)
    )
    assert (len(calls), assessment.reruns) == (1, 0)
    assert assessment.fwer > 0.99
    assert "the search was not rerun" in " ".join(str(assessment).split())


def test_best_trial_is_checked_for_look_ahead():
    def trade_same_bar(prices, window):
        return np.sign(prices[window:] - prices[:-window]) * to_returns(prices)[window - 1 :]

    assessment = replay(trade_same_bar, MOMENTUM_PRICES, search=lambda prices: {"window": 5})
    assert (bool(assessment.look_ahead), assessment.reruns) == (True, 0)


def test_search_that_ignores_prices_is_not_certified():
    assessment = replay_search(
        MOMENTUM_PRICES, search=lambda prices: search_window(MOMENTUM_PRICES)
    )
    assert (assessment.fwer, "the search ignores the prices" in assessment.unjudged) == (1, True)


def test_nondeterministic_search_is_not_certified():
    windows = iter(range(2, 100))
    assessment = replay_search(MOMENTUM_PRICES, search=lambda prices: {"window": next(windows)})
    assert "the search is not deterministic" in assessment.unjudged


def test_net_returns_are_compared_with_placebos():
    """The net returns would pass `evaluate`, but are within the placebo distribution."""
    prices = simulate_market(np.random.default_rng(0), drift=0.15, momentum=0.3)
    gross = replay_search(prices)
    returns = trade_moving_average(prices, **gross.params)
    residual_mean = np.median(gross.replay.search.placebos) * returns.std()
    deduction = returns.mean() - residual_mean
    assert gross.fwer < 0.02 > evaluate(returns - deduction).fwer
    hedge = returns + np.random.default_rng(1).normal(0, 0.3 * returns.std(), len(returns))
    for options in (
        {"risk_free_rate": 252 * deduction},
        {"cost": deduction, "turnover": lambda prices, window: np.ones(len(returns))},
        {"factors": {"twin": hedge - 0.5 * returns.mean()}},
    ):
        net = replay_search(prices, **options)
        assert net.fwer > 0.2
        assert f"p = {net.fwer:.2g} " in " ".join(net.notes)


def build_trial(returns, name, result=None):
    return to_trials(returns)[0]._replace(name=name, replay=result)


@pytest.mark.parametrize(
    "copy",
    [
        lambda r: r,
        lambda r: 3 * r,
        lambda r: r[40:],
        lambda r: r[:-40],
        lambda r: r + np.random.default_rng(0).normal(0, 0.2 * r.std(), len(r)),
    ],
)
def test_near_duplicate_inherits_search_p_value(copy):
    assessment = replay_search(DRIFT_PRICES)
    returns = trade_moving_average(DRIFT_PRICES, **assessment.params)
    trials = [build_trial(returns, "winner", assessment.replay), build_trial(copy(returns), "copy")]
    assert evaluate(trials[1:]).fwer < 0.001
    assert evaluate(trials, selected="copy").fwer > 0.1


def test_correlated_searches_count_as_independent_trials():
    rng = np.random.default_rng(0)
    common_returns, trials = rng.normal(0.002, 0.01, 1000), []
    for index in range(20):
        returns = common_returns + rng.normal(0, 0.001, 1000)
        search = build_reruns((0.0,) * 99, returns.mean() / returns.std(ddof=1))
        search = search.model_copy(update={"volatility": returns.std(ddof=1)})
        trials.append(build_trial(returns, str(index), ReplayResult(search=search)))
    assert all(get_search_reruns(trial).compute_p_value() == 0.01 for trial in trials)
    assessment = evaluate(trials)
    assert (assessment.k_eff, assessment.fwer) == (
        pytest.approx(20),
        pytest.approx(1 - 0.99**20, rel=0.4),
    )


def test_unrelated_trial_is_selected_without_search_penalty():
    assessment = replay_search(DRIFT_PRICES)
    winner = trade_moving_average(DRIFT_PRICES, **assessment.params)
    unrelated = np.random.default_rng(2).normal(0, 0.01, len(winner))
    unrelated += 3 * unrelated.std() / np.sqrt(len(unrelated)) - unrelated.mean()
    combined = evaluate(
        [build_trial(winner, "winner", assessment.replay), build_trial(unrelated, "other")]
    )
    assert (combined.trial, combined.notes) == ("other", [])
    assert 1 < combined.fwer / evaluate(unrelated).fwer < 3


def test_recordings_inside_search_are_discarded(tmp_path):
    recorder = Ledger(tmp_path / "ledger").recorder()

    def search_and_record(prices):
        recorder.record(to_returns(prices), name="here")
        worker = threading.Thread(target=recorder.record, args=[-to_returns(prices)])
        worker.start()
        worker.join()
        return search_window(prices)

    assert replay_search(DRIFT_PRICES, search=search_and_record).reruns
    recorder.record(to_returns(MOMENTUM_PRICES), name="afterwards")
    assert [trial.name for trial in Ledger(tmp_path / "ledger").trials()] == ["afterwards"]


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_pool_matches_serial_result(pool):
    with pool(2) as executor:
        for prices in (MOMENTUM_PRICES, DRIFT_PRICES):
            assert replay_search(prices, executor=executor).replay == replay_search(prices).replay


def test_threads_that_share_the_global_seed_are_not_accused():
    def trade_with_noise(prices):
        np.random.seed(0)  # noqa: NPY002
        time.sleep(0.002)
        sizes = np.random.random(len(prices))  # noqa: NPY002
        returns = trade_moving_average(prices, 20)
        return returns * sizes[: len(returns)]

    with ThreadPoolExecutor(4) as executor:
        result = replay(trade_with_noise, MOMENTUM_PRICES, executor=executor).replay
    assert (result.look_ahead, "global seed" in result.problem) == (None, True)


@pytest.mark.slow
def test_dask_cluster_matches_serial_result():
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster) as client:
        assessment = replay_search(DRIFT_PRICES, executor=client.get_executor())
    assert assessment.replay == replay_search(DRIFT_PRICES).replay


def test_later_replay_preserves_earlier_findings():
    look_ahead_result, settled = ReplayResult(look_ahead="seen"), build_reruns((2.0,) * 3)
    assert (
        ReplayResult(unchecked="fixed positions").merge_previous(look_ahead_result)
        == look_ahead_result
    )
    assert ReplayResult().merge_previous(look_ahead_result).certified
    for later_search in (None, build_reruns((0.0,) * 60)):
        assert (
            ReplayResult(search=later_search).merge_previous(ReplayResult(search=settled)).search
            == settled
        )
    revised = build_reruns((0.0,) * 60, sharpe=1.1)
    assert (
        ReplayResult(search=revised).merge_previous(ReplayResult(search=settled)).search == revised
    )
