"""Validation of the options, the policy and the rootdir."""

import os
from collections.abc import Collection
from pathlib import Path

import pytest

from pytest_overfit.plugin.options import MODES, PluginOptions
from pytest_overfit.project.config import find_root
from pytest_overfit.utils.constants import DEFAULT_LEDGER, DEFAULT_POLICY
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import escape_controls


def make_usage_error(error: object) -> pytest.UsageError:
    return pytest.UsageError("\n".join(map(escape_controls, str(error).split("\n"))))


def check_options(options: PluginOptions) -> None:
    try:
        if (mode := options.mode) not in MODES:
            raise OverfitError(f"overfit_mode must be one of {', '.join(MODES)}; got {mode}")
        if mode == "record" and not options.uses_ledger:
            raise OverfitError("--overfit-mode record with --overfit-no-ledger would do nothing")
        if isinstance(options.ledger, Path) and options.uses_ledger and options.ledger.is_file():
            raise OverfitError(f"the ledger must be a directory, but {options.ledger} is a file")
        if options.report_paths:
            from pytest_overfit.report import check_report_paths

            check_report_paths(options.report_paths)
        _ = options.policy
    except OverfitError as error:
        raise make_usage_error(error) from None


def check_rootdir(options: PluginOptions, test_files: Collection[Path]) -> None:
    """Reject a rootdir (set by arguments or nested ini files) that misses a policy or ledger."""
    config = options.config
    if config.getoption("rootdir"):
        return
    names = [] if options.get_path_option("policy") else [DEFAULT_POLICY]
    if options.uses_ledger and not options.get_path_option("ledger"):
        names.append(DEFAULT_LEDGER)
    absent = [name for name in names if not (options.root / name).exists()]
    ignored = [path / name for path in _list_ancestor_directories(config) for name in absent]
    if not config.inipath:  # The rootdir moves up to cover `--overfit-json /elsewhere/r.json`.
        start = config.invocation_params.dir
        skipped = [path for path in (start, *start.parents) if options.root in path.parents]
        ignored += [path / name for path in skipped for name in names]
    # A run from a test directory writes its ledger there. A policy there may be a base policy.
    unused = [name for name in names if name in absent or name == DEFAULT_LEDGER]
    parents = {directory for file in test_files for directory in file.parents}
    subdirectories = sorted(path for path in parents if options.root in path.parents)
    ignored += [path / name for path in subdirectories for name in unused]
    # --pyargs finds tests wherever they are, and leaves the rootdir where pytest was started.
    external = sorted({file.parent for file in test_files if not file.is_relative_to(options.root)})
    ignored += [root / name for root in map(find_root, external) if root for name in absent]
    if path := next(filter(os.path.lexists, ignored), None):
        raise OverfitError(
            f"{path} would be ignored, because pytest's rootdir is {options.root}. "
            f"Pass --rootdir={path.parent}, and write path options as --option=PATH; or move "
            "its contents to the rootdir"
        )


def _list_ancestor_directories(config: pytest.Config) -> list[Path]:
    """Return the rootdir's parents within the project."""
    directories = [config.rootpath, *config.rootpath.parents]
    for depth, directory in enumerate(directories):
        if os.path.lexists(directory / ".git"):
            return directories[1 : depth + 1]
    # Outside a repository, an ini file is the only marker of the project root.
    return [] if config.inipath else directories[1:]
