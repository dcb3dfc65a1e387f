"""Replay's own work for each rerun, how it grows, and a whole check beside the peers."""

import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import replay_cases, replay_searches
from benchmarks.replay_calibration import DETECTORS
from benchmarks.timing import format_row, make_command, time_call, time_interleaved
from pytest_overfit import replay
from pytest_overfit.placebo.generators import generate_with_drift
from pytest_overfit.placebo.market import Market
from pytest_overfit.placebo.runner import BacktestSpec

BAR_COUNT = 2520
TEST_TEMPLATE = """
import pytest
from arch.data import nasdaq

def trend(bars, window):
    above = bars.Close > bars.Close.rolling(window).mean()
    return above.shift(fill_value=False) * bars.Close.pct_change()

@pytest.mark.assert_not_overfit
def test_trend(strategy_trials):
    bars, windows = nasdaq.load().tail(2520), range(2, 202)
    {}
"""


def _draw_closes(periods, assets):
    moves = np.random.default_rng(0).normal(0, 0.5 / np.sqrt(periods), (periods, assets))
    dates = pd.date_range("2000", periods=periods, freq="min")
    return pd.DataFrame(100 * np.exp(moves.cumsum(axis=0)), dates)


def _time_overhead(prices, reruns):
    """Drawing a placebo, handing it to a search and a strategy that do nothing, and reading."""
    returns = prices.iloc[:, 0].pct_change()
    code = BacktestSpec(Market(prices), lambda _: returns, search=lambda _: {})
    placebos = [partial(generate_with_drift, run_index=number) for number in range(reruns)]
    return (
        time_call(lambda: [code.run_on_placebo(placebo)[1].sharpe for placebo in placebos]) / reruns
    )


def time_replay_rerun():
    bars = replay_cases.load_bars(length=BAR_COUNT)["nasdaq"]
    backtest = time_call(partial(replay_cases.trade_stop_loss, bars), 50)
    for kind, prices in (("closes", bars[["Close"]]), ("OHLCV bars", bars)):
        overhead = _time_overhead(prices, 100)
        times = f"{1e3 * overhead:.2f} ms against {1e3 * backtest:.2f} ms"
        job = f"replay's own work a rerun, ten years of {kind}"
        yield job, "one pandas backtest", times, f"{overhead / backtest:.2f}x the time"


def time_replay_scaling():
    for shapes in ([(BAR_COUNT, 50), (BAR_COUNT, 500)], [(10**5, 1), (10**6, 1)]):
        times = {shape: _time_overhead(_draw_closes(*shape), 5) for shape in shapes}
        for small, large in pairwise(shapes):
            job = "replay's own work a rerun, {:,} periods x {:,} assets".format(*large)
            yield format_row(job, "a tenth of that", times[large], times[small], faster=False)


def time_replay_peers():
    bars, strategy = (
        replay_cases.load_bars(length=BAR_COUNT),
        replay_cases.CAUSAL_STRATEGIES["trend"],
    )
    our_seconds, *peer_seconds = time_interleaved(
        *(partial(j, strategy, bars) for j in DETECTORS.values()), rounds=5
    )
    for peer, time in zip(list(DETECTORS)[1:], peer_seconds, strict=True):
        yield format_row("replay of an honest strategy", peer, our_seconds, time)

    rng = np.random.default_rng(0)
    prices = replay_searches.simulate_market(rng, momentum=0.3)
    strategy, search = replay_searches.trade_moving_average, replay_searches.search_window

    def permutation_test():
        for _ in range(999):
            moves = rng.permutation(replay_searches.to_returns(prices))
            shuffled = np.cumprod(1 + moves, axis=0)
            replay_searches.compute_sharpe(strategy(shuffled, **search(shuffled)))

    times = time_interleaved(
        partial(replay, strategy, prices, search=search), permutation_test, rounds=3
    )
    yield format_row("replay of a search with skill", "999 permutations", *times)


def time_replay_in_pytest():
    bodies = {
        "replayed": "strategy_trials.replay(trend, bars, grid={'window': windows})",
        "recorded": "strategy_trials.record_many({w: trend(bars, w) for w in windows})",
    }
    with tempfile.TemporaryDirectory() as directory:
        runs = []
        for name, body in bodies.items():
            (project := Path(directory, name)).mkdir()
            (project / "test_trend.py").write_text(TEST_TEMPLATE.format(body))
            runs.append(make_command(project, "pytest", "--overfit-no-ledger"))
        times = time_interleaved(*runs, rounds=3)
    yield format_row("pytest, a replayed grid of 200", "the grid recorded", *times, faster=False)
