"""The report as strict JSON. docs/reports.md lists the fields."""

import json
import math
from dataclasses import asdict, fields
from typing import Any

from pytest_overfit.analysis.assessment import Assessment
from pytest_overfit.analysis.power_analysis import TRUE_SHARPES, PowerAnalysis
from pytest_overfit.analysis.trial_analysis import TrialSummary
from pytest_overfit.gate.verdict import Check, Finding, Report, Verdict
from pytest_overfit.report.document import answer_questions, summarize_monitoring
from pytest_overfit.trials.model import ReplayResult

SCHEMA_VERSION = 1


def render_json(report: Report) -> str:
    document = {
        "schema": SCHEMA_VERSION,
        "passed": report.passed,
        "partial": report.partial,
        "problems": report.problems,
        "claims": [_dump_claim(verdict) for verdict in report.claims],
        "families": [
            _dump_assessment(family.assessment)
            | {"name": family.name, "n_trials": family.n_trials}
            | {"n_earlier_trials": family.n_earlier, "gated": family.gated}
            for family in report.families
        ],
        "findings": [_dump_finding(finding) for finding in report.findings],
        "retired": [asdict(retirement) for retirement in report.retired],
        "decisions": [asdict(decision) for decision in report.decisions],
        "provenance": report.provenance,
    }
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _dump_claim(verdict: Verdict) -> dict[str, Any]:
    summary = verdict.summary
    answers = answer_questions(verdict, summary, verdict.power_analysis) if summary else []
    return {
        "id": verdict.id,
        "family": verdict.family,
        "team": verdict.team,
        "passed": verdict.passed,
        "status": verdict.status,
        "questions": [answer._asdict() for answer in answers],
        "checks": [_dump_check(check) for check in verdict.checks],
        **_dump_assessment(verdict.assessment),
        "n_earlier_trials": verdict.history.n_earlier,
        "trials_by_test": dict(verdict.history.by_test),
        "retire_command": verdict.history.retire_command or None,
        "outlook": verdict.power_analysis and _dump_power_analysis(verdict.power_analysis),
        "track_record": summary and _dump_track_record(summary),
        "closest_approved": verdict.closest
        and {"claim": verdict.closest.claim, "correlation": verdict.closest.correlation},
        "bearable_cost": verdict.max_passing_cost,
        "decision": verdict.decision and asdict(verdict.decision),
        "approved": verdict.approved
        and verdict.approved.model_dump(include={"n_trials", "sharpe", "fwer"}),
        "watch": verdict.monitoring and summarize_monitoring(verdict.monitoring)._asdict(),
        "earlier_verdicts": [asdict(previous) for previous in verdict.previous_verdicts],
    }


def _dump_track_record(summary: TrialSummary) -> dict[str, Any]:
    drawdown = summary.max_drawdown
    return summary.track_record.summarize_all()._asdict() | {
        "worst_drawdown": drawdown and drawdown._asdict(),
        "parts": [part._asdict() for part in summary.track_record.split_subperiods()],
    }


def _dump_replay(replay: ReplayResult, assessment: Assessment) -> dict[str, Any]:
    placebos, annual_scale = (replay.search or replay).placebos, assessment.periods_per_year**0.5
    return {
        "look_ahead": replay.look_ahead,
        "leak": replay.leak and replay.leak.model_dump(),
        "problem": replay.problem,
        "unchecked": replay.unchecked,
        "reruns": replay.reruns,
        "placebo_sharpes": [_dump_number(sharpe * annual_scale) for sharpe in placebos],
        "search_p_value": assessment.search_p_value,
    }


def _dump_assessment(assessment: Assessment | None) -> dict[str, Any]:
    if assessment is None:
        return dict.fromkeys(field.name for field in fields(Assessment))
    replay = assessment.replay
    return asdict(assessment) | {"replay": replay and _dump_replay(replay, assessment)}


def _dump_power_analysis(analysis: PowerAnalysis) -> dict[str, Any]:
    return {
        "sharpe_to_pass": _dump_number(analysis.sharpe_to_pass),
        "years_to_pass": _dump_number(analysis.years_to_pass),
        "spare_trials": analysis.spare_trials,
        "power": [{"true_sharpe": sr, "power": analysis.compute_power(sr)} for sr in TRUE_SHARPES],
        "growth": [point._asdict() for point in analysis.growth],
        "step_down": [row._asdict() for row in analysis.adjusted_p_values],
    }


def _dump_check(check: Check) -> dict[str, Any]:
    return {
        "name": check.name,
        "value": _dump_number(check.value),
        "threshold": _dump_number(check.threshold),
        "source": check.source,
        "outcome": check.outcome,
        "detail": check.detail,
        "waiver": check.waiver and check.waiver.model_dump(mode="json"),
    }


def _dump_finding(finding: Finding) -> dict[str, Any]:
    return {
        "code": finding.rule.code,
        "name": finding.rule.name,
        "severity": finding.severity,
        "message": finding.message,
        "fix": finding.rule.fix,
        "file": finding.location.file if finding.location else None,
        "line": finding.location.line if finding.location else None,
        "claim": finding.claim,
        "waiver": finding.waiver and finding.waiver.model_dump(mode="json"),
    }


def _dump_number(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):
        return None
    return value if isinstance(value, int) else float(value)
