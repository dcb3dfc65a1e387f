"""An assessment as text and as HTML, with its verdict under the project's policy."""

import html
from collections.abc import Iterable
from dataclasses import asdict

from pytest_overfit.analysis.power_analysis import EstimatedPassRequirement
from pytest_overfit.analysis.trial_analysis import NullSummary, TrialSummary
from pytest_overfit.gate.checks import ALWAYS_ON_CHECKS, ClaimContext, check_defects, run_checks
from pytest_overfit.gate.hooks import load_policy_checks
from pytest_overfit.gate.verdict import Check, Verdict, get_severity
from pytest_overfit.lint.rules.returns import IMPLAUSIBLE_SHARPE
from pytest_overfit.policy.loader import load_policy
from pytest_overfit.project.config import find_project
from pytest_overfit.report.document import ClaimDocument, build_claim_document
from pytest_overfit.report.formatting import format_check_line, format_failed_checks
from pytest_overfit.report.terminal import Line, format_document, wrap_paragraphs
from pytest_overfit.stats.arrays import ignore_underflow
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import escape_controls

LEDGER_NOTE = "The gate also counts the ledger's trials, and applies a team's own limits."
# These need the whole family or the ledger, which an assessment does not keep.
GATE_CHECKS = ("max_pbo", "max_correlation")
CELL_STYLE = 'style="text-align: left; vertical-align: top"'


@ignore_underflow()
def format_text(summary: TrialSummary, null: NullSummary | None) -> str:
    conclusion, verdict, document = _build_preview(summary, null)
    lines = [*wrap_paragraphs([conclusion]), Line(), *format_document(verdict, document)]
    return "\n".join(line.text for line in lines)


@ignore_underflow()
def format_html(summary: TrialSummary, null: NullSummary | None) -> str:
    conclusion, verdict, document = _build_preview(summary, null)
    answers = [(item.question, f"{item.answer} {item.detail}") for item in document.answers]
    checks = [(check.outcome, format_check_line(check)) for check in verdict.checks]
    body = (
        f"<p><strong>{_escape_html(conclusion)}</strong></p>{_format_table(answers)}"
        f"<p>{_escape_html(' '.join([*document.result, *document.remarks]))}</p>"
        f"{_format_table([*checks, *document.facts])}"
    )
    # The classes keep MathJax from reading the dollar signs in a name as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _build_preview(
    summary: TrialSummary, null: NullSummary | None
) -> tuple[str, Verdict, ClaimDocument]:
    """Return the conclusion paragraph, the verdict and the claim document."""
    try:
        project = find_project()
        policy = load_policy(project.find_policy(), project.root, checks=load_policy_checks([]))
    except OverfitError as error:
        verdict = Verdict("", checks=check_defects(summary, ALWAYS_ON_CHECKS), summary=summary)
        conclusion = f"The project's policy could not be read: {error}"
        return conclusion, verdict, build_claim_document(verdict)
    claim = ClaimContext("", (), policy.resolve_team(None), summary)
    checks = run_checks(claim, [check for check in policy.checks if check.name not in GATE_CHECKS])
    is_certified = summary.trial.replay and summary.trial.replay.certified
    rule = IMPLAUSIBLE_SHARPE
    if summary.is_implausible and not is_certified and get_severity(rule, policy) == "error":
        checks.append(
            Check(
                rule.name,
                False,
                detail=f"{rule.name}: its Sharpe ratio suggests look-ahead. {rule.fix}",
            )
        )
    verdict = Verdict("", checks=checks, summary=summary, is_textbook=claim.is_textbook)
    name = policy.documents[-1].name if policy.documents else "the default policy"
    conclusion = f"It passes {name}."
    if not verdict.passed:
        conclusion = f"It does not pass {name}: {format_failed_checks(checks)}."
    if differences := _list_mismatched_settings(claim):
        conclusion = (
            f"These figures are not those that {name} judges: it sets {', '.join(differences)}. "
            f"Pass the same here. As it stands, it {'meets' if verdict.passed else 'misses'} the "
            "limits."
        )
    if skipped := [name for name in GATE_CHECKS if claim.policy[name] is not None]:
        conclusion += f" Only the gate can check {' and '.join(skipped)}."
    requirement = None
    if null and not claim.is_textbook:
        requirement = EstimatedPassRequirement(summary, claim.policy, null)
    document = build_claim_document(verdict, requirement=requirement)
    return f"{conclusion} {LEDGER_NOTE}" if verdict.passed else conclusion, verdict, document


def _list_mismatched_settings(claim: ClaimContext) -> list[str]:
    """Return the settings of the policy that the assessment was not computed with."""
    assessment, policy = claim.assessment, claim.policy
    actual = asdict(claim.summary.settings) | {"periods_per_year": assessment.periods_per_year}
    if assessment.cost is not None and not claim.summary.trial.metadata.net:
        actual["cost"] = assessment.cost
    if not assessment.loadings:
        actual["factors"] = None
    return [f"{key}: {policy[key]}" for key in actual if policy[key] and policy[key] != actual[key]]


def _format_table(rows: Iterable[tuple[str, str]]) -> str:
    cells = (
        f"<th {CELL_STYLE}>{label}</th><td {CELL_STYLE}>{_escape_html(text)}</td>"
        for label, text in rows
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _escape_html(text: str) -> str:
    return html.escape(escape_controls(text))
