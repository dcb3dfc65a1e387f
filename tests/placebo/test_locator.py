"""The line of a leak, through functions, methods, columns and loops."""

import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pytest

from benchmarks.replay_cases import get_returns, hold_position, load_bars
from pytest_overfit import replay
from pytest_overfit.placebo.tracing import TOOL_IDS

BARS = load_bars(window=3, length=700)["nasdaq"]
WHOLE_SAMPLE, SAME_BAR = "reads the whole sample", "uses the bar whose return it earns"


def skip_unused_values(bars):
    labels = get_returns(bars).shift(-9)
    bars["average"] = labels.mean()
    bars["lead"] = bars.Close.shift(-26)  # leak
    bars["signal"] = bars.lead > bars.Close
    return hold_position(bars, bars.signal * 1.0)


def standardize(values):
    center = values.mean()  # leak
    return (values - center) / values.rolling(60).std()


def call_helper(bars):
    return hold_position(bars, -standardize(bars.Close))


@dataclass
class Model:
    def fit(self, close):
        self.level = close.rolling(11, center=True).mean()  # leak
        return self

    def predict(self, close):
        return np.sign(self.level - close)


def call_method(bars):
    return hold_position(bars, Model().fit(bars.Close).predict(bars.Close))


def loop_over_array(bars):
    close, positions = bars.Close.to_numpy(), np.zeros(len(bars))
    for index in range(len(close) - 3):
        positions[index] = np.sign(close[index + 3] - close[index])  # leak
    return positions[:-1] * np.diff(close) / close[:-1]


def use_polars(bars):
    close = pl.Series(bars.Close)
    ahead = close.shift(-4)  # leak
    return ((ahead - close).sign().shift() * close.pct_change()).to_numpy()


def read_volume(bars):
    is_quiet = bars.Volume.shift(-2) < bars.Volume.rolling(20).mean()  # leak
    return hold_position(bars, is_quiet * np.sign(bars.Close.diff(10)))


def omit_shift(bars):
    position = np.sign(bars.Close - bars.Close.rolling(50).mean())
    gross = position * get_returns(bars)  # leak
    return gross - 0.001 * position.diff().abs()


def cap_losses(bars):
    gross = hold_position(bars, np.sign(bars.Close.diff(20)))
    capped = gross.clip(lower=-0.01)  # leak
    return capped.iloc[30:]


def trade_hammer(bars):
    body = (bars.Close - bars.Open).abs()
    is_hammer = (np.minimum(bars.Open, bars.Close) - bars.Low > 2 * body).astype(float)
    signal = is_hammer * (get_returns(bars).shift(-1) > 0)  # leak
    return hold_position(bars, signal)


def fit_to_labels(bars):
    labels = get_returns(bars).shift(-1).fillna(0)
    features = get_returns(bars).fillna(0)
    slope = features @ labels / (features @ features)  # leak
    return hold_position(bars, 100 * slope * features)


def read_next_open(bars):
    position = np.sign(bars.Open.shift(-1) - bars.Close)  # leak
    return hold_position(bars, position)


def get_marked_source(leak):
    with open(leak.file, encoding="utf-8") as file:  # noqa: PTH123
        return file.read().splitlines()[leak.line - 1]


@pytest.mark.parametrize(
    ("strategy", "horizon"),
    [
        (skip_unused_values, "reads 26 bars ahead"),
        (call_helper, WHOLE_SAMPLE),
        (call_method, "reads 5 bars ahead"),
        (loop_over_array, "reads 2 bars ahead"),
        (use_polars, "reads 4 bars ahead"),
        (read_volume, "reads 2 bars ahead"),
        (omit_shift, SAME_BAR),
        (cap_losses, SAME_BAR),
        (trade_hammer, "reads 1 bar ahead"),
        (fit_to_labels, WHOLE_SAMPLE),
        (read_next_open, "reads 1 bar ahead"),
    ],
)
def test_line_and_horizon_are_named(strategy, horizon):
    result = replay(strategy, BARS).replay
    assert get_marked_source(result.leak).strip() == f"{result.leak.source}  # leak"
    assert f"test_locator.py:{result.leak.line} {horizon}" in result.look_ahead
    assert ("search=" in result.look_ahead) == (horizon == WHOLE_SAMPLE)


def make_universe():
    """Eight assets, of which two delist."""
    returns = np.random.default_rng(0).normal(0, 0.015, (400, 8))
    returns[200:, 1] = returns[330:, 5] = np.nan
    dates = pd.bdate_range("2015", periods=400, name="date")
    return pd.DataFrame(100 * np.cumprod(1 + returns, axis=0), dates).add_prefix("asset_")


def trade_survivors(data, to_wide, is_leaky):
    prices = to_wide(data)
    universe = prices.dropna(axis=1) if is_leaky else prices  # leak
    weights = universe.pct_change(20).rank(axis=1, pct=True) <= 0.3
    return (weights.astype(float).shift() * universe.pct_change()).sum(axis=1)


@pytest.mark.parametrize(
    ("from_wide", "to_wide"),
    [
        (pd.DataFrame.copy, pd.DataFrame),
        (lambda wide: {name: wide[name].dropna() for name in wide}, pd.DataFrame),
        (lambda wide: wide.stack().dropna(), pd.Series.unstack),
    ],
    ids=["wide", "dict", "long"],
)
def test_survivorship_is_found_in_every_layout(from_wide, to_wide):
    data = from_wide(make_universe())
    leaky, valid = (
        replay(lambda d, flag=flag: trade_survivors(d, to_wide, flag), data).replay
        for flag in (True, False)
    )
    assert (get_marked_source(leaky.leak).endswith("# leak"), valid.certified) == (True, True)


def test_long_frame_with_delistings_names_the_statistic():
    def scale_by_volatility(frame):
        frame["gain"] = frame.groupby("asset").close.pct_change()
        frame["volatility"] = frame.groupby("asset").gain.transform("std")  # leak
        return (frame.gain * 0.001 / frame.volatility).groupby(frame.date).sum()

    frame = make_universe().rename_axis(columns="asset").stack().dropna().reset_index(name="close")
    assert get_marked_source(replay(scale_by_volatility, frame).replay.leak).endswith("# leak")


def test_selection_of_names_is_named():
    def trade_best_assets(prices):
        names = prices.pct_change().mean().nlargest(3).index  # leak
        returns = prices[names].pct_change()
        return (np.sign(returns.rolling(20).sum()).shift() * returns).sum(axis=1)

    leak = replay(trade_best_assets, make_universe()).replay.leak
    assert get_marked_source(leak).endswith("# leak")


def test_no_asset_delists_before_it_lists():
    def trade_since_listing(prices):
        first_prices = prices.apply(lambda column: column.dropna().iloc[0])
        return (np.sign(prices / first_prices - 1).shift() * prices.pct_change()).sum(axis=1)

    prices = make_universe()
    prices.iloc[:250, [2, 3, 4]] = np.nan
    assert replay(trade_since_listing, prices).replay.certified


def branch_on_future(bars):
    positions, close = [], bars.Close.tolist()
    for index in range(len(close)):
        if close[min(index + 3, len(close) - 1)] > close[index]:
            positions.append(1)
        else:
            positions.append(0)
    position = pd.Series(positions, bars.index)
    return hold_position(bars, position)


def collect_lazy_frame(bars):
    query = pl.LazyFrame({"close": bars.Close.to_numpy()})
    query = query.with_columns(side=(pl.col("close").shift(-4) - pl.col("close")).sign())
    frame = query.collect()
    return hold_position(bars, pd.Series(frame["side"].to_numpy(), bars.index))


@pytest.mark.parametrize("strategy", [branch_on_future, collect_lazy_frame])
def test_line_that_only_receives_a_leak_is_not_named(strategy):
    result = replay(strategy, BARS).replay
    assert (result.leak, "No line could be named" in result.look_ahead) == (None, True)


@pytest.mark.parametrize("is_leaky", [True, False])
def test_walk_forward_labels_must_be_purged(is_leaky):
    def predict_labels(bars):
        labels = bars.Close.pct_change(10).shift(-10).to_numpy()
        positions = np.zeros(len(bars))
        for start in range(100, len(bars), 47):
            end = start if is_leaky else start - 10
            positions[start : start + 47] = np.sign(np.nansum(labels[end - 60 : end]))
        return hold_position(bars, pd.Series(positions, bars.index))

    result = replay(predict_labels, BARS).replay
    assert (bool(result.leak), result.certified) == (is_leaky, not is_leaky)


def test_no_line_is_guessed_if_the_code_cannot_be_traced():
    for tool in TOOL_IDS:
        sys.monitoring.use_tool_id(tool, "another tool")
    try:
        result = replay(call_helper, BARS).replay
    finally:
        for tool in TOOL_IDS:
            sys.monitoring.free_tool_id(tool)
    assert (result.leak, "No line could be named" in result.look_ahead) == (None, True)


def test_tracing_starts_only_after_a_leak_is_found():
    tools = []

    def log_tools(bars, strategy):
        tools.append(sys.monitoring.get_tool(TOOL_IDS[0]))
        return strategy(bars)

    replay(lambda bars: log_tools(bars, lambda b: hold_position(b, b.Close.diff())), BARS)
    assert not any(tools)
    tools.clear()
    replay(lambda bars: log_tools(bars, call_helper), BARS)
    assert (any(tools), len(tools) < 20, sys.monitoring.get_tool(TOOL_IDS[0])) == (True, True, None)


def test_credential_in_the_line_is_not_stored():
    def trade_with_feed(bars):
        return hold_position(bars, bars.Close.diff(-5)) * len("ftp://quant:swordfish@feed")

    assert "swordfish" not in replay(trade_with_feed, BARS).replay.model_dump_json()
