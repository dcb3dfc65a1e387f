"""The null distribution of a search that chose trials from the results of earlier trials.

Each chosen trial is a weighted sum of earlier trials, its parents, plus a residual. In each null
draw the weights move to the trials that hold the parents' ranks in that draw, and the residual
keeps its own draw. For exchangeable trials the ranks are independent of the order statistics, so
this is exact for weights that depend on the ranking alone.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, log_ndtr, ndtri_exp

from pytest_overfit.stats.arrays import FloatArray, IntArray, Number, compute_empirical_tails
from pytest_overfit.stats.null.margins import MAX_Z, convert_t_to_z
from pytest_overfit.stats.null.sampling import (
    BLOCKS,
    CorrelatedNormals,
    Estimate,
    Stream,
    create_rng,
)

# The significance level at which critical values are compared.
ALPHA = 0.05
# Ranks overstate the lift in a smooth grid, so the bias that the claimed trial shows bounds it.
MAX_LIFT_PER_BIAS = 2
# Antithetic pairs per block, and the limits on the values that a batch holds and that it ranks.
PILOT_DRAWS, MAX_DRAWS, MAX_BATCH_VALUES, MAX_RANKED_VALUES = 8, 64, 8_000_000, 500_000_000
FLOPS_PER_RANKED_VALUE = 300
# Sorting is faster than inserting more rows than this.
MAX_INSERTED_ROWS = 12
# For a grid of ln n: the mean maximum of n normals, and the mean of its top decile.
_LOG_COUNTS = np.linspace(-2, 14, 33)
_QUANTILES = ndtri_exp(np.log((np.arange(500) + 0.5) / 500) / np.exp(_LOG_COUNTS)[:, None])
_MEANS, _TOP_MEANS = _QUANTILES.mean(axis=1), _QUANTILES[:, -50:].mean(axis=1)


class ShiftedMaximum(NamedTuple):
    """The distribution of `shift` plus the maximum of `n` standard normals: Phi(z - shift)^n.

    It is exact for the best single trial and for a fixed blend, and has a normal upper tail.
    """

    shift: float
    n: float

    @classmethod
    def from_draws(cls, draws: FloatArray) -> ShiftedMaximum:
        """Match the mean of `draws` and the mean of their top decile."""
        top_mean = np.sort(draws)[-len(draws) // 10 :].mean()
        log_count = np.interp(draws.mean() - top_mean, _MEANS - _TOP_MEANS, _LOG_COUNTS)
        shift = top_mean - np.interp(log_count, _LOG_COUNTS, _TOP_MEANS)
        return cls(float(shift), float(np.exp(log_count)))

    def compute_tail(self, z: FloatArray | float) -> Number:
        return -np.expm1(self.n * log_ndtr(z - self.shift))

    def invert_tail(self, tail: FloatArray | float) -> Number:
        return self.shift + ndtri_exp(np.log1p(-tail) / self.n)


class Link(NamedTuple):
    """The regression of one row of a group on the `parents`, which are rows of earlier rounds."""

    row: int
    parents: IntArray
    ranks: IntArray
    """Each parent's rank by t among the rows of earlier rounds, in ascending order."""
    weights: FloatArray
    offset: float
    """The part of the row's t that the earlier rows predict and the parents do not."""
    proportional: FloatArray | None = None
    """The part of `weights` that is proportional to the parents' t, or to their centred t."""
    is_centred: bool = False

    def draw_shift(self, ordered: FloatArray, fixed: FloatArray) -> FloatArray:
        """Return the change of the row's `fixed` draws. `ordered` has the sorted earlier draws."""
        values = ordered[self.ranks]
        shift = self.weights @ (values - fixed[self.parents]) + self.offset
        if self.proportional is not None:
            # These weights follow a draw in magnitude as well as in rank, so they score its norm.
            by_rank = self.proportional @ values
            norm = np.linalg.norm(values - self.is_centred * values.mean(axis=0), axis=0)
            shift += np.copysign(np.linalg.norm(self.proportional) * norm, by_rank) - by_rank
        return np.asarray(shift)


class Round(NamedTuple):
    earlier: IntArray
    """The rows whose results became visible since the previous round."""
    links: Sequence[Link]
    rows: IntArray
    """The rows of this round. Each follows the link that it is most correlated with."""


class SequentialSampler:
    """Null draws of a group's maximum. `rank` is the dimension that its rows span; 0 if unknown."""

    def __init__(self, normals: CorrelatedNormals, rounds: Sequence[Round], rank: int) -> None:
        self._normals, self.rounds, self.rank = normals, rounds, rank
        self._followers = [_match_links(normals.loadings, current) for current in rounds]
        values = 2 * BLOCKS * len(normals.loadings)
        limit = min(MAX_BATCH_VALUES, MAX_RANKED_VALUES // len(rounds)) // values
        self._max_draws = int(np.clip(limit, 4, MAX_DRAWS))
        self.batch_flops = FLOPS_PER_RANKED_VALUE * self._max_draws * values * len(rounds)
        self._cache: dict[tuple[int, int], tuple[FloatArray, FloatArray, FloatArray]] = {}

    def draw_maxima(self, batch: int, size: int) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the maxima with and without selection, and each row's mean selection bias."""
        if (key := (batch, min(size, self._max_draws))) in self._cache:
            return self._cache[key]
        fixed = self._normals.get_batch(*key).to_matrix()
        draws, ordered, size = fixed.copy(), np.empty_like(fixed), 0
        for (earlier, links, rows), (indices, scales) in zip(
            self.rounds, self._followers, strict=True
        ):
            _merge_sorted(ordered[: size + len(earlier)], draws[earlier])
            size += len(earlier)
            shifts = np.array([link.draw_shift(ordered, fixed) for link in links])
            draws[rows] = np.clip(fixed[rows] + scales * shifts[indices], -MAX_Z, MAX_Z)
        maxima = draws.max(axis=0)
        if self.rank:  # No combination of the rows exceeds the norm of the draw (Scheffe).
            maxima = np.minimum(maxima, np.sqrt(chdtri(self.rank, compute_empirical_tails(maxima))))
        return self._cache.setdefault(key, (maxima, fixed.max(axis=0), draws.mean(axis=1)))


def _match_links(loadings: FloatArray, current: Round) -> tuple[IntArray, FloatArray]:
    """Return each row's most correlated link, and a column of those correlations."""
    if len(current.links) == len(current.rows):
        return np.arange(len(current.rows)), np.ones((len(current.rows), 1))
    correlations = loadings[current.rows] @ loadings[[link.row for link in current.links]].T
    indices = np.abs(correlations).argmax(axis=1)
    return indices, np.take_along_axis(correlations, indices[:, None], axis=1)


def _merge_sorted(ordered: FloatArray, rows: FloatArray) -> None:
    """Append `rows` as the last rows of `ordered`, keeping each column in ascending order."""
    start = len(ordered) - len(rows)
    if len(rows) > MAX_INSERTED_ROWS:
        ordered[start:] = rows
        ordered[:] = np.sort(np.ascontiguousarray(ordered.T)).T
        return
    for end, row in enumerate(rows, start):
        ordered[end] = np.inf
        shifted = ordered[1 : end + 1]
        np.minimum(shifted, np.maximum(ordered[:end], row), out=shifted)
        np.minimum(ordered[0], row, out=ordered[0])


class SelectionNull:
    """The null maximum as a normal deviate of one trial, whose t has `dof` degrees of freedom.

    `bias` is the selection bias of that trial, in standard errors.
    """

    def __init__(self, sampler: SequentialSampler, dof: float, bias: float) -> None:
        self.sampler, self._dof, self._excess = sampler, dof, 0.0
        selected, fixed = map(ShiftedMaximum.from_draws, self._draw_maxima(0, PILOT_DRAWS))
        lift = float(selected.invert_tail(ALPHA) - fixed.invert_tail(ALPHA))
        self.lift = min(lift, MAX_LIFT_PER_BIAS * bias)
        """The increase in the critical value at ALPHA that is due to selection."""
        self._excess = lift - self.lift

    @cached_property
    def distribution(self) -> ShiftedMaximum:
        return ShiftedMaximum.from_draws(self._draw_maxima(0, MAX_DRAWS)[0])

    def iter_tail_estimates(self, z: float) -> Iterator[Estimate]:
        """Yield successively refined estimates of P(null maximum >= `z`)."""
        draws = np.empty(0)
        for batch in count():
            draws = np.append(draws, self._draw_maxima(batch, MAX_DRAWS)[0])
            tail = ShiftedMaximum.from_draws(draws).compute_tail
            # The mean of the top decile has about twice the standard error of the overall mean.
            error = 2 * float(draws.std()) / np.sqrt(len(draws))
            yield Estimate(tail(z), (tail(z - error) - tail(z + error)) / 2)

    def _draw_maxima(self, batch: int, size: int) -> FloatArray:
        """Return the maxima with and without selection, allowing for the estimated variance."""
        maxima = np.array(self.sampler.draw_maxima(batch, size)[:2], float)
        maxima[0] -= self._excess
        rng = create_rng(0, Stream.VARIANCES, batch)
        scales = np.sqrt(rng.chisquare(self._dof, maxima.shape[1]) / self._dof)
        return convert_t_to_z(maxima / scales, self._dof)
