"""Alignment of series on shared time axes."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray, iter_slices
from pytest_overfit.stats.profile import Panel
from pytest_overfit.trials.dates import (
    FREQUENCIES,
    MINUTE,
    ZONE_STEP,
    infer_frequency,
    search_dates,
    to_period_keys,
    to_period_numbers,
)
from pytest_overfit.trials.model import Series
from pytest_overfit.utils.errors import OverfitError

MAX_PANEL_CELLS = 2_000_000_000
CHUNK_PERIODS = 1300
MAX_ZONE_OFFSET = 14 * 60 * MINUTE
MIN_AGREEMENT_Z = 4  # Standard errors.
# A copy of a series may be dated one period later or earlier.
LAGS = (0, 1, -1)
MIN_CORRELATED_PERIODS = 3


class Axis(NamedTuple):
    """The periods on which other series are compared with a target."""

    frequency: str | None = None
    """The coarser frequency to which the target is summed, if any."""
    from_end: bool = True
    """Whether undated series are matched at their last period, or else at their first."""


class AlignedPair(NamedTuple):
    """Two series on the periods of the left one, NaN where a value is missing."""

    left: FloatArray
    right: FloatArray
    dates: IntArray | None

    def drop_missing(self) -> AlignedPair:
        if (is_shared := ~np.isnan(self.left + self.right)).all():
            return self
        dates = None if self.dates is None else self.dates[is_shared]
        return AlignedPair(self.left[is_shared], self.right[is_shared], dates)


class AlignedGroup(NamedTuple):
    """Series of one frequency, or undated series of one length."""

    description: str
    members: list[int]
    panel: Panel


def align_pair(left: Series, right: Series, *, exact: bool = False) -> AlignedPair:
    """Return the alignment of two series under which their correlation is most significant.

    With `exact`, only equal dates match, and undated series match only if equally long.
    """
    if not exact:
        return max(iter_alignments(left, right), key=_score_alignment)
    values = np.full(len(left.values), np.nan)
    if left.dates is None or right.dates is None:
        is_comparable = left.dates is right.dates and len(values) == len(right.values)
        values = right.values if is_comparable else values
    elif left.dates.tobytes() == right.dates[: len(values)].tobytes():
        values = right.values[: len(values)]
    else:
        rows, is_matched = search_dates(right.dates, left.dates)
        values[rows[is_matched]] = right.values[is_matched]
    return AlignedPair(left.values, values, left.dates)


def iter_alignments(left: Series, right: Series) -> Iterator[AlignedPair]:
    """Yield each way in which `left` could be a copy of `right`.

    Dated series match by period, at the coarser frequency. Undated series, and those whose dates
    do not overlap, match at either end. Each match may be shifted by one period.
    """
    ranges = [dates for dates in (left.dates, right.dates) if dates is not None and len(dates)]
    if ranges and max(dates[0] for dates in ranges) > min(dates[-1] for dates in ranges):
        right = Series(right.values)
    for axis in list_axes(left, right):
        target = resample_series(left, axis.frequency)
        (values,) = project_series([right], target, axis)
        for lag in LAGS:
            yield AlignedPair(target.values, shift_values(values, lag), target.dates)


def list_axes(target: Series, source: Series) -> list[Axis]:
    if target.dates is None or source.dates is None:
        is_same_length = len(target.values) == len(source.values)
        return [Axis()] if is_same_length else [Axis(), Axis(from_end=False)]
    frequency = infer_frequency(source.dates)
    is_coarser = FREQUENCIES[frequency] > FREQUENCIES[infer_frequency(target.dates)]
    return [Axis(frequency if is_coarser else None)]


def resample_series(series: Series, frequency: str | None) -> Series:
    """Return the sums of `series` over the periods of `frequency`, each dated by its last bar."""
    if frequency is None or series.dates is None:
        return series
    starts = np.unique(to_period_numbers(series.dates, frequency), return_index=True)[1]
    ends = np.append(starts[1:], 0) - 1
    return Series(np.add.reduceat(series.values, starts), series.dates[ends])


def shift_values(values: FloatArray, lag: int) -> FloatArray:
    shifted = np.roll(values, lag)
    shifted[slice(lag) if lag >= 0 else slice(lag, None)] = np.nan
    return shifted


def project_series(sources: Iterable[Series], target: Series, axis: Axis) -> FloatArray:
    """Return a row for each source, summed on the periods of `target`; NaN where it has none."""
    projected, length = [], len(target.values)
    mappings: dict[Hashable, tuple[IntArray | None, IntArray, BoolArray]] = {}
    for source in sources:
        if (key := (id(source.dates), len(source.values))) not in mappings:
            rows = _map_rows(source, target, axis)
            # The dates stay referenced, so that their id is not reused.
            mappings[key] = source.dates, rows, np.bincount(rows, minlength=length + 1) > 0
        _, rows, is_covered = mappings[key]
        projected.append(np.where(is_covered, np.bincount(rows, source.values, length + 1), np.nan))
    return np.reshape(projected, (-1, length + 1))[:, :length]


def _map_rows(source: Series, target: Series, axis: Axis) -> IntArray:
    """Return the row of `target` for each row of `source`; one past the last if there is none."""
    length, rows = len(target.values), np.arange(len(source.values))
    if source.dates is None or target.dates is None:
        rows += (length - len(rows)) * axis.from_end
        return np.where((rows >= 0) & (rows < length), rows, length)
    source_frequency = infer_frequency(source.dates)
    frequency = axis.frequency or infer_frequency(target.dates)
    if len(rows) == length and _differs_by_timezone(source, target):
        return rows
    is_same_frequency = source_frequency == frequency and not axis.frequency
    to_keys = to_period_keys if is_same_frequency else to_period_numbers
    rows, mask = search_dates(to_keys(source.dates, frequency), to_keys(target.dates, frequency))
    return np.where(mask & (FREQUENCIES[source_frequency] <= FREQUENCIES[frequency]), rows, length)


def _score_alignment(pair: AlignedPair) -> float:
    left, right, _ = pair.drop_missing()
    return abs(compute_correlation(left, right)) * math.sqrt(len(left))


def compute_correlation(left: FloatArray, right: FloatArray) -> float:
    """Return the correlation of two arrays without NaN; 0 if they are too short or constant."""
    if len(left) < MIN_CORRELATED_PERIODS:
        return 0.0
    left, right = left - left.sum() / len(left), right - right.sum() / len(left)
    return float(left @ right) / (math.sqrt(left @ left) * math.sqrt(right @ right) or 1)


def align_series(series: Sequence[Series]) -> list[AlignedGroup]:
    frequencies: dict[int, str] = {}
    groups = defaultdict(list)
    for index, (values, dates, _) in enumerate(series):
        if dates is None:
            groups[f"{len(values):,} undated periods"].append(index)
        else:
            # Trials usually share one array of dates, so its frequency is cached.
            if id(dates) not in frequencies:
                frequencies[id(dates)] = infer_frequency(dates)
            groups[frequencies[id(dates)]].append(index)
    return [
        AlignedGroup(label, members, _build_panel([series[i] for i in members], label))
        for label, members in groups.items()
    ]


def _build_panel(series: list[Series], frequency: str) -> Panel:
    by_dates = {id(member.dates): member for member in reversed(series)}
    distinct = {id(dates): dates for _, dates, _ in series if dates is not None}
    axes = {key: to_period_keys(dates, frequency) for key, dates in distinct.items()}
    if frequency == "second" or frequency.endswith("minute"):
        by_length: dict[int, Series] = {}
        for key in axes:
            reference = by_length.setdefault(len(axes[key]), by_dates[key])
            if _differs_by_timezone(by_dates[key], reference):
                axes[key] = axes[id(reference.dates)]
    union = max(axes.values(), key=len, default=np.arange(len(series[0].values)))
    for axis in axes.values():
        if _locate_axis(axis, union) is None:
            union = np.union1d(union, axis)
            _check_size(len(series), len(union))
    _check_size(len(series), len(union))
    columns = {key: _locate_axis(axis, union) for key, axis in axes.items()}

    def read_rows(part: slice) -> FloatArray:
        block = np.empty((part.stop - part.start, len(union)))
        complete = []
        for row, (values, dates, _) in zip(block, series[part], strict=True):
            if len(values) == len(row):
                complete.append((row, values))
            else:
                row[:] = np.nan
                row[columns[id(dates)]] = values
        # Columns of one table are interleaved in memory, so they are copied in chunks.
        for chunk in iter_slices(len(union), CHUNK_PERIODS):
            for row, values in complete:
                row[chunk] = values[chunk]
        return block

    return Panel(len(series), len(union), read_rows)


def _differs_by_timezone(series: Series, reference: Series) -> bool:
    """Return whether `series` and `reference` are the same bars, in local time and in UTC.

    The timestamps then differ by a zone offset, and the signs of the returns agree significantly.
    """
    offsets = np.asarray(series.dates) - np.asarray(reference.dates)
    if not offsets.any() or np.abs(offsets).max() > MAX_ZONE_OFFSET or (offsets % ZONE_STEP).any():
        return False
    left, right = (np.sign(x - np.median(x)) for x in (series.values, reference.values))
    return bool(abs(left @ right) > MIN_AGREEMENT_Z * np.sqrt(np.abs(left * right).sum()))


def _locate_axis(axis: IntArray, union: IntArray) -> slice | IntArray | None:
    start = int(np.searchsorted(union, axis[0]))
    if np.array_equal(union[start : start + len(axis)], axis):
        return slice(start, start + len(axis))
    rows, is_matched = search_dates(axis, union)
    return rows.astype(np.int32) if is_matched.all() else None


def _check_size(trial_count: int, period_count: int) -> None:
    if trial_count * period_count > MAX_PANEL_CELLS:
        raise OverfitError(
            f"{trial_count:,} trials on {period_count:,} distinct periods exceed the limit of "
            f"{MAX_PANEL_CELLS:,} values; resample them to a common, coarser frequency"
        )
