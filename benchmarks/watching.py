"""False alarms and delays of the test that watches an approved claim.

An alarm is false if the true Sharpe ratio lost only the fraction that the forecast expects.

python -m benchmarks.watching [CLAIMS]
"""

import sys

import numpy as np
from tabulate import tabulate

from benchmarks.forecasting import relax_k_eff_tolerance
from pytest_overfit import evaluate
from pytest_overfit.stats.cusum import (
    CONTROL_LIMITS,
    CUSUM_SLACK,
    FORECAST_ERRORS,
    OVERSHOOT,
    run_cusum,
)
from pytest_overfit.stats.forecast import MEAN_DECAY

MONITORED_YEARS = 10


def draw_garch(rng, periods):
    """GARCH(1, 1) with Student's t shocks."""
    variance, values = 1.0, []
    for shock in (rng.standard_t(6, periods) / np.sqrt(1.5)).tolist():
        values.append(shock * variance**0.5)
        variance = 0.02 + 0.08 * values[-1] ** 2 + 0.9 * variance
    return np.array(values)


def make_overlapping(span):
    """Averages over the last few periods. They look `span` times less risky than they are."""
    return lambda rng, n: np.convolve(draw_normal(rng, n + span - 1), [1 / span] * span, "valid")


def draw_crashes(rng, periods):
    """Steady gains, and about two large losses a year."""
    return (rng.standard_normal(periods) - 8 * (rng.poisson(0.008, periods) - 0.008)) / 1.512**0.5


def draw_intermittent(rng, periods):
    """In the market for a quarter at a time, a third of the time."""
    positions = np.repeat(rng.random(periods // 63 + 1) < 1 / 3, 63)[:periods]
    return positions * rng.standard_normal(periods) * 3**0.5


def draw_normal(rng, periods):
    return rng.standard_normal(periods)


# Noise of unit long-run variance, periods a year, and years before the approval.
SCENARIOS = {
    "normal": (draw_normal, 252, 10),
    "fat tails (t, 3 degrees)": (lambda rng, n: rng.standard_t(3, n) / 3**0.5, 252, 10),
    "volatility clustering": (draw_garch, 252, 10),
    "rare crashes": (draw_crashes, 252, 10),
    "long spells out of the market": (draw_intermittent, 252, 10),
    "overlapping 5 days": (make_overlapping(5), 252, 10),
    "overlapping 21 days": (make_overlapping(21), 252, 10),
    "monthly": (draw_normal, 12, 10),
    "monthly, fat tails": (lambda rng, n: rng.standard_t(4, n) / 2**0.5, 12, 10),
    "normal, approved on 5 years": (draw_normal, 252, 5),
    "normal, approved on 20 years": (draw_normal, 252, 20),
}


def simulate_alarm_years(world, before, after_values, claims):
    """Claims by later Sharpe ratios; infinite without an alarm. Each has its own forecast."""
    noise, per_year, years = SCENARIOS[world]
    rng, edge, estimates = np.random.default_rng(before), 0.01 / np.sqrt(per_year), []
    for _ in range(claims):
        shocks = noise(rng, (years + MONITORED_YEARS) * per_year) / 100
        approved, later = np.split(shocks, [years * per_year])
        approved += before * edge
        assessment = evaluate(approved, per_year)
        forecast = assessment.forecast_sharpe, assessment.forecast_interval
        decay = assessment.forecast_decay
        alarms = [
            run_cusum(approved, later + a * edge, *forecast, per_year, decay=decay).alarm_index
            for a in after_values
        ]
        estimates.append([np.inf if alarm is None else (alarm + 1) / per_year for alarm in alarms])
    return np.array(estimates)


def build_row(world, claims):
    two, one = (
        simulate_alarm_years(world, s, ((1 - MEAN_DECAY) * s, s - 2, 0), claims) for s in (2, 1)
    )
    return (
        world,
        f"{np.isfinite([two[:, 0], one[:, 0]]).mean():.1%}",
        *(f"{np.median(years):.1f}" for years in (two[:, 1], one[:, 1])),
        *(f"{np.mean(one[:, 2] <= years):.0%}" for years in (5, MONITORED_YEARS)),
    )


@relax_k_eff_tolerance
def simulate_selected_trials(claims, trials=100, years=10, per_year=52):
    """For winners that pass, in searches with spread skill: the share of false alarms, and the
    median years to catch a fall of 2."""
    rng, alarms = np.random.default_rng(0), []
    while len(alarms) < claims:
        edges = rng.normal(0, 0.4, trials) / np.sqrt(per_year)
        returns = (draw_normal(rng, ((years + MONITORED_YEARS) * per_year, trials)) + edges) / 100
        assessment = evaluate(returns[: years * per_year], per_year)
        if assessment.fwer <= 0.05:
            approved, later = np.split(returns[:, int(assessment.trial)], [years * per_year])
            forecast = assessment.forecast_sharpe, assessment.forecast_interval
            stationary, degraded = (
                run_cusum(
                    approved,
                    later - fall / 100,
                    *forecast,
                    per_year,
                    assessment.k_eff,
                    assessment.forecast_decay,
                )
                for fall in (MEAN_DECAY * edges[int(assessment.trial)], 2 / per_year**0.5)
            )
            alarms.append(
                [
                    np.inf if w.alarm_index is None else w.alarm_index + 1
                    for w in (stationary, degraded)
                ]
            )
    stationary, degraded = np.transpose(alarms) / per_year
    return np.isfinite(stationary).mean(), np.median(degraded)


def simulate_control_limits(paths=20_000, steps=52):
    """By the forecast's error, the shortfall that 6% of Brownian motions exceed."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((MONITORED_YEARS * steps, paths), np.float32) / steps**0.5
    error_count = rng.standard_normal(paths, np.float32)
    for error in FORECAST_ERRORS:
        path = np.cumsum(noise + (error * error_count - CUSUM_SLACK) / steps, axis=0)
        peaks = (path - np.minimum.accumulate(np.minimum(path, 0))).max(axis=0)
        yield np.quantile(peaks, 0.94) + 2 * OVERSHOOT / steps**0.5


def main(claims):
    headers = ["returns", "false alarms", "years, 2 to 0", "years, 1 to -1"]
    headers += ["1 to 0 caught in 5 years", f"in {MONITORED_YEARS}"]
    rows = [build_row(world, claims) for world in SCENARIOS]
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n")
    print(
        "Winners of searches: {:.1%} false alarms, {:.1f} years\n".format(
            *simulate_selected_trials(claims)
        )
    )
    rows = zip(FORECAST_ERRORS, CONTROL_LIMITS, simulate_control_limits(), strict=True)
    print(tabulate(rows, ["forecast's error", "limit in use", "simulated"], "github", ".2f"))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 500)
