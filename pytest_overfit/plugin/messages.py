"""Messages from a test process to the controller, in builtin types that xdist can serialize.

Tests, claims and fixtures are keyed by their stored ids (see `NodeIdResolver`).
"""

from typing import Any, TypedDict

# The key, in xdist's `workerinput`, of the execnet channel that carries a worker's messages.
CHANNEL_KEY = "overfit_channel"

# The distinct date axes, and one row per recording. See `pack_recordings`.
type PackedRecordings = tuple[list[bytes | None], list[tuple[Any, ...]]]


class ItemInfo(TypedDict):
    node_id: str
    family: str | None
    """The `family` keyword of the closest marker."""


class ClaimInfo(TypedDict):
    path: str
    line: int
    options: dict[str, Any]
    tests: list[str]


class UnrecordedCase(TypedDict):
    params_json: str
    crashed: bool
    expects_recording: bool
    """If False, it is an attempt only in families where other cases of its function record."""


class Message(TypedDict, total=False):
    tests: dict[str, ItemInfo]
    claims: dict[str, ClaimInfo]
    selected: list[str]
    files: list[str]
    """The test files that were collected in full."""
    ignored: list[str]
    """Patterns of the files that the project's settings exclude from collection."""
    usage_errors: list[str]
    fixtures: dict[str, list[str]]
    """By test, the fixtures of wider scope whose trials it claims."""
    smoke_fixtures: list[str]
    """The fixtures that a smoke test depends on."""
    recordings: tuple[str, PackedRecordings]
    """A test or fixture, and the trials of one of its calls."""
    unrecorded: dict[str, UnrecordedCase]
    subtests: dict[str, list[str]]
    """By test, the JSON parameters of each subtest that was tried and recorded nothing."""
    sweeps: list[tuple[str, str | None]]
    """A function whose cases record, and a family that they passed to the recorder."""
    sources: dict[str, str]
    plugins: list[str]
