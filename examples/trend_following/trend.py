"""Hold the US market after it has risen, and cash otherwise. Monthly, since 1926."""

import pandas as pd
from arch.data import frenchdata

FACTORS = frenchdata.load()
# The market's return over cash.
MARKET = pd.Series(
    FACTORS["Mkt-RF"].to_numpy() / 100, pd.period_range("1926-07", periods=len(FACTORS), freq="M")
)
LOOKBACKS = range(1, 25)


def trend(lookback):
    invested = MARKET.rolling(lookback).sum().shift() > 0
    return (MARKET * invested).iloc[max(LOOKBACKS) :]
