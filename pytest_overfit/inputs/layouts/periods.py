"""Finding the periods of a table: date columns, row numbers, or a grid of years by months."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pytest_overfit.inputs.companions import describe_columns
from pytest_overfit.inputs.date_parsing import MONTH_NAME, MONTHS, DateError, are_years, parse_dates
from pytest_overfit.inputs.options import FileOptions
from pytest_overfit.inputs.table import DATE_NAME, Column, RawTable, Table
from pytest_overfit.stats.arrays import IntArray
from pytest_overfit.trials.dates import infer_frequency, to_period_numbers
from pytest_overfit.utils.errors import OverfitError

INDEX_NAME = re.compile(r"|unnamed.*|index|idx|row.*|id|#|n[or]?\.?|t|x|obs.*|step|bar|week", re.I)
MIN_GRID_MONTHS = 6
MAX_GRID_COLUMNS, MAX_GRID_ROWS = 150, 15
MAX_PERIOD_NUMBER = 99_999
GAP_TOLERANCE, MIN_REGULAR_SHARE = 0.15, 0.65


class Periods(NamedTuple):
    dates: IntArray | None
    times: IntArray | None
    """`dates` if there are any, otherwise row or period numbers."""
    is_temporal: bool
    """Whether `times` identifies periods rather than rows."""
    date_columns: dict[int, IntArray]
    columns: set[int]
    """The date and index columns, which hold no returns."""

    def sort_rows(self, rows: IntArray) -> IntArray:
        return rows if self.times is None else rows[np.argsort(self.times[rows], kind="stable")]


def is_regular(times: IntArray) -> bool:
    """Return whether most gaps between the sorted, distinct `times` are near the median."""
    gaps = np.diff(times)
    if not len(gaps):
        return True
    return bool(np.mean(np.abs(gaps / np.median(gaps) - 1) < GAP_TOLERANCE) > MIN_REGULAR_SHARE)


def find_periods(raw: RawTable, columns: list[int], options: FileOptions) -> Periods:
    date_columns, used = _find_dates(raw, columns, options)
    dates = date_columns[used[0]] if used else raw.dates
    is_dated = dates is not None
    counters = [i for i in columns if i not in used and _is_counter(raw, i, is_dated=is_dated)]
    if is_dated or not counters:
        return Periods(dates, dates, is_dated, date_columns, {*used, *counters})
    times = raw.numbers[:, counters[-1]].astype(np.int64)
    return Periods(None, times, _has_period_name(raw, counters[-1]), {}, set(counters))


def _has_period_name(raw: RawTable, column: int) -> bool:
    name = raw.columns[column].name
    return bool(DATE_NAME.fullmatch(name)) or name.lower() in ("t", "step", "bar")


def _find_dates(
    raw: RawTable, columns: list[int], options: FileOptions
) -> tuple[dict[int, IntArray], list[int]]:
    """Return the parsed date columns, and all date-related columns with the primary first."""
    named = [i for i in columns if DATE_NAME.fullmatch(raw.columns[i].name)]
    parsed: dict[int, IntArray] = {}
    errors = []
    for column in columns:
        is_named = column in named
        if is_named or column in raw.text_columns or raw.is_integer(column):
            cells = _join_date_parts(raw, column, named)
            try:
                dates = parse_dates(cells, options.date_order, has_date_name=is_named)
            except DateError as error:
                location = raw.format_location(error.row, column)
                errors.append((not is_named, f"{location}: {error}", error.option))
                continue
            if dates is not None:
                parsed[column] = dates
            elif is_named and not _is_counter(raw, column):
                location, cell = raw.format_location(0, column), raw.get_series(column).iloc[0]
                errors.append((True, f"{location}: '{cell}' is not a date", None))
    # If valid dates exist, ignore errors from weekday names or date-like trial names.
    if errors and not ((parsed or raw.dates is not None) and min(errors)[0]):
        raise OverfitError(*min(errors)[1:])
    if not parsed:
        return {}, []
    primary = max(parsed, key=lambda i: (i in named, len(pd.unique(parsed[i]))))
    for other, dates in parsed.items():
        has_same_name = raw.columns[other].name.partition(".")[0] == raw.columns[primary].name
        if has_same_name and not np.array_equal(dates, parsed[primary]):
            raise OverfitError(
                f"{raw.format_location(-1, other)} is a second column of dates, unlike the "
                "first; save each series in a file of its own"
            )
    related = [i for i in named if i in parsed or i in raw.text_columns or raw.is_integer(i)]
    return parsed, [primary, *related]


def _is_counter(raw: RawTable, column: int, *, is_dated: bool = False) -> bool:
    """Return whether `column` holds row or period numbers."""
    name, values = raw.columns[column].name, raw.numbers[:, column]
    if len(values) < 2 or not raw.is_integer(column) or np.isnan(values).any():
        return False
    distinct = np.unique(values)
    is_consecutive = bool((np.diff(distinct) == 1).all())
    if _has_period_name(raw, column):
        return is_consecutive or bool(distinct[-1] <= MAX_PERIOD_NUMBER)
    if is_consecutive and len(distinct) == len(values) > 2:
        return True
    if raw.columns[column].params or not INDEX_NAME.fullmatch(name):
        return False
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all()) or (is_dated and not name)


def _join_date_parts(raw: RawTable, column: int, named: list[int]) -> Any:
    """Return `column` combined with any separate month, day or time columns."""
    indices = {raw.columns[i].name.lower(): i for i in named}
    parts = {key: indices[key] for key in ("year", "month", "day") if key in indices}
    is_numeric = raw.text_columns.keys().isdisjoint(parts.values())
    if column == parts.get("year") and "month" in parts and is_numeric:
        fields = {"day": 1} | {key: raw.numbers[:, i] for key, i in parts.items()}
        return pd.to_datetime(pd.DataFrame(fields), errors="coerce")
    time = indices.get("time", column)
    if time != column and {column, time} <= raw.text_columns.keys():
        return raw.get_series(column).astype(str) + " " + raw.get_series(time).astype(str)
    return raw.get_series(column)


def parse_month_grid(
    raw: RawTable, columns: list[int], options: FileOptions, name: str
) -> Table | None:
    """Return one monthly trial if month names label the columns or the rows, else None."""
    if not 1 < len(columns) <= MAX_GRID_COLUMNS:
        return None
    headers = [raw.columns[i] for i in columns]
    names = [c.name or str(next(reversed(c.params.values()), "")) for c in headers]
    rows = np.flatnonzero(np.isfinite(raw.numbers).any(axis=1))
    key = next((i for i in columns if are_years(raw.numbers[rows, i], min_count=1)), None)
    row_years = np.empty(0) if key is None else raw.numbers[rows, key]
    if key is None and raw.dates is not None and infer_frequency(raw.dates) == "annual":
        row_years = 1970.0 + to_period_numbers(raw.dates[rows], "annual")
    if len(row_years) and (column_months := find_months(names)):
        used = [columns[i] for i in column_months]
        months = 12 * row_years[:, None] + list(column_months.values())
    elif (
        len(raw.numbers) <= MAX_GRID_ROWS
        and (key := columns[0]) in raw.text_columns
        and (row_months := find_months(raw.text_columns[key].fillna("").astype(str).tolist()))
    ):
        years = {i: n for i, n in zip(columns, names, strict=True) if re.fullmatch(r"\d{4}", n)}
        used, rows = list(years), np.array(list(row_months))
        months = np.add.outer(list(row_months.values()), [12 * int(y) for y in years.values()])
    else:
        return None
    if not used:
        return None
    if options.columns not in ((), ("*",)):
        option = raw.format_option("columns")
        raise OverfitError(f"{raw.source} is one trial, as years by months; drop {option}")
    values = raw.get_values(used, options.missing)[rows] / (100 if options.percent else 1)
    next_months = (months.ravel().astype(int) + 1 - 1970 * 12).astype("M8[M]")
    dates = (next_months - np.timedelta64(1, "D")).astype("M8[ns]").view(np.int64)
    unused = {i: "set aside" for i in columns if i != key and i not in used}

    def format_location(row: int, _: int) -> str:
        line, column = divmod(row, len(used))
        return raw.source if row < 0 else raw.format_location(rows[line], used[column])

    note = "; ".join(["years by months read as one monthly trial", *describe_columns(raw, unused)])
    return Table(values.reshape(-1, 1), dates, [Column(name, {})], format_location, note=note)


def find_months(names: list[str]) -> dict[int, int]:
    """Map the index of each month name in `names` to its zero-based month."""
    lowered = [name.lower().rstrip(".") for name in names]
    # Numbered and non-English months are identified by their order.
    for start, name in enumerate(lowered[:-11][:3]):
        year = [word.lstrip("0") for word in lowered[start : start + 12]]
        is_numbered = year == [str(month) for month in range(1, 13)] and "13" not in lowered
        is_named = re.match("j[aä]n|ene|gen|янв", name) and re.match("sep|set|сен", year[8])
        if is_numbered or is_named:
            return {start + month: month for month in range(12)}
    months = {i: MONTHS.index(n[:3]) for i, n in enumerate(lowered) if re.fullmatch(MONTH_NAME, n)}
    return months if len(set(months.values())) == len(months) >= MIN_GRID_MONTHS else {}
