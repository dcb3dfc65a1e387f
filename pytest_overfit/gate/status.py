"""The state of a firm's claims, teams and approved portfolio, from the ledger alone."""

from collections import Counter, defaultdict
from datetime import date, timedelta
from statistics import fmean
from typing import NamedTuple

import numpy as np

from pytest_overfit.analysis.assessment import TrackRecord
from pytest_overfit.gate.approvals import read_assessment
from pytest_overfit.gate.context import RunContext
from pytest_overfit.gate.evaluation import summarize_retirements
from pytest_overfit.gate.monitoring import MonitoringResult, monitor_approval
from pytest_overfit.gate.portfolio import load_approved_returns
from pytest_overfit.gate.verdict import RetirementSummary
from pytest_overfit.ledger.records import DEFAULT_FAMILY, ClaimState, WaiverRecord, get_test_file
from pytest_overfit.ledger.reducer import ApprovalEvent
from pytest_overfit.ledger.suite_state import build_state, list_latest_suites
from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray
from pytest_overfit.stats.correlation import (
    compute_pairwise_correlations,
    participation_ratio,
)
from pytest_overfit.trials.alignment import Axis, project_series, resample_series
from pytest_overfit.trials.dates import (
    FREQUENCIES,
    format_date,
    infer_frequency,
    infer_periods_per_year,
)
from pytest_overfit.trials.model import Series
from pytest_overfit.trials.similarity import MIN_OVERLAP_PERIODS

EXPIRY_NOTICE = timedelta(days=30)
TARGET_VOLATILITY = 0.1
# Most urgent first.
STATE_ORDER = ("approved", "blocked", "waived", "passed", "not judged", "withdrawn")


class ClaimStatus(NamedTuple):
    id: str
    team: str
    state: str
    attention: list[str]
    """Why someone should look at it; empty if there is no reason."""
    approver: str | None
    decided: str | None
    """The date of its approval or withdrawal."""
    reason: str | None
    backtest_sharpe: float | None
    forecast_sharpe: float | None
    out_of_sample_sharpe: float | None
    out_of_sample_years: float
    watch: str | None
    findings: list[str]
    waivers: list[WaiverRecord]


class Activity(NamedTuple):
    """What a team added in a quarter, and its last K_eff in it."""

    quarter: str
    trials: int
    k_eff: float | None
    claims: int
    approvals: int
    withdrawals: int


class TeamStatus(NamedTuple):
    name: str
    trials: int
    k_eff: float | None
    """The sum of the highest K_eff that was stored for each of its families."""
    claims: int
    approvals: int
    withdrawals: int
    outcomes: int
    """The claims with a forecast and an out-of-sample result, including withdrawn ones."""
    mean_forecast_sharpe: float | None
    mean_out_of_sample_sharpe: float | None
    activity: list[Activity]


class PortfolioStatus(NamedTuple):
    claims: list[str]
    correlations: FloatArray
    effective_strategies: float
    dates: IntArray
    in_sample: FloatArray
    out_of_sample: FloatArray
    """Equal-risk returns on `dates`, of the claims before and after their approved dates."""

    def compute_sharpe(self, returns: FloatArray) -> float | None:
        record = TrackRecord(Series(returns), infer_periods_per_year(self.dates))
        return record.summarize_all().sharpe if np.isfinite(returns).any() else None


class FirmStatus(NamedTuple):
    claims: list[ClaimStatus]
    teams: list[TeamStatus]
    portfolio: PortfolioStatus | None
    retired: list[RetirementSummary]
    provenance: dict[str, str]


def build_status(context: RunContext, today: date, provenance: dict[str, str]) -> FirmStatus:
    ledger = context.ledger_state
    states = {state.claim: state for _, state in ledger.claim_states}
    present = _list_claims(context)
    # An approval belongs to its claim's latest name.
    renames = {
        old: max(ids - {old}, key=lambda name: (name in present, name))
        for old, ids in ledger.renames.items()
        if ids - {old} and old not in present
    }
    approvals = {
        renames.get(name := event.approval.verdict.claim, name): event
        for event in ledger.approval_history
    }
    claims = [
        _describe_claim(
            name, states.get(name), approvals.get(name), context, today, name in present
        )
        for name in present | approvals.keys() | ledger.withdrawn.keys()
    ]
    claims.sort(
        key=lambda c: (not c.attention, STATE_ORDER.index(c.state), -len(c.attention), c.id)
    )
    approved = {claim.id: approvals[claim.id] for claim in claims if claim.state == "approved"}
    portfolio = _describe_portfolio(dict(sorted(approved.items())), context)
    teams, retired = _describe_teams(claims, context), summarize_retirements(context)
    return FirmStatus(claims, teams, portfolio, retired, provenance)


def _list_claims(context: RunContext) -> set[str]:
    """Return the claims of the latest runs, and those on files of returns."""
    latest = list_latest_suites(context.snapshot)
    suites = ((suite.model_copy(update={"refs": {}}), windows) for suite, windows in latest)
    claims = build_state(suites, context.catalogue).claims
    existing = {name for name in claims if (context.policy.root / claims[name].path).exists()}
    # Away from the project no test file exists, and every claim is listed.
    return (existing or {*claims}) | {
        name for name in context.ledger_state.verdicts if "::" not in name
    }


def _describe_claim(
    name: str,
    last: ClaimState | None,
    event: ApprovalEvent | None,
    context: RunContext,
    today: date,
    has_test: bool,
) -> ClaimStatus:
    ledger, policy = context.ledger_state, context.policy
    if last is None:  # It was judged before states were stored, or never.
        last = ClaimState(
            claim=name, status="not judged", team=policy.get_team(get_test_file(name))
        )
        for _, verdict in ledger.verdicts.get(name, [])[-1:]:
            last.status, last.sharpe = verdict.status, verdict.sharpe
    is_approved = event is not None and ledger.approved.get(event.approval.verdict.claim) is event
    withdrawal = None if is_approved else ledger.withdrawn.get(name)
    if withdrawal:
        # Other returns under the same name are judged again.
        is_later = any(s is last and time > withdrawal.time for time, s in ledger.claim_states)
        withdrawal = None if is_later else withdrawal
    state = "approved" if is_approved else "withdrawn" if withdrawal else last.status
    event = event if is_approved or withdrawal else None
    figures = read_assessment(event) if event else None
    monitoring = monitor_approval(event, context) if event else None
    is_observed = monitoring is not None and len(monitoring.dates) > 1
    sharpe = monitoring.result.sharpe if monitoring and is_observed else None
    waivers = last.waivers
    if policy.documents:
        own = (waiver for waiver, _ in policy.waivers if waiver.claim == name)
        waivers = [WaiverRecord.model_validate(w, from_attributes=True) for w in own]
    reasons = {
        "forecast contradicted": bool(monitoring and monitoring.has_alarm),
        "blocked": last.status == "blocked",
        "its test is gone": not has_test,
        "losing out of sample": (sharpe or 0) < 0,
        "waiver expired": any(w.expires < today for w in waivers),
        "waiver expires soon": any(today <= w.expires <= today + EXPIRY_NOTICE for w in waivers),
        "open findings": bool(last.findings) and last.status != "blocked",
    }
    decision = withdrawal or event
    return ClaimStatus(
        id=name,
        team=last.team or (event and event.approval.team) or DEFAULT_FAMILY,
        state=state,
        attention=[] if withdrawal else [reason for reason in reasons if reasons[reason]],
        approver=event and event.approval.by,
        decided=decision and decision.time[:10],
        reason=withdrawal and withdrawal.withdrawal.reason,
        backtest_sharpe=figures.sharpe if figures else last.sharpe,
        forecast_sharpe=figures.forecast_sharpe if figures else last.forecast_sharpe,
        out_of_sample_sharpe=sharpe,
        out_of_sample_years=len(monitoring.dates) / figures.periods_per_year
        if monitoring and figures
        else 0,
        watch=event and _describe_watch(monitoring, event),
        findings=[] if withdrawal else last.findings,
        waivers=waivers,
    )


def _describe_watch(monitoring: MonitoringResult | None, event: ApprovalEvent) -> str:
    if monitoring is None:
        has_factors = event.approval.verdict.window and event.approval.policy.get("factors")
        return "needs its factors file" if has_factors else "not monitored"
    if not len(monitoring.dates):
        return "no out-of-sample returns"
    if (index := monitoring.result.alarm_index) is not None:
        return f"contradicted on {format_date(monitoring.dates[index])}"
    return f"no alarm to {format_date(monitoring.dates[-1])}"


def _to_quarter(time: str) -> str:
    return f"{time[:4]} Q{(int(time[5:7]) + 2) // 3}"


def _describe_teams(claims: list[ClaimStatus], context: RunContext) -> list[TeamStatus]:
    ledger, teams = context.ledger_state, {claim.id: claim.team for claim in claims}
    team_names = {*context.policy.teams, *teams.values()}
    owners = {}
    for name, members in context.membership.families.items():
        team = context.policy.get_team(get_test_file(members[0].origins[0].test))
        owners[name] = name if name in team_names else team or DEFAULT_FAMILY
    counts: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    k_effs: dict[str, dict[str, float]] = defaultdict(dict)
    by_family: dict[str, dict[str, float]] = defaultdict(dict)
    first_times = {name: verdicts[0][0] for name, verdicts in ledger.verdicts.items() if verdicts}
    measurements = [(time, s.claim, s.family, s.k_eff) for time, s in ledger.claim_states]
    measurements += [
        (e.time, e.approval.verdict.claim, e.approval.families[0], read_assessment(e).k_eff)
        for e in ledger.approval_history
    ]
    for time, claim, family, k_eff in sorted(measurements, key=lambda item: item[0]):
        first_times.setdefault(claim, time)
        if (team := teams.get(claim)) and family and k_eff:
            # An approved claim keeps the K_eff of its approval, which later trials only raise.
            owners[family], by_family[team][family] = (
                team,
                max(k_eff, by_family[team].get(family, 0)),
            )
            k_effs[team][_to_quarter(time)] = sum(by_family[team].values())
    trials = defaultdict(set)
    for family, members in context.membership.families.items():
        trials[owners[family]].update(members)
    for team, distinct in trials.items():
        for time, count in Counter(stored.time for stored in distinct).items():
            counts[team][_to_quarter(time), "trials"] += count
    new_ids = {new for old, ids in ledger.renames.items() for new in ids - {old}}
    events = [("claims", name, time) for name, time in first_times.items() if name not in new_ids]
    events += [("approvals", e.approval.verdict.claim, e.time) for e in ledger.approval_history]
    events += [("withdrawals", name, event.time) for name, event in ledger.withdrawn.items()]
    teams |= {old: teams[new] for old, ids in ledger.renames.items() for new in ids & teams.keys()}
    for kind, name, time in events:
        if name in teams:
            counts[teams[name]][_to_quarter(time), kind] += 1
    return [
        _describe_team(name, [c for c in claims if c.team == name], counts[name], k_effs[name])
        for name in sorted({*counts, *teams.values()})
    ]


def _describe_team(
    name: str, claims: list[ClaimStatus], counts: Counter[tuple[str, str]], k_effs: dict[str, float]
) -> TeamStatus:
    activity = [
        Activity(
            quarter,
            counts[quarter, "trials"],
            k_effs.get(quarter),
            *(counts[quarter, kind] for kind in ("claims", "approvals", "withdrawals")),
        )
        for quarter in sorted({quarter for quarter, _ in counts} | k_effs.keys())
    ]
    outcomes = [
        (claim.forecast_sharpe, claim.out_of_sample_sharpe)
        for claim in claims
        if claim.forecast_sharpe is not None and claim.out_of_sample_sharpe is not None
    ]
    forecast, outcome = map(fmean, zip(*outcomes, strict=True)) if outcomes else (None, None)
    return TeamStatus(
        name,
        sum(row.trials for row in activity),
        k_effs[max(k_effs)] if k_effs else None,
        len(claims),
        sum(row.approvals for row in activity),
        sum(row.withdrawals for row in activity),
        len(outcomes),
        forecast,
        outcome,
        activity,
    )


def _describe_portfolio(
    approved: dict[str, ApprovalEvent], context: RunContext
) -> PortfolioStatus | None:
    """Combine the dated claims at their coarsest frequency, each at one in-sample volatility."""
    events = {name: event for name, event in approved.items() if event.approval.verdict.window}
    if not events:
        return None
    series = [load_approved_returns(event, context) for event in events.values()]
    date_arrays = [part.dates for part in series if part.dates is not None]
    frequency = max(["daily", *map(infer_frequency, date_arrays)], key=FREQUENCIES.__getitem__)
    dates = np.unique(np.concatenate(date_arrays))
    calendar = resample_series(Series(np.zeros(len(dates)), dates), frequency)
    assert calendar.dates is not None
    rows = project_series(series, calendar, Axis(frequency))
    last_dates = [event.approval.verdict.window[-1][1] for event in events.values()]
    is_in_sample = np.arange(rows.shape[1]) <= np.searchsorted(calendar.dates, last_dates)[:, None]
    sds = np.nanstd(np.where(is_in_sample, rows, np.nan), axis=1, keepdims=True)
    target = TARGET_VOLATILITY / infer_periods_per_year(calendar.dates) ** 0.5
    rows *= target / np.where(sds > 0, sds, np.inf)
    correlations = compute_pairwise_correlations(rows, MIN_OVERLAP_PERIODS)
    return PortfolioStatus(
        list(events),
        correlations,
        participation_ratio(np.nan_to_num(correlations)),
        calendar.dates,
        _average_rows(rows, is_in_sample),
        _average_rows(rows, ~is_in_sample),
    )


def _average_rows(rows: FloatArray, mask: BoolArray) -> FloatArray:
    """Return each column's mean over the values in `mask` that are not NaN; NaN without any."""
    mask = mask & ~np.isnan(rows)
    counts = mask.sum(axis=0)
    return np.asarray(np.where(mask, rows, 0).sum(axis=0) / np.where(counts, counts, np.nan))
