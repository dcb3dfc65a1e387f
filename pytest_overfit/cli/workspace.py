"""The project that a command works on, and its plugins."""

import sys
from argparse import Namespace
from contextlib import suppress
from functools import cached_property
from importlib import import_module, util
from pathlib import Path
from types import ModuleType

from pytest_overfit.gate.hooks import GATING_HOOKS, load_policy_checks
from pytest_overfit.ledger.records import RECEIPT_DIRECTORY
from pytest_overfit.policy.loader import load_policy
from pytest_overfit.policy.resolution import Policy
from pytest_overfit.project.config import ProjectConfig, find_project, load_config, resolve_location
from pytest_overfit.report import check_report_paths
from pytest_overfit.utils.constants import DEFAULT_LEDGER, DEFAULT_POLICY, REPORT_FORMATS
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_truncated_list
from pytest_overfit.utils.git import parse_paths, run_git

AUTO_PLUGIN = "auto"
HOOK_NAMES = (*GATING_HOOKS, "pytest_overfit_import")


def get_report_paths(arguments: Namespace) -> dict[str, Path]:
    paths = {kind: path for kind in REPORT_FORMATS if (path := getattr(arguments, kind))}
    check_report_paths(paths)
    return paths


def find_hook_conftests(root: Path) -> list[str]:
    """Return pytest's initial conftest.py files that define checks, rules or importers."""
    files = [root / "conftest.py", *sorted(root.glob("test*/conftest.py"))]
    return [
        str(file)
        for file in files
        if file.is_file() and any(hook.encode() in file.read_bytes() for hook in HOOK_NAMES)
    ]


def load_plugin(name: str, root: Path) -> ModuleType:
    """Import the file or module `name`. Like a conftest.py, it can import sibling modules."""
    try:
        sys.path.append(str(root))
        if name.endswith(".py"):
            return _load_file(resolve_plugin_path(name, root))
        return import_module(name)
    except Exception as error:
        raise OverfitError(f"cannot load plugin {name}: {type(error).__name__}: {error}") from None


def resolve_plugin_path(name: str, root: Path) -> Path:
    return (Path(name) if Path(name).exists() else root / name).resolve()


def _load_file(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))
    spec = util.spec_from_file_location(f"overfit_plugin_{len(sys.modules)}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Workspace:
    """With `search_subdirs`, a non-project directory resolves to the only project below it."""

    def __init__(self, arguments: Namespace, *, search_subdirs: bool = False) -> None:
        cwd, self.config = Path.cwd(), find_project()
        if search_subdirs:
            ref = getattr(arguments, "base", None)
            self.config = load_config(_find_nested_project(self.config, cwd, ref))
        self.root = self.config.root
        self.explicit_policy: Path | None = arguments.policy and cwd / arguments.policy.expanduser()
        self.explicit_ledger = resolve_location(arguments.ledger, cwd) if arguments.ledger else None
        self.ledger = self.explicit_ledger or self.config.ledger_location
        self._plugin_names = getattr(arguments, "plugin", [])

    @cached_property
    def policy(self) -> Policy:
        return self.load_policy(self.explicit_policy or self.config.find_policy())

    @property
    def is_ledger_missing(self) -> bool:
        return isinstance(self.ledger, Path) and not self.ledger.exists()

    def list_receipt_notes(self) -> list[str]:
        """Return what the user must do for a decision that was just written to apply elsewhere."""
        note = f"Commit {RECEIPT_DIRECTORY}: a decision applies on the branches that have its file."
        return [note] if isinstance(self.ledger, str) else []

    def load_policy(self, path: Path | None) -> Policy:
        return load_policy(path, self.root, checks=load_policy_checks(self.plugins))

    def to_relative_path(self, path: Path) -> str:
        resolved = path.resolve()
        is_inside = resolved.is_relative_to(self.root)
        return (resolved.relative_to(self.root) if is_inside else path).as_posix()

    @cached_property
    def plugins(self) -> list[ModuleType]:
        """The --plugin modules, each imported once even if named repeatedly or by several paths."""
        modules = {}
        for option in self._plugin_names:
            for name in find_hook_conftests(self.root) if option == AUTO_PLUGIN else [option]:
                key = resolve_plugin_path(name, self.root) if name.endswith(".py") else name
                if key not in modules:
                    modules[key] = load_plugin(name, self.root)
        return list(modules.values())


def _find_nested_project(config: ProjectConfig, cwd: Path, ref: str | None) -> Path:
    """Return the project root, identified by a policy or ledger in the work tree or at `ref`."""
    root, names = config.root, (DEFAULT_POLICY, DEFAULT_LEDGER)
    if config.policy or config.ledger or any((root / name).exists() for name in names):
        return root
    output = b""
    with suppress(OverfitError):  # Outside a repository there is no fast way to list files.
        output += run_git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        if ref:
            output += run_git(root, "ls-tree", "-r", "-z", "--name-only", "--end-of-options", ref)
    roots = {
        root.joinpath(*file.parts[: file.parts.index(name)])
        for file in parse_paths(output)
        for name in names
        if name in file.parts
    }
    nested = sorted(path for path in roots if path.is_relative_to(cwd))
    if root in roots or not nested:
        return root
    if len(nested) > 1:
        paths = format_truncated_list([path.relative_to(cwd).as_posix() for path in nested])
        raise OverfitError(f"there are {len(nested)} projects here ({paths}); run it in each")
    return nested[0]
