"""Convert the user's data to log returns on one timeline, and log returns back to that format."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from copy import deepcopy
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pytest_overfit.placebo import frames
from pytest_overfit.placebo.frames import CLOSE, HIGH, LOW, OPEN, ColumnKey, PriceFrame, PriceRole
from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.trials.dates import format_period
from pytest_overfit.utils.errors import OverfitError

MIN_PERIODS = 20
MAX_PRICE_COUNT = 100_000_000
ZERO_RETURN_TOLERANCE = 1e-14


class LogReturns(NamedTuple):
    """Log price changes. The last two axes are assets and periods."""

    legs: FloatArray
    """Close to close; for bars, close to open and then open to close."""
    wicks: FloatArray | None = None
    """For bars, the distances of the high and the low from the body."""


class FrameLayout(NamedTuple):
    """The mapping from a frame's prices to the market's (field, asset, period) array."""

    frame: PriceFrame
    periods: IntArray
    """For each row, the first period that is not earlier than it."""
    price_columns: list[int]
    flat_indices: IntArray
    """An index into the flattened array for each price column and row."""
    known_columns: list[int]
    """The other columns whose future values are known."""

    @property
    def unknown_columns(self) -> list[int]:
        """The columns that are neither prices nor known in advance."""
        others = {*self.price_columns, *self.known_columns}
        return [column for column in range(len(self.frame.labels)) if column not in others]


class Market:
    """Prices on one timeline, `dates` (None if undated). Undated frames are aligned at its end."""

    def __init__(
        self,
        data: Any,
        columns: Sequence[Hashable] | None = None,
        *,
        are_returns: bool = False,
        known_in_advance: Sequence[Hashable] = (),
    ) -> None:
        self.data, self.are_returns, self.columns = data, are_returns, columns
        parts: dict[frames.Label, Any]
        parts = {(key,): data[key] for key in data} if isinstance(data, Mapping) else {(): data}
        tables = [PriceFrame(part, key) for key, part in parts.items() if frames.is_tabular(part)]
        declared = frames.select_columns(
            frames.list_labels(tables), known_in_advance, "known_in_advance"
        )
        roles = frames.infer_price_roles(tables, columns, declared, are_returns=are_returns)
        if not roles:
            raise OverfitError(
                f"found no prices in the {type(data).__name__}: expected an array, a pandas or "
                "Polars series or frame of numbers, or a dict of those"
            )
        self._set_timeline([tables[index] for index in {index for index, _ in roles}])
        self._prices = self._build_layouts(tables, roles, declared)
        self.last_periods = (
            self.n_periods - 1 - np.isnan(self._prices[CLOSE, :, ::-1]).argmin(axis=1)
        )
        """For each asset, the last period in which it has a price."""
        self.log_returns = self._compute_log_returns()
        self.volatilities = self.log_returns.legs.sum(axis=0).std(axis=1)
        # Each column retains its NaNs and its ratio to the primary column: Adj Close to Close.
        self._ratios = [
            values * 0 + 1 if are_returns else values / self._prices.take(layout.flat_indices)
            for layout in self.layouts
            for values in [layout.frame.values[layout.price_columns]]
        ]
        self._has_missing_prices = any(np.isnan(ratios).any() for ratios in self._ratios)

    @property
    def unknown_columns(self) -> list[str]:
        return [
            " ".join(map(str, layout.frame.labels[column]))
            for layout in self.layouts
            for column in layout.unknown_columns
        ]

    def copy_data(self) -> Any:
        return deepcopy(self.data)

    def build_placebo(
        self,
        log_returns: LogReturns,
        cutoff: int = -1,
        transform: Callable[[FrameLayout, FloatArray], None] | None = None,
        last_periods: IntArray | None = None,
    ) -> Any:
        """Return data in the input's format, with prices built from `log_returns`.

        Prices up to period `cutoff` are bit-identical to the real ones. `transform` may modify
        each frame's non-price columns in place. Each asset is delisted after its entry in
        `last_periods`: by missing prices if the real data has any, and else by absent rows.
        """
        prices, parts = self._compute_prices(log_returns), {}
        if last_periods is not None:
            prices[:, np.arange(self.n_periods) > last_periods[:, None]] = np.nan
        for layout, ratios in zip(self.layouts, self._ratios, strict=True):
            frame, periods, columns, flat_indices, _ = layout
            values = frame_prices = prices.take(flat_indices)
            frame_prices *= ratios
            if cutoff >= 0:
                np.copyto(frame_prices, frame.values[columns], where=periods <= cutoff)
            if len(columns) < len(frame.values):
                values = frame.values.copy()
                values[columns] = frame_prices
                if transform:
                    transform(layout, values)
            parts[frame.key] = frame.copy_with_values(values)
            if last_periods is not None and columns and not self._has_missing_prices:
                is_delisted = np.isnan(frame_prices).all(axis=0)
                parts[frame.key] = frames.drop_rows(parts[frame.key], is_delisted)
        if not isinstance(self.data, Mapping):
            return parts[()]
        return {k: parts[k,] if (k,) in parts else deepcopy(v) for k, v in self.data.items()}

    def format_period(self, period: int) -> str:
        return format_period(self.dates, period)

    def _set_timeline(self, tables: list[PriceFrame]) -> None:
        dates = [frame.dates for frame in tables if frame.dates is not None]
        self.dates: IntArray | None = np.unique(np.concatenate(dates)) if dates else None
        max_row_count = max(len(frame.asset_codes) for frame in tables)
        self.n_periods = max_row_count if self.dates is None else len(self.dates)
        if self.n_periods < MIN_PERIODS:
            raise OverfitError(
                f"replay needs at least {MIN_PERIODS} rows of prices, got {self.n_periods}"
            )

    def _map_periods(self, frame: PriceFrame) -> IntArray:
        if self.dates is not None and frame.dates is not None:
            return np.searchsorted(self.dates, frame.dates)
        return np.arange(self.n_periods - len(frame.asset_codes), self.n_periods)

    def _build_layouts(
        self,
        tables: list[PriceFrame],
        roles: dict[ColumnKey, PriceRole],
        declared: Container[ColumnKey],
    ) -> FloatArray:
        """Set `layouts`, and return the primary prices with shape (field, asset, period)."""
        widths: dict[Hashable, int] = {}
        asset_counts = [int(frame.asset_codes.max(initial=0)) + 1 for frame in tables]
        for (index, _), role in roles.items():
            widths[role.asset] = max(widths.get(role.asset, 0), asset_counts[index])
        offsets = dict(zip(widths, np.cumsum([0, *widths.values()]).tolist(), strict=False))
        has_bars = any(role.field != CLOSE for role in roles.values())
        shape = (4 if has_bars else 1, sum(widths.values()), self.n_periods)
        if (size := prod(shape)) > MAX_PRICE_COUNT:
            raise OverfitError(
                f"{shape[1]:,} assets on {shape[2]:,} distinct periods make {size:,} prices, and "
                f"replay takes at most {MAX_PRICE_COUNT:,}; resample them to a coarser frequency"
            )
        self.layouts, sources = [], []
        for index, frame in enumerate(tables):
            columns = [column for column in range(len(frame.labels)) if (index, column) in roles]
            frame_roles = [roles[index, column] for column in columns]
            periods = self._map_periods(frame)
            if columns and (periods < 0).any():
                raise OverfitError(f"undated prices exceed the {self.n_periods} dated periods")
            rows = np.array([r.field * shape[1] + offsets[r.asset] for r in frame_roles], int)
            flat_indices = (rows[:, None] + frame.asset_codes) * self.n_periods + periods
            known = [
                column
                for column, label in enumerate(frame.labels)
                if column not in columns and ((index, column) in declared or frames.is_known(label))
            ]
            self.layouts.append(FrameLayout(frame, periods, columns, flat_indices, known))
            self._validate_prices(self.layouts[-1])
            frame.promote_to_float(columns)
            for column, role, indices in zip(columns, frame_roles, flat_indices, strict=True):
                sources.append((role.qualifier_count, indices, frame.values[column]))
        prices = np.full(shape, np.nan)
        for _, indices, values in sorted(sources, key=lambda source: source[0])[::-1]:
            is_valid = ~np.isnan(values)
            prices.put(indices[is_valid], values[is_valid])
        return prices

    def _validate_prices(self, layout: FrameLayout) -> None:
        frame, periods, columns, *_ = layout
        values = frame.values[columns]
        invalid = (values <= (-1 if self.are_returns else 0)) | np.isinf(values)
        if invalid.any():
            column, row = np.argwhere(invalid)[0]
            name = ", ".join(map(str, frame.labels[columns[column]]))
            rule = (
                "Returns must be finite fractions above -1"
                if self.are_returns
                else "Prices must be finite and above 0, or missing. Pass returns as returns="
            )
            raise OverfitError(
                f"column '{name}' is {values[column, row]:g} at {self.format_period(periods[row])}."
                f" {rule}; to exclude a column, list the price columns in columns="
            )

    def _compute_log_returns(self) -> LogReturns:
        """Fill NaNs in `_prices` in place, so that a log return spans the gap before it."""
        prices = self._prices
        if self.are_returns:
            return LogReturns(np.log1p(np.nan_to_num(prices)))
        prices[CLOSE] = _fill_missing(prices[CLOSE])
        close = np.log(prices[CLOSE])
        previous_close = np.concatenate([close[:, :1], close[:, :-1]], axis=1)
        if len(prices) == 1:
            return LogReturns((close - previous_close)[None])
        prices[OPEN] = np.where(np.isnan(prices[OPEN]), np.exp(previous_close), prices[OPEN])
        open_ = np.log(prices[OPEN])
        legs = np.array([open_ - previous_close, close - open_])
        legs[0, :, 0] = 0
        legs[np.abs(legs) < ZERO_RETURN_TOLERANCE] = 0
        upper_wick = np.log(prices[HIGH]) - np.maximum(open_, close)
        lower_wick = np.minimum(open_, close) - np.log(prices[LOW])
        return LogReturns(legs, np.fmax([upper_wick, lower_wick], 0))

    def _compute_prices(self, log_returns: LogReturns) -> FloatArray:
        legs, wicks = log_returns
        if self.are_returns:
            return np.expm1(legs)
        prices = np.empty_like(self._prices)
        close = np.sum(legs, axis=0, out=prices[CLOSE])
        np.exp(np.cumsum(close, axis=1, out=close), out=close)
        initial_price = self._prices[CLOSE if wicks is None else OPEN, :, :1]
        close *= initial_price
        if wicks is not None:
            prices[OPEN] = np.hstack([initial_price, close[:, :-1]]) * np.exp(legs[0])
            prices[HIGH] = np.maximum(prices[OPEN], close) * np.exp(wicks[0])
            prices[LOW] = np.minimum(prices[OPEN], close) / np.exp(wicks[1])
        return prices


def _fill_missing(prices: FloatArray) -> FloatArray:
    """Forward-fill each asset's prices, and backfill those before its first price."""
    is_valid = ~np.isnan(prices)
    indices = np.where(is_valid, np.arange(prices.shape[1]), is_valid.argmax(axis=1)[:, None])
    filled = np.take_along_axis(prices, np.maximum.accumulate(indices, axis=1), axis=1)
    return np.nan_to_num(filled, nan=1.0)
