"""No option and no value is silently ignored."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pytest_overfit import OverfitError, evaluate
from pytest_overfit.inputs.conversion import to_trials

RNG = np.random.default_rng(4)
DAYS = pd.bdate_range("2020", periods=200, name="date")
FRAME = pd.DataFrame(RNG.normal(0, 0.01, (200, 3)), DAYS, ["a", "b", "c"])
NAV = (1 + FRAME.a).cumprod()[::-1]
ISO_DATES = NAV.index.strftime("%Y-%m-%d")
ARROW_FRAME = pd.read_csv(io.StringIO(NAV.to_csv()), dtype_backend="pyarrow")


@pytest.mark.parametrize(
    "newest_first",
    [
        ARROW_FRAME,
        ARROW_FRAME.set_index("date").a,
        NAV.set_axis(pd.MultiIndex.from_arrays([NAV.index])),
        NAV.set_axis(pd.MultiIndex.from_arrays([ISO_DATES])),
        NAV.set_axis(pd.CategoricalIndex(ISO_DATES)),
        NAV.set_axis(pd.CategoricalIndex(NAV.index)),
        NAV.set_axis(NAV.index.astype("date32[pyarrow]")),
    ],
    ids=range(7),
)
def test_rows_are_sorted_for_every_date_type(newest_first):
    [trial] = to_trials(newest_first, equity=True)
    assert_allclose(trial.series.values, FRAME.a[1:])


def test_invalid_first_date_is_rejected():
    with pytest.raises(OverfitError, match="'latest' is not a date"):
        to_trials(NAV.set_axis(["latest", *ISO_DATES[1:]]), equity=True)


@pytest.mark.parametrize("container", [pd.DataFrame, dict])
def test_options_apply_to_in_memory_tables(recorder, container):
    with_sentinels = FRAME.where(FRAME > -0.01, -99)
    recorder.record_many(container(with_sentinels), columns=["a", "c"], missing=-99)
    assert [len(t.series.values) for t in recorder.trials] == list(
        (with_sentinels[["a", "c"]] > -9).sum()
    )


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (FRAME, {"sheet": "x"}, "'sheet' .* does not apply"),
        (FRAME, {"colums": ["a"]}, "did you mean 'columns'"),
        (FRAME, {"columns": ["z"]}, "has no column 'z'"),
        (FRAME.assign(c=1 + FRAME.c, benchmark=0.0), {}, "with columns=, or .* ignore=$"),
        (to_trials(FRAME), {"columns": ["a"]}, "does not apply"),
    ],
)
def test_inapplicable_options_are_rejected(recorder, data, options, message):
    with pytest.raises(OverfitError, match=message):
        recorder.record_many(data, **options)


@pytest.mark.parametrize("first_row", [[-0.25], [0.4], [-0.25, -0.3], [-0.25, -0.25]])
def test_extreme_first_return_is_not_parsed_as_header(read_file, first_row):
    values = np.vstack([first_row, FRAME.iloc[:, : len(first_row)] / 2])
    content = pd.DataFrame(values).to_csv(index=False, header=False)
    with pytest.raises(OverfitError, match="--header no"):
        read_file(content)
    assert read_file(content, header="no")[0].series.values[0] == first_row[0]


def test_duplicate_level_names_get_a_suffix(read_file):
    windows = pd.MultiIndex.from_tuples([(5, 50), (10, 50), (10, 99)], names=["window", "window"])
    grid = FRAME.set_axis(windows, axis=1)
    for trials in (to_trials(grid), read_file(grid.to_csv())):
        assert trials[1].params == {"window": 10, "window_2": 50}


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Kolkata"])
def test_naive_and_timezone_aware_hourly_bars_align(zone):
    hours = pd.date_range("2020-03-01", periods=400, freq="h", tz=zone)
    aware = pd.Series(RNG.normal(0, 0.01, 400), hours)
    assert evaluate({"zoned": aware, "naive": aware.tz_localize(None)}).k_eff == 1
    # Windows that start an hour apart still align by timestamp.
    assert evaluate({"early": aware[:-1], "late": aware[1:]}).k_eff < 1.2


def test_no_break_space_in_long_table_name_is_normalized(read_file):
    content = FRAME.add_prefix("sma ").stack().rename_axis(["date", "trial"]).rename("ret").to_csv()
    trials = read_file(content.replace("sma a", "sma\xa0a", 1))
    assert [(t.name, len(t.series.values)) for t in trials] == [(f"sma {c}", 200) for c in "abc"]
