"""An in-memory snapshot of a ledger: reading, validation and appending."""

import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from pytest_overfit.ledger.backends import LocalStorageBackend
from pytest_overfit.ledger.catalogue import Catalogue
from pytest_overfit.ledger.clone_memory import CloneMemory
from pytest_overfit.ledger.parquet_codec import Row, encode_files, read_rows
from pytest_overfit.ledger.records import RECEIPT_DIRECTORY, SUFFIXES, Decisions, Run, Stamp, Suite
from pytest_overfit.ledger.reducer import LedgerState
from pytest_overfit.ledger.store import File, MissingFileError, Store
from pytest_overfit.project.config import LedgerLocation
from pytest_overfit.stats.arrays import IntArray
from pytest_overfit.utils.errors import GitError, LedgerError
from pytest_overfit.utils.git import get_head_commit
from pytest_overfit.utils.progress import pause_gc, track_progress

# Each thread holds one or two files in memory, so lazy reading uses fewer threads.
MAX_READ_THREADS, MAX_LAZY_READ_THREADS, DOWNLOAD_THREAD_COUNT = 4, 2, 8


class LedgerSnapshot:
    """Initially empty; `refresh` reads new files. `project` is the working directory for git.

    If `families` is given, the returns of other families are loaded lazily.
    """

    def __init__(
        self,
        location: LedgerLocation,
        project: Path | None = None,
        families: Collection[str] | None = None,
    ) -> None:
        self.store, self.project, self.families = Store(location), project or Path.cwd(), families
        self._receipts = self.project / RECEIPT_DIRECTORY
        self.catalogue = Catalogue()
        self.sketch_indexes: dict[Hashable, Any] = {}
        """The indexes that `Matcher` keeps between batches of recordings."""
        self.runs: dict[str, Run] = {}
        self.suites: dict[str, Suite] = {}
        self.trial_files: set[str] = set()
        self._date_cache: dict[bytes, IntArray] = {}
        self._heads: set[str] = set()
        self._events: dict[str, Run] = {}
        self._latest_time = ""

    @property
    def is_empty(self) -> bool:
        return not self.runs and not self.trial_files

    @property
    def is_initialized(self) -> bool:
        """Whether a run exists besides shards and verdicts, which create a ledger implicitly."""
        return any(run.kind not in ("shard", "decide") for run in self.runs.values())

    def is_still_stored(self) -> bool:
        """Return whether the head runs still exist; removal or compaction deletes them."""
        try:
            return all(self.store.read("runs", name) for name in self._heads)
        except LedgerError:
            return False

    def refresh(self) -> None:
        """Read new files. Raise LedgerError if one is damaged, missing or of a newer format."""
        self.store.outbox.require_no_loss()
        listings: list[set[str]] = []
        while True:
            try:
                return self._read_new_files()
            except MissingFileError:
                # A compaction may have removed the file. It is lost only if the listings are
                # stable.
                previous, listings = listings, [self.store.list_names(kind) for kind in SUFFIXES]
                if listings == previous:
                    raise

    def list_runs(self) -> list[tuple[str, Run]]:
        """Return `(name, run)` for the runs that apply in this checkout, oldest first."""
        return self._select_effective_runs(self.runs)

    def reduce_log(self) -> LedgerState:
        events = self._select_effective_runs(self._events)
        return LedgerState([run for _, run in events], self.suites, self.catalogue)

    def make_stamp(self) -> Stamp:
        """Return the time and commit of a new run. The time is later than every known run's."""
        now = datetime.now(UTC)
        if self._latest_time:
            now = max(now, datetime.fromisoformat(self._latest_time) + timedelta(microseconds=1))
        commit = None
        with suppress(GitError):  # The gate reports it. Trials must be stored regardless.
            commit = get_head_commit(self.project)
        return now.strftime("%Y-%m-%dT%H:%M:%S.%fZ"), commit

    def append_run(
        self, stamp: Stamp, rows: Sequence[Row] = (), suite: Suite | None = None, **fields: Any
    ) -> str:
        """Write a run and return its name. The catalogue already holds `rows`."""
        run = Run(time=stamp[0], commit=stamp[1], parents=sorted(self._heads), **fields)
        name = ""

        def iter_files() -> Iterator[File]:
            nonlocal name
            for file in encode_files(rows, run.restored):
                run.files.append(file.name)
                yield file
            if suite:
                yield (file := File.from_record("suites", suite))
                run.suite = file.name
            yield (file := File.from_record("runs", run))
            name = file.name

        self.store.write(iter_files(), run.session if rows else None)
        self.trial_files.update(run.files)
        if suite and run.suite:
            self.suites[run.suite] = suite
        self._add_runs({name: run})
        if self._clone_memory:
            self._clone_memory.remember_runs({name: run})
        return name

    def append_decision(self, **fields: Any) -> None:
        """Write an approval, a withdrawal or a retirement.

        A shared ledger holds the runs of every branch. So a receipt, a copy of the record, goes
        into the project, and git carries the decision to the branches that it is merged into.
        """
        is_shared = self.store.backend.is_shared
        name = self.append_run(self.make_stamp(), needs_receipt=is_shared, **fields)
        if is_shared:
            content = self.store.read("runs", name)
            LocalStorageBackend(self._receipts).write([(f"{name}.json", content)])

    def restore_lost_runs(self) -> bool:
        """Restore the trials and verdicts that the clone has seen and the ledger lacks.

        Return whether there were any; the snapshot must then be read anew. The copies have new
        names, so that git can still check out or merge the originals.
        """
        if not (memory := self._clone_memory):
            return False
        memory.remember_runs({n: self.runs[n] for n in self.runs.keys() - memory.list_names()})
        has_restored = False
        for run, rows in memory.iter_lost_runs(dict(self.runs), self.catalogue.by_id):
            verdicts = run.decisions and Decisions(verdicts=run.decisions.verdicts)
            fields = run.model_dump(include={"session", "revives", "revives_in"})
            # As a shard, it does not satisfy `ledger: required`.
            fields |= {"kind": "decide" if verdicts else "shard", "restored": self.make_stamp()[0]}
            self.append_run((run.time, run.commit), rows, decisions=verdicts, **fields)
            has_restored = True
        return has_restored

    @cached_property
    def _clone_memory(self) -> CloneMemory | None:
        return CloneMemory.find(self.store, self.project)

    def _select_effective_runs(self, runs: Mapping[str, Run]) -> list[tuple[str, Run]]:
        """Sort `runs`, omitting other branches' decisions and repeated copies of a restored run."""
        selected: list[tuple[str, Run]] = []
        for name, run in sorted(runs.items(), key=lambda i: (i[1].time, i[1].restored or "", i[0])):
            if run.restored and selected and selected[-1][1].time == run.time:
                continue
            if not run.needs_receipt or (self._receipts / f"{name}.json").exists():
                selected.append((name, run))
        return selected

    def _read_new_files(self) -> None:
        """Read all new files before changing any state, so that a failure can be retried."""
        store, runs = self.store, self._read_new_runs()
        unread = {run.suite for run in runs.values() if run.suite} - self.suites.keys()
        suites = {name: store.read_record("suites", name, Suite) for name in unread}
        present = store.list_names("trials")
        missing = {name for run in runs.values() for name in run.files} - present
        if missing and (missing := missing - find_replaced_files(self.runs | runs)):
            raise store.make_missing_error("trials", min(missing))
        max_threads = MAX_READ_THREADS if self.families is None else MAX_LAZY_READ_THREADS
        # A file that no run lists was written just before a crash. Its trials count.
        with pause_gc():
            files = self._read_files(
                lambda name: read_rows(store, name, self._date_cache, self.families),
                present - self.trial_files,
                # Hashing and decoding release the GIL. pyarrow's count follows OMP_NUM_THREADS.
                min(pa.cpu_count(), max_threads),
            )
            ordered = sorted(files.values(), key=lambda file: file[0])
            rows = sorted((row for _, chunk in ordered for row in chunk), key=lambda row: row.time)
            for row in rows:
                self.catalogue.apply_row(row)
        self._latest_time = max(self._latest_time, rows[-1].time if rows else "")
        self.suites |= suites
        self.trial_files |= present
        self._add_runs(runs)

    def _read_new_runs(self) -> dict[str, Run]:
        runs: dict[str, Run] = {}
        # List in this order, and before the trial files, so that a concurrent writer cannot make
        # one listing refer to a file that a later listing lacks.
        expected = self.store.list_cached("runs")
        unread = self.store.list_names("runs") - self.runs.keys()
        while True:
            new = self._read_files(lambda name: self.store.read_record("runs", name, Run), unread)
            for name, run in new.items():
                runs |= {name: run} | run.absorbed
                expected.update(run.parents, *(old.parents for old in run.absorbed.values()))
            if not (unread := expected - runs.keys() - self.runs.keys()):
                return runs

    def _read_files[Read](
        self, read: Callable[[str], Read], names: set[str], threads: int = 1
    ) -> dict[str, Read]:
        threads = DOWNLOAD_THREAD_COUNT if self.store.backend.is_shared else threads
        ordered = sorted(names)
        with ThreadPoolExecutor(threads) as executor:
            # Executors reject work after the main thread has exited.
            map_files = executor.map if threads > 1 and threading.main_thread().is_alive() else map
            results = track_progress(map_files(read, ordered), "reading the ledger")
            return dict(zip(ordered, results, strict=True))

    def _add_runs(self, runs: dict[str, Run]) -> None:
        self.runs |= runs
        self._heads |= runs.keys()
        for name, run in runs.items():
            if run.kind != "record" or run.revives or run.revives_in:
                self._events[name] = run
            self._heads.difference_update(run.parents)
            self._latest_time = max(self._latest_time, run.time)


def find_replaced_files(runs: Mapping[str, Run]) -> set[str]:
    """Return the trial files that compactions have replaced.

    A compaction may rewrite a file unchanged, and then lists it in both `replaces` and `files`.
    """
    compactions = {name: run for name, run in runs.items() if run.kind == "compact"}
    replaced: set[str] = set()
    for name, run in compactions.items():
        later_files = (other.files for other in compactions.values() if name in other.absorbed)
        replaced |= set(run.replaces).difference(run.files, *later_files)
    return replaced
