"""The list of trades from TradingView's strategy tester, as CSV or within its workbook.

Each trade has a row for its entry and one for its exit, and both may repeat its profit.
"""

import re

import numpy as np

from pytest_overfit.inputs.date_parsing import DateError, DateOrder, parse_dates
from pytest_overfit.inputs.importers.backtest import (
    Backtest,
    compute_account_returns,
    parse_setting,
    to_dated_series,
)
from pytest_overfit.inputs.layouts.trades import CLOSED_TRADES_NOTE, build_calendar, sum_by_day
from pytest_overfit.inputs.readers.result_file import ResultFile
from pytest_overfit.inputs.table import RawTable
from pytest_overfit.stats.arrays import BoolArray, IntArray
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_count

HEADER_PATTERN = re.compile(r"^(?=.*\btrade (#|number))(?=.*\btype\b)", re.I | re.MULTILINE)
PROFIT_PATTERN = r"(net )?(p&l|pnl|profit)( [a-z]{3,5})?"
# The header row, and date ranges, which differ between runs of the same trial.
IGNORED_PROPERTIES = ("name", "Trading range", "Backtesting range")


def pytest_overfit_import(file: ResultFile) -> list[Backtest] | None:
    sheets = {name.lower(): rows for name, rows in file.worksheets.items()}
    headers = {name: ",".join(rows[0]) for name, rows in file.worksheets.items()}
    worksheet = next((name for name in headers if HEADER_PATTERN.match(headers[name])), None)
    if worksheet is None and not HEADER_PATTERN.search(file.head):
        return None
    raw = file.load_table(worksheet)
    names = [column.name for column in raw.columns]
    type_column, date_column, pnl_column = (
        next((i for i, name in enumerate(names) if re.fullmatch(pattern, name, re.I)), None)
        for pattern in ("type", "date.*", PROFIT_PATTERN)
    )
    if type_column is None or date_column is None or pnl_column is None:
        return None
    legs = raw.get_series(type_column).fillna("").astype(str).str.lower()
    is_exit = legs.str.startswith("exit").to_numpy(bool)
    if not is_exit.any():
        return None
    is_entry = legs.str.startswith("entry").to_numpy(bool)
    _reject_rows(raw, ~is_exit & ~is_entry, type_column, "neither an entry nor an exit")
    # An open trade has its unrealised profit, if any, and may have no date.
    is_open = np.any([cells.isin(["Open"]) for cells in raw.text_columns.values()], axis=0)
    amounts = raw.get_values([pnl_column], ())[:, 0]
    dates = raw.get_series(date_column)
    is_undated = (dates.isna() | dates.isin(["Open"])).to_numpy()
    _reject_rows(raw, is_exit & ~is_open & ~is_undated & np.isnan(amounts), pnl_column, "missing")
    times = _parse_times(raw, date_column, is_undated, file.options.date_order)
    profits, days = np.where(np.isnan(amounts), 0, amounts)[is_exit], build_calendar(times)
    params = {
        row[0]: parse_setting(row[1])
        for row in sheets.get("properties", [])
        if len(row) > 1 and row[0] not in IGNORED_PROPERTIES
    }
    capital = params.get("Initial capital", 0)
    has_capital = isinstance(capital, int | float) and capital > 0
    if has_capital:
        deposits = np.where(days == days[0], capital, 0.0)
        returns = compute_account_returns(profits, times[is_exit], days, deposits)
    else:
        returns = to_dated_series(sum_by_day(profits, times[is_exit], days), days)
    units = "over the balance" if has_capital else "in money"
    trades = format_count(len(profits), "trade")
    note = f"TradingView's {trades}, read as daily profit {units}; {CLOSED_TRADES_NOTE}"
    return [Backtest(names[pnl_column], returns, params, from_equity=has_capital, note=note)]


def _reject_rows(raw: RawTable, is_invalid: BoolArray, column: int, problem: str) -> None:
    if is_invalid.any():
        location = raw.format_location(int(is_invalid.argmax()), column)
        raise OverfitError(f"{location}: this is {problem}")


def _parse_times(
    raw: RawTable, column: int, is_undated: BoolArray, order: DateOrder | None
) -> IntArray:
    """Return the timestamps in `column`. Undated rows get the latest timestamp."""
    try:
        parsed = parse_dates(raw.get_series(column)[~is_undated], order, has_date_name=True)
    except DateError as error:
        row = np.flatnonzero(~is_undated)[error.row]
        raise OverfitError(f"{raw.format_location(row, column)}: {error}") from None
    if parsed is None:
        raise OverfitError(f"{raw.format_location(-1, column)} holds no dates")
    times = np.full(len(is_undated), parsed.max())
    times[~is_undated] = parsed
    return times
