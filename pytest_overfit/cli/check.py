"""`pytest-overfit check`."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import NamedTuple

from pytest_overfit.cli.main import print_lines
from pytest_overfit.cli.workspace import Workspace, get_report_paths
from pytest_overfit.gate.context import RunContext
from pytest_overfit.gate.evaluation import EvaluationOptions, evaluate_run
from pytest_overfit.gate.guarded_ledger import GuardedLedger
from pytest_overfit.gate.hooks import Hooks
from pytest_overfit.gate.standalone import check_stored_state, evaluate_trials, list_suites
from pytest_overfit.gate.verdict import Report
from pytest_overfit.inputs.conversion import FileList, to_trials
from pytest_overfit.inputs.options import FileOptions
from pytest_overfit.inputs.table import Notes
from pytest_overfit.ledger.records import EXTERNAL_PATH_PREFIX
from pytest_overfit.ledger.suite_state import SuiteState, load_state
from pytest_overfit.lint.rules import load_hooks
from pytest_overfit.lint.rules.changes import find_looser_values, find_wider_waivers
from pytest_overfit.policy.resolution import Policy
from pytest_overfit.policy.schema import PolicyError, SourceLocation
from pytest_overfit.report import terminal, write_reports
from pytest_overfit.report.formatting import format_claim_counts
from pytest_overfit.trials.model import Trial
from pytest_overfit.trials.params import redact_name
from pytest_overfit.utils.constants import MARKER
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import (
    escape_controls,
    format_count,
    format_truncated_list,
    suggest_choice,
)
from pytest_overfit.utils.progress import pause_gc

POLICY_HINT = "Say which to judge by with --policy"
FILE_ONLY_OPTIONS = (
    "equity columns select team family periods_per_year prior_trials adaptive record no_ledger "
    "date_order decimal header sheet block percent ignore benchmark net"
)


def _read_trials(arguments: Namespace, plugins: Iterable[object]) -> list[Trial]:
    """Return the trials in the files, and print the role of each column."""
    options = FileOptions(**{f.name: getattr(arguments, f.name) for f in fields(FileOptions)})
    notes, paths = Notes(), FileList(arguments.files)
    trials = to_trials(
        paths, benchmark=arguments.benchmark, options=options, plugins=plugins, notes=notes
    )
    kind = "equity" if arguments.equity else "returns"
    names = format_truncated_list(list(map(str, paths)))
    summary = f"{names}: {format_count(len(trials), 'trial')} read as {kind}"
    print_lines((line, None) for line in notes.format_lines() or [escape_controls(summary)])
    return trials


def _parse_missing_codes(texts: list[str]) -> tuple[float, ...]:
    try:
        return tuple(float(text.replace(",", ".")) for text in texts if text != "none")
    except ValueError as error:
        raise OverfitError(f"--missing takes a number or none: {error}") from None


class StoredRun(NamedTuple):
    ledger: GuardedLedger
    context: RunContext
    options: EvaluationOptions


def load_stored_run(
    workspace: Workspace,
    hooks: Hooks,
    missing: tuple[float, ...] | None = None,
    hint: str = "run pytest",
) -> StoredRun:
    ledger = GuardedLedger(workspace.ledger, workspace.root, workspace.policy)
    if workspace.is_ledger_missing:
        raise OverfitError(f"there is no ledger at {workspace.ledger}; {hint}, or name --ledger")
    state = load_state(ledger.snapshot)
    if policy := _load_recorded_policy(workspace, state, hooks):
        ledger.apply_policy(policy)
    problems = ledger.list_problems() + check_stored_state(state, workspace.root, hooks)
    context = RunContext(ledger.snapshot, state, policy or workspace.policy, missing=missing)
    options = EvaluationOptions(problems, provenance=ledger.get_provenance())
    return StoredRun(ledger, context, options)


def _load_recorded_policy(workspace: Workspace, state: SuiteState, hooks: Hooks) -> Policy | None:
    """Load the policy that overrode the project's in the recorded runs, unless --policy is set."""
    paths = {s.places.policy for s in list_suites(state) if s.places and s.places.overrides_policy}
    names = sorted(filter(None, paths))
    if workspace.explicit_policy or not names:
        return None
    if len(names) > 1:
        policies = format_truncated_list(names)
        raise OverfitError(f"the tests were recorded under the policies {policies}. {POLICY_HINT}")
    if names[0].startswith(EXTERNAL_PATH_PREFIX):
        raise OverfitError(
            f"the tests were recorded under a policy outside the project, "
            f"{names[0].removeprefix(EXTERNAL_PATH_PREFIX)}. {POLICY_HINT}"
        )
    current, recorded = workspace.policy, workspace.load_policy(workspace.root / names[0])
    # Otherwise one local run under a looser policy would lower the thresholds for everyone.
    relaxations = [
        *find_looser_values(current, recorded, state.files, hooks.rules),
        *find_wider_waivers(current, recorded),
    ]
    if current.documents and relaxations:
        raise OverfitError(
            f"the tests were recorded under {names[0]}, which is looser than "
            f"{current.documents[-1].name} ({relaxations[0].message}). {POLICY_HINT}"
        )
    return recorded


def run_check(arguments: Namespace) -> int:
    workspace = Workspace(arguments, search_subdirs=not arguments.files)
    if arguments.missing is not None:
        arguments.missing = _parse_missing_codes(arguments.missing)
    report_paths = get_report_paths(arguments)
    hooks = load_hooks(workspace.plugins, workspace.root)
    report = (_evaluate_files if arguments.files else _evaluate_ledger)(arguments, workspace, hooks)
    print_lines(terminal.render_full_report(report, verbose=arguments.verbose, lists_all=True))
    print(f"\n{format_claim_counts(report)}")
    write_reports(report, report_paths)
    return 0 if report.passed else 1


def _evaluate_ledger(arguments: Namespace, workspace: Workspace, hooks: Hooks) -> Report:
    if names := [name for name in FILE_ONLY_OPTIONS.split() if getattr(arguments, name)]:
        option = names[0].replace("_", "-").replace("columns", "column")
        raise OverfitError(f"--{option} needs a FILE")
    _, context, options = load_stored_run(workspace, hooks, arguments.missing, "name a FILE")
    _override_factors(context.policy, arguments, workspace)
    report = evaluate_run(context, hooks, options)
    has_withdrawal = any(decision.kind == "withdrawn" for decision in report.decisions)
    if report.passed and not (has_withdrawal or any(claim.passed for claim in report.claims)):
        reason = f"the ledger has no claim that ran from a test in {workspace.root}"
        return replace(report, problems=[f"nothing was judged: {reason}"])
    return report


@pause_gc()
def _evaluate_files(arguments: Namespace, workspace: Workspace, hooks: Hooks) -> Report:
    policy = workspace.policy
    if arguments.team is not None and arguments.team not in policy.teams:
        hint = suggest_choice(arguments.team, policy.teams) if policy.teams else "it has no teams"
        raise OverfitError(f"the policy has no team '{arguments.team}'; {hint}")
    if arguments.record and arguments.no_ledger:
        raise OverfitError("--record and --no-ledger contradict each other")
    needs_ledger = not (arguments.record or arguments.no_ledger)
    if needs_ledger and arguments.ledger and workspace.is_ledger_missing:
        raise OverfitError(f"there is no ledger at {workspace.ledger}; --record would start one")
    policy.team_override = arguments.team
    paths = [redact_name(workspace.to_relative_path(path)) for path in arguments.files]
    if len(teams := {policy.get_team(path) for path in paths}) > 1:
        raise OverfitError(f"the files belong to {len(teams)} teams; pick one with --team")
    policy.team_override, name = teams.pop(), format_truncated_list(paths)
    _override_factors(policy, arguments, workspace)
    marker_keys = ("family", "periods_per_year", "prior_trials")
    options = {key: value for key in marker_keys if (value := getattr(arguments, key)) is not None}
    try:
        policy.resolve_claim(policy.team_override, options, SourceLocation(name, 1))
    except PolicyError as error:
        raise OverfitError(error.diagnostics[0].message.removeprefix(f"{MARKER}: ")) from None

    return evaluate_trials(
        _read_trials(arguments, workspace.plugins),
        name,
        GuardedLedger(None if arguments.no_ledger else workspace.ledger, workspace.root, policy),
        policy,
        hooks,
        marker=options,
        selected=arguments.select,
        adaptive=arguments.adaptive,
        net=arguments.net,
        record=arguments.record,
        missing=arguments.missing,
    )


def _override_factors(policy: Policy, arguments: Namespace, workspace: Workspace) -> None:
    if factors := arguments.factors:
        policy.set_override("factors", workspace.to_relative_path(factors.resolve()), "--factors")
