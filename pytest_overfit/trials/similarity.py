"""How two series of returns relate: the same, rescaled, revised or different."""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from pytest_overfit.stats.arrays import FloatArray
from pytest_overfit.trials.alignment import align_pair, compute_correlation
from pytest_overfit.trials.model import Series

# Returns match if the relative RMS difference and the change in t-statistic are at most this.
MATCH_TOLERANCE = 0.02
# The same two limits for a revision of the data.
MAX_REVISION_SIZE, MAX_REVISION_SHIFT = 0.2, 0.3
# The sum of unbiased differences is within this multiple of their norm.
MAX_REVISION_BIAS = 3.0
# In order: the median error from rounding, relative to the RMS return; the number of returns that
# a price correction changes; the relative error that is floating-point noise.
MAX_ROUNDING_ERROR, MAX_CORRECTED_RETURNS, MAX_FLOAT_ERROR = 0.05, 6, 1e-9
# On fewer periods, unrelated series may look like copies.
MIN_OVERLAP_PERIODS = 20
NEAR_DUPLICATE_CORRELATION = 0.9
# Adding a missing shift to a slow signal leaves a correlation of up to about 0.99.
SAME_STRATEGY_CORRELATION = 0.999


class SeriesRelation(IntEnum):
    """In order of similarity. Ledgers define a trial by `REVISED` and above."""

    UNRELATED = 0
    NEAR_DUPLICATE = 1
    REVISED = 2
    """A data revision flips a few positions without bias. Costs and clipping are biased."""
    RESCALED = 3
    IDENTICAL = 4


class SeriesComparison(NamedTuple):
    """From old returns x to new returns y = scale * (x + d), on their `overlap` shared periods."""

    relation: SeriesRelation
    overlap: int
    correlation: float
    scale: float = 1.0
    t_shift: float = 0.0
    """sum(d) / |x|, which is the change in the t-statistic."""
    distance: float = 0.0
    """|d| / |x|."""

    @property
    def is_close(self) -> bool:
        """Whether the change is as small as a revision of the data, whatever its pattern."""
        is_small = self.distance <= MAX_REVISION_SIZE and abs(self.t_shift) <= MAX_REVISION_SHIFT
        return is_small and self.relation is not SeriesRelation.UNRELATED

    @property
    def is_copy(self) -> bool:
        return self.relation >= SeriesRelation.RESCALED

    @property
    def is_same_strategy(self) -> bool:
        """Whether the returns differ by no more than leverage and a fee."""
        is_correlated = self.correlation > SAME_STRATEGY_CORRELATION
        return self.is_copy or (is_correlated and self.overlap >= MIN_OVERLAP_PERIODS)


def compare_series(old: Series, new: Series, *, exact: bool = False) -> SeriesComparison:
    """Return how `new` relates to `old`.

    `exact` is as in `align_pair`, and also requires undated series to have the same gaps.
    """
    before, after, dates = align_pair(old, new, exact=exact).drop_missing()
    if exact and dates is None and not len(old.observed) == len(before) == len(new.observed):
        return SeriesComparison(SeriesRelation.UNRELATED, 0, 0.0)
    correlation = compute_correlation(before, after)
    unrelated = SeriesComparison(SeriesRelation.UNRELATED, len(before), correlation)
    if (len(before) or (exact and dates is None)) and are_values_close(before, after):
        return unrelated._replace(relation=SeriesRelation.IDENTICAL)
    norm = math.sqrt(before @ before)
    min_product = NEAR_DUPLICATE_CORRELATION * norm * math.sqrt(after @ after)
    if len(before) < MIN_OVERLAP_PERIODS or before @ after <= min_product:
        return unrelated
    # The median is exact when only a few periods differ. Small returns are mostly rounding.
    rms = norm / math.sqrt(len(before))
    is_large = np.abs(before) >= rms / 2
    scale = float(f"{np.median(after[is_large] / before[is_large]):.12g}")
    if scale <= 0:
        return unrelated
    delta = after / scale - before
    distance, bias = math.sqrt(delta @ delta), float(delta.sum())
    errors = np.abs(delta) / rms
    # A data revision changes most returns slightly, or a few greatly; a code change does neither.
    is_revision = (
        MAX_FLOAT_ERROR < np.median(errors[is_large]) <= MAX_ROUNDING_ERROR
        or np.sum(errors > MATCH_TOLERANCE) <= MAX_CORRECTED_RETURNS
    )
    change = unrelated._replace(
        relation=SeriesRelation.NEAR_DUPLICATE,
        scale=scale,
        t_shift=bias / norm,
        distance=distance / norm,
    )
    if max(distance, abs(bias)) <= MATCH_TOLERANCE * norm:
        return change._replace(relation=SeriesRelation.RESCALED)
    if change.is_close and is_revision and abs(bias) <= MAX_REVISION_BIAS * distance:
        return change._replace(relation=SeriesRelation.REVISED)
    return change


def compare_revision(old: Series, new: Series) -> SeriesComparison:
    """Compare on equal dates. `new` is unrelated unless it has over half of those of `old`."""
    comparison = compare_series(old, new, exact=True)
    is_covered = 2 * comparison.overlap > len(old.observed)
    return comparison if is_covered else comparison._replace(relation=SeriesRelation.UNRELATED)


def are_identical(old: Series, new: Series) -> bool:
    return compare_series(old, new, exact=True).relation is SeriesRelation.IDENTICAL


def are_values_close(before: FloatArray, after: FloatArray) -> bool:
    delta = after - before
    tolerance = MATCH_TOLERANCE * math.sqrt(before @ before)
    return bool(math.sqrt(delta @ delta) <= tolerance and abs(delta.sum()) <= tolerance)
