"""Aligning and comparing two series."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pytest_overfit.trials.alignment import align_pair
from pytest_overfit.trials.model import Series
from pytest_overfit.trials.similarity import SeriesRelation, compare_series

VALUES, OTHER_VALUES = np.random.default_rng(0).normal(0, 0.01, (2, 1000))
DAILY = pd.Series(VALUES, pd.bdate_range("2015", periods=1000, unit="ns"))


def to_series(values):
    return Series(values.to_numpy(), values.index.asi8)


@pytest.mark.parametrize("rows", [slice(1, None), slice(-1), slice(1, -1), slice(200, None)])
def test_undated_series_match_at_either_end(rows):
    for pair in [(VALUES, VALUES[rows]), (VALUES[rows], VALUES)]:
        comparison = compare_series(*map(Series, pair))
        assert comparison.relation is SeriesRelation.IDENTICAL
        assert len(VALUES[rows]) - comparison.overlap <= 1
        assert compare_series(*map(Series, pair), exact=True).overlap == 0


def test_finer_series_is_summed_as_pandas_resamples_it():
    monthly = DAILY.resample("MS").sum()
    for pair in [(DAILY, monthly), (monthly, DAILY)]:
        left, right, _ = align_pair(*map(to_series, pair))
        assert_allclose([left, right], [monthly, monthly])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (VALUES.round(5), SeriesRelation.IDENTICAL),
        (3 * VALUES, SeriesRelation.RESCALED),
        (np.append(-VALUES[:3], VALUES[3:]), SeriesRelation.REVISED),
        (VALUES - 0.0005, SeriesRelation.NEAR_DUPLICATE),
        (OTHER_VALUES, SeriesRelation.UNRELATED),
    ],
)
def test_relation_and_correlation(values, expected):
    comparison = compare_series(Series(VALUES), Series(values), exact=True)
    assert comparison.relation is expected
    assert comparison.correlation == pytest.approx(np.corrcoef(VALUES, values)[0, 1])
