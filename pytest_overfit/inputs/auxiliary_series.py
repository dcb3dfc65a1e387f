"""Series that accompany the returns: a benchmark, turnover and factors."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from pytest_overfit.inputs.column_statistics import (
    ROUNDING_RTOL,
    find_level_column,
    is_percent_scale,
    is_rate_like,
)
from pytest_overfit.inputs.extraction import read_all_columns
from pytest_overfit.inputs.table import Column, MissingCodes, Table
from pytest_overfit.inputs.validation import validate_table
from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray
from pytest_overfit.trials.alignment import compute_correlation
from pytest_overfit.trials.dates import (
    DAY,
    FREQUENCIES,
    count_days_since_monday,
    infer_frequency,
    infer_periods_per_year,
    search_dates,
    to_period_keys,
)
from pytest_overfit.trials.model import Series
from pytest_overfit.trials.params import redact_name
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_truncated_list

# Near the threshold of `is_percent_scale`, a trial and a benchmark share their units if the ratio
# of their scales lies within these bounds.
MIN_SCALE_RATIO, MAX_SCALE_RATIO = 1 / 5, 15
# The factors must span this fraction of a period to be compounded over it, allowing for a weekend.
MIN_PERIOD_COVERAGE = 0.8
# A longer gap between dates, relative to the usual one, means that a row is missing.
MAX_PERIOD_RATIO = 1.75
DAYS_PER_MONTH = 365.25 / 12


def align_rows(table: Table, other: Table, noun: str) -> FloatArray:
    """Return the values of `other` for each row of `table`, or NaN where it lacks the date.

    Dated rows are matched by period and undated rows by index. `noun` names `other` in errors.
    """
    values = np.asarray(other.values, float)
    if table.dates is not None and other.dates is not None:
        freq, other_freq = infer_frequency(table.dates), infer_frequency(other.dates)
        if freq != other_freq and len(table.dates) > 2:
            raise OverfitError(
                f"{table.columns[0]} is {freq} and its {noun} {other_freq}; resample one of them"
            )
        rows, is_match = search_dates(
            *(to_period_keys(d, freq) for d in (table.dates, other.dates))
        )
        return np.where(is_match[:, None], values[rows], np.nan)
    if len(values) == len(table.values) - 1 and np.isnan(table.values[0]).all():
        # Levels have one row more than their returns.
        first_row = 0 if table.source_rows is None else int(table.source_rows[0])
        values = np.insert(values, first_row, np.nan, axis=0)
    if len(values) != len(table.values):
        raise OverfitError(
            f"{table.columns[0]} has {len(table.values):,} periods and its {noun} "
            f"{len(values):,}; give both dates, or the same length"
        )
    return values if table.source_rows is None else values[table.source_rows]


def reject_gaps(table: Table, mask: BoolArray, message: str) -> None:
    """Raise if `mask` covers a return: dropping that period could remove a loss."""
    if mask.any() and (gaps := mask & ~np.isnan(table.values)).any():
        row, column = np.argwhere(gaps)[0]
        extra_count = gaps[:, column].sum() - 1
        suffix = f" (and {extra_count:,} more)" if extra_count else ""
        raise OverfitError(f"{table.format_location(row, column)}: {message}{suffix}")


def subtract_benchmark(table: Table, benchmark: Any, missing: MissingCodes) -> Table:
    if isinstance(benchmark, Real) and not isinstance(benchmark, bool):
        name = f"{float(benchmark):g} a period"
        reference = np.full((len(table.values), 1), float(benchmark))
    else:
        name, reference = _read_benchmark(table, benchmark, missing)
    reject_gaps(table, np.isnan(reference), "the benchmark lacks this date")
    _reject_mixed_units(table, reference[:, 0])
    if (metadata := table.metadata).benchmark:
        raise OverfitError(f"{table.columns[0]} was recorded less {metadata.benchmark} already")
    excess = table.values - reference
    excess[np.abs(excess) < ROUNDING_RTOL * np.abs(reference)] = 0
    return validate_table(table._replace(values=excess, metadata=metadata._replace(benchmark=name)))


def _read_benchmark(table: Table, benchmark: Any, missing: MissingCodes) -> tuple[str, FloatArray]:
    name = getattr(benchmark, "name", None)
    name = name if isinstance(name, str) and name else "benchmark"
    others = read_all_columns(benchmark, name, missing)
    if [len(other.columns) for other in others] != [1]:
        raise OverfitError("the benchmark must be one series")
    [other] = others
    if not is_rate_like(other.values[:, 0]) and (level := find_level_column(other.values)):
        raise OverfitError(
            f"the benchmark looks like {level[1]}; pass its returns in each period, as fractions"
        )
    name = other.columns[0].label
    name = "a benchmark" if name in ("benchmark", "0") else redact_name(name)
    return name, align_rows(table, other, "benchmark")


def _reject_mixed_units(table: Table, benchmark: FloatArray) -> None:
    if not benchmark.any():
        return
    per_year = infer_periods_per_year(table.dates)
    sds = np.nanstd(table.values, axis=0)
    column = int(np.argsort(sds)[len(sds) // 2])
    returns = table.values[:, column]
    is_percent = not table.metadata.from_equity and is_percent_scale(returns, per_year)
    ratio = sds[column] / np.sqrt(np.nanmean(benchmark**2))
    differs = ratio > MAX_SCALE_RATIO if is_percent else ratio < MIN_SCALE_RATIO
    if differs and is_percent != is_percent_scale(benchmark, per_year):
        trial = table.format_location(-1, column)
        large, small = (trial, "the benchmark") if is_percent else ("the benchmark", trial)
        raise OverfitError(
            f"{large} seems to be in percent or money, and {small} in fractions; give both as "
            "fractions of capital (0.01 for 1%), or give the trial as equity"
        )


def attach_turnover(tables: list[Table], turnover: Any, missing: MissingCodes) -> list[Table]:
    """Return `tables` with `turnover`: a scalar, one shared series, or a column per trial."""
    if isinstance(turnover, Real) and not isinstance(turnover, bool):
        return [_set_turnover(t, np.full(t.values.shape, float(turnover))) for t in tables]
    others = read_all_columns(turnover, "turnover", missing)
    indices = [(n, i) for n, other in enumerate(others) for i in range(len(other.columns))]
    order = iter(_match_columns(tables, [others[n].columns[i] for n, i in indices]))
    result = []
    for table in tables:
        sources = [indices[next(order)] for _ in table.columns]
        aligned = {n: align_rows(table, others[n], "turnover") for n in {n for n, _ in sources}}
        result.append(_set_turnover(table, np.array([aligned[n][:, i] for n, i in sources]).T))
    return result


def _match_columns(tables: list[Table], columns: list[Column]) -> list[int]:
    """Return each trial's index in `columns`: by label if both have labels, else in order."""
    expected = [column.label for table in tables for column in table.columns]
    labels = [column.label for column in columns]
    if len(labels) == 1:
        return [0] * len(expected)
    if len(labels) != len(expected):
        raise OverfitError(f"turnover has {len(labels):,} columns for {len(expected):,} trials")
    indices = {label: index for index, label in enumerate(labels)}
    if labels != expected and sorted(labels) == sorted(expected) and len(indices) == len(labels):
        return [indices[label] for label in expected]
    if labels == expected or list(map(str, range(len(labels)))) in (labels, expected):
        return list(range(len(expected)))
    unmatched = next((label for label in expected if label not in indices), expected[0])
    raise OverfitError(
        f"turnover has no column for trial '{unmatched}'; its columns "
        f"({format_truncated_list(labels)}) must match the returns columns"
    )


def _set_turnover(table: Table, turnover: FloatArray) -> Table:
    # A difference of positions starts with NaN, and stays so while a strategy warms up.
    is_warmup = np.logical_and.accumulate(np.isnan(turnover), axis=0)
    is_warmup[1:] &= table.values[1:] == 0
    turnover = np.where(is_warmup, 0, turnover)
    reject_gaps(table, np.isnan(turnover), "its turnover is missing; give 0 if nothing was traded")
    message = "turnover must be finite and at least 0; add up the absolute changes in position"
    reject_gaps(table, (turnover < 0) | np.isinf(turnover), message)
    return table._replace(turnover=np.nan_to_num(turnover), cost_paid=np.zeros(len(table.columns)))


@dataclass(frozen=True, eq=False)
class Factors:
    names: tuple[str, ...]
    dates: IntArray | None
    values: FloatArray
    """Periods by factors, as fractions. NaN where a factor has no value."""
    risk_free: FloatArray | None = None
    """The `RF` column, per period and as fractions, if there was one."""
    claims: tuple[str, ...] = ()
    """The `names` that are approved claims."""

    @classmethod
    def from_series(cls, name: str, series: Series) -> Factors:
        return cls((name,), series.dates, series.values[:, None])

    def align_risk_free(self, series: Series) -> FloatArray | None:
        if self.risk_free is None:
            return None
        return Factors(("RF",), self.dates, self.risk_free[:, None]).align_to(series)[:, 0]

    def align_to(self, series: Series, label: str = "", noun: str = "factors") -> FloatArray:
        """Return the factor returns for each row of `series`; NaN where there are none.

        `label` and `noun` name the series and the factors in errors.
        """
        if self.dates is not None and series.dates is not None:
            spacing = FREQUENCIES[infer_frequency(series.dates)]
            is_finer = FREQUENCIES[infer_frequency(self.dates)] < spacing
            if is_finer and spacing >= DAY and len(series.dates) > 2:
                return _compound_to_periods(self.values, self.dates // DAY, series)
        trial = Table(series.values[:, None], series.dates, [Column(label, {})])
        rows = align_rows(trial, Table(self.values, self.dates, []), noun)
        if self.dates is not None and series.dates is not None:
            # Returns built from a trade list are 0 on market holidays, which factors omit.
            in_range = (self.dates[0] < series.dates) & (series.dates < self.dates[-1])
            rows[in_range & (series.values == 0) & np.isnan(rows).all(axis=1)] = 0
        return rows


def _compound_to_periods(values: FloatArray, days: IntArray, series: Series) -> FloatArray:
    """Compound `values`, dated by `days`, over the period of each return of `series`.

    A return is earned since the previous date. One that is dated by a Monday or by the start of a
    month may be earned until the next, and the convention that fits better is then taken.
    """
    assert series.dates is not None
    labels = series.dates // DAY
    length = float(np.median(np.diff(labels)))
    # Where a row is missing, a return covers one usual period.
    is_adjacent = np.diff(labels) < MAX_PERIOD_RATIO * length
    starts, ends = _shift_days(labels, -length), _shift_days(labels, length)
    starts[1:][is_adjacent], ends[:-1][is_adjacent] = (
        labels[:-1][is_adjacent],
        labels[1:][is_adjacent],
    )
    options = [_compound_between(values, days, starts, labels)]
    days_into_month = labels - labels.astype("M8[D]").astype("M8[M]").astype("M8[D]").view(np.int64)
    are_mondays = not (count_days_since_monday(series.dates) % 7).any()
    if are_mondays or days_into_month.max() < 5:
        options.append(_compound_between(values, days, labels - 1, ends - 1))

    def compute_fit(rows: FloatArray) -> float:
        is_covered = ~np.isnan(rows.sum(axis=1))
        returns = series.values[is_covered]
        return sum(compute_correlation(returns, column) ** 2 for column in rows[is_covered].T)

    return max(options, key=compute_fit)


def _shift_days(days: IntArray, length: float) -> IntArray:
    """Move `days` by `length`, in whole months if it is about that; month ends stay month ends."""
    month_count = round(length / DAYS_PER_MONTH)
    if not month_count or abs(length / DAYS_PER_MONTH - month_count) > 0.1:
        return days + round(length)
    months = (days + 1).astype("M8[D]").astype("M8[M]")
    return np.asarray(
        days
        + ((months + np.timedelta64(month_count, "M")).astype("M8[D]") - months).astype(np.int64)
    )


def _compound_between(
    values: FloatArray, days: IntArray, starts: IntArray, ends: IntArray
) -> FloatArray:
    """Compound the `values` after each of `starts` up to its end; NaN if they lack much of it."""
    firsts, stops = np.searchsorted(days, [starts, ends], "right")
    growth = np.vstack([1 + values, values[:1]])
    totals = np.multiply.reduceat(growth, np.column_stack([firsts, stops]).ravel())[::2] - 1
    covered_days = np.minimum(ends, days[-1] + 2) - np.maximum(starts, days[0] - 3)
    totals[(stops == firsts) | (covered_days < MIN_PERIOD_COVERAGE * (ends - starts))] = np.nan
    return totals
