"""False passes and power of a 5% gate, beside the textbook formulas and arch's SPA.

python -m benchmarks.calibration [--runs N] [--no-peers] [--jobs N] [SEARCH ...]
"""

import argparse
import os
import warnings
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from tabulate import tabulate

from benchmarks.held_out_worlds import HELD_OUT_SCENARIOS
from benchmarks.moves import DERIVATIONS, compute_t_statistics
from benchmarks.searches import FADING_SEARCHES, ITERATIVE_SEARCHES
from benchmarks.worlds import NULL_SCENARIOS
from pytest_overfit.analysis.assessment import Settings, Thresholds
from pytest_overfit.analysis.family import Family
from pytest_overfit.analysis.trial_analysis import TrialAnalysis
from pytest_overfit.inputs.conversion import to_trials

ALL_SCENARIOS = NULL_SCENARIOS | HELD_OUT_SCENARIOS
ALL_SEARCHES = ITERATIVE_SEARCHES | FADING_SEARCHES
LEVEL = 0.05


class ErrorRates(NamedTuple):
    false_positive_rate: float
    strict_false_positive_rate: float
    """At a 1% gate."""
    power: float
    """As a share of the power of an oracle that knows the null distribution of the largest t."""


class Claim(NamedTuple):
    returns: np.ndarray
    selected: int | None = None
    rounds: np.ndarray | None = None

    @property
    def t(self):
        return compute_max_t(self.returns[:, self.selected :])


def build_analysis(returns, selected=None, rounds=None):
    family = Family(to_trials(returns), rounds=rounds)
    candidates = np.arange(len(family.trials))
    if selected is not None:
        candidates = np.flatnonzero(family.input_indices == candidates[selected])
    return TrialAnalysis(family, candidates, Settings(), Thresholds())


def compute_fwer(returns, selected=None, rounds=None):
    """`evaluate(returns).fwer`, without the time that the other figures take."""
    return build_analysis(returns, selected, rounds).fwer.value


def compute_textbook_fwer(returns, selected=None):
    analysis = build_analysis(returns, selected)
    k_eff = analysis.family.search.estimate_k_eff(precision=0.05).value
    return analysis.compute_textbook(analysis.sharpe, k_eff).fwer


def compute_spa_p_value(returns):
    """It tests the best trial, whichever is selected."""
    from arch.bootstrap import SPA

    test = SPA(np.zeros(len(returns)), -np.nan_to_num(returns), reps=200, seed=0)
    test.compute()
    return test.pvalues["consistent"]


def compute_max_t(returns):
    return np.nanmax(compute_t_statistics(returns))


def add_skill(returns, t):
    """Raise the first trial's t-statistic by `t`, and its peers' in line with their exposure."""
    filled = np.nan_to_num(returns)
    lengths = np.linalg.norm(filled, axis=0)
    exposure = filled[:, 0] @ filled / (lengths * lengths[0])
    exposure[np.abs(exposure) < 0.45] = 0
    trades = filled != 0
    return returns + trades * (t * exposure * lengths / trades.sum(axis=0))


def add_weak_skill(returns):
    """Raise the t-statistics of a fifth of the trials by 2: what honest blending is for."""
    skilled = np.arange(returns.shape[1]) < returns.shape[1] / 5
    observations = np.isfinite(returns).sum(axis=0)
    return returns + 2 * skilled * np.nanstd(returns, axis=0) / observations**0.5


def draw_claim(name, rng, skill_t=0.0):
    """Return one run of the search `name`. It has skill if `skill_t` is not 0."""
    if search := ALL_SEARCHES.get(name):
        tables = search(rng, float(skill_t != 0))
        rounds = np.repeat(np.arange(len(tables)), [table.shape[1] for table in tables])
        return Claim(np.hstack(tables) / 100, -1 if name in FADING_SEARCHES else None, rounds)
    if move := DERIVATIONS.get(name):
        returns = add_weak_skill(move.scenario(rng)) if skill_t else move.scenario(rng)
        table = np.column_stack([returns, move.build_trials(returns)])
        return Claim(table, -1 if move.selected else None)
    returns = ALL_SCENARIOS[name](rng)
    return Claim(add_skill(returns, skill_t) if skill_t else returns)


def iter_claims(name, stream, runs, skill_t=0.0):
    seed = zlib.crc32(name.encode())
    return (
        draw_claim(name, np.random.default_rng([seed, stream, i]), skill_t) for i in range(runs)
    )


def measure_error_rates(name, runs, other_judges=()):
    """Return the gate's error rates, and how often each other judge passes the same null runs."""
    judges = [lambda claim: compute_fwer(*claim), *other_judges]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        null = np.array(
            [[c.t, *(judge(c) for judge in judges)] for c in iter_claims(name, 1, runs)]
        )
        pilot = [claim.t for claim in iter_claims(name, 0, runs)]
        critical = np.quantile([*pilot, *null[:, 0]], 1 - LEVEL)
        skilled = iter_claims(name, 2, runs // 2, 1.15 * critical)
        oracle, power = np.mean([(c.t > critical, judges[0](c) <= LEVEL) for c in skilled], axis=0)
    rates = ErrorRates(np.mean(null[:, 1] <= LEVEL), np.mean(null[:, 1] <= 0.01), power / oracle)
    return rates, np.mean(null[:, 2:] <= LEVEL, axis=0)


def build_row(name, runs, with_peers):
    judges = {
        "Textbook": lambda claim: compute_textbook_fwer(*claim[:2]),
        "SPA": lambda claim: compute_spa_p_value(claim.returns),
    }
    judges = judges if with_peers and name not in FADING_SEARCHES else {}
    if name in ITERATIVE_SEARCHES:
        judges["Order only"] = lambda claim: compute_fwer(claim.returns)
    rates, others = measure_error_rates(name, runs, judges.values())
    return {
        "Search": name,
        "False passes": f"{rates.false_positive_rate:.1%}",
        "At 1%": f"{rates.strict_false_positive_rate:.1%}",
        "Power": f"{rates.power:.2f}",
        **{judge: f"{rate:.1%}" for judge, rate in zip(judges, others, strict=True)},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    all_names = [*ALL_SCENARIOS, *DERIVATIONS, *ALL_SEARCHES]
    parser.add_argument("names", nargs="*", default=all_names, metavar="SEARCH")
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    build = partial(build_row, runs=args.runs, with_peers=not args.no_peers)
    with ProcessPoolExecutor(args.jobs) as pool:
        print(tabulate(pool.map(build, args.names), "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
