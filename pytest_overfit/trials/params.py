"""A trial's parameters, as values that are the same in every run and safe to commit."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from itertools import islice
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from pytest_overfit.utils.redaction import (
    REDACTED,
    conceal_suffix,
    conceal_text,
    hash_text,
    is_harmless,
    is_secret,
    is_sensitive,
    redact_text,
    to_placeholder,
)

Params = dict[str, Any]
MAX_PARAM_LENGTH = 200
MAX_NAME_LENGTH = 32
MIN_PIN = 1000
_KEY_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'?" r'|"(?:[^"\\]|\\.)*"?')


def format_label(name: str, params: Params) -> str:
    arguments = ", ".join(f"{key}={value}" for key, value in params.items())
    return f"{name}({arguments})" if name and arguments else name or arguments


def encode_params(params: Params) -> str:
    return _KEY_ENCODER.encode(params)


def sanitize_params(params: Mapping[Any, Any]) -> Params:
    """Return user-supplied `params` as JSON values, in which only harmless text is readable."""
    return _conceal_mapping(_sanitize_mapping(params, _redact_value))


def digest_strings(value: Any) -> Any:
    """Return the JSON `value` in a form that does not depend on which of its texts are readable."""
    if isinstance(value, dict):
        return {key: digest_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(digest_strings, value))
    return to_placeholder(value) if isinstance(value, str) else value


def sanitize_test_params(params: Mapping[Any, Any], case_id: str, root: Path) -> Params:
    """Return the parameters of a test as JSON values. The user did not choose to publish them.

    Numbers, dates, qualified names and harmless text in `case_id` are kept. Other text is hashed.
    """

    def conceal_value(value: object) -> str:
        text = _redact_value(value, root)
        forms = (text, text.encode("unicode_escape").decode())  # pytest escapes its ids.
        if any(re.search(rf"(?<!\w){re.escape(form)}(?!\w)", case_id) for form in forms):
            return text
        return redact_strings(text) if is_dataclass(value) else hash_text(text)

    return _conceal_mapping(_sanitize_mapping(params, conceal_value))


def conceal_id(case_id: str, params: Mapping[str, object], root: Path) -> str:
    """Return a test's `case_id` without the values in `params` that the ledger may not store."""
    for name, value in _iter_leaves(params, ""):
        text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
        forms = [form for form in (text, text.encode("unicode_escape").decode()) if form in case_id]
        if text and forms:
            portable = value if isinstance(value, Number) else redact_text(text, root)
            (stored,) = sanitize_params({name: portable}).values()
            if isinstance(stored, str) and not isinstance(value, Enum):
                case_id = case_id.replace(forms[0], stored)
    return redact_text(case_id, root)


def _iter_leaves(value: object, name: str) -> Iterator[tuple[str, object]]:
    """Yield each text and number in `value`, with the names that lead to it."""
    if isinstance(value, str | bytes | int | float):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in islice(value.items(), MAX_PARAM_LENGTH):
            yield from _iter_leaves(item, f"{name}_{key}")
    elif isinstance(value, list | tuple):
        labels = getattr(value, "_fields", None) or [""] * min(len(value), MAX_PARAM_LENGTH)
        for label, item in zip(labels, value, strict=False):
            yield from _iter_leaves(item, f"{name}_{label}")
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _iter_leaves(getattr(value, "__dict__", {}), name)


def to_text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def redact_name(value: object) -> str:
    """Return `value` as text, without credentials or machine paths."""
    return conceal_suffix(redact_text(to_text(value)))


def _redact_value(value: object, root: Path | None = None) -> str:
    if isinstance(value, str):
        return redact_text(to_text(value), root)
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", to_text(value))
    return redact_text(text, root)[:MAX_PARAM_LENGTH]


def redact_strings(text: str) -> str:
    return _QUOTED.sub(lambda match: hash_text(match[0]), text)


def conceal_literals(source: str) -> str:
    """Return a line of Python `source` without its comment, and with only harmless strings."""

    def conceal_literal(match: re.Match[str]) -> str:
        return "" if match[0][0] == "#" else conceal_text(match[0], source[: match.start()][-20:])

    return re.sub(f"{_QUOTED.pattern}|#.*", conceal_literal, source).rstrip()


def _sanitize_mapping(params: Mapping[Any, Any], to_string: Callable[[object], str]) -> Params:
    sanitized = {}
    for key, value in params.items():
        name = redact_name(key)
        sanitized[name] = REDACTED if is_secret(name, value) else _sanitize_value(value, to_string)
    return sanitized


def _sanitize_value(value: Any, to_string: Callable[[object], str]) -> Any:
    if isinstance(value, Enum):
        return to_text(value.name)
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        value = value.item()
    if isinstance(value, float):
        # Twelve digits, so that 0.1 + 0.2 here and 0.3 elsewhere name one configuration.
        return float(f"{value:.12g}") if math.isfinite(value) else str(value)
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, Mapping):
        return _sanitize_mapping(value, to_string)
    if isinstance(value, list | tuple) and len(value) <= MAX_PARAM_LENGTH:
        items = [_sanitize_value(item, to_string) for item in value]
        fields = getattr(value, "_fields", None)
        return list(map(_conceal_value, items, fields, strict=True)) if fields else items
    if isinstance(value, set | frozenset):
        return sorted((_sanitize_value(item, to_string) for item in value), key=repr)
    if isinstance(value, Number | date | time | timedelta | np.datetime64 | range | slice):
        return _redact_value(value)
    if getattr(value, "shape", None) not in (None, (), (1,)):
        # Data passed as a parameter changes as it is extended. The returns identify the trial.
        return type(value).__name__
    if name := getattr(value, "__qualname__", None):
        return _redact_value(name)
    return to_string(value)


def _conceal_mapping(params: Params, parent: str = "") -> Params:
    def conceal_key(key: str) -> str:
        """A parameter's name is code, and a key within its value is data."""
        is_name = not parent and key.isidentifier() and len(key) <= MAX_NAME_LENGTH
        return key if is_name else conceal_text(key)

    return {conceal_key(key): _conceal_value(v, f"{parent} {key}") for key, v in params.items()}


def _conceal_value(value: Any, name: str) -> Any:
    """Return the JSON `value`, with a digest for each text that is not harmless under `name`."""
    if isinstance(value, dict):
        return _conceal_mapping(value, name)
    if isinstance(value, list):
        # An item may be the label of the next, as in a command line or a header.
        labels = [item for item in value if isinstance(item, str) and not is_harmless(item)]
        if any(is_sensitive(label) or label.startswith("-") for label in labels):
            return digest_strings(value)
        return [_conceal_value(item, name) for item in value]
    if isinstance(value, int | float) and value >= MIN_PIN and is_sensitive(name):
        return hash_text(str(value))
    return conceal_text(value, name) if isinstance(value, str) else value
