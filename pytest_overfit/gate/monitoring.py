"""Testing the out-of-sample returns of an approved trial against its forecast."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pytest_overfit.gate.approvals import (
    MatchedApproval,
    compare_with_approved,
    get_approved_member,
    read_assessment,
)
from pytest_overfit.gate.context import RunContext
from pytest_overfit.gate.portfolio import add_portfolio, find_latest_member, list_approved_versions
from pytest_overfit.ledger.records import Window
from pytest_overfit.ledger.reducer import ApprovalEvent
from pytest_overfit.ledger.suite_state import FamilyMember
from pytest_overfit.policy.resolution import ResolvedPolicy
from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.stats.cusum import CusumResult, run_cusum
from pytest_overfit.stats.regression import hedge_factors
from pytest_overfit.utils.errors import OverfitError


class MonitoringResult(NamedTuple):
    result: CusumResult
    dates: IntArray
    """The out-of-sample dates."""
    is_current: bool
    """Whether the test currently records these returns."""
    forecast_sharpe: float
    """The forecast at the approval."""

    @property
    def has_alarm(self) -> bool:
        return self.result.alarm_index is not None


def get_later_window(window: Window) -> Window:
    return ((window[-1][1] + 1, np.iinfo(np.int64).max),)


def monitor_trial(
    current: FamilyMember, own: MatchedApproval | None, policy: ResolvedPolicy, context: RunContext
) -> MonitoringResult | None:
    """Return any alarm that stands against `current`, else the result under its `own` approval.

    An alarm follows the returns: those of an edit of the approved trial, those of a version that
    is no longer recorded, until it is retired, and those of a replaced or withdrawn approval.
    """
    results: list[MonitoringResult] = []
    if own:
        versions = _list_versions(current, own.event, context)
        results += _iter_results(own.event, versions, policy, context)
    for event in context.ledger_state.approval_history:
        window = event.approval.verdict.window
        if (own and event is own.event) or not _has_later_dates(current, window):
            continue
        if compare_with_approved(get_approved_member(event, context.catalogue), current).is_close:
            results += [r for r in _iter_results(event, [current], policy, context) if r.has_alarm]
    return max(results, key=lambda result: result.has_alarm, default=None)


def monitor_approval(event: ApprovalEvent, context: RunContext) -> MonitoringResult | None:
    """Return the result for the latest stored returns of an approval, or an alarm on others."""
    current = find_latest_member(event, context)
    versions = _list_versions(current, event, context)
    policy = context.policy.resolve_team(event.approval.team)
    file = event.approval.policy.get("factors")
    if file and not (policy["factors"] or (context.policy.root / file).exists()):
        return None  # Its alpha cannot be computed.
    with suppress(OverfitError):  # The gate reports factors that no longer fit.
        results = _iter_results(event, versions, policy, context)
        return max(results, key=lambda result: result.has_alarm, default=None)
    return None


def _list_versions(
    current: FamilyMember, event: ApprovalEvent, context: RunContext
) -> list[FamilyMember]:
    test = current.stored.get_variant(current.variant).origin.test
    versions = list_approved_versions(event, context, [test])
    return [current, *(member for member in versions if member.stored is not current.stored)]


def _has_later_dates(member: FamilyMember, window: Window) -> bool:
    dates = member.stored.series.dates
    return dates is not None and bool(window) and dates[-1] > window[-1][1]


def _iter_results(
    event: ApprovalEvent, versions: list[FamilyMember], policy: ResolvedPolicy, context: RunContext
) -> Iterator[MonitoringResult]:
    """Test each of `versions`, of which the first is current, on the terms of the forecast."""
    approved, metrics = get_approved_member(event, context.catalogue), read_assessment(event)
    if not (approved.window and metrics.forecast_interval and metrics.forecast_sharpe is not None):
        return
    settings = event.approval.policy
    file = settings.get("factors")
    has_moved = file and not (context.policy.root / file).exists()
    adjustments = context.get_adjustments(
        settings["cost"], policy["factors"] if has_moved else file
    )
    factors, in_sample = adjustments.factors, adjustments.deduct_cost(approved.to_trial())
    if settings.get("incremental"):
        portfolio = context.ledger_state.portfolios[event.time]
        portfolio = [e for e in portfolio if e.approval.verdict.claim in metrics.approved_claims]
        factors = add_portfolio(factors, [versions[0], approved], portfolio, context)
    if factors:
        rows = factors.align_to(in_sample.series, in_sample.label)
        is_covered = ~np.isnan(rows.sum(axis=1))
        if is_covered.sum() < len(factors.names) + 2:
            raise OverfitError(f"the factors lack the approved dates of {in_sample.label}")
        (loadings,) = hedge_factors(
            in_sample.series.values[None, is_covered], rows[is_covered]
        ).loadings

    def compute_excess(member: FamilyMember, scale: float) -> FloatArray:
        trial = adjustments.deduct_cost(member.to_trial())
        returns = (
            trial.series.values / scale - settings["risk_free_rate"] / metrics.periods_per_year
        )
        if factors and len(returns):
            # All its dates show its periods. A factor without a value hedges nothing.
            whole = member._replace(window=()).to_trial().series
            rows = np.searchsorted(np.asarray(whole.dates), np.asarray(trial.series.dates))
            returns = returns - np.nan_to_num(factors.align_to(whole, trial.label))[rows] @ loadings
        return np.asarray(returns)

    for version in versions:
        if not (comparison := compare_with_approved(approved, version)).relation:
            continue
        later = version._replace(window=get_later_window(approved.window))
        dates = later.to_trial().series.dates
        assert dates is not None
        result = run_cusum(
            compute_excess(approved, 1),
            compute_excess(later, comparison.scale),
            metrics.forecast_sharpe,
            metrics.forecast_interval,
            metrics.periods_per_year,
            metrics.k_eff,
            metrics.forecast_decay,
        )
        yield MonitoringResult(result, dates, version is versions[0], metrics.forecast_sharpe)
