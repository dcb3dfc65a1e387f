"""Naming the line of a leak that has been found.

The strategy is traced on the real data, and on a probe that equals it up to a cutoff. A value is
a suspect if it differs at or before the cutoff. It is named only if, with its real rows put back,
the returns in question change, so a value that cannot reach them is never blamed. Nor is a
statement whose inputs already carry the leak, or whose inputs cannot be seen.
"""

import linecache
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pytest_overfit.placebo.frames import read_numeric_rows
from pytest_overfit.placebo.generators import replace_future
from pytest_overfit.placebo.market import Market
from pytest_overfit.placebo.runner import (
    RELATIVE_TOLERANCE,
    BacktestSpec,
    CertificationError,
    PlaceboGenerator,
    RunReturns,
)
from pytest_overfit.placebo.tracing import Observer, Site, Statement, trace_values
from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray
from pytest_overfit.trials.alignment import compute_correlation
from pytest_overfit.trials.model import Leak
from pytest_overfit.trials.params import conceal_literals
from pytest_overfit.utils.formatting import format_count

WHOLE_SAMPLE, SAME_BAR = "reads the whole sample", "uses the bar whose return it earns"
# A trace stops recording at this size, and each value counts as at least MIN_VALUE_BYTES.
MAX_TRACE_BYTES, MIN_VALUE_BYTES = 400_000_000, 1000
MAX_SUSPECTS = 24
# A measured horizon is a lower bound. It is taken to be short by at most this many periods.
MAX_HORIZON_ERROR = 21
MAX_SOURCE_LENGTH = 120
MIN_RETURNS_CORRELATION = 0.9


class Probe(NamedTuple):
    """A market that equals the real one up to period `cutoff`."""

    generate: PlaceboGenerator
    cutoff: int
    last_key: int
    """The key of the last return that is compared."""
    earns_last_key: bool = False
    """Whether that return is earned after `cutoff`, so that it may validly change."""


class _Event(NamedTuple):
    site: Site
    value: Any
    origins: tuple[Statement, ...]


class _Difference(NamedTuple):
    period: int | None
    """The first period that differs. None if the value has no row for each period."""
    early_rows: BoolArray | None
    """The rows up to the cutoff, if both values have the same rows."""


class LeakLocator:
    def __init__(
        self, backtest: BacktestSpec, real: RunReturns, reader: Statement | None = None
    ) -> None:
        """With `reader`, only the inputs of that statement are traced."""
        self._reader = reader
        self._backtest, self._real, self._market = backtest, real, backtest.market
        self._events, _ = self._record_events(Market.copy_data)
        self._values: dict[Site, list[Any]] = defaultdict(list)
        for event in self._events:
            self._values[event.site].append(event.value)

    def locate_future_read(self, probes: Iterable[Probe]) -> Leak | None:
        """Return the first statement that carries later data into the returns.

        A flag changes under only one of two opposite probes, so the longest horizon is taken.
        """
        results: list[tuple[Statement, int, Probe]] = []
        for index, probe in enumerate(probes):
            with suppress(CertificationError):
                results += self._find_carrier(probe)
            if results and index % 2:
                break
        if not results:
            return None
        statement, _, probe = results[0]
        distance = max(result[1] for result in results if result[0] == statement)
        horizon = f"reads {format_count(distance, 'bar')} ahead"
        is_distant = distance > max(probe.cutoff / 2, MAX_HORIZON_ERROR)
        cutoff = self._market.n_periods - 2
        if cutoff > probe.cutoff + distance + MAX_HORIZON_ERROR:
            # What carries the last bar may be a later statement, such as a fit to valid labels.
            distant = probe._replace(generate=partial(replace_future, cutoff=cutoff, run_index=0))
            if carrier := next(self._find_carrier(distant), None):
                statement, probe, horizon = carrier[0], distant, WHOLE_SAMPLE
        if not LeakLocator(self._backtest, self._real, statement)._has_clean_inputs(probe):
            return None
        return _build_leak(statement, WHOLE_SAMPLE if is_distant else horizon)

    def _has_clean_inputs(self, probe: Probe) -> bool:
        """Return whether the statement reads data, and none that carries the leak."""
        has_data = any(np.ndim(event.value) for event in self._events)
        events, leaked = self._record_events(probe.generate)
        for (site, value, _), _ in self._list_suspects(events, probe.cutoff):
            if self._read_rows(value)[1] is not None:
                patched = self._run_traced(probe.generate, self._make_patcher(site, probe.cutoff))
                if len(self._list_changed_keys(leaked, patched, probe)):
                    return False
        return has_data

    def locate_returns(self) -> Leak | None:
        """Return the first statement whose value is the returns, before costs or a rescaling."""
        expected = self._real.values
        for site, value, _ in self._events:
            values = self._align_with_returns(value)
            if values is None or len(np.unique(values)) <= 2:  # A flag is not a return.
                continue
            if compute_correlation(values, expected) < MIN_RETURNS_CORRELATION:
                continue
            # Later steps may rescale and subtract. One that gains, such as a cap, is the leak.
            actual, values = expected[values != 0], values[values != 0]
            for scale in (1, np.median(actual / values)):
                if (actual - scale * values).max() <= RELATIVE_TOLERANCE * expected.std():
                    return _build_leak(site.statement, SAME_BAR)
        return None

    def _find_carrier(self, probe: Probe) -> Iterator[tuple[Statement, int, Probe]]:
        """Yield the statement at fault, if any, with how far it reads and `probe`."""
        events, leaked = self._record_events(probe.generate)
        first_key = next(iter(self._list_changed_keys(self._real, leaked, probe)), None)
        if first_key is None:
            return
        result_period = self._real.find_period(first_key)
        is_same_bar = probe.earns_last_key and first_key == probe.last_key
        suspects = self._list_suspects(events, probe.cutoff)
        returns = {event.site.statement for event, _ in suspects if not event.site.target}
        for (site, _, origins), period in suspects[:MAX_SUSPECTS]:
            patched = self._run_traced(probe.generate, self._make_patcher(site, probe.cutoff))
            # The strategy's own return value reaches the result, even if it cannot be replaced.
            is_result = site == events[-1].site and not site.target
            if not (is_result or len(self._list_changed_keys(leaked, patched, probe))):
                continue
            # A value that makes the probed bar earn its real return is that return itself.
            if is_same_bar and (
                is_result or not len(self._list_changed_keys(self._real, patched, probe))
            ):
                continue
            statement = next(filter(returns.__contains__, origins), site.statement)
            first_period = min(result_period if period is None else period, probe.cutoff)
            yield statement, probe.cutoff + 1 - first_period, probe
            return

    def _list_suspects(self, events: list[_Event], cutoff: int) -> list[tuple[_Event, int | None]]:
        """Return the first event of each site that differs too early, with its first period."""
        suspects: dict[Site, tuple[_Event, int | None]] = {}
        indices: Counter[Site] = Counter()
        for event in events:
            real_values, index = self._values[event.site], indices[event.site]
            indices[event.site] += 1
            if event.site in suspects or index >= len(real_values):
                continue
            if difference := self._compare_values(real_values[index], event.value, cutoff):
                suspects[event.site] = event, difference.period
        return list(suspects.values())

    def _make_patcher(self, site: Site, cutoff: int) -> Observer:
        real_values = iter(self._values[site])

        def patch_value(other: Site, value: Any, _origins: object) -> Any:
            if other != site or (value := _copy_value(value)) is None:
                return None
            real = _copy_value(next(real_values, None))
            if real is None or not (difference := self._compare_values(real, value, cutoff)):
                return None
            rows = difference.early_rows
            if rows is None or not isinstance(value, np.ndarray | pd.Series | pd.DataFrame):
                return real
            if isinstance(value, np.ndarray):
                value[rows] = real[rows]
                return value
            mask = np.broadcast_to(rows.reshape(-1, *[1] * (value.ndim - 1)), value.shape)
            return real.where(mask, value)

        return patch_value

    def _compare_values(self, real: Any, other: Any, cutoff: int) -> _Difference | None:
        """Return how `other` differs from `real` in what should be known at `cutoff`."""
        (before, periods), (after, other_periods) = map(self._read_rows, (real, other))
        if periods is None or other_periods is None:
            if (periods is None) != (other_periods is None) and np.ndim(other) and len(other):
                return None  # Rows were removed, and have no dates to be matched by.
            is_equal = before.shape == after.shape and not _find_changed_rows(before, after).any()
            return None if is_equal else _Difference(None, None)
        early, other_early = periods <= cutoff, other_periods <= cutoff
        if before.shape[1] != after.shape[1]:
            return _Difference(None, None)
        if not np.array_equal(periods[early], other_periods[other_early]):
            # The rows of an undated array have no identity once its length changes.
            return None if isinstance(real, np.ndarray) else _Difference(None, None)
        changed = periods[early][_find_changed_rows(before[early], after[other_early])]
        rows = early if np.array_equal(periods, other_periods) else None
        return _Difference(int(changed.min()), rows) if len(changed) else None

    def _read_rows(self, value: Any) -> tuple[FloatArray, IntArray | None]:
        """Return the numbers in `value`, and each row's latest possible period, if it has rows."""
        values, dates = read_numeric_rows(value)
        market, count = self._market, len(values)
        if dates is not None and market.dates is not None:
            return values, (market.dates.searchsorted(dates, "right") - 1).clip(min=0)
        for layout in market.layouts:
            if count == len(layout.periods):
                return values, layout.periods
        if market.n_periods < 2 * count <= 2 * market.n_periods:
            return values, np.arange(market.n_periods - count, market.n_periods)
        return values, None

    def _align_with_returns(self, value: Any) -> FloatArray | None:
        values, periods = self._read_rows(value)
        if periods is None or not len(periods):
            return None
        totals = np.bincount(periods, np.nansum(values, axis=1), self._market.n_periods)
        return totals[self._real.periods] if np.isfinite(totals).all() else None

    def _record_events(self, generate: PlaceboGenerator) -> tuple[list[_Event], RunReturns]:
        events, size = [], 0

        def record_event(site: Site, value: Any, origins: tuple[Statement, ...]) -> None:
            nonlocal size
            if size < MAX_TRACE_BYTES and (copy := _copy_value(value)) is not None:
                size += max(8 * int(np.prod(np.shape(copy))), MIN_VALUE_BYTES)
                events.append(_Event(site, copy, origins))

        returns = self._run_traced(generate, record_event)
        # With the end of the trace missing, its last event would pass for the strategy's return.
        return events if size < MAX_TRACE_BYTES else [e for e in events if e.site.target], returns

    def _run_traced(self, generate: PlaceboGenerator, observe: Observer) -> RunReturns:
        with trace_values(observe, self._reader):
            return self._backtest.run_on_placebo(generate, is_partial=True)[1]

    @staticmethod
    def _list_changed_keys(first: RunReturns, second: RunReturns, probe: Probe) -> IntArray:
        keys = first.find_differences(second)
        return keys[keys <= probe.last_key]


def _copy_value(value: Any) -> Any:
    """Return a copy of a number, or of a list, array, series or frame; None for anything else."""
    if isinstance(value, np.ndarray):
        return value.copy() if value.dtype.kind in "fiub" else None
    if isinstance(value, pd.Series | pd.DataFrame):
        return value.copy()
    if isinstance(value, list | pd.Index) and all(isinstance(x, Real | str) for x in value):
        return value.copy() if len(value) else None
    if hasattr(value, "to_pandas") and hasattr(value, "clone"):
        return value.clone()
    return value if isinstance(value, float | int | np.number | np.bool_) else None


def _find_changed_rows(before: FloatArray, after: FloatArray) -> BoolArray:
    return np.asarray(~np.isclose(before, after, 1e-7, 1e-12, equal_nan=True).all(axis=1))


def _build_leak(statement: Statement, horizon: str) -> Leak:
    source = conceal_literals(linecache.getline(*statement).strip())
    return Leak(
        file=statement.file, line=statement.line, source=source[:MAX_SOURCE_LENGTH], horizon=horizon
    )
