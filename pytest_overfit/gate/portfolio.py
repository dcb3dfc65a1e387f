"""What a claim is measured against: factors, an incumbent and the approved claims."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pytest_overfit.analysis.challengers import Incumbent
from pytest_overfit.analysis.family import Adjustments, Family
from pytest_overfit.gate.approvals import compare_with_approved, get_approved_member
from pytest_overfit.gate.context import RunContext, get_settings
from pytest_overfit.inputs.auxiliary_series import Factors
from pytest_overfit.ledger.catalogue import MAX_VERSIONS
from pytest_overfit.ledger.records import get_test_function
from pytest_overfit.ledger.reducer import ApprovalEvent
from pytest_overfit.ledger.suite_state import FamilyMember
from pytest_overfit.policy.resolution import ResolvedPolicy
from pytest_overfit.trials.alignment import align_pair, compute_correlation
from pytest_overfit.trials.model import Series
from pytest_overfit.trials.similarity import MIN_OVERLAP_PERIODS
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import suggest_choice

# An approved claim with a lower correlation counts as flat where it has no returns.
MIN_MATERIAL_CORRELATION = 0.3
MAX_SAMPLED_CANDIDATES = 16
NO_OVERLAP_MESSAGE = (
    f"it shares fewer than {MIN_OVERLAP_PERIODS} periods with every approved claim. Record it with "
    "dates and at their frequency, and run their tests on the same dates"
)


class ApprovedCorrelation(NamedTuple):
    claim: str
    correlation: float | None
    is_limited: bool
    """False for the claim's incumbent, and for one that was approved after it."""


def list_approved_versions(
    event: ApprovalEvent, context: RunContext, current_tests: Iterable[str] = ()
) -> list[FamilyMember]:
    """Return each version of the approved configuration that its claim recorded, oldest first.

    Other tests may use the same name and parameters for a similar strategy, or rescale this one.
    """
    approved, retired = (
        get_approved_member(event, context.catalogue).stored,
        context.membership.retired,
    )
    name, versions = event.approval.verdict.claim, context.catalogue.versions
    tests = {name, *current_tests, *context.ledger_state.renames.get(name, ())}
    # A claim's id is not that of a fixture or of a class's test that records for it.
    if not any(test in map(get_test_function, tests) for test, _ in approved.sources):
        tests |= {test for test, _ in approved.sources}
    functions = set(map(get_test_function, tests))
    members = []
    for stored in dict.fromkeys(s for key in approved.keys for s in versions[key]):
        if stored not in retired and any(test in functions for test, _ in stored.sources):
            variants = (v for v in stored.variants if get_test_function(v.origin.test) in functions)
            members.append(FamilyMember(stored, (), ["", *(v.id for v in variants)][-1]))
    return members


def find_latest_member(event: ApprovalEvent, context: RunContext) -> FamilyMember:
    """Return the approved trial on all its dates, or the revision of it that has the latest."""
    approved = get_approved_member(event, context.catalogue)
    members = list_approved_versions(event, context)[-MAX_VERSIONS:]
    close = [m for m in members if compare_with_approved(approved, m).is_close]

    def get_last_date(member: FamilyMember) -> int:
        dates = member.stored.series.dates
        return 0 if dates is None else int(dates[-1])

    return max(reversed(close), key=get_last_date, default=approved._replace(window=()))


def load_approved_returns(event: ApprovalEvent, context: RunContext) -> Series:
    """Return the returns of an approved claim on all dates, net of the cost of its approval."""
    if (key := event.time, name := event.approval.verdict.claim) not in context.approved_returns:
        trial = find_latest_member(event, context).to_trial()
        net = Adjustments(event.approval.policy["cost"]).deduct_cost(trial)
        context.approved_returns[key, name] = net.series
    return context.approved_returns[key, name]


def _measure_correlation(left: Series, right: Series) -> float | None:
    """Return None if the series share too few periods, or if it is unknown which they share."""
    values, others, _ = align_pair(left, right).drop_missing()
    correlation = compute_correlation(values, others)
    if left.dates is None or right.dates is None:
        is_aligned = left.dates is right.dates and len(left.values) == len(right.values)
    else:
        is_aligned = max(left.dates[0], right.dates[0]) <= min(left.dates[-1], right.dates[-1])
    is_known = is_aligned or abs(correlation) >= MIN_MATERIAL_CORRELATION
    return correlation if is_known and len(values) >= MIN_OVERLAP_PERIODS else None


def list_correlations(
    returns: Series,
    own: ApprovalEvent | None,
    time: str | None,
    incumbent: str | None,
    context: RunContext,
) -> list[ApprovedCorrelation]:
    """Return the correlation with each approved claim but `own`, highest first.

    `time` is that of the approval under which the claim is judged.
    """
    correlations = [
        ApprovedCorrelation(
            name,
            _measure_correlation(returns, load_approved_returns(event, context)),
            name != incumbent and not (time and event.time > time),
        )
        for name, event in context.ledger_state.approved.items()
        if event is not own
    ]
    return sorted(
        correlations, key=lambda item: 2 if item.correlation is None else -item.correlation
    )


def resolve_adjustments(
    name: str,
    policy: ResolvedPolicy,
    candidates: list[FamilyMember],
    portfolio: Iterable[ApprovalEvent],
    context: RunContext,
) -> Adjustments:
    """Return the adjustments of claim `name`. `portfolio` holds the other approved claims."""
    adjustments = context.get_adjustments(policy["cost"], policy["factors"])
    if policy["incremental"]:
        others = [e for e in portfolio if e.approval.verdict.claim != policy["incumbent"]]
        factors = add_portfolio(adjustments.factors, candidates, others, context)
        adjustments = adjustments._replace(factors=factors)
    if policy["incumbent"]:
        incumbent = _find_incumbent(name, policy, context)
        expected = incumbent.trial.metadata.benchmark
        origins = (member.stored.get_variant(member.variant).origin for member in candidates)
        if any(origin.metadata.benchmark != expected for origin in origins):
            raise OverfitError(
                f"its benchmark= differs from that of {incumbent.name} ({expected or 'none'}); "
                "record both with the same one"
            )
        adjustments = adjustments._replace(incumbent=incumbent)
    return adjustments


def add_portfolio(
    factors: Factors | None,
    candidates: list[FamilyMember],
    portfolio: list[ApprovalEvent],
    context: RunContext,
) -> Factors | None:
    """Return `factors` and the returns of `portfolio`, on the dates of the longest candidate."""
    if not portfolio:
        return factors
    ordered = sorted(candidates, key=lambda member: -len(member.stored.series.values))
    step = len(ordered) // MAX_SAMPLED_CANDIDATES + 1
    samples = [member.to_trial().series for member in ordered[::step]]
    longest = ordered[0].stored.series
    columns, claims = [factors.align_to(longest)] if factors else [], []
    for event in portfolio:
        name, returns = event.approval.verdict.claim, load_approved_returns(event, context)
        correlations = [_measure_correlation(sample, returns) for sample in samples]
        if all(value is None for value in correlations):
            continue
        is_material = any(abs(value or 0) >= MIN_MATERIAL_CORRELATION for value in correlations)
        column = align_pair(longest, returns).right[:, None]
        if len(column) == len(longest.values):
            columns.append(column if is_material else np.nan_to_num(column))
            claims.append(name)
        elif is_material:
            raise OverfitError(
                f"it is correlated with {name}, whose returns have a lower frequency; record it at "
                "that frequency, so that its alpha can be measured"
            )
    if not claims:
        raise OverfitError(NO_OVERLAP_MESSAGE)
    risk_free = factors.align_risk_free(longest) if factors else None
    names = (*(factors.names if factors else ()), *claims)
    return Factors(names, longest.dates, np.hstack(columns), risk_free, tuple(claims))


def _find_incumbent(claim: str, policy: ResolvedPolicy, context: RunContext) -> Incumbent:
    """Return the approved trial of the policy's `incumbent`, else its selected or best trial."""
    name, settings = policy["incumbent"], get_settings(policy)
    if name == claim:
        raise OverfitError(f"incumbent= names this claim; give {claim} another test's id")
    history = context.ledger_state.approval_history
    if events := [event for event in history if event.approval.verdict.claim == name]:
        return Incumbent(name, find_latest_member(events[-1], context).to_trial(), settings)
    trials = [member.to_trial() for member in _list_test_members(name, context)]
    family = Family(trials, context.get_adjustments(policy["cost"], policy["factors"]))
    best = family.input_indices[family.get_statistics(settings).t_statistics.argmax()]
    return Incumbent(name, trials[best], settings)


def _list_test_members(name: str, context: RunContext) -> list[FamilyMember]:
    """Return the trials that test `name` last recorded; only the selected one, if there is one."""
    for state in (context.state, context.previous_state):
        tests = [test for test in state.tests if name in (test, get_test_function(test))]
        entries = [e for test in tests for e in state.get_recorded(test) if not e.stored.is_attempt]
        if entries:
            return [entry.member for entry in [e for e in entries if e.selected] or entries]
    tests = [*context.state.tests, *context.previous_state.tests]
    hint = suggest_choice(name, set(map(get_test_function, tests)))
    raise OverfitError(
        f"incumbent='{name}' is neither an approved claim nor a test that has recorded returns; "
        f"{hint}"
    )
