"""A challenger against its incumbent, and factors that cover a claim only in part."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

from pytest_overfit import OverfitError, evaluate, replay

DATES = pd.bdate_range("2010-01-01", periods=2520)


def make_pair(seed, gain=0.0, correlation=0.95, count=1):
    rng = np.random.default_rng(seed)
    common, own = rng.standard_normal((2520, 1)), rng.standard_normal((2520, count))
    challengers = correlation * common + (1 - correlation**2) ** 0.5 * own + (0.7 + gain) / 252**0.5
    return pd.DataFrame(challengers / 100, DATES), pd.Series(
        common[:, 0] + 0.7 / 252**0.5, DATES
    ) / 100


def compute_ledoit_wolf_p_value(x, y):
    """The delta method on the first two moments, equations 3 to 5 of Ledoit and Wolf (2008)."""
    moments = np.array([x, y, x**2, y**2])
    a, b, c, d = moments.mean(axis=1)
    u, v = (c - a * a) ** 1.5, (d - b * b) ** 1.5
    gradient = np.array([c / u, -d / v, -a / u / 2, b / v / 2])
    difference = a / (c - a * a) ** 0.5 - b / (d - b * b) ** 0.5
    return ndtr(-difference / np.sqrt(gradient @ np.cov(moments) @ gradient / len(x)))


@pytest.mark.parametrize("seed", range(3))
def test_one_challenger_gets_the_p_value_of_ledoit_and_wolf(seed):
    challenger, incumbent = make_pair(seed, gain=0.15)
    assessment = evaluate(challenger, incumbent=incumbent)
    expected = compute_ledoit_wolf_p_value(challenger[0].to_numpy(), incumbent.to_numpy())
    assert assessment.fwer == pytest.approx(expected, abs=0.03, rel=0.1)
    assert assessment.sharpe == pytest.approx(evaluate(challenger).sharpe)
    assert assessment.incumbent_sharpe == pytest.approx(evaluate(incumbent).sharpe)
    assert assessment.forecast_sharpe == evaluate(challenger).forecast_sharpe


def test_leverage_changes_nothing():
    challengers, incumbent = make_pair(0, gain=0.2, count=5)
    expected = evaluate(challengers, incumbent=incumbent).fwer
    levered = evaluate(challengers * [1, 2, 3, 0.1, 5], incumbent=incumbent / 3)
    assert levered.fwer == pytest.approx(expected, rel=0.02)
    doubled = evaluate(2 * incumbent, incumbent=incumbent)
    assert (doubled.fwer, "same returns" in doubled.unjudged) == (1, True)


@pytest.mark.slow
def test_every_challenger_counts():
    results = [evaluate(c, incumbent=i) for c, i in (make_pair(s, count=20) for s in range(100))]
    assert sum(result.fwer <= 0.05 for result in results) <= 10
    assert all(result.k_eff > 10 for result in results)


def test_only_shared_dates_are_compared():
    challenger, incumbent = make_pair(1, gain=0.2)
    partial = evaluate(challenger, incumbent=incumbent[500:])
    assert partial.fwer == pytest.approx(evaluate(challenger[500:], incumbent=incumbent).fwer)
    assert "on the 2,020 periods that they share" in " ".join(str(partial).split())
    with pytest.raises(OverfitError, match="shares 0 periods with the incumbent"):
        evaluate(challenger[:400], incumbent=incumbent[500:])


def test_risk_free_rate_comes_off_both():
    challenger, incumbent = make_pair(2, gain=0.2)
    net = evaluate(3 * challenger + 1e-4, 252, incumbent=incumbent + 1e-4, risk_free_rate=0.0252)
    assert net.fwer == pytest.approx(evaluate(challenger, 252, incumbent=incumbent).fwer, rel=1e-3)


def follow_trend(returns, window):
    return np.sign(returns.rolling(window).sum()).shift() * returns


def find_window(returns):
    return {"window": max((1, 5, 20, 60), key=lambda n: follow_trend(returns, n).mean())}


@pytest.mark.parametrize("options", [{"grid": {"window": [1, 5, 20, 60]}}, {"search": find_window}])
def test_replay_is_judged_against_the_incumbent(options):
    noise = np.random.default_rng(0).normal(0, 0.01, 2520)
    returns = pd.Series(noise + 0.15 * np.roll(noise, 1), DATES)
    weak, same = (
        replay(follow_trend, returns=returns, incumbent=follow_trend(returns, n), **options)
        for n in (60, 1)
    )
    assert (weak.replay.certified, weak.fwer <= 0.05, same.fwer > 0.5) == (True, True, True)


def make_exposed_claim():
    rng = np.random.default_rng(3)
    market = pd.Series(rng.normal(0.0004, 0.01, 2520), DATES, name="market")
    return 0.8 * market + rng.normal(0.0004, 0.004, 2520), market


@pytest.mark.parametrize("rule", ["ME", "MS", "BMS", "QE", "W-FRI", "W-WED", "W-MON"])
def test_daily_factors_are_compounded(rule):
    claim, market = ((1 + series).resample(rule).prod() - 1 for series in make_exposed_claim())
    actual = evaluate(claim[1:-1], factors=make_exposed_claim()[1])
    expected = evaluate(claim[1:-1], factors=market)
    assert (actual.sharpe, actual.loadings) == (
        pytest.approx(expected.sharpe),
        pytest.approx(expected.loadings),
    )


@pytest.mark.parametrize("step", [10, 21, "month start"])
def test_factors_are_compounded_between_the_dates_of_the_claim(step):
    market = make_exposed_claim()[1]
    levels = (1 + market).cumprod()
    sampled = (
        levels.groupby(DATES.to_period("M")).head(1) if step == "month start" else levels[::step]
    )
    returns = sampled.pct_change().dropna()
    noise = np.random.default_rng(0).normal(0, 1e-3, len(returns))
    assert evaluate(returns + noise, factors=market).loadings["market"] == pytest.approx(
        1, abs=0.02
    )


@pytest.mark.parametrize("rows", [slice(600, None), slice(None, -1)])
def test_partial_factors_state_their_overlap_and_drop_no_loss(rows):
    claim, market = make_exposed_claim()
    is_covered = claim.index.isin(market[rows].index)
    gaining, losing = (claim.where(is_covered, claim.abs() * sign) for sign in (1, -1))
    expected, gain, loss = (
        evaluate(x, factors=market[rows]) for x in (claim[rows], gaining, losing)
    )
    assert (gain.sharpe, gain.n_observations) == (pytest.approx(expected.sharpe), is_covered.sum())
    assert (loss.sharpe < expected.sharpe, loss.n_observations) == (True, 2520)
    assert f"overlap {is_covered.sum():,} of its 2,520 periods" in " ".join(gain.notes)
    assert "loss, so they count" in " ".join(loss.notes)
