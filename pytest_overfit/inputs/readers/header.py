"""Locating the header and body of a table among titles, footnotes and stacked tables."""

import re
from typing import Any

import numpy as np

from pytest_overfit.inputs.column_names import are_row_names
from pytest_overfit.inputs.date_parsing import DATE_PATTERN, is_date_like
from pytest_overfit.inputs.options import FileOptions
from pytest_overfit.inputs.readers.cells import CellKind, Cells, match_regex, read_numbers
from pytest_overfit.inputs.table import (
    MAX_MAGNITUDE,
    Column,
    RawTable,
    deduplicate_names,
    normalize_name,
)
from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray
from pytest_overfit.utils.errors import OverfitError

MAX_HEADER_LEVELS = 4
MIN_SUMMED_ROWS = 12
# A leading row is an outlier if it differs from the body by this multiple of the largest step.
OUTLIER_STEP_RATIO = 6
# A sorted first row with at least this many values may be a header.
MIN_SORTED_NAMES = 6
# Spreadsheet errors in any locale: #DIV/0!, #NAME?, #WERT!, Err:502.
FORMULA_ERROR = r"^(#\S+[!?]|Err:\d+)$"
SUMMARY_LABEL = re.compile(
    r"(grand |sub)?(totals?|sum|summe|mean|average|avg|median|std|stdev|sharpe|count|min|max)\b.*",
    re.IGNORECASE,
)


class TableParser:
    def __init__(self, cells: Cells, options: FileOptions, source: str) -> None:
        self.cells, self.options, self.source = cells, options, source
        self.values, self.kinds = read_numbers(cells, options, source)
        self.rows = np.flatnonzero(self.kinds.any(axis=1))
        self.is_text = self.kinds == CellKind.TEXT
        number_counts = (self.kinds == CellKind.NUMBER).sum(axis=0)
        text_counts = self.is_text.sum(axis=0)
        self.is_numeric = (number_counts > 0) & (number_counts + 2 >= text_counts)
        if not self.is_numeric.any():
            last_row = int(self.rows[-1]) if len(self.rows) else 0
            detail = f"row {cells.line_numbers[last_row]} reads {self._get_row(last_row)[:4]!s:.80}"
            raise OverfitError(f"{source} has no column of numbers; {detail}")
        self.date_column, self.is_dated = self._find_dated_rows(text_counts > number_counts)

    def parse(self) -> RawTable:
        header_rows, body = self._find_block()
        if not header_rows:
            level_count = self._count_header_rows(body)
            header_rows, body = body[:level_count].tolist(), body[level_count:]
        if not len(body):
            raise OverfitError(f"{self.source} has a header and no rows")
        return_columns = self._find_return_columns()
        if self.date_column is None and _has_totals_row(self.values[body][:, return_columns]):
            body = body[:-1]
        is_filled = self.kinds[body] != CellKind.BLANK
        text_columns = {
            i: self.cells.take(body, i).to_pandas().where(is_filled[:, i])
            for i in np.flatnonzero(self.is_text[body].any(axis=0)).tolist()
        }
        columns = self._parse_header(header_rows, is_filled.mean(axis=0))
        line_numbers = self.cells.line_numbers[body]
        return RawTable(self.source, columns, self.values[body], text_columns, line_numbers)

    def _get_row(self, row: int) -> list[str]:
        return list(self.cells.take(row, np.arange(self.cells.width)).to_pylist())

    def _find_dated_rows(self, is_text_column: BoolArray) -> tuple[int | None, BoolArray]:
        for column in np.flatnonzero(is_text_column)[:20].tolist():
            text = self.cells.take(np.arange(len(self.kinds)), column)
            is_date = match_regex(text, f"(?i)^({DATE_PATTERN})$")
            if 2 * is_date.sum() >= self.is_text[:, column].sum():
                return column, is_date
        return None, np.zeros(len(self.kinds), bool)

    def _find_block(self) -> tuple[list[int], IntArray]:
        """Return the rows between the previous table and the selected body, and the body rows."""
        kinds = self.kinds[self.rows][:, self.is_numeric]
        numbers, texts = ((kinds == kind).sum(axis=1) for kind in (CellKind.NUMBER, CellKind.TEXT))
        missing = (kinds == CellKind.MISSING).sum(axis=1)
        if self.date_column is None:
            # Malformed first or last rows must not be skipped as titles or footnotes.
            is_body = ((numbers + missing > 0) & (texts == 0)) | self._has_formula_error()
            is_body[self._find_malformed_rows(int(is_body.argmax()), numbers > 0)] = True
        else:
            is_dated = self.is_dated[self.rows]
            is_body = is_dated & (numbers + missing > 0)
            # A date without returns is a missing period, unless it is an isolated title row.
            is_body |= is_dated & (np.roll(is_dated, -1) | (is_body.cumsum() > 0))
        if not is_body.any():
            raise OverfitError(f"{self.source} has no rows of returns")
        # A row with numbers between body rows is a malformed body row, and is reported later.
        first, last = np.flatnonzero(is_body)[[0, -1]]
        index = np.arange(len(is_body))
        is_inside = (index > first) & (index < last)
        for i in np.flatnonzero(~is_body & (index > first) & (numbers > 0)).tolist():
            label = next(filter(None, self._get_row(self.rows[i])))
            is_body[i] = is_inside[i] or not SUMMARY_LABEL.fullmatch(label)
        if self.date_column is None and self.is_numeric.sum() == 1 and self.options.block is None:
            is_body |= is_inside  # In a single column, text is an invalid value, not a header.

        if self.date_column is None and are_row_names(
            self.cells.take(self.rows, 0).to_pylist(), len(self.rows)
        ):
            return self.rows[:first].tolist(), self.rows[first:]  # A single table of metrics.
        bounds = np.flatnonzero(np.diff(is_body, prepend=False, append=False)).reshape(-1, 2)
        block = self.options.block
        if block is None and len(bounds) > 1:
            line = self.cells.line_numbers[self.rows[bounds[0, 1]]]
            text = next(filter(None, self._get_row(self.rows[bounds[0, 1]])))
            raise OverfitError(
                f"{self.source}, row {line}: '{text:.40}' interrupts the returns. If the file "
                f"stacks {len(bounds)} tables, pick one with --block 1 to --block {len(bounds)}",
                "block",
            )
        if block is not None and not 1 <= block <= len(bounds):
            raise OverfitError(f"{self.source} has {len(bounds)} tables, so no --block {block}")
        start, end = bounds[(block or 1) - 1]
        previous_end = bounds[block - 2, 1] if block and block > 1 else 0
        return self.rows[previous_end:start].tolist(), self.rows[start:end]

    def _has_formula_error(self) -> BoolArray:
        rows, columns = np.nonzero(self.is_text & self.is_numeric)
        return np.isin(self.rows, rows[match_regex(self.cells.take(rows, columns), FORMULA_ERROR)])

    def _find_malformed_rows(self, first: int, has_number: BoolArray) -> slice:
        """Return the non-header rows directly above `first` that mix numbers and text."""
        is_text = self.is_text[self.rows[:first]][:, self._find_return_columns()]
        start = first
        while start and has_number[start - 1] and is_text[start - 1].any():
            start -= 1
        has_header = start > 0 and not has_number[start - 1] and is_text[start - 1].all()
        return slice(start if has_header or first - start > 1 else first, first)

    def _find_return_columns(self) -> IntArray:
        """Return the numeric columns, excluding a leading row index."""
        columns = np.flatnonzero(self.is_numeric)
        return columns[1:] if len(columns) > 1 and self._is_index(columns[0]) else columns

    def _count_header_rows(self, body: IntArray) -> int:
        """Return the number of numeric header rows, such as 0,1,2 or parameter values."""
        if self.options.header or self.date_column is not None or len(body) < 2 * MAX_HEADER_LEVELS:
            return int(self.options.header == "yes")
        values = self.values[body][:, self.is_numeric]
        first, head, rest = values[0], values[:MAX_HEADER_LEVELS], values[MAX_HEADER_LEVELS:]
        steps = np.nan_to_num(np.abs(np.diff(rest, axis=0))).max(axis=0)
        jumps = np.abs(head - np.nan_to_num(rest[0])) > OUTLIER_STEP_RATIO * steps
        is_outlier = 2 * (jumps & (steps > 0)).sum(axis=1) >= len(first)
        # Returns can be outliers too, but are not integers in every column.
        outlier_count = int(np.append(is_outlier, False).argmin())
        is_name_row = ((head % 1 == 0) & (head >= 0) | np.isnan(head)).all(axis=1)[:outlier_count]
        if is_name_row.any() and len(first) > 1 and (rest % 1 > 0).any():
            return outlier_count
        if np.isnan(first[0]) and len(first) > 1 and not np.isnan(rest[:, 0]).any():
            return int((np.diff(rest[:, 0]) > 0).all())  # Blank cell above an index.
        if not outlier_count and (np.isnan(first).any() or len(set(first)) < len(first)):
            return 0
        if len(first) > 1 and first[0] in (0, 1) and (np.diff(first) == 1).all():
            return 1
        cells = [cell for cell in self._get_row(body[0]) if cell]
        is_integer = all(cell.isdigit() for cell in cells) and (rest % 1 > 0).mean() > 0.5
        is_linear = len(first) > 2 and np.allclose(np.diff(first, 2), 0, atol=1e-12)
        is_sorted = len(first) >= MIN_SORTED_NAMES and (np.diff(first) > 0).all()
        if outlier_count or is_integer or is_linear or is_sorted:
            raise OverfitError(
                f"{self.source}, row {self.cells.line_numbers[body[0]]}: this may be a header or "
                "the first returns; say which with --header yes or --header no",
                "header",
            )
        return 0

    def _parse_header(self, header_rows: list[int], fill_rates: FloatArray) -> list[Column]:
        """Return the columns. `fill_rates` is the fraction of non-blank cells in each."""
        rows = [[normalize_name(cell) for cell in self._get_row(row)] for row in header_rows[-8:]]
        key, column_count = int((fill_rates > 0).argmax()), int((fill_rates > 0).sum())
        # pandas writes the index name on a separate row, below one row per column level.
        has_index_row = len(rows) > 1 and not any(rows[-1][key + 1 :]) and column_count > 1
        index_row = rows.pop() if has_index_row else None
        min_names = max(column_count / 2, min(column_count - 1, 2), 1)
        is_full = [sum(map(bool, row[key:])) >= min_names for row in rows]
        if is_full[-2:] == [True, False] and not rows[-1][key]:
            del rows[-1], is_full[-1]  # A sparse row of units.
        level_count = [*reversed(is_full), False].index(False)
        if not level_count or self.options.header == "no":
            return [Column("", {}) for _ in fill_rates]
        header = rows[-1]
        if self.date_column is None and sum(map(is_date_like, header)) > max(column_count / 2, 2):
            raise OverfitError(f"{self.source} has its dates along a row; transpose it")
        names = [name for name in header[key + 1 :] if name]
        is_multiindex = index_row is not None or len(set(names)) < len(names)
        has_units = len(set(names)) == 1 and len(names) > 1 and index_row is None
        if is_multiindex and not has_units and (level_count > 1 or index_row):
            start = 0 if index_row and rows[0][key] else -level_count
            return _parse_multiindex(rows[start:], key, index_row)
        if level_count > 1 and len(set(names)) == 1:
            header = rows[-2]  # The last row holds units.
        if all(header[:-1]) and not header[-1] and fill_rates[-1] > 0.5 and self._is_index(0):
            header = ["", *header[:-1]]  # R omits the cell above its row names.
        return [Column(name, {}) for name in header]

    def _is_index(self, column: int) -> bool:
        values = self.values[~np.isnan(self.values[:, column]), column]
        # pandas gives an appended totals row the index 0.
        values = values[:-1] if len(values) > MIN_SUMMED_ROWS and values[-1] == 0 else values
        return column == self.date_column or bool((np.diff(values) == 1).all())


def _has_totals_row(values: FloatArray) -> bool:
    """Return whether the last row equals the column sums more closely than by chance."""
    is_filled = ~np.isnan(values[-1])
    if len(values) <= MIN_SUMMED_ROWS or (np.abs(values) > MAX_MAGNITUDE).any():
        return False
    body, last = np.nan_to_num(values[:-1, is_filled]), values[-1, is_filled]
    # Sums of few distinct values, such as integer ticks, can match by chance.
    if len(np.unique(body[body != 0][:10_000])) < MIN_SUMMED_ROWS:
        return False
    norms = np.linalg.norm(body, axis=0)
    # Allow for rounding only if the row is too large to be a return.
    is_large = (np.abs(last) > 3 * norms / np.sqrt(len(body))).any()
    return bool((np.abs(last - body.sum(axis=0)) <= norms * (0.01 if is_large else 1e-6)).all())


def _parse_multiindex(rows: list[list[str]], key: int, index_row: list[str] | None) -> list[Column]:
    """Parse one row per parameter. Column `key` holds its name if an index was written."""
    has_index = not isinstance(_parse_parameter(rows[0][key]), int | float)
    names = [(has_index and row[key]) or f"level_{number}" for number, row in enumerate(rows)]
    params: list[dict[str, Any]] = [{} for _ in rows[-1]]
    for name, row in zip(deduplicate_names(names), rows, strict=True):
        # Excel merges equal adjacent cells, which leaves all but the first blank.
        value = ""
        for i, cell in enumerate(row):
            value = cell or value
            if rows[-1][i]:
                params[i][name] = _parse_parameter(value)
    columns = [Column("", column_params) for column_params in params]
    if has_index:
        columns[key] = Column(index_row[key] if index_row else "", {})
    return columns


def _parse_parameter(text: str) -> Any:
    if re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?\d{1,18}\.\d+", text) else text
