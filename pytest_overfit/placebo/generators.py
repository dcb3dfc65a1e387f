"""Placebo generators. Each is a deterministic function of its arguments.

A random sign preserves or mirrors each log return. All assets share the sign, which preserves
volatility clustering and correlations. A bar's gap and body get independent signs, so that
neither predicts the other.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from pytest_overfit.placebo.market import FrameLayout, LogReturns, Market
from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray

type ColumnSelector = Callable[[FrameLayout], list[int]]  # Must be picklable.

SEED = 20_240_611
# The fraction of a placebo's random drift that is removed. This adds power for mostly long
# strategies; with a larger value, small asymmetries of the real market count as skill.
DRIFT_CORRECTION = 1 / 3
MIN_RETURN = -0.99  # Mirroring a return of +100% would give a price of zero.
MAX_CATEGORIES = 12
INTRABAR_STEP_COUNT = 4
BROWNIAN_RANGE = (8 / np.pi) ** 0.5  # The mean range of a standard Brownian motion (Feller, 1951).
DAMPING_FACTOR = 0.02  # Multiplies the log returns of damped (nearly flat) periods.
MAX_PERIOD_DRIFT, MAX_TOTAL_DRIFT = 0.005, 1.5  # Of an asset's log price in `replace_future`.
# The first move of another future, in typical returns, and its maximum.
SHOCK_SCALE, MAX_SHOCK = 25, 0.3
# In another future, other columns are extreme for this many periods, and assets then delist.
EXTREME_PERIODS = 5


def create_rng(*stream: int) -> np.random.Generator:
    return np.random.default_rng([SEED, *stream])


def draw_random_signs(market: Market, rng: np.random.Generator) -> FloatArray:
    """Return 1 or -1 for each leg of each period."""
    return rng.integers(2, size=(len(market.log_returns.legs), 1, market.n_periods)) * 2.0 - 1


def generate_with_drift(market: Market, run_index: int) -> Any:
    """Mirror simple returns about each asset's mean return. Zero returns remain zero.

    Mirrored log returns would drift faster when volatile, a bias in favour of volatility timing.
    """
    signs = draw_random_signs(market, create_rng(0, run_index))
    is_nonzero = market.log_returns.legs != 0
    counts = np.maximum(np.count_nonzero(is_nonzero, axis=2, keepdims=True), 1)
    returns = np.expm1(market.log_returns.legs)
    drift = returns.sum(axis=2, keepdims=True) / counts
    returns -= drift
    returns *= signs
    returns *= is_nonzero
    returns += drift - DRIFT_CORRECTION * returns.sum(axis=2, keepdims=True) / counts
    returns *= is_nonzero
    legs = np.log1p(np.maximum(returns, MIN_RETURN, out=returns), out=returns)
    return market.build_placebo(LogReturns(legs, _mirror_wicks(market, signs)))


def apply_weights(market: Market, weights: FloatArray) -> Any:
    """Turn log return x into the simple return w tanh(x). Wicks scale by w^2, so shapes vary."""
    weights = np.broadcast_to(weights, market.log_returns.legs.shape)
    wicks = _mirror_wicks(market, weights)
    legs = np.log1p(weights * np.tanh(market.log_returns.legs))
    return market.build_placebo(
        LogReturns(legs, wicks if wicks is None else wicks * weights[1] ** 2)
    )


def generate_driftless(
    market: Market, weights: FloatArray, run_index: int, *, in_logs: bool
) -> Any:
    """Return a martingale: log return x becomes the return w tanh(x), or `in_logs` log return w x.

    Mirrored highs and lows would preserve intrabar momentum or reversal, from which valid stop
    and limit orders profit. So the body of a bar is a Brownian path with the real bar's range.
    """
    legs, wicks = market.log_returns
    steps = weights * (legs if in_logs else np.tanh(legs))
    if wicks is not None:
        scales = weights[1] * np.copysign(np.abs(legs[1]) + wicks.sum(axis=0), legs[1])
        path = _draw_brownian_bars(market.n_periods, create_rng(1, run_index))[:, None]
        path = path * np.tanh(scales / BROWNIAN_RANGE)
        path = path if in_logs else np.maximum(path, MIN_RETURN)
        steps[1], path = path[0], path if in_logs else np.log1p(path)
        extremes = np.array([path.max(axis=0), -path.min(axis=0)])
        wicks = extremes - np.maximum([path[0], -path[0]], 0)
    return market.build_placebo(LogReturns(steps if in_logs else np.log1p(steps), wicks))


def _draw_brownian_bars(count: int, rng: np.random.Generator) -> FloatArray:
    """Return the end, the maximum and the minimum of `count` standard Brownian paths.

    A bridge from a to b with variance v exceeds m with probability exp(-2 (m - a) (m - b) / v).
    """
    variance = 1 / INTRABAR_STEP_COUNT
    steps = rng.normal(0, variance**0.5, (INTRABAR_STEP_COUNT, count))
    ends = steps.cumsum(axis=0)
    reach = np.sqrt(steps**2 + 2 * variance * rng.standard_exponential((2, *steps.shape))) / 2
    middle = ends - steps / 2
    return np.array([ends[-1], (middle + reach[0]).max(axis=0), (middle - reach[1]).min(axis=0)])


def scale_returns(market: Market, factors: FloatArray) -> Any:
    """Multiply each period's real log returns by its entry in `factors`."""
    legs, wicks = market.log_returns
    wicks = None if wicks is None else wicks * factors
    return market.build_placebo(LogReturns(legs * factors, wicks))


def replace_future(
    market: Market, cutoff: int, run_index: int, direction: int = 1, *, can_delist: bool = True
) -> Any:
    """Replace the data after period `cutoff`, except the next open, at which valid code may trade.

    The future differs in every way that code could read. It starts with a shock and with extreme
    values in the other columns, up or down as `direction` is 1 or -1. Its returns are mirrored,
    rescaled and given a drift. If real assets delist, so do some of those that survived.
    """
    rng = create_rng(2, run_index)
    signs = draw_random_signs(market, rng)
    scales = np.full(market.n_periods, 0.5 if run_index % 2 else 1.5)
    signs[..., : cutoff + 1] = scales[: cutoff + 1] = 1
    weights, wicks = signs * scales, _mirror_wicks(market, signs)
    if wicks is not None:
        weights[0, :, cutoff + 1], wicks = 1, wicks * scales
    legs, is_future = market.log_returns.legs * weights, np.arange(market.n_periods) > cutoff
    drift = min(MAX_PERIOD_DRIFT, MAX_TOTAL_DRIFT / is_future.sum())
    sides = direction * np.append(1, rng.choice([-1, 1], legs.shape[1] - 1))
    legs[-1] += drift * (sides * rng.random(len(sides)))[:, None] * is_future * (legs[-1] != 0)
    legs[-1, :, cutoff + 1] = sides * np.minimum(SHOCK_SCALE * market.volatilities, MAX_SHOCK)
    last_periods = None
    if can_delist and (market.last_periods < market.n_periods - 1 - EXTREME_PERIODS).any():
        is_listed = legs[-1, :, : cutoff + 1].any(axis=1)
        last_periods = np.where(is_listed & (sides < 0), cutoff + EXTREME_PERIODS, market.n_periods)
        last_periods[market.last_periods.argmax()] = market.n_periods  # This keeps every date.
    transform = partial(_replace_columns, cutoff=cutoff, direction=direction, rng=rng)
    return market.build_placebo(LogReturns(legs, wicks), cutoff, transform, last_periods)


def replace_bar(
    market: Market, asset: int, period: int, shape: tuple[float, float], *, damp_future: bool
) -> Any:
    """Replace one bar. `shape` is its half range, and its close as a signed fraction of that."""
    half_range, close_fraction = shape
    legs, wicks = deepcopy(market.log_returns)
    legs[:, asset, period] = 0
    body = legs[-1, asset, period] = np.log1p(close_fraction * half_range)
    scale = DAMPING_FACTOR if damp_future else 1
    legs[..., period + 1 :] *= scale
    if wicks is not None:
        high, low = np.log1p(half_range), np.log1p(-half_range)
        wicks[:, asset, period] = high - max(body, 0), min(body, 0) - low
        wicks[..., period + 1 :] *= scale
    return market.build_placebo(LogReturns(legs, wicks), period - 1)


def replace_with_gap(market: Market, period: int, gap: float) -> Any:
    """Make every asset move by `gap` before `period` opens and not within it, and damp the rest."""
    legs, wicks = deepcopy(market.log_returns)
    scales = np.heaviside(np.arange(market.n_periods - period), 0) * DAMPING_FACTOR
    legs[..., period:] *= scales
    legs[0, :, period] = np.log1p(gap)
    if wicks is not None:
        wicks[..., period:] *= scales
    return market.build_placebo(LogReturns(legs, wicks), period - 1)


def perturb_columns(market: Market, mask: BoolArray, select: ColumnSelector) -> Any:
    """Resample, in the periods of `mask`, the non-price columns that `select` returns."""
    rng = create_rng(7)

    def transform(layout: FrameLayout, out: FloatArray) -> None:
        rows = np.flatnonzero(mask.take(layout.periods, mode="clip"))
        _resample_columns(layout, out, rows, select(layout), rng)

    return market.build_placebo(market.log_returns, market.n_periods, transform)


def _mirror_wicks(market: Market, signs: FloatArray) -> FloatArray | None:
    wicks = market.log_returns.wicks
    return None if wicks is None else np.where(signs[1] > 0, wicks, wicks[::-1])


def _replace_columns(
    layout: FrameLayout, out: FloatArray, cutoff: int, direction: int, rng: np.random.Generator
) -> None:
    rows = np.flatnonzero(layout.periods > cutoff)
    first_rows = rows[layout.periods[rows] <= cutoff + EXTREME_PERIODS]
    for column in _resample_columns(layout, out, rows, layout.unknown_columns, rng):
        extreme = (np.fmax if direction > 0 else np.fmin).reduce(layout.frame.values[column])
        out[column, first_rows] = extreme


def _resample_columns(
    layout: FrameLayout,
    out: FloatArray,
    rows: IntArray,
    columns: list[int],
    rng: np.random.Generator,
) -> list[int]:
    """Overwrite `rows` with random rows of the same asset, halved unless categorical.

    Return the `columns` that were changed. A counter is a calendar, so it is not.
    """
    frame, codes = layout.frame, layout.frame.asset_codes
    order, counts = np.argsort(codes, kind="stable"), np.bincount(codes)
    offsets = (rng.random(len(rows)) * counts[codes[rows]]).astype(int)
    source_rows = order[(np.cumsum(counts) - counts)[codes[rows]] + offsets]
    columns = [column for column in columns if not _is_counter(frame.values[column])]
    for column in columns:
        original, sample = frame.values[column, rows], frame.values[column, source_rows]
        sample = np.where(np.isnan(original + sample), original, sample)
        if len(np.unique(sample[:256])) > MAX_CATEGORIES:
            sample = sample / 2 if frame.dtypes[column].kind == "f" else np.ceil(sample / 2)
        out[column, rows] = sample
    return columns


def _is_counter(values: FloatArray) -> bool:
    return bool(np.all(values[1:] >= values[:-1]) and np.all(values == np.floor(values)))
