"""Replay inside a test: rerun counts from the policy, the family's size and its approvals."""

import math
import sys
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import pytest

from pytest_overfit.analysis.family import Adjustments
from pytest_overfit.gate.approvals import get_approved_member, read_assessment
from pytest_overfit.gate.context import (
    deduplicate_searches,
    get_default_family,
    get_settings,
    is_replayed_search,
)
from pytest_overfit.gate.sequential_testing import BASE_ALPHA_FRACTION
from pytest_overfit.inputs.conversion import read_factors
from pytest_overfit.ledger.membership import Membership
from pytest_overfit.ledger.snapshot import LedgerSnapshot
from pytest_overfit.placebo.replay import (
    GateContext,
    ReplayRequest,
    attach_result,
    is_reproducible,
    rerun_search,
    run_candidates,
    run_replay,
)
from pytest_overfit.placebo.runner import BacktestSpec, CertificationError
from pytest_overfit.plugin.tracking import CallSite
from pytest_overfit.policy.schema import SourceLocation
from pytest_overfit.project.source_index import ProjectFiles
from pytest_overfit.stats.arrays import ignore_underflow
from pytest_overfit.trials.model import Recording, SearchReruns, Series, Trial
from pytest_overfit.trials.similarity import compare_revision
from pytest_overfit.utils.constants import MARKER
from pytest_overfit.utils.errors import LedgerError
from pytest_overfit.utils.progress import show_progress

# The fraction of alpha available to a retest once the sample length has doubled.
RETEST_ALPHA_FRACTION = BASE_ALPHA_FRACTION / (1 + math.log(2))


@dataclass
class FamilyInfo:
    """Cached facts about a family. The ledger is read once per process, and only for a replay."""

    stored_trial_count: int
    test_count: int
    """Collected tests that may record in the family, on any worker."""
    has_failed_look: bool
    """Whether a claim on the family fell short, so that the next one gets a smaller alpha."""
    winners: list[Series]
    """The returns of the stored winners of searches."""
    approved: list[tuple[Series, SearchReruns]]
    """The returns of each approved winner on its approved dates, with its reruns."""


@dataclass
class PendingSearch:
    """A search that may need more reruns if its family grows during the test."""

    recording: Recording
    backtest: BacktestSpec
    max_reruns: int


_FAMILY_INFO_KEY = pytest.StashKey[dict[str, FamilyInfo]]()


class ReplayRunner:
    """`family` is the argument of the `replay` call, or else of its recorder, if any."""

    def __init__(
        self, site: CallSite, family: str | None, trial_counts: Counter[tuple[CallSite, str | None]]
    ) -> None:
        self._site, self._explicit_family, self._trial_counts = site, family, trial_counts
        self._family = str(family or _get_site_family(site))
        policy = site.options.policy  # Raises OverfitError if a remote worker lacks the file.
        path, keywords = _locate_claim(site)
        team = policy.get_team(path)
        self._policy = policy.resolve_claim(team, keywords, SourceLocation(path, 1))
        infos = site.options.config.stash.setdefault(_FAMILY_INFO_KEY, {})
        if self._family not in infos:
            infos[self._family] = self._load_family_info()
        self._family_info = infos[self._family]
        self._stderr = UncapturedStderr(site.options.config)

    @ignore_underflow()
    def run_request(self, request: ReplayRequest) -> tuple[list[Trial], int, BacktestSpec]:
        """Return the trials, the index of the replayed trial, and its backtest."""
        with show_progress(self._stderr):
            file, root = self._policy["factors"], self._site.options.policy.root
            factors = read_factors(root / file) if file else None
            adjustments = Adjustments(self._policy["cost"], factors)
            baseline = run_candidates(request, get_settings(self._policy), adjustments)
            series, info = baseline.trials[baseline.selected_index].series, self._family_info
            is_new = not any(compare_revision(old, series).is_close for old in info.winners)
            approved = (
                search for old, search in info.approved if compare_revision(old, series).is_close
            )
            context = self._build_gate_context(unstored=is_new, unrecorded=True)
            context = replace(context, approved_search=next(approved, None))
            result = run_replay(request, baseline, context)
        return attach_result(baseline, result), baseline.selected_index, baseline.backtest

    def extend_search(self, pending: PendingSearch, executor: Executor | None) -> bool:
        """Add the reruns that the current family size requires. Return whether any were added."""
        trial = pending.recording.trial
        search = trial.replay and trial.replay.search
        if not (trial.replay and search) or search.is_final:
            return False
        context = self._build_gate_context(unstored=False, unrecorded=False)
        count = context.compute_rerun_count(pending.max_reruns)
        if pending.recording.family != self._explicit_family or len(search.placebos) >= count:
            return False
        # A closure over a loop variable may have changed. The next run then adds the reruns.
        with show_progress(self._stderr), suppress(CertificationError):
            if is_reproducible(pending.backtest, search):
                search = rerun_search(pending.backtest, search, count, executor)
                result = trial.replay.model_copy(update={"search": search})
                pending.recording = pending.recording._replace(trial=trial._replace(replay=result))
                return True
        return False

    def _build_gate_context(self, *, unstored: bool, unrecorded: bool) -> GateContext:
        """Use the largest estimate of the family size, which is final only when the run ends."""
        trial_count = sum(
            count
            for (site, family), count in list(self._trial_counts.items())
            if (family or _get_site_family(site)) == self._family
        )
        info, policy = self._family_info, self._policy
        size = max(info.stored_trial_count + unstored, trial_count + unrecorded, info.test_count)
        level = policy["max_fwer"] or 1.0
        level *= RETEST_ALPHA_FRACTION if info.has_failed_look else 1
        return GateContext(
            get_settings(policy),
            level,
            policy["min_dsr"],
            size,
            has_incumbent=bool(policy["incumbent"]),
        )

    def _load_family_info(self) -> FamilyInfo:
        site = self._site
        snapshot = LedgerSnapshot(site.options.ledger, site.options.root, families=())
        if site.options.uses_ledger:
            with suppress(LedgerError):  # The verdict reports the error.
                snapshot.refresh()
        membership = Membership.from_snapshot(snapshot)
        trials, level = membership.families.get(self._family, []), self._policy.level
        has_failed_look = bool(membership.ledger_state.list_failure_times(set(trials), level))
        winners = [stored.series for stored in trials if is_replayed_search(stored)]
        approved = [
            (get_approved_member(event, snapshot.catalogue).to_trial().series, replay.search)
            for event in membership.ledger_state.approved.values()
            if self._family in event.approval.families
            and (replay := read_assessment(event).replay)
            and replay.search
        ]
        items = site.item.session.items if site.item else []
        function = getattr(site.item, "function", site.item)
        # Assume that all cases of a test function pass the same explicit family.
        test_count = sum(
            (self._explicit_family is not None and getattr(item, "function", item) is function)
            or _get_site_family(site._replace(item=item)) == self._family
            for item in items
            if "strategy_trials" in getattr(item, "fixturenames", ())
        )
        stored_count = len(deduplicate_searches(trials, membership.sessions))
        return FamilyInfo(stored_count, test_count, has_failed_look, winners, approved)


def _locate_claim(site: CallSite) -> tuple[str, Mapping[str, Any]]:
    """Return the test's path relative to the rootdir, and the keywords of its closest marker."""
    if (item := site.item) is None:
        return "conftest.py", {}
    source = ProjectFiles(site.options.root).find_source(item.path)
    mark = item.get_closest_marker(MARKER)
    return source or site.options.to_relative_path(item.path), mark.kwargs if mark else {}


def _get_site_family(site: CallSite) -> str:
    path, keywords = _locate_claim(site)
    return get_default_family(site.options.policy, path, keywords.get("family"))


class UncapturedStderr:
    """A stderr stream that bypasses pytest's capture. Output of user code is still captured."""

    def __init__(self, config: pytest.Config) -> None:
        self._capture = config.pluginmanager.get_plugin("capturemanager")

    def isatty(self) -> bool:
        with self._suspend_capture():
            return sys.stderr.isatty()

    def write(self, text: str) -> None:
        with self._suspend_capture():
            print(text, end="", file=sys.stderr, flush=True)

    def flush(self) -> None:
        """Do nothing: `write` already flushes."""

    def _suspend_capture(self) -> AbstractContextManager[Any]:
        return self._capture.global_and_fixture_disabled() if self._capture else nullcontext()
