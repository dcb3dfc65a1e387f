"""The checks of a claim, and the waivers that apply to them."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pytest_overfit.analysis.assessment import Assessment, TextbookMetrics
from pytest_overfit.analysis.family import compute_family_pbo
from pytest_overfit.analysis.trial_analysis import TrialAnalysis, TrialSummary
from pytest_overfit.gate.approvals import ApprovedContext, MatchedApproval
from pytest_overfit.gate.context import RunContext
from pytest_overfit.gate.monitoring import MonitoringResult
from pytest_overfit.gate.portfolio import NO_OVERLAP_MESSAGE, ApprovedCorrelation, list_correlations
from pytest_overfit.gate.related_families import RelatedFamily
from pytest_overfit.gate.sequential_testing import SequentialTest
from pytest_overfit.gate.verdict import JUDGED_CHECK, REPLAY_CHECKS, Check, Finding
from pytest_overfit.ledger.suite_state import FamilyMember
from pytest_overfit.policy.registry import PolicyCheck
from pytest_overfit.policy.resolution import Policy, ResolvedPolicy
from pytest_overfit.stats.arrays import FloatArray
from pytest_overfit.trials.dates import format_date
from pytest_overfit.utils.errors import OverfitError

# The checks that have no threshold in the policy. They can be waived.
ALWAYS_ON_CHECKS = ("adaptive", "cost", "watch", *REPLAY_CHECKS)


@dataclass(frozen=True)
class ClaimContext:
    """The input of a check: the data that is available without a ledger, as in a notebook."""

    id: str
    families: tuple[str, ...]
    policy: ResolvedPolicy
    summary: TrialSummary

    @property
    def assessment(self) -> Assessment:
        return self.summary.assessment

    @property
    def is_textbook(self) -> bool:
        return bool(self.policy["method"] == "textbook")

    @property
    def metrics(self) -> Assessment | TextbookMetrics:
        """The statistics of the policy's `method`."""
        return self.assessment.textbook if self.is_textbook else self.assessment

    @property
    def team(self) -> str | None:
        return self.policy.team

    @property
    def returns(self) -> FloatArray:
        """The returns of the claimed trial, after costs and without missing periods."""
        return np.array(self.summary.net.observed)

    @property
    def dates(self) -> NDArray[np.datetime64] | None:
        dates = self.summary.net.dates
        return None if dates is None else dates.astype("datetime64[ns]")


@dataclass(frozen=True)
class LedgerClaimContext(ClaimContext):
    """A claim with its family and ledger data, the input of lint rules."""

    analysis: TrialAnalysis
    members: list[FamilyMember]
    """All trials that count against the claim, in recording order."""
    context: RunContext
    approval: MatchedApproval | None
    """The claim's approval, even if it no longer matches the recorded returns."""
    related: list[RelatedFamily] = field(default_factory=list)
    """Other families that explain the claimed returns. `families` includes them."""
    sequential_test: SequentialTest | None = None
    """Set if repeated testing has tightened `policy`."""
    monitoring: MonitoringResult | None = None
    """The test of its out-of-sample returns."""

    @property
    def member(self) -> FamilyMember:
        """The claimed trial."""
        return self.members[int(self.analysis.family.input_indices[self.analysis.index])]

    @property
    def is_approved(self) -> bool:
        """Whether the claim is judged under its approval, and so on the approved dates."""
        return isinstance(self.context, ApprovedContext)

    @cached_property
    def correlations(self) -> list[ApprovedCorrelation]:
        """The correlation with each other approved claim, highest first."""
        own = self.approval.event if self.approval else None
        time = own.time if own and self.is_approved else None
        return list_correlations(
            self.summary.net, own, time, self.policy["incumbent"], self.context
        )

    @property
    def max_correlation(self) -> float | str:
        """The highest correlation that the policy limits, or why it cannot be measured."""
        highest = next((item.correlation for item in self.correlations if item.is_limited), 0.0)
        return NO_OVERLAP_MESSAGE if highest is None else highest

    @cached_property
    def pbo(self) -> float | str:
        """The family's probability of backtest overfitting, or why it is not computable."""
        try:
            return compute_family_pbo(self.analysis.family.own_trials).probability
        except OverfitError as error:
            return f"PBO is not computable: {error}"


def run_checks(
    claim: ClaimContext, declared: Iterable[PolicyCheck], extra: Iterable[Check] = ()
) -> list[Check]:
    """Return the checks of `claim`, for pytest, the command line and notebooks.

    `declared` are the checks that the policy can set. `extra` come from hooks and lint rules.
    """
    checks, assessment = check_defects(claim.summary, ALWAYS_ON_CHECKS), claim.assessment
    if assessment.unjudged:
        # Look-ahead can produce returns without losses, so report it as the likely cause.
        subject = f"'{assessment.trial}'" if assessment.trial else "it"
        failure = Check(JUDGED_CHECK, False, detail=f"{subject} is {assessment.unjudged}")
        return [*check_defects(claim.summary, REPLAY_CHECKS), failure]
    trial, cost = claim.summary.trial, claim.policy.values["cost"]
    if cost.value and trial.series.turnover is None and not trial.metadata.net:
        detail = (
            f"{cost.source} sets a cost, and there is no turnover to charge it on. Pass turnover=, "
            "or net=True if the returns are after costs (for a file, a turnover column or --net)"
        )
        checks.append(Check("cost", False, detail=detail))
    for check in declared:
        setting = claim.policy.values[check.name]
        if result := check.evaluate_claim(claim, setting.value):
            fields = result._asdict()
            checks.append(Check(check.name, source=setting.source, declaration=check, **fields))
    checks += extra
    return checks or [Check(JUDGED_CHECK, False, detail="the policy turns every check off")]


def check_defects(summary: TrialSummary, names: Iterable[str]) -> list[Check]:
    defects = summary.defects
    return [Check(name, False, detail=defects[name]) for name in defects if name in names]


def check_monitoring(name: str, monitoring: MonitoringResult, assessment: Assessment) -> Check:
    result, dates = monitoring.result, monitoring.dates
    forecast = f"against a forecast of {monitoring.forecast_sharpe:.2f}"
    if not len(dates):
        return Check("watch", True, detail="monitoring has no out-of-sample returns yet")
    if result.alarm_index is None:
        performance = "flat" if result.sharpe is None else f"Sharpe {result.sharpe:.2f}"
        observed = f"{performance} to {format_date(dates[-1])}, {forecast}"
        return Check("watch", True, detail=f"monitoring raises no alarm: out-of-sample {observed}")
    # The shortfall starts after the last period in which the CUSUM statistic was zero.
    start = int(np.flatnonzero(result.statistic[: result.alarm_index] <= 0).max(initial=-1)) + 1
    returns = np.diff(result.cumulative_return, prepend=0)[start : result.alarm_index + 1]
    performance = f"returned {returns.sum():.3g}"
    if len(returns) > 2 and returns.std():
        sharpe = returns.mean() / returns.std(ddof=1) * assessment.periods_per_year**0.5
        performance = f"had Sharpe {sharpe:.2f}"
    remedy = (
        f'End the claim with pytest-overfit withdraw {shlex.quote(name)} --reason "...", or add a '
        "waiver of watch that says why it should go on"
    )
    if not monitoring.is_current:
        selector = shlex.quote(name.partition("[")[0])
        remedy += (
            ". The test has since recorded other returns for those dates. If the earlier ones were "
            f'wrong, run pytest-overfit ledger retire --test {selector} --superseded --reason "..."'
        )
    period = f"From {format_date(dates[start])} to {format_date(dates[result.alarm_index])}"
    detail = f"its out-of-sample returns contradict the forecast. {period} it {performance}"
    return Check("watch", False, detail=f"{detail}, {forecast}. {remedy}")


def apply_waivers(
    claim: str, checks: list[Check], findings: list[Finding], policy: Policy, today: date
) -> tuple[list[Check], list[Finding]]:
    waivers = [w for w, _ in policy.waivers if w.claim == claim and w.check != JUDGED_CHECK]
    waivers.sort(key=lambda waiver: waiver.expires)
    valid = {waiver.check: waiver for waiver in waivers if waiver.expires >= today}
    expired = {waiver.check: waiver for waiver in waivers if waiver.check not in valid}
    findings = [
        replace(f, waiver=valid.get(f.rule.name) or valid.get(f.rule.code)) for f in findings
    ]
    valid |= {finding.rule.name: finding.waiver for finding in findings if finding.waiver}

    def apply_waiver(check: Check) -> Check:
        if not check.passed and check.name in expired:
            expiry_note = f"its waiver expired on {expired[check.name].expires}"
            return replace(check, source=f"{check.source}; {expiry_note}".lstrip("; "), waiver=None)
        return replace(check, waiver=None if check.passed else valid.get(check.name))

    return [apply_waiver(check) for check in checks], findings
