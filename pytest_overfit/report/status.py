"""The firm's status as tables, and those as terminal lines, Markdown and JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from pytest_overfit.gate.status import ClaimStatus, FirmStatus, PortfolioStatus
from pytest_overfit.report.formatting import format_sharpe
from pytest_overfit.report.markdown import escape_text, format_row, join_blocks
from pytest_overfit.report.terminal import Line, format_table, wrap_paragraphs
from pytest_overfit.stats.arrays import FloatArray
from pytest_overfit.trials.dates import format_date
from pytest_overfit.utils.formatting import format_count

SCHEMA_VERSION = 1
MAX_LISTED_PAIRS = 10


class Section(NamedTuple):
    """A table whose columns after `label_column` are numbers."""

    title: str
    headers: list[str]
    rows: list[list[str]]
    label_column: int
    notes: Sequence[str] = ()


def format_title(status: FirmStatus) -> str:
    urgent_count = sum(bool(claim.attention) for claim in status.claims)
    return f"Status: {format_count(len(status.claims), 'claim')}, {urgent_count:,} to look at"


def format_figure(value: float | None, decimals: int = 2) -> str:
    return "-" if value is None else f"{value:z,.{decimals}f}"


def describe_claim(claim: ClaimStatus) -> list[str]:
    """Return what the figures of `claim` do not show: decisions, monitoring, findings, waivers."""
    parts = [f"Needs attention: {', '.join(claim.attention)}."] * bool(claim.attention)
    if claim.state == "withdrawn":
        parts.append(f"Withdrawn on {claim.decided} ({claim.reason}).")
    if claim.approver:
        time = f" on {claim.decided}" if claim.state == "approved" else ""
        parts.append(f"Approved by {claim.approver}{time}. Monitoring: {claim.watch}.")
    if claim.findings:
        parts.append(f"Findings: {', '.join(claim.findings)}.")
    return parts + [
        f"Waiver of {waiver.check} by {waiver.approved_by}, until {waiver.expires}."
        for waiver in claim.waivers
    ]


def list_sections(status: FirmStatus) -> list[Section]:
    """Return the claims, the teams, their activity, and any portfolio and retirements."""
    claims = [
        [
            *(claim.state, claim.team, claim.id),
            *map(format_figure, (claim.backtest_sharpe, claim.forecast_sharpe)),
            format_figure(claim.out_of_sample_sharpe),
            format_figure(claim.out_of_sample_years or None, 1),
        ]
        for claim in status.claims
    ]
    teams = [
        [
            *(team.name, f"{team.trials:,}", format_figure(team.k_eff, 1)),
            *map(str, (team.claims, team.approvals, team.withdrawals, team.outcomes)),
            *map(format_figure, (team.mean_forecast_sharpe, team.mean_out_of_sample_sharpe)),
        ]
        for team in status.teams
    ]
    activity = [
        [row.quarter, team.name, f"{row.trials:,}", format_figure(row.k_eff, 1), *map(str, row[3:])]
        for team in status.teams
        for row in team.activity
    ]
    retired = [
        f"{format_count(r.n_trials, 'trial')} retired on {r.time[:10]} ({r.selection}): {r.reason}"
        for r in status.retired
    ]
    counts = ["trials", "K_eff", "claims", "approvals", "withdrawals"]
    return [
        Section(
            "Claims",
            ["state", "team", "claim", "backtest", "forecast", "OOS", "years"],
            claims,
            2,
            ["Annual Sharpe ratios. OOS: out of sample, in the years since the approval."],
        ),
        Section(
            "Teams",
            ["team", *counts, "outcomes", "forecast", "OOS"],
            teams,
            0,
            ["Sharpe ratios are means over the claims with an outcome, withdrawn ones included."],
        ),
        Section("Activity", ["quarter", "team", *counts], activity, 1),
        *([_summarize_portfolio(status.portfolio)] if status.portfolio else []),
        *([Section("Retirements", [], [], 0, retired)] if retired else []),
    ]


def _summarize_portfolio(portfolio: PortfolioStatus) -> Section:
    names, matrix = portfolio.claims, portfolio.correlations
    pairs = np.argwhere(np.triu(np.isfinite(matrix), 1))
    pairs = pairs[np.argsort(-matrix[*pairs.T], kind="stable")[:MAX_LISTED_PAIRS]]
    rows = [[f"{names[i]} and {names[j]}", format_figure(matrix[i, j])] for i, j in pairs]
    later = portfolio.compute_sharpe(portfolio.out_of_sample)
    note = (
        f"{format_count(len(names), 'approved claim')} with dates, worth "
        f"{portfolio.effective_strategies:.1f} independent strategies. At equal risk their Sharpe "
        f"ratio is {format_sharpe(portfolio.compute_sharpe(portfolio.in_sample))} in sample"
    ) + ("." if later is None else f", and {format_sharpe(later)} out of sample.")
    return Section("Approved portfolio", ["closest pairs", "correlation"], rows, 0, [note])


def render_terminal(status: FirmStatus) -> Iterator[Line]:
    yield Line(format_title(status))
    for index, (title, headers, rows, label_column, notes) in enumerate(list_sections(status)):
        yield from (Line(), Line(title))
        yield from map(Line, format_table(rows, headers, label_column) if rows else ())
        yield from wrap_paragraphs(notes)
        for claim in () if index else status.claims:
            if parts := describe_claim(claim):
                colour = "red" if claim.attention else None
                yield from [Line(), *wrap_paragraphs([claim.id], colour)]
                yield from wrap_paragraphs(parts, indent="  ", hanging="  ")


def render_markdown(status: FirmStatus) -> str:
    blocks = [f"## {format_title(status)}"]
    for index, (title, headers, rows, label_column, notes) in enumerate(list_sections(status)):
        alignments = [":--" if i <= label_column else "--:" for i in range(len(headers))]
        if not index:
            headers, alignments = [*headers, "notes"], [*alignments, ":--"]
            texts = (" ".join(describe_claim(claim)) for claim in status.claims)
            rows = [[*row, text] for row, text in zip(rows, texts, strict=True)]
        table = [headers, alignments, *(list(map(escape_text, row)) for row in rows)]
        blocks += [f"\n### {title}\n", *map(format_row, table if rows else ())]
        blocks += [f"\n{escape_text(note)}" for note in notes]
    return join_blocks(blocks)


def render_json(status: FirmStatus) -> str:
    document = {
        "schema": SCHEMA_VERSION,
        "claims": [
            claim._asdict() | {"waivers": [w.model_dump(mode="json") for w in claim.waivers]}
            for claim in status.claims
        ],
        "teams": [
            team._asdict() | {"activity": [row._asdict() for row in team.activity]}
            for team in status.teams
        ],
        "portfolio": status.portfolio and _dump_portfolio(status.portfolio),
        "retired": list(map(asdict, status.retired)),
        "provenance": status.provenance,
    }
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _dump_portfolio(portfolio: PortfolioStatus) -> dict[str, Any]:
    def dump_curve(returns: FloatArray) -> dict[str, Any]:
        is_observed = ~np.isnan(returns)
        return {
            "sharpe": portfolio.compute_sharpe(returns),
            "dates": list(map(format_date, portfolio.dates[is_observed].tolist())),
            "equity": np.cumprod(1 + returns[is_observed]).round(6).tolist(),
        }

    matrix = portfolio.correlations.round(4).tolist()
    return {
        "claims": portfolio.claims,
        "correlations": [[None if np.isnan(value) else value for value in row] for row in matrix],
        "effective_strategies": portfolio.effective_strategies,
        "in_sample": dump_curve(portfolio.in_sample),
        "out_of_sample": dump_curve(portfolio.out_of_sample),
    }
