"""The results of the gate: checks, lint findings, verdicts and the report."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pytest_overfit.analysis.assessment import Assessment
from pytest_overfit.analysis.power_analysis import PowerAnalysis
from pytest_overfit.analysis.trial_analysis import TrialSummary
from pytest_overfit.gate.monitoring import MonitoringResult
from pytest_overfit.gate.portfolio import ApprovedCorrelation
from pytest_overfit.gate.sequential_testing import SequentialTest
from pytest_overfit.ledger.records import VerdictRecord
from pytest_overfit.ledger.suite_state import FamilyMember
from pytest_overfit.policy.registry import SEVERITIES, PolicyCheck, Severity
from pytest_overfit.policy.resolution import Policy
from pytest_overfit.policy.schema import SourceLocation, Waiver
from pytest_overfit.utils.errors import OverfitError

type Scope = Literal["claim", "approval", "families", "policy", "base"]
# The check that fails if a claim cannot be evaluated. It cannot be waived.
JUDGED_CHECK = "judged"
IMPLAUSIBLE_CHECK = "too-good-to-be-true"
REPLAY_CHECKS = ("look_ahead", "replay")
# The checks that a higher Sharpe ratio would pass.
SHARPE_CHECKS = ("max_fwer", "min_dsr", "min_sharpe")
Status = Literal["passed", "waived", "blocked", "skipped", "withdrawn"]


class RuleError(OverfitError):
    """A lint rule raised an unexpected exception."""


class Problem(NamedTuple):
    """A rule's `message`, with its source `location` (default: that of the claim)."""

    message: str
    location: SourceLocation | None = None
    severity: Severity | None = None
    """Overrides the rule's default severity, but not one that the policy sets."""


@dataclass(frozen=True)
class Rule:
    """A lint rule.

    Parameters
    ----------
    code, name
        Unique identifiers. A policy can use either.
    find
        Takes the subject that `scope` names, and yields each `Problem` or its message.
    fix, severity
        The advice appended to each message, and the severity unless the policy sets one.
    explains_verdict
        Whether findings explain the required Sharpe ratio and belong in the failure message.
    """

    code: str
    name: str
    find: Callable[[Any], Iterable[Problem | str]]
    fix: str
    severity: Severity = "warning"
    scope: Scope = "claim"
    explains_verdict: bool = False


@dataclass(frozen=True)
class Finding:
    rule: Rule
    severity: Severity
    message: str
    location: SourceLocation | None = None
    claim: str | None = None
    waiver: Waiver | None = None

    def __str__(self) -> str:
        return f"{self.rule.code} {self.rule.name}: {self.message}. {self.rule.fix}"

    @property
    def level(self) -> str:
        return "waived" if self.waiver else self.severity

    @property
    def is_blocking(self) -> bool:
        return self.level == "error"


def apply_rules(
    rules: Iterable[Rule],
    scope: Scope,
    subject: object,
    policy: Policy,
    location: SourceLocation | None = None,
    claim: str | None = None,
) -> list[Finding]:
    findings = []
    for rule in rules:
        if rule.scope != scope or get_severity(rule, policy) == "off":
            continue
        try:
            problems = [Problem(p) if isinstance(p, str) else p for p in rule.find(subject)]
        except OverfitError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise RuleError(f"lint rule {rule.name} failed: {cause}") from error
        for message, source, default in problems:
            severity = get_severity(rule, policy, default)
            findings.append(Finding(rule, severity, message, source or location, claim))
    return findings


def get_severity(rule: Rule, policy: Policy, default: Severity | None = None) -> Severity:
    """Return the rule's severity: the stricter one if `policy` sets it by both name and code."""
    levels = [policy.severities[k].value for k in (rule.name, rule.code) if k in policy.severities]
    return max(levels, key=SEVERITIES.index, default=default or rule.severity)


@dataclass(frozen=True)
class Check:
    """The result of one check of a claim. A failed check blocks the claim unless it is waived.

    Parameters
    ----------
    value, threshold, source
        The compared numbers, and where `threshold` is set.
    detail
        The message of a check that compares no numbers.
    waiver, declaration
        Set by the gate: the applicable waiver, and the `PolicyCheck` if a policy can set it.
    """

    name: str
    passed: bool
    value: float | None = None
    threshold: float | None = None
    source: str = ""
    detail: str = ""
    waiver: Waiver | None = None
    declaration: PolicyCheck | None = field(default=None, compare=False, repr=False)

    @property
    def outcome(self) -> Literal["passed", "waived", "failed"]:
        return "passed" if self.passed else "waived" if self.waiver else "failed"


@dataclass(frozen=True)
class TrialHistory:
    """The origins of a family's trials."""

    n_earlier: int = 0
    """Trials that only earlier runs recorded."""
    by_test: list[tuple[str, int]] = field(default_factory=list)
    """`(test, trial_count)`, by descending contribution to the multiple-testing correction."""
    n_changed: int = 0
    """Earlier trials whose configuration now gives other returns."""
    retire_command: str = ""
    """The command that retires the changed trials."""


@dataclass(frozen=True)
class Decision:
    """An approval or a withdrawal."""

    kind: Literal["approved", "withdrawn"]
    claim: str
    time: str
    commit: str | None
    by: str = ""
    reason: str = ""


@dataclass(frozen=True)
class PreviousVerdict:
    time: str
    status: str
    trial: str
    last_date: str | None
    n_trials: int
    sharpe: float
    fwer: float


@dataclass(frozen=True)
class Verdict:
    id: str
    location: SourceLocation | None = None
    families: tuple[str, ...] = ()
    team: str | None = None
    checks: list[Check] = field(default_factory=list)
    """Empty for a skipped or withdrawn claim."""
    findings: list[Finding] = field(default_factory=list)
    summary: TrialSummary | None = None
    member: FamilyMember | None = None
    """The claimed trial in the ledger."""
    is_textbook: bool = False
    """Whether the policy's `method` is `textbook`."""
    history: TrialHistory = field(default_factory=TrialHistory)
    sequential_test: SequentialTest | None = None
    monitoring: MonitoringResult | None = None
    power_analysis: PowerAnalysis | None = None
    """None if the claim is approved or could not be evaluated."""
    decision: Decision | None = None
    """The claim's approval or withdrawal."""
    approved: VerdictRecord | None = None
    """The figures at its approval."""
    previous_verdicts: list[PreviousVerdict] = field(default_factory=list)
    """One for each change of status or claimed trial, oldest first."""
    closest: ApprovedCorrelation | None = None
    """The other approved claim with which it is most correlated."""

    @property
    def max_passing_cost(self) -> float | None:
        """The cost per unit of turnover at which a passing claim would start to fail."""
        power = self.power_analysis
        if not (self.passed and power and power.analysis.assessment.annual_turnover):
            return None
        sharpe = power.sharpe_to_pass
        return None if sharpe is None else power.analysis.solve_cost(sharpe)

    @property
    def family(self) -> str | None:
        return " + ".join(self.families) or None

    @property
    def assessment(self) -> Assessment | None:
        return self.summary.assessment if self.summary else None

    @property
    def status(self) -> Status:
        outcomes = {check.outcome for check in self.checks}
        if "failed" in outcomes:
            return "blocked"
        if self.decision and self.decision.kind == "withdrawn":
            return "withdrawn"
        return "waived" if "waived" in outcomes else "passed" if outcomes else "skipped"

    @property
    def passed(self) -> bool:
        return self.status in ("passed", "waived")

    def find_failed_checks(self, *names: str) -> list[Check]:
        """Return the checks with these names that did not pass."""
        return [check for check in self.checks if not check.passed and check.name in names]


@dataclass(frozen=True)
class FamilySummary:
    name: str
    n_trials: int
    n_earlier: int
    gated: bool
    assessment: Assessment | None
    """That of the family's first claim, or of its best trial if it has no claim."""
    withdrawn: bool = False
    """Whether a claim on it was withdrawn."""


@dataclass(frozen=True)
class RetirementSummary:
    n_trials: int
    selection: str
    reason: str
    time: str


@dataclass(frozen=True)
class Report:
    claims: list[Verdict] = field(default_factory=list)
    families: list[FamilySummary] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Run-level failures that no claim already reports."""
    retired: list[RetirementSummary] = field(default_factory=list)
    partial: bool = False
    provenance: dict[str, str] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    """Each claim's latest approval or withdrawal, whether or not it still has a test."""
    errors: list[str] = field(default_factory=list)
    """Exceptions in hooks, rules or the statistics. Each also fails its claim."""

    @property
    def passed(self) -> bool:
        return not self.problems and all(claim.status != "blocked" for claim in self.claims)
