"""Draw K_eff for five families, and other estimates as copies are added.

python examples/plot_k_eff.py [FOLDER]    (needs the html and onc extras)
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from pytest_overfit import k_eff, stats

LOADINGS = np.random.default_rng(0).standard_normal((100, 5))


def equal(trials, rho):
    return rho + (1 - rho) * np.eye(trials)


def five_factor(trials):
    unit = LOADINGS[:trials] / np.linalg.norm(LOADINGS[:trials], axis=1, keepdims=True)
    return unit @ unit.T


def with_copies(copies):
    """Ten independent trials, then copies of the first."""
    source = np.array([*range(10), *[0] * copies])
    return np.eye(10)[np.ix_(source, source)]


FAMILIES = {
    "independent": lambda k: equal(k, 0),
    "correlation -0.9/(K-1)": lambda k: equal(k, -0.9 / max(k - 1, 1)),
    "correlation 0.5": lambda k: equal(k, 0.5),
    "random five-factor": five_factor,
    "identical": lambda k: equal(k, 1),
}
ESTIMATES = {
    "K_eff": k_eff,
    "average correlation": stats.average_correlation_trials,
    "effective rank": stats.effective_rank,
    "participation ratio": stats.participation_ratio,
    "ONC clusters": lambda matrix: len(stats.onc_clusters(matrix)),
}


def plot(path, xs, curves, **labels):
    figure = Figure((7.6, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, values), style in zip(curves.items(), ["-", "--", "-", "-", ":"], strict=True):
        axes.plot(xs, values, style, label=name)
    axes.set(**labels)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)


def main(folder):
    sizes = range(1, 101)
    curves = {name: [k_eff(family(k)) for k in sizes] for name, family in FAMILIES.items()}
    plot(folder / "k_eff_families.png", sizes, curves, xlabel="trials (K)", ylabel="K_eff")

    copies = [0, 2, 5, 10, 20, 30, 50, 75, 100, 150, 200]
    curves = {name: [rule(with_copies(n)) for n in copies] for name, rule in ESTIMATES.items()}
    labels = {"xlabel": "copies of one of ten independent trials", "ylabel": "estimated trials"}
    plot(folder / "k_eff_copies.png", copies, curves, **labels)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
