"""The analysis of one trial, corrected for its family."""

from functools import cached_property
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import ndtr

from pytest_overfit.analysis import diagnostics
from pytest_overfit.analysis.assessment import (
    Assessment,
    Blend,
    Drawdown,
    Holdings,
    IterativeSearch,
    Settings,
    TextbookMetrics,
    Thresholds,
    TrackRecord,
)
from pytest_overfit.analysis.family import Family
from pytest_overfit.analysis.replayed_searches import (
    compute_search_p_value,
    estimate_search_bias,
    get_search_reruns,
    iter_replay_notes,
)
from pytest_overfit.inputs.column_statistics import is_percent_scale
from pytest_overfit.stats import formulas
from pytest_overfit.stats.arrays import MAX_PROBABILITY, FloatArray, IntArray, find_root
from pytest_overfit.stats.forecast import ShrinkageModel, apply_decay, shrink_z_under_null
from pytest_overfit.stats.maxima import approximate_expected_max
from pytest_overfit.stats.null.joint import JointNull
from pytest_overfit.stats.null.margins import Margins, compute_standard_error
from pytest_overfit.stats.null.rounds import IterativeFit
from pytest_overfit.stats.null.sampling import Estimate
from pytest_overfit.trials.model import Series, Trial, WeightsProfile
from pytest_overfit.trials.similarity import compare_series
from pytest_overfit.utils.errors import OverfitError

MAX_NAMED_COMPONENTS = 10
# The floor on z^2 in excess of the squared expected maximum, which is only approximate.
MIN_EXCESS_Z_SQUARED = 4.0
# A Sharpe ratio is implausible if it is two standard errors above this, at a FWER below that.
MAX_PLAUSIBLE_SHARPE, MAX_OUTLIER_FWER = 3.0, 1e-3
_shrinkage_models: WeakKeyDictionary[Family, ShrinkageModel] = WeakKeyDictionary()


class TrialSummary(NamedTuple):
    """The results that checks and reports need. It holds no reference to the family."""

    assessment: Assessment
    settings: Settings
    trial: Trial
    """Net of costs, and hedged of any factors."""
    net: Series
    """Net of costs, unhedged."""
    is_best: bool
    is_discounted: bool
    """Whether a replayed search discounts the Sharpe ratio."""
    is_implausible: bool
    """Whether the Sharpe ratio is so high that look-ahead is likely, though not found."""
    defects: dict[str, str]
    """By check name, each reason why the metrics are invalid under any policy."""

    @property
    def annual_scale(self) -> float:
        return float(self.assessment.periods_per_year**0.5)

    @property
    def track_record(self) -> TrackRecord:
        per_year = self.assessment.periods_per_year
        return TrackRecord(self.trial.series, per_year, self.settings.risk_free_rate)

    @property
    def gross_sharpe(self) -> float | None:
        """The Sharpe ratio before the cost that was charged on its turnover."""
        values, _, turnover = self.trial.series
        gross = values + (0 if turnover is None else self.trial.metadata.cost_paid * turnover)
        per_year, rate = self.assessment.periods_per_year, self.settings.risk_free_rate
        return TrackRecord(Series(gross), per_year, rate).summarize_all().sharpe

    @property
    def factor_share(self) -> float | None:
        """The fraction of the mean excess return that the factors explain; None for a loss."""
        net, alpha = self.net.observed.mean(), self.trial.series.observed.mean()
        excess = net - self.settings.risk_free_rate / self.assessment.periods_per_year
        return float((net - alpha) / excess) if excess > 0 else None

    @property
    def max_drawdown(self) -> Drawdown | None:
        return TrackRecord(self.net, self.assessment.periods_per_year).find_max_drawdown()


class NullSummary(NamedTuple):
    """The part of the null distribution needed to estimate the Sharpe ratio that would pass."""

    marginal: Margins
    sample: Margins
    """The margins of a sample of the trials that are not flat."""
    hurdle_score: float
    sharpe_per_t: float


class TrialAnalysis:
    """The analysis of the best of `candidates`, which are indices into `family.trials`."""

    def __init__(
        self, family: Family, candidates: IntArray, settings: Settings, thresholds: Thresholds
    ) -> None:
        self.family, self.settings, self.thresholds = family, settings, thresholds
        profile = self.profile = family.search.profile
        self.is_varying = profile.sd > 0
        statistics = family.get_statistics(settings)
        self.periods_per_year, self.sharpes, self.t_statistics, self.margins, discounts = statistics
        if unhedged := family.hedge_errors.keys() & set(candidates.tolist()):
            raise OverfitError(family.hedge_errors[min(unhedged)])
        can_judge = self.is_varying & (profile.trades >= diagnostics.MIN_TRADES)
        can_judge &= profile.observations >= diagnostics.MIN_OBSERVATIONS
        if can_judge[candidates].any():
            candidates = candidates[can_judge[candidates]]
        # Only one trial of a grid is checked for look-ahead, so no other may be claimed.
        trials = [family.trials[index] for index in candidates.tolist()]
        if any(is_checked := [bool(t.replay or not t.metadata.replayed) for t in trials]):
            candidates = candidates[is_checked]
        tied = candidates[self.t_statistics[candidates] == self.t_statistics[candidates].max()]
        self.index = int(min(tied, key=lambda i: family.trials[i].label))
        self.trial, tested = family.own_trials[self.index], family.trials[self.index]
        self.recorded = family.recorded[family.input_indices[self.index]]
        self.sharpe = float(self.sharpes[self.index])
        self.annual_scale = float(np.sqrt(self.periods_per_year[self.index]))
        self.incumbent = family.adjustments.incumbent
        _, incumbent_sharpe, self._difference_sd = map(float, family.comparisons[self.index])
        self.null_sharpe = (
            incumbent_sharpe * self.annual_scale if self.incumbent else settings.benchmark_sharpe
        )
        """The annual Sharpe ratio under the null hypothesis."""
        self.n_unobserved = settings.prior_trials + family.n_without_returns
        t_discount = float(discounts[self.index])
        self.search_p_value = None
        if (search := get_search_reruns(self.trial)) and self.is_varying[self.index]:
            error = self.sharpe_per_t / self.annual_scale / self._difference_sd
            error *= profile.sd[self.index]
            mean = (self.margins.t[self.index] + t_discount) * error
            self.search_p_value = compute_search_p_value(tested, search, float(mean))
        self.sharpe_discount = t_discount and t_discount * self.sharpe_per_t
        """The amount that a replayed search subtracts from `sharpe`."""
        self._validate_units()
        self.null = JointNull(family.search, self.margins, self.index, self.n_unobserved)

    @cached_property
    def assessment(self) -> Assessment:
        k_eff = self.family.estimate_k_eff(self.settings.prior_trials, self.thresholds.k_eff)
        unjudged, fwer = self.unjudged_reason, self.fwer
        dsr, decay, hurdle = 0.0, 0.0, self.null_sharpe
        forecast = interval = blend = iterative = None
        if not unjudged:
            # For normal scores the DSR above 1/2 never exceeds 1 - FWER. Enforce that bound.
            dsr = min(self.null.compute_dsr(self.hurdle_score), max(1 - fwer.value, 0.5))
            hurdle = float(self.score_to_sharpe(self.hurdle_score))
            forecast, interval, decay = self._estimate_forecast(k_eff.value, hurdle)
            rounds_fit, fit = self.null.selection_fits
            iterative = self._summarize_rounds(rounds_fit, hurdle)
            if fit:
                names = map(self.family.get_label, fit.components[:MAX_NAMED_COMPONENTS].tolist())
                blend = Blend(float(fit.r_squared), len(fit.components), tuple(names))
        textbook = TextbookMetrics(hurdle, dsr, fwer.value)
        # The published formulas cannot account for a replayed search or an incumbent.
        if not (unjudged or self.sharpe_discount or self.incumbent):
            textbook = self.compute_textbook(self.sharpe, k_eff.value)
        is_dated = np.isfinite(self.family.dated_periods_per_year[self.index])
        source: Literal["dates", "assumed"] = "dates" if is_dated else "assumed"
        values, turnover = self.trial.series.values, self.trial.series.turnover
        mean_turnover = None if turnover is None else float(turnover[~np.isnan(values)].mean())
        baseline = diagnostics.describe_baseline(self.trial, self.family.adjustments, self.settings)
        return Assessment(
            trial=self.family.get_label(self.index),
            params=self.trial.params,
            n_trials=len(self.family.trials) + self.n_unobserved,
            n_observations=int(self.profile.observations[self.index]),
            k_eff=k_eff.value,
            k_eff_se=k_eff.error,
            sharpe=self.sharpe,
            expected_max_sharpe=hurdle,
            dsr=dsr,
            fwer=fwer.value,
            fwer_se=fwer.error,
            textbook=textbook,
            periods_per_year=float(self.periods_per_year[self.index]),
            periods_per_year_source="given" if self.settings.periods_per_year else source,
            unjudged=unjudged,
            notes=[
                *diagnostics.iter_family_notes(self.family, self.n_unobserved),
                *diagnostics.iter_trial_notes(self.family, self.index, self.settings),
                *iter_replay_notes(
                    self.trial, self.sharpe, self.sharpe - self.sharpe_discount, self.search_p_value
                ),
            ],
            measured_against=baseline,
            loadings=self.loadings,
            cost=None if mean_turnover is None else self.trial.metadata.cost_paid,
            annual_turnover=None if mean_turnover is None else mean_turnover * self.annual_scale**2,
            break_even_cost=self.solve_cost(0),
            forecast_sharpe=forecast,
            forecast_interval=interval,
            look_ahead=self.look_ahead,
            reruns=self.trial.replay.reruns if self.trial.replay else 0,
            replay=self.trial.replay,
            blend=blend,
            iterative=iterative,
            forecast_decay=decay,
            search_p_value=self.search_p_value,
            holdings=self._summarize_holdings(mean_turnover or 0),
            incumbent=self.incumbent.name if self.incumbent else None,
            incumbent_sharpe=self.null_sharpe if self.incumbent else None,
            approved_claims=factors.claims if (factors := self.family.adjustments.factors) else (),
            corrected_sharpe=None if unjudged else self._correct_sharpe(),
        )

    def _correct_sharpe(self) -> float | None:
        if self.incumbent:  # The profile is that of the difference from it.
            return self.standalone.assessment.corrected_sharpe
        ratio = float(self.profile.long_run_ratio[self.index])
        is_inflated = ratio > 1 and diagnostics.find_autocorrelated(self.profile)[self.index]
        return self.sharpe / ratio**0.5 if is_inflated else None

    @cached_property
    def standalone(self) -> TrialAnalysis:
        """The analysis of the same trial without its incumbent."""
        family = self.family.standalone
        index = np.flatnonzero(family.input_indices == self.family.input_indices[self.index])
        return TrialAnalysis(family, index, self.settings, self.thresholds)

    def _estimate_forecast(
        self, k_eff: float, hurdle: float
    ) -> tuple[float | None, tuple[float, float] | None, float]:
        if self.incumbent:  # What is monitored is its own returns.
            own = self.standalone.assessment
            return own.forecast_sharpe, own.forecast_interval, own.forecast_decay
        bias = estimate_search_bias(self.trial, self.sharpe_discount, self.annual_scale)
        return compute_forecast(self, k_eff, hurdle + bias)

    def _summarize_holdings(self, mean_turnover: float) -> Holdings | None:
        if not (metadata := self.trial.metadata).weights:
            return None
        profile = WeightsProfile.from_text(metadata.weights)
        sd = max(profile.delayed_square - profile.delayed_mean**2, 0) ** 0.5
        excess = profile.delayed_mean - metadata.cost_paid * mean_turnover
        excess -= self.settings.risk_free_rate / self.annual_scale**2
        sharpe = excess / sd * self.annual_scale if sd else 0.0
        return Holdings(
            profile.gross, profile.net, profile.largest_asset, profile.largest_share, sharpe
        )

    def _summarize_rounds(self, fit: IterativeFit, hurdle: float) -> IterativeSearch | None:
        """Return the cost of the search's rounds, if they have one or an optimiser made them."""
        if not (fit.null or (self.trial.metadata.adaptive and fit.round_count > 1)):
            return None
        fixed = self.null.drop_selection()
        fixed_fwer = min(fixed.estimate_fwer(self.thresholds.fwer).value, self.fwer.value)
        fixed_hurdle = float(self.score_to_sharpe(fixed.estimate_expected_max().value))
        return IterativeSearch(fit.round_count, fixed_fwer, min(fixed_hurdle, hurdle))

    @cached_property
    def summary(self) -> TrialSummary:
        defects, replay = {}, self.trial.replay
        if self.look_ahead:
            defects["look_ahead"] = f"look-ahead: {self.look_ahead}"
        elif replay and replay.uncertified_reason and self.trial.metadata.replayed:
            defects["replay"] = f"not certified: {replay.uncertified_reason}"
        if not self.unjudged_reason:
            rounds_fit, _ = self.null.selection_fits
            if reason := diagnostics.find_search_defect(self.family, self.index, rounds_fit):
                defects["adaptive"] = reason
        is_best = bool(self.t_statistics[self.index] >= self.t_statistics.max())
        is_discounted = self.sharpe_discount > 0
        is_implausible = (
            not defects.keys() & {"look_ahead", "replay"}
            and self.fwer.value < MAX_OUTLIER_FWER
            and self.sharpe - 2 * self.sharpe_per_t > MAX_PLAUSIBLE_SHARPE
        )
        flags = is_best, is_discounted, is_implausible
        return TrialSummary(self.assessment, self.settings, self.trial, self.net, *flags, defects)

    @cached_property
    def look_ahead(self) -> str | None:
        """The look-ahead that a replay found in this trial, or in one with the same returns."""
        if (replay := self.trial.replay) and (replay.certified or replay.look_ahead):
            return replay.look_ahead
        for other in self.family.recorded:
            finding = other.replay and other.replay.look_ahead
            if finding and compare_series(other.series, self.recorded.series).is_same_strategy:
                return (
                    f"these are the returns of '{other.label}', and {finding}. If that is fixed, "
                    "replay the strategy again"
                )
        return None

    @property
    def net(self) -> Series:
        """The trial's returns net of costs, before factor hedging, on the periods that count."""
        net, hedged = self.family.adjustments.deduct_cost(self.recorded).series, self.trial.series
        if not self.family.uncovered_counts[self.index]:
            return net
        if net.dates is None or hedged.dates is None:
            return net._replace(values=net.values + 0 * hedged.values)
        return net.take(np.isin(net.dates, hedged.dates))

    @property
    def loadings(self) -> dict[str, float]:
        names = self.family.adjustments.factors.names if self.family.adjustments.factors else ()
        return dict(zip(names, self.family.loadings[self.index].tolist(), strict=True))

    @cached_property
    def unjudged_reason(self) -> str | None:
        returns, metadata = self.net.observed, self.trial.metadata
        if metadata.from_equity and not metadata.benchmark and self.sharpe > 0:
            loss = -np.expm1(np.log1p(np.maximum(returns, -MAX_PROBABILITY)).sum())
            if loss > 0:
                return (
                    f"a losing curve: it ends {loss:.0%} below its start, whatever its Sharpe "
                    "ratio. If its swings ate a real edge, size its positions smaller"
                )
        if self.incumbent and not self.is_varying[self.index] and self.sharpe:
            return f"no better than {self.incumbent.name}: it has the same returns, at some size"
        return diagnostics.find_unjudged_reason(self.profile, self.index, returns)

    @cached_property
    def fwer(self) -> Estimate:
        if self.unjudged_reason:
            return Estimate(1.0)
        return self.null.estimate_fwer(self.thresholds.fwer)

    @cached_property
    def hurdle_score(self) -> float:
        return self.null.estimate_expected_max(self.thresholds.dsr).value

    @property
    def sharpe_per_t(self) -> float:
        """The annual Sharpe ratio that adds 1 to the trial's t-statistic."""
        profile = self.profile.select_trials(np.array([self.index]))
        per_period = compute_standard_error(profile)[0] / (profile.sd[0] or np.inf)
        return (
            float(per_period * self.family.se_inflation[self.index])
            * self.annual_scale
            * self._difference_sd
        )

    def score_to_sharpe(self, score: FloatArray | float) -> FloatArray:
        marginal = self.null.marginal
        # The score of a trial is bounded by a function of its trade count.
        max_score = 0.995 * np.sqrt(marginal.trades[0])
        t = marginal.score_to_t(np.clip(score, -max_score, max_score)).reshape(np.shape(score))
        return np.asarray(self.null_sharpe + t * self.sharpe_per_t)

    def solve_cost(self, sharpe: float) -> float | None:
        """Return the cost per unit of turnover at which the annual Sharpe ratio equals `sharpe`.

        Return None without turnover, and 0 if the ratio is below `sharpe` even at no cost.
        """
        values, turnover = self.trial.series.values, self.trial.series.turnover
        observed = ~np.isnan(values)
        if turnover is None or not (traded := turnover[observed]).any():
            return None
        rate = self.settings.risk_free_rate / self.annual_scale**2
        gross = values[observed] + self.trial.metadata.cost_paid * traded - rate

        def compute_excess(cost: float) -> float:
            net = gross - cost * traded
            return float(net.mean() - sharpe / self.annual_scale * net.std())

        max_cost = 2 * gross.mean() / traded.mean()
        has_root = max_cost > 0 and compute_excess(0) > 0 > compute_excess(max_cost)
        return find_root(compute_excess, 0, max_cost, 1e-10 * max_cost) if has_root else 0.0

    def compute_textbook(self, sharpe: float, k_eff: float) -> TextbookMetrics:
        """Return the published formulas' metrics, with the annual Sharpe ratio set to `sharpe`."""
        benchmark, scale = self.settings.benchmark_sharpe, self.annual_scale
        sharpes, periods = self.sharpes.copy(), self.profile.observations[self.index]
        sharpes[self.index] = sharpe
        # Trials without returns are independent, so they have the null variance.
        variances = [sharpes[self.is_varying].var(), scale**2 / periods]
        variance = np.average(variances, weights=[int(self.is_varying.sum()), self.n_unobserved])
        hurdle = benchmark + formulas.expected_max_sharpe_ratio(k_eff, 0, np.sqrt(variance))
        z_hurdle, z_benchmark = formulas.estimated_sharpe_ratio_z_statistics(
            sharpe / scale, periods, np.array([hurdle, benchmark]) / scale, *self.skew_kurtosis
        )
        fwer = formulas.strategy_type1_error_probability(z_benchmark, k_eff)
        return TextbookMetrics(float(hurdle), float(ndtr(z_hurdle)), max(float(fwer), 1e-300))

    @cached_property
    def skew_kurtosis(self) -> tuple[float, float]:
        """The skewness and raw kurtosis of the trial's returns."""
        returns = self.trial.series.observed.astype(float)
        z_scores = (returns - returns.mean()) / returns.std()
        squares = z_scores * z_scores
        skew = float(squares @ z_scores) / len(returns)
        return skew, max(float(squares @ squares) / len(returns), 1 + skew**2 + 1e-9)

    def _validate_units(self) -> None:
        series, rate = self.net, self.settings.risk_free_rate
        has_deduction = rate or (series.turnover is not None and self.family.adjustments.cost)
        may_be_percent = has_deduction and not self.trial.metadata.from_equity
        if may_be_percent and is_percent_scale(series.values, self.annual_scale**2):
            raise OverfitError(
                f"trial '{self.family.get_label(self.index)}' seems to be in percent or in money, "
                f"so the {'risk-free rate' if rate else 'cost'} would be lost in it. Give "
                "fractions of capital (0.01 for 1%; for a file, pass --percent), or give its equity"
            )


def compute_forecast(
    analysis: TrialAnalysis, k_eff: float, null_max_sharpe: float
) -> tuple[float, tuple[float, float], float]:
    """Return the forecast Sharpe ratio, its 90% interval and its decay, for a judged trial.

    `null_max_sharpe` is the expected maximum annual Sharpe ratio under the null, from all sources.
    """
    if analysis.family not in _shrinkage_models:
        _shrinkage_models[analysis.family] = ShrinkageModel(analysis.family.search)
    model, profile = _shrinkage_models[analysis.family], analysis.profile
    errors = np.sqrt(analysis.periods_per_year * profile.long_run_ratio / profile.observations)
    errors *= analysis.family.se_inflation
    z, error = analysis.sharpes / errors, float(errors[analysis.index])
    trial_z = float(z[analysis.index])
    hurdle = (null_max_sharpe - analysis.settings.benchmark_sharpe) / error
    observed_count = min(max(k_eff - analysis.n_unobserved, 1), len(model.members))
    posterior = model.estimate_true_z(z, analysis.index, observed_count)
    if analysis.n_unobserved:
        posterior = min(posterior, shrink_z_under_null(trial_z, analysis.n_unobserved))
    median, lower_width, upper_width = posterior
    # Cap the median at the observed z, even if the other trials are stronger.
    overshoot = max(median - trial_z, 0)
    median, upper_width = median - overshoot, upper_width + overshoot

    single_max = float(approximate_expected_max(observed_count + analysis.n_unobserved))
    low_retention, retention, high_retention = (
        _compute_retention(max(trial_z + d, 0), hurdle, single_max)
        for d in (-lower_width, 0, upper_width)
    )
    forecast = min(median, retention * median)
    # The bias from an unrecorded search is uncertain, by about one standard error. It affects
    # a true edge less than a fitted one, so the upper bound is lowered less.
    low = min(
        median - lower_width, low_retention * (median - lower_width), forecast - (1 - retention)
    )
    high = max(np.sqrt(high_retention) * (median + upper_width), forecast + min(upper_width, 1))
    return apply_decay(min(float(forecast * error), analysis.sharpe), low * error, high * error)


def _compute_retention(z: float, null_max: float, single_max: float) -> float:
    """Return the fraction of `z` that remains after selection that the family's returns omit.

    Selection on results raises `null_max` above `single_max`, the expected maximum over single
    trials. Fitting d free directions adds d to z^2, and leaves (z^2 - d) / z^2 of it out of sample.
    Here d = null_max^2 - single_max^2, and only the excess over `single_max` is affected.
    """
    fitted_dof = max(max(null_max, 0) ** 2 - single_max**2, 0)
    return max(1 - fitted_dof / max(z**2 - single_max**2, MIN_EXCESS_Z_SQUARED), 0)
