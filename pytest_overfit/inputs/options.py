"""The options that resolve an ambiguous table."""

import glob
from collections.abc import Iterable
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any, Literal

from pytest_overfit.inputs.date_parsing import DateOrder
from pytest_overfit.inputs.table import MissingCodes, RawTable, normalize_name
from pytest_overfit.stats.arrays import check_array
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import suggest_choice

PARQUET_SUFFIXES, EXCEL_SUFFIXES = (".parquet", ".pq"), (".xlsx", ".xlsm")
OPTION_CHOICES: dict[str, tuple[Any, ...]] = {
    "date_order": ("dmy", "mdy", "ymd"),
    "decimal": ("point", "comma"),
    "header": ("yes", "no"),
}


@dataclass(frozen=True)
class FileOptions:
    """Reading options. The help of `pytest-overfit check` describes each field."""

    columns: tuple[str, ...] = ()
    date_order: DateOrder | None = None
    decimal: Literal["point", "comma"] | None = None
    header: Literal["yes", "no"] | None = None
    missing: MissingCodes = None
    """Values that stand for a missing period. If None, a likely sentinel is an error."""
    sheet: str | None = None
    block: int | None = None
    ignore: tuple[str, ...] = ()
    percent: bool = False
    equity: bool = False

    def __post_init__(self) -> None:
        for name, allowed in OPTION_CHOICES.items():
            if (value := getattr(self, name)) not in (None, *allowed):
                raise OverfitError(f"{name} must be one of {', '.join(allowed)}; got {value!r}")
        for name in ("columns", "ignore"):
            value = getattr(self, name)
            names = [value] if isinstance(value, str | int) else () if value is None else value
            object.__setattr__(self, name, tuple(map(str, names)))
        if self.missing is not None:
            object.__setattr__(self, "missing", tuple(check_array("missing", self.missing).ravel()))
        if self.equity and self.percent:
            raise OverfitError("--percent is for returns, and --equity says that these are levels")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> FileOptions:
        names = [field.name for field in fields(cls)]
        for name in keywords:
            if name not in names:
                raise OverfitError(f"there is no option '{name}'; {suggest_choice(name, names)}")
        return cls(**keywords)

    @property
    def selects_columns(self) -> bool:
        return bool(self.ignore) or self.columns not in ((), ("*",))

    def reject_options(self, names: Iterable[str], source: str) -> None:
        """Raise if an option in `names` is set, since it has no effect on `source`."""
        if name := next((n for n in names if getattr(self, n) != getattr(FileOptions, n)), None):
            raise OverfitError(f"the option '{name}' (--{name}) does not apply to {source}", name)


def match_names(names: list[str], patterns: tuple[str, ...], source: str, noun: str) -> list[int]:
    """Return the indices of the `names` that match `patterns`, in which `*` is a wildcard."""
    indices: set[int] = set()
    for pattern in map(normalize_name, patterns):
        wildcard = "*".join(map(glob.escape, pattern.split("*")))
        matches = [i for i, name in enumerate(names) if name == pattern]
        matches = matches or [i for i, name in enumerate(names) if fnmatchcase(name, wildcard)]
        if not matches:
            hint = suggest_choice(pattern, names)
            raise OverfitError(f"{source} has no {noun} '{pattern}'; {hint}")
        indices.update(matches)
    return sorted(indices)


def select_columns(raw: RawTable, columns: list[int], patterns: tuple[str, ...]) -> list[int]:
    labels = [raw.columns[i].label for i in columns] if patterns else []
    return [columns[i] for i in match_names(labels, patterns, raw.source, "column")]
