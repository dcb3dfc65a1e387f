"""Keeping credentials and machine-specific paths out of the ledger and the reports.

`redact_text` makes a text the same on every machine, whoever's credentials it holds. `conceal_text`
then keeps it only if it is shown to be harmless, and otherwise stores a digest.
"""

import re
from functools import lru_cache
from hashlib import sha256
from numbers import Number
from pathlib import Path

REDACTED = "<hidden>"
# `token` and `key` also name coins and columns, so under those only long values are secrets.
MIN_TOKEN_LENGTH = 16
_SECRET = (
    r"pass(?:word|wd|phrase)|pwd|secret|credential|authorization"
    r"|(?:db|user|admin|login|smtp|ftp|sql)[ _.-]?pass"
    r"|(?:api|access|private|auth|account|license)[ _.-]?(?:key|token)"
)
_MAYBE_SECRET = r"(?:token|key|auth|sig|signature)(?![a-z])"
_ASSIGNMENT = r"""['"]?(?:=|:\s*(?=\S))"""
_VALUE = r"""'[^']*'|"[^"]*"|(?:Bearer )?[^\s&;,)\]]+"""
_CREDENTIALS = re.compile(
    "|".join(
        [
            r"(://)(?:[^\s/:@]*:\S*|[^\s/]*)(?=@)",
            rf"""((?:{_SECRET})(?:s|_?key)?{_ASSIGNMENT})(?:{_VALUE})""",
            rf"""({_MAYBE_SECRET}{_ASSIGNMENT}['"]?|Bearer )[\w%+/.=~-]{{{MIN_TOKEN_LENGTH},}}""",
        ]
    ),
    re.IGNORECASE,
)
_PATH_ROOT = r"(?:/(?!/)|[A-Za-z]:(?:\\+|/(?!/))|\\\\+(?=\w{2}))"
# Within other text a path ends at white space. A whole-text path may contain spaces.
_DIRECTORY = re.compile(
    rf"""^{_PATH_ROOT}(?:[^/\\'"\n]+[/\\]+)+"""
    rf"""|(?:(?<=://)|(?<=:///)|(?<![\w:/\\.~>])){_PATH_ROOT}(?:[^\s/\\'"]+[/\\]+)+"""
)
_PLACEHOLDER = re.compile(r"<(?:hidden|[0-9a-f]{8})>")
MAX_HARMLESS_LENGTH = 80
# A harmless text consists of these words. A random key or a typical password is none of them.
_HARMLESS_WORD = re.compile(
    r"[A-Z]{1,12}|[a-z]{1,15}|[^\x00-\x7f]{1,15}"
    r"|(?=.{1,15}$)[A-Za-z]{0,4}(?:[A-Z][a-z]{2,14}){1,3}|(?:[A-Z][a-z]{4,14}){2,4}"
    r"|[A-Za-z]{1,5}\d{1,4}|\d{1,9}(?:[A-Za-z]{1,5}|T\d\d)?"
    r"|(?i:strategy|signal|factor|config|variant|momentum|portfolio|window)\d{1,4}"
)
_TICKER = re.compile(r"[A-Z]{2,5}")
_WORD_START, _WORD_END = r"(?:(?<![A-Za-z])|(?-i:(?<=[a-z])(?=[A-Z])))", r"s?(?-i:(?![a-z]))"
_CREDENTIAL = rf"{_SECRET}|{_WORD_START}(?:pw|pgpass|cred|auth|bearer|cookie){_WORD_END}"
# These also name coins, columns and filters.
_SENSITIVE_WORD = re.compile(
    rf"{_CREDENTIAL}|{_WORD_START}(?:key|token|login|pin|(?<!low.)(?<!high.)(?<!band.)pass){_WORD_END}",
    re.IGNORECASE,
)
# A command-line option, an address or a masked credential. A secret may be beside it.
_SUSPECT_SYNTAX = re.compile(rf"(?<!\S)--?[A-Za-z]|@|://|{REDACTED}")
# In a name: what follows a credential's label, or a long mixture of digits and both cases.
_SUSPECT_SUFFIX = re.compile(
    rf"(?i:(?:{_CREDENTIAL})['\"]?[=:\s]+|(?:key|token)[=:\s]+(?=\w{{8}})(?![a-z_]+\b))(?=\S)"
    r"|(?<![^\W_])(?=[^\W_]{20})(?=(?:[A-Za-z]*\d+[A-Za-z]){2})(?=[^\W_]*[a-z])(?=[^\W_]*[A-Z])"
)


def redact_text(text: str, root: Path | None = None) -> str:
    """Return `text` without credentials, and with paths that are equal in every checkout.

    A path below `root` (default: the working directory) becomes relative. In any other path, a
    digest replaces the directory.
    """
    if "=" in text or ":" in text or "Bearer" in text:
        text = _CREDENTIALS.sub(lambda match: match[match.lastindex or 0] + REDACTED, text)
    if not has_absolute_path(text):
        return text
    for directory, alias in ((root or Path.cwd(), "."), (Path.home(), "~")):
        if directory.name:
            pattern = re.escape(directory.as_posix()).replace("/", r"[/\\]+")
            text = re.sub(rf"(?<![\w.~]){pattern}(?![\w.-])", alias, text)
    text = re.sub(r"(?<![\w./])\.[/\\]+", "", text)
    return _DIRECTORY.sub(lambda match: f"{hash_text(match[0])}/", text)


def has_absolute_path(text: str) -> bool:
    return ("/" in text or "\\" in text) and _DIRECTORY.search(text) is not None


def conceal_text(text: str, name: str = "") -> str:
    """Return `text` if it is harmless under the parameter `name`, else its digest."""
    if _PLACEHOLDER.fullmatch(text):
        return text
    if _TICKER.fullmatch(text) and not _matches_name(_CREDENTIAL, name):
        return text
    return text if is_harmless(text) and not is_sensitive(name) else hash_text(text)


def conceal_suffix(label: str) -> str:
    """Replace, with a digest, the end of `label` from where it may hold a credential.

    Users choose a label in order to read it in reports, so other text is kept.
    """
    if not (match := _SUSPECT_SUFFIX.search(label)):
        return label
    return label[: match.end()] + to_placeholder(label[match.end() :])


@lru_cache(maxsize=4096)
def is_harmless(text: str) -> bool:
    """Return whether `text` has only plain words and numbers, and does not mention a credential."""
    if _SUSPECT_SYNTAX.search(text):
        return False
    visible = re.sub(rf"(?:\b\w+=)?{_PLACEHOLDER.pattern}", " ", text)
    return (
        len(visible) <= MAX_HARMLESS_LENGTH
        and not (is_sensitive(visible) or has_absolute_path(text))
        and all(map(_HARMLESS_WORD.fullmatch, re.findall(r"[^\W_]+", visible)))
    )


@lru_cache(maxsize=1024)
def is_sensitive(name: str) -> bool:
    """Return whether a value called `name` may be a credential."""
    return _SENSITIVE_WORD.search(name) is not None


def is_secret(name: str, value: object) -> bool:
    """Return whether `value` is certainly a credential. Its digest could be brute-forced."""
    is_concealed = isinstance(value, str) and _PLACEHOLDER.fullmatch(value)
    return _matches_name(_SECRET, name) and not (is_concealed or isinstance(value, Number | None))


def to_placeholder(text: str) -> str:
    """Return the digest of `text`, unless it is a placeholder already."""
    return text if _PLACEHOLDER.fullmatch(text) else hash_text(text)


@lru_cache(maxsize=4096)
def hash_text(text: str) -> str:
    """Return a short digest that distinguishes values without revealing them."""
    return f"<{sha256(text.encode(errors='backslashreplace')).hexdigest()[:8]}>"


@lru_cache(maxsize=1024)
def _matches_name(pattern: str, name: str) -> bool:
    return re.search(pattern, name, re.IGNORECASE) is not None
