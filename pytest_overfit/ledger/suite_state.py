"""What each test last recorded, over one run or many."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import starmap
from typing import NamedTuple

from pytest_overfit.ledger.catalogue import Catalogue, StoredTrial
from pytest_overfit.ledger.records import Claim, CollectedTest, Suite, Window, get_test_file
from pytest_overfit.ledger.snapshot import LedgerSnapshot
from pytest_overfit.project.source_index import find_changed_sources
from pytest_overfit.trials.model import Trial
from pytest_overfit.utils.errors import LedgerError, OverfitError
from pytest_overfit.utils.git import run_git


def list_latest_suites(snapshot: LedgerSnapshot) -> list[tuple[Suite, list[Window]]]:
    """Return each suite of the current branch with its latest run's windows, newest first.

    All runs of a local ledger qualify, because git versions it. A shared ledger is filtered by
    commit history. Colleagues may share a commit, so runs whose sources are unchanged sort first.
    """
    runs = snapshot.reduce_log().test_runs[::-1]
    if snapshot.store.backend.is_shared and runs:
        history: set[str | None] = {None}
        with suppress(OverfitError):
            history = {*run_git(snapshot.project, "rev-list", "HEAD").decode().split()}

        @cache
        def has_changed(path: str, digest: str) -> bool:
            return bool(find_changed_sources({path: digest}, snapshot.project))

        runs = [(run, suite) for run, suite in runs if run.commit in history]
        runs.sort(key=lambda pair: any(starmap(has_changed, pair[1].sources.items())))
    newest: dict[int, tuple[Suite, list[Window]]] = {}
    for run, suite in runs:
        newest.setdefault(id(suite), (suite, run.windows))
    return list(newest.values())


class FamilyMember(NamedTuple):
    """A trial as currently recorded; if no test records it, its latest variant on all dates."""

    stored: StoredTrial
    window: Window
    variant: str | None = ""

    def to_trial(self) -> Trial:
        return self.stored.to_trial(self.window, self.variant)

    def truncate(self, window: Window) -> FamilyMember:
        """Return the member up to the end of `window`, unless it starts after that.

        Dates of `window` that a rolling window has since dropped are restored.
        """
        dates = self.stored.series.dates
        if dates is None or not window or dates[0] > window[-1][1]:
            return self
        start = min(window[0][0], self.window[0][0]) if self.window else int(dates[0])
        first, last = dates.searchsorted([start, window[-1][1] + 1])
        return (
            self._replace(window=((int(dates[first]), int(dates[last - 1])),))
            if first < last
            else self
        )


class RecordedTrial(NamedTuple):
    """A `TrialRef` with its trial and window resolved."""

    stored: StoredTrial
    window: Window
    family: str | None
    selected: bool
    pieces: int
    variant: str = ""

    @property
    def member(self) -> FamilyMember:
        return FamilyMember(self.stored, self.window, self.variant)

    def to_trial(self) -> Trial:
        return self.stored.to_trial(self.window, self.variant)


@dataclass
class SuiteState:
    tests: dict[str, CollectedTest] = field(default_factory=dict)
    recorded: dict[str, list[RecordedTrial]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)
    plugins: dict[str, list[str]] = field(default_factory=dict)
    """For each test that ran, the custom checks that were active."""
    suite_by_test: dict[str, Suite] = field(default_factory=dict, compare=False)
    """For each test, the suite that its state comes from."""
    files: set[str] = field(default_factory=set, compare=False)

    def get_recorded(self, test: str) -> list[RecordedTrial]:
        owners = (test, *self.tests[test].fixtures) if test in self.tests else ()
        return [record for owner in owners for record in self.recorded.get(owner, [])]

    def is_complete(self, test: str) -> bool:
        """Return whether `test` has recorded all of its trials."""
        outcome = self.tests[test].outcome if test in self.tests else "left out"
        return outcome in ("ran", "skipped") or (outcome == "failed" and test in self.recorded)


def load_state(
    snapshot: LedgerSnapshot, newest: Sequence[tuple[Suite, list[Window]]] = ()
) -> SuiteState:
    """Return the latest record of each test whose file still exists, after the `newest` runs."""
    runs = list_latest_suites(snapshot)
    files = {path for suite, _ in runs for path in suite.files}
    deleted_files = {path for path in files if not (snapshot.project / path).exists()}
    return build_state([*newest, *runs], snapshot.catalogue, deleted_files)


def build_state(
    runs: Iterable[tuple[Suite, list[Window]]],
    catalogue: Catalogue,
    deleted_files: Iterable[str] = (),
) -> SuiteState:
    """Take each test from the first of `runs` (newest first) that did not leave it out.

    Tests in `deleted_files` are dropped.
    """
    state = SuiteState(files=set(deleted_files))
    for suite, windows in runs:
        # A newer run that collected a file determines which of its tests and claims exist.
        for name, claim in sorted(suite.claims.items(), key=lambda c: (c[1].path, c[1].line)):
            if claim.path not in state.files:
                state.claims.setdefault(name, claim)
        resolved_owners: set[str] = set()
        for name, test in suite.tests.items():
            newer_test = state.tests.get(name)
            if newer_test is None:
                if get_test_file(name) in state.files:
                    continue
            elif newer_test.outcome != "left out" or test.outcome == "left out":
                continue
            state.tests[name], state.suite_by_test[name] = test, suite
            if test.outcome != "left out":
                state.plugins[name] = suite.plugins
            for owner in (name, *test.fixtures):
                if owner in suite.refs and owner not in resolved_owners:
                    # Each shard may have added its own trials through one fixture's recorder.
                    resolved_owners.add(owner)
                    refs = resolve_refs(suite, owner, windows, catalogue)
                    merged = state.recorded.get(owner, []) + refs
                    state.recorded[owner] = list(dict.fromkeys(merged))
                if owner in suite.errors:
                    state.errors.setdefault(owner, suite.errors[owner])
        state.files.update(suite.files)
    return state


def resolve_refs(
    suite: Suite, owner: str, windows: list[Window], catalogue: Catalogue
) -> list[RecordedTrial]:
    try:
        return [
            RecordedTrial(catalogue.by_id[ref.trial], windows[ref.window], *ref[2:])
            for ref in suite.refs[owner]
        ]
    except KeyError, IndexError:
        raise LedgerError(f"the ledger lacks a trial that {owner} recorded") from None
