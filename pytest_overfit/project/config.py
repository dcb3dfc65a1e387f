"""The root of a project, its pytest settings, and the paths of its policy and ledger."""

import configparser
import os
import re
import shlex
import tomllib
from argparse import ArgumentError, ArgumentParser
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from pytest_overfit.utils.constants import DEFAULT_LEDGER, DEFAULT_POLICY, MISSPELT_POLICY
from pytest_overfit.utils.errors import OverfitError

# In pytest's order, with the sections that make each a pytest configuration.
CONFIG_FILES = {
    "pytest.toml": "pytest",
    ".pytest.toml": "pytest",
    "pytest.ini": "pytest",
    ".pytest.ini": "pytest",
    "pyproject.toml": "tool.pytest",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}
# A string is a URL.
LedgerLocation = Path | str
URL_OPTIONS = {
    "s3": ("endpoint_override", "region", "scheme"),
    "gs": ("endpoint_override", "scheme"),
}
# `Path` turns :// into :/. A scheme of one letter is a Windows drive.
_URL_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://?(.*)", re.DOTALL)


class ProjectConfig(NamedTuple):
    """The options of a plain `pytest` in `root`, from ini keys, `addopts` and PYTEST_ADDOPTS."""

    root: Path
    policy: str | None
    ledger: str | None
    mode: str
    uses_ledger: bool
    loads_plugin: bool

    @property
    def policy_path(self) -> Path:
        """The configured or default path, whether or not the file exists."""
        return self.root / Path(self.policy or DEFAULT_POLICY).expanduser()

    @property
    def ledger_location(self) -> LedgerLocation:
        return resolve_location(self.ledger or DEFAULT_LEDGER, self.root)

    def find_policy(self) -> Path | None:
        return find_policy(self.root, self.policy_path if self.policy else None)


def find_project() -> ProjectConfig:
    """Return the configuration of the project around the working directory."""
    return load_config(find_root(Path.cwd()) or Path.cwd())


def find_root(start: Path) -> Path | None:
    """Return the closest directory with a policy or pytest settings, else with a marker file.

    A ledger that pytest never wrote to ranks last, since a notebook may have created it.
    """
    ancestors = []
    for directory in (start, *start.parents):
        if (directory / DEFAULT_POLICY).exists() or _find_pytest_settings(directory) is not None:
            return directory
        ancestors.append(directory)
        if (directory / ".git").exists():
            break
    markers = (f"{DEFAULT_LEDGER}/suites", "pyproject.toml", "setup.py", DEFAULT_LEDGER)
    return next((path for name in markers for path in ancestors if (path / name).exists()), None)


def load_config(root: Path, environment: Mapping[str, str] = os.environ) -> ProjectConfig:
    ini = _find_pytest_settings(root) or {}
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in ("policy", "ledger", "mode"):
        parser.add_argument(f"--overfit-{name}", dest=name)
    parser.add_argument("--overfit-no-ledger", action="store_false", dest="uses_ledger")
    parser.add_argument("-o", "--override-ini", action="append", default=[])
    parser.add_argument("-p", action="append", default=[], dest="plugins")
    try:
        addopts = ini.get("addopts", [])
        arguments = shlex.split(addopts) if isinstance(addopts, str) else list(addopts)
        arguments += shlex.split(environment.get("PYTEST_ADDOPTS", ""))
        options, _ = parser.parse_known_args(arguments)
    except (ValueError, ArgumentError) as error:
        raise OverfitError(f"cannot read pytest's addopts in {root}: {error}") from None
    ini |= dict(override.partition("=")[::2] for override in options.override_ini)
    return ProjectConfig(
        root,
        options.policy or ini.get("overfit_policy") or None,
        options.ledger or ini.get("overfit_ledger") or None,
        options.mode or ini.get("overfit_mode") or "gate",
        options.uses_ledger,
        "no:overfit" not in options.plugins,
    )


def _find_pytest_settings(directory: Path) -> dict[str, Any] | None:
    for name, section in CONFIG_FILES.items():
        path = directory / name
        if not path.is_file():
            continue
        try:
            settings = _read_section(path, section)
        except (ValueError, configparser.Error) as error:
            raise OverfitError(f"cannot read {path}: {error}") from None
        if settings is not None or "pytest" in name:
            return settings or {}
    return None


def _read_section(path: Path, section: str) -> dict[str, Any] | None:
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix != ".toml":
        parser = configparser.ConfigParser(interpolation=None, strict=False)
        parser.read_string(text)
        return dict(parser[section]) if section in parser else None
    table = tomllib.loads(text)
    for key in section.split("."):
        if key not in table:
            return None
        table = table[key]
    return dict(table.get("ini_options", table))


def parse_location(location: str | os.PathLike[str], base: Path) -> LedgerLocation:
    """Return `location` as a normalised URL, or else as a directory relative to `base`."""
    match = _URL_PATTERN.fullmatch(os.fspath(location))
    if not match:
        return base / Path(location).expanduser()
    # Error messages omit the URL, which may contain a password.
    scheme, address = match[1].lower().replace("gcs", "gs"), match[2]
    if scheme not in URL_OPTIONS:
        raise OverfitError(
            f"a ledger is a directory, an s3:// or a gs:// URL; got a {scheme}:// URL"
        )
    if "@" in address:
        raise OverfitError("a ledger's URL must not hold credentials; set them in the environment")
    url = urlsplit(f"{scheme}://{address}")
    if not url.netloc:
        raise OverfitError(f"the ledger's URL needs a bucket, as in {scheme}://bucket/ledger")
    if any(key not in URL_OPTIONS[scheme] for key, _ in parse_qsl(url.query, True)):
        raise OverfitError(f"a ledger's URL takes only {', '.join(URL_OPTIONS[scheme])} after ?")
    return url._replace(path=url.path.rstrip("/"), fragment="").geturl()


def find_policy(root: Path, explicit_path: Path | None) -> Path | None:
    if explicit_path:
        return explicit_path
    if os.path.lexists(root / DEFAULT_POLICY):
        return root / DEFAULT_POLICY
    if (root / MISSPELT_POLICY).exists():
        raise OverfitError(f"{MISSPELT_POLICY} would be ignored; rename it to {DEFAULT_POLICY}")
    return None


def resolve_location(location: str | os.PathLike[str], base: Path) -> LedgerLocation:
    """Return `parse_location(location, base)` with symbolic links resolved."""
    parsed = parse_location(location, base)
    return parsed.resolve() if isinstance(parsed, Path) else parsed
