"""`pytest-overfit approve` and `pytest-overfit withdraw`."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pytest_overfit.cli.check import StoredRun, load_stored_run
from pytest_overfit.cli.main import print_lines
from pytest_overfit.cli.workspace import Workspace
from pytest_overfit.gate.approvals import link_approvals
from pytest_overfit.gate.claim_evaluation import build_approval, resolve_claim
from pytest_overfit.gate.context import RunContext
from pytest_overfit.gate.evaluation import evaluate_run
from pytest_overfit.gate.hooks import Hooks
from pytest_overfit.gate.standalone import check_loaded_plugins
from pytest_overfit.ledger.records import Decisions, Withdrawal, get_test_function
from pytest_overfit.ledger.suite_state import build_state, list_latest_suites
from pytest_overfit.lint.rules import load_hooks
from pytest_overfit.lint.rules.changes import check_approval_policy
from pytest_overfit.report import terminal
from pytest_overfit.trials.dates import format_date
from pytest_overfit.trials.params import to_text
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_count, suggest_choice

# Overrides any -k or -m, since a case that is left out would keep its stored returns.
SELECT_ALL = ("-k", "", "-m", "")


def approve_claim(arguments: Namespace) -> int:
    approver = _require_text("--by", arguments.by)
    workspace, hooks, run = _load_project(arguments)
    name = _resolve_claim_id(arguments.claim, run.context.state.claims, workspace)
    if problem := next(check_loaded_plugins(run.context.state, hooks), None):
        raise OverfitError(problem)
    # The stored returns may be stale: data and configuration files are not fingerprinted.
    options = [*_list_rerun_arguments(name, run, workspace), *arguments.pytest_options]
    if run_pytest([*options, *SELECT_ALL], workspace.root):
        message = f"Not approved: the tests of {name} fail. Any options that they need go after --."
        print_lines(terminal.wrap_paragraphs([message], "red"))
        return 1
    run = load_stored_run(workspace, hooks)
    context = run.context
    context.claim_to_approve = name
    report = evaluate_run(context, hooks, replace(run.options, full_report=False))
    print_lines(terminal.render_full_report(replace(report, decisions=[])))
    if not (report.claims and report.claims[0].passed):
        print_lines(terminal.wrap_paragraphs([f"Not approved: {name} does not pass."], "red"))
        return 1
    (verdict,) = report.claims
    event = link_approvals(context)[0].get(name)
    claim = resolve_claim(name, context.state.claims[name], event, context)
    approval = build_approval(verdict, claim, approver, context)
    project_policy = workspace.load_policy(workspace.config.find_policy())
    if relaxation := next(check_approval_policy(approval, project_policy), None):
        raise OverfitError(f"not approved: the project's own policy is stricter ({relaxation})")
    context.snapshot.append_decision(kind="decide", decisions=Decisions(approval=approval))
    approved = approval.verdict
    texts = [
        f"Approved {name}{' with its waivers' * (verdict.status == 'waived')}: {approved.label}, "
        f"Sharpe {approved.sharpe:.2f} among {format_count(approved.n_trials, 'trial')}.",
        f"Dates after {format_date(approved.window[-1][1])} are out of sample, and are monitored."
        if approved.window
        else "It has no dates, so it cannot be monitored out of sample.",
        *workspace.list_receipt_notes(),
    ]
    print_lines(terminal.wrap_paragraphs(texts))
    return 0


def withdraw_claim(arguments: Namespace) -> int:
    reason = _require_text("--reason", arguments.reason)
    workspace, _, run = _load_project(arguments)
    context = run.context
    # The claim's test may have been deleted.
    runs = list_latest_suites(context.snapshot)
    claim_ids = {claim_id for suite, _ in runs for claim_id in suite.claims}
    name = _resolve_claim_id(arguments.claim, claim_ids, workspace)
    start = next(index for index, (suite, _) in enumerate(runs) if name in suite.claims)
    # The approval may be under an earlier id, which only the present claims can be linked to.
    event = link_approvals(context)[0].get(name) or context.ledger_state.approved.get(name)
    state = build_state(runs[start:], context.catalogue)
    last_context = RunContext(context.snapshot, state, context.policy)
    trials = [member.stored.id for member in last_context.list_claim_members(name)]
    withdrawal = Withdrawal(claim=name, reason=reason, trials=trials)
    if event:
        withdrawal.approved_as = event.approval.verdict.claim
        withdrawal.trials = [*trials, event.approval.verdict.trial]
    with suppress(OverfitError):  # A claim that recorded nothing has no family.
        withdrawal.families = list(
            resolve_claim(name, state.claims[name], None, last_context).families
        )
    context.snapshot.append_decision(kind="decide", decisions=Decisions(withdrawal=withdrawal))
    message = f"Withdrew {name}. Its test can go, and its trials still count."
    print_lines(terminal.wrap_paragraphs([message, *workspace.list_receipt_notes()]))
    return 0


def run_pytest(arguments: list[str], root: Path) -> int:
    """Run pytest in a new process, with this one's output, and return its exit code."""
    sys.stdout.flush()
    return subprocess.run([sys.executable, "-m", "pytest", *arguments], cwd=root).returncode


def _list_rerun_arguments(name: str, run: StoredRun, workspace: Workspace) -> list[str]:
    """Return pytest's arguments to record the tests of claim `name`, as they last were."""
    state = run.context.state
    arguments = [f"--rootdir={workspace.root}", "--overfit-mode=record"]
    arguments.append(f"--overfit-ledger={workspace.ledger}")
    paths = state.suite_by_test[state.claims[name].tests[0]].places
    if paths and paths.overrides_policy:
        arguments.append(
            f"--overfit-policy={workspace.root / run.context.policy.documents[-1].name}"
        )
    return [*arguments, get_test_function(name).partition("#")[0]]


def _load_project(arguments: Namespace) -> tuple[Workspace, Hooks, StoredRun]:
    workspace = Workspace(arguments)
    hooks = load_hooks(workspace.plugins, workspace.root, notify=False)
    return workspace, hooks, load_stored_run(workspace, hooks)


def _require_text(option: str, text: str) -> str:
    if not text.strip():
        raise OverfitError(f"{option} must not be empty")
    return to_text(text.strip())


def _resolve_claim_id(text: str, claim_ids: Collection[str], workspace: Workspace) -> str:
    """Resolve `text`, an id from a report or pytest's summary, or relative to the cwd."""
    path, separator, test_name = text.removeprefix("overfit::").partition("::")
    for file in (path, workspace.to_relative_path(Path(path))):
        if (name := file + separator + test_name) in claim_ids:
            return name
    hint = suggest_choice(text, claim_ids) if claim_ids else "run pytest first"
    raise OverfitError(f"the ledger has no claim '{text}'; {hint}")
