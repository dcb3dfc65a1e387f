"""A family of trials, aligned and adjusted for costs and factors."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from pytest_overfit.analysis.assessment import Settings
from pytest_overfit.analysis.challengers import Incumbent, compare_sharpes
from pytest_overfit.analysis.replayed_searches import align_trials, compute_t_discounts
from pytest_overfit.inputs.auxiliary_series import Factors
from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray, iter_slices
from pytest_overfit.stats.cscv import Pbo, compute_pbo
from pytest_overfit.stats.null.joint import compute_adjusted_p_values
from pytest_overfit.stats.null.margins import Margins, compute_standard_error
from pytest_overfit.stats.null.rounds import Schedule
from pytest_overfit.stats.null.sampling import Estimate
from pytest_overfit.stats.null.search import Search
from pytest_overfit.stats.profile import is_varying
from pytest_overfit.stats.regression import hedge_factors
from pytest_overfit.trials.alignment import align_series
from pytest_overfit.trials.dates import DEFAULT_PERIODS_PER_YEAR, infer_periods_per_year
from pytest_overfit.trials.model import Series, Trial
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_truncated_list

CHUNK_VALUES = 250_000
MIN_RESIDUAL_PERIODS = 10
# Two values this far apart prove that a series is not constant.
DISTINCT_RTOL, DISTINCT_ATOL = 1e-3, 1e-9


class Adjustments(NamedTuple):
    cost: float = 0.0
    """Per unit of turnover."""
    factors: Factors | None = None
    incumbent: Incumbent | None = None

    def deduct_cost(self, trial: Trial) -> Trial:
        """Return `trial` net of the cost not yet paid, which needs its turnover."""
        series, unpaid_cost = trial.series, self.cost - trial.metadata.cost_paid
        if unpaid_cost <= 0 or series.turnover is None or trial.metadata.net:
            return trial
        net = series._replace(values=series.values - unpaid_cost * series.turnover)
        return trial._replace(series=net).update_metadata(cost_paid=self.cost)


NO_ADJUSTMENTS = Adjustments()


def _group_by_periods(trials: list[Trial]) -> list[list[int]]:
    keys: dict[int, bytes] = {}
    groups: dict[tuple[bool, bytes], list[int]] = defaultdict(list)
    for index, trial in enumerate(trials):
        values, dates, _ = trial.series
        if dates is not None and id(dates) not in keys:
            keys[id(dates)] = dates.tobytes()
        key = np.isnan(values).tobytes() if dates is None else keys[id(dates)]
        groups[dates is None, key].append(index)
    return list(groups.values())


def _make_restrictor(template: Series, mask: BoolArray) -> Callable[[Series], Series]:
    """Return a function that keeps the periods in `mask`. Its results share one array of dates."""
    if template.dates is None:
        return lambda series: series._replace(values=np.where(mask, series.values, np.nan))
    dates = template.dates[mask]
    return lambda series: series.take(mask)._replace(dates=dates)


def build_schedule(trials: Sequence[Trial], rounds: IntArray | None) -> Schedule:
    """Return the declared `rounds`, or else a round for each session and each adaptive trial."""
    if rounds is not None:
        return Schedule(rounds, np.arange(len(trials)), is_declared=True)
    sessions = np.unique([trial.session_time for trial in trials], return_inverse=True)[1]
    order = np.argsort(sessions, kind="stable")
    is_adaptive = np.array([trial.metadata.adaptive for trial in trials])[order]
    is_new_round = (np.diff(sessions[order]) > 0) | is_adaptive[1:] | is_adaptive[:-1]
    positions = np.argsort(order)
    return Schedule(np.append(0, np.cumsum(is_new_round))[positions], positions)


class TrialStatistics(NamedTuple):
    """Per-trial arrays of a family, under one `Settings`."""

    periods_per_year: FloatArray
    sharpes: FloatArray
    """Annual."""
    t_statistics: FloatArray
    """The IID t-statistics, which select the best trial; -inf for a flat trial."""
    margins: Margins
    t_discounts: FloatArray
    """The discounts for replayed searches, already applied to `t_statistics` and `margins`."""


class Family:
    """The trials of one family, net of the cost and hedged of the factors in `adjustments`.

    `trials` holds those with returns, in the order of `search`. `input_indices` maps them to
    `recorded`, the unadjusted input. `rounds` has a non-decreasing integer for each input trial.
    With an incumbent, `trials` holds the differences from it, and `own_trials` the returns.
    """

    def __init__(
        self,
        trials: Sequence[Trial],
        adjustments: Adjustments = NO_ADJUSTMENTS,
        rounds: IntArray | None = None,
    ) -> None:
        with_returns = np.flatnonzero([len(trial.series.values) for trial in trials])
        if not len(with_returns):
            raise OverfitError("no trial has any returns")
        self.adjustments, self.recorded, factors = adjustments, trials, adjustments.factors
        self.trials: list[Trial] = [trials[i] for i in with_returns.tolist()]
        if adjustments.cost:
            self.trials = list(map(adjustments.deduct_cost, self.trials))
        self.loadings = np.zeros((len(self.trials), len(factors.names) if factors else 0))
        self.se_inflation = np.ones(len(self.trials))
        """The factor by which estimating its loadings inflates each trial's standard error."""
        self.uncovered_counts = np.zeros(len(self.trials), int)
        """Each trial's number of returns for which the factors have no value."""
        self.comparisons = np.tile([0.0, 0.0, 1.0], (len(self.trials), 1))
        """Per period: each trial's Sharpe ratio, the incumbent's, and their difference's sd."""
        errors: dict[int, str] = {}

        def adjust_groups(adjust: Callable[[list[int]], None]) -> None:
            for indices in _group_by_periods(self.trials):
                try:
                    adjust(indices)
                except OverfitError as error:
                    errors.update({index: str(error) for index in indices if index not in errors})

        if factors:
            adjust_groups(partial(self._hedge_trials, factors=factors))
        own_trials = list(self.trials)
        if incumbent := adjustments.incumbent:
            (baseline,) = Family([incumbent.trial], adjustments._replace(incumbent=None)).trials
            adjust_groups(partial(self._subtract_incumbent, incumbent=incumbent, baseline=baseline))
        self.axes = align_trials(self.trials)
        order = [index for axis in self.axes for index in axis.members]
        self.trials, self.input_indices = [self.trials[i] for i in order], with_returns[order]
        self.loadings, self.se_inflation = self.loadings[order], self.se_inflation[order]
        self.uncovered_counts = self.uncovered_counts[order]
        self.comparisons = self.comparisons[order]
        self.own_trials, self._rounds = [own_trials[i] for i in order], rounds
        self.hedge_errors = {index: errors[i] for index, i in enumerate(order) if i in errors}
        """By trial index, why it could not be adjusted. Those trials count as they are."""
        self.n_without_returns = len(trials) - len(with_returns)
        self.schedule = build_schedule(trials, rounds).select_trials(self.input_indices)
        self.search = Search([axis.panel for axis in self.axes], self.schedule)
        frequencies = [infer_periods_per_year(trial.series.dates, np.nan) for trial in self.trials]
        self.dated_periods_per_year = np.array(frequencies)
        """Each trial's observations per elapsed year; NaN without dates."""
        self._name_counts = Counter(trial.name for trial in self.trials)
        self._statistics_cache: dict[Settings, TrialStatistics] = {}
        self._p_value_cache: dict[tuple[Settings, float], FloatArray] = {}
        self._k_eff_cache: dict[tuple[int, tuple[float, ...]], Estimate] = {}

    def _hedge_trials(self, indices: list[int], factors: Factors) -> None:
        """Replace the trials at `indices`, which share their periods, with hedged ones.

        Periods that the factors lack are left out, unless they add up to a loss.
        """
        first = self.trials[indices[0]]
        rows = factors.align_to(first.series, first.label)
        is_observed = ~np.isnan(first.series.values)
        is_covered = is_observed & ~np.isnan(rows.sum(axis=1))
        count, min_rows = int(is_covered.sum()), len(factors.names) + MIN_RESIDUAL_PERIODS + 1
        if count < min_rows:
            raise OverfitError(
                f"trial '{first.label}' has {count} returns on dates that the factors cover, and "
                f"an alpha over {len(factors.names)} factors needs {min_rows}"
            )
        is_uncovered = is_observed & ~is_covered
        restrict = _make_restrictor(first.series, is_covered)
        self.uncovered_counts[indices] = is_uncovered.sum()
        for part in iter_slices(len(indices), CHUNK_VALUES // count + 1):
            chunk = indices[part]
            values = np.array([self.trials[i].series.values for i in chunk], float)
            fit = hedge_factors(values[:, is_covered], rows[is_covered])
            values[:, is_covered], self.loadings[chunk], self.se_inflation[chunk] = fit
            for index, hedged in zip(chunk, values, strict=True):
                series = self.trials[index].series._replace(values=hedged)
                if is_uncovered.any() and hedged[is_uncovered].sum() >= 0:
                    series = restrict(series)
                self.trials[index] = self.trials[index]._replace(series=series)

    def _subtract_incumbent(
        self, indices: list[int], incumbent: Incumbent, baseline: Trial
    ) -> None:
        """Replace the trials at `indices` with their differences from `baseline`."""
        first = self.trials[indices[0]]
        rate = incumbent.get_period_rate(first.series)
        # With no return of 0, no date that the incumbent lacks is taken for a holiday.
        periods = first.series._replace(
            values=first.series.values.astype(float) + np.finfo(float).tiny
        )
        other = Factors.from_series("", baseline.series).align_to(periods, first.label, "incumbent")
        is_shared = ~np.isnan(other[:, 0] + periods.values)
        if (count := is_shared.sum()) <= MIN_RESIDUAL_PERIODS:
            raise OverfitError(
                f"trial '{first.label}' shares {count} periods with {incumbent.name}"
            )
        restrict = _make_restrictor(first.series, is_shared)
        for part in iter_slices(len(indices), CHUNK_VALUES // count + 1):
            chunk = indices[part]
            values = np.array([self.trials[i].series.values for i in chunk], float)
            own = values[:, is_shared] - rate
            differences, sharpes, hurdle = compare_sharpes(own, other[is_shared, 0] - rate)
            sds = differences.std(axis=1)
            self.comparisons[chunk] = np.column_stack([sharpes, np.full(len(sds), hurdle), sds])
            # The trial's own volatility keeps the units that a replayed search is compared in.
            scales = np.divide(own.std(axis=1), sds, out=np.zeros(len(sds)), where=sds > 0)
            values[:, is_shared] = differences * scales[:, None]
            for index, row in zip(chunk, values, strict=True):
                series = restrict(self.trials[index].series._replace(values=row))
                self.trials[index] = self.trials[index]._replace(series=series)

    @cached_property
    def standalone(self) -> Family:
        """The same family without an incumbent."""
        return Family(self.recorded, self.adjustments._replace(incumbent=None), self._rounds)

    def estimate_k_eff(self, prior_trials: int, thresholds: tuple[float, ...]) -> Estimate:
        key = (prior_trials + self.n_without_returns, thresholds)
        if key not in self._k_eff_cache:
            self._k_eff_cache[key] = self.search.estimate_k_eff(*key)
        return self._k_eff_cache[key]

    def get_statistics(self, settings: Settings) -> TrialStatistics:
        if settings in self._statistics_cache:
            return self._statistics_cache[settings]
        profile = self.search.profile
        per_year = np.nan_to_num(self.dated_periods_per_year, nan=DEFAULT_PERIODS_PER_YEAR)
        if settings.periods_per_year:
            per_year[:] = settings.periods_per_year
        # A difference from an incumbent is net of the rate already, and has to exceed 0.
        null = Settings() if self.adjustments.incumbent else settings
        varying, risk_free = profile.sd > 0, null.risk_free_rate / per_year
        excess, annual_scale = profile.mean - risk_free, np.sqrt(per_year)
        sharpes = np.divide(excess, profile.sd, out=np.zeros(len(varying)), where=varying)
        margins = Margins.from_profile(profile, risk_free, null.benchmark_sharpe / annual_scale)
        margins = margins._replace(t=margins.t / self.se_inflation)
        errors = compute_standard_error(profile) * self.se_inflation
        discounts = compute_t_discounts(self.trials, margins, errors)
        margins = margins._replace(t=margins.t - discounts)
        t = sharpes * np.sqrt(profile.observations) / self.se_inflation - discounts
        t[~varying] = -np.inf
        sharpes = self.comparisons[:, 0] if self.adjustments.incumbent else sharpes
        statistics = TrialStatistics(per_year, sharpes * annual_scale, t, margins, discounts)
        return self._statistics_cache.setdefault(settings, statistics)

    def get_adjusted_p_values(self, settings: Settings, level: float) -> FloatArray:
        if (key := (settings, level)) not in self._p_value_cache:
            margins = self.get_statistics(settings).margins
            count = settings.prior_trials + self.n_without_returns
            self._p_value_cache[key] = compute_adjusted_p_values(self.search, margins, count, level)
        return self._p_value_cache[key]

    def get_label(self, index: int) -> str:
        """Return the trial's name, with its parameters if the name is not unique."""
        trial = self.trials[index]
        return trial.name if trial.name and self._name_counts[trial.name] == 1 else trial.label


def align_returns(trials: Sequence[Trial]) -> FloatArray:
    """Return a matrix of periods by trials, with NaN for missing values."""
    axes = align_series([trial.series for trial in trials])
    if len(axes) > 1:
        listing = format_truncated_list([axis.description for axis in axes])
        raise OverfitError(f"the trials cannot be aligned with each other ({listing})")
    return axes[0].panel.rows(slice(0, len(trials))).T


def compute_family_pbo(trials: Sequence[Trial], n_blocks: int = 16) -> Pbo:
    """Return the PBO of the trials that are not flat, on the periods that all of them share."""
    varying = [trial for trial in trials if _has_variance(trial.series.values)]
    returns = align_returns(varying) if varying else np.empty((0, 0))
    gaps = np.isnan(returns).any(axis=1)
    return compute_pbo(returns[~gaps] if gaps.any() else returns, n_blocks)


def _has_variance(values: FloatArray) -> bool:
    if (
        len(values) > 1
        and abs(values[0] - values[1]) > DISTINCT_RTOL * abs(values[0]) + DISTINCT_ATOL
    ):
        return True
    observed = values[~np.isnan(values)]
    return len(observed) > 1 and bool(is_varying(observed.std(ddof=1), observed.mean()))
