"""The recording interface, shared by the pytest fixtures and the ledger."""

import os
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pytest_overfit.inputs.conversion import find_trial, read_weights, to_trials
from pytest_overfit.inputs.options import FileOptions
from pytest_overfit.trials.model import NO_RETURNS, Recording, Series, Trial
from pytest_overfit.trials.params import (
    Params,
    encode_params,
    redact_name,
    sanitize_params,
    to_text,
)
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import suggest_choice

# For each active run, its thread and the threads that existed when it started.
_muted_runs: dict[object, tuple[threading.Thread, list[threading.Thread]]] = {}
_occurrence_lock = threading.Lock()


@contextmanager
def mute_recorders() -> Iterator[None]:
    run = object()
    _muted_runs[run] = threading.current_thread(), threading.enumerate()
    try:
        yield
    finally:
        del _muted_runs[run]


def are_recorders_muted() -> bool:
    """Return whether the current thread belongs to a muted run.

    Threads started during a run on the main thread are its workers, as with Optuna's `n_jobs`.
    During a run on another thread their owner is unknown, so their trials are recorded.
    """
    thread = threading.current_thread()
    return any(
        thread is owner or (owner is threading.main_thread() and thread not in existing)
        for owner, existing in list(_muted_runs.values())
    )


class Recorder(ABC):
    """Records trials. Safe to use from threads."""

    _muted = False

    def __init__(
        self, family: str | None, params: Mapping[str, Any], plugins: Iterable[object] = ()
    ) -> None:
        """Search `plugins` for importers whenever a file is read."""
        self._plugins = plugins
        self.family = _validate_family(family)
        self._params = sanitize_params(params)
        self._occurrences: Counter[tuple[str, str]] = Counter()

    def __getstate__(self) -> dict[str, Any]:
        # A copy that a replayed search sends to its own workers is muted too.
        return vars(self) | {"_muted": self._muted or are_recorders_muted()}

    @abstractmethod
    def _store(self, recordings: list[Recording]) -> None: ...

    def record(
        self,
        returns: Any = None,
        *,
        equity: Any = None,
        weights: Any = None,
        prices: Any = None,
        asset_returns: Any = None,
        name: str | None = None,
        params: Mapping[str, Any] | None = None,
        selected: bool = False,
        family: str | None = None,
        benchmark: Any = None,
        turnover: Any = None,
        net: bool = False,
        segment: str | None = None,
        adaptive: bool = False,
        missing: Any = None,
    ) -> None:
        """Record one trial from a list, a NumPy array, or a pandas or Polars series.

        Parameters
        ----------
        returns, equity, weights
            Returns per period, equity levels, or target weights by date and asset. Pass one.
        prices, asset_returns
            The closes or the returns of the assets in `weights`.
        name, params, family
            The trial's name, parameters added to the test's, and a family to override the default.
        selected
            Evaluate this trial instead of the claim's best.
        benchmark, turnover
            Returns to subtract, and the value traded per period as a fraction of capital.
        net
            Whether the returns are after costs, so that the policy's `cost` is not charged.
        segment
            A parameter whose values identify the walk-forward segments of one trial.
        adaptive
            Whether an optimiser chose this trial from earlier results.
        missing
            The codes for a missing period; `()` if there are none.

        Raises
        ------
        OverfitError
            If an argument is invalid, or the data is not one series of returns or levels.
        """
        if segment is not None:
            returns, equity = _reset_range_index(returns), _reset_range_index(equity)
        excluded = {"returns": returns, "equity": equity, "turnover": turnover, "missing": missing}
        # Segments would lose the return between them, or hold their last weights into the next one.
        excluded |= {"net": net or None, "segment": segment}
        if trial := read_weights(weights, prices, asset_returns, benchmark, **excluded):
            trial = trial._replace(name=redact_name(name or ""), params=self._merge_params(params))
        else:
            trial = self._build_trial(returns, equity, name, params, benchmark, turnover, missing)
        self._submit([trial], 0 if selected else None, family, segment, adaptive, net)

    def record_many(
        self,
        table: Any = None,
        *,
        equity: Any = None,
        name: str | None = None,
        params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        selected: Any = None,
        family: str | None = None,
        benchmark: Any = None,
        turnover: Any = None,
        net: bool = False,
        segment: str | None = None,
        adaptive: bool = False,
        **file_options: Any,
    ) -> None:
        """Record a trial per column of a 2-D array, a data frame, a dict or a file.

        Other parameters and errors are as for `record`.

        Parameters
        ----------
        name
            A prefix for each column's name.
        params, turnover
            One value for all trials, or one per column.
        selected
            The name or index of the column to evaluate.
        **file_options
            The fields of `FileOptions`, which resolve an ambiguous table.
        """
        data = _select_input(table, equity)
        data = data if segment is None else _reset_range_index(data)
        columns = to_trials(
            data,
            equity=table is None,
            benchmark=benchmark,
            turnover=turnover,
            options=FileOptions.from_keywords(file_options),
            plugins=self._plugins,
        )
        entries = params if isinstance(params, Sequence) else [params] * len(columns)
        if len(entries) != len(columns):
            raise OverfitError(f"params has {len(entries)} entries for {len(columns)} trials")
        trials = []
        for column, entry in zip(columns, entries, strict=True):
            label = f"{name}[{column.name}]" if name and column.name else name or column.name
            merged = self._merge_params(entry) | column.params
            trials.append(column._replace(name=redact_name(label), params=merged))
        index = None if selected is None or selected is False else find_trial(columns, selected)
        self._submit(trials, index, family, segment, adaptive, net)

    def record_attempt(
        self,
        *,
        name: str | None = None,
        params: Mapping[str, Any] | None = None,
        family: str | None = None,
        adaptive: bool = False,
    ) -> None:
        """Count a trial without returns, such as a pruned one, as independent. See `record`."""
        trial = Trial(redact_name(name or ""), self._merge_params(params), NO_RETURNS)
        self._submit([trial], None, family, None, adaptive)

    def record_study(
        self,
        study: Any,
        returns: Mapping[int, Any],
        *,
        family: str | None = None,
        adaptive: bool | None = None,
        net: bool = False,
    ) -> None:
        """Record every trial of an Optuna study.

        Parameters
        ----------
        study, returns
            The study, and returns by trial number. An unknown number raises `OverfitError`.
        family, adaptive, net
            As for `record`. The trials are adaptive unless `adaptive` is False.
        """
        attempts = {t.number: t.params for t in study.trials if t.state.name != "WAITING"}
        if unknown := [number for number in returns if number not in attempts]:
            raise OverfitError(f"the study has no trial numbered {unknown[0]!r}")
        trials = [
            self._build_trial(returns[number], None, None, params)
            if number in returns
            else Trial("", self._merge_params(params), NO_RETURNS)
            for number, params in attempts.items()
        ]
        self._submit(trials, None, family, None, adaptive is not False, net)

    def _build_trial(
        self,
        returns: Any,
        equity: Any,
        name: str | None,
        params: Any,
        benchmark: Any = None,
        turnover: Any = None,
        missing: Any = None,
    ) -> Trial:
        name = "" if name is None else redact_name(name)
        trial = Trial(name, self._merge_params(params), NO_RETURNS)
        data = _select_input(returns, equity)
        if isinstance(data, str | os.PathLike):
            raise OverfitError(f"expected returns, got {data!r:.60}; record_many reads files")
        options = FileOptions(missing=missing, equity=returns is None)
        trials = to_trials(
            data, name=trial.label, benchmark=benchmark, turnover=turnover, options=options
        )
        if len(trials) != 1:
            raise OverfitError(f"record takes one trial and got {len(trials)}; use record_many")
        return trials[0]._replace(name=trial.name, params=trial.params)

    def _merge_params(self, params: Any) -> Params:
        if not isinstance(params, Mapping | None):
            raise OverfitError(f"params must be a dict, got {type(params).__name__}")
        return self._params | sanitize_params(params or {})

    def _submit(
        self,
        trials: list[Trial],
        selected: int | None,
        family: str | None,
        segment: str | None,
        adaptive: bool,
        net: bool = False,
    ) -> None:
        if (self._muted or are_recorders_muted()) and all(t.replay is None for t in trials):
            return
        family = _validate_family(family) or self.family
        for trial in trials:
            if segment is not None and segment not in trial.params:
                hint = suggest_choice(segment, trial.params) if trial.params else "it has none"
                raise OverfitError(f"segment='{segment}' is not a parameter of the trial; {hint}")
        copied_dates = {id(t.series.dates): t.series.dates for t in trials}
        copied_dates = {key: d if d is None else d.copy() for key, d in copied_dates.items()}
        recordings = []
        for index, trial in enumerate(trials):
            key = (trial.name, encode_params(trial.params))
            with _occurrence_lock:
                occurrence = self._occurrences[key]
                self._occurrences[key] += 1
            values, dates, turnover = trial.series
            turnover_copy = None if turnover is None else np.array(turnover, float)
            series = Series(np.array(values, float), copied_dates[id(dates)], turnover_copy)
            trial = trial._replace(series=series)
            trial = trial.update_metadata(adaptive=True) if adaptive else trial
            trial = trial.update_metadata(net=True) if net else trial
            recordings.append(Recording(trial, occurrence, family, index == selected, segment))
        self._store(recordings)


def _select_input(returns: Any, equity: Any) -> Any:
    if (returns is None) == (equity is None):
        received = "neither" if returns is None else "both"
        raise OverfitError(f"pass either returns or equity=; got {received}")
    return equity if returns is None else returns


def _reset_range_index(data: Any) -> Any:
    """Drop an unnamed RangeIndex, so that rows 1953 to 2015 of a fold are not read as years."""
    index = getattr(data, "index", None)
    return data.reset_index(drop=True) if hasattr(index, "step") and not index.name else data  # type: ignore[union-attr]


def _validate_family(family: object) -> str | None:
    if family is not None and not (isinstance(family, str) and family.strip()):
        raise OverfitError(f"family must be a name, got {family!r}")
    return None if family is None else to_text(family)
