"""Evaluation of claims against a policy, and its hooks. Every pytest run imports this module."""

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from collections.abc import Iterable

    from pytest_overfit.gate.checks import LedgerClaimContext
    from pytest_overfit.gate.verdict import Check, Rule, Verdict
    from pytest_overfit.policy.registry import PolicyCheck

hookspec = pluggy.HookspecMarker("pytest")


@hookspec
def pytest_overfit_checks(claim: LedgerClaimContext) -> Iterable[Check] | None:
    """Return or yield checks of `claim`. A failed check blocks the claim unless it is waived."""


@hookspec
def pytest_overfit_policy_checks() -> Iterable[PolicyCheck] | None:
    """Return or yield checks that the policy can set, lock and waive like the built-in ones."""


@hookspec
def pytest_overfit_rules() -> Iterable[Rule] | None:
    """Return or yield lint rules."""


@hookspec
def pytest_overfit_verdict(verdict: Verdict) -> None:
    """Receive each claim's final verdict."""
