"""Which claim an approval belongs to, and the terms on which that claim is judged again."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter
from scipy.special import ndtr, ndtri

from pytest_overfit.analysis.assessment import Assessment
from pytest_overfit.analysis.family import Family
from pytest_overfit.gate.context import RunContext, TrialGroup, get_settings
from pytest_overfit.ledger.catalogue import Catalogue, fill_turnover, merge_series
from pytest_overfit.ledger.records import get_test_file, get_test_function
from pytest_overfit.ledger.reducer import ApprovalEvent
from pytest_overfit.ledger.suite_state import FamilyMember
from pytest_overfit.policy.registry import Threshold
from pytest_overfit.policy.resolution import Policy, PolicyValue, ResolvedPolicy
from pytest_overfit.trials.model import Series, Trial
from pytest_overfit.trials.similarity import (
    MAX_REVISION_SHIFT,
    SeriesComparison,
    compare_revision,
    compare_series,
)
from pytest_overfit.utils.errors import LedgerError

ASSESSMENT_ADAPTER = TypeAdapter(Assessment)
# The settings that describe the world, so that today's values apply even without a lock.
CURRENT_KEYS = ("cost", "factors")
# The margin for revisions: a factor for a p-value, and a fraction of any limit but a confidence.
P_VALUE_MARGIN, RELATIVE_MARGIN = 2, 0.1


class MatchedApproval(NamedTuple):
    """An approval, and what its claim records today."""

    event: ApprovalEvent
    member: FamilyMember
    """The approved trial, on the approved dates."""
    match: FamilyMember | None
    """The candidate whose returns on those dates are the approved ones, or a revision of them."""
    challenger: FamilyMember | None
    """A candidate that the approval does not name, if it is stronger than `match`."""
    candidates: list[FamilyMember]
    current_policy: ResolvedPolicy

    @property
    def covers_claim(self) -> bool:
        return self.match is not None and self.challenger is None


def read_assessment(event: ApprovalEvent) -> Assessment:
    return ASSESSMENT_ADAPTER.validate_python(event.approval.assessment)


def get_approved_member(event: ApprovalEvent, catalogue: Catalogue) -> FamilyMember:
    verdict = event.approval.verdict
    if (stored := catalogue.by_id.get(verdict.trial)) is None:
        raise LedgerError(f"the ledger lacks the trial that was approved for {verdict.claim}")
    return FamilyMember(stored, verdict.window, verdict.variant)


def compare_with_approved(approved: FamilyMember, other: FamilyMember) -> SeriesComparison:
    others = other._replace(window=approved.window).to_trial().series
    return compare_revision(approved.to_trial().series, others)


def link_approvals(context: RunContext) -> tuple[dict[str, ApprovalEvent], list[ApprovalEvent]]:
    """Return the approvals by the present id of their claim, and those that have no claim."""
    approved = context.ledger_state.approved
    links = {name: event for name, event in approved.items() if context.may_have_claim(name)}
    orphans = []
    for event in (event for name, event in approved.items() if name not in links):
        eligible = [
            name
            for name in sorted(context.claim_ids, key=lambda name: (name in links, name))
            if context.policy.get_team(get_test_file(name)) == event.approval.team
            and (name not in links or links[name].time > event.time)
            and not context.is_withdrawn(name)
        ]
        if successor := _find_successor(event, eligible, context):
            links.setdefault(successor, event)
        else:
            orphans.append(event)
    return links, orphans


def _find_successor(event: ApprovalEvent, claims: list[str], context: RunContext) -> str | None:
    """Return the claim that records the approved trial, once did, or records its closest edit."""
    approved = get_approved_member(event, context.catalogue)
    members = {name: context.list_claim_members(name) for name in claims}
    for name in claims:
        if any(member.stored is approved.stored for member in members[name]):
            return name
    functions = {function for function, _ in approved.stored.sources}
    for name in claims:
        if not functions.isdisjoint(map(get_test_function, context.get_claim(name).tests)):
            return name
    edits = [
        (comparison.correlation, name)
        for name in claims
        for member in members[name]
        if member.stored.time > event.time
        and (comparison := compare_with_approved(approved, member)).relation
    ]
    return max(edits)[1] if edits else None


def match_approval(
    event: ApprovalEvent,
    candidates: list[FamilyMember],
    policy: ResolvedPolicy,
    context: RunContext,
) -> MatchedApproval:
    approved = get_approved_member(event, context.catalogue)
    # Only if the trial and its configuration are both gone are all candidates compared.
    same = [c for c in candidates if not set(c.stored.keys).isdisjoint(approved.stored.keys)]
    comparisons = {c: compare_with_approved(approved, c) for c in same or candidates}
    close = [candidate for candidate, comparison in comparisons.items() if comparison.is_close]
    match = min(close, key=lambda candidate: comparisons[candidate].distance, default=None)

    challenger = match and _find_challenger(event, match, candidates, policy, context)
    return MatchedApproval(event, approved, match, challenger, candidates, policy)


def _find_challenger(
    event: ApprovalEvent,
    match: FamilyMember,
    candidates: list[FamilyMember],
    policy: ResolvedPolicy,
    context: RunContext,
) -> FamilyMember | None:
    """Return a candidate stronger than `match` that the approval does not name, even revised."""
    catalogue, ids = context.catalogue, event.approval.trials
    if ids is None:  # An older record.
        named = {s for s in catalogue.trials if s.time < event.time}
    else:
        named = {catalogue.by_id[id_] for id_ in ids if id_ in catalogue.by_id}
    members = [match, *(c for c in candidates if c != match and c.stored not in named)]
    if len(members) == 1:
        return None
    adjustments = context.get_adjustments(policy["cost"], policy["factors"])
    family = Family([member.to_trial() for member in members], adjustments)
    scores = family.get_statistics(get_settings(policy)).t_statistics[
        family.input_indices.argsort()
    ]
    for index in np.argsort(-scores, kind="stable")[: np.sum(scores > scores[0])]:
        stored = members[index].stored
        originals = named.intersection(catalogue.versions[stored.key]) or named
        if not any(compare_series(s.series, stored.series, exact=True).is_close for s in originals):
            return members[int(index)]
    return None


def is_enforced(name: str, policy: Policy) -> bool:
    """Return whether a lock covers the key `name`, so that approved claims must meet its value."""
    locked = filter(None, map(policy.keys.get, policy.locks))
    return any(name == key.name or name in key.depends_on for key in locked)


def resolve_approved_policy(matched: MatchedApproval, context: RunContext) -> ResolvedPolicy:
    """Return the approved policy, with today's cost, factors and tightened locked values.

    A limit that the approved figure meets gets a margin, so that a revision does not flip it.
    """
    approval, current = matched.event.approval, matched.current_policy
    checks = {check.name: check for check in approval.checks if check.value is not None}
    values = {}
    for name, key in context.policy.keys.items():
        # A check holds the limit that was applied, which is stricter in a later look.
        approved = (
            checks[name].threshold if name in checks else approval.policy.get(name, key.default)
        )
        setting = PolicyValue(approved, None, "the approval")
        is_tightened = is_enforced(name, context.policy) and key.is_loosened(
            current[name], approved
        )
        if name in CURRENT_KEYS or is_tightened:
            setting = current.values[name]
        figure, limit = checks[name].value if name in checks else None, setting.value
        if isinstance(key, Threshold) and figure is not None and key.is_within_limit(figure, limit):
            scope = f"{setting.scope}: {limit:g}, plus the margin for revisions"
            setting = setting._replace(value=_add_margin(key, limit), scope=scope)
        values[name] = setting
    return ResolvedPolicy(current.team, values)


def _add_margin(key: Threshold, limit: float) -> float:
    sign = 1 if key.name.startswith("max_") else -1
    relaxed = limit + sign * RELATIVE_MARGIN * abs(limit)
    if key.style == "p-value" and sign > 0:
        relaxed = min(P_VALUE_MARGIN * limit, 1)
    elif key.style == "confidence" and 0 < limit < 1:
        relaxed = ndtr(ndtri(limit) + sign * MAX_REVISION_SHIFT)
    return float(f"{relaxed:.3g}")


class ApprovedContext(RunContext):
    """`context` as of an approval: the trials recorded before it, up to its last date.

    `member` holds today's returns of the approved trial, and stands in for that trial.
    """

    def __init__(self, context: RunContext, matched: MatchedApproval, member: FamilyMember) -> None:
        vars(self).update(vars(context))
        vars(self).pop("trial_groups", None)
        self._family_cache = {}
        self.membership = context.membership.restrict(matched.event.time)
        self._matched, self._member = matched, member

    @cached_property
    def trial_groups(self) -> dict[str, TrialGroup]:
        """The groups, without those that were unrelated at the approval and have not changed."""
        sizes, groups = self._matched.event.approval.unrelated, super().trial_groups
        return {name: g for name, g in groups.items() if sizes.get(name) != len(g.observed)}

    def _list_members(self, names: tuple[str, ...]) -> list[FamilyMember]:
        member = self._member
        replaced = {self._matched.member.stored, member.stored}
        others = (
            member if other.stored in replaced else other.truncate(member.window)
            for other in super()._list_members(names)
        )
        return list(dict.fromkeys([*others, member]))

    def _to_trial(self, member: FamilyMember) -> Trial:
        trial = super()._to_trial(member)
        if member != self._member:
            return trial
        trial = trial._replace(series=self._restore_dates(trial.series))
        start_time = self.membership.sessions.get_start_time(self._matched.member.stored)
        if trial.metadata.weights:  # Today's profile covers later dates too.
            approved_profile = self._matched.member.to_trial().metadata.weights
            trial = trial.update_metadata(weights=approved_profile or trial.metadata.weights)
        approved_replay = read_assessment(self._matched.event).replay
        if approved_replay and approved_replay.search:  # Later reruns were made on other dates.
            replay = trial.replay or approved_replay
            trial = trial._replace(
                replay=replay.model_copy(update={"search": approved_replay.search})
            )
        return trial._replace(session_time=start_time)

    def _restore_dates(self, series: Series) -> Series:
        """Add the approved returns on the dates that a revised, rolling window no longer has."""
        approved = self._matched.member.to_trial().series
        if series.dates is None or len(series.values) == len(approved.values):
            return series
        scale = compare_series(approved, series, exact=True).scale
        merged = merge_series([series, Series(approved.values * scale, approved.dates)])
        return fill_turnover(merged)
