"""Worlds that played no part in choosing the method's constants. Do not tune on them."""

from functools import cache

import numpy as np
from scipy.linalg import toeplitz
from scipy.signal import lfilter

from benchmarks.worlds import (
    BURN_IN_PERIODS,
    Scenario,
    draw_ar1,
    draw_crashes,
    draw_noise,
    smooth_returns,
)


def draw_weak_ma(rng, trials):
    """Each shock returns at 1.5% of its size on each of the next 25 days."""
    return smooth_returns(draw_noise(rng, 1526, trials, rho=0.3), [1] + [0.015] * 25)


def draw_stale_marks(rng):
    """Positions are marked on three days in ten, and show no return between marks."""
    levels = draw_noise(rng, 1000, 80).cumsum(axis=0)
    marked = np.where(rng.random(levels.shape) < 0.3, np.arange(1000)[:, None], 0)
    return np.diff(np.take_along_axis(levels, np.maximum.accumulate(marked), axis=0), axis=0)


def draw_weekly_ar(rng):
    return lfilter(
        [1], [1, 0, 0, 0, 0, -0.25], draw_noise(rng, 1000 + BURN_IN_PERIODS, 80), axis=0
    )[BURN_IN_PERIODS:]


def draw_crises(rng):
    """Unrelated trials that move as one, and three times as far, in a few spells."""
    crisis = draw_ar1(rng, 0.98, 1500, 1) > 1.2
    return np.where(
        crisis, 3 * draw_noise(rng, 1500, 90, rho=0.8), draw_noise(rng, 1500, 90, rho=0)
    )


def draw_intraday(rng):
    time_of_day = np.tile(1 + 2 * np.linspace(-1, 1, 78) ** 2, 100)[:, None]
    return smooth_returns(draw_noise(rng, len(time_of_day) + 2, 15), [1, -0.25]) * time_of_day


@cache
def load_nasdaq_returns():
    from arch.data import nasdaq

    return np.diff(np.log(nasdaq.load()["Adj Close"].to_numpy()))


def draw_dip_buying(rng):
    """Long or flat after a fall, on NASDAQ days in their real order with random signs."""
    real = load_nasdaq_returns()
    start = rng.integers(len(real) - 1520)
    market = real[start : start + 1520] * rng.choice([-1, 1], 1520)
    level, days = np.append(0, market.cumsum()), np.arange(20, 1520)
    positions = [
        level[days] - level[days - window] < -fall * window**0.5
        for window in range(1, 20, 2)
        for fall in (0, 0.001, 0.002, 0.004, 0.006)
    ]
    return (np.array(positions) * market[days]).T


def draw_mixture(rng):
    late = draw_noise(rng, 750, 20)
    late[:550] = np.nan
    return np.hstack(
        [
            draw_ar1(rng, 0.25, 750, 20),
            draw_ar1(rng, -0.25, 750, 20),
            rng.standard_t(4, (750, 20)),
            draw_crashes(rng, 750, 10, rate=0.03),
            late,
        ]
    )


@cache
def compute_fgn_cholesky(hurst):
    """Of the covariance of 1,500 periods of fractional Gaussian noise."""
    return np.linalg.cholesky(toeplitz(np.diff(np.abs(np.arange(-1, 1501)) ** (2 * hurst), 2) / 2))


HELD_OUT_SCENARIOS: dict[str, Scenario] = {
    "faint 25-day echo": lambda rng: draw_weak_ma(rng, 80),
    "faint 25-day echo, eight trials": lambda rng: draw_weak_ma(rng, 8),
    "stale marks": draw_stale_marks,
    "weekday echo": draw_weekly_ar,
    "four-week overlap, weekly": lambda rng: smooth_returns(
        draw_noise(rng, 524, 50, 0.4), np.ones(4)
    ),
    "three years monthly, smoothed": lambda rng: smooth_returns(
        draw_noise(rng, 39, 30), [0.75, 0.2, 0.05]
    ),
    "four years monthly, Student tails": lambda rng: rng.standard_t(6, (48, 40)),
    "twenty years quarterly, AR(1) 0.4": lambda rng: draw_ar1(rng, 0.4, 80, 25),
    "crises": draw_crises,
    "intraday bars": draw_intraday,
    "dips on sign-flipped NASDAQ": draw_dip_buying,
    "five kinds of trial": draw_mixture,
    "crises, lagged marks": lambda rng: smooth_returns(draw_crises(rng), [0.85, 0.12, 0.03]),
    "Hurst exponent 0.6": lambda rng: compute_fgn_cholesky(0.6) @ draw_noise(rng, 1500, 50),
    "Hurst exponent 0.7": lambda rng: compute_fgn_cholesky(0.7) @ draw_noise(rng, 1500, 50),
    "two years, lagged marks": lambda rng: smooth_returns(
        draw_noise(rng, 507, 40), [0.8, 0.15, 0.05]
    ),
    "twenty years monthly, AR(1) 0.25": lambda rng: draw_ar1(rng, 0.25, 240, 40),
}
