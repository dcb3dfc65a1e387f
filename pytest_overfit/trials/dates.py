"""Dates as integers: nanoseconds since 1970, UTC."""

import numpy as np
from numpy.typing import NDArray

from pytest_overfit.stats.arrays import BoolArray, IntArray

MINUTE = 60 * 10**9
DAY = 1440 * MINUTE
YEAR = 365.25 * DAY
MAX_MIDNIGHT_OFFSET = 9 * 60 * MINUTE  # Tokyo's. Earlier timestamps are Sunday closes.
ZONE_STEP = 15 * MINUTE
DEFAULT_PERIODS_PER_YEAR = 252.0
SATURDAY = 5
FREQUENCIES = {
    "second": MINUTE / 60,
    **{f"{n}-minute": n * MINUTE for n in (1, 2, 5, 15, 30, 60, 240)},
    "daily": DAY,
    "weekly": 7 * DAY,
    "monthly": YEAR / 12,
    "quarterly": YEAR / 4,
    "annual": YEAR,
}
_MONTHS_PER_PERIOD = {"monthly": 1, "quarterly": 3, "annual": 12}
_SPACINGS = np.array(list(FREQUENCIES.values()))
_BOUNDARIES = np.sqrt(_SPACINGS[1:] * _SPACINGS[:-1])


def format_date(nanoseconds: int) -> str:
    dtype = "M8[s]" if nanoseconds % DAY else "M8[D]"
    return str(np.datetime64(int(nanoseconds), "ns").astype(dtype))


def format_period(dates: IntArray | None, row: int) -> str:
    return f"row {row}" if dates is None else format_date(dates[row])


def infer_frequency(dates: IntArray) -> str:
    """Return the frequency nearest a low quantile of the gaps, which ignores weekends."""
    gaps = np.sort(np.diff(dates[:256]))
    spacing = gaps[len(gaps) // 10] if len(gaps) else DAY
    return list(FREQUENCIES)[np.searchsorted(_BOUNDARIES, spacing)]


def infer_periods_per_year(
    dates: IntArray | None, default: float = DEFAULT_PERIODS_PER_YEAR
) -> float:
    """Return the observations per elapsed year; `default` with fewer than two dates."""
    if dates is None or len(dates) < 2:
        return default
    return (len(dates) - 1) * YEAR / (int(dates[-1]) - int(dates[0]))


def search_dates(dates: IntArray, sorted_dates: IntArray) -> tuple[NDArray[np.intp], BoolArray]:
    """Return the insertion row of each date in `sorted_dates`, and a mask of exact matches."""
    rows = np.minimum(np.searchsorted(sorted_dates, dates), len(sorted_dates) - 1)
    return rows, sorted_dates[rows] == dates


def to_period_keys(dates: IntArray, frequency: str) -> IntArray:
    """Return alignment keys: period numbers for weekly or coarser bars, if unique, else `dates`."""
    if frequency != "weekly" and frequency not in _MONTHS_PER_PERIOD:
        return dates
    periods = to_period_numbers(dates, frequency)
    return periods if np.diff(periods).all() else dates


def to_period_numbers(dates: IntArray, frequency: str) -> IntArray:
    """Return the number of the period of `frequency` that contains each date."""
    if frequency == "weekly":
        return count_days_since_monday(dates) // 7
    if frequency in _MONTHS_PER_PERIOD:
        months = dates.view("M8[ns]").astype("M8[M]").view(np.int64)
        return np.asarray(months // _MONTHS_PER_PERIOD[frequency])
    return dates // int(FREQUENCIES[frequency])


def normalize_dates(dates: IntArray) -> IntArray:
    """Return `dates` without the time of day, if the bars are daily or coarser."""
    days = dates // DAY
    if len(dates) < 2 or (days * DAY == dates).all() or np.diff(dates).min() <= DAY // 2:
        return dates
    if _are_eastern_midnights(dates):
        days = -(-dates // DAY)
    return np.asarray(days * DAY) if np.diff(days).all() else dates


def _are_eastern_midnights(dates: IntArray) -> bool:
    """Return whether `dates` are weekday midnights east of UTC, so late on Sunday to Thursday.

    Other frequencies and seven-day weeks cannot be detected in this way.
    """
    offsets = -dates % DAY
    is_zone_offset = offsets.max() <= MAX_MIDNIGHT_OFFSET and not (offsets % ZONE_STEP).any()
    if not is_zone_offset or infer_frequency(dates) != "daily":
        return False
    weekdays = count_days_since_monday(np.array([dates, dates + offsets])) % 7
    before, after = (weekdays >= SATURDAY).sum(axis=1)
    return bool(before > 2 * after)  # Not zero: exchanges hold occasional weekend sessions.


def count_days_since_monday(dates: IntArray) -> IntArray:
    return np.asarray(dates // DAY + 3)  # 1970 began on a Thursday.
