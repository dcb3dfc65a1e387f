"""A ledger wrapper that converts each LedgerError into a problem that blocks all claims."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from pytest_overfit.gate.history import save_verdicts
from pytest_overfit.gate.verdict import Report
from pytest_overfit.ledger.snapshot import LedgerSnapshot
from pytest_overfit.ledger.store import Store
from pytest_overfit.policy.resolution import Policy
from pytest_overfit.project.config import LedgerLocation, load_config, resolve_location
from pytest_overfit.utils.constants import DEFAULT_LEDGER
from pytest_overfit.utils.errors import GitError, LedgerError
from pytest_overfit.utils.formatting import format_count
from pytest_overfit.utils.git import find_ignore_rule, get_head_commit, list_committed_files

# Sample paths of ledger files, to test against git's ignore rules.
PROBE_PATHS = ("trials/0.parquet", "suites/0.json", "runs/0.json")


def describe_provenance(
    snapshot: LedgerSnapshot, location: LedgerLocation | None
) -> dict[str, str]:
    time, commit = snapshot.make_stamp()
    n_trials, n_runs = len(snapshot.catalogue.trials), len(snapshot.runs)
    name = location.name if isinstance(location, Path) else location
    size = f"{format_count(n_trials, 'trial')} from {format_count(n_runs, 'run')}"
    return {
        "time": f"{time[:19]}Z",
        "commit": commit or "none",
        "ledger": f"{name} ({size})" if name else "off",
    }


class GuardedLedger:
    """Without a `location`, the ledger starts empty and is never written.

    `initial_runs` names the runs that existed when the session began (default: all). With
    `families`, the returns of other families are loaded lazily.
    """

    def __init__(
        self,
        location: LedgerLocation | None,
        root: Path,
        policy: Policy,
        initial_runs: set[str] | None = None,
        families: Collection[str] | None = None,
    ) -> None:
        self._families = families
        self._location, self._root, self._initial_runs = location, root, initial_runs
        self._git_problems: list[str] = []
        self._restored_count = 0
        self.reload_snapshot()
        self._restore_lost_runs()
        self.apply_policy(policy)

    def apply_policy(self, policy: Policy) -> None:
        """Set `is_required`, and `is_missing` if a required ledger did not exist.

        If it is missing, trials are written as a shard run, so the next run still finds it missing.
        """
        self._requirement = policy.resolve_team(None).values["ledger"]
        # A mistyped prefix or a missing bucket would otherwise read as an empty ledger.
        self.is_required = self._requirement.value == "required" or isinstance(self._location, str)
        self._committed_runs = self._list_committed_runs() if self.is_required else set()
        runs = self.snapshot.runs
        initial = runs.keys() if self._initial_runs is None else runs.keys() & self._initial_runs
        # Shard runs create a ledger anywhere, so they do not satisfy `ledger: required`.
        self.is_missing = self.is_required and not any(
            name in self._committed_runs or runs[name].kind not in ("shard", "decide")
            for name in initial
        )

    @staticmethod
    def list_runs(location: LedgerLocation | None) -> set[str]:
        try:
            return Store(location).list_names("runs") if location else set()
        except LedgerError:
            return set()  # `refresh_snapshot` reports the error.

    def reload_snapshot(self) -> None:
        self._errors: list[str] = []
        self.snapshot = LedgerSnapshot(self._location or self._root, self._root, self._families)
        self.refresh_snapshot()

    def refresh_snapshot(self) -> None:
        try:
            if self._location and not self._errors:
                self.snapshot.refresh()
        except LedgerError as error:
            self._errors.append(str(error))
            # Continue with an empty snapshot, so that new trials are still written.
            self.snapshot = LedgerSnapshot(self.snapshot.store.location, self._root)

    def try_write(self, save: Callable[[], None]) -> None:
        try:
            if self._location:
                save()
        except LedgerError as error:
            self._errors.append(str(error))

    def save_report(self, report: Report) -> Report:
        """Write the verdicts, and return `report` with any write error added to its problems."""
        if self._errors or self.snapshot.is_empty:
            return report
        self.try_write(lambda: save_verdicts(self.snapshot, report))
        return replace(report, problems=report.problems + self._strip_root(self._errors))

    def list_problems(self, *, may_be_new: bool = False) -> list[str]:
        problems = self._errors + self._git_problems
        if not (problems or may_be_new):
            problems += self._check_requirement() if self.is_required else ()
            problems += self._check_default_ledger()
        return self._strip_root(problems)

    def get_provenance(self) -> dict[str, str]:
        restored = format_count(self._restored_count, "trial")
        provenance = describe_provenance(self.snapshot, self._location)
        return {"restored": restored} | provenance if self._restored_count else provenance

    def _restore_lost_runs(self) -> None:
        if not self._location:
            return
        try:
            get_head_commit(self._root)
        except GitError as error:
            cause = " ".join(str(error).split())
            self._git_problems.append(f"the ledger needs git in this repository, and {cause}")
        trial_count = len(self.snapshot.catalogue.trials)
        try:
            if not self._errors and self.snapshot.restore_lost_runs():
                self.reload_snapshot()
                self._restored_count = max(len(self.snapshot.catalogue.trials) - trial_count, 0)
        except LedgerError as error:
            self._errors.append(str(error))

    def _check_default_ledger(self) -> Iterator[str]:
        """Yield a problem if the project has moved its ledger, and left runs in the default one."""
        location, default = self._location, self._root / DEFAULT_LEDGER
        if location is None or location == default:
            return
        if not (absent := self.list_runs(default) - self.snapshot.runs.keys()):
            return
        if (
            isinstance(location, str)
            or resolve_location(location, self._root) == load_config(self._root).ledger_location
        ):
            yield (
                f"{default} holds {format_count(len(absent), 'run')} that the ledger at {location} "
                f"lacks. Bring their trials over: pytest-overfit ledger merge {default}"
            )

    def _check_requirement(self) -> Iterator[str]:
        """Yield the reason why a required ledger may be incomplete, if any."""
        path, source = self._location, self._requirement.location
        if path is None:
            yield f"the ledger is off, and {source} requires it"
        elif absent := self._committed_runs - self.snapshot.runs.keys():
            yield (
                f"the ledger at {path} lacks {format_count(len(absent), 'run record')} of the last "
                f"commit, and {source} requires one that is whole. Run git restore {path}"
            )
        elif self.is_missing and isinstance(path, str):
            yield (
                f"there is no ledger at {path}. Check its bucket and prefix; or, if it is new, run "
                "pytest-overfit init"
            )
        elif self.is_missing:
            yield (
                f"there was no ledger at {path}, and {source} requires one. Restore it; or, if "
                "there are no earlier trials, run pytest-overfit init"
            )
        elif isinstance(path, Path) and (
            rule := find_ignore_rule(self._root, [path / name for name in PROBE_PATHS])
        ):
            yield (
                f"git ignores files of the ledger ({rule}), so trials would not be committed, and "
                f"{source} requires them. Add !{path}/ and !{path}/** to .gitignore"
            )

    def _list_committed_runs(self) -> set[str]:
        if self._git_problems or not isinstance(self._location, Path):
            return set()
        files = list_committed_files(self._root, self._location / "runs")
        return {file.stem for file in files if file.suffix == ".json"}

    def _strip_root(self, problems: Iterable[str]) -> list[str]:
        """Make the paths in `problems` relative to the root, because reports are shared."""
        return [problem.replace(f"{self._root}{os.sep}", "") for problem in problems]
