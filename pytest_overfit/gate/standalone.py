"""Evaluating claims outside pytest: trials from files, and the claims stored in a ledger."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

from pytest_overfit.gate.context import RunContext, get_default_family
from pytest_overfit.gate.evaluation import EvaluationOptions, evaluate_run
from pytest_overfit.gate.guarded_ledger import GuardedLedger
from pytest_overfit.gate.hooks import Hooks
from pytest_overfit.gate.verdict import Report
from pytest_overfit.inputs.recorder import Recorder
from pytest_overfit.ledger.records import Claim, CollectedTest, Suite, get_test_file
from pytest_overfit.ledger.suite_state import SuiteState, build_state
from pytest_overfit.ledger.writer import save_trial_rows, stage_recordings
from pytest_overfit.policy.resolution import Policy
from pytest_overfit.project.source_index import (
    find_changed_sources,
    find_expected_files,
    merge_discovery_settings,
)
from pytest_overfit.trials.model import Recording, Trial
from pytest_overfit.utils.formatting import format_count, format_truncated_list

RERUN_HINT = "Run pytest --overfit-mode record"


class _InMemoryRecorder(Recorder):
    recordings: list[Recording]

    def _store(self, recordings: list[Recording]) -> None:
        self.recordings = recordings


def evaluate_trials(
    trials: list[Trial],
    name: str,
    ledger: GuardedLedger,
    policy: Policy,
    hooks: Hooks,
    *,
    marker: Mapping[str, Any] = {},
    selected: str | None = None,
    adaptive: bool = False,
    net: bool = False,
    record: bool = False,
    missing: tuple[float, ...] | None = None,
) -> Report:
    """Evaluate `trials` as the claim of a marked test called `name`.

    They are written to the ledger if `record` is set, or if the ledger exists or is required.
    """
    record = record or ledger.is_required or not ledger.snapshot.is_empty
    recorder = _InMemoryRecorder(None, {})
    recorder.record_many(trials, selected=selected, adaptive=adaptive, net=net)
    snapshot, family = ledger.snapshot, get_default_family(policy, name, marker.get("family"))
    staged = stage_recordings(
        snapshot, {name: recorder.recordings}, lambda _: [family], uuid4().hex
    )
    if record:
        ledger.try_write(lambda: save_trial_rows(snapshot, staged, shard=ledger.is_missing))
    suite = Suite(
        tests={name: CollectedTest("ran", marker.get("family"))},
        refs=staged.refs,
        claims={name: Claim(path=name, line=1, options=dict(marker), tests=[name])},
    )
    state = build_state([(suite, staged.windows)], snapshot.catalogue)
    context = RunContext(snapshot, state, policy, missing=missing)
    problems = ledger.list_problems()
    options = EvaluationOptions(
        problems, full_report=False, is_project_run=False, provenance=ledger.get_provenance()
    )
    report = evaluate_run(context, hooks, options)
    return ledger.save_report(report) if record else report


def list_suites(state: SuiteState) -> list[Suite]:
    """Return the distinct suites that `state` was built from, newest first."""
    return list({id(suite): suite for suite in state.suite_by_test.values()}.values())


def check_stored_state(state: SuiteState, root: Path, hooks: Hooks) -> list[str]:
    problems = []
    if incomplete := [
        name for name, t in state.tests.items() if t.outcome in ("failed", "left out")
    ]:
        problems.append(
            f"incomplete: {format_count(len(incomplete), 'test')} failed or never ran "
            f"({format_truncated_list(incomplete)}). Is a shard missing?"
        )
    suites = list_suites(state)
    collected = state.files | {get_test_file(test) for test in state.tests}
    settings = [suite.discovery for suite in suites]
    if suites and (
        uncollected := find_expected_files(root, merge_discovery_settings(settings), collected)
    ):
        problems.append(
            f"incomplete: no run collected {format_truncated_list(sorted(uncollected))}. "
            f"Is a shard missing? {RERUN_HINT}"
        )
    if changed := sorted({path for s in suites for path in find_changed_sources(s.sources, root)}):
        problems.append(
            f"stale: {format_truncated_list(changed)} changed after the tests were recorded, or "
            f"the tests imported an older installed copy. {RERUN_HINT}"
        )
    return [*problems, *check_loaded_plugins(state, hooks)]


def check_loaded_plugins(state: SuiteState, hooks: Hooks) -> Iterator[str]:
    required = {name for names in state.plugins.values() for name in names}
    if unloaded := sorted(required - {*hooks.gating_plugins}):
        yield (
            f"the custom checks of {format_truncated_list(unloaded)} were active in pytest and are "
            f"not loaded. Pass --plugin {unloaded[0]}"
        )
