"""The returns of a portfolio that trades to target weights at some closes, and drifts between."""

from typing import NamedTuple

import numpy as np

from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray, iter_slices

# Data is processed in contiguous tiles of this many values, which stay in the cache.
TILE_VALUES = 150_000


class Rebalances(NamedTuple):
    """Target `weights` (rebalances by assets) at the increasing `rows` of `prices`."""

    weights: FloatArray
    rows: IntArray
    prices: FloatArray
    """Periods by assets, above 0. A missing price holds the previous one."""
    is_missing: BoolArray | None


class Backtest(NamedTuple):
    returns: FloatArray
    delayed_returns: FloatArray
    """These have one value for each period after the first rebalance."""
    turnover: FloatArray
    gross: FloatArray
    net: FloatArray
    """These have one value for each rebalance."""
    profits: FloatArray
    """The sum of each asset's contributions to the returns between rebalances."""
    delisting_count: int


def run_backtest(plan: Rebalances) -> Backtest:
    """Turnover is the distance of each target from the previous one, after that has drifted."""
    weights, prices = plan.weights, plan.prices
    bounds = np.append(plan.rows, len(prices) - 1)
    late_bounds = np.minimum(bounds + 1, len(prices) - 1)
    values, late_values, turnover, gross, net = np.zeros((5, len(weights)))
    profits, (count, asset_count) = np.zeros(prices.shape[1]), weights.shape
    is_by_asset = prices.strides[0] < prices.strides[1]
    tiles = list(
        iter_slices(asset_count, TILE_VALUES // len(prices) + 1 if is_by_asset else asset_count)
    )
    for block in iter_slices(count, count if is_by_asset else TILE_VALUES // asset_count + 1):
        following = slice(block.start + 1, block.stop + 1)
        closes, late_closes = (rows[block.start : block.stop + 1] for rows in (bounds, late_bounds))
        for tile in tiles:
            targets = weights[block, tile]
            growth, late_growth = _compute_growth(prices[:, tile], closes, late_closes)
            net[block] += targets @ np.ones(targets.shape[1])
            values[block] += np.einsum("ti,ti->t", targets, growth)
            late_values[block] += np.einsum("ti,ti->t", targets, late_growth)
        values[block] += 1 - net[block]
        scales = 1 / _exclude_ruin(values[block, None])
        for tile in tiles:
            targets, next_targets = weights[block, tile], weights[following, tile]
            if len(tiles) > 1:
                growth, _ = _compute_growth(prices[:, tile], closes, late_closes)
            holdings, ones = np.multiply(growth, targets, out=growth), np.ones(targets.shape[1])
            profits[tile] += np.ones(len(targets)) @ holdings - np.ones(len(targets)) @ targets
            holdings *= scales
            trades = holdings[: len(next_targets)]
            trades -= next_targets
            turnover[following] += np.abs(trades, out=trades) @ ones
            gross[block] += np.abs(targets, out=holdings) @ ones
    late_values += 1 - net
    turnover[0] = gross[0]
    returns, delisting_count = _compute_returns(plan, bounds, values, net)
    late_returns, _ = _compute_returns(plan, late_bounds, late_values, net)
    return Backtest(
        returns, np.append(0, late_returns), turnover, gross, net, profits, delisting_count
    )


def _compute_growth(
    prices: FloatArray, closes: IntArray, late_closes: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return the ratios of consecutive prices at `closes`, and at `late_closes`."""
    start, end = closes[0], closes[-1]
    if end - start >= len(closes):
        early, late = prices[closes], prices[late_closes]
        return early[1:] / early[:-1], late[1:] / late[:-1]
    # With a trade at every close, the two schedules share their ratios.
    ratios = np.empty_like(prices[start : end + 1])
    ratios[-1] = prices[late_closes[-1]] / prices[end]
    np.divide(prices[start + 1 : end + 1], prices[start:end], out=ratios[:-1])
    return ratios[:-1], ratios[1:]


def _exclude_ruin(values: FloatArray) -> FloatArray:
    """Return a divisor with which a portfolio that has lost its capital holds and earns nothing."""
    return np.where(values > 0, values, np.inf)


def _compute_returns(
    plan: Rebalances, bounds: IntArray, final_values: FloatArray, net: FloatArray
) -> tuple[FloatArray, int]:
    """Return each period's return, and the number of positions that outlast their prices.

    Each unit of capital that is invested at one of `bounds` is worth `final_values` at the next.
    """
    weights, _, prices, is_missing = plan
    first, lengths = bounds[0], np.diff(bounds)
    returns = np.repeat(final_values - 1, lengths)
    for index in np.flatnonzero(lengths > 1).tolist():
        start, end = bounds[index : index + 2]
        values = 1 - net[index] + prices[start : end + 1] @ (weights[index] / prices[start])
        returns[start - first : end - first] = np.diff(values) / _exclude_ruin(values[:-1])
    if is_missing is None:
        return returns, 0
    # A position that has no price when it should be sold is sold at its next price.
    delisting_count, scales = 0, 1 / _exclude_ruin(final_values)
    for index, asset in np.argwhere(is_missing[bounds[1:]] & (weights != 0)).tolist():
        (start, end), column = bounds[index : index + 2], prices[:, asset]
        if (resumed := end + is_missing[end:, asset].argmin()) == end:
            delisting_count += 1
        else:
            units = weights[index, asset] / column[start] * scales[index]
            returns[resumed - first - 1] += units * (column[resumed] - column[end])
    return returns, delisting_count
