"""Pass requirements, verified by evaluating returns on either side of each one."""

import numpy as np
import pytest

from benchmarks.moves import make_top_blend
from benchmarks.worlds import NULL_SCENARIOS, draw_noise
from pytest_overfit import evaluate
from pytest_overfit.analysis.assessment import Settings, Thresholds
from pytest_overfit.analysis.family import Family
from pytest_overfit.analysis.power_analysis import PowerAnalysis
from pytest_overfit.analysis.trial_analysis import TrialAnalysis
from pytest_overfit.inputs.conversion import to_trials
from pytest_overfit.policy.loader import read_document
from pytest_overfit.policy.resolution import Policy
from pytest_overfit.policy.schema import SourceLocation


def build_power_analysis(returns, policy=None, **marker):
    analysis = TrialAnalysis(Family(to_trials(returns)), np.array([0]), Settings(), Thresholds())
    return PowerAnalysis(
        analysis, (policy or Policy()).resolve_claim(None, marker, SourceLocation("test", 1))
    )


def set_sharpes(returns, sharpes):
    columns = returns[:, : len(sharpes)]
    shifted = (
        columns - columns.mean(axis=0) + np.array(sharpes) / 252**0.5 * columns.std(axis=0, ddof=1)
    )
    return np.hstack([shifted, returns[:, len(sharpes) :]])


@pytest.mark.parametrize("scenario", ["one trial", "correlation 0.8", "left skew", "AR(1) 0.6"])
@pytest.mark.parametrize("min_dsr", [0.5, 0.95])
def test_sharpe_to_pass_is_the_decision_boundary(scenario, min_dsr):
    returns = set_sharpes(NULL_SCENARIOS[scenario](np.random.default_rng(0)), [0.3])
    required = build_power_analysis(returns, min_dsr=min_dsr).sharpe_to_pass
    for factor in (0.96, 1.04):
        assessment = evaluate(set_sharpes(returns, [required * factor]), selected=0)
        assert (assessment.fwer <= 0.05 and assessment.dsr >= min_dsr) == (factor > 1)


def test_textbook_boundary_includes_the_trial_in_cross_trial_variance():
    returns = set_sharpes(draw_noise(np.random.default_rng(0), trials=30), [0.3])
    policy = Policy([read_document(b"defaults: {method: textbook, min_dsr: 0.95}", "policy")])
    required = build_power_analysis(returns, policy).sharpe_to_pass
    for factor in (0.98, 1.02):
        metrics = evaluate(set_sharpes(returns, [required * factor]), selected=0).textbook
        assert (metrics.dsr >= 0.95) == (factor > 1)


def test_significant_trials_match_adjusted_p_values():
    for sharpes in ([0.3], [0.3, 2.5], [2.5, 2.2]):
        analysis = build_power_analysis(
            set_sharpes(draw_noise(np.random.default_rng(2), trials=8), sharpes)
        )
        assert analysis.significant_trials == [
            row.trial for row in analysis.adjusted_p_values if row.survives
        ]
        assert len(analysis.significant_trials) == sum(sharpe > 2 for sharpe in sharpes)


def test_years_to_pass_and_power_match_normal_formulas():
    analysis = build_power_analysis(
        set_sharpes(draw_noise(np.random.default_rng(0), 25_200, 1), [0.1])
    )
    assert analysis.years_to_pass == pytest.approx((1.645 / 0.1) ** 2, rel=0.05)
    assert [analysis.compute_power(0.1645), analysis.compute_power(0.329)] == pytest.approx(
        [0.5, 0.95], abs=0.02
    )


def test_spare_trials_bring_fwer_to_the_limit():
    returns = set_sharpes(draw_noise(np.random.default_rng(1), trials=10), [1.7])
    spare_count = build_power_analysis(returns).spare_trials
    fwers = [
        evaluate(returns, prior_trials=int(spare_count * factor)).fwer for factor in (0.9, 1.1)
    ]
    assert fwers[0] < 0.05 < fwers[1]


@pytest.mark.parametrize("trials", [8, 150])
def test_adjusted_p_values_match_fwer_of_each_trial_as_the_claim(trials):
    returns = set_sharpes(
        draw_noise(np.random.default_rng(2), 2520, trials), [2, 1.6, 1.3, 0.8, 0.7]
    )
    adjusted = build_power_analysis(returns).adjusted_p_values
    order = [int(row.trial) for row in adjusted]
    expected = [evaluate(returns, selected=index).fwer for index in order[:6]]
    assert [row.p_value for row in adjusted[:6]] == pytest.approx(expected, rel=0.25)
    assert (len(adjusted), all(row.survives for row in adjusted[:3])) == (trials, True)


def test_growth_curve_matches_prefixes_and_ends_at_the_assessment():
    returns = draw_noise(np.random.default_rng(3), 400, 30)
    returns = np.hstack([returns, returns[:, :1] + 0.001 * returns])
    growth, final = np.array(build_power_analysis(returns).growth), evaluate(returns, selected=0)
    assert [*growth[0], *growth[-1]] == [1, 1, 0, 60, final.k_eff, final.expected_max_sharpe]
    for size, *metrics in growth[2:-1:2]:
        prefix = evaluate(returns[:, : int(size)], selected=0)
        assert metrics == pytest.approx([prefix.k_eff, prefix.expected_max_sharpe], rel=0.05)


def prepend_blend(returns):
    """Return `returns` with the mean of its best three columns as column 0."""
    return np.column_stack([make_top_blend(3)(returns), returns])


def test_sharpe_to_pass_is_the_decision_boundary_for_a_blend():
    returns = prepend_blend(draw_noise(np.random.default_rng(1), trials=50, rho=0))
    required = build_power_analysis(returns).sharpe_to_pass
    for factor in (0.97, 1.03):
        scaled = factor * required / evaluate(returns, selected=0).sharpe
        shifted = returns + (scaled - 1) * returns.mean(axis=0)
        assert (evaluate(shifted, selected=0).fwer <= 0.05) == (factor > 1)


def test_failed_blend_is_not_significant_and_masks_no_trial():
    returns = set_sharpes(draw_noise(np.random.default_rng(5), trials=50, rho=0), [1.55])
    analysis = build_power_analysis(np.column_stack([make_top_blend(25)(returns), returns]))
    assert [(row.trial, row.survives) for row in analysis.adjusted_p_values[:2]] == [
        ("0", False),
        ("1", True),
    ]
    assert analysis.significant_trials == ["1"]
