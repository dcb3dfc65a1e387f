"""`pytest-overfit lint`."""

import posixpath
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path

from pytest_overfit.cli.main import print_lines
from pytest_overfit.cli.workspace import Workspace
from pytest_overfit.gate.checks import ALWAYS_ON_CHECKS
from pytest_overfit.gate.context import RunContext
from pytest_overfit.gate.evaluation import EvaluationOptions, evaluate_run
from pytest_overfit.gate.verdict import Finding, Report, apply_rules
from pytest_overfit.ledger.snapshot import LedgerSnapshot
from pytest_overfit.ledger.suite_state import load_state
from pytest_overfit.lint.project import PathOverrides, Project, open_diff
from pytest_overfit.lint.rules import load_hooks
from pytest_overfit.lint.rules.changes import LEDGER_REWRITTEN
from pytest_overfit.lint.rules.policy import INVALID_POLICY
from pytest_overfit.policy.schema import PolicyError
from pytest_overfit.report import terminal
from pytest_overfit.report.json_report import render_json
from pytest_overfit.utils.errors import LedgerError, OverfitError
from pytest_overfit.utils.formatting import format_count, format_truncated_list
from pytest_overfit.utils.git import find_repository_root


def run_lint(arguments: Namespace) -> int:
    workspace = Workspace(arguments, search_subdirs=True)
    findings, failures = _collect_findings(workspace, arguments)
    error_count = sum(finding.is_blocking for finding in findings)
    if arguments.format == "json":
        problems = [format_count(error_count, "lint error")] if error_count else []
        print(render_json(Report(findings=findings, problems=problems + failures)), end="")
    elif arguments.format == "github":
        rebased = _rebase_paths(find_repository_root(workspace.root), workspace.root, findings)
        print_lines((terminal.format_annotation(finding), None) for finding in rebased)
    else:
        warning_count = sum(finding.level == "warning" for finding in findings)
        summary = f"{format_count(error_count, 'error')}, {format_count(warning_count, 'warning')}"
        rebased = _rebase_paths(Path.cwd(), workspace.root, findings)
        print_lines([*terminal.format_findings(rebased), (summary, None)])
    if failures:
        raise OverfitError(f"the lint is incomplete: {format_truncated_list(failures)}")
    return 1 if error_count else 0


def _rebase_paths(base: Path | None, root: Path, findings: list[Finding]) -> Iterator[Finding]:
    """Yield `findings` with paths relative to `base`, if it is an ancestor of `root`."""
    for finding in findings:
        if base and base in root.parents and finding.location:
            prefix = root.relative_to(base).as_posix()
            file = posixpath.normpath(f"{prefix}/{finding.location.file}")
            finding = replace(finding, location=finding.location._replace(file=file))
        yield finding


def _collect_findings(
    workspace: Workspace, arguments: Namespace
) -> tuple[list[Finding], list[str]]:
    """Return the findings, and the errors that prevented a rule from running."""
    try:
        policy = workspace.policy
    except PolicyError as error:
        return [
            Finding(INVALID_POLICY, "error", text, location) for location, text in error.diagnostics
        ], []
    root = workspace.root
    hooks = load_hooks(workspace.plugins, root, notify=False)
    snapshot = LedgerSnapshot(workspace.ledger, root)
    find_repository_root(root)  # Raises if git fails.
    try:
        snapshot.refresh()
        if snapshot.store.backend.is_shared and snapshot.is_empty:
            raise LedgerError(f"there is no ledger at {workspace.ledger}")
        state = load_state(snapshot)
    except LedgerError as error:
        return [Finding(LEDGER_REWRITTEN, "error", str(error))], []

    has_plugins = hooks.gating_plugins or any(state.plugins.values())
    check_names = (
        None if has_plugins else (*(check.name for check in policy.checks), *ALWAYS_ON_CHECKS)
    )
    project = Project(root, policy, snapshot, state.claims, hooks.rules, check_names, date.today())
    findings = apply_rules(hooks.rules, "policy", project, policy)
    if arguments.base:
        overrides = PathOverrides(workspace.explicit_policy, workspace.explicit_ledger)
        with open_diff(project, arguments.base, overrides) as diff:
            # Use the old severities, so that a change cannot disable the rule that reports it.
            findings += apply_rules(hooks.rules, "base", diff, diff.old_policy)
    if any(finding.rule is INVALID_POLICY for finding in findings):
        return findings, []
    report = evaluate_run(RunContext(snapshot, state, policy), hooks, EvaluationOptions())
    return findings + report.findings, list(dict.fromkeys(report.errors))
