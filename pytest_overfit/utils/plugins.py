"""Hook discovery in explicit and installed plugins."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.metadata import EntryPoints, entry_points
from types import ModuleType
from typing import cast

import pluggy

from pytest_overfit.utils.errors import OverfitError

ENTRY_POINT_GROUP = "pytest_overfit"


class PluginManager(pluggy.PluginManager):
    def __init__(self, hookspecs: Iterable[ModuleType], plugins: Iterable[object]) -> None:
        super().__init__("pytest")
        for module in hookspecs:
            self.add_hookspecs(module)
        with _translate_plugin_errors():
            for entry_point in _list_entry_points(*sys.path):
                if not self.has_plugin(entry_point.name):
                    self.register(entry_point.load(), name=entry_point.name)
            for plugin in plugins:
                if not self.is_registered(plugin):
                    self.register(plugin, name=str(id(plugin)))

    def require_known_hooks(self) -> None:
        """Raise OverfitError for a misspelt hook, which would never be called."""
        with _translate_plugin_errors():
            self.check_pending()

    def parse_hookimpl_opts(self, plugin: object, name: str) -> pluggy.HookimplOpts | None:
        """Recognise a hook by its name prefix alone, as pytest does."""
        if not name.startswith("pytest_overfit_"):
            return None
        return super().parse_hookimpl_opts(plugin, name) or cast("pluggy.HookimplOpts", {})


@lru_cache(1)
def _list_entry_points(*_search_path: str) -> EntryPoints:
    """Cached for one `sys.path`, because each call reads every installed distribution."""
    return entry_points(group=ENTRY_POINT_GROUP)


@contextmanager
def _translate_plugin_errors() -> Iterator[None]:
    try:
        yield
    except pluggy.PluginValidationError as error:
        raise OverfitError(str(error)) from None
