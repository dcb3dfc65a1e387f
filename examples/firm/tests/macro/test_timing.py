import pytest


@pytest.mark.assert_not_overfit
@pytest.mark.parametrize("lookback", [6, 9, 12])
def test_timing(strategy_trials, factors, lookback):
    market = factors["Mkt-RF"]
    strategy_trials.record((market * (market.rolling(lookback).sum().shift() > 0)).iloc[12:])
