"""The pytest11 entry point. It loads in every pytest run, so its imports must stay cheap."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import TYPE_CHECKING, Any

import pytest

from pytest_overfit import gate
from pytest_overfit.inputs import importers
from pytest_overfit.plugin import options
from pytest_overfit.plugin.collection import CollectionTracker
from pytest_overfit.plugin.controller import Controller
from pytest_overfit.plugin.messages import CHANNEL_KEY
from pytest_overfit.plugin.sender import MessageSender
from pytest_overfit.plugin.tracking import FixtureTracker
from pytest_overfit.utils.constants import MARKER, SMOKE_MARKER

if TYPE_CHECKING:
    from pytest_overfit.plugin.fixture_recorder import FixtureRecorder

_SENDER_KEY = pytest.StashKey[MessageSender]()


class _PlainImporter:
    """Keeps this package from pytest's assertion rewriting, which applies to installed plugins.

    Rewriting ignores the bytecode that pip wrote, so each fresh CI job would compile every module.
    """

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("pytest_overfit.") else None


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(gate)
    pluginmanager.add_hookspecs(importers)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARKER}(family=None, **thresholds): claim that the best trial recorded "
        "here is real, and fail the run if luck explains it.",
    )
    config.addinivalue_line(
        "markers", f"{SMOKE_MARKER}: this test only exercises the code; store none of its trials."
    )
    sys.meta_path.insert(0, _PlainImporter)
    config.add_cleanup(lambda: sys.meta_path.remove(_PlainImporter))
    settings = options.PluginOptions(config)
    controller = None if settings.is_worker else Controller(settings)
    collection, tracker = CollectionTracker(settings), FixtureTracker()
    deliver = (
        controller.receive_message
        if controller
        else vars(config)["workerinput"].pop(CHANNEL_KEY).send
    )
    sender = config.stash[_SENDER_KEY] = MessageSender(settings, collection, tracker, deliver)
    plugins = {"collection": collection, "fixtures": tracker, "sender": sender, "gate": controller}
    for name, plugin in plugins.items():
        if plugin:
            config.pluginmanager.register(plugin, f"overfit-{name}")
    if controller:
        controller.flush_messages = sender.flush_messages


@pytest.fixture
def strategy_trials(request: pytest.FixtureRequest) -> FixtureRecorder:
    """Return a recorder for this test's trials: `record(returns)` or `record_many(table)`."""
    sender = request.config.stash[_SENDER_KEY]
    sender.tracker.request = request
    return sender.get_recorder_manager().create_test_recorder(request.node)


@pytest.fixture(scope="session")
def strategy_trials_factory(request: pytest.FixtureRequest) -> Callable[..., FixtureRecorder]:
    """Return a recorder factory for wider-scoped fixtures: `strategy_trials_factory(family=None)`.

    The marked tests that depend on such a fixture claim its trials.
    """
    return request.config.stash[_SENDER_KEY].get_recorder_manager().create_fixture_recorder
