"""Calling custom checks, rules and verdict hooks."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from pytest_overfit import gate
from pytest_overfit.inputs import importers
from pytest_overfit.policy.registry import PolicyCheck
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.plugins import PluginManager

if TYPE_CHECKING:  # An xdist worker lists the plugins, and never needs the statistics.
    from pytest_overfit.gate.checks import LedgerClaimContext
    from pytest_overfit.gate.verdict import Check, Rule, Verdict

GATING_HOOKS = ("pytest_overfit_checks", "pytest_overfit_rules", "pytest_overfit_policy_checks")


def load_policy_checks(plugins: Iterable[object]) -> list[PolicyCheck]:
    """Return the checks declared by `plugins` and by the installed plugins."""
    hook = PluginManager([gate], plugins).hook
    try:
        checks = [check for result in hook.pytest_overfit_policy_checks() for check in result]
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise OverfitError(f"a pytest_overfit_policy_checks hook failed: {cause}") from None
    if invalid := [check for check in checks if not isinstance(check, PolicyCheck)]:
        raise OverfitError(
            f"a declared check is a Threshold or a Requirement, and got {invalid[0]!r:.60}"
        )
    return checks


def list_gating_plugins(plugins: Iterable[object], root: Path) -> list[str]:
    """Return the names of plugins with gating hooks, identical in pytest, workers and the CLI."""
    gating = [p for p in plugins if any(hasattr(p, hook) for hook in GATING_HOOKS)]
    return sorted({_get_plugin_name(plugin, root) for plugin in gating})


def _get_plugin_name(plugin: object, root: Path) -> str:
    if not isinstance(plugin, ModuleType):
        return type(plugin).__qualname__
    path = Path(plugin.__file__ or "").resolve()
    if path.is_relative_to(root.resolve()) and "site-packages" not in path.parts:
        return path.relative_to(root.resolve()).as_posix()
    return plugin.__name__


class Hooks:
    def __init__(
        self, plugins: Iterable[object], root: Path, built_in_rules: object, *, notify: bool = True
    ) -> None:
        self._notify = notify
        self._manager = PluginManager([gate, importers], plugins)
        self._manager.require_known_hooks()
        self.gating_plugins = list_gating_plugins(self._manager.get_plugins(), root)
        self._manager.register(built_in_rules)

    def collect_checks(self, claim: LedgerClaimContext) -> list[Check]:
        if unknown := self._check_names - claim.context.policy.keys.keys():
            raise OverfitError(
                f"the check {min(unknown)} was declared after the policy was read. Move it to the "
                "conftest.py in the rootdir"
            )
        results = self._manager.hook.pytest_overfit_checks(claim=claim)
        return [check for result in results for check in result]

    @cached_property
    def rules(self) -> list[Rule]:
        rules = [rule for result in self._manager.hook.pytest_overfit_rules() for rule in result]
        labels = [label for rule in rules for label in (rule.code, rule.name)]
        if duplicates := {label for label in labels if labels.count(label) > 1}:
            raise OverfitError(f"two lint rules are called {min(duplicates)}")
        return rules

    @cached_property
    def _check_names(self) -> set[str]:
        return {check.name for check in load_policy_checks(self._manager.get_plugins())}

    def publish_verdict(self, verdict: Verdict) -> None:
        if self._notify:
            self._manager.hook.pytest_overfit_verdict(verdict=verdict)
