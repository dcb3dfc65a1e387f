"""Session end: saving the ledger, evaluating claims and emitting verdicts as test reports."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import pytest

from pytest_overfit.gate.verdict import Report, Verdict
from pytest_overfit.plugin.options import PluginOptions
from pytest_overfit.plugin.run import SessionRun
from pytest_overfit.plugin.session_results import CollectReports
from pytest_overfit.report import terminal, write_reports
from pytest_overfit.report.formatting import format_waiver
from pytest_overfit.stats.arrays import ignore_underflow
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import escape_controls, format_count
from pytest_overfit.utils.progress import show_progress

NODE_ID_PREFIX = "overfit"
JUNIT_METRICS = ("trial", "n_trials", "k_eff", "sharpe", "expected_max_sharpe", "dsr", "fwer")
INTERRUPTED_MESSAGE = "not judged: the run stopped before all its tests had finished"


class _FailureRepr:
    """Supplies `reprcrash.message`, which pytest prints in its summary, untruncated on CI."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.reprcrash = SimpleNamespace(message=text.partition("\n")[0])

    def __str__(self) -> str:
        return self._text


def _mark_failed(report: pytest.TestReport, text: str) -> None:
    failure: Any = _FailureRepr(text)  # pytest takes any object, but exports no type for one.
    report.outcome, report.longrepr = "failed", failure


def build_verdict_report(verdict: Verdict, *, brief: bool) -> pytest.TestReport:
    """Build a test report. A `brief` failure is counted but omitted from the FAILURES section."""
    path, line = verdict.location or (NODE_ID_PREFIX, 1)
    report = _build_report(verdict.id, path, line)
    if verdict.status == "blocked":
        _mark_failed(report, terminal.format_failure(verdict, brief=brief))
    elif verdict.status == "skipped":
        reason = "Skipped: the claim's tests were skipped"
        report.outcome, report.longrepr = "skipped", (path, line, reason)
    elif verdict.decision and verdict.status == "withdrawn":
        reason = f"Skipped: withdrawn: {escape_controls(verdict.decision.reason)}"
        report.outcome, report.longrepr = "skipped", (path, line, reason)
    vars(report).update(overfit_waived=verdict.status == "waived", overfit_brief=brief)
    report.user_properties = [("verdict", verdict.status)]
    if assessment := verdict.assessment:
        report.user_properties += [(name, getattr(assessment, name)) for name in JUNIT_METRICS]
    report.user_properties += [
        (check.name, format_waiver(check.waiver) if check.waiver else check.outcome)
        for check in verdict.checks
    ]
    return report


def emit_problems(session: pytest.Session, problems: list[str]) -> None:
    report = _build_report("run", NODE_ID_PREFIX, 1)
    _mark_failed(report, "\n".join(map(escape_controls, problems)))
    emit_report(session, report)


def emit_report(session: pytest.Session, call: pytest.TestReport) -> None:
    setup, teardown = (
        pytest.TestReport(call.nodeid, call.location, {}, "passed", None, when)
        for when in ("setup", "teardown")
    )
    hook = session.config.hook
    session.testscollected += 1
    hook.pytest_runtest_logstart(nodeid=call.nodeid, location=call.location)
    for report in (setup, call, teardown):
        report.user_properties = list(call.user_properties)
        hook.pytest_runtest_logreport(report=report)
    hook.pytest_runtest_logfinish(nodeid=call.nodeid, location=call.location)


def format_verdict_node_id(name: str) -> str:
    """Return a prefixed node id, so that --lf and JUnit can tell verdicts from tests."""
    return f"{NODE_ID_PREFIX}::{escape_controls(name)}"


def _build_report(name: str, path: str, line: int) -> pytest.TestReport:
    node_id = format_verdict_node_id(name)
    return pytest.TestReport(node_id, (path, line - 1, node_id), {}, "passed", None, "call")


class SessionFinalizer:
    def __init__(self, options: PluginOptions, collect_reports: CollectReports) -> None:
        self._options = options
        self.run = SessionRun(options, collect_reports)
        self._report: Report | None = None
        self._is_saved = False
        self._verbosity: int = options.config.getoption("verbose", 0)
        self.lines: list[tuple[str, str | None]] = []

    @ignore_underflow()
    def evaluate_claims(self, session: pytest.Session) -> None:
        run, mode = self.run, self._options.mode
        with show_progress() if self._verbosity >= 0 else nullcontext():
            problems = run.save_run()
            self._is_saved = True
            try:
                report = (
                    Report(problems=problems) if mode == "record" else run.evaluate_claims(problems)
                )
                self._publish_report(report)
                detailed = terminal.select_detailed_claims(report, verbose=self._verbosity > 0)
                ids = {verdict.id for verdict in detailed}
                verdicts = [build_verdict_report(v, brief=v.id not in ids) for v in report.claims]
            except Exception as error:
                prefix = "" if isinstance(error, OverfitError) else f"{type(error).__name__}: "
                verdicts = []
                self._publish_report(Report(problems=[*problems, f"not judged: {prefix}{error}"]))
        if mode == "record":
            trials = {ref.trial for refs in run.results.suite.refs.values() for ref in refs}
            count = format_count(len(trials), "trial")
            self.lines.append((f"Recorded {count}, not judged. Next: pytest-overfit check", None))
        if mode != "warn" and self._report:
            for verdict in verdicts:
                emit_report(session, verdict)
            if self._report.problems:
                emit_problems(session, self._report.problems)

    def report_interruption(self, session: pytest.Session) -> None:
        """Emit a failed report after pytest.exit if claims remain unevaluated."""
        if self._expects_verdicts and self._options.mode != "warn":
            emit_problems(session, [INTERRUPTED_MESSAGE])

    def finish_session(self, session: pytest.Session, *, dry_run: bool) -> None:
        """Save the trials and fail the run if -x, Ctrl-C or pytest.exit prevented evaluation."""
        self._mark_for_last_failed()
        if self._report is not None:
            return
        problems = [INTERRUPTED_MESSAGE] if self._expects_verdicts and not dry_run else []
        if not self._is_saved:
            problems += self.run.save_trials() if dry_run else self.run.save_run()
        if problems:
            self._publish_report(Report(problems=problems))
            if session.exitstatus == pytest.ExitCode.OK and self._options.mode != "warn":
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _mark_for_last_failed(self) -> None:
        """Make --lf rerun blocked claims. Unevaluated claims keep their cached status."""
        if not (cache := getattr(self._options.config, "cache", None)):
            return
        results, report = self.run.results, self._report
        ids = {test: item_info["node_id"] for test, item_info in results.tests.items()}
        failed = cache.get("cache/lastfailed", {})
        blocked = {name: format_verdict_node_id(name) in failed for name in results.claim_tests}
        blocked |= {v.id: v.status == "blocked" for v in (report.claims if report else ())}
        if any(
            blocked[name] and failed.keys().isdisjoint(map(ids.get, tests))
            for name, tests in results.claim_tests.items()
        ):
            cache.set("cache/lastfailed", failed | {ids[test]: True for test in results.selected})

    @property
    def _expects_verdicts(self) -> bool:
        return self._options.report_requested or self.run.results.has_claims

    def _publish_report(self, report: Report) -> None:
        options = self._options
        if options.mode == "record" and not report.problems:
            self._report = report
            return
        try:
            write_reports(report, options.report_paths)
        except OverfitError as error:
            report = replace(report, problems=[*report.problems, str(error)])
        shows_failures = options.config.getoption("tbstyle", "no") not in ("no", "line")
        is_full = options.full_report
        render = terminal.render_full_report if is_full else terminal.render_brief_report
        explained = options.mode == "gate" and shows_failures
        self.lines = list(render(report, explained=explained, verbose=self._verbosity > 0))
        if is_full and not report.claims and not report.problems:
            self.lines.append(("No claim was judged.", "yellow"))
        if options.mode == "warn" and not report.passed:
            self.lines.append(("Warn mode: the exit code ignores these verdicts.", "yellow"))
        self._report = report
