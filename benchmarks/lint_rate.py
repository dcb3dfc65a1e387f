"""How often lint rules fire on honest sweeps.

python -m benchmarks.lint_rate [SWEEPS]
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from benchmarks.worlds import backtest_crossovers
from pytest_overfit.gate.guarded_ledger import GuardedLedger
from pytest_overfit.gate.standalone import evaluate_trials
from pytest_overfit.inputs.conversion import to_trials
from pytest_overfit.lint.rules import load_hooks
from pytest_overfit.policy.resolution import Policy


def draw_valid_sweep(rng):
    """A crossover grid on a fat-tailed market, which trends in half of the sweeps."""
    days = int(rng.integers(750, 4000))
    market = rng.standard_t(5, days)
    market += rng.integers(2) * lfilter(
        [rng.uniform(0.02, 0.05)], [1, -0.98], rng.standard_normal(days)
    )
    fasts = np.linspace(2, 40, rng.integers(1, 9)).astype(int)
    slows = np.linspace(50, 250, rng.integers(4, 12)).astype(int)
    pairs = pd.MultiIndex.from_product([fasts, slows], names=["fast", "slow"])
    returns = backtest_crossovers(market / 100, list(pairs))
    return pd.DataFrame(returns, pd.bdate_range("2000", periods=len(returns)), pairs)


def count_findings(sweeps):
    """Sweeps by outcome, by the severities found, and by the rules that fired."""
    counts, root, policy = Counter(), Path.cwd(), Policy()
    hooks = load_hooks([], root)
    for seed in range(sweeps):
        trials = to_trials(draw_valid_sweep(np.random.default_rng(seed)))
        report = evaluate_trials(trials, "sweep", GuardedLedger(None, root, policy), policy, hooks)
        counts.update(
            {report.claims[0].status}
            | {x for f in report.findings for x in (f.severity, f.rule.name)}
        )
    return counts


if __name__ == "__main__":
    print(dict(count_findings(int(sys.argv[1]) if len(sys.argv) > 1 else 200)))
