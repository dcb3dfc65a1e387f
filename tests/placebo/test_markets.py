"""Properties of the real market that placebos preserve or remove."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest

from benchmarks.replay_cases import load_bars
from pytest_overfit import OverfitError
from pytest_overfit.placebo.frames import is_unmodified
from pytest_overfit.placebo.generators import (
    create_rng,
    draw_random_signs,
    generate_driftless,
    generate_with_drift,
    replace_future,
)
from pytest_overfit.placebo.market import Market

BY_ASSET = load_bars(length=400)
BARS = BY_ASSET["nasdaq"]
OHLC = ["Open", "High", "Low", "Close"]
CLOSES = pd.DataFrame({name: bars.Close for name, bars in BY_ASSET.items()})
WIDE = pd.concat(BY_ASSET, axis=1)
LONG = pd.concat(BY_ASSET, names=["ticker"]).reset_index().sort_values("Date", kind="stable")


def draw_driftless(market, run_index=0, in_logs=False):
    weights = draw_random_signs(market, create_rng(9, run_index))
    return generate_driftless(market, weights, run_index, in_logs=in_logs)


GENERATORS = [
    partial(generate_with_drift, run_index=0),
    draw_driftless,
    partial(draw_driftless, in_logs=True),
    partial(replace_future, cutoff=100, run_index=0),
]
# Each input format of the same two assets, and a function that extracts the NASDAQ bars.
FORMATS = {
    "dict by asset": (BY_ASSET, lambda d: d["nasdaq"]),
    "asset, field": (WIDE, lambda d: d["nasdaq"]),
    "field, asset": (WIDE.swaplevel(axis=1), lambda d: d.xs("nasdaq", axis=1, level=1)),
    "flat names": (
        WIDE.set_axis([f"{a}_{f}" for a, f in WIDE.columns], axis=1),
        lambda d: d.rename(columns=lambda name: name.removeprefix("nasdaq_")),
    ),
    "a ticker called LOW": (WIDE.rename(columns={"nasdaq": "LOW"}), lambda d: d["LOW"]),
    "dict by field": (
        {field: WIDE.xs(field, axis=1, level=1) for field in BARS},
        lambda d: pd.DataFrame({field: d[field].nasdaq for field in d}),
    ),
    "long": (LONG, lambda d: d[d.ticker == "nasdaq"]),
    "long, indexed": (LONG.set_index(["Date", "ticker"]), lambda d: d.xs("nasdaq", level=1)),
    "long, Polars": (pl.from_pandas(LONG), lambda d: d.filter(ticker="nasdaq").to_pandas()),
    "newest first": (BARS[::-1], lambda d: d[::-1]),
    "record array": (BARS.to_records(), pd.DataFrame),
    "array": (BARS.to_numpy(), lambda d: pd.DataFrame(d, columns=BARS.columns)),
}


@pytest.mark.parametrize("format_name", FORMATS)
def test_all_input_formats_give_the_same_placebo(format_name):
    data, extract_nasdaq = FORMATS[format_name]
    placebo = generate_with_drift(Market(data), 0)
    assert type(placebo) is type(data)
    expected = generate_with_drift(Market(BARS), 0)
    columns = [*OHLC, "Volume", "Dividend"]
    np.testing.assert_allclose(extract_nasdaq(placebo)[columns], expected[columns], rtol=1e-9)


@pytest.mark.parametrize(
    "data",
    [
        BARS.Close,
        BARS.Close.astype("float32"),
        BARS.Close.to_numpy(),
        BARS.Close.tolist(),
        pl.Series("close", BARS.Close),
        CLOSES.to_numpy(),
    ],
)
def test_closes_preserve_type_and_shape(data):
    placebo = draw_driftless(Market(data))
    assert (type(placebo), np.shape(placebo)) == (type(data), np.shape(data))
    assert getattr(placebo, "dtype", None) == getattr(data, "dtype", None)
    assert not is_unmodified(data, placebo)


@pytest.mark.parametrize("generate", GENERATORS)
def test_bars_remain_valid_and_preserve_missing_values(generate):
    bars = BARS.copy()
    bars.iloc[:30, :5] = bars.iloc[200:205, :5] = bars.iloc[300, 0] = np.nan
    bars.iloc[250:, :5] *= 4  # Mirroring this jump would give a negative price.
    placebo = generate(Market(bars))
    assert placebo.isna().equals(bars.isna())
    assert placebo.dtypes.equals(bars.dtypes)
    complete_bars = placebo[OHLC].dropna()
    assert (complete_bars.High >= complete_bars.max(axis=1)).all()
    assert (complete_bars.Low <= complete_bars.min(axis=1)).all()
    assert (complete_bars.Low > 0).all()
    np.testing.assert_allclose(placebo["Adj Close"], placebo.Close)


def test_assets_share_signs_and_preserve_return_sizes():
    real, placebo = (d.pct_change()[1:] for d in (CLOSES, draw_driftless(Market(CLOSES))))
    np.testing.assert_allclose(placebo.abs(), real.abs(), rtol=0.06)
    signs = np.sign(real * placebo)
    assert (signs.nasdaq == signs.sp500).all()
    assert abs(signs.nasdaq.mean()) < 0.15


def test_mirrored_bar_swaps_wicks():
    def compute_wicks(bars):
        body = bars[["Open", "Close"]]
        return np.log([bars.High / body.max(axis=1), body.min(axis=1) / bars.Low])

    placebo = generate_with_drift(Market(BARS), 0)
    is_large = (BARS.Close / BARS.Open - 1).abs() > 0.01
    is_same_sign = ((placebo.Close > placebo.Open) == (BARS.Close > BARS.Open)).to_numpy()
    expected = np.where(is_same_sign, compute_wicks(BARS), compute_wicks(BARS)[::-1])
    np.testing.assert_allclose(
        compute_wicks(placebo)[:, is_large], expected[:, is_large], atol=1e-12
    )


def test_only_search_placebos_preserve_drift():
    returns = np.random.default_rng(0).normal([0.004, -0.002], 0.01, (500, 2))
    market = Market(returns, are_returns=True)
    drift_mean = np.mean([generate_with_drift(market, n) for n in range(50)], axis=(0, 1))
    driftless_mean = np.mean([draw_driftless(market, n) for n in range(50)], axis=(0, 1))
    assert drift_mean == pytest.approx(returns.mean(axis=0), abs=1e-4)
    assert driftless_mean == pytest.approx([0, 0], abs=2e-4)


@pytest.mark.parametrize("level", [0.002, 0.01, 0.03])
def test_intrabar_entry_has_zero_expected_return(level):
    """Optional stopping: buying at any intrabar level has zero expected return."""
    market, returns = Market(BARS), []
    for bars in (draw_driftless(market, run_index) for run_index in range(100)):
        price = bars.Open * (1 + level)
        returns.append((bars.Close / price - 1)[bars.High >= price])
    returns = np.concatenate(returns)
    assert abs(returns.sum()) < 3.5 * np.linalg.norm(returns)


def test_driftless_bars_have_the_wicks_of_a_brownian_motion():
    """Its range is sqrt(8 / pi) and its end sqrt(2 / pi) on average, which is half."""
    bars = pd.concat([draw_driftless(Market(BARS), run_index) for run_index in range(30)])
    body, spread = (bars.Close / bars.Open - 1).abs(), (bars.High - bars.Low) / bars.Open
    assert body.mean() / spread.mean() == pytest.approx(0.5, abs=0.02)
    assert spread.mean() == pytest.approx(((BARS.High - BARS.Low) / BARS.Open).mean(), rel=0.03)


def test_replace_future_preserves_past_and_calendar_columns():
    bars = BARS.assign(month=BARS.index.month, mood=np.sin(np.arange(len(BARS))))
    placebo = replace_future(Market(bars), 100, 0)
    assert placebo[:101].equals(bars[:101])
    change_rate = (placebo != bars)[102:].mean()
    assert set(change_rate.index[change_rate > 0.9]) == {*OHLC, "Adj Close", "Volume", "mood"}
    assert change_rate[["month", "Dividend"]].sum() == 0


def test_assets_on_different_calendars_share_signs_by_date():
    data = {"early": CLOSES.nasdaq[:300], "late": CLOSES.sp500[100:]}
    real, placebo = (
        pd.DataFrame(d).dropna().pct_change().dropna() for d in (data, draw_driftless(Market(data)))
    )
    signs = np.sign(real * placebo)
    assert (signs.early == signs.late).all()


def test_columns_argument_selects_price_columns():
    frame = CLOSES.assign(mood=np.sin(np.arange(len(CLOSES))))
    with pytest.raises(OverfitError, match=r"column 'mood' is 0 at 1999-01-04.*columns="):
        Market(frame)
    placebo = draw_driftless(Market(frame, ["nasdaq"]))
    assert (placebo != frame).any().to_dict() == {"nasdaq": True, "sp500": False, "mood": False}


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("prices.csv", {}, "found no prices in the str"),
        (CLOSES[:10], {}, "at least 20 rows"),
        (np.ones((30, 2, 2)), {}, "3 dimensions"),
        (CLOSES.pct_change(), {}, "Pass returns as returns="),
        (100 * CLOSES.pct_change(), {"are_returns": True}, "fractions above -1"),
        (CLOSES, {"columns": ["nasdac"]}, "did you mean 'nasdaq'"),
        (pd.concat([CLOSES, CLOSES[-1:]]), {}, "repeat 2000-08-02"),
    ],
)
def test_invalid_data_raises_with_cause(data, options, message):
    with pytest.raises(OverfitError, match=message):
        Market(data, **options)
