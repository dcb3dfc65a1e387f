"""Deposits are excluded from returns, and the options that errors suggest are valid."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pytest_overfit import OverfitError
from pytest_overfit.inputs.conversion import to_trials

pytestmark = pytest.mark.filterwarnings("ignore::pytest_overfit.ReadingWarning")

RNG = np.random.default_rng(3)
DAYS = pd.bdate_range("2019", periods=1260, name="date")
RETURNS = RNG.normal(0, 0.01, 1260)
ROWS = np.arange(1260)
MONTHLY_FLOWS = 500.0 * (np.diff(DAYS.month, prepend=1) != 0)


def make_equity(flows, start=1000.0, returns=RETURNS):
    levels = [start]
    for growth, flow in zip(1 + returns[1:], flows[1:], strict=True):
        levels.append(levels[-1] * growth + flow)
    return pd.Series(levels, DAYS[: len(levels)], name="equity")


@pytest.mark.parametrize(
    "equity",
    [
        make_equity(MONTHLY_FLOWS),
        make_equity(MONTHLY_FLOWS / 2, 10_000),
        make_equity(50.0 * (DAYS.day_of_week == 4), 2000),
        make_equity(200.0 * (ROWS % 21 == 3)).reset_index(drop=True),
        make_equity(np.full(1260, 10.0), 200),
        make_equity(RNG.uniform(500, 3000, 1260) * (RNG.uniform(size=1260) < 0.015)),
        make_equity(np.full(120, 500.0), 500, 4 * RETURNS[:120]).reset_index(drop=True),
    ],
    ids=["monthly", "small", "weekly", "undated", "daily", "irregular", "monthly rows"],
)
def test_equity_with_undeclared_deposits_is_rejected(equity):
    with pytest.raises(OverfitError, match="rise by deposits"):
        to_trials(equity, equity=True)


def test_equity_without_deposits_is_accepted():
    heavy_tailed = RNG.standard_t(3, (1260, 100)) / 200 + np.linspace(-0.001, 0.003, 100)
    turn_of_month = (RETURNS + 0.01) * (MONTHLY_FLOWS > 0)
    fixed_stake = 10 + np.cumsum(RNG.normal(0.03, 0.1, 1260))
    payoffs = np.where(RNG.uniform(size=(1260, 50)) < 0.3, RNG.exponential(0.04, (1260, 50)), -0.01)
    trades = payoffs * (RNG.uniform(size=payoffs.shape) < 0.1)
    curves = np.cumprod(1 + np.column_stack([heavy_tailed, turn_of_month, trades]), axis=0)
    assert len(to_trials(pd.DataFrame(curves, DAYS).assign(x=fixed_stake), equity=True)) == 152
    seasonal = RNG.normal(0, 0.03, 600) + 0.05 * (np.arange(600) % 12 == 0)
    assert len(to_trials(np.cumprod(1 + seasonal), equity=True)) == 1


WITHDRAWALS = 300.0 * (ROWS % 100 == 50)

RANDOM_FLOWS = RNG.uniform(100, 900, 1260) * (RNG.uniform(size=1260) < 0.02)
BASE_EQUITY = make_equity(0 * MONTHLY_FLOWS).to_numpy()


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("flows", "columns"),
    [
        (MONTHLY_FLOWS, {"deposit": MONTHLY_FLOWS}),
        (MONTHLY_FLOWS, {"contribution": np.where(MONTHLY_FLOWS > 0, MONTHLY_FLOWS, np.nan)}),
        (MONTHLY_FLOWS, {"cash_flow": -MONTHLY_FLOWS}),
        (
            MONTHLY_FLOWS,
            {"total_invested": 1000 + MONTHLY_FLOWS.cumsum(), "deposit": MONTHLY_FLOWS},
        ),
        (MONTHLY_FLOWS, {"eingezahlt": 1000 + MONTHLY_FLOWS.cumsum()}),
        (MONTHLY_FLOWS - WITHDRAWALS, {"deposits": MONTHLY_FLOWS, "withdrawals": WITHDRAWALS}),
        (
            MONTHLY_FLOWS - WITHDRAWALS,
            {"net_deposits": 1000 + (MONTHLY_FLOWS - WITHDRAWALS).cumsum()},
        ),
        (np.full(1260, 10.0), {"contribution": np.full(1260, 10.0)}),
        (0 * MONTHLY_FLOWS, {"invested": np.full(1260, 1000.0)}),
        (
            0 * MONTHLY_FLOWS,
            {"invested": make_equity(0 * MONTHLY_FLOWS).to_numpy() * (ROWS % 40 < 25)},
        ),
        (RANDOM_FLOWS, {"top_up": RANDOM_FLOWS, "cash": ROWS % 7}),
        (RANDOM_FLOWS, {"cash_added": RANDOM_FLOWS}),
        (RANDOM_FLOWS - WITHDRAWALS / 9, {"transfers": RANDOM_FLOWS - WITHDRAWALS / 9}),
        (RANDOM_FLOWS + MONTHLY_FLOWS, {"deposits": MONTHLY_FLOWS, "gifts": RANDOM_FLOWS}),
        # These correlate with equity but are not deposits.
        (0 * MONTHLY_FLOWS, {"record": np.maximum.accumulate(BASE_EQUITY), "shares": ROWS % 7}),
        (0 * MONTHLY_FLOWS, {"move": np.diff(BASE_EQUITY, prepend=1000), "shares": ROWS % 7}),
    ],
)
def test_cash_flow_columns_are_subtracted(read_file, flows, columns, step):
    [trial] = read_file(
        make_equity(flows).to_frame().assign(**columns)[::step].to_csv(), equity=True
    )
    assert_allclose(trial.series.values, RETURNS[1:], atol=1e-12)


def test_returns_flags_and_constants_are_not_deposits(read_file):
    returns = RETURNS + 0.001
    for start in (1, 30):
        equity = make_equity(0 * MONTHLY_FLOWS, start, returns)
        extra_columns = {
            "strategy": returns,
            "signal": 1 * (returns > 0.015),
            "x": equity.diff().mean(),
        }
        [trial] = read_file(equity.to_frame().assign(**extra_columns).to_csv(), equity=True)
        assert_allclose(trial.series.values, returns[1:], atol=1e-12)


EQUITY = np.cumprod(1 + RETURNS)


@pytest.mark.parametrize(
    "columns",
    [
        {"a": 1 + RETURNS},
        {"a": RETURNS.cumsum() - RETURNS.cumsum().mean()},
        {"a": EQUITY, "b": RETURNS[::-1]},
        {"a": EQUITY, "b": 1 + RETURNS},
        {"a": EQUITY, "b": EQUITY - EQUITY.mean()},
    ],
)
def test_error_does_not_suggest_an_option_that_also_fails(read_file, columns):
    content = pd.DataFrame(columns, DAYS).to_csv()
    with pytest.raises(OverfitError) as returns_error:
        read_file(content)
    with pytest.raises(OverfitError) as equity_error:
        read_file(content, equity=True)
    assert "--equity" not in str(returns_error.value)
    assert "pass them as such" not in str(equity_error.value)
