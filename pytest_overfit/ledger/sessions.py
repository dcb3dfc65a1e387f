"""The session in which each trial was first stored, and a trial order that ignores scheduling.

A session is a pytest run with its checkpoints and shards, a `check --record`, or the life of one
library recorder. Its trials may have been chosen from the results of earlier sessions.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pytest_overfit.ledger.catalogue import StoredTrial
from pytest_overfit.ledger.records import Run, Suite, get_test_file
from pytest_overfit.ledger.snapshot import LedgerSnapshot


class _ShardSet(NamedTuple):
    """Shards that ran different tests on the same code."""

    start_time: str
    tests: set[str]
    sources: dict[str, str]

    def accepts(self, suite: Suite) -> bool:
        is_same_code = all(
            self.sources.get(path, old) == old for path, old in suite.sources.items()
        )
        return is_same_code and self.tests.isdisjoint(_list_executed_tests(suite))


class SessionIndex:
    def __init__(self, snapshot: LedgerSnapshot) -> None:
        self._start_times: dict[str, str] = {}
        self._suites: dict[str, Suite] = {}
        self._test_indices: dict[int, dict[str, int]] = {}
        shard_sets: dict[str | None, _ShardSet] = {}
        for runs in _group_runs(snapshot):
            start_time, last = runs[0].time, runs[-1]
            if last.suite:
                suite = snapshot.suites[last.suite]
                self._suites |= {run.time: suite for run in runs}
                shards = shard_sets.pop(last.commit, None)
                if last.kind == "shard":
                    if not (shards and shards.accepts(suite)):
                        shards = _ShardSet(start_time, set(), {})
                    shards.tests.update(_list_executed_tests(suite))
                    shards.sources.update(suite.sources)
                    start_time, shard_sets[last.commit] = shards.start_time, shards
            self._start_times |= {run.time: start_time for run in runs}

    def get_start_time(self, stored: StoredTrial) -> str:
        """Return the time at which the session that first stored `stored` began to write."""
        return self._start_times.get(stored.time, stored.time)

    def get_sources(self, stored: StoredTrial) -> dict[str, str]:
        """Return the hashes of the code that first recorded `stored`; empty outside pytest."""
        return self._suites[stored.time].sources if stored.time in self._suites else {}

    def sort_trials(self, trials: Iterable[StoredTrial]) -> list[StoredTrial]:
        """Sort `trials` by session, then by the collection order of their tests."""
        return sorted(trials, key=self._get_sort_key)

    def _get_sort_key(self, stored: StoredTrial) -> tuple[str, str, int, str]:
        if not (suite := self._suites.get(stored.time)) or not suite.order:
            return self.get_start_time(stored), "", 0, ""
        if id(suite) not in self._test_indices:
            self._test_indices[id(suite)] = dict(zip(sorted(suite.tests), suite.order, strict=True))
        owner = stored.origins[0].test
        index = self._test_indices[id(suite)].get(owner, -1)  # Fixtures precede their tests.
        return self.get_start_time(stored), get_test_file(owner), index, owner


def _group_runs(snapshot: LedgerSnapshot) -> Iterable[list[Run]]:
    """Return the runs of each session. Without an id, one lasts until a suite or a new commit."""
    sessions: dict[str, list[Run]] = defaultdict(list)
    unfinished: dict[str | None, str] = {}
    for name, run in snapshot.list_runs():
        if run.kind in ("test", "shard", "record"):
            sessions[run.session or unfinished.setdefault(run.commit, name)].append(run)
            if run.suite:
                unfinished.pop(run.commit, None)
    return sessions.values()


def _list_executed_tests(suite: Suite) -> list[str]:
    return [name for name, test in suite.tests.items() if test.outcome in ("ran", "failed")]
