"""Extraction of trial columns from raw tables, shared by all input sources."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_overfit.inputs.column_names import is_sweep
from pytest_overfit.inputs.in_memory import load_table
from pytest_overfit.inputs.options import FileOptions
from pytest_overfit.inputs.table import MissingCodes, RawTable, Table
from pytest_overfit.inputs.validation import find_integer_columns, reject_positions, validate_table
from pytest_overfit.utils.errors import OverfitError


def _extract_tables(raw: RawTable, options: FileOptions) -> list[Table]:
    """Return the trial columns of `raw`, whatever its source and layout."""
    if not raw.numbers.size:
        raise OverfitError(f"{raw.format_location(-1, 0) if raw.columns else raw.source} is empty")
    if options.missing:
        codes = np.array(options.missing, np.result_type(raw.numbers, np.float32))
        raw = replace(raw, numbers=np.where(np.isin(raw.numbers, codes), np.nan, raw.numbers))
    needs_layout = raw.line_numbers is not None or options.selects_columns or options.percent
    if not needs_layout and _has_only_trials(raw):
        values = raw.get_values(range(len(raw.columns)), options.missing)
        return [Table(values, raw.dates, raw.columns)]
    from pytest_overfit.inputs.layouts.detection import parse_layout

    return parse_layout(replace(raw, numbers=np.asarray(raw.numbers, float)), options)


def _has_only_trials(raw: RawTable) -> bool:
    """Return whether layout detection, which needs pandas and a copy, can only find trials.

    Dates, counters and keys are text or whole numbers, and every other role needs a name.
    """
    return not raw.has_header or (
        not raw.text_columns
        and is_sweep(raw.columns)
        and not any(raw.numbers[:, i].any() for i in find_integer_columns(raw.numbers))
    )


def extract_trial_tables(raws: Iterable[RawTable], options: FileOptions) -> list[Table]:
    tables = [table for raw in raws for table in _extract_tables(raw, options)]
    if not options.columns:
        reject_positions(tables)
    return tables


def read_all_columns(data: Any, name: str, missing: MissingCodes = None) -> list[Table]:
    """Return every series in `data`, such as a benchmark or turnover, validated and sorted."""
    if isinstance(data, Table):
        return [validate_table(data)]
    options = FileOptions(("*",), missing=missing)
    return list(map(validate_table, extract_trial_tables(load_table(data, name, options), options)))
