"""Which tests the plugin tracks, and which test and fixtures are running."""

from collections.abc import Generator
from typing import Any, NamedTuple

import pytest

from pytest_overfit.plugin import Plugin
from pytest_overfit.plugin.options import PluginOptions
from pytest_overfit.utils.constants import FIXTURE_NAMES, SMOKE_MARKER

# A fixture's definition, and the request that sets it up. The second has no public type.
type FixtureSetup = tuple[pytest.FixtureDef[Any], Any]


class FixtureTracker(Plugin):
    def __init__(self) -> None:
        self.test: pytest.Item | None = None
        self.request: pytest.FixtureRequest | None = None
        """The test's request, which also lists fixtures fetched with `getfixturevalue`."""
        self.in_test_body = False
        self.setup_stack: list[FixtureSetup] = []
        self.aborted_setup: FixtureSetup | None = None
        """The fixture, if any, that skipped or failed while it was set up for this test."""
        self.definitions: dict[str, dict[pytest.FixtureDef[Any], list[str]]] = {}
        """By name, the fixtures set up so far, with their live instances that made a recorder."""

    @property
    def shared_fixture(self) -> FixtureSetup | None:
        """The fixture being set up, if it outlives the test."""
        latest = self.setup_stack[-1] if self.setup_stack else None
        return latest if latest and latest[0].scope != "function" else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.test, self.request, self.aborted_setup = item, None, None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        self.in_test_body = True
        try:
            return (yield)
        finally:
            self.in_test_body = False

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Generator[None, Any, Any]:
        self.definitions.setdefault(fixturedef.argname, {}).setdefault(fixturedef, [])
        self.setup_stack.append((fixturedef, request))
        try:
            return (yield)
        except BaseException:
            self.aborted_setup = self.aborted_setup or (fixturedef, request)
            raise
        finally:
            self.setup_stack.pop()


def resembles_marker(name: str) -> bool:
    """Return whether `name` is the marker or a misspelling, which pytest would only warn about."""
    return name.startswith(
        ("assert_not_over", "assert_no_overfit", "not_overfit", "assert_overfit")
    )


def is_smoke_test(item: pytest.Item | None) -> bool:
    return item is not None and item.get_closest_marker(SMOKE_MARKER) is not None


def is_tracked(item: pytest.Item) -> bool:
    names = getattr(item, "fixturenames", ())
    return (any(name in names for name in FIXTURE_NAMES) and not is_smoke_test(item)) or any(
        resembles_marker(mark.name) for mark in item.iter_markers()
    )


class CallSite(NamedTuple):
    """Where a recorder is used."""

    options: PluginOptions
    item: pytest.Item | None
    """The test; for a fixture of wider scope, the first test that needs it."""
