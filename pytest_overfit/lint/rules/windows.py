"""Rules about the dates on which a claim is judged."""

from collections.abc import Iterator

import numpy as np

from pytest_overfit.gate.checks import LedgerClaimContext
from pytest_overfit.lint.project import register_rule
from pytest_overfit.stats.arrays import FloatArray
from pytest_overfit.trials.alignment import align_pair
from pytest_overfit.trials.model import Series, Trial
from pytest_overfit.trials.similarity import compare_series
from pytest_overfit.utils.formatting import format_count

MAX_WINDOW_T_GAIN = 0.25
# A window that keeps this fraction of its length is rolling, not truncated.
MIN_LENGTH_RATIO = 0.9
MAX_COMPARED_TRIALS = 30


@register_rule("OF304", "flattering-window", "Record the whole history.", "error")
def check_window_selection(claim: LedgerClaimContext) -> Iterator[str]:
    member = claim.member
    current, full = member.to_trial().series, member._replace(window=()).to_trial().series
    candidates = [("this trial", full)] if _is_truncated(claim, current, full) else []
    for trial in _find_longer_trials(claim):
        if _is_censored_copy(trial.series, current):
            candidates.append((f"'{trial.label}'", trial.series))
    for label, series in candidates:
        claimed, complete = current.observed, series.observed
        if _compute_t_statistic(claimed) >= _compute_t_statistic(complete) + MAX_WINDOW_T_GAIN:
            sharpes = [
                _compute_t_statistic(x) / np.sqrt(len(x)) * claim.analysis.annual_scale
                for x in (claimed, complete)
            ]
            yield (
                f"the claim leaves out {np.count_nonzero(complete) - np.count_nonzero(claimed):,} "
                f"of the {len(complete):,} periods recorded for {label}. Its Sharpe ratio is "
                f"{sharpes[0]:.2f} without them, and {sharpes[1]:.2f} on all"
            )
            return


@register_rule(
    "OF305",
    "rechecked-until-passed",
    "Wait for more evidence, or claim it on a holdout with an end date fixed in advance.",
    explains_verdict=True,
)
def check_repeated_testing(claim: LedgerClaimContext) -> Iterator[str]:
    test = claim.sequential_test
    if test and claim.metrics.fwer * test.alpha_fraction <= (claim.policy["max_fwer"] or 0):
        yield (
            f"the search fell short {test.describe_first_data()}. Each of the "
            f"{format_count(len(test.looks) - 1, 'look')} since inflated the error rate, so this "
            f"one gets {test.alpha_fraction:.0%} of the usual level"
        )


def _is_truncated(claim: LedgerClaimContext, current: Series, full: Series) -> bool:
    """Return whether `current` is a subset of `full` other than a rolling window.

    A rolling window keeps its length, has no gaps and ends on the latest date.
    """
    # Monitoring tests the dates that follow an approval.
    if claim.is_approved or full.dates is None or len(current.values) == len(full.values):
        return False
    window = claim.member.window
    if len(window) > 1 or window[0][1] != full.dates[-1]:
        return True
    others = {look.window for look in claim.context.list_looks(claim.member.stored)} - {window}
    lengths = [
        np.diff(np.searchsorted(full.dates, [(first, last + 1) for first, last in other])).sum()
        for other in others
        if other
    ]
    return bool(len(current.values) < MIN_LENGTH_RATIO * max(lengths, default=len(full.values)))


def _find_longer_trials(claim: LedgerClaimContext) -> list[Trial]:
    """Return the trials most likely to be longer copies of the claimed trial."""
    analysis, family = claim.analysis, claim.analysis.family
    if analysis.unjudged_reason:
        return []
    if family.adjustments.factors or analysis.incumbent:  # These leave no period at zero.
        indices = np.arange(len(family.trials))
    else:
        indices = np.flatnonzero(analysis.profile.trades > analysis.profile.trades[analysis.index])
    if len(indices) > MAX_COMPARED_TRIALS:
        correlations = family.search.get_correlations(analysis.index)[indices]
        indices = indices[np.argsort(-correlations, kind="stable")[:MAX_COMPARED_TRIALS]]
    return [family.recorded[index] for index in family.input_indices[indices].tolist()]


def _is_censored_copy(full: Series, part: Series) -> bool:
    """Return whether `part` is `full` on a shorter range, or with its worst periods masked.

    A filter also equals its base strategy wherever it trades, but it skips more than the worst
    periods, and records them as zeros.
    """
    returns, aligned, _ = align_pair(full, part)
    present = np.flatnonzero(~np.isnan(aligned))
    if len(returns) < len(full.values) or 2 * len(present) <= len(part.observed):
        return False
    span = slice(present[0], present[-1] + 1)
    actual, expected = aligned[span], np.nan_to_num(full.values[span])
    masked = (np.nan_to_num(actual) == 0) & (expected != 0)
    pair = Series(expected[~masked]), Series(np.nan_to_num(actual[~masked]))
    if not (compare_series(*pair, exact=True).is_same_strategy and expected[~masked].any()):
        return False
    if not masked.any():
        return len(actual) < MIN_LENGTH_RATIO * len(full.observed)
    has_few_gaps = np.isnan(actual[masked]).all() and masked.mean() < 1 - MIN_LENGTH_RATIO
    highest, n_masked = expected[masked].max(), masked.sum()
    are_worst = n_masked > 1 and highest < 0 and (expected <= highest).sum() <= 2 * n_masked
    return bool(has_few_gaps or are_worst)


def _compute_t_statistic(returns: FloatArray) -> float:
    return float(returns.mean() / returns.std() * np.sqrt(len(returns))) if returns.std() else 0.0
