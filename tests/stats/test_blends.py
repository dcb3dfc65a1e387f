"""Blend detection, against the simulated distribution of each selection procedure."""

from itertools import combinations, permutations

import numpy as np
import pytest
from scipy import stats

from benchmarks.calibration import add_skill, build_analysis
from benchmarks.moves import DERIVATIONS, build_tangency, compute_t_statistics
from benchmarks.worlds import NULL_SCENARIOS, draw_noise
from pytest_overfit import evaluate
from pytest_overfit.stats.null.sequential import ShiftedMaximum
from pytest_overfit.stats.regression import find_redundant_rows, fit_stepwise


def build_table(name, seed):
    returns = DERIVATIONS[name].scenario(np.random.default_rng(seed))
    return np.column_stack([returns, DERIVATIONS[name].build_trials(returns)])


def to_unit_rows(returns):
    centred = (returns - returns.mean(axis=0)).T
    return centred / np.linalg.norm(centred, axis=1, keepdims=True)


def test_stepwise_fit_equals_least_squares_on_true_components():
    returns = draw_noise(np.random.default_rng(0), 500, 301, rho=0)
    returns[:, -1] += returns[:, [7, 90, 250]] @ [2, -1, 1]
    rows = to_unit_rows(returns)
    indices, weights, r_squared = fit_stepwise(rows[-1], rows[:-1], 500)
    expected, residual, *_ = np.linalg.lstsq(rows[indices].T, rows[-1])
    assert sorted(indices) == [7, 90, 250]
    assert [*weights, r_squared] == pytest.approx([*expected, 1 - residual[0]])
    assert fit_stepwise(rows[0], rows[1:], 500).r_squared == 0


def test_blends_are_redundant_and_near_duplicates_are_not():
    returns = draw_noise(np.random.default_rng(0), 500, 12, rho=0)
    returns[:, 10] = returns[:, :3].sum(axis=1)
    returns[:, 11] = returns[:, 5] + 0.2 * returns[:, 11]
    assert np.flatnonzero(find_redundant_rows(to_unit_rows(returns))).tolist() == [10]


@pytest.mark.parametrize(("distribution", "z"), [(stats.norm(1), 3.5), (stats.chi(20), 6.1)])
def test_shifted_maximum_matches_tail_probability(distribution, z):
    fitted = ShiftedMaximum.from_draws(distribution.ppf((np.arange(2000) + 0.5) / 2000))
    assert fitted.compute_tail(z) == pytest.approx(distribution.sf(z), rel=0.15)


@pytest.mark.parametrize(
    "name",
    [
        "best 3 of 50",
        "mean-variance",
        "best 50 of 500, one year",
        "best 2 to best 12",
        "20 near-copies of a blend",
        "20 blends of winners",
    ],
)
def test_expected_max_matches_simulated_blend_t_statistic(name):
    selected = -1 if DERIVATIONS[name].selected else None
    realised = [
        compute_t_statistics(build_table(name, seed)[:, selected:]).max() for seed in range(150)
    ]
    cases = [build_analysis(build_table(name, seed), selected) for seed in range(9)]
    expected = [case.null.marginal.score_to_t(case.hurdle_score)[0] for case in cases]
    assert np.median(expected) == pytest.approx(np.mean(realised), rel=0.04, abs=0.13)


def test_p_values_are_uniform_on_noise():
    tables = (build_table("winners by Sharpe ratio", seed) for seed in range(100))
    p_values = [build_analysis(table, -1).null.estimate_fwer().value for table in tables]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_blend_reports_components():
    table = build_table("best 3 of 50", 1)
    blend = build_analysis(table, -1).null.selection_fits[1]
    assert sorted(blend.components) == sorted(np.argsort(compute_t_statistics(table[:, :-1]))[-3:])
    assert blend.r_squared > 0.999


def test_blend_of_positive_mean_trials_is_significant():
    returns = draw_noise(np.random.default_rng(0), trials=50, rho=0)
    returns[:, :5] += 3 / len(returns) ** 0.5
    assert evaluate(np.column_stack([returns, returns[:, :5].mean(axis=1)])).fwer < 0.01


def draw_fixed_portfolios(rng):
    return draw_noise(rng, trials=12) @ rng.dirichlet(np.ones(12), 100).T


@pytest.mark.slow
def test_blend_detection_rarely_fails_unblended_searches():
    worlds = (
        NULL_SCENARIOS["shuffled S&P 500"],
        NULL_SCENARIOS["correlation 0.8"],
        draw_fixed_portfolios,
    )
    tables = (add_skill(world(np.random.default_rng(i)), 3) for world in worlds for i in range(40))
    nulls = (build_analysis(table).null for table in tables)
    flipped = [
        n.estimate_fwer().value > 0.05 >= n.drop_selection().estimate_fwer().value
        for n in nulls
        if n.selection
    ]
    assert sum(flipped) <= 4


@pytest.mark.parametrize("list_pairs", [permutations, combinations])
def test_fixed_pairs_are_not_blends_but_a_blend_of_them_is(list_pairs):
    for seed in range(5):
        assets = draw_noise(np.random.default_rng(seed), trials=12)
        assets[:, [3, 7]] += [0.08, -0.08]
        pairs = np.column_stack([assets[:, i] - assets[:, j] for i, j in list_pairs(range(12), 2)])
        assert evaluate(pairs).blend is None
        assert evaluate(np.column_stack([pairs, build_tangency(pairs)])).blend
