import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks import decay, forecasting
from pytest_overfit import evaluate
from pytest_overfit.stats.forecast import PRIOR_SCALE, shrink_z


def draw_returns(seed=0, trials=40):
    return np.random.default_rng(seed).standard_normal((520, trials)) / 100


@pytest.mark.parametrize("z", [-3, 0.5, 2, 4, 30])
def test_posterior_median_without_peers_matches_quadrature(z):
    values = np.linspace(z - 10, z + 10, 20_001)
    cdf = np.cumsum(stats.cauchy.pdf(values, scale=PRIOR_SCALE) * stats.norm.pdf(values - z))
    median = np.interp(0.5, cdf / cdf[-1], values)
    assert shrink_z(z, np.empty(0), np.empty(0)).median == pytest.approx(median, abs=0.02)


@pytest.mark.slow
def test_forecast_has_lower_error_than_baselines_and_adequate_coverage():
    search = "50 independent, 10 years"
    rows = np.array(
        [
            forecasting.measure_search_errors(search, skill, 40)
            for skill in forecasting.SHARPE_PRIORS
        ]
    )
    raw, james_stein, forecast, coverage = rows.mean(axis=0)
    assert forecast < 0.7 * min(raw, james_stein)
    assert (rows[:, 2] < 1.3 * rows[:, 0]).all()
    assert coverage > 0.8


@pytest.mark.parametrize("move", ["prior_trials", "a blend"])
def test_forecast_removes_bias_from_prior_trials_and_blending(move):
    raw, forecast, coverage = forecasting.measure_claim_errors(move, "no skill", 12)
    assert forecast < 0.45 * raw
    assert coverage > 0.8


def test_forecast_is_invariant_to_duplicates_scale_and_order():
    returns = draw_returns()
    best_trial = returns[:, [returns.mean(axis=0).argmax()]]
    duplicated = np.hstack([returns[:, ::-1], *[2 * best_trial] * 30])
    baseline = evaluate(returns).forecast_sharpe
    assert evaluate(duplicated).forecast_sharpe == pytest.approx(baseline, abs=0.01)


def test_near_duplicates_do_not_raise_forecast_sharpe():
    returns = draw_returns(trials=100)
    best_trial = returns[:, [returns.mean(axis=0).argmax()]]
    with_duplicates = evaluate(np.hstack([returns, best_trial + draw_returns(1, 100) / 50]))
    assert (
        with_duplicates.forecast_sharpe
        < evaluate(returns).forecast_sharpe + 0.25 * with_duplicates.sharpe
    )


def test_forecast_is_within_interval_with_negated_and_flat_trials():
    returns = draw_returns(trials=3)
    assessment = evaluate(np.hstack([returns, -returns, 0 * returns]))
    low, high = assessment.forecast_interval
    assert -3 < low < assessment.forecast_sharpe < high < 3


def test_forecast_never_exceeds_in_sample_sharpe():
    returns = draw_returns() + 0.002
    assessment = evaluate(returns, selected=int(returns.mean(axis=0).argmin()))
    assert assessment.forecast_interval[0] < assessment.forecast_sharpe <= assessment.sharpe


def test_forecast_allows_for_decay_of_a_precisely_known_edge():
    returns = np.random.default_rng(0).normal(0.00125, 0.01, 250_000)
    assessment = evaluate(returns)
    sharpe, (low, high) = assessment.sharpe, assessment.forecast_interval
    assert assessment.forecast_sharpe + assessment.forecast_decay == pytest.approx(sharpe, rel=0.01)
    assert low < sharpe / 2 < assessment.forecast_sharpe < 0.9 * sharpe < sharpe < high


@pytest.mark.slow
def test_interval_covers_later_decades_of_real_portfolios():
    *_, (_, pairs, _) = forecasting.load_real_sweeps()
    splits = decay.evaluate_splits(pd.DataFrame(pairs), 2)
    _, count, _, backtest_error, _, forecast_error, coverage = decay.summarize_splits("", splits)
    assert (count >= 10, forecast_error < backtest_error, coverage >= 0.75) == (True, True, True)


def test_too_short_record_has_no_forecast():
    assessment = evaluate(draw_returns()[:8])
    assert (assessment.forecast_sharpe, assessment.forecast_interval) == (None, None)
