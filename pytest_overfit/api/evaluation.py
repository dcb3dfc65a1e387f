"""`evaluate`, `replay` and `pbo`: the public functions for use outside pytest."""

from collections.abc import Mapping
from concurrent.futures import Executor
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pytest_overfit.analysis.assessment import Assessment, Settings, Thresholds
from pytest_overfit.analysis.challengers import Incumbent
from pytest_overfit.analysis.family import Adjustments, Family, compute_family_pbo
from pytest_overfit.analysis.trial_analysis import NullSummary, TrialAnalysis, TrialSummary
from pytest_overfit.inputs.conversion import find_trial, read_factors, read_weights, to_trials
from pytest_overfit.inputs.options import FileOptions
from pytest_overfit.stats.arrays import (
    IntArray,
    check_array,
    check_minimum,
    check_positive,
    ignore_underflow,
)
from pytest_overfit.stats.cscv import Pbo
from pytest_overfit.trials.model import DEFAULT_MAX_RERUNS, Trial
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.progress import show_progress

if TYPE_CHECKING:
    from pytest_overfit.placebo.replay import Grid
    from pytest_overfit.placebo.runner import Output, Search, Strategy

MAX_SAMPLED_TRIALS = 100


@ignore_underflow()
def evaluate(
    table: Any = None,
    periods_per_year: float | None = None,
    selected: Any = None,
    *,
    equity: Any = None,
    weights: Any = None,
    prices: Any = None,
    asset_returns: Any = None,
    incumbent: Any = None,
    benchmark: Any = None,
    risk_free_rate: float = 0.0,
    benchmark_sharpe: float = 0.0,
    prior_trials: int = 0,
    factors: Any = None,
    turnover: Any = None,
    cost: float = 0.0,
    net: bool = False,
    rounds: Any = None,
    **table_options: Any,
) -> Assessment:
    """Assess the best trial of a search, or the `selected` one, corrected for all the others.

    Parameters
    ----------
    table, equity : table-like
        Returns or levels, with one trial per column as for `record_many`. Pass exactly one.
    weights, prices, asset_returns : table-like
        In their place, one trial's target weights, with the closes or the returns of its assets.
    incumbent : series, optional
        Returns after costs. The claim is then that the trial has a higher Sharpe ratio.
    periods_per_year : float, optional
        Defaults to the frequency of the dates, or to 252 without dates.
    selected : str or int, optional
        The name or index of the column to assess.
    benchmark, factors : table-like, optional
        Returns to subtract; factor returns (or their file), to assess each trial on its alpha.
    risk_free_rate, benchmark_sharpe : float
        The annual rate to subtract, and the annual Sharpe ratio under the null hypothesis.
    prior_trials : int
        The number of unrecorded trials, which count as independent.
    turnover, cost : table-like and float
        The fraction of capital traded in each period, and the cost per unit of it.
    net : bool
        Whether the returns are after costs, so that no cost is charged.
    rounds : sequence of int, optional
        One non-decreasing integer for each column. A trial may have been chosen from the results
        of lower rounds. By default, the column order is tested for such choices.
    **table_options
        Any field of `FileOptions`, such as `columns`, `ignore` or `missing`.

    Returns
    -------
    Assessment

    Raises
    ------
    OverfitError
        If the data or an argument is invalid.
    """
    excluded = {"table": table, "equity": equity, "turnover": turnover, "net": net or None}
    trial = read_weights(weights, prices, asset_returns, benchmark, **excluded, **table_options)
    if not trial and (table is None) == (equity is None):
        raise OverfitError("pass either a table of returns or equity=, or weights=")
    settings = validate_settings(periods_per_year, risk_free_rate, benchmark_sharpe, prior_trials)
    options = FileOptions.from_keywords(table_options)
    trials = (
        [trial]
        if trial
        else to_trials(
            equity if table is None else table,
            equity=table is None,
            benchmark=benchmark,
            turnover=turnover,
            options=options,
        )
    )
    trials = [trial.update_metadata(net=True) for trial in trials] if net else trials
    adjustments = _build_adjustments(cost, factors, options.missing)
    adjustments = adjustments._replace(incumbent=_read_incumbent(incumbent, settings, benchmark))
    family = Family(trials, adjustments, _validate_rounds(rounds, len(trials)))
    _require_turnover(trials, cost)
    candidates = np.arange(len(family.trials))
    if selected is not None:
        candidates = np.flatnonzero(family.input_indices == find_trial(trials, selected))
        if not len(candidates):
            raise OverfitError(f"trial {selected!r} has no returns")
    return _build_result(TrialAnalysis(family, candidates, settings, Thresholds()))


def validate_settings(
    periods_per_year: float | None,
    risk_free_rate: float,
    benchmark_sharpe: float,
    prior_trials: int,
) -> Settings:
    if any(map(np.ndim, (periods_per_year or 0, risk_free_rate, benchmark_sharpe, prior_trials))):
        raise OverfitError("each setting is one number; pass a series to subtract as benchmark=")
    if check_minimum("prior_trials", prior_trials, 0) % 1:
        raise OverfitError(f"prior_trials must be a whole number, got {prior_trials}")
    if periods_per_year is not None:
        periods_per_year = float(check_positive("periods_per_year", periods_per_year))
    return Settings(
        periods_per_year,
        float(check_array("risk_free_rate", risk_free_rate)),
        float(check_array("benchmark_sharpe", benchmark_sharpe)),
        int(prior_trials),
    )


def pbo(table: Any, n_blocks: int = 16, **table_options: Any) -> Pbo:
    """Estimate the probability of backtest overfitting (PBO) of the trials that are not flat.

    Parameters
    ----------
    table, **table_options
        As for `evaluate`. Only the periods that all the trials share are used.
    n_blocks : int
        The number of blocks for combinatorially symmetric cross-validation.

    Returns
    -------
    Pbo

    Raises
    ------
    OverfitError
        If the data or an argument is invalid, or the trials cannot be aligned.
    """
    options = FileOptions.from_keywords(table_options)
    return compute_family_pbo(to_trials(table, options=options), n_blocks)


@ignore_underflow()
def replay(
    strategy: Strategy,
    prices: Any = None,
    *,
    returns: Any = None,
    output: Output = "returns",
    columns: Any = None,
    known_in_advance: Any = None,
    params: Mapping[str, Any] | None = None,
    grid: Grid | None = None,
    search: Search | None = None,
    turnover: Strategy | None = None,
    executor: Executor | None = None,
    max_reruns: int = DEFAULT_MAX_RERUNS,
    max_fwer: float = 0.05,
    periods_per_year: float | None = None,
    risk_free_rate: float = 0.0,
    benchmark_sharpe: float = 0.0,
    prior_trials: int = 0,
    factors: Any = None,
    cost: float = 0.0,
    net: bool = False,
    incumbent: Any = None,
) -> Assessment:
    """Assess `strategy(prices, **parameters)`, and rerun it on placebo markets.

    Parameters
    ----------
    strategy, prices, returns, output, columns, known_in_advance, params, grid, search, turnover
        As for `strategy_trials.replay`, and so are `executor` and `max_reruns`.
    max_fwer : float
        The significance level that the reruns of a search must be able to reach.
    periods_per_year, risk_free_rate, benchmark_sharpe, prior_trials, factors, cost, net, incumbent
        As for `evaluate`.

    Returns
    -------
    Assessment
        With `unjudged` set if the strategy has look-ahead or cannot be certified.

    Raises
    ------
    OverfitError
        If the data or an argument is invalid.
    """
    from pytest_overfit.placebo import replay as placebo  # It imports pandas.

    settings = validate_settings(periods_per_year, risk_free_rate, benchmark_sharpe, prior_trials)
    level = check_array("max_fwer", max_fwer, "above 0 and at most 1", lambda x: (x > 0) & (x <= 1))
    adjustments = _build_adjustments(cost, factors)
    adjustments = adjustments._replace(incumbent=_read_incumbent(incumbent, settings))
    request = placebo.ReplayRequest.from_arguments(
        strategy,
        prices,
        returns=returns,
        output=output,
        columns=columns,
        known_in_advance=known_in_advance,
        params=params,
        grid=grid,
        search=search,
        turnover=turnover,
        executor=executor,
        max_reruns=max_reruns,
        net=net,
    )
    with show_progress():
        candidates = placebo.run_candidates(request, settings, adjustments)
        _require_turnover(candidates.trials, cost)
        gate = placebo.GateContext(settings, float(level), has_incumbent=incumbent is not None)
        result = placebo.run_replay(request, candidates, gate)
    family = Family(placebo.attach_result(candidates, result), adjustments)
    selected = np.flatnonzero(family.input_indices == candidates.selected_index)
    return _build_result(TrialAnalysis(family, selected, settings, Thresholds()))


def _validate_rounds(rounds: Any, trial_count: int) -> IntArray | None:
    if rounds is None:
        return None
    values = check_array("rounds", rounds, "whole numbers", lambda x: x == np.round(x))
    if values.shape != (trial_count,):
        raise OverfitError(
            f"rounds needs one integer for each of the {trial_count:,} trials, got shape "
            f"{values.shape}"
        )
    if len(drops := np.flatnonzero(np.diff(values) < 0)):
        raise OverfitError(
            f"rounds must not decrease, and {values[drops[0] + 1]:g} follows {values[drops[0]]:g}; "
            "put the columns in the order in which they were tried"
        )
    return np.unique(values, return_inverse=True)[1]


def _build_adjustments(
    cost: float, factors: Any, missing: tuple[float, ...] | None = None
) -> Adjustments:
    if np.ndim(cost):
        raise OverfitError("cost is one number, charged on each unit of turnover")
    cost = float(check_minimum("cost", cost, 0))
    return Adjustments(cost, None if factors is None else read_factors(factors, missing))


def _read_incumbent(returns: Any, settings: Settings, benchmark: Any = None) -> Incumbent | None:
    if returns is None:
        return None
    trials = to_trials(returns, name="incumbent", benchmark=benchmark)
    if len(trials) != 1:
        raise OverfitError(f"incumbent= must be one series of returns, got {len(trials)} columns")
    return Incumbent("the incumbent", trials[0], settings)


def _require_turnover(trials: list[Trial], cost: float) -> None:
    if cost and all(t.series.turnover is None and not t.metadata.net for t in trials):
        message = "cost is charged on turnover, and no trial has any; pass turnover="
        raise OverfitError(message, "turnover")


class PrintableAssessment(Assessment):
    """An assessment that prints as a report. It reads the project's policy each time it does."""

    __slots__ = ("_summaries",)
    _summaries: tuple[TrialSummary, NullSummary | None]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Assessment) and vars(self) == vars(other)

    def __str__(self) -> str:
        from pytest_overfit.api.display import format_text

        # A copy made by `dataclasses.replace` has only the fields.
        return format_text(*self._summaries) if hasattr(self, "_summaries") else repr(self)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str | None:
        from pytest_overfit.api.display import format_html

        return format_html(*self._summaries) if hasattr(self, "_summaries") else None


def _build_result(analysis: TrialAnalysis) -> Assessment:
    result = PrintableAssessment(**vars(analysis.assessment))
    if defect := next(iter(analysis.summary.defects.values()), None):
        # DSR 0 and FWER 1 fail every threshold.
        textbook = replace(result.textbook, dsr=0.0, fwer=1.0)
        result = replace(result, unjudged=defect, dsr=0.0, fwer=1.0, fwer_se=0.0, textbook=textbook)
        result = replace(result, forecast_sharpe=None, forecast_interval=None, forecast_decay=0.0)
    null = None
    if not analysis.unjudged_reason:
        indices = np.flatnonzero(analysis.is_varying)
        sample = analysis.margins.select_trials(indices[:: len(indices) // MAX_SAMPLED_TRIALS + 1])
        marginal = analysis.null.marginal
        null = NullSummary(marginal, sample, analysis.hurdle_score, analysis.sharpe_per_t)
    # The series are views, which would keep the user's table alive and change with it.
    result._summaries = deepcopy(analysis.summary), null
    return result
