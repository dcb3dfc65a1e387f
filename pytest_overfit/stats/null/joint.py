"""Calibrated FWER, DSR and adjusted p-values under the joint null of a search."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri

from pytest_overfit.stats.arrays import MAX_PROBABILITY, FloatArray, compute_empirical_tails
from pytest_overfit.stats.null.blend import Blend
from pytest_overfit.stats.null.group import MIN_PROBABILITY, iter_union_estimates
from pytest_overfit.stats.null.margins import Margins, convert_tail_to_z
from pytest_overfit.stats.null.rounds import IterativeFit
from pytest_overfit.stats.null.sampling import (
    DRAWS,
    Estimate,
    Stream,
    draw_independent_max,
    estimate_mean,
    refine_estimate,
    schedule_batches,
)
from pytest_overfit.stats.null.search import Search
from pytest_overfit.stats.null.sequential import ALPHA, SelectionNull

FWER_RTOL, FWER_ATOL = 0.06, 0.01
EXPECTED_MAX_ERROR = 0.01
PILOT_FRACTION = 1 / 4
# The weight of the narrow band for a trial that is uncorrelated with the selected one.
NARROW_WEIGHT = 0.7
# Whatever their dependence, the trials weigh at most as this many families like the selected one.
MAX_RIVAL_WEIGHT = 6
# A trial with a larger |t|, such as one with look-ahead, is no evidence of the null's dependence.
MAX_NULL_T = 5.0
# The selected trial's deviates at which the family's mean tail is tabulated.
CURVE_KNOTS = (1.0, 2.0, 3.0, 4.0, 6.0)
# Significant trials get their own null, up to this count. Each represents its near-duplicates.
MAX_SELECTION_TESTS, DUPLICATE_CORRELATION = 32, 0.92
SIMULATED_RANKS, MAX_SIMULATED_P_VALUE = 12, 0.999


class JointNull:
    """The null distribution of a search's maximum score, relative to the selected `trial`.

    `n_unobserved` trials have no returns. They are treated as independent, with the marginal
    distribution of `trial`. Instances with the same `margins` object share cached fits.
    """

    def __init__(self, search: Search, margins: Margins, trial: int, n_unobserved: int) -> None:
        self.search, self.margins, self.trial = search, margins, trial
        self.n_unobserved, self.marginal = n_unobserved, margins.select_trials([trial])
        self.score = float(self.marginal.score[0])
        self.batch_flops = sum(group.normals.batch_flops for group in search.groups)
        # Trials with incomparable scores get the selected trial's marginal.
        outliers = search.is_ratio_outlier | search.is_ratio_outlier[trial]
        self._is_outlier = outliers | (margins.t**2 > MAX_NULL_T**2 * margins.long_run_ratio)

    def replace_t(self, t: float) -> Self:
        """Return a fixed search in which the trial and its duplicates have the t-statistic `t`."""
        clone, group, row = self.drop_selection(), self.search.group_index, self.search.row_index
        is_duplicate = (group == group[self.trial]) & (row == row[self.trial])
        clone.margins = self.margins._replace(t=np.where(is_duplicate, t, self.margins.t))
        clone.marginal = clone.margins.select_trials([self.trial])
        clone.score = float(clone.marginal.score[0])
        return clone

    def drop_selection(self) -> Self:
        """Return a copy that treats every trial as fixed in advance."""
        clone = copy(self)
        clone.selection = None
        return clone

    @cached_property
    def selection_fits(self) -> tuple[IterativeFit, Blend | None]:
        """The trial's fits as the result of the search's rounds, and as a blend of the others.

        A trial below the expected maximum fails anyway, so only known rounds apply to it.
        """
        group, row = self.search.group_index[self.trial], int(self.search.row_index[self.trial])
        rounds, blends = self.search.get_models(int(group), self.margins)
        may_pass = self.score >= float(self._draw_fixed(0, int(PILOT_FRACTION * DRAWS)).mean())
        fit = rounds.fit_row(row, tests_order=may_pass)
        rank = fit.null.sampler.rank if fit.null else 0
        return fit, blends.find_blend(row, rank) if may_pass else None

    @cached_property
    def selection(self) -> SelectionNull | None:
        """The null of `selection_fits` with the highest critical value, if selection raises it."""
        nulls = [fit.null for fit in self.selection_fits if fit and fit.null]
        return max(nulls, key=lambda null: null.distribution.invert_tail(ALPHA), default=None)

    def score_to_z(self, score: float) -> float:
        """Return `score` as a normal deviate of the trial's marginal null distribution."""
        return float(self.marginal.score_to_z(score)[0])

    def compute_dsr(self, expected_max: float) -> float:
        """Return Phi(z(score) - z(expected_max)): Bailey and Lopez de Prado's DSR, calibrated."""
        return float(ndtr(self.score_to_z(self.score) - self.score_to_z(expected_max)))

    def compute_tails(self, score: float) -> FloatArray:
        """Return each trial's null probability of reaching `score`.

        The narrow band is unbiased but noisy. Its noise averages out over uncorrelated trials, but
        not over the selected trial and its near-duplicates.
        """
        decorrelation = np.maximum(1 - self.search.get_correlations(self.trial) ** 2 - 1e-5, 0)
        tails = self.margins.compute_tails(score, NARROW_WEIGHT * decorrelation)
        return np.where(self._is_outlier, tails[self.trial], tails)

    def compute_mean_tail(self, score: float) -> float:
        """Return the mean of `compute_tails` over the distinct trials, up to MAX_RIVAL_WEIGHT."""
        tails = self.compute_tails(score)
        own_tail = tails[self.trial]
        return float(min(tails[self.search.distinct_trials].mean(), MAX_RIVAL_WEIGHT * own_tail))

    def compute_bonferroni_bound(self) -> float:
        """Return the expected number of null trials that reach the score, which bounds the FWER."""
        observed = len(self.search.distinct_trials) * self.compute_mean_tail(self.score)
        return float(observed + self.n_unobserved * ndtr(-self.score_to_z(self.score)))

    def estimate_fwer(self, thresholds: Sequence[float] = (), error_scale: float = 1) -> Estimate:
        """Estimate P(null maximum >= score): Westfall and Young's max-T adjusted p-value.

        `error_scale` multiplies the tolerance.
        """
        search, tails = self.search, self.compute_tails(self.score)
        refine = partial(refine_estimate, thresholds=thresholds, batch_flops=self.batch_flops)
        unobserved_miss = self.n_unobserved * log_ndtr(self.score_to_z(self.score))

        def estimate_union(limits: FloatArray, weight: int) -> Estimate:
            log_miss = unobserved_miss + weight * log_ndtr(limits[search.singletons]).sum()
            streams = [
                iter_union_estimates(g, limits[g.members], error_scale) for g in search.joint_groups
            ]
            return refine(
                _combine_independent(streams, log_miss, weight),
                tolerance=lambda p: (
                    error_scale * min(FWER_RTOL * p, FWER_ATOL) + MIN_PROBABILITY / 100
                ),
            )

        estimate = estimate_union(limits := convert_tail_to_z(tails), 1)
        # The min-p bound cannot bind unless tails above half its weight supply half the estimate.
        excess = tails[search.distinct_trials] - MAX_RIVAL_WEIGHT / 2 * tails[self.trial]
        if excess[excess > 0].sum() > estimate.value / 2:
            equal_limits = np.full(len(limits), limits[self.trial])
            estimate = min(estimate, estimate_union(equal_limits, MAX_RIVAL_WEIGHT))
        if selection := self.selection:
            z = self.marginal.drop_narrow_band().compute_z()[0]
            group_size = len(search.groups[search.group_index[self.trial]].members)
            log_miss = (self.n_unobserved + len(search.distinct_trials) - group_size) * log_ndtr(z)
            selected = _combine_independent([selection.iter_tail_estimates(z)], log_miss, 1)
            flops = self.batch_flops + selection.sampler.batch_flops
            estimate = max(estimate, refine(selected, tolerance=lambda _: 1, batch_flops=flops))
        return Estimate(min(max(estimate.value, MIN_PROBABILITY), 1.0), estimate.error)

    def estimate_expected_max(self, dsr_thresholds: Sequence[float] = ()) -> Estimate:
        """Estimate the mean of `draw_max_scores`, floored at zero."""

        def iter_estimates() -> Iterator[Estimate]:
            blocks = {}
            for batch, draws in schedule_batches(PILOT_FRACTION):
                blocks[batch] = self.draw_max_scores(batch, draws).mean(axis=(1, 2))
                yield estimate_mean(blocks.values())

        value, error = refine_estimate(
            iter_estimates(),
            tolerance=lambda mean: EXPECTED_MAX_ERROR * max(mean / 2, 1),
            thresholds=dsr_thresholds,
            batch_flops=self.batch_flops,
            transform=self.compute_dsr,
        )
        return Estimate(max(round(value, 12), 0.0), error)

    def draw_max_scores(self, batch: int = 0, draws: int = DRAWS) -> FloatArray:
        """Draw the null maximum score, with shape (blocks, antithetic pair, draws)."""
        maxima = self._draw_fixed(batch, draws)
        if not self.selection:
            return maxima
        # Take the maximum by quantile, so that the larger tail applies, as in `estimate_fwer`.
        z = self.selection.distribution.invert_tail(compute_empirical_tails(maxima))
        return np.maximum(maxima, np.interp(z, *self._wide_curve))

    def _draw_fixed(self, batch: int, draws: int) -> FloatArray:
        z = self.search.draw_max_z(batch, draws)
        z = np.sign(z) * np.interp(np.abs(z), *self._family_curve)
        unobserved = draw_independent_max(self.n_unobserved, Stream.UNOBSERVED_TRIALS, batch, draws)
        z = np.maximum(z, unobserved)
        return np.asarray(np.sign(z) * np.interp(np.abs(z), *self._wide_curve))

    @cached_property
    def _wide_curve(self) -> tuple[FloatArray, FloatArray]:
        return self.marginal.drop_narrow_band().tabulate_z()

    @cached_property
    def _family_curve(self) -> tuple[FloatArray, FloatArray]:
        """The deviates of the family's mean tail, and of the selected trial, at equal scores."""
        scores = np.interp(CURVE_KNOTS, *self._wide_curve)
        tails = np.minimum.accumulate([0.5, *map(self.compute_mean_tail, scores)])
        return convert_tail_to_z(tails), np.minimum([0, *CURVE_KNOTS], self._wide_curve[0][-1])


def _combine_independent(
    streams: Sequence[Iterator[Estimate]], log_other_miss: float, weight: int
) -> Iterator[Estimate]:
    """Yield 1 - prod(1 - p)^weight over independent events, with its error by the delta method."""
    while True:
        values, errors = np.reshape([next(stream) for stream in streams], (-1, 2)).T
        log_miss = log_other_miss + weight * np.log1p(-np.minimum(values, MAX_PROBABILITY)).sum()
        error = weight * np.linalg.norm(np.exp(log_miss) / np.maximum(1 - values, 1e-16) * errors)
        yield Estimate(float(-np.expm1(log_miss)), float(error))


def compute_adjusted_p_values(
    search: Search, margins: Margins, n_unobserved: int, level: float
) -> FloatArray:
    """Return the FWER that each trial would have as the selected one; 1 for a flat trial.

    It is simulated at some ranks, including two that bracket `level`, and interpolated between.
    """
    varying, p_values = np.flatnonzero(search.group_index >= 0), np.ones(len(margins.t))
    order = varying[np.argsort(-margins.score[varying], kind="stable")]
    simulated: dict[int, float] = {}

    def exceeds_level(rank: int) -> bool:
        null = JointNull(search, margins, int(order[rank]), n_unobserved).drop_selection()
        simulated[rank] = null.estimate_fwer((level,)).value
        return simulated[rank] > level

    for rank in np.unique(np.geomspace(1, len(order), SIMULATED_RANKS).round().astype(int) - 1):
        if exceeds_level(rank) and simulated[rank] > MAX_SIMULATED_P_VALUE:
            break
    last = max((rank for rank, p in simulated.items() if p <= level), default=-1)
    following = min((rank for rank in simulated if rank > last), default=len(order))
    bisect_left(range(len(order)), True, last + 1, following, key=exceeds_level)
    ranks, scores = sorted(simulated), -margins.score[order]
    probits = ndtri(np.minimum([simulated[rank] for rank in ranks], 1 - 1e-12))
    p_values[order] = ndtr(np.interp(scores, scores[ranks], probits))

    pending = order[p_values[order] <= level]
    for remaining in reversed(range(MAX_SELECTION_TESTS)):
        if not len(pending):
            break
        null = JointNull(search, margins, int(pending[0]), n_unobserved)
        is_similar = search.get_correlations(null.trial)[pending] > DUPLICATE_CORRELATION
        if null.selection:
            trials = pending[is_similar] if remaining else pending
            z = margins.select_trials(trials).drop_narrow_band().compute_z()
            p_values[trials] = np.maximum(
                p_values[trials], null.selection.distribution.compute_tail(z)
            )
        pending = pending[~is_similar]
    return p_values
