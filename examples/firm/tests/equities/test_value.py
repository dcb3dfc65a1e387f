import pytest


@pytest.mark.assert_not_overfit
@pytest.mark.parametrize("weight", [0.3, 0.5, 0.7])
def test_value_tilt(strategy_trials, factors, weight):
    strategy_trials.record(weight * factors["HML"] + (1 - weight) * factors["Mkt-RF"])
