"""Read the user's arrays, series and frames, and identify their price columns."""

import re
from collections.abc import Container, Hashable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pytest_overfit.inputs.date_parsing import DateError, parse_dates
from pytest_overfit.inputs.panels import (
    find_asset_codes,
    find_dates,
    iter_key_candidates,
    to_dataframe,
)
from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import suggest_choice

CLOSE, OPEN, HIGH, LOW = range(4)
BAR_FIELDS = {"close": CLOSE, "open": OPEN, "high": HIGH, "low": LOW}
# Tokens that denote a price. Without a token of BAR_FIELDS, the column tracks the close.
QUOTE_TOKENS = {"price", "px", "last", "settle", "mid", "bid", "ask", "vwap", "adj", "adjusted"}
NON_PRICE_TOKENS = {"volume", "dividend", "split", "signal", "date", "timestamp"}
# Combined with a price token, these denote a non-price: close_sma, bid_size, open_interest.
DERIVED_TOKENS = {
    *("prev", "previous", "next", "lag", "sma", "ema", "avg", "mean", "std", "rank", "ratio"),
    *("return", "ret", "pct", "change", "diff", "log", "size", "qty", "time", "interest", "to"),
}
_SINGULAR_TOKENS = {*BAR_FIELDS, *QUOTE_TOKENS, *NON_PRICE_TOKENS, "return"}
# The whole names, without separators, of calendars and announced events.
KNOWN_NAMES = {
    *("dividend", "div", "split", "stocksplit", "holiday", "expiry", "session"),
    *("date", "time", "timestamp", "year", "quarter", "month", "week", "weekday", "day"),
    *("dayofweek", "dayofmonth", "hour", "minute"),
}
MAX_INVALID_BAR_RATE = 0.01
MIN_CROSSING_RATE = 0.2

type Label = tuple[Hashable, ...]
type ColumnKey = tuple[int, int]  # (frame index, column index)


class PriceRole(NamedTuple):
    asset: Hashable
    field: int
    qualifier_count: int = 0
    """The column with the lowest count is primary for its field: Close before Adj Close."""


class PriceFrame:
    """One array, series or frame. `labels`, `dtypes` and `values` have a row per numeric column.

    `dates` and `asset_codes` have an entry per data row. Only long format has several asset codes.
    """

    def __init__(self, data: Any, key: Label = ()) -> None:
        self.data, self.key = data, key
        frame = to_dataframe(data)
        self.dates, date_column = find_dates(frame)
        self.asset_codes, asset_column, _ = find_asset_codes(frame, self.dates)
        dtypes = list(frame.dtypes)
        self._numeric_indices = indices = [
            index
            for index, dtype in enumerate(dtypes)
            if dtype.kind in "fiub" and index not in (date_column, asset_column)
        ]
        names = frame.columns[indices]
        self.labels: list[Label] = [key + (n if isinstance(n, tuple) else (n,)) for n in names]
        self.dtypes = [np.dtype(getattr(dtypes[i], "numpy_dtype", dtypes[i])) for i in indices]
        values = frame.iloc[:, indices].to_numpy(float, na_value=np.nan)
        self.values: FloatArray = np.array(values.T, order="C")
        self._is_float_block = len(indices) == len(dtypes) and set(self.dtypes) == {np.dtype(float)}
        if isinstance(data, pd.DataFrame) and not self._is_float_block:
            self._column_arrays = [column.array for _, column in frame.items()]

    def promote_to_float(self, columns: Sequence[int]) -> None:
        """Give integer `columns` a float dtype, since placebo prices are not whole ticks."""
        for column in columns:
            if self.dtypes[column].kind != "f":
                self.dtypes[column] = np.dtype(float)

    def copy_with_values(self, values: FloatArray) -> Any:
        """Return a new object of the input's type, with `values` in its numeric columns."""
        data = self.data
        if not self.labels:
            return deepcopy(data)
        if isinstance(data, pd.DataFrame):
            return self._build_dataframe(values)
        if isinstance(data, pd.Series):
            return pd.Series(values[0], data.index, self.dtypes[0], data.name, copy=False)
        columns = zip(self._numeric_indices, values, strict=True)
        if hasattr(data, "with_columns"):
            return data.with_columns([_to_polars(data.to_series(i), x) for i, x in columns])
        if hasattr(data, "to_pandas"):
            return _to_polars(data, values[0])
        if names := getattr(getattr(data, "dtype", None), "names", None):
            records = data.copy()
            for index, column in columns:
                records[names[index]] = column
            return records
        array = np.ascontiguousarray(values.T, np.result_type(*set(self.dtypes)))
        if isinstance(data, np.ndarray):
            return array.reshape(data.shape)
        return type(data)((array if np.ndim(data[0]) else array[:, 0]).tolist())

    def _build_dataframe(self, values: FloatArray) -> Any:
        if self._is_float_block:
            return pd.DataFrame(values.T, self.data.index, self.data.columns, copy=False)
        columns = dict(enumerate(self._column_arrays))
        for index, column, dtype in zip(self._numeric_indices, values, self.dtypes, strict=True):
            can_cast = dtype.kind == "f" or not np.isnan(column).any()
            columns[index] = column.astype(dtype, copy=False) if can_cast else column
        frame = pd.DataFrame(columns, self.data.index)
        frame.columns = self.data.columns
        return frame


def read_numeric_rows(value: Any) -> tuple[FloatArray, IntArray | None]:
    """Return the numbers in a scalar, array, series or frame as a matrix, and its rows' dates."""
    if not (hasattr(value, "iloc") or hasattr(value, "to_pandas")):
        if isinstance(value, list | pd.Index):
            value = [hash(item) if isinstance(item, str) else item for item in value]
        array = np.atleast_1d(np.asarray(value, float))
        return array.reshape(len(array), array.size // max(len(array), 1)), None
    frame = to_dataframe(value).infer_objects()
    keys = iter_key_candidates(frame, [i for i, d in enumerate(frame.dtypes) if d.kind == "M"])
    dated = (k for k, _ in keys if k.dtype.kind == "M" or isinstance(k.dtype, pd.PeriodDtype))
    numeric = frame.iloc[:, [dtype.kind in "fiub" for dtype in frame.dtypes]]
    values, dates = numeric.to_numpy(float, na_value=np.nan), None
    with suppress(StopIteration, DateError):
        dates = parse_dates(next(dated), has_date_name=True)
    return values, dates


def drop_rows(data: Any, is_dropped: BoolArray) -> Any:
    return data.filter(~is_dropped) if hasattr(data, "to_pandas") else data[~is_dropped]


def is_tabular(data: Any) -> bool:
    is_polars = all(hasattr(data, name) for name in ("to_pandas", "null_count", "clone"))
    return is_polars or isinstance(data, np.ndarray | list | tuple | pd.Series | pd.DataFrame)


def is_unmodified(original: Any, copy: Any) -> bool:
    """Return whether `copy` still equals `original`, ignoring added columns and keys."""
    if isinstance(original, Mapping):
        return all(key in copy and is_unmodified(original[key], copy[key]) for key in original)
    if not is_tabular(original):
        return True
    before, after = to_dataframe(original), to_dataframe(copy)
    return bool(before.equals(after.loc[:, after.columns.isin(before.columns)]))


def _to_polars(template: Any, values: FloatArray) -> Any:
    series = type(template)(template.name, values, nan_to_null=template.has_nulls())
    can_cast = template.dtype.is_float() or not (values > np.floor(values)).any()
    return series.cast(template.dtype) if can_cast else series


def tokenize_label(label: Label) -> list[str]:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", " ".join(map(str, label))).lower()
    tokens = re.findall(r"[^\W_]+", text.replace("adjclose", "adj close"))
    return [t[:-1] if t.endswith("s") and t[:-1] in _SINGULAR_TOKENS else t for t in tokens]


def is_known(label: Label) -> bool:
    """Return whether `label` names a calendar or an announced event. A word in it is not enough."""
    return any("".join(tokenize_label((part,))) in KNOWN_NAMES for part in label)


def list_labels(frames: Sequence[PriceFrame]) -> dict[ColumnKey, Label]:
    return {(i, j): label for i, frame in enumerate(frames) for j, label in enumerate(frame.labels)}


def infer_price_roles(
    frames: Sequence[PriceFrame],
    columns: Sequence[Hashable] | None,
    excluded: Container[ColumnKey],
    *,
    are_returns: bool,
) -> dict[ColumnKey, PriceRole]:
    """Return the asset and bar field of each price column, restricted to `columns` if set."""
    labels = {
        key: label
        for key, label in list_labels(frames).items()
        if frames[key[0]].dtypes[key[1]].kind != "b" and key not in excluded
    }
    if columns is not None:
        labels = select_columns(labels, columns, "columns")
    tokens = {key: tokenize_label(label) for key, label in labels.items()}
    if columns is None and len(tokens) > 1:
        tokens = {key: tokens[key] for key in tokens if NON_PRICE_TOKENS.isdisjoint(tokens[key])}
    defaults = {key: PriceRole(key, CLOSE) for key in tokens}
    if are_returns:
        roles = {key: defaults[key] for key in tokens if {"return", "ret"} & {*tokens[key]}}
    else:
        roles = _infer_from_names(tokens) or _infer_from_values(frames, list(tokens))
    return defaults | roles if columns else roles or defaults


def select_columns(
    labels: dict[ColumnKey, Label], columns: Sequence[Hashable], keyword: str
) -> dict[ColumnKey, Label]:
    """Filter `labels` by `columns`, whose items may be a label, one level of it or a dict key."""
    valid_names = {name for label in labels.values() for name in (label, *label)}
    for name in columns:
        if name not in valid_names:
            hint = suggest_choice(
                str(name), {str(part) for label in labels.values() for part in label}
            )
            raise OverfitError(f"{keyword}= names {name!r}, which is not a numeric column; {hint}")
    names = set(columns)
    return {key: label for key, label in labels.items() if names & {label, *label}}


def _infer_from_names(column_tokens: dict[ColumnKey, list[str]]) -> dict[ColumnKey, PriceRole]:
    vocabulary = {token for tokens in column_tokens.values() for token in tokens}
    # Some of these tokens are also tickers, so they denote fields only in pairs.
    if not any(vocabulary >= s for s in ({"close"}, {"price"}, {"bid", "ask"}, {"high", "low"})):
        return {}
    tickers = {t for ts in column_tokens.values() if "close" in ts for t in ts} - {"close"}
    roles = {}
    for key, tokens in column_tokens.items():
        # In ("LOW", "High"), the ticker is the token that also has a close column.
        fields = sorted((t for t in tokens if t in BAR_FIELDS), key=lambda t: t in tickers)
        quote_count = sum(token in QUOTE_TOKENS for token in tokens)
        if (fields or quote_count) and DERIVED_TOKENS.isdisjoint(tokens):
            asset = [token for token in tokens if token not in QUOTE_TOKENS]
            if fields:
                asset.remove(fields[0])
            field = BAR_FIELDS[fields[0]] if fields else CLOSE
            roles[key] = PriceRole(tuple(asset), field, quote_count + (not fields))
    assets_with_close = {role.asset for role in roles.values() if role.field == CLOSE}
    return {key: role for key, role in roles.items() if role.asset in assets_with_close}


def _infer_from_values(
    frames: Sequence[PriceFrame], keys: list[ColumnKey]
) -> dict[ColumnKey, PriceRole]:
    """Detect unlabelled OHLC bars: columns 1 and 2 bound columns 0 and 3, which often cross."""
    roles = {}
    for index, frame in enumerate(frames):
        columns = [column for frame_index, column in keys if frame_index == index][:4]
        if len(columns) == 4:
            open_, high, low, close = frame.values[columns]
            invalid = (high < np.maximum(open_, close)) | (low > np.minimum(open_, close))
            crossing_rate = np.diff(open_ < close).mean()
            if invalid.mean() < MAX_INVALID_BAR_RATE and crossing_rate > MIN_CROSSING_RATE:
                for column, field in zip(columns, (OPEN, HIGH, LOW, CLOSE), strict=True):
                    roles[index, column] = PriceRole(index, field)
    return roles
