"""The most power that any 5% test can have, where a slow drift looks like a mean.

python -m benchmarks.limits

By Neyman and Pearson's lemma no test beats the likelihood ratio of one kind of luck against one
kind of skill. Both are lone trials of normal returns, so that ratio is known exactly.
"""

import numpy as np
from scipy.linalg import cholesky, solve_triangular, toeplitz
from scipy.special import ndtr, ndtri
from tabulate import tabulate

from benchmarks.worlds import compute_arfima_weights

LAGS, RUN_COUNT, LEVEL = np.arange(1000), 20_000, 0.05
# Skill lies this many standard errors above the oracle's critical value.
EFFECT_MARGIN = 0.4
WHITE_NOISE = (LAGS == 0) * 1.0


def compute_drift_acov(phi, share):
    return (1 - share) * WHITE_NOISE + share * phi**LAGS


def compute_long_memory_acov(d):
    weights = compute_arfima_weights(d)
    return np.correlate(weights, weights, "full")[len(weights) - 1 + LAGS]


# Autocovariances.
NULL_ACOVS = {
    "long memory under noise": WHITE_NOISE + 0.35**2 * compute_long_memory_acov(0.3),
    "drift, two-year memory": compute_drift_acov(0.998, 0.01),
    "long memory, d 0.05": compute_long_memory_acov(0.05),
}
ALTERNATIVE_ACOVS = {
    "independent returns": WHITE_NOISE,
    "drift, 20-day memory": compute_drift_acov(0.95, 0.03),
}


def compute_max_power(null_returns, skill):
    """As a share of the power of the oracle, which needs to hold its level only where it is."""
    null_returns, skill = toeplitz(null_returns / null_returns[0]), toeplitz(skill)
    mean = (ndtri(1 - LEVEL) + EFFECT_MARGIN) * skill.mean() ** 0.5
    null_returns, skill = cholesky(null_returns, lower=True), cholesky(skill, lower=True)
    shocks = np.random.default_rng(0).standard_normal((len(LAGS), RUN_COUNT))

    def distance(factor, returns):
        return np.square(solve_triangular(factor, returns, lower=True)).sum(axis=0)

    def evidence(returns):
        return distance(null_returns, returns) - distance(skill, returns - mean)

    critical = np.quantile(evidence(null_returns @ shocks), 1 - LEVEL)
    return np.mean(evidence(skill @ shocks + mean) > critical) / ndtr(EFFECT_MARGIN)


if __name__ == "__main__":
    rows = [
        [name, *(compute_max_power(NULL_ACOVS[name], each) for each in ALTERNATIVE_ACOVS.values())]
        for name in NULL_ACOVS
    ]
    headers = ["Luck held to 5% under", *(f"Skill in {name}" for name in ALTERNATIVE_ACOVS)]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))
