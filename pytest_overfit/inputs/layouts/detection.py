"""Detecting the layout of a raw table, and rejecting summaries, which have no history."""

import math
import re
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import pandas as pd

from pytest_overfit.inputs.column_names import Role, are_row_names, normalize_words, parse_name
from pytest_overfit.inputs.column_statistics import are_return_like
from pytest_overfit.inputs.companions import AuxiliaryColumns
from pytest_overfit.inputs.date_parsing import is_date_like
from pytest_overfit.inputs.layouts.long import Roles, parse_long_table
from pytest_overfit.inputs.layouts.periods import (
    INDEX_NAME,
    Periods,
    find_periods,
    is_regular,
    parse_month_grid,
)
from pytest_overfit.inputs.layouts.trades import parse_trades, reject_fills
from pytest_overfit.inputs.options import FileOptions, select_columns
from pytest_overfit.inputs.schema import infer_schema
from pytest_overfit.inputs.table import TRIAL_NAME, Column, RawTable, Table
from pytest_overfit.inputs.validation import reject_holdings
from pytest_overfit.stats.arrays import IntArray
from pytest_overfit.trials.model import TrialMetadata
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_truncated_list

# Metrics that are undefined for a single period or trade.
SUMMARY_METRIC = re.compile(r"\b(sharpe|sortino|calmar|cagr|sqn|win ?rate|profit factor|params?)\b")
# Time series can have these columns too, so they indicate a summary only in undated tables.
AGGREGATE_METRIC = re.compile(
    r"\b((total|annual|annuali[sz]ed|ann|final|avg|mean) (returns?|pnl|profit|equity|value)"
    r"|max (drawdown|dd)|mdd|trades)\b"
)
MIN_DATE_COUNT = 8
MAX_SUMMARY_COLUMNS = 500
MAX_COMBINATIONS_PER_ROW = 4


def reject_summary(raw: RawTable, columns: list[int], periods: Periods | None) -> None:
    if not 1 < len(columns) <= MAX_SUMMARY_COLUMNS:
        return
    times = periods.times if periods and periods.is_temporal else None
    unique_times = np.sort(pd.unique(times)) if times is not None else np.empty(0, int)
    is_dated = len(unique_times) >= MIN_DATE_COUNT
    label_column = next((i for i in columns[:2] if i in raw.text_columns), None)
    if not is_dated and label_column is not None:
        labels = raw.text_columns[label_column].dropna().astype(str).tolist()
        if are_row_names(labels, len(raw.numbers)):
            raise _make_summary_error(raw, f"metric or trial ({format_truncated_list(labels)})")
    words = {i: normalize_words(raw.columns[i].name) for i in columns}
    metrics = [
        i
        for i in columns
        if SUMMARY_METRIC.search(words[i]) or (not is_dated and AGGREGATE_METRIC.search(words[i]))
    ]
    if is_dated and not metrics:
        return
    others = [i for i in columns if i not in metrics and not INDEX_NAME.fullmatch(words[i])]
    params = [i for i in others if _is_parameter(raw, i, periods)]
    if is_dated and is_regular(unique_times):
        is_summary = _is_parameter_grid(raw, params)  # The dates are run timestamps.
    else:
        has_non_returns = len(metrics) > 1 and not are_return_like(raw.numbers[:, metrics]).all()
        has_labels = any(i in raw.text_columns or raw.is_integer(i) for i in others)
        has_metrics = bool(metrics and (has_labels or params or has_non_returns))
        is_summary = has_metrics or (times is None and _is_parameter_grid(raw, params))
    if is_summary:
        raise _make_summary_error(raw, f"of {len(raw.numbers):,} trials")


def _make_summary_error(raw: RawTable, row_description: str) -> OverfitError:
    return OverfitError(
        f"{raw.source} is a summary, with a row for each {row_description} and no history, so no "
        "column of it can be judged. Export each trial's returns or equity by date, with a column "
        "for each trial or as rows of date, trial and return"
    )


def _is_parameter(raw: RawTable, column: int, periods: Periods | None) -> bool:
    if periods and column in periods.date_columns:
        return False
    if column in raw.text_columns:
        return bool(TRIAL_NAME.fullmatch(raw.columns[column].name))
    values = raw.numbers[:, column]
    distinct, counts = np.unique(values, return_counts=True)
    # Use the median, because sparse returns repeat only the value 0.
    return len(distinct) > 1 and bool(np.median(counts) > 1)


def _is_parameter_grid(raw: RawTable, columns: list[int]) -> bool:
    """Return whether the rows of `columns` are distinct points that fill much of a grid."""
    frame = pd.DataFrame({i: raw.get_series(i) for i in columns})
    is_dense = math.prod(frame.nunique().tolist()) <= MAX_COMBINATIONS_PER_ROW * len(frame)
    return bool(columns) and is_dense and not frame.duplicated().any()


class EngineLayout(NamedTuple):
    """The daily table of an engine, recognised by its columns."""

    engine: str
    signature_columns: set[str]
    returns: str
    cost: str | None = None
    """The column of costs to subtract from `returns`."""
    turnover: str | None = None


ENGINE_LAYOUTS = [
    EngineLayout("zipline", {"algorithm_period_return", "portfolio_value"}, "returns"),
    # qlib's Account adds each day's costs back to its earnings, so `return` is gross.
    EngineLayout("qlib", {"bench"}, "return", "cost", "turnover"),
]


def parse_layout(raw: RawTable, options: FileOptions) -> list[Table]:
    has_numbers = np.isnan(raw.numbers).sum(axis=0) < len(raw.numbers)
    columns = [
        i for i, c in enumerate(raw.columns) if has_numbers[i] or i in raw.text_columns or c.label
    ]
    unused = dict.fromkeys(select_columns(raw, columns, options.ignore), Role.UNUSED)
    columns = [i for i in columns if i not in unused]
    if grid := parse_month_grid(raw, columns, options, _get_default_name(raw)):
        return [grid]
    try:
        periods = find_periods(raw, columns, options)
    except OverfitError:
        reject_summary(raw, columns, None)  # A `time` column may hold run durations.
        raise
    if table := parse_engine_table(raw, periods.dates, options):
        return [table]
    reject_summary(raw, columns, periods)
    columns = [i for i in columns if i not in periods.columns]
    reject_fills(raw, columns, options)
    return (
        parse_trades(raw, columns, periods, options, _get_default_name(raw))
        or parse_long_table(raw, columns, periods, options, unused)
        or [_parse_wide_table(raw, columns, periods, options, unused)]
    )


def _parse_wide_table(
    raw: RawTable, columns: list[int], periods: Periods, options: FileOptions, unused: Roles
) -> Table:
    unused |= {i: Role.TEXT for i in columns if _is_text_column(raw, i)}
    columns = [i for i in columns if i not in unused]
    if not columns:
        raise OverfitError(f"{raw.source} has no column of returns")
    rows = np.arange(len(raw.numbers))
    schema = infer_schema(raw, columns, periods.sort_rows(rows), options)
    trials = [raw.columns[i] for i in schema.trials]
    if not any(column.label for column in trials):
        default_name = _get_default_name(raw) if len(trials) == 1 else None
        trials = [Column(default_name or str(i), {}) for i in range(len(trials))]
    elif unnamed := [i for i in schema.trials if not raw.columns[i].label]:
        raise _make_unnamed_error(raw, unnamed[0])
    auxiliary = AuxiliaryColumns(schema, periods.dates, options)
    row_order = schema.rows if periods.dates is None else rows
    table = auxiliary.build_table(row_order, trials)
    positions = [i for i, role in schema.roles.items() if role is Role.POSITION]
    if positions and not options.equity:
        reject_holdings(table, raw.numbers[np.ix_(row_order, positions)])
    return table._replace(note=auxiliary.format_note(unused))


def _get_default_name(raw: RawTable) -> str:
    return "0" if raw.line_numbers is None else PurePath(raw.source).name.partition(".")[0]


def _is_text_column(raw: RawTable, column: int) -> bool:
    """Return whether `column` holds words or dates. Malformed numbers are rejected later."""
    if column not in raw.text_columns or np.isfinite(raw.numbers[:, column]).any():
        return False
    words = raw.text_columns[column].dropna().astype(str)
    # Drawdown and volume columns hold values such as `339 days` and `1.2M`.
    if words.empty or parse_name(raw.columns[column].name).role in (Role.DRAWDOWN, Role.VOLUME):
        return True
    return is_date_like(words.iloc[0]) or not words.str.match(r"[^\w\[{]*\d|#").any()


def _make_unnamed_error(raw: RawTable, column: int) -> OverfitError:
    values = raw.numbers[:, column]
    steps = np.diff(values)
    if 2 * (steps == 1).sum() > len(steps) and (steps <= 0).any():
        return OverfitError(
            f"{raw.format_location(int((steps <= 0).argmax()) + 1, column)}: the row numbers "
            "start again. Remove any rows of summary; if tables were joined, number their rows in "
            "one sequence"
        )
    row = int(np.isnan(values).argmin())
    return OverfitError(f"{raw.format_location(row, column)}: this value has no header above it")


def parse_engine_table(raw: RawTable, dates: IntArray | None, options: FileOptions) -> Table | None:
    if options.columns or options.equity or options.percent:
        return None
    indices = {column.name: i for i, column in enumerate(raw.columns)}
    for engine, signature, returns, cost, turnover in ENGINE_LAYOUTS:
        used = [name for name in (returns, cost, turnover) if name]
        if indices.keys() >= {*signature, *used}:
            values = raw.get_values([indices[name] for name in used], options.missing)
            description = f"'{returns}' less '{cost}'" if cost else f"'{returns}'"
            others = ", ".join(f"'{name}'" for name in indices if name and name not in used)
            table = Table(
                values[:, :1] - (values[:, 1:2] if cost else 0),
                dates,
                [raw.columns[indices[returns]]],
                lambda row, _: raw.format_location(row, indices[returns]),  # noqa: B023
                metadata=TrialMetadata(from_equity=True),
                note=f"{engine}'s table, with {description} read as returns; {others} set aside",
            )
            if turnover:
                cost_paid = np.nansum(values[:, 1:2], axis=0) / (np.nansum(values[:, 2]) or np.inf)
                table = table._replace(turnover=np.nan_to_num(values[:, 2:]), cost_paid=cost_paid)
            return table
    return None
