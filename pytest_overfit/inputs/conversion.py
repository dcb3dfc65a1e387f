"""From a user's input to trials and factors."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from pytest_overfit.inputs.auxiliary_series import (
    Factors,
    align_rows,
    attach_turnover,
    subtract_benchmark,
)
from pytest_overfit.inputs.column_names import Role, parse_name
from pytest_overfit.inputs.column_statistics import (
    find_level_column,
    is_percent_scale,
    is_period_rate,
)
from pytest_overfit.inputs.equity import convert_levels, reject_levels
from pytest_overfit.inputs.extraction import extract_trial_tables
from pytest_overfit.inputs.in_memory import IN_MEMORY_SOURCE, load_table
from pytest_overfit.inputs.options import PARQUET_SUFFIXES, FileOptions
from pytest_overfit.inputs.table import Column, MissingCodes, Notes, Table
from pytest_overfit.inputs.validation import reject_holdings, reject_transposed, validate_table
from pytest_overfit.trials.dates import infer_periods_per_year
from pytest_overfit.trials.model import Series, Trial
from pytest_overfit.trials.params import format_label, sanitize_params
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import suggest_choice
from pytest_overfit.utils.progress import pause_gc

MAX_INPUT_TRIALS = 1_000_000


class ReadingWarning(UserWarning):
    """Reports the role of each column of a table that holds more than trials."""


class FileList(list[Path]):
    """Several files or directories that form one family."""


@pause_gc()
def to_trials(
    data: Any,
    *,
    name: str = "",
    equity: bool = False,
    benchmark: Any = None,
    turnover: Any = None,
    options: FileOptions = FileOptions(),
    plugins: Iterable[object] = (),
    notes: Notes | None = None,
) -> list[Trial]:
    """Return the trials in a table, a series or a file. The values may be views of `data`.

    A string `benchmark` names a column of `data`. Columns that are not trials are reported in
    `notes` if it is given, and otherwise in a `ReadingWarning`.
    """
    options = replace(options, equity=True) if equity else options
    if isinstance(data, list) and data and isinstance(data[0], Trial):
        return _revise_trials(data, options, benchmark, turnover)
    should_warn = notes is None and not (options.columns or options.ignore)
    notes = notes or Notes()
    if isinstance(column := benchmark, str):
        only_benchmark = replace(options, columns=(column,), ignore=())
        tables = _read_tables(data, name, only_benchmark, Notes(), plugins)
        if [len(table.columns) for table in tables] != [1]:
            raise OverfitError(f"the benchmark '{column}' must be one column of one wide table")
        benchmark = validate_table(tables[0])
        if options.equity and not is_period_rate(benchmark.values[:, 0]):
            benchmark = convert_levels(benchmark)
        options = replace(options, ignore=(*options.ignore, column))
    tables = _read_tables(data, name, options, notes, plugins)
    trials = _build_trials(tables, options, benchmark, turnover)
    for line in notes.format_lines() if should_warn else ():
        warnings.warn(line, ReadingWarning, stacklevel=4)
    return trials


def read_weights(
    weights: Any, prices: Any, asset_returns: Any, benchmark: Any, **excluded: Any
) -> Trial | None:
    """Return the trial of `weights`, if given. The arguments in `excluded` must then be None."""
    if weights is None:
        if prices is not None or asset_returns is not None:
            raise OverfitError("prices= and asset_returns= need weights=")
        return None
    if names := [name for name, value in excluded.items() if value is not None]:
        raise OverfitError(f"weights= cannot be combined with {names[0]}=")
    if (prices is None) == (asset_returns is None):
        raise OverfitError("weights= needs either prices= or asset_returns=")
    # Deferred, because it imports pandas.
    from pytest_overfit.inputs.weights import AssetMarket

    market = AssetMarket(asset_returns if prices is None else prices, are_returns=prices is None)
    return market.build_trial(weights, benchmark)


def _read_tables(
    data: Any, name: str, options: FileOptions, notes: Notes, plugins: Iterable[object] = ()
) -> list[Table]:
    if isinstance(data, str | os.PathLike | FileList):
        from pytest_overfit.inputs.files import read_files

        paths = data if isinstance(data, FileList) else [Path(data)]
        return read_files(paths, options, notes, plugins)
    options.reject_options(("decimal", "header", "sheet", "block"), "data that is not in a file")
    tables = extract_trial_tables(load_table(data, name, options), options)
    for table in tables:
        notes.add(name or IN_MEMORY_SOURCE, table.note)
    return tables


def _build_trials(
    tables: list[Table], options: FileOptions, benchmark: Any, turnover: Any
) -> list[Trial]:
    """Validate `tables`, convert them to excess returns, and return a trial for each column."""
    trial_count = sum(len(table.columns) for table in tables)
    if not 0 < trial_count <= MAX_INPUT_TRIALS:
        raise OverfitError(f"expected from 1 to {MAX_INPUT_TRIALS:,} trials, got {trial_count:,}")
    converted = []
    for table in map(validate_table, tables):
        reject_transposed(table)
        table = convert_levels(table) if options.equity else table
        reject_levels(table)
        reject_holdings(table)
        if benchmark is not None:
            table = subtract_benchmark(table, benchmark, options.missing)
        converted.append(table)
    if turnover is not None:
        converted = attach_turnover(converted, turnover, options.missing)
    return [trial for table in converted for trial in _split_table(table)]


def _split_table(table: Table) -> Iterator[Trial]:
    has_gaps = np.isnan(table.values.sum(axis=0)).tolist()
    for index, column in enumerate(table.columns):
        series, metadata = Series(table.values[:, index], table.dates), table.metadata
        if table.turnover is not None and not np.isnan(table.turnover[0, index]):
            series = series._replace(turnover=table.turnover[:, index])
        if table.cost_paid is not None:
            metadata = metadata._replace(cost_paid=float(table.cost_paid[index]))
        if table.dates is not None and has_gaps[index]:
            rows = np.flatnonzero(~np.isnan(series.values))
            is_contiguous = rows[-1] - rows[0] + 1 == len(rows)
            series = series.take(slice(rows[0], rows[-1] + 1) if is_contiguous else rows)
        yield Trial(column.name, column.params, series, None, metadata)


def _revise_trials(
    trials: list[Trial], options: FileOptions, benchmark: Any, turnover: Any
) -> list[Trial]:
    """Apply `benchmark` and `turnover` to trials that were read already, such as a ledger's."""
    if options.equity:
        raise OverfitError("recorded trials hold returns; pass them as such, not as equity=")
    unsupported = (field.name for field in fields(options) if field.name != "missing")
    options.reject_options(unsupported, "trials that were read already")
    if benchmark is None and turnover is None:
        return trials
    tables = [_to_table(trial) for trial in trials if len(trial.series.values)]
    revised = iter(_build_trials(tables, options, benchmark, turnover))
    return [next(revised)._replace(replay=t.replay) if len(t.series.values) else t for t in trials]


def _to_table(trial: Trial) -> Table:
    values, dates, turnover = trial.series
    turnover = None if turnover is None else turnover[:, None]
    columns = [Column(trial.name, trial.params)]
    return Table(values[:, None], dates, columns, turnover=turnover, metadata=trial.metadata)


def find_trial(trials: Sequence[Trial], key: Any) -> int:
    """Return the index of the trial whose name, label, parameter values or index is `key`."""
    values = list(
        sanitize_params(dict(enumerate(key if isinstance(key, tuple) else [key]))).values()
    )
    matches = [
        index
        for index, trial in enumerate(trials)
        if str(key) in (trial.name, trial.label, format_label(trial.name, trial.params))
        or list(trial.params.values()) == values
    ]
    if len(matches) > 1:
        raise OverfitError(f"{len(matches)} trials are called {key!r}")
    if matches:
        return matches[0]
    is_index = isinstance(key, int | np.integer) and not isinstance(key, bool)
    if is_index and 0 <= key < len(trials):
        return int(key)
    hint = suggest_choice(str(key), (trial.label for trial in trials))
    raise OverfitError(f"no trial is called {key!r}; {hint}")


def read_factors(source: Any, missing: MissingCodes = None) -> Factors:
    """Return the factors in a series, a data frame, an array, a dict or a file.

    Of several stacked tables, as in Kenneth French's files, the first is read. Percentages
    become fractions.
    """
    is_file = isinstance(source, str | os.PathLike)
    block = 1 if is_file and Path(source).suffix.lower() not in PARQUET_SUFFIXES else None
    name = getattr(source, "name", None)
    options = FileOptions(("*",), missing=missing, block=block)
    tables = _read_tables(source, name if isinstance(name, str) else "factor", options, Notes())
    if not tables:
        raise OverfitError("there are no factors")
    first, *others = map(validate_table, tables)
    values = np.hstack([first.values, *(align_rows(first, t, "fellow factor") for t in others)])
    names = np.array([column.label for table in tables for column in table.columns])
    is_rate = np.array([parse_name(name)[:2] == (Role.RATE, "") for name in names.tolist()])
    factors = values[:, ~is_rate].astype(float)
    if not factors.size:
        raise OverfitError("there are no factors beside the risk-free rate")
    if level := find_level_column(factors):
        raise OverfitError(
            f"factor '{names[~is_rate][level[0]]}' looks like {level[1]}; give its returns"
        )
    per_year = infer_periods_per_year(first.dates)
    scale = np.array([100 if is_percent_scale(column, per_year) else 1 for column in factors.T])
    if np.median(scale) == 100:
        scale[:] = 100  # A low-volatility factor among them is in percent too.
    rate = values[:, is_rate][:, 0] / scale.max() if is_rate.any() else None
    return Factors(tuple(names[~is_rate].tolist()), first.dates, factors / scale, rate)
