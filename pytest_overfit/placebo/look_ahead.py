"""Look-ahead tests for one strategy with fixed parameters.

1. Future dependence: replacing later data must not change earlier returns.
2. Placebo profit: the mean return on driftless placebos must not be positive.
3. Same bar: given the past and a bar's open, high and low, the return must be linear in its close.
   This exact test detects a missing shift in a slow signal, which gains too little for test 2.
   And a large gap against a position must lose no less than a small one.
4. Sensitivity: the tests are vacuous unless positions depend on data that placebos change.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from pytest_overfit.placebo.generators import (
    DAMPING_FACTOR,
    create_rng,
    draw_random_signs,
    generate_driftless,
    replace_bar,
    replace_future,
    replace_with_gap,
)
from pytest_overfit.placebo.locator import SAME_BAR, WHOLE_SAMPLE, LeakLocator, Probe
from pytest_overfit.placebo.market import Market
from pytest_overfit.placebo.runner import (
    EXECUTOR_MISMATCH,
    BacktestSpec,
    CertificationError,
    PlaceboRunner,
    RunReturns,
    round_significant,
)
from pytest_overfit.placebo.sensitivity import check_sensitivity
from pytest_overfit.placebo.timing import (
    OFFSETS,
    SCALE_STEP,
    ReturnTiming,
    compute_typical_size,
    estimate_timing,
    measure_scaling_response,
)
from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray
from pytest_overfit.trials.model import ReplayResult
from pytest_overfit.utils.redaction import redact_text

# With the three runs on the real data, certifying a strategy takes at most 150 runs.
MAX_TOTAL_RUNS = 147
# Most leaks show at the first cutoffs. Later ones take the runs that the other tests leave.
FIRST_CUTOFF_COUNT = 16
GOLDEN_RATIO = (5**0.5 - 1) / 2

MIN_RUNS, MAX_RUNS = 4, 200
MIN_PROFIT_T = 0.4  # A lower mean t-statistic per backtest is never reported as look-ahead.
FUTILITY_T, FUTILITY_Z = 0.65, 2.5  # Stop once the mean is Z standard errors below T.
MIN_POOLED_Z = 4.5  # Required of all returns together, to report look-ahead.
MAX_BETWEEN_RUN_P = 1e-4  # Also required, of the run totals.
DAMPED_FRACTION = 0.25
MAX_ROUGHNESS = 0.6

PROBE_BAR_COUNT = 4
WIDE_BAR_SCALE, NARROW_BAR_SCALE = 15, 0.3  # Half ranges, in typical asset returns.
MIN_SHOCK, MAX_SHOCK = 0.02, 0.3  # Bounds on the half range of a wide bar.
MAX_RETURN_CONVEXITY = 0.2  # Allows for log returns; relative to the return.
MAX_COST_CONVEXITY = 0.075  # Allows for costs; relative to a typical position's shock return.
PROBE_GAP_COUNT = 2
MIN_GAP_EXPOSURE = 0.25  # Of the typical exposure. A smaller response to a gap may be costs.
MIN_ACCRUAL_CHANGE, MAX_ACCRUAL_CHANGE = SCALE_STEP / 4, 10 * SCALE_STEP
MIN_ACCRUAL_FRACTION = 0.1


class PlaceboRound(NamedTuple):
    """A sequence of driftless placebos."""

    stream: int
    has_damping: bool
    in_logs: bool
    budget: int = MAX_RUNS
    min_z: float = 0.0
    """The round goes past `budget` runs only while its mean is this many errors above zero."""

    def draw_damping_mask(self, run_index: int, timing: ReturnTiming) -> BoolArray:
        """Return whether prices are damped in the span of each real return."""
        uniform = create_rng(4, self.stream, run_index).random(int(timing.span_indices[-1]) + 1)
        return uniform < DAMPED_FRACTION * self.has_damping

    def generate_placebo(self, market: Market, run_index: int, timing: ReturnTiming) -> Any:
        weights = draw_random_signs(market, create_rng(5, self.stream, run_index))
        is_damped = self.draw_damping_mask(run_index, timing)[timing.span_indices]
        weights *= np.where(is_damped, DAMPING_FACTOR, 1)
        return generate_driftless(market, weights, run_index, in_logs=self.in_logs)

    def run_placebos(
        self, runner: PlaceboRunner, timing: ReturnTiming, count: int = MAX_RUNS
    ) -> Iterator[tuple[RunReturns, BoolArray]]:
        """Yield each run's returns and damping mask."""
        probes = (partial(self.generate_placebo, run_index=i, timing=timing) for i in range(count))
        for run_index, returns in enumerate(runner.run_all(probes, "replay: placebos")):
            yield returns, self.draw_damping_mask(run_index, timing)


# Look-ahead profits in every round. Dividends and interest profit only in round 0, since later
# rounds subtract the return of damped periods. Half the variance is earned by short positions in
# log returns in rounds 0 and 1, and by long positions in simple returns in round 2.
SCREENING_ROUND = PlaceboRound(0, False, False, 20, 2.3)
CONFIRMATION_ROUNDS = PlaceboRound(1, True, False, 12, 1.3), PlaceboRound(2, True, True, 12, 1.3)
PILOT_ROUND = PlaceboRound(3, True, False, MIN_RUNS)
PROFIT_BUDGET = sum(r.budget for r in (SCREENING_ROUND, PILOT_ROUND, *CONFIRMATION_ROUNDS))


class _LeakDetection(NamedTuple):
    description: str
    causes: str
    """The usual causes, for when no line can be named."""
    probes: list[Probe]
    """Markets on which the leak shows. They are empty if it is within a bar."""


def check_look_ahead(
    backtest: BacktestSpec, executor: Executor | None, real: RunReturns, periods_per_year: float
) -> ReplayResult:
    if not real.values.any():
        return ReplayResult(unchecked="it never trades")
    runner = PlaceboRunner(backtest, executor)
    try:
        backtest.require_deterministic(real)
        if executor:
            backtest.require_same_on_executor(executor, Market.copy_data, (backtest.params, real))
        timing = estimate_timing(runner, real)
        detection, reason, sharpes = _run_tests(runner, real, timing, periods_per_year)
        placebos = tuple(map(round_significant, sharpes))
        result = ReplayResult(unchecked=reason, runs=runner.run_count, placebos=placebos)
        if detection and executor:
            # Threads can disturb each other, so only this process may accuse.
            result = check_look_ahead(backtest, None, real, periods_per_year)
            if not result.look_ahead:
                raise CertificationError(EXECUTOR_MISMATCH.format("strategy"))
        elif detection:
            result = result.model_copy(update=_describe_leak(detection, backtest, real, timing))
    except CertificationError as error:
        return ReplayResult(problem=str(error), runs=runner.run_count)
    return result


def _run_tests(
    runner: PlaceboRunner, real: RunReturns, timing: ReturnTiming, periods_per_year: float
) -> tuple[_LeakDetection | None, str | None, list[float]]:
    """Return the look-ahead or the reason why none could be seen, and placebo Sharpe ratios."""
    if detection := _check_future(runner, real, timing, range(FIRST_CUTOFF_COUNT)):
        return detection, None, []
    start = runner.run_count
    is_profitable, sharpes = _detect_placebo_profit(runner, real, timing)
    profit_runs = runner.run_count - start
    if is_profitable:
        evidence = (
            f"it earns a Sharpe ratio of {np.mean(sharpes) * np.sqrt(periods_per_year):.2f} on "
            "placebo markets, in which nothing can be predicted"
        )
        causes = (
            "a position that earns the return of the bar that set it (a missing shift), losses "
            "that are capped or dropped afterwards, and fills at prices that could not be had"
        )
        return _LeakDetection(evidence, causes, []), None, sharpes
    if detection := _check_same_bar(runner, real, timing):
        return detection, None, sharpes
    reason = check_sensitivity(runner, real, timing)
    # Valid code rarely exceeds the profit test's budget, and a rare leak often does.
    count = MAX_TOTAL_RUNS - runner.run_count + max(profit_runs - PROFIT_BUDGET, 0)
    indices = range(FIRST_CUTOFF_COUNT, FIRST_CUTOFF_COUNT + count)
    detection = _check_future(runner, real, timing, indices)
    return detection, None if detection else reason, sharpes


def _describe_leak(
    detection: _LeakDetection, backtest: BacktestSpec, real: RunReturns, timing: ReturnTiming
) -> dict[str, Any]:
    """Trace the strategy, and return the `look_ahead` and `leak` fields of its result."""
    evidence, leak = detection.description, None
    # A leak has been found, so it is reported even if tracing it fails.
    with suppress(CertificationError):
        locator = LeakLocator(backtest, real)
        probes = detection.probes or _list_bar_probes(backtest.market, real, timing)
        leak = locator.locate_future_read(probes)
        leak = leak or (None if detection.probes else locator.locate_returns())
    advice = f"The usual causes are {detection.causes}"
    if leak and leak.horizon != SAME_BAR:
        advice = "Shift it, or compute it from earlier rows only"
    if leak and leak.horizon == WHOLE_SAMPLE:
        advice = (
            "Use an expanding or a rolling window. If it is a fit that is meant to see every date, "
            "move it to search=, whose reruns allow for that"
        )
    if not leak:
        return {"look_ahead": f"{evidence}. No line could be named. {advice}"}
    leak = leak.model_copy(update={"file": redact_text(leak.file, backtest.root)})
    return {"look_ahead": f"{leak}. {evidence[0].upper()}{evidence[1:]}. {advice}", "leak": leak}


def _check_future(
    runner: PlaceboRunner, real: RunReturns, timing: ReturnTiming, indices: range
) -> _LeakDetection | None:
    """Test whether replacing the data after a cutoff changes an earlier return.

    The cutoffs, at `indices` of a low-discrepancy sequence, avoid any periodic pattern. Unlike
    truncation, this keeps the dates, on which folds and a last position may validly depend.
    """
    market, lead = runner.backtest.market, timing.max_lead
    # Each cutoff follows a nonzero return, since look-ahead of a few bars is visible only there.
    rows: IntArray = np.flatnonzero(real.values[: max(len(real.values) - lead, 0)])
    cutoffs = real.periods[rows + lead]
    if real.trade_rows is not None:  # Weights must be known at the close before their first return.
        rows, cutoffs = real.trade_rows, real.periods[real.trade_rows] - 1
    rows, cutoffs = (array[cutoffs < market.n_periods - 1] for array in (rows, cutoffs))

    asset_returns = _match_asset_returns(market.log_returns.legs[:, 0], real.values, timing)

    def make_probe(index: int, sign: int, *, can_delist: bool = True) -> Probe:
        choice = int((index + 1) * GOLDEN_RATIO % 1 * len(rows))
        row, cutoff = rows[choice], int(cutoffs[choice])
        # Most leaks follow the future, so most probes move against the position.
        is_long = real.values[row] * asset_returns[row] > 0
        direction = sign * (1 if is_long == (index % 3 == 2) else -1)
        generate = partial(
            replace_future,
            cutoff=cutoff,
            run_index=index,
            direction=direction,
            can_delist=can_delist,
        )
        return Probe(generate, cutoff, int(real.keys[row]))

    # A strategy with few trades needs few cutoffs.
    probes = [make_probe(index, 1) for index in indices if index < 4 * len(rows)]
    generators = [probe.generate for probe in probes]
    results = runner.run_all(generators, "replay: other futures", is_partial=True)
    for index, probe, returns in zip(indices, probes, results, strict=False):
        changed_keys = real.find_differences(returns)
        if len(changed_keys) and changed_keys[0] <= probe.last_key:
            results.close()
            subject = "return at" if real.trade_rows is None else "weights for"
            evidence = (
                f"its {subject} {market.format_period(real.find_period(changed_keys[0]))} changed "
                f"when only the data after {market.format_period(probe.cutoff)} was replaced"
            )
            causes = (
                "a mean, scale, rank or universe taken from the whole sample, a centred window, a "
                "negative shift, a backward fill, or a weekly or monthly value used before its "
                "period ends. A fit that is meant to see every date belongs in search="
            )
            # Delistings remove rows from a long frame, which makes its values hard to compare.
            listed = [make_probe(index, sign, can_delist=False) for sign in (1, -1)]
            return _LeakDetection(evidence, causes, [*listed, probe, make_probe(index, -1)])
    return None


def _list_bar_probes(market: Market, real: RunReturns, timing: ReturnTiming) -> Iterator[Probe]:
    """Yield markets that reverse a bar at which the exposure changed, or a position began."""
    legs = market.log_returns.legs[:, 0]
    asset_returns = _match_asset_returns(legs, real.values, timing)
    entry_gains = real.values[1:] * (real.values[:-1] == 0)
    entries = np.argsort(-entry_gains, kind="stable")[:PROBE_BAR_COUNT] + 1
    for row in np.union1d(_find_exposure_changes(real.values, asset_returns), entries).tolist():
        period = int(timing.end_periods[row])
        move = float(legs[:, period].sum())
        shape = min(abs(move), MAX_SHOCK), -np.sign(move)
        generate = partial(replace_bar, asset=0, period=period, shape=shape, damp_future=False)
        yield Probe(generate, period - 1, int(real.keys[row]), earns_last_key=True)


def _detect_placebo_profit(
    runner: PlaceboRunner, real: RunReturns, timing: ReturnTiming
) -> tuple[bool, list[float]]:
    """Return whether every round is profitable, and the Sharpe ratios of the screening round."""
    sharpes: list[float] = []

    def run_screening_round() -> Iterator[FloatArray]:
        for returns, _ in SCREENING_ROUND.run_placebos(runner, timing):
            sharpes.append(returns.sharpe)
            yield returns.values

    screening = _iter_decisions(run_screening_round(), SCREENING_ROUND)
    decisions = list(islice(screening, SCREENING_ROUND.budget))
    if False in decisions:
        return False, sharpes
    pilot_runs = list(PILOT_ROUND.run_placebos(runner, timing, MIN_RUNS))
    offset = _estimate_damping_offset(pilot_runs, real, timing)

    def iter_net_returns(placebo_round: PlaceboRound) -> Iterator[FloatArray]:
        for returns, mask in placebo_round.run_placebos(runner, timing):
            yield _subtract_carry(returns, mask, timing, offset)

    # The rounds take turns, because any one can acquit.
    tests = [_iter_decisions(iter_net_returns(each), each) for each in CONFIRMATION_ROUNDS]
    while tests:
        test = tests.pop(0)
        if (decision := next(test, False)) is False:
            return False, sharpes
        tests += [] if decision else [test]
    return True in decisions or True in screening, sharpes


def _estimate_damping_offset(
    runs: list[tuple[RunReturns, BoolArray]], real: RunReturns, timing: ReturnTiming
) -> int | None:
    """Return the offset at which damped returns are smoothest, or None if none aligns them."""

    def compute_roughness(offset: int) -> float:
        # First differences of nonzero returns, so that slowly varying carry counts as smooth.
        damped, undamped = [], []
        for returns, mask in runs:
            is_active, is_damped = returns.values != 0, _align_mask(returns, mask, timing, offset)
            damped.append(np.diff(returns.values[is_active & is_damped]))
            undamped.append(np.diff(returns.values[is_active & ~is_damped]))
        steps = [np.abs(np.concatenate(diffs)) for diffs in (damped, undamped)]
        return float(steps[0].mean() / steps[1].mean()) if all(s.any() for s in steps) else 0.0

    roughness, _, offset = min((compute_roughness(k), abs(k), k) for k in OFFSETS.tolist())
    has_real_dates = real.is_dated and all(np.array_equal(r.keys, real.keys) for r, _ in runs)
    return offset if roughness < MAX_ROUGHNESS or has_real_dates else None


def _align_mask(run: RunReturns, mask: BoolArray, timing: ReturnTiming, offset: int) -> BoolArray:
    return mask.take(timing.span_indices.take(run.periods, mode="clip") + offset, mode="clip")


def _subtract_carry(
    run: RunReturns, mask: BoolArray, timing: ReturnTiming, offset: int | None
) -> FloatArray:
    """Return undamped returns minus the damped mean. `mask` is random, so both have equal carry."""
    if offset is None or not (is_damped := _align_mask(run, mask, timing, offset)).any():
        return run.values
    return np.asarray(run.values[~is_damped] - max(float(run.values[is_damped].mean()), 0))


def _iter_decisions(
    runs: Iterable[FloatArray], placebo_round: PlaceboRound
) -> Iterator[bool | None]:
    """Test sequentially whether the mean return is above zero. Yield None while undecided.

    Without look-ahead the returns are martingale differences, so sum(x) / sqrt(sum(x^2)) over all
    runs is approximately standard normal at any skew. Student's t-test on the run totals must also
    reject, which covers overlapping returns.
    """
    totals: list[float] = []
    sum_of_squares = 0.0
    for k, values in enumerate(runs, 1):
        totals.append(float(values.sum()))
        sum_of_squares += float(values @ values)
        decision = _decide_profit(totals, sum_of_squares, placebo_round) if k >= MIN_RUNS else None
        yield decision
        if decision is not None:
            return


def _decide_profit(
    totals: list[float], sum_of_squares: float, placebo_round: PlaceboRound
) -> bool | None:
    if not sum_of_squares:
        return False
    k = len(totals)
    scale = np.sqrt(sum_of_squares / k)
    t, sd = np.mean(totals) / scale, np.std(totals, ddof=1) / scale
    critical_value = max(MIN_POOLED_Z, -stdtrit(k - 1, MAX_BETWEEN_RUN_P) * sd)
    if t >= max(MIN_PROFIT_T, critical_value / np.sqrt(k)):
        return True
    error = max(sd, 1) / np.sqrt(k)
    is_futile = t + FUTILITY_Z * error < FUTILITY_T
    return (
        False
        if is_futile or (k >= placebo_round.budget and t < placebo_round.min_z * error)
        else None
    )


def _check_same_bar(
    runner: PlaceboRunner, real: RunReturns, timing: ReturnTiming
) -> _LeakDetection | None:
    """Test whether a position depends on the bar whose return it earns."""
    periods = chain(
        _find_convex_bars(runner, real, timing), _find_avoided_gaps(runner, real, timing)
    )
    period = next(periods, None)
    if period is None or _books_trades_at_exit(runner, real, timing):
        return None
    return _LeakDetection(
        f"its position at {runner.backtest.market.format_period(period)} depends on the bar that "
        "it earns that return from",
        "a missing shift, in a signal, a filter or a position's size, and losses that are capped "
        "or dropped afterwards",
        [],
    )


def _find_avoided_gaps(
    runner: PlaceboRunner, real: RunReturns, timing: ReturnTiming
) -> Iterator[int]:
    """Yield periods in which a large adverse gap loses less than a small one, as no order can."""
    legs = runner.backtest.market.log_returns.legs[:, 0]
    asset_returns = _match_asset_returns(legs, real.values, timing)
    if not asset_returns.any():
        return
    asset_size = compute_typical_size(asset_returns)
    narrow = NARROW_BAR_SCALE * compute_typical_size(legs.sum(axis=0))
    shock = float(np.clip(WIDE_BAR_SCALE * asset_size, MIN_SHOCK, MAX_SHOCK))
    min_response = MIN_GAP_EXPOSURE * narrow * compute_typical_size(real.values) / asset_size
    for row in np.argsort(real.values, kind="stable")[:PROBE_GAP_COUNT].tolist():
        period, key = int(timing.end_periods[row]), real.keys[row : row + 1]
        gaps = -shock, -narrow, 0, narrow, shock
        probes = [partial(replace_with_gap, period=period, gap=gap) for gap in gaps]
        runs = list(runner.run_all(probes, "replay: other bars"))
        low, down, flat, up, high = (run.reindex(key)[0] for run in runs)
        response = abs(up - down) / 2
        is_held = response > min_response and abs(up + down - 2 * flat) < response / 2
        is_avoided = (low if up > down else high) > min(down, up) + response / 2
        if is_held and is_avoided and all(key[0] in run.keys for run in runs):
            yield period


def _find_convex_bars(
    runner: PlaceboRunner, real: RunReturns, timing: ReturnTiming
) -> Iterator[int]:
    """Yield periods whose return is convex in the close, or smaller in a wide bar."""
    market = runner.backtest.market
    legs, has_lead = market.log_returns.legs, timing.max_lead > 0
    for index in range(PROBE_BAR_COUNT):
        asset = index * legs.shape[1] // PROBE_BAR_COUNT
        asset_returns = _match_asset_returns(legs[:, asset], real.values, timing)
        if not asset_returns.any():
            continue
        row = int(_find_exposure_changes(real.values, asset_returns)[index])
        row -= int(index % 2 and row and not real.values[row])  # Probe a filter while it is on.
        period, asset_size = int(timing.end_periods[row]), compute_typical_size(asset_returns)
        shock = float(np.clip(WIDE_BAR_SCALE * asset_size, MIN_SHOCK, MAX_SHOCK))
        narrow = NARROW_BAR_SCALE * compute_typical_size(legs[:, asset].sum(axis=0))
        mid_close = (-1) ** index / 3
        shapes = [(shock, -1), (shock, mid_close), (shock, 1), (narrow, -1), (narrow, 1)]
        # A return that extends past the bar may validly trade on it, so later bars are damped.
        generate = partial(replace_bar, asset=asset, period=period, damp_future=has_lead)
        probes = [partial(generate, shape=shape) for shape in shapes]
        runs, key = list(runner.run_all(probes, "replay: other bars")), real.keys[row : row + 1]
        if has_lead and not all(key[0] in run.keys for run in runs):
            continue
        low, mid, high, down, up = (run.reindex(key)[0] for run in runs)
        shock_return = compute_typical_size(real.values) * shock / asset_size
        # No stop or limit order can give a wide bar a smaller absolute return than a narrow bar.
        avoids_shock = down * up < 0 and min(abs(down), abs(up)) > 2 * max(abs(low), abs(high))
        if avoids_shock or _is_convex(low, mid, high, mid_close, shock_return):
            yield period


def _is_convex(low: float, mid: float, high: float, mid_close: float, shock_return: float) -> bool:
    """Return whether the returns at the closes -1, `mid_close` and 1 are convex in the close."""
    convexity, size = (low + high + mid_close * (high - low)) / 2 - mid, max(abs(low), abs(high))
    # If a stop and a target are both hit, engines may choose between them by the bar's direction.
    is_stopped_out = size < shock_return / 3 and np.isclose(mid, [low, high]).any()
    tolerance = max(MAX_RETURN_CONVEXITY * size, MAX_COST_CONVEXITY * shock_return)
    return convexity > tolerance and not is_stopped_out


def _books_trades_at_exit(runner: PlaceboRunner, real: RunReturns, timing: ReturnTiming) -> bool:
    """Return whether profit accrues in zero-return periods, so that a valid exit is convex."""
    is_idle = np.append(real.values == 0, False)
    if not is_idle.any():
        return False
    steps = is_idle.take(timing.span_indices - timing.offset, mode="clip").astype(float)
    changes = np.abs(measure_scaling_response(runner, real, steps))
    is_accrued = (changes > MIN_ACCRUAL_CHANGE) & (changes < MAX_ACCRUAL_CHANGE)
    return bool(is_accrued.mean() > MIN_ACCRUAL_FRACTION)


def _match_asset_returns(legs: FloatArray, returns: FloatArray, timing: ReturnTiming) -> FloatArray:
    """Return the close-close, open-close or open-open returns that best fit `returns` in size."""
    candidates = [legs.sum(axis=0), legs[-1], legs[-1] + np.roll(legs[0], -1)][: 2 * len(legs) - 1]
    return max(
        map(timing.sum_over_spans, candidates),
        key=lambda x: np.abs(x) @ np.abs(returns) / (np.linalg.norm(x[returns != 0]) or 1),
    )


def _find_exposure_changes(returns: FloatArray, asset_returns: FloatArray) -> IntArray:
    """Return the rows where exposure changes most, since a signal is near its threshold there."""
    n, sizes = len(returns), np.abs(asset_returns)
    exposure = np.divide(returns, asset_returns, out=np.zeros(n), where=sizes != 0)
    change = np.abs(np.diff(exposure)) * np.minimum(sizes[1:], sizes[:-1])
    return np.resize(np.argsort(-change, kind="stable")[:PROBE_BAR_COUNT] + 1, PROBE_BAR_COUNT) % n
