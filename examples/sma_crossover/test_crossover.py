"""200 long-short moving-average crossovers on the S&P 500. The best of them is luck."""

import numpy as np
import pytest
from arch.data import sp500

PRICES = sp500.load()["Adj Close"]


def crossover(fast, slow):
    position = np.sign(PRICES.rolling(fast).mean() - PRICES.rolling(slow).mean())
    return (position.shift() * PRICES.pct_change()).tail(2500)


@pytest.mark.assert_not_overfit
@pytest.mark.parametrize("slow", range(60, 251, 10))
@pytest.mark.parametrize("fast", range(5, 51, 5))
def test_crossover(strategy_trials, fast, slow):
    strategy_trials.record(crossover(fast, slow), name="sma")
