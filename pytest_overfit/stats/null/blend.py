"""Finding whether a trial is a blend of the others, which makes it a later round than they are."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import ndtri

from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray
from pytest_overfit.stats.null.group import Group
from pytest_overfit.stats.null.margins import Margins
from pytest_overfit.stats.null.rounds import Schedule
from pytest_overfit.stats.null.sequential import (
    ALPHA,
    Link,
    Round,
    SelectionNull,
    SequentialSampler,
)
from pytest_overfit.stats.regression import find_redundant_rows, fit_stepwise

# Standard errors by which a blend must exceed its best component.
MIN_GAIN = 0.1
# A trial is a component only if its weight exceeds this fraction of the largest.
MIN_RELATIVE_WEIGHT = 0.05
# A dense composite can have a very high score, so spurious correlation must almost never admit one.
COMPOSITE_DEVIANCE = 50.0
# Blends in one family explain each other, so the trial is refitted without the trials whose squared
# correlation with it exceeds each of these limits in turn.
EXCLUSION_R2 = (0.85, 0.6, 0.4, 0.28, 0.14, 0.07)
# Refitting stops once R^2 falls below this fraction of the R^2 on all trials.
MIN_R2_RATIO = 0.8
# The R^2 of two fits can differ by this much through sampling error.
R2_TOLERANCE = 0.005
# Standard errors by which a blend must raise the critical value. Any grid point resembles a blend
# once its neighbours are excluded, so a refit must raise it more.
MIN_LIFT, MIN_REFIT_LIFT = 0.1, 0.3
# Other blends are searched for among this many trials with the largest |t|.
MAX_EXTREME_TRIALS = 200
# Blends were selected on performance if this fraction of them exceed the other trials' median t.
MIN_WIN_RATE = 0.85


class Blend(NamedTuple):
    null: SelectionNull
    components: IntArray
    """Trial indices, in descending order of absolute weight."""
    r_squared: float


class BlendDetector:
    """Regressions of a group's rows on each other. `margins` has one entry per row."""

    def __init__(self, group: Group, margins: Margins, schedule: Schedule) -> None:
        self._group, self._margins, self._last_row = group, margins, schedule.positions.argmax()
        self._order = np.argsort(margins.t, kind="stable")

    def find_blend(self, row: int, rank: int) -> Blend | None:
        """Return the fit of `row` on the other rows that has the highest critical value, if any."""
        blends, t, normals = [], self._margins.t, self._group.normals
        rho_squared = np.square(normals.loadings @ normals.loadings[row])
        duplicates = np.flatnonzero(rho_squared >= EXCLUSION_R2[0])
        for link, ranked, r_squared, min_lift in self._iter_fits(row, rho_squared):
            if (gain := link.weights @ t[link.parents] - t[ranked[-1]]) <= MIN_GAIN:
                continue
            later = Round(ranked, [link], np.setdiff1d(duplicates, ranked))
            sampler = SequentialSampler(normals, [later], rank)
            null = SelectionNull(sampler, float(self._margins.dimension[row]) - 1, float(gain))
            if null.lift > min_lift:
                magnitude = np.abs(link.weights)
                count = np.count_nonzero(magnitude > MIN_RELATIVE_WEIGHT * magnitude.max())
                rows = link.parents[np.argsort(-magnitude, kind="stable")[:count]]
                blends.append(Blend(null, self._group.members[rows], r_squared))
        # Among portfolios that all combine each other, only the order can reveal a blend.
        if not blends or (row != self._last_row and not self._is_base_trial.any()):
            return None
        return max(blends, key=lambda blend: blend.null.distribution.invert_tail(ALPHA))

    def _iter_fits(
        self, row: int, rho_squared: FloatArray
    ) -> Iterator[tuple[Link, IntArray, float, float]]:
        """Yield each fit, with the rows that it was fitted on, its R^2 and its minimum lift."""
        ranked = self._order[self._order != row]
        if not len(ranked):
            return
        link, r_squared = self._fit_link(row, ranked)
        if not r_squared:
            return
        yield link, ranked, r_squared, MIN_LIFT
        min_r_squared, max_rho_squared = MIN_R2_RATIO * r_squared, rho_squared[ranked].max()
        for limit in EXCLUSION_R2:
            mask = (self._is_base_trial & (rho_squared < limit))[ranked]
            if mask.all():
                continue
            if mask.sum() < 2:
                return
            link, refitted = self._fit_link(row, ranked[mask])
            # Excluding a component loses its whole R^2, unlike excluding another blend.
            max_loss = rho_squared[ranked[~mask]].max() / 2 + R2_TOLERANCE
            if r_squared - refitted > max_loss or refitted <= min_r_squared:
                return
            ranked, r_squared = ranked[mask], refitted
            yield link, ranked, r_squared, MIN_REFIT_LIFT if max_rho_squared >= limit else MIN_LIFT

    def _fit_link(self, row: int, ranked: IntArray) -> tuple[Link, float]:
        """Return the fit of `row` on `ranked`, the rows in ascending order of t, and its R^2."""
        loadings, marginal = self._group.normals.loadings, self._margins.select_trials([row])
        allowed, t = np.zeros(len(loadings), bool), self._margins.t[ranked]
        allowed[ranked] = True
        band, band_weights, composites = _build_composites(loadings, ranked, t)
        # Heavy tails increase spurious correlations.
        kurtosis = 3 + marginal.excess_kurtosis[0] * marginal.trades[0]
        deviance = COMPOSITE_DEVIANCE * kurtosis / 3 * (np.ptp(band_weights, axis=1) > 0)
        observations = marginal.count_independent_trades()[0]
        indices, fitted, r_squared = fit_stepwise(
            loadings[row], loadings, observations, allowed, composites, deviance
        )
        is_row, by_row = indices < len(loadings), np.zeros(len(loadings))
        by_row[indices[is_row]] = fitted[is_row]
        by_band = fitted[~is_row] @ band_weights[indices[~is_row] - len(loadings)]
        weights = by_row[ranked] + by_band[band]
        # A trial whose t is far below the fitted value retains only part of the selection bias.
        offset = min(float(marginal.t[0] + np.sqrt(1 - r_squared) - weights @ t), 0)
        ranks = np.flatnonzero(weights)
        weights = weights[ranks].astype(np.float32)
        projection = _project_weights(weights, t[ranks]) if r_squared else (None, False)
        return Link(row, ranked[ranks], ranks, weights, offset, *projection), r_squared

    @cached_property
    def _is_base_trial(self) -> BoolArray:
        """Flags for rows that are unlikely to be blends. All false if most are fixed portfolios."""
        margins = self._margins
        # Under the null, a trial that is significant after Bonferroni is probably a blend.
        is_base = margins.t / np.sqrt(margins.long_run_ratio) < -ndtri(ALPHA / len(margins.t))
        # With far fewer rows than periods, linear dependence is not spurious.
        limit = min(MAX_EXTREME_TRIALS, max(int(np.median(margins.trades)) // 2, 1))
        extremes = np.argsort(-np.abs(margins.t), kind="stable")[:limit]
        extremes = extremes[extremes < self._group.normals.directions]
        is_blend = find_redundant_rows(self._group.normals.loadings[extremes])
        t = margins.t[extremes]
        # Portfolios fixed in advance are below the median as often as above it.
        if is_blend.any() and np.mean(t[is_blend] > np.median(t[~is_blend])) > MIN_WIN_RATE:
            is_base[extremes] &= ~is_blend
        elif is_blend.mean() > 1 / 2:
            is_base[:] = False
        return np.asarray(is_base)


def _project_weights(weights: FloatArray, t: FloatArray) -> tuple[FloatArray, bool]:
    """Project `weights` on `t` or centred `t`, whichever is closer. Also return whether centred."""
    raw, centred = (x * np.maximum(weights @ x, 0) / (x @ x + 1e-18) for x in (t, t - t.mean()))
    return (raw, False) if raw @ raw > centred @ centred else (centred, True)


def _build_composites(
    loadings: FloatArray, ranked: IntArray, t: FloatArray
) -> tuple[IntArray, FloatArray, FloatArray]:
    """Build dense blends that no sparse fit finds: the top k, the bottom k, and weighted by `t`.

    Return each rank's band, each blend's weight on each band, and the blends as unit rows.
    """
    size = len(ranked)
    steps = np.round(2 ** np.arange(0, np.log2(size) - 0.99, 0.5)).astype(int)
    edges = np.unique([0, *steps, *(size - steps), size])
    bands = scipy.sparse.csr_array(
        (np.ones(size, np.float32), ranked, edges), (len(edges) - 1, len(loadings))
    )
    mean_t = np.add.reduceat(t, edges[:-1]) / np.diff(edges)
    bottom_k = np.tri(len(mean_t))
    weights = np.vstack([bottom_k[1:], bottom_k.T[1:-1], mean_t, np.maximum(mean_t, 0)])
    blends = weights.astype(np.float32) @ (bands @ loadings)
    norms = np.maximum(np.linalg.norm(blends, axis=1, keepdims=True), 1e-3)
    return np.repeat(np.arange(len(mean_t)), np.diff(edges)), weights / norms, blends / norms
