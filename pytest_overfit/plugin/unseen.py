"""Tests that a partial run omits. If the ledger has not seen them, their trials are uncounted."""

from collections.abc import Iterator
from fnmatch import fnmatch
from functools import cache, cached_property

from pytest_overfit.gate.context import get_default_family
from pytest_overfit.gate.standalone import list_suites
from pytest_overfit.ledger.records import Suite, get_test_file, get_test_function
from pytest_overfit.ledger.suite_state import SuiteState
from pytest_overfit.plugin.options import PluginOptions
from pytest_overfit.project.source_index import (
    RecordingPrediction,
    find_expected_files,
    hash_file,
    index_file,
    merge_discovery_settings,
)
from pytest_overfit.utils.formatting import format_count, format_truncated_list

# The prediction for a test whose source is not in its own file, such as an inherited one.
UNKNOWN_PREDICTION = RecordingPrediction(True, False, frozenset([None]))


class UnseenTests:
    def __init__(self, options: PluginOptions, suite: Suite, previous: SuiteState) -> None:
        self._options, self._suite, self._previous = options, suite, previous
        owners = {*suite.refs, *previous.recorded} - {*suite.tests, *previous.tests}
        fixtures_run = {get_test_function(owner).rpartition("::")[2] for owner in owners}

        @cache
        def scan_file(path: str) -> dict[str, RecordingPrediction]:
            entries = index_file(options.root, path, with_conftests=True).items()
            return {name: d.predict_recording(fixtures_run) for name, d in entries if d.is_test}

        self._scan_file = scan_file

    def has_omitted_claims(self) -> bool:
        """Return whether the run deselected a claim, or did not collect a file that has one."""
        root, suite = self._options.root, self._suite
        paths = find_expected_files(root, suite.discovery, suite.files)
        definitions = (d for path in paths for d in index_file(root, path).values())
        return bool(suite.claims) or any(d.is_test and d.has_claim for d in definitions)

    def list_problems(self, families: tuple[str, ...]) -> list[str]:
        """Return the reasons why a claim on `families` cannot be evaluated."""
        tests = [
            test
            for test, candidates in self._families_by_test.items()
            if candidates is None or not candidates.isdisjoint(families)
        ]
        if not tests:
            return []
        return [
            f"incomplete: {format_count(len(tests), 'test')} that may record trials of this family "
            f"did not run, and the ledger has never seen them ({format_truncated_list(tests)}). "
            "Run them once"
        ]

    @cached_property
    def _families_by_test(self) -> dict[str, set[str] | None]:
        """The families in which each test may record. None means any family."""
        families_by_test: dict[str, set[str] | None] = {}
        for test, prediction, family in (*self._iter_deselected(), *self._iter_uncollected()):
            default = get_default_family(self._options.policy, test, family)
            names = prediction.families
            families_by_test[test] = None if names is None else {name or default for name in names}
        return families_by_test

    def _iter_deselected(self) -> Iterator[tuple[str, RecordingPrediction, str | None]]:
        tests = self._suite.tests
        # A partially run claim reports its own missing tests.
        reported = {
            name
            for claim in self._suite.claims.values()
            if any(tests[name].outcome != "left out" for name in claim.tests)
            for name in claim.tests
        }
        for name, test in tests.items():
            if test.outcome != "left out" or name in reported or self._previous.is_complete(name):
                continue
            predictions = self._scan_file(get_test_file(name))
            prediction = predictions.get(get_test_function(name), UNKNOWN_PREDICTION)
            if not prediction.is_read_only:
                yield name, prediction, test.family

    def _iter_uncollected(self) -> Iterator[tuple[str, RecordingPrediction, None]]:
        root, previous = self._options.root, self._previous
        suites = [self._suite, *list_suites(previous)]
        completed = {get_test_function(t) for t in previous.tests if previous.is_complete(t)}
        functions = set(map(get_test_function, previous.tests))
        settings = merge_discovery_settings([suite.discovery for suite in suites])
        known_files = {*self._suite.files, *map(get_test_file, self._suite.tests), *completed}
        for path in sorted(find_expected_files(root, settings, known_files)):
            digest = hash_file(root / path)
            unchanged = any(path in s.files and s.sources.get(path) == digest for s in suites)
            for name, prediction in self._scan_file(path).items():
                is_test = name in functions if unchanged else self._is_test(name)
                if is_test and prediction.requests_recorder and name not in completed:
                    yield name, prediction, None

    def _is_test(self, name: str) -> bool:
        *classes, function = name.split("::")[1:]
        return self._matches_setting(function, "python_functions") and all(
            self._matches_setting(class_name, "python_classes") for class_name in classes
        )

    def _matches_setting(self, name: str, setting: str) -> bool:
        patterns = self._options.config.getini(setting)
        return any(name.startswith(pattern) or fnmatch(name, pattern) for pattern in patterns)
