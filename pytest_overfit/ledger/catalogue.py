"""The trial catalogue, built by applying the ledger's rows in order."""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from weakref import WeakValueDictionary

import numpy as np

from pytest_overfit.ledger.parquet_codec import LazyFile, LazySeries, Origin, Row, Variant
from pytest_overfit.ledger.records import ConfigKey, Window, get_test_function
from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.trials.model import ReplayResult, Series, Trial
from pytest_overfit.trials.params import digest_strings, encode_params
from pytest_overfit.trials.similarity import MAX_FLOAT_ERROR, are_identical, are_values_close
from pytest_overfit.utils.errors import LedgerError

# Versions of a configuration beyond this count are not compared, and count as separate trials.
MAX_VERSIONS = 64
MAX_SPARSE_FRACTION = 0.05
# Differences, relative to the RMS value, above which a period is patched. Tried in order.
PATCH_THRESHOLDS = (0.08, 0.06, 0.04, 0.02, 0.0)
_shared_dates: WeakValueDictionary[bytes, IntArray] = WeakValueDictionary()


class StoredTrial:
    """A trial with all its recorded origins, variants and replay results."""

    __slots__ = (
        "_parts",
        "_updates",
        "commit",
        "id",
        "key",
        "origins",
        "replay",
        "time",
        "variants",
    )

    def __init__(self, row: Row) -> None:
        if row.origin is None or row.series is None:
            raise LedgerError(
                f"the ledger adds to trial {row.trial} but lacks the file that first stored "
                "it. Restore the missing file from version control or a backup"
            )
        self.id, self.key = row.trial, make_key(row.origin)
        self.time, self.commit = row.time, row.commit
        self.origins = [row.origin]
        self.variants: tuple[Variant, ...] = ()
        """Oldest first."""
        self.replay: ReplayResult | None = None
        self._parts: tuple[Series | LazySeries, ...] = (row.series,)
        self._updates: tuple[Row, ...] = ()

    @property
    def series(self) -> Series:
        """The series over all dates, with first-stored values. Unknown turnover is NaN."""
        if len(self._parts) == 1 and isinstance(self._parts[0], Series):
            return self._parts[0]
        series = self.read_series(lambda file: file.cached_series)
        self._parts = (series,)
        return series

    @property
    def adaptive(self) -> bool:
        return any(origin.metadata.adaptive for origin in self.origins)

    @property
    def keys(self) -> list[ConfigKey]:
        """The keys of the original configuration and of every variant."""
        return [self.key, *(make_key(variant.origin) for variant in self.variants)]

    @property
    def sources(self) -> set[tuple[str, str]]:
        """Each test function that recorded the trial, with the family that it named."""
        return {(get_test_function(origin.test), origin.family) for origin in self.origins}

    @property
    def is_attempt(self) -> bool:
        return isinstance(self._parts[0], Series) and not len(self._parts[0].values)

    def read_series(self, load: Callable[[LazyFile], list[Series | None]]) -> Series:
        """Return `series` without caching it, reading lazy parts with `load`."""
        data = [load(p.file)[p.row_index] if isinstance(p, LazySeries) else p for p in self._parts]
        parts = [part for part in data if part is not None]
        return merge_series(parts) if len(parts) > 1 else parts[0]

    def get_variant(self, id_: str | None = None) -> Variant:
        """Return the variant `id_`, by default the latest."""
        for variant in reversed(self.variants):
            if id_ in (None, variant.id):
                return variant
        if id_:
            raise KeyError(id_)
        return Variant("", self.origins[0])

    def to_trial(self, window: Window = (), variant: str | None = None) -> Trial:
        """Return the trial for `window` (default: all dates) and `variant` (default: latest)."""
        series, origin = self.series, self.origins[0]
        if self.variants or series.turnover is not None:
            selected = self.get_variant(variant)
            series, origin = apply_variant(series, selected), selected.origin
        dates = series.dates
        if window and dates is not None and window != ((dates[0], dates[-1]),):
            in_window = np.any([(dates >= first) & (dates <= last) for first, last in window], 0)
            series = series.take(in_window)._replace(dates=_share_dates(dates[in_window]))
        name, params = origin.name, json.loads(origin.params)
        if origin.occurrence or not (name or params):
            name = name or get_test_function(origin.test).rpartition("::")[2] or "trial"
            name += f" #{origin.occurrence + 1}" if origin.occurrence else ""
        metadata = origin.metadata._replace(adaptive=True) if self.adaptive else origin.metadata
        return Trial(name, params, series, self.replay, metadata)

    def compute_window(self, recorded: Series) -> Window:
        """Return the contiguous ranges of stored dates that `recorded` covers."""
        stored, dates = self.series.dates, recorded.dates
        if stored is None or dates is None:
            return ()
        if len(dates) == len(stored):
            return ((int(dates[0]), int(dates[-1])),)
        breaks = np.flatnonzero(np.diff(np.searchsorted(stored, dates)) > 1)
        firsts, lasts = dates[np.append(0, breaks + 1)], dates[np.append(breaks, -1)]
        return tuple(zip(firsts.tolist(), lasts.tolist(), strict=True))

    def to_rows(self) -> list[Row]:
        """Serialize the trial to rows. The first row holds the whole series."""
        origins = [
            Row(self.id, None if index else self.series, origin, self.time, self.commit)
            for index, origin in enumerate(self.origins)
        ]
        # Updates are read twice while a compacted file coexists with the files it replaces.
        updates = {
            (row.time, row.replay, row.variant and row.variant.id): row for row in self._updates
        }
        return [*origins, *updates.values()]

    def apply_row(self, row: Row) -> None:
        if row.series is not None and row.series is not self._parts[0]:
            self._parts += (row.series,)
        if row.origin is not None and row.origin not in self.origins:
            self.origins.append(row.origin)
        if variant := row.variant:
            self.variants = (*(old for old in self.variants if old.id != variant.id), variant)
        if row.replay:
            self.replay = ReplayResult.model_validate_json(row.replay).merge_previous(self.replay)
        if row.variant or row.replay:
            self._updates += (row._replace(trial=self.id, series=None),)


class Catalogue:
    def __init__(self) -> None:
        self.trials: list[StoredTrial] = []
        """In recording order."""
        self.by_id: dict[str, StoredTrial] = {}
        """Includes aliases: two branches may have stored one trial under different ids."""
        self.versions: dict[ConfigKey, list[StoredTrial]] = {}
        """A renamed trial is listed under each of its keys."""

    def apply_row(self, row: Row) -> StoredTrial:
        stored = self.by_id.get(row.trial) or self._add_trial(row)
        stored.apply_row(row)
        if row.variant and (key := make_key(row.variant.origin)) != stored.key:
            versions = self.versions.setdefault(key, [])
            versions += [] if stored in versions else [stored]
        return stored

    def get_recent_versions(self, key: ConfigKey, test: str) -> list[StoredTrial]:
        """Return up to MAX_VERSIONS versions, newest first; only `test`'s if there are more."""
        versions = self.versions.get(key, [])
        if len(versions) > MAX_VERSIONS:
            matching = (stored for stored in reversed(versions) if stored.origins[0].test == test)
            return list(islice(matching, MAX_VERSIONS))
        return versions[::-1]

    def to_rows(self) -> list[Row]:
        rows = []
        version_counts: dict[ConfigKey, int] = {}
        for stored in self.trials:
            first, *others = stored.to_rows()
            rows += [first._replace(version_count=version_counts.get(stored.key)), *others]
            version_counts[stored.key] = version_counts.get(stored.key, 0) + 1
        aliases = [(alias, stored) for alias, stored in self.by_id.items() if alias != stored.id]
        return rows + [stored.to_rows()[0]._replace(trial=alias) for alias, stored in aliases]

    def _add_trial(self, row: Row) -> StoredTrial:
        stored = StoredTrial(row)
        versions = self.versions.setdefault(stored.key, [])
        # Only concurrent writers can have stored one trial twice.
        if len(versions) != (row.version_count or 0):
            for old in self.get_recent_versions(stored.key, stored.origins[0].test):
                if old.key == stored.key and are_identical(old.series, stored.series):
                    return self.by_id.setdefault(row.trial, old)
        self.trials.append(stored)
        versions.append(stored)
        return self.by_id.setdefault(row.trial, stored)


def iter_series(trials: Iterable[StoredTrial]) -> Iterator[tuple[StoredTrial, Series]]:
    """Yield each trial with its latest series, holding at most two lazy files in memory.

    Pass `trials` in recording order, so that each file is read once.
    """
    load = lru_cache(2)(LazyFile.read_series)
    for stored in trials:
        yield stored, apply_variant(stored.read_series(load), stored.get_variant())


def fill_turnover(series: Series) -> Series:
    """Return `series` with the mean turnover in each period whose turnover is unknown."""
    values, _, turnover = series
    if turnover is not None and (unknown := np.isnan(turnover) & ~np.isnan(values)).any():
        return series._replace(turnover=np.where(unknown, np.nanmean(turnover), turnover))
    return series


def apply_variant(series: Series, variant: Variant) -> Series:
    """Apply the scale and patches of `variant` to `series`."""
    values, dates, turnover = fill_turnover(series)

    def adjust_array(stored: FloatArray, patch: bytes | None) -> FloatArray:
        if variant.scale == 1 and patch is None:
            return stored
        scaled = stored * variant.scale
        if patch is not None:
            apply_patch(scaled, dates, patch)
        return scaled

    if turnover is not None:
        turnover = adjust_array(turnover, variant.turnover_patch)
    return Series(adjust_array(values, variant.returns_patch), dates, turnover)


def make_key(origin: Origin) -> ConfigKey:
    return (origin.name, normalize_params(origin.params), origin.occurrence)


@lru_cache(maxsize=4)
def normalize_params(params: str) -> str:
    """Return the JSON `params` in canonical key order, with a digest for each text value."""
    if params.count('"') > 2 * params.count('":'):
        return encode_params(digest_strings(json.loads(params)))
    return encode_params(json.loads(params)) if ", " in params else params


def compute_patch(old: FloatArray, new: FloatArray, dates: IntArray | None) -> bytes | None:
    """Return a minimal patch that makes `old` close to `new`, or None if it already is."""
    old, new = np.nan_to_num(old), np.nan_to_num(new)
    if are_values_close(new, old):
        return None
    distance = np.abs(new - old) / (math.sqrt(new @ new / len(new)) or 1)
    # A sparse patch includes every period that differs.
    is_sparse = np.mean(distance > MAX_FLOAT_ERROR) < MAX_SPARSE_FRACTION
    for threshold in (MAX_FLOAT_ERROR,) if is_sparse else PATCH_THRESHOLDS:
        indices = np.flatnonzero(distance > threshold)
        if are_values_close(np.where(distance > threshold, new, old), new):
            break
    steps = np.diff(indices if dates is None else dates[indices], prepend=0)
    return zlib.compress(steps.astype("<i8").tobytes() + new[indices].astype("<f4").tobytes())


def apply_patch(values: FloatArray, dates: IntArray | None, patch: bytes) -> None:
    content = zlib.decompress(patch)
    count = len(content) // 12  # An int64 key delta and a float32 value per period.
    keys = np.frombuffer(content, "<i8", count).cumsum()
    rows = keys if dates is None else np.searchsorted(dates, keys)
    values[rows] = np.frombuffer(content, "<f4", offset=8 * count)


def _share_dates(dates: IntArray) -> IntArray:
    """Return one array for equal `dates`. Alignment is computed once for each array."""
    return _shared_dates.setdefault(dates.tobytes(), dates)


def merge_series(parts: Sequence[Series]) -> Series:
    """Merge the `parts` of one trial. The first value for each period takes precedence."""
    first = parts[0]
    if first.dates is None:
        turnover = next((part.turnover for part in parts if part.turnover is not None), None)
        return first._replace(turnover=turnover)
    all_dates = np.concatenate([part.dates for part in parts if part.dates is not None])
    dates, rows = np.unique(all_dates, return_index=True)
    values = np.concatenate([part.values for part in parts])[rows]
    turnover = None
    for part in reversed(parts):
        if part.turnover is not None and part.dates is not None:
            turnover = np.full(len(dates), np.nan) if turnover is None else turnover
            has_turnover = ~np.isnan(part.turnover)
            turnover[np.searchsorted(dates, part.dates[has_turnover])] = part.turnover[has_turnover]
    return Series(
        values, first.dates if len(dates) == len(first.dates) else _share_dates(dates), turnover
    )
