"""Reasons why a trial cannot be judged, and notes that qualify its metrics."""

from collections.abc import Iterator

import numpy as np

from pytest_overfit.analysis.assessment import Settings
from pytest_overfit.analysis.family import Adjustments, Family
from pytest_overfit.analysis.replayed_searches import SEARCH_AXIS_LABEL
from pytest_overfit.stats.arrays import BoolArray, FloatArray
from pytest_overfit.stats.null.rounds import MAX_FITTED_TRIALS, IterativeFit
from pytest_overfit.stats.profile import Profile, is_varying
from pytest_overfit.trials.model import Trial, WeightsProfile
from pytest_overfit.utils.formatting import format_count, format_truncated_list

MIN_OBSERVATIONS, MIN_TRADES, MIN_EFFECTIVE_OBSERVATIONS = 12, 5, 10
# A lag-1 autocorrelation is notable above this value, and significant above this z-score.
NOTABLE_AUTOCORRELATION, MIN_AUTOCORRELATION_Z = 0.15, 3.5
HIGH_AUTOCORRELATION = 0.6
# Holidays alone vary the number of trading days per year from 240 to 261.
MAX_FREQUENCY_RATIO = 1.2
# An optimiser's steps are read from the returns of its trials, so this fraction must have them.
MIN_OBSERVED_FRACTION = 0.1


def find_unjudged_reason(profile: Profile, index: int, unhedged: FloatArray) -> str | None:
    """Return why trial `index` cannot be judged, if so. `unhedged` are its net returns."""
    observations = int(profile.observations[index])
    trades = int(min(profile.trades[index], np.count_nonzero(unhedged)))
    rho = float(profile.autocorrelation[index])
    if observations < MIN_OBSERVATIONS:
        return (
            f"too short to judge: {format_count(observations, 'observation')}, "
            f"and at least {MIN_OBSERVATIONS} are needed"
        )
    if not profile.sd[index]:
        if is_varying(unhedged.std(), unhedged.mean()):
            return "only the factors: they explain every one of its moves"
        return "flat: it never traded, or its returns are constant"
    if trades < MIN_TRADES:
        return (
            f"too short to judge: {format_count(trades, 'period')} with a return other than zero, "
            f"and at least {MIN_TRADES} are needed"
        )
    if trades >= MIN_OBSERVATIONS and unhedged.min() >= 0:
        return (
            f"too steady to judge: it never loses in {trades:,} periods. If it is not a column "
            "of returns, leave it out (--column); pass levels as equity="
        )
    # A cumulative sum too short to look nonstationary still has small changes relative to its mean.
    period_sharpe = float(profile.mean[index] / profile.sd[index])
    variation = trades * (1 - rho) / (1 + period_sharpe**2)
    is_smooth = variation < min(trades / 4, MIN_EFFECTIVE_OBSERVATIONS)
    if rho > NOTABLE_AUTOCORRELATION and is_smooth and period_sharpe > 1:
        return (
            "too steady to judge: it looks like cumulative returns or P&L. "
            "Pass levels as equity=, or pass their changes"
        )
    effective_count = trades * (1 - rho) / (1 + rho)
    if rho > HIGH_AUTOCORRELATION and effective_count < MIN_EFFECTIVE_OBSERVATIONS:
        return (
            f"too dependent to judge: with autocorrelation {rho:.2f}, its {trades:,} returns "
            f"are worth about {max(effective_count, 1):.0f} independent ones. Record returns that "
            "do not overlap. If these are levels, such as cumulative P&L, use equity= or "
            "their changes"
        )
    return None


def find_search_defect(family: Family, index: int, fit: IterativeFit) -> str | None:
    """Return why the iterative search that chose trial `index` cannot be simulated, if so."""
    trial = family.trials[index]
    steps = [t for t in family.recorded if t.metadata.adaptive] if trial.metadata.adaptive else []
    observed_count = sum(len(step.series.values) > 0 for step in steps)
    if fit.exceeds_limit:
        cause = (
            f"its {fit.round_count:,} rounds hold over {MAX_FITTED_TRIALS:,} related trials, too "
            "many to simulate. If a study did not choose trials from results, pass adaptive=False"
        )
    elif observed_count < MIN_OBSERVED_FRACTION * len(steps):
        cause = (
            f"only {observed_count:,} of the optimiser's {len(steps):,} trials have returns, too "
            "few to show how it chose them. Record the returns of every finished trial"
        )
    else:
        return None
    return (
        f"iterative search: {cause}. Otherwise rerun the search on placebo markets with "
        "replay(strategy, prices, search=...), or claim its winner on a holdout"
    )


def describe_baseline(trial: Trial, adjustments: Adjustments, settings: Settings) -> str:
    parts = [trial.metadata.benchmark] if trial.metadata.benchmark else []
    if settings.risk_free_rate:
        parts.append(f"a risk-free rate of {100 * settings.risk_free_rate:g}%")
    if factors := adjustments.factors:
        if names := [name for name in factors.names if name not in factors.claims]:
            parts.append(f"the factor{'s' * (len(names) > 1)} {format_truncated_list(names, 6)}")
        if factors.claims:
            parts.append(format_count(len(factors.claims), "approved claim"))
    return " and ".join(parts) or "cash"


def iter_family_notes(family: Family, unobserved_count: int) -> Iterator[str]:
    axes = [axis for axis in family.axes if axis.description != SEARCH_AXIS_LABEL]
    if len(axes) > 1:
        labels = sorted(f"{axis.description} ({len(axis.members):,})" for axis in axes)
        listing = format_truncated_list(labels, 4)
        yield f"Trials that cannot be aligned count as independent of each other: {listing}."
    if flat_count := int((family.search.profile.sd == 0).sum()):
        yield f"{format_count(flat_count, 'flat trial')} cannot win, and add nothing to K_eff."
    if unobserved_count:
        yield f"Counted as independent: {format_count(unobserved_count, 'trial')} without returns."
    if family.hedge_errors:
        unhedged = format_count(len(family.hedge_errors), "other trial")
        yield f"The factors do not cover the dates of {unhedged}, which count unhedged."


def find_autocorrelated(profile: Profile) -> BoolArray:
    critical = MIN_AUTOCORRELATION_Z / np.sqrt(np.maximum(profile.trades, 1))
    is_notable = profile.autocorrelation > np.maximum(NOTABLE_AUTOCORRELATION, critical)
    return np.asarray(is_notable & (profile.sd > 0))


def iter_trial_notes(family: Family, index: int, settings: Settings) -> Iterator[str]:
    rho = family.search.profile.autocorrelation
    if (correlated := find_autocorrelated(family.search.profile)).any():
        yield (
            f"Serial correlation in {format_count(int(correlated.sum()), 'trial')} (up to "
            f"{rho[correlated].max():.2f} at lag 1; this one {rho[index]:.2f}) raises the "
            "calibrated expected max Sharpe and FWER."
        )
    recorded = family.recorded[family.input_indices[index]]
    if uncovered_count := int(family.uncovered_counts[index]):
        count = len(recorded.series.observed)
        is_kept = len(family.own_trials[index].series.observed) == count
        yield (
            f"The factors overlap {count - uncovered_count:,} of its {count:,} periods. The rest "
            + ("add up to a loss, so they count, unhedged." if is_kept else "are left out.")
        )
    if recorded.metadata.weights and (
        delisting_count := WeightsProfile.from_text(recorded.metadata.weights).delisting_count
    ):
        yield (
            f"{format_count(delisting_count, 'position')} outlasted an asset's prices, and closed "
            "at its last price. That price must include any loss on delisting."
        )
    setting, actual = settings.periods_per_year, family.dated_periods_per_year[index]
    if setting and max(setting / actual, actual / setting) > MAX_FREQUENCY_RATIO:
        yield (
            f"periods_per_year is {setting:g}, and the dates show {actual:,.0f} a year. "
            f"On those, annual Sharpe ratios would be {np.sqrt(actual / setting):.2f} times these."
        )
