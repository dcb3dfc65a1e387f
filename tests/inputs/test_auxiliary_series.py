"""Alignment of benchmarks, turnover and factors with their returns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pytest_overfit import OverfitError, evaluate
from pytest_overfit.inputs.column_statistics import is_percent_scale
from pytest_overfit.inputs.conversion import read_factors, to_trials
from pytest_overfit.trials.model import join_segments

RNG = np.random.default_rng(0)
DAYS = pd.bdate_range("2020", periods=300)
RETURNS = pd.DataFrame(RNG.normal(0, 0.01, (300, 3)), DAYS, ["a", "b", "c"])
TURNOVER = pd.DataFrame(RNG.uniform(0, 1, (300, 3)), DAYS, ["a", "b", "c"])
MONTHS = pd.date_range("1990", periods=300, freq="ME")
MONTHLY_RETURNS = 4 * RETURNS.set_axis(MONTHS)
RISK_FREE = pd.Series(0.003 + 0.002 * np.sin(np.arange(300) / 30), MONTHS, name="bills")


@pytest.mark.parametrize(
    "turnover", [TURNOVER, TURNOVER.iloc[::-1, ::-1], TURNOVER.to_numpy(), dict(TURNOVER.items())]
)
def test_turnover_aligns_by_trial_and_date(recorder, turnover):
    ragged = RETURNS.copy()
    ragged.iloc[5:9, 1] = np.nan
    recorder.record_many(ragged, turnover=turnover)
    for trial in recorder.trials:
        assert_array_equal(trial.series.turnover, TURNOVER[trial.name][ragged[trial.name].notna()])


def test_undated_turnover_and_benchmark_follow_reversed_rows():
    [trial] = to_trials(RETURNS.a[::-1], turnover=TURNOVER.a[::-1].to_numpy())
    assert_array_equal(trial.series.turnover, TURNOVER.a)
    [trial] = to_trials(RETURNS.a[::-1], benchmark=RETURNS.b[::-1].to_numpy())
    assert_allclose(trial.series.values, RETURNS.a - RETURNS.b)


def test_turnover_accepts_equity_constants_and_differenced_positions(recorder):
    recorder.record(equity=(1 + RETURNS.a).cumprod(), turnover=TURNOVER.a)
    recorder.record(RETURNS.a, turnover=0.25)
    recorder.record(RETURNS.a, turnover=TURNOVER.a.diff().abs())
    levels, constant, differenced = recorder.trials
    assert levels.metadata.from_equity
    assert_array_equal(levels.series.turnover, TURNOVER.a[1:])
    assert set(constant.series.turnover) == {0.25}
    assert_array_equal(differenced.series.turnover, TURNOVER.a.diff().abs().fillna(0))


@pytest.mark.parametrize(
    ("turnover", "message"),
    [
        (TURNOVER.drop(DAYS[7]), "2020-01-10: its turnover is missing"),
        (TURNOVER[100:], "turnover is missing"),
        (TURNOVER - 0.5, "at least 0"),
        (np.inf, "finite"),
        (TURNOVER[["a", "b"]], "2 columns for 3 trials"),
        (TURNOVER.rename(columns={"b": "x"}), "for trial 'b'"),
        (TURNOVER.to_numpy()[9:], "same length"),
    ],
)
def test_invalid_turnover_is_rejected(turnover, message):
    with pytest.raises(OverfitError, match=message):
        to_trials(RETURNS, turnover=turnover)


def test_joined_segments_keep_turnover(recorder):
    for fold, rows in enumerate([slice(100, None), slice(100)]):
        recorder.record(RETURNS.a[rows], turnover=TURNOVER.a, params={"k": fold}, segment="k")
    assert_array_equal(join_segments(recorder.recordings).trial.series.turnover, TURNOVER.a)
    recorder.record(RETURNS.a.shift(900, "D"), params={"k": 2}, segment="k")
    with pytest.raises(OverfitError, match="only some have turnover"):
        join_segments(recorder.recordings)


def test_benchmark_is_subtracted_once_and_its_name_stored():
    trials = to_trials(to_trials(RETURNS[["a", "b"]]), benchmark=RETURNS.c)
    assert_allclose(trials[1].series.values, RETURNS.b - RETURNS.c)
    assert trials[1].metadata.benchmark == "c"
    with pytest.raises(OverfitError, match="less c already"):
        to_trials(trials, benchmark=RETURNS.c)


def test_benchmark_with_missing_dates_is_rejected():
    with pytest.raises(OverfitError, match="the benchmark lacks this date"):
        evaluate(RETURNS.a, benchmark=RETURNS.b.where(RETURNS.a > 0))


@pytest.mark.parametrize("scale", [1, 100])
def test_risk_free_rate_is_accepted_as_benchmark(scale):
    [trial] = to_trials(scale * MONTHLY_RETURNS.a, benchmark=scale * RISK_FREE)
    assert_allclose(trial.series.values, scale * (MONTHLY_RETURNS.a - RISK_FREE))


@pytest.mark.parametrize(
    ("returns", "benchmark", "message"),
    [
        (100 * MONTHLY_RETURNS.a, MONTHLY_RETURNS.b, "the trial seems to be in percent"),
        (100 * MONTHLY_RETURNS.a, RISK_FREE, "the trial seems to be in percent"),
        (MONTHLY_RETURNS.a, 100 * MONTHLY_RETURNS.b, "the benchmark seems to be in percent"),
        (MONTHLY_RETURNS.a, 100 * RISK_FREE, "the benchmark seems to be in percent"),
        (MONTHLY_RETURNS.a, (1 + MONTHLY_RETURNS.b).cumprod(), "the benchmark looks like prices"),
    ],
)
def test_mismatched_units_are_rejected(returns, benchmark, message):
    with pytest.raises(OverfitError, match=message):
        to_trials(returns, benchmark=benchmark)


@pytest.mark.parametrize("periods_per_year", [1, 12, 252, 8760])
@pytest.mark.parametrize("volatility", [0.04, 0.15, 0.3])
def test_is_percent_scale_distinguishes_percent_from_fractions(periods_per_year, volatility):
    returns = RETURNS.a.to_numpy()[:60] * 100 * volatility / np.sqrt(periods_per_year)
    assert not is_percent_scale(returns, periods_per_year)
    assert is_percent_scale(100 * returns, periods_per_year)


def test_factors_load_from_stacked_tables_in_percent(tmp_path):
    table = 100 * MONTHLY_RETURNS.set_axis(["Mkt-RF", "market", "HML"], axis=1).assign(RF=RISK_FREE)
    annual = table.groupby(table.index.year).sum().to_csv()
    path = tmp_path / "factors.CSV"
    path.write_text(f"A title\n\n{table.to_csv(date_format='%Y%m')}\n Annual Factors\n{annual}")
    factors = read_factors(path)
    assert factors.names == ("Mkt-RF", "market", "HML")
    assert_allclose(factors.risk_free, RISK_FREE)
    [trial] = to_trials(MONTHLY_RETURNS.a[10:50])
    assert_allclose(factors.align_to(trial.series), MONTHLY_RETURNS[10:50])


@pytest.mark.parametrize("source", [RETURNS[::-1], dict(RETURNS.items()), RETURNS.to_numpy()])
def test_factors_load_from_memory(source):
    [trial] = to_trials(RETURNS.a)
    assert_array_equal(read_factors(source).align_to(trial.series), RETURNS)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (MONTHLY_RETURNS, "daily and its factors monthly"),
        ((1 + RETURNS).cumprod(), "factor 'a' looks like prices"),
        (RISK_FREE.rename("RF"), "no factors"),
    ],
)
def test_incompatible_factors_are_rejected(source, message):
    [trial] = to_trials(RETURNS.a)
    with pytest.raises(OverfitError, match=message):
        read_factors(source).align_to(trial.series, "x")
