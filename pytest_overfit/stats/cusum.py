"""Sequential test of out-of-sample returns against the Sharpe ratio forecast at approval."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from pytest_overfit.stats.arrays import FloatArray
from pytest_overfit.stats.forecast import COVERAGE_Z, DECAY_VARIATION
from pytest_overfit.stats.profile import FLAT_RTOL, Panel, standardise_panel

# The statistic grows only while the annual Sharpe ratio is this far below the forecast, which is
# optimal for detecting a drop of twice this size.
CUSUM_SLACK = 1.0
# For each forecast standard error, the limit that a Brownian motion exceeds with probability 6% in
# ten years. The volatility and dependence corrections reduce that to below 5%.
# `benchmarks.watching` derives the limits and measures the false alarm rate.
FORECAST_ERRORS = (0.0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 2.0, 10.0)
CONTROL_LIMITS = (2.83, 2.86, 2.94, 3.1, 3.51, 4.21, 5.71, 7.77, 22.0, 146.0)
# Siegmund's correction, in per-period standard deviations: the amount by which a continuous path
# overshoots its discrete samples, in each direction.
OVERSHOOT = 0.583
# Half-lives of the volatility estimates: (years, minimum periods).
SLOW_HALF_LIFE, FAST_HALF_LIFE = (1.0, 36), (1 / 12, 8)
# The fast volatility estimate applies once it exceeds this multiple of the slow one.
SPIKE_RATIO = 1.2
# One period's loss is clipped here: a larger one indicates a fat tail, not a lower mean.
MAX_LOSS_SD = 8.0


@dataclass(frozen=True, eq=False)
class CusumResult:
    """Arrays have one value per out-of-sample period. Sharpe ratios are annual."""

    alarm_index: int | None
    """The first period at which `statistic` exceeds 1. Appending returns never changes it."""
    sharpe: float | None
    """None if the out-of-sample returns are too few or constant."""
    statistic: FloatArray
    """The CUSUM divided by its control limit."""
    cumulative_return: FloatArray
    expected: FloatArray
    """The cumulative return that the forecast implies."""
    margin: FloatArray
    """The half-width of the pointwise COVERAGE interval around `expected`."""


def run_cusum(
    in_sample: FloatArray,
    returns: FloatArray,
    forecast: float,
    interval: tuple[float, float],
    periods_per_year: float,
    k_eff: float = 1.0,
    decay: float = 0.0,
) -> CusumResult:
    """Run Page's CUSUM on the shortfall of excess `returns` from the annual Sharpe `forecast`.

    With n periods a year, S[t] = max(0, S[t-1] + (f u[t] / sqrt(n) - x[t]) / sqrt(L n) / v[t]
    - CUSUM_SLACK / n). f is `forecast` and L the long-run variance ratio of `in_sample`. The slow
    volatility u tracks changes of leverage. v is u, but follows the fast volatility in a spike, so
    that spikes raise no alarm. The control limit allows for the estimation error in `interval`:
    at most 5% of claims that lose no more than the forecast's `decay` raise an alarm in ten years.

    Conditional on passing a gate, the forecast is still biased upwards by about its shrinkage. For
    the best of `k_eff` trials, f is therefore lowered by that again, up to one standard error.
    """
    in_sample, returns = np.asarray(in_sample, float), np.asarray(returns, float)
    profile = standardise_panel(Panel(1, len(in_sample), lambda _: np.array([in_sample]))).profile
    sd, dependence = float(profile.sd[0]), float(np.sqrt(max(profile.long_run_ratio[0], 1)))
    root_year, spread = np.sqrt(periods_per_year), (interval[1] - interval[0]) / 2 / COVERAGE_Z
    error = np.sqrt(max(spread**2 - (DECAY_VARIATION * decay) ** 2, 0))

    shrinkage = np.clip(in_sample.mean() / sd * root_year - decay - forecast, 0, error)
    target = forecast - shrinkage * (1 - 1 / k_eff)

    squares = np.square(returns - forecast * sd / root_year)
    slow, fast = (
        _track_volatility(squares, sd, max(years * periods_per_year, min_periods))
        for years, min_periods in (SLOW_HALF_LIFE, FAST_HALF_LIFE)
    )
    shortfalls = (target * slow / root_year - returns) / np.maximum(slow, fast / SPIKE_RATIO)
    shortfalls = np.minimum(shortfalls, MAX_LOSS_SD)
    path = np.cumsum(shortfalls / (dependence * root_year) - CUSUM_SLACK / periods_per_year)
    limit = np.interp(error / dependence, FORECAST_ERRORS, CONTROL_LIMITS)
    limit -= 2 * OVERSHOOT / max(root_year * dependence, 1)
    statistic = (path - np.minimum.accumulate(np.minimum(path, 0))) / limit

    periods = np.arange(1, len(returns) + 1)
    scale = returns.std(ddof=1) if len(returns) > 1 else 0.0
    return CusumResult(
        alarm_index=int(np.argmax(statistic > 1)) if (statistic > 1).any() else None,
        sharpe=float(returns.mean() / scale * root_year) if scale > FLAT_RTOL * sd else None,
        statistic=statistic,
        cumulative_return=np.cumsum(returns),
        expected=forecast * sd / root_year * periods,
        margin=COVERAGE_Z
        * sd
        * np.hypot(dependence * np.sqrt(periods), spread * periods / root_year),
    )


def _track_volatility(squares: FloatArray, initial_sd: float, half_life: float) -> FloatArray:
    """Return, for each period, the root of the exponentially weighted mean of earlier `squares`."""
    decay = 0.5 ** (1 / half_life)
    ewma = accumulate(squares, lambda v, x: decay * v + (1 - decay) * x, initial=initial_sd**2)
    return np.sqrt(np.maximum(list(ewma)[:-1], (FLAT_RTOL * initial_sd) ** 2))
