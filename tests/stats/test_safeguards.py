"""Each safeguard, in a scenario that requires it.

Measuring a false positive rate takes thousands of runs, so these tests evaluate many trials at
once, or compare an estimate with its simulated value.
"""

import numpy as np
import pytest
from scipy.special import ndtr

from benchmarks.calibration import build_analysis, compute_fwer, iter_claims
from benchmarks.searches import FADING_SEARCHES
from benchmarks.worlds import (
    DAY_COUNT,
    draw_ar1,
    draw_crashes,
    draw_drift,
    draw_noise,
    smooth_returns,
)
from pytest_overfit import evaluate
from pytest_overfit.stats.null.group import iter_union_estimates
from pytest_overfit.stats.null.joint import MAX_RIVAL_WEIGHT
from pytest_overfit.stats.null.margins import Margins
from pytest_overfit.stats.profile import Panel, standardise_panel


def compute_margins(returns):
    panel = Panel(*returns.shape[::-1], lambda rows: returns.T[rows].copy())
    return Margins.from_profile(standardise_panel(panel).profile, 0.0, 0.0)


def compute_pass_rate(returns):
    """Return the fraction of trials individually significant at 5%, with antithetic sampling."""
    return np.mean([ndtr(-compute_margins(sign * returns).compute_z()) <= 0.05 for sign in (1, -1)])


def draw_independent_drifts(rng, phi, fraction, trials):
    return (1 - fraction) ** 0.5 * draw_noise(rng, trials=trials, rho=0) + fraction**0.5 * draw_ar1(
        rng, phi, trials=trials, rho=0
    )


SINGLE_TRIAL_SCENARIOS = {
    "Lepski's rule": (
        lambda rng: smooth_returns(draw_noise(rng, DAY_COUNT + 21, 3000, 0), np.ones(21)),
        0.06,
    ),
    "allowance": (lambda rng: draw_ar1(rng, 0.9, 250, 6000, rho=0), 0.055),
    "narrow excess": (lambda rng: draw_independent_drifts(rng, 0.95, 0.03, 3000), 0.07),
    "autoregression": (lambda rng: draw_ar1(rng, 0.4, 30, 6000, rho=0), 0.06),
}


@pytest.mark.parametrize("safeguard", SINGLE_TRIAL_SCENARIOS)
def test_single_trial_false_positive_rate_is_bounded(safeguard):
    scenario, max_rate = SINGLE_TRIAL_SCENARIOS[safeguard]
    assert 0.025 < compute_pass_rate(scenario(np.random.default_rng(0))) < max_rate


def compute_tail_ratio(scenario, z, runs):
    """Return the other trials' estimated over actual tail, at their empirical Phi(z) quantile."""
    nulls = [build_analysis(scenario(np.random.default_rng(seed)), 0).null for seed in range(runs)]
    score = np.quantile([null.margins.score for null in nulls], ndtr(z))
    tails = [null.compute_tails(score)[1:] for null in nulls]
    return np.mean(tails) / ndtr(-z)


def test_rare_crashes_lengthen_the_tail():
    assert 0.7 < compute_tail_ratio(lambda rng: draw_crashes(rng, trials=500), 2.7, 16) < 1.5


def test_narrow_band_detects_drift_in_other_trials():
    ratio = compute_tail_ratio(lambda rng: draw_independent_drifts(rng, 0.95, 0.01, 500), 2.7, 16)
    assert ratio > 0.85


def test_independent_drifts_raise_union_probability():
    returns = draw_drift(np.random.default_rng(0), 0.95, 0.03, rho=0.98)
    group = build_analysis(returns).family.search.groups[0]
    daily, with_drift = (
        estimate_union(3, item) for item in (group._replace(drift_group=None), group)
    )
    assert with_drift > 2 * daily


def test_spurious_correlations_do_not_reduce_union_probability():
    group = build_analysis(
        draw_noise(np.random.default_rng(0), 16, 300, rho=0)
    ).family.search.groups[0]
    assert estimate_union(3, group) == pytest.approx(1 - ndtr(3) ** 300, rel=0.08)


def estimate_union(z, group):
    estimates = iter_union_estimates(group, np.full(len(group.members), float(z)))
    return next(item.value for item in estimates if item.error < 0.025 * item.value)


@pytest.mark.parametrize("rho", [0, 0.9])
def test_dependent_rivals_raise_fwer_by_a_bounded_factor(rho):
    rng = np.random.default_rng(0)
    claim = draw_noise(rng, trials=1)
    claim += 4 / DAY_COUNT**0.5 - claim.mean()
    smooth = evaluate(np.hstack([claim, draw_ar1(rng, 0.7, trials=20, rho=rho)]), selected=0)
    # Independent trials like the claimed one are the worst case of the min-p test.
    bound = evaluate(claim, prior_trials=21 * MAX_RIVAL_WEIGHT - 1)
    assert (0.9 if rho == 0 else 0.2) < smooth.fwer / bound.fwer < 1.1
    assert smooth.expected_max_sharpe < 1.05 * bound.expected_max_sharpe


@pytest.mark.parametrize(
    ("name", "min_power"), list(zip(FADING_SEARCHES, (0.8, 0.75), strict=True))
)
def test_faded_edges_do_not_block_real_skill(name, min_power):
    assert np.mean([compute_fwer(*c) <= 0.05 for c in iter_claims(name, 0, 40, 1)]) >= min_power


def draw_look_ahead(rng):
    volatility = np.exp(0.3 * draw_ar1(rng, 0.99, trials=1))
    return volatility * (np.abs(draw_noise(rng, trials=1)) + 0.3)


OUTLIERS = {
    "leak": draw_look_ahead,
    "reversed leak": lambda rng: -draw_look_ahead(rng),
    "mildly dependent leak": lambda rng: 1 + draw_ar1(rng, 0.4, trials=1),
    "smooth": lambda rng: smooth_returns(draw_noise(rng, DAY_COUNT + 21, 1), np.ones(21)),
}


@pytest.mark.parametrize("outlier", OUTLIERS)
@pytest.mark.parametrize("trials", [1, 12])
def test_outlier_counts_as_one_independent_trial(outlier, trials):
    rng = np.random.default_rng(1)
    returns = draw_noise(rng, trials=trials, rho=0)
    returns[:, 0] += 3 / DAY_COUNT**0.5 - returns[:, 0].mean()
    with_outlier = evaluate(np.hstack([returns, OUTLIERS[outlier](rng)]), selected=0)
    independent = evaluate(returns, selected=0, prior_trials=1)
    assert with_outlier.fwer == pytest.approx(independent.fwer, rel=0.15)
    assert with_outlier.expected_max_sharpe == pytest.approx(
        independent.expected_max_sharpe, rel=0.1
    )
