"""Merging and compacting ledgers. Neither changes the content of a trial or a run."""

from collections.abc import Sequence
from contextlib import suppress

from pytest_overfit.ledger.records import SUFFIXES, FileKind, Run
from pytest_overfit.ledger.snapshot import LedgerSnapshot, find_replaced_files
from pytest_overfit.ledger.store import File, Store
from pytest_overfit.utils.errors import LedgerError


def merge_ledgers(target: LedgerSnapshot, sources: Sequence[LedgerSnapshot]) -> int:
    """Copy the files that are missing or damaged in `target`, and return their count."""
    store = target.store
    try:
        target.refresh()
        is_intact, runs = True, target.runs
    except LedgerError:
        is_intact, runs = False, _read_valid_runs(store)
    superseded = find_replaced_files(runs).union(*(run.absorbed for run in runs.values()))
    copy_count = 0
    for kind in SUFFIXES:
        present = store.list_names(kind)
        for source in sources:
            names = source.store.list_names(kind) - superseded
            names -= {n for n in names & present if is_intact or _is_readable(store, kind, n)}
            store.write(File(kind, name, source.store.read(kind, name)) for name in names)
            present |= names
            copy_count += len(names)
    if not is_intact:
        LedgerSnapshot(store.location, families=()).refresh()  # Raises if damage remains.
    return copy_count


def compact_ledger(snapshot: LedgerSnapshot) -> int:
    """Rewrite the ledger as one run, delete replaced files, and return the drop in file count."""
    store = snapshot.store
    old_files, old_runs = set(snapshot.trial_files), store.list_names("runs") & snapshot.runs.keys()
    if len(old_files) <= 1 and len(old_runs) <= 1:
        return 0
    absorbed = {
        name: run.model_copy(update={"absorbed": {}}) for name, run in snapshot.runs.items()
    }
    rows = snapshot.catalogue.to_rows()
    name = snapshot.append_run(
        snapshot.make_stamp(), rows, kind="compact", replaces=sorted(old_files), absorbed=absorbed
    )
    new_files = set(snapshot.runs[name].files)
    for old in old_runs:
        store.delete("runs", old)
    for old in old_files - new_files:
        store.delete("trials", old)
    return len(old_files) + len(old_runs) - len(new_files) - 1


def _read_valid_runs(store: Store) -> dict[str, Run]:
    runs: dict[str, Run] = {}
    for name in store.list_names("runs"):
        with suppress(LedgerError):
            runs[name] = store.read_record("runs", name, Run)
            runs |= runs[name].absorbed
    return runs


def _is_readable(store: Store, kind: FileKind, name: str) -> bool:
    try:
        return bool(store.read(kind, name))
    except LedgerError:
        return False
