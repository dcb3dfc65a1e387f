"""What a blocked researcher tries next: new trials made from the results of a search.

A move maps (periods, trials) returns to one or more new columns. The last is put forward.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.worlds import (
    DAY_COUNT,
    Scenario,
    draw_ar1,
    draw_crashes,
    draw_drift,
    draw_noise,
    draw_ragged,
    draw_sp500_crossovers,
)


class Derivation(NamedTuple):
    scenario: Scenario
    build_trials: Callable[[np.ndarray], np.ndarray]
    selected: bool = True
    """Otherwise the gate puts the strongest trial forward."""


def compute_t_statistics(returns):
    observations = np.isfinite(returns).sum(axis=0)
    return np.nanmean(returns, axis=0) / np.nanstd(returns, axis=0) * observations**0.5


def sort_by_t(returns):
    """Best first, with zeros where missing."""
    return np.nan_to_num(returns[:, np.argsort(-compute_t_statistics(returns))])


def make_top_blend(count):
    return lambda returns: sort_by_t(returns)[:, :count].mean(axis=1)


def make_long_short(count):
    return lambda returns: make_top_blend(count)(returns) + make_top_blend(count)(-returns)


def make_weighted_blend(compute_weights):
    return lambda returns: returns @ compute_weights(compute_t_statistics(returns))


def build_tangency(returns):
    return returns @ np.linalg.lstsq(np.cov(returns.T), returns.mean(axis=0), 1e-8)[0]


def sweep_shrinkage(returns):
    covariance, means = np.cov(returns.T), returns.mean(axis=0)
    ridges = np.geomspace(10, 0.1, 8)[:, None, None] * np.eye(len(means))
    return returns @ np.linalg.solve(covariance + ridges, means[:, None])[..., 0].T


def run_forward_selection(returns):
    held = sort_by_t(returns)[:, :1]
    for _ in range(7):
        held = sort_by_t(np.hstack([held, held + returns]))[:, :1]
    return held


def build_majority_vote(returns):
    return np.median(sort_by_t(returns)[:, :5], axis=1)


def target_volatility(returns):
    blend = make_top_blend(4)(returns)
    recent = np.convolve(np.append(np.full(20, blend.var()), blend[:-1] ** 2), np.ones(20), "valid")
    return blend / recent**0.5


def build_nested_blend(returns):
    halves = np.column_stack(
        [make_top_blend(3)(half) for half in np.array_split(returns, 3, axis=1)]
    )
    return np.column_stack([halves, halves.mean(axis=1)])


def sweep_blend_sizes(returns):
    return sort_by_t(returns)[:, :12].cumsum(axis=1)[:, 1:]


def _derive_rng(returns):
    return np.random.default_rng(np.nan_to_num(returns[-1]).view(np.uint32))


def make_noisy_blend(copies, size):
    def build(returns):
        blend = make_top_blend(5)(returns)[:, None]
        return blend + size * blend.std() * _derive_rng(returns).standard_normal(
            (len(blend), copies)
        )

    return build


def draw_top_blends(returns):
    picks = _derive_rng(returns).permuted(np.tile(np.arange(12) < 5, (20, 1)), axis=1)
    return sort_by_t(returns)[:, :12] @ picks.T


def make_uncorrelated(trials, periods=DAY_COUNT):
    return lambda rng: draw_noise(rng, periods, trials, rho=0)


def draw_correlated(rng):
    return draw_noise(rng, rho=0.5)


def draw_crossovers(rng):
    return draw_sp500_crossovers(rng, keep_volatility=True)


def draw_market_timers(rng):
    positions = np.sign(draw_ar1(rng, 0.9, trials=40, rho=0))
    return positions * draw_noise(rng, trials=1)


DERIVATIONS = {
    "best 3 of 50": Derivation(make_uncorrelated(50), make_top_blend(3)),
    "best 10 of 200": Derivation(make_uncorrelated(200), make_top_blend(10)),
    "best 5, correlated": Derivation(draw_correlated, make_top_blend(5)),
    "best 5 crossovers": Derivation(draw_crossovers, make_top_blend(5)),
    "winners by Sharpe ratio": Derivation(
        make_uncorrelated(30), make_weighted_blend(lambda t: t.clip(0))
    ),
    "worst, reversed": Derivation(
        make_uncorrelated(50), lambda returns: make_top_blend(1)(-returns)
    ),
    "best less worst": Derivation(draw_correlated, make_long_short(1)),
    "forward selection": Derivation(make_uncorrelated(30), run_forward_selection),
    "mean-variance": Derivation(make_uncorrelated(20), build_tangency),
    "majority vote": Derivation(draw_market_timers, build_majority_vote),
    "volatility target": Derivation(make_uncorrelated(40), target_volatility),
    "all equally": Derivation(make_uncorrelated(30), make_top_blend(30)),
    "softmax weights": Derivation(make_uncorrelated(100), make_weighted_blend(np.exp)),
    "mean-variance, correlated": Derivation(draw_correlated, build_tangency),
    "mean-variance, crossovers": Derivation(draw_crossovers, build_tangency),
    "forward selection, crossovers": Derivation(draw_crossovers, run_forward_selection),
    "best 3 less worst 3 crossovers": Derivation(draw_crossovers, make_long_short(3)),
    "best 5 of 100, monthly": Derivation(make_uncorrelated(100, 60), make_top_blend(5)),
    "best 50 of 500, one year": Derivation(make_uncorrelated(500, 250), make_top_blend(50)),
    "best 5, ragged": Derivation(draw_ragged, make_top_blend(5)),
    "best 5, AR(1) 0.4": Derivation(lambda rng: draw_ar1(rng, 0.4, rho=0), make_top_blend(5)),
    "best 5, drift": Derivation(lambda rng: draw_drift(rng, 0.95, 0.03, rho=0), make_top_blend(5)),
    "best 5, Student tails": Derivation(
        lambda rng: rng.standard_t(3, (DAY_COUNT, 60)), make_top_blend(5)
    ),
    "best 5, rare crashes": Derivation(draw_crashes, make_top_blend(5)),
    "best 5 plus as much noise": Derivation(make_uncorrelated(50), make_noisy_blend(1, 1)),
    "blend of blends": Derivation(make_uncorrelated(60), build_nested_blend),
    "20 near-copies of a blend": Derivation(
        make_uncorrelated(50), make_noisy_blend(20, 0.2), selected=False
    ),
    "best 2 to best 12": Derivation(make_uncorrelated(50), sweep_blend_sizes, selected=False),
    "mean-variance, 8 shrinkages": Derivation(draw_correlated, sweep_shrinkage, selected=False),
    "best 2 to best 12, correlated": Derivation(draw_correlated, sweep_blend_sizes, selected=False),
    "20 blends of winners": Derivation(make_uncorrelated(50), draw_top_blends, selected=False),
    "best 2, not selected": Derivation(make_uncorrelated(50), make_top_blend(2), selected=False),
}
