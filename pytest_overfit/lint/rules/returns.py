"""Rules about the claimed trial's returns, exposure and position in the parameter grid."""

import re
from collections.abc import Iterable, Iterator
from numbers import Real

import numpy as np

from pytest_overfit.analysis.assessment import TrackRecord
from pytest_overfit.analysis.power_analysis import PowerAnalysis
from pytest_overfit.analysis.trial_analysis import MAX_PLAUSIBLE_SHARPE
from pytest_overfit.gate.checks import LedgerClaimContext
from pytest_overfit.gate.sequential_testing import is_significant
from pytest_overfit.gate.verdict import IMPLAUSIBLE_CHECK, Problem
from pytest_overfit.lint.project import BUILT_IN_RULES, register_rule
from pytest_overfit.policy.registry import Severity
from pytest_overfit.policy.schema import SourceLocation
from pytest_overfit.stats.arrays import FloatArray
from pytest_overfit.utils.formatting import format_count, format_truncated_list

MAX_AUTOCORRELATION, MAX_AUTOCORRELATION_Z = 0.2, 3
TOP_PERIOD_COUNT = 5
MIN_CONCENTRATION_PERIODS, MIN_CONCENTRATION_T = 40, 1.5
MAX_TOP_FRACTION, MAX_TOP_Z = 0.6, 3
MIN_EDGE_GAIN_RATIO = 0.3
MIN_GRID_POINTS = 5
# Grid and break rules apply only to claims that are close to passing.
MAX_CREDIBLE_FWER = 0.1
# The maximum t-statistic of millions of null trials stays below this.
MAX_NULL_T = 7.0
# An edge has ended if its Sharpe ratio fell by this many standard errors, to under this fraction of
# its earlier value, at least this many years ago.
MIN_BREAK_Z, MAX_POST_BREAK_RATIO, MIN_POST_BREAK_YEARS = 2.7, 0.15, 2.0
MAX_COMPOUND_LOSS = 0.25
MIN_ALIGNED_TRIALS = 5
MIN_PASSING_FRACTION = 0.9
# Trials this correlated share one exposure. Distant grid points seldom do.
MIN_SHARED_CORRELATION = 0.7
MIN_PASSING_T = 2.0
MARKET_PATTERN = re.compile(r"mkt|market", re.IGNORECASE)


@register_rule(
    "OF307",
    IMPLAUSIBLE_CHECK,
    "Check that each position uses only earlier data, and that costs are charged. If so, have "
    "strategy_trials.replay(strategy, prices) certify it, or add a waiver that says why.",
    "error",
)
def check_implausible_sharpe(claim: LedgerClaimContext) -> Iterator[Problem]:
    analysis, replay = claim.analysis, claim.summary.trial.replay
    cause = "usually means look-ahead or missing costs"
    severity: Severity | None = None
    if replay and replay.certified:
        cause, severity = "without look-ahead often means missing costs", "warning"
    # Over a long history, a ratio just above the limit is already too precise to be luck.
    is_suspect = analysis.sharpe > max(MAX_PLAUSIBLE_SHARPE, MAX_NULL_T * analysis.sharpe_per_t)
    if claim.summary.is_implausible or (is_suspect and not claim.summary.defects):
        level = severity if claim.summary.is_implausible else "warning"
        yield Problem(f"a Sharpe ratio of {analysis.sharpe:.1f} {cause}", severity=level)
        return
    if (monitoring := claim.monitoring) and (sharpe := monitoring.result.sharpe):
        error = (
            analysis.sharpe_per_t * (claim.assessment.n_observations / len(monitoring.dates)) ** 0.5
        )
        if sharpe > max(MAX_PLAUSIBLE_SHARPE + 2 * error, MAX_NULL_T * error):
            yield Problem(f"an out-of-sample Sharpe ratio of {sharpe:.1f} {cause}", None, severity)
    # Look-ahead in another trial is probably in code that the claimed trial shares.
    t, sharpes = analysis.t_statistics, analysis.sharpes
    outliers = np.flatnonzero(t > MAX_NULL_T)
    outliers = outliers[sharpes[outliers] * (1 - 2 / t[outliers]) > MAX_PLAUSIBLE_SHARPE]
    others = outliers[outliers != analysis.index]
    if len(others):
        names = [analysis.family.get_label(int(i)) for i in others[np.argsort(-sharpes[others])]]
        message = (
            f"its family holds {format_count(len(others), 'trial')} with a Sharpe ratio of up to "
            f"{sharpes[others].max():.1f} ({format_truncated_list(names)}), which usually "
            "means look-ahead or missing costs"
        )
        yield Problem(message, severity="warning")


@register_rule("OF314", "look_ahead", "Use only data from before the position is taken.", "error")
def check_leaking_line(claim: LedgerClaimContext) -> Iterator[Problem]:
    """Give the failed check of this name its line, for annotations."""
    if (replay := claim.summary.trial.replay) and (leak := replay.leak):
        yield Problem(f"`{leak.source}` {leak.horizon}", SourceLocation(leak.file, leak.line))


@register_rule(
    "OF312",
    "edge-ended",
    "It rests on old gains. Find out what changed, or wait for new dates to confirm it.",
)
def check_sharpe_break(claim: LedgerClaimContext) -> Iterator[str]:
    # The calibrated FWER treats a break as long-range dependence, so the textbook one counts too.
    if min(claim.assessment.fwer, claim.assessment.textbook.fwer) > MAX_CREDIBLE_FWER:
        return
    analysis = claim.analysis
    rate = analysis.settings.risk_free_rate
    record = TrackRecord(analysis.trial.series, analysis.annual_scale**2, rate)
    if (decline := record.find_sharpe_break()) is None:
        return
    before, after = decline.before.sharpe or 0, decline.after.sharpe or 0
    # Use the lag-1 autocorrelation, because the break inflates the long-run variance.
    rho = max(float(analysis.null.marginal.autocorrelation[0]), 0)
    if (
        decline.z * np.sqrt((1 - rho) / (1 + rho)) > MIN_BREAK_Z
        and after < MAX_POST_BREAK_RATIO * before
        and decline.after.years >= MIN_POST_BREAK_YEARS
    ):
        yield (
            f"its Sharpe ratio was {before:.2f} until {decline.before.last}, and {after:z.2f} "
            f"in the {decline.after.years:.1f} years since"
        )


@register_rule(
    "OF313",
    "compounds-to-a-loss",
    "If they are in percent, give fractions (--percent). Otherwise lower the leverage.",
)
def check_compound_loss(claim: LedgerClaimContext) -> Iterator[str]:
    # Returns from an equity curve are known to be fractions, so a check fails their losses.
    if claim.analysis.trial.metadata.from_equity or claim.assessment.sharpe <= 0:
        return
    wealth = TrackRecord(claim.analysis.net, claim.analysis.annual_scale**2).compute_log_wealth()
    if wealth is not None and wealth[-1] < np.log1p(-MAX_COMPOUND_LOSS):
        yield (
            "the average return is positive, but as fractions of capital these returns compound "
            f"to a loss of {-np.expm1(wealth[-1]):.0%}"
        )


@register_rule(
    "OF308", "smoothed-returns", "Mark to market, and record returns that do not overlap."
)
def check_smoothed_returns(claim: LedgerClaimContext) -> Iterator[str]:
    marginal = claim.analysis.null.marginal
    rho = float(marginal.autocorrelation[0])
    if rho > max(MAX_AUTOCORRELATION, MAX_AUTOCORRELATION_Z / np.sqrt(marginal.trades[0])):
        yield f"the returns have autocorrelation {rho:.2f}, so the Sharpe ratio understates risk"


@register_rule(
    "OF309",
    "few-periods",
    "Check those periods for bad data, and whether they could have been traded.",
)
def check_concentration(claim: LedgerClaimContext) -> Iterator[str]:
    returns = np.sort(claim.returns)
    total, n = returns.sum(), len(returns)
    if claim.assessment.unjudged or total <= 0 or n < MIN_CONCENTRATION_PERIODS:
        return
    top, sd = returns[-TOP_PERIOD_COUNT:], returns.std()
    is_large = returns.mean() > MIN_CONCENTRATION_T * sd / np.sqrt(n)
    if is_large and top.sum() > MAX_TOP_FRACTION * total and top.mean() > MAX_TOP_Z * sd:
        yield f"the best {len(top)} of {n:,} periods earn {top.sum() / total:.0%} of the total"


def _iter_slices(claim: LedgerClaimContext) -> Iterator[tuple[str, FloatArray, FloatArray, int]]:
    """Yield (name, values, t-statistics, claimed index) for each numeric parameter.

    The other parameters are fixed at their values in the claimed trial.
    """
    analysis, params = claim.analysis, claim.analysis.trial.params
    numeric = [k for k, v in params.items() if isinstance(v, Real) and not isinstance(v, bool)]
    slices: dict[str, dict[float, float]] = {key: {} for key in numeric if "seed" not in key}
    t = np.where(analysis.is_varying, analysis.t_statistics, 0).tolist()
    for index in _list_primary_indices(claim) if slices else ():
        trial = analysis.family.trials[index]
        if trial.params.keys() == params.keys():
            differing = [key for key, value in params.items() if trial.params[key] != value]
            if len(differing) == 1 and differing[0] in slices:
                value = trial.params[differing[0]]
                if isinstance(value, Real):
                    slices[differing[0]][float(value)] = t[index]
    for key, t_by_value in slices.items():
        t_by_value[params[key]] = t[analysis.index]
        if len(t_by_value) >= MIN_GRID_POINTS:
            values, t_values = zip(*sorted(t_by_value.items()), strict=True)
            yield key, np.array(values), np.array(t_values), values.index(params[key])


def _list_primary_indices(claim: LedgerClaimContext) -> Iterable[int]:
    """Return trial indices outside related families, whose parameters may mean something else."""
    indices = claim.analysis.family.input_indices.tolist()
    if not claim.related:
        return range(len(indices))
    primary = set(claim.families) - {related.family for related in claim.related}
    families = claim.context.membership.families
    trials = {stored for name in primary for stored in families.get(name, [])}
    return [index for index, i in enumerate(indices) if claim.members[i].stored in trials]


@register_rule(
    "OF310",
    "grid-edge",
    "Extend the grid, to see whether the result peaks or just follows exposure.",
)
def check_grid_edge(claim: LedgerClaimContext) -> Iterator[str]:
    if claim.assessment.fwer > MAX_CREDIBLE_FWER:
        return
    for key, values, t, index in _iter_slices(claim):
        from_edge = t if index == 0 else t[::-1]
        # A curve that is flat at the edge has reached its maximum.
        gain = from_edge[0] - np.median(t)
        is_rising = -np.diff(from_edge[:3]).max() > gain / len(t)
        if index in (0, len(t) - 1) and is_rising and gain > MIN_EDGE_GAIN_RATIO * from_edge[0]:
            yield f"{key}={values[index]:g} is the end of the grid, and results still rise there"


@register_rule(
    "OF311",
    "lone-peak",
    "Prefer a configuration whose neighbours work too, or confirm on a holdout.",
)
def check_isolated_peak(claim: LedgerClaimContext) -> Iterator[str]:
    if claim.assessment.fwer > MAX_CREDIBLE_FWER:
        return
    slices = _iter_slices(claim)
    adjacent = [t[j] for _, _, t, i in slices for j in (i - 1, i + 1) if 0 <= j < len(t)]
    claimed_t = claim.analysis.t_statistics[claim.analysis.index]
    if len(adjacent) >= 2 and max(adjacent) < claimed_t / 2:
        fraction = max(max(adjacent) / claimed_t, 0)
        yield f"its best neighbour in the grid reaches {fraction:.0%} of its Sharpe ratio"


@register_rule(
    "OF322",
    "shared-exposure",
    "Name a file of factor returns as factors in the policy, so that alpha is judged.",
)
def check_shared_exposure(claim: LedgerClaimContext) -> Iterator[str]:
    analysis = claim.analysis
    if analysis.family.adjustments.factors or analysis.incumbent or not _meets_max_fwer(claim):
        return
    peers = analysis.family.search.get_aligned_trials(analysis.index)
    n_passing = int((analysis.t_statistics[peers] > MIN_PASSING_T).sum())
    if len(peers) >= MIN_ALIGNED_TRIALS and n_passing >= MIN_PASSING_FRACTION * len(peers):
        correlations = analysis.family.search.get_correlations(analysis.index)[peers]
        rho = float(np.quantile(correlations, 1 - MIN_PASSING_FRACTION))
        if rho >= MIN_SHARED_CORRELATION:
            yield (
                f"{n_passing:,} of {len(peers):,} trials would pass alone, on what they share "
                f"(correlation {rho:.2f} or more). That may be the market: the claim has "
                f"beaten only {claim.assessment.measured_against}"
            )


@register_rule(
    "OF323",
    "alpha-is-interest",
    "Record total returns with the bill rate as benchmark=. If they are excess returns "
    "already, remove the RF column from the factors.",
    "error",
)
def check_interest_alpha(claim: LedgerClaimContext) -> Iterator[str]:
    """Detect total returns regressed on an excess market return, whose alpha includes interest."""
    analysis, factors = claim.analysis, claim.analysis.family.adjustments.factors
    if (
        not factors
        or (rates := factors.align_risk_free(analysis.net)) is None
        or not _meets_max_fwer(claim)
    ):
        return
    betas = [value for name, value in analysis.loadings.items() if MARKET_PATTERN.search(name)]
    if not betas or analysis.trial.metadata.benchmark:
        return
    rate = float(np.nan_to_num(rates).mean()) * analysis.annual_scale**2
    interest = np.clip(betas[0], 0, 1) * rate - analysis.settings.risk_free_rate
    volatility = analysis.profile.sd[analysis.index] * analysis.annual_scale
    net_sharpe = analysis.sharpe - interest / volatility
    required = PowerAnalysis(analysis, claim.policy).sharpe_to_pass
    if required is not None and net_sharpe < required <= analysis.sharpe:
        yield (
            f"with a market exposure of {betas[0]:.2f}, total returns would include {interest:.1%} "
            f"a year of interest. Without that its alpha has Sharpe {net_sharpe:.2f}, and fails"
        )


@register_rule(
    "OF325",
    "unproven-incumbent",
    "Approve the incumbent and cover its whole history, or leave out incumbent=.",
    "error",
)
def check_unproven_incumbent(claim: LedgerClaimContext) -> Iterator[str]:
    """Prevent a claim from passing by beating a strategy that is itself worthless."""
    if not (incumbent := claim.analysis.incumbent) or not _meets_max_fwer(claim):
        return
    years = claim.assessment.n_observations / claim.assessment.periods_per_year
    hurdle, standalone = claim.analysis.null_sharpe, claim.analysis.standalone
    # The shared dates may leave out the incumbent's gains, or the challenger's losses.
    is_proven = hurdle * years**0.5 > MIN_PASSING_T and standalone.sharpe > hurdle
    if claim.is_approved or (is_proven and incumbent.name in claim.context.ledger_state.approved):
        return
    if not is_significant(standalone, claim.policy):
        yield (
            f"it beats {incumbent.name}, which is not approved or earns little on their shared "
            f"dates, and would not pass by itself "
            f"(FWER {standalone.fwer.value:.2g})"
        )


def _meets_max_fwer(claim: LedgerClaimContext) -> bool:
    return bool(claim.metrics.fwer <= claim.policy.level)


IMPLAUSIBLE_SHARPE = BUILT_IN_RULES["OF307"]
