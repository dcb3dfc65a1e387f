"""A result file and its lazily decoded representations."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pytest_overfit.inputs.in_memory import load_pandas
from pytest_overfit.inputs.options import EXCEL_SUFFIXES, PARQUET_SUFFIXES, FileOptions
from pytest_overfit.inputs.readers.cells import (
    MAX_FILE_BYTES,
    MAX_FILE_CELLS,
    collect_cells,
    make_size_error,
    parse_cells,
)
from pytest_overfit.inputs.readers.header import TableParser
from pytest_overfit.inputs.table import RawTable
from pytest_overfit.trials.params import to_text
from pytest_overfit.utils.errors import OverfitError, require_extra
from pytest_overfit.utils.formatting import decode_text, format_truncated_list, suggest_choice

TABLE_SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES, *EXCEL_SUFFIXES, ".xls")
TEXT_OPTIONS = ("decimal", "header", "block")
ARCHIVE_SIGNATURES = (b"PK\x03", b"BZh", b"\x1f\x8b", b"PAR1", b"\xfd7z", b"\x28\xb5")
UNSUPPORTED_FORMATS = {
    suffix: name
    for name, suffixes in {
        "JSON from neither freqtrade nor Lean": ".json .jsonl",
        "HTML, and no report of MetaTrader 5's with a table of deals": ".html .htm",
        "a zip archive with no freqtrade results in it": ".zip",
        "XML": ".xml",
        "in Excel's old or binary format": ".xls .xlsb",
        "an OpenDocument spreadsheet": ".ods",
        "a Python pickle, which could run any code": ".pkl .pickle .joblib",
        "a Feather file": ".feather .arrow",
        "an HDF5 file": ".h5 .hdf5 .hdf",
        "a NumPy file": ".npy .npz",
        "an R or MATLAB data file": ".rds .rdata .rda .mat",
        "a database": ".db .sqlite .sqlite3 .duckdb",
        "a PDF": ".pdf",
    }.items()
    for suffix in suffixes.split()
}


class ResultFile:
    """The file passed to `pytest_overfit_import`. Its content is read once, on first access.

    Attributes
    ----------
    path, name, suffix
        The path, and its stem and lowercase suffix after removing any `.gz`.
    """

    def __init__(self, path: Path, options: FileOptions) -> None:
        self.path, self.options, self.source = path, options, to_text(path)
        uncompressed = Path(path.name.removesuffix(".gz"))
        self.name, self.suffix = to_text(uncompressed.stem), uncompressed.suffix.lower()

    @cached_property
    def data(self) -> bytes:
        """The content, decompressed if the name ends in `.gz`."""
        is_gzip = self.path.suffix.lower() == ".gz"
        open_file = gzip.open if is_gzip else open
        with self._translate_errors(), open_file(self.path, "rb") as file:
            data: bytes = file.read(MAX_FILE_BYTES + 1) if is_gzip else file.read()
        if len(data) > MAX_FILE_BYTES:
            raise make_size_error(self.source)
        return data

    @cached_property
    def text(self) -> str:
        return decode_text(self.data)

    @property
    def head(self) -> str:
        """The first 2,000 characters of a delimited text file; empty for other formats."""
        return self.text[:2000] if self.suffix in (".csv", ".tsv", ".txt") else ""

    @cached_property
    def json(self) -> Any:
        """The parsed content of a `.json` file; None for other formats."""
        return self._parse_json(self.data) if self.suffix == ".json" else None

    @cached_property
    def zipped_json(self) -> dict[str, Any]:
        """The JSON documents in a zip archive, keyed by name without the suffix."""
        with self._open_archive("zip") as archive:
            stems = [n.removesuffix(".json") for n in archive.namelist() if n.endswith(".json")]
            return {stem: self._parse_json(archive.read(f"{stem}.json")) for stem in stems}

    def read_zipped_feather(self, name: str) -> Any:
        """Return the Feather file `name` of a zip archive as a data frame, or None if absent."""
        with self._open_archive("zip", pa.ArrowException) as archive:
            if name not in archive.namelist():
                return None
            return pa.ipc.open_file(archive.read(name)).read_pandas()

    @cached_property
    def worksheets(self) -> dict[str, list[list[str]]]:
        """The rows of each worksheet that has several, by name; empty for other formats."""
        if self.suffix not in EXCEL_SUFFIXES:
            return {}
        require_extra("xlsx", "Reading Excel files", "python_calamine")
        from python_calamine import CalamineError, CalamineWorkbook, CellError

        def format_cell(cell: object) -> str:
            if isinstance(cell, float):
                return str(cell).removesuffix(".0")
            return cell.value if isinstance(cell, CellError) else str(cell)

        with (
            self._open_archive("Excel", CalamineError),
            CalamineWorkbook.from_path(self.path) as workbook,
        ):
            requested = self.options.sheet
            if requested is not None and requested not in workbook.sheet_names:
                hint = suggest_choice(requested, workbook.sheet_names)
                raise OverfitError(f"{self.source} has no sheet '{requested}'; {hint}")
            names = [name for name in workbook.sheet_names if requested in (None, name)]
            sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
            return {
                sheet.name: [
                    list(map(format_cell, row))
                    for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)
                ]
                for sheet in sheets
                if sheet.height > 1
            }

    def load_table(self, worksheet: str | None = None) -> RawTable:
        """Return the file's only table, or the table in `worksheet`."""
        if self.suffix in UNSUPPORTED_FORMATS:
            raise OverfitError(
                f"{self.source} is {UNSUPPORTED_FORMATS[self.suffix]}. That format is not read; "
                "save the returns as CSV, Parquet or .xlsx"
            )
        if self.suffix not in EXCEL_SUFFIXES:
            self.options.reject_options(("sheet",), f"{self.source}, which is not an Excel file")
        if self.suffix in PARQUET_SUFFIXES:
            return self._load_parquet()
        if self.suffix in EXCEL_SUFFIXES:
            names = [name for name in self.worksheets if worksheet in (None, name)]
            if len(names) > 1:
                raise OverfitError(
                    f"{self.source} has several sheets ({format_truncated_list(names, 8)}); pick "
                    "one with --sheet",
                    "sheet",
                )
            rows = self.worksheets[names[0]] if names else []
            cells = collect_cells(enumerate(rows, 1), self.source)
        elif self.data.startswith(ARCHIVE_SIGNATURES):
            raise OverfitError(
                f"{self.source} is not text. Unpack it, or give it the suffix of its format"
            )
        else:
            cells = parse_cells(self.text, self.source)
        return TableParser(cells, self.options, self.source).parse()

    def _load_parquet(self) -> RawTable:
        self.options.reject_options(TEXT_OPTIONS, f"{self.source}, which is Parquet")
        errors = (pa.ArrowException, ValueError)
        with self._translate_errors("Parquet", *errors), pq.ParquetFile(self.path) as file:
            if file.metadata.num_rows * file.metadata.num_columns > MAX_FILE_CELLS:
                raise make_size_error(self.source)
            frame = file.read().to_pandas()
        row_numbers = np.arange(1, len(frame) + 1)
        return replace(load_pandas(frame, ""), source=self.source, line_numbers=row_numbers)

    def _parse_json(self, data: bytes) -> Any:
        try:
            return json.loads(data)
        except (ValueError, RecursionError) as error:
            raise OverfitError(f"{self.source} is not valid JSON: {error}") from None

    @contextmanager
    def _open_archive(self, kind: str, *errors: type[Exception]) -> Iterator[ZipFile]:
        with self._translate_errors(kind, BadZipFile, *errors), ZipFile(self.path) as archive:
            if sum(item.file_size for item in archive.infolist()) > MAX_FILE_BYTES:
                raise make_size_error(self.source)
            yield archive

    @contextmanager
    def _translate_errors(self, kind: str = "", *errors: type[Exception]) -> Iterator[None]:
        try:
            if self.path.stat().st_size > MAX_FILE_BYTES:
                raise make_size_error(self.source)
            yield
        except OverfitError:
            raise
        except errors as error:
            raise OverfitError(f"{self.source} is not a readable {kind} file: {error}") from None
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise OverfitError(f"cannot read {self.source}: {cause}") from None
