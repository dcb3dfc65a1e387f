"""Content-addressed immutable files. Only this module knows their storage keys."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from pytest_overfit.ledger.backends import (
    STORAGE_ERRORS,
    LocalStorageBackend,
    ObjectStorageBackend,
    Outbox,
    StorageBackend,
)
from pytest_overfit.ledger.migration import serialize_format_1
from pytest_overfit.ledger.records import FORMAT_VERSION, SUFFIXES, FileKind
from pytest_overfit.project.config import LedgerLocation
from pytest_overfit.utils.errors import LedgerError

RESTORE_HINT = "Restore it from version control or a backup"
_FORMAT_FIELD = re.compile(rb'\{\s*"format":\s*(\d+)')


class MissingFileError(LedgerError):
    """A file is missing. A concurrent compaction may have replaced it."""


class File(NamedTuple):
    kind: FileKind
    name: str
    content: bytes

    @property
    def key(self) -> str:
        return _make_key(self.kind, self.name)

    @classmethod
    def from_content(cls, kind: FileKind, content: bytes) -> File:
        return cls(kind, _hash_content(content), content)

    @classmethod
    def from_record(cls, kind: FileKind, record: BaseModel) -> File:
        fields = record.model_dump(mode="json", exclude_defaults=True, by_alias=True)
        return cls.from_content(kind, _serialize_record(fields | {"format": FORMAT_VERSION}))


class Store:
    """Lists, reads, writes and deletes a ledger's files. Failures raise LedgerError."""

    def __init__(self, location: LedgerLocation) -> None:
        self.location = location
        self.backend: StorageBackend = (
            LocalStorageBackend(location)
            if isinstance(location, Path)
            else ObjectStorageBackend(location)
        )
        self.outbox = Outbox(self.backend)

    def list_names(self, kind: FileKind) -> set[str]:
        with self._wrap_errors("read"):
            self.outbox.flush()
            return _list_names(self.backend, kind)

    def list_cached(self, kind: FileKind) -> set[str]:
        """Return the locally cached names of a remote store; none for a local one."""
        with self._wrap_errors("read"):
            return _list_names(self.backend.cache, kind) if self.backend.cache else set()

    def read(self, kind: FileKind, name: str, *, use_cache: bool = True) -> bytes:
        verify = partial(self._verify_content, kind, name)
        with self._wrap_errors("read"):
            try:
                return self.backend.read(_make_key(kind, name), verify, use_cache=use_cache)
            except FileNotFoundError:
                raise self.make_missing_error(kind, name) from None

    def read_record[Model: BaseModel](self, kind: FileKind, name: str, model: type[Model]) -> Model:
        try:
            return model.model_validate_json(self.read(kind, name))
        except ValidationError as error:
            raise self.make_invalid_error(kind, name, error.errors()[0]["msg"]) from None

    def verify(self) -> None:
        """Check the stored files themselves, and not their cached copies."""
        for kind in SUFFIXES:
            for name in self.list_names(kind):
                with suppress(MissingFileError):
                    self.read(kind, name, use_cache=False)

    def write(self, files: Iterable[File], session: str | None = None) -> None:
        """Write `files` in order. `session` is the session that recorded their trials, if any."""
        with self._wrap_errors("write"):
            self.outbox.write(((file.key, file.content) for file in files), session)

    def delete(self, kind: FileKind, name: str) -> None:
        with self._wrap_errors("remove files from"):
            self.backend.delete(_make_key(kind, name))

    def check_format(self, kind: FileKind, name: str, version: int) -> None:
        if version > FORMAT_VERSION:
            raise LedgerError(
                f"{self._describe_file(kind, name)} has format version {version}, and this release "
                f"reads up to version {FORMAT_VERSION}. Upgrade pytest-overfit"
            )

    def make_missing_error(self, kind: FileKind, name: str) -> MissingFileError:
        detail = f"a run refers to it. {RESTORE_HINT}"
        if self.backend.cache and name in self.list_cached(kind):
            command = f"pytest-overfit ledger merge {self.backend.cache.path}"
            detail = f"this machine has seen it there. Restore it: {command}"
        return MissingFileError(f"{self._describe_file(kind, name)} is missing, and {detail}")

    def make_invalid_error(self, kind: FileKind, name: str, cause: object) -> LedgerError:
        return LedgerError(
            f"{self._describe_file(kind, name)} is damaged ({cause}). {RESTORE_HINT}"
        )

    def _verify_content(self, kind: FileKind, name: str, content: bytes) -> bytes:
        for candidate in [content] if kind == "trials" else _iter_serializations(content):
            if kind != "trials" and (version := _FORMAT_FIELD.match(candidate)):
                self.check_format(kind, name, int(version[1]))
            if _hash_content(candidate) == name:
                return candidate
        is_lfs_pointer = content.startswith(b"version https://git-lfs")
        hint = "It is a Git LFS pointer: run git lfs pull" if is_lfs_pointer else RESTORE_HINT
        raise LedgerError(
            f"{self._describe_file(kind, name)} is damaged: its content does not match its name. "
            f"{hint}"
        )

    def _describe_file(self, kind: FileKind, name: str) -> str:
        return f"ledger file {str(self.location).partition('?')[0]}/{_make_key(kind, name)}"

    @contextmanager
    def _wrap_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except STORAGE_ERRORS as error:
            cause = getattr(error, "strerror", None) or error
            raise LedgerError(f"cannot {verb} the ledger at {self.location}: {cause}") from None


def _make_key(kind: FileKind, name: str) -> str:
    return f"{kind}/{name}{SUFFIXES[kind]}"


def _list_names(backend: StorageBackend, kind: FileKind) -> set[str]:
    suffix = SUFFIXES[kind]
    return {name.removesuffix(suffix) for name in backend.list(kind) if name.endswith(suffix)}


def _hash_content(content: bytes) -> str:
    return sha256(content).hexdigest()[:24]


def _serialize_record(fields: dict[str, Any]) -> bytes:
    """Serialize `fields` as one line of JSON, with `format` first and the other keys sorted."""
    rest = {key: value for key, value in fields.items() if key != "format"}
    text = json.dumps(rest, separators=(",", ":"), sort_keys=True)
    return f'{{"format":{fields["format"]}{"," if rest else ""}{text[1:]}'.encode()


def _iter_serializations(content: bytes) -> Iterator[bytes]:
    """Yield the possible forms of `content` before an editor or commit hook reformatted it."""
    yield content
    with suppress(ValueError, KeyError, AttributeError):
        fields = json.loads(content)
        yield _serialize_record(fields)
        yield serialize_format_1(fields)
