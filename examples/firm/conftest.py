"""The firm's own check and lint rule, a use for verdicts, and the data that both teams share."""

import pandas as pd
import pytest
from arch.data import frenchdata

from pytest_overfit import Rule, Threshold


def pytest_overfit_policy_checks():
    yield Threshold("max_loss", lambda claim: -claim.returns.min(), label="worst loss")


def undated(claim):
    if claim.dates is None:
        yield "the claimed trial has no dates"


def pytest_overfit_rules():
    yield Rule("FIRM1", "undated", undated, fix="Record a dated series.", severity="error")


def pytest_overfit_verdict(verdict):
    print(f"\nfor the audit trail: {verdict.id} {verdict.status}")


def pytest_addoption(parser):
    parser.addoption("--as-of", default="2018", help="use the data up to the end of this year")


@pytest.fixture(scope="session")
def factors(request):
    data = frenchdata.load() / 100
    months = pd.period_range("1926-07", periods=len(data), freq="M")
    return data.set_axis(months)[: request.config.getoption("as_of")]


@pytest.fixture
def prices(factors):
    return (1 + factors[["Mkt-RF", "SMB", "HML"]]).cumprod()
