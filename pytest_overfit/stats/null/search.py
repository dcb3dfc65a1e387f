"""A family's trials, reduced to the inputs and cached draws of its joint null."""

from collections.abc import Sequence

import numpy as np

from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.stats.null.blend import BlendDetector
from pytest_overfit.stats.null.effective import simulate_k_eff
from pytest_overfit.stats.null.group import Group, build_group
from pytest_overfit.stats.null.margins import Margins
from pytest_overfit.stats.null.rounds import RoundModel, Schedule
from pytest_overfit.stats.null.sampling import Estimate, Stream, draw_independent_max
from pytest_overfit.stats.profile import Panel, Profile, standardise_panel
from pytest_overfit.stats.spectrum import find_ratio_outliers


class Search:
    """Mutually independent panels, whose trials are indexed consecutively."""

    def __init__(self, panels: Sequence[Panel], schedule: Schedule) -> None:
        self._schedule = schedule
        standardised = [standardise_panel(panel) for panel in panels]
        self.profile = Profile.from_parts([panel.profile for panel in standardised])
        offsets = np.cumsum([0, *(panel.n_trials for panel in panels)]).tolist()
        active = [i for i, panel in enumerate(standardised) if panel.period_mask.any()]
        # Assign random streams by content, so that the order of `panels` has no effect.
        active.sort(key=lambda i: _compute_signature(standardised[i].profile))
        self.groups: list[Group] = []
        self._models: dict[tuple[int, int], tuple[Margins, RoundModel, BlendDetector]] = {}
        self._maxima: dict[tuple[int, int], FloatArray] = {}
        self._correlation_cache: tuple[int, FloatArray] = (-1, np.empty(0))
        # For each trial, its group and its row there; -1 if it is flat.
        self.group_index, self.row_index = np.full((2, offsets[-1]), -1)
        for stream, i in enumerate(active):
            self.groups.append(build_group(standardised[i], offsets[i], stream + 1))
            trials = self.groups[-1].trials
            self.row_index[trials] = self.groups[-1].rows
            self.group_index[trials] = np.where(self.row_index[trials] < 0, -1, stream)
        self.joint_groups = [group for group in self.groups if len(group.members) > 1]
        self.singletons = [group.members[0] for group in self.groups if len(group.members) == 1]
        self.distinct_trials = np.concatenate([np.empty(0, int), *(g.members for g in self.groups)])
        self.is_ratio_outlier = find_ratio_outliers(
            self.profile.long_run_ratio, self.profile.dimension, self.distinct_trials
        )

    def get_models(self, index: int, margins: Margins) -> tuple[RoundModel, BlendDetector]:
        """Return the selection models of group `index`, cached by the identity of `margins`."""
        if (key := (index, id(margins))) not in self._models:
            group = self.groups[index]
            # A row dates from the first of its duplicates.
            order = np.argsort(self._schedule.positions[group.trials])
            rows, first = np.unique(group.rows[order], return_index=True)
            schedule = self._schedule.select_trials(order[first[rows >= 0]] + group.trials.start)
            inputs = group, margins.select_trials(group.members), schedule
            self._models[key] = margins, RoundModel(*inputs), BlendDetector(*inputs)
        return self._models[key][1:]

    def draw_max_z(self, batch: int, draws: int) -> FloatArray:
        """Draw the maximum normal deviate, with shape (blocks, antithetic pair, draws)."""
        if (batch, draws) not in self._maxima:
            maxima = draw_independent_max(len(self.singletons), Stream.SINGLETONS, batch, draws)
            for group in self.joint_groups:
                tiles = group.normals.get_batch(batch, draws).iter_tiles(len(group.members))
                for block, _, z in tiles:
                    np.maximum(maxima[block], [z.max(axis=0), -z.min(axis=0)], out=maxima[block])
            self._maxima[batch, draws] = maxima
        return self._maxima[batch, draws]

    def estimate_k_eff(
        self, independent: int = 0, thresholds: Sequence[float] = (), precision: float | None = None
    ) -> Estimate:
        """Estimate M^-1(E[max Z^2]) (Vertox), with `independent` additional trials."""
        normals = [group.normals for group in self.groups]
        return simulate_k_eff(normals, independent, thresholds, precision)

    def get_loadings(self, trials: IntArray) -> FloatArray:
        """Return unit rows whose products are the correlations of `trials`, all of one group."""
        group = self.groups[int(self.group_index[trials[0]])]
        return np.asarray(group.normals.loadings[self.row_index[trials]])

    def get_correlations(self, trial: int) -> FloatArray:
        """Return every trial's correlation with `trial`, which must not be flat."""
        if self._correlation_cache[0] != trial:
            aligned = self.get_aligned_trials(trial)
            loadings = self.groups[int(self.group_index[trial])].normals.loadings
            correlations = np.zeros(len(self.group_index))
            by_row = loadings @ loadings[self.row_index[trial]]
            correlations[aligned] = by_row[self.row_index[aligned]]
            self._correlation_cache = (trial, correlations)
        return self._correlation_cache[1]

    def get_aligned_trials(self, trial: int) -> IntArray:
        """Return the non-flat trials on the time axis of `trial`, including itself."""
        groups = self.group_index
        return np.flatnonzero((groups == groups[trial]) & (groups >= 0))


def _compute_signature(profile: Profile) -> tuple[int, float]:
    varying = profile.select_trials(profile.sd > 0)
    return int(varying.observations.max()), round(float(np.abs(varying.mean / varying.sd).max()), 9)
