"""The registry of built-in rules, and their inputs: a project and its diff from a git ref."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from pytest_overfit.gate.verdict import Rule
from pytest_overfit.ledger.records import Run
from pytest_overfit.ledger.snapshot import LedgerSnapshot
from pytest_overfit.policy.loader import EmptyPolicyError, load_policy
from pytest_overfit.policy.resolution import Policy
from pytest_overfit.project.config import CONFIG_FILES, LedgerLocation, load_config, parse_location
from pytest_overfit.project.git_snapshot import GitSnapshot, find_merge_base
from pytest_overfit.project.source_index import (
    Definition,
    index_file,
    index_source,
    iter_python_files,
)
from pytest_overfit.utils.constants import DEFAULT_LEDGER
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.git import find_repository_root, run_git

BUILT_IN_RULES: dict[str, Rule] = {}


def register_rule[F: Callable[..., Any]](
    code: str, name: str, fix: str, *args: Any, **kwargs: Any
) -> Callable[[F], F]:
    """Return a decorator that adds a `Rule` with these fields to BUILT_IN_RULES, by `code`."""

    def register_function(find: F) -> F:
        BUILT_IN_RULES[code] = Rule(code, name, find, fix, *args, **kwargs)
        return find

    return register_function


@dataclass(frozen=True)
class Project:
    root: Path
    policy: Policy
    snapshot: LedgerSnapshot
    recorded_claims: Collection[str]
    rules: Collection[Rule]
    check_names: Collection[str] | None
    """None when a plugin may add checks of any name."""
    today: date

    @property
    def rule_names(self) -> set[str]:
        return {label for rule in self.rules for label in (rule.code, rule.name)}

    @cached_property
    def python_files(self) -> list[str]:
        paths = iter_python_files(self.root, excluded=[".*", "node_modules"])
        return sorted(path.relative_to(self.root).as_posix() for path in paths)


class ChangedFile(NamedTuple):
    path: str
    before: dict[str, Definition]
    after: dict[str, Definition]


class PathOverrides(NamedTuple):
    """Paths from the command line, which apply to both sides of the diff."""

    policy: Path | None
    ledger: LedgerLocation | None


class ProjectDiff:
    """The project against `commit`, whose pytest settings locate the old policy and ledger."""

    def __init__(
        self, project: Project, ref: str, commit: str, snapshot: GitSnapshot, paths: PathOverrides
    ) -> None:
        self.project, self.ref, self.commit, self.snapshot = project, ref, commit, snapshot
        root = project.root
        for name in CONFIG_FILES:
            snapshot.check_out_path(root / name)
        self.old_settings = config = load_config(snapshot.to_mirror_path(root))._replace(root=root)
        self.old_ledger = paths.ledger or parse_location(config.ledger or DEFAULT_LEDGER, root)
        self.old_policy = project.policy.with_documents([])
        self.policy_error: str | None = None
        """Why the old policy failed to load. `old_policy` then has the built-in defaults."""
        try:
            self._load_old_policy(paths.policy or config.policy_path)
        except EmptyPolicyError:
            pass  # It set nothing that could be loosened.
        except OverfitError as error:
            self.policy_error = str(error)

    def _load_old_policy(self, path: Path) -> None:
        snapshot, checks = self.snapshot, self.project.policy.custom_checks
        mirror_path = snapshot.to_mirror_path(path)
        try:
            snapshot.read_bytes(path)
        except FileNotFoundError:
            if not mirror_path.is_symlink():
                return
        old_root = snapshot.to_mirror_path(self.project.root)
        self.old_policy = load_policy(mirror_path, old_root, snapshot.read_bytes, checks)

    @cached_property
    def old_ledger_files(self) -> list[Path]:
        """The ledger files at the commit. Raises OverfitError if they cannot be listed."""
        location = self.old_ledger
        return self.snapshot.list_files(location) if isinstance(location, Path) else []

    @cached_property
    def new_runs(self) -> list[Run]:
        """Runs added since the commit, oldest first. An unversioned ledger is filtered by time."""
        ledger = self.project.snapshot
        try:
            old_ids = {file.stem for file in self.old_ledger_files}
        except OverfitError:
            return []  # ledger-rewritten reports it.
        for run_id in old_ids & ledger.runs.keys():
            old_ids.update(ledger.runs[run_id].absorbed)
        runs = [run for run_id, run in ledger.list_runs() if run_id not in old_ids]
        if isinstance(self.old_ledger, Path) and self.snapshot.is_versioned(self.old_ledger):
            return runs
        output = run_git(self.project.root, "show", "--no-patch", "--format=%ct", self.commit)
        commit_time = int(output.split()[-1])
        return [run for run in runs if datetime.fromisoformat(run.time).timestamp() > commit_time]

    @cached_property
    def changed_files(self) -> list[ChangedFile]:
        """The Python files that differ, with their definitions."""
        root, changed = self.project.root, []
        for file in self.snapshot.iter_changed_files("*.py"):
            if file.is_relative_to(root):
                path = file.relative_to(root).as_posix()
                source = self.snapshot.read_bytes(file) if self.snapshot.list_files(file) else b""
                after = index_file(root, path)
                changed.append(ChangedFile(path, index_source(source, path), after))
        return changed


@contextmanager
def open_diff(project: Project, ref: str, overrides: PathOverrides) -> Iterator[ProjectDiff]:
    commit = find_merge_base(project.root, ref)
    repository = find_repository_root(project.root) or project.root
    with TemporaryDirectory() as directory:
        snapshot = GitSnapshot(repository, commit, Path(directory))
        yield ProjectDiff(project, ref, commit, snapshot, overrides)
