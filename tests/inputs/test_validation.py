"""Tables without one trial per column are rejected, both in memory and in files."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.inputs import draw_grid
from benchmarks.worlds import draw_ar1, draw_crashes, draw_noise, smooth_returns
from pytest_overfit import OverfitError
from pytest_overfit.inputs.conversion import to_trials

RETURNS = draw_noise(np.random.default_rng(0), 500, 60) / 100
DAYS = pd.bdate_range("2020", periods=500)
SOURCE_TYPES = ["frame", "dict", "csv", "parquet"]


def make_source(source_type, frame, directory, **options):
    if source_type in ("frame", "dict"):
        return frame if source_type == "frame" else dict(frame.items())
    getattr(frame, f"to_{source_type}")(directory / f"r.{source_type}", **options)
    return directory / f"r.{source_type}"


@pytest.mark.parametrize("source_type", SOURCE_TYPES)
def test_position_like_column_is_rejected(tmp_path, source_type):
    frame = pd.DataFrame({"returns": RETURNS[:, 0], "held": np.sign(RETURNS[:, 1] + 0.005)}, DAYS)
    with pytest.raises(OverfitError, match=r"'held'.* like positions"):
        to_trials(make_source(source_type, frame, tmp_path))


def test_ticks_flat_trials_and_signal_column_are_accepted():
    ticks = np.round(200 * RETURNS[:, :3])
    assert len(to_trials(ticks)) == 3
    assert len(to_trials({"signal": RETURNS[:, 0], "cash": np.zeros(500)})) == 2


@pytest.mark.parametrize("source_type", ["frame", "csv", "parquet"])
@pytest.mark.parametrize("days", [DAYS, DAYS.rename("date"), DAYS.astype(str)])
def test_transposed_table_is_rejected(tmp_path, source_type, days):
    frame = pd.DataFrame(RETURNS, days).add_prefix("s").T
    with pytest.raises(OverfitError, match="transpose"):
        to_trials(make_source(source_type, frame, tmp_path))


def test_transposed_parquet_with_date_objects_is_rejected(tmp_path):
    frame = pd.DataFrame(RETURNS, DAYS.date).add_prefix("s").T
    with pytest.raises(OverfitError, match=r"transpose|not a readable Parquet"):
        to_trials(make_source("parquet", frame, tmp_path))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("trial_count", "rho"), [(20, 0.5), (100, 0.1), (300, 0.8)])
def test_transposed_array_is_rejected(seed, trial_count, rho):
    with pytest.raises(OverfitError, match="transpose"):
        to_trials(draw_noise(np.random.default_rng(seed), 1000, trial_count, rho).T)


@pytest.mark.parametrize("seed", range(10))
def test_more_trials_than_periods_is_accepted(seed):
    rng = np.random.default_rng(seed)
    skilled = draw_noise(rng, 60, 150, rho=0.9) + 0.7
    for returns in (
        draw_noise(rng, 12, 300),
        np.hstack([skilled, -skilled]),
        draw_noise(rng, 60, 300) - rng.uniform(0, 1, 300),
        draw_ar1(rng, 0.5, 60, 300),
        smooth_returns(draw_noise(rng, 321, 400), np.ones(21)),
        draw_crashes(rng, 60, 300, rate=0.08),
        draw_grid(rng, 250, 400),
    ):
        assert len(to_trials(returns)) == returns.shape[1]
