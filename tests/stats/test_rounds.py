"""The null of searches in rounds, against the simulated distribution of each search."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.calibration import build_analysis, compute_fwer, iter_claims
from benchmarks.searches import search_small_edits
from benchmarks.worlds import DAY_COUNT, NULL_SCENARIOS, draw_noise
from pytest_overfit import OverfitError, evaluate
from pytest_overfit.inputs.conversion import to_trials
from pytest_overfit.stats.null import rounds
from pytest_overfit.stats.null.sequential import _merge_sorted

pytestmark = pytest.mark.slow


def draw_edits(seed, count=50, correlation=0.93):
    return np.hstack(search_small_edits(np.random.default_rng(seed), 0, count, correlation)) / 100


def get_expected_max_t(analysis):
    return analysis.null.marginal.score_to_t(analysis.hurdle_score)[0]


@pytest.mark.parametrize(
    "name",
    [
        "50 small edits",
        "calendar filters",
        "20 assets dropped in turn",
        "forward selection in rounds",
        "genetic search",
        "fixed ideas in 15 runs",
    ],
)
def test_expected_max_matches_simulated_search(name):
    claims = list(iter_claims(name, 0, 150))
    realised = [claim.t for claim in claims]
    # The strongest runs decide the false positive rate.
    strongest = sorted(claims, key=lambda claim: claim.t)[-12:]
    expected = np.mean([get_expected_max_t(build_analysis(*claim)) for claim in strongest])
    assert np.mean(realised) - 0.25 < expected < np.mean(realised) + 0.7


def test_p_values_of_kept_edits_are_uniform_with_rounds_and_from_order_alone():
    tables = [draw_edits(seed, 30) for seed in range(50)]
    declared, inferred, fixed = (
        np.array([compute_fwer(table, None, indices) for table in tables])
        for indices in (np.arange(31), None, np.zeros(31, int))
    )
    assert stats.kstest(declared, "uniform").pvalue > 0.01
    assert np.mean(inferred <= 0.05) < 0.13 < 0.4 < np.mean(fixed <= 0.05)


def test_tiny_edits_are_not_taken_for_rounding_error():
    analysis = build_analysis(draw_edits(0, 300, 0.9995), None, np.arange(301))
    assert analysis.null.drop_selection().estimate_fwer().value < 0.01 < analysis.fwer.value


def test_norm_of_the_draw_bounds_a_search_in_few_dimensions():
    rng = np.random.default_rng(0)
    signals, weights = draw_noise(rng, trials=4, rho=0), [np.ones(4)]
    for _ in range(60):
        best = max(weights, key=lambda w: signals.mean(axis=0) @ w / np.linalg.norm(w))
        weights.append(best / np.linalg.norm(best) + 0.5 * rng.standard_normal(4))
    analysis = build_analysis(signals @ np.transpose(weights), None, np.arange(61))
    assert get_expected_max_t(analysis) == pytest.approx(stats.chi(4).mean(), abs=0.1)


def test_unrelated_claim_does_not_pay_for_an_iterative_search():
    claim = draw_noise(np.random.default_rng(1), trials=1) / 100
    claim += 0.036 / DAY_COUNT**0.5 - claim.mean()
    table = np.hstack([draw_edits(0), claim])
    iterative, fixed = (evaluate(table, selected=51, rounds=np.arange(52) * k) for k in (1, 0))
    assert (iterative.fwer, iterative.iterative) == (fixed.fwer, None)


def test_assessment_reports_rounds_and_their_cost():
    table = draw_edits(0)
    result, fixed = evaluate(table, rounds=range(51)), evaluate(table, rounds=[7] * 51)
    assert (fixed.iterative, result.iterative.n_rounds) == (None, 51)
    assert result.iterative.fixed_fwer == fixed.fwer < result.fwer
    assert result.iterative.fixed_expected_max_sharpe == fixed.expected_max_sharpe
    assert result.forecast_sharpe < fixed.forecast_sharpe
    assert "iterative search: each of 51 rounds" in " ".join(str(result).split())


def test_duplicates_and_flat_trials_do_not_change_an_iterative_fwer():
    table = draw_edits(2)
    padded = np.column_stack([np.zeros(DAY_COUNT), table, 2 * table[:, ::-1]])
    assert compute_fwer(padded) == pytest.approx(compute_fwer(table), rel=1e-3)


def test_skill_of_earlier_trials_does_not_raise_the_hurdle():
    rng = np.random.default_rng(0)
    factors = draw_noise(rng, trials=60, rho=0)
    later = factors @ rng.choice([0.09, 0.11], (60, 10)) + draw_noise(rng, trials=10, rho=0)
    skill = 3 / DAY_COUNT**0.5
    table = np.hstack([factors + skill, later + 6 * skill])
    analysis = build_analysis(table, None, np.repeat([0, 1], [60, 10]))
    null = analysis.null.selection_fits[0].null
    assert null is None or null.lift < 1


def test_later_edits_do_not_split_an_earlier_sweep_into_rounds():
    edits = draw_edits(0, 30)
    sweep = edits[:, :1] + draw_noise(np.random.default_rng(1), trials=20, rho=0) / 300
    trials = to_trials(np.hstack([sweep, edits]))
    trials = [t._replace(session_time=f"{max(i, 19):02}") for i, t in enumerate(trials)]
    assert evaluate(trials).iterative.n_rounds == 32


def test_order_test_rarely_flags_fixed_searches():
    scenarios = [NULL_SCENARIOS[name] for name in ("shuffled S&P 500", "correlation 0.8")]
    tables = (scenario(np.random.default_rng(seed)) for scenario in scenarios for seed in range(40))
    assert sum(build_analysis(t).null.selection_fits[0].round_count > 1 for t in tables) <= 5


def test_trials_that_are_not_fitted_follow_the_nearest_fitted_one(monkeypatch):
    claims = list(iter_claims("genetic search", 0, 6))
    exact = [get_expected_max_t(build_analysis(*claim)) for claim in claims]
    monkeypatch.setattr(rounds, "MAX_FITTED_TRIALS", 40)
    thinned = [get_expected_max_t(build_analysis(*claim)) for claim in claims]
    assert np.mean(thinned) == pytest.approx(np.mean(exact), rel=0.15)


def test_limit_refuses_a_long_chain_and_not_fixed_ideas(monkeypatch):
    monkeypatch.setattr(rounds, "MAX_FITTED_TRIALS", 20)
    edits = evaluate(draw_edits(0, correlation=0.99), rounds=range(51))
    ideas = evaluate(draw_noise(np.random.default_rng(0), trials=51), rounds=range(51))
    assert (edits.fwer, "replay(" in edits.unjudged, ideas.unjudged) == (1, True, None)


@pytest.mark.parametrize("count", [1, 5, 40])
def test_merge_sorted_matches_sort(count):
    values = np.random.default_rng(count).standard_normal((2 * count, 9))
    ordered = np.empty_like(values)
    _merge_sorted(ordered[:count], values[:count])
    _merge_sorted(ordered, values[count:])
    assert np.array_equal(ordered, np.sort(values, axis=0))


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([0, 1], "each of the 3 trials"),
        (2, "each of the 3 trials"),
        ([0, 2, 1], "1 follows 2"),
        ([0, 0.5, 1], "whole numbers"),
        (list("abc"), "numeric"),
    ],
)
def test_invalid_rounds_name_the_cause(indices, message):
    with pytest.raises(OverfitError, match=message):
        evaluate(draw_edits(0, 2), rounds=indices)
