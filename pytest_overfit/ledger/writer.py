"""Adding recordings and test runs to the ledger."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from pytest_overfit.ledger.catalogue import (
    Catalogue,
    StoredTrial,
    apply_variant,
    compute_patch,
    make_key,
)
from pytest_overfit.ledger.matching import MAX_VARIANTS, Match, Matcher, PendingRecording
from pytest_overfit.ledger.parquet_codec import Origin, Row, Variant
from pytest_overfit.ledger.records import (
    ConfigKey,
    Stamp,
    Suite,
    TrialRef,
    Window,
    get_test_function,
)
from pytest_overfit.ledger.snapshot import LedgerSnapshot
from pytest_overfit.ledger.suite_state import SuiteState, load_state
from pytest_overfit.trials.dates import search_dates
from pytest_overfit.trials.model import Recording, Series, get_join_key, join_segments
from pytest_overfit.trials.similarity import are_identical
from pytest_overfit.utils.errors import OverfitError


class RowWriter:
    """Applies rows to the catalogue immediately, and collects them in `rows` for writing."""

    def __init__(self, catalogue: Catalogue, stamp: Stamp) -> None:
        self._catalogue, self._stamp = catalogue, stamp
        self.rows: list[Row] = []
        self._recorded: dict[StoredTrial, list[Variant]] = {}

    def add_recording(
        self, pending: PendingRecording, match: Match | None
    ) -> tuple[StoredTrial, str]:
        """Add the rows for `pending`, and return its stored trial and variant id."""
        recording, trial = pending.recording, pending.recording.trial
        identity = trial.name, json.dumps(trial.params), recording.occurrence
        origins = [
            Origin(*identity, pending.test, family, recording.pieces, trial.metadata)
            for family in pending.families
        ]
        if match:
            stored, variant = match.stored, self._resolve_variant(match, pending, origins[0])
        else:
            version_count = len(self._catalogue.versions.get(pending.key, [])) or None
            row = Row(
                pending.id, trial.series, origins[0], *self._stamp, version_count=version_count
            )
            stored, variant = self._apply_row(row), Variant("", origins[0])
        for origin in origins:
            # The same parameters may come in another order.
            origin = origin._replace(params=variant.origin.params)
            if origin not in stored.origins:
                self._apply_row(Row(stored.id, None, origin, *self._stamp))
        if trial.replay and trial.replay.merge_previous(stored.replay) != stored.replay:
            replay = trial.replay.model_dump_json(exclude_defaults=True)
            self._apply_row(Row(stored.id, None, None, *self._stamp, replay=replay))
        if stored.variants:
            self._recorded.setdefault(stored, []).append(variant)
        return stored, variant.id

    def finalize_rows(self) -> list[Row]:
        """Add a row for each trial that reverted to an earlier variant, and return all rows."""
        for stored, variants in self._recorded.items():
            if all(variant.id != stored.get_variant().id for variant in variants):
                self._store_variant(stored, variants[-1])
        return self.rows

    def _resolve_variant(self, match: Match, pending: PendingRecording, origin: Origin) -> Variant:
        """Store any new dates and turnover, then find or create the variant."""
        stored, series = match.stored, pending.recording.trial.series
        first = stored.get_variant("")
        is_same_data = pending.id == stored.id and series.turnover is None
        if is_same_data and _has_same_identity(first, origin):
            return first
        recent = [*stored.variants[: -MAX_VARIANTS - 1 : -1], first]
        matching = [v for v in recent if are_identical(apply_variant(stored.series, v), series)]
        scale = matching[0].scale if matching else match.scale
        if new_periods := _extract_new_periods(stored.series, series, scale):
            self._apply_row(Row(stored.id, new_periods, None, *self._stamp))
        for old in matching:
            if _has_same_identity(old, origin) and not _make_turnover_patch(stored, old, series):
                return old
        variant = Variant("", origin, scale)
        old_values = _align_stored(series, stored, variant).values
        returns_patch = compute_patch(old_values, series.values, series.dates)
        patches = (returns_patch, _make_turnover_patch(stored, variant, series))
        digest = sha256(repr((origin, scale, patches)).encode()).hexdigest()[:12]
        return self._store_variant(stored, Variant(digest, origin, scale, *patches))

    def _store_variant(self, stored: StoredTrial, variant: Variant) -> Variant:
        self._apply_row(Row(stored.id, None, variant.origin, *self._stamp, variant=variant))
        return variant

    def _apply_row(self, row: Row) -> StoredTrial:
        self.rows.append(row)
        return self._catalogue.apply_row(row)


def _has_same_identity(variant: Variant, origin: Origin) -> bool:
    old = variant.origin
    # These describe one recording, and not its data.
    first, second = (o.metadata._replace(adaptive=False, crashed=False) for o in (old, origin))
    return first == second and (old[:3] == origin[:3] or make_key(old) == make_key(origin))


def _align_stored(series: Series, stored: StoredTrial, variant: Variant) -> Series:
    full_series = apply_variant(stored.series, variant)
    if full_series.dates is None or series.dates is None:
        return full_series
    return full_series.take(np.searchsorted(full_series.dates, series.dates))


def _make_turnover_patch(stored: StoredTrial, variant: Variant, series: Series) -> bytes | None:
    """Return the turnover patch. A `series` without turnover inherits the stored turnover."""
    if series.turnover is None:
        return None
    old_turnover = _align_stored(series, stored, variant).turnover
    assert old_turnover is not None
    return compute_patch(old_turnover, series.turnover, series.dates)


def _extract_new_periods(old: Series, new: Series, scale: float) -> Series | None:
    """Return the periods of `new` whose dates or turnover `old` lacks, divided by `scale`."""
    rows, is_stored = np.arange(len(new.values)), np.ones(len(new.values), bool)
    if old.dates is not None and new.dates is not None:
        rows, is_stored = search_dates(new.dates, old.dates)
    if new.turnover is not None:
        has_turnover = old.turnover is not None and (
            old.dates is None or ~np.isnan(old.turnover[rows])
        )
        is_stored = is_stored & has_turnover
    if is_stored.all():
        return None
    values, dates, turnover = new.take(~is_stored)
    return Series(values / scale, dates, None if turnover is None else turnover / scale)


class StagedRun(NamedTuple):
    """Recordings that are applied to the catalogue but not yet written."""

    stamp: Stamp
    session: str
    rows: list[Row]
    refs: dict[str, list[TrialRef]]
    windows: list[Window]
    errors: dict[str, str]
    recorded: dict[StoredTrial, PendingRecording]
    families: dict[StoredTrial, set[str]]


def stage_recordings(
    snapshot: LedgerSnapshot,
    recordings: Mapping[str, Sequence[Recording]],
    default_families: Callable[[str], Sequence[str]],
    session: str,
    sweep_keys: Mapping[str, ConfigKey] = {},
) -> StagedRun:
    """Add `recordings`, keyed by test or fixture, to the catalogue, as part of `session`.

    `sweep_keys` maps trial ids to their keys in earlier batches of the same sweep.
    """
    staged = StagedRun(snapshot.make_stamp(), session, [], {}, [], {}, {}, defaultdict(set))
    default_families = cache(default_families)
    batch = [
        PendingRecording.from_recording(r, test, [r.family] if r.family else default_families(test))
        for test, r in _join_recordings(recordings, staged.errors)
    ]
    writer = RowWriter(snapshot.catalogue, staged.stamp)
    added = [
        (pending, *writer.add_recording(pending, match))
        for pending, match in Matcher(snapshot, sweep_keys).iter_matches(batch)
    ]

    windows: dict[Window, int] = {}
    refs: dict[str, dict[TrialRef, None]] = defaultdict(dict)
    for pending, stored, variant in added:
        recording = pending.recording
        staged.recorded[stored] = pending
        staged.families[stored].update(pending.families)
        window = windows.setdefault(stored.compute_window(recording.trial.series), len(windows))
        # Reruns, and fixtures that run on every worker, deliver copies.
        ref = TrialRef(
            stored.id, window, recording.family, recording.selected, recording.pieces, variant
        )
        refs[pending.test][ref] = None
    unique_refs = {owner: list(keys) for owner, keys in refs.items()}
    return staged._replace(rows=writer.finalize_rows(), refs=unique_refs, windows=list(windows))


def save_test_run(
    snapshot: LedgerSnapshot, staged: StagedRun, suite: Suite, previous: SuiteState, *, shard: bool
) -> None:
    """Write the run, unless it adds nothing to the ledger."""
    revivals = snapshot.reduce_log().get_revival_fields(staged.families)
    if staged.rows or revivals or _has_changes(snapshot, staged, suite, previous, shard):
        fields = {"kind": "shard" if shard else "test", "session": staged.session, **revivals}
        snapshot.append_run(staged.stamp, staged.rows, suite, windows=staged.windows, **fields)


def save_trial_rows(snapshot: LedgerSnapshot, staged: StagedRun, *, shard: bool = False) -> None:
    """Write new trial rows and revivals, without a suite record."""
    revivals = snapshot.reduce_log().get_revival_fields(staged.families)
    if staged.rows or revivals:
        kind = "shard" if shard else "record"
        snapshot.append_run(
            staged.stamp, staged.rows, kind=kind, session=staged.session, **revivals
        )


def _has_changes(
    snapshot: LedgerSnapshot, staged: StagedRun, suite: Suite, previous: SuiteState, shard: bool
) -> bool:
    if snapshot.is_empty and not shard:
        return False  # The first trial creates the ledger.
    if not shard and not snapshot.is_initialized:
        return True  # `ledger: required` is not met by shards alone.
    if previous != load_state(snapshot, [(suite, staged.windows)]):
        return True
    if shard and not previous.files.issuperset(suite.files):
        return True
    executed_tests = [name for name, test in suite.tests.items() if test.outcome != "left out"]
    old_suites = {
        id(old): old for old in map(previous.suite_by_test.get, executed_tests) if old
    }.values()
    if any(
        old.places != suite.places or (shard and old.discovery != suite.discovery)
        for old in old_suites
    ):
        return True
    # `check` accepts only results from the current code, so a shard must store its source hashes.
    return shard and any(
        suite.sources.get(path) != digest
        for old in old_suites
        for path, digest in old.sources.items()
    )


def _join_recordings(
    recordings: Mapping[str, Sequence[Recording]], errors: dict[str, str]
) -> Iterator[tuple[str, Recording]]:
    groups: dict[Hashable, list[tuple[str, Recording]]] = defaultdict(list)
    for owner, batch in recordings.items():
        for recording in batch:
            if recording.segment:
                groups[get_test_function(owner), get_join_key(recording)].append((owner, recording))
            else:
                yield owner, recording
    for segments in groups.values():
        owners = dict.fromkeys(owner for owner, _ in segments)
        try:
            joined = join_segments([segment for _, segment in segments])
        except OverfitError as error:
            errors |= dict.fromkeys(owners, str(error))
            yield from segments  # Each segment counts as a separate trial.
        else:
            yield from ((owner, joined) for owner in owners)
