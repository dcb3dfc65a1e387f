"""The history of a claim: where its trials come from, and its earlier verdicts."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import product, starmap
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import ndtr

from pytest_overfit.analysis.family import Family
from pytest_overfit.gate.approvals import read_assessment
from pytest_overfit.gate.checks import LedgerClaimContext
from pytest_overfit.gate.monitoring import get_later_window
from pytest_overfit.gate.verdict import (
    JUDGED_CHECK,
    Check,
    Decision,
    Finding,
    PreviousVerdict,
    Problem,
    Report,
    TrialHistory,
    Verdict,
)
from pytest_overfit.ledger.catalogue import StoredTrial
from pytest_overfit.ledger.records import (
    ClaimState,
    Decisions,
    VerdictRecord,
    WaiverRecord,
    Window,
    get_test_function,
)
from pytest_overfit.ledger.reducer import ApprovalEvent, LedgerState, WithdrawalEvent
from pytest_overfit.ledger.snapshot import LedgerSnapshot
from pytest_overfit.ledger.suite_state import FamilyMember
from pytest_overfit.stats.arrays import IntArray
from pytest_overfit.trials.dates import format_date
from pytest_overfit.trials.model import Trial
from pytest_overfit.trials.similarity import compare_series
from pytest_overfit.utils.redaction import conceal_suffix

MAX_NAMED_RUNS = 5
MIN_UNSEEDED_RUNS = 4
MAX_RANKING_SCORE = 4
# The relative change in turnover that a data revision may cause.
TURNOVER_TOLERANCE = 0.05
# In standard errors of the mean.
MIN_MATERIAL_COST = 0.1


class _FamilyOrigins(NamedTuple):
    """Trial origins, cached for all the claims on one family."""

    history: TrialHistory
    functions: list[str]
    function_indices: IntArray
    """The index in `functions` of each trial with returns, then of each attempt."""
    duplicate_counts: IntArray
    """For each trial with returns, the number of trials with identical returns."""


_origins_cache: WeakKeyDictionary[Family, _FamilyOrigins] = WeakKeyDictionary()


def build_history(claim: LedgerClaimContext) -> TrialHistory:
    """Return the trial history, ranking tests by their distinct trials' null tail probability."""
    analysis = claim.analysis
    if analysis.family not in _origins_cache:
        _origins_cache[analysis.family] = _collect_origins(claim)
    history, functions, test_indices, duplicates = _origins_cache[analysis.family]
    sizes, order = np.bincount(test_indices).tolist(), [0]
    if len(functions) > 1:
        score = min(analysis.null.score, MAX_RANKING_SCORE)
        attempts = np.full(len(test_indices) - len(duplicates), ndtr(-score))
        tails = analysis.is_varying * analysis.margins.compute_tails(score) / duplicates
        weights = np.bincount(test_indices, np.append(tails, attempts))
        order = np.argsort(-weights, kind="stable").tolist()
    return replace(history, by_test=[(functions[i], sizes[i]) for i in order])


def check_unseeded(claim: LedgerClaimContext) -> Iterator[str]:
    """Yield a message if the claimed config gave different returns in many runs of one code."""
    stored, retired = claim.member.stored, claim.context.membership.retired
    tests = {origin.test for origin in stored.origins}
    get_sources = claim.context.membership.sessions.get_sources
    times = {
        old.time
        for old in claim.context.catalogue.versions[stored.key]
        if old not in retired
        and old.origins[0].test in tests
        and get_sources(old) == get_sources(stored)
    }
    if len(times) >= MIN_UNSEEDED_RUNS:
        yield (
            f"'{claim.assessment.trial}' gave other returns in each of {len(times):,} runs, and "
            "each is a new trial, because a rerun with other random numbers can be selected "
            "for its result. If its data and settings did not change, the backtest is unseeded"
        )


def check_lowered_turnover(claim: LedgerClaimContext) -> Iterator[Problem | str]:
    """Yield a message if stored returns now cost less, which does not count as a new trial."""
    member, current = claim.member, claim.member.to_trial()
    if current.series.turnover is None:
        yield from _check_dropped_turnover(claim, current)
        return
    variant_ids = {"", *(v.id for v in member.stored.variants)} - {member.variant}
    previous = [member._replace(variant=variant_id) for variant_id in variant_ids]
    windows = [member.window]
    if claim.approval and claim.is_approved:
        previous.append(claim.approval.member)
        windows += [get_later_window(member.window)] if member.window else []

    def compute_drop(old: FamilyMember, window: Window) -> float:
        before, after = (
            _compute_turnover_per_risk(m._replace(window=window)) for m in (old, member)
        )
        return 1 - after / before if before else 0.0

    drop = max(starmap(compute_drop, product(previous, windows)), default=0.0)
    if drop > TURNOVER_TOLERANCE:
        yield f"the same returns were recorded before, and their turnover is now {drop:.0%} lower"
    metadata = [old.stored.get_variant(old.variant).origin.metadata for old in previous]
    if any(
        old.cost_paid * (1 + TURNOVER_TOLERANCE) < current.metadata.cost_paid for old in metadata
    ):
        yield "the same returns were recorded before, and are now said to have paid more in costs"
    if current.metadata.net and claim.policy["cost"] and not all(old.net for old in metadata):
        # This is how returns that were charged twice are corrected, so only an approval forbids it.
        approval = claim.approval if claim.is_approved else None
        had_turnover = approval and read_assessment(approval.event).cost is not None
        message = "the same returns were recorded before as gross of costs, and are now net=True"
        yield Problem(message, severity=None if had_turnover else "warning")


def _check_dropped_turnover(claim: LedgerClaimContext, current: Trial) -> Iterator[str]:
    """Yield a message if turnover was dropped but the returns did not fall by about its cost."""
    adjustments = claim.analysis.family.adjustments
    for old in claim.context.find_previous_versions(claim.member) if adjustments.cost else ():
        gross = old.to_trial()
        comparison = compare_series(gross.series, current.series, exact=True)
        cost_t = adjustments.deduct_cost(gross).series.observed.sum() - gross.series.observed.sum()
        cost_t /= np.linalg.norm(gross.series.observed)
        if comparison.relation and cost_t < -MIN_MATERIAL_COST and comparison.t_shift > cost_t / 2:
            yield "much the same returns were recorded before with turnover, and now pay no cost"
            return


def _compute_turnover_per_risk(member: FamilyMember) -> float:
    """Return mean turnover divided by volatility, which is invariant to leverage."""
    turnover = member.to_trial().series.turnover
    # The volatility of a few periods would be mostly noise.
    risk = float(np.nanstd(member._replace(window=()).to_trial().series.values))
    return (
        float(np.nanmean(turnover)) / risk
        if turnover is not None and len(turnover) and risk
        else 0.0
    )


def _format_retire_command(changed: list[StoredTrial], claim: LedgerClaimContext) -> str:
    """Return the retire command, listing runs oldest first so that a valid one can be omitted."""
    times = {stored.time for stored in changed}
    runs = [name[:8] for name, run in claim.context.snapshot.list_runs() if run.time in times]
    args = [word for run in runs for word in ("--run", run)] if len(runs) <= MAX_NAMED_RUNS else []
    functions = {get_test_function(stored.origins[0].test) for stored in changed}
    if len(functions) == 1 and all(functions):
        args += ["--test", *functions]
    elif len(functions) > 1 or not args:
        args += ["--family", changed[0].origins[0].family]
    return f'pytest-overfit ledger retire {shlex.join(args)} --superseded --reason "..."'


def _collect_origins(claim: LedgerClaimContext) -> _FamilyOrigins:
    family, membership = claim.analysis.family, claim.context.membership
    previous = [member.stored for member in claim.members if member.variant is None]
    changed = [stored for stored in previous if membership.is_replaced(stored)]
    command = _format_retire_command(changed, claim) if changed else ""
    trials = [claim.members[index].stored for index in family.input_indices.tolist()]
    trials += [member.stored for member in claim.members if member.stored.is_attempt]
    tests = [stored.origins[-1].test for stored in trials]
    names = {test: get_test_function(test) or "outside pytest" for test in set(tests)}
    function_indices = {name: i for i, name in enumerate(sorted(set(names.values())))}
    rows = family.search.group_index * len(tests) + family.search.row_index
    _, row, duplicates = np.unique(rows, return_inverse=True, return_counts=True)
    return _FamilyOrigins(
        TrialHistory(len(previous), [], len(changed), command),
        list(function_indices),
        np.array([function_indices[names[test]] for test in tests]),
        duplicates[row],
    )


def save_verdicts(snapshot: LedgerSnapshot, report: Report) -> None:
    """Write each verdict whose status or trial differs from the last, and each changed state."""
    ledger = snapshot.reduce_log()
    stored, last_states = ledger.verdicts, {state.claim: state for _, state in ledger.claim_states}
    states = [_to_claim_state(verdict) for verdict in report.claims if verdict.checks]
    states = [state for state in states if state != last_states.get(state.claim)]
    new = [
        record
        for verdict in report.claims
        if (record := to_verdict_record(verdict))
        and not any(_is_same_verdict(record, last) for _, last in stored[record.claim][-1:])
    ]
    if new or states:
        decisions = Decisions(verdicts=new, states=states)
        snapshot.append_run(snapshot.make_stamp(), kind="decide", decisions=decisions)


def _to_claim_state(verdict: Verdict) -> ClaimState:
    """Return the state to store, with figures rounded so that they are equal across machines."""
    names = [check.name for check in verdict.checks if check.outcome == "failed"]
    names += [finding.rule.name for finding in verdict.findings if not finding.waiver]
    results: list[Check | Finding] = [*verdict.checks, *verdict.findings]
    waivers = {result.waiver.check: result.waiver for result in results if result.waiver}
    figures = {
        name: None
        if (value := getattr(verdict.assessment, name, None)) is None
        else round(value, 2)
        for name in ("k_eff", "sharpe", "forecast_sharpe")
    }
    decision = verdict.decision
    return ClaimState(
        claim=verdict.id,
        status=verdict.status,
        team=verdict.team,
        family=next(iter(verdict.families), None),
        approved_as=decision.claim if decision and decision.claim != verdict.id else None,
        findings=list(dict.fromkeys(names)),
        waivers=[WaiverRecord.model_validate(w, from_attributes=True) for w in waivers.values()],
        **figures,
    )


def to_verdict_record(verdict: Verdict) -> VerdictRecord | None:
    """Return the record to store, or None if the claim was not fully evaluated."""
    member, assessment = verdict.member, verdict.assessment
    if not (member and assessment) or verdict.find_failed_checks(JUDGED_CHECK):
        return None
    return VerdictRecord(
        claim=verdict.id,
        status=verdict.status,
        trial=member.stored.id,
        label=assessment.trial,
        window=member.window,
        variant=member.variant,
        n_trials=assessment.n_trials,
        sharpe=assessment.sharpe,
        fwer=(assessment.textbook if verdict.is_textbook else assessment).fwer,
    )


def list_previous_verdicts(verdict: Verdict, ledger_state: LedgerState) -> list[PreviousVerdict]:
    """Return the stored verdicts, omitting the latest if it has this status, trial and window."""
    records, record = ledger_state.verdicts.get(verdict.id, []), to_verdict_record(verdict)
    last = records[-1][1] if records else None
    if record and last and _is_same_verdict(record, last) and record.window == last.window:
        records = records[:-1]
    return [
        PreviousVerdict(
            time,
            old.status,
            conceal_suffix(old.label),
            format_date(old.window[-1][1]) if old.window else None,
            old.n_trials,
            old.sharpe,
            old.fwer,
        )
        for time, old in records
    ]


def to_decision(event: ApprovalEvent | WithdrawalEvent) -> Decision:
    time, commit = event.time, event.commit
    if isinstance(event, ApprovalEvent):
        return Decision("approved", event.approval.verdict.claim, time, commit, event.approval.by)
    withdrawal = event.withdrawal
    return Decision("withdrawn", withdrawal.claim, time, commit, reason=withdrawal.reason)


def _is_same_verdict(current: VerdictRecord, last: VerdictRecord) -> bool:
    return (current.status, current.trial) == (last.status, last.trial)
