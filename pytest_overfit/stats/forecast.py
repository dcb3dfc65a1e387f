"""Sharpe ratio forecasts by empirical Bayes shrinkage of a family's z-statistics.

Each z-statistic is its true value plus a standard normal. It is split into a common component,
which follows the family's mean, and an independent residual. Each is shrunk separately.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pytest_overfit.stats.arrays import FloatArray
from pytest_overfit.stats.null.search import Search

COVERAGE = 0.9
COVERAGE_Z = float(ndtri((1 + COVERAGE) / 2))
# The fraction of a true Sharpe ratio that is lost in the next decade, and that loss's standard
# deviation over its mean. `benchmarks.decay` estimates both on real returns.
MEAN_DECAY, DECAY_VARIATION = 0.2, 1.75
# Candidate true values, as offsets from the observed one.
GRID_STEP = 0.25
GRID = GRID_STEP * np.arange(-40, 41)
KERNEL = np.exp(-(np.subtract.outer(GRID, GRID) ** 2) / 2)
# The prior is a Cauchy distribution of this scale, whose tails barely shrink a large z. It has the
# weight of this many trials.
PRIOR_SCALE, PRIOR_TRIALS = 2.0, 2
# A leave-one-out fit cannot detect a unique outlier, so the prior adds up to this many outliers at
# this scale. Without them, a single true strategy would be shrunk as noise.
OUTLIER_SCALE, MAX_OUTLIER_TRIALS = 4.0, 13
# Each tail is below the nominal 5%, because the fitted distribution is itself uncertain.
QUANTILES = (0.04, 0.5, 0.96)
# Early stopping keeps the fit smooth. At convergence it is a few point masses, and overconfident.
EM_ITERATIONS = 20
MIN_VARIANCE = 1e-6


class Posterior(NamedTuple):
    """The posterior median, and its distances to the two ends of the interval."""

    median: float
    lower_width: float
    upper_width: float


class ShrinkageModel:
    """The distinct trials of a search, and each one's covariance with their mean."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.members = search.distinct_trials
        self.covariances = np.zeros(len(search.group_index))
        for index, group in enumerate(search.groups):
            loadings, trials = group.normals.loadings, np.flatnonzero(search.group_index == index)
            average = np.full(len(loadings), 1 / len(self.members), np.float32) @ loadings
            self.covariances[trials] = (loadings @ average)[search.row_index[trials]]
        # The floor covers trials that cancel their negations, leaving no common component.
        self.average_sd = float(np.sqrt(max(self.covariances[self.members].mean(), MIN_VARIANCE)))

    def estimate_true_z(self, z: FloatArray, trial: int, k_eff: float) -> Posterior:
        """Return the posterior of `trial`, given all trials' `z` and their effective number."""
        beta = np.clip(self.covariances / self.average_sd, -1, 1)
        sigma = np.sqrt(np.maximum(1 - beta**2, MIN_VARIANCE))
        common = float(z[self.members].mean()) / self.average_sd
        residuals = (z - beta * common) / sigma
        # A near-duplicate shares the trial's noise, so its partial correlation lowers its weight.
        rho = self.search.get_correlations(trial)
        partial = (rho - beta * beta[trial]) / (sigma * sigma[trial])
        weights = np.maximum(1 - partial[self.members] ** 2, 0)
        # The residuals are less correlated than the trials, so they count for more than `k_eff`.
        n_independent = min(k_eff / np.mean(sigma[self.members] ** 2) ** 2, len(self.members))
        peer_weights = weights * min((n_independent - 1) / max(weights.sum(), 1), 1)
        shared = shrink_z(common, np.empty(0), np.empty(0))
        specific_z = shrink_z(float(residuals[trial]), residuals[self.members], peer_weights)
        widths = np.array(shared[1:] if beta[trial] > 0 else shared[:0:-1])
        lower, upper = np.hypot(beta[trial] * widths, sigma[trial] * np.array(specific_z[1:]))
        return Posterior(
            beta[trial] * shared.median + sigma[trial] * specific_z.median, lower, upper
        )


def shrink_z(z: float, peer_z: FloatArray, weights: FloatArray) -> Posterior:
    """Return the posterior of the true value of `z`, under a distribution fitted to `peer_z`.

    The fit is Kiefer and Wolfowitz's nonparametric maximum likelihood, by the EM algorithm, with
    a prior mixed in. Excluding `z` keeps its noise out of the fit, so that only the prior shrinks
    a value far from all its peers.
    """
    values = z + GRID
    outlier_mass = (
        2 * _bin_cauchy(values, OUTLIER_SCALE) * values**2 / (OUTLIER_SCALE**2 + values**2)
    )
    outlier_mass *= min(weights.sum() / 2, MAX_OUTLIER_TRIALS)
    mass = prior = PRIOR_TRIALS * _bin_cauchy(values, PRIOR_SCALE) + outlier_mass
    counts = _bin_weights(peer_z - z, weights)
    if total := counts.sum():
        mean = counts @ values / total
        variance = max(float(counts @ (values - mean) ** 2 / total) - 1, GRID_STEP**2)
        initial = np.exp(-((values - mean) ** 2) / (2 * variance))
        mass = prior + total * initial / initial.sum()
        for _ in range(EM_ITERATIONS):
            mass = prior + mass * (KERNEL @ (counts / (KERNEL @ mass)))
    cdf = np.cumsum(mass * KERNEL[len(GRID) // 2])
    low, median, high = np.interp(QUANTILES, cdf / cdf[-1], values + GRID_STEP / 2)
    return Posterior(float(median), float(median - low), float(high - median))


def shrink_z_under_null(z: float, trials: int) -> Posterior:
    """Return the posterior of the true value of `z`, among `trials` independent null trials."""
    density = KERNEL[len(GRID) // 2]
    return shrink_z(z, GRID, trials * density / density.sum())


def apply_decay(median: float, low: float, high: float) -> tuple[float, tuple[float, float], float]:
    """Return the out-of-sample forecast and interval for an in-sample one, and the decay."""
    decay = MEAN_DECAY * max(median, 0)
    lower, upper = np.hypot([median - low, high - median], COVERAGE_Z * DECAY_VARIATION * decay)
    return median - decay, (float(median - decay - lower), float(median - decay + upper)), decay


def _bin_cauchy(values: FloatArray, scale: float) -> FloatArray:
    return GRID_STEP * scale / np.pi / (scale**2 + values**2)


def _bin_weights(offsets: FloatArray, weights: FloatArray) -> FloatArray:
    """Sum `weights` at the nearest point of GRID, dropping `offsets` outside it."""
    bins = np.clip(np.rint((offsets - GRID[0]) / GRID_STEP), -1, len(GRID)).astype(int) + 1
    return np.bincount(bins, weights, len(GRID) + 2)[1:-1].astype(float)
