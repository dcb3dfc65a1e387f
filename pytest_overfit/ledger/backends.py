"""Storage for the files of a ledger: a directory or an object store, behind an outbox."""

import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import parse_qsl, urlsplit

from pyarrow import ArrowException, fs

from pytest_overfit.ledger.records import SUFFIXES
from pytest_overfit.utils.errors import LedgerError

# No write takes this long, so an older temporary file belongs to a killed process.
STALE_FILE_SECONDS = 600
REQUEST_TIMEOUT_SECONDS = 15
# Fallbacks for S3 options that the URL omits. The first variable that is set applies.
S3_ENV_VARIABLES = {
    "endpoint_override": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
}
# pyarrow raises ArrowInvalid, a ValueError, for a bad bucket name, endpoint or scheme.
STORAGE_ERRORS = (OSError, ArrowException)

type Verifier = Callable[[bytes], bytes]


class StorageBackend(Protocol):
    """Stores files by key, such as `runs/abc.json`. Failures raise one of STORAGE_ERRORS."""

    is_shared: bool
    """Whether it holds the runs of every branch. A directory follows its branch through git."""
    identity: str
    """A text that is equal for all spellings of its location."""

    @property
    def cache(self) -> LocalStorageBackend | None:
        """The local cache of a remote store."""

    def list(self, kind: str) -> set[str]: ...
    def read(self, key: str, verify: Verifier, *, use_cache: bool = True) -> bytes: ...
    def write(self, files: Iterable[tuple[str, bytes]]) -> None: ...
    def delete(self, key: str) -> None: ...


def get_machine_directory(identity: str) -> Path:
    """Return the directory for this machine's own files about the ledger `identity`."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "pytest-overfit", sha256(os.fsencode(identity)).hexdigest()[:16])


class LocalStorageBackend:
    """A directory. Unless it `is_durable`, writes are atomic but not flushed to disk."""

    is_shared = False
    cache = None

    def __init__(self, path: Path, *, is_durable: bool = True) -> None:
        self.path, self._is_durable = path, is_durable
        self.identity = os.path.realpath(path)

    def list(self, kind: str) -> set[str]:
        try:
            return {name for name in os.listdir(self.path / kind) if name[0] != "."}  # noqa: PTH208
        except FileNotFoundError:
            return set()

    def read(self, key: str, verify: Verifier = bytes, *, use_cache: bool = True) -> bytes:
        return verify((self.path / key).read_bytes())

    def write(self, files: Iterable[tuple[str, bytes]]) -> None:
        """Write `files` in order. After a crash, each is either complete or absent."""
        for temporary in self.path.glob(".*.tmp"):
            with suppress(OSError):
                if time.time() - temporary.stat().st_mtime > STALE_FILE_SECONDS:
                    temporary.unlink()
        for key, content in files:
            target = self.path / key
            if not (target.exists() and target.read_bytes() == content):
                self._write_atomically(target, content)

    def delete(self, key: str) -> None:
        (self.path / key).unlink(missing_ok=True)

    def _write_atomically(self, target: Path, content: bytes) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = self.path / f".{uuid.uuid4().hex}.tmp"
        try:
            with temporary.open("xb") as file:
                file.write(content)
                file.flush()
                if self._is_durable:
                    os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
        if self._is_durable and os.name == "posix":
            descriptor = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class ObjectStorageBackend:
    """S3 or GCS storage. `cache` holds local copies."""

    is_shared = True

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.scheme, self.root = parts.scheme, parts.netloc + parts.path
        self.options = dict(parse_qsl(parts.query))
        for option, variables in S3_ENV_VARIABLES.items() if self.scheme == "s3" else ():
            if value := next(filter(None, map(os.environ.get, variables)), None):
                self.options.setdefault(option, value)
        server = self.options.get("endpoint_override", "").rpartition("://")[2].rstrip("/")
        self.identity = f"{self.scheme} {server} {self.root}"
        self.cache = LocalStorageBackend(get_machine_directory(self.identity) / "copy")
        self._sizes: dict[str, dict[str, int]] = {}

    def list(self, kind: str) -> set[str]:
        selector = fs.FileSelector(f"{self.root}/{kind}", allow_not_found=True)
        infos = self._filesystem.get_file_info(selector)
        self._sizes[kind] = {info.base_name: info.size for info in infos if info.is_file}
        return set(self._sizes[kind])

    def read(self, key: str, verify: Verifier, *, use_cache: bool = True) -> bytes:
        """Read `key`, from the cache if that copy is valid and has the size the server lists."""
        kind, _, name = key.partition("/")
        if kind not in self._sizes:
            self.list(kind)
        with suppress(OSError, LedgerError):
            if use_cache and len(content := self.cache.read(key)) == self._sizes[kind].get(name):
                return verify(content)
        with self._filesystem.open_input_file(f"{self.root}/{key}") as file:
            content = verify(bytes(file.read()))
        self.cache.write([(key, content)])
        return content

    def write(self, files: Iterable[tuple[str, bytes]]) -> None:
        """Upload `files`. Google's store needs delete rights to overwrite, so avoid that."""
        for key, content in files:
            if not self._has_content(key, content):
                try:
                    with self._filesystem.open_output_stream(f"{self.root}/{key}") as file:
                        file.write(content)
                except OSError:
                    if not self._has_content(key, content):  # Another writer may have won.
                        raise
            self.cache.write([(key, content)])

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.delete_file(f"{self.root}/{key}")
        self.cache.delete(key)

    def _has_content(self, key: str, content: bytes) -> bool:
        if self._filesystem.get_file_info(f"{self.root}/{key}").size != len(content):
            return False
        with self._filesystem.open_input_file(f"{self.root}/{key}") as file:
            return bool(file.read() == content)

    @cached_property
    def _filesystem(self) -> Any:
        """The pyarrow filesystem. Its SDK resolves credentials; this class never handles them."""
        if self.scheme == "gs":
            timeout = timedelta(seconds=REQUEST_TIMEOUT_SECONDS)
            return fs.GcsFileSystem(retry_time_limit=timeout, **self.options)
        options = self.options
        if not options.keys() & S3_ENV_VARIABLES.keys():
            options = options | {"region": fs.resolve_s3_region(self.root.partition("/")[0])}
        return fs.S3FileSystem(request_timeout=REQUEST_TIMEOUT_SECONDS, **options)


type Files = Iterable[tuple[str, bytes]]
# Holds an empty file for each session whose trials could be written nowhere.
LOSS_DIRECTORY = "lost"


class Outbox:
    """Writes to `backend`, such that a failed write is completed or reported by the next run."""

    def __init__(self, backend: StorageBackend) -> None:
        self._backend = backend
        self._pending = LocalStorageBackend(get_machine_directory(backend.identity) / "outbox")

    def write(self, files: Files, session: str | None = None) -> None:
        """Write `files` in order. `session` is the session that recorded their trials, if any."""
        marker = self._pending.path / LOSS_DIRECTORY / (session or "")
        try:
            # An upload is slow and may be interrupted, so all its files are queued first.
            self._pending.write(files if self._backend.is_shared else self._write_directly(files))
        except OSError:
            with suppress(OSError):  # An empty file usually fits on a full disk.
                if session:
                    marker.parent.mkdir(parents=True, exist_ok=True)
                    marker.touch()
            raise
        if session and os.path.lexists(marker):
            marker.unlink()
        self.flush()

    def flush(self) -> None:
        # Processes share the outbox. Reverse listing order ensures a listed run has its files.
        keys = [f"{kind}/{name}" for kind in reversed(SUFFIXES) for name in self._list(kind)]
        for key in reversed(keys):
            try:
                content = self._pending.read(key)
            except FileNotFoundError:
                continue  # Another process has written it.
            try:
                self._backend.write([(key, content)])
            except STORAGE_ERRORS as error:
                raise OSError(
                    f"{getattr(error, 'strerror', None) or error}. What was recorded is kept in "
                    f"{self._pending.path}, and is written when this machine next opens the ledger"
                ) from None
            self._pending.delete(key)

    def require_no_loss(self) -> None:
        if self._list(LOSS_DIRECTORY):
            raise LedgerError(
                "an earlier run on this machine could not store its trials. Run its tests again as "
                "they were, or declare its trials as prior_trials; then delete "
                f"{self._pending.path / LOSS_DIRECTORY}"
            )

    def _list(self, kind: str) -> set[str]:
        # `isdir` is False if the cache cannot be read. Nothing can have been written there then.
        return self._pending.list(kind) if os.path.isdir(self._pending.path) else set()  # noqa: PTH112

    def _write_directly(self, files: Files) -> Iterator[tuple[str, bytes]]:
        """Write `files` until one fails, then yield that one and the rest."""
        remaining = iter(files)
        for file in remaining:
            try:
                self._backend.write([file])
            except OSError:
                yield from chain([file], remaining)
