"""Converting a list of trades to daily profits."""

import re

import numpy as np
import pandas as pd

from pytest_overfit.inputs.column_names import ParsedName, Role, normalize_words, parse_name
from pytest_overfit.inputs.column_statistics import (
    are_return_like,
    is_net_of,
    is_nonstationary,
    is_percent_scale,
)
from pytest_overfit.inputs.companions import describe_columns, quote_column
from pytest_overfit.inputs.layouts.long import SYMBOL_NAME, make_trial_column
from pytest_overfit.inputs.layouts.periods import Periods, is_regular
from pytest_overfit.inputs.options import FileOptions, select_columns
from pytest_overfit.inputs.readers.cells import MAX_FILE_CELLS, make_size_error
from pytest_overfit.inputs.table import TRIAL_NAME, Column, RawTable, Table
from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.trials.dates import DAY, infer_periods_per_year
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_count, format_truncated_list

EXIT_NAME = re.compile(r"(exit|sell|closed)( (date|time|timestamp|datetime|at))?")
EXIT_WORD = re.compile(r"\b(exit|sell|sold|close|closed|closing)")
QUANTITY_NAME = re.compile(
    r"((fill|filled|executed|signed|order) )?(quantity|qty|shares|size|amount|units|lots|contracts)"
)
FILL_FIELD_NAME = re.compile(rf"(\w+ )?(price|px)|side|action|{SYMBOL_NAME.pattern}")
TRADE_FIELD_NAME = re.compile(
    r"(avg )?(entry|exit|buy|sell) (price|date|time|reason)|(open|close) (date|time|rate)"
    r"|ticket|trade( id| no| number| num)?|side|direction"
)
IDENTIFIER_NAME = re.compile(rf"\b({SYMBOL_NAME.pattern}|stock|code|id|permno)\b")
FLOW_WORDS = ("deposit", "withdrawal", "withdraw", "transfer", "balance")
FLOW_LABELS = [label for word in FLOW_WORDS for label in (word, word.title(), word.upper())]
MAX_TRADE_COLUMNS = 200
MIN_TRADE_PAIRS = 6
MIN_RESTART_SHARE = 0.9
MIN_EQUAL_COUNT_SHARE = 0.7
CLOSED_TRADES_NOTE = "only closed trades are visible, so losses that were held open do not show"
ACCOUNT_RETURNS_NOTE = f"daily profit over the balance; {CLOSED_TRADES_NOTE}"


def sum_by_day(amounts: FloatArray, times: IntArray, days: IntArray) -> FloatArray:
    """Return the sum of `amounts` on each of the sorted `days`, or 0 if there are none."""
    rows = np.minimum(np.searchsorted(days, times // DAY * DAY), len(days) - 1)
    return np.asarray(np.bincount(rows, amounts, len(days)), float)


def build_calendar(
    times: IntArray, span: IntArray | None = None, *, every_day: bool = False
) -> IntArray:
    """Return the days covering `times` and `span`, with weekends only if `times` has any."""
    day_numbers = (times if span is None else np.append(times, span)) // DAY
    days = np.arange(day_numbers.min(), day_numbers.max() + 1)
    if not every_day and np.is_busday((times // DAY).astype("M8[D]")).all():
        days = days[np.is_busday(days.astype("M8[D]"))]
    return np.asarray(days * DAY)


def reject_fills(raw: RawTable, columns: list[int], options: FileOptions) -> None:
    """Reject a table that has a quantity with a price, side or symbol, but no profit."""
    if options.equity or len(columns) > MAX_TRADE_COLUMNS:
        return
    words = {i: normalize_words(raw.columns[i].name) for i in columns}
    names = {i: parse_name(raw.columns[i].name) for i in columns if not raw.is_label(i)}
    quantities = [i for i in names if QUANTITY_NAME.fullmatch(words[i])]
    details = [i for i in columns if FILL_FIELD_NAME.fullmatch(words[i])]
    results = [i for i, name in names.items() if name.tags & {"profit", "return", "strategy"}]
    results += select_columns(raw, columns, options.columns if options.selects_columns else ())
    has_detail = not are_return_like(raw.numbers[:, details]).all()
    if quantities and has_detail and not set(results).difference(quantities, details):
        raise OverfitError(
            f"{raw.source} is a list of fills or positions, and has no profits. Export the "
            "strategy's returns or equity by date, or its closed trades with the profit of each"
        )


def parse_trades(
    raw: RawTable, columns: list[int], periods: Periods, options: FileOptions, name: str
) -> list[Table] | None:
    """Return one trial per strategy and parameter set, summed over symbols, or None."""
    if periods.dates is None or len(columns) > MAX_TRADE_COLUMNS:
        return None
    _reject_paired_rows(raw, periods.dates)
    names = {i: parse_name(raw.columns[i].name) for i in columns if not raw.is_label(i)}
    profits = [
        i
        for i, (role, stem, tags) in names.items()
        if not role and stem in ("", "trade") and tags & {"profit", "return", "net"}
    ]
    words = [normalize_words(column.name) for column in raw.columns]
    keys = [i for i in columns if TRIAL_NAME.fullmatch(raw.columns[i].name)]
    keys = [i for i in keys if raw.columns[i].name.lower() != "name"]  # Often a company name.
    keys = [i for i in keys if i not in names or raw.is_integer(i)][:1]
    has_pnl = any("profit" in names[i].tags for i in profits)
    if not (profits or options.columns) or not _are_trades(raw, words, periods, keys, has_pnl):
        return None
    if options.equity:
        raise OverfitError(
            f"{raw.source} is a list of trades, and is read from each trade's profit, without "
            f"{raw.format_option('equity')}"
        )

    # A column with few distinct dates is an export or expiry date, unless it is named as the exit.
    min_date_count = len(pd.unique(periods.dates)) / 4
    timestamps = [periods.dates]
    timestamps += [t for t in periods.date_columns.values() if len(pd.unique(t)) >= min_date_count]
    named_exits = [t for i, t in periods.date_columns.items() if EXIT_WORD.search(words[i])]
    exits = max(named_exits or timestamps, key=lambda times: times.mean())
    selected = select_columns(raw, columns, options.columns)
    column = _select_profit_column(raw, names, profits, selected, np.argsort(exits, kind="stable"))
    keys += _find_parameters(raw, words, [i for i in names if i not in (column, *keys)], exits)
    is_flow = np.zeros(len(raw.numbers), bool)
    for i in raw.text_columns.keys() & columns:
        is_flow |= raw.text_columns[i].isin(FLOW_LABELS).to_numpy(bool)
    raw_amounts = raw.get_values([column], ())[:, 0]
    is_trade = ~is_flow & ~np.isnan(raw_amounts)
    amounts = np.where(is_trade, raw_amounts, 0)

    days = build_calendar(exits[~is_flow], np.min(timestamps, axis=0))
    frame = pd.DataFrame({i: raw.get_series(i) for i in keys} or {0: name}, range(len(exits)))
    groups = frame.groupby(list(frame), sort=False, dropna=False).indices
    if len(groups) * len(days) > MAX_FILE_CELLS:
        raise make_size_error(raw.source)
    values = np.column_stack([sum_by_day(amounts[r], exits[r], days) for r in groups.values()])
    has_percent_tag = column in names and "percent" in names[column].tags
    if options.percent or (
        has_percent_tag and is_percent_scale(values.ravel(), infer_periods_per_year(days))
    ):
        values /= 100
    unused = {i: "set aside" for i in columns if i != column and i not in keys}
    trades = format_count(int(is_trade.sum()), "trade")
    clauses = [f"{trades} in {quote_column(raw, column)} summed by the day they closed"]
    if skipped_count := int((~is_trade).sum()):
        clauses.append(f"{format_count(skipped_count, 'row')} left out, as transfers or blank")
    note = "; ".join([*clauses, *describe_columns(raw, unused), CLOSED_TRADES_NOTE])
    headers = [make_trial_column(raw, keys, k) if keys else Column(name, {}) for k in groups]
    return [Table(values, days, headers, note=note)]


def _find_parameters(
    raw: RawTable, words: list[str], columns: list[int], times: IntArray
) -> list[int]:
    """Return the parameter columns of concatenated runs, which change where `times` restart."""
    steps = np.diff(times)
    restarts = steps * np.sign(np.sign(steps).sum()) < 0
    symbols = [i for i, text in enumerate(words) if IDENTIFIER_NAME.search(text)]
    parameters = []
    for i in columns:
        changes = np.diff(np.nan_to_num(raw.numbers[:, i])) != 0
        if not 0 < changes.sum() < len(times) / 3 or restarts[changes].mean() < MIN_RESTART_SHARE:
            continue
        # A contract multiplier also changes at restarts if the trades are grouped by symbol.
        values = raw.get_series(i)
        if not any(values.groupby(raw.get_series(s)).nunique().max() == 1 for s in symbols):
            parameters.append(i)
    return parameters


def _select_profit_column(
    raw: RawTable,
    names: dict[int, ParsedName],
    profits: list[int],
    selected: list[int],
    order: IntArray,
) -> int:
    """Return the column of per-trade profit. `order` sorts the rows by time."""
    flag = raw.format_option("columns")
    if len(selected) > 1:
        message = f"{raw.source} is a list of trades; name one column with {flag}"
        raise OverfitError(message, "columns")
    candidates = [i for i in selected or profits if not is_nonstationary(raw.numbers[order, i])]
    if not candidates:
        raise OverfitError(
            f"{raw.format_location(-1, (selected or profits)[0])} is a running total, and a list "
            f"of trades is read from each trade's own profit; name that column with {flag}",
            "columns",
        )
    if selected:
        return selected[0]

    def rank_column(column: int) -> tuple[bool, ...]:
        """Rank currency amounts above ratios, which are relative to each trade's size."""
        tags, words = names[column].tags, normalize_words(raw.columns[column].name)
        is_ratio = "ratio" in words or bool(tags & {"percent", "return"})
        return "net" in tags, "gross" not in tags, not is_ratio, "total" not in words

    column = max(candidates, key=rank_column)
    if net_columns := [i for i in names if is_net_of(raw.numbers[:, i], raw.numbers[:, column])]:
        return min(net_columns, key=lambda i: np.nansum(raw.numbers[:, i]))
    costs = [
        quote_column(raw, i)
        for i, (role, stem, _) in names.items()
        if role is Role.COST and not stem and np.nansum(raw.numbers[:, i])
    ]
    if costs and "net" not in names[column].tags:
        raise OverfitError(
            f"{raw.source}: {quote_column(raw, column)} may be before or after "
            f"{format_truncated_list(costs)}. If after, pass "
            f"{raw.format_option('columns', quote_column(raw, column))}; if before, add a "
            "column 'net' with the costs taken off",
            "columns",
        )
    return column


def _reject_paired_rows(raw: RawTable, dates: IntArray) -> None:
    """Reject a localised TradingView list, in which each profit would count twice."""
    first, second = raw.numbers[:-1:2, 0], raw.numbers[1::2, 0]
    is_paired = (first == second).all() and (np.abs(np.diff(first)) == 1).all()
    if len(first) >= MIN_TRADE_PAIRS and is_paired and (dates[:-1:2] != dates[1::2]).any():
        raise OverfitError(
            f"{raw.source} has two rows for each trade. Keep only the exits, or if it is from "
            "TradingView, export it in English"
        )


def _are_trades(
    raw: RawTable, words: list[str], periods: Periods, keys: list[int], has_pnl: bool
) -> bool:
    """Return whether the rows have an exit date, or trade fields and irregular times."""
    if any(EXIT_NAME.fullmatch(words[i]) for i in periods.date_columns):
        return True
    symbols = [i for i in raw.text_columns if SYMBOL_NAME.fullmatch(words[i])]
    if not (symbols or has_pnl or any(map(TRADE_FIELD_NAME.fullmatch, words))):
        return False
    # A long table is evenly spaced within each series, and so also if a key column is undetected.
    frame = pd.DataFrame({i: raw.get_series(i) for i in keys + symbols}, range(len(raw.numbers)))
    groups = frame.assign(all=0).groupby([*frame, "all"], dropna=False).indices
    rows = max(groups.values(), key=len)
    times, counts = np.unique(np.asarray(periods.dates)[rows], return_counts=True)
    if len(times) < 3:
        return False
    return not is_regular(times) or np.mean(counts[1:] == counts[:-1]) < MIN_EQUAL_COUNT_SHARE
