"""Standardisation of a panel of returns, and its per-trial statistics."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from pytest_overfit.stats.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    Number,
    PackedBits,
    count_bits,
    dot_rows,
    iter_slices,
)
from pytest_overfit.stats.spectrum import Moments, estimate_long_run_variance
from pytest_overfit.utils.progress import track_progress

CHUNK_VALUES = 400_000
# A trial is flat if its sd is below this fraction of its mean, or below this absolute value.
FLAT_RTOL, FLAT_ATOL = 1e-6, 1e-15


class Panel(NamedTuple):
    """Trials on one time axis. `rows` returns a new array for a slice of them, NaN if missing."""

    n_trials: int
    n_periods: int
    rows: Callable[[slice], FloatArray]


class Profile(NamedTuple):
    """One value per trial. Trades are the periods whose return is neither missing nor zero."""

    observations: IntArray
    mean: FloatArray
    sd: FloatArray
    """Zero for a flat trial."""
    trades: IntArray
    trade_norm: FloatArray
    """The root sum of squares of the centred trades. The fields below use them scaled by it."""
    cubes: FloatArray
    fourth_powers: FloatArray
    sixth_powers: FloatArray
    autocorrelation: FloatArray
    long_run_ratio: FloatArray
    dimension: FloatArray
    narrow_ratio: FloatArray
    narrow_dimension: FloatArray
    has_drift: BoolArray

    def select_trials(self, index: IntArray | BoolArray) -> Profile:
        return Profile._make(field[index] for field in self)

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        return cls._make(np.concatenate(fields) for fields in zip(*parts, strict=True))


class StandardisedPanel(NamedTuple):
    profile: Profile
    unit_rows: FloatArray
    """Centred returns of unit norm as float32, 0 where missing. Products are correlations."""
    trade_mask: PackedBits
    period_mask: BoolArray
    """The periods that at least one non-flat trial observes."""


def is_varying(sd: Number, mean: Number) -> BoolArray:
    """Return whether `sd` exceeds rounding error."""
    return np.asarray(sd > np.maximum(FLAT_RTOL * np.abs(mean), FLAT_ATOL))


def standardise_panel(panel: Panel) -> StandardisedPanel:
    """Centre, scale and profile each trial, in cache-sized chunks of trials."""
    trials, periods = panel.n_trials, panel.n_periods
    unit_rows = np.empty((trials, periods), np.float32)
    trade_mask = np.empty((trials, -(-periods // 8)), np.uint8)
    period_mask = np.zeros(periods, bool)
    observations, trades = np.full((2, trials), periods)
    mean, sd, trade_norm = np.empty((3, trials))
    moments = Moments.allocate_rows(trials, periods)
    chunks = list(iter_slices(trials, max(CHUNK_VALUES // periods, 4)))
    for chunk in track_progress(chunks, "reading trials"):
        values = panel.rows(chunk)
        total, is_trade = values.sum(axis=1), values != 0
        missing = np.isnan(values) if np.isnan(total).any() else None
        if missing is not None:
            np.copyto(values, 0, where=missing)
            total, is_trade = values.sum(axis=1), is_trade & ~missing
            observations[chunk] -= count_bits(np.packbits(missing, axis=1))
        trade_mask[chunk] = np.packbits(is_trade, axis=1)
        trades[chunk] = count_bits(trade_mask[chunk])
        is_dense = (trades[chunk] == periods).all()
        if not is_dense:
            weights, trade_norm[chunk] = _centre_trades(values, is_trade, trades[chunk], total)

        mean[chunk] = total / np.maximum(observations[chunk], 1)
        values -= mean[chunk, None]
        if missing is not None:
            np.copyto(values, 0, where=missing)
        norm = np.sqrt(dot_rows(values, values))
        sample_sd = norm / np.sqrt(np.maximum(observations[chunk] - 1, 1))
        varies = is_varying(sample_sd, mean[chunk])
        sd[chunk] = np.where(varies, sample_sd, 0)
        np.multiply(values, _invert_norms(norm, varies), out=unit_rows[chunk], casting="same_kind")
        period_mask |= varies.any() if missing is None else ~missing[varies].all(axis=0)
        if is_dense:
            weights, trade_norm[chunk] = unit_rows[chunk], norm
        moments.fill_rows(chunk.start, weights, trades[chunk])

    shape = moments.cubes, moments.fourth_powers, moments.sixth_powers, moments.autocorrelation
    long_run = estimate_long_run_variance(moments, trades)
    profile = Profile._make([observations, mean, sd, trades, trade_norm, *shape, *long_run])
    return StandardisedPanel(profile, unit_rows, trade_mask, period_mask)


def _centre_trades(
    values: FloatArray, is_trade: BoolArray, trades: IntArray, total: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each row's trades left-aligned, centred and normalised, and their original norms."""
    trade_mean = total / np.maximum(trades, 1)
    packed = np.zeros((len(values), int(trades.max(initial=1))))
    for i, n in enumerate(trades.tolist()):
        np.subtract(values[i][is_trade[i]], trade_mean[i], out=packed[i, :n])
    norm = np.sqrt(dot_rows(packed, packed))
    packed *= _invert_norms(norm, norm > FLAT_RTOL * np.abs(trade_mean))
    return packed.astype(np.float32), norm


def _invert_norms(norm: FloatArray, where: BoolArray) -> FloatArray:
    return np.asarray(np.divide(1, norm, out=np.zeros(len(norm)), where=where))[:, None]
