"""The return type of importers, and their shared helpers."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pytest_overfit.inputs.layouts.trades import sum_by_day
from pytest_overfit.stats.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class Backtest:
    """One trial in an engine's result file.

    Parameters
    ----------
    name, returns, params, turnover
        As for `Recorder.record`.
    from_equity
        Whether `returns` are the fractional change in account equity per period.
    adaptive
        Whether an optimiser selected `params` from earlier results.
    note
        A message to print: how the file was interpreted, and what it omits.
    """

    name: str
    returns: Any
    params: Mapping[str, Any] = field(default_factory=dict)
    turnover: Any = None
    from_equity: bool = False
    adaptive: bool = False
    note: str = ""


def to_dated_series(values: FloatArray, days: IntArray) -> Any:
    return pd.Series(values, pd.DatetimeIndex(days.view("M8[ns]")))


def compute_account_returns(
    profits: FloatArray, times: IntArray, days: IntArray, deposits: FloatArray
) -> Any:
    """Return each day's profit divided by its opening balance. `deposits` aligns with `days`."""
    daily_profits = sum_by_day(profits, times, days)
    balances = np.cumsum(daily_profits + deposits) - daily_profits - np.minimum(deposits, 0)
    returns = np.divide(daily_profits, balances, out=np.zeros(len(days)), where=balances > 0)
    return to_dated_series(returns, days)


def parse_days(timestamps: list[str]) -> IntArray:
    """Return the dates of `timestamps`, which start with YYYY-MM-DD or YYYY.MM.DD."""
    days = np.array([text[:10].replace(".", "-") for text in timestamps], "M8[D]")
    return days.astype("M8[ns]").view(np.int64)


def parse_setting(text: str) -> Any:
    """Return `text` as an int or float if possible, otherwise unchanged."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text
