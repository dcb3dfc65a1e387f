"""The forecast's error and coverage, in made-up worlds and on real sweeps split in time.

python -m benchmarks.forecasting [SEARCHES]
"""

import sys
from functools import partial
from itertools import product
from unittest.mock import patch

import numpy as np
from tabulate import tabulate

from benchmarks.inputs import make_returns
from benchmarks.timing import format_row, time_interleaved
from benchmarks.worlds import backtest_crossovers, load_sp500_returns
from pytest_overfit import evaluate

WEEKS_PER_YEAR = 52
# Most of an assessment's time goes into the third digit of K_eff, which no forecast depends on.
relax_k_eff_tolerance = patch("pytest_overfit.stats.null.effective.PRECISE_RTOL", 0.03)
# Each gives the trials' true annual Sharpe ratios.
SHARPE_PRIORS = {
    "no skill": lambda rng, k: np.zeros(k),
    "spread skill": lambda rng, k: rng.normal(0, 0.4, k),
    "one strong": lambda rng, k: np.where(np.arange(k) == 0, 2.0, 0),
    "a skilled tenth": lambda rng, k: np.where(np.arange(k) % 10 == 0, 1.0, 0),
}


def draw_correlated(rng, periods, trials, rho, clusters=1):
    common = rng.standard_normal((periods, clusters))[:, np.arange(trials) * clusters // trials]
    return np.sqrt(rho) * common + np.sqrt(1 - rho) * rng.standard_normal((periods, trials))


def draw_ragged(rng):
    noise = draw_correlated(rng, 10 * WEEKS_PER_YEAR, 100, 0.2)
    noise[np.arange(len(noise))[:, None] < rng.integers(0, 8 * WEEKS_PER_YEAR, 100)] = np.nan
    return noise


# Each gives weekly noise of unit variance.
SEARCHES = {
    "200 independent, 5 years": lambda rng: draw_correlated(rng, 5 * WEEKS_PER_YEAR, 200, 0),
    "50 independent, 10 years": lambda rng: draw_correlated(rng, 10 * WEEKS_PER_YEAR, 50, 0),
    "100 at correlation 0.5, 5 years": lambda rng: draw_correlated(
        rng, 5 * WEEKS_PER_YEAR, 100, 0.5
    ),
    "10 clusters of 10, 10 years": lambda rng: draw_correlated(
        rng, 10 * WEEKS_PER_YEAR, 100, 0.8, 10
    ),
    "100 ragged, 2 to 10 years": draw_ragged,
}


def shrink_james_stein(sharpes, variances):
    """Each Sharpe ratio shrunk towards their mean, by the positive-part rule."""
    spread = np.square(sharpes - sharpes.mean()).sum()
    retained = max(1 - (len(sharpes) - 3) * np.mean(variances) / spread, 0)
    return sharpes.mean() + retained * (sharpes - sharpes.mean())


def estimate_sharpes(returns, periods_per_year, *, is_stationary=False):
    """The winner; its raw, James-Stein and forecast Sharpe ratios; and the forecast's interval.

    In a stationary world, the forecast is taken before its deduction for decay.
    """
    assessment = evaluate(returns, periods_per_year)
    winner = int(assessment.trial)
    sharpes = np.nanmean(returns, 0) / np.nanstd(returns, 0, ddof=1) * np.sqrt(periods_per_year)
    shrunk = shrink_james_stein(sharpes, periods_per_year / np.isfinite(returns).sum(0))
    forecast = assessment.forecast_sharpe + is_stationary * assessment.forecast_decay
    estimates_by_method = np.array([sharpes[winner], shrunk[winner], forecast])
    return winner, estimates_by_method, assessment.forecast_interval


@relax_k_eff_tolerance
def measure_search_errors(search, skill, searches):
    """Mean absolute errors (raw, James-Stein, forecast), and the interval's coverage."""
    rng, results = np.random.default_rng(0), []
    for _ in range(searches):
        noise = SEARCHES[search](rng)
        true_value = SHARPE_PRIORS[skill](rng, noise.shape[1])
        winner, estimates_by_method, (low, high) = estimate_sharpes(
            (noise + true_value / np.sqrt(WEEKS_PER_YEAR)) / 100, WEEKS_PER_YEAR, is_stationary=True
        )
        results.append(
            [*np.abs(estimates_by_method - true_value[winner]), low <= true_value[winner] <= high]
        )
    return np.mean(results, axis=0)


def evaluate_best_only(returns):
    """Only the best trial is recorded, and the rest are declared."""
    best = returns.mean(axis=0).argmax()
    return evaluate(returns[:, best], WEEKS_PER_YEAR, prior_trials=returns.shape[1] - 1), [best]


def evaluate_top_blend(returns):
    best = np.argsort(returns.mean(axis=0))[-10:]
    table = np.column_stack([returns[:, best].mean(axis=1), returns])
    return evaluate(table, WEEKS_PER_YEAR, selected=0), best


def evaluate_first_only(returns):
    return evaluate(returns[:, 0], WEEKS_PER_YEAR), [0]


# Each gives an assessment, and the trials that the assessed one averages.
EVALUATORS = {
    "a lone trial": evaluate_first_only,
    "prior_trials": evaluate_best_only,
    "a blend": evaluate_top_blend,
}


@relax_k_eff_tolerance
def measure_claim_errors(name, skill, searches):
    """As `world`, for 100 independent trials over ten years. James-Stein does not apply."""
    rng, results = np.random.default_rng(0), []
    for _ in range(searches):
        true_values = SHARPE_PRIORS[skill](rng, 100)
        returns = (
            draw_correlated(rng, 10 * WEEKS_PER_YEAR, 100, 0)
            + true_values / np.sqrt(WEEKS_PER_YEAR)
        ) / 100
        assessment, positions = EVALUATORS[name](returns)
        true_value, (low, high) = (
            true_values[positions].sum() / len(positions) ** 0.5,
            assessment.forecast_interval,
        )
        undecayed = assessment.forecast_sharpe + assessment.forecast_decay
        errors = abs(assessment.sharpe - true_value), abs(undecayed - true_value)
        results.append([*errors, low <= true_value <= high])
    return np.mean(results, axis=0)


def time_forecast_cost():
    for periods, trials, rounds in ((1260, 1, 100), (2520, 1000, 10), (1260, 100_000, 2)):
        call = partial(evaluate, make_returns("independent", periods, trials))
        stub = patch(
            "pytest_overfit.analysis.trial_analysis.compute_forecast", lambda *_: (None, None, 0)
        )
        times = time_interleaved(call, stub(lambda call=call: call()), rounds=rounds)
        job = f"evaluate, {trials:,} x {periods:,}"
        yield format_row(job, "without the forecast", *times, faster=False)


def load_real_sweeps():
    """Name, returns and periods a year, from data that ships in arch and linearmodels."""
    from arch.data import nasdaq, wti
    from linearmodels.datasets import french

    pairs = list(product(range(2, 42, 4), range(50, 260, 20)))
    markets = {
        "S&P 500": load_sp500_returns(),
        "NASDAQ": nasdaq.load()["Adj Close"].pct_change().dropna().to_numpy(),
        "oil": wti.load().iloc[:, 0].dropna().pct_change().dropna().to_numpy(),
    }
    for name, market in markets.items():
        yield f"crossovers, {name}", backtest_crossovers(market, pairs), 252
    portfolios = french.load().drop(columns=["dates", "MktRF", "SMB", "HML", "Mom", "RF"])
    for name, columns in (("industries", slice(12)), ("size, value, momentum", slice(12, None))):
        table = portfolios.to_numpy()[:, columns]
        long, short = np.nonzero(~np.eye(table.shape[1], dtype=bool))
        yield f"pairs of {name}", table[:, long] - table[:, short], 12


def evaluate_time_splits(returns, periods_per_year, years=5):
    """Each stretch's winner against the next stretch: its later Sharpe ratio, the estimates, and
    whether the interval, widened by the later ratio's own error, covers it."""
    length = years * periods_per_year
    for start in range(0, len(returns) - 2 * length + 1, length // 2):
        before, after = np.split(returns[start : start + 2 * length], 2)
        winner, estimates_by_method, (low, high) = estimate_sharpes(before, periods_per_year)
        later = after[:, winner].mean() / after[:, winner].std() * np.sqrt(periods_per_year)
        side = (
            high - estimates_by_method[2]
            if later > estimates_by_method[2]
            else estimates_by_method[2] - low
        )
        yield (
            later,
            *estimates_by_method,
            abs(later - estimates_by_method[2]) <= np.hypot(side, 1.645 / np.sqrt(years)),
        )


def summarize_splits(name, splits):
    splits = np.array(splits)
    errors = np.abs(splits[:, 1:4] - splits[:, :1]).mean(axis=0)
    return name, len(splits), *splits[:, [1, 3, 0]].mean(axis=0), *errors, splits[:, 4].mean()


def main(searches):
    errors = ["raw error", "James-Stein", "forecast", "covered"]
    rows = [
        (*key, *measure_search_errors(*key, searches)) for key in product(SEARCHES, SHARPE_PRIORS)
    ]
    rows.append(("mean", "", *np.mean([cells[2:] for cells in rows], axis=0)))
    print(tabulate(rows, ["search", "world", *errors], "github", floatfmt=".2f"), end="\n\n")
    rows = [
        (*key, *measure_claim_errors(*key, searches)) for key in product(EVALUATORS, SHARPE_PRIORS)
    ]
    headers = ["claim", "world", "raw error", "forecast", "covered"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"), end="\n\n")
    sweeps = {name: list(evaluate_time_splits(*sweep)) for name, *sweep in load_real_sweeps()}
    sweeps["all"] = [split for splits in sweeps.values() for split in splits]
    headers = ["sweep", "splits", "backtest", "forecast", "later", *errors]
    print(
        tabulate([summarize_splits(*sweep) for sweep in sweeps.items()], headers, "github", ".2f")
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
