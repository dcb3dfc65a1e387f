"""Helpers shared by every layer. Every pytest run imports this module."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any


def import_export(package: str, modules_by_name: Mapping[str, str], name: str) -> Any:
    """Return `name` from its module in `package`, for that package's `__getattr__`."""
    if name not in modules_by_name:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(import_module(f"{package}.{modules_by_name[name]}"), name)
