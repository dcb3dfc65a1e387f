"""The report of MetaTrader 5's strategy tester, as HTML or xlsx.

Its headings are localised, so the deals table is detected by structure: time, number, symbol and
type in the first columns, and balance and comment in the last.
"""

import html
import re

import numpy as np

from pytest_overfit.inputs.importers.backtest import (
    Backtest,
    compute_account_returns,
    parse_days,
    parse_setting,
)
from pytest_overfit.inputs.layouts.trades import ACCOUNT_RETURNS_NOTE, build_calendar, sum_by_day
from pytest_overfit.inputs.readers.result_file import ResultFile

DAY_PATTERN = r"\d{4}\.\d\d\.\d\d"
TIME_PATTERN = re.compile(rf"{DAY_PATTERN} \d\d:\d\d")
PERIOD_PATTERN = re.compile(rf"(\w+) \(({DAY_PATTERN}) - ({DAY_PATTERN})\)")
INPUT_PATTERN = re.compile(r"(\w+)=(.*)")
ROW_PATTERN = re.compile(r"<tr\b", re.I)
CELL_PATTERN = re.compile(r"<t[dh]\b[^<>]*>(?:<(?:b|div)\b[^<>]*>)*([^<]*)", re.I)
TYPE_COLUMN, MIN_DEAL_CELLS = 3, 13


def pytest_overfit_import(file: ResultFile) -> list[Backtest] | None:
    if file.suffix in (".html", ".htm"):
        rows = [CELL_PATTERN.findall(row) for row in ROW_PATTERN.split(file.text)]
    else:
        rows = next(iter(file.worksheets.values()), [])
    has_time = [len(row) >= MIN_DEAL_CELLS and bool(TIME_PATTERN.match(row[0])) for row in rows]
    # The deals start at the first deposit. The preceding orders never have type "balance".
    start = next((i for i in np.flatnonzero(has_time) if rows[i][TYPE_COLUMN] == "balance"), None)
    if not start:
        return None
    column = max(i for i, heading in enumerate(rows[start - 1]) if heading) - 1
    deals = rows[start : [*has_time, False].index(False, start)]
    times = parse_days([deal[0] for deal in deals])
    balances = [float("".join(html.unescape(deal[column]).split())) for deal in deals]
    changes = np.diff(balances, prepend=0)
    is_flow = np.array([deal[TYPE_COLUMN] in ("balance", "credit", "bonus") for deal in deals])

    preamble = rows[: has_time.index(True)]
    settings = [[html.unescape(cell).strip() for cell in row if cell.strip()] for row in preamble]
    values = [row[-1] for row in settings if 1 <= len(row) <= 2]
    params = {m[1]: parse_setting(m[2]) for m in map(INPUT_PATTERN.fullmatch, values) if m}
    name, span = file.name, times[:0]
    for i, value in enumerate(values):
        if i >= 2 and (period := PERIOD_PATTERN.fullmatch(value)):
            name, symbol = values[i - 2 : i]
            params = {"symbol": symbol, "timeframe": period[1]} | params
            span = parse_days([period[2], period[3]])
    days = build_calendar(times[~is_flow], np.append(times, span))
    deposits = sum_by_day(changes[is_flow], times[is_flow], days)
    returns = compute_account_returns(changes[~is_flow], times[~is_flow], days, deposits)
    note = f"MetaTrader 5's deals, read as {ACCOUNT_RETURNS_NOTE}"
    return [Backtest(name, returns, params, from_equity=True, note=note)]
