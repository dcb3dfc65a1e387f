"""Discounts for the winner of a replayed search within its family. See docs/replay.md."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import scipy

from pytest_overfit.stats.arrays import FloatArray, find_root
from pytest_overfit.stats.null.margins import Margins
from pytest_overfit.trials.alignment import AlignedGroup, align_series, iter_alignments
from pytest_overfit.trials.model import SearchReruns, Trial
from pytest_overfit.utils.formatting import format_count

SEARCH_AXIS_LABEL = "replayed search"
# A trial is derived from search winners if they explain this fraction of its variance.
MIN_R_SQUARED = 0.8
MIN_T_STATISTIC = -3.5
MIN_REPORTED_DISCOUNT = 0.005


def get_search_reruns(trial: Trial) -> SearchReruns | None:
    return trial.replay.search if trial.replay else None


def align_trials(trials: Sequence[Trial]) -> list[AlignedGroup]:
    """Return aligned groups, with a separate one for each search, which makes it independent.

    Winners that are all long the market are correlated, but their p-values exclude market drift.
    """
    search_indices = [i for i, trial in enumerate(trials) if get_search_reruns(trial)]
    other_indices = sorted(set(range(len(trials))).difference(search_indices))
    axes = [
        axis._replace(members=[other_indices[member] for member in axis.members])
        for axis in align_series([trials[i].series for i in other_indices])
    ]
    return axes + [
        AlignedGroup(SEARCH_AXIS_LABEL, [i], align_series([trials[i].series])[0].panel)
        for i in search_indices
    ]


def compute_search_p_value(trial: Trial, search: SearchReruns, mean: float) -> float:
    """Return the rerun p-value of `trial`, whose excess return after all deductions is `mean`."""
    # Under the null, Sharpe ratios are larger on a subset of the periods.
    coverage = min(len(trial.series.observed) / search.periods, 1)
    return search.compute_p_value(mean / (search.volatility or np.inf) * np.sqrt(coverage))


def compute_t_discounts(trials: list[Trial], margins: Margins, errors: FloatArray) -> FloatArray:
    """Return the amount to subtract from each trial's t-statistic for replayed searches.

    A winner's t is reduced, never raised, to the t whose tail is the rerun p-value of its mean
    after any rate, cost or factors. Any other trial is discounted by its loadings on the winners
    that explain it, times their discounts. `errors` are the standard errors of the means.
    """
    discounts, mean_discounts = np.zeros(len(trials)), {}
    for i, trial in enumerate(trials):
        if (search := get_search_reruns(trial)) and search.volatility and errors[i]:
            t = float(margins.t[i])
            p_value = compute_search_p_value(trial, search, t * errors[i])
            discounts[i] = t - _solve_t_for_tail(margins.select_trials([i]), p_value)
            mean_discounts[i] = min(discounts[i], max(t, 0)) * errors[i]
    if not any(mean_discounts.values()):
        return discounts
    groups = defaultdict(list)
    for i, trial in enumerate(trials):
        if i not in mean_discounts and errors[i]:
            groups[id(trial.series.dates), len(trial.series.values)].append(i)
    for members in groups.values():
        target = trials[members[0]].series
        aligned = [
            (row, discount * np.count_nonzero(row) / np.count_nonzero(trials[i].series.observed))
            for i, discount in mean_discounts.items()
            for pair in iter_alignments(target, trials[i].series)
            if len(row := np.nan_to_num(pair.right)) == len(target.values)
        ]
        if not aligned:
            continue
        rows, row_discounts = map(np.array, zip(*aligned, strict=True))
        rows -= rows.mean(axis=1, keepdims=True)
        q, r = np.linalg.qr(rows.T)
        for i in members:
            centered = np.nan_to_num(trials[i].series.values)
            centered = centered - centered.mean()
            projection, min_explained = centered @ q, MIN_R_SQUARED * (centered @ centered)
            if projection @ projection >= min_explained:
                loadings, residual = scipy.optimize.nnls(r, projection)
                if projection @ projection - residual**2 >= min_explained:
                    discounts[i] = loadings @ row_discounts / errors[i]
    return discounts


def estimate_search_bias(trial: Trial, discount: float, annual_scale: float) -> float:
    """Return the mean annual Sharpe ratio of the search on placebos, clipped to [0, `discount`]."""
    search = get_search_reruns(trial)
    bias = np.mean(search.placebos) * annual_scale if search and search.placebos else discount
    return float(np.clip(bias, 0, discount))


def iter_replay_notes(
    trial: Trial, sharpe: float, discounted: float, p_value: float | None
) -> Iterator[str]:
    """Yield notes on the replay of `trial`, and on why its `sharpe` counts as `discounted`."""
    effect = f"its Sharpe ratio of {sharpe:.2f} counts as {discounted:.2f}"
    if not (search := get_search_reruns(trial)):
        if discounted < sharpe - MIN_REPORTED_DISCOUNT:
            yield f"It largely repeats the winner of a replayed search, so {effect}."
    elif not search.placebos:
        yield "Its search was not rerun, since the winner could not pass as it is."
    else:
        advice = (
            "A narrower search or a longer history lowers the expected max Sharpe."
            if search.is_final
            else "The reruns stopped at what the gate and the family then needed. If they now "
            "need more, the next run adds them, up to max_reruns."
        )
        reruns = format_count(len(search.placebos), "placebo market")
        yield (
            f"Its search was rerun on {reruns}. Its returns, after any deductions, have p = "
            f"{p_value or 1:.2g} among those, so {effect}. {advice}"
        )


def _solve_t_for_tail(marginal: Margins, tail: float) -> float:
    def compute_residual(t: float) -> float:
        shifted = marginal._replace(t=np.array([t]))
        return float(shifted.compute_tails(float(shifted.score[0]))[0]) - tail

    t = float(marginal.t[0])
    if t <= MIN_T_STATISTIC or compute_residual(t) >= 0:
        return t
    # Rounding down keeps the tail at or above the p-value.
    return -find_root(lambda x: -compute_residual(-x), -t, -MIN_T_STATISTIC, 1e-9)
