"""Metrics, checks and runs as plain text. Rounding never contradicts a verdict."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from pytest_overfit.analysis.assessment import Assessment
from pytest_overfit.gate.verdict import Check, Decision, Finding, Report, Verdict
from pytest_overfit.policy.registry import Threshold
from pytest_overfit.policy.schema import Waiver
from pytest_overfit.utils.formatting import format_count

# The tail approximations are not trusted below this, so smaller p-values are shown as a bound.
MIN_SHOWN_P_VALUE, MIN_FIXED_POINT_P_VALUE = 1e-6, 1e-4
# A DSR that would round to 1.00 is shown as a bound.
MAX_SHOWN_DSR, DSR_BOUND = 0.995, 0.99
# Most urgent first.
STATUS_ORDER = ("blocked", "waived", "passed", "skipped", "withdrawn")
METRIC_COLUMNS = ["trials", "K_eff", "Sharpe", "E[max SR]", "DSR", "FWER"]
OUT_OF_SAMPLE_COLUMN = "OOS"
LEGEND = (
    "K_eff: effective number of trials. E[max SR]: expected max Sharpe without skill. DSR: "
    "deflated Sharpe ratio, the confidence of exceeding it. FWER: familywise error rate."
)


def format_rounded(value: float, threshold: float | None = None, decimals: int = 2) -> str:
    """Format `value` with enough decimals to stay on the same side of `threshold`."""
    if isinstance(value, int):
        return f"{value:,}"

    for precision in range(decimals, 18):
        rounded = round(value, precision)
        if threshold is None or np.sign(rounded - threshold) == np.sign(value - threshold):
            break
    return f"{value:z,.{precision}f}"


def format_pair(left: float, right: float) -> tuple[str, str]:
    """Format both values with the same precision, high enough to distinguish them."""
    precision = next((p for p in range(2, 18) if round(left, p) != round(right, p)), 2)
    return f"{left:z,.{precision}f}", f"{right:z,.{precision}f}"


def format_p_value(value: float, threshold: float | None = None) -> str:
    limit = threshold or 1
    if value < MIN_SHOWN_P_VALUE <= limit:
        return "<1e-6"
    if value < MIN_FIXED_POINT_P_VALUE:
        text = f"{value:.1e}".replace("e-0", "e-")
        return text if (float(text) > limit) == (value > limit) else repr(value)
    return format_rounded(value, threshold, decimals=max(2, 1 - math.floor(math.log10(value))))


def format_dsr(value: float, threshold: float | None = None) -> str:
    if value > MAX_SHOWN_DSR and (threshold or 0) <= DSR_BOUND:
        return f">{DSR_BOUND}"
    return format_rounded(value, threshold)


def format_basis_points(cost: float) -> str:
    """Format `cost` in basis points, to two significant digits."""
    return f"{float(f'{cost * 1e4:.2g}'):,g} bp"


def format_sharpe(value: float | None) -> str:
    return "flat" if value is None else f"{value:z,.2f}"


def format_check_value(check: Check) -> str:
    if check.value is None:
        return ""
    if not math.isfinite(check.value):
        return str(check.value)
    value = check.value if isinstance(check.value, int) else float(check.value)
    threshold = None if check.threshold is None else float(check.threshold)
    style = check.declaration.style if isinstance(check.declaration, Threshold) else "number"
    if style == "p-value":
        return format_p_value(value, threshold)
    if style == "confidence":
        return format_dsr(value, threshold)
    return format_rounded(value, threshold, decimals=1 if style == "count" else 2)


def format_check(check: Check) -> str:
    if check.value is None:
        return check.detail or check.name
    label = check.declaration.label if isinstance(check.declaration, Threshold) else check.name
    text = f"{label} {format_check_value(check)}"
    if check.threshold is not None:
        limit = f"{check.threshold:,}".removesuffix(".0")
        if check.passed:
            is_maximum = check.name.startswith("max") or check.value < check.threshold
            text += f" (at {'most' if is_maximum else 'least'} {limit})"
        else:
            text += f" {'>' if check.value > check.threshold else '<'} {limit}"
    return f"{text}: {check.detail}" if check.detail else text


def format_check_line(check: Check) -> str:
    return "; ".join(filter(None, [format_check(check), format_check_source(check)]))


def format_check_source(check: Check) -> str:
    parts = [f"{check.name} from {check.source}" if check.source else ""]
    if check.waiver:
        parts.append(format_waiver(check.waiver))
    return "; ".join(filter(None, parts))


def format_waiver(waiver: Waiver) -> str:
    return f"waived by {waiver.approved_by} until {waiver.expires}: {waiver.reason}"


def format_decision(decision: Decision) -> str:
    text = f"{decision.kind} on {decision.time[:10]}"
    text += f" by {decision.by}" if decision.by else ""
    text += f" at commit {decision.commit[:8]}" if decision.commit else ""
    return f"{text}: {decision.reason}" if decision.reason else text


def format_failed_checks(checks: list[Check]) -> str:
    """Join the first sentence of each failed check into one line."""
    return ", ".join(format_check(c).split(". ")[0] for c in checks if c.outcome == "failed")


def sort_by_status(claims: list[Verdict]) -> list[Verdict]:
    return sorted(claims, key=lambda verdict: STATUS_ORDER.index(verdict.status))


def format_metrics(
    assessment: Assessment | None, checks: list[Check], textbook: bool = False
) -> list[str]:
    """Return one table cell for each of `METRIC_COLUMNS`."""
    if assessment is None:
        return ["-"] * len(METRIC_COLUMNS)
    limits = {check.name: check.threshold for check in checks}
    gated = assessment.textbook if textbook else assessment
    cells = [
        f"{assessment.n_trials:,}",
        format_rounded(assessment.k_eff, limits.get("max_k_eff"), decimals=1),
        format_rounded(assessment.sharpe, limits.get("min_sharpe")),
        format_rounded(gated.expected_max_sharpe),
        format_dsr(gated.dsr, limits.get("min_dsr")),
        format_p_value(gated.fwer, limits.get("max_fwer")),
    ]
    return cells[:3] + ["-"] * 3 if assessment.unjudged else cells


def format_claim_metrics(verdict: Verdict) -> list[str]:
    return format_metrics(verdict.assessment, verdict.checks, verdict.is_textbook)


def list_summary_columns(report: Report) -> list[str]:
    """Return `METRIC_COLUMNS`, and the out-of-sample Sharpe ratio if a claim is monitored."""
    return METRIC_COLUMNS + [OUT_OF_SAMPLE_COLUMN] * any(c.monitoring for c in report.claims)


def format_legend(report: Report) -> str:
    parts = [LEGEND]
    if any(c.assessment and c.assessment.corrected_sharpe is not None for c in report.claims):
        parts.append("In brackets: the Sharpe ratio corrected for serial correlation.")
    if OUT_OF_SAMPLE_COLUMN in list_summary_columns(report):
        parts.append(f"{OUT_OF_SAMPLE_COLUMN}: out-of-sample Sharpe ratio, since the approval.")
    return " ".join(parts)


def format_correction(assessment: Assessment | None, label: str = "") -> str:
    """Return the suffix for a Sharpe ratio that serial correlation inflates."""
    corrected = assessment and assessment.corrected_sharpe
    return "" if corrected is None else f" ({corrected:z.2f}{label})"


def format_out_of_sample(verdict: Verdict) -> str:
    monitoring = verdict.monitoring
    return (
        format_sharpe(monitoring.result.sharpe) if monitoring and len(monitoring.dates) > 1 else "-"
    )


def build_summary_rows(report: Report, claims: list[Verdict]) -> list[list[str]]:
    """Return the status, name and metrics of `claims`, then of the ungated families."""
    rows = [[c.status, c.id, *format_claim_metrics(c), format_out_of_sample(c)] for c in claims]
    for row, verdict in zip(rows, claims, strict=True):
        row[2 + METRIC_COLUMNS.index("Sharpe")] += format_correction(verdict.assessment)
    rows += [
        ["not gated", f"family {family.name}", *format_metrics(family.assessment, []), "-"]
        for family in report.families
        if not family.gated
    ]
    width = 2 + len(list_summary_columns(report))
    return [row[:width] for row in rows]


def format_finding(finding: Finding) -> str:
    return f"{finding} It is {format_waiver(finding.waiver)}" if finding.waiver else str(finding)


def list_run_notes(report: Report) -> Iterator[str]:
    if report.partial:
        yield "Partial run: some tests were left out. Claims are judged on everything recorded."
    if report.provenance.get("ledger") == "off":
        yield "The ledger is off: earlier trials do not count."
    if restored := report.provenance.get("restored"):
        yield f"Restored {restored} that this clone had seen and the ledger lacked. Commit them."
    reported = {verdict.decision for verdict in report.claims}
    kinds = Counter(decision.kind for decision in report.decisions if decision not in reported)
    counts = {
        "retired trial": sum(retirement.n_trials for retirement in report.retired),
        "withdrawn claim": kinds["withdrawn"],
        "approved claim": kinds["approved"],
    }
    if texts := [format_count(count, noun) for noun, count in counts.items() if count]:
        yield f"The ledger also has {', '.join(texts)}; see pytest-overfit status."


def format_status_counts(claims: list[Verdict]) -> str:
    counts = Counter(claim.status for claim in sort_by_status(claims))
    return ", ".join(f"{count:,} {status}" for status, count in counts.items())


def format_claim_counts(report: Report) -> str:
    if not report.claims:
        return "No claim was judged"
    return f"{format_count(len(report.claims), 'claim')} ({format_status_counts(report.claims)})"
