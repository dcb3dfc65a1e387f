"""Metadata about the tests that record trials or make claims, for the controller."""

import glob
import json
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import pytest

from pytest_overfit.ledger.records import get_test_file, get_test_function
from pytest_overfit.plugin.messages import ClaimInfo, ItemInfo, Message
from pytest_overfit.plugin.options import PluginOptions
from pytest_overfit.plugin.tracking import is_smoke_test, resembles_marker
from pytest_overfit.plugin.validation import check_rootdir, make_usage_error
from pytest_overfit.policy.schema import SourceLocation
from pytest_overfit.project.source_index import ProjectFiles
from pytest_overfit.trials.params import conceal_id
from pytest_overfit.utils.constants import MARKER, SMOKE_MARKER
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.redaction import redact_text


class NodeIdResolver:
    """Maps nodes to stored ids, redacting credentials and absolute paths in their parameters.

    A test in an installed copy of the project, as under --pyargs, gets the path of its source.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self.find_source = cache(ProjectFiles(root).find_source)
        self._ids: dict[tuple[Path, str], str] = {}
        self._id_counts: Counter[str] = Counter()

    def get_id(self, node: pytest.Item | pytest.Collector) -> str:
        key = (node.path, node.nodeid)
        if key not in self._ids:
            path, separator, rest = node.nodeid.partition("::")
            name, bracket, case = rest.partition("[")
            prefix = (self.find_source(node.path) or path) + separator + name + bracket
            redacted = conceal_id(case, get_parameters(node), self._root)
            if redacted != case:
                # Number the cases whose ids are equal after redaction.
                self._id_counts[prefix + redacted] += 1
                if (count := self._id_counts[prefix + redacted]) > 1:
                    redacted = f"{redacted.removesuffix(']')}#{count}]"
            self._ids[key] = prefix + redacted
        return self._ids[key]


def get_parameters(node: object) -> dict[str, object]:
    callspec = getattr(node, "callspec", None)
    return callspec.params if callspec else {}


class Inventory:
    """`message` accumulates, in builtin types, the data not yet sent to the controller."""

    def __init__(self, options: PluginOptions) -> None:
        self._options = options
        self._claim_ids: dict[object, str] = {}
        self._marker_counts: dict[str, int] = {}
        self._errors: list[str] = []
        self.ids = NodeIdResolver(options.root)
        self.message = Message()

    def __contains__(self, item: pytest.Item) -> bool:
        return self.ids.get_id(item) in self._marker_counts

    def register_item(self, item: pytest.Item) -> None:
        """Register `item`. Repeatable, since a running test can gain a marker or a fixture."""
        marks = [(node, m) for node, m in item.iter_markers_with_node() if resembles_marker(m.name)]
        test = self.ids.get_id(item)
        if self._marker_counts.get(test) == len(marks):
            return
        self._marker_counts[test] = len(marks)
        if marks and is_smoke_test(item):
            function = get_test_function(test)
            self._errors.append(f"{function} has both {MARKER} and {SMOKE_MARKER}; keep one")
        families = [mark.kwargs["family"] for _, mark in marks if "family" in mark.kwargs]
        family = next((name for name in families if isinstance(name, str)), None)
        item_info = ItemInfo(node_id=item.nodeid, family=family and str(family))
        self.message.setdefault("tests", {})[test] = item_info
        for index, (node, mark) in enumerate(marks):
            depth = sum(other is node for other, _ in marks[:index])
            name = self._get_claim_id(item, node, mark, depth)
            claims = self.message.setdefault("claims", {})
            if name not in claims:
                claims[name] = self._build_claim(item, node, mark)
            claims[name]["tests"].append(test)

    def _get_claim_id(self, item: pytest.Item, node: Any, mark: pytest.Mark, depth: int) -> str:
        """Return a claim id that is unique to each occurrence of the marker in the source."""
        name, key = self.ids.get_id(node), None
        if node is item and isinstance(item, pytest.Function) and item.parent:
            function = f"{self.ids.get_id(item.parent)}::{item.originalname}"
            callspec = getattr(item, "callspec", None)
            if callspec and any(mark is other for other in callspec.marks):
                case = name.removeprefix(get_test_function(name)).rpartition("]")[0]
                name = f"{function}{case}]"
                key = (function, id(mark), next(_iter_marked_param_ids(item, mark), name))
            else:
                name = function
        if key is None:
            return str(f"{name}#{depth + 1}" if depth else name)
        if key not in self._claim_ids:
            count = sum(other.partition("#")[0] == name for other in self._claim_ids.values())
            self._claim_ids[key] = f"{name}#{count + 1}" if count else name
        return self._claim_ids[key]

    def _build_claim(self, item: pytest.Item, node: Any, mark: pytest.Mark) -> ClaimInfo:
        path = get_test_file(self.ids.get_id(item))
        has_line = isinstance(node, pytest.Item | pytest.Class)
        line = (node.reportinfo()[1] or 0) + 1 if has_line else 1
        location = f"{path}:{line}"
        if mark.name != MARKER:
            self._errors.append(f"{location}: unknown marker {mark.name}; did you mean {MARKER}?")
        elif mark.args:
            self._errors.append(f"{location}: {MARKER} takes keywords only, as in max_fwer=0.01")
        options = json.loads(json.dumps(dict(mark.kwargs), default=_to_json_value))
        for key, value in options.items():
            if isinstance(value, str) and key != "family":
                options[key] = redact_text(value, self._options.root)
        return ClaimInfo(path=path, line=max(line, 1), options=options, tests=[])

    def finish_collection(self, session: pytest.Session, modules: list[pytest.Module]) -> None:
        """Record the selection, and validate the markers, the rootdir and the policy."""
        selected = [item for item in session.items if item in self]
        self.message["selected"] = [self.ids.get_id(item) for item in selected]
        self.message["files"] = sorted(map(self.ids.get_id, modules))
        self.message["ignored"] = sorted(set(self._iter_ignore_patterns()))
        try:
            check_rootdir(self._options, {item.path for item in selected})
        except OverfitError as error:
            self._errors.append(str(error))
        else:
            self._check_against_policy(selected)
        if errors := list(dict.fromkeys(self._errors)):
            if not self._options.is_worker:
                self.message = Message()
                raise make_usage_error("\n".join(errors))
            # An exception in a worker would be an internal error, so the controller raises it.
            self.message = {"usage_errors": errors}
            session.items.clear()

    def _iter_ignore_patterns(self) -> Iterator[str]:
        """Yield patterns from conftest.py and `addopts`. A command-line --ignore may be a shard."""
        config = self._options.config
        addopts = " ".join(config.getini("addopts"))
        plugins = config.pluginmanager.get_plugins()
        files = {plugin: Path(getattr(plugin, "__file__", None) or "") for plugin in plugins}
        for option, to_pattern in (("ignore", glob.escape), ("ignore_glob", str)):
            patterns = [text for text in config.getoption(option) or () if text in addopts]
            paths = [config.invocation_params.dir / text for text in patterns] + [
                file.parent / text
                for plugin, file in files.items()
                if file.name == "conftest.py"
                for text in getattr(plugin, f"collect_{option}", ())
            ]
            project_paths = [path for path in paths if path.is_relative_to(self._options.root)]
            yield from (to_pattern(self._options.to_relative_path(path)) for path in project_paths)

    def _check_against_policy(self, selected: list[pytest.Item]) -> None:
        try:
            policy = self._options.policy
        except OverfitError as error:
            # A remote worker may lack the policy file. The controller validates its own copy.
            if not self._options.is_worker:
                self._errors.append(str(error))
            return
        external = [item.path for item in selected if self.ids.find_source(item.path) is None]
        if external and policy.teams:
            self._errors.append(
                f"{external[0]} is not a file of the project in {self._options.root}, so its "
                "team is unknown. Run the project's own copy, or install it with pip install -e"
            )
        targets: list[tuple[str, ClaimInfo | None]]
        targets = [(get_test_file(name), None) for name in self._marker_counts]
        targets += [(claim["path"], claim) for claim in self.message.get("claims", {}).values()]
        for path, claim in targets:
            try:
                team = policy.get_team(path)
                if claim:
                    location = SourceLocation(path, claim["line"])
                    policy.resolve_claim(team, claim["options"], location)
            except OverfitError as error:
                self._errors.append(str(error))


def _iter_marked_param_ids(item: pytest.Function, mark: pytest.Mark) -> Iterator[int]:
    """Yield the `id()` of each `pytest.param` that applied `mark` to `item`."""
    value_ids = set(map(id, item.callspec.params.values()))
    for parametrize in item.iter_markers("parametrize"):
        args, kwargs = parametrize.args, parametrize.kwargs
        entries = args[1] if len(args) > 1 else kwargs.get("argvalues")
        for entry in entries if isinstance(entries, list | tuple) else ():
            marks = entry.marks if isinstance(entry, tuple) and hasattr(entry, "marks") else ()
            has_mark = any(getattr(m, "mark", m) is mark for m in marks)
            if has_mark and value_ids.issuperset(map(id, entry.values)):
                yield id(entry)


def _to_json_value(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else repr(value)
