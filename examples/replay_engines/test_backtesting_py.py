"""backtesting.py with a stop and a target inside the bar, tuned by its own `optimize`."""

import pandas as pd
import pytest
from arch.data import nasdaq
from backtesting import Backtest, Strategy

BARS = nasdaq.load().loc["2017"]


class Bracketed(Strategy):
    window = 20
    stop = 0.02

    def init(self):
        self.average = self.I(lambda: pd.Series(self.data.Close).rolling(self.window).mean())

    def next(self):
        close = self.data.Close[-1]
        if close > self.average[-1] and not self.position:
            self.buy(sl=close * (1 - self.stop), tp=close * (1 + 2 * self.stop))


def backtest(bars):
    return Backtest(bars, Bracketed, cash=1e8, commission=0.0002, finalize_trades=True)


def bracketed(bars, **params):
    return backtest(bars).run(**params)["_equity_curve"]["Equity"].pct_change()


def optimize(bars):
    best = backtest(bars).optimize(window=[20, 50], stop=[0.02, 0.04], maximize="Sharpe Ratio")
    return {"window": best["_strategy"].window, "stop": best["_strategy"].stop}


@pytest.mark.assert_not_overfit(family="backtesting.py")
def test_bracketed(strategy_trials):
    strategy_trials.replay(bracketed, BARS, search=optimize)
