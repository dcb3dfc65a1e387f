"""The public interface of the ledger: `Ledger` and its recorder."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Self
from uuid import uuid4

from pytest_overfit.inputs.recorder import Recorder
from pytest_overfit.ledger.catalogue import StoredTrial
from pytest_overfit.ledger.maintenance import compact_ledger, merge_ledgers
from pytest_overfit.ledger.membership import Membership, is_unrecorded
from pytest_overfit.ledger.records import (
    DEFAULT_FAMILY,
    ConfigKey,
    Retirement,
    get_test_file,
    get_test_function,
)
from pytest_overfit.ledger.snapshot import LedgerSnapshot
from pytest_overfit.ledger.writer import save_trial_rows, stage_recordings
from pytest_overfit.project.config import LedgerLocation, find_root, load_config, resolve_location
from pytest_overfit.trials.model import Recording, Trial, get_join_key, join_segments
from pytest_overfit.utils.constants import DEFAULT_LEDGER
from pytest_overfit.utils.errors import LedgerError, OverfitError
from pytest_overfit.utils.formatting import suggest_choice

# Maximum fraction of wall time spent reading other writers' files. A trial missed between refreshes
# is stored twice but counts once.
MAX_REFRESH_FRACTION = 0.1
FAST_REFRESH_SECONDS = 0.01
# Inside `with`, a call this long after the last write flushes the buffer.
FLUSH_INTERVAL_SECONDS = 30
type StrPath = str | os.PathLike[str]


class _Cache:
    """Per-process snapshot cache: a worker unpickles a recorder for every task."""

    lock = threading.Lock()
    snapshot: LedgerSnapshot | None = None
    next_refresh = 0.0


class LedgerRecorder(Recorder):
    """Stores each call before it returns. Inside `with`, buffers calls and flushes on exit."""

    def __init__(self, location: LedgerLocation, project: Path, family: str, source: str) -> None:
        super().__init__(family, {})
        self._location, self._project, self._source = location, project, source
        self._session = uuid4().hex
        self._segments: dict[Hashable, list[Recording]] = {}
        self._sweep_keys: dict[str, ConfigKey] = {}
        self._buffer: list[Recording] = []
        self._buffering_pid: int | None = None
        self._flush_deadline = 0.0

    def __enter__(self) -> Self:
        self._buffering_pid = os.getpid()
        self._flush_deadline = time.monotonic() + FLUSH_INTERVAL_SECONDS
        return self

    def __exit__(self, *_: object) -> None:
        with _Cache.lock:
            self._buffering_pid = None
            self._flush_buffer()

    def __getstate__(self) -> dict[str, object]:
        """Disable buffering in copies, which never exit the `with` block."""
        return vars(self) | {"_buffer": [], "_buffering_pid": None, "_sweep_keys": {}}

    def _store(self, recordings: list[Recording]) -> None:
        if any(not (r.trial.label or len(r.trial.series.values)) for r in recordings):
            raise OverfitError("outside pytest an attempt needs a name or params to tell it apart")
        with _Cache.lock:
            self._buffer += [self._append_segment(r) if r.segment else r for r in recordings]
            if self._buffering_pid != os.getpid() or time.monotonic() >= self._flush_deadline:
                self._flush_buffer()

    def _flush_buffer(self) -> None:
        """Write the buffer. On failure it is retained, and the next call retries."""
        if not self._buffer:
            return
        # Cache the snapshot only on success: a failed write leaves it ahead of the store.
        snapshot, _Cache.snapshot = _Cache.snapshot, None
        if not (snapshot and self._can_reuse(snapshot)):
            snapshot, _Cache.next_refresh = self._create_snapshot(), 0
        try:
            if (start := time.monotonic()) >= _Cache.next_refresh:
                snapshot.refresh()
                if (elapsed := time.monotonic() - start) > FAST_REFRESH_SECONDS:
                    _Cache.next_refresh = start + elapsed / MAX_REFRESH_FRACTION
        except LedgerError:
            self._write_buffer(self._create_snapshot())
            raise
        self._write_buffer(snapshot)
        _Cache.snapshot, self._flush_deadline = snapshot, time.monotonic() + FLUSH_INTERVAL_SECONDS

    def _can_reuse(self, snapshot: LedgerSnapshot) -> bool:
        paths = (snapshot.store.location, snapshot.project)
        return paths == (self._location, self._project) and snapshot.is_still_stored()

    def _create_snapshot(self) -> LedgerSnapshot:
        return LedgerSnapshot(self._location, self._project, {self.family or DEFAULT_FAMILY})

    def _write_buffer(self, snapshot: LedgerSnapshot) -> None:
        recordings = {self._source: self._buffer}
        staged = stage_recordings(
            snapshot, recordings, lambda _: [DEFAULT_FAMILY], self._session, self._sweep_keys
        )
        # Only `init` and `merge` start a shared ledger, so that a mistyped prefix is never one.
        is_missing = snapshot.store.backend.is_shared and not snapshot.is_initialized
        save_trial_rows(snapshot, staged, shard=is_missing)
        self._sweep_keys |= {stored.id: pending.key for stored, pending in staged.recorded.items()}
        self._buffer.clear()

    def _append_segment(self, segment: Recording) -> Recording:
        if segment.trial.series.dates is None:
            raise OverfitError("outside pytest, walk-forward pieces need dates; or join them first")
        key = get_join_key(segment)
        segments = [*self._segments.get(key, []), segment]
        joined = join_segments(segments)
        self._segments[key] = segments
        return joined._replace(segment=None)


class Ledger:
    """Every trial ever recorded, in a directory or at an s3:// or gs:// URL.

    Parameters
    ----------
    path
        Defaults to the ledger that pytest uses in the project containing the working directory.
    project
        The project root. If given, `path` is not checked against the project's configuration.
    """

    def __init__(self, path: StrPath | None = None, *, project: Path | None = None) -> None:
        directories = Path.cwd(), Path(path or ".").absolute()
        self._project = project or next(filter(None, map(find_root, directories)), Path.cwd())
        if path is None:
            self.location: LedgerLocation = load_config(self._project).ledger_location
        else:
            self.location = resolve_location(path, Path.cwd())
            if project is None:
                _validate_location(self.location)

    @property
    def path(self) -> Path:
        """The directory of a local ledger. Raises OverfitError for a remote one."""
        if isinstance(self.location, str):
            raise OverfitError(f"the ledger at {self.location} is not a local directory")
        return self.location

    def recorder(self, family: str = DEFAULT_FAMILY, *, source: str = "") -> LedgerRecorder:
        """Return a picklable recorder for use outside pytest.

        It stores each call before returning. A `with` block buffers calls and flushes on any exit.

        Parameters
        ----------
        family, source
            The trials' family, and a substitute for a test id that `retire --test` can select.
        """
        return LedgerRecorder(self.location, self._project, family, source)

    def trials(self, family: str = DEFAULT_FAMILY) -> list[Trial]:
        """Return the trials that the gate counts in `family`, as input for `evaluate`.

        Raises
        ------
        OverfitError
            If the ledger or `family` does not exist.
        """
        snapshot = LedgerSnapshot(self.location, self._project, [family])
        snapshot.refresh()
        if snapshot.restore_lost_runs() or snapshot.is_empty:
            snapshot = self.read([family])
        membership = Membership.from_snapshot(snapshot)
        _require_family(family, membership)
        return list(map(membership.to_trial, membership.get_members((family,))))

    def create(self) -> bool:
        """Initialize the ledger, unless it has non-shard runs. Return whether it was created."""
        snapshot = LedgerSnapshot(self.location, self._project, ())
        snapshot.refresh()
        if snapshot.is_initialized:
            return False
        snapshot.append_run(snapshot.make_stamp(), kind="init")
        return True

    def read(self, families: Iterable[str] | None = None) -> LedgerSnapshot:
        """Verify every file and return a snapshot with the returns of `families` in memory."""
        families = None if families is None else set(families)
        snapshot = LedgerSnapshot(self.location, self._project, families)
        snapshot.refresh()
        if snapshot.is_empty:
            raise LedgerError(f"there is no ledger at {self.location}")
        return snapshot

    def merge(self, others: Iterable[Ledger | StrPath]) -> int:
        """Copy missing or damaged files from the ledgers `others`, and return their count."""
        ledgers = [o if isinstance(o, Ledger) else Ledger(o, project=self._project) for o in others]
        sources = [ledger.read(()) for ledger in ledgers]
        return merge_ledgers(LedgerSnapshot(self.location, self._project, ()), sources)

    def compact(self) -> int:
        """Rewrite many small files as few, and return the reduction in file count."""
        return compact_ledger(self.read())

    def retire(
        self,
        reason: str,
        *,
        test: str | None = None,
        run: str | Iterable[str] | None = None,
        commit: str | None = None,
        family: str | None = None,
        superseded: bool = False,
        unrecorded: bool = False,
    ) -> int:
        """Stop counting the trials that match every given selector, and return their count.

        Parameters
        ----------
        reason
            Stored with the retirement.
        test, run, commit
            A test that recorded the trial; a prefix of the run or commit that first stored it.
        family
            Retire from this family only.
        superseded, unrecorded
            Select only trials whose configuration now gives other returns, or only test cases
            that ran and recorded nothing.

        Raises
        ------
        OverfitError
            If `reason` is blank, no selector is given, or no trial matches.
        """
        runs = [run] if isinstance(run, str) else list(run or ())
        criteria = {"test": test, "run": " ".join(runs), "commit": commit, "family": family}
        selectors = [f"{key} {value}" for key, value in criteria.items() if value]
        selectors += ["unrecorded"] * unrecorded
        if not selectors:
            raise OverfitError("say which trials to retire, by test, run, commit or family")
        if not reason.strip():
            raise OverfitError("retiring trials needs a reason")
        snapshot = self.read(())
        membership = Membership.from_snapshot(snapshot)
        if family:
            _require_family(family, membership)
        times = {_get_run_time(prefix, snapshot) for prefix in runs if prefix}
        trials = [
            stored
            for stored in (membership.families[family] if family else snapshot.catalogue.trials)
            if stored not in membership.retired
            and (not test or _is_recorded_by(stored, test))
            and (not times or stored.time in times)
            and (not commit or (stored.commit or "").startswith(commit))
            and (not superseded or membership.is_superseded(stored))
            and (not unrecorded or is_unrecorded(stored))
        ]
        selection = ", ".join(selectors + ["superseded"] * superseded)
        if not trials:
            raise OverfitError(f"no trial that still counts matches {selection}")
        retirement = Retirement(
            trials=[stored.id for stored in trials],
            reason=reason,
            selection=selection,
            family=family,
            unrecorded=unrecorded,
            sources=[(*source, ids) for source, ids in _group_by_source(trials).items()],
        )
        snapshot.append_decision(kind="retire", retirement=retirement)
        return len(trials)


def _group_by_source(trials: list[StoredTrial]) -> dict[tuple[str, str], list[str]]:
    groups = defaultdict(list)
    for stored in trials:
        for source in sorted(stored.sources):
            groups[source].append(stored.id)
    return groups


def _validate_location(location: LedgerLocation) -> None:
    """Reject a default-named ledger that is not the project's, e.g. in a notebook directory."""
    if isinstance(location, Path) and location.name == DEFAULT_LEDGER:
        root = find_root(location.parent)
        if root and (expected := load_config(root).ledger_location) != location:
            command = f"pytest-overfit ledger merge {location}"
            hint = f". Bring its trials over: {command}" if location.exists() else ""
            raise OverfitError(
                f"{location} is not this project's ledger, so no claim would answer for its "
                f"trials. Ledger() opens the right one, {expected}{hint}"
            )


def _require_family(family: str, membership: Membership) -> None:
    if family not in (families := membership.families):
        hint = suggest_choice(family, families) if families else "it has no trials"
        raise OverfitError(f"the ledger has no family '{family}'; {hint}")


def _get_run_time(prefix: str, snapshot: LedgerSnapshot) -> str:
    times = [run.time for name, run in snapshot.runs.items() if name.startswith(prefix)]
    if len(times) > 1:
        raise OverfitError(f"{len(times)} runs start with '{prefix}'; give more of the name")
    if not times:
        raise OverfitError(f"the ledger has no run '{prefix}'")
    return times[0]


def _is_recorded_by(stored: StoredTrial, test: str) -> bool:
    return any(
        test in (origin.test, get_test_function(origin.test), get_test_file(origin.test))
        or origin.test.startswith((f"{test}::", f"{test.rstrip('/')}/"))
        for origin in stored.origins
    )
