"""Splitting a text file or worksheet into cells, and parsing the numbers in them."""

import csv
import io
import re
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pytest_overfit.inputs.options import FileOptions
from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray, iter_slices
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.progress import track_progress

MAX_FILE_BYTES = 2_000_000_000
MAX_FILE_CELLS = 300_000_000
MAX_SNIFFED_CHARACTERS = 2_000_000
MIN_DELIMITED_LINES = 4
CELLS_PER_CHUNK = 500_000
WHITESPACE = " \t\r\n\xa0\u202f\u200b\ufeff\x1a"
MISSING_WORDS = ["na", "n/a", "#n/a", "#na", "<na>", "n.a.", "nan", "null", "none", "nat", "#nv"]
MISSING_SYMBOLS = ["-", "--", ".", "\u2013", "\u2014", "\\n"]
_PLAIN_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_DATE_OR_TIME = r"\d[-/:]\d"
_SEPARATORS = {"point": (".", ","), "comma": (",", ".")}
_NUMBER_PATTERNS = {
    decimal: rf"(?i)^[-+]?((\d+|[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}})"
    rf"([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?%?$"
    for decimal, (mark, group) in _SEPARATORS.items()
}


class Cells(NamedTuple):
    flat: Any
    """An Arrow array of trimmed strings in row-major order."""
    width: int
    line_numbers: IntArray

    def take(self, rows: Any, columns: Any) -> Any:
        return self.flat.take(rows * self.width + columns)


def make_size_error(source: str) -> OverfitError:
    return OverfitError(
        f"{source} is past the limit of {MAX_FILE_BYTES // 10**9} GB or {MAX_FILE_CELLS:,} cells "
        "a file, uncompressed; split it into several"
    )


def parse_cells(text: str, source: str) -> Cells:
    delimiter = _detect_delimiter(text)
    if '"' not in text and delimiter != " ":
        return _split_unquoted(text, delimiter, source)
    # StringIO would use four bytes per character.
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        return collect_cells(((reader.line_num, row) for row in reader), source)
    except csv.Error as error:
        raise OverfitError(f"{source}, row {reader.line_num}: {error}; is a quote open?") from None


def _detect_delimiter(text: str) -> str:
    """Return the delimiter in most lines. csv.Sniffer fails on titles and decimal commas."""
    lines = [line for line in text[:MAX_SNIFFED_CHARACTERS].splitlines() if line.strip()] or [""]
    prefixes = [line[:1000] for line in lines[:: len(lines) // 50 + 1]]
    sample = [re.sub(r'"[^"]*"', "x", line).strip(" ") for line in prefixes]

    def matches_majority(pattern: str) -> bool:
        return 2 * sum(bool(re.search(pattern, line)) for line in sample) > len(sample)

    # A single column with decimal commas must not be split at them.
    if matches_majority(r"^-?\d+,\d+([eE]-?\d+)? ?%?$"):
        integer_parts = [line.partition(",")[0] for line in sample]
        if "," not in lines[0] or len(set(integer_parts)) < len(integer_parts):
            return "\t"
    counts = {char: sum(char in line for line in sample) for char in "\t;|,"}
    # A text report after the table may have more lines than the table.
    for min_count in (len(sample) / 2, MIN_DELIMITED_LINES):
        if candidates := [char for char, line_count in counts.items() if line_count > min_count]:
            return candidates[0]
    return " " if matches_majority(r"\d +[-+.\d]") else "\t"


def _split_unquoted(text: str, delimiter: str, source: str) -> Cells:
    """Split `text` in Arrow, which is valid only if it has no quotes."""
    if len(text) > MAX_FILE_CELLS and text.count(delimiter) + text.count("\n") > MAX_FILE_CELLS:
        raise make_size_error(source)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten()
    nonempty = np.flatnonzero(pc.not_equal(pc.utf8_trim(lines, delimiter), ""))
    parts = list(iter_slices(len(nonempty), CELLS_PER_CHUNK * len(nonempty) // (len(text) + 1)))
    rows = [
        pc.split_pattern(lines.take(nonempty[part]), delimiter)
        for part in track_progress(parts, f"reading {Path(source).name}")
    ]
    sizes = np.concatenate([np.empty(0, int), *(np.diff(part.offsets) for part in rows)])
    return _pad_rows([part.flatten() for part in rows], sizes, nonempty + 1, source)


def collect_cells(rows: Iterable[tuple[int, list[str]]], source: str) -> Cells:
    line_numbers, sizes, chunks = [], [], []
    pending: list[str] = []
    for line_number, row in track_progress(rows, f"reading {Path(source).name}"):
        if any(row):
            line_numbers.append(line_number)
            sizes.append(len(row))
            pending += row
        if len(pending) > CELLS_PER_CHUNK:
            if len(sizes) * len(row) > MAX_FILE_CELLS:
                raise make_size_error(source)
            chunks.append(pa.array(pending, pa.large_string()))
            pending = []
    chunks.append(pa.array(pending, pa.large_string()))
    return _pad_rows(chunks, np.array(sizes), np.array(line_numbers), source)


def _pad_rows(chunks: list[Any], sizes: IntArray, lines: IntArray, source: str) -> Cells:
    """Return the cells of `chunks`, with short rows padded by blank cells."""
    if not len(lines):
        raise OverfitError(f"{source} is empty")
    width = int(sizes.max())
    if len(lines) * width > MAX_FILE_CELLS:
        raise make_size_error(source)
    flat = pa.concat_arrays([*map(_trim_cells, chunks), pa.array([""], pa.large_string())])
    if sizes.min() < width:
        index = (np.cumsum(sizes) - sizes)[:, None] + np.arange(width)
        flat = flat.take(np.where(np.arange(width) < sizes[:, None], index, len(flat) - 1).ravel())
    return Cells(flat[: len(lines) * width], width, lines)


def _trim_cells(text: Any) -> Any:
    """Strip WHITESPACE. That is slow, so it is skipped if each cell has printable ASCII ends."""
    _, offset_bytes, data = text.buffers()
    offsets = np.frombuffer(offset_bytes, np.int64, len(text) + 1, 8 * text.offset)
    edges = np.frombuffer(data or b" ", np.int8).take([offsets[:-1], offsets[1:] - 1], mode="clip")
    return pc.utf8_trim(text, WHITESPACE) if (edges <= ord(" ")).any() else text


class CellKind(IntEnum):
    BLANK = 0
    MISSING = 1
    NUMBER = 2
    TEXT = 3


def read_numbers(cells: Cells, options: FileOptions, source: str) -> tuple[FloatArray, IntArray]:
    """Return each cell's value (NaN unless it is a number) and its `CellKind`."""
    text = cells.flat
    is_filled = np.asarray(pc.not_equal(text, ""))
    values, kinds = _parse_plain_numbers(cells, is_filled), is_filled * np.int8(CellKind.TEXT)
    is_plain = ~np.isnan(values)
    indices = np.flatnonzero(is_filled & ~is_plain)
    # Names and dates repeat, so parse each distinct string once.
    encoded = pc.dictionary_encode(text.take(indices))
    words, codes = encoded.dictionary, encoded.indices.to_numpy()
    is_missing = pc.is_in(pc.utf8_lower(words), pa.array(MISSING_WORDS + MISSING_SYMBOLS))
    kinds[indices[np.asarray(is_missing)[codes]]] = CellKind.MISSING
    normalized = _normalize_numbers(pc.if_else(match_regex(words, _DATE_OR_TIME), "", words))
    is_candidate = match_regex(normalized, "|".join(_NUMBER_PATTERNS.values()))[codes]
    indices, normalized = indices[is_candidate], normalized.take(codes[is_candidate])
    decimal = options.decimal or _detect_decimal(normalized, indices, cells, source)
    if decimal == "comma":
        # With decimal commas, "1.234" is 1234 and "0.5" is not a number.
        dotted = np.flatnonzero(is_plain & np.asarray(pc.match_substring(text, ".")))
        is_plain[dotted], values[dotted] = False, np.nan
        indices = np.append(indices, dotted)
        normalized = pa.concat_arrays([normalized, text.take(dotted)])
    kinds[is_plain] = CellKind.NUMBER

    mark, group = _SEPARATORS[decimal]
    is_valid = match_regex(normalized, _NUMBER_PATTERNS[decimal])
    normalized, indices = normalized.filter(is_valid), indices[is_valid]
    digits = pc.replace_substring(pc.replace_substring(normalized, group, ""), mark, ".")
    scale = np.where(pc.ends_with(digits, "%"), 100, 1)
    values[indices] = np.asarray(pc.cast(pc.utf8_rtrim(digits, "%"), pa.float64())) / scale
    kinds[indices] = CellKind.NUMBER
    return values.reshape(-1, cells.width), kinds.reshape(-1, cells.width)


def _parse_plain_numbers(cells: Cells, is_filled: BoolArray) -> FloatArray:
    """Return the value of each cell that matches `_PLAIN_NUMBER`, and NaN for the others.

    Matching takes twice as long as parsing, so the columns that are numeric in the middle row are
    parsed at once, and matched only in a block of rows where that fails.
    """
    middle = cells.take(len(cells.line_numbers) // 2, np.arange(cells.width))
    is_numeric = match_regex(middle, f"{_PLAIN_NUMBER}|^$")
    values = np.full(len(cells.flat), np.nan)
    for block in iter_slices(len(values), cells.width * (CELLS_PER_CHUNK // cells.width + 1)):
        text = cells.flat[block]
        mask = (is_filled[block].reshape(-1, cells.width) & is_numeric).ravel()
        others = np.flatnonzero(is_filled[block] & ~mask)
        mask[others] = match_regex(text.take(others), _PLAIN_NUMBER)
        try:
            numbers = pc.cast(text.filter(mask), pa.float64())
        except pa.ArrowInvalid:
            mask = match_regex(text, _PLAIN_NUMBER)
            numbers = pc.cast(text.filter(mask), pa.float64())
        values[block][mask] = numbers
    return values


def _normalize_numbers(text: Any) -> Any:
    """Remove currency symbols and spaces from `text`, and write every negative with "-"."""
    for pattern, replacement in [
        ("[\u2212\u2013]", "-"),
        ("[$\u20ac\u00a3\u00a5]|^(USD|EUR|GBP|CHF)|(USD|EUR|GBP|CHF)$|^'", ""),
        ("(\\d)[ \xa0\u202f'\u2019](\\d\\d\\d)", r"\1\2"),
        ("^[ \xa0]+|[ \xa0\u202f]+(%?)$", r"\1"),
        (r"^\((.*)\)(%?)$", r"-\1\2"),
        (r"^([\d.,]+)-$", r"-\1"),
        (r"^([-+]) +", r"\1"),
    ]:
        if pc.any(pc.match_substring_regex(text, pattern)).as_py():
            text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def _detect_decimal(text: Any, indices: IntArray, cells: Cells, source: str) -> str:
    matches_point = match_regex(text, _NUMBER_PATTERNS["point"])
    matches_comma = match_regex(text, _NUMBER_PATTERNS["comma"])
    # A date such as 02.01.2020 matches neither pattern; 1.234.567 implies decimal commas.
    only_comma = matches_comma & ~matches_point
    ambiguous = matches_comma & matches_point & match_regex(text, ",")
    if not (only_comma | ambiguous).any():
        return "point"
    is_plain = match_regex(cells.flat, _PLAIN_NUMBER)
    plain_point = is_plain & ~match_regex(cells.flat, _NUMBER_PATTERNS["comma"])
    point_count = (matches_point & ~matches_comma).sum() + plain_point.sum()
    if only_comma.any() or point_count:
        return "comma" if only_comma.sum() > point_count else "point"
    row, column = divmod(int(indices[ambiguous.argmax()]), cells.width)
    raise OverfitError(
        f"{source}, row {cells.line_numbers[row]}, column {column + 1}: in "
        f"'{text[ambiguous.argmax()]}' the comma may mark decimals or thousands; say which with "
        "--decimal comma or --decimal point",
        "decimal",
    )


def match_regex(text: Any, pattern: str) -> BoolArray:
    return np.asarray(pc.match_substring_regex(text, pattern))
