"""How often another family is found to explain a claim: when it does, and when it only shares
the market.

python -m benchmarks.related [RUNS]
"""

import sys
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from benchmarks.worlds import DAY_COUNT, draw_noise
from pytest_overfit.stats.relatedness import FamilyComparison


class RelationCase(NamedTuple):
    is_derived: bool
    draw_returns: Callable
    """From a generator, the claimed returns and the other family's."""


def make_top_blend(count, trials, periods=DAY_COUNT, rho=0.0, own=0.0):
    def make(rng):
        family = draw_noise(rng, periods, trials, rho)
        blend = family[:, np.argsort(family.mean(axis=0))[-count:]].mean(axis=1)
        return blend + own * blend.std() * rng.standard_normal(periods), family

    return make


def make_sibling_trial(table):
    def make(rng):
        both = table(rng)
        return both[:, 0], both[:, 1:]

    return make


def draw_portfolios(rng):
    """Long-only, on 200 stocks with unequal betas."""
    stocks = rng.standard_normal((DAY_COUNT, 1)) * rng.uniform(0.5, 1.5, 200) + 2 * draw_noise(
        rng, DAY_COUNT, 200, 0
    )
    return stocks @ (rng.random((200, 60)) < 0.15)


def draw_market_timers(rng):
    """In or out of one market, for about half a year at a time."""
    positions = np.cumsum(rng.random((DAY_COUNT, 200)) < 1 / 125, axis=0) + rng.integers(
        2, size=200
    )
    return positions % 2 * rng.standard_t(4, (DAY_COUNT, 1))


CASES = {
    "best 3 of 50": RelationCase(True, make_top_blend(3, 50)),
    "best 10 of 1,000": RelationCase(True, make_top_blend(10, 1000)),
    "best 5 of 60, on one market": RelationCase(True, make_top_blend(5, 60, rho=0.8)),
    "best 3 of 50, plus noise": RelationCase(True, make_top_blend(3, 50, own=0.4)),
    "best 2 of 40, ten years of months": RelationCase(True, make_top_blend(2, 40, periods=120)),
    "one market": RelationCase(
        False, make_sibling_trial(lambda rng: draw_noise(rng, DAY_COUNT, 200, 0.9))
    ),
    "one market, four trials": RelationCase(
        False, make_sibling_trial(lambda rng: draw_noise(rng, DAY_COUNT, 5, 0.9))
    ),
    "one market, three years of months": RelationCase(
        False, make_sibling_trial(lambda rng: draw_noise(rng, 36, 200, 0.8))
    ),
    "portfolios of the same stocks": RelationCase(False, make_sibling_trial(draw_portfolios)),
    "slow timers of one market": RelationCase(False, make_sibling_trial(draw_market_timers)),
}


def is_related(claimed, family):
    comparison = FamilyComparison(claimed[None], [family.T[:150]])
    comparison.add_trials(family.T)
    return comparison.compute_explained_share(0, lambda pool: family.T[pool]) is not None


def measure_related_rate(name, runs):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return np.mean([is_related(*CASES[name].draw_returns(rng)) for _ in range(runs)])


if __name__ == "__main__":
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    rows = [
        [name, "yes" if case.is_derived else "no", f"{measure_related_rate(name, runs):.1%}"]
        for name, case in CASES.items()
    ]
    print(tabulate(rows, ["Claim", "Built from the family", "Family counts"], "github"))
