"""A project's Python source: its fingerprints, and what its tests claim or record."""

import ast
import glob
import json
import os
import sys
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from pytest_overfit.utils.constants import FIXTURE_NAMES, MARKER, SMOKE_MARKER

PACKAGE_DIRECTORIES = {"site-packages", "dist-packages"}
# The pytest settings that decide which files hold tests. Each run records their values.
DISCOVERY_SETTINGS = ("testpaths", "python_files", "norecursedirs")
# An extra key: root-relative patterns of the paths that `collect_ignore` and `addopts` exclude.
IGNORED_KEY = "ignored"
PLUGIN_KEYWORDS = [name.encode() for name in (MARKER, *FIXTURE_NAMES)]
type DiscoverySettings = Mapping[str, list[str]]
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
type Definitions = dict[str, ast.AST]


class ProjectFiles:
    """Maps an imported file, or an installed copy, to its source file in the project."""

    def __init__(self, root: Path) -> None:
        self._root, self._root_prefix = root, str(root).rstrip(os.sep) + os.sep

    def find_source(self, file: Path | str) -> str | None:
        """Return the POSIX path of the source of `file` relative to the root, if there is one."""
        # A run looks up thousands of modules, and str operations are much faster than Path.
        text = str(file)
        if text.startswith(self._root_prefix):
            relative_path = text[len(self._root_prefix) :].replace(os.sep, "/")
            if not self._is_installed(relative_path.split("/")[:-1]):
                return relative_path
        for entry in self._import_paths:
            if text.startswith(entry):
                relative_path = text[len(entry) :]
                for parent in self._source_roots.get(relative_path.partition(os.sep)[0], ()):
                    if (parent / relative_path).is_file():
                        return (parent / relative_path).relative_to(self._root).as_posix()
        return None

    def _is_installed(self, parts: list[str]) -> bool:
        """Return whether the path `parts` leads into an environment inside the project."""
        return not PACKAGE_DIRECTORIES.isdisjoint(parts) or any(
            is_virtualenv(self._root.joinpath(*parts[: depth + 1])) for depth in range(len(parts))
        )

    @cached_property
    def _import_paths(self) -> list[str]:
        library = str(Path(os.__file__).parent)
        return [f"{Path(entry).absolute()}{os.sep}" for entry in sys.path if entry != library]

    @cached_property
    def _source_roots(self) -> dict[str, list[Path]]:
        """The directories that hold each of the project's top-level packages and modules."""
        roots: dict[str, list[Path]] = {}
        for package in dict.fromkeys([self._root, *self._find_local_installs()]):
            for directory in (package, package / "src"):
                for child in directory.glob("*"):
                    roots.setdefault(child.name, []).append(directory)
        return roots

    def _find_local_installs(self) -> list[Path]:
        """Return the project's directories that pip has installed, from PEP 610 records."""
        pattern = "*.dist-info/direct_url.json"
        records = [record for entry in self._import_paths for record in Path(entry).glob(pattern)]
        urls = [unquote(json.loads(record.read_bytes()).get("url", "")) for record in records]
        # Path.as_uri would import urllib.request in every run.
        prefix = f"file:///{self._root.as_posix().lstrip('/')}/"
        return [self._root / url.removeprefix(prefix) for url in urls if url.startswith(prefix)]


def is_virtualenv(directory: Path) -> bool:
    return (directory / "pyvenv.cfg").exists() or (directory / "conda-meta").exists()


def hash_loaded_sources(root: Path) -> dict[str, str]:
    """Return the hash of each imported project module's file, by its source path."""
    # Reading `__file__` from `__dict__` does not trigger the import of lazy modules.
    modules = list(sys.modules.values())
    files = {getattr(module, "__dict__", {}).get("__file__") for module in modules}
    project, sources = ProjectFiles(root), {}
    for file in sorted(file for file in files if isinstance(file, str)):
        source = project.find_source(file)
        # A file with no suffix is a launcher, such as `pytest` itself.
        if source and Path(source).suffix and (digest := hash_file(Path(file))):
            sources[source] = digest
    return sources


def find_changed_sources(sources: Mapping[str, str], root: Path) -> list[str]:
    return [path for path, digest in sources.items() if hash_file(root / path) != digest]


def hash_file(path: Path) -> str:
    try:
        return sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:12]
    except OSError:
        return ""


def merge_discovery_settings(runs: Sequence[DiscoverySettings]) -> DiscoverySettings:
    """Return the first run's settings, with the ignored patterns of all `runs`.

    Each run records those patterns only for the directories that it collected.
    """
    ignored = {pattern for run in runs for pattern in run.get(IGNORED_KEY, ())}
    return {**runs[0], IGNORED_KEY: sorted(ignored)}


def find_expected_files(
    root: Path, settings: DiscoverySettings, excluded: Container[str] = ()
) -> set[str]:
    """Return the test files that may use the plugin, apart from those in `excluded`."""
    matches = (
        name
        for pattern in settings.get("testpaths", ())
        for name in glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    )
    starts = [Path(os.path.normpath(root / name)) for name in matches] or [root]
    names = {name for start in starts for name in find_test_files(root, start, settings)}
    return {name for name in names if name not in excluded and may_use_plugin(root, name)}


def find_test_files(root: Path, start: Path, settings: DiscoverySettings) -> list[str]:
    """Return the test files at or below `start`, relative to `root`."""
    paths = [start]
    if not start.is_file():
        candidates = iter_python_files(start, settings.get("norecursedirs", []))
        patterns = settings.get("python_files", [])
        paths = [path for path in candidates if _matches_patterns(path, patterns)]
    relative_paths = [path.relative_to(root) for path in paths if path.is_relative_to(root)]
    return sorted(
        path.as_posix()
        for path in relative_paths
        if not any(
            fnmatch(part.as_posix(), pattern)
            for pattern in settings.get(IGNORED_KEY, ())
            for part in (path, *path.parents[:-1])
        )
    )


def may_use_plugin(root: Path, name: str) -> bool:
    """Return whether the file mentions the plugin, or has tests under a conftest.py that does."""
    source = (root / name).read_bytes()
    conftests = find_conftests(root, name) if b"def " in source else []
    texts = [source, *(conftest.read_bytes() for conftest in conftests)]
    return any(keyword in text for keyword in PLUGIN_KEYWORDS for text in texts)


def find_conftests(root: Path, name: str) -> list[Path]:
    """Return the conftest.py files above the file `name`, outermost first."""
    paths = [root / directory / "conftest.py" for directory in reversed(Path(name).parents)]
    return [path for path in paths if path.is_file()]


def iter_python_files(start: Path, excluded: list[str]) -> Iterator[Path]:
    """Yield the .py files below `start`, skipping virtualenvs and `excluded` directories."""
    for directory, subdirs, files in os.walk(start):
        paths = [Path(directory, name) for name in subdirs]
        included = [path for path in paths if not _matches_patterns(path, excluded)]
        subdirs[:] = [path.name for path in included if not is_virtualenv(path)]
        yield from (Path(directory, name) for name in files if name.endswith(".py"))


def _matches_patterns(path: Path, patterns: list[str]) -> bool:
    return any(
        fnmatch(path.as_posix(), f"*/{pattern}") if "/" in pattern else fnmatch(path.name, pattern)
        for pattern in patterns
    )


class RecordingPrediction(NamedTuple):
    """What a test that has never run would record, as far as its source shows."""

    requests_recorder: bool
    """Whether it does so directly, or through a fixture that has not run yet."""
    is_read_only: bool
    """Whether it records nothing beyond the fixtures that have run."""
    families: frozenset[str | None] | None
    """The literal family names, with None for the default family. None if a name is computed."""


class Definition(NamedTuple):
    """A module, class or function of a test file."""

    node: ast.Module | ast.ClassDef | FunctionNode
    marks: list[ast.expr]
    inherited_marks: list[ast.expr]
    namespace: Definitions

    @property
    def line(self) -> int:
        return getattr(self.node, "lineno", 1)

    @property
    def has_claim(self) -> bool:
        """Whether it, or a class or module around it, carries the marker."""
        return self._references_marker([*self.marks, *self.inherited_marks])

    @property
    def is_test(self) -> bool:
        is_function = isinstance(self.node, FunctionNode)
        return is_function and "fixture" not in _collect_identifiers(self.marks)

    @property
    def options(self) -> dict[str, Any]:
        """The literal keywords of the marker that is written on it."""
        options = {}
        for call in (item for mark in self.marks for item in getattr(mark, "elts", [mark])):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", None) == MARKER:
                for keyword in call.keywords:
                    with suppress(ValueError):
                        options[keyword.arg or "**"] = ast.literal_eval(keyword.value)
        return options

    def dump_code(self) -> set[str]:
        """Return the code that it runs in its file, without its name and its claim's marker."""
        children = ast.iter_child_nodes(self.node)
        code = [node for node in children if not self._references_marker([node])]
        return set(map(ast.dump, self._expand_refs(code)))

    def predict_recording(self, fixtures_run: Collection[str]) -> RecordingPrediction:
        code = self._expand_refs([self.node, *self.inherited_marks], fixtures_run)
        names = _collect_identifiers(code)
        calls = [node for part in code for node in ast.walk(part) if isinstance(node, ast.Call)]
        records = [c for c in calls if getattr(c.func, "attr", "").startswith(("record", "replay"))]
        requests_recorder = not names.isdisjoint(FIXTURE_NAMES) and SMOKE_MARKER not in names
        is_read_only = not (requests_recorder or records or names.isdisjoint(fixtures_run))
        arguments = {call: arg for call in calls if (arg := self._find_family_argument(call))}
        if not all(isinstance(arg, ast.Constant) for arg in arguments.values()):
            return RecordingPrediction(requests_recorder, is_read_only, None)
        families = {ast.literal_eval(arg) for arg in arguments.values()}
        # A marker or a factory names the family for every call that does not.
        if not arguments or (arguments.keys() < set(records)):
            families.add(None)
        return RecordingPrediction(requests_recorder, is_read_only, frozenset(families))

    def _find_family_argument(self, call: ast.Call) -> ast.AST | None:
        args = [keyword.value for keyword in call.keywords if keyword.arg == "family"]
        args += call.args if getattr(call.func, "id", None) in FIXTURE_NAMES else []
        return self.namespace.get(getattr(args[0], "id", ""), args[0]) if args else None

    def _references_marker(self, roots: Sequence[ast.AST]) -> bool:
        return MARKER in _collect_identifiers(self._expand_refs(roots))

    def _expand_refs(
        self, roots: Sequence[ast.AST], excluded: Collection[str] = ()
    ) -> list[ast.AST]:
        """Return `roots` with the fixtures, helpers, imports and constants that they refer to."""
        code, visited = list(roots), set(excluded)
        for node in code:
            names = (_collect_identifiers([node]) & self.namespace.keys()) - visited
            visited |= names
            code += [self.namespace[name] for name in names if self.namespace[name] is not node]
        return code


def index_file(root: Path, path: str, *, with_conftests: bool = False) -> dict[str, Definition]:
    """Return the definitions of the file `path` by node id; none if it cannot be parsed."""
    namespace: Definitions = {}
    for conftest in find_conftests(root, path) if with_conftests else ():
        module = index_source(conftest.read_bytes(), "").get("")
        namespace |= module.namespace if module else {}
    file = root / path
    return index_source(file.read_bytes(), path, namespace) if file.is_file() else {}


def index_source(
    source: bytes, path: str, namespace: Definitions | None = None
) -> dict[str, Definition]:
    try:
        return dict(_walk_definitions(ast.parse(source), path, [], namespace or {}))
    except SyntaxError, ValueError:
        return {}


def _walk_definitions(
    node: ast.Module | ast.ClassDef | FunctionNode,
    name: str,
    inherited: list[ast.expr],
    outer_namespace: Definitions,
) -> Iterator[tuple[str, Definition]]:
    marks, namespace = list(getattr(node, "decorator_list", ())), dict(outer_namespace)
    body = [] if isinstance(node, FunctionNode) else node.body
    for statement in body:
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                namespace[statement.name] = statement
            case ast.ImportFrom(module=module, names=aliases):
                imports = {a.asname or a.name: ast.ImportFrom(module, [a], 0) for a in aliases}
                namespace = imports | namespace  # A conftest.py may define what is imported.
            case ast.Assign(targets=[ast.Name("pytestmark")]):
                marks.append(statement.value)
            case ast.Assign(targets=targets):
                namespace |= {t.id: statement.value for t in targets if isinstance(t, ast.Name)}
    yield name, Definition(node, marks, inherited, namespace)
    for child in body:
        if isinstance(child, ast.ClassDef | FunctionNode):
            child_id = f"{name}::{child.name}"
            yield from _walk_definitions(child, child_id, inherited + marks, namespace)


def _collect_identifiers(trees: Collection[ast.AST]) -> set[str]:
    """Return the names, attributes, parameters and strings, which could refer to a fixture."""
    nodes = (node for tree in trees for node in ast.walk(tree))
    values = (getattr(node, f, None) for node in nodes for f in ("id", "attr", "arg", "value"))
    return {value for value in values if isinstance(value, str)}
