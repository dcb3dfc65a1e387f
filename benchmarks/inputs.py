"""Inputs of several kinds for the speed benchmark: (periods, trials) returns."""

import numpy as np
from scipy.signal import lfilter

from benchmarks.worlds import backtest_crossovers, load_sp500_returns


def draw_grid(rng, periods, trials):
    """Moving-average crossovers on the S&P 500, repeated with random signs if more is needed."""
    width = int(np.ceil(trials**0.5))
    pairs = [(2 + i % width, width + 20 + 3 * (i // width)) for i in range(trials)]
    length = periods + max(slow for _, slow in pairs)
    real = load_sp500_returns()
    market = real[-length:] if length <= len(real) else rng.choice(real, length)
    return np.ascontiguousarray(backtest_crossovers(market, pairs))


def draw_independent(rng, periods, trials):
    return rng.standard_normal((periods, trials))


def draw_equal_correlation(rng, periods, trials):
    returns = draw_independent(rng, periods, trials)
    returns += rng.standard_normal((periods, 1))
    return returns


def draw_clusters(rng, periods, trials):
    returns = draw_independent(rng, periods, trials)
    centres = 1.3 * rng.standard_normal((30, periods, 1))
    for centre, members in zip(centres, np.array_split(returns, 30, axis=1), strict=True):
        members += centre
    return returns


def draw_ragged(rng, periods, trials):
    returns = draw_independent(rng, periods, trials)
    returns += 0.65 * rng.standard_normal((periods, 1))
    returns[np.arange(periods)[:, None] < rng.integers(0, periods // 2, trials)] = np.nan
    return returns


def draw_many_factors(rng, periods, trials):
    """Forty factors of falling strength, under noise."""
    loadings = rng.standard_normal((40, trials)) / np.arange(1, 41)[:, None] ** 0.5
    return rng.standard_normal((periods, 40)) @ loadings + draw_independent(rng, periods, trials)


def draw_small_clusters(rng, periods, trials):
    ideas = draw_independent(rng, periods, -(-trials // 8))
    return 2 * np.repeat(ideas, 8, axis=1)[:, :trials] + draw_independent(rng, periods, trials)


def draw_chain(rng, periods, trials):
    """A sweep of one parameter, each trial close to the one before."""
    return lfilter([1], [1, -0.95], draw_independent(rng, periods, trials), axis=1)


def draw_portfolios(rng, periods, trials):
    """Random long-short weights on 80 assets."""
    return draw_equal_correlation(rng, periods, 80) @ rng.standard_normal((80, trials))


def draw_timing_rules(rng, periods, trials):
    """Each in or out of one heavy-tailed market at random."""
    return rng.standard_t(4, (periods, 1)) * (rng.random((periods, trials)) < 0.3)


# These played no part in choosing how K_eff is simulated.
HELD_OUT_GENERATORS = {
    kind.__name__.removeprefix("draw_"): kind
    for kind in (
        draw_many_factors,
        draw_small_clusters,
        draw_chain,
        draw_portfolios,
        draw_timing_rules,
    )
}
GENERATORS = {
    kind.__name__.removeprefix("draw_"): kind
    for kind in (draw_grid, draw_independent, draw_equal_correlation, draw_clusters, draw_ragged)
}


def make_returns(kind, periods, trials):
    returns = (GENERATORS | HELD_OUT_GENERATORS)[kind](
        np.random.default_rng(periods + trials), periods, trials
    )
    returns *= 0.01
    return returns
