"""Simulated searches in which no trial has skill: (periods, trials) returns of mean zero."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.random import Generator
from scipy.signal import fftconvolve, lfilter

Scenario = Callable[[Generator], np.ndarray]

DAY_COUNT = 1260
BURN_IN_PERIODS = 400


def draw_noise(
    rng: Generator, periods: int = DAY_COUNT, trials: int = 60, rho: float = 0.2
) -> np.ndarray:
    shocks = rng.standard_normal((periods, trials + 1))
    return rho**0.5 * shocks[:, :1] + (1 - rho) ** 0.5 * shocks[:, 1:]


def draw_ar1(rng, phi, periods=DAY_COUNT, trials=60, rho=0.2):
    shocks = draw_noise(rng, periods + BURN_IN_PERIODS, trials, rho)
    return lfilter([(1 - phi**2) ** 0.5], [1, -phi], shocks, axis=0)[BURN_IN_PERIODS:]


def smooth_returns(shocks, weights):
    return lfilter(weights, [1], shocks, axis=0)[len(weights) :]


def draw_drift(rng, phi, share, trials=60, rho=0.2):
    """Noise plus a slow drift that carries `share` of the variance."""
    drift = draw_ar1(rng, phi, trials=trials)
    return (1 - share) ** 0.5 * draw_noise(rng, trials=trials, rho=rho) + share**0.5 * drift


def compute_arfima_weights(d):
    """ARFIMA(0, d, 0): autocorrelations that fall as a power of the lag."""
    lags = np.arange(1, 2000)
    return np.cumprod(np.append(1, (lags - 1 + d) / lags))


def draw_arfima(rng, d, trials=40, periods=1000, rho=0.2):
    weights = compute_arfima_weights(d)[:, None]
    return fftconvolve(
        draw_noise(rng, periods + len(weights) - 1, trials, rho), weights, "valid", axes=0
    )


def draw_multiscale_drift(rng):
    drifts = {0.5: 0.5, 0.9: 0.25, 0.98: 0.12}
    return draw_noise(rng) + sum(size * draw_ar1(rng, phi) for phi, size in drifts.items())


def draw_crashes(rng, periods=DAY_COUNT, trials=60, rate=0.008):
    """Steady premium, rare large losses."""
    hit = rng.random((periods, trials)) < rate
    return 0.25 * rng.standard_normal(hit.shape) + 4 * (rate - hit)


def draw_sparse_trades(rng, share, trials=60, columns=None):
    trades = rng.random((DAY_COUNT, columns or trials)) < share
    return draw_noise(rng, trials=trials, rho=0) * trades


def draw_volatility_regimes(rng):
    is_volatile = np.cumsum(rng.random(DAY_COUNT) < 1 / 90) % 3 == 1
    return draw_noise(rng) * np.where(is_volatile, 4.0, 1.0)[:, None]


def draw_volatility(rng, periods, trials):
    return np.exp(0.5 * draw_ar1(rng, 0.97, periods, trials, rho=0.5))


def draw_lognormal(rng, sign):
    return sign * (np.exp(0.7 * draw_noise(rng, 500, rho=0)) - np.exp(0.7**2 / 2))


def draw_ragged(rng):
    returns = draw_noise(rng, rho=0.4)
    first = rng.integers(0, DAY_COUNT - 250, returns.shape[1])
    last = first + rng.integers(250, DAY_COUNT, returns.shape[1])
    day = np.arange(DAY_COUNT)[:, None]
    return np.where((day >= first) & (day < last), returns, np.nan)


def draw_mixture(rng, first):
    kinds = [
        draw_noise(rng, trials=15),
        smooth_returns(draw_noise(rng, DAY_COUNT + 10, 15), np.ones(10)),
        draw_crashes(rng, trials=15),
        draw_sparse_trades(rng, 0.04, trials=15),
    ]
    return np.hstack(kinds[first:] + kinds[:first])


def backtest_crossovers(market, pairs):
    """Long or short by a moving-average crossover known the day before."""
    warm_up = max(slow for _, slow in pairs)
    total = np.concatenate([[0], np.cumsum(np.cumsum(market))])
    days = np.arange(warm_up, len(market))
    average = {n: (total[days] - total[days - n]) / n for pair in pairs for n in pair}
    positions = np.array([np.sign(average[fast] - average[slow]) for fast, slow in pairs])
    return (positions * market[days]).T


@cache
def load_sp500_returns():
    from arch.data import sp500

    returns = np.diff(np.log(sp500.load()["Adj Close"].to_numpy()))
    return (returns - returns.mean()) / returns.std()


def draw_sp500_crossovers(rng, keep_volatility):
    """Crossovers on S&P 500 days, shuffled or in their real order with random signs."""
    real, length = load_sp500_returns(), DAY_COUNT + 200
    if keep_volatility:
        start = rng.integers(len(real) - length)
        market = real[start : start + length] * rng.choice([-1, 1], length)
    else:
        market = rng.choice(real, length)
    pairs = [(fast, slow) for fast in range(3, 33, 5) for slow in range(38, 201, 18)]
    return backtest_crossovers(market, pairs)


NULL_SCENARIOS: dict[str, Scenario] = {
    "one trial": lambda rng: draw_noise(rng, trials=1),
    "independent": lambda rng: draw_noise(rng, rho=0),
    "correlation 0.8": lambda rng: draw_noise(rng, rho=0.8),
    "three years monthly": lambda rng: draw_noise(rng, 36, 200, rho=0.1),
    "ragged histories": draw_ragged,
    "volatility regimes": draw_volatility_regimes,
    "Student tails": lambda rng: rng.standard_t(3.5, (DAY_COUNT, 60)),
    "left skew": lambda rng: draw_lognormal(rng, -1),
    "right skew": lambda rng: draw_lognormal(rng, 1),
    "rare crashes": draw_crashes,
    "rare crashes, one trial": lambda rng: draw_crashes(rng, trials=1),
    "smoothed crashes": lambda rng: smooth_returns(draw_crashes(rng, rate=0.02), [0.5, 0.3, 0.2]),
    "rare trades": lambda rng: draw_sparse_trades(rng, 0.02),
    "shared event days": lambda rng: draw_sparse_trades(rng, 0.03, columns=1),
    "AR(1) 0.1": lambda rng: draw_ar1(rng, 0.1),
    "AR(1) 0.6": lambda rng: draw_ar1(rng, 0.6),
    "AR(1) 0.6, one trial": lambda rng: draw_ar1(rng, 0.6, trials=1),
    "AR(1) -0.4": lambda rng: draw_ar1(rng, -0.4),
    "bid-ask bounce": lambda rng: smooth_returns(draw_noise(rng), [1, -0.6]),
    "smoothed marks": lambda rng: smooth_returns(draw_noise(rng), [0.4, 0.3, 0.2, 0.1]),
    "smoothed monthly marks": lambda rng: smooth_returns(draw_noise(rng, 123), [0.6, 0.3, 0.1]),
    "21-day overlap": lambda rng: smooth_returns(draw_noise(rng, DAY_COUNT + 21), np.ones(21)),
    "21-day overlap, one trial": lambda rng: smooth_returns(
        draw_noise(rng, DAY_COUNT + 21, 1), np.ones(21)
    ),
    "drift, 10-day memory": lambda rng: draw_drift(rng, 0.9, 0.05),
    "drift, 20-day memory": lambda rng: draw_drift(rng, 0.95, 0.03),
    "drift, 20-day memory, one trial": lambda rng: draw_drift(rng, 0.95, 0.03, trials=1),
    "mixed, skill in plain": lambda rng: draw_mixture(rng, 0),
    "mixed, skill in overlapping": lambda rng: draw_mixture(rng, 1),
    "shuffled S&P 500": lambda rng: draw_sp500_crossovers(rng, keep_volatility=False),
    "sign-flipped S&P 500": lambda rng: draw_sp500_crossovers(rng, keep_volatility=True),
    "faint drift, 20-day memory": lambda rng: draw_drift(rng, 0.95, 0.01, trials=100),
    "five years monthly, crashes": lambda rng: draw_crashes(rng, 60, rate=0.08),
    "five years monthly, Student tails": lambda rng: rng.standard_t(3, (60, 100)),
    "three years monthly, AR(1) 0.3": lambda rng: draw_ar1(rng, 0.3, 36),
    "63-day overlap": lambda rng: smooth_returns(draw_noise(rng, DAY_COUNT + 63), np.ones(63)),
    "drift, 50-day memory": lambda rng: draw_drift(rng, 0.98, 0.02),
    "own drift, shared noise": lambda rng: draw_drift(rng, 0.95, 0.03, rho=0.9),
    "AR(1) 0.15, one year": lambda rng: draw_ar1(rng, 0.15, 250),
    "AR(1) 0.1, 300 trials": lambda rng: draw_ar1(rng, 0.1, 756, 300),
    "own volatility, AR(1) 0.15": lambda rng: (
        draw_ar1(rng, 0.15, 750, 120) * draw_volatility(rng, 750, 120)
    ),
    "strong drift, 3-day memory": lambda rng: draw_drift(rng, 0.7, 0.2),
    "three time scales": draw_multiscale_drift,
    "long memory, d 0.05": lambda rng: draw_arfima(rng, 0.05),
    "long memory, d 0.1": lambda rng: draw_arfima(rng, 0.1),
    "long memory, d 0.2": lambda rng: draw_arfima(rng, 0.2),
    "long memory, d 0.3": lambda rng: draw_arfima(rng, 0.3),
    "long memory, d 0.2, one trial": lambda rng: draw_arfima(rng, 0.2, trials=1),
    "long memory, d 0.15, one year": lambda rng: draw_arfima(rng, 0.15, periods=250),
    "long memory, d 0.3, 15 years monthly": lambda rng: draw_arfima(rng, 0.3, periods=180),
    "long memory under noise": lambda rng: draw_noise(rng, 1000, 40) + 0.35 * draw_arfima(rng, 0.3),
}
