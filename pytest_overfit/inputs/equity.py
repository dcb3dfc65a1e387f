"""Converting equity curves to returns, net of deposits."""

from typing import Any

import numpy as np
import scipy

from pytest_overfit.inputs.column_statistics import (
    POSITION_VALUES,
    ROUNDING_RTOL,
    find_level_column,
    find_memoryless_column,
    is_period_rate,
    is_rate_like,
)
from pytest_overfit.inputs.table import Table
from pytest_overfit.inputs.validation import validate_table
from pytest_overfit.stats.arrays import FloatArray, IntArray, iter_slices
from pytest_overfit.trials.dates import DAY, infer_frequency
from pytest_overfit.utils.errors import OverfitError

SELECT_TRIALS_HINT = "pass only the trials (--column, or --ignore, on the command line)"
CUMULATIVE_HINT = "For cumulative returns or P&L, add the starting capital, or pass their changes"
MIN_DEPOSIT_COUNT = 4
# The maximum over 250 schedules exceeds this by chance in about 1 curve of 100,000.
MIN_SCHEDULE_Z = 5.5
MIN_DECAY_Z = 3.5
MIN_FLOW_Z = 3.5
# In standard deviations. Over decades, the smaller turn-of-the-month effect is significant too.
MIN_EFFECT_SIZE = 0.4
# Excludes 12, because of the January effect.
SCHEDULE_INTERVALS = (5, 7, 10, 14, 20, 21, 22, 30, 63)
# A jump is this multiple of the median gain, which for normal returns is 8 standard deviations.
MIN_JUMP_RATIO, MIN_JUMP_RETURN = 12, 0.03
MIN_NONZERO_RETURNS = 24
BLOCK_CELLS = 500_000
MAX_FLOW_SLOPE, MAX_RESIDUAL_RATIO = 2, 1.5
MIN_INFLOW_SHARPE, MIN_INFLOW_GROWTH = 0.7, 5


def convert_levels(table: Table) -> Table:
    """Return `table` as returns: r = (level - deposits) / previous level - 1."""
    levels = table.values.astype(float)
    if (column := find_memoryless_column(levels)) is not None:
        if find_level_column(np.delete(levels, column, axis=1)):
            hint = f"Other columns hold levels, so {SELECT_TRIALS_HINT}"
        elif np.nanmin(levels[:, column]) > 0:
            hint = "If these are gross returns, subtract 1 and pass them as returns"
        else:
            hint = "If these are returns, pass them as such"
        raise OverfitError(
            f"{table.format_location(-1, column)} does not look like equity: each value is "
            f"unrelated to the last. {hint}"
        )
    rows = np.arange(len(levels))[:, None]
    last_rows = np.maximum.accumulate(np.where(np.isnan(levels), 0, rows), axis=0)
    previous = np.full(levels.shape, np.nan)
    previous[1:] = np.take_along_axis(levels, last_rows[:-1], axis=0)
    gains = levels - previous
    if table.deposits is not None:
        inflows = np.cumsum(table.deposits, axis=0)
        gains[1:] -= inflows[1:] - np.take_along_axis(inflows, last_rows[:-1], axis=0)
    invalid = (levels < 0) | ((previous == 0) & (levels > 0) & (table.deposits is None))
    if invalid.any():
        row, column = np.argwhere(invalid)[0]
        raise OverfitError(
            f"{table.format_location(row, column)}: equity must stay above 0, and here it is "
            f"{min(levels[row, column], 0):g}. {CUMULATIVE_HINT}"
        )
    returns = np.divide(gains, previous, out=np.full(levels.shape, np.nan), where=previous > 0)
    returns[np.abs(returns) < ROUNDING_RTOL] = 0
    metadata = table.metadata._replace(from_equity=True)
    table = validate_table(table._replace(values=returns, metadata=metadata, deposits=None))
    if detection := detect_deposits(returns, previous, table.dates):
        raise OverfitError(
            f"{table.format_location(-1, detection[0])} seems to rise by deposits, which are no "
            f"profit: {detection[1]}. Add a column 'deposits' with the amounts, and they are taken "
            "out. If these really are gains, pass the returns in place of the equity"
        )
    return table


def reject_levels(table: Table) -> None:
    """Raise, with a hint that applies, if a column holds levels: they would pass any test."""
    if not (match := find_level_column(table.values)):
        return
    column, description = match
    values = table.values.astype(float)
    series = values[:, column]
    if table.metadata.from_equity:
        hint = "Its growth is too steady to judge"
    elif description == POSITION_VALUES:
        hint = "Export the portfolio's return in each period, or pass its value as equity="
    elif find_memoryless_column(series[:, None]) is not None:
        hint = "Subtract 1 from gross returns, since equity= is only for levels"
    elif np.nanmin(series) <= 0 and not is_rate_like(series):
        hint = f"{CUMULATIVE_HINT}; only levels above 0 can be given as equity="
    elif find_memoryless_column(values) is not None or np.nanmin(values) <= 0:
        hint = f"Other columns hold no levels, so {SELECT_TRIALS_HINT}; levels go as equity="
    else:
        hint = "Pass levels as equity= (--equity on the command line), or pass their changes"
    if is_period_rate(series) and not table.metadata.from_equity:
        description, hint = "an interest rate", "Pass it as benchmark=, or leave it out"
    location = table.format_location(-1, column)
    raise OverfitError(f"{location} looks like {description}, not returns. {hint}", "equity")


def are_deposits(column: FloatArray, equity: FloatArray) -> bool:
    """Return whether the values of `column`, or its differences, are deposits into `equity`.

    The slope of the equity's changes on the amounts must be near 1. The amounts must be rare and
    several standard errors above 0, or else be the recurring steps of a cumulative sum.
    """
    flows = compute_flows(column, equity, is_outflow=False)
    if flows is None or flows.sum() <= 0:
        return False
    changes, inflows = np.nan_to_num(np.diff(equity)), flows[1:]
    amounts, residual = inflows[inflows != 0], changes - inflows
    is_counter = (np.abs(amounts) == 1).all()
    is_profit = np.mean(np.abs(residual) > 0.01 * np.abs(changes)) <= np.mean(changes != 0) / 2
    is_peak = np.isclose(column, equity)[1:][inflows != 0].all()
    slope = changes @ inflows / (inflows @ inflows)
    if is_counter or is_profit or is_peak or not 1 / MAX_FLOW_SLOPE < slope < MAX_FLOW_SLOPE:
        return False
    is_rare = len(amounts) < np.count_nonzero(changes) / 4
    size_count = len(np.unique((amounts / amounts.max()).round(6)))
    is_recurring = len(amounts) >= MIN_DEPOSIT_COUNT and size_count <= max(len(amounts) / 4, 2)
    is_total = np.allclose(np.diff(column), inflows)
    is_significant = slope * np.linalg.norm(inflows) > MIN_FLOW_Z * residual.std()
    return bool((is_rare and is_significant) or (is_recurring and is_total))


def compute_flows(column: FloatArray, equity: FloatArray, *, is_outflow: bool) -> FloatArray | None:
    """Return the net inflow per period, from a `column` of flows or of their cumulative sum.

    Return None if it is neither, such as the value invested in positions.
    """
    column = np.nan_to_num(column)
    steps = np.diff(column, prepend=column[0])
    is_total = np.count_nonzero(steps) < np.count_nonzero(column) / 2 or (steps >= 0).all()
    # The same amount in every row is a regular payment only if the equity rises accordingly.
    is_regular = not steps.any() and np.nanmedian(np.diff(equity)) > column[0] / 4
    flows = steps if is_total and not is_regular else column
    flows = -np.abs(flows) if is_outflow else flows
    changes, inflows = np.nan_to_num(np.diff(equity)), flows[1:]
    if not is_outflow and (inflows <= 0).all() and changes @ inflows < 0:
        flows, inflows = -flows, -inflows  # Written from the investor's side, as for an IRR.
    # Real flows change the equity. Subtracting other amounts would add variance.
    is_fit = np.square(changes - inflows).sum() < MAX_RESIDUAL_RATIO * np.square(changes).sum()
    return flows if inflows.any() and is_fit else None


def detect_deposits(
    returns: FloatArray, levels: FloatArray, dates: IntArray | None
) -> tuple[int, str] | None:
    """Return the first column with deposits, and the evidence. `levels` precede each return."""
    if len(returns) < MIN_NONZERO_RETURNS:
        return None
    names, schedules = _build_schedules(len(returns), dates)
    for block in iter_slices(returns.shape[1], BLOCK_CELLS // len(returns)):
        changes = np.ascontiguousarray(np.nan_to_num(returns[:, block].T))
        bases = np.where(changes != 0, levels[:, block].T, np.inf)
        scores = _compute_normal_scores(changes)
        # A fixed deposit raises the return most while the level is low.
        weights = bases**-0.5
        norms = np.sqrt(schedules @ np.square(weights).T)
        sums = schedules @ (scores * weights).T
        is_large = sums > MIN_EFFECT_SIZE * (schedules @ weights.T)
        z = np.divide(sums, norms, out=np.zeros(sums.shape), where=is_large)
        is_active = np.count_nonzero(changes, axis=1) >= MIN_NONZERO_RETURNS
        for row in np.flatnonzero(is_active).tolist():
            mask = changes[row] != 0
            if z[:, row].max() > MIN_SCHEDULE_Z:
                return block.start + row, f"it steps up {names[z[:, row].argmax()]}"
            if jumps := _count_jumps(changes[row, mask]):
                return block.start + row, f"{jumps} jumps, with no falls to match, make its growth"
            if _has_fixed_inflow(changes[row, mask], bases[row, mask], scores[row, mask]):
                return block.start + row, "it gains a fixed sum in every period"
    return None


def _compute_normal_scores(returns: FloatArray) -> FloatArray:
    """Return each row's rank-based normal scores, whose weighted sums are normal for any tails.

    Zero returns are excluded, so a strategy that trades only on a schedule is not flagged.
    """
    counts = np.count_nonzero(returns, axis=1)[:, None]
    ranks = np.empty(returns.shape)
    order = np.where(returns != 0, returns, np.inf).argsort(axis=1)
    np.put_along_axis(ranks, order, np.arange(returns.shape[1]) + 0.5, axis=1)
    return np.asarray(scipy.special.ndtri(np.where(ranks < counts, ranks / counts.clip(1), 0.5)))


def _count_jumps(returns: FloatArray) -> int:
    """Return the number of outlying gains if they explain most of the growth, and otherwise 0."""
    if (returns > MIN_JUMP_RETURN).sum() < MIN_DEPOSIT_COUNT:
        return 0
    threshold = max(MIN_JUMP_RATIO * float(np.median(returns[returns > 0])), MIN_JUMP_RETURN)
    growth = np.log1p(np.maximum(returns, -0.99))
    up, down = returns > threshold, growth < -np.log1p(threshold) / 2
    is_skewed = up.sum() >= MIN_DEPOSIT_COUNT and down.sum() <= up.sum() / 5
    return int(up.sum()) if is_skewed and growth[up].sum() > growth.sum() / 2 > 0 else 0


def _has_fixed_inflow(returns: FloatArray, levels: FloatArray, scores: FloatArray) -> bool:
    """Return whether `returns` start implausibly high and then decay as 1 / level.

    A fixed stake has the same decay, but the volatility of its P&L does not grow.
    """
    third = len(returns) // 3
    is_weak = returns[:MIN_NONZERO_RETURNS].mean() < MIN_INFLOW_SHARPE * returns[-third:].std()
    if is_weak or levels[-1] < MIN_INFLOW_GROWTH * levels[0]:
        return False
    regressor, pnl = 1 / levels - np.mean(1 / levels), returns * levels
    decays = scores @ regressor > MIN_DECAY_Z * np.linalg.norm(regressor)
    return bool(decays and pnl[-third:].std() > 2 * pnl[:third].std())


def _build_schedules(length: int, dates: IntArray | None) -> tuple[list[str], Any]:
    """Return the names of common deposit schedules, and a sparse indicator row for each."""
    rows = np.arange(length)
    entries: list[tuple[str, IntArray]] = []
    if dates is not None and infer_frequency(dates) == "daily":
        months = dates.view("M8[ns]").astype("M8[M]")
        days = (dates - months.astype("M8[ns]").view(np.int64)) // DAY
        ids = months.view(np.int64)
        entries += [("once a month", rows[1:][np.diff(ids + (days >= d)) > 0]) for d in range(28)]
        entries += [("at the end of each month", rows[:-1][np.diff(ids) > 0])]
        entries += [("once a week", rows[dates // DAY % 7 == weekday]) for weekday in range(7)]
    entries += [(f"every {n} periods", rows[i::n]) for n in SCHEDULE_INTERVALS for i in range(n)]
    offsets = np.cumsum([0, *(len(indices) for _, indices in entries)])
    csr_data = (np.ones(offsets[-1]), np.concatenate([indices for _, indices in entries]), offsets)
    return [name for name, _ in entries], scipy.sparse.csr_array(csr_data, (len(entries), length))
