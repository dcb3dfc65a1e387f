import numpy as np
import pandas as pd
import pytest

from pytest_overfit.analysis.assessment import TrackRecord
from pytest_overfit.trials.model import Series

DATES = pd.bdate_range("2015-01-01", periods=400).as_unit("ns")


def build_record(values, **options):
    return TrackRecord(Series(values, DATES.asi8[: len(values)]), 252, **options)


def compute_sharpe(values):
    return values.mean() / values.std(ddof=1) * 252**0.5


@pytest.mark.parametrize("seed", range(5))
def test_max_drawdown_matches_brute_force(seed):
    returns = np.random.default_rng(seed).normal(0, 0.02, 80)
    growth, first, last = min(
        (np.prod(1 + returns[i : j + 1]), i, j) for i in range(80) for j in range(i, 80)
    )
    drawdown = build_record(returns).find_max_drawdown()
    assert drawdown.depth == pytest.approx(1 - growth)
    assert (drawdown.first, drawdown.last) == (str(DATES[first].date()), str(DATES[last].date()))


def test_currency_drawdown_is_summed_and_undated_periods_are_numbered():
    drawdown = TrackRecord(
        Series(np.array([np.nan, 50, -30, 10, -40, 90])), 252
    ).find_max_drawdown()
    assert drawdown == (60, False, "period 3", "period 5")
    assert build_record(np.full(20, 0.01)).find_max_drawdown() is None


def test_total_loss_ends_the_drawdown():
    returns = np.tile([0.01, -0.02], 200)
    returns[9] = -1
    assert build_record(returns).find_max_drawdown() == (1, True, "2015-01-02", "2015-01-14")


def test_subperiods_partition_the_series_net_of_risk_free_rate():
    returns = np.random.default_rng(0).normal(0, 0.01, 400)
    expected = [compute_sharpe(part - 0.05 / 252) for part in np.split(returns, 4)]
    assert [
        part.sharpe for part in build_record(returns, rate=0.05).split_subperiods()
    ] == pytest.approx(expected)
    assert build_record(returns[:23]).split_subperiods() == []
    assert build_record(np.append(np.zeros(12), returns[:12])).split_subperiods()[0].sharpe is None


def test_sharpe_break_matches_brute_force():
    returns = np.random.default_rng(0).normal(0, 0.01, 400) + 0.004 * (np.arange(400) < 150)
    z, split = max(
        (
            (compute_sharpe(returns[:n]) - compute_sharpe(returns[n:]))
            / (252 / n + 252 / (400 - n)) ** 0.5,
            n,
        )
        for n in range(60, 341)
    )
    sharpe_break = build_record(returns).find_sharpe_break()
    assert (sharpe_break.z, sharpe_break.after.first) == (
        pytest.approx(z, rel=0.01),
        str(DATES[split].date()),
    )
