"""Saving a pytest run to the ledger, at checkpoints and at its end, and evaluating its claims."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from uuid import uuid4

from pytest_overfit.gate.context import RunContext
from pytest_overfit.gate.evaluation import EvaluationOptions, evaluate_run
from pytest_overfit.gate.guarded_ledger import GuardedLedger
from pytest_overfit.gate.verdict import Report, get_severity
from pytest_overfit.ledger.records import EXTERNAL_PATH_PREFIX, RunPaths, get_test_file
from pytest_overfit.ledger.suite_state import SuiteState, build_state, load_state
from pytest_overfit.ledger.writer import StagedRun, save_test_run, save_trial_rows, stage_recordings
from pytest_overfit.lint.rules import load_hooks
from pytest_overfit.plugin.messages import Message
from pytest_overfit.plugin.options import PluginOptions
from pytest_overfit.plugin.session_results import CollectReports, RecordingsByOwner, SessionResults
from pytest_overfit.plugin.unseen import UnseenTests
from pytest_overfit.project.config import LedgerLocation, find_policy, load_config
from pytest_overfit.utils.constants import DEFAULT_POLICY
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_truncated_list

# The signals that end the process without an exception. Windows has no SIGHUP.
EXIT_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# After a signal, the time allowed for trials that xdist's workers have already sent.
DRAIN_SECONDS = 0.2
# After SIGKILL, at most about this many seconds of trials are lost.
CHECKPOINT_SECONDS = 30


class CheckpointScheduler:
    """Calls `save_pending` and `save_all` from other threads, so a busy test cannot delay them."""

    def __init__(self, save_pending: Callable[[], None], save_all: Callable[[], object]) -> None:
        self._save_pending, self._save_all = save_pending, save_all
        self._deadline = time.monotonic() + CHECKPOINT_SECONDS
        self._timer: threading.Timer | None = None
        self._exit_thread: threading.Thread | None = None
        for number in EXIT_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, self)

    def schedule_checkpoint(self) -> None:
        if self._timer:
            return
        if (delay := self._deadline - time.monotonic()) <= 0:
            self._run_checkpoint()
        else:
            self._timer = threading.Timer(delay, self._run_checkpoint)
            self._timer.daemon = True
            self._timer.start()

    def close(self) -> None:
        if timer := self._timer:
            timer.cancel()
            timer.join()
        for number in EXIT_SIGNALS:
            if signal.getsignal(number) is self:
                signal.signal(number, signal.SIG_DFL)
        if self._exit_thread:
            self._exit_thread.join()

    def __call__(self, number: int, _frame: object) -> None:
        """Handle a signal. Save in a new thread, because the main thread may be mid-write."""
        if not self._exit_thread:
            self._exit_thread = threading.Thread(target=self._save_and_exit, args=[number])
            self._exit_thread.start()

    def _run_checkpoint(self) -> None:
        # Reset first, so that trials which arrive during the write start a new timer.
        self._deadline, self._timer = time.monotonic() + CHECKPOINT_SECONDS, None
        self._save_pending()
        self._deadline = time.monotonic() + CHECKPOINT_SECONDS

    def _save_and_exit(self, number: int) -> None:
        try:
            time.sleep(DRAIN_SECONDS)
            self._save_all()
        finally:
            os._exit(128 + number)


def _reset_signal_handlers() -> None:
    """Restore the default, so that terminated pool workers do not write the parent's trials."""
    for number in EXIT_SIGNALS:
        if isinstance(signal.getsignal(number), CheckpointScheduler):
            signal.signal(number, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_signal_handlers)


class SessionRun:
    def __init__(self, options: PluginOptions, collect_reports: CollectReports) -> None:
        self._options, self._collect_reports = options, collect_reports
        self.results = SessionResults(options)
        self._ledger: GuardedLedger | None = None
        self._location = options.ledger if options.uses_ledger else None
        self._initial_runs = GuardedLedger.list_runs(self._location)
        self._state, self._previous = SuiteState(), SuiteState()
        self._lock, self._session = threading.RLock(), uuid4().hex
        self._scheduler = CheckpointScheduler(self._save_checkpoint, self.save_trials)
        options.config.add_cleanup(self._scheduler.close)

    def receive_message(self, message: Message) -> None:
        with self._lock:
            self.results.receive_message(message)
        if self._options.uses_ledger and ("recordings" in message or "fixtures" in message):
            self._scheduler.schedule_checkpoint()

    def save_trials(self) -> list[str]:
        """Write the trials without a run record. Return the ledger errors."""
        with self._lock:
            if not (recordings := self.results.get_recordings()):
                return []
            ledger = self._open_ledger()
            staged = self._stage_recordings(ledger, recordings)
            ledger.try_write(lambda: save_trial_rows(ledger.snapshot, staged, shard=self._is_shard))
            return ledger.list_problems(may_be_new=True)

    def save_run(self) -> list[str]:
        """Write the run. Return the problems, if any, that block all its claims."""
        results, is_record_mode = self.results, self._options.mode == "record"
        with self._lock:
            results.drain_unsaved()
            ledger, suite = self._open_ledger(), results.complete_suite(self._collect_reports)
            snapshot, suite.places = ledger.snapshot, self._build_run_paths()
            staged = self._stage_recordings(ledger, results.get_recordings())
            suite.refs, suite.errors = staged.refs, staged.errors
            self._previous = load_state(snapshot)
            self._state = build_state([(suite, staged.windows)], snapshot.catalogue)
            if suite.tests or is_record_mode:
                save = partial(save_test_run, shard=self._is_shard)
                ledger.try_write(lambda: save(snapshot, staged, suite, self._previous))
        self._scheduler.close()

        problems = ledger.list_problems(may_be_new=is_record_mode or not suite.tests)
        if failed := [name for name, report in self._collect_reports.items() if report.failed]:
            problems.append(f"incomplete: {format_truncated_list(failed)} could not be collected")
        return problems

    def evaluate_claims(self, problems: list[str]) -> Report:
        options, state, results = self._options, self._state, self.results
        ledger, policy = self._ledger, options.policy
        assert ledger is not None, "save_run must precede evaluate_claims"
        hooks = load_hooks(options.config.pluginmanager.get_plugins(), options.root)
        problems = list(problems)
        if unfinished := sorted(results.selected - results.outcomes.keys()):
            names = format_truncated_list(unfinished)
            problems.append(f"incomplete: {names} never finished; did a worker crash?")
        if unloaded := sorted({*results.suite.plugins} - {*hooks.gating_plugins}):
            problems.append(
                f"the checks in {format_truncated_list(unloaded)} were loaded by xdist's workers "
                "only. Move them to the conftest.py in the rootdir"
            )
        other_files = {get_test_file(test) for test in self._previous.tests} - state.files
        # Requesting a report file must not change the exit code.
        families_can_block = any(
            rule.scope == "families" and get_severity(rule, policy) == "error"
            for rule in hooks.rules
        )
        unseen = UnseenTests(options, results.suite, self._previous)
        evaluation_options = EvaluationOptions(
            problems,
            partial=not results.selected.issuperset(results.tests)
            or not (results.tests or options.full_report)
            or bool(other_files),
            full_report=options.report_requested or families_can_block,
            may_omit_claims=None if options.full_report else unseen.has_omitted_claims,
            provenance=ledger.get_provenance(),
            find_count_gaps=unseen.list_problems,
        )
        context = RunContext(ledger.snapshot, state, policy, self._previous)
        return ledger.save_report(evaluate_run(context, hooks, evaluation_options))

    @property
    def _is_shard(self) -> bool:
        """Shard runs store trials but do not satisfy `ledger: required`."""
        return self._options.mode == "record" or bool(self._ledger and self._ledger.is_missing)

    def _stage_recordings(self, ledger: GuardedLedger, batch: RecordingsByOwner) -> StagedRun:
        get_families = self.results.get_default_families
        return stage_recordings(ledger.snapshot, batch, get_families, self._session)

    def _open_ledger(self) -> GuardedLedger:
        options = self._options
        if self._ledger:
            self._ledger.refresh_snapshot()  # Other recorders may have written since the last read.
        else:
            families = None if options.report_requested else self.results.get_families()
            self._ledger = GuardedLedger(
                self._location, options.root, options.policy, self._initial_runs, families
            )
        return self._ledger

    def _build_run_paths(self) -> RunPaths:
        options = self._options

        def to_portable_path(path: LedgerLocation) -> str:
            if isinstance(path, str):
                return path
            is_inside = path.is_relative_to(options.root)
            return options.to_relative_path(path) if is_inside else EXTERNAL_PATH_PREFIX + path.name

        policy = find_policy(options.root, options.get_path_option("policy"))
        default_policy = options.root / DEFAULT_POLICY
        with suppress(OverfitError):  # The command line reports settings that it cannot read.
            default_policy = load_config(options.root, environment={}).policy_path
        return RunPaths(
            policy=to_portable_path(policy) if policy else None,
            ledger=to_portable_path(options.ledger),
            overrides_policy=policy is not None and policy.resolve() != default_policy.resolve(),
        )

    def _save_checkpoint(self) -> None:
        with self._lock:
            if not (batch := self.results.drain_unsaved()):
                return
            ledger = self._open_ledger()
            try:
                staged = self._stage_recordings(ledger, batch)
                save_trial_rows(ledger.snapshot, staged, shard=self._is_shard)
            except Exception:  # For example, a test has mocked a function that the writer calls.
                ledger.reload_snapshot()  # `save_run` retries and reports the error.
