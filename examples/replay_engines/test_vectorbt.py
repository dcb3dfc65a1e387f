"""vectorbt runs its whole grid in one call, so that call is the search."""

import pytest
import vectorbt as vbt
from arch.data import sp500

CLOSE = sp500.load().Close.loc["2012":"2014"]


def portfolio(close, fast, slow):
    above = vbt.MA.run(close, fast, short_name="fast").ma_above(
        vbt.MA.run(close, slow, short_name="slow")
    )
    return vbt.Portfolio.from_signals(close, above, ~above, fees=0.0002, freq="1D")


def crossover(close, fast, slow):
    return portfolio(close, fast, slow).returns()


def best_windows(close):
    fast, slow = portfolio(close, [5, 10, 20, 50], [50, 100, 150, 200]).sharpe_ratio().idxmax()
    return {"fast": fast, "slow": slow}


@pytest.mark.assert_not_overfit(family="vectorbt")
def test_crossover(strategy_trials):
    strategy_trials.replay(crossover, CLOSE, search=best_windows)
