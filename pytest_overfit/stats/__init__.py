"""Statistical functions on arrays. docs/statistics.md lists the public ones."""

from typing import TYPE_CHECKING, Any

from pytest_overfit.utils import import_export

if TYPE_CHECKING:
    from pytest_overfit.stats.correlation import *  # noqa: F403
    from pytest_overfit.stats.formulas import *  # noqa: F403
    from pytest_overfit.stats.maxima import *  # noqa: F403

# They load on first use, because recording a trial needs this package and not SciPy.
_MODULES_BY_NAME = {
    "average_correlation_trials": "correlation",
    "effective_rank": "correlation",
    "k_eff": "correlation",
    "onc_clusters": "correlation",
    "participation_ratio": "correlation",
    "benchmark_sharpe_ratio": "formulas",
    "estimated_sharpe_ratio_z_statistics": "formulas",
    "expected_max_sharpe_ratio": "formulas",
    "false_discovery_rate": "formulas",
    "familywise_miss_rate": "formulas",
    "haircut_sharpe_ratio": "formulas",
    "minimum_backtest_length": "formulas",
    "minimum_track_record_length": "formulas",
    "precision": "formulas",
    "probabilistic_sharpe_ratio": "formulas",
    "recall": "formulas",
    "sharpe_variance_factor": "formulas",
    "strategy_type1_error_probability": "formulas",
    "strategy_type2_error_probability": "formulas",
    "theta_for_type2_error": "formulas",
    "approximate_expected_max": "maxima",
    "exact_expected_max": "maxima",
    "expected_max_chi2": "maxima",
    "generate_max_sharpe_ratios": "maxima",
    "inverse_expected_max_chi2": "maxima",
}
__all__ = sorted(_MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    return import_export(__name__, _MODULES_BY_NAME, name)


def __dir__() -> list[str]:
    return __all__
