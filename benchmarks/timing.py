"""Timing calls and commands."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path


def time_call(call, repeats=3):
    """The fastest of a few calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def time_interleaved(*calls, rounds):
    """Each call's time at the fastest fifth. Taking turns spreads the machine's noise over all."""
    times = [[time_call(call, 1) for call in calls] for _ in range(rounds)]
    return [sorted(column)[rounds // 5] for column in zip(*times, strict=True)]


def make_command(directory, *arguments, resets_ledger=False):
    """A call that runs `python -m ...` in `directory`. Exit code 1 is a verdict, not an error."""

    def run():
        if resets_ledger:
            shutil.rmtree(Path(directory, ".overfit"), ignore_errors=True)
        completed = subprocess.run(
            [sys.executable, "-m", *arguments], cwd=directory, capture_output=True, text=True
        )
        if (
            completed.returncode > 1
            or "Traceback" in completed.stderr
            or re.search("not be judged|not judged:|incomplete", completed.stdout)
        ):
            raise RuntimeError(completed.stdout[-2000:] + completed.stderr)

    return run


def format_row(job, adjacent, seconds, peer_seconds, *, faster=True):
    ratio = (
        f"{peer_seconds / seconds:.1f}x faster"
        if faster
        else f"{seconds / peer_seconds:.{3 if seconds < 1.1 * peer_seconds else 2}f}x the time"
    )
    return job, adjacent, f"{seconds:.3f} s against {peer_seconds:.3f} s", ratio
