"""Evaluating one claim: resolving its candidate trials, selecting one, and checking it."""

import json
from dataclasses import replace
from datetime import date
from typing import NamedTuple

import numpy as np

from pytest_overfit.analysis.assessment import Thresholds
from pytest_overfit.analysis.family import Adjustments
from pytest_overfit.analysis.power_analysis import PowerAnalysis
from pytest_overfit.analysis.trial_analysis import TrialAnalysis
from pytest_overfit.gate.approvals import (
    ASSESSMENT_ADAPTER,
    ApprovedContext,
    MatchedApproval,
    match_approval,
    resolve_approved_policy,
)
from pytest_overfit.gate.checks import (
    LedgerClaimContext,
    apply_waivers,
    check_monitoring,
    run_checks,
)
from pytest_overfit.gate.context import RunContext, get_settings, is_replayed_search
from pytest_overfit.gate.history import build_history, to_decision, to_verdict_record
from pytest_overfit.gate.hooks import Hooks
from pytest_overfit.gate.monitoring import monitor_trial
from pytest_overfit.gate.portfolio import resolve_adjustments
from pytest_overfit.gate.related_families import RelatedFamily, find_related_families
from pytest_overfit.gate.sequential_testing import (
    NEUTRAL_DSR,
    find_sequential_test,
    is_significant,
    passes_first_look,
    tighten_policy,
)
from pytest_overfit.gate.verdict import REPLAY_CHECKS, Check, Scope, Verdict, apply_rules
from pytest_overfit.ledger.records import Approval, CheckRecord, Claim, get_test_function
from pytest_overfit.ledger.reducer import ApprovalEvent
from pytest_overfit.ledger.suite_state import FamilyMember, RecordedTrial
from pytest_overfit.policy.resolution import ResolvedPolicy
from pytest_overfit.policy.schema import SourceLocation
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_truncated_list

STRICT_FWER_LIMIT = 0.2


class ResolvedClaim(NamedTuple):
    """A claim with its policy, candidate trials and approval resolved."""

    id: str
    location: SourceLocation
    policy: ResolvedPolicy
    candidates: list[FamilyMember]
    families: tuple[str, ...]
    """The families in which the candidates are recorded."""
    approval: MatchedApproval | None


class Selection(NamedTuple):
    member: FamilyMember
    adjustments: Adjustments


def resolve_claim(
    name: str, claim: Claim, event: ApprovalEvent | None, context: RunContext
) -> ResolvedClaim:
    """Resolve `claim`, approved by `event`. Raise OverfitError if it has no valid candidate."""
    location, team = SourceLocation(claim.path, claim.line), context.policy.get_team(claim.path)
    policy = context.policy.resolve_claim(team, claim.options, location)
    candidates, families = _find_candidates(claim, context)
    approval = None
    if event:
        # A partial run may have left out the test of the approved trial.
        entries = [entry for test in claim.tests for entry in context.state.get_recorded(test)]
        has_selection = any(entry.selected for entry in entries)
        recorded = {entry.member for entry in entries}
        omitted = [
            m for m in context.list_claim_members(name) if not (has_selection or m in recorded)
        ]
        approval = match_approval(event, candidates + omitted, policy, context)
    return ResolvedClaim(name, location, policy, candidates, families, approval)


def _find_candidates(
    claim: Claim, context: RunContext
) -> tuple[list[FamilyMember], tuple[str, ...]]:
    """Return the candidate trials of `claim` and the families that count against it."""
    state = context.state
    owners = {
        (owner, context.get_family(test)): None
        for test in claim.tests
        for owner in (test, *state.tests[test].fixtures)
    }
    if errors := [state.errors[owner] for owner, _ in owners if owner in state.errors]:
        raise OverfitError(errors[0])
    _require_single_run([owner for owner, _ in owners], context)
    pairs = [
        (entry, entry.family or default)
        for owner, default in owners
        for entry in state.recorded.get(owner, [])
        if len(entry.stored.series.values)
    ]
    if not pairs:
        raise OverfitError(
            "no trials: its tests recorded no returns. Call strategy_trials.record(returns) in them"
        )
    pairs = [pair for pair in pairs if pair[0].stored not in context.membership.retired]
    if not pairs:
        raise OverfitError("all its trials are retired; run its tests again")
    selected = [pair for pair in pairs if pair[0].selected]
    if len(unique := {entry.stored: None for entry, _ in selected}) > 1:
        labels = format_truncated_list([stored.to_trial().label for stored in unique])
        raise OverfitError(f"{len(unique)} trials have selected=True ({labels}); select one")
    marker_family = claim.options.get("family")
    pairs = selected or [pair for pair in pairs if pair[1] == marker_family] or pairs
    deselected = [test for test in claim.tests if state.tests[test].outcome == "left out"]
    for entry, _ in pairs if deselected else ():
        _require_all_segments(entry, context)
    for test in () if selected else deselected:
        if any(entry.selected for entry in context.previous_state.get_recorded(test)):
            raise OverfitError(
                f"incomplete: its selected trial comes from {test}, which did not run"
            )
    families = {family for _, family in pairs} | ({marker_family} if marker_family else set())
    return list(dict.fromkeys(entry.member for entry, _ in pairs)), tuple(sorted(families))


def _require_single_run(owners: list[str], context: RunContext) -> None:
    """Raise OverfitError if a trial's walk-forward segments span runs, and so were not joined."""
    joined: dict[object, RecordedTrial] = {}
    for owner in owners:
        for entry in context.state.recorded.get(owner, []):
            key = (get_test_function(owner), entry.stored.key, entry.family)
            if entry.pieces and joined.setdefault(key, entry) != entry:
                raise OverfitError(
                    f"incomplete: the walk-forward pieces of '{entry.stored.to_trial().label}' "
                    "come from different runs. Keep a trial's pieces in one shard"
                )


def _require_all_segments(entry: RecordedTrial, context: RunContext) -> None:
    versions = context.catalogue.versions[entry.stored.key]
    expected = max(origin.pieces for stored in versions for origin in stored.origins)
    if 0 < entry.pieces < expected:
        raise OverfitError(
            f"incomplete: '{entry.stored.to_trial().label}' has {expected} walk-forward pieces, "
            f"and this run recorded {entry.pieces}"
        )


def select_best_trial(claim: ResolvedClaim, context: RunContext) -> Selection:
    """Return the best candidate of `claim`. Raise OverfitError if none can be assessed."""
    own = claim.approval and claim.approval.event
    portfolio = (event for event in context.ledger_state.approved.values() if event is not own)
    adjustments = resolve_adjustments(claim.id, claim.policy, claim.candidates, portfolio, context)
    analysis, members = _analyze_candidates(
        claim.candidates, claim.families, claim.policy, adjustments, context
    )
    return Selection(members[int(analysis.family.input_indices[analysis.index])], adjustments)


def evaluate_claim(
    claim: ResolvedClaim,
    selection: Selection,
    related: list[RelatedFamily],
    context: RunContext,
    hooks: Hooks,
) -> Verdict:
    families, policy = (*claim.families, *(other.family for other in related)), claim.policy
    member, adjustments = selection
    analysis, members = _analyze_candidates([member], families, policy, adjustments, context)
    if retest := find_sequential_test(claim.id, member, members, policy.level, context):
        stricter = tighten_policy(policy, retest.alpha_fraction)
        analysis.thresholds = _collect_thresholds(policy, stricter)
        keys = {candidate.stored.key for candidate in claim.candidates}
        if is_significant(analysis, stricter) or passes_first_look(
            retest, analysis, members, keys, policy, context
        ):
            retest = None
        else:
            policy = stricter
    subject = LedgerClaimContext(
        claim.id,
        families,
        policy,
        analysis.summary,
        analysis,
        members,
        context,
        claim.approval,
        related,
        retest,
    )
    verdict = _check_claim(claim, subject, member, context, hooks)
    power = None if analysis.unjudged_reason else PowerAnalysis(analysis, policy)
    return replace(verdict, power_analysis=power)


def evaluate_approved(claim: ResolvedClaim, context: RunContext, hooks: Hooks) -> Verdict:
    """Judge today's returns on the approved dates, against the trials before the approval."""
    matched = claim.approval
    assert matched is not None
    assert matched.match is not None
    approval, policy = matched.event.approval, resolve_approved_policy(matched, context)
    member = matched.match._replace(window=matched.member.window)
    past = ApprovedContext(context, matched, member)
    (related,) = find_related_families([(member, claim.families)], past)
    names = (*approval.families, *claim.families, *(other.family for other in related))
    families = tuple(dict.fromkeys(names))
    portfolio = context.ledger_state.portfolios[matched.event.time]
    adjustments = resolve_adjustments(claim.id, policy, [member], portfolio, context)
    analysis, members = _analyze_candidates([member], families, policy, adjustments, past)
    subject = LedgerClaimContext(
        claim.id, families, policy, analysis.summary, analysis, members, past, matched, related
    )
    verdict = _check_claim(claim, subject, matched.match, context, hooks)
    return replace(
        verdict,
        history=replace(verdict.history, n_changed=0, retire_command=""),
        decision=to_decision(matched.event),
        approved=approval.verdict,
    )


def _check_claim(
    claim: ResolvedClaim,
    subject: LedgerClaimContext,
    recorded: FamilyMember,
    context: RunContext,
    hooks: Hooks,
) -> Verdict:
    """Apply the checks, rules and waivers. `recorded` is the claimed trial on all its dates."""
    policy = context.policy
    monitoring = monitor_trial(recorded, claim.approval, claim.policy, context)
    if monitoring and not (monitoring.has_alarm or subject.is_approved):
        monitoring = None  # Only an alarm carries over from an approval that does not apply.
    subject = replace(subject, monitoring=monitoring)
    scopes: tuple[Scope, ...] = ("claim",) if context.claim_to_approve else ("claim", "approval")
    findings = [
        finding
        for scope in scopes
        for finding in apply_rules(hooks.rules, scope, subject, policy, claim.location, claim.id)
    ]
    extra = hooks.collect_checks(subject)
    if monitoring:
        extra.append(check_monitoring(claim.id, monitoring, subject.assessment))
    errors = [f for f in findings if f.severity == "error" and f.rule.name not in REPLAY_CHECKS]
    extra += [Check(finding.rule.name, False, detail=str(finding)) for finding in errors]
    checks = run_checks(subject, policy.checks, extra)
    checks, findings = apply_waivers(claim.id, checks, findings, policy, date.today())
    return Verdict(
        claim.id,
        claim.location,
        subject.families,
        subject.team,
        checks,
        findings,
        subject.summary,
        subject.member,
        subject.is_textbook,
        build_history(subject),
        subject.sequential_test,
        monitoring,
        closest=next((item for item in subject.correlations if item.correlation is not None), None),
    )


def _analyze_candidates(
    candidates: list[FamilyMember],
    families: tuple[str, ...],
    policy: ResolvedPolicy,
    adjustments: Adjustments,
    context: RunContext,
) -> tuple[TrialAnalysis, list[FamilyMember]]:
    replayed = any(is_replayed_search(member.stored) for member in candidates)
    members, family, indices = context.assemble_family(families, adjustments, replayed=replayed)
    eligible = np.unique([indices[member] for member in candidates if member in indices])
    thresholds = _collect_thresholds(policy)
    return TrialAnalysis(family, eligible, get_settings(policy), thresholds), members


def _collect_thresholds(*policies: ResolvedPolicy) -> Thresholds:
    fwer, dsr, k_eff = (
        tuple(policy[key] for policy in policies if policy[key] is not None)
        for key in ("max_fwer", "min_dsr", "max_k_eff")
    )
    # A strict `max_fwer` already decides what DSR >= 0.5 would, so skip refining that threshold.
    if min(fwer, default=1) < STRICT_FWER_LIMIT:
        dsr = tuple(limit for limit in dsr if limit != NEUTRAL_DSR)
    return Thresholds(tuple({*Thresholds().fwer, *fwer}), dsr, k_eff[:1])


def build_approval(
    verdict: Verdict, claim: ResolvedClaim, by: str, context: RunContext
) -> Approval:
    record, assessment = to_verdict_record(verdict), verdict.assessment
    if not (record and assessment and verdict.passed):
        raise OverfitError(
            f"{verdict.id} is {verdict.status}, and only a claim that passes can be approved"
        )
    return Approval(
        verdict=record,
        by=by,
        team=verdict.team,
        families=list(verdict.families),
        assessment=json.loads(ASSESSMENT_ADAPTER.dump_json(assessment)),
        policy={key: setting.value for key, setting in claim.policy.values.items()},
        checks=[CheckRecord.model_validate(c, from_attributes=True) for c in verdict.checks],
        trials=[candidate.stored.id for candidate in claim.candidates],
        unrelated={
            name: len(group.observed)
            for name, group in context.trial_groups.items()
            if name not in verdict.families
        },
        approved_as=claim.approval and claim.approval.event.approval.verdict.claim,
    )
