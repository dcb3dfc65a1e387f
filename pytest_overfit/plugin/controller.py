"""Receives messages from test processes. Imports are deferred until a test uses the plugin."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_overfit.plugin import Plugin
from pytest_overfit.plugin.messages import CHANNEL_KEY, Message
from pytest_overfit.plugin.options import PluginOptions

if TYPE_CHECKING:
    from pytest_overfit.plugin.conclusion import SessionFinalizer

# Options that make pytest run no tests.
DRY_RUN_OPTIONS = (
    "collectonly",
    "setuponly",
    "setupplan",
    "showfixtures",
    "show_fixtures_per_test",
    "cacheshow",
)


class Controller(Plugin):
    flush_messages: Callable[..., None]

    def __init__(self, options: PluginOptions) -> None:
        self._options = options
        self._finalizer: SessionFinalizer | None = None
        self._collect_reports: dict[str, pytest.CollectReport] = {}
        self._inbox: deque[Message] = deque()
        self._inbox_lock = threading.RLock()
        self._usage_errors: dict[str, None] = {}
        self._lines: list[tuple[str, str | None]] = []
        self._is_dry_run = any(options.config.getoption(name, False) for name in DRY_RUN_OPTIONS)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if not self._options.is_unconfigured:
            from pytest_overfit.plugin.validation import check_options

            check_options(self._options)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Give an xdist worker a channel, so that it can send trials while a test runs."""
        channel = node.workerinput[CHANNEL_KEY] = node.gateway.newchannel()
        channel.setcallback(self.receive_message)

    def receive_message(self, message: Message) -> None:
        """Handle `message`, in any thread."""
        self._inbox.append(message)
        self._process_inbox()

    def _process_inbox(self) -> None:
        # Only the main thread can install the finalizer's signal handlers.
        if self._inbox and threading.current_thread() is threading.main_thread():
            self._get_finalizer()
        with self._inbox_lock:
            while self._inbox and self._finalizer:
                message = self._inbox.popleft()
                self._usage_errors |= dict.fromkeys(message.get("usage_errors", ()))
                self._finalizer.run.receive_message(message)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        self._process_inbox()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collect_reports[report.nodeid] = report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._process_inbox()
        if self._finalizer:
            self._finalizer.run.results.record_outcome(report)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            result = yield
        except pytest.exit.Exception:
            if self._has_work and not self._is_dry_run:
                self._get_finalizer().report_interruption(session)
            raise
        self._process_inbox()
        if self._usage_errors:
            from pytest_overfit.plugin.validation import make_usage_error

            self._is_dry_run = True
            raise make_usage_error("\n".join(self._usage_errors))
        self.flush_messages(last=True)
        if self._has_work and not self._is_dry_run:
            self._get_finalizer().evaluate_claims(session)
        return result

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.flush_messages(last=True)
        self._process_inbox()
        if self._finalizer or (self._has_work and not self._is_dry_run):
            finalizer = self._get_finalizer()
            finalizer.finish_session(session, dry_run=self._is_dry_run)
            # Release the ledger, or each garbage collection at exit would traverse it.
            self._lines, self._finalizer = finalizer.lines, None

    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, Any] | None:
        if getattr(report, "overfit_waived", False):
            return "waived", "w", ("WAIVED", {"yellow": True})
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_wrapper(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None]:
        """Hide brief failures from the summary; the overfit section lists them."""
        failed = terminalreporter.stats.get("failed", [])
        all_failed = failed.copy()
        failed[:] = [report for report in all_failed if not getattr(report, "overfit_brief", False)]
        try:
            return (yield)
        finally:
            failed[:] = all_failed

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._lines:
            terminalreporter.section("overfit report" if self._options.full_report else "overfit")
        for text, colour in self._lines:
            terminalreporter.line(text, **({colour: True} if colour else {}))

    @property
    def _has_work(self) -> bool:
        options = self._options
        if self._finalizer is not None or options.report_requested:
            return True
        return not options.is_unconfigured and options.policy.resolve_team(None)["require_claims"]

    def _get_finalizer(self) -> SessionFinalizer:
        if self._finalizer is None:
            from pytest_overfit.plugin.conclusion import SessionFinalizer

            self._finalizer = SessionFinalizer(self._options, self._collect_reports)
        return self._finalizer
