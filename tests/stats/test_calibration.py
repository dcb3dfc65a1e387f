"""A short, seeded version of the calibration benchmark."""

import numpy as np
import pytest

from benchmarks.calibration import build_analysis, measure_error_rates
from benchmarks.worlds import NULL_SCENARIOS

RUNS = 160
SCENARIOS = [
    "left skew",
    "rare crashes",
    "three years monthly",
    "21-day overlap",
    "three years monthly, AR(1) 0.3",
    "AR(1) -0.4",
]


@pytest.mark.slow
def test_false_positive_rate_is_nominal_and_power_is_high():
    """Pool the scenarios, since RUNS is too small to distinguish 5% from 8% in one."""
    scores = [measure_error_rates(scenario, RUNS)[0] for scenario in SCENARIOS]
    false_positives, _, powers = np.transpose(scores)
    assert 0.03 < false_positives.mean() < 0.065
    assert powers.mean() > 0.88
    assert powers.min() > 0.72


@pytest.mark.parametrize("scenario", ["correlation 0.8", "three years monthly", "AR(1) 0.6"])
def test_expected_max_matches_mean_of_simulated_maxima(scenario):
    tables = [NULL_SCENARIOS[scenario](np.random.default_rng(seed)) for seed in range(400)]
    maxima = [(table.sum(axis=0) / np.linalg.norm(table, axis=0)).max() for table in tables]
    expected = [build_analysis(table).hurdle_score for table in tables[:40]]
    assert np.mean(expected) == pytest.approx(np.mean(maxima), abs=0.25 * np.std(maxima))
