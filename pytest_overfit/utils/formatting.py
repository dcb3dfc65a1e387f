"""Text decoding and formatting."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


def decode_text(data: bytes) -> str:
    from bs4.dammit import UnicodeDammit

    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def format_count(number: float, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_truncated_list(items: Sequence[str], limit: int = 3) -> str:
    """Join the first `limit` items, and append the count of the omitted ones."""
    suffix = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + suffix


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    candidates = sorted(choices)
    if matches := get_close_matches(word, candidates, n=1):
        return f"did you mean '{matches[0]}'?"
    return f"expected one of: {format_truncated_list(candidates, 12)}"


def escape_controls(text: str) -> str:
    """Escape control characters, to prevent terminal escape and line injection."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
