"""The state that results from applying the run log in order."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, takewhile
from typing import Any, NamedTuple

from pytest_overfit.ledger.catalogue import Catalogue, StoredTrial
from pytest_overfit.ledger.migration import list_claim_trials
from pytest_overfit.ledger.records import (
    Approval,
    ClaimState,
    Decisions,
    Retirement,
    Run,
    Suite,
    VerdictRecord,
    Withdrawal,
)


class LedgerState:
    """The result of applying `runs`, oldest first. `suites` are those that the runs refer to."""

    def __init__(
        self, runs: Sequence[Run], suites: Mapping[str, Suite], catalogue: Catalogue
    ) -> None:
        self._catalogue = catalogue
        self.test_runs: list[tuple[Run, Suite]] = []
        self.verdicts: dict[str, list[tuple[str, VerdictRecord]]] = defaultdict(list)
        """By claim, with their times."""
        self.claim_states: list[tuple[str, ClaimState]] = []
        """Oldest first, with their times."""
        self.renames: dict[str, set[str]] = defaultdict(set)
        """By the id of an approved claim, the ids under which it was since judged or decided."""
        self.approved: dict[str, ApprovalEvent] = {}
        self.withdrawn: dict[str, WithdrawalEvent] = {}
        """By claim. A decision replaces the earlier ones on its claim and trials."""
        self.approval_history: list[ApprovalEvent] = []
        """Every approval, including the replaced and the withdrawn ones."""
        self.portfolios: dict[str, list[ApprovalEvent]] = {}
        """By the time of an approval, the other approvals that then applied."""
        self.retirements: list[Run] = []
        self.fully_retired: dict[StoredTrial, Run] = {}
        """The trials that are retired from every family."""
        self.retired_from: dict[StoredTrial, dict[str, Run]] = defaultdict(dict)
        """By trial and family, the run that retired the trial from that family."""
        self.moved_to: dict[StoredTrial, set[str]] = defaultdict(set)
        """The families that such trials count in, since they or an alternative were re-recorded."""
        self._ever_retired = {s for run in runs for s in self._get_retired_by(run)}
        for run in runs:
            if run.suite:
                self.test_runs.append((run, suites[run.suite]))
            if run.decisions:
                self._apply_decisions(run, run.decisions)
            if run.retirement:
                self._retire_trials(run, run.retirement)
            self._revive_trials(self._get_trials(run.revives))
            for family, ids in run.revives_in.items():
                self._revive_in_family(family, self._get_trials(ids))

    def get_retired_trials(self) -> set[StoredTrial]:
        """Return the trials that are retired from at least one family."""
        return {s for s, runs in self.retired_from.items() if runs}.union(self.fully_retired)

    def list_failure_times(self, trials: Container[StoredTrial], level: float) -> list[str]:
        """Return when any claim was blocked on one of `trials`, with a FWER above `level`."""
        return sorted(
            time
            for time, verdict in chain.from_iterable(self.verdicts.values())
            if verdict.status == "blocked"
            and verdict.fwer > level
            and self._catalogue.by_id.get(verdict.trial) in trials
        )

    def get_revival_fields(self, recorded: Mapping[StoredTrial, set[str]]) -> dict[str, Any]:
        """Return the revival fields, if any, of a run that records the trials in `recorded`."""
        revives_in = defaultdict(list)
        for stored in sorted(recorded.keys() & self.retired_from.keys(), key=lambda s: s.id):
            retired_from = self.retired_from[stored]
            for family in (
                recorded[stored] - self.moved_to.get(stored, set()) if retired_from else ()
            ):
                revives_in[family].append(stored.id)
        revives = sorted(stored.id for stored in recorded.keys() & self.fully_retired.keys())
        return {"revives": revives, "revives_in": revives_in} if revives or revives_in else {}

    def _apply_decisions(self, run: Run, decisions: Decisions) -> None:
        for verdict in decisions.verdicts:
            self.verdicts[verdict.claim].append((run.time, verdict))
        for state in decisions.states:
            self.claim_states.append((run.time, state))
            if state.approved_as:
                self.renames[state.approved_as].add(state.claim)
        if (approval := decisions.approval) and approval.approved_as:
            self.renames[approval.approved_as].add(approval.verdict.claim)
        if (withdrawal := decisions.withdrawal) and withdrawal.approved_as:
            self.renames[withdrawal.approved_as].add(withdrawal.claim)
        if approval:
            event = ApprovalEvent(approval, run.time, run.commit)
            self.withdrawn.pop(approval.verdict.claim, None)
            self.approved.pop(approval.approved_as or "", None)
            self.portfolios[run.time] = [
                other for claim, other in self.approved.items() if claim != approval.verdict.claim
            ]
            self.approved[approval.verdict.claim] = event
            self.approval_history.append(event)
        if withdrawal:
            ids = withdrawal.trials
            suites = (suite for _, suite in reversed(self.test_runs))
            covered = self._get_trials(
                list_claim_trials(withdrawal.claim, suites) if ids is None else ids
            )
            for claim in self.approved.keys() & {withdrawal.claim, withdrawal.approved_as}:
                approved = self._catalogue.by_id.get(self.approved[claim].approval.verdict.trial)
                if ids is None or approved in covered:
                    del self.approved[claim]
            self.withdrawn[withdrawal.claim] = WithdrawalEvent(
                withdrawal, run.time, run.commit, frozenset(covered)
            )

    def _retire_trials(self, run: Run, retirement: Retirement) -> None:
        self.retirements.append(run)
        trials, family = self._get_retired_by(run), retirement.family
        for stored in trials:
            if family is None:
                self.fully_retired[stored] = run
            else:
                self.retired_from[stored][family] = run
                self.moved_to[stored].discard(family)
        # What another test recorded unknown to the retirement, as on a branch, was recorded again.
        known = {
            (stored, test, name)
            for test, name, ids in retirement.sources or ()
            for stored in self._get_trials(ids)
        }
        unknown = defaultdict(list)
        for stored in trials if known else ():
            for test, name in stored.sources:
                if (stored, test, name) not in known:
                    unknown[name].append(stored)
        for name, recorded in sorted(unknown.items()):
            if family:
                self._revive_in_family(name, recorded)
            else:
                self._revive_trials(recorded)

    def _revive_trials(self, trials: list[StoredTrial]) -> None:
        pairs = ((self.fully_retired[s], s) for s in trials if s in self.fully_retired)
        for run, revived in _group_by_run(pairs):
            remaining = [s for s in self._get_retired_by(run) if self.fully_retired.get(s) is run]
            for stored in revived + self._find_alternatives(revived, remaining, run):
                self.fully_retired.pop(stored, None)

    def _revive_in_family(self, family: str, trials: list[StoredTrial]) -> None:
        pairs = ((run, s) for s in trials for run in self.retired_from[s].values())
        for run, revived in _group_by_run(pairs):
            retired = self._get_retired_by(run)
            remaining = [s for s in retired if any(r is run for r in self.retired_from[s].values())]
            for stored in revived + self._find_alternatives(revived, remaining, run):
                self.retired_from[stored].pop(family, None)
                self.moved_to[stored].add(family)

    def _find_alternatives(
        self, revived: list[StoredTrial], retired: list[StoredTrial], run: Run
    ) -> list[StoredTrial]:
        """Return the trials in `retired` that `revived` may have been selected from.

        An alternative shares a family with `revived`. Old versions of a configuration that counts
        again are excluded, because they result from a fixed bug.
        """
        assert run.retirement is not None
        if run.retirement.unrecorded:
            return []
        families = {origin.family for stored in revived for origin in stored.origins}
        alternatives = [
            s for s in retired if any(origin.family in families for origin in s.origins)
        ]
        if run.retirement.family:
            alternatives = _filter_same_search(alternatives, revived)
        return [
            s for s in alternatives if self._ever_retired.issuperset(self._iter_later_versions(s))
        ]

    def _iter_later_versions(self, stored: StoredTrial) -> Iterator[StoredTrial]:
        tests = {origin.test for origin in stored.origins}
        later_versions = takewhile(
            lambda new: new is not stored, self._catalogue.versions[stored.key][::-1]
        )
        return (
            new for new in later_versions if any(origin.test in tests for origin in new.origins)
        )

    def _get_retired_by(self, run: Run) -> list[StoredTrial]:
        return self._get_trials(run.retirement.trials if run.retirement else [])

    def _get_trials(self, ids: list[str]) -> list[StoredTrial]:
        return [self._catalogue.by_id[id_] for id_ in ids if id_ in self._catalogue.by_id]


def _filter_same_search(trials: list[StoredTrial], revived: list[StoredTrial]) -> list[StoredTrial]:
    """Keep the `trials` that overlap a `revived` trial in dates and equal it in `adaptive`.

    This excludes a search that leaked into a holdout: an optimiser's, or one on other dates.
    """
    spans = {_get_search_range(stored) for stored in revived if not stored.is_attempt}

    def is_disjoint(stored: StoredTrial) -> bool:
        adaptive, first, last = _get_search_range(stored)
        return not any(adaptive == flag and first <= hi and lo <= last for flag, lo, hi in spans)

    disjoint = set(filter(is_disjoint, trials))
    # An attempt has no dates, so it is excluded whenever any trial is.
    return [s for s in trials if not (disjoint if s.is_attempt else s in disjoint)]


def _get_search_range(stored: StoredTrial) -> tuple[bool, float, float]:
    """Return `(adaptive, first date, last date)`. The range of an undated trial is unbounded."""
    dates = stored.series.dates
    first, last = (-math.inf, math.inf) if dates is None else (int(dates[0]), int(dates[-1]))
    return stored.adaptive, first, last


def _group_by_run(pairs: Iterable[tuple[Run, StoredTrial]]) -> list[tuple[Run, list[StoredTrial]]]:
    groups: dict[int, tuple[Run, list[StoredTrial]]] = {}
    for run, stored in pairs:
        groups.setdefault(id(run), (run, []))[1].append(stored)
    return list(groups.values())


class ApprovalEvent(NamedTuple):
    approval: Approval
    time: str
    commit: str | None


class WithdrawalEvent(NamedTuple):
    withdrawal: Withdrawal
    time: str
    commit: str | None
    trials: frozenset[StoredTrial]
    """The trials that it covers."""
