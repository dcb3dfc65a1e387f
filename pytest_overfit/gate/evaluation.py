"""Evaluating every claim of a run, for the plugin and the command line."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version

import numpy as np

from pytest_overfit.analysis.assessment import Assessment, Thresholds
from pytest_overfit.analysis.trial_analysis import TrialAnalysis
from pytest_overfit.gate.approvals import link_approvals
from pytest_overfit.gate.claim_evaluation import (
    evaluate_approved,
    evaluate_claim,
    resolve_claim,
    select_best_trial,
)
from pytest_overfit.gate.context import RunContext, get_settings
from pytest_overfit.gate.history import list_previous_verdicts, to_decision
from pytest_overfit.gate.hooks import Hooks
from pytest_overfit.gate.related_families import find_related_families
from pytest_overfit.gate.verdict import (
    JUDGED_CHECK,
    Check,
    FamilySummary,
    Report,
    RetirementSummary,
    RuleError,
    Verdict,
    apply_rules,
)
from pytest_overfit.ledger.records import Claim
from pytest_overfit.ledger.reducer import ApprovalEvent
from pytest_overfit.policy.schema import SourceLocation
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_count, format_truncated_list
from pytest_overfit.utils.progress import track_progress


@dataclass(frozen=True)
class EvaluationOptions:
    problems: list[str] = field(default_factory=list)
    """Reasons why no claim of this run can pass."""
    partial: bool = False
    full_report: bool = True
    """Whether to assess families without a claim."""
    may_omit_claims: Callable[[], bool] | None = None
    """Returns whether `require_claims` allows this run to have no claim."""
    is_project_run: bool = True
    """False for a file of returns, which is not a renamed claim and has none of the project's."""
    provenance: dict[str, str] = field(default_factory=dict)
    find_count_gaps: Callable[[tuple[str, ...]], list[str]] | None = None
    """Returns the reasons why the trial count of the given families is incomplete."""


def evaluate_run(context: RunContext, hooks: Hooks, options: EvaluationOptions) -> Report:
    policy, ledger = context.policy, context.ledger_state
    recorded = {name for names in context.membership.current_families.values() for name in names}
    problems = [*options.problems, *filter(None, map(policy.get_family_error, sorted(recorded)))]
    setting = policy.resolve_team(None).values["require_claims"]
    requirement = f"{setting.location} requires claims" if setting.value else None
    approvals, orphans = link_approvals(context) if options.is_project_run else ({}, [])
    verdicts, errors = _evaluate_claims(context, hooks, options, approvals, problems, requirement)

    if any(verdict.status not in ("skipped", "withdrawn") for verdict in verdicts):
        problems = []
    all_withdrawn = ledger.withdrawn and context.claim_ids <= ledger.withdrawn.keys()
    lacks_claims = requirement and not verdicts and not all_withdrawn
    if lacks_claims and not (options.may_omit_claims and options.may_omit_claims()):
        problems.append(f"no claim ran, and {requirement}")
    if not (options.partial or options.problems or context.claim_to_approve):
        problems += map(_describe_orphan, orphans)
    findings = [finding for verdict in verdicts for finding in verdict.findings]
    families = []
    if options.full_report:
        families = _summarize_families(context, verdicts)
        if not options.partial:
            findings += apply_rules(hooks.rules, "families", families, policy)
    problems += [str(f) for f in findings if f.is_blocking and not f.claim]
    provenance = {
        "pytest-overfit": version("pytest-overfit"),
        "policy": ", ".join(document.name for document in policy.documents) or "built-in defaults",
        **options.provenance,
    }
    decisions = [to_decision(event) for event in ledger.approved.values()]
    decisions += map(to_decision, ledger.withdrawn.values())
    return Report(
        verdicts,
        families,
        findings,
        problems,
        summarize_retirements(context),
        options.partial,
        provenance,
        sorted(decisions, key=lambda decision: decision.time),
        errors,
    )


def _describe_orphan(event: ApprovalEvent) -> str:
    name = event.approval.verdict.claim
    return (
        f"{name} was approved by {event.approval.by}, and no claim of its team records those "
        "returns now, so they are not monitored. Restore its test, or run pytest-overfit withdraw "
        f'{shlex.quote(name)} --reason "..."'
    )


def _evaluate_claims(
    context: RunContext,
    hooks: Hooks,
    options: EvaluationOptions,
    approvals: dict[str, ApprovalEvent],
    problems: list[str],
    requirement: str | None,
) -> tuple[list[Verdict], list[str]]:
    """Return the verdicts and the unexpected errors. All claims share one related-family search."""
    verdicts: dict[str, Verdict] = {}
    failures: dict[str, list[str]] = defaultdict(list)
    pending, errors = [], []

    @contextmanager
    def capture_errors(name: str) -> Iterator[None]:
        """Record any exception as a failure of claim `name` only."""
        try:
            yield
        except Exception as error:
            if isinstance(error, OverfitError) and not isinstance(error, RuleError):
                failures[name] = failures[name] or [str(error)]
            else:
                errors.append(f"could not be judged: {type(error).__name__}: {error}")
                failures[name].append(errors[-1])

    for name, claim in context.state.claims.items():
        if context.claim_to_approve not in (None, name):
            continue
        outcomes = {context.state.tests[test].outcome for test in claim.tests}
        if outcomes == {"left out"} and not options.problems:
            continue
        verdicts[name] = Verdict(name, SourceLocation(claim.path, claim.line))
        if context.is_withdrawn(name) and not context.claim_to_approve:
            decision = to_decision(context.ledger_state.withdrawn[name])
            verdicts[name] = replace(verdicts[name], decision=decision)
        elif "skipped" in outcomes and outcomes <= {"skipped", "left out"}:
            failures[name] = [f"skipped, and {requirement}"] if requirement else []
        else:
            failures[name] = [*problems, *_check_completeness(claim, context)]
            with capture_errors(name):
                resolved = resolve_claim(name, claim, approvals.get(name), context)
                is_covered = resolved.approval and resolved.approval.covers_claim
                if is_covered and not context.claim_to_approve:
                    verdicts[name] = evaluate_approved(resolved, context, hooks)
                else:
                    pending.append((resolved, select_best_trial(resolved, context)))

    trials = [(selection.member, resolved.families) for resolved, selection in pending]
    queue = list(zip(pending, find_related_families(trials, context), strict=True))
    for (resolved, selection), related in track_progress(queue, "judging claims"):
        with capture_errors(name := resolved.id):
            verdicts[name] = evaluate_claim(resolved, selection, related, context, hooks)
            if options.find_count_gaps:
                failures[name] += options.find_count_gaps(verdicts[name].families)
    failed = (v.summary for v in verdicts.values() if v.find_failed_checks("max_fwer"))
    blocked_labels = {summary.trial.label for summary in failed if summary}
    for power in (verdict.power_analysis for verdict in verdicts.values()):
        if power:
            power.blocked_labels = blocked_labels
    results = [_add_failures(verdict, failures[name]) for name, verdict in verdicts.items()]
    return [_finalize_verdict(verdict, context, hooks) for verdict in results], errors


def _finalize_verdict(verdict: Verdict, context: RunContext, hooks: Hooks) -> Verdict:
    previous = list_previous_verdicts(verdict, context.ledger_state)
    verdict = replace(verdict, previous_verdicts=previous)
    try:
        hooks.publish_verdict(verdict)
    except Exception as error:
        reason = f"a pytest_overfit_verdict hook failed: {type(error).__name__}: {error}"
        return _add_failures(verdict, [reason])
    return verdict


def _add_failures(verdict: Verdict, reasons: list[str]) -> Verdict:
    checks = [Check(JUDGED_CHECK, False, detail=reason) for reason in reasons]
    return replace(verdict, checks=checks + verdict.checks)


def _check_completeness(claim: Claim, context: RunContext) -> Iterator[str]:
    states = context.state, context.previous_state
    if tests := [test for test in claim.tests if not any(s.is_complete(test) for s in states)]:
        yield (
            f"incomplete: {format_count(len(tests), 'test')} of this claim failed or did not run, "
            f"and the ledger has no trials from them ({format_truncated_list(tests)}). Run them "
            "all once"
        )


def _summarize_families(context: RunContext, verdicts: list[Verdict]) -> list[FamilySummary]:
    membership = context.membership
    claimed: dict[str, Assessment | None] = {}
    for verdict in verdicts:
        for name in verdict.families:
            claimed.setdefault(name, verdict.assessment)
    counted = {stored for name in claimed for stored in membership.families.get(name, [])}
    withdrawals = context.ledger_state.withdrawn.values()
    withdrawn_families = {name for event in withdrawals for name in event.withdrawal.families}
    summaries = []
    for name, trials in membership.families.items():
        n_earlier = sum(stored not in membership.windows for stored in trials)
        assessment = claimed[name] if name in claimed else _assess_best_trial(context, name)
        gated, withdrawn = counted.issuperset(trials), name in withdrawn_families
        summaries.append(FamilySummary(name, len(trials), n_earlier, gated, assessment, withdrawn))
    return summaries


def summarize_retirements(context: RunContext) -> list[RetirementSummary]:
    retired = {(stored, run.time) for stored, _, run in context.membership.list_retirements()}
    counts = Counter(time for _, time in retired)
    return [
        RetirementSummary(counts[run.time], retirement.selection, retirement.reason, run.time)
        for run in context.ledger_state.retirements
        if (retirement := run.retirement)
    ]


def _assess_best_trial(context: RunContext, name: str) -> Assessment | None:
    policy = context.policy.resolve_team(name)
    try:
        adjustments = context.get_adjustments(policy["cost"], policy["factors"])
        family = context.assemble_family((name,), adjustments).family
        indices = np.arange(len(family.trials))
        return TrialAnalysis(family, indices, get_settings(policy), Thresholds()).assessment
    except OverfitError:
        return None
