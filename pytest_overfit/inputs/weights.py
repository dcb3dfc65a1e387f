"""From target weights and asset prices to a trial. docs/recording.md states the conventions."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pytest_overfit.inputs.auxiliary_series import subtract_benchmark
from pytest_overfit.inputs.panels import AssetPanel, read_panel
from pytest_overfit.inputs.table import Column, Table
from pytest_overfit.inputs.validation import validate_table
from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.stats.holdings import Rebalances, run_backtest
from pytest_overfit.trials.dates import DAY, format_date, format_period, normalize_dates
from pytest_overfit.trials.model import Series, Trial, TrialMetadata, WeightsProfile
from pytest_overfit.trials.params import redact_name
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import suggest_choice

# Stands for a price of 0, so that dividing a weight of 0 by it gives 0.
MIN_PRICE = 1e-200
# The median size of a sample of asset returns is below this, if they are fractions.
MAX_TYPICAL_RETURN, SAMPLE_SIZE = 0.25, 10_000


class AssetMarket(NamedTuple):
    data: Any
    are_returns: bool
    columns: Sequence[Hashable] | None = None

    def compute_returns(self, weights: Any) -> Series:
        """Return the returns on a placebo, on which a weight without a price is not held."""
        plan, dates, _ = _plan_rebalances(weights, self, is_strict=False)
        return Series(run_backtest(plan).returns, dates)

    def build_trial(self, weights: Any, benchmark: Any = None) -> Trial:
        """Return the trial that holds `weights` from each of their closes, less `benchmark`."""
        plan, dates, assets = _plan_rebalances(weights, self, is_strict=True)
        backtest = run_backtest(plan)
        returns, delayed = backtest.returns, backtest.delayed_returns
        turnover = np.zeros(len(returns))
        turnover[plan.rows - plan.rows[0]] = backtest.turnover
        columns = [Column("the portfolio", {})] * 2
        table = validate_table(Table(np.column_stack([returns, delayed]), dates, columns))
        if benchmark is not None:
            if dates is None and np.ndim(benchmark) and len(benchmark) > len(returns):
                benchmark = np.asarray(benchmark)[-len(returns) :]
            table = subtract_benchmark(table, benchmark, None)
        returns, delayed = table.values.T.copy()
        durations = np.diff(plan.rows, append=len(plan.prices) - 1)
        largest, total = int(backtest.profits.argmax()), backtest.profits.sum()
        profile = WeightsProfile(
            gross=float(np.average(backtest.gross, weights=durations)),
            net=float(np.average(backtest.net, weights=durations)),
            delayed_mean=delayed.mean(),
            delayed_square=np.mean(delayed**2),
            largest_asset=redact_name(assets[largest]) if total > 0 and len(assets) > 1 else None,
            largest_share=backtest.profits[largest] / total if total > 0 else None,
            delisting_count=backtest.delisting_count,
        )
        metadata = TrialMetadata(benchmark=table.metadata.benchmark, weights=profile.to_text())
        return Trial("", {}, Series(returns, table.dates, turnover), None, metadata)


def _plan_rebalances(
    data: Any, market: AssetMarket, *, is_strict: bool
) -> tuple[Rebalances, IntArray | None, list[str]]:
    """Return the rebalances, the dates of their returns, and the assets."""
    targets = _fill_weights(read_panel(data, "weights"), is_strict=is_strict)
    noun, names = "asset_returns" if market.are_returns else "prices", targets.assets or []
    panel = read_panel(market.data, noun, market.columns, () if targets.is_series else names)
    weights, prices, assets = _match_assets(targets, panel)
    dates, weight_dates = panel.dates, targets.dates
    rows: IntArray
    if dates is None or weight_dates is None:
        if len(weights) != len(prices):
            raise OverfitError(
                f"the weights have {len(weights):,} rows and the prices {len(prices):,}; give both "
                "dates, or the same length"
            )
        indices = targets.row_index, panel.row_index
        is_shifted = all(index is not None for index in indices) and not indices[0].equals(
            indices[1]
        )
        if is_shifted or targets.was_unsorted or panel.was_unsorted:
            raise OverfitError(
                "the weights and the prices cannot be matched by row, since their indexes differ "
                "or are not in date order; give both dates"
            )
        dates, rows = weight_dates if dates is None else dates, np.arange(len(weights))
    else:
        if market.are_returns and (is_earlier := weight_dates < dates[0]).any():
            # The first return is earned by the weights before it.
            prices = np.vstack([prices[:1] * np.nan, prices])
            dates = np.append(weight_dates[is_earlier][-1], dates)
        rows, dates = _locate_closes(weight_dates, dates, weights)
    # The last of the weights for one close applies. Those of the last close earn nothing.
    is_used = (np.diff(rows, append=len(prices)) > 0) & (rows < len(prices) - 1)
    is_used &= np.logical_or.accumulate(~np.isnan(weights[:, 0]))
    if not len(used := np.flatnonzero(is_used)):
        raise OverfitError("no weights are dated before the last price, so there are no returns")
    is_range = used[-1] - used[0] + 1 == len(used)
    weights, rows = weights[used[0] : used[-1] + 1] if is_range else weights[used], rows[used]

    def format_cell(row: int, column: int) -> str:
        return f"'{assets[column]}' on {format_period(dates, row)}"

    prices, is_missing = _to_levels(prices) if market.are_returns else prices, None
    if not prices.min() > 0 or np.isinf(prices.max()):
        if (is_invalid := (prices < 0) | np.isinf(prices)).any():
            rule = "-1 or more, as a fraction" if market.are_returns else "0 or more"
            cell = format_cell(*np.argwhere(is_invalid)[0])
            raise OverfitError(f"{noun}: the value of {cell} must be finite and {rule}")
        if (is_unpriced := ~(prices > 0)[rows] & (weights != 0)).any():
            if is_strict:
                index, column = np.argwhere(is_unpriced)[0]
                raise OverfitError(
                    f"there is a weight of {weights[index, column]:.3g} in "
                    f"{format_cell(rows[index], column)}, and no price. Give the price, or no "
                    "weight: weights.where(prices > 0, 0)"
                )
            weights = np.where(is_unpriced, 0, weights)
        is_missing = np.isnan(prices)
        prices = np.fmax(pd.DataFrame(prices, copy=False).ffill().to_numpy(), MIN_PRICE)
    dates = None if dates is None else dates[rows[0] + 1 :]
    return Rebalances(weights, rows, prices, is_missing), dates, assets


def _fill_weights(targets: AssetPanel, *, is_strict: bool) -> AssetPanel:
    """Set missing weights to 0, except in the empty rows before the first weights."""
    values = targets.values
    if np.isfinite((values @ np.ones(values.shape[1])).sum()):
        return targets
    is_missing = np.isnan(values) if is_strict else ~np.isfinite(values)
    is_empty = is_missing.all(axis=1)
    is_warmup = np.logical_and.accumulate(is_empty)
    is_invalid = np.isinf(values).any(axis=1) | (is_empty & ~is_warmup)
    if is_strict and len(rows := np.flatnonzero(is_invalid[:-1])):
        period = format_period(targets.dates, rows[0])
        raise OverfitError(
            f"the weights of {period} are all missing, which could mean cash or no trade. Use "
            "fillna(0) to hold cash, or dropna(how='all') to keep the positions"
            if is_empty[rows[0]]
            else f"a weight of {period} is infinite"
        )
    is_missing[is_warmup] = False
    return targets._replace(values=np.where(is_missing, 0, values))


def _match_assets(
    targets: AssetPanel, market: AssetPanel
) -> tuple[FloatArray, FloatArray, list[str]]:
    """Return the weights, and the prices and names of their assets."""
    weights, prices, names = targets.values, market.values, targets.assets
    is_anonymous = targets.is_series or market.is_series or market.assets == [""]
    is_single = weights.shape[1] == prices.shape[1] == 1 and is_anonymous
    if names is None or market.assets is None or is_single:
        if weights.shape[1] != prices.shape[1]:
            raise OverfitError(
                f"the weights have {weights.shape[1]:,} assets and the prices {prices.shape[1]:,}; "
                "name the columns of both"
            )
        names = names or market.assets or [f"column {i}" for i in range(weights.shape[1])]
        return weights, prices, names
    for noun, labels in (("weights", names), ("prices", market.assets)):
        name, count = Counter(labels).most_common(1)[0]
        if count > 1:
            raise OverfitError(f"the {noun} have {count} columns for '{name}'")
    if names == market.assets:
        return weights, prices, names
    columns = pd.Index(market.assets).get_indexer(names)
    for row, index in np.argwhere(np.abs(weights[:, columns < 0]) > 0)[:1].tolist():
        name = names[np.flatnonzero(columns < 0)[index]]
        period = format_period(targets.dates, row)
        hint = suggest_choice(name, market.assets)
        raise OverfitError(f"there is a weight in '{name}' on {period}, and no price; {hint}")
    return weights, prices[:, columns], names


def _locate_closes(
    weight_dates: IntArray, dates: IntArray, weights: FloatArray
) -> tuple[IntArray, IntArray]:
    """Return the row of the first close that is not before each weight date, and the closes."""
    closes = normalize_dates(dates)
    is_daily = not (closes % DAY).any()
    # Where both have a time of day, weights from after a close must not trade at it.
    has_times = (dates % DAY).any() and (weight_dates % DAY).any()
    rows = np.searchsorted(dates, weight_dates)
    if is_daily:
        weight_dates = normalize_dates(weight_dates)
        rows = rows if has_times else np.searchsorted(closes, weight_dates)
    if not is_daily and not ((days := normalize_dates(weight_dates)) % DAY).any():
        # Among intraday prices, daily weights trade at the last close of their day.
        last_rows = np.searchsorted(closes, days + DAY) - 1
        is_timed = np.isin(weight_dates, closes) & (weight_dates != days)
        rows = np.where(is_timed, rows, np.maximum(last_rows, rows))
    # One date outside the prices is a label such as the end of the month.
    for is_outside in (weight_dates < closes[0], weight_dates > closes[-1]):
        active = weight_dates[is_outside][(np.abs(weights[is_outside]) > 0).any(axis=1)]
        if len(active) > 1:
            raise OverfitError(
                f"there are weights from {format_date(active[0])} to {format_date(active[-1])}, "
                f"and prices only from {format_date(closes[0])} to {format_date(closes[-1])}"
            )
    return rows, closes


def _to_levels(returns: FloatArray) -> FloatArray:
    """Compound `returns`. An asset has a price in a period with a return, and in the one before."""
    is_missing = np.isnan(returns)
    sample = np.abs(returns[~is_missing][:: returns.size // SAMPLE_SIZE + 1])
    if sample.any() and np.median(sample[sample > 0]) > MAX_TYPICAL_RETURN:
        raise OverfitError("asset_returns look like percentages or prices; give 0.01 for 1%")
    levels = np.cumprod(np.where(is_missing, 1, 1 + returns), axis=0)
    is_missing[:-1] &= is_missing[1:].copy()
    levels[is_missing] = np.nan
    return levels
