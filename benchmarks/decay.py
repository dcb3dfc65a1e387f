"""How much of a passing claim's Sharpe ratio lasts for the next decade, on real monthly returns.

python -m benchmarks.decay [ANOMALIES.csv]

The optional file is Chen and Zimmermann's PredictorLSretWide.csv, from Open Source Asset Pricing.
The constants in `stats.forecast` are estimated on its even columns only.
"""

import sys

import numpy as np
import pandas as pd
from tabulate import tabulate

from benchmarks.forecasting import load_real_sweeps, relax_k_eff_tolerance
from pytest_overfit import evaluate
from pytest_overfit.stats.forecast import COVERAGE_Z

DECADE, STEP, LEVEL = 120, 60, 0.05


@relax_k_eff_tolerance
def evaluate_splits(table, claim_count):
    """Claim the best columns of each decade, and return those that pass with their next decade."""
    rows = []
    for start in range(0, len(table) - 2 * DECADE + 1, STEP):
        window = table.iloc[start : start + 2 * DECADE].dropna(axis=1)
        before, after = window.iloc[:DECADE], window.iloc[DECADE:]
        for column in (before.mean() / before.std()).nlargest(claim_count).index:
            claim = evaluate(before.to_numpy(), 12, window.columns.get_loc(column))
            if claim.fwer <= LEVEL:
                later = after[column].mean() / after[column].std() * 12**0.5
                estimates = claim.sharpe, claim.forecast_sharpe, claim.forecast_decay
                rows.append((column, after.index[0], later, *estimates, *claim.forecast_interval))
    columns = ["column", "start", "later", "backtest", "forecast", "decay", "low", "high"]
    return pd.DataFrame(rows, columns=columns)


def summarize_splits(name, splits):
    """The interval is widened by the sampling error of the later Sharpe ratio."""
    error, undecayed = splits.later - splits.forecast, splits.forecast + splits.decay
    width = np.where(error > 0, splits.high - splits.forecast, splits.forecast - splits.low)
    sampling_error = np.sqrt((12 + splits.later**2 / 2) / DECADE)
    coverage = np.mean(error.abs() <= np.hypot(width, COVERAGE_Z * sampling_error))
    retention = splits.later @ undecayed / (undecayed @ undecayed)
    estimates = splits.backtest, splits.backtest / 2, splits.forecast
    errors = [(splits.later - estimate).abs().mean() for estimate in estimates]
    return name, len(splits), retention, *errors, coverage


def main(paths):
    pairs = [pd.DataFrame(returns) for _, returns, per_year in load_real_sweeps() if per_year == 12]
    splits = pd.concat(evaluate_splits(table, 5) for table in pairs).infer_objects()
    groups = {"pairs of French's portfolios": splits}
    for path in paths:
        table = pd.read_csv(path, index_col=0, parse_dates=True)["1953":] / 100
        splits = evaluate_splits(table.set_axis(range(table.shape[1]), axis=1), 20)
        groups["anomalies, fitted"] = splits[splits.column % 2 == 0]
        groups["anomalies, held out"] = held_out = splits[splits.column % 2 == 1]
        groups["held out, from 1993"] = held_out[held_out.start >= "1993"]
    headers = ["Claims", "Count", "Kept", "Backtest", "Half of it", "Forecast", "Covered"]
    print(tabulate([summarize_splits(*g) for g in groups.items()], headers, "github", ".2f"))


if __name__ == "__main__":
    main(sys.argv[1:])
