"""`pytest-overfit policy` and `pytest-overfit init`."""

import json
from argparse import Namespace
from datetime import date
from importlib.resources import files
from pathlib import Path

from tabulate import tabulate

from pytest_overfit.cli.workspace import Workspace
from pytest_overfit.gate.hooks import load_policy_checks
from pytest_overfit.ledger.ledger import Ledger
from pytest_overfit.policy.resolution import Policy, ResolvedPolicy
from pytest_overfit.policy.schema import SourceLocation
from pytest_overfit.project.config import CONFIG_FILES
from pytest_overfit.project.source_index import index_file
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import escape_controls, suggest_choice

# Without the plugin the marker only warns, and every claim would pass.
REQUIRED_PLUGINS_LINE = "required_plugins = pytest-overfit"


def print_schema(arguments: Namespace) -> int:
    checks = load_policy_checks(Workspace(arguments).plugins)
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(dialect | Policy(checks=checks).schema.file.model_json_schema(), indent=2))
    return 0


def show_policy(arguments: Namespace) -> int:
    workspace = Workspace(arguments)
    policy = workspace.policy
    if arguments.test:
        name, resolved = _resolve_test_policy(workspace, arguments.test)
        _print_policy(f"{name} (team {resolved.team or 'none'})", resolved, policy, None)
    else:
        name, defaults = "", policy.resolve_team(None)
        _print_policy("defaults", defaults, policy, None)
        for team in policy.teams:
            paths = ", ".join(entry.pattern for entry in policy.paths if entry.team == team)
            print()
            _print_policy(f"team {team} ({paths})", policy.resolve_team(team), policy, defaults)
    for waiver, location in policy.waivers:
        if waiver.claim.startswith(name):
            state = "expired" if waiver.expires < date.today() else "until"
            text = f"{location}: waiver of {waiver.check} for {waiver.claim}"
            text += f", {state} {waiver.expires}"
            print(escape_controls(f"{text}, approved by {waiver.approved_by}: {waiver.reason}"))
    for rule, severity in policy.severities.items():
        print(escape_controls(f"{severity.location}: lint rule {rule} is set to {severity.value}"))
    return 0


def _resolve_test_policy(workspace: Workspace, test: str) -> tuple[str, ResolvedPolicy]:
    test_path, separator, test_name = test.partition("::")
    file = Path(test_path) if Path(test_path).exists() else workspace.root / test_path
    path = workspace.to_relative_path(file)
    name = path + separator + test_name.partition("[")[0]
    policy = workspace.policy
    team = policy.get_team(f"{path}/test.py" if file.is_dir() else path)
    index = index_file(workspace.root, path)
    if index and name not in index:
        raise OverfitError(f"there is no test {name}; {suggest_choice(name, index)}")
    marked = [d for key, d in index.items() if d.options and f"{name}::".startswith(f"{key}::")]
    if not marked:
        return name, policy.resolve_team(team)
    innermost = marked[-1]
    return name, policy.resolve_claim(team, innermost.options, SourceLocation(path, innermost.line))


def _print_policy(
    title: str, resolved: ResolvedPolicy, policy: Policy, base: ResolvedPolicy | None
) -> None:
    """Print the values of `resolved`, omitting those that equal the ones in `base`."""
    rows = []
    for key, entry in resolved.values.items():
        if base is None or entry != base.values[key]:
            lock = f", locked at {policy.locks[key]}" if key in policy.locks else ""
            rows.append(
                [key, json.dumps(entry.value).strip('"'), escape_controls(entry.source + lock)]
            )
    print(escape_controls(title))
    print(tabulate(rows, disable_numparse=True) if rows else "as the defaults")


def init_project(arguments: Namespace) -> int:
    workspace = Workspace(arguments)
    path, ledger = workspace.explicit_policy or workspace.config.policy_path, workspace.ledger
    if lacks_policy := not path.exists():
        with path.open("xb") as file:
            file.write(files(__package__).joinpath("starter.yaml").read_bytes())
        print(f"Wrote {workspace.to_relative_path(path)}.")
    if not Ledger(ledger, project=workspace.root).create():
        if not lacks_policy:
            raise OverfitError(f"{path} and the ledger already exist, and were left as they are")
    elif isinstance(ledger, Path):
        print(f"Started the ledger in {workspace.to_relative_path(ledger)}. Commit it too.")
    else:
        print(f"Started the ledger at {ledger}.")
    if any((workspace.root / name).exists() for name in CONFIG_FILES):
        hint = "So that the gate cannot be absent, add to your pytest settings:"
        print(hint, REQUIRED_PLUGINS_LINE)
    else:
        (workspace.root / "pytest.ini").write_text(f"[pytest]\n{REQUIRED_PLUGINS_LINE}\n")
        print("Wrote pytest.ini, so that pytest refuses to run without the gate.")
    print("Next: mark a test with assert_not_overfit, and run pytest --overfit-report.")
    return 0
