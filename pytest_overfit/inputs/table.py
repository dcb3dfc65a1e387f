"""Tables: the raw columns of an input, and the trial columns that are extracted from them."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray
from pytest_overfit.trials.dates import format_date
from pytest_overfit.trials.model import TrialMetadata
from pytest_overfit.trials.params import Params, format_label
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import escape_controls, format_truncated_list

type MissingCodes = tuple[float, ...] | None

DATE_NAME = re.compile(
    r"(?i:(?:.*[ _.])?(?:dates?|datum|datetime|timestamp)|\w+_time|time|ts|epoch"
    r"|day|month|year|period|yyyymm(?:dd)?)|\w+(?:Date|Time)"
)
VALUE_NAME = re.compile(r"(?:.*[ _.])?(?:returns?|rets?|r|value|pnl|p&l|equity|nav)", re.I)
TRIAL_NAME = re.compile(
    r"(?:trial|strategy|name|variant|config|model|variable)(?:[ _]?(?:id|name))?", re.I
)
MAX_MAGNITUDE = 1e100
SENTINELS = [-99, -99.9, -99.99, -999, -999.9, -999.99, -9999, -9999.99, -99999, -999999]
SENTINELS += [999, 999.99, 9999, 99999]
MIN_SENTINEL = 99
# A sentinel is a code if it exceeds this quantile of the other magnitudes by this ratio, or if it
# makes up this share of its column.
OUTLIER_QUANTILE, OUTLIER_RATIO, MAX_SENTINEL_SHARE = 0.99, 1.2, 0.02


class Column(NamedTuple):
    name: str
    params: Params

    @property
    def label(self) -> str:
        return format_label(self.name, self.params)

    def __str__(self) -> str:
        return f"trial '{self.label}'" if self.label else "the trial"


class Table(NamedTuple):
    values: FloatArray
    """Periods by trials."""
    dates: IntArray | None
    columns: list[Column]
    locator: Callable[[int, int], str] | None = None
    """Formats the file location of a row and column. None for data in memory."""
    turnover: FloatArray | None = None
    """Same shape as `values`. NaN for a trial without turnover."""
    deposits: FloatArray | None = None
    """Same shape as `values`: the net inflow of each period."""
    cost_paid: FloatArray | None = None
    """For each trial, the value of `metadata.cost_paid`."""
    metadata: TrialMetadata = TrialMetadata()
    note: str = ""
    """Describes the column roles, unless every column is a trial."""
    source_rows: IntArray | None = None
    """The input index of each row, if sorted. Undated auxiliary series are in input order."""

    def take_rows(self, rows: IntArray) -> Table:
        locate = self.locator
        return self._replace(
            values=self.values[rows],
            dates=None if self.dates is None else self.dates[rows],
            turnover=None if self.turnover is None else self.turnover[rows],
            deposits=None if self.deposits is None else self.deposits[rows],
            locator=locate and (lambda row, i: locate(row if row < 0 else int(rows[row]), i)),
        )

    def format_location(self, row: int, column: int) -> str:
        """Return the location of a cell, or of the whole column if `row` is negative."""
        if self.locator:
            return self.locator(row, column)
        if row < 0:
            return str(self.columns[column])
        row_label = f"position {row}" if self.dates is None else format_date(self.dates[row])
        return f"{self.columns[column]} at {row_label}"


class Notes:
    """Notes on column roles, grouped so that sources with the same note share a line."""

    def __init__(self) -> None:
        self._sources: dict[str, dict[str, None]] = {}

    def add(self, source: str, note: str) -> None:
        if note:
            self._sources.setdefault(note, {})[source] = None

    def format_lines(self) -> list[str]:
        return [
            escape_controls(f"{format_truncated_list(list(files))}: {note}")
            for note, files in self._sources.items()
        ]


def deduplicate_names(names: list[str]) -> list[str]:
    """Return `names` with repeats numbered: vectorbt's second `window` becomes `window_2`."""
    distinct: list[str] = []
    for name in names:
        candidates = [name, *(f"{name}_{n}" for n in range(2, len(names) + 2))]
        distinct.append(next(candidate for candidate in candidates if candidate not in distinct))
    return distinct


def are_integers(values: FloatArray) -> BoolArray:
    """Return, for each column, whether all its non-NaN values are integers."""
    return np.asarray(~(values > np.floor(values)).any(axis=0))


@dataclass(frozen=True)
class RawTable:
    """The body of a file, a data frame, an array or a series, before it is interpreted."""

    source: str
    columns: list[Column]
    numbers: FloatArray
    """Rows by columns, NaN where there is no number."""
    text_columns: dict[int, Any] = field(default_factory=dict)
    """The columns that hold text or dates, as pandas series. Missing cells are null."""
    line_numbers: IntArray | None = None
    """The line number of each row of a file. None for data in memory."""
    dates: IntArray | None = None
    """The dates of a pandas index."""
    has_header: bool = True
    """False for a series or an array, whose column names cannot suggest roles."""

    def format_location(self, row: int, column: int) -> str:
        """Return the location of a cell, or of the whole column if `row` is negative."""
        if self.line_numbers is None and (row >= 0 or not self.has_header):
            return Table(self.numbers, self.dates, self.columns).format_location(row, column)
        label = self.columns[column].label
        line = "" if self.line_numbers is None or row < 0 else f", row {self.line_numbers[row]}"
        return f"{self.source}{line}, column {f"'{label}'" if label else column + 1}"

    def format_option(self, name: str, value: str = "") -> str:
        """Return an option as a keyword for data in memory, and as a flag for a file."""
        if self.line_numbers is None:
            return f"{name}={value}"
        return f"--{'column' if name == 'columns' else name} {value}".strip()

    def is_integer(self, column: int) -> bool:
        values = self.numbers[:, column]
        return not values[0] % 1 > 0 and bool(are_integers(values))

    def is_label(self, column: int) -> bool:
        """Return whether most cells of `column` are words or dates."""
        cells = self.text_columns.get(column)
        numbers = self.numbers[:, column]
        return cells is not None and bool(2 * np.isfinite(numbers).sum() < cells.notna().sum())

    def get_series(self, column: int) -> Any:
        import pandas as pd

        cells = self.text_columns.get(column)
        return pd.Series(self.numbers[:, column]) if cells is None else cells

    def get_values(self, columns: Sequence[int], missing: MissingCodes) -> FloatArray:
        """Return a copy of `columns`, which must be numeric; for the full range, no copy.

        If `missing` is None, a probable code for a missing value raises OverfitError.
        """
        for column in sorted(self.text_columns.keys() & columns) if self.text_columns else ():
            cells = self.text_columns[column]
            row = int((cells.notna().to_numpy() & np.isnan(self.numbers[:, column])).argmax())
            raise OverfitError(
                f"{self.format_location(row, column)}: '{cells.iloc[row]!s:.40}' is not a number"
            )
        values = self.numbers if columns == range(len(self.columns)) else self.numbers[:, columns]
        if missing is None and values.size:
            for index in np.flatnonzero(compute_max_magnitude(values) >= MIN_SENTINEL).tolist():
                self._reject_sentinels(values[:, index], columns[index])
        return values

    def _reject_sentinels(self, values: FloatArray, column: int) -> None:
        is_sentinel = np.isin(values.astype(float).round(3), SENTINELS)
        if not is_sentinel.any():
            return
        row = int(is_sentinel.argmax())
        code, others = values[row], np.append(values[~is_sentinel & np.isfinite(values)], 0)
        is_outlier = abs(code) > OUTLIER_RATIO * np.quantile(np.abs(others), OUTLIER_QUANTILE)
        if is_outlier or code < 0 <= others.min() or (values == code).mean() > MAX_SENTINEL_SHARE:
            prefix, no_code = ("", "()") if self.line_numbers is None else ("--", "none")
            raise OverfitError(
                f"{self.format_location(row, column)}: {code:g} looks like a code for a missing "
                f"value. If it is, blank it or pass {prefix}missing={code:g}; if not, pass "
                f"{prefix}missing={no_code}",
                "missing",
            )


def compute_max_magnitude(values: FloatArray) -> FloatArray:
    """Return the largest absolute value of each column; NaN if the column has no value."""
    return np.asarray(np.maximum(np.fmax.reduce(values), -np.fmin.reduce(values)), float)


def normalize_name(text: str) -> str:
    """Return `text` in Unicode NFC with whitespace collapsed, unless it is ASCII."""
    return text if text.isascii() else " ".join(unicodedata.normalize("NFC", text).split())
