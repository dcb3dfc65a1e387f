"""backtesting.py reports levels, so they go in as `equity=`."""

import pandas as pd
import pytest
from arch.data import sp500
from backtesting import Backtest, Strategy


class AboveAverage(Strategy):
    window = 50

    def init(self):
        self.average = self.I(lambda: pd.Series(self.data.Close).rolling(self.window).mean())

    def next(self):
        if self.data.Close[-1] < self.average[-1]:
            self.position.close()
        elif not self.position:
            self.buy()


@pytest.mark.assert_not_overfit(family="backtesting.py")
@pytest.mark.parametrize("window", [20, 50, 100, 200])
def test_above_average(strategy_trials, window):
    backtest = Backtest(sp500.load().tail(1260), AboveAverage, cash=1e6, finalize_trades=True)
    result = backtest.run(window=window)

    strategy_trials.record(equity=result["_equity_curve"]["Equity"])
