"""Power analysis of a claim: pass requirements and margins, each computed lazily."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri

from pytest_overfit.analysis.assessment import Thresholds
from pytest_overfit.analysis.family import Family
from pytest_overfit.analysis.trial_analysis import NullSummary, TrialAnalysis, TrialSummary
from pytest_overfit.policy.resolution import ResolvedPolicy
from pytest_overfit.stats.arrays import MAX_PROBABILITY, find_root
from pytest_overfit.stats.formulas import sharpe_variance_factor
from pytest_overfit.stats.null.margins import Margins
from pytest_overfit.utils.progress import track_progress

TRUE_SHARPES = (0.5, 1.0, 1.5, 2.0)
MAX_T_STATISTIC, T_RESOLUTION = 60.0, 0.002
MAX_SPARE_TRIALS = 10**9
MIN_INVERTIBLE_FWER, MAX_INVERTIBLE_FWER = 1e-10, 0.99
GROWTH_POINTS, GROWTH_PRECISION = 10, 0.015


class AdjustedPValue(NamedTuple):
    trial: str
    sharpe: float
    p_value: float
    survives: bool


class GrowthPoint(NamedTuple):
    n_trials: int
    k_eff: float
    expected_max_sharpe: float


class PassRequirement(ABC):
    """The annual Sharpe ratio, or the length of history, at which a trial would pass `policy`."""

    is_exact = True

    def __init__(self, summary: TrialSummary, policy: ResolvedPolicy) -> None:
        self._assessment, self._policy = summary.assessment, policy
        self._benchmark_sharpe = summary.settings.benchmark_sharpe
        if summary.assessment.incumbent_sharpe is not None:
            self._benchmark_sharpe = summary.assessment.incumbent_sharpe
        self._min_sharpe: float = -np.inf if policy["min_sharpe"] is None else policy["min_sharpe"]

    @cached_property
    @abstractmethod
    def _significant_sharpe(self) -> float | None: ...

    @cached_property
    def sharpe_to_pass(self) -> float | None:
        """The minimum Sharpe ratio that meets every threshold; None if none does."""
        required = self._significant_sharpe
        return None if required is None else max(required, self._min_sharpe)

    @cached_property
    def years_to_pass(self) -> float | None:
        """The history length at which the observed Sharpe ratio passes; None if it never does."""
        assessment, required = self._assessment, self._significant_sharpe
        excess = assessment.sharpe - self._benchmark_sharpe
        if required is None or excess <= 0 or assessment.sharpe < self._min_sharpe:
            return None
        periods = assessment.n_observations * ((required - self._benchmark_sharpe) / excess) ** 2
        periods = max(periods, self._policy["min_observations"] or 0)
        return float(periods / assessment.periods_per_year)


class EstimatedPassRequirement(PassRequirement):
    """Without the family, the maximum is taken over this trial and N - 1 independent ones.

    N is K_eff, or the number that gives the observed FWER if that is larger.
    """

    is_exact = False

    def __init__(self, summary: TrialSummary, policy: ResolvedPolicy, null: NullSummary) -> None:
        super().__init__(summary, policy)
        self._null = null

    @cached_property
    def _significant_sharpe(self) -> float | None:
        null, assessment, policy = self._null, self._assessment, self._policy

        def compute_z_and_tail(t: float) -> tuple[float, float]:
            marginal = null.marginal._replace(t=np.array([t]))
            score = float(marginal.score[0])
            tail = np.clip(null.sample.compute_tails(score).mean(), 1e-300, MAX_PROBABILITY)
            return float(marginal.score_to_z(score)[0]), float(tail)

        z, tail = compute_z_and_tail(float(null.marginal.t[0]))
        log_family_cdf = np.log1p(-min(assessment.fwer, MAX_INVERTIBLE_FWER))
        implied_count = (log_family_cdf - log_ndtr(z)) / np.log1p(-tail)
        other_count = max(assessment.k_eff - 1, implied_count if assessment.n_trials > 1 else 0)
        hurdle_z = float(null.marginal.score_to_z(null.hurdle_score)[0])
        min_z = hurdle_z + ndtri(policy["min_dsr"] or 0)

        def compute_shortfall(t: float) -> float:
            z, tail = compute_z_and_tail(t)
            fwer = -np.expm1(log_ndtr(z) + other_count * np.log1p(-tail))
            return float(max(fwer - (policy["max_fwer"] or 2), min_z - z))

        t = _find_first_root(compute_shortfall, 0)
        return None if t is None else self._benchmark_sharpe + t * null.sharpe_per_t


class PowerAnalysis(PassRequirement):
    """Power analysis of a trial that can be judged. Sharpe ratios are annual."""

    def __init__(self, analysis: TrialAnalysis, policy: ResolvedPolicy) -> None:
        super().__init__(analysis.summary, policy)
        self.analysis = analysis
        self.blocked_labels: Collection[str] = ()
        """The labels of the trials that failed as a claim of the same report."""
        self.level = policy.level

    def compute_power(self, true_sharpe: float) -> float:
        """Return the probability that a trial like this one passes, given its `true_sharpe`."""
        if self.sharpe_to_pass is None:
            return 0.0
        analysis = self.analysis
        skew, kurtosis = analysis.skew_kurtosis
        variance = sharpe_variance_factor(true_sharpe / analysis.annual_scale, skew, kurtosis)
        periods = analysis.assessment.n_observations / analysis.null.marginal.long_run_ratio[0]
        standard_error = analysis.annual_scale * np.sqrt(variance / periods)
        if analysis.incumbent:
            standard_error = analysis.sharpe_per_t * analysis.null.marginal.long_run_ratio[0] ** 0.5
        return float(ndtr((true_sharpe - self.sharpe_to_pass) / standard_error))

    @cached_property
    def spare_trials(self) -> int:
        """The number of additional independent trials with which the claim would still pass."""
        analysis, assessment = self.analysis, self._assessment
        if self._policy["method"] == "textbook":
            log_family_cdf = np.log1p(-min(assessment.textbook.fwer, MAX_PROBABILITY))
            log_trial_cdf = log_family_cdf / assessment.k_eff
        else:
            log_family_cdf = np.log1p(-min(assessment.fwer, MAX_PROBABILITY))
            log_trial_cdf = log_ndtr(analysis.null.score_to_z(analysis.null.score))
        slack = log_family_cdf - np.log1p(-min(self.level, MAX_PROBABILITY))
        limits = [MAX_SPARE_TRIALS, slack / max(-log_trial_cdf, 1e-30)]
        for key, count in (("max_trials", assessment.n_trials), ("max_k_eff", assessment.k_eff)):
            if self._policy[key] is not None:
                limits.append(self._policy[key] - count)
        return int(max(min(limits), 0))

    @cached_property
    def adjusted_p_values(self) -> list[AdjustedPValue]:
        """The FWER that each trial that is not flat would have as the claimed one, best first."""
        analysis, family = self.analysis, self.analysis.family
        p_values = family.get_adjusted_p_values(analysis.settings, self.level).copy()
        p_values[analysis.index] = analysis.fwer.value
        order = np.argsort(-analysis.margins.score, kind="stable")
        rows = []
        for i in order[analysis.is_varying[order]].tolist():
            p_value = float(p_values[i])
            survives = p_value <= self.level and family.trials[i].label not in self.blocked_labels
            rows.append(
                AdjustedPValue(family.get_label(i), float(analysis.sharpes[i]), p_value, survives)
            )
        return rows

    @cached_property
    def significant_trials(self) -> list[str]:
        analysis = self.analysis
        is_best = analysis.null.score >= analysis.margins.score[analysis.is_varying].max()
        if analysis.fwer.value > self.level and is_best and not analysis.null.selection:
            return []  # If the best trial is not significant, no other trial is.
        return [row.trial for row in self.adjusted_p_values if row.survives]

    @cached_property
    def growth(self) -> list[GrowthPoint]:
        """K_eff and the expected max Sharpe ratio for prefixes of the recording order."""
        analysis, final = self.analysis, self.analysis.assessment
        trials = [analysis.family.trials[i] for i in np.argsort(analysis.family.schedule.positions)]
        sizes = np.unique(np.geomspace(1, len(trials), GROWTH_POINTS).round().astype(int))
        points = []
        for size in track_progress(sizes[:-1].tolist(), "replaying the search"):
            family = Family(trials[:size])
            prefix = TrialAnalysis(family, np.arange(size), analysis.settings, Thresholds())
            prior_trials = analysis.settings.prior_trials
            k_eff = family.search.estimate_k_eff(prior_trials, precision=GROWTH_PRECISION).value
            score = prefix.hurdle_score if prefix.is_varying.any() else 0.0
            points.append((size + prior_trials, k_eff, float(analysis.score_to_sharpe(score))))
        points.append((final.n_trials, final.k_eff, final.expected_max_sharpe))
        # The true curves are nondecreasing, so any decrease is simulation error.
        monotone = np.minimum(np.maximum.accumulate(points, axis=0), points[-1])
        return [GrowthPoint(int(size), k_eff, hurdle) for size, k_eff, hurdle in monotone.tolist()]

    @cached_property
    def _significant_sharpe(self) -> float | None:
        analysis, fwer, dsr = self.analysis, self._policy["max_fwer"], self._policy["min_dsr"]
        if analysis.sharpe_discount:
            return None  # A replayed search is judged by its reruns, not by a Sharpe ratio.
        if self._policy["method"] == "textbook" and not analysis.incumbent:

            def compute_shortfall(t: float) -> float:
                metrics = analysis.compute_textbook(self._to_sharpe(t), analysis.assessment.k_eff)
                return max(metrics.fwer - (fwer or 2), (dsr or -1) - metrics.dsr)

            t = _find_first_root(compute_shortfall, 0)
        else:
            t = self._solve_calibrated_t(fwer or 1, dsr or 0)
        return None if t is None else self._to_sharpe(t)

    def _solve_calibrated_t(self, max_fwer: float, min_dsr: float) -> float | None:
        analysis = self.analysis
        level = min(max_fwer, 1 - min_dsr if min_dsr > 0.5 else 1)
        min_z = ndtri(min_dsr) + analysis.null.score_to_z(analysis.hurdle_score)
        min_t = _solve_t_for_z(analysis.null.marginal, min_z, 0)
        if analysis.null.selection and 0 < level < 1 and min_t is not None:
            z = analysis.null.selection.distribution.invert_tail(level)
            min_t = _solve_t_for_z(analysis.null.marginal.drop_narrow_band(), z, min_t)
        if min_t is None or level <= 0 or (t := self._solve_t_for_fwer(level, min_t)) is None:
            return None
        # Clamp t, so that simulation error cannot make it contradict the verdict.
        observed_t = float(analysis.null.marginal.t[0])
        passes = analysis.assessment.fwer <= max_fwer and analysis.assessment.dsr >= min_dsr
        return min(t, observed_t) if passes else max(t, observed_t + 0.01)

    def _solve_t_for_fwer(self, level: float, min_t: float) -> float | None:
        """Return the minimum t >= `min_t` at which a prespecified trial has FWER <= `level`.

        The ratio of the FWER to its Bonferroni bound varies slowly with t, so it is simulated
        once, near the root, and the bound is solved exactly.
        """
        if level >= 1:
            return min_t
        null = self.analysis.null.drop_selection()
        score = float(np.quantile(null.draw_max_scores(), 1 - level))
        initial = null.replace_t(min(float(null.marginal.score_to_t(score)[0]), MAX_T_STATISTIC))
        fwer = initial.estimate_fwer(error_scale=2).value  # A 12% error moves t by about 2%.
        is_invertible = MIN_INVERTIBLE_FWER < fwer < MAX_INVERTIBLE_FWER
        ratio = -np.log1p(-fwer) / initial.compute_bonferroni_bound() if is_invertible else 1
        limit = np.log(-np.log1p(-level) / ratio)
        return _find_first_root(
            lambda t: np.log(null.replace_t(t).compute_bonferroni_bound() + 1e-300) - limit, min_t
        )

    def _to_sharpe(self, t: float) -> float:
        return self.analysis.null_sharpe + t * self.analysis.sharpe_per_t


def _solve_t_for_z(marginal: Margins, z: float, min_t: float) -> float | None:
    return _find_first_root(lambda t: z - marginal._replace(t=np.array([t])).compute_z()[0], min_t)


def _find_first_root(function: Callable[[float], float], min_t: float) -> float | None:
    """Return the minimum t >= `min_t` with `function(t) <= 0`, if there is one."""
    low = high = min_t
    while function(high) > 0:
        if high >= MAX_T_STATISTIC:
            return None
        low, high = high, 1.3 * high + 0.5 if high else 3
    return find_root(function, low, high, T_RESOLUTION)
