"""The built-in rules. Importing their modules registers them."""

import pkgutil
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from pytest_overfit.gate.hooks import Hooks
from pytest_overfit.gate.verdict import Rule
from pytest_overfit.lint.project import BUILT_IN_RULES


def pytest_overfit_rules() -> list[Rule]:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return [BUILT_IN_RULES[code] for code in sorted(BUILT_IN_RULES)]


def load_hooks(plugins: Iterable[object], root: Path, *, notify: bool = True) -> Hooks:
    """Load the built-in rules, and the hooks of `plugins` and of installed plugins."""
    return Hooks(plugins, root, sys.modules[__name__], notify=notify)
