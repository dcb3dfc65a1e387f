"""Against holding the market, the same rules add nothing: `pytest versus_market.py` is blocked."""

import pytest
from trend import LOOKBACKS, MARKET, trend


@pytest.mark.assert_not_overfit(family="versus market")
@pytest.mark.parametrize("lookback", LOOKBACKS)
def test_beats_the_market(strategy_trials, lookback):
    strategy_trials.record(trend(lookback), name="trend", benchmark=MARKET)
