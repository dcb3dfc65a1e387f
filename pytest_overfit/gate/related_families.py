"""Other families that count against a claim, because their returns explain it on its dates."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pytest_overfit.gate.context import RunContext
from pytest_overfit.ledger.catalogue import StoredTrial, iter_series
from pytest_overfit.ledger.suite_state import FamilyMember
from pytest_overfit.stats.arrays import FloatArray, iter_slices
from pytest_overfit.stats.relatedness import FamilyComparison, RowLoader
from pytest_overfit.trials.alignment import (
    LAGS,
    Axis,
    list_axes,
    project_series,
    resample_series,
    shift_values,
)
from pytest_overfit.trials.model import Series

# The approximate number of trials used to estimate a family's common factor.
TRIAL_SAMPLE_SIZE = 150
CHUNK_VALUES = 400_000

type ClaimedTrial = tuple[FamilyMember, tuple[str, ...]]
"""A claimed trial and the families in which it is recorded."""


class RelatedFamily(NamedTuple):
    family: str
    n_trials: int
    """The number of its trials that are not in the claim's families."""
    r_squared: float | None
    """The claimed trial's R-squared on it, alone or in a blend. None if it contains the trial."""


def find_related_families(
    claims: Sequence[ClaimedTrial], context: RunContext
) -> list[list[RelatedFamily]]:
    """Return each claim's related families, in one pass per set of families and periods."""
    groups = context.trial_groups
    related: list[list[RelatedFamily]] = [[] for _ in claims]
    batches: dict[tuple[tuple[str, ...], Hashable], list[int]] = defaultdict(list)
    for index, (member, families) in enumerate(claims):
        if groups.keys() - set(families):
            values, dates, _ = member.to_trial().series
            batches[families, len(values) if dates is None else dates.tobytes()].append(index)
    for (families, _), batch in batches.items():
        claim_groups = [groups[name] for name in families if name in groups]
        counted = {stored for group in claim_groups for stored in group.counted}
        counts = {name: len(set(group.counted) - counted) for name, group in groups.items()}
        others = {name: groups[name].with_returns for name in groups if counts[name]}
        members = [claims[index][0] for index in batch]
        base_trials = [stored for group in claim_groups for stored in group.with_returns]
        results = _compute_r_squared(members, base_trials, others)
        for index, r2 in zip(batch, results, strict=True):
            related[index] = [RelatedFamily(name, counts[name], r2[name]) for name in sorted(r2)]
    return related


def _compute_r_squared(
    members: list[FamilyMember],
    base_trials: list[StoredTrial],
    others: dict[str, list[StoredTrial]],
) -> list[dict[str, float | None]]:
    """Return, for each member, the families that explain it on any axis and at any lag."""
    series = [member.to_trial().series for member in members]
    r_squared: list[dict[str, float | None]] = [{} for _ in members]
    axes, dates_by_key = [Axis()], {}

    def stream_series(trials: Iterable[StoredTrial]) -> Iterator[Series]:
        for _, source in iter_series(trials):
            if (key := (id(source.dates), len(source.values))) not in dates_by_key:
                dates_by_key[key] = source.dates
                axes.extend(axis for axis in list_axes(series[0], source) if axis not in axes)
            yield source

    for axis in axes:  # `stream_series` appends an axis for each new frequency or length.
        resampled = [resample_series(s, axis.frequency) for s in series]
        targets = np.array([shift_values(s.values, lag) for s in resampled for lag in LAGS])

        def project_trials(
            trials: Iterable[StoredTrial], target: Series = resampled[0], axis: Axis = axis
        ) -> FloatArray:
            return project_series(stream_series(trials), target, axis)

        for target, name, share in _explain_targets(targets, project_trials, base_trials, others):
            r_squared[target // len(LAGS)].setdefault(name, share)
    for member, by_family in zip(members, r_squared, strict=True):
        by_family |= {name: None for name, trials in others.items() if member.stored in trials}
    return r_squared


def _explain_targets(
    targets: FloatArray,
    project_trials: Callable[[Iterable[StoredTrial]], FloatArray],
    base_trials: list[StoredTrial],
    others: dict[str, list[StoredTrial]],
) -> Iterator[tuple[int, str, float]]:
    """Yield `(target_index, family, r_squared)` for each single family, then for blends."""

    def add_trials(comparison: FamilyComparison, trials: list[StoredTrial]) -> RowLoader:
        for chunk in iter_slices(len(trials), CHUNK_VALUES // targets.shape[1] + 1):
            comparison.add_trials(project_trials(trials[chunk]))
        return lambda indices: project_trials(trials[index] for index in indices)

    samples = {}
    for name, trials in others.items():
        sample = project_trials(trials[:: len(trials) // TRIAL_SAMPLE_SIZE + 1])
        if (comparison := FamilyComparison(targets, [sample])).has_enough_periods:
            samples[name], get_rows = sample, add_trials(comparison, trials)
            for target in range(len(targets)):
                if share := comparison.compute_explained_share(target, get_rows):
                    yield target, name, share
    if samples and len(samples) + (len(base_trials) > 1) > 1:
        names, trial_lists = list(samples), [*(others[name] for name in samples), base_trials]
        families = np.repeat(np.arange(len(trial_lists)), [len(trials) for trials in trial_lists])
        comparison = FamilyComparison(targets, list(samples.values()))
        get_rows = add_trials(comparison, [stored for trials in trial_lists for stored in trials])
        for target in range(len(targets)):
            if blend := comparison.find_contributors(target, get_rows, families, len(names)):
                yield from ((target, names[index], blend[1]) for index in blend[0])
