"""The JSON records of the ledger."""

from datetime import date
from typing import Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, JsonValue

from pytest_overfit.utils.constants import DEFAULT_LEDGER

FORMAT_VERSION = 2
DEFAULT_FAMILY = "default"
# Relative to the project. See `LedgerSnapshot.append_decision`.
RECEIPT_DIRECTORY = f"{DEFAULT_LEDGER}/decisions"
FileKind = Literal["trials", "suites", "runs"]
# In the order of writing: a file is stored before any record refers to it.
SUFFIXES: dict[FileKind, str] = {"trials": ".parquet", "suites": ".json", "runs": ".json"}
# (name, JSON parameters, occurrence index among trials with the same name and parameters)
ConfigKey = tuple[str, str, int]
# A run's time and commit.
Stamp = tuple[str, str | None]
# The first and last date of each contiguous recorded range. Empty for undated trials.
Window = tuple[tuple[int, int], ...]
Outcome = Literal["ran", "skipped", "failed", "left out"]
# Replaces the directory of a machine-specific path.
EXTERNAL_PATH_PREFIX = "<elsewhere>/"


class VerdictRecord(BaseModel):
    """Stored whenever the status or the selected trial of a claim changes."""

    claim: str
    status: str
    trial: str
    """The trial id."""
    label: str
    window: tuple[tuple[int, int], ...] = ()
    """The evaluated date ranges."""
    variant: str | None = ""
    n_trials: int
    sharpe: float
    fwer: float


class CheckRecord(BaseModel):
    name: str
    passed: bool
    value: int | float | None = None
    threshold: int | float | None = None
    source: str = ""
    detail: str = ""


class Approval(BaseModel):
    """A passed verdict. Its time and commit are those of its run."""

    verdict: VerdictRecord
    by: str
    team: str | None = None
    families: list[str]
    assessment: dict[str, JsonValue]
    policy: dict[str, Any]
    checks: list[CheckRecord]
    trials: list[str] | None = None
    """The ids of the claim's candidates. None in older records."""
    unrelated: dict[str, int] = {}
    """The trial count of each family that was found not to explain the claim."""
    approved_as: str | None = None
    """The id under which the approval that this one replaces was made, before a rename."""


class Withdrawal(BaseModel):
    claim: str
    reason: str
    families: list[str] = []
    trials: list[str] | None = None
    """The ids of the trials that it covers. None in older records."""
    approved_as: str | None = None
    """The id under which it was approved, before a rename."""


class WaiverRecord(BaseModel):
    check: str
    approved_by: str
    expires: date


class ClaimState(BaseModel):
    """What the gate last found for a claim. Stored whenever any of it changes."""

    claim: str
    status: str
    team: str | None = None
    family: str | None = None
    approved_as: str | None = None
    """The id under which it was approved, before a rename."""
    k_eff: float | None = None
    sharpe: float | None = None
    forecast_sharpe: float | None = None
    findings: list[str] = []
    """The names of the failed checks, and of the lint rules with a finding, unless waived."""
    waivers: list[WaiverRecord] = []


class Decisions(BaseModel):
    verdicts: list[VerdictRecord] = []
    states: list[ClaimState] = []
    approval: Approval | None = None
    withdrawal: Withdrawal | None = None


class TrialRef(NamedTuple):
    """A reference to a trial that a test or fixture recorded."""

    trial: str
    window: int
    """An index into the run's windows."""
    family: str | None
    """As given to the recorder."""
    selected: bool
    pieces: int
    variant: str = ""


class Retirement(BaseModel):
    trials: list[str]
    reason: str
    selection: str
    family: str | None = None
    """The family that the trials are retired from; None for all."""
    unrecorded: bool = False
    """Whether the trials are test cases that recorded nothing and were never tried."""
    sources: list[tuple[str, str, list[str]]] | None = None
    """Each test function and family known to have recorded some of `trials`, with their ids."""


class Run(BaseModel):
    """One change to the ledger."""

    format: int = FORMAT_VERSION
    kind: Literal["init", "test", "shard", "record", "retire", "compact", "decide"]
    time: str
    commit: str | None = None
    session: str | None = None
    """An id shared by the runs that one pytest session or one recorder wrote."""
    parents: list[str] = []
    files: list[str] = []
    suite: str | None = None
    windows: list[Window] = []
    retirement: Retirement | None = None
    decisions: Decisions | None = None
    revives: list[str] = []
    """Retired trials that this run recorded again."""
    revives_in: dict[str, list[str]] = {}
    """Trials retired from one family, by the family that this run recorded them in."""
    replaces: list[str] = []
    """Trial files whose rows `files` now holds."""
    absorbed: dict[str, Run] = {}
    """The run records that this compaction replaces."""
    restored: str | None = None
    """For a copy of a run that a clone had lost, the time at which it was restored."""
    needs_receipt: bool = False
    """Whether its decision applies only in checkouts that hold a copy of this record."""


def get_test_file(node_id: str) -> str:
    return node_id.partition("::")[0]


def get_test_function(node_id: str) -> str:
    """Return `node_id` without its parameters."""
    path, separator, rest = node_id.partition("::")
    return path + separator + rest.partition("[")[0]


class CollectedTest(NamedTuple):
    outcome: Outcome
    family: str | None
    """As given to its closest marker."""
    fixtures: tuple[str, ...] = ()
    """The fixtures of wider scope whose trials it claims."""
    default_family: str | None = None
    """From the marker, else the team. Used if the recorder names no family. None in old records."""


class RunPaths(BaseModel, frozen=True):
    """Paths relative to the rootdir. An absolute path outside it is reduced to its name."""

    policy: str | None = None
    """None under the built-in defaults."""
    ledger: str
    overrides_policy: bool = False
    """Whether the run's policy differs from the one that the project configures."""


class Claim(BaseModel):
    path: str
    line: int
    options: dict[str, Any]
    tests: list[str]


class Suite(BaseModel):
    """What a pytest run collected and recorded, apart from dates, which change every night."""

    format: int = FORMAT_VERSION
    tests: dict[str, CollectedTest] = {}
    order: list[int] = []
    """The collection index of each of `tests`, which are stored sorted. Empty in older records."""
    refs: dict[str, list[TrialRef]] = Field(
        default={}, validation_alias=AliasChoices("looks", "refs"), serialization_alias="looks"
    )
    """By the test or fixture that recorded them."""
    errors: dict[str, str] = {}
    """By test or fixture, the error from joining its walk-forward segments."""
    claims: dict[str, Claim] = {}
    files: list[str] = []
    """The test files that were collected in full."""
    discovery: dict[str, list[str]] = {}
    """The pytest settings for test file discovery."""
    sources: dict[str, str] = {}
    """Hashes of the project's modules that were loaded."""
    plugins: list[str] = []
    """The sources of custom checks and rules."""
    places: RunPaths | None = None
    """The policy and the ledger that the run used. None in older records."""
