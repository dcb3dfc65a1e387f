"""A vectorbt grid is one call: its column levels become the trials' parameters."""

import pytest
import vectorbt as vbt
from arch.data import sp500


@pytest.mark.assert_not_overfit(family="vectorbt")
def test_grid(strategy_trials):
    close = sp500.load()["Adj Close"].tail(1260)
    fast, slow = vbt.MA.run_combs(close, [10, 20, 50, 100, 200], r=2, short_names=["fast", "slow"])
    portfolio = vbt.Portfolio.from_signals(
        close, fast.ma_crossed_above(slow), fast.ma_crossed_below(slow)
    )

    strategy_trials.record_many(portfolio.returns())
