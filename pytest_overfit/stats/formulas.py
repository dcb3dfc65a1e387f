"""Published formulas for Sharpe ratio inference and for the error rates of multiple tests.

Ratios are per period unless a name says annual. Kurtosis is raw: 3 for a normal distribution.
Every function broadcasts over arrays and raises OverfitError for a non-finite argument. The error
rates follow Lopez de Prado, Machine Learning for Asset Managers, chapter 8.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_ndtr, ndtr, ndtri, ndtri_exp

from pytest_overfit.stats.arrays import (
    FloatArray,
    Number,
    check_array,
    check_minimum,
    check_positive,
    check_probability,
)
from pytest_overfit.stats.maxima import approximate_expected_max
from pytest_overfit.utils.errors import OverfitError

MIN_LOG_P = -600


def sharpe_variance_factor(
    sharpe_ratio: ArrayLike, skew: ArrayLike = 0.0, kurt: ArrayLike = 3.0
) -> FloatArray:
    """Return the factor v in Var(SR) = v / T (Mertens).

    Parameters: `sharpe_ratio` is SR; `skew` and `kurt` are the returns' moments g3 and g4.
    Returns: v(SR) = 1 - g3 SR + (g4 - 1)/4 SR^2.
    Raises: OverfitError if `kurt` < 1 or v <= 0.
    """
    ratio = check_array("the Sharpe ratio", sharpe_ratio)
    kurtosis = check_minimum("kurtosis (raw, 3 for a normal)", kurt, 1)
    factor = 1 - check_array("skewness", skew) * ratio + (kurtosis - 1) / 4 * ratio**2
    return check_positive("the variance implied by the Sharpe ratio, skewness and kurtosis", factor)


def _scale_z(sharpe_ratio: ArrayLike, t: ArrayLike, skew: ArrayLike, kurt: ArrayLike) -> Number:
    periods = check_array("the number of returns", t, "above 1", lambda x: x > 1)
    return np.sqrt((periods - 1) / sharpe_variance_factor(sharpe_ratio, skew, kurt))


def estimated_sharpe_ratio_z_statistics(
    sharpe_ratio: ArrayLike,
    t: ArrayLike,
    true_sharpe_ratio: ArrayLike = 0.0,
    skew: ArrayLike = 0.0,
    kurt: ArrayLike = 3,
) -> Number:
    """Return the z-statistic of a Sharpe ratio (Bailey and Lopez de Prado 2012).

    Parameters: `sharpe_ratio` is SR, estimated from `t` returns with moments `skew` and `kurt`;
        `true_sharpe_ratio` is SR*, its value under the null.
    Returns: z = (SR - SR*) sqrt((t - 1) / v(SR)).
    Raises: OverfitError if `t` <= 1, `kurt` < 1 or v(SR) <= 0.
    """
    scale = _scale_z(sharpe_ratio, t, skew, kurt)
    return (np.asarray(sharpe_ratio) - check_array("the benchmark", true_sharpe_ratio)) * scale


def theta_for_type2_error(
    sharpe_ratio: ArrayLike,
    t: ArrayLike,
    true_sharpe_ratio: ArrayLike,
    skew: ArrayLike = 0.0,
    kurt: ArrayLike = 3,
) -> Number:
    """Return the mean of the z-statistic when the Sharpe ratio is `true_sharpe_ratio`.

    Parameters: `sharpe_ratio` is SR, estimated from `t` returns with moments `skew` and `kurt`.
    Returns: theta = true_sharpe_ratio sqrt((t - 1) / v(SR)).
    Raises: OverfitError if `t` <= 1, `kurt` < 1 or v(SR) <= 0.
    """
    true_ratio = check_array("true_sharpe_ratio", true_sharpe_ratio)
    return true_ratio * _scale_z(sharpe_ratio, t, skew, kurt)


def probabilistic_sharpe_ratio(
    observed_sharpe_ratio: ArrayLike,
    benchmark_sharpe_ratio: ArrayLike,
    number_of_returns: ArrayLike,
    skewness_of_returns: ArrayLike = 0.0,
    kurtosis_of_returns: ArrayLike = 3.0,
    return_test_statistic: bool = False,
) -> Number:
    """Return the PSR (Bailey and Lopez de Prado 2012): the DSR, against the expected maximum.

    Parameters: the first five are those of `estimated_sharpe_ratio_z_statistics`.
    Returns: Phi(z), or z if `return_test_statistic`.
    Raises: OverfitError if `number_of_returns` <= 1, the kurtosis < 1 or v(SR) <= 0.
    """
    z = estimated_sharpe_ratio_z_statistics(
        observed_sharpe_ratio,
        number_of_returns,
        benchmark_sharpe_ratio,
        skewness_of_returns,
        kurtosis_of_returns,
    )
    return z if return_test_statistic else ndtr(z)


def expected_max_sharpe_ratio(
    n_trials: ArrayLike, mean_sharpe_ratio: ArrayLike, std_sharpe_ratio: ArrayLike
) -> Number:
    """Return the expected maximum of independent Sharpe ratios (Bailey and Lopez de Prado 2014).

    Parameters: `n_trials` is K; `mean_sharpe_ratio` and `std_sharpe_ratio` are across trials.
    Returns: mean + sd E(K).
    Raises: OverfitError if `n_trials` < 1 or `std_sharpe_ratio` < 0.
    """
    sd = check_minimum("std_sharpe_ratio", std_sharpe_ratio, 0)
    mean = check_array("mean_sharpe_ratio", mean_sharpe_ratio)
    return mean + sd * approximate_expected_max(n_trials)


def benchmark_sharpe_ratio(sharpe_ratio_estimates: ArrayLike) -> Number:
    """Return the expected maximum Sharpe ratio under the null, from the trials' estimates.

    Parameters: `sharpe_ratio_estimates` has K trials along its last axis.
    Returns: their population sd times E(K).
    Raises: OverfitError if there are no estimates.
    """
    estimates = np.atleast_1d(check_array("sharpe_ratio_estimates", sharpe_ratio_estimates))
    if estimates.size == 0:
        raise OverfitError("sharpe_ratio_estimates is empty")
    return expected_max_sharpe_ratio(estimates.shape[-1], 0, estimates.std(axis=-1))


def minimum_track_record_length(
    sharpe_ratio: ArrayLike,
    benchmark_sharpe_ratio: ArrayLike = 0.0,
    skew: ArrayLike = 0.0,
    kurt: ArrayLike = 3.0,
    confidence: ArrayLike = 0.95,
) -> Number:
    """Return the periods needed for SR to exceed SR* at `confidence` (Bailey and Lopez de Prado).

    Parameters: `sharpe_ratio` is SR; `benchmark_sharpe_ratio` is SR*; `skew` and `kurt` set v.
    Returns: 1 + v(SR) (Phi^-1(confidence) / (SR - SR*))^2.
    Raises: OverfitError if SR <= SR*, `kurt` < 1, v <= 0 or `confidence` is outside [0.5, 1).
    """
    variance = sharpe_variance_factor(sharpe_ratio, skew, kurt)
    benchmark = check_array("benchmark_sharpe_ratio", benchmark_sharpe_ratio)
    excess = check_positive("sharpe_ratio minus benchmark", np.asarray(sharpe_ratio) - benchmark)
    level = check_array("confidence", confidence, "in [0.5, 1)", lambda x: (x >= 0.5) & (x < 1))
    return 1 + variance * (ndtri(level) / excess) ** 2


def minimum_backtest_length(n_trials: ArrayLike, annual_sharpe_ratio: ArrayLike) -> Number:
    """Return the minimum backtest length (Bailey, Borwein, Lopez de Prado and Zhu 2014).

    Parameters: `n_trials` is K; `annual_sharpe_ratio` is SR.
    Returns: (E(K) / SR)^2, the years below which the expected null maximum reaches SR.
    Raises: OverfitError if K < 1 or SR <= 0.
    """
    ratio = check_positive("annual_sharpe_ratio", annual_sharpe_ratio)
    return (approximate_expected_max(n_trials) / ratio) ** 2


def haircut_sharpe_ratio(sharpe_ratio: ArrayLike, t: ArrayLike, n_trials: ArrayLike) -> Number:
    """Return the Sharpe ratio after Sidak's adjustment (Harvey and Liu 2015).

    Parameters: `sharpe_ratio` over `t` periods has two-sided p-value p; `n_trials` is K.
    Returns: the ratio whose two-sided p-value is 1 - (1 - p)^K.
    Raises: OverfitError if `t` <= 0 or K < 1.
    """
    ratio = check_array("sharpe_ratio", sharpe_ratio)
    root_periods = np.sqrt(check_positive("t", t))
    trials = check_minimum("n_trials", n_trials, 1)
    log_single = np.minimum(np.log(2) + log_ndtr(-np.abs(ratio) * root_periods), 0)
    with np.errstate(divide="ignore"):
        sidak = np.log(-np.expm1(trials * np.log1p(-np.exp(log_single))))
    # Where the p-value underflows, Sidak's adjustment equals Bonferroni's.
    log_adjusted = np.where(log_single < MIN_LOG_P, log_single + np.log(trials), sidak)
    return -np.sign(ratio) * ndtri_exp(log_adjusted - np.log(2)) / root_periods


def strategy_type1_error_probability(z: ArrayLike, k: ArrayLike = 1) -> Number:
    """Return the familywise error rate of independent trials.

    Parameters: `z` is the largest z-statistic among `k` trials.
    Returns: 1 - Phi(z)^k.
    Raises: OverfitError if `k` < 1.
    """
    return -np.expm1(check_minimum("k", k, 1) * log_ndtr(check_array("z", z)))


def strategy_type2_error_probability(alpha_k: ArrayLike, k: ArrayLike, theta: ArrayLike) -> Number:
    """Return the probability of missing one true strategy.

    Parameters: `alpha_k` is the familywise error rate of `k` trials; `theta` is the mean of z.
    Returns: Phi(Phi^-1((1 - alpha_k)^(1/k)) - theta).
    Raises: OverfitError if `alpha_k` is outside [0, 1] or `k` < 1.
    """
    with np.errstate(divide="ignore"):
        log_cdf = np.log1p(-check_probability("alpha_k", alpha_k)) / check_minimum("k", k, 1)
    return ndtr(ndtri_exp(log_cdf) - check_array("theta", theta))


def familywise_miss_rate(beta: ArrayLike, k: ArrayLike) -> Number:
    """Return the probability of missing all of `k` true strategies.

    Parameters: `beta` is the type II error rate of one trial.
    Returns: beta^k.
    Raises: OverfitError if `beta` is outside [0, 1] or `k` < 1.
    """
    return check_probability("beta", beta) ** check_minimum("k", k, 1)


def recall(beta: ArrayLike, k: ArrayLike = 1) -> Number:
    """Return the probability of detecting at least one of `k` true strategies.

    Parameters: `beta` is the type II error rate of one trial.
    Returns: 1 - beta^k.
    Raises: OverfitError if `beta` is outside [0, 1] or `k` < 1.
    """
    return 1 - familywise_miss_rate(beta, k)


def _split_discoveries(
    alpha: ArrayLike, beta: ArrayLike, odds: ArrayLike, k: ArrayLike
) -> tuple[Number, Number]:
    with np.errstate(divide="ignore"):
        log_none = check_minimum("k", k, 1) * np.log1p(-check_probability("alpha", alpha))
    true_rate, false_rate = recall(beta, k) * check_minimum("odds", odds, 0), -np.expm1(log_none)
    total = check_positive("the probability of any discovery", true_rate + false_rate)
    return true_rate / total, false_rate / total


def precision(alpha: ArrayLike, beta: ArrayLike, odds: ArrayLike, k: ArrayLike = 1) -> Number:
    """Return the fraction of discoveries that are true, among `k` trials.

    Parameters: `alpha` and `beta` are one trial's error rates; `odds` is true to false trials.
    Returns: P / (P + F), for P = (1 - beta^k) odds and F = 1 - (1 - alpha)^k.
    Raises: OverfitError if a rate is outside [0, 1], `odds` < 0, `k` < 1 or P + F = 0.
    """
    return _split_discoveries(alpha, beta, odds, k)[0]


def false_discovery_rate(
    alpha: ArrayLike, beta: ArrayLike, odds: ArrayLike, k: ArrayLike = 1
) -> Number:
    """Return the fraction of discoveries that are false, among `k` trials.

    Parameters: `alpha` and `beta` are one trial's error rates; `odds` is true to false trials.
    Returns: 1 - precision, which is alpha / (alpha + (1 - beta) odds) for one trial.
    Raises: OverfitError if a rate is outside [0, 1], `odds` < 0, `k` < 1 or no discovery can occur.
    """
    return _split_discoveries(alpha, beta, odds, k)[1]
