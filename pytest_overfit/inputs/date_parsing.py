"""Parsing dates to nanoseconds since 1970, UTC."""

import re
from datetime import date
from typing import Any, Literal

import numpy as np

from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.utils.errors import OverfitError

DateOrder = Literal["dmy", "mdy", "ymd"]

MONTH_NAME = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sept?(?:ember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_DAY_OR_MONTH_FIRST = re.compile(r"(\d{1,2})[/.\- ]+(\d{1,2})[/.\- ]+(\d{4}|\d\d)(?!\d)(.*)")
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_ISO_DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d{8})([T ][\d:.]+ ?(Z|[+-][\d:]+)?)?")
_TIME_OF_DAY = re.compile(
    r"(?i)(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?) ?(?:([ap])\.?m\.?)? ?(?:UTC|GMT|Z)?([+-][\d:]+)?$"
)
DATE_PATTERN = (
    rf"\d{{1,4}}[/.\-] ?\d{{1,2}}[/.\-] ?\d{{1,4}}\b.*|\d{{4}}-\d\d-\d\dT.*|\d{{8}}[T ]\d\d.*"
    rf"|\d{{4}}[-/m]\d\d?|\d\d?[-/]\d{{4}}|\d{{4}}[- ]?q[1-4]"
    rf"|(?:\w{{3,9}},? )?(?:\d{{1,4}}\w{{0,2}}[ ./\-]*)?{MONTH_NAME}(?:[ ./\-,']+\d|\d\d).*"
    rf"|\d{{4}}[- ]{MONTH_NAME}"
)
_COMPACT_FORMATS = {6: "%Y%m", 8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_UNIX_UNITS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_NANOSECONDS_PER_TICK, MAX_TICKS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}, 2**63 - 1
MIN_YEAR, MAX_YEAR = 1800, 2200
MIN_BARE_YEAR, MIN_TIMESTAMP_YEAR, MIN_YYYYMM = 1701, 1678, 160001
MIN_EXCEL_SERIAL, MAX_EXCEL_SERIAL = 7000, 80_000
MIN_UNIX_SECONDS, MAX_UNIX_SECONDS = 1e8, 5e9
# The share of numbers that must parse as dates, with and without a date-like column name.
MIN_NAMED_SHARE, MIN_UNNAMED_SHARE = 0.5, 0.9
MIN_CALENDAR_ROWS = 12


class DateError(OverfitError):
    """A date that cannot be read. `row` counts from 0."""

    def __init__(self, problem: str, row: int, option: str | None = None) -> None:
        super().__init__(problem, option)
        self.row = row


def is_date_like(text: str) -> bool:
    return bool(re.fullmatch(DATE_PATTERN, text.strip(), re.IGNORECASE))


def parse_dates(
    column: Any, order: DateOrder | None = None, *, has_date_name: bool = False
) -> IntArray | None:
    """Return the dates in a pandas index or column, or None if it holds something else.

    With `has_date_name`, years and serial numbers count as dates.
    """
    import pandas as pd

    if isinstance(column, pd.DatetimeIndex):
        return _to_nanoseconds(column)
    if isinstance(column, pd.MultiIndex):
        if column.nlevels > 1:
            return None
        column = column.get_level_values(0)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = pd.Index(np.asarray(column, object).tolist())
    if isinstance(column.dtype, pd.PeriodDtype):
        return _to_nanoseconds(pd.PeriodIndex(column).to_timestamp(how="end").floor("s"))
    if column.dtype.kind == "M":
        return _to_nanoseconds(pd.DatetimeIndex(column))
    if isinstance(column, pd.RangeIndex) and not MIN_YEAR <= column.start <= MAX_YEAR:
        return None
    if column.dtype.kind in "iuf":
        return _parse_numbers(column.to_numpy(float, na_value=np.nan), has_date_name)
    # Text has many dtypes, including Arrow's, so inspect the cells instead.
    column = pd.Series(column.array)
    non_null = column.dropna()
    if not len(non_null):
        return None
    samples = [*non_null.iloc[:3], non_null.iloc[-1]]
    if isinstance(samples[0], date | np.datetime64):
        zone = getattr(samples[0], "tzinfo", None)
        timestamps = pd.DatetimeIndex(
            pd.to_datetime(column.astype(object), errors="coerce", utc=True)
        )
        return _to_nanoseconds(timestamps.tz_convert(zone), column)
    if isinstance(samples[0], str) and samples[0].isdigit():
        numbers = pd.to_numeric(column.astype(object), errors="coerce")
        return _parse_numbers(np.asarray(numbers, float), has_date_name)
    # If only the first cell is invalid, parse anyway, so that it raises a DateError.
    is_date = [isinstance(cell, str) and is_date_like(cell) for cell in samples]
    if not (is_date[0] or (len(non_null) > 3 and all(is_date[1:]))):
        return None
    codes, distinct = column.astype("string").factorize(use_na_sentinel=False)
    try:
        return np.asarray(_parse_strings(pd.Series(distinct).str.strip(), order)[codes])
    except DateError as error:
        raise DateError(str(error), int(np.argmax(codes == error.row)), error.option) from None


def _parse_numbers(numbers: FloatArray, is_date: bool) -> IntArray | None:
    import pandas as pd

    first = numbers[0] if len(numbers) else np.nan
    is_date = is_date or are_years(numbers) or _has_calendar_steps(numbers)
    is_candidate = is_date or (first >= MIN_YYYYMM and not (numbers % 1 > 0).any())
    if not (is_candidate and np.isfinite(first)):
        return None
    digits = len(str(int(first)))
    pattern = "%Y" if digits == 4 and first >= MIN_BARE_YEAR else _COMPACT_FORMATS.get(digits)
    if pattern and first % 1 == 0:
        text = pd.Series(numbers).map("{:.0f}".format)
        stamps = pd.DatetimeIndex(pd.to_datetime(text, format=pattern, errors="coerce"))
        valid = stamps.year.isin(range(MIN_TIMESTAMP_YEAR, MAX_YEAR)) & (text.str.len() == digits)
        if valid.mean() > (MIN_NAMED_SHARE if is_date else MIN_UNNAMED_SHARE):
            return _to_nanoseconds(stamps.where(valid), text)
    if not is_date:
        return None
    low, high = np.nanmin(numbers), np.nanmax(numbers)
    if low > MIN_EXCEL_SERIAL and high < MAX_EXCEL_SERIAL:
        days = pd.to_datetime(numbers, unit="D", origin="1899-12-30")
        return _to_nanoseconds(days.round("s"))
    for unit, scale in _UNIX_UNITS.items():
        if low > MIN_UNIX_SECONDS * scale and high < MAX_UNIX_SECONDS * scale:
            return _to_nanoseconds(pd.to_datetime(numbers, unit=unit))
    return None


def are_years(numbers: FloatArray, min_count: int = 5) -> bool:
    """Return whether `numbers` are consecutive past years, in any order and with any repeats."""
    if not len(numbers) or not MIN_YEAR <= numbers[0] <= date.today().year + 1 or numbers[0] % 1:
        return False
    years = np.unique(numbers)
    in_range = years[0] >= MIN_YEAR and years[-1] <= date.today().year + 1
    return bool(in_range and len(years) >= min_count and (np.diff(years) == 1).all())


def _has_calendar_steps(numbers: FloatArray) -> bool:
    """Return whether `numbers` are monotonic integers with few distinct steps, not all 1."""
    if len(numbers) < MIN_CALENDAR_ROWS or (numbers[:MIN_CALENDAR_ROWS] % 1 != 0).any():
        return False
    steps = np.diff(numbers) * np.sign(numbers[1] - numbers[0])
    return bool((steps > 0).all() and steps.max() > 1 and 3 * len(np.unique(steps)) < len(steps))


def _parse_strings(text: Any, order: DateOrder | None) -> IntArray:
    import pandas as pd

    iso = text
    if not _ISO_DATE.fullmatch(first := text.dropna().iloc[0]):
        if not order and _DAY_OR_MONTH_FIRST.fullmatch(first):
            parts = text.str.extract(f"^{_DAY_OR_MONTH_FIRST.pattern}$")
            order = _infer_date_order(text, np.array([parts[i].astype(float) for i in range(3)]))
        iso = text.map(lambda cell: _to_iso(cell, order), na_action="ignore").astype("string")
    # Midnight in some zone is that zone's calendar day, whatever the offset.
    midnight = r"[T ]00:00(?::00(?:\.0+)?)? ?(?:Z|[+-]\d\d:?\d\d)$"
    if re.search(midnight, first) and iso.str.contains(midnight).all():
        iso = iso.str.replace(midnight, "", regex=True)
    stamps = pd.to_datetime(iso, format="ISO8601", errors="coerce", utc=True)
    return _to_nanoseconds(pd.DatetimeIndex(stamps), text)


def _to_iso(text: str, order: DateOrder | None) -> str:
    """Return a date in ISO 8601, or `text` itself if it has none of the accepted formats."""
    day_text, time_text = text, ""
    if time := _TIME_OF_DAY.search(text):
        hour = int(time[1]) % 12 + 12 * (time[3].lower() == "p") if time[3] else int(time[1])
        day_text, time_text = text[: time.start()], f"T{hour:02}{time[2]}{time[4] or ''}"
    numbers = re.findall(r"\d+", day_text)
    month_name = re.search(MONTH_NAME, day_text.lower())
    match numbers:
        case [year] if month_name:
            month, day = MONTHS.index(month_name[0][:3]) + 1, "1"
        case [first, second] if month_name:
            month = MONTHS.index(month_name[0][:3]) + 1
            year, day = (first, second) if len(first) == 4 else (second, first)
        case [year, quarter] if "q" in day_text.lower():
            month, day = 3 * int(quarter) - 2, "1"
        case [first, second] if 4 in (len(first), len(second)):
            (month, year), day = sorted(numbers, key=len), "1"
        case [first, _, _] if field_order := "ymd" if len(first) == 4 else order:
            year, month, day = (numbers[field_order.index(field)] for field in "ymd")
        case _:
            return text
    if len(year) <= 2:  # A backtest lies in the past.
        year = int(year) + (2000 if 2000 + int(year) <= date.today().year + 1 else 1900)
    return f"{year}-{int(month):02}-{int(day):02}{time_text}"


def _infer_date_order(text: Any, fields: FloatArray) -> DateOrder:
    def count_inversions(order: DateOrder) -> float:
        year, month, day = (fields[order.index(field)] for field in "ymd")
        if (month > 12).any() or ((day < 1) | (day > 31)).any():
            return np.inf
        steps = np.diff(year * 10_000 + month * 100 + day)
        return float(min((steps > 0).sum(), (steps < 0).sum()))

    orders: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
    scores = {order: n for order in orders if (n := count_inversions(order)) < np.inf}
    # Row order may identify a two-digit year. It never decides between day and month.
    if "ymd" in scores:
        other_score = min(scores.get("dmy", np.inf), scores.get("mdy", np.inf))
        if scores["ymd"] < other_score:
            return "ymd"
        if scores["ymd"] > other_score:
            del scores["ymd"]
    if len(scores) == 1:
        return next(iter(scores))
    row = 0 if scores else int(np.argmax(fields[1] > 12))
    raise DateError(
        f"cannot tell the day from the month or year in '{text.iloc[row]}'; "
        "write dates as YYYY-MM-DD, or for a file pass --date-order dmy, mdy or ymd",
        row,
        "date_order",
    )


def _to_nanoseconds(stamps: Any, original: Any = None) -> IntArray:
    if stamps.tz is not None:
        local = stamps.tz_localize(None)
        stamps = local if local.is_normalized else stamps.tz_convert(None)
    ticks, scale = stamps.asi8, _NANOSECONDS_PER_TICK[stamps.unit]
    # A missing date is the lowest integer. `hasnans` would take longer than the rest of this.
    limit = MAX_TICKS // scale
    if len(ticks) and (ticks.min() < -limit or ticks.max() > limit):
        if not stamps.hasnans:
            raise DateError("dates must lie between 1678 and 2261", int(np.abs(ticks).argmax()))
        row = int(np.argmax(stamps.isna()))
        cell = None if original is None else np.asarray(original, object)[row]
        is_text = isinstance(cell, str) and cell != "nan"
        raise DateError(f"'{cell}' is not a date" if is_text else "the date is missing", row)
    return np.asarray(ticks * scale)
