"""A grid in pandas: hold whichever of two indices has risen more, net of costs."""

import pandas as pd
import pytest
from arch.data import nasdaq, sp500

CLOSES = pd.DataFrame({"sp500": sp500.load().Close, "nasdaq": nasdaq.load().Close})


def rotation(closes, lookback, hurdle):
    rise = closes.pct_change(lookback)
    weights = (rise.eq(rise.max(axis=1), axis=0) & (rise > hurdle)).astype(float)
    cost = 0.0002 * weights.diff().abs()
    return (weights.shift() * closes.pct_change() - cost).sum(axis=1).iloc[250:]


@pytest.mark.assert_not_overfit(family="pandas")
def test_rotation(strategy_trials):
    strategy_trials.replay(rotation, CLOSES, grid={"lookback": [60, 120, 250], "hurdle": [0, 0.05]})
