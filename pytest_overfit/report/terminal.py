"""The report as lines of at most 100 columns."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_overfit.gate.verdict import Check, Finding, Report, Verdict
from pytest_overfit.report.document import ClaimDocument, DetailLevel, build_claim_document
from pytest_overfit.report.formatting import (
    build_summary_rows,
    format_check_line,
    format_claim_metrics,
    format_correction,
    format_decision,
    format_failed_checks,
    format_finding,
    format_legend,
    format_out_of_sample,
    format_status_counts,
    list_run_notes,
    list_summary_columns,
    sort_by_status,
)
from pytest_overfit.utils.formatting import escape_controls, format_count, format_truncated_list

MAX_WIDTH, LABEL_WIDTH = 100, 24
MIN_LABEL_COLUMN_WIDTH = 12
# A report with more claims or findings than this is truncated.
MAX_LISTED = 10
VERBOSE_HINT = "pytest -v shows all."
STATUS_COLOURS = {
    "passed": "green",
    "blocked": "red",
    "failed": "red",
    "error": "red",
    "waived": "yellow",
    "skipped": "yellow",
    "withdrawn": "yellow",
    "warning": "yellow",
    "unclear": "yellow",
}


class Line(NamedTuple):
    text: str = ""
    colour: str | None = None


def format_failure(verdict: Verdict, *, brief: bool = False) -> str:
    """Return the body of a pytest failure. Its first line goes in the short summary.

    `brief` omits the Sharpe ratio to pass, which is slow to compute.
    """
    failed_checks = [check for check in verdict.checks if not check.passed]
    if brief:
        lines = list(_format_checks(failed_checks))
    else:
        document = build_claim_document(verdict, "brief")
        lines = list(_format_explanation(verdict, document, failed_checks))
    lines += wrap_paragraphs(_list_reasons(verdict), hanging="    ")
    summary = escape_controls(format_failed_checks(failed_checks))
    return "\n".join([summary, "", *(line.text for line in lines)])


def select_detailed_claims(report: Report, *, verbose: bool = False) -> list[Verdict]:
    """Return the claims to explain in full: only the most urgent if the report is truncated."""
    if verbose or len(report.claims) <= MAX_LISTED:
        return report.claims
    return sort_by_status(report.claims)[:1]


def render_full_report(
    report: Report, *, explained: bool = False, verbose: bool = False, lists_all: bool = False
) -> Iterator[Line]:
    """Yield the full report. `explained` means that pytest's failures explain blocked claims.

    `lists_all` disables truncation. `verbose` does too, and adds each claim's details.
    """
    level: DetailLevel = "full" if verbose else "normal"
    verbose = verbose or lists_all
    limit = None if verbose else MAX_LISTED
    listed, omitted = _truncate_claims(report, limit)
    if rows := build_summary_rows(report, listed):
        for row in rows[: len(listed)]:
            row[0] = row[0].upper()
        lines = format_table(
            rows, ["verdict", "claim", *list_summary_columns(report)], label_column=1
        )
        yield from map(Line, lines[:2])
        for text, row in zip(lines[2:], rows, strict=True):
            yield Line(text, STATUS_COLOURS.get(row[0].lower()))
        yield from omitted
        yield Line()
        yield from wrap_paragraphs([format_legend(report)])
    for verdict in select_detailed_claims(report, verbose=verbose):
        if verdict.status != "skipped":
            yield Line()
            yield from _format_section(verdict, level, explained and verdict.status == "blocked")
    if report.findings:
        yield Line()
        is_grouped = not verbose and max(len(report.claims), len(report.findings)) > MAX_LISTED
        yield from (_format_findings_by_rule if is_grouped else format_findings)(report.findings)
    if footer := list(_format_footer(report)):
        yield from (Line(), *footer)


def render_brief_report(
    report: Report, *, explained: bool, verbose: bool = False
) -> Iterator[Line]:
    """Yield the report without --overfit-report: one line per claim, and any warnings."""
    limit = None if verbose else MAX_LISTED
    listed, omitted = _truncate_claims(report, limit)
    detailed_ids = {verdict.id for verdict in select_detailed_claims(report, verbose=verbose)}
    for verdict in listed:
        yield from _format_status_line(_format_title(verdict), verdict.status)
        is_unexplained = verdict.status == "waived" or (
            verdict.status == "blocked" and not explained
        )
        if is_unexplained and verdict.id in detailed_ids:
            document = build_claim_document(verdict, "brief")
            yield from _format_explanation(verdict, document, verdict.checks, "  ")
            yield from wrap_paragraphs(_list_reasons(verdict), indent="  ", hanging="    ")
    yield from omitted
    passed_ids = {verdict.id for verdict in report.claims if verdict.passed}
    if rules := sorted({f.rule.name for f in report.findings if f.claim in passed_ids}):
        names = format_truncated_list(rules, 6)
        note = f"Findings on claims that pass: {names}. --overfit-report explains them."
        yield from wrap_paragraphs([note], "yellow")
    yield from _format_footer(report)


def format_document(
    verdict: Verdict, document: ClaimDocument, *, explained: bool = False
) -> Iterator[Line]:
    """Yield the lines of `document`. `explained` omits the text of pytest's failure."""
    for answer in document.answers:
        text = f"{answer.answer} {answer.detail}"
        yield from _format_labelled([(answer.question, text)], STATUS_COLOURS.get(answer.outcome))
    if not explained:
        yield from [Line()] if document.answers else []
        yield from _format_explanation(verdict, document, verdict.checks, "  ")
    if document.facts:
        yield from (Line(), *_format_labelled([*document.facts, *document.details]))


def format_findings(findings: Iterable[Finding]) -> Iterator[Line]:
    for finding in findings:
        prefix = f"{finding.location}: " if finding.location else ""
        text = f"{prefix}{finding.level} {format_finding(finding)}"
        yield from _format_status_line(text, finding.level)


def format_table(
    rows: Sequence[Sequence[str]], headers: Sequence[str], label_column: int
) -> list[str]:
    """Format a table, right-aligned after `label_column`, which is left-truncated to fit."""
    from tabulate import tabulate  # Slow to import, and a plain run prints no table.

    cells = [[_escape_ci_commands(escape_controls(cell)) for cell in row] for row in rows]
    widths = [
        max(len(header) + 2, *(len(row[i]) for row in cells)) for i, header in enumerate(headers)
    ]
    other_width = sum(widths) - widths[label_column] + 2 * (len(widths) - 1)
    max_width = max(MAX_WIDTH - other_width, MIN_LABEL_COLUMN_WIDTH)
    for row in cells:
        if len(row[label_column]) > max_width:
            row[label_column] = "..." + row[label_column][3 - max_width :]
    alignment = ["left" if i <= label_column else "right" for i in range(len(headers))]
    return tabulate(cells, headers, disable_numparse=True, colalign=alignment).splitlines()


def wrap_paragraphs(
    texts: Iterable[str], colour: str | None = None, indent: str = "", hanging: str = ""
) -> Iterator[Line]:
    for text in texts:
        wrapped = textwrap.wrap(
            escape_controls(text),
            MAX_WIDTH - 1,
            initial_indent=indent,
            subsequent_indent=indent + hanging,
            break_on_hyphens=False,
        )
        yield from (Line(_escape_ci_commands(line), colour) for line in wrapped)


def _format_status_line(text: str, status: str) -> Iterator[Line]:
    return wrap_paragraphs([text], STATUS_COLOURS[status], hanging="    ")


def _escape_ci_commands(line: str) -> str:
    """Escape text that CI runners execute: a leading ::, or ##[ anywhere."""
    line = line.replace("##[", "#[").replace("##vso[", "#vso[")
    return line.replace("::", ": :", 1) if line.lstrip().startswith("::") else line


def _truncate_claims(report: Report, limit: int | None) -> tuple[list[Verdict], list[Line]]:
    """Return the claims to list, and a summary of the omitted ones if there are over `limit`."""
    if limit is None or len(report.claims) <= limit:
        return report.claims, []
    claims = sort_by_status(report.claims)
    listed, omitted = claims[: limit // 2], claims[limit // 2 :]
    summary = f"{format_count(len(omitted), 'more claim')} ({format_status_counts(omitted)})"
    return listed, list(wrap_paragraphs([f"... and {summary}. {VERBOSE_HINT}"]))


def _format_title(verdict: Verdict) -> str:
    title = f"{verdict.status.upper()} {verdict.id}"
    if assessment := verdict.assessment:
        trials, _, sharpe, _, _, fwer = format_claim_metrics(verdict)
        sharpe += format_correction(assessment, " corrected")
        title += f": Sharpe {sharpe} over {assessment.measured_against}, FWER {fwer}"
        if (later := format_out_of_sample(verdict)) != "-":
            title += f", Sharpe {later} out of sample"
        earlier_count = verdict.history.n_earlier
        title += f", trials {trials}" + (f" ({earlier_count:,} earlier)" if earlier_count else "")
    return f"{title}; {format_decision(verdict.decision)}" if verdict.decision else title


def _format_section(verdict: Verdict, level: DetailLevel, explained: bool) -> Iterator[Line]:
    title = f"{verdict.status.upper()} {verdict.id}"
    title += f" (family {verdict.family})" if verdict.family else ""
    title += f"; {format_decision(verdict.decision)}" if verdict.decision else ""
    yield from _format_status_line(title, verdict.status)
    yield from format_document(verdict, build_claim_document(verdict, level), explained=explained)


def _list_reasons(verdict: Verdict) -> list[str]:
    """Return the findings that explain the threshold, except errors, which are checks already."""
    return [str(f) for f in verdict.findings if f.rule.explains_verdict and f.severity != "error"]


def _format_labelled(rows: Iterable[tuple[str, str]], colour: str | None = None) -> Iterator[Line]:
    texts = (label.ljust(LABEL_WIDTH) + text for label, text in rows)
    return wrap_paragraphs(texts, colour, "  ", hanging=" " * LABEL_WIDTH)


def _format_checks(checks: list[Check], indent: str = "") -> Iterator[Line]:
    for check in checks:
        text = f"{check.outcome}  {format_check_line(check)}"
        yield from wrap_paragraphs([text], STATUS_COLOURS[check.outcome], indent + "  ", " " * 8)


def _format_explanation(
    verdict: Verdict, document: ClaimDocument, checks: list[Check], indent: str = ""
) -> Iterator[Line]:
    yield from wrap_paragraphs(document.result, indent=indent)
    yield from _format_checks(checks, indent)
    yield from wrap_paragraphs(document.remarks, indent=indent)
    if command := verdict.history.retire_command:
        # Shell line continuations keep the command valid when pasted.
        parts = re.sub(r" (?=--test|--superseded)", " \\\\\n    ", escape_controls(command))
        yield from (Line(f"{indent}  {_escape_ci_commands(part)}") for part in parts.split("\n"))


def _format_findings_by_rule(findings: list[Finding]) -> Iterator[Line]:
    """Yield the first finding of each rule and level, and a count of the others."""
    groups = defaultdict(list)
    for finding in findings:
        groups[finding.rule.code, finding.level].append(finding)
    for first, *repeats in groups.values():
        yield from format_findings([first])
        if repeats:
            yield Line(f"    ... and {len(repeats):,} more like it.")


def _format_footer(report: Report) -> Iterator[Line]:
    yield from wrap_paragraphs(list_run_notes(report), "yellow")
    yield from wrap_paragraphs(report.problems, "red")


def format_annotation(finding: Finding) -> str:
    """Return `finding` as a workflow command of GitHub Actions."""
    properties = {"title": f"{finding.rule.code} {finding.rule.name}"}
    if location := finding.location:
        properties = {"file": location.file, "line": str(location.line)} | properties
    parameters = ",".join(
        f"{key}={_escape_annotation(value).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
    )
    level = "notice" if finding.waiver else finding.severity
    return f"::{level} {parameters}::{_escape_annotation(format_finding(finding))}"


def _escape_annotation(text: str) -> str:
    return escape_controls(text).replace("%", "%25")
