"""Alpha spending for a claim that fell short and returns with new dates or new trials."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pytest_overfit.analysis.family import Family
from pytest_overfit.analysis.trial_analysis import TrialAnalysis
from pytest_overfit.gate.context import InterimLook, RunContext
from pytest_overfit.ledger.catalogue import MAX_VERSIONS, StoredTrial
from pytest_overfit.ledger.records import ConfigKey, Window
from pytest_overfit.ledger.suite_state import FamilyMember
from pytest_overfit.policy.resolution import ResolvedPolicy
from pytest_overfit.trials.dates import format_date
from pytest_overfit.trials.model import Trial
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_count

# The fraction of alpha for a repeated look, before it decays with log time.
BASE_ALPHA_FRACTION = 1 / 3
# Looks further apart than this are nearly independent, so each adds at most this step.
MAX_LOG_TIME_STEP = 0.1
# More trials add less error than the same growth of the history does.
TRIAL_WEIGHT = 1 / 3
# A `min_dsr` acts as a confidence level only above this value.
NEUTRAL_DSR = 0.5


class Look(NamedTuple):
    """The data that a verdict had: the periods `start` to `end`, and `trial_count` trials."""

    start: int
    end: int
    trial_count: int


class SequentialTest(NamedTuple):
    looks: list[Look]
    """Oldest first, ending with the present one. No two have the same data."""
    first_look: tuple[InterimLook, float] | None
    """The first look at the claimed trial and its alpha fraction, unless it is the present one."""
    versions: list[StoredTrial]
    """The claimed trial and its previously evaluated near-duplicates."""

    @property
    def alpha_fraction(self) -> float:
        return compute_alpha_fraction(self.looks)

    def describe_first_data(self) -> str:
        """Return what the first look had, of the history and the trials that have since grown."""
        first, last, dates = self.looks[0], self.looks[-1], self.versions[0].series.dates
        parts = []
        if dates is not None and first.end < last.end:
            parts.append(f"on its history to {format_date(dates[first.end - 1])}")
        if first.trial_count < last.trial_count:
            parts.append(f"with {format_count(first.trial_count, 'trial')}")
        return " ".join(parts)


def tighten_policy(policy: ResolvedPolicy, fraction: float) -> ResolvedPolicy:
    """Return `policy` with the alpha of `max_fwer` and `min_dsr` scaled by `fraction`."""

    def scale_alpha(level: float) -> float:
        return float(f"{level * fraction:.2g}")

    limits = {}
    if policy["max_fwer"] is not None:
        limits["max_fwer"] = scale_alpha(policy["max_fwer"])
    if NEUTRAL_DSR < (policy["min_dsr"] or 0) < 1:
        limits["min_dsr"] = round(1 - scale_alpha(1 - policy["min_dsr"]), 15)
    values = dict(policy.values)
    for key, limit in limits.items() if fraction < 1 else ():
        scope = f"{values[key].scope}: {policy[key]:g} at first, and this is a later look"
        values[key] = values[key]._replace(value=limit, scope=scope)
    return ResolvedPolicy(policy.team, values)


def compute_alpha_fraction(looks: Sequence[Look]) -> float:
    """Return the fraction of alpha for the last of `looks`.

    A t-statistic on a growing sample is an Ornstein-Uhlenbeck process in log length, and the best
    of a growing number of trials is renewed at a constant rate in log count. So the false positive
    rate grows with s, the sum of -2 ln(correlation) + TRIAL_WEIGHT ln(count ratio) over
    consecutive looks. The fraction is 1 at the first look, and then BASE_ALPHA_FRACTION / (1 + s).
    """
    log_time = 0.0
    for old, new in pairwise(looks):
        overlap = max(min(old.end, new.end) - max(old.start, new.start), 1)
        growth = (old.end - old.start) * (new.end - new.start) / overlap**2
        step = math.log(growth) + TRIAL_WEIGHT * math.log(new.trial_count / old.trial_count)
        log_time += min(step, MAX_LOG_TIME_STEP)
    return BASE_ALPHA_FRACTION / (1 + log_time) if len(looks) > 1 else 1.0


def find_sequential_test(
    claim: str, member: FamilyMember, members: list[FamilyMember], level: float, context: RunContext
) -> SequentialTest | None:
    """Return the sequential test if there was a look with less data, else None.

    That is a look at `member` on earlier dates, or a verdict with FWER above `level` on fewer of
    `members`. It may be any claim's, so that a renamed test or a new one does not start afresh.
    """
    versions, own_looks = _list_own_looks(claim, member, context)
    dates, times = member.stored.series.dates, sorted(other.stored.time for other in members)

    def to_look(time: str, window: Window) -> Look:
        start, end = 0, 1
        if dates is not None and window:
            start, end = np.searchsorted(dates, (window[0][0], window[-1][1] + 1)).tolist()
        return Look(start, end, max(bisect_right(times, time), 1))

    present = to_look(times[-1], member.window)
    own = {
        old: look for old in own_looks if (look := to_look(*old)).start < look.end <= present.end
    }
    history = [(old.time, look) for old, look in own.items() if look.end < present.end]
    for time in context.ledger_state.list_failure_times({m.stored for m in members}, level):
        # Another trial's dates are not comparable, so use those of the nearest look at this one.
        windows = [old.window for old in own if old.time <= time] or [old.window for old in own][:1]
        history.append((time, to_look(time, (windows or [member.window])[-1])))

    def list_looks(last: Look, end_time: str) -> list[Look]:
        earlier = (look for time, look in sorted(history) if time <= end_time)
        return [*{look[1:]: look for look in earlier if look[1:] != last[1:]}.values(), last]

    if len(looks := list_looks(present, max(history, default=[""])[0])) == 1:
        return None
    old, first = next(iter(own.items()), (None, present))
    if old is None or first == present:
        return SequentialTest(looks, None, versions)
    return SequentialTest(
        looks, (old, compute_alpha_fraction(list_looks(first, old.time))), versions
    )


def _list_own_looks(
    claim: str, member: FamilyMember, context: RunContext
) -> tuple[list[StoredTrial], list[InterimLook]]:
    """Return the versions of `member`, and the looks at any of them, oldest first."""
    # `pytest-overfit check FILE` stores verdicts but no test run.
    verdicts, by_id = context.ledger_state.verdicts.get(claim, []), context.catalogue.by_id
    sampled = verdicts[:1] + verdicts[-MAX_VERSIONS:]
    evaluated = [by_id[old.trial] for _, old in sampled if old.trial in by_id]
    # Revised data or a small edit creates a new trial but does not reset the looks.
    versions = [member.stored, *context.find_previous_versions(member, evaluated)]
    looks = [look for stored in versions for look in context.list_looks(stored)]
    start_time = min(stored.time for stored in versions)
    looks += [InterimLook(time, old.window) for time, old in verdicts if time >= start_time]
    return versions, sorted(looks)


def passes_first_look(
    test: SequentialTest,
    analysis: TrialAnalysis,
    members: list[FamilyMember],
    keys: set[ConfigKey],
    policy: ResolvedPolicy,
    context: RunContext,
) -> bool:
    """Return whether a config in `keys` is significant on the first look's trials and dates."""
    if not test.first_look:
        return False
    (look, fraction), keys = test.first_look, keys | {stored.key for stored in test.versions}
    try:
        if (analysis.family, look) not in context.first_look_cache:
            trials = _reconstruct_trials(analysis.family, members, look, keys)
            family = Family(list(trials.values()), analysis.family.adjustments)
            context.first_look_cache[analysis.family, look] = list(trials), family
        members, family = context.first_look_cache[analysis.family, look]
        indices = np.flatnonzero([members[i].stored.key in keys for i in family.input_indices])
        return len(indices) > 0 and is_significant(
            TrialAnalysis(family, indices, analysis.settings, analysis.thresholds),
            tighten_policy(policy, fraction),
        )
    except OverfitError:
        return False  # A trial that could not be assessed at the first look did not pass it.


def _reconstruct_trials(
    family: Family, members: list[FamilyMember], look: InterimLook, keys: set[ConfigKey]
) -> dict[FamilyMember, Trial]:
    trials = {}
    for member, trial in zip(members, family.recorded, strict=True):
        if member.stored.time > look.time:
            continue
        window = look.window if member.stored.key in keys else ()
        if trial.series.dates is None or not look.window:
            trials[member] = trial
        elif len((truncated := _truncate_trial(member, look.window[-1][1], window)).series.values):
            trials[member] = trial._replace(series=truncated.series)
    return trials


def is_significant(analysis: TrialAnalysis, policy: ResolvedPolicy) -> bool:
    max_fwer, min_dsr = policy["max_fwer"] or 1, policy["min_dsr"] or 0
    if policy["method"] == "textbook":
        metrics = analysis.assessment.textbook
        return bool(metrics.fwer <= max_fwer and metrics.dsr >= min_dsr)
    passes_fwer = bool(analysis.fwer.value <= max_fwer)
    return passes_fwer and (min_dsr <= NEUTRAL_DSR or bool(analysis.assessment.dsr >= min_dsr))


def _truncate_trial(member: FamilyMember, end: int, window: Window) -> Trial:
    """Return the trial up to `end`, restoring the leading dates that a rolling window dropped."""
    dates = member.stored.series.dates
    assert dates is not None
    start = min((w[0][0] for w in (window, member.window) if w), default=int(dates[0]))
    return member._replace(window=((start, end),)).to_trial()
