"""Support for long computations: progress bars, and pausing the garbage collector."""

import gc
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from operator import length_hint
from typing import Any, Protocol

PROGRESS_DELAY_SECONDS, LOG_INTERVAL_SECONDS = 2.0, 10.0


class Stream(Protocol):
    def isatty(self) -> bool: ...
    def write(self, text: str, /) -> Any: ...
    def flush(self) -> None: ...


@dataclass
class _Target:
    stream: Stream
    is_terminal: bool
    next_time: float
    """The monotonic time from which progress is shown; in a log, that of its next line."""


_progress_target: ContextVar[_Target | None] = ContextVar("progress", default=None)


@contextmanager
def show_progress(stream: Stream | None = None) -> Iterator[None]:
    """Enable progress bars, or lines in a log. Library calls outside this block never print."""
    stream = stream or sys.stderr
    is_terminal = not os.environ.get("CI") and stream.isatty()
    delay = PROGRESS_DELAY_SECONDS if is_terminal else LOG_INTERVAL_SECONDS
    with _progress_target.set(_Target(stream, is_terminal, time.monotonic() + delay)):
        yield


def track_progress[T](items: Iterable[T], task: str) -> Iterator[T]:
    if not (target := _progress_target.get()):
        yield from items
        return
    if not target.is_terminal:
        yield from _log_progress(items, task, target)
        return
    from tqdm import tqdm

    stream: Any = target.stream
    delay = max(target.next_time - time.monotonic(), 0)
    with tqdm(items, task, leave=False, file=stream, delay=delay, unit="step") as bar:
        yield from bar


def _log_progress[T](items: Iterable[T], task: str, target: _Target) -> Iterator[T]:
    """Write a line now and then, because a log cannot redraw a bar."""
    start, total = time.monotonic(), length_hint(items)
    for count, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) >= target.next_time:
            target.next_time = now + LOG_INTERVAL_SECONDS
            remaining = timedelta(seconds=round((now - start) * (total - count) / count))
            estimate = f" of at most {total:,}, up to {remaining} left" if total else ""
            target.stream.write(f"{task}: {count:,}{estimate}\n")


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable the garbage collector, which would rescan the many live objects of a large search."""
    # An unconditional gc.disable() could race with another thread's gc.enable(), and leave the
    # collector disabled permanently.
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
