"""Each test gives target weights. The gate applies the lag, the drift and the costs."""

import pytest


def follow_trend(prices):
    return (prices.pct_change(12) > 0).iloc[12:] / len(prices.columns)


@pytest.mark.assert_not_overfit(min_delayed_sharpe=0.3)
def test_market(strategy_trials, prices):
    strategy_trials.record(weights=follow_trend(prices[["Mkt-RF"]]), prices=prices)


@pytest.mark.assert_not_overfit(incumbent="allocation/test_trend.py::test_market")
def test_three_factors(strategy_trials, prices):
    strategy_trials.record(weights=follow_trend(prices), prices=prices)
