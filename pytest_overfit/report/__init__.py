"""One report in several formats, and the writing of its files."""

from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name

from pytest_overfit.utils.errors import OverfitError, require_extra

REPORT_RENDERERS = {
    "json": "json_report:render_json",
    "markdown": "markdown:render_markdown",
    "html": "html:render_html",
}
STATUS_RENDERERS = {
    "json": "status:render_json",
    "markdown": "status:render_markdown",
    "html": "html:render_status_html",
}
PROTECTED_SUFFIXES = (".py", ".csv", ".tsv", ".gz", ".parquet", ".xlsx", ".yaml", ".toml", ".ini")


def check_report_paths(paths: Mapping[str, Path]) -> None:
    for kind, path in paths.items():
        if path.is_dir():
            raise OverfitError(f"the {kind} report needs a file name, and {path} is a directory")
        # `--overfit-json tests/test_x.py`, with the report path omitted, must not overwrite it.
        if path.suffix.lower() in PROTECTED_SUFFIXES:
            raise OverfitError(f"will not write the {kind} report to {path}; is its path missing?")
    if "html" in paths:
        require_extra("html", "The HTML report", "jinja2", "matplotlib")


def write_reports(
    report: object, paths: Mapping[str, Path], renderers: Mapping[str, str] = REPORT_RENDERERS
) -> None:
    """Write `report` to `paths`, whose keys are formats. A renderer is imported when it is used."""
    for kind, path in paths.items():
        text = resolve_name(f"{__name__}.{renderers[kind]}")(report)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise OverfitError(f"cannot write {path}: {error.strerror}") from None
