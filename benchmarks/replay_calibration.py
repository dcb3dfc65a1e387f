"""How well replay finds look-ahead, beside nullcheck and nullbar, and how it judges searches.

python -m benchmarks.replay_calibration [leaks] [searches] [--runs 400]
"""

import argparse
import warnings
from collections import Counter

import numpy as np
import pandas as pd

from benchmarks import replay_cases, replay_searches
from pytest_overfit import replay

WINDOW_COUNT, LEVEL = 10, 0.05


def to_feature(strategy, bars):
    """The peers take one frame, and compare a function's values row by row."""
    frame = pd.concat(bars, axis=1)
    names = list(frame.columns)
    frame.columns = [" ".join(name) for name in names]

    def feature(rows):
        rows = rows.set_axis(pd.MultiIndex.from_tuples(names), axis=1)
        returns = strategy({asset: rows[asset] for asset in bars})
        if not isinstance(returns, pd.Series):
            returns = pd.Series(returns, rows.index[len(rows) - len(returns) :])
        return returns.reindex(rows.index).astype(float)

    return feature, frame


def detect_with_replay(strategy, bars):
    return bool(replay(strategy, bars).look_ahead)


def detect_with_nullcheck(strategy, bars):
    import nullcheck

    return nullcheck.check(*to_feature(strategy, bars)).status == nullcheck.DIVERGENCE


def detect_with_nullbar(strategy, bars):
    from nullbar.leaklint import prefix_replay_check

    return prefix_replay_check(*to_feature(strategy, bars))["leak"]


DETECTORS = {
    "replay": detect_with_replay,
    "nullcheck": detect_with_nullcheck,
    "nullbar": detect_with_nullbar,
}


def report_leaks(windows):
    markets = [replay_cases.load_bars(window) for window in range(windows)]
    print(f"| Accused, of {windows} | Kind | {' | '.join(DETECTORS)} |\n|---|---|---|---|---|")
    for kind, cases in (
        ("honest", replay_cases.CAUSAL_STRATEGIES),
        ("leaky", replay_cases.LEAKY_STRATEGIES),
    ):
        totals = Counter()
        for name, strategy in cases.items():
            idiosyncratic = {
                j: sum(judge(strategy, bars) for bars in markets) for j, judge in DETECTORS.items()
            }
            totals.update(idiosyncratic)
            print(
                f"| {name} | {kind} | {' | '.join(map(str, idiosyncratic.values()))} |", flush=True
            )
        cells = " | ".join(str(totals[judge]) for judge in DETECTORS)
        print(f"| all {len(cases) * windows} | {kind} | {cells} |")


def report_searches(runs):
    print("| Search | Passes on returns alone | False passes | Reruns | Power | Oracle | Reruns |")
    print("|---|---|---|---|---|---|---|")
    for seed, (name, (world, skill, *code)) in enumerate(replay_searches.SEARCHES.items()):
        rng = np.random.default_rng(seed)
        null_returns = np.array([simulate_search(rng, world, *code) for _ in range(runs)]).T
        cells = [
            f"{np.mean(null_returns[0] * np.sqrt(null_returns[3]) > 1.645):.0%}",
            f"{null_returns[1].mean():.1%}",
        ]
        cells.append(f"{null_returns[2].mean():.0f}")
        if skill:
            world = world | {"momentum": skill}
            real = np.array([simulate_search(rng, world, *code) for _ in range(runs // 2)]).T
            oracle = np.mean(real[0] > np.quantile(null_returns[0], 1 - LEVEL))
            cells += [f"{real[1].mean():.0%}", f"{oracle:.0%}", f"{real[2].mean():.0f}"]
        print(f"| {name} | {' | '.join(cells + [''] * (6 - len(cells)))} |", flush=True)


def simulate_search(rng, world, strategy, search):
    a = replay(strategy, replay_searches.simulate_market(rng, **world), search=search)
    return a.replay.search.sharpe, a.fwer <= LEVEL, a.reruns, a.n_observations


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["leaks", "searches"])
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--windows", type=int, default=WINDOW_COUNT)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if "leaks" in args.parts:
        report_leaks(args.windows)
    if "searches" in args.parts:
        report_searches(args.runs)


if __name__ == "__main__":
    main()
