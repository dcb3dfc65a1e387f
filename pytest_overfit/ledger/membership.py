"""Family membership of stored trials."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection
from copy import copy
from functools import cache, cached_property
from itertools import chain

from pytest_overfit.ledger.catalogue import StoredTrial, make_key
from pytest_overfit.ledger.migration import infer_default_family
from pytest_overfit.ledger.parquet_codec import Origin
from pytest_overfit.ledger.records import ConfigKey, Run, Window, get_test_function
from pytest_overfit.ledger.sessions import SessionIndex
from pytest_overfit.ledger.snapshot import LedgerSnapshot
from pytest_overfit.ledger.suite_state import FamilyMember, SuiteState, load_state
from pytest_overfit.trials.model import Trial

UNRECORDED_SUFFIX = " recorded nothing"
SUBTEST_SUFFIX = f" subtest{UNRECORDED_SUFFIX}"
# The tests or fixtures that record a member, each with the family passed to its recorder.
type _Sources = list[tuple[str, str | None]]


def make_attempt_name(test: str, *, is_subtest: bool = False) -> str:
    """Return an attempt name with the test function, to separate sweeps over equal parameters."""
    suffix = SUBTEST_SUFFIX if is_subtest else UNRECORDED_SUFFIX
    return get_test_function(test).partition("::")[2] + suffix


def is_unrecorded(stored: StoredTrial) -> bool:
    return stored.is_attempt and stored.origins[0].name.endswith(UNRECORDED_SUFFIX)


def find_resolved_attempts(trials: Collection[StoredTrial], state: SuiteState) -> set[StoredTrial]:
    """Return the unrecorded attempts whose test case has since recorded.

    A subtest has no id, so a later trial of its test with the same parameters resolves it. A case
    that only crashed showed no result. Once it no longer crashes, any trial of its function
    resolves it, because the fix may have changed its parameters or moved the work to a fixture.
    """
    attempts = set(filter(is_unrecorded, trials))
    if not attempts:
        return attempts
    recorded: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for stored in (s for s in trials if s not in attempts):
        for origin in stored.origins:
            recorded[origin.test].append((origin.params, stored.time))
    functions = {get_test_function(test) for test in recorded}
    functions |= {
        get_test_function(name)
        for name, test in state.tests.items()
        if recorded.keys() & test.fixtures
    }
    current = {entry.stored for entries in state.recorded.values() for entry in entries}

    @cache
    def index_times(test: str, names: tuple[str, ...]) -> dict[str, list[str]]:
        times = defaultdict(list)
        for text, time in recorded.get(test, ()):
            params = json.loads(text)
            times[json.dumps({name: params[name] for name in names if name in params})].append(time)
        return times

    def has_recorded(attempt: Origin, since: str) -> bool:
        if not attempt.name.endswith(SUBTEST_SUFFIX):
            return attempt.test in recorded
        times = index_times(attempt.test, (*json.loads(attempt.params),)).get(attempt.params, ())
        return sum(time > since for time in times) > attempt.occurrence

    def is_fixed_crash(attempt: Origin) -> bool:
        test = state.tests.get(attempt.test)
        is_left_out = test is not None and test.outcome == "left out"
        return (
            attempt.metadata.crashed
            and not is_left_out
            and get_test_function(attempt.test) in functions
        )

    return {
        stored
        for stored in attempts
        if any(has_recorded(origin, stored.time) for origin in stored.origins)
        or (stored not in current and all(map(is_fixed_crash, stored.origins)))
    }


class Membership:
    """Family membership, given the tests' current `state` and stored `previous_state`.

    `get_family` maps a test id to its default family.
    """

    def __init__(
        self,
        snapshot: LedgerSnapshot,
        state: SuiteState,
        previous_state: SuiteState,
        get_family: Callable[[str], str],
    ) -> None:
        self.snapshot, self.state, self.previous_state = snapshot, state, previous_state
        self.get_family = get_family
        self.ledger_state = snapshot.reduce_log()
        self.windows: dict[StoredTrial, dict[Window, None]] = defaultdict(dict)
        """The windows of each currently recorded trial."""
        self._current_members: dict[StoredTrial, dict[FamilyMember, _Sources]] = defaultdict(dict)
        self._named_families: dict[str, set[str | None]] = {}
        for owner, recorded in state.recorded.items():
            self._named_families[owner] = {record.family for record in recorded}
            for record in recorded:
                self.windows[record.stored][record.window] = None
                sources = self._current_members[record.stored].setdefault(record.member, [])
                sources.append((owner, record.family))

    @classmethod
    def from_snapshot(cls, snapshot: LedgerSnapshot) -> Membership:
        """Build the membership from each test's latest run, without a pytest run or a policy."""
        state = load_state(snapshot)

        def get_family(name: str) -> str:
            test = state.tests[name]
            trials = (record.stored for record in state.get_recorded(name) if not record.family)
            origins = ((o.test, o.family) for stored in trials for o in reversed(stored.origins))
            family = test.default_family or test.family
            return family or infer_default_family((name, *test.fixtures), origins)

        return cls(snapshot, state, SuiteState(), get_family)

    @cached_property
    def sessions(self) -> SessionIndex:
        return SessionIndex(self.snapshot)

    @cached_property
    def current_families(self) -> dict[str, set[str]]:
        """For each test function and fixture, the families that it now records into."""
        current: dict[str, set[str]] = defaultdict(set)
        for name, test in self.state.tests.items():
            default = self.get_family(name)
            for owner in (name, *test.fixtures):
                named = self._named_families.get(owner)
                if test.outcome == "left out":
                    previous = {record.family for record in self.previous_state.get_recorded(name)}
                    named = previous or ({None} if test.family else None)
                current[get_test_function(owner)] |= {family or default for family in named or ()}
        return current

    @cached_property
    def families(self) -> dict[str, list[StoredTrial]]:
        """The trials that count in each family, in recording order."""
        trials = self.snapshot.catalogue.trials
        excluded = (
            find_resolved_attempts(trials, self.state) | self.ledger_state.fully_retired.keys()
        )
        families = defaultdict(list)
        for stored in trials:
            for name in () if stored in excluded else self._get_families(stored):
                families[name].append(stored)
        return dict(sorted(families.items()))

    @cached_property
    def retired(self) -> dict[StoredTrial, Run]:
        """The trials that count in no family, each with the run that retired it."""
        items = self.ledger_state.retired_from.items()
        uncounted = {
            s: run for s, runs in items for run in runs.values() if not self._get_families(s)
        }
        return uncounted | self.ledger_state.fully_retired

    def restrict(self, time: str) -> Membership:
        """Return the membership of the trials that were first stored up to `time`.

        A trial that was superseded and retired since then stands in for its newer version.
        """
        past = copy(self)
        past.sessions, past.retired = self.sessions, {}
        families = defaultdict(list)
        for name, trials in self.families.items():
            families[name] = [stored for stored in trials if stored.time <= time]
        for stored, run in self.retired.items():
            if stored.time <= time < run.time and self.is_superseded(stored):
                for name in {origin.family for origin in stored.origins}:
                    families[name].append(stored)
            elif stored.time <= time:
                past.retired[stored] = run
        past.families = {name: trials for name, trials in sorted(families.items()) if trials}
        return past

    def list_retirements(self) -> list[tuple[StoredTrial, str, Run]]:
        """Return `(trial, family, run)` for each retirement of a trial from a family."""
        full, partial = self.ledger_state.fully_retired, self.ledger_state.retired_from
        rows = [(s, name, run) for s, run in full.items() for name in self._get_families(s)]
        return rows + [(s, name, run) for s, runs in partial.items() for name, run in runs.items()]

    def get_members(self, families: tuple[str, ...]) -> list[FamilyMember]:
        """Return the members of `families`, by session and then in collection order."""
        trials = dict.fromkeys(s for name in families for s in self.families.get(name, []))
        ordered = self.sessions.sort_trials(trials)
        return [m for s in ordered for m in self._select_members(s, families)]

    def to_trial(self, member: FamilyMember) -> Trial:
        """Return the trial of `member`, with the session that determines its round."""
        return member.to_trial()._replace(session_time=self.sessions.get_start_time(member.stored))

    def is_replaced(self, stored: StoredTrial) -> bool:
        """Return whether the tests now record other returns for the configuration of `stored`."""
        return stored not in self.windows and not self._current_keys.isdisjoint(stored.keys)

    def is_superseded(self, stored: StoredTrial) -> bool:
        """Return whether `stored` is replaced, or is an older version that no test records."""
        is_last = self.snapshot.catalogue.versions[stored.key][-1] is stored
        return self.is_replaced(stored) or not (is_last or stored in self.windows)

    @cached_property
    def _current_keys(self) -> set[ConfigKey]:
        members = chain.from_iterable(self._current_members.values())
        return {make_key(m.stored.get_variant(m.variant).origin) for m in members}

    def _select_members(self, stored: StoredTrial, families: tuple[str, ...]) -> list[FamilyMember]:
        """Return the members of `stored` in `families`, plus others with a different window."""
        members = self._current_members.get(stored)
        if not members or len(members) == 1:
            return list(members or [FamilyMember(stored, (), None)])
        selected = [
            member
            for member, sources in members.items()
            if any(
                named in families
                if named
                else self.current_families[get_test_function(owner)] & {*families}
                for owner, named in sources
            )
        ]
        windows = {member.window for member in selected}
        return selected + list({m.window: m for m in members if m.window not in windows}.values())

    def _get_families(self, stored: StoredTrial) -> set[str]:
        """Return the families that `stored` was recorded in or that its tests have moved to."""
        names: set[str] = set()
        for origin in stored.origins:
            names.add(origin.family)
            current = self.current_families.get(get_test_function(origin.test))
            if current and origin.family not in current:
                names |= current
        if retired_from := self.ledger_state.retired_from.get(stored):
            names -= retired_from.keys()
        return names.union(self.ledger_state.moved_to.get(stored, ()))
