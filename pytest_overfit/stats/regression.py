"""Forward stepwise regression (Efroymson 1960), and regression on risk factors."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray

# Each pass over all rows shortlists this many candidates for the forward steps.
SHORTLIST_SIZE, MAX_PASSES = 128, 3
MAX_STEPS = 128
# Smaller fractions of the target's or a candidate's variance are rounding error.
MIN_RESIDUAL_VARIANCE, MIN_CANDIDATE_VARIANCE = 1e-3, 1e-4
# A row is redundant below this ratio of residual variances: given all others, over the nearest.
MAX_RESIDUAL_RATIO = 0.2
# Hedged returns below this fraction of the raw returns' norm are rounding error.
ROUNDING_TOLERANCE = 1e-9
# The penalty for lost degrees of freedom is evaluated at this tail, typical of a decision.
REFERENCE_TAIL = 1e-3
# A pass that adds less to R^2 is the last.
MIN_PASS_GAIN = 0.01


class StepwiseFit(NamedTuple):
    """target = weights @ rows[indices] + a residual that is uncorrelated with those rows."""

    indices: IntArray
    weights: FloatArray
    r_squared: float


def fit_stepwise(
    target: FloatArray,
    rows: FloatArray,
    observations: float,
    allowed: BoolArray | None = None,
    composites: FloatArray | None = None,
    composite_deviance: FloatArray | float = 0.0,
) -> StepwiseFit:
    """Fit the unit vector `target` by least squares on the significant unit `rows`.

    A row with partial correlation r enters if -n ln(1 - r^2) > 2 ln K + 2, for n independent
    `observations` and K `allowed` rows: slightly above the risk inflation criterion of Foster and
    George (1994). `composites` are further unit rows, indexed after `rows`, whose threshold is
    `composite_deviance`.
    """
    candidates = np.arange(len(rows)) if allowed is None else np.flatnonzero(allowed)
    extra_rows = rows[:0] if composites is None else composites
    deviance = 2 * np.log(max(len(candidates), 1)) + 2
    fit = StepwiseFit(np.empty(0, int), np.empty(0), 0.0)
    residual = target
    for _ in range(MAX_PASSES if len(candidates) > SHORTLIST_SIZE else 1):
        shortlist = candidates
        if len(candidates) > SHORTLIST_SIZE:
            similarity = np.abs(rows @ residual)[candidates]
            shortlist = candidates[np.argpartition(similarity, -SHORTLIST_SIZE)[-SHORTLIST_SIZE:]]
        shortlist = np.union1d(shortlist, fit.indices[fit.indices < len(rows)])
        pool = np.vstack([rows[shortlist], extra_rows])
        thresholds = np.full(len(pool), deviance)
        thresholds[len(shortlist) :] = composite_deviance
        steps, path, r_squared = select_forward(
            pool @ target, pool @ pool.T, thresholds / observations
        )
        weights = path[:, -1:].ravel()
        gain = r_squared - fit.r_squared
        if gain > 0:
            indices = np.append(shortlist, len(rows) + np.arange(len(extra_rows)))
            fit = StepwiseFit(indices[steps], weights, r_squared)
        if gain < MIN_PASS_GAIN or r_squared > 1 - MIN_RESIDUAL_VARIANCE:
            break
        residual = target - weights.astype(pool.dtype) @ pool[steps]
    return fit


def select_forward(
    target: FloatArray, gram: FloatArray, min_gain: FloatArray | float, max_steps: int = MAX_STEPS
) -> StepwiseFit:
    """Greedily add rows that lower the log residual variance by `min_gain`, by Cholesky steps.

    `target` has the target's correlation with each row, and `gram` those between the rows. Column
    k of the result's `weights` is the fit on the first k + 1 of its `indices`.
    """
    covariance, variance = target.astype(float), np.diag(gram).astype(float)
    factor = np.empty((min(max_steps, len(variance)), len(variance)))
    steps: list[int] = []
    projections: list[float] = []
    residual, penalty = 1.0, np.exp(np.minimum(min_gain, 50))
    while len(steps) < len(factor) and residual > MIN_RESIDUAL_VARIANCE:
        gain = covariance**2 / np.maximum(variance, MIN_CANDIDATE_VARIANCE)
        cost = np.maximum(residual - gain, MIN_RESIDUAL_VARIANCE / 1000) * penalty
        best, step = int(cost.argmin()), len(steps)
        if cost[best] >= residual or variance[best] < MIN_CANDIDATE_VARIANCE:
            break
        norm = np.sqrt(variance[best])
        factor[step] = (gram[best] - factor[:step, best] @ factor[:step]) / norm
        steps.append(best)
        projections.append(covariance[best] / norm)
        covariance -= projections[-1] * factor[step]
        variance -= factor[step] ** 2
        residual -= projections[-1] ** 2
    indices = np.array(steps, int)
    path = np.cumsum(np.linalg.inv(np.triu(factor[: len(steps), indices])) * projections, axis=1)
    return StepwiseFit(indices, path, min(1 - residual, 1.0))


def find_redundant_rows(rows: FloatArray) -> BoolArray:
    """Flag the unit `rows` that are linear combinations of others, excluding near-duplicates.

    Rows are sorted by summed squared correlation, so that a combination follows its components.
    The squared Cholesky diagonal is then each row's residual variance given the earlier rows.
    """
    correlation = (rows @ rows.T).astype(float)
    order = np.argsort(np.square(correlation).sum(axis=1), kind="stable")
    ordered = correlation[np.ix_(order, order)]
    residual = np.diag(np.linalg.cholesky(ordered + MIN_RESIDUAL_VARIANCE * np.eye(len(rows)))) ** 2
    nearest_residual = 1 - np.square(np.tril(ordered, -1)).max(axis=1)
    return np.asarray((residual < MAX_RESIDUAL_RATIO * nearest_residual)[np.argsort(order)])


class FactorFit(NamedTuple):
    """One row per trial."""

    returns: FloatArray
    """r - B f. Their mean is the regression's intercept, alpha."""
    loadings: FloatArray
    error_ratio: FloatArray
    """The standard error of alpha divided by that of the mean of `returns`."""


def hedge_factors(returns: FloatArray, factors: FloatArray) -> FactorFit:
    """Regress `returns` (trials, periods) on `factors` (periods, k), for periods >= k + 2.

    The loadings are estimated too, so alpha is a weighted mean of the returns, with weights
    w = 1 - mean(f)' cov(f)^-1 (f - mean(f)). That raises its variance by mean(w^2), which is 1
    plus the factors' squared Sharpe ratio (Gibbons, Ross and Shanken 1989). MacKinnon and White's
    HC2 is used where it is higher, as when large residuals coincide with large weights.
    """
    periods, means = len(factors), factors.mean(axis=0)
    scores, singular, axes = np.linalg.svd(factors - means, full_matrices=False)
    nonzero = singular > ROUNDING_TOLERANCE * np.linalg.norm(factors)
    scores, inverse = scores[:, nonzero], axes[nonzero] / singular[nonzero, None]
    loadings = returns @ scores @ inverse
    hedged = returns - loadings @ factors.T
    norms = np.linalg.norm(returns, axis=1, keepdims=True)
    hedged *= np.linalg.norm(hedged, axis=1, keepdims=True) > ROUNDING_TOLERANCE * norms

    weights = 1 - periods * scores @ (inverse @ means)
    leverage = np.minimum(1 / periods + np.square(scores).sum(axis=1), 1 - ROUNDING_TOLERANCE)
    squares = np.square(hedged - hedged.mean(axis=1, keepdims=True))
    dof = periods - 1 - scores.shape[1]
    classical = np.mean(weights**2) * periods / dof
    robust = squares @ (weights**2 / (1 - leverage)) / np.maximum(squares.sum(axis=1), 1e-300)
    variance = np.maximum(classical, robust) * (periods - 1) / periods
    tail_ratio = stdtrit(dof, REFERENCE_TAIL) / stdtrit(periods - 1, REFERENCE_TAIL)
    return FactorFit(hedged, loadings, np.sqrt(variance) * tail_ratio)
