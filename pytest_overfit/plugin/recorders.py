"""The recorders of tests and fixtures, and the serialization of what they record."""

import ast
import inspect
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from pytest_overfit.ledger.records import get_test_function
from pytest_overfit.plugin.collection import CollectionTracker
from pytest_overfit.plugin.fixture_recorder import FixtureRecorder
from pytest_overfit.plugin.inventory import get_parameters
from pytest_overfit.plugin.messages import Message, PackedRecordings, UnrecordedCase
from pytest_overfit.plugin.options import PluginOptions
from pytest_overfit.plugin.tracking import CallSite, FixtureSetup, FixtureTracker, is_smoke_test
from pytest_overfit.stats.arrays import IntArray
from pytest_overfit.trials.model import (
    Recording,
    ReplayResult,
    Series,
    Trial,
    TrialMetadata,
    intern_dates,
)
from pytest_overfit.trials.params import Params, sanitize_params, sanitize_test_params
from pytest_overfit.utils.constants import FIXTURE_NAMES
from pytest_overfit.utils.errors import OverfitError


def pack_recordings(recordings: list[Recording]) -> PackedRecordings:
    """Serialize `recordings`, storing each distinct date axis once."""
    axes: dict[bytes | None, int] = {}
    rows = []
    for (name, params, series, replay, metadata, _), *flags in recordings:
        values, dates = series.to_bytes()
        turnover = None if series.turnover is None else np.asarray(series.turnover, "<f8").tobytes()
        axis = axes.setdefault(dates, len(axes))
        replay_json = replay and replay.model_dump_json()
        params_json = json.dumps(params)
        rows.append((name, params_json, values, axis, turnover, replay_json, [*metadata], *flags))
    return list(axes), rows


def unpack_recordings(packed: PackedRecordings, cache: dict[bytes, IntArray]) -> list[Recording]:
    axes = [None if dates is None else intern_dates(dates, cache) for dates in packed[0]]
    recordings = []
    for name, params, values, axis, turnover, replay_json, metadata, *flags in packed[1]:
        turnover = turnover and np.frombuffer(turnover, "<f8")
        series = Series(np.frombuffer(values, "<f8"), axes[axis], turnover)
        replay = replay_json and ReplayResult.model_validate_json(replay_json)
        trial = Trial(name, json.loads(params), series, replay, TrialMetadata(*metadata))
        recordings.append(Recording(trial, *flags))
    return recordings


class SubtestResult(NamedTuple):
    params: dict[str, object]
    has_recorded: bool
    is_skipped: bool


@dataclass
class CaseState:
    """The recording state of the running test."""

    has_recorded: bool = False
    has_recorder: bool = False
    requested_in_body: bool = False
    attempted: bool = False
    passed: bool = False
    crashed: bool = False
    has_recorded_in_subtest: bool = False
    """Whether it has recorded since its last subtest ended."""
    subtests: list[SubtestResult] = field(default_factory=list)


def _list_subtest_attempts(case: CaseState) -> list[dict[str, object]]:
    """Return the parameters of the subtests that tried a configuration and recorded nothing.

    Those are the ones that skipped, and those with the keywords of a subtest that recorded.
    """
    sweeps = {frozenset(subtest.params) for subtest in case.subtests if subtest.has_recorded}
    return [
        subtest.params
        for subtest in case.subtests
        if not subtest.has_recorded and (subtest.is_skipped or frozenset(subtest.params) in sweeps)
    ]


def _parse_repr(text: str) -> object:
    """Return the literal in `text`, which may be that of a NumPy scalar, or else `text`."""
    try:
        return ast.literal_eval(re.sub(r"^np\.\w+", "", text))
    except ValueError, SyntaxError:
        return text


def _requests_recorder(item: pytest.Item, tracker: FixtureTracker) -> bool:
    function = getattr(item, "function", None)
    names = list(inspect.signature(function).parameters) if function else []
    for name in names:  # The list grows by the dependencies of each fixture.
        for fixture in tracker.definitions.get(name, ()):
            names += [other for other in fixture.argnames if other not in names]
    return any(name in names for name in FIXTURE_NAMES)


class RecorderManager:
    """Creates recorders, whose trials go to `send_message` at once."""

    def __init__(
        self,
        options: PluginOptions,
        collection: CollectionTracker,
        tracker: FixtureTracker,
        send_message: Callable[[Message], None],
    ) -> None:
        self._options, self._send_message = options, send_message
        self._collection, self._tracker = collection, tracker
        self._pid: int | None = os.getpid()
        self._has_fixture_trials = False
        self._case = CaseState()
        self._message = Message()

    def create_test_recorder(self, item: pytest.Item, family: str | None = None) -> FixtureRecorder:
        self._case.has_recorder = True
        self._case.requested_in_body |= self._tracker.in_test_body
        if not is_smoke_test(item):
            self._collection.register_item(item, recorded=True)
        return self._create_recorder(self._get_id(item), family, get_parameters(item))

    def create_fixture_recorder(self, family: str | None = None) -> FixtureRecorder:
        tracker = self._tracker
        if not (setup := tracker.shared_fixture):
            if tracker.test is None:
                raise OverfitError("call strategy_trials_factory from a fixture or a test")
            return self.create_test_recorder(tracker.test, family)
        (fixture, request), (owner, params) = setup, _identify_fixture(setup)
        self._has_fixture_trials = True
        if tracker.test:
            self._link_fixtures(tracker.test, [owner])
        active_owners = tracker.definitions[fixture.argname][fixture]
        active_owners.append(owner)
        request.addfinalizer(lambda: active_owners.remove(owner))
        return self._create_recorder(owner, family, params)

    def finish_phase(
        self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        tracker, case, aborted = self._tracker, self._case, self._tracker.aborted_setup
        if call.when != "teardown":
            # importorskip, like a skip marker, skips a case before it attempts anything.
            error, function = call.excinfo and call.excinfo.value, getattr(item, "obj", None)
            is_skipped = getattr(error, "allow_module_level", False) or getattr(
                function, "__unittest_skip__", False
            )
            # pytest's outcomes, such as a skip, are not instances of Exception.
            case.crashed = (
                isinstance(error, Exception)
                and report.failed
                and not isinstance(error, AssertionError)
            )
            if call.when == "call":
                case.attempted, case.passed = not is_skipped, report.passed
            elif aborted and aborted[0].scope == "function":
                case.attempted, case.has_recorder = not is_skipped, False
            if self._has_fixture_trials:
                names = getattr(tracker.request or item, "fixturenames", ())
                owners = [owner for name in names for owner in self._iter_owners(name, item)]
                self._link_fixtures(item, owners)
            return
        self._case = CaseState()
        if not self._collection.tracks_item(item):
            return
        if case.has_recorder and (attempts := _list_subtest_attempts(case)):
            base = self._redact_params(get_parameters(item))
            texts = [json.dumps(base | sanitize_params(attempt)) for attempt in attempts]
            self._message.setdefault("subtests", {})[self._get_id(item)] = texts
        elif case.attempted and not case.has_recorded:
            # A passing test whose recorder came only from `autouse` is not expected to record.
            expected = case.has_recorder and (
                not case.passed or case.requested_in_body or _requests_recorder(item, tracker)
            )
            self._report_unrecorded(
                self._get_id(item), get_parameters(item), expected, case.crashed
            )
        elif aborted and aborted[0].scope != "function":
            # Each parameter of a fixture of wider scope also counts as a case.
            owner, params = _identify_fixture(aborted)
            if params and "strategy_trials_factory" in aborted[0].argnames:
                self._link_fixtures(item, [owner])
                self._report_unrecorded(owner, params, False, case.crashed)

    def finish_subtest(self, report: pytest.SubtestReport) -> None:
        case, context = self._case, report.context
        # pytest keeps only the repr of each keyword argument.
        params = {name: _parse_repr(text) for name, text in context.kwargs.items()}
        result = SubtestResult(
            params or {"subtest": context.msg}, case.has_recorded_in_subtest, report.skipped
        )
        case.subtests.append(result)
        case.has_recorded_in_subtest = False

    def drain_messages(self, *, last: bool) -> Message:
        if last:
            self._pid = None
        message, self._message = self._message, Message()
        return message

    def _report_unrecorded(
        self, owner: str, params: Mapping[str, object], expected: bool, crashed: bool
    ) -> None:
        params_json = json.dumps(self._redact_params(params))
        case = UnrecordedCase(params_json=params_json, crashed=crashed, expects_recording=expected)
        self._message.setdefault("unrecorded", {})[owner] = case

    def _link_fixtures(self, item: pytest.Item, owners: list[str]) -> None:
        if owners and is_smoke_test(item):
            self._message.setdefault("smoke_fixtures", []).extend(owners)
        elif owners:
            self._collection.register_item(item, recorded=True)
            fixtures = self._message.setdefault("fixtures", {})
            fixtures.setdefault(self._get_id(item), []).extend(owners)

    def _iter_owners(self, name: str, item: pytest.Item) -> Iterator[str]:
        """Yield the owners of the closest fixture `name` and of those it overrides and requests."""
        definitions = self._tracker.definitions.get(name, {})
        ancestor_ids = {"", *(node.nodeid for node in item.listchain())}
        visible = [fixture for fixture in definitions if fixture.baseid in ancestor_ids]
        for fixture in sorted(visible, key=lambda fixture: -len(fixture.baseid)):
            yield from definitions[fixture]
            if name not in fixture.argnames:
                break

    def _get_id(self, item: pytest.Item) -> str:
        return self._collection.get_inventory().ids.get_id(item)

    def _redact_params(self, params: Mapping[str, object]) -> Params:
        test = self._tracker.test
        case_id = self._get_id(test).partition("::")[2].partition("[")[2] if test else ""
        return sanitize_test_params(params, case_id, self._options.root)

    def _create_recorder(
        self, owner: str, family: str | None, params: Mapping[str, object]
    ) -> FixtureRecorder:
        send = partial(self._send_recordings, owner)
        site = CallSite(self._options, self._tracker.test)
        return FixtureRecorder(family, self._redact_params(params), send, site)

    def _send_recordings(self, owner: str, recordings: list[Recording]) -> None:
        if os.getpid() != self._pid:
            raise OverfitError(
                "this trial would be lost: it was recorded in a child process, or after the "
                "run. Return the returns to the test, or use Ledger(path).recorder()"
            )
        tracker, owners = self._tracker, {owner}
        if test := tracker.test:
            test_id = self._get_id(test)
            if owner == test_id or (tracker.in_test_body and not tracker.shared_fixture):
                if is_smoke_test(test):
                    return
                self._case.has_recorded = self._case.has_recorded_in_subtest = True
                owners.add(test_id)
        families = {recording.family for recording in recordings}
        sweeps = [(get_test_function(name), family) for name in owners for family in families]
        self._send_message({"recordings": (owner, pack_recordings(recordings)), "sweeps": sweeps})


def _identify_fixture(setup: FixtureSetup) -> tuple[str, dict[str, object]]:
    """Return the id and the parameters of a fixture of wider scope."""
    fixture, request = setup
    scope = request.node.nodeid if fixture.scope != "session" else fixture.baseid
    owner = f"{scope.removeprefix('.') or 'conftest.py'}::{fixture.argname}"
    if hasattr(request, "param"):
        return f"{owner}[{request.param_index}]", {fixture.argname: request.param}
    return owner, {}
