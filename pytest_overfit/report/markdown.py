"""The report as GitHub-flavoured Markdown, for a pull-request comment or a job summary."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pytest_overfit.gate.verdict import Finding, Report, Verdict
from pytest_overfit.report.document import build_claim_document
from pytest_overfit.report.formatting import (
    build_summary_rows,
    format_check_line,
    format_claim_counts,
    format_decision,
    format_finding,
    format_legend,
    list_run_notes,
    list_summary_columns,
    sort_by_status,
)
from pytest_overfit.utils.formatting import escape_controls

# GitHub refuses a comment of more than 65,536 characters.
MAX_CHARACTERS = 60_000


def render_markdown(report: Report) -> str:
    return join_blocks(_iter_blocks(report))


def join_blocks(blocks: Iterable[str]) -> str:
    text = ""
    for block in blocks:
        if len(text) + len(block) > MAX_CHARACTERS:
            return text + "\nThe rest does not fit in a comment. See the JSON or HTML report.\n"
        text += block + "\n"
    return text


def escape_text(text: str) -> str:
    """Escape markup, HTML, links, mentions and table delimiters."""
    text = escape_controls(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    text = re.sub(
        r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )", r"\\\g<0>", text
    )
    return re.sub(r"(@|:(?=//)|www(?=\.))", "\\1&#8203;", text)


def _iter_blocks(report: Report) -> Iterator[str]:
    claims = sort_by_status(report.claims)
    yield f"## Overfit report: {format_claim_counts(report)}\n"
    yield from (f"**Failed:** {escape_text(problem)}\n" for problem in report.problems)
    for note in list_run_notes(report):
        yield f"> {escape_text(note)}\n"
    if rows := build_summary_rows(report, claims):
        columns = list_summary_columns(report)
        yield format_row(["Verdict", "Claim", *columns])
        yield format_row([":--", ":--", *["--:"] * len(columns)])
        for index, (status, *cells) in enumerate(rows):
            label = f"**{status}**" if index < len(claims) else status
            yield format_row([label, *map(escape_text, cells)])
        yield f"\n{format_legend(report)}\n"
    for verdict in claims:
        if verdict.status != "skipped":
            yield "\n".join(_format_section(verdict))
    if findings := [finding for finding in report.findings if not finding.claim]:
        yield "### Findings\n"
        yield from map(_format_finding_item, findings)


def _format_section(verdict: Verdict) -> Iterator[str]:
    yield f"### {verdict.status.capitalize()}: {escape_text(verdict.id)}\n"
    if verdict.decision:
        yield escape_text(f"It was {format_decision(verdict.decision)}") + "\n"
    document = build_claim_document(verdict)
    if document.answers:
        yield from (format_row(["Question", "Answer"]), format_row([":--", ":--"]))
        for answer in document.answers:
            text = f"**{answer.answer}** {escape_text(answer.detail)}"
            yield format_row([answer.question, text])
        yield "\n" + escape_text(" ".join(document.result)) + "\n"
    for check in verdict.checks:
        yield f"- **{check.outcome}** {escape_text(format_check_line(check))}"
    yield from map(_format_finding_item, verdict.findings)
    yield ""
    if document.facts:
        yield from (format_row(["Record", ""]), format_row([":--", ":--"]))
        yield from (format_row([label, escape_text(text)]) for label, text in document.facts)
        yield ""
    texts = [*document.remarks, verdict.history.retire_command]
    yield from (escape_text(text) + "\n" for text in texts if text)


def _format_finding_item(finding: Finding) -> str:
    prefix = f"{finding.location}: " if finding.location else ""
    return f"- **{finding.level}** {escape_text(prefix + format_finding(finding))}"


def format_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
