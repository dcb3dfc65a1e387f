"""The ledger's Parquet files."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pytest_overfit.ledger.migration import read_params
from pytest_overfit.ledger.records import FORMAT_VERSION
from pytest_overfit.ledger.store import File, MissingFileError, Store
from pytest_overfit.stats.arrays import IntArray
from pytest_overfit.trials.model import Series, TrialMetadata, intern_dates
from pytest_overfit.utils.errors import LedgerError
from pytest_overfit.utils.redaction import conceal_suffix

# Well under GitHub's 100 MB file limit, and small enough to verify in memory.
MAX_FILE_BYTES = 8_000_000
ROW_OVERHEAD_BYTES = 200


class Origin(NamedTuple):
    """The test that recorded a trial, and the configuration it was recorded under."""

    name: str
    params: str
    """JSON."""
    occurrence: int
    test: str
    family: str
    pieces: int
    metadata: TrialMetadata


class Variant(NamedTuple):
    """A trial as it was recorded later: under another name, rescaled, or from revised data."""

    id: str
    """Empty for the trial as it was first stored."""
    origin: Origin
    scale: float = 1.0
    returns_patch: bytes | None = None
    turnover_patch: bytes | None = None


class LazyFile:
    """A verified file whose returns are loaded on demand."""

    def __init__(self, store: Store, name: str, date_cache: dict[bytes, IntArray]) -> None:
        self._store, self._name, self._date_cache = store, name, date_cache

    def read_series(self) -> list[Series | None]:
        try:
            return _decode_series(_read_table(self._store, self._name)[1], self._date_cache)
        except MissingFileError:
            raise LedgerError(
                f"the ledger at {self._store.location} lost a file while it was in use. "
                "If it was being compacted, run this again"
            ) from None

    @cached_property
    def cached_series(self) -> list[Series | None]:
        return self.read_series()


class LazySeries(NamedTuple):
    file: LazyFile
    row_index: int


class Row(NamedTuple):
    """A new trial; or more dates, turnover, an origin, a variant or a replay for a known one."""

    trial: str
    series: Series | LazySeries | None
    origin: Origin | None
    time: str
    commit: str | None
    variant: Variant | None = None
    replay: str | None = None
    """JSON."""
    version_count: int | None = None
    """For a new trial, the number of existing versions of its key that the writer ruled out."""


_TEXT, _BYTES, _INT32 = pa.string(), pa.binary(), pa.int32()
_ORIGIN_COLUMNS = {
    "name": _TEXT,
    "params": _TEXT,
    "slot": _INT32,
    "test": _TEXT,
    "family": _TEXT,
    "pieces": _INT32,
}
_METADATA_COLUMNS = {
    "adaptive": pa.bool_(),
    "benchmark": _TEXT,
    "from_equity": pa.bool_(),
    "cost_paid": pa.float64(),
    "net": pa.bool_(),
    "replayed": pa.bool_(),
    "crashed": pa.bool_(),
    "weights": _TEXT,
}
_VARIANT_COLUMNS = {
    "variant": _TEXT,
    "scale": pa.float64(),
    "returns_patch": _BYTES,
    "turnover_patch": _BYTES,
}
_COLUMNS = {
    "trial": _TEXT,
    "returns": _BYTES,
    "dates": _BYTES,
    "turnover": _BYTES,
    **_ORIGIN_COLUMNS,
    **_METADATA_COLUMNS,
    "time": _TEXT,
    "commit": _TEXT,
    **_VARIANT_COLUMNS,
    "replay": _TEXT,
    "versions_seen": _INT32,
}
# Columns that format 1 lacks, with their defaults. A file omits those that it does not use.
_OPTIONAL_COLUMNS: dict[str, Any] = {
    **dict.fromkeys(["turnover", *_VARIANT_COLUMNS, "replay", "versions_seen"]),
    **{c: TrialMetadata._field_defaults[c] for c in _METADATA_COLUMNS if c != "adaptive"},
}
_NO_ORIGIN = (None,) * (len(_ORIGIN_COLUMNS) + len(_METADATA_COLUMNS))
_TEXT_CONVERTERS = {"name": conceal_suffix, "params": read_params}
_INTERNED_COLUMNS = ("test", "family", "time", "commit", "benchmark")


def encode_files(rows: Sequence[Row], restored: str | None = None) -> Iterator[File]:
    """Yield the files of `rows`. The time `restored` distinguishes them from the originals."""
    start = size = 0
    for end, row in enumerate(rows, 1):
        series_bytes = 2 * row.series.values.nbytes if isinstance(row.series, Series) else 0
        size += ROW_OVERHEAD_BYTES + series_bytes
        if size >= MAX_FILE_BYTES or end == len(rows):
            yield File.from_content("trials", _encode_rows(rows[start:end], start, restored))
            start, size = end, 0


def read_rows(
    store: Store,
    name: str,
    date_cache: dict[bytes, IntArray],
    families: Collection[str] | None = None,
) -> tuple[int, list[Row]]:
    """Return the index of the file's first row within its run, and the file's rows.

    Equal dates share one array through `date_cache`. A file with none of `families` loads lazily.
    """
    first_row, table = _read_table(store, name)
    metadata_columns = (_read_column(table, name) for name in _METADATA_COLUMNS)
    metadata = map(cache(TrialMetadata), *metadata_columns, strict=True)
    origins = [
        None if fields[0] is None else Origin._make(fields)
        for fields in zip(*(_read_column(table, c) for c in _ORIGIN_COLUMNS), metadata, strict=True)
    ]
    series: Sequence[Series | LazySeries | None] = (loaded := _decode_series(table, date_cache))
    if families is not None and not any(o and o.family in families for o in origins):
        lazy_file = LazyFile(store, name, date_cache)
        # Copy the values that are retained, since a view would keep the whole file in memory.
        series = [
            LazySeries(lazy_file, index)
            if part and origin and len(part.values)
            else part and part._replace(values=part.values.copy())
            for index, (part, origin) in enumerate(zip(loaded, origins, strict=True))
        ]
    columns = ("trial", "time", "commit", "replay", "versions_seen")
    trial, time, commit, replay, version_counts = (_read_column(table, c) for c in columns)
    variants = _decode_variants(table, origins)
    rows = map(
        Row, trial, series, origins, time, commit, variants, replay, version_counts, strict=True
    )
    return first_row, list(rows)


def _encode_rows(rows: Sequence[Row], first_row: int, restored: str | None) -> bytes:
    columns = {
        name: _build_dates(values) if name == "dates" else _build_array(values, _COLUMNS[name])
        for name, values in zip(_COLUMNS, zip(*map(_flatten_row, rows), strict=True), strict=True)
        if name not in _OPTIONAL_COLUMNS
        or any(value not in (None, _OPTIONAL_COLUMNS[name]) for value in values)
    }
    table, sink = pa.table(columns), pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression={name: "none" if name == "returns" else "zstd" for name in columns},
        use_dictionary=["dates"],
        dictionary_pagesize_limit=4 * MAX_FILE_BYTES,
        write_statistics=False,
        store_schema=False,
    ) as writer:
        writer.write_table(table)
        metadata = {"format": str(FORMAT_VERSION), "first_row": str(first_row)}
        writer.add_key_value_metadata(metadata | ({"restored": restored} if restored else {}))
    return bytes(sink.getvalue())


def _build_array(values: Sequence[Any], kind: Any) -> Any:
    """Return `pa.array(values, kind)`, which would import pandas and double a short run's time."""
    bitmap = np.packbits(np.array([value is not None for value in values], bool), bitorder="little")
    buffers: list[Any]
    if kind in (_TEXT, _BYTES):
        cells = [value.encode() if isinstance(value, str) else value or b"" for value in values]
        buffers = [np.cumsum([0, *map(len, cells)], dtype=np.int32), b"".join(cells)]
    else:
        numbers = np.array([value or 0 for value in values], str(kind))
        buffers = [np.packbits(numbers, bitorder="little") if kind == pa.bool_() else numbers]
    return pa.Array.from_buffers(kind, len(values), list(map(pa.py_buffer, [bitmap, *buffers])))


def _build_dates(axes: Sequence[IntArray | None]) -> Any:
    """Return a dictionary array, since most trials share one array of dates."""
    distinct = {id(axis): axis for axis in axes if axis is not None}
    contents = {key: np.asarray(axis, "<i8").tobytes() for key, axis in distinct.items()}
    codes = {content: code for code, content in enumerate(dict.fromkeys(contents.values()))}
    indices = [None if axis is None else codes[contents[id(axis)]] for axis in axes]
    dictionary = _build_array(list(codes), _BYTES)
    return pa.DictionaryArray.from_arrays(_build_array(indices, _INT32), dictionary)


def _flatten_row(row: Row) -> tuple[object, ...]:
    assert not isinstance(row.series, LazySeries)
    values, dates, turnover = row.series or (None, None, None)
    origin, variant = row.origin, row.variant
    return (
        row.trial,
        None if values is None else np.asarray(values, "<f8").tobytes(),
        dates,
        None if turnover is None else np.asarray(turnover, "<f8").tobytes(),
        *((*origin[:-1], *origin.metadata) if origin else _NO_ORIGIN),
        row.time,
        row.commit,
        *((variant.id, *variant[2:]) if variant else [None] * len(_VARIANT_COLUMNS)),
        row.replay,
        row.version_count,
    )


def _read_table(store: Store, name: str) -> tuple[int, Any]:
    content = store.read("trials", name)
    try:
        file = pq.ParquetFile(pa.BufferReader(content), read_dictionary=["dates"], pre_buffer=False)
        metadata = file.metadata.metadata
        store.check_format("trials", name, int(metadata[b"format"]))
        (batch,) = file.iter_batches(batch_size=2**30, use_threads=False)
        return int(metadata[b"first_row"]), batch
    except MemoryError:  # pyarrow's is an ArrowException too.
        raise LedgerError(
            f"ran out of memory while reading the ledger at {store.location}, which is not at fault"
        ) from None
    except (pa.ArrowException, KeyError, TypeError) as error:
        raise store.make_invalid_error("trials", name, error) from None


def _read_column(table: Any, name: str) -> list[Any]:
    if table.schema.get_field_index(name) < 0:
        return [_OPTIONAL_COLUMNS[name]] * len(table)
    values: list[Any] = table[name].to_pylist()
    if convert := _TEXT_CONVERTERS.get(name):
        converted = {text: text and convert(text) for text in set(values)}
        return list(map(converted.get, values))
    if name in _INTERNED_COLUMNS:
        interned: dict[str, str] = {}
        return list(map(interned.setdefault, values, values, strict=True))
    return values


def _decode_series(table: Any, date_cache: dict[bytes, IntArray]) -> list[Series | None]:
    returns, dates = table["returns"], table["dates"]
    bitmap, offset_bytes, data = returns.buffers()
    offsets = (np.frombuffer(offset_bytes, np.int32, len(returns) + 1) // 8).tolist()
    values = np.frombuffer(data or b"", "<f8", offsets[-1])
    date_arrays = [intern_dates(raw, date_cache) for raw in dates.dictionary.to_pylist()]
    row_dates = (None if i is None else date_arrays[i] for i in dates.indices.to_pylist())
    buffers = _read_column(table, "turnover")
    turnover = (None if raw is None else np.frombuffer(raw, "<f8") for raw in buffers)
    row_values = (values[start:end] for start, end in pairwise(offsets))
    series = map(Series, row_values, row_dates, turnover, strict=True)
    if not returns.null_count:
        return list(series)
    # `is_valid` would import pyarrow.compute, which takes longer than reading a small ledger.
    validity = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=len(returns), bitorder="little")
    return [part if is_valid else None for part, is_valid in zip(series, validity, strict=True)]


def _decode_variants(table: Any, origins: list[Origin | None]) -> list[Variant | None]:
    if table.schema.get_field_index("variant") < 0:
        return [None] * len(table)
    ids, scales, *patches = (_read_column(table, name) for name in _VARIANT_COLUMNS)
    rows = zip(ids, origins, scales, *patches, strict=True)
    return [None if fields[0] is None else Variant._make(fields) for fields in rows]
