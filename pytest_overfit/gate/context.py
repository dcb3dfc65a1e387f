"""The inputs of a run: the ledger, the currently recorded trials, and the policy."""

from collections.abc import Iterable
from dataclasses import fields
from functools import cached_property
from typing import NamedTuple

from pytest_overfit.analysis.assessment import Settings
from pytest_overfit.analysis.family import Adjustments, Family
from pytest_overfit.inputs.auxiliary_series import Factors
from pytest_overfit.inputs.conversion import read_factors
from pytest_overfit.ledger.catalogue import MAX_VERSIONS, StoredTrial
from pytest_overfit.ledger.membership import Membership
from pytest_overfit.ledger.records import DEFAULT_FAMILY, Claim, Run, Window, get_test_file
from pytest_overfit.ledger.sessions import SessionIndex
from pytest_overfit.ledger.snapshot import LedgerSnapshot
from pytest_overfit.ledger.suite_state import FamilyMember, SuiteState
from pytest_overfit.policy.resolution import Policy, ResolvedPolicy
from pytest_overfit.trials.model import NO_RETURNS, Series, Trial
from pytest_overfit.trials.similarity import compare_series
from pytest_overfit.utils.progress import pause_gc


def is_replayed_search(stored: StoredTrial) -> bool:
    return bool(stored.replay and stored.replay.search)


def deduplicate_searches(trials: list[StoredTrial], sessions: SessionIndex) -> list[StoredTrial]:
    """Keep only the first of the unreplayed adaptive trials of each session.

    The winner of a replayed search has a valid p-value, and needs a correction only for the number
    of searches. Otherwise the optimiser's trials would be counted twice.
    """
    first: dict[str, StoredTrial] = {}
    return [
        s
        for s in trials
        if not _is_unreplayed_adaptive(s) or first.setdefault(sessions.get_start_time(s), s) is s
    ]


def _is_unreplayed_adaptive(stored: StoredTrial) -> bool:
    return stored.adaptive and not is_replayed_search(stored)


def get_settings(policy: ResolvedPolicy) -> Settings:
    return Settings(**{field.name: policy[field.name] for field in fields(Settings)})


def get_default_family(policy: Policy, node_id: str, marker_family: str | None) -> str:
    return marker_family or policy.get_team(get_test_file(node_id)) or DEFAULT_FAMILY


class InterimLook(NamedTuple):
    """The time of a run and the window on which it evaluated a trial."""

    time: str
    window: Window


class TrialGroup(NamedTuple):
    """A family, or the trials that were retired together."""

    counted: list[StoredTrial]
    """The trials added to the count of a claim that this group explains."""
    observed: list[StoredTrial]
    """The trials from which a claim may have been derived."""

    @property
    def with_returns(self) -> list[StoredTrial]:
        return [stored for stored in self.observed if not stored.is_attempt]


class AssembledFamily(NamedTuple):
    members: list[FamilyMember]
    family: Family
    indices: dict[FamilyMember, int]
    """The index in `family.trials` of each member with returns."""


class RunContext:
    """`state` is the suite to evaluate, and `previous_state` the one stored before this run.

    `missing` holds the missing-value codes of the factors file.
    """

    def __init__(
        self,
        snapshot: LedgerSnapshot,
        state: SuiteState,
        policy: Policy,
        previous_state: SuiteState | None = None,
        missing: tuple[float, ...] | None = None,
    ) -> None:
        self._missing_codes = missing
        self.previous_state = previous_state or SuiteState()
        self.snapshot, self.state, self.policy = snapshot, state, policy
        self.catalogue = snapshot.catalogue
        self.membership = Membership(snapshot, state, self.previous_state, self.get_family)
        self._family_cache: dict[tuple[tuple[str, ...], Adjustments, bool], AssembledFamily] = {}
        self.ledger_state = self.membership.ledger_state
        self.first_look_cache: dict[
            tuple[Family, InterimLook], tuple[list[FamilyMember], Family]
        ] = {}
        """Families as of a claim's first interim look."""
        self.claim_to_approve: str | None = None
        """If set, only this claim is judged: afresh, even if it was approved or withdrawn."""
        self.approved_returns: dict[tuple[str, str], Series] = {}
        """A cache, by the time and the claim of an approval."""
        self._factors: dict[str, Factors] = {}

    def get_family(self, test: str) -> str:
        return get_default_family(self.policy, test, self.state.tests[test].family)

    @cached_property
    def trial_groups(self) -> dict[str, TrialGroup]:
        """Families and retirements by name. Superseded retired trials are not counted."""
        membership = self.membership
        groups = {name: TrialGroup(trials, trials) for name, trials in membership.families.items()}
        for stored, run in membership.retired.items():
            if run.retirement and not run.retirement.unrecorded:
                group = groups.setdefault(f"retired on {run.time[:19]}", TrialGroup([], []))
                group.observed.append(stored)
                group.counted.extend([] if membership.is_superseded(stored) else [stored])
        return groups

    def find_previous_versions(
        self, member: FamilyMember, others: Iterable[StoredTrial] = ()
    ) -> list[StoredTrial]:
        """Return the near-duplicates of `member` among its config's versions and `others`."""
        stored, retired = member.stored, self.membership.retired
        versions = [s for key in stored.keys for s in self.catalogue.versions.get(key, [])]
        candidates = dict.fromkeys([*versions[:1], *versions[-MAX_VERSIONS:], *others])
        return [
            version
            for version in candidates
            if version is not stored
            and version not in retired
            and compare_series(version.series, stored.series, exact=True).relation
        ]

    @cached_property
    def claim_ids(self) -> set[str]:
        """The IDs of this run's claims, and of stored claims in files that it did not collect."""
        previous = self.previous_state.claims
        uncollected = {name for name in previous if previous[name].path not in self.state.files}
        return uncollected.union(self.state.claims)

    def may_have_claim(self, name: str) -> bool:
        """Return whether claim `name` exists, or may be in a file that was not collected."""
        path, state = get_test_file(name), self.state
        # A module that skipped itself is listed as a test.
        is_collected = path in state.files and path not in state.tests
        return name in self.claim_ids or (not is_collected and (self.policy.root / path).exists())

    def get_claim(self, name: str) -> Claim:
        return self.state.claims.get(name) or self.previous_state.claims[name]

    def list_claim_members(self, name: str) -> list[FamilyMember]:
        """Return the trials with returns that the tests of claim `name` last recorded."""

        def get_state(test: str) -> SuiteState:
            has_run = test in self.state.tests and self.state.tests[test].outcome != "left out"
            return self.state if has_run else self.previous_state

        return [
            entry.member
            for test in self.get_claim(name).tests
            for entry in get_state(test).get_recorded(test)
            if not entry.stored.is_attempt
        ]

    def is_withdrawn(self, name: str) -> bool:
        """Return whether a withdrawal of claim `name` names every trial that it records."""
        event = self.ledger_state.withdrawn.get(name)
        return event is not None and all(
            m.stored in event.trials for m in self.list_claim_members(name)
        )

    def list_looks(self, stored: StoredTrial) -> list[InterimLook]:
        """Return the interim looks at `stored`, oldest first."""
        return [
            InterimLook(run.time, run.windows[index])
            for run, indices in self._windows_by_run
            for index in indices.get(stored, ())
        ]

    @cached_property
    def _windows_by_run(self) -> list[tuple[Run, dict[StoredTrial, set[int]]]]:
        by_id, runs = self.catalogue.by_id, self.ledger_state.test_runs
        by_suite: dict[int, dict[StoredTrial, set[int]]] = {}
        for suite in {id(suite): suite for _, suite in runs}.values():
            indices = by_suite[id(suite)] = {}
            for ref in (ref for refs in suite.refs.values() for ref in refs if ref.trial in by_id):
                indices.setdefault(by_id[ref.trial], set()).add(ref.window)
        return [(run, by_suite[id(suite)]) for run, suite in runs]

    def get_adjustments(self, cost: float, factors: str | None) -> Adjustments:
        """Return the adjustments. `factors` is a file path relative to the root."""
        if factors and factors not in self._factors:
            self._factors[factors] = read_factors(self.policy.root / factors, self._missing_codes)
        return Adjustments(cost, self._factors[factors] if factors else None)

    @pause_gc()
    def assemble_family(
        self, names: tuple[str, ...], adjustments: Adjustments, *, replayed: bool = False
    ) -> AssembledFamily:
        """Merge the families `names`. Set `replayed` for the winner of a replayed search."""
        if (key := (names, adjustments, replayed)) not in self._family_cache:
            members = self._list_members(names)
            if replayed:
                stored = [member.stored for member in members]
                unique = set(deduplicate_searches(stored, self.membership.sessions))
                members = [member for member in members if member.stored in unique]
            to_trial = self._to_search_trial if replayed else self._to_trial
            family = Family(list(map(to_trial, members)), adjustments)
            indices = {members[index]: i for i, index in enumerate(family.input_indices.tolist())}
            self._family_cache[key] = AssembledFamily(members, family, indices)
        return self._family_cache[key]

    def _list_members(self, names: tuple[str, ...]) -> list[FamilyMember]:
        members = self.membership.get_members(names)
        for name in names:
            if name not in self.membership.families and name in self.trial_groups:
                members += [FamilyMember(s, (), None) for s in self.trial_groups[name].counted]
        return members

    def _to_trial(self, member: FamilyMember) -> Trial:
        return self.membership.to_trial(member)

    def _to_search_trial(self, member: FamilyMember) -> Trial:
        """Return the trial. An unreplayed adaptive one becomes an independent attempt."""
        trial = self._to_trial(member).update_metadata(adaptive=False)
        return (
            trial._replace(series=NO_RETURNS) if _is_unreplayed_adaptive(member.stored) else trial
        )
