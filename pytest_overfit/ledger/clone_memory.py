"""A git clone's copy of the runs that it has seen, which outlives `git reset` and `git clean`."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from pytest_overfit.ledger.backends import LocalStorageBackend
from pytest_overfit.ledger.parquet_codec import Row, read_rows
from pytest_overfit.ledger.records import FileKind, Run
from pytest_overfit.ledger.store import File, Store
from pytest_overfit.utils.errors import GitError, LedgerError
from pytest_overfit.utils.git import find_git_directory, find_repository_root

MEMORY_DIRECTORY = "pytest-overfit"


class CloneMemory:
    """Holds, in `path`, the runs of `ledger` that have trials or verdicts."""

    def __init__(self, ledger: Store, path: Path) -> None:
        self._ledger, self._memory = ledger, Store(path)
        self._writer = LocalStorageBackend(path, is_durable=False)

    @classmethod
    def find(cls, ledger: Store, project: Path) -> Self | None:
        """Return the memory of `ledger`, or None if it is not in the work tree of `project`."""
        with suppress(GitError):  # The gate reports it. Trials must be stored regardless.
            if isinstance(ledger.location, Path) and (root := find_repository_root(project)):
                location, git_directory = ledger.location.resolve(), find_git_directory(project)
                if git_directory and location.is_relative_to(root):
                    path = git_directory / MEMORY_DIRECTORY / location.relative_to(root)
                    return cls(ledger, path)
        return None

    def remember_runs(self, runs: Mapping[str, Run]) -> None:
        for name, run in runs.items():
            has_content = run.files or (run.decisions and run.decisions.verdicts)
            if not has_content or run.kind == "compact":
                continue
            names: list[tuple[FileKind, str]] = [("trials", file) for file in run.files]
            files = (File(*key, self._ledger.read(*key)) for key in [*names, ("runs", name)])
            # `.git` may be read-only, and a compaction may have replaced the files.
            with suppress(OSError, LedgerError):
                self._writer.write((file.key, file.content) for file in files)

    def list_names(self) -> set[str]:
        return self._memory.list_names("runs")

    def iter_lost_runs(
        self, runs: Mapping[str, Run], trial_ids: Collection[str]
    ) -> Iterator[tuple[Run, list[Row]]]:
        """Yield, oldest first, the remembered runs that are not among `runs`, with their rows.

        A run's time identifies it, since a restored run has another name. `trial_ids` are those
        of the ledger: a row that extends a trial which is stored nowhere is omitted.
        """
        names = self.list_names() - runs.keys()
        absent = {r.time: r for r in (self._memory.read_record("runs", n, Run) for n in names)}
        known_ids = set(trial_ids) if absent else set()
        for time in sorted(absent.keys() - {run.time for run in runs.values()}):
            run = absent[time]
            rows = [row for name in run.files for row in read_rows(self._memory, name, {})[1]]
            known_ids.update(row.trial for row in rows if row.origin and row.series)
            yield run, [row for row in rows if row.trial in known_ids]
