"""Resolution of layered policy documents into the values that apply to a claim."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from pytest_overfit.policy.registry import DEFAULT_MAX_FWER, PolicyCheck, collect_keys
from pytest_overfit.policy.schema import (
    Diagnostic,
    Document,
    PolicyError,
    Schema,
    SourceLocation,
    Waiver,
    build_schema,
    format_validation_error,
)
from pytest_overfit.utils.constants import MARKER
from pytest_overfit.utils.errors import OverfitError


class PolicyValue(NamedTuple):
    value: Any
    location: SourceLocation | None = None
    scope: str = "the built-in defaults"

    @property
    def source(self) -> str:
        return f"{self.location} ({self.scope})" if self.location else self.scope


class LocatedWaiver(NamedTuple):
    waiver: Waiver
    location: SourceLocation


class TeamPath(NamedTuple):
    team: str
    pattern: str
    location: SourceLocation

    def matches_path(self, path: str) -> bool:
        """Return whether `pattern` matches `path`, or a directory that contains it."""
        pattern = self.pattern.replace("\\", "/").replace("[", "[[]").strip("/")
        pattern = re.sub(r"\*\*(?=[^/*])", "**/*", pattern)  # As in `tests/**.py`.
        return any(PurePosixPath(path).full_match(p) for p in (pattern, f"{pattern}/**"))


@dataclass(frozen=True)
class ResolvedPolicy:
    """The policy values that apply to one claim."""

    team: str | None
    values: dict[str, PolicyValue]

    def __getitem__(self, key: str) -> Any:
        return self.values[key].value

    @property
    def level(self) -> float:
        """The significance level: `max_fwer`, or its default if that check is off."""
        return float(self["max_fwer"] or DEFAULT_MAX_FWER)


class Policy:
    """A chain of `documents`, base first. An empty chain gives the built-in defaults.

    `checks` are declared by plugins. Files are named relative to `root`.
    """

    def __init__(
        self,
        documents: Sequence[Document] = (),
        checks: Iterable[PolicyCheck] = (),
        root: Path = Path(),
    ) -> None:
        self.documents, self.custom_checks, self.root = list(documents), tuple(checks), root
        self.keys = collect_keys(self.custom_checks)
        self.locks: dict[str, SourceLocation] = {}
        self.paths: list[TeamPath] = []
        self.waivers: list[LocatedWaiver] = []
        self.severities: dict[str, PolicyValue] = {}
        for document in documents:
            content = document.content
            self.locks = dict.fromkeys(content.locked, document.get_location("locked")) | self.locks
            for name, team in content.teams.items():
                for index, pattern in enumerate(team.paths):
                    location = document.get_location("teams", name, "paths", index)
                    self.paths.append(TeamPath(name, pattern, location))
            for index, waiver in enumerate(content.waivers):
                self.waivers.append(LocatedWaiver(waiver, document.get_location("waivers", index)))
            for rule, severity in content.lint.items():
                location = document.get_location("lint", rule)
                self.severities[rule] = PolicyValue(severity, location, "lint")
        self.teams = list(dict.fromkeys(name for d in documents for name in d.content.teams))
        self.team_override: str | None = None
        """If set, every path belongs to this team."""
        self._teams_by_file: dict[str, str | None] = {}
        self._overrides: dict[str, PolicyValue] = {}

    @cached_property
    def schema(self) -> Schema:
        return build_schema(self.keys)

    @property
    def checks(self) -> list[PolicyCheck]:
        return [key for key in self.keys.values() if isinstance(key, PolicyCheck)]

    def with_documents(self, documents: Sequence[Document]) -> Policy:
        """Return a policy of `documents`, with the same checks and root."""
        policy = Policy(documents, self.custom_checks, self.root)
        policy.schema = self.schema
        return policy

    def set_override(self, key: str, value: Any, option: str) -> None:
        """Set `key` from the command-line `option`. Like a marker, it may not loosen the policy."""
        if reason := self._get_override_error(key, value, self.resolve_team(self.team_override)):
            raise OverfitError(f"{option} {reason}")
        self._overrides[key] = PolicyValue(value, None, option)

    def get_team(self, path: str) -> str | None:
        """Return the team of the test file `path`, a POSIX path relative to the rootdir."""
        if self.team_override:
            return self.team_override
        if path not in self._teams_by_file:
            matches = {entry.team: entry for entry in self.paths if entry.matches_path(path)}
            if len(matches) > 1:
                message = f"{path} matches the paths of teams {' and '.join(matches)}; keep one"
                raise PolicyError.from_message(list(matches.values())[-1].location, message)
            self._teams_by_file[path] = next(iter(matches), None)
        return self._teams_by_file[path]

    def resolve_team(self, team: str | None) -> ResolvedPolicy:
        values = {name: PolicyValue(key.default) for name, key in self.keys.items()}
        for document in self.documents:
            values |= self._read_values(document, document.content)
            values |= self._read_values(document, document.content.defaults, "defaults")
        for document in self.documents:
            if team is not None and team in document.content.teams:
                values |= self._read_values(document, document.content.teams[team], "teams", team)
        return ResolvedPolicy(team, values | self._overrides)

    def resolve_claim(
        self, team: str | None, options: Mapping[str, Any], location: SourceLocation
    ) -> ResolvedPolicy:
        """Return the values of `team`, overridden by the marker's `options`."""
        model, defaults = self.schema.marker, self.schema.defaults
        try:
            marker = model.model_validate(options)
        except ValidationError as error:
            key_scopes = dict.fromkeys(defaults.model_fields, "in the policy, not the marker")
            messages = [format_validation_error(e, model, key_scopes) for e in error.errors()]
            raise PolicyError([Diagnostic(location, f"{MARKER}: {m}") for m in messages]) from None
        base = self.resolve_team(team)
        values, diagnostics = dict(base.values), []
        for key in sorted(marker.model_fields_set - {"family"}):
            new = getattr(marker, key)
            if reason := self._get_override_error(key, new, base):
                diagnostics.append(Diagnostic(location, f"{MARKER}({key}={new}) {reason}"))
            values[key] = PolicyValue(new, location, "marker")
        if marker.family and (reason := self.get_family_error(marker.family)):
            diagnostics.append(Diagnostic(location, reason))
        if diagnostics:
            raise PolicyError(diagnostics)
        return ResolvedPolicy(team, values)

    def find_violated_lock(
        self, name: str, new: Any, old: ResolvedPolicy, locked: Iterable[str]
    ) -> str | None:
        """Return the key in `locked` that setting `name` to `new` would weaken, if any."""
        if new == old[name]:
            return None
        key = self.keys[name]
        is_looser = key.is_loosened(old[name], new)
        # A higher periods_per_year lowers the per-period value of annual hurdles.
        scales = name == "periods_per_year" and (old["risk_free_rate"] or old["benchmark_sharpe"])
        for lock in filter(None, map(self.keys.get, locked)):
            if lock is key and (is_looser or key.fixed_by_lock):
                return lock.name
            affects = name in lock.depends_on or (scales and "risk_free_rate" in lock.depends_on)
            if affects and is_looser and old[lock.name] is not None:
                return lock.name
        return None

    def format_lock_error(self, key: str) -> str:
        return f"would loosen or change {key}, which is locked at {self.locks[key]}"

    def get_family_error(self, family: str) -> str | None:
        allowed = self.resolve_team(None).values["families"]
        if allowed.value is None or family in allowed.value:
            return None
        return f"family '{family}' is not among the families allowed at {allowed.location}"

    def _get_override_error(self, key: str, new: Any, base: ResolvedPolicy) -> str | None:
        old = base.values[key]
        if lock := self.find_violated_lock(key, new, base, self.locks):
            return self.format_lock_error(lock)
        if old.location and self.keys[key].is_loosened(old.value, new):
            return f"loosens {old.value}, set at {old.source}"
        return None

    def _read_values(
        self, document: Document, section: BaseModel, *path: str
    ) -> dict[str, PolicyValue]:
        scope = f"team {path[1]}" if len(path) > 1 else "defaults" if path else "top level"
        values = {}
        for key in section.model_fields_set & self.keys.keys():
            value = getattr(section, key)
            if key == "factors" and value:
                # Relative to the root, so that paths from different documents are comparable.
                value = posixpath.join(posixpath.dirname(document.name), value.replace("\\", "/"))
                value = posixpath.normpath(value)
            values[key] = PolicyValue(value, document.get_location(*path, key), scope)
        return values
