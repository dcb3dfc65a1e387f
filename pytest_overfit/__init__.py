"""A gate that blocks trading strategies whose backtest could be luck.

PYTEST_DONT_REWRITE: importing this package before pytest starts is no cause for a warning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pytest_overfit.utils import import_export

if TYPE_CHECKING:
    from pytest_overfit.analysis.assessment import Assessment as Assessment
    from pytest_overfit.api.evaluation import evaluate as evaluate
    from pytest_overfit.api.evaluation import pbo as pbo
    from pytest_overfit.api.evaluation import replay as replay
    from pytest_overfit.gate.verdict import Check as Check
    from pytest_overfit.gate.verdict import Problem as Problem
    from pytest_overfit.gate.verdict import Rule as Rule
    from pytest_overfit.inputs.conversion import ReadingWarning as ReadingWarning
    from pytest_overfit.inputs.importers.backtest import Backtest as Backtest
    from pytest_overfit.inputs.readers.result_file import ResultFile as ResultFile
    from pytest_overfit.inputs.recorder import Recorder as Recorder
    from pytest_overfit.ledger.ledger import Ledger as Ledger
    from pytest_overfit.policy.registry import Requirement as Requirement
    from pytest_overfit.policy.registry import Threshold as Threshold
    from pytest_overfit.stats.correlation import k_eff as k_eff
    from pytest_overfit.utils.errors import OverfitError as OverfitError

# Every pytest run of every project imports this module, so nothing loads until it is asked for.
_MODULES_BY_NAME = {
    "Assessment": "analysis.assessment",
    "Backtest": "inputs.importers.backtest",
    "Check": "gate.verdict",
    "Ledger": "ledger.ledger",
    "OverfitError": "utils.errors",
    "Problem": "gate.verdict",
    "ReadingWarning": "inputs.conversion",
    "Recorder": "inputs.recorder",
    "Requirement": "policy.registry",
    "ResultFile": "inputs.readers.result_file",
    "Rule": "gate.verdict",
    "Threshold": "policy.registry",
    "evaluate": "api.evaluation",
    "k_eff": "stats.correlation",
    "pbo": "api.evaluation",
    "replay": "api.evaluation",
}
__all__ = list(_MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    if name == "stats":
        return import_module(f"{__name__}.stats")
    return import_export(__name__, _MODULES_BY_NAME, name)


def __dir__() -> list[str]:
    return [*__all__, "stats"]
