"""Whether the look-ahead tests can see a strategy's signal at all."""

from functools import partial
from operator import attrgetter

import numpy as np

from pytest_overfit.placebo.frames import tokenize_label
from pytest_overfit.placebo.generators import (
    ColumnSelector,
    apply_weights,
    create_rng,
    draw_random_signs,
    perturb_columns,
)
from pytest_overfit.placebo.market import FrameLayout
from pytest_overfit.placebo.runner import PlaceboRunner, RunReturns
from pytest_overfit.placebo.timing import ReturnTiming, compute_typical_size
from pytest_overfit.stats.arrays import BoolArray, IntArray
from pytest_overfit.utils.formatting import format_truncated_list

MAX_NONLINEARITY = 0.1  # Returns this close to linear in asset returns imply fixed positions.
MIN_SIDE_AGREEMENT = 0.98
MIN_SIDE_CHANGES = 10
PERTURBATION_STRIDE = 24  # Non-price columns are perturbed once per stride, in one run per phase.
PERTURBATION_PHASES = (6, 12, 18, 24)
MIN_SENSITIVITY_Z = 3
# Of the nonzero returns. Fewer change if a fixed position only collects dividends.
MIN_KNOWN_FRACTION = 0.1


def check_sensitivity(runner: PlaceboRunner, real: RunReturns, timing: ReturnTiming) -> str | None:
    """Return the reason why the look-ahead tests are vacuous for this strategy, if they are."""
    columns = runner.backtest.market.unknown_columns
    names = format_truncated_list([f"'{name}'" for name in columns]) if columns else ""
    can_perturb = columns and not timing.is_coarse
    if can_perturb and _uses_same_period(runner, real, timing):
        return (
            f"its position in a period depends on that same period's {names}. Compute it inside "
            "the strategy and shift it; name it in columns= if it is a price, or in "
            "known_in_advance= if it is known before the period; or use record"
        )
    if not _has_fixed_sides(runner, real, timing):
        return None
    if (can_perturb and _uses_volume(runner, real)) or _uses_known_columns(runner, real):
        return None
    hint = f". Placebos do not recompute {names}; name any price in columns="
    return (
        "its positions do not respond to the prices, as with buy and hold, a calendar rule or a "
        "signal computed outside it. Compute the signal inside the strategy, name its column in "
        "known_in_advance= if it is known beforehand, or use record"
    ) + (hint if set(map(str.lower, columns)) - {"volume"} else "")


def _find_sensitive_returns(
    runner: PlaceboRunner, real: RunReturns, periods: IntArray, select: ColumnSelector
) -> BoolArray:
    """Perturb non-price columns in `periods`; flag returns that change more than costs explain."""
    mask = np.isin(np.arange(runner.backtest.market.n_periods), periods)
    (run,) = runner.run_all([partial(perturb_columns, mask=mask, select=select)], "replay")
    return np.abs(run.reindex(real.keys) - real.values) > compute_typical_size(real.values) / 3


def _uses_same_period(runner: PlaceboRunner, real: RunReturns, timing: ReturnTiming) -> bool:
    """Return whether a value affects its own period's return more often than the previous one."""
    same_count = previous_count = 0
    for phase in PERTURBATION_PHASES:
        rows = np.arange(phase, len(real.values), PERTURBATION_STRIDE)
        is_changed = _find_sensitive_returns(
            runner, real, timing.end_periods[rows], attrgetter("unknown_columns")
        )
        same_count += int(is_changed[rows].sum())
        previous_count += int(is_changed[rows - 1].sum())
    standard_error = np.sqrt(same_count + previous_count)
    return bool(same_count - previous_count > MIN_SENSITIVITY_Z * standard_error)


def _uses_volume(runner: PlaceboRunner, real: RunReturns) -> bool:
    """Return whether returns depend on volume. Any other column may be a precomputed signal."""
    periods = np.arange(runner.backtest.market.n_periods)
    change_count = _find_sensitive_returns(runner, real, periods, _list_volume_columns).sum()
    # With fewer changes, `_uses_same_period` could not have detected same-period use.
    sampled_count = change_count * len(PERTURBATION_PHASES) / PERTURBATION_STRIDE
    return bool(sampled_count > MIN_SENSITIVITY_Z**2)


def _list_volume_columns(layout: FrameLayout) -> list[int]:
    labels = layout.frame.labels
    return [index for index in layout.unknown_columns if "volume" in tokenize_label(labels[index])]


def _uses_known_columns(runner: PlaceboRunner, real: RunReturns) -> bool:
    """Return whether positions depend on columns that are known in advance."""
    market, select = runner.backtest.market, attrgetter("known_columns")
    if not any(map(select, market.layouts)):
        return False
    is_changed = _find_sensitive_returns(runner, real, np.arange(market.n_periods), select)
    return bool(is_changed[real.values != 0].mean() > MIN_KNOWN_FRACTION)


def _has_fixed_sides(runner: PlaceboRunner, real: RunReturns, timing: ReturnTiming) -> bool:
    """Return whether the positions, or for a single asset their signs, are independent of prices.

    With fixed positions, the return on the mean of two markets is the mean of the two returns.
    The markets scale the assets differently, so that relative weights must change.
    """
    market, rng = runner.backtest.market, create_rng(6)
    legs = market.log_returns.legs
    w1 = draw_random_signs(market, rng) * np.resize([1, 0.3], (legs.shape[1], 1))
    w2 = rng.choice([-1, 1], legs.shape[1:]) * np.resize([0.4, 1], (legs.shape[1], 1))
    probes = [partial(apply_weights, weights=weights) for weights in (w1, w2, (w1 + w2) / 2)]
    runs = list(runner.run_all(probes, "replay: positions"))
    keys = np.unique(np.concatenate([run.keys for run in runs]))
    r1, r2, midpoint = (run.reindex(keys) for run in runs)
    if not (r1.any() and r2.any()):
        return False  # It trades on the real prices, and not on these.
    if np.std(midpoint - (r1 + r2) / 2) <= MAX_NONLINEARITY * np.std(midpoint):
        return True
    if legs.shape[1] > 1:
        return False
    # The sides change together on both markets if the strategy computes only the position size.
    asset_returns = np.array([timing.sum_over_spans((legs * w).sum(axis=0)[0]) for w in (w1, w2)])
    sizes = np.abs(asset_returns)
    is_large = (sizes > np.median(sizes, axis=1, keepdims=True)).all(axis=0)
    sides = np.sign([run.reindex(real.keys) for run in runs[:2]] * asset_returns)[:, is_large]
    has_side_changes = np.count_nonzero(np.diff(sides[0])) >= MIN_SIDE_CHANGES
    sides = sides[:, sides.any(axis=0)]  # A rare signal is mostly off in any market.
    return bool(has_side_changes and np.mean(sides[0] == sides[1]) >= MIN_SIDE_AGREEMENT)
