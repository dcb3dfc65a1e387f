"""The commands that read or maintain the ledger: `pytest-overfit status` and `ledger ...`."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path

from pytest_overfit.cli.main import print_lines
from pytest_overfit.cli.workspace import Workspace, get_report_paths
from pytest_overfit.gate.context import RunContext
from pytest_overfit.gate.guarded_ledger import describe_provenance
from pytest_overfit.gate.status import build_status
from pytest_overfit.ledger.catalogue import StoredTrial
from pytest_overfit.ledger.ledger import Ledger
from pytest_overfit.ledger.membership import Membership
from pytest_overfit.ledger.snapshot import LedgerSnapshot
from pytest_overfit.ledger.suite_state import SuiteState
from pytest_overfit.policy.schema import PolicyError
from pytest_overfit.report import STATUS_RENDERERS, write_reports
from pytest_overfit.report.status import render_terminal
from pytest_overfit.report.terminal import format_table, wrap_paragraphs
from pytest_overfit.trials.dates import format_date
from pytest_overfit.utils.errors import LedgerError, OverfitError
from pytest_overfit.utils.formatting import format_count
from pytest_overfit.utils.git import run_git
from pytest_overfit.utils.progress import pause_gc

MAX_LISTED_RUNS = 20


def list_ledger(arguments: Namespace) -> int:
    snapshot = _open_ledger(arguments).read(())
    membership = Membership.from_snapshot(snapshot)
    if arguments.family:
        return _show_trials(membership, arguments.family)
    sizes = {name: len(membership.get_members((name,))) for name in membership.families}
    retired_counts = Counter(name for _, name, _ in membership.list_retirements())
    names = sorted({*sizes, *retired_counts})
    rows = [[name, f"{sizes.get(name, 0):,}", f"{retired_counts[name]:,}"] for name in names]
    _print_table(rows, ["family", "trials", "retired"], 0)
    new_counts = Counter(stored.time for stored in snapshot.catalogue.trials)
    runs = snapshot.list_runs()
    rows = [
        [
            name[:8],
            run.time[:19],
            "restored" if run.restored else run.kind,
            (run.commit or "-")[:8],
            f"{new_counts[run.time]:,}",
        ]
        for name, run in runs[-MAX_LISTED_RUNS:]
    ]
    print()
    _print_table(rows, ["run", "time (UTC)", "kind", "commit", "new trials"], 3)
    omitted_count = len(runs) - MAX_LISTED_RUNS
    notes = [f"... after {format_count(omitted_count, 'earlier run')}"] if omitted_count > 0 else []
    notes += [
        f"{name[:8]} retired {format_count(len(run.retirement.trials), 'trial')}: "
        f"{run.retirement.reason}"
        for name, run in runs
        if run.retirement
    ]
    print_lines(wrap_paragraphs(notes))
    return 0


def show_ledger(arguments: Namespace) -> int:
    return _show_trials(Membership.from_snapshot(_open_ledger(arguments).read(())), arguments.name)


def verify_ledger(arguments: Namespace) -> int:
    ledger = _open_ledger(arguments)
    try:
        snapshot = ledger.read(())
        snapshot.store.verify()
    except LedgerError as error:
        if isinstance(ledger.location, Path) and not ledger.location.exists():
            raise
        print_lines(wrap_paragraphs([str(error)], "red"))
        return 1
    trials = format_count(len(snapshot.catalogue.trials), "trial")
    print(f"The ledger is intact: {trials} from {format_count(len(snapshot.runs), 'run')}.")
    return 0


def merge_ledgers(arguments: Namespace) -> int:
    print(f"Copied {format_count(_open_ledger(arguments).merge(arguments.sources), 'file')}.")
    return 0


def compact_ledger(arguments: Namespace) -> int:
    removed_count = max(_open_ledger(arguments).compact(), 0)
    print(f"The ledger has {format_count(removed_count, 'file')} fewer.")
    print("Merge this before another branch compacts, or merge with git merge -X no-renames.")
    return 0


def retire_trials(arguments: Namespace) -> int:
    workspace, commit = Workspace(arguments), arguments.commit
    with suppress(OverfitError):  # A commit that git no longer has can still be named by its hash.
        if commit:
            command = ("rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}")
            commit = run_git(workspace.root, *command).decode().strip()
    retired_count = _open_ledger(arguments).retire(
        arguments.reason,
        test=arguments.test,
        run=arguments.run,
        commit=commit,
        family=arguments.family,
        superseded=arguments.superseded,
        unrecorded=arguments.unrecorded,
    )
    trials = format_count(retired_count, "trial")
    print(f"Retired {trials}. Recording one again revives it and its alternatives.")
    print_lines(wrap_paragraphs(workspace.list_receipt_notes()))
    return 0


def _open_ledger(arguments: Namespace) -> Ledger:
    workspace = Workspace(arguments)
    return Ledger(workspace.ledger, project=workspace.root)


def _show_trials(membership: Membership, name: str | None) -> int:
    snapshot, retired = membership.snapshot, membership.retired
    times = {run.time for key, run in snapshot.runs.items() if name and key.startswith(name)}
    all_trials = snapshot.catalogue.trials
    members = {stored for stored, family, _ in membership.list_retirements() if family == name}
    members.update(membership.families.get(name or "", ()))
    trials = [
        s for s in all_trials if s in members or name in (None, s.id, s.get_variant().origin.name)
    ]
    trials = trials or [s for s in all_trials if s.id.startswith(name or "") or s.time in times]
    if not trials and not times and name:
        raise OverfitError(f"the ledger has no trial, run or family '{name}'")
    if len(trials) == 1:
        print_lines(wrap_paragraphs(_format_details(trials[0], membership), hanging=" " * 10))
        return 0
    rows = []
    for stored in trials:
        label = stored.to_trial().label + " (retired)" * (stored in retired)
        rows.append([stored.id, stored.time[:10], label, f"{len(stored.series.observed):,}"])
    _print_table(rows, ["id", "recorded", "trial", "periods"], 2)
    return 0


def _format_details(stored: StoredTrial, membership: Membership) -> Iterable[str]:
    retirements = (run.retirement for s, _, run in membership.list_retirements() if s is stored)
    reasons = dict.fromkeys(retirement.reason for retirement in retirements if retirement)
    families = [name for name, trials in membership.families.items() if stored in trials]
    dates = stored.series.dates
    span = "undated" if dates is None else f"{format_date(dates[0])} to {format_date(dates[-1])}"
    details = {
        "id": stored.id,
        "trial": stored.to_trial().label,
        "params": json.dumps(stored.to_trial().params),
        "test": ", ".join(dict.fromkeys(o.test or "outside pytest" for o in stored.origins)),
        "family": ", ".join(families) or "none",
        "periods": f"{len(stored.series.observed):,}, {span}",
        "time": stored.time,
        "commit": stored.commit or "none",
        "adaptive": "yes" if stored.adaptive else "no",
        "retired": "; ".join(reasons) or "no",
    }
    return (f"{key:10}{value}" for key, value in details.items())


def _print_table(rows: Sequence[Sequence[str]], headers: Sequence[str], label_column: int) -> None:
    print("\n".join(format_table(rows, headers, label_column)) if rows else "No trials.")


@pause_gc()
def show_status(arguments: Namespace) -> int:
    workspace = Workspace(arguments, search_subdirs=True)
    paths = get_report_paths(arguments)
    snapshot = LedgerSnapshot(workspace.ledger, workspace.root)
    snapshot.refresh()
    if snapshot.is_empty:
        raise OverfitError(
            f"there is no ledger at {workspace.ledger}; run pytest, or name --ledger"
        )
    provenance = describe_provenance(snapshot, workspace.ledger)
    try:
        policy = workspace.policy
    except PolicyError as error:  # As with a plugin's checks. The ledger has the applied waivers.
        policy = workspace.load_policy(None)
        provenance["policy"] = f"not read: {error.diagnostics[0].message}"
    status = build_status(RunContext(snapshot, SuiteState(), policy), date.today(), provenance)
    print_lines(render_terminal(status))
    write_reports(status, paths, STATUS_RENDERERS)
    return 0
