"""Reading tables from files and directories. Custom importers take precedence."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from pytest_overfit.inputs import importers
from pytest_overfit.inputs.auxiliary_series import attach_turnover
from pytest_overfit.inputs.column_names import Role, parse_name
from pytest_overfit.inputs.extraction import extract_trial_tables, read_all_columns
from pytest_overfit.inputs.importers import freqtrade, lean, metatrader, tradingview
from pytest_overfit.inputs.importers.backtest import Backtest
from pytest_overfit.inputs.options import FileOptions, match_names
from pytest_overfit.inputs.readers.result_file import TABLE_SUFFIXES, ResultFile
from pytest_overfit.inputs.table import Column, Notes, Table
from pytest_overfit.trials.model import TrialMetadata
from pytest_overfit.trials.params import sanitize_params, to_text
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.plugins import PluginManager

BUILTIN_IMPORTERS = (freqtrade, lean, metatrader, tradingview)
# In a directory, a file with the name of one of these roles holds no trial.
AUXILIARY_ROLES = (Role.BENCHMARK, Role.RATE, Role.TURNOVER, Role.COST, Role.POSITION)


@lru_cache(1)
def _get_plugin_manager(plugins: tuple[object, ...], _path: tuple[str, ...]) -> PluginManager:
    """Return a manager, cached since plugin discovery is slower than reading a small file."""
    return PluginManager([importers], plugins)


def _import_tables(file: ResultFile, plugins: Iterable[object]) -> list[Table] | None:
    """Return the tables of an engine's file, or None if no importer recognises it."""
    custom = tuple(plugin for plugin in plugins if hasattr(plugin, "pytest_overfit_import"))
    backtests = _get_plugin_manager(custom, tuple(sys.path)).hook.pytest_overfit_import(file=file)
    for engine in BUILTIN_IMPORTERS:
        if backtests is not None:
            break
        try:
            backtests = engine.pytest_overfit_import(file)
        except OverfitError:
            raise
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            raise OverfitError(
                f"{file.source} looks like a result of {engine.__name__.rpartition('.')[2]}, "
                f"but is damaged or of another version ({type(error).__name__}: {error})"
            ) from None
    return None if backtests is None else [_to_table(b) for b in _filter_backtests(backtests, file)]


def _filter_backtests(backtests: list[Backtest], file: ResultFile) -> list[Backtest]:
    options = file.options
    if options.equity or options.percent:
        flag = "--equity" if options.equity else "--percent"
        raise OverfitError(f"{file.source} is an engine's own file, and is read without {flag}")
    names = [backtest.name for backtest in backtests]
    included = match_names(names, options.columns or ("*",), file.source, "trial")
    excluded = match_names(names, options.ignore, file.source, "trial")
    return [backtests[i] for i in included if i not in excluded]


def _to_table(backtest: Backtest) -> Table:
    tables = read_all_columns(backtest.returns, backtest.name, missing=())
    if [len(table.columns) for table in tables] != [1]:
        raise OverfitError(f"the returns of backtest '{backtest.name}' must be one series")
    table = tables[0]._replace(
        columns=[Column(to_text(backtest.name), sanitize_params(backtest.params))],
        metadata=TrialMetadata(adaptive=backtest.adaptive, from_equity=backtest.from_equity),
        note=backtest.note,
    )
    turnover = backtest.turnover
    return table if turnover is None else attach_turnover([table], turnover, ())[0]


def read_files(
    paths: Sequence[Path], options: FileOptions, notes: Notes, plugins: Iterable[object]
) -> list[Table]:
    """Return the tables in `paths`, reading directories recursively. Add their notes to `notes`."""
    named_files = {path.resolve() for path in paths}
    files = {file.resolve(): file for path in paths for file in _list_files(path)}
    sources: list[tuple[Path, str, Table]] = []
    for resolved, path in files.items():
        file, is_in_directory = ResultFile(path, options), resolved not in named_files
        role, stem, _ = parse_name(file.name)
        if is_in_directory and len(files) > 1 and role in AUXILIARY_ROLES and not stem:
            notes.add(file.source, f"set aside as {role}; name the file itself to read it")
            continue
        tables = _import_tables(file, plugins)
        if tables is None and is_in_directory and file.suffix not in TABLE_SUFFIXES:
            notes.add(file.source, "skipped, as no importer knows the format")
            continue
        if tables is None:
            tables = extract_trial_tables([file.load_table()], options)
        for table in tables:
            notes.add(file.source, table.note)
            sources.append((path, file.name, table))
    if not sources:
        raise OverfitError(f"{paths[0]} holds no CSV, TSV, Parquet or xlsx file, nor an engine's")
    return _disambiguate_names(sources)


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if not file.is_dir()
        and not any(part.startswith((".", "~$")) for part in file.relative_to(path).parts)
    )


def _disambiguate_names(sources: list[tuple[Path, str, Table]]) -> list[Table]:
    """Qualify with its file name each column name, such as "returns", that files share."""
    stem_counts = Counter(stem for _, stem in {(path, stem) for path, stem, _ in sources})
    pairs = [(path, c.label) for path, _, table in sources for c in table.columns]
    file_counts = Counter(label for _, label in set(pairs))
    widths = Counter(path for path, _ in pairs)
    renamed = []
    for path, stem, table in sources:
        stem = stem if stem_counts[stem] == 1 else to_text(path)
        columns = [
            c._replace(name=f"{stem}[{c.name}]" if c.name and widths[path] > 1 else stem)
            if file_counts[c.label] > 1
            else c
            for c in table.columns
        ]
        renamed.append(table._replace(columns=columns))
    return renamed
