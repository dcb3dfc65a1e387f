"""Parsing long tables, which have one row per period and trial."""

import re
import unicodedata
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pytest_overfit.inputs.column_names import Role, find_benchmarks, normalize_words, parse_name
from pytest_overfit.inputs.companions import AuxiliaryColumns
from pytest_overfit.inputs.layouts.periods import Periods
from pytest_overfit.inputs.options import FileOptions, select_columns
from pytest_overfit.inputs.schema import infer_schema
from pytest_overfit.inputs.table import (
    TRIAL_NAME,
    VALUE_NAME,
    Column,
    RawTable,
    Table,
    deduplicate_names,
    normalize_name,
)
from pytest_overfit.stats.arrays import IntArray
from pytest_overfit.trials.params import sanitize_params
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_truncated_list

type Roles = dict[int, Role]

ALL_COLUMNS = "'*'"
SYMBOL_NAME = re.compile("symbol|ticker|pair|instrument|asset|coin|security")


def parse_long_table(
    raw: RawTable, columns: list[int], periods: Periods, options: FileOptions, unused: Roles
) -> list[Table] | None:
    """Return one table per trial, or None if `raw` is wide."""
    labels = [i for i in columns if raw.is_label(i)]
    numeric = [i for i in columns if i not in labels]
    if len(columns) < 2 or not numeric or not _is_long(raw, labels, numeric, periods.times):
        return None
    measures = _find_value_columns(raw, numeric, periods.times)
    # Only one column can hold returns, so `*` selects every series instead of every column.
    keep_all = "*" in options.columns
    options = replace(options, columns=tuple(name for name in options.columns if name != "*"))
    measures = sorted({*measures, *select_columns(raw, numeric, options.columns)})
    non_measures = [i for i in columns if i not in measures]
    if not non_measures and periods.dates is not None:
        return None  # A wide table; its duplicate dates are rejected later.
    if not non_measures or not measures:
        raise _make_ambiguity_error(raw, measures or numeric)
    frame = pd.DataFrame({i: _normalize_names(raw.get_series(i)) for i in non_measures})
    keys = _find_key_columns(frame, periods.times)
    if (is_unnamed := frame[keys].isna().all(axis=1)).any():
        location = raw.format_location(is_unnamed.argmax(), keys[0])
        raise OverfitError(f"{location}: the trial is not named")
    groups = frame.groupby(keys, sort=False, observed=True, dropna=False).indices
    if not keep_all:
        _reject_holdings(raw, columns, keys)
    benchmarks = {} if keep_all else _find_benchmark_keys(raw, list(groups))
    groups = {key: periods.sort_rows(rows) for key, rows in groups.items() if key not in benchmarks}
    schema = infer_schema(raw, measures, np.concatenate(list(groups.values())), options)
    if len(schema.trials) > 1:
        raise _make_ambiguity_error(raw, schema.trials)
    auxiliary = AuxiliaryColumns(schema, periods.dates, options)
    note = auxiliary.format_note(unused | {i: Role.OTHER for i in non_measures if i not in keys})
    if benchmarks:
        clause = f"the rows of {', '.join(map(repr, benchmarks.values()))} set aside as benchmark"
        note = f"{note}; {clause}" if note else clause
    tables = [
        auxiliary.build_table(rows, [make_trial_column(raw, keys, key)])._replace(note=note)
        for key, rows in groups.items()
    ]
    if len(keys) == 1 and keys[0] in raw.text_columns:
        _reject_name_variants(tables)
    return tables


def _find_benchmark_keys(raw: RawTable, keys: list[Any]) -> dict[Any, str]:
    """Return the name of each benchmark series by its key."""
    names = [" ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in keys]
    confirmed, ambiguous = find_benchmarks(dict(enumerate(names)))
    if ambiguous:
        raise OverfitError(
            f"{raw.source}: the rows of '{names[ambiguous[0]]}' may be a trial, or a benchmark. "
            "If a benchmark, rename it 'benchmark'; if a trial, pass "
            f"{raw.format_option('columns', ALL_COLUMNS)}",
            "columns",
        )
    return {keys[i]: names[i] for i in confirmed if len(confirmed) < len(keys)}


def _reject_holdings(raw: RawTable, columns: list[int], keys: list[int]) -> None:
    words = {i: normalize_words(raw.columns[i].name) for i in columns}
    has_weights = any(words[i] in ("weight", "weights") for i in columns)
    if has_weights and all(SYMBOL_NAME.fullmatch(words[i]) for i in keys):
        raise OverfitError(
            f"{raw.source} has a weight for each symbol, like the holdings of one portfolio. "
            "Export the portfolio's returns by date, or if each is a trial, pass "
            f"{raw.format_option('columns', ALL_COLUMNS)}",
            "columns",
        )


def _is_long(raw: RawTable, labels: list[int], numeric: list[int], times: IntArray | None) -> bool:
    row_count = len(raw.numbers)
    period_count = row_count if times is None else len(pd.unique(times))
    return (
        3 * period_count <= 2 * row_count
        or any(TRIAL_NAME.fullmatch(raw.columns[i].name) for i in labels)
        or (bool(labels) and len(numeric) == 1 and (times is None or period_count < row_count))
    )


def _find_value_columns(raw: RawTable, numeric: list[int], times: IntArray | None) -> list[int]:
    """Return the `numeric` columns except parameters, which are constant within a trial."""
    max_trials = len(raw.numbers) if times is None else np.unique_counts(times).counts.max()
    return [
        i
        for i in numeric
        if len(numeric) == 1
        or VALUE_NAME.fullmatch(name := raw.columns[i].name)
        or (parse_name(name).is_generic and not TRIAL_NAME.fullmatch(name))
        or len(pd.unique(raw.numbers[:, i])) > max_trials
    ]


def _make_ambiguity_error(raw: RawTable, columns: list[int]) -> OverfitError:
    candidates = format_truncated_list([raw.columns[i].label for i in columns], 6)
    return OverfitError(
        f"{raw.source} has a row per period and trial; pick its column of returns "
        f"({candidates}) with {raw.format_option('columns')}",
        "columns",
    )


def make_trial_column(raw: RawTable, keys: list[int], key: Any) -> Column:
    if len(keys) == 1 and keys[0] in raw.text_columns:
        return Column(str(key), {})
    cells = key if len(keys) > 1 else [key]
    values = [int(c) if isinstance(c, float) and c.is_integer() else c for c in cells]
    names = deduplicate_names([raw.columns[i].name or str(i) for i in keys])
    return Column("", sanitize_params(dict(zip(names, values, strict=True))))


def _normalize_names(cells: Any) -> Any:
    names = {c: normalize_name(c) for c in cells.unique() if isinstance(c, str) and not c.isascii()}
    return cells.astype(object).map(lambda cell: names.get(cell, cell)) if names else cells


def _reject_name_variants(tables: list[Table]) -> None:
    """Reject trials with disjoint dates whose names differ only in case or punctuation."""
    first_by_name: dict[str, Table] = {}
    for table in tables:
        name = unicodedata.normalize("NFKC", table.columns[0].name).casefold()
        first = first_by_name.setdefault(re.sub(r"\W", "", name), table)
        if first is table or table.dates is None or first.dates is None:
            continue
        if not np.isin(table.dates, first.dates).any():
            raise OverfitError(
                f"{table.format_location(0, 0)}: this looks like another spelling of "
                f"{first.columns[0]}; spell each trial's name one way"
            )


def _find_key_columns(keys: Any, periods: IntArray | None) -> list[int]:
    """Return the columns needed to identify trials. A comment or position would split them."""
    required = list(keys.columns)
    for column in reversed(keys.columns) if periods is not None else ():
        others = [i for i in required if i != column]
        if others and not keys[others].assign(period=periods).duplicated().any():
            required = others
    return required
