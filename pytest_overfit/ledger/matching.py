"""Matching a recording with the stored trial that it repeats, rescales or revises."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from hashlib import sha256
from itertools import islice
from typing import NamedTuple

import numpy as np

from pytest_overfit.ledger.catalogue import (
    MAX_VERSIONS,
    Catalogue,
    StoredTrial,
    apply_variant,
    iter_series,
    normalize_params,
)
from pytest_overfit.ledger.migration import Format1Attempts
from pytest_overfit.ledger.records import ConfigKey, get_test_function
from pytest_overfit.ledger.snapshot import LedgerSnapshot
from pytest_overfit.stats.arrays import FloatArray
from pytest_overfit.trials.alignment import align_pair
from pytest_overfit.trials.model import Recording, Series
from pytest_overfit.trials.params import encode_params
from pytest_overfit.trials.similarity import (
    MATCH_TOLERANCE,
    MIN_OVERLAP_PERIODS,
    SeriesComparison,
    SeriesRelation,
    compare_series,
)

MAX_TAIL_LENGTH, SKETCH_SIZE = 1024, 16
# Matching series have a cosine above 0.9998. The margin covers the sketch's approximation error.
MIN_COSINE = 0.998
# How many of the latest end dates of stored trials are searched.
MAX_END_DATES = 16
# (is dated, last date or else length, tail length)
type TailKey = tuple[bool, int, int]
# How many of a trial's latest variants a recording is compared with.
MAX_VARIANTS = 8


class SketchIndex:
    """An incremental index of sketches of the trials that satisfy `predicate`.

    A sketch is a unit-length random projection of a series' last periods. It preserves angles
    (Johnson and Lindenstrauss, 1984), so it is invariant to scale and to a grown or rolled window.
    """

    def __init__(self, catalogue: Catalogue, predicate: Callable[[StoredTrial], bool]) -> None:
        self._catalogue, self._predicate = catalogue, predicate
        self._indexed_count = 0
        self._buckets: dict[TailKey, _SketchBucket] = defaultdict(_SketchBucket)

    def update(self) -> None:
        """Index the trials added to the catalogue since the last update."""
        new = filter(self._predicate, self._catalogue.trials[self._indexed_count :])
        for stored, (values, dates, _) in iter_series(new):
            if len(values) >= MIN_OVERLAP_PERIODS:
                length = min(MAX_TAIL_LENGTH, 2 ** (len(values).bit_length() - 2))
                end = len(values) if dates is None else int(dates[-1])
                sketch = _compute_sketch(values[-length:])
                self._buckets[dates is not None, end, length].add(stored, sketch)
        self._indexed_count = len(self._catalogue.trials)

    def find_similar(self, series: Series) -> Iterator[StoredTrial]:
        """Yield trials whose sketch is close to that of `series`, most likely match first."""
        values, dates, _ = series
        last = len(values) if dates is None else int(dates[-1])
        tails = [key for key in self._buckets if key[0] == (dates is not None) and key[1] <= last]
        for tail in sorted(tails, reverse=True)[:MAX_END_DATES]:
            _, end, length = tail
            stop = len(values) if dates is None else int(dates.searchsorted(end, "right"))
            if stop >= length and end == (stop if dates is None else dates[stop - 1]):
                sketch = _compute_sketch(values[stop - length : stop])
                yield from self._buckets[tail].find_similar(sketch)


class _SketchBucket:
    def __init__(self) -> None:
        self._trials: list[StoredTrial] = []
        self._sketches = np.empty((SKETCH_SIZE, 16), np.float32)

    def add(self, stored: StoredTrial, sketch: FloatArray) -> None:
        if len(self._trials) == self._sketches.shape[1]:
            self._sketches = np.hstack([self._sketches, self._sketches])
        self._sketches[:, len(self._trials)] = sketch
        self._trials.append(stored)

    def find_similar(self, sketch: FloatArray) -> Iterator[StoredTrial]:
        cosines = sketch.astype(np.float32) @ self._sketches[:, : len(self._trials)]
        close = np.flatnonzero(cosines >= MIN_COSINE)
        order = close[np.argsort(-cosines[close], kind="stable")]
        return map(self._trials.__getitem__, order.tolist())


def _compute_sketch(tail: FloatArray) -> FloatArray:
    projection: FloatArray = np.where(np.isnan(tail), 0, tail) @ _get_projection()[: len(tail)]
    norm = float(projection @ projection) ** 0.5
    return np.asarray(projection / norm if norm else np.eye(SKETCH_SIZE)[0])


@cache
def _get_projection() -> FloatArray:
    return np.random.default_rng(0).standard_normal((MAX_TAIL_LENGTH, SKETCH_SIZE))


class PendingRecording(NamedTuple):
    """A recording with its test id and target families."""

    recording: Recording
    test: str
    families: Sequence[str]
    key: ConfigKey
    id: str
    """The trial id, if it matches no stored trial."""

    @classmethod
    def from_recording(
        cls, recording: Recording, test: str, families: Sequence[str]
    ) -> PendingRecording:
        name, params, series, *_ = recording.trial
        key = (name, normalize_params(json.dumps(params)), recording.occurrence)
        digest = sha256(json.dumps([name, encode_params(params)]).encode())
        for part in series.to_bytes():
            digest.update(part or b"")
        suffix = f"-{recording.occurrence}" if recording.occurrence else ""
        return cls(recording, test, families, key, digest.hexdigest()[:16] + suffix)


class Match(NamedTuple):
    stored: StoredTrial
    scale: float = 1.0
    """The ratio of the recorded returns to the returns first stored."""


class Matcher:
    """Matches one batch of recordings. Distinct configurations never match the same trial.

    `sweep_keys` maps trial ids to their keys in earlier batches of the same sweep.
    """

    def __init__(self, snapshot: LedgerSnapshot, sweep_keys: Mapping[str, ConfigKey]) -> None:
        self._snapshot, self._catalogue, self._sweep_keys = snapshot, snapshot.catalogue, sweep_keys
        self._assigned: dict[StoredTrial, ConfigKey] = {}
        self._added_keys: set[ConfigKey] = set()
        self._indexes: dict[Hashable, SketchIndex] = {}

    def iter_matches(
        self, batch: Sequence[PendingRecording]
    ) -> Iterator[tuple[PendingRecording, Match | None]]:
        """Yield matches in order. The caller must catalogue each new trial before continuing."""
        # Match by key first, so that a duplicate cannot take a trial from its original key.
        key_matches = [
            self._assign_match(pending, self._match_by_key(pending)) for pending in batch
        ]
        for pending, match in zip(batch, key_matches, strict=True):
            if not match and pending.key in self._added_keys:
                match = self._match_by_key(pending)
            match = match or self._match_renamed(pending) or self._match_duplicate(pending)
            yield pending, self._assign_match(pending, match)
            if not match:
                self._assign_match(pending, Match(self._catalogue.by_id[pending.id]))
                self._added_keys.add(pending.key)

    def _assign_match(self, pending: PendingRecording, match: Match | None) -> Match | None:
        if match:
            self._assigned[match.stored] = pending.key
        return match

    def _is_available(self, stored: StoredTrial, key: ConfigKey) -> bool:
        # Ignore the occurrence index, which changes when a notebook cell is rerun.
        sweep_key = self._sweep_keys.get(stored.id, key)
        return self._assigned.get(stored, key) == key and sweep_key[:2] == key[:2]

    def _match_by_key(self, pending: PendingRecording) -> Match | None:
        if stored := self._catalogue.by_id.get(pending.id):
            return Match(stored)
        versions = self._catalogue.get_recent_versions(pending.key, pending.test)
        return self._match_candidates((s for s in versions if s.key == pending.key), pending)

    def _match_renamed(self, pending: PendingRecording) -> Match | None:
        """Match trials renamed to this key, or stored as its first occurrence."""
        key, get_versions = pending.key, self._catalogue.get_recent_versions
        first = get_versions((*key[:2], 0), pending.test) if key[2] else []
        others = (s for s in get_versions(key, pending.test) + first if s.key != key)
        return self._match_candidates((s for s in others if self._is_available(s, key)), pending)

    def _match_duplicate(self, pending: PendingRecording) -> Match | None:
        """Match trials in `pending.families`, regardless of configuration."""
        trial = pending.recording.trial
        if not len(trial.series.values):
            attempts = self._format_1_attempts.find(pending.test, pending.key, trial.params)
            return next((Match(s) for s in attempts if s not in self._assigned), None)
        available = (s for s in self._find_similar(pending) if self._is_available(s, pending.key))
        # Different strategies may both be out of the market on the dates that they share.
        is_flat = not trial.series.observed.any()
        active = (
            s
            for s in islice(available, MAX_VERSIONS)
            if is_flat or align_pair(s.series, trial.series, exact=True).drop_missing().left.any()
        )
        return self._match_candidates(active, pending, revisable=False)

    def _match_candidates(
        self, trials: Iterable[StoredTrial], pending: PendingRecording, *, revisable: bool = True
    ) -> Match | None:
        series, revision = pending.recording.trial.series, None
        for stored in trials:
            change = compare_series(stored.series, series, exact=True)
            if not change.relation:
                continue
            if change.is_copy or _is_copy_of_revision(stored, series):
                return Match(stored, change.scale)
            if revisable and not revision and change.relation is SeriesRelation.REVISED:
                improves = self._improves_result(stored, change, pending)
                revision = None if improves else Match(stored, change.scale)
        return revision

    def _improves_result(
        self, stored: StoredTrial, change: SeriesComparison, pending: PendingRecording
    ) -> bool:
        """Return whether `change` improves the selected trial or the best trial of its test.

        A trial with a lower t-statistic than another cannot pass where that one would have failed.
        """
        if change.t_shift <= MATCH_TOLERANCE:
            return False
        if pending.recording.selected:
            return True
        t_statistic = _estimate_t_statistic(stored) + change.t_shift
        function = get_test_function(pending.test)
        return not any(
            other not in self._retired
            and self._catalogue.versions[other.key][-1] is other
            and any(
                origin.family in pending.families and get_test_function(origin.test) == function
                for origin in other.origins
            )
            and _estimate_t_statistic(other) >= t_statistic
            for other in self._catalogue.trials
        )

    def _find_similar(self, pending: PendingRecording) -> Iterator[StoredTrial]:
        """Yield similar trials, and retired ones of any family so a rename still revives them."""
        scopes: dict[Hashable, Callable[[StoredTrial], bool]] = {
            family: partial(_is_in_family, family) for family in pending.families
        }
        if self._retired:
            scopes[self._retired] = self._retired.__contains__
        for scope, predicate in scopes.items():
            # Trials added by this batch are already assigned, so one update is enough.
            if scope not in self._indexes:
                index = SketchIndex(self._catalogue, predicate)
                self._indexes[scope] = self._snapshot.sketch_indexes.setdefault(scope, index)
                self._indexes[scope].update()
            yield from self._indexes[scope].find_similar(pending.recording.trial.series)

    @cached_property
    def _format_1_attempts(self) -> Format1Attempts[StoredTrial]:
        attempts = (
            (s.time, s.origins[0].test, s.key, s.origins[0].params, s)
            for s in self._catalogue.trials
            if s.is_attempt
        )
        return Format1Attempts(attempts, self._snapshot.runs.values())

    @cached_property
    def _retired(self) -> frozenset[StoredTrial]:
        return frozenset(self._snapshot.reduce_log().get_retired_trials())


def _is_in_family(family: str, stored: StoredTrial) -> bool:
    return any(origin.family == family for origin in stored.origins)


def _is_copy_of_revision(stored: StoredTrial, series: Series) -> bool:
    revised = (variant for variant in stored.variants[-MAX_VARIANTS:] if variant.returns_patch)
    return any(
        compare_series(apply_variant(stored.series, v), series, exact=True).is_copy for v in revised
    )


def _estimate_t_statistic(stored: StoredTrial) -> float:
    """Return sum(x) / |x|, which approximates the t-statistic."""
    returns = stored.series.observed
    return float(returns.sum() / (returns @ returns) ** 0.5) if returns.any() else 0.0
