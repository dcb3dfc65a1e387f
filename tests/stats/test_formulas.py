"""The public formulas, against published values, quadrature and simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate
from scipy.stats import chi2, norm

from pytest_overfit import OverfitError, stats


def approx_to_digits(value, digits=6):
    return pytest.approx(value, abs=0.6 * 10**-digits)


def test_expected_max_chi2_matches_reference_values():
    expected = [1, 1.346946, 1 + 2 / np.pi, 3.799621, 7.705849, 11.914184]
    assert stats.expected_max_chi2([1, 1.5, 2, 10, 100, 1000]) == approx_to_digits(expected)


@pytest.mark.parametrize("x", [1.01, 3.3, 5e4, 1e12])
def test_expected_max_chi2_matches_quadrature_and_inverts(x):
    def compute_survival(t):
        return -np.expm1(x * np.log1p(-chi2.sf(t, 1)))

    expected = integrate.quad(compute_survival, 0, 150, points=[1, 20, 50], limit=200)[0]
    assert stats.expected_max_chi2(x) == pytest.approx(expected, rel=1e-7)
    assert stats.inverse_expected_max_chi2(expected) == pytest.approx(x, rel=1e-5)


def test_expected_maxima_match_reference_values():
    assert stats.approximate_expected_max([10, 100, 1000]) == approx_to_digits(
        [1.574598, 2.530603, 3.255122]
    )
    assert stats.exact_expected_max([1, 1.5, 2, 10, 1000]) == approx_to_digits(
        [0, 0.3441, 0.5642, 1.5388, 3.2414], 4
    )
    assert list(stats.expected_max_sharpe_ratio([1, 1.2], 0, 1)) == [0, 0]


@pytest.mark.parametrize(
    ("trials", "skew", "kurt", "dsr"),
    [(100, -3, 10, 0.900397), (46, -3, 10, 0.950502), (88, 0, 3, 0.950491)],
)
def test_dsr_matches_bailey_and_lopez_de_prado(trials, skew, kurt, dsr):
    expected_max = stats.expected_max_sharpe_ratio(trials, 0, (0.5 / 250) ** 0.5)
    assert stats.probabilistic_sharpe_ratio(
        2.5 / 250**0.5, expected_max, 1250, skew, kurt
    ) == approx_to_digits(dsr)


def test_error_rates_match_machine_learning_for_asset_managers():
    observed, true = 1.25 / 250**0.5, 1 / 250**0.5
    z = stats.estimated_sharpe_ratio_z_statistics(observed, 1250, 0, -3, 10)
    alpha = stats.strategy_type1_error_probability(z, 10)
    theta = stats.theta_for_type2_error(observed, 1250, true, -3, 10)
    beta = stats.strategy_type2_error_probability(alpha, 10, theta)
    actual = [z, alpha, theta, beta, stats.familywise_miss_rate(beta, 10)]
    assert actual == approx_to_digits([2.497768, 0.060761, 1.998214, 0.691305, 0.024929])


def test_precision_and_recall_match_closed_forms():
    assert stats.false_discovery_rate(0.05, 0.2, 1 / 99) == approx_to_digits(0.860870)
    true, false = (1 - 0.2**3) / 99, 1 - 0.95**3
    assert stats.precision(0.05, 0.2, 1 / 99, k=3) == pytest.approx(true / (true + false))
    assert stats.recall(0.2, [1, 2]) == pytest.approx([0.8, 0.96])


def test_lengths_and_haircut_match_the_papers():
    year = np.array([250, 52, 12, 12])
    periods = stats.minimum_track_record_length(
        2 / year**0.5, 1 / year**0.5, [0, 0, 0, -0.72], [3, 3, 3, 5.78]
    )
    assert periods / year == approx_to_digits([2.7312, 2.8288, 3.2398, 4.9913], 4)
    assert stats.minimum_backtest_length([45, 7], 1) == approx_to_digits([4.998, 1.923], 3)
    assert stats.haircut_sharpe_ratio(0.75 / 12**0.5, 240, 200) * 12**0.5 == approx_to_digits(
        0.3241, 4
    )


def test_extreme_tails_retain_precision():
    assert stats.strategy_type1_error_probability(20, 1000) == pytest.approx(
        1000 * norm.sf(20), rel=1e-9, abs=0
    )
    assert stats.strategy_type2_error_probability(1e-20, 1, norm.isf(1e-20)) == pytest.approx(0.5)
    assert 0.99 < stats.haircut_sharpe_ratio(1, 10_000, 100) < 1


def test_benchmark_uses_the_population_sd():
    estimates = np.arange(10.0)
    assert stats.benchmark_sharpe_ratio(estimates) == approx_to_digits(
        estimates.std() * 1.574598, 5
    )


def test_simulated_maxima_are_unbiased():
    frame = pd.DataFrame(stats.generate_max_sharpe_ratios(40_000, [1, 10], 2, 0.5, rng=0))
    assert frame.groupby("n_trials").max_SR.mean().tolist() == pytest.approx(
        [0.5, 0.5 + 2 * 1.5388], abs=0.03
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.probabilistic_sharpe_ratio(0.1, 0, 1), "number of returns"),
        (lambda: stats.probabilistic_sharpe_ratio(0.1, 0, 100, 0, 0), "raw"),
        (lambda: stats.probabilistic_sharpe_ratio(1, 0, 100, 5, 3), "variance"),
        (lambda: stats.probabilistic_sharpe_ratio(np.nan, 0, 100), "finite"),
        (lambda: stats.expected_max_sharpe_ratio(0, 0, 1), "n_trials"),
        (lambda: stats.strategy_type2_error_probability(2, 1, 1), "alpha_k"),
        (lambda: stats.minimum_track_record_length(0.1, 0.2), "benchmark"),
        (lambda: stats.benchmark_sharpe_ratio([]), "empty"),
    ],
)
def test_invalid_input_raises_instead_of_returning_nan(call, message):
    with pytest.raises(OverfitError, match=message):
        call()
