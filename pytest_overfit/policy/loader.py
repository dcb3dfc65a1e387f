"""Loading a policy: parsing its files with line numbers, `extends` chains and locks."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from pytest_overfit.policy.registry import PolicyCheck, collect_keys
from pytest_overfit.policy.resolution import Policy
from pytest_overfit.policy.schema import (
    Diagnostic,
    Document,
    KeyPath,
    PolicyError,
    Schema,
    SourceLocation,
    Waiver,
    build_schema,
    find_location,
    format_validation_error,
)
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import decode_text


def read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_POLICY_BYTES + 1)


def load_policy(
    path: Path | None,
    root: Path,
    read: Callable[[Path], bytes] = read_bytes,
    checks: Iterable[PolicyCheck] = (),
) -> Policy:
    """Load `path` and the files that it extends, naming them relative to `root`.

    `checks` are declared by plugins. A PolicyError lists every diagnostic.
    """
    built_in = Policy(checks=checks, root=root)
    documents: list[Document] = []
    visited: list[Path] = []
    while path is not None:
        path = path.resolve()
        name = Path(os.path.relpath(path, root.resolve())).as_posix()
        location = documents[0].get_location("extends") if documents else None
        if location and path in visited:
            chain = " -> ".join([*(document.name for document in reversed(documents)), name])
            raise PolicyError.from_message(location, f"extends cycle: {chain}")
        try:
            documents.insert(0, read_document(read(path), name, built_in.schema))
        except OSError as error:
            message = f"cannot read policy {name}: {error.strerror}"
            if location:
                raise PolicyError.from_message(location, message) from None
            raise OverfitError(message) from None
        visited.append(path)
        parent = documents[0].content.extends
        path = path.parent / parent.replace("\\", "/") if parent else None
    policy = built_in.with_documents(documents)
    if diagnostics := [*_check_locks(policy), *_check_team_paths(policy)]:
        raise PolicyError(diagnostics)
    return policy


def _check_team_paths(policy: Policy) -> Iterator[Diagnostic]:
    teams_with_paths = {entry.team for entry in policy.paths}
    for document in policy.documents:
        for team in document.content.teams.keys() - teams_with_paths:
            yield Diagnostic(document.get_location("teams", team), f"team '{team}' needs paths")


def _check_locks(policy: Policy) -> Iterator[Diagnostic]:
    documents = policy.documents
    for depth, document in enumerate(documents, 1):
        locked, base = document.content.locked, policy.with_documents(documents[:depth])
        for team in [None, *policy.teams]:
            final = policy.resolve_team(team)
            # A lock bounds a team by the file's defaults, and child files by that team's values.
            for reference in (base.resolve_team(None), base.resolve_team(team)):
                for key, (value, location, _) in final.values.items():
                    lock = location and policy.find_violated_lock(key, value, reference, locked)
                    if location and lock:
                        setting = f"{key}: {'null' if value is None else value}"
                        yield Diagnostic(location, f"{setting} {policy.format_lock_error(lock)}")
        for child in documents[depth:]:
            for index, waiver in enumerate(child.content.waivers):
                name = waiver.check
                is_rule = name in base.severities or re.fullmatch(r"OF\d+|.*-.*", name)
                if (lock := "lint" if is_rule else name) in locked:
                    message = f"this waiver {policy.format_lock_error(lock)}; waive it there"
                    yield Diagnostic(child.get_location("waivers", index), message)
            for rule, severity in child.content.lint.items():
                inherited = base.severities.get(rule)
                is_weaker = not inherited or inherited.value not in (severity, "off")
                if "lint" in locked and severity != "error" and is_weaker:
                    message = f"{rule} {policy.format_lock_error('lint')}"
                    yield Diagnostic(child.get_location("lint", rule), message)


MAX_POLICY_BYTES, MAX_VALUES, MAX_DEPTH = 256_000, 50_000, 12
MERGE_TAG = "tag:yaml.org,2002:merge"


class EmptyPolicyError(PolicyError):
    """A policy file has no content, as after a failed download or a bad merge."""


def read_document(data: bytes, name: str, schema: Schema | None = None) -> Document:
    schema = schema or build_schema(collect_keys())
    if len(data) > MAX_POLICY_BYTES:
        message = f"a policy is at most {MAX_POLICY_BYTES:,} bytes"
        raise PolicyError.from_message(SourceLocation(name, 1), message)
    parser = _YamlParser(name)
    raw = parser.parse_text(decode_text(data).replace("\xa0", " "))
    if raw is None and not parser.errors:
        message = "the policy is empty. Restore it, or write 'version: 1' to use the defaults"
        raise EmptyPolicyError([Diagnostic(SourceLocation(name, 1), message)])
    try:
        content = schema.file.model_validate(raw)
    except ValidationError as exception:
        for error in exception.errors():
            message = format_validation_error(error, *_get_error_context(error["loc"], schema))
            parser.add_error(error["loc"], message)
    if parser.errors:
        raise PolicyError(parser.errors)
    return Document(name, content, parser.lines)


def _get_error_context(path: KeyPath, schema: Schema) -> tuple[type[BaseModel], dict[str, str]]:
    models: dict[Any, Any] = {"defaults": schema.defaults, "teams": schema.team, "waivers": Waiver}
    if len(path) > 1 and path[0] in models:
        return models[path[0]], dict.fromkeys(schema.file.model_fields, "at the top level")
    return schema.file, dict.fromkeys(schema.defaults.model_fields, "under 'defaults' or a team")


class _YamlParser:
    """Builds values from PyYAML's node tree, because no stock loader is suitable.

    YAML 1.1 parses 1e-3 as a string, `off` as false and 010 as 8, and accepts duplicate keys. YAML
    1.2 libraries parse `yes` as a string and an omitted value as null, and stop at the first
    duplicate key.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: dict[KeyPath, int] = {}
        self.errors: list[Diagnostic] = []
        self._value_count = 0

    def add_error(self, path: KeyPath, message: str) -> None:
        self.errors.append(Diagnostic(find_location(self.name, self.lines, path), message))

    def parse_text(self, text: str) -> Any:
        try:
            self._check_depth(text)
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or getattr(error, "reason", error)
            if mark and text.startswith("\t", mark.index):
                problem = "indent with spaces, not tabs"
            location = SourceLocation(self.name, mark.line + 1 if mark else 1)
            raise PolicyError.from_message(location, f"not valid YAML: {problem}") from None
        return None if root is None else self._parse_node(root, ())

    def _check_depth(self, text: str) -> None:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise self._make_size_error(event)

    def _make_size_error(self, node: Any) -> PolicyError:
        limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
        message = f"the policy is too large: with its aliases expanded it exceeds {limits}"
        location = SourceLocation(self.name, node.start_mark.line + 1)
        return PolicyError.from_message(location, message)

    def _parse_node(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self._value_count += 1
        if self._value_count > MAX_VALUES or depth > MAX_DEPTH:
            raise self._make_size_error(node)
        if isinstance(node, yaml.ScalarNode):
            return self._parse_scalar(node, path)
        if isinstance(node, yaml.MappingNode):
            return self._parse_mapping(node, path, depth + 1)
        items = []
        for index, item in enumerate(node.value):
            self.lines[*path, index] = item.start_mark.line + 1
            items.append(self._parse_node(item, (*path, index), depth + 1))
        return items

    def _parse_mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in sorted(node.value, key=lambda pair: pair[0].tag != MERGE_TAG):
            location = SourceLocation(self.name, key_node.start_mark.line + 1)
            key = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
            if key_node.tag == MERGE_TAG:
                sources = self._parse_node(value_node, path, depth)
                for source in sources if isinstance(sources, list) else [sources]:
                    if isinstance(source, dict):
                        merged = source | merged
                    else:
                        self.errors.append(Diagnostic(location, "'<<' must be given a mapping"))
            elif key in mapping:
                message = f"duplicate key '{key}' (first on line {self.lines[*path, key]})"
                self.errors.append(Diagnostic(location, message))
            else:
                self.lines[*path, key] = location.line
                mapping[key] = self._parse_node(value_node, (*path, key), depth)
        return merged | mapping

    def _parse_scalar(self, node: yaml.ScalarNode, path: KeyPath) -> Any:
        text = node.value
        if path[-1:] == ("expires",) and re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            try:
                return date.fromisoformat(text)
            except ValueError:
                return text
        if node.style:
            return text
        if not text and path[-1:] in [("defaults",), ("teams",), ("lint",)]:
            return {}
        if not text and path[-1:] in [("waivers",), ("locked",)]:
            return []
        if not text and path:
            # An omitted value must not disable a check.
            message = f"'{path[-1]}' has no value; write null to turn a check off"
            self.add_error(path, message)
        if re.fullmatch(r"[-+]?\d[\d_]{0,30}", text):
            return int(text.replace("_", ""))
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
            return int(float(text)) if float(text).is_integer() else float(text)
        literals = {"": None, "~": None, "null": None, "true": True, "false": False}
        return (literals | {"yes": True, "no": False}).get(text.lower(), text)
