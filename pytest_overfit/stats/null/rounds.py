"""The rounds of a search: finding them in the recording order, and fitting each trial's parents."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy

from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.stats.null.group import Group, compute_gram
from pytest_overfit.stats.null.margins import Margins
from pytest_overfit.stats.null.sampling import Stream, create_rng
from pytest_overfit.stats.null.sequential import (
    PILOT_DRAWS,
    Link,
    Round,
    SelectionNull,
    SequentialSampler,
)
from pytest_overfit.stats.regression import select_forward

# At most this many trials are regressed on each other.
MAX_FITTED_TRIALS = 2000
# If related trials are left out, the null understates a lift that is larger than this.
MAX_PARTIAL_LIFT = 0.5
MAX_PARENTS, PARENT_DEVIANCE = 12, 6
# One weight against its correlation can remove a component. More only amplify the noise in ranks.
MAX_OPPOSED_WEIGHTS = 1
# A prediction from all earlier trials is scaled by this power of the part that it leaves new.
NOVELTY_EXPONENT = 0.25
# That prediction includes any real skill of those trials, so it is limited, in standard errors.
MAX_OFFSET = 0.5
RIDGE, MIN_PIVOT = 1e-8, 1e-5
MIN_LIFT, RELATED_CORRELATION = 0.02, 0.25
# The order test covers the trials that are most correlated with the claimed one.
ORDER_TEST_TRIALS, ORDER_TEST_DRAWS = 128, 256
# The z-scores that it requires, up to MAX_FITTED_TRIALS and above, where a false alarm blocks.
MIN_ORDER_Z, MIN_LARGE_ORDER_Z = 2.0, 5.0


class Schedule(NamedTuple):
    """When each trial was recorded. A trial may have been chosen from those of lower rounds."""

    rounds: IntArray
    positions: IntArray
    """The recording order, in which `rounds` do not decrease."""
    is_declared: bool = False
    """Whether `rounds` are known to be complete, so that the order needs no test."""

    def select_trials(self, index: IntArray) -> Schedule:
        return Schedule(self.rounds[index], self.positions[index], self.is_declared)


class IterativeFit(NamedTuple):
    null: SelectionNull | None
    """None if selection does not raise the trial's critical value."""
    round_count: int
    exceeds_limit: bool = False


class RoundModel:
    """The rows of a group in recording order. `margins` has one entry per row."""

    def __init__(self, group: Group, margins: Margins, schedule: Schedule) -> None:
        self._group, self._margins, self._schedule = group, margins, schedule
        self._order = np.argsort(schedule.positions)
        self._t = margins.t / np.sqrt(np.median(margins.long_run_ratio))
        self._observations = margins.count_independent_trades()
        self._samplers: dict[tuple[bool, bytes], SequentialSampler | None] = {}

    def fit_row(self, row: int, *, tests_order: bool) -> IterativeFit:
        """Return the null of the search for `row`, which pays only for the bias it inherits."""
        rounds, loadings = self._schedule.rounds, self._group.normals.loadings
        tests_order &= not self._schedule.is_declared
        if not tests_order and not np.ptp(rounds):
            return IterativeFit(None, 1)
        similarity = np.abs(loadings @ loadings[row])
        if is_reactive := tests_order and self._is_reactive(similarity):
            rounds = self._schedule.positions
        round_count = len(np.unique(rounds))
        closest = similarity[rounds < rounds[row]].max(initial=0)
        if closest**2 * self._observations[row] < PARENT_DEVIANCE:
            return IterativeFit(None, round_count)
        # Each round's closest trial comes first, then each round's second closest, and so on.
        by_round = np.lexsort((-similarity, rounds))
        depth = np.arange(len(rounds)) - np.searchsorted(rounds[by_round], rounds[by_round])
        priority = by_round[np.lexsort((-similarity[by_round], depth))]
        fitted = self._order[np.isin(self._order, priority[:MAX_FITTED_TRIALS])]
        if (key := (is_reactive, fitted.tobytes())) not in self._samplers:
            self._samplers[key] = self._build_sampler(fitted, rounds)
        if not (sampler := self._samplers[key]):
            return IterativeFit(None, round_count)
        bias = float(sampler.draw_maxima(0, PILOT_DRAWS)[2][row])
        null = SelectionNull(sampler, float(self._margins.dimension[row]) - 1, bias)
        omitted = priority[MAX_FITTED_TRIALS:]
        is_partial = (
            similarity[omitted[rounds[omitted] > rounds.min()]] > RELATED_CORRELATION
        ).any()
        exceeds_limit = bool(is_partial and null.lift > MAX_PARTIAL_LIFT)
        return IterativeFit(null if null.lift > MIN_LIFT else None, round_count, exceeds_limit)

    def _is_reactive(self, similarity: FloatArray) -> bool:
        """Test whether trials follow better ones of their round more than in a fixed search."""
        rows = np.argsort(-similarity, kind="stable")[:ORDER_TEST_TRIALS]
        rows = self._order[np.isin(self._order, rows[similarity[rows] > RELATED_CORRELATION])]
        correlation = compute_gram(self._group.normals.loadings[rows])
        parents = np.tril(correlation, -1).argmax(axis=1)[2:]
        is_same_round = (rounds := self._schedule.rounds[rows])[2:] == rounds[parents]
        noise = create_rng(0, Stream.ORDER_TEST).standard_normal((len(rows), ORDER_TEST_DRAWS))
        t = np.column_stack([self._t[rows], _factorise(correlation) @ noise])
        best = np.maximum.accumulate(t)[1:-1]
        mean = np.cumsum(t, axis=0)[1:-1] / np.arange(2, len(rows))[:, None]
        # Each parent's t, on a scale from the mean of the earlier trials to the best of them.
        quality = np.maximum(t[parents] - mean, 0) / np.maximum(best - mean, 1e-9)
        observed, *simulated = np.square(quality[is_same_round]).sum(axis=0)
        min_z = MIN_ORDER_Z if len(similarity) <= MAX_FITTED_TRIALS else MIN_LARGE_ORDER_Z
        return bool(observed > np.mean(simulated) + min_z * np.std(simulated))

    def _build_sampler(self, fitted: IntArray, rounds: IntArray) -> SequentialSampler | None:
        """Regress each of the `fitted` rows on those of lower `rounds`."""
        normals, order, t = self._group.normals, self._order, self._t
        factor = _factorise(gram := compute_gram(normals.loadings[fitted]))
        innovations = scipy.linalg.solve_triangular(factor, t[fitted], lower=True)
        ranks = np.cumsum(np.diag(factor) ** 2 > MIN_PIVOT)
        observations = self._observations[fitted]
        result, visible = [], 0
        edges = [*np.unique(rounds[fitted], return_index=True)[1].tolist(), len(fitted)]
        for start, stop in pairwise(edges[1:]):
            first, last = np.searchsorted(rounds[order], rounds[fitted[start]] + np.arange(2))
            earlier_t, earlier_gram, links = np.sort(t[order[:first]]), gram[:start, :start], []
            for i in range(start, stop):
                indices, weights = _fit_parents(gram[i, :start], earlier_gram, observations[i])
                parents, prediction = fitted[indices], factor[i, :start]
                residual = max(1 - float(weights @ gram[i, indices]), MIN_PIVOT)
                novelty = max(1 - float(prediction @ prediction), 0) / residual
                # Many small weights can predict what the parents miss, as when assets are dropped
                # in turn. That is shrunk if it may be noise, or if nothing in the trial is new.
                noise = ranks[start - 1] / observations[i] / max(1 - novelty, MIN_PIVOT)
                shrinkage = novelty**NOVELTY_EXPONENT * max(1 - noise, 0)
                offset = shrinkage * (prediction @ innovations[:start] - weights @ t[parents])
                parent_ranks = np.searchsorted(earlier_t, t[parents])
                offset = float(np.clip(offset, -MAX_OFFSET, MAX_OFFSET))
                links.append(Link(fitted[i], parents, parent_ranks, weights, offset))
            if any(len(link.parents) for link in links):
                result.append(Round(order[visible:first], links, order[first:last]))
                visible = first
        return SequentialSampler(normals, result, int(ranks[-1])) if result else None


def _factorise(correlation: FloatArray) -> FloatArray:
    return np.linalg.cholesky(correlation + RIDGE * np.eye(len(correlation)))


def _fit_parents(
    target: FloatArray, gram: FloatArray, observations: float
) -> tuple[IntArray, FloatArray]:
    """Return the indices and weights of a row's parents. Arguments are as for `select_forward`."""
    min_gain = (2 * np.log(len(target)) + PARENT_DEVIANCE) / observations
    indices, path, _ = select_forward(target, gram, min_gain, MAX_PARENTS)
    opposed = (path * target[indices, None] < 0).sum(axis=0)
    size = int(np.cumprod(opposed <= MAX_OPPOSED_WEIGHTS).sum())
    return indices[:size], path[:size, size - 1 : size].ravel().astype(np.float32)
