"""Statistical tests of what a column holds. Rows are in time order."""

import numpy as np

from pytest_overfit.inputs.table import MAX_MAGNITUDE, are_integers
from pytest_overfit.stats.arrays import BoolArray, FloatArray
from pytest_overfit.stats.profile import FLAT_RTOL
from pytest_overfit.trials.alignment import compute_correlation

MIN_SIGN_SHARE = 0.02
MAX_RETURN_PERSISTENCE = 0.9
MAX_TYPICAL_CHANGE = 0.15
SAME_TRIAL_CORRELATION = 0.95
# This many differences share a sign by chance with probability 1 in 2,000.
MIN_COST_COUNT = 12
# Differences below this share of the operands are rounding error, not returns.
ROUNDING_RTOL = 1e-13
MIN_SAMPLE_SIZE = 8
SAMPLED_PAIRS = 200
MIN_LEVEL_PERSISTENCE = 0.7
# A position drifts between rare jumps, so its median step is below this share of the RMS step.
# For normal steps the share is 0.67.
MAX_HELD_STEP = 0.35
POSITION_VALUES = "position values or weights (each value is held until a jump)"
# Annualised fractions. Cryptocurrencies reach 2; a strategy in percent is seldom below 2.5%.
MAX_ANNUAL_VOLATILITY = 2.5
MAX_ANNUAL_RATE, MAX_PERIOD_RATE = 0.5, 0.05
# Counts and positions have at most one distinct value per this many rows.
MIN_ROWS_PER_VALUE = 10
MIN_PRICE_CORRELATION, MIN_SIGN_CORRELATION = 0.998, 0.85
MAX_RATE_MEDIAN, MAX_RATE_VALUE, MAX_RATE_STEP_RATIO = 0.6, 1.5, 0.6
MAX_NEGATIVE_RATE_RATIO = 0.25
MIN_GROSS_RETURN_MEAN, MIN_PRICE_MEAN_TO_SD = 0.5, 8
# A random walk has n (1 - rho) below 20 about 99 times in 100.
MIN_WALK_PERSISTENCE, MAX_WALK_STATISTIC = 0.93, 20
# The sample size, and the bound on the von Neumann ratio, of two tests of autocorrelation.
MIN_WALK_SIZE, MAX_WALK_STEP_RATIO = 20, 0.5
MIN_MEMORYLESS_SIZE, MIN_MEMORYLESS_RATIO = 50, 1.4


def are_return_like(values: FloatArray) -> BoolArray:
    """Return, for each column, whether it has both signs, low persistence and is no position."""
    values = np.where(np.abs(values) < MAX_MAGNITUDE, values, 0)
    gains, losses = (values > 0).sum(axis=0), (values < 0).sum(axis=0)
    mean_square_step = np.square(np.diff(values, axis=0)).sum(axis=0) / len(values)
    mask = np.minimum(gains, losses) > MIN_SIGN_SHARE * (gains + losses)
    mask &= mean_square_step > 2 * (1 - MAX_RETURN_PERSISTENCE) * values.var(axis=0)
    is_integer = are_integers(values)
    for column in np.flatnonzero(is_integer & mask & ~is_integer.all()).tolist():
        mask[column] = not is_discrete(values[:, column])
    return np.asarray(mask)


def is_discrete(values: FloatArray) -> bool:
    return len(np.unique(values)) <= len(values) / MIN_ROWS_PER_VALUE


def is_curve_like(values: FloatArray) -> bool:
    """Return whether `values` are positive, change both ways by small steps, and are no count."""
    values = values[np.abs(values) < MAX_MAGNITUDE]
    if len(values) < 3 or values.min() <= 0:
        return False
    changes = compute_growth(values)[1:]
    is_count = are_integers(values) and is_discrete(values)
    is_smooth = np.abs(changes).mean() < MAX_TYPICAL_CHANGE
    return bool(changes.min() < 0 < changes.max() and is_smooth and not is_count)


def is_nonstationary(values: FloatArray) -> bool:
    """Return whether `values` are as autocorrelated as a cumulative sum."""
    values = values[np.abs(values) < MAX_MAGNITUDE]
    return len(values) >= MIN_WALK_SIZE and _has_small_steps(values, MAX_WALK_STEP_RATIO)


def _has_small_steps(values: FloatArray, max_ratio: float) -> bool:
    return bool(np.square(np.diff(values)).mean() < max_ratio * values.var())


def compute_growth(levels: FloatArray) -> FloatArray:
    """Return the simple returns of `levels`, with NaN in the first row."""
    ratios = np.full(levels.shape, np.nan)
    is_valid = (levels > 1 / MAX_MAGNITUDE) & (levels < MAX_MAGNITUDE)
    np.divide(levels[1:], levels[:-1], out=ratios[1:], where=is_valid[1:] & is_valid[:-1])
    return np.asarray(ratios - 1)


def is_price_bar(bar: FloatArray, close: FloatArray, side: int) -> bool:
    """Return whether `bar` stays near `close`. `side` is 1 for highs and -1 for lows."""
    gaps = bar - close
    is_near = np.nansum(np.abs(gaps)) <= 3 * np.nansum(np.abs(np.diff(close)))
    return bool(is_near and np.mean(side * gaps < 0) < MIN_SIGN_SHARE)


def are_correlated(first: FloatArray, second: FloatArray) -> bool:
    """Return whether two series match in any units. Signs are compared too, since P&L scales."""
    sign_rho = _correlate_finite(np.sign(first), np.sign(second))
    return max(_correlate_finite(first, second), sign_rho) > SAME_TRIAL_CORRELATION


def is_net_of(net: FloatArray, gross: FloatArray) -> bool:
    """Return whether `net` tracks `gross`, is often lower and, rounding aside, never higher.

    Costs affect both gains and losses. A stop or a cap affects only one, so it is another trial.
    """
    mask = (np.abs(net) < MAX_MAGNITUDE) & (np.abs(gross) < MAX_MAGNITUDE)
    if mask.sum() < MIN_COST_COUNT:
        return False
    costs, tolerance = gross[mask] - net[mask], 1e-3 * gross[mask].std()
    charged = gross[mask][costs > tolerance]
    if costs.min() < -tolerance or len(charged) < MIN_COST_COUNT:
        return False
    has_both_signs = bool(charged.min() <= 0 <= charged.max())
    return has_both_signs and _correlate_finite(net, gross) > SAME_TRIAL_CORRELATION


def are_price_returns(returns: FloatArray, prices: FloatArray) -> bool:
    """Return whether `returns` are the simple or log returns of `prices`."""
    simple_returns = compute_growth(prices)
    correlations = (
        _correlate_finite(returns, r) for r in (simple_returns, np.log1p(simple_returns))
    )
    return max(correlations) > MIN_PRICE_CORRELATION


def _correlate_finite(first: FloatArray, second: FloatArray) -> float:
    mask = (np.abs(first) < MAX_MAGNITUDE) & (np.abs(second) < MAX_MAGNITUDE)
    return compute_correlation(first[mask], second[mask])


def matches_direction(returns: FloatArray, levels: FloatArray) -> bool:
    """Return whether the changes of `levels` have the signs of `returns`."""
    return _correlate_finite(np.sign(returns[1:]), np.sign(np.diff(levels))) > MIN_SIGN_CORRELATION


def compounds_to_levels(returns: FloatArray, levels: FloatArray, tolerance: float) -> bool:
    errors = np.abs(levels[1:] - levels[:-1] * (1 + returns[1:]))
    return bool(np.nansum(errors) < tolerance * np.nansum(levels[:-1]))


def is_cumulative(values: FloatArray) -> bool:
    steps = np.diff(values[~np.isnan(values)])
    return bool((steps >= 0).all() and (steps > 0).sum() > 2)


def find_level_column(values: FloatArray) -> tuple[int, str] | None:
    """Return the index and a description of the first column that looks like levels."""
    # Levels seldom change sign from one period to the next, which a sample shows cheaply.
    step = max(len(values) // SAMPLED_PAIRS, 1)
    products = np.multiply(values[:-1:step], values[1::step], dtype=float)
    is_candidate = 3 * (products < 0).sum(axis=0) <= (products > 0).sum(axis=0)
    for column in np.flatnonzero(is_candidate).tolist():
        series = values[:, column].astype(float)
        if description := _classify_levels(series[np.isfinite(series) & (series != 0)]):
            return column, description
    return None


def is_rate_like(values: FloatArray) -> bool:
    """Return whether `values` look like an interest rate: persistent, and far below 1."""
    observed = values[~np.isnan(values)]
    if len(observed) < MIN_SAMPLE_SIZE or np.isclose(observed[0], 1, 0.1):
        return False
    is_small = np.median(observed) < MAX_RATE_MEDIAN and observed.max() < MAX_RATE_VALUE
    is_positive = observed.min() >= -MAX_NEGATIVE_RATE_RATIO * observed.max()
    return bool(is_small and is_positive and _has_small_steps(observed, MAX_RATE_STEP_RATIO))


def is_period_rate(values: FloatArray) -> bool:
    return is_rate_like(values) and bool(np.nanmax(values) < MAX_PERIOD_RATE)


def find_memoryless_column(levels: FloatArray) -> int | None:
    """Return the index of the first column whose autocorrelation is too low for levels."""
    for column, series in enumerate(levels.T):
        values = series[~np.isnan(series)]
        steps = np.diff(values)
        is_testable = np.count_nonzero(steps) >= MIN_MEMORYLESS_SIZE
        if is_testable and np.square(steps).mean() > MIN_MEMORYLESS_RATIO * values.var():
            return column
    return None


def _classify_levels(values: FloatArray) -> str | None:
    if len(values) < MIN_SAMPLE_SIZE:
        return None
    mean, sd = values.mean(), values.std()
    if sd <= FLAT_RTOL * abs(mean):
        return None
    centred = (values - mean) / sd
    persistence = 1 - np.square(np.diff(centred)).mean() / 2
    if values.min() > 0:
        if persistence > MIN_LEVEL_PERSISTENCE:
            return "prices or an equity curve (never negative, and each value is near the last)"
        if mean > MIN_GROSS_RETURN_MEAN and mean > MIN_PRICE_MEAN_TO_SD * sd:
            return "prices, or gross returns from which 1 must be subtracted"
    is_walk = len(values) * (1 - persistence) < MAX_WALK_STATISTIC
    if is_walk and persistence > MIN_WALK_PERSISTENCE and not _is_rolling_sum(centred):
        return "cumulative returns or P&L (it is nonstationary, like a running total)"
    steps = np.abs(np.diff(values))
    is_held = np.median(steps) < min(
        MAX_HELD_STEP * float(np.sqrt(np.square(steps).mean())),
        MAX_TYPICAL_CHANGE * float(np.median(np.abs(values))),
    )
    return POSITION_VALUES if is_held and persistence > MIN_LEVEL_PERSISTENCE else None


def _is_rolling_sum(values: FloatArray) -> bool:
    """Return whether each change reverses at a fixed lag, unlike those of a random walk."""
    changes = np.diff(values)
    changes -= changes.mean()
    size = 2 ** (2 * len(changes)).bit_length()
    covariances = np.fft.irfft(np.abs(np.fft.rfft(changes, size)) ** 2)[: len(changes) // 2]
    return bool(covariances.min() < -max(0.3, 3.5 / np.sqrt(len(changes))) * covariances[0])


def is_percent_scale(values: FloatArray, periods_per_year: float) -> bool:
    """Return whether `values` are too large to be fractions, and so are percent or currency.

    As fractions they would lose more than everything in one period, have an annual volatility
    above 250%, or earn more than 50% a year as steadily as a Treasury bill.
    """
    observed = values[~np.isnan(values)]
    if not len(observed):
        return False
    minimum, mean, sd = observed.min(), observed.mean(), observed.std()
    is_rate = minimum >= 0 and mean > sd / 2
    return bool(
        minimum < -1
        or sd * np.sqrt(periods_per_year) > MAX_ANNUAL_VOLATILITY
        or (is_rate and mean * periods_per_year > MAX_ANNUAL_RATE)
    )
