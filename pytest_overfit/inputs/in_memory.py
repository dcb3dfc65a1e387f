"""Loading lists, arrays, dicts, and pandas or Polars objects as raw tables."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from pytest_overfit.inputs.column_names import are_row_names, suggests_roles
from pytest_overfit.inputs.date_parsing import DateError, parse_dates
from pytest_overfit.inputs.options import FileOptions
from pytest_overfit.inputs.table import DATE_NAME, Column, RawTable, deduplicate_names
from pytest_overfit.stats.arrays import IntArray
from pytest_overfit.trials.params import sanitize_params, to_text
from pytest_overfit.utils.errors import OverfitError

IN_MEMORY_SOURCE = "the table"
NUMERIC_KINDS = "fiu"


def load_table(data: Any, name: str, options: FileOptions) -> list[RawTable]:
    """Return the tables in `data`. `name` names a single series."""
    # On a pandas instance, a missing attribute would be looked up among the labels.
    data = data.to_pandas() if hasattr(type(data), "to_pandas") else data
    if isinstance(data, Mapping):
        return _load_mapping(data, options)
    if hasattr(data, "iloc"):
        return [load_pandas(data, name)]
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float), np.nan)
    if not hasattr(data, "__len__") or isinstance(data, str | bytes | set):
        raise OverfitError(
            f"{Column(name, {})}: expected a list, array or table, got {type(data).__name__}"
        )
    if isinstance(data, list | tuple) and data and getattr(data[0], "shape", None):
        if isinstance(data[0], np.ndarray):
            raise OverfitError(
                "a list of arrays could be periods or trials; pass a dict of trials, "
                "or np.column_stack(trials)"
            )
        return _load_mapping(dict(enumerate(data)), options)
    try:
        array = np.asarray(data)
    except ValueError:
        raise OverfitError(
            "the rows differ in length; pass trials of different lengths as a dict"
        ) from None
    if array.ndim not in (1, 2):
        raise OverfitError(f"expected periods by trials, got {array.ndim} dimensions")
    if array.dtype.kind not in NUMERIC_KINDS:
        import pandas as pd

        # One string in a list would turn the numbers around it into text.
        cells = data if isinstance(data, np.ndarray) else np.array(data, object)
        return [load_pandas((pd.Series if array.ndim == 1 else pd.DataFrame)(cells), name)]
    numbers = array[:, None] if array.ndim == 1 else array
    names = [name] if array.ndim == 1 else map(str, range(array.shape[1]))
    return [RawTable(IN_MEMORY_SOURCE, [Column(n, {}) for n in names], numbers, has_header=False)]


def _load_mapping(data: Mapping[Any, Any], options: FileOptions) -> list[RawTable]:
    """Return one table if the keys or `options` link the values, and otherwise one for each."""
    import pandas as pd

    if data and not hasattr(next(iter(data.values())), "__len__"):
        return [load_pandas(pd.Series(data), "")]
    has_dates = any(
        np.ndim(value) == 1 and _parse_index(pd.Index(value, name=key), "") is not None
        for index, (key, value) in enumerate(data.items())
        if not index or DATE_NAME.fullmatch(str(key))
    )
    keys = [key for key in data if isinstance(key, str)]
    is_linked = has_dates or options.selects_columns
    if is_linked or (not options.columns and suggests_roles(keys, is_dict=True)):
        try:
            frame = pd.DataFrame(dict(data))
        except (ValueError, TypeError) as error:
            raise OverfitError(
                f"the series must form one table, since options or their keys link them: {error}"
            ) from None
        return [load_pandas(frame, "")]
    tables = []
    for key, value in data.items():
        for table in load_table(value, to_text(key), options):
            columns = [
                c._replace(name=to_text(f"{key}[{c.name}]" if len(table.columns) > 1 else key))
                for c in table.columns
            ]
            tables.append(replace(table, columns=columns))
    return tables


def load_pandas(data: Any, name: str) -> RawTable:
    """Return a series or a data frame as a table. An index of labels becomes its first columns."""
    import pandas as pd

    index, is_frame = data.index, data.ndim == 2
    if is_frame and data.columns.dtype.kind == "M":
        raise OverfitError("the table has its dates along the columns; transpose it")
    dates = _parse_index(index, name)
    columns = _parse_columns(data.columns) if is_frame else [Column(name, {})]
    dtypes = set(data.dtypes) if is_frame else {data.dtype}
    has_labels = dates is None and index.dtype.kind not in "fium" and len(index) > 0
    if has_labels and not is_frame and index.nlevels == 1:  # A series is one trial, or a summary.
        has_labels = are_row_names(list(map(str, index)), len(index))
    if not has_labels and all(isinstance(t, np.dtype) and t.kind in NUMERIC_KINDS for t in dtypes):
        numbers = data.to_numpy().reshape(len(data), len(columns))
        return RawTable(IN_MEMORY_SOURCE, columns, numbers, dates=dates, has_header=is_frame)
    cells = [series for _, series in pd.DataFrame(data).reset_index(drop=True).items()]
    # Beside a column of text or dates, the index may be one of several columns of dates.
    if has_labels or (dates is not None and is_frame and any(t.kind in "OM" for t in dtypes)):
        cells[:0] = [pd.Series(index.get_level_values(i)) for i in range(index.nlevels)]
        columns[:0] = [Column(str(level or ""), {}) for level in index.names]
    numbers, texts = np.empty((len(data), len(columns)), order="F"), {}
    for column, series in enumerate(cells):
        if series.dtype.kind in NUMERIC_KINDS:
            numbers[:, column] = series.to_numpy(float, na_value=np.nan)
            continue
        objects = series.tolist() if series.dtype.kind == "O" else [None]
        numbers[:, column] = [cell if _is_number(cell) else np.nan for cell in objects]
        if (series.notna() & np.isnan(numbers[:, column])).any():
            texts[column] = series
    has_header = len(columns) > 1
    return RawTable(IN_MEMORY_SOURCE, columns, numbers, texts, dates=dates, has_header=has_header)


def _is_number(cell: object) -> bool:
    return isinstance(cell, Real | Decimal) and not isinstance(cell, bool)


def _parse_index(index: Any, name: str) -> IntArray | None:
    try:
        return parse_dates(index, has_date_name=bool(DATE_NAME.fullmatch(str(index.names[0]))))
    except DateError as error:
        message = f"{Column(name, {})} at position {error.row}: {error}"
        raise OverfitError(message, error.option) from None


def _parse_columns(labels: Any) -> list[Column]:
    """Return a column per label. Named index levels, as in vectorbt, become parameters."""
    if labels.nlevels == 1 and (labels.name is None or labels.dtype.kind in "OU"):
        return [Column(to_text(label), {}) for label in labels]
    names = deduplicate_names([str(level or f"level_{i}") for i, level in enumerate(labels.names)])
    rows = labels if labels.nlevels > 1 else zip(labels)
    return [Column("", sanitize_params(dict(zip(names, row, strict=True)))) for row in rows]
