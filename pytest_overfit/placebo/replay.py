"""The replay procedure: argument validation, real runs, look-ahead check and search test."""

import math
import pickle
from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from itertools import product
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtr, ndtri

from pytest_overfit.analysis.assessment import Settings, Thresholds
from pytest_overfit.analysis.challengers import compare_sharpes
from pytest_overfit.analysis.family import Adjustments, Family
from pytest_overfit.analysis.trial_analysis import TrialAnalysis
from pytest_overfit.inputs.conversion import MAX_INPUT_TRIALS, to_trials
from pytest_overfit.placebo.generators import generate_with_drift
from pytest_overfit.placebo.look_ahead import check_look_ahead
from pytest_overfit.placebo.market import Market
from pytest_overfit.placebo.runner import (
    NO_SENTINELS,
    BacktestSpec,
    CertificationError,
    Output,
    Search,
    Strategy,
    read_returns,
    round_significant,
    run_in_order,
)
from pytest_overfit.stats.formulas import expected_max_sharpe_ratio
from pytest_overfit.trials.model import MAX_EXCEEDANCES, ReplayResult, SearchReruns, Trial
from pytest_overfit.trials.params import format_label, sanitize_params, to_text
from pytest_overfit.utils.errors import OverfitError

type Grid = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]

MAX_SEARCH_LEVEL = 0.05  # Higher levels get this level's rerun count, for an informative p-value.
COMPARED_PLACEBO_COUNT = 3
SHARPE_RELATIVE_TOLERANCE = 1e-4


@dataclass(frozen=True)
class ReplayRequest:
    """The validated arguments of `replay`."""

    name: str
    candidates: list[BacktestSpec]
    """One per grid combination, or a single one without a grid."""
    selected_index: int | None
    """The candidate to replay; None selects the best."""
    turnover: Strategy | None
    executor: Executor | None
    max_reruns: int
    net: bool

    @classmethod
    def from_arguments(
        cls,
        strategy: Strategy,
        prices: Any,
        *,
        returns: Any,
        columns: Hashable | Iterable[Hashable] | None,
        params: Mapping[str, Any] | None,
        grid: Grid | None,
        search: Search | None,
        turnover: Strategy | None,
        executor: Executor | None,
        max_reruns: int,
        net: bool = False,
        output: Output = "returns",
        known_in_advance: Hashable | Iterable[Hashable] | None = None,
        root: Path | None = None,
        name: str | None = None,
        selected: Mapping[str, Any] | None = None,
    ) -> Self:
        for keyword, value in (("strategy", strategy), ("search", search), ("turnover", turnover)):
            if not callable(value) and (value is not None or keyword == "strategy"):
                raise OverfitError(
                    f"{keyword} must be a function of the prices, got {type(value).__name__}"
                )
        if (prices is None) == (returns is None):
            raise OverfitError("pass either prices or returns=")
        if output not in ("returns", "weights"):
            raise OverfitError(f'output must be "returns" or "weights", got {output!r}')
        if output == "weights" and (turnover or net):
            raise OverfitError('output="weights" gives the turnover; leave out turnover= and net=')
        if sum(value is not None for value in (params, grid, search)) > 1:
            raise OverfitError("pass at most one of params=, grid= and search=")
        if not isinstance(executor, Executor | None):
            raise OverfitError(
                "executor must be a concurrent.futures.Executor, such as Dask's "
                f"client.get_executor(); got {type(executor).__name__}"
            )
        if not isinstance(max_reruns, Integral) or max_reruns < 1:
            raise OverfitError(f"max_reruns must be a positive integer, got {max_reruns!r}")
        param_sets = [{} if params is None else params] if grid is None else _expand_grid(grid)
        if invalid := [value for value in param_sets if not isinstance(value, Mapping)]:
            raise OverfitError(f"parameters must be a dict, got {type(invalid[0]).__name__}")
        if selected is not None and selected not in param_sets:
            raise OverfitError(f"selected={selected!r} is not a combination of the grid")
        columns = None if columns is None else _to_list(columns)
        market = Market(
            returns if prices is None else prices,
            columns,
            are_returns=prices is None,
            known_in_advance=[] if known_in_advance is None else _to_list(known_in_advance),
        )
        name = name or " by ".join(_get_name(f) for f in (strategy, search) if f is not None)
        candidates = [
            BacktestSpec(market, strategy, dict(values), search, root, output)
            for values in param_sets
        ]
        selected_index = None if selected is None else param_sets.index(selected)
        return cls(name, candidates, selected_index, turnover, executor, int(max_reruns), net)


def _expand_grid(grid: Grid) -> list[Mapping[str, Any]]:
    if isinstance(grid, Mapping):
        axes = [_to_list(values) for values in grid.values()]
        if (size := math.prod(map(len, axes))) > MAX_INPUT_TRIALS:
            raise OverfitError(
                f"the grid has {size:,} combinations; the limit is {MAX_INPUT_TRIALS:,}"
            )
        grid = [dict(zip(grid, row, strict=True)) for row in product(*axes) if row]
    if not (combinations := _to_list(grid)):
        raise OverfitError("the grid has no combinations")
    return combinations


def _to_list(values: Any) -> list[Any]:
    is_collection = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    return list(values) if is_collection else [values]


def _get_name(function: object) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


@dataclass(frozen=True)
class GateContext:
    """The thresholds that the result must meet, and the family's state in the ledger."""

    settings: Settings
    max_fwer: float
    min_dsr: float | None = None
    family_size: int = 1
    approved_search: SearchReruns | None = None
    """The reruns of the search at its approval, if its winner is an approved trial."""
    has_incumbent: bool = False

    def compute_rerun_count(self, max_reruns: int) -> int:
        """Return h / p, where p is the p-value that one of k independent trials needs to pass.

        For the FWER, p is Sidak's 1 - (1 - level)^(1 / k). The DSR requires a z-score that exceeds
        the expected maximum of k by the normal quantile of `min_dsr`.
        """
        k = self.family_size + self.settings.prior_trials
        p = -math.expm1(math.log1p(-min(self.max_fwer, MAX_SEARCH_LEVEL)) / k)
        if self.min_dsr:
            p = min(p, float(ndtr(-ndtri(self.min_dsr) - expected_max_sharpe_ratio(k, 0, 1))))
        return min(math.ceil(MAX_EXCEEDANCES / max(p, 1e-12) - 1e-6), max_reruns)


class RealRuns(NamedTuple):
    """A trial per candidate, and the backtest, output and analysis of the selected one."""

    trials: list[Trial]
    selected_index: int
    backtest: BacktestSpec
    output: Any
    analysis: TrialAnalysis


def run_candidates(request: ReplayRequest, settings: Settings, basis: Adjustments) -> RealRuns:
    """Run every candidate on the real data, and select the one to replay."""
    candidates, index = request.candidates, request.selected_index
    calls = [partial(_run_candidate, spec, request.name, request.turnover) for spec in candidates]
    executor = request.executor if len(candidates) > 1 else None
    runs = list(run_in_order(calls, executor, "replay: the grid"))
    trials = [trial.update_metadata(net=bool(request.net), replayed=True) for trial, _, _ in runs]
    family = Family(trials, basis)
    eligible = np.arange(len(trials)) if index is None else [index]
    analysis = TrialAnalysis(
        family, np.flatnonzero(np.isin(family.input_indices, eligible)), settings, Thresholds()
    )
    index = int(family.input_indices[analysis.index])
    _, params, output = runs[index]
    return RealRuns(trials, index, replace(candidates[0], params=params), output, analysis)


def _run_candidate(
    backtest: BacktestSpec, name: str, turnover: Strategy | None
) -> tuple[Trial, dict[str, Any], Any]:
    params, output = backtest.run_on_real_data()
    stored_params = sanitize_params(params)
    if not hasattr(output, "__len__") or isinstance(output, str | tuple):
        raise OverfitError(
            f"the strategy must return its return in each period, got {type(output).__name__}"
        )
    turnovers = turnover and BacktestSpec(backtest.market, turnover, params).run_on_real_data()[1]
    try:
        trials = to_trials(
            output, name=format_label(name, stored_params), turnover=turnovers, options=NO_SENTINELS
        )
    except OverfitError as error:
        if error.option != "equity":
            raise
        cause = str(error).partition(". ")[0]
        raise OverfitError(
            f"{cause}. The strategy must give per-period returns, such as equity.pct_change()"
        ) from None
    if len(trials) != 1:
        raise OverfitError(
            f"the strategy must return one series of returns, got {len(trials)} columns; "
            "sum them to portfolio returns, or test each with grid="
        )
    output = trials[0].series if backtest.output == "weights" else output
    return trials[0]._replace(name=to_text(name), params=stored_params), params, output


def run_replay(request: ReplayRequest, real: RealRuns, gate: GateContext) -> ReplayResult:
    """Check the selected backtest for look-ahead, then rerun its search if it can still pass."""
    backtest, executor = real.backtest, request.executor
    returns = read_returns(real.output, backtest.market)
    fixed = replace(backtest, search=None)
    result = check_look_ahead(fixed, executor, returns, real.analysis.annual_scale**2)
    if not backtest.search or (gate.approved_search and result.certified):
        return result.model_copy(update={"search": backtest.search and gate.approved_search})

    sharpe = round_significant(returns.sharpe)
    volatility = round_significant(float(returns.values.std(ddof=1))) if sharpe else 0.0
    search = SearchReruns(
        sharpe=sharpe,
        volatility=volatility,
        periods=len(returns.values),
        has_incumbent=gate.has_incumbent,
    )
    result = result.model_copy(update={"search": search})
    if not result.certified or real.analysis.fwer.value > gate.max_fwer:
        return result
    try:
        backtest.require_deterministic(returns)
        if executor:
            expected = backtest.params, returns
            backtest.require_same_on_executor(executor, Market.copy_data, expected)
            # A narrower search may find the same winner on the real data.
            for index in range(COMPARED_PLACEBO_COUNT):
                placebo = partial(generate_with_drift, run_index=index)
                backtest.require_same_on_executor(
                    executor, placebo, backtest.run_on_placebo(placebo)
                )
        rerun_count = gate.compute_rerun_count(request.max_reruns)
        search = rerun_search(backtest, search, rerun_count, executor)
    except CertificationError as error:
        return result.model_copy(update={"problem": str(error), "unchecked": None})
    return result.model_copy(update={"search": search})


def attach_result(real: RealRuns, result: ReplayResult) -> list[Trial]:
    """Attach `result` to the selected trial, and any failure to all trials, which share code."""
    failure = result.model_copy(update={"runs": 0, "placebos": (), "search": None})
    trials = [trial._replace(replay=None if result.certified else failure) for trial in real.trials]
    trials[real.selected_index] = trials[real.selected_index]._replace(replay=result)
    return trials


def rerun_search(
    backtest: BacktestSpec, reruns: SearchReruns, target_count: int, executor: Executor | None
) -> SearchReruns:
    """Extend `reruns` to `target_count`, stopping once enough reach the real Sharpe ratio."""
    if reruns.is_final:
        return reruns
    sharpes, match_count = list(reruns.placebos), len(reruns.find_exceedances())
    calls = [partial(_rerun_once, backtest, reruns, i) for i in range(len(sharpes), target_count)]
    param_digests = set()
    for digest, sharpe in run_in_order(calls, executor, "replay: rerunning the search"):
        sharpes.append(sharpe)
        param_digests.add(digest)
        match_count += sharpe >= reruns.sharpe
        if match_count == MAX_EXCEEDANCES:
            break
    else:
        is_majority = len(calls) > max(len(reruns.placebos), 1)
        if is_majority and param_digests == {_hash_params(backtest.params) or ""}:
            raise CertificationError(
                "the search ignores the prices that it is given: it chose the same parameters on "
                "every placebo market, so its reruns say nothing of how they were found. Search "
                "on its argument, not on a global or a cache; or list the candidates in grid="
            )
    return reruns.model_copy(update={"placebos": tuple(sharpes)})


def is_reproducible(backtest: BacktestSpec, reruns: SearchReruns) -> bool:
    """Repeat the last of `reruns`, to detect that the search has changed since they ran."""
    if not reruns.placebos:
        return False
    _, sharpe = _rerun_once(backtest, reruns, len(reruns.placebos) - 1)
    return bool(np.isclose(sharpe, reruns.placebos[-1], SHARPE_RELATIVE_TOLERANCE))


def _rerun_once(
    backtest: BacktestSpec, reruns: SearchReruns, run_index: int
) -> tuple[str | None, float]:
    placebo = partial(generate_with_drift, run_index=run_index)
    params, returns = backtest.run_on_placebo(placebo)
    sharpe = returns.sharpe
    if reruns.has_incumbent:
        # An incumbent's code is not at hand, so the real winner stands in for it on the placebo.
        _, fixed = replace(backtest, search=None).run_on_placebo(placebo)
        influence, _, _ = compare_sharpes(returns.values[None], fixed.reindex(returns.keys))
        sharpe = max(sharpe, returns._replace(values=influence[0]).sharpe)
    return _hash_params(params), round_significant(sharpe)


def _hash_params(params: Mapping[str, Any]) -> str | None:
    """Return a digest of `params`, which may hold arrays or models; None if they do not pickle."""
    try:
        return sha256(pickle.dumps(dict(params))).hexdigest()
    except Exception:
        return None
