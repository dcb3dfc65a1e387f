"""Models for `overfit.yaml` and the marker, their source locations and validation errors."""

from collections.abc import Mapping, Sequence
from datetime import date
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, create_model

from pytest_overfit.policy.registry import PolicyKey, Severity, Text
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import suggest_choice

MIN_TYPO_SIMILARITY = 0.8


class SourceLocation(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Diagnostic(NamedTuple):
    location: SourceLocation
    message: str


class PolicyError(OverfitError):
    def __init__(self, diagnostics: Sequence[Diagnostic]) -> None:
        self.diagnostics = sorted(set(diagnostics))
        super().__init__("\n".join(f"{location}: {text}" for location, text in self.diagnostics))

    @classmethod
    def from_message(cls, location: SourceLocation, message: str) -> PolicyError:
        return cls([Diagnostic(location, message)])


def format_validation_error(error: Any, model: type[BaseModel], key_scopes: dict[str, str]) -> str:
    """Format a pydantic error. `key_scopes` maps keys that `model` lacks to their valid scope."""
    path = [str(part) for part in error["loc"] if not isinstance(part, int) and part != "[key]"]
    key, value = path[-1] if path else "the policy", error["input"]
    if error["type"] == "extra_forbidden":
        if key in key_scopes:
            return f"'{key}' belongs {key_scopes[key]}"
        hint = suggest_choice(key, model.model_fields)
        is_typo = get_close_matches(key, model.model_fields, cutoff=MIN_TYPO_SIMILARITY)
        if key.startswith(("max_", "min_", "require_")) and not is_typo:
            hint = "if a plugin declares it, load that (on the command line, with --plugin)"
        return f"unknown key '{key}'; {hint}"
    if error["type"] == "missing":
        return f"'{key}' is missing"
    rule, hint = error["msg"].replace("Input should", "must").replace("a valid ", "a "), ""
    if error["type"] in ("model_type", "dict_type"):
        rule = "must be a mapping of keys to values"
    elif error["type"] == "date_type":
        rule = "must be a date written as YYYY-MM-DD"
    if error["type"] == "literal_error" and isinstance(value, str):
        rule, choices = "is not a known value", error["ctx"]["expected"].split("'")[1::2]
        hint = f"; {suggest_choice(value, choices or ['1'])}"
    elif error["type"] in ("less_than_equal", "less_than") and value <= 100:
        hint = f"; did you mean {value / 100:g}?"
    elif isinstance(value, str) and value.endswith("%"):
        hint = "; write a fraction, such as 0.05 for 5%"
    return f"{key} {rule}, got {value!r:.60}{hint}"


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class Marker(StrictModel):
    family: Text | None = None


class Team(StrictModel):
    paths: list[Text] = Field([], description="Patterns for its test files, from the rootdir.")


class Waiver(StrictModel):
    claim: Text = Field(description="The claim's id, as reports show it.")
    check: Text = Field(description="The name of a check or lint rule.")
    reason: Text
    approved_by: Text
    expires: date = Field(description="The last day on which it applies.")


class PolicyFile(StrictModel):
    version: Literal[1] = 1
    extends: Text | None = Field(None, description="Another policy file, relative to this one.")
    defaults: StrictModel
    locked: list[str]
    teams: dict[Text, Team]
    waivers: list[Waiver] = []
    lint: dict[Text, Severity] = Field(default={}, description="Severities, by rule name or code.")


type KeyPath = tuple[str | int, ...]


class Document(NamedTuple):
    name: str
    content: PolicyFile
    lines: dict[KeyPath, int]

    def get_location(self, *path: str | int) -> SourceLocation:
        return find_location(self.name, self.lines, path)


def find_location(name: str, lines: dict[KeyPath, int], path: KeyPath) -> SourceLocation:
    while path and path not in lines:
        path = path[:-1]
    return SourceLocation(name, lines.get(path, 1))


class Schema(NamedTuple):
    """The base models, each extended with the policy keys that are valid in its scope."""

    marker: type[Marker]
    defaults: type[StrictModel]
    team: type[Team]
    file: type[PolicyFile]


def build_schema(keys: Mapping[str, PolicyKey]) -> Schema:
    def make_fields(*scopes: str) -> dict[str, Any]:
        return {
            name: (key.kind, Field(default=key.default, description=key.description))
            for name, key in keys.items()
            if key.written_in in scopes
        }

    team_fields = make_fields("marker", "team")
    defaults = create_model("Defaults", __base__=StrictModel, **team_fields)
    team: Any = create_model("Team", __base__=Team, **team_fields)
    lockable: Any = Literal[(*keys, "lint")]
    locked: Any = Field(default=[], description="Keys that may only be tightened elsewhere.")
    file = create_model(
        "PolicyFile",
        __base__=PolicyFile,
        __doc__="A pytest-overfit policy.",
        defaults=(defaults, Field(default_factory=defaults)),
        locked=(list[lockable], locked),
        teams=(dict[Text, team], {}),
        **make_fields("top level"),
    )
    marker = create_model("Marker", __base__=Marker, **make_fields("marker"))
    return Schema(marker, defaults, team, file)
