"""Run the user's strategy and search, in process or on an executor."""

import logging
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Executor, Future, wait
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from pytest_overfit.inputs.conversion import to_trials
from pytest_overfit.inputs.in_memory import load_table
from pytest_overfit.inputs.options import FileOptions
from pytest_overfit.inputs.recorder import mute_recorders
from pytest_overfit.inputs.table import Notes
from pytest_overfit.inputs.weights import AssetMarket
from pytest_overfit.placebo.frames import is_unmodified
from pytest_overfit.placebo.market import Market
from pytest_overfit.placebo.tracing import is_user_file
from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.trials.model import Series
from pytest_overfit.trials.params import sanitize_params
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.progress import track_progress

type Strategy = Callable[..., Any]
type Search = Callable[[Any], Mapping[str, Any]]
type Output = Literal["returns", "weights"]
type PlaceboGenerator = Callable[[Market], Any]  # Must be picklable.

RELATIVE_TOLERANCE = 1e-5  # For equality of returns, relative to their root mean square.
MIN_QUEUE_SIZE, MAX_QUEUE_SIZE = 4, 64
EXECUTOR_MISMATCH = (
    "the {} gives other results on the executor than in this process. A worker process lacks the "
    "state that a fixture or a test sets, and threads share NumPy's global seed. Pass settings as "
    "arguments, use numpy.random.default_rng(seed), or leave out executor="
)
# Computed returns hold no codes for missing values.
NO_SENTINELS = FileOptions(missing=())


class CertificationError(Exception):
    """The placebo runs are invalid. The message is stored as `ReplayResult.problem`."""


class RunReturns(NamedTuple):
    """The returns of one run, sorted by key and without NaNs."""

    values: FloatArray
    keys: IntArray
    """Dates, or indices into the output if it is undated."""
    periods: IntArray
    """The last market period that each return could belong to, given its key."""
    is_dated: bool
    trade_rows: IntArray | None = None
    """For the real returns of weights, those that follow a trade."""

    @property
    def sharpe(self) -> float:
        sd = self.values.std(ddof=1) if len(self.values) > 1 else 0
        return float(self.values.mean() / sd) if sd else 0.0

    def reindex(self, keys: IntArray) -> FloatArray:
        """Return the values at `keys`, with 0 for missing keys."""
        if np.array_equal(keys, self.keys):
            return self.values
        rows = np.searchsorted(self.keys, keys)
        return np.where(np.append(self.keys, -1)[rows] == keys, np.append(self.values, 0)[rows], 0)

    def find_period(self, key: int) -> int:
        """Return the period of the first return at or after `key`."""
        return max(int(self.periods.take(np.searchsorted(self.keys, key), mode="clip")), 0)

    def find_differences(self, other: RunReturns) -> IntArray:
        """Return the keys at which `other` differs by more than the tolerance."""
        keys = self.keys
        if not np.array_equal(keys, other.keys):
            keys = np.union1d(keys, other.keys)
        rms = np.sqrt(self.values @ self.values / max(len(self.values), 1))
        return keys[np.abs(self.reindex(keys) - other.reindex(keys)) > RELATIVE_TOLERANCE * rms]


def _describe_error(error: Exception) -> str:
    """Return the type of `error`, and the innermost frame of the user's code that it passed."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_user_file(f.filename)]
    location = [f" at {Path(frame.filename).name}:{frame.lineno}" for frame in frames[-1:]]
    return type(error).__name__ + "".join(location)


@dataclass(frozen=True)
class BacktestSpec:
    """A strategy on a market. If `search` is set, it selects the parameters in each run."""

    market: Market
    strategy: Strategy
    params: Mapping[str, Any] = field(default_factory=dict)
    search: Search | None = None
    root: Path | None = None
    """The directory that file names are relative to. The default is the working directory."""
    output: Output = "returns"

    def run_on_real_data(self) -> tuple[dict[str, Any], Any]:
        """Return the parameters and the strategy's output. Exceptions propagate to the user."""
        params, output = self._run_strategy(*self._copy_inputs(self.market.copy_data()))
        if self.output == "weights":
            return params, [self._read_assets(self.market.data).build_trial(output)]
        return params, output

    def run_on_placebo(
        self, generate: PlaceboGenerator, *, is_partial: bool = False
    ) -> tuple[dict[str, Any], RunReturns]:
        """Run on `generate(market)`. If only early returns are used, set `is_partial`."""
        inputs = self._copy_inputs(generate(self.market))
        try:
            return self._compute_returns(inputs, is_partial=is_partial)
        except Exception as error:
            # The error's text may hold a credential, so it is logged, and never stored.
            logging.getLogger("pytest_overfit").warning("a placebo run failed", exc_info=True)
            raise CertificationError(
                f"the {self._kind} failed on a placebo market ({_describe_error(error)}). It "
                "must run on any prices of the same shape, so take out what holds only for the "
                "real ones"
            ) from None

    def require_same_on_executor(
        self, executor: Executor, generate: PlaceboGenerator, expected: tuple[Any, RunReturns]
    ) -> None:
        """Raise unless a worker gives the parameters and returns that this process `expected`."""
        ((params, returns),) = run_in_order(
            [partial(self.run_on_placebo, generate)], executor, "replay"
        )
        is_same = sanitize_params(params) == sanitize_params(expected[0])
        if not is_same or len(expected[1].find_differences(returns)):
            raise CertificationError(EXECUTOR_MISMATCH.format(self._kind))

    def require_deterministic(self, expected: RunReturns) -> None:
        """Rerun on the real data, and raise unless it is unmodified and the returns match."""
        inputs = self._copy_inputs(self.market.copy_data())
        _, returns = self._compute_returns(inputs)
        if not all(is_unmodified(self.market.data, data) for data in inputs):
            raise CertificationError(
                f"the {self._kind} overwrites the data that it is given, so one run may "
                "shape the next. Work on a copy"
            )
        if len(expected.find_differences(returns)):
            raise CertificationError(
                f"the {self._kind} is not deterministic: two runs on the same prices gave different"
                " returns. Seed its random numbers inside it, and keep no state between calls"
            )

    @property
    def _kind(self) -> str:
        return "search" if self.search else "strategy"

    def _copy_inputs(self, data: Any) -> list[Any]:
        return [data, deepcopy(data)] if self.search else [data]

    def _read_assets(self, data: Any) -> AssetMarket:
        # The copy is shallow, and lacks any column that the strategy adds later.
        return AssetMarket(copy(data), self.market.are_returns, self.market.columns)

    def _compute_returns(
        self, inputs: list[Any], *, is_partial: bool = False
    ) -> tuple[dict[str, Any], RunReturns]:
        assets = None
        if self.output == "weights":
            # On the real prices, early returns differ only if the early weights do.
            assets = self._read_assets(self.market.data if is_partial else inputs[0])
        params, output = self._run_strategy(*inputs)
        output = assets.compute_returns(output) if assets else output
        return params, read_returns(output, self.market, is_partial=is_partial)

    def _run_strategy(self, data: Any, search_data: Any = None) -> tuple[dict[str, Any], Any]:
        with mute_recorders():
            params = self.search(search_data) if self.search else self.params
            if not isinstance(params, Mapping):
                raise OverfitError(
                    "search must return the strategy's parameters as a dict, "
                    f"got {type(params).__name__}"
                )
            return dict(params), self.strategy(data, **params)


def read_returns(output: Any, market: Market, *, is_partial: bool = False) -> RunReturns:
    """Parse `output`. Undated returns get the latest possible alignment: the market's end."""
    values, dates, turnover = output if isinstance(output, Series) else _parse_output(output)
    has_trades = isinstance(output, Series) and turnover is not None
    trade_rows = np.flatnonzero(np.asarray(turnover)) if has_trades else None
    if is_partial:  # An extreme future may divide by zero.
        values = np.where(np.isinf(values), np.nan, values)
    elif np.isinf(values).any():
        raise OverfitError("it gave an infinite return")
    if dates is not None and market.dates is not None:
        if (dates[1:] < dates[:-1]).any():
            order = np.argsort(dates, kind="stable")
            dates, values = dates[order], values[order]
        keys, periods, is_dated = dates, _locate_dates(dates, market.dates), True
    else:
        keys = np.arange(len(values))
        periods, is_dated = keys + max(market.n_periods - len(values), 0), False
    is_valid = ~np.isnan(values)
    return RunReturns(values[is_valid], keys[is_valid], periods[is_valid], is_dated, trade_rows)


def _parse_output(output: Any) -> Series:
    table, *other_tables = load_table(output, "the strategy", NO_SENTINELS)
    if not other_tables and len(table.columns) == 1:
        return Series(np.asarray(table.get_values([0], ())[:, 0], float), table.dates)
    # The output includes dates, turnover or a benchmark. The real run has already warned about
    # ignored columns, so the notes are discarded.
    (trial,) = to_trials(output, options=NO_SENTINELS, notes=Notes())
    return trial.series


def _locate_dates(dates: IntArray, timeline: IntArray) -> IntArray:
    start = len(timeline) - len(dates)
    if np.array_equal(timeline[max(start, 0) :], dates):
        return np.arange(start, len(timeline))
    return np.searchsorted(timeline, dates, side="right") - 1


def round_significant(value: float) -> float:
    """Round to six significant digits, for a compact ledger that is equal across machines."""
    return float(f"{value:.6g}")


def run_in_order[T](
    calls: Iterable[Callable[[], T]], executor: Executor | None, task: str
) -> Generator[T]:
    """Lazily yield the results of `calls` in order, so that verdicts do not depend on `executor`.

    The caller may stop early, so the queue grows only with the number of results consumed.
    """
    if executor is None:
        yield from (call() for call in track_progress(calls, task))
        return
    queue: deque[Future[T]] = deque()
    try:
        for index, call in enumerate(track_progress(calls, task)):
            queue.append(executor.submit(call))
            if len(queue) >= min(max(index - len(queue), MIN_QUEUE_SIZE), MAX_QUEUE_SIZE):
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    except Exception as error:
        error.add_note(
            "This ran on the executor. A process pool needs a strategy and a search that its "
            "workers can import, such as module-level functions. Under --import-mode=importlib "
            "they cannot import a test module: move the functions to a module on sys.path."
        )
        raise
    finally:
        for future in queue:
            future.cancel()
        # A thread that is still running would share this process's state with the next run.
        wait([future for future in queue if future.running()])


@dataclass
class PlaceboRunner:
    """Runs one backtest on placebos. `run_count` is the number of results consumed."""

    backtest: BacktestSpec
    executor: Executor | None
    run_count: int = 0

    def run_all(
        self, generators: Iterable[PlaceboGenerator], task: str, *, is_partial: bool = False
    ) -> Generator[RunReturns]:
        run = partial(self.backtest.run_on_placebo, is_partial=is_partial)
        for _, returns in run_in_order([partial(run, g) for g in generators], self.executor, task):
            self.run_count += 1
            yield returns
