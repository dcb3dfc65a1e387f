import numpy as np
import pytest

from benchmarks import watching
from pytest_overfit.stats.cusum import CONTROL_LIMITS, run_cusum
from pytest_overfit.stats.forecast import MEAN_DECAY

RNG = np.random.default_rng(0)
IN_SAMPLE, NOISE = RNG.standard_normal((2, 2520)) / 100
UNIT_SHARPE_MEAN = 0.01 / 252**0.5


def run_monitor(returns, in_sample=IN_SAMPLE, interval=(1.5, 2.5)):
    return run_cusum(in_sample, returns, 2.0, interval, 252)


@pytest.mark.parametrize("world", ["fat tails (t, 3 degrees)", "overlapping 21 days", "monthly"])
@pytest.mark.slow
def test_false_alarms_are_rare_and_sharpe_drop_is_detected(world):
    later_sharpes = 2 * (1 - MEAN_DECAY), 0, -0.4
    as_forecast, ended, lower_by_two = watching.simulate_alarm_years(world, 2, later_sharpes, 80).T
    assert np.isfinite(as_forecast).mean() <= 0.075
    assert (np.median(lower_by_two) < 3.4, np.median(ended) < 5.5) == (True, True)


def test_control_limits_match_brownian_motion():
    assert list(watching.simulate_control_limits(paths=4000)) == pytest.approx(
        CONTROL_LIMITS, rel=0.1
    )


def test_appending_returns_preserves_earlier_results():
    returns = NOISE - UNIT_SHARPE_MEAN
    full = run_monitor(returns)
    assert run_monitor(returns[: full.alarm_index]).alarm_index is None
    truncated = run_monitor(returns[: full.alarm_index + 1])
    assert truncated.alarm_index == full.alarm_index
    assert truncated.statistic == pytest.approx(full.statistic[: full.alarm_index + 1])


def test_wider_forecast_interval_delays_alarm():
    assert (
        run_monitor(NOISE - UNIT_SHARPE_MEAN).alarm_index
        < run_monitor(NOISE - UNIT_SHARPE_MEAN, interval=(0.8, 3.2)).alarm_index
    )


def test_higher_k_eff_lowers_statistic_of_shrunk_forecast():
    in_sample = IN_SAMPLE - IN_SAMPLE.mean() + 2.3 * UNIT_SHARPE_MEAN
    single, selected = (
        run_cusum(in_sample, NOISE, 2.0, (1.5, 2.5), 252, k_eff) for k_eff in (1, 100)
    )
    assert selected.statistic.max() < 0.85 * single.statistic.max()
    assert selected.expected == pytest.approx(single.expected)


def test_crash_volatility_spike_and_deleveraging_raise_no_alarm():
    steady = NOISE - NOISE.mean()
    crash, spike = steady.copy(), steady.copy()
    crash[300], spike[300:360] = -0.7, 8 * steady[300:360] - 0.012
    for returns in (
        crash + 2 * UNIT_SHARPE_MEAN,
        spike + 2 * UNIT_SHARPE_MEAN,
        (steady + 2 * UNIT_SHARPE_MEAN) / 3,
    ):
        assert run_monitor(returns).alarm_index is None


def test_prediction_band_has_90_percent_coverage():
    rng, band = np.random.default_rng(1), run_monitor(NOISE[:756])
    sharpes = rng.normal(2, 0.5 / 1.645, 4000)
    totals = IN_SAMPLE.std() * (756 * sharpes / 252**0.5 + 756**0.5 * rng.standard_normal(4000))
    inside = np.abs(totals - band.expected[-1]) <= band.margin[-1]
    assert inside.mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("periods", [0, 1, 30])
def test_empty_or_flat_returns_have_no_sharpe_ratio(periods):
    result = run_monitor(np.zeros(periods))
    assert (result.alarm_index, result.sharpe, len(result.cumulative_return)) == (
        None,
        None,
        periods,
    )
