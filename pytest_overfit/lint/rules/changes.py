"""Rules that compare the project with a git ref."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from pytest_overfit.gate.verdict import Problem, Rule, get_severity
from pytest_overfit.ledger.catalogue import StoredTrial
from pytest_overfit.ledger.records import (
    RECEIPT_DIRECTORY,
    Approval,
    get_test_file,
    get_test_function,
)
from pytest_overfit.ledger.snapshot import LedgerSnapshot
from pytest_overfit.lint.project import BUILT_IN_RULES, ProjectDiff, register_rule
from pytest_overfit.policy.registry import SEVERITIES
from pytest_overfit.policy.resolution import Policy
from pytest_overfit.policy.schema import PolicyError, SourceLocation
from pytest_overfit.project.config import load_config
from pytest_overfit.utils.constants import MARKER
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_count

register_diff_rule = partial(register_rule, scope="base")


def find_looser_values(
    old: Policy, new: Policy, files: Iterable[str], rules: Iterable[Rule]
) -> Iterator[Problem]:
    """Yield loosened values, locks and severities, including by a change in the team of `files`."""
    file_start = SourceLocation(new.documents[-1].name, 1) if new.documents else None
    team_pairs = {(team, team): None for team in [None, *old.teams]}
    with suppress(PolicyError):  # invalid-policy reports it.
        team_pairs |= {(old.get_team(path), new.get_team(path)): None for path in files}
    problems: dict[Problem, None] = {}
    for old_team, new_team in team_pairs:
        before, after = old.resolve_team(old_team), new.resolve_team(new_team)
        for key, (value, location, _) in after.values.items():
            if new.keys[key].is_loosened(before[key], value):
                by_team = any(side.values[key].scope.startswith("team") for side in (before, after))
                scope = f" for team {old_team or new_team}" if by_team else ""
                message = f"{key} went from {before[key]} to {value}{scope}"
                problems[Problem(message, location or file_start)] = None
    yield from problems
    for key in sorted(old.locks.keys() - new.locks.keys()):
        yield Problem(f"{key} lost its lock", file_start)
    for rule in rules:
        old_level, new_level = get_severity(rule, old), get_severity(rule, new)
        if SEVERITIES.index(new_level) < SEVERITIES.index(old_level):
            yield Problem(f"{rule.name} went from {old_level} to {new_level}", file_start)


def find_wider_waivers(old: Policy, new: Policy) -> Iterator[Problem]:
    for waiver, location in new.waivers:
        previous = [w for w, _ in old.waivers if (w.claim, w.check) == (waiver.claim, waiver.check)]
        if not any(other.expires >= waiver.expires for other in previous):
            verb = "extended" if previous else "added"
            yield Problem(
                f"a waiver of {waiver.check} for {waiver.claim} was {verb}, until "
                f"{waiver.expires}, approved by {waiver.approved_by}",
                location,
            )


def check_approval_policy(approval: Approval, policy: Policy) -> Iterator[str]:
    """Yield each value that `policy` sets or locks and that was looser at `approval`."""
    claim = approval.verdict.claim
    team = policy.get_team(get_test_file(claim))
    for name, (value, location, _) in policy.resolve_team(team).values.items():
        key = policy.keys[name]
        approved = approval.policy.get(name, key.default)
        if (location or name in policy.locks) and key.is_loosened(value, approved):
            yield f"{claim} was judged for approval with {name} {approved}, not {value}"


@register_diff_rule(
    "OF201",
    "threshold-loosened",
    "Restore it, or have the policy's owner merge the change on its own.",
    "error",
)
def check_loosened_policy(diff: ProjectDiff) -> Iterator[Problem]:
    project, old = diff.project, diff.old_policy
    if diff.policy_error:
        yield Problem(f"the policy in {diff.ref} cannot be compared: {diff.policy_error}")
    problems = find_looser_values(old, project.policy, project.python_files, project.rules)
    yield from (Problem(f"{p.message} since {diff.ref}", p.location) for p in problems)
    yield from _check_loosened_markers(diff)
    yield from _check_pytest_settings(diff)
    for run in diff.new_runs:
        if approval := run.decisions and run.decisions.approval:
            yield from map(Problem, check_approval_policy(approval, old))


@register_diff_rule("OF202", "waiver-added", "Check that the approver it names did approve it.")
def check_added_waivers(diff: ProjectDiff) -> Iterator[Problem]:
    return find_wider_waivers(diff.old_policy, diff.project.policy)


@register_diff_rule(
    "OF203",
    "ledger-rewritten",
    "Restore the files from git. Use `ledger retire` for trials that should not count.",
    "error",
)
def check_rewritten_ledger(diff: ProjectDiff) -> Iterator[Problem]:
    try:
        yield from _find_ledger_losses(diff)
    except OverfitError as error:
        yield Problem(f"the ledger in {diff.ref} cannot be compared: {error}")


def _find_ledger_losses(diff: ProjectDiff) -> Iterator[Problem]:
    old, ledger = diff.old_ledger, diff.project.snapshot
    if not isinstance(old, Path):
        # Missing files of a bucket are reported when it is read.
        receipts = diff.snapshot.list_files(diff.project.root / RECEIPT_DIRECTORY)
        if count := sum(not file.exists() for file in receipts):
            yield Problem(
                f"{RECEIPT_DIRECTORY} lacks {format_count(count, 'decision')} of {diff.ref}"
            )
        return
    if not diff.snapshot.is_versioned(old):
        if diff.snapshot.resolve_path(old).resolve() != ledger.store.location:
            yield Problem(f"the ledger is another directory than in {diff.ref}")
        return
    current_ids = ledger.trial_files | ledger.runs.keys()
    old_files = [f for f in diff.old_ledger_files if f.parent.name in ("trials", "runs")]
    if all(file.stem in current_ids for file in old_files):
        return
    # `compact` deletes files legitimately, so compare their contents.
    before = LedgerSnapshot(diff.snapshot.check_out_path(old))
    before.refresh()
    by_id = ledger.catalogue.by_id
    if n_missing := sum(not _is_preserved(t, by_id.get(t.id)) for t in before.catalogue.trials):
        yield Problem(f"{format_count(n_missing, 'trial')} in {diff.ref} were removed or altered")
    elif runs := before.runs.keys() - ledger.runs.keys():
        yield Problem(f"{format_count(len(runs), 'run record')} in {diff.ref} were removed")


def _is_preserved(old: StoredTrial, new: StoredTrial | None) -> bool:
    if new is None or not set(old.origins) <= set(new.origins):
        return False
    values = new.series.values
    if old.series.dates is not None and new.series.dates is not None:
        values = values[np.isin(new.series.dates, old.series.dates)]
    return np.array_equal(values, old.series.values, equal_nan=True)


def _check_loosened_markers(diff: ProjectDiff) -> Iterator[Problem]:
    policy = diff.project.policy
    defaults = policy.with_documents([])
    for path, before, after in diff.changed_files:
        for name in before.keys() & after.keys():
            if not (before[name].has_claim and after[name].has_claim):
                continue
            location = SourceLocation(path, after[name].line)
            with suppress(PolicyError):  # pytest rejects an invalid marker.
                team = policy.get_team(path)
                old = defaults.resolve_claim(team, before[name].options, location)
                new = defaults.resolve_claim(team, after[name].options, location)
                values = policy.resolve_team(team).values
                for key in values.keys() & {*before[name].options, *after[name].options}:
                    # A new option cannot loosen a value that a policy file sets.
                    is_bounded = key not in before[name].options and values[key].location
                    if not is_bounded and policy.keys[key].is_loosened(old[key], new[key]):
                        yield Problem(f"{name}: {key} went from {old[key]} to {new[key]}", location)


def _check_pytest_settings(diff: ProjectDiff) -> Iterator[Problem]:
    old, new = diff.old_settings, load_config(diff.project.root)
    for name in ("policy", "ledger"):
        if getattr(old, name) != getattr(new, name):
            yield Problem(f"pytest's overfit {name} setting changed since {diff.ref}")
    for option, was_off, is_off in (
        (f"the overfit mode {new.mode}", old.mode == new.mode, new.mode != "gate"),
        ("--overfit-no-ledger", not old.uses_ledger, not new.uses_ledger),
        ("-p no:overfit", not old.loads_plugin, not new.loads_plugin),
    ):
        if is_off and not was_off:
            yield Problem(f"pytest's settings gained {option} since {diff.ref}")


@register_diff_rule(
    "OF204",
    "claim-removed",
    "Put the marker back, or first run `pytest-overfit withdraw` on the claim.",
    "error",
)
def check_removed_claims(diff: ProjectDiff) -> Iterator[Problem]:
    # The claim of a module or a class covers the tests in it.
    withdrawn = tuple(
        f"{get_test_function(name).partition('#')[0]}::"
        for name in diff.project.snapshot.reduce_log().withdrawn
    )
    added = {
        name: new.dump_code()
        for _, before, after in diff.changed_files
        for name, new in after.items()
        if new.is_test and name not in before and new.has_claim
    }
    # A renamed test has the code of an added claim, or a trial that such a claim has recorded.
    trials = diff.project.snapshot.catalogue.trials
    tests_by_trial = ({get_test_function(o.test) for o in trial.origins} for trial in trials)
    renamed = {test for tests in tests_by_trial if tests & added.keys() for test in tests}
    for path, before, after in diff.changed_files:
        for name, old in before.items():
            if not (old.is_test and old.has_claim) or f"{name}::".startswith(withdrawn):
                continue
            if name in after and not after[name].has_claim:
                message = f"{name} has {MARKER} in {diff.ref}, and no longer"
                yield Problem(message, SourceLocation(path, after[name].line))
            elif not (name in after or name in renamed or old.dump_code() in added.values()):
                message = f"the claim {name} was deleted since {diff.ref}"
                hint = "If it was renamed and edited, run pytest first"
                yield Problem(f"{message}. {hint}", SourceLocation(path, 1))


@register_diff_rule(
    "OF205", "trials-retired", "Check that they came from a bug, and did not merely lose."
)
def check_new_retirements(diff: ProjectDiff) -> Iterator[str]:
    for run in diff.new_runs:
        if run.retirement:
            count_text = format_count(len(run.retirement.trials), "trial")
            yield f"{count_text} were retired since {diff.ref}: {run.retirement.reason}"


@register_diff_rule("OF206", "claim-approved", "Check that the approver it names did approve it.")
def check_new_approvals(diff: ProjectDiff) -> Iterator[str]:
    for run in diff.new_runs:
        if approval := run.decisions and run.decisions.approval:
            yield f"{approval.verdict.claim} was approved by {approval.by} since {diff.ref}"


@register_diff_rule("OF207", "claim-withdrawn", "Check that the strategy is no longer traded.")
def check_new_withdrawals(diff: ProjectDiff) -> Iterator[str]:
    for run in diff.new_runs:
        if withdrawal := run.decisions and run.decisions.withdrawal:
            yield f"{withdrawal.claim} was withdrawn since {diff.ref}: {withdrawal.reason}"


LEDGER_REWRITTEN = BUILT_IN_RULES["OF203"]
