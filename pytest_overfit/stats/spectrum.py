"""Moments and long-run variance of each trial's trades."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy

from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray, dot_rows, iter_slices

# A band of size v holds the v lowest-frequency sines and cosines. Sizes are half an octave apart.
BANDS = 2 * np.unique(np.round(2 ** np.arange(1.5, 30, 0.5))).astype(np.int64)
VOLATILITY_BLOCKS = 32
# The widest band, for independent returns: a third of all frequencies, or more in short records.
MAX_BAND_FRACTION, SHORT_BAND_SCALE = 1 / 3, 1.75
# Standard errors by which a narrower band must be higher, or lower, to reject a wider one.
UPPER_Z, LOWER_Z = 3.0, 3.7
# A band that is not rejected can still be biased, so back off this far from the rejected one.
BACKOFF_STEPS = 6
# The narrowest band cannot back off, so its ratio is raised by this fraction; wider ones by less.
BIAS_CORRECTION = 1 / 3
# The fixed narrow band: this many frequencies, or this fraction of them if that is more.
NARROW_BAND, NARROW_FRACTION = 12, 0.01
# Drift must be significant even among many trials: this z, within this many frequencies.
MIN_DRIFT_Z, MAX_DRIFT_BAND = 3.5, 64
# Differences of a stationary series have a ratio of 0, which would make any bias significant.
MIN_VARIANCE_RATIO = 0.05
# An outlier's ratio exceeds all but this fraction of the trials by this factor and this z.
OUTLIER_FACTOR, OUTLIER_Z, OUTLIER_FRACTION = 3.0, 3.0, 0.1
CHUNK_TRIALS = 512
MAX_UNPADDED_LENGTH = 128


class Moments(NamedTuple):
    """One row per trial."""

    cubes: FloatArray
    fourth_powers: FloatArray
    sixth_powers: FloatArray
    autocorrelation: FloatArray
    clustering: FloatArray
    """The factor by which volatility clustering inflates the variance of a variance estimate."""
    padded_length: IntArray
    energy: FloatArray
    """The energy in each of `get_bands(padded_length)`, followed by zeros."""

    @classmethod
    def allocate_rows(cls, trials: int, periods: int) -> Moments:
        energy = np.zeros((trials, len(get_bands(_pad_length(periods)))))
        return cls._make([*np.zeros((5, trials)), np.zeros(trials, int), energy])

    def fill_rows(self, start: int, weights: FloatArray, lengths: IntArray) -> None:
        """Fill the rows from `start` on. Row i of `weights` has `lengths[i]` centred values."""
        # Padding depends only on a row's length, so other trials cannot affect its rounding.
        sizes = np.array([_pad_length(n) for n in lengths.tolist()])
        for size in set(sizes.tolist()):
            rows = np.flatnonzero(sizes == size)
            group = (weights if len(rows) == len(weights) else weights[rows])[:, :size]
            if group.shape[1] < size:
                group = np.hstack([group, np.zeros((len(rows), size - group.shape[1]), np.float32)])
            index = start + rows
            self.padded_length[index], self.clustering[index] = size, _measure_clustering(group)
            self.autocorrelation[index] = dot_rows(group[:, 1:], group[:, :-1])
            powers = group * group
            self.cubes[index] = dot_rows(powers, group)
            self.fourth_powers[index] = dot_rows(powers, powers)
            powers *= group
            self.sixth_powers[index] = dot_rows(powers, powers)
            self.energy[index, : len(get_bands(size))] = _compute_band_energies(group)


@lru_cache
def get_bands(size: int) -> IntArray:
    """Return the band sizes for a record of length `size`. The last has all its frequencies."""
    return np.append(BANDS[size - 1 > BANDS], size - 1)


def _pad_length(length: int) -> int:
    return (
        max(length, 2)
        if length <= MAX_UNPADDED_LENGTH
        else int(scipy.fft.next_fast_len(length, True))
    )


def _compute_band_energies(rows: FloatArray) -> FloatArray:
    """Return the sum of |DFT|^2 over each of `get_bands`, for float32 `rows`.

    Cosines alone would give a volatile start or end double weight; with sines, weights are equal.
    """
    parts, size = scipy.fft.rfft(rows).view(np.float32), rows.shape[1]
    np.square(parts, out=parts)
    power = parts[:, 2::2] + parts[:, 3::2]
    if size % 2 == 0:
        power[:, -1] /= 2  # The Nyquist frequency has no sine term.
    energy = np.add.reduceat(power, [0, *get_bands(size)[:-1] // 2], axis=1)
    return np.asarray(2 * energy.cumsum(axis=1, dtype=float))


def _measure_clustering(weights: FloatArray) -> FloatArray:
    """Return max(1, E[a b] / E[a]^2) for the energies a and b of adjacent blocks."""
    width = max(weights.shape[1] // VOLATILITY_BLOCKS, 1)
    blocks = weights[:, : weights.shape[1] // width * width].reshape(len(weights), -1, width)
    energy = dot_rows(blocks, blocks).astype(float)
    adjacent = dot_rows(energy[:, 1:], energy[:, :-1]) / (energy.shape[1] - 1)
    mean_energy = energy.sum(axis=1) / energy.shape[1]
    return np.asarray(np.maximum(adjacent / np.maximum(mean_energy**2, 1e-30), 1))


class LongRunVariance(NamedTuple):
    ratio: FloatArray
    """Long-run variance over ordinary variance, from the widest band that is not rejected."""
    dimension: FloatArray
    """The degrees of freedom of that estimate, plus one."""
    narrow_ratio: FloatArray
    """The ratio from a narrow band: too noisy for one trial, but sensitive to weak dependence."""
    narrow_dimension: FloatArray
    has_drift: BoolArray
    """Whether the lowest frequencies have significantly more power than the rest."""


def estimate_long_run_variance(moments: Moments, lengths: IntArray) -> LongRunVariance:
    """Average the spectrum of each trial's `lengths` trades over its lowest frequencies."""
    ones, sizes = np.ones(len(lengths)), np.maximum(lengths, 2).astype(float)
    result = LongRunVariance(ones, sizes, ones.copy(), sizes.copy(), np.zeros(len(lengths), bool))
    for size in np.unique(moments.padded_length[moments.padded_length > BANDS[0]]).tolist():
        same_size = np.flatnonzero(moments.padded_length == size)
        for rows in (same_size[chunk] for chunk in iter_slices(len(same_size), CHUNK_TRIALS)):
            energy, clustering = moments.energy[rows], moments.clustering[rows]
            estimates = _estimate_ratios(size, energy, clustering, lengths[rows])
            for field, values in zip(result, estimates, strict=True):
                field[rows] = values
    return result


def find_ratio_outliers(ratio: FloatArray, dimension: FloatArray, distinct: IntArray) -> BoolArray:
    """Flag the few trials whose long-run `ratio` is significantly far above the `distinct` ones.

    The log of a ratio estimated from v frequencies has a variance of about 2 / v.
    """
    if not len(ordered := distinct[ratio[distinct].argsort(stable=True)]):
        return np.zeros(len(ratio), bool)
    reference = ordered[max(int((1 - OUTLIER_FRACTION) * len(ordered)) - 1, 0)]
    error = np.sqrt(2 / dimension + 2 / dimension[reference])
    threshold = np.maximum(OUTLIER_Z * error, np.log(OUTLIER_FACTOR))
    return np.asarray(np.log(ratio / ratio[reference]) > threshold)


def _estimate_ratios(
    size: int, energy: FloatArray, clustering: FloatArray, lengths: IntArray
) -> LongRunVariance:
    """Estimate each ratio as the mean periodogram over a band, times a bias correction.

    This is the orthonormal series estimator of Mueller (2007) and Sun (2013).
    """
    bands = get_bands(size)
    levels = np.maximum(energy[:, : len(bands)] / bands, 1e-12)
    target = max(MAX_BAND_FRACTION * size, SHORT_BAND_SCALE * size ** (2 / 3))
    widest = np.abs(np.log(bands / target)).argmin()
    rejected, has_drift = _compare_bands(levels, bands, clustering)
    selected = np.clip(rejected - BACKOFF_STEPS, 0, widest)
    correction = 1 + (selected < widest) * BIAS_CORRECTION * (BANDS[0] / bands[selected]) ** 3
    narrow_size = np.minimum(max(NARROW_BAND, NARROW_FRACTION * size) * clustering, size / 8)
    narrow = np.clip(np.searchsorted(bands, narrow_size, side="right") - 1, 0, selected)

    def estimate_band(band: IntArray) -> tuple[FloatArray, FloatArray]:
        noise = clustering * (1 / (bands[band] + 1) - 1 / size) * size / lengths
        ratio = np.maximum(levels[np.arange(len(levels)), band] * correction, MIN_VARIANCE_RATIO)
        return ratio, np.maximum(1 / (noise + 1 / lengths), 3)

    return LongRunVariance(*estimate_band(selected), *estimate_band(narrow), has_drift)


def _compare_bands(
    levels: FloatArray, bands: IntArray, clustering: FloatArray
) -> tuple[IntArray, BoolArray]:
    """Return the narrowest band that a narrower one rejects (Lepski's rule), and `has_drift`."""
    narrow, wide = np.nonzero(1.5 * bands[:, None] < bands)
    # Cube roots of chi-squared variables are close to normal (Wilson and Hilferty).
    roots = np.cbrt(levels.T, dtype=np.float32, order="C")
    error = np.outer(
        np.sqrt(2 / 9 * (1 / bands[narrow] - 1 / bands[wide]), dtype=np.float32),
        np.sqrt(clustering, dtype=np.float32),
    )
    z = (roots[narrow] / roots[wide] - 1) / error + error
    sentinel = np.int8(len(BANDS) + BACKOFF_STEPS)
    rejected = np.where((z > UPPER_Z) | (z < -LOWER_Z), wide[:, None].astype(np.int8), sentinel)
    drift_z = z[bands[narrow] <= MAX_DRIFT_BAND]
    return rejected.min(axis=0, initial=sentinel), drift_z.max(axis=0, initial=0) > MIN_DRIFT_Z
