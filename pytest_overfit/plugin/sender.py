"""Sends messages from the process that runs the tests to the controller."""

import threading
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING

import pytest

from pytest_overfit.plugin import Plugin
from pytest_overfit.plugin.collection import CollectionTracker
from pytest_overfit.plugin.messages import Message
from pytest_overfit.plugin.options import PluginOptions
from pytest_overfit.plugin.tracking import FixtureTracker

if TYPE_CHECKING:
    from pytest_overfit.plugin.recorders import RecorderManager


class MessageSender(Plugin):
    """Passes messages to `deliver`, which any thread may call. Trials are never held back."""

    def __init__(
        self,
        options: PluginOptions,
        collection: CollectionTracker,
        tracker: FixtureTracker,
        deliver: Callable[[Message], None],
    ) -> None:
        self._options, self._deliver_message = options, deliver
        self._collection, self.tracker = collection, tracker
        self._has_sent = False
        self._manager: RecorderManager | None = None

    def get_recorder_manager(self) -> RecorderManager:
        if self._manager is None:
            from pytest_overfit.plugin.recorders import RecorderManager

            self._manager = RecorderManager(
                self._options, self._collection, self.tracker, self._send_message
            )
        return self._manager

    def flush_messages(self, *, last: bool = False) -> None:
        if message := self._build_message(last):
            self._deliver_message(message)

    def _send_message(self, message: Message) -> None:
        if threading.current_thread() is threading.main_thread():
            self.flush_messages()  # The controller needs a test's family to store its trials.
        self._has_sent = True
        self._deliver_message(message)

    def pytest_collection_finish(self) -> None:
        self.flush_messages()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when != "teardown":
            self._collection.register_item(item)
        if self._manager or self._collection.tracks_item(item):
            self.get_recorder_manager().finish_phase(item, call, report)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        if self._manager and isinstance(report, pytest.SubtestReport):
            self._manager.finish_subtest(report)
        self.flush_messages()
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        if self._options.is_worker:
            self.flush_messages(last=True)

    def _build_message(self, last: bool) -> Message:
        message = self._collection.drain_messages()
        if self._manager:
            message |= self._manager.drain_messages(last=last)
        self._has_sent |= bool(message)
        if last and self._has_sent:
            from pytest_overfit.gate.hooks import list_gating_plugins
            from pytest_overfit.project.source_index import hash_loaded_sources

            root, plugins = self._options.root, self._options.config.pluginmanager.get_plugins()
            message["sources"] = hash_loaded_sources(root)
            message["plugins"] = list_gating_plugins(plugins, root)
            self._has_sent = False
        return message
