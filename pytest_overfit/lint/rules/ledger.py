"""Rules that compare a claim with the rest of the ledger: other families and its approval."""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from pytest_overfit.gate.approvals import CURRENT_KEYS, is_enforced
from pytest_overfit.gate.checks import LedgerClaimContext
from pytest_overfit.gate.history import check_lowered_turnover, check_unseeded
from pytest_overfit.gate.verdict import FamilySummary
from pytest_overfit.ledger.catalogue import StoredTrial, iter_series
from pytest_overfit.ledger.membership import is_unrecorded
from pytest_overfit.lint.project import register_rule
from pytest_overfit.policy.registry import Threshold
from pytest_overfit.trials.alignment import align_pair
from pytest_overfit.trials.dates import format_date
from pytest_overfit.trials.model import Series
from pytest_overfit.trials.params import redact_name
from pytest_overfit.trials.similarity import (
    MATCH_TOLERANCE,
    NEAR_DUPLICATE_CORRELATION,
    compare_series,
)
from pytest_overfit.utils.formatting import format_count, format_truncated_list

MAX_COMPARED_TRIALS = 1000
MIN_SAMPLE_SIZE = 20
HOLDOUT_PATTERN = re.compile(r"hold.?out|out.?of.?sample|(?<![a-z])oos(?![a-z])", re.IGNORECASE)


def _iter_other_families(
    claim: LedgerClaimContext, skipped: Collection[str]
) -> Iterator[tuple[str, list[StoredTrial]]]:
    """Yield each family not in `skipped`, with its trials that no `skipped` family contains."""
    families = claim.context.membership.families
    others = [(name, trials) for name, trials in families.items() if name not in skipped]
    counted = {stored for name in skipped if others for stored in families.get(name, [])}
    for name, trials in others:
        if uncounted := [stored for stored in trials if stored not in counted]:
            yield name, uncounted


def _sample_trials(trials: list[StoredTrial], claim: LedgerClaimContext) -> list[StoredTrial]:
    """Return the `trials` with the claimed parameters, and an evenly spaced sample of all."""
    matches = [stored for stored in trials if stored.key[1] == claim.member.stored.key[1]]
    size = max(MAX_COMPARED_TRIALS // len(claim.context.membership.families), MIN_SAMPLE_SIZE)
    sample = {*matches[:size], *trials[:: len(trials) // size + 1]}
    return sorted(sample, key=lambda stored: (stored.time, stored.id))


@register_rule(
    "OF301",
    "family-split",
    "Record one search in one family, or claim it on dates that the other never saw.",
    explains_verdict=True,
)
def check_split_family(claim: LedgerClaimContext) -> Iterator[str]:
    for name, n_trials, r_squared in claim.related:
        if r_squared is not None:
            yield (
                f"family '{name}' explains {r_squared:.0%} of the claimed trial on the dates that "
                f"they share, and adds {format_count(n_trials, 'trial')} to the count"
            )
    series = claim.member.to_trial().series
    for name, trials in _iter_other_families(claim, claim.families):
        sample = iter_series(_sample_trials(trials, claim))
        comparisons = [compare_series(series, other) for _, other in sample]
        overlapping = [c for c in comparisons if 2 * c.overlap > len(series.observed)]
        rho = max((abs(c.correlation) for c in overlapping), default=0)
        if rho >= NEAR_DUPLICATE_CORRELATION:
            yield (
                f"family '{name}' has a near-copy of the claimed trial (correlation {rho:.2f}), "
                f"and its {format_count(len(trials), 'other trial')} do not count here"
            )


@register_rule(
    "OF302",
    "family-renamed",
    "Claim the trial in the family that found it, or on a holdout.",
    explains_verdict=True,
)
def check_renamed_family(claim: LedgerClaimContext) -> Iterator[str]:
    for name, n_trials, r_squared in claim.related:
        if r_squared is None:
            yield (
                f"the claimed trial is in family '{name}' too, which adds "
                f"{format_count(n_trials, 'trial')} to the count"
            )


@register_rule(
    "OF320",
    "recorded-nothing",
    "Record before any skip or assertion. Leave a combination that was never tried out of the "
    "parameters, or give it pytest.mark.skip; then run pytest-overfit ledger retire "
    '--unrecorded --reason "...".',
    explains_verdict=True,
)
def check_unrecorded_cases(claim: LedgerClaimContext) -> Iterator[str]:
    members = claim.members if claim.analysis.family.n_without_returns else []
    attempts = [member.stored for member in members if member.stored.is_attempt]
    if cases := [stored.origins[-1].test for stored in attempts if is_unrecorded(stored)]:
        yield (
            f"{format_count(len(cases), 'case')} ran and recorded nothing, so each counts as an "
            f"independent trial ({format_truncated_list(cases)})"
        )


@register_rule(
    "OF306",
    "holdout-overlap",
    "Start the holdout after the last date that the search saw.",
    "error",
)
def check_holdout_overlap(claim: LedgerClaimContext) -> Iterator[str]:
    series, claimed = claim.member.to_trial().series, claim.member.stored
    if series.dates is None:
        return
    related = {other.family for other in claim.related}
    primary = set(claim.families) - related
    is_holdout = any(map(HOLDOUT_PATTERN.search, primary))
    for name, trials in _iter_other_families(claim, primary):
        if HOLDOUT_PATTERN.search(name):
            continue
        # A related family of one trial, such as a benchmark, is not a search.
        if is_holdout and name in related and len(trials) > 1:
            yield f"the search in family '{name}' saw the holdout's dates, and explains its returns"
            continue
        for stored, other in iter_series(_sample_trials(trials, claim)):
            if (dates := other.dates) is None:
                continue
            comparison = compare_series(other, series, exact=True)
            starts_later = series.dates[0] > dates[0] and stored.key[1] == claimed.key[1]
            if comparison.is_same_strategy and (is_holdout or starts_later):
                last_date = format_date(min(dates[-1], series.dates[-1]))
                yield (
                    f"the holdout shares {format_count(comparison.overlap, 'period')} with the "
                    f"search in family '{name}', up to {last_date}"
                )
                break


@register_rule(
    "OF303",
    "unclaimed-family",
    "Add a claim, or record these trials in the family of the claim that they led to.",
    scope="families",
)
def check_unclaimed_families(families: Sequence[FamilySummary]) -> Iterator[str]:
    # The search that precedes a holdout is expected to have no claim.
    if any(family.gated and HOLDOUT_PATTERN.search(family.name) for family in families):
        return
    for family in families:
        if not (family.gated or family.withdrawn):
            count_text = format_count(family.n_trials, "trial")
            yield f"family '{family.name}' has {count_text} and no claim"


@register_rule(
    "OF401",
    "approval-lapsed",
    "Restore the approved code and data, or keep the approved trial with selected=True. Otherwise "
    "run pytest-overfit approve or pytest-overfit withdraw on the claim.",
    "error",
    scope="approval",
)
def check_lapsed_approval(claim: LedgerClaimContext) -> Iterator[str]:
    matched = claim.approval
    if not matched or matched.covers_claim:
        return
    approved, approval = matched.member, matched.event.approval
    if matched.challenger:
        cause = f"'{matched.challenger.to_trial().label}' is new, and stronger"
    else:
        versions = (c for c in matched.candidates if c.stored.key == approved.stored.key)
        current = next(versions, claim.member).to_trial()
        difference = _describe_difference(approved.to_trial().series, current.series)
        cause = f"'{current.label}' {difference}"
        if current.replay and current.replay.search:
            cause += ". If its search now finds other parameters, give the approved ones as params="
    yield (
        f"the approval of '{redact_name(approval.verdict.label)}' by {approval.by} on "
        f"{matched.event.time[:10]} does not cover what is recorded now. {cause}"
    )


@register_rule(
    "OF402",
    "policy-tightened",
    "Have it approved again under today's policy, or lock the value to apply it.",
    scope="approval",
)
def check_tightened_policy(claim: LedgerClaimContext) -> Iterator[str]:
    if not (claim.approval and claim.is_approved):
        return
    approval = claim.approval.event.approval
    metrics = {check.name: check.value for check in approval.checks}
    for name, key in claim.context.policy.keys.items():
        old, new = approval.policy.get(name, key.default), claim.approval.current_policy[name]
        is_applied = name in CURRENT_KEYS or is_enforced(name, claim.context.policy)
        if is_applied or key.written_in == "top level" or not key.is_loosened(new, old):
            continue
        old_text, new_text = ("off" if value is None else value for value in (old, new))
        message = f"{name} was {old_text} at the approval, and is now {new_text}"
        if isinstance(key, Threshold):
            metric = key.get_metric(claim) if metrics.get(name) is None else metrics[name]
            if metric is not None and not isinstance(metric, str):
                verb = "meets" if key.is_within_limit(metric, new) else "misses"
                message += f", which its approved {key.label} of {metric:.3g} {verb}"
        yield message


def _describe_difference(approved: Series, current: Series) -> str:
    before, after, dates = align_pair(approved, current, exact=True).drop_missing()
    if not len(before):
        return "shares none of the approved periods"
    differences = np.abs(after - before)
    rows = np.flatnonzero(differences > min(MATCH_TOLERANCE * before.std(), differences.max() / 2))
    if not len(rows):
        return f"has only {len(before):,} of the {len(approved.observed):,} approved periods"
    peak = differences.argmax()
    first, last, largest = (
        f"position {row}" if dates is None else format_date(dates[row])
        for row in (rows[0], rows[-1], peak)
    )
    return (
        f"differs in {format_count(len(rows), 'period')} from {first} to {last}, most on "
        f"{largest} ({before[peak]:.4g} then, {after[peak]:.4g} now)"
    )


register_rule(
    "OF321",
    "turnover-lowered",
    "Record the turnover that the backtest really has. If the earlier figure was wrong, add "
    "a waiver that says so.",
    "error",
)(check_lowered_turnover)
register_rule(
    "OF324",
    "unseeded-backtest",
    "Seed it, and retire the earlier versions with the printed command.",
    explains_verdict=True,
)(check_unseeded)
