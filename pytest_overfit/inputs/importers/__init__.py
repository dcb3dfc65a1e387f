"""The hook for importers, and one module per engine. Every pytest run imports this module."""

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from pytest_overfit.inputs.importers.backtest import Backtest
    from pytest_overfit.inputs.readers.result_file import ResultFile

hookspec = pluggy.HookspecMarker("pytest")


@hookspec(firstresult=True)
def pytest_overfit_import(file: ResultFile) -> list[Backtest] | None:
    """Return the backtests in `file`, or None if its format is not recognised."""
