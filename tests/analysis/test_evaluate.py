"""Calibrated metrics: agreement with closed forms and quadrature, and invariances."""

from itertools import count

import numpy as np
import pandas as pd
import pytest
from scipy import integrate
from scipy import stats as scipy_stats
from scipy.stats import norm

from benchmarks.worlds import NULL_SCENARIOS, draw_noise
from pytest_overfit import OverfitError, evaluate, stats
from pytest_overfit.stats.null.group import Group, factorise_correlation, iter_union_estimates
from pytest_overfit.stats.null.sampling import (
    CorrelatedNormals,
    Estimate,
    iter_max_estimates,
    refine_estimate,
)

SAMPLED_SCENARIOS = [
    "correlation 0.8",
    "three years monthly",
    "rare trades",
    "21-day overlap",
    "ragged histories",
]


def get_metrics(assessment):
    return [assessment.k_eff, assessment.fwer, assessment.dsr, assessment.expected_max_sharpe]


def set_first_t(returns, t):
    returns = returns.copy()
    first = returns[:, 0]
    first += t * first.std() / len(first) ** 0.5 - first.mean()
    return returns


@pytest.mark.parametrize("name", SAMPLED_SCENARIOS)
def test_metrics_are_invariant_to_table_transformations(name):
    rng = np.random.default_rng(0)
    returns = NULL_SCENARIOS[name](rng)
    periods, trials = returns.shape
    padding = np.full((7, trials), np.nan)
    padded = np.vstack([padding, returns[:9], padding, returns[9:], padding])
    variants = {
        "copies": np.hstack([returns, *[returns[:, :5]] * 9]),
        "flat trials": np.column_stack([np.zeros(len(padded)), padded, np.full(len(padded), 0.1)]),
        "padding": padded,
        "order": returns[:, rng.permutation(trials)],
        "units": returns * 10.0 ** rng.integers(-4, 7, trials),
        "layout": np.asfortranarray(returns),
    }
    expected = get_metrics(evaluate(returns))
    for variant, table in variants.items():
        assert get_metrics(evaluate(table)) == pytest.approx(expected, rel=1e-6), variant
    assert get_metrics(evaluate(variants["order"])) == expected
    assert evaluate(variants["flat trials"]).n_trials == trials + 2
    assert evaluate(padded).n_observations == evaluate(returns).n_observations <= periods


@pytest.mark.parametrize(
    "added", ["independent", "rare crashes", "AR(1) -0.4", "21-day overlap", "near-duplicates"]
)
@pytest.mark.parametrize("base", ["correlation 0.8", "AR(1) 0.6"])
def test_adding_trials_never_improves_metrics(base, added):
    rng = np.random.default_rng(1)
    returns = set_first_t(NULL_SCENARIOS[base](rng)[:, :20], 3.0)
    extra = (
        returns + 0.01 * rng.standard_normal(returns.shape)
        if added == "near-duplicates"
        else NULL_SCENARIOS[added](rng)[:1260, :30]
    )
    extra = np.pad(extra, ((0, 1260 - len(extra)), (0, 0)), constant_values=np.nan)
    before, after = evaluate(returns, selected=0), evaluate(np.hstack([returns, extra]), selected=0)
    assert after.fwer >= before.fwer - 3 * np.hypot(before.fwer_se, after.fwer_se)
    assert after.dsr <= before.dsr + 0.015
    assert after.expected_max_sharpe >= before.expected_max_sharpe - 0.015


def test_global_random_state_is_neither_read_nor_changed():
    returns = draw_noise(np.random.default_rng(0), 200, 10)
    np.random.seed(1)  # noqa: NPY002
    first, next_draw = evaluate(returns), np.random.random()  # noqa: NPY002
    assert evaluate(returns) == first
    assert next_draw == np.random.RandomState(1).random()


def test_single_short_trial_matches_t_test():
    returns = np.random.default_rng(3).uniform(-1, 1.8, 12)
    expected = scipy_stats.ttest_1samp(returns, 0, alternative="greater").pvalue
    assessment = evaluate(returns)
    assert assessment.fwer == pytest.approx(expected, rel=0.35)
    assert (assessment.k_eff, assessment.expected_max_sharpe) == (1, 0)


def test_long_independent_trials_match_textbook_metrics():
    assessment = evaluate(set_first_t(draw_noise(np.random.default_rng(2), 20_000, 50, rho=0), 2.8))
    assert assessment.fwer == pytest.approx(assessment.textbook.fwer, rel=0.2)
    assert assessment.expected_max_sharpe == pytest.approx(
        stats.exact_expected_max(50) * (252 / 20_000) ** 0.5, rel=0.02
    )


def test_textbook_metrics_match_published_formulas():
    returns = np.random.default_rng(4).exponential(size=(300, 12)) - 0.95
    assessment = evaluate(returns, 12)
    sharpes = returns.mean(axis=0) / returns.std(axis=0, ddof=1)
    best, ratio = returns[:, sharpes.argmax()], sharpes.max()
    variance = 1 - scipy_stats.skew(best) * ratio + (scipy_stats.kurtosis(best) + 2) / 4 * ratio**2
    expected_max = sharpes.std() * stats.approximate_expected_max(assessment.k_eff)
    assert assessment.sharpe == pytest.approx(ratio * 12**0.5)
    assert assessment.textbook.dsr == pytest.approx(
        norm.cdf((ratio - expected_max) * (299 / variance) ** 0.5)
    )
    assert assessment.textbook.fwer == pytest.approx(
        1 - norm.cdf(ratio * (299 / variance) ** 0.5) ** assessment.k_eff
    )


@pytest.mark.parametrize("rho", [0.1, 0.5, 0.95])
@pytest.mark.parametrize("z", [2.0, 3.3, 5.5])
def test_simulated_tail_matches_quadrature(rho, z):
    def compute_exceedance_density(factor):
        return -np.expm1(200 * norm.logcdf((z - rho**0.5 * factor) / (1 - rho) ** 0.5)) * norm.pdf(
            factor
        )

    members = np.arange(200)
    group = Group(
        slice(0, 200),
        members,
        members,
        CorrelatedNormals(factorise_correlation(rho + (1 - rho) * np.eye(200)), 200, 1),
        None,
    )
    estimate = next(
        e for e in iter_union_estimates(group, np.full(200, z)) if e.error <= 0.06 * e.value
    )
    expected = integrate.quad(compute_exceedance_density, -8, 10, points=[z], epsabs=0, limit=200)[
        0
    ]
    assert estimate.value == pytest.approx(expected, abs=3.5 * estimate.error + 0.002 * expected)


def test_small_p_values_follow_sidak_down_to_the_minimum():
    returns = draw_noise(np.random.default_rng(0), 200_000, 5, rho=0)
    assert evaluate(set_first_t(returns, 5.5)).fwer == pytest.approx(5 * norm.sf(5.5), rel=0.2)
    assert evaluate(set_first_t(returns, 25)).fwer == 1e-12


def test_estimate_near_threshold_is_refined_and_fails_if_unresolved():
    def iter_estimates(value):
        return (Estimate(value, 0.01 / n) for n in range(1, 10**6))

    settings = {"tolerance": lambda _: 1, "thresholds": [0.05], "batch_flops": 1}
    assert refine_estimate(iter_estimates(0.2), **settings).error == 0.01
    assert refine_estimate(iter_estimates(0.047), **settings) == pytest.approx(
        (0.047, 0.001), rel=0.1
    )
    assert refine_estimate(iter_estimates(0.04999), **settings).value > 0.05


def test_prior_trials_count_as_independent():
    returns = set_first_t(draw_noise(np.random.default_rng(5), 2000, 1), 3.2)
    single, with_prior = evaluate(returns), evaluate(returns, prior_trials=99)
    assert with_prior.fwer == pytest.approx(1 - (1 - single.fwer) ** 100, rel=1e-6)
    assert (with_prior.n_trials, with_prior.k_eff) == (100, 100)
    assert with_prior.expected_max_sharpe == pytest.approx(2.5076 * (252 / 2000) ** 0.5, rel=0.1)


def test_risk_free_rate_and_benchmark_sharpe_shift_the_null():
    returns = set_first_t(draw_noise(np.random.default_rng(6), 2520, 1), 4) / 100
    baseline = evaluate(returns)
    assert get_metrics(evaluate(returns, risk_free_rate=0.0504)) == pytest.approx(
        get_metrics(evaluate(returns - 0.0002)), rel=1e-4
    )
    at_benchmark = evaluate(returns, benchmark_sharpe=baseline.sharpe)
    assert (at_benchmark.fwer, at_benchmark.expected_max_sharpe) == pytest.approx(
        (0.5, baseline.sharpe), abs=0.01
    )


def test_unalignable_trials_are_independent():
    returns = np.random.default_rng(7).standard_normal(300)
    assessment = evaluate({"a": returns, "b": returns[:-1], "c": returns[:-2]})
    assert assessment.k_eff == 3
    assert "cannot be aligned" in assessment.notes[0]


@pytest.mark.parametrize(
    ("returns", "reason"),
    [
        ([0.01, 0.02, -0.001, 0.03], "too short"),
        ([0.0] * 200 + [0.01, 0.02, 0.01], "too short"),
        ([0.001] * 100, "flat"),
        ([0.3, 0, 0.1, 0.7, 0.2] * 9, "never loses"),
        (np.sin(np.arange(30) / 2) + 0.3, "too dependent"),
    ],
)
def test_unjudged_trial_fails_with_a_reason(returns, reason):
    assessment = evaluate(returns)
    assert (assessment.fwer, assessment.dsr) == (1, 0)
    assert reason in assessment.unjudged


def test_few_winning_trades_match_sign_test():
    assert evaluate([0.0] * 300 + [0.01] * 6).fwer == pytest.approx(2**-6)


def test_best_trial_is_assessed_unless_one_is_selected():
    rng = np.random.default_rng(8)
    table = pd.DataFrame({"long": set_first_t(draw_noise(rng, 900, 1), 3)[:, 0], "flat": 0.01})
    table.loc[:99, "short"] = set_first_t(draw_noise(rng, 100, 1), 2)[:, 0]
    table.loc[:2, "stub"] = [0.01, 0.012, 0.011]
    assert evaluate(table).trial == "long"
    assert evaluate(table, selected="short").sharpe > evaluate(table).sharpe
    with pytest.raises(OverfitError, match="did you mean 'short'"):
        evaluate(table, selected="shrot")


@pytest.mark.parametrize(("noisy_value", "expected_value"), [(0.55, 0.55), (0.45, 0.5)])
def test_maximum_of_estimates_refines_only_the_stream_that_decides(noisy_value, expected_value):
    precise_batches, noisy_batches = count(1), count(1)
    precise = (Estimate(0.5, 0.008 / n**0.5) for n in precise_batches)
    noisy = (Estimate(noisy_value, 0.045 / n**0.5) for n in noisy_batches)
    result = next(e for e in iter_max_estimates(precise, noisy) if e.error <= 0.01)
    assert (result.value, next(precise_batches)) == (expected_value, 2)
