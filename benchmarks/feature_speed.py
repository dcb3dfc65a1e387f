"""Rounds, weights and replay through each interface, at the usual size and at ten times that.

Each is timed beside the plain form of the same job.
"""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks.inputs import make_returns
from benchmarks.interface_speed import PLUGIN_ARGS, create_project
from benchmarks.searches import search_small_edits
from benchmarks.timing import format_row, make_command, time_interleaved
from pytest_overfit import evaluate, replay

PERIODS = 2520
SOURCE = """
import numpy as np, pandas as pd

def make_prices(periods, assets):
    moves = np.random.default_rng(0).normal(0, 0.01, (periods, assets))
    return pd.DataFrame(100 * np.exp(moves.cumsum(0)), pd.bdate_range("1920", periods=periods))

def allocate(prices):
    return np.sign(prices.diff(20)).fillna(0) / prices.shape[1]

def trade(prices):
    return (allocate(prices).shift() * prices.pct_change()).sum(axis=1)
"""
TEST = """
import pytest

@pytest.mark.assert_not_overfit
def test_it(strategy_trials):
    {}
"""
REPLAY_RUNS = 150


def time_in_pytest(job, body, peer, peer_body, **tables):
    # Neither name is a test file's, so a run of one does not miss the other.
    files = {"feature": SOURCE + TEST.format(body), "plain": SOURCE + TEST.format(peer_body)}
    with create_project(**files) as directory:
        for name, table in tables.items():
            pd.DataFrame(table).add_prefix("s").to_parquet(directory / f"{name}.parquet")
        arguments = (*PLUGIN_ARGS, "--overfit-no-ledger")
        calls = [make_command(directory, *arguments, f"{name}.py") for name in files]
        yield format_row(f"pytest, {job}", peer, *time_interleaved(*calls, rounds=2), faster=False)
        if tables:
            check = partial(make_command, directory, "pytest_overfit", "check")
            calls = check("edits.parquet", "--adaptive"), check("fixed.parquet")
            yield format_row(
                f"check, {job}", peer, *time_interleaved(*calls, rounds=2), faster=False
            )


def time_rounds():
    for count in (100, 1000):
        edits = np.hstack(search_small_edits(np.random.default_rng(0), 0, count - 1)) / 100
        fixed, job = make_returns("chain", *edits.shape), f"{count:,} rounds of edits"
        calls = partial(evaluate, edits, rounds=np.arange(count)), partial(evaluate, fixed)
        times = time_interleaved(*calls, rounds=3)
        yield format_row(f"evaluate, {job}", "a fixed sweep", *times, faster=False)
        body = "strategy_trials.record_many('edits.parquet', adaptive=True)"
        peer_body = "strategy_trials.record_many('fixed.parquet')"
        yield from time_in_pytest(job, body, "a fixed sweep", peer_body, edits=edits, fixed=fixed)


def time_weights_in_pytest():
    for assets in (300, 3000):
        setup = f"p = make_prices({PERIODS}, {assets}); strategy_trials."
        bodies = setup + "record(weights=allocate(p), prices=p)", setup + "record(trade(p))"
        yield from time_in_pytest(
            f"weights of {assets:,} assets", bodies[0], "its returns", bodies[1]
        )


def time_replay_interfaces():
    namespace = {}
    exec(SOURCE, namespace)
    for function, output, periods, assets in (
        ("trade", "returns", PERIODS, 1),
        ("trade", "returns", 10 * PERIODS, 1),
        ("allocate", "weights", PERIODS, 30),
        ("allocate", "weights", PERIODS, 300),
    ):
        prices, job = namespace["make_prices"](periods, assets), f"{output}, {periods:,} x {assets}"
        seconds, run_seconds = time_interleaved(
            partial(replay, namespace[function], prices, output=output),
            partial(namespace["trade"], prices),
            rounds=2,
        )
        peer = f"{REPLAY_RUNS} backtests"
        yield format_row(f"replay of {job}", peer, seconds, REPLAY_RUNS * run_seconds, faster=False)
        setup = f"p = make_prices({periods}, {assets}); strategy_trials."
        body = f"{setup}replay({function}, p, output='{output}')"
        peer_body = f"{setup}record([trade(p) for _ in range({REPLAY_RUNS})][0])"
        yield from time_in_pytest(f"replay of {job}", body, peer, peer_body)
