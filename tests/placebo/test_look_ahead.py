"""Look-ahead detection: true positives, false positives and unchecked strategies."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest

from benchmarks.replay_cases import (
    CAUSAL_STRATEGIES,
    LEAKY_STRATEGIES,
    flag_high_volume,
    get_returns,
    get_trend,
    hold_position,
    load_bars,
)
from pytest_overfit import OverfitError, ReadingWarning, evaluate, replay

MARKET = load_bars(window=3, length=1000)
BARS = MARKET["nasdaq"]


def follow_trend(bars, window=30):
    return hold_position(bars, get_trend(bars, window))


@pytest.mark.parametrize("name", CAUSAL_STRATEGIES)
@pytest.mark.slow
def test_valid_strategy_has_no_look_ahead(name):
    calls = []
    result = replay(lambda bars: calls.append(1) or CAUSAL_STRATEGIES[name](bars), MARKET).replay
    assert (result.look_ahead, result.uncertified_reason) == (None, None)
    assert len(calls) <= 150


@pytest.mark.parametrize("name", LEAKY_STRATEGIES)
@pytest.mark.slow
def test_look_ahead_is_detected(name):
    assessment = replay(LEAKY_STRATEGIES[name], MARKET)
    assert assessment.look_ahead
    assert (assessment.fwer, assessment.dsr) == (1, 0)


def test_message_reports_placebo_sharpe_ratio():
    """Holding the sign of a same-day normal return has a daily Sharpe of sqrt(2 / (pi - 2))."""
    returns = np.random.default_rng(0).normal(0, 0.01, 5000)
    message = replay(lambda r: np.sign(r) * r, returns=returns).look_ahead
    sharpe = float(re.search(r"Sharpe ratio of ([\d.]+)", message)[1])
    assert sharpe == pytest.approx(np.sqrt(252 * 2 / (np.pi - 2)), rel=0.03)
    assert "missing shift" in message


def test_message_reports_first_affected_date():
    def leak_from_2005(bars):
        return follow_trend(bars) * np.where(bars.index < "2005", 1, bars.Close.mean() / 2000)

    message = replay(leak_from_2005, BARS).look_ahead
    assert ("return at 2005-01-03 changed" in message, "whole sample" in message) == (True, True)


@pytest.mark.parametrize(("delay", "has_look_ahead"), [(1, False), (0, True)])
def test_polars_strategy_is_checked(delay, has_look_ahead):
    def strategy(frame):
        side = (pl.col("Close") - pl.col("Close").rolling_mean(30)).sign().shift(delay)
        return frame.select("Date", returns=side * pl.col("Close").pct_change())

    assert bool(replay(strategy, pl.from_pandas(BARS.reset_index())).look_ahead) == has_look_ahead


def test_daily_returns_of_hourly_bars_may_be_dated_at_midnight():
    hours = pd.date_range("2020", periods=24 * 200, freq="h", tz="America/New_York")
    close = 100 * np.exp(np.random.default_rng(0).normal(0, 0.002, len(hours)).cumsum())
    bars = pd.DataFrame({"Close": close}, hours)
    assert replay(lambda b: follow_trend(b).resample("D").sum(), bars).replay.certified


def test_valid_strategy_assessment_matches_evaluate():
    assessment, expected = (
        replay(follow_trend, BARS, params={"window": 50}),
        evaluate(follow_trend(BARS, 50)),
    )
    assert (assessment.sharpe, assessment.fwer, assessment.dsr) == (
        expected.sharpe,
        expected.fwer,
        expected.dsr,
    )
    assert (assessment.trial, assessment.params, assessment.replay.certified) == (
        "follow_trend",
        {"window": 50},
        True,
    )
    assert assessment.replay == replay(follow_trend, BARS, params={"window": 50}).replay


def test_grid_replays_only_the_selected_trial():
    calls = []

    def count_calls(bars, window):
        calls.append(window)
        return follow_trend(bars, window)

    assessment = replay(count_calls, BARS, grid={"window": range(10, 60)})
    assert (assessment.n_trials, len(calls)) == (50, 50 + 1 + assessment.reruns)
    assert set(calls[50:]) == {assessment.params["window"]}


PRECOMPUTED_SIGNAL = np.sign(get_returns(BARS).shift(-1))


@pytest.mark.parametrize(
    "strategy",
    [
        get_returns,
        lambda b: np.log(b.Close).diff(),
        lambda b: hold_position(b, PRECOMPUTED_SIGNAL) - 1e-4,
        lambda b: hold_position(b, PRECOMPUTED_SIGNAL * 0.01 / get_returns(b).rolling(20).std()),
    ],
)
def test_fixed_positions_are_not_certified(strategy):
    assessment = replay(strategy, BARS)
    assert assessment.look_ahead is None
    assert (assessment.fwer, "positions do not respond" in assessment.unjudged) == (1, True)


def test_volatility_targeting_is_certified():
    assert replay(
        lambda b: hold_position(b, 0.01 / get_returns(b).rolling(20).std()), BARS
    ).replay.certified


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (lambda b: flag_high_volume(b) * get_returns(b), "same period's 'Volume'"),
        (lambda b: np.sign(b.SPX.diff()) * get_trend(b).shift() * get_returns(b), "same period's"),
        (
            lambda b: hold_position(b, np.sign(b.SPX.diff(20))),
            "'SPX'; name any price in columns=",
        ),
    ],
)
def test_dependence_on_non_price_column_is_unchecked_and_names_the_column(strategy, expected):
    bars = BARS.assign(SPX=MARKET["sp500"].Close)
    assert expected in replay(strategy, bars).replay.unchecked


@pytest.mark.parametrize(
    ("column", "known", "is_certified"),
    [("day_flag", None, False), ("day_flag", ["day_flag"], True), ("Holiday", None, True)],
)
@pytest.mark.parametrize("shift", [0, -2])
def test_only_whole_names_and_declared_columns_are_known(column, known, is_certified, shift):
    bars = BARS.assign(**{column: np.random.default_rng(0).integers(2, size=len(BARS))})
    result = replay(lambda b: b[column].shift(shift) * get_returns(b), bars, known_in_advance=known)
    assert result.replay.certified == is_certified
    assert bool(result.look_ahead) == (shift < 0 and not is_certified)


def test_folds_and_a_last_position_may_depend_on_the_number_of_rows():
    def trade_test_fold(bars):
        split = len(bars) * 2 // 3
        position = np.sign(get_returns(bars) - get_returns(bars).iloc[:split].mean())
        position.iloc[-3:] = 0
        return hold_position(bars, position).iloc[split + 1 :]

    assert replay(trade_test_fold, BARS).replay.certified


def test_strategy_may_add_columns_to_its_input():
    def add_column(bars):
        bars["side"] = get_trend(bars)
        return hold_position(bars, bars.side)

    assert replay(add_column, BARS).replay.certified
    assert "side" not in BARS


def test_ignored_column_warns_once():
    def include_positions(bars):
        return pd.DataFrame({"returns": follow_trend(bars), "position": get_trend(bars)})

    with pytest.warns(ReadingWarning) as warnings:
        assert replay(include_positions, BARS).replay.certified
    assert len(warnings) == 1


def mutate_input(bars):
    bars["Close"] = bars.Close.round()
    return follow_trend(bars)


def require_real_prices(bars):
    assert bars.Close.iloc[-1] == BARS.Close.iloc[-1], "unexpected last price"
    return follow_trend(bars)


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [
        (lambda b: follow_trend(b) * np.random.default_rng().random(len(b)), "not deterministic"),
        (mutate_input, "overwrites the data"),
        (require_real_prices, "failed on a placebo market (AssertionError at test_look_ahead.py:"),
        (lambda b: follow_trend(BARS), "ignores the prices"),
        (lambda b: get_trend(b) * get_returns(BARS), "ignores the prices"),
    ],
)
def test_non_replayable_strategy_is_not_certified(strategy, cause):
    bars = BARS.copy()
    assessment = replay(strategy, bars)
    assert (assessment.look_ahead, assessment.fwer) == (None, 1)
    assert cause in assessment.unjudged
    assert bars.equals(BARS)


def test_placebo_error_message_redacts_secrets_and_paths(tmp_path):
    def load_prices(bars):
        if not bars.equals(BARS):
            raise OSError(f"no {tmp_path}/cache.csv at https://me:hunter2@example.invalid/prices")
        return follow_trend(bars)

    problem = replay(load_prices, BARS).replay.problem
    assert [text in problem for text in ("OSError", str(tmp_path), "hunter2")] == [
        True,
        False,
        False,
    ]


def test_error_on_real_prices_propagates():
    with pytest.raises(KeyError, match="Shut"):
        replay(lambda bars: bars["Shut"], BARS)


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        (get_returns(BARS), {}, "strategy must be a function"),
        (follow_trend, {"returns": get_returns(BARS)}, "either prices or returns="),
        (follow_trend, {"params": {}, "grid": {"window": [5]}}, "at most one of"),
        (follow_trend, {"grid": {"window": []}}, "no combinations"),
        (follow_trend, {"grid": dict.fromkeys("abc", range(1000))}, "the limit is 1,000,000"),
        (follow_trend, {"params": [30]}, "must be a dict"),
        (follow_trend, {"search": lambda bars: 30}, "search must return"),
        (follow_trend, {"executor": 4}, "concurrent.futures.Executor"),
        (follow_trend, {"known_in_advance": "Dividends"}, "did you mean 'Dividend'"),
        (follow_trend, {"max_reruns": 0}, "max_reruns"),
        (follow_trend, {"cost": 0.001}, "pass turnover="),
        (lambda bars: (1 + follow_trend(bars)).cumprod(), {}, r"such as equity.pct_change\(\)"),
        (lambda bars: 1.2, {}, "its return in each period, got float"),
        (lambda bars: bars[["Open", "Close"]].pct_change(), {}, "one series of returns"),
    ],
)
def test_invalid_arguments_raise(strategy, options, message):
    with pytest.raises(OverfitError, match=message):
        replay(strategy, BARS, **options)
