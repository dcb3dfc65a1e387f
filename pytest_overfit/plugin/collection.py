"""Collecting the tests that record trials or make claims, including deselected ones."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_overfit.plugin import Plugin
from pytest_overfit.plugin.messages import Message
from pytest_overfit.plugin.options import PluginOptions
from pytest_overfit.plugin.tracking import is_tracked

if TYPE_CHECKING:
    from pytest_overfit.plugin.inventory import Inventory


class DeselectionGuard(Plugin):
    """Prevents pytest-testmon from deselecting tests that record trials or make claims.

    testmon reruns a test only if it failed or its code changed. A verdict is not a test outcome,
    and also depends on the data, the policy and the other trials.
    """

    def __init__(self, selector: object) -> None:
        self._selector = selector
        self._deselected_ids: set[int] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_ignore_collect(
        self, collection_path: Path, config: pytest.Config
    ) -> Generator[None, bool | None, bool | None]:
        from pytest_overfit.project.source_index import may_use_plugin

        ignored = yield
        root, path = config.rootpath, collection_path
        is_source = path.suffix == ".py" and path.is_file() and path.is_relative_to(root)
        if not (ignored and is_source and may_use_plugin(root, str(path.relative_to(root)))):
            return ignored
        other_hooks = config.pluginmanager.subset_hook_caller(
            "pytest_ignore_collect", [self, self._selector]
        )
        return bool(other_hooks(collection_path=path, config=config)) or None

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        # Other plugins pass the items that they deselect; testmon passes placeholders.
        self._deselected_ids.update(map(id, items))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        original_items = list(items)
        yield
        handled_ids = self._deselected_ids | set(map(id, items))
        items += [
            item for item in original_items if id(item) not in handled_ids and is_tracked(item)
        ]


class CollectionTracker(Plugin):
    def __init__(self, options: PluginOptions) -> None:
        self._options = options
        self._nodes: list[Any] = []
        self._expanded: set[pytest.Collector] = set()
        self._inventory: Inventory | None = None

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if selector := session.config.pluginmanager.get_plugin("TestmonSelect"):
            session.config.pluginmanager.register(DeselectionGuard(selector), "overfit-testmon")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        # Selection by node id or --lf drops tests without calling pytest_deselected.
        result = yield
        self._expanded.add(collector)
        if result:
            self._nodes += result if isinstance(result, list) else [result]
        return result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        # unittest classes create their items without calling pytest_pycollect_makeitem.
        if isinstance(collector, pytest.Class) and collector not in self._expanded:
            self._expanded.add(collector)
            self._nodes += report.result
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._options.mode == "record" or any(map(is_tracked, session.items)):
            for node in self._nodes:  # The list grows as classes are expanded.
                if isinstance(node, pytest.Class) and node not in self._expanded:
                    self._expanded.add(node)
                    with suppress(Exception, pytest.skip.Exception):
                        self._nodes += list(node.collect())
            nodes = (*self._nodes, *session.items)
            for item in {n.nodeid: n for n in nodes if isinstance(n, pytest.Item)}.values():
                self.register_item(item)
            modules = [node for node in self._expanded if isinstance(node, pytest.Module)]
            self.get_inventory().finish_collection(session, modules)
        self._nodes.clear()

    def tracks_item(self, item: pytest.Item) -> bool:
        return self._inventory is not None and item in self._inventory

    def register_item(self, item: pytest.Item, *, recorded: bool = False) -> None:
        if recorded or self.tracks_item(item) or is_tracked(item):
            self.get_inventory().register_item(item)

    def drain_messages(self) -> Message:
        if self._inventory is None:
            return {}
        message, self._inventory.message = self._inventory.message, {}
        return message

    def get_inventory(self) -> Inventory:
        if self._inventory is None:
            from pytest_overfit.plugin.inventory import Inventory

            self._inventory = Inventory(self._options)
        return self._inventory
