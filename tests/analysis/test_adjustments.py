"""Costs and factors, compared with OLS from statsmodels and with direct computation."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats as scipy_stats

from benchmarks.factors import FACTOR_SCENARIOS, measure_false_positive_rate
from pytest_overfit import OverfitError, evaluate
from pytest_overfit.stats.regression import REFERENCE_TAIL, hedge_factors

DATES = pd.bdate_range("2010", periods=2000)


def make_returns(seed, mean=0.0, sd=0.01):
    values = np.random.default_rng(seed).standard_normal(len(DATES))
    return pd.Series(mean + sd * (values - values.mean()) / values.std(), DATES)


MARKET = make_returns(0, 0.001).rename("market")


@pytest.mark.parametrize("timing", [0, 3])
def test_alpha_and_standard_error_match_ols(timing):
    rng = np.random.default_rng(1)
    factors = rng.normal(0.6, 1, (40, 3))
    noise = rng.standard_normal(40) * (1 + timing * np.abs(factors.sum(axis=1) - 1))
    returns = 0.3 + factors @ [1, -0.5, 0] + noise
    (hedged,), (loadings,), (se_inflation,) = hedge_factors(returns[None], factors)
    fit = sm.OLS(returns, sm.add_constant(factors)).fit()
    assert [hedged.mean(), *loadings] == pytest.approx(fit.params)
    quantile_ratio = scipy_stats.t.isf(REFERENCE_TAIL, 36) / scipy_stats.t.isf(REFERENCE_TAIL, 39)
    expected = max(fit.bse[0], fit.HC2_se[0]) * quantile_ratio
    assert se_inflation * scipy_stats.sem(hedged) == pytest.approx(expected)


def test_market_exposure_passes_against_cash_but_not_against_factors():
    table = pd.DataFrame({i: 1.3 * MARKET + make_returns(i + 1, sd=0.002) for i in range(30)})
    assert evaluate(table).fwer < 1e-3
    assessment = evaluate(table, factors=MARKET)
    assert assessment.fwer > 0.5
    assert assessment.loadings == {"market": pytest.approx(1.3, abs=0.02)}
    assert (evaluate(table).measured_against, assessment.measured_against) == (
        "cash",
        "the factor market",
    )


def test_true_alpha_passes_despite_factor_exposure():
    alpha = make_returns(1, 0.0015)
    table = {"early": (alpha - 2 * MARKET)[:1500], "late": make_returns(2)[700:]}
    assessment = evaluate(table, factors=pd.DataFrame({"a": MARKET, "copy": MARKET, "flat": 0.0}))
    assert (assessment.trial, assessment.fwer < 0.01) == ("early", True)
    assert assessment.sharpe == pytest.approx(evaluate(alpha[:1500]).sharpe, rel=0.06)


def test_multiple_of_a_factor_is_unjudged():
    assert "only the factors" in evaluate(1.3 * MARKET, factors=MARKET).unjudged


def test_factors_must_overlap_only_the_selected_trial():
    table = {"new": make_returns(1, 0.001)[1000:], "old": make_returns(2)[:1000]}
    assessment = evaluate(table, selected="new", factors=MARKET[1000:])
    assert (assessment.n_trials, "count unhedged" in " ".join(assessment.notes)) == (2, True)
    with pytest.raises(OverfitError, match="0 returns on dates that the factors cover"):
        evaluate(table, selected="old", factors=MARKET[1000:])


def test_undated_trials_with_gaps_are_hedged_on_observed_periods():
    returns = (make_returns(1, 0.0005) + MARKET).to_numpy().copy()
    returns[:300] = np.nan
    assert evaluate(returns, factors=MARKET.to_numpy()).sharpe == pytest.approx(
        evaluate(returns[300:], factors=MARKET.to_numpy()[300:]).sharpe
    )


def test_short_series_with_strong_factors_stay_calibrated():
    assert (
        measure_false_positive_rate(
            FACTOR_SCENARIOS["three years monthly, five strong factors"], 150
        )
        <= 0.06
    )


def test_cost_is_charged_on_turnover_and_break_even_cost_cancels_the_mean():
    gross, turnover = make_returns(1, 0.001), make_returns(2).abs() * 60
    charged = evaluate(gross, turnover=turnover, cost=0.0005)
    reference = evaluate(gross - 0.0005 * turnover)
    assert (charged.sharpe, charged.fwer) == pytest.approx((reference.sharpe, reference.fwer))
    assert charged.break_even_cost == pytest.approx(gross.mean() / turnover.mean())
    assert (charged.cost, reference.cost, reference.break_even_cost) == (0.0005, None, None)
    high_cost = evaluate(gross, turnover=turnover, cost=0.01)
    assert high_cost.break_even_cost == pytest.approx(charged.break_even_cost)


def test_cost_without_turnover_is_rejected():
    with pytest.raises(OverfitError, match="pass turnover="):
        evaluate(make_returns(1), cost=0.001)


@pytest.mark.parametrize(
    "deduction", [{"risk_free_rate": 0.04}, {"cost": 0.001, "turnover": make_returns(2).abs()}]
)
def test_rate_or_cost_on_percent_returns_is_rejected(deduction):
    with pytest.raises(OverfitError, match="seems to be in percent"):
        evaluate(100 * make_returns(1, 0.001), **deduction)


def test_periods_per_year_inconsistent_with_dates_adds_a_note():
    assert evaluate(make_returns(1), 252).notes == []
    assert "the dates show 261 a year" in evaluate(make_returns(1), 12).notes[0]


def test_textbook_expected_max_sharpe_includes_prior_trials():
    hurdle = evaluate(make_returns(1, 0.001), 250, prior_trials=99).textbook.expected_max_sharpe
    assert hurdle == pytest.approx(2.5306 * (250 / len(DATES)) ** 0.5, rel=0.01)
