"""QuantConnect Lean's result file.

`BaseResultsHandler.Sample` in its source writes each day's return in percent, and its turnover
as a fraction, at the algorithm's midnight after that day.
"""

from typing import Any

import numpy as np

from pytest_overfit.inputs.importers.backtest import Backtest, parse_setting, to_dated_series
from pytest_overfit.inputs.readers.result_file import ResultFile
from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.trials.dates import DAY
from pytest_overfit.utils.errors import OverfitError

SECONDS_PER_DAY = 86_400
COMPLETED = "Completed"


def pytest_overfit_import(file: ResultFile) -> list[Backtest] | None:
    result = _lowercase_keys(file.json)
    charts = _lowercase_keys(result.get("charts"))
    points = _read_points(charts, "strategy equity", "return", "daily performance")
    if points is None or file.name.endswith("-summary"):
        return None
    # `GetAlgorithmState` writes the status. Older versions of Lean have none.
    if (status := _lowercase_keys(result.get("state")).get("status") or COMPLETED) != COMPLETED:
        raise OverfitError(
            f"{file.source} is a Lean backtest that did not finish (state.Status is {status}). "
            "Run it again; or leave the file out, and count it with --prior-trials"
        )
    days = _to_days(points[:, 0])
    if np.median(np.diff(days)) > 1:
        raise OverfitError(
            f"{file.source} holds a thinned chart and not every day's return; download the "
            "backtest's full results"
        )
    # The first sample marks the start. The last may share a day with the previous sample.
    days, rows = np.unique(days, return_inverse=True)
    growth = np.ones(len(days))
    np.multiply.at(growth, rows, 1 + points[:, 1] / 100)
    start = int(points[0, 1] == 0)
    turnover = None
    if (samples := _read_points(charts, "portfolio turnover", "portfolio turnover")) is not None:
        rows = np.minimum(np.searchsorted(days, _to_days(samples[:, 0])), len(days) - 1)
        turnover = np.bincount(rows, samples[:, 1], len(days))[start:]
    params = _lowercase_keys(result.get("algorithmconfiguration")).get("parameters") or {}
    params = {key: parse_setting(str(value)) for key, value in params.items()}
    returns = to_dated_series(growth[start:] - 1, days[start:] * DAY)
    note = "Lean's results, read as the daily returns of its chart 'Strategy Equity'"
    return [Backtest(file.name, returns, params, turnover, from_equity=True, note=note)]


def _lowercase_keys(mapping: Any) -> dict[str, Any]:
    """Return `mapping` with lowercase keys, which older Lean versions capitalise."""
    return {k.lower(): v for k, v in mapping.items()} if isinstance(mapping, dict) else {}


def _read_points(charts: dict[str, Any], chart: str, *names: str) -> FloatArray | None:
    """Return (Unix seconds, value) rows. Older versions write them as {"x": ..., "y": ...}."""
    series = _lowercase_keys(_lowercase_keys(charts.get(chart)).get("series"))
    for name in names:
        if values := _lowercase_keys(series.get(name)).get("values"):
            return np.array([(p["x"], p["y"]) if isinstance(p, dict) else p for p in values], float)
    return None


def _to_days(seconds: FloatArray) -> IntArray:
    """Return the day before the nearest UTC midnight, valid for offsets within 12 hours."""
    return np.asarray(np.floor(seconds / SECONDS_PER_DAY - 0.5), np.int64)
