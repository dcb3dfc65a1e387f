"""The difference between a challenger's Sharpe ratio and its incumbent's, as a series."""

from dataclasses import dataclass

import numpy as np

from pytest_overfit.analysis.assessment import Settings
from pytest_overfit.stats.arrays import FloatArray
from pytest_overfit.stats.profile import is_varying
from pytest_overfit.trials.dates import infer_periods_per_year
from pytest_overfit.trials.model import Series, Trial

# Standardised series that differ by less are one strategy, at another size or precision.
MIN_DIFFERENCE_SD = 1e-3


@dataclass(frozen=True, eq=False)
class Incumbent:
    name: str
    trial: Trial
    settings: Settings

    def get_period_rate(self, series: Series) -> float:
        """Return the risk-free rate for one period of `series`."""
        per_year = self.settings.periods_per_year or infer_periods_per_year(series.dates)
        return self.settings.risk_free_rate / per_year


def compare_sharpes(
    challengers: FloatArray, incumbent: FloatArray
) -> tuple[FloatArray, FloatArray, float]:
    """Return a series for each row of `challengers`, their Sharpe ratios and the incumbent's.

    The series is the difference of the two ratios plus each period's influence on it: for
    standardised returns z, z - SR (z^2 - 1) / 2. Its mean is the difference, and its long-run
    variance is that of Ledoit and Wolf (2008), so a test of its mean is their test. Leverage
    cancels, and the family's null applies to these series as it does to returns.
    """
    returns = np.vstack([challengers, incumbent])
    means, sds = returns.mean(axis=1, keepdims=True), returns.std(axis=1, keepdims=True)
    sds[~is_varying(sds, means)] = np.inf
    z, sharpes = (returns - means) / sds, means / sds
    influence = sharpes + z - sharpes * (z * z - 1) / 2
    differences = influence[:-1] - influence[-1]
    differences[(differences.std(axis=1) < MIN_DIFFERENCE_SD) | np.isinf(sds[:-1, 0])] = 0
    sharpes = sharpes[:, 0] * np.sqrt(1 - 1 / returns.shape[1])  # For the sample variance.
    return differences, sharpes[:-1], float(sharpes[-1])
