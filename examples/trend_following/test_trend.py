"""Trend following beats cash by more than 24 tries could explain."""

import pytest
from trend import LOOKBACKS, trend


@pytest.mark.assert_not_overfit
@pytest.mark.parametrize("lookback", LOOKBACKS)
def test_beats_cash(strategy_trials, lookback):
    strategy_trials.record(trend(lookback), name="trend")
