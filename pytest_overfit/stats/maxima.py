"""Expected maxima of independent variables."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_ndtr, ndtr, ndtri

from pytest_overfit.stats.arrays import FloatArray, IntArray, Number, check_array, check_minimum
from pytest_overfit.utils.errors import OverfitError

# Gauss-Legendre panels on [0, 14]. The maximum of 1e30 normals has negligible mass above 14.
_UNIT_NODES, _UNIT_WEIGHTS = np.polynomial.legendre.leggauss(12)
_PANEL_EDGES = np.concatenate([[0], np.geomspace(1e-3, 0.25, 5), np.arange(0.5, 14.1, 0.25)])
_HALF_WIDTHS = np.diff(_PANEL_EDGES)[:, None] / 2
_NODES = (_PANEL_EDGES[:-1, None] + _HALF_WIDTHS * (_UNIT_NODES + 1)).ravel()
_WEIGHTS = (_HALF_WIDTHS * _UNIT_WEIGHTS).ravel()
_LOG_CDF = np.log1p(-2 * ndtr(-_NODES))
_MAX_TRIALS = 1e30
_MIN_M = 1 - 1e-12
_NEWTON_STEPS = 5


def _check_trial_count(value: ArrayLike) -> FloatArray:
    return check_array("n_trials", value, "from 1 to 1e30", lambda x: (x >= 1) & (x <= _MAX_TRIALS))


def expected_max_chi2(n_trials: ArrayLike) -> Number:
    """Return M(x), the expected maximum of x independent chi-squared(1) variables.

    Parameters: `n_trials` is x, which need not be an integer.
    Returns: the integral of 1 - F(t)^x (Vertox, "The Effective Number of Tested Strategies").
    Raises: OverfitError if x is outside [1, 1e30].
    """
    survival = -np.expm1(_check_trial_count(n_trials)[..., None] * _LOG_CDF)
    return survival @ (2 * _NODES * _WEIGHTS)


def compute_max_chi2_slope(n_trials: ArrayLike) -> Number:
    """Return the derivative of M with respect to ln x."""
    exponent = _check_trial_count(n_trials)[..., None] * _LOG_CDF
    return (-exponent * np.exp(exponent)) @ (2 * _NODES * _WEIGHTS)


def inverse_expected_max_chi2(expected_max: ArrayLike) -> Number:
    """Return the inverse of M, `expected_max_chi2`.

    Parameters: `expected_max` is a value of M.
    Returns: the x >= 1 for which M(x) = expected_max.
    Raises: OverfitError if `expected_max` is outside [1, M(1e30)].
    """
    limit = expected_max_chi2(_MAX_TRIALS)
    bounds = f"from 1 to {limit:.0f}"
    target = check_array(
        "expected_max", expected_max, bounds, lambda x: (x > _MIN_M) & (x <= limit)
    )
    # Newton's method in ln x, in which M is convex and nearly linear.
    log_limit = np.log(_MAX_TRIALS) - 1e-13
    log_count = np.clip((target - 1) / 1.3, 0, log_limit)
    for _ in range(_NEWTON_STEPS):
        count = np.exp(log_count)
        step = (expected_max_chi2(count) - target) / compute_max_chi2_slope(count)
        log_count = np.clip(log_count - step, 0, log_limit)
    return np.exp(log_count)[()]


def compute_floored_max_chi2(floor: FloatArray, n_trials: int) -> FloatArray:
    """Return E[max(floor, the maximum of `n_trials` independent chi-squared(1) variables)]."""
    if n_trials == 0:
        return floor
    roots, step = np.linspace(1e-9, 14, 5601, retstep=True)
    density = -np.expm1(n_trials * np.log1p(-2 * ndtr(-roots))) * 2 * roots * step
    tail_integral = np.cumsum(density[::-1])[::-1] - density / 2
    return np.asarray(floor + np.interp(np.sqrt(floor), roots, tail_integral))


def exact_expected_max(n_trials: ArrayLike) -> Number:
    """Return the expected maximum of K independent standard normals, by quadrature.

    Parameters: `n_trials` is K, which need not be an integer.
    Returns: the integral over z > 0 of 1 - Phi(z)^K - Phi(-z)^K.
    Raises: OverfitError if K is outside [1, 1e30].
    """
    trials = _check_trial_count(n_trials)[..., None]
    integrand = -np.expm1(trials * log_ndtr(_NODES)) - np.exp(trials * log_ndtr(-_NODES))
    return np.maximum(integrand @ _WEIGHTS, 0)


def approximate_expected_max(n_trials: ArrayLike) -> Number:
    """Return E(K) of the false strategy theorem (Bailey and Lopez de Prado).

    Parameters: `n_trials` is K.
    Returns: (1 - gamma) Phi^-1(1 - 1/K) + gamma Phi^-1(1 - 1/(K e)), and at least 0.
    Raises: OverfitError if K < 1.
    """
    tail = 1 / check_minimum("n_trials", n_trials, 1)
    gamma = np.euler_gamma
    return np.maximum(-(1 - gamma) * ndtri(tail) - gamma * ndtri(tail / np.e), 0)


def generate_max_sharpe_ratios(
    n_sims: int,
    n_trials_list: ArrayLike,
    std_sharpe_ratio: float,
    mean_sharpe_ratio: float,
    *,
    rng: np.random.Generator | int | None = None,
) -> dict[str, IntArray | FloatArray]:
    """Simulate the maximum of K independent normal Sharpe ratios, `n_sims` times for each K.

    Parameters: `n_trials_list` has the values of K; `std_sharpe_ratio` and `mean_sharpe_ratio`
        describe one trial; `rng` is a generator or a seed.
    Returns: the columns `n_trials` and `max_SR`, for `pandas.DataFrame`.
    Raises: OverfitError if a count is not a positive integer or `std_sharpe_ratio` < 0.
    """
    counts = _check_trial_count(n_trials_list).ravel()
    repeats = check_minimum("n_sims", n_sims, 1)
    if (counts % 1).any() or repeats % 1:
        raise OverfitError("n_sims and n_trials_list must be integers")
    sd = check_minimum("std_sharpe_ratio", std_sharpe_ratio, 0)
    trials = np.repeat(counts.astype(np.int64), int(repeats))
    # The maximum of K normals has CDF Phi^K, so one inverse-CDF draw replaces K draws.
    tail = -np.expm1(-np.random.default_rng(rng).exponential(size=trials.size) / trials)
    maxima = check_array("mean_sharpe_ratio", mean_sharpe_ratio) - sd * ndtri(tail)
    return {"n_trials": trials, "max_SR": maxima}
