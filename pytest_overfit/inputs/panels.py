"""Data by date and asset, wide or long, from pandas, Polars, arrays or a dict of those."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pytest_overfit.inputs.date_parsing import DateError, parse_dates
from pytest_overfit.inputs.table import DATE_NAME
from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.trials.dates import DAY, format_date
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_truncated_list

# The names that mark the columns to read among others, in order of preference.
FIELD_NAMES = {
    "prices": ("adj(?:usted)?[ _]?close", "close", "prices?"),
    "weights": ("weights?",),
    "asset_returns": ("returns?", "ret"),
}


class AssetPanel(NamedTuple):
    values: FloatArray
    """Periods by assets, in date order."""
    dates: IntArray | None
    assets: list[str] | None
    """None if the columns have no names."""
    is_series: bool = False
    """Whether it was one series, whose name need not be an asset's."""
    row_index: Any = None
    """The index of undated pandas data."""
    was_unsorted: bool = False


def to_dataframe(data: Any) -> Any:
    if hasattr(data, "to_pandas"):
        return pd.DataFrame(data.to_pandas())
    if not hasattr(data, "iloc") and np.ndim(data) not in (1, 2):
        raise OverfitError(f"expected periods by assets, got {np.ndim(data)} dimensions")
    return pd.DataFrame(data, copy=False)


def iter_key_candidates(frame: Any, columns: list[int]) -> Iterator[tuple[Any, int | None]]:
    """Yield (values, None) for each index level, then (values, column index) for `columns`."""
    yield from ((frame.index.get_level_values(i), None) for i in range(frame.index.nlevels))
    yield from ((frame.iloc[:, column], column) for column in columns)


def find_dates(
    frame: Any, noun: str = "prices", *, at_period_end: bool = False
) -> tuple[IntArray | None, int | None]:
    """Return the row dates, and the index of their column if they come from a column."""
    columns = [
        index
        for index, dtype in enumerate(frame.dtypes.tolist())
        if dtype.kind in "MO"
        or (dtype.kind in "iu" and DATE_NAME.fullmatch(str(frame.columns[index])))
    ]
    for values, column in iter_key_candidates(frame, columns):
        try:
            dates = parse_dates(values, has_date_name=bool(DATE_NAME.fullmatch(str(values.name))))
        except DateError as error:
            raise OverfitError(f"the {noun} at position {error.row}: {error}") from None
        if dates is not None:
            return _move_to_period_end(dates, values) if at_period_end else dates, column
    return None, None


def _move_to_period_end(dates: IntArray, labels: Any) -> IntArray:
    """Date a label without a day, such as 2010-01, 2010Q1 or 2010, by its last day."""
    text = str(next(iter(labels[:1]), ""))  # Iterating an index converts all of it.
    has_day = len(re.findall(r"\d+|[A-Za-z]{3,}", text)) > 2 or re.search(r"\d{7}", text)
    if has_day or ((months := dates.view("M8[ns]").astype("M8[M]")) != dates.view("M8[ns]")).any():
        return dates
    month_count = 12 if len(text) == 4 else 3 if "Q" in text.upper() else 1
    return np.asarray(
        (months + np.timedelta64(month_count, "M")).astype("M8[ns]").view(np.int64) - DAY
    )


def find_asset_codes(
    frame: Any, dates: IntArray | None, noun: str = "prices", *, is_long: bool = False
) -> tuple[IntArray, int | None, list[Any] | None]:
    """Factorize the first index level or column that forms a unique key together with `dates`.

    Return the codes, the index of the column, and the assets; None unless the frame is long.
    """
    if dates is None or (not is_long and pd.Index(dates).is_unique):
        return np.zeros(len(frame), int), None, None
    periods, calendar = pd.factorize(dates)
    columns = [i for kinds in ("O", "iu") for i, d in enumerate(frame.dtypes) if d.kind in kinds]
    for values, column in iter_key_candidates(frame, columns):
        codes, assets = pd.factorize(values, use_na_sentinel=False)
        is_key = 2 * len(assets) <= len(frame) or (is_long and values.dtype.kind == "O")
        is_key = is_key and not np.array_equal(codes, periods)
        if is_key and pd.Index(codes * len(calendar) + periods).is_unique:
            return codes, column, list(assets)
    if len(calendar) == len(dates):
        return np.zeros(len(frame), int), None, None
    duplicate = format_date(dates[pd.Index(dates).duplicated()][0])
    raise OverfitError(f"the {noun} repeat {duplicate}, and no column identifies each row's asset")


def read_panel(
    data: Any, noun: str, columns: Sequence[Hashable] | None = None, names: Sequence[str] = ()
) -> AssetPanel:
    """Read `data`, which a key of `FIELD_NAMES` names.

    `columns` restricts the labels to read. A label in `names` is an asset, and never a field.
    """
    if isinstance(data, Mapping):
        data = _join_assets(data, noun)
    frame = to_dataframe(data)
    if np.dtype(object) in set(frame.dtypes.tolist()):
        frame = frame.apply(_convert_numbers)
    dates, date_column = find_dates(frame, noun, at_period_end=True)
    kinds = [dtype.kind for dtype in frame.dtypes.tolist()]
    has_key = frame.index.nlevels > 1 or any(
        kind == "O" and index != date_column for index, kind in enumerate(kinds)
    )
    codes, asset_column, assets = find_asset_codes(frame, dates, noun, is_long=has_key)
    labels = dict(enumerate(frame.columns.tolist()))
    indices = [
        i for i, kind in enumerate(kinds) if kind in "fiub" and i not in (date_column, asset_column)
    ]
    if columns:
        indices = [i for i in indices if {labels[i], *_to_tuple(labels[i])} & {*columns}] or indices
    is_flat = frame.columns.nlevels == 1
    texts = {i: str(labels[i]) if is_flat else " ".join(map(str, labels[i])) for i in indices}
    has_assets = noun == "weights" or (names and set(names).issubset(texts.values()))
    if assets is not None or not (is_flat and has_assets):
        texts = _select_field(texts, noun)
    if not (texts and len(frame)):
        raise OverfitError(f"the {noun} hold no numbers")
    selected = frame if len(texts) == len(kinds) else frame.iloc[:, list(texts)]
    values = np.asarray(selected.astype(float))
    if assets is not None and dates is not None:
        if len(texts) > 1:
            listing = format_truncated_list(list(texts.values()))
            raise OverfitError(
                f"the {noun} have a row for each asset, and columns {listing}; keep one"
            )
        dates, rows = np.unique(dates, return_inverse=True)
        wide = np.full((len(dates), len(assets)), np.nan)
        wide[rows, codes] = values[:, 0]
        return AssetPanel(wide, dates, list(map(str, assets)))
    has_names = not frame.columns.equals(pd.RangeIndex(len(kinds)))
    panel = AssetPanel(
        values, dates, list(texts.values()) if has_names else None, not hasattr(data, "columns")
    )
    if dates is None:
        return panel._replace(row_index=frame.index if hasattr(data, "iloc") else None)
    if (dates[1:] < dates[:-1]).any():
        return panel._replace(
            values=values[np.argsort(dates)], dates=np.sort(dates), was_unsorted=True
        )
    return panel


def _to_tuple(label: Hashable) -> tuple[Hashable, ...]:
    return label if isinstance(label, tuple) else (label,)


def _convert_numbers(column: Any) -> Any:
    """Convert a column of number objects, such as shifted flags or decimals, to floats."""
    is_numeric = column.dtype == object and all(
        isinstance(x, Number) for x in column.dropna().head(100)
    )
    return column.astype(float) if is_numeric else column


def _join_assets(data: Mapping[Any, Any], noun: str) -> Any:
    """Join a dict of assets into a wide frame."""
    if not all(hasattr(part, "iloc") or hasattr(part, "to_pandas") for part in data.values()):
        if not all(map(np.ndim, data.values())):
            raise OverfitError(f"the {noun} need a value for each date and asset, got one number")
        return pd.DataFrame(data)
    parts = {name: read_panel(part, noun) for name, part in data.items()}
    if any(part.values.shape[1] > 1 for part in parts.values()):  # The keys name fields.
        return pd.concat(
            {name: to_dataframe(part) for name, part in data.items()}, axis=1, sort=True
        )
    return pd.DataFrame(
        {
            name: pd.Series(values[:, 0], None if dates is None else pd.DatetimeIndex(dates))
            for name, (values, dates, *_) in parts.items()
        }
    )


def _select_field(texts: dict[int, str], noun: str) -> dict[int, str]:
    """Return the asset of each column of the preferred field; of all if no field is named."""
    everything = "\n".join(texts.values()).lower()
    for field in FIELD_NAMES[noun]:
        pattern = re.compile(rf"(?:^|[ _.])(?:{field})(?:$|[ _.])", re.IGNORECASE | re.MULTILINE)
        if re.search(field, everything) and pattern.search(everything):
            parts = {index: pattern.subn("", text, count=1) for index, text in texts.items()}
            names = {index: name for index, (name, count) in parts.items() if count}
            # Beside "close", a column such as "prev_close" is no asset.
            return {index: name for index, name in names.items() if not name} or names
    return texts
