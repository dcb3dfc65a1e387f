"""Command-line options and ini keys."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_overfit.utils.constants import (
    DEFAULT_LEDGER,
    DEFAULT_POLICY,
    MISSPELT_POLICY,
    REPORT_FORMATS,
)

if TYPE_CHECKING:
    from pytest_overfit.policy.resolution import Policy
    from pytest_overfit.project.config import LedgerLocation

MODES = ("gate", "warn", "record")
_PATH_OPTION_HELP = {
    **{kind: f"write the report as {name}" for kind, name in REPORT_FORMATS.items()},
    "policy": f"the policy file (default: {DEFAULT_POLICY} in the rootdir, if there is one)",
    "ledger": f"the ledger's directory or URL (default: {DEFAULT_LEDGER} in the rootdir)",
}


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("overfit", "backtest overfitting gate")
    group.addoption("--overfit-report", action="store_true", help="print the full report")
    for name, help_text in _PATH_OPTION_HELP.items():
        group.addoption(f"--overfit-{name}", metavar="PATH", help=help_text)
        parser.addini(f"overfit_{name}", help_text)
    group.addoption(
        "--overfit-no-ledger", action="store_true", help="neither read nor write the ledger"
    )
    help_text = (
        "gate: fail blocked claims (default). warn: judge, but leave the exit code alone. "
        "record: only write the ledger, for CI shards"
    )
    group.addoption("--overfit-mode", choices=MODES, help=help_text)
    parser.addini("overfit_mode", help_text)


class PluginOptions:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.root = config.rootpath
        self.is_worker = hasattr(config, "workerinput")
        self.full_report: bool = config.getoption("overfit_report")
        self.mode: str = config.getoption("overfit_mode") or config.getini("overfit_mode") or "gate"
        self.report_paths = {
            kind: path for kind in REPORT_FORMATS if (path := self.get_path_option(kind))
        }
        self.report_requested = self.full_report or bool(self.report_paths)
        self.uses_ledger = not config.getoption("overfit_no_ledger")

    @cached_property
    def ledger(self) -> LedgerLocation:
        from pytest_overfit.project.config import parse_location

        return parse_location(*self._get_raw_option("ledger") or (DEFAULT_LEDGER, self.root))

    @property
    def is_unconfigured(self) -> bool:
        """Whether there is no option, policy file or ledger to validate."""
        names = (DEFAULT_POLICY, MISSPELT_POLICY, DEFAULT_LEDGER)
        return (
            self.mode == "gate"
            and not any(map(self.get_path_option, _PATH_OPTION_HELP))
            and not any(os.path.lexists(self.root / name) for name in names)
        )

    @cached_property
    def policy(self) -> Policy:
        from pytest_overfit.gate.hooks import load_policy_checks
        from pytest_overfit.policy.loader import load_policy
        from pytest_overfit.project.config import find_policy

        path = find_policy(self.root, self.get_path_option("policy"))
        checks = load_policy_checks(self.config.pluginmanager.get_plugins())
        return load_policy(path, self.root, checks=checks)

    def to_relative_path(self, path: Path) -> str:
        """Return `path` relative to the rootdir, with forward slashes."""
        return Path(os.path.relpath(path, self.root)).as_posix()

    def get_path_option(self, name: str) -> Path | None:
        option = self._get_raw_option(name)
        return option[1] / Path(option[0]).expanduser() if option else None

    def _get_raw_option(self, name: str) -> tuple[str, Path] | None:
        """Return the value of option `name` and the base directory for a relative path."""
        config = self.config
        if text := config.getoption(f"overfit_{name}"):
            return text, config.invocation_params.dir
        if text := config.getini(f"overfit_{name}"):
            return text, config.inipath.parent if config.inipath else self.root
        return None
