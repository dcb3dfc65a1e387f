"""Rejecting tables whose values are not returns."""

import re
from collections.abc import Sequence

import numpy as np

from pytest_overfit.inputs.column_statistics import MAX_TYPICAL_CHANGE, MIN_ROWS_PER_VALUE
from pytest_overfit.inputs.table import MAX_MAGNITUDE, Table, are_integers, compute_max_magnitude
from pytest_overfit.stats.arrays import FloatArray
from pytest_overfit.stats.profile import FLAT_RTOL
from pytest_overfit.trials.dates import format_date, normalize_dates
from pytest_overfit.utils.errors import OverfitError

# Other date formats are ambiguous with parameter lists, such as 12-26-9.
ISO_DATE = re.compile(r"(19|20)\d\d-[01]\d(-[0-3]\d.*)?")
SAMPLED_ROWS, SAMPLED_COLUMNS = 64, 200
MIN_ROW_COUNT = 12
MAX_HOLDINGS_COLUMNS = 1000
# In steps of a column. Long and short versions of trials that earn interest have a far lower total.
MIN_CAPITAL_PER_HOLDING = 0.25
# A tenth of the t-statistics lie beyond this on each side, against 1.3 under the null.
MIN_SCATTER_T = 2.5
# The minimum excess of their squares over the null, across independent directions (t = 10).
MIN_SCATTER_CHI2 = 100


def validate_table(table: Table) -> Table:
    """Return `table` in date order. Reject empty columns, infinite values and repeated dates."""
    values = table.values
    magnitude = compute_max_magnitude(values)
    for column in np.flatnonzero(~(magnitude < MAX_MAGNITUDE)).tolist():
        if np.isnan(magnitude[column]):
            location = table.format_location(-1, column)
            raise OverfitError(f"{location} is empty: every value is missing")
        row = int(np.nanargmax(np.abs(values[:, column])))
        kind = "infinite" if np.isinf(magnitude[column]) else "too large"
        raise OverfitError(f"{table.format_location(row, column)}: {values[row, column]} is {kind}")

    if (dates := table.dates) is None:
        return table
    if (dates[1:] <= dates[:-1]).any():
        order = np.argsort(dates, kind="stable")
        if len(repeats := np.flatnonzero(np.diff(dates[order]) == 0)):
            row = int(order[repeats[0] + 1])
            raise OverfitError(
                f"{table.format_location(row, 0)}: {format_date(dates[row])} is a repeated date"
            )
        table, dates = table.take_rows(order)._replace(source_rows=order), dates[order]
    return table._replace(dates=normalize_dates(dates))


def reject_positions(tables: Sequence[Table]) -> None:
    """Reject columns of positions: a mostly long one has a mean far above zero."""
    column_count = sum(len(table.columns) for table in tables)
    if column_count == 1:
        return
    integers = [(table, i) for table in tables for i in find_integer_columns(table.values)]
    for table, column in integers if len(integers) < column_count else ():
        values = table.values[:, column]
        if 1 < len(np.unique(values[~np.isnan(values)])) <= len(values) / MIN_ROWS_PER_VALUE:
            raise OverfitError(
                f"{table.format_location(-1, column)} holds a few whole numbers, like positions or "
                "parameters; name the columns of returns with columns= (--column on the command "
                "line)",
                "columns",
            )


def reject_holdings(table: Table, cash: FloatArray | None = None) -> None:
    """Reject columns that add up, with `cash`, to a steady positive total, as positions do."""
    if not 1 < len(table.columns) <= MAX_HOLDINGS_COLUMNS or len(table.values) < MIN_ROW_COUNT:
        return
    values = np.nan_to_num(table.values[:SAMPLED_ROWS]).astype(float)
    totals, column_step = values.sum(axis=1), np.abs(np.diff(values, axis=0)).mean()
    totals += 0 if cash is None else np.nansum(cash[:SAMPLED_ROWS], axis=1)
    total_step = np.abs(np.diff(totals)).mean()
    min_total = column_step * max(MIN_CAPITAL_PER_HOLDING * len(table.columns), 1)
    if totals.min() > min_total and total_step < min(
        column_step, MAX_TYPICAL_CHANGE * totals.min()
    ):
        raise OverfitError(
            f"{table.format_location(-1, 0)} and the other columns add up to a steady total, like "
            "position values or weights and unlike returns. Export the portfolio's returns or "
            "equity by date"
        )


def reject_transposed(table: Table) -> None:
    """Reject a table with a column per period: read as a trial, an up day is significant."""
    height, width = table.values.shape
    if table.dates is not None or width < 3:
        return
    samples = [table.columns[i] for i in (0, width // 2, -2)]
    names = [name or str(next(iter(params.values()), "")) for name, params in samples]
    if all(map(ISO_DATE.fullmatch, names)):
        raise OverfitError(
            f"{table.format_location(-1, 0)} is named by a date, and the rows have none; transpose "
            "the table"
        )
    is_numbered = all(column.name.isdigit() for column in samples)
    if is_numbered and MIN_ROW_COUNT <= height < width:
        sample = table.values[:, :: max(width // SAMPLED_COLUMNS, 1)].astype(float)
        if _has_scattered_means(sample):
            raise OverfitError(
                f"the table has {height:,} rows and {width:,} columns, whose means are scattered "
                "as if each were a period; transpose it. If each is a trial, name the columns or "
                "date the rows"
            )


def find_integer_columns(values: FloatArray) -> list[int]:
    candidates = np.flatnonzero(are_integers(values[:: len(values) // SAMPLED_ROWS + 1]))
    return [column for column in candidates.tolist() if are_integers(values[:, column])]


def _has_scattered_means(values: FloatArray) -> bool:
    """Return whether the column means lie far on both sides of 0, in independent directions."""
    counts = (~np.isnan(values)).sum(axis=0)
    means = np.nansum(values, axis=0) / counts
    centred = np.nan_to_num(values - means)
    norms = np.linalg.norm(centred, axis=0)
    varies = norms > FLAT_RTOL * np.abs(means)
    if not varies.any():
        return False
    units = centred[:, varies] / norms[varies]
    rho = np.maximum((units[1:] * units[:-1]).sum(axis=0), 0)
    t = (means * counts)[varies] / norms[varies] * np.sqrt((1 - rho) / (1 + rho))
    if min(np.quantile(t, 0.9), -np.quantile(t, 0.1)) < MIN_SCATTER_T:
        return False
    return bool(np.mean(t * t) - 1 > MIN_SCATTER_CHI2 * np.square(units.T @ units).mean())
