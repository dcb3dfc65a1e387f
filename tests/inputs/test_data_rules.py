from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

from pytest_overfit import OverfitError, evaluate
from pytest_overfit.inputs.conversion import to_trials

VALUES = np.random.default_rng(0).normal(0.001, 0.01, (300, 3))
DAYS = pd.bdate_range("2020-01-01", periods=300)
FRAME = pd.DataFrame(VALUES, DAYS, ["a", "b", "c"])
SERIES = FRAME["a"]


def compute_statistics(table=None, **options):
    assessment = evaluate(table, **options)
    return pytest.approx(
        (
            assessment.n_trials,
            assessment.n_observations,
            assessment.sharpe,
            assessment.k_eff,
            assessment.fwer,
        ),
        rel=1e-5,
    )


@pytest.mark.parametrize(
    "table",
    [
        FRAME.iloc[::-1],
        FRAME.reset_index(),
        FRAME.reset_index().iloc[:, ::-1],
        FRAME.set_axis(DAYS.date),
        FRAME.set_axis(DAYS.strftime("%Y-%m-%d")),
        FRAME.set_axis(DAYS.strftime("%Y%m%d").astype(int)),
        FRAME.to_period("D"),
        FRAME.set_axis(DAYS.strftime("%Y%m%d")),
        FRAME.rename_axis("date").reset_index().reset_index(),
        [FRAME.a, FRAME.b, FRAME.c],
        FRAME.astype("Float64"),
        FRAME.astype(object),
        pl.from_pandas(FRAME.reset_index()),
        pl.DataFrame({"date": list(DAYS.date), **{name: FRAME[name].to_numpy() for name in FRAME}}),
        {"date": DAYS, **FRAME.to_dict("list")},
        dict(FRAME.items()),
        FRAME.to_dict(),
        {
            "a": SERIES.tz_localize("Asia/Tokyo"),
            "b": FRAME.b.set_axis(DAYS.as_unit("s")),
            "c": FRAME.c.sample(frac=1, random_state=0),
        },
        {
            "a": SERIES.tz_localize("UTC").tz_convert("America/New_York"),
            "b": FRAME.b.set_axis(DAYS + pd.Timedelta(hours=16)),
            "c": FRAME.c,
        },
        {
            name: FRAME[name].tz_localize(zone).tz_convert("UTC")
            for name, zone in zip(FRAME, ["Asia/Tokyo", "Europe/London", "UTC"], strict=True)
        },
    ],
)
def test_dated_table_types_give_equal_statistics(table):
    assert compute_statistics(table) == compute_statistics(FRAME).expected


@pytest.mark.parametrize(
    "series",
    [
        [None, *SERIES],
        (*SERIES, np.nan),
        [Decimal(value) for value in SERIES],
        pl.Series([*SERIES, None]),
        pd.Series([pd.NA, *SERIES], dtype="Float64"),
        np.ma.masked_equal([*SERIES, 9], 9),
        SERIES.to_numpy() * 100,
    ],
)
def test_undated_series_types_give_equal_statistics(series):
    assert compute_statistics(series) == compute_statistics(SERIES.to_numpy()).expected


def test_nan_is_dropped_per_trial_and_zero_is_kept():
    ragged = FRAME.copy()
    ragged.iloc[:100, 1] = np.nan
    ragged.iloc[:50, 0] = 0
    assert evaluate(ragged, selected="a").n_observations == 300
    assert evaluate(ragged, selected="b").n_observations == 200


@pytest.mark.parametrize(
    ("frequency", "expected"), [("B", 261), ("D", 365.25), ("W", 52.2), ("ME", 12), ("h", 8766)]
)
def test_periods_per_year_is_inferred_from_dates(frequency, expected):
    series = pd.Series(SERIES.to_numpy(), pd.date_range("1990", periods=300, freq=frequency))
    assert evaluate(series).periods_per_year == pytest.approx(expected, rel=0.005)
    assert evaluate(series, 100).periods_per_year == 100


def test_periods_per_year_defaults_to_252_without_dates():
    assessment = evaluate(VALUES)
    assert (assessment.periods_per_year, assessment.periods_per_year_source) == (252, "assumed")


def test_series_align_by_period_only_at_equal_frequency():
    def make_series(frequency):
        return pd.Series(SERIES.to_numpy(), pd.date_range("1990", periods=300, freq=frequency))

    assert evaluate({"start": make_series("MS"), "end": make_series("BME")}).k_eff == 1
    assert evaluate({"friday": make_series("W-FRI"), "sunday": make_series("W")}).k_eff == 1
    assert "flat" in evaluate(make_series("MS"), benchmark=make_series("ME")).unjudged
    assert evaluate({"monthly": make_series("MS"), "daily": make_series("D")}).k_eff == 2


def test_intraday_bars_align_across_timezones():
    bars = pd.Series(SERIES.to_numpy(), pd.date_range("2020", periods=300, freq="h", tz="UTC"))
    assert evaluate({"utc": bars, "tokyo": bars.tz_convert("Asia/Tokyo")}).k_eff == 1


def test_multiindex_columns_become_parameters():
    columns = pd.MultiIndex.from_tuples([(5, 50), (5, 60), (9, 50)], names=["fast", "slow"])
    assert evaluate(FRAME.set_axis(columns, axis=1), selected=(5, 60)).params == {
        "fast": 5,
        "slow": 60,
    }


def test_equity_and_benchmark_match_equivalent_returns():
    levels = 100 * (1 + FRAME).cumprod()
    assert (
        compute_statistics(equity=levels.iloc[::-1]) == compute_statistics(FRAME.iloc[1:]).expected
    )
    assert (
        compute_statistics(FRAME[["a"]], benchmark=FRAME.b.iloc[::-1])
        == compute_statistics(SERIES - FRAME.b).expected
    )
    assert "flat" in evaluate(equity=levels.a, benchmark=SERIES).unjudged
    assert "flat" in evaluate(equity=100 * 1.0001 ** np.arange(300)).unjudged


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (FRAME.replace(VALUES[3, 1], -np.inf), {}, "trial 'b' at 2020-01-06: -inf is infinite"),
        ({"x": [0.1, "0.2", 0.3]}, {}, "trial 'x' at position 1: '0.2' is not a number"),
        (FRAME.assign(note="0.1 bp"), {}, "trial 'note' at 2020-01-01"),
        (pd.concat([SERIES, SERIES.iloc[4:5]]), {}, "2020-01-07 is a repeated date"),
        (SERIES.set_axis([pd.NaT, *DAYS[1:]]), {}, "position 0: the date is missing"),
        ([], {}, "empty"),
        ({"x": [np.nan] * 5}, {}, "trial 'x' is empty"),
        (SERIES > 0, {}, "not a number"),
        (0.5, {}, "expected a list"),
        (np.zeros((3, 3, 3)), {}, "3 dimensions"),
        (SERIES, {"benchmark": SERIES.iloc[1:]}, "2020-01-01: the benchmark lacks this date"),
        (VALUES, {"benchmark": VALUES[5:, 0]}, "same length"),
        (None, {"equity": SERIES.cumsum() - 0.1}, "equity must stay above 0"),
        (None, {"equity": 1 + SERIES}, "subtract 1"),
        (SERIES.resample("BME").sum(), {"benchmark": SERIES}, "monthly and its benchmark daily"),
        (list(VALUES.T), {}, "periods or trials"),
        (FRAME.T, {}, "transpose"),
        (SERIES, {"risk_free_rate": SERIES}, "benchmark="),
        (SERIES, {"equity": SERIES}, "either"),
        (SERIES, {"periods_per_year": 0}, "periods_per_year"),
    ],
)
def test_invalid_input_error_names_trial_and_location(table, options, message):
    with pytest.raises(OverfitError, match=message):
        evaluate(table, **options)


@pytest.mark.parametrize("periods", [24, 60, 250, 2500])
def test_levels_passed_as_returns_never_pass(periods):
    rng = np.random.default_rng(periods)
    for drift in np.linspace(0, 0.003, 25):
        returns = rng.normal(drift, 0.01, periods)
        for levels in (100 * np.cumprod(1 + returns), 1 + returns):
            with pytest.raises(OverfitError, match="equity="):
                evaluate(levels)
        try:
            assert evaluate(1e4 * np.cumsum(returns)).fwer > 0.05
        except OverfitError as error:
            assert "equity=" in str(error)  # noqa: PT017


def test_overlapping_returns_are_not_classified_as_levels():
    shocks = pd.DataFrame(np.random.default_rng(0).standard_normal((1323, 50)))
    assert evaluate(shocks.rolling(63).sum()).n_trials == 50


@pytest.mark.parametrize("frequency", ["D", "W", "M", "Q"])
@pytest.mark.parametrize("hour", [0, 22])
def test_periods_are_dated_by_their_last_day(frequency, hour):
    periods = pd.period_range("2023-12-31", periods=14, freq=frequency)
    last_days = periods.to_timestamp(how="end").normalize().as_unit("ns")
    for index in (periods, last_days + pd.Timedelta(hours=hour)):
        [trial] = to_trials(FRAME.c[:14].set_axis(index))
        assert trial.series.dates.tolist() == last_days.asi8.tolist()


def test_weekend_session_does_not_shift_utc_converted_dates():
    days = pd.bdate_range("2025-01-01", periods=40).union([pd.Timestamp("2025-02-01")])
    converted = days.tz_localize("Asia/Kolkata").tz_convert("UTC")
    [trial] = to_trials(FRAME.c[:41].set_axis(converted))
    assert trial.series.dates.tolist() == days.as_unit("ns").asi8.tolist()
