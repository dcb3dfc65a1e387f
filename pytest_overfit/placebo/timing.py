"""Estimate which market periods each strategy return is earned in.

Valid code may date a return by the bar that earns it, by the bar that decides it, or by the start
of its month. To distinguish these, each period's log returns are randomly scaled up or down by a
small step. A return scales with the periods that it is earned in, while positions barely change.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from pytest_overfit.placebo.generators import create_rng, scale_returns
from pytest_overfit.placebo.runner import CertificationError, PlaceboRunner, RunReturns
from pytest_overfit.stats.arrays import FloatArray, IntArray

SCALE_STEP = 0.02
OFFSETS = np.arange(-5, 23)  # Candidate offsets, in returns: 1 is the span of the next return.
MIN_AGREEMENT_Z = 4.5  # For the sign agreement between a return's change and a span's scaling.
MIN_PEAK_AGREEMENT = 0.5  # Below this, a return covers many spans or its span is unidentifiable.
PATTERN_COUNT = 8  # Scalings that are pooled for such a return.
MIN_RELATIVE_CHANGE = 1e-6
MAX_SMOOTH_CHANGE = 5 * SCALE_STEP
MAX_UNCHANGED_FRACTION = 0.5
MIN_COARSE_SPAN_PERIODS = 1.5


class ReturnTiming(NamedTuple):
    span_indices: IntArray
    """For each market period, the index of the first real return that is not dated before it."""
    max_lead: int
    """How far past its date a return may validly extend, in returns."""
    offset: int
    """The offset of the span in which most of a return is earned."""
    end_periods: IntArray
    """For each real return, the last period of the span in which it is earned."""
    is_coarse: bool
    """Whether a return spans several periods."""

    def sum_over_spans(self, log_returns: FloatArray) -> FloatArray:
        """Sum `log_returns` over the span in which each real return is earned."""
        totals = np.diff(np.cumsum(log_returns)[self.end_periods], prepend=0)
        totals[0] = 0
        return totals


def estimate_timing(runner: PlaceboRunner, real: RunReturns) -> ReturnTiming:
    n = len(real.values)
    spans = np.searchsorted(real.periods, np.arange(runner.backtest.market.n_periods))
    patterns = create_rng(3).choice(np.array([-1.0, 1.0]), (PATTERN_COUNT, n + 1))
    active_rows, totals, count = np.flatnonzero(real.values), np.zeros(len(OFFSETS)), 0
    for index, pattern in enumerate(patterns):
        changes = measure_scaling_response(runner, real, pattern[spans])
        changes[np.abs(changes) < MIN_RELATIVE_CHANGE] = 0
        if not index:
            _require_price_dependence(real.values[active_rows], changes)
        totals += [np.sign(changes) @ pattern.take(active_rows + k, mode="wrap") for k in OFFSETS]
        count += int(np.count_nonzero(changes))
        agreement, threshold = totals / max(count, 1), MIN_AGREEMENT_Z / np.sqrt(count + 1)
        is_significant = agreement > max(threshold, agreement.max() / 8)
        if is_single_span := is_significant.any() and agreement.max() >= MIN_PEAK_AGREEMENT:
            break
    # Agreement stops abruptly after a fixed holding period, and fades for one that varies.
    last = int(np.flatnonzero(is_significant).max(initial=0))
    drop = agreement[last] - agreement[last + 1 :].max(initial=agreement[-1])
    has_last_span = drop > max(2**0.5 * threshold, agreement.max() / 2)
    is_known = (is_single_span and not index) or has_last_span
    lead = max(int(OFFSETS[last]), 0) if is_known else n // 10 + 1
    # The date of a return that spans several bars need not be at the boundary of that span.
    is_coarse = bool(real.periods[-1] - real.periods[0] > MIN_COARSE_SPAN_PERIODS * n)
    offset = int(OFFSETS[agreement.argmax()]) if is_significant.any() else 0
    end_periods = np.maximum(real.periods.take(np.arange(n) + offset, mode="clip"), 0)
    return ReturnTiming(spans, lead + is_coarse, offset, end_periods, is_coarse)


def measure_scaling_response(
    runner: PlaceboRunner, real: RunReturns, steps: FloatArray
) -> FloatArray:
    """Scale each period by its `steps`, and return the relative change of each nonzero return."""
    generate = partial(scale_returns, factors=1 + SCALE_STEP * steps)
    (returns,) = runner.run_all([generate], "replay: timing")
    rows = np.flatnonzero(real.values)
    return returns.reindex(real.keys)[rows] / real.values[rows] - 1


def compute_typical_size(values: FloatArray) -> float:
    """Return the mean of |values| weighted by |values|, so that zeros have no effect."""
    return float(values @ values / np.abs(values).sum())


def _require_price_dependence(returns: FloatArray, changes: FloatArray) -> None:
    is_jump = np.abs(changes) > MAX_SMOOTH_CHANGE
    is_scaled = (changes != 0) & ~is_jump
    is_unresponsive = (changes == 0).mean() > MAX_UNCHANGED_FRACTION
    # Fixed profit targets do not scale either, but they have few distinct values.
    is_continuous = 2 * len(np.unique(np.abs(returns).round(9))) > len(returns)
    if is_continuous and is_unresponsive and is_scaled.sum() <= is_jump.sum():
        raise CertificationError(
            "the strategy ignores the prices that it is given: its returns stay the same when "
            "their moves change. Compute its returns from its first argument, not from a global, "
            "a cache or a column of returns, which placebos leave unchanged; or use record"
        )
