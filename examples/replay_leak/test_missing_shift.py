"""A moving-average rule on the S&P 500, with and without its `shift`.

The leak looks like skill to any statistic of the returns. Replay blocks it, because it earns as
much on markets in which nothing can be predicted. Mended, the rule has no look-ahead and no edge.
"""

import numpy as np
import pytest
from arch.data import sp500

PRICES = sp500.load()["Adj Close"].tail(2520)


def leaky(prices, window):
    position = np.sign(prices - prices.rolling(window).mean())
    return position * prices.pct_change()  # Today's close sets the position for today.


def mended(prices, window):
    position = np.sign(prices - prices.rolling(window).mean())
    return position.shift() * prices.pct_change()


@pytest.mark.assert_not_overfit(family="leaky")
def test_leaky(strategy_trials):
    strategy_trials.replay(leaky, PRICES, grid={"window": [50, 100, 200]})


@pytest.mark.assert_not_overfit(family="mended")
def test_mended(strategy_trials):
    strategy_trials.replay(mended, PRICES, grid={"window": [50, 100, 200]})
