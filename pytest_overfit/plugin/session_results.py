"""The controller's state: the tests, claims and trials received during a run."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import pytest

from pytest_overfit.gate.context import get_default_family
from pytest_overfit.ledger.membership import make_attempt_name
from pytest_overfit.ledger.records import Claim, CollectedTest, Outcome, Suite, get_test_function
from pytest_overfit.plugin.messages import ItemInfo, Message, UnrecordedCase
from pytest_overfit.plugin.options import PluginOptions
from pytest_overfit.plugin.recorders import unpack_recordings
from pytest_overfit.project.source_index import (
    DISCOVERY_SETTINGS,
    IGNORED_KEY,
    find_test_files,
    may_use_plugin,
)
from pytest_overfit.stats.arrays import IntArray
from pytest_overfit.trials.model import NO_RETURNS, Recording, Trial
from pytest_overfit.utils.constants import MARKER

type RecordingsByOwner = dict[str, list[Recording]]
# The reports of failed and skipped collectors, by node id.
type CollectReports = Mapping[str, pytest.CollectReport]


class SessionResults:
    """An owner is the test or fixture that recorded some trials."""

    def __init__(self, options: PluginOptions) -> None:
        self._options = options
        discovery = {key: list(options.config.getini(key)) for key in DISCOVERY_SETTINGS}
        self.suite = Suite(discovery=discovery)
        self.tests: dict[str, ItemInfo] = {}
        self.claim_tests: dict[str, dict[str, None]] = defaultdict(dict)
        self.selected: set[str] = set()
        self.outcomes: dict[str, Outcome] = {}
        self._tests_by_node_id: dict[str, str] = {}
        self._fixtures: dict[str, set[str]] = defaultdict(set)
        self._dependents: dict[str, set[str]] = defaultdict(set)
        self._smoke_fixtures: set[str] = set()
        self._recordings: RecordingsByOwner = defaultdict(list)
        self._unsaved: RecordingsByOwner = defaultdict(list)
        self._unrecorded: dict[str, UnrecordedCase] = {}
        self._subtests: dict[str, list[str]] = {}
        self._sweeps: dict[str, set[str | None]] = defaultdict(set)
        self._date_axes: dict[bytes, IntArray] = {}

    @property
    def has_claims(self) -> bool:
        return any(self.selected & tests.keys() for tests in self.claim_tests.values())

    def receive_message(self, message: Message) -> None:
        suite = self.suite
        for test, item_info in message.get("tests", {}).items():
            self.tests[test], self._tests_by_node_id[item_info["node_id"]] = item_info, test
        self.selected.update(message.get("selected", ()))
        for name, claim in message.get("claims", {}).items():
            suite.claims.setdefault(name, Claim(**claim))
            self.claim_tests[name] |= dict.fromkeys(claim["tests"])
        for test, owners in message.get("fixtures", {}).items():
            self._fixtures[test].update(owners)
            for owner in owners:
                self._dependents[owner].add(test)
        self._smoke_fixtures.update(message.get("smoke_fixtures", ()))
        if "recordings" in message:
            owner, packed = message["recordings"]
            recordings = unpack_recordings(packed, self._date_axes)
            self._recordings[owner] += recordings
            self._unsaved[owner] += [recording for recording in recordings if not recording.segment]
        self._unrecorded |= message.get("unrecorded", {})
        self._subtests |= message.get("subtests", {})
        for function, family in message.get("sweeps", ()):
            self._sweeps[function].add(family)
        suite.sources.update(message.get("sources", {}))
        if "files" in message:
            suite.files = sorted({*suite.files, *message["files"]})
        if "plugins" in message:
            suite.plugins = sorted({*suite.plugins, *message["plugins"]})
        if ignored := message.get("ignored"):
            suite.discovery[IGNORED_KEY] = ignored

    def record_outcome(self, report: pytest.TestReport) -> None:
        if (test := self._tests_by_node_id.get(report.nodeid)) is None:
            return
        if isinstance(report, pytest.SubtestReport) and not report.failed:
            return  # The test may still be interrupted.
        self.selected.add(test)
        if report.when not in ("setup", "call", "teardown"):
            self.outcomes.pop(test, None)  # xdist's report of a crashed worker.
        elif report.failed:
            self.outcomes[test] = "failed"
        elif self.outcomes.get(test) != "failed":
            if report.skipped and report.when != "teardown":
                self.outcomes[test] = "ran" if hasattr(report, "wasxfail") else "skipped"
            elif report.passed and report.when == "call":
                self.outcomes[test] = "ran"

    def drain_unsaved(self) -> RecordingsByOwner:
        """Remove and return the unsaved, unsegmented trials whose family is known."""
        resolved_owners = [o for o in self._unsaved if o in self.tests or o in self._dependents]
        return {owner: self._unsaved.pop(owner) for owner in resolved_owners}

    def get_recordings(self) -> RecordingsByOwner:
        """Return the recordings in collection order, independent of worker scheduling."""
        recordings = self._build_attempts() | self._recordings
        for test in self._subtests:
            recordings[test] = [*recordings.get(test, ()), *self._iter_subtest_attempts(test)]
        smoke_only = self._smoke_fixtures - self._dependents.keys()
        owners = [*sorted(recordings.keys() - self.tests.keys() - smoke_only), *self.tests]
        return {owner: recordings[owner] for owner in owners if recordings.get(owner)}

    def get_default_families(self, owner: str) -> list[str]:
        """Return the default families of `owner`; for a fixture, those of its dependent tests."""
        return sorted({self._get_default_family(t) for t in self._dependents.get(owner) or [owner]})

    def get_families(self) -> set[str]:
        """Return the families in which the run is so far known to record."""
        explicit = {family for families in self._sweeps.values() for family in families if family}
        return explicit | set(map(self._get_default_family, self.tests))

    def complete_suite(self, collect_reports: CollectReports) -> Suite:
        suite = self.suite
        for test, item_info in self.tests.items():
            outcome = self.outcomes.get(test, "left out")
            if outcome == "skipped" and test in self._recordings:
                outcome = "ran"
            fixtures = tuple(sorted(self._fixtures.get(test, ())))
            default = self._get_default_family(test)
            suite.tests[test] = CollectedTest(outcome, item_info["family"], fixtures, default)
        for name, tests in self.claim_tests.items():
            suite.claims[name].tests = list(tests)
        for path, report in collect_reports.items():
            if report.skipped:
                self._add_skipped_module(path)
        indices = {test: index for index, test in enumerate(suite.tests)}
        suite.order = [indices[test] for test in sorted(indices)]
        return suite

    def _get_default_family(self, test: str) -> str:
        marker_family = self.tests[test]["family"] if test in self.tests else None
        return get_default_family(self._options.policy, test, marker_family)

    def _build_attempts(self) -> RecordingsByOwner:
        """Return an attempt per unrecorded case in each family where its sibling cases recorded."""
        attempts = {}
        for owner, case in self._unrecorded.items():
            families = self._sweeps.get(get_test_function(owner))
            if families is None and case["expects_recording"]:
                defaults = self.get_default_families(owner)
                is_invalid = any(map(self._options.policy.get_family_error, defaults))
                families = None if is_invalid else {None}
            trial = Trial(make_attempt_name(owner), json.loads(case["params_json"]), NO_RETURNS)
            # Beside cases that record, an exception may be the test's way to reject a result.
            has_sweep = get_test_function(owner) in self._sweeps
            trial = trial.update_metadata(crashed=case["crashed"] and not has_sweep)
            attempts[owner] = [Recording(trial, family=f) for f in sorted(families or (), key=str)]
        return attempts

    def _iter_subtest_attempts(self, test: str) -> Iterator[Recording]:
        families = sorted(self._sweeps.get(get_test_function(test), {None}), key=str)
        name = make_attempt_name(test, is_subtest=True)
        for params_json, count in Counter(self._subtests[test]).items():
            trial = Trial(name, json.loads(params_json), NO_RETURNS)
            yield from (Recording(trial, i, family) for i in range(count) for family in families)

    def _add_skipped_module(self, path: str) -> None:
        """Register the uncollected files of a module or conftest.py that skipped itself."""
        root, suite = self._options.root, self.suite
        for name in find_test_files(root, root / path, suite.discovery):
            suite.files = sorted({*suite.files, name})
            if may_use_plugin(root, name):
                family = self._get_default_family(name)
                suite.tests[name] = CollectedTest("skipped", None, (), family)
            if MARKER.encode() in (root / name).read_bytes():
                suite.claims[name] = Claim(path=name, line=1, options={}, tests=[name])
