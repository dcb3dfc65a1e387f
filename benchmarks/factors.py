"""How often a 5% gate on alpha passes trials that only ride their factors, and real alpha.

python -m benchmarks.factors [RUNS]
"""

import os
import sys

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from tabulate import tabulate

from pytest_overfit.analysis.assessment import Settings, Thresholds
from pytest_overfit.analysis.family import Adjustments, Family
from pytest_overfit.analysis.trial_analysis import TrialAnalysis
from pytest_overfit.inputs.auxiliary_series import Factors
from pytest_overfit.inputs.conversion import to_trials

TRIAL_COUNT = 30


def make_exposure_scenario(periods, count, sharpe, trials=TRIAL_COUNT, tails=np.inf):
    """Fixed exposures to factors with this Sharpe ratio a period, plus noise of their own."""

    def world(rng):
        factors = rng.normal(sharpe, 1, (periods, count))
        shape = (periods, trials)
        idiosyncratic = rng.standard_t(min(tails, 1000), shape)
        return idiosyncratic + factors @ rng.uniform(0, 2, (count, trials)), factors

    return world


def make_timing_scenario(periods, sharpe):
    """In or out of a fat-tailed market at random."""

    def world(rng):
        market = sharpe + rng.standard_t(4, (periods, 1)) / 2**0.5
        return market * np.repeat(
            rng.integers(0, 2, (periods // 3, TRIAL_COUNT)), 3, axis=0
        ), market

    return world


FACTOR_SCENARIOS = {
    "five years daily, the market": make_exposure_scenario(1260, 1, 0.05),
    "three years monthly, five strong factors": make_exposure_scenario(36, 5, 0.4),
    "the same, one trial": make_exposure_scenario(36, 5, 0.4, trials=1),
    "five years monthly, three strong factors, fat tails": make_exposure_scenario(
        60, 3, 0.5, tails=5
    ),
    "ten years monthly, random market timing": make_timing_scenario(120, 0.3),
    "five years daily, random market timing": make_timing_scenario(1260, 0.06),
}


def is_significant(returns, factors):
    basis = Adjustments(factors=Factors(tuple(map(str, range(factors.shape[1]))), None, factors))
    family = Family(to_trials(returns), basis)
    return (
        TrialAnalysis(family, np.arange(len(family.trials)), Settings(), Thresholds()).fwer.value
        <= 0.05
    )


def measure_false_positive_rate(world, runs):
    return np.mean([is_significant(*world(np.random.default_rng([0, run]))) for run in range(runs)])


def _compute_intercept_t(returns, factors):
    design = np.column_stack([np.ones(len(factors)), factors])
    coefficients, squares, *_ = np.linalg.lstsq(design, returns)
    errors = np.sqrt(
        squares / (len(design) - design.shape[1]) * np.linalg.inv(design.T @ design)[0, 0]
    )
    return coefficients[0] / errors, errors


def measure_power(world, runs):
    """As a share of that of an oracle, which knows the null of the largest t of an intercept."""
    rng = np.random.default_rng(1)
    critical = np.quantile([_compute_intercept_t(*world(rng))[0].max() for _ in range(2000)], 0.95)
    outcomes = []
    for _ in range(runs):
        returns, factors = world(rng)
        returns[:, 0] += 1.2 * critical * _compute_intercept_t(returns, factors)[1][0]
        outcomes.append(
            (
                is_significant(returns, factors),
                _compute_intercept_t(returns, factors)[0].max() > critical,
            )
        )
    gate_power, oracle = np.mean(outcomes, axis=0)
    return gate_power / oracle


if __name__ == "__main__":
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    rows = [
        [
            name,
            f"{measure_false_positive_rate(world, runs):.1%}",
            f"{measure_power(world, runs // 4):.2f}",
        ]
        for name, world in FACTOR_SCENARIOS.items()
    ]
    print(tabulate(rows, ["World", "False passes", "Power"], "github", disable_numparse=True))
