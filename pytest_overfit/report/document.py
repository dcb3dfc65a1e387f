"""The content of a claim's report section, independent of the output format."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Literal, NamedTuple

from pytest_overfit.analysis.assessment import Assessment
from pytest_overfit.analysis.power_analysis import (
    MAX_SPARE_TRIALS,
    TRUE_SHARPES,
    PassRequirement,
    PowerAnalysis,
)
from pytest_overfit.analysis.trial_analysis import TrialSummary
from pytest_overfit.gate.monitoring import MonitoringResult
from pytest_overfit.gate.verdict import (
    IMPLAUSIBLE_CHECK,
    JUDGED_CHECK,
    REPLAY_CHECKS,
    SHARPE_CHECKS,
    PreviousVerdict,
    Verdict,
)
from pytest_overfit.policy.registry import DEFAULT_MAX_FWER
from pytest_overfit.report.formatting import (
    format_basis_points,
    format_claim_metrics,
    format_correction,
    format_dsr,
    format_p_value,
    format_pair,
    format_rounded,
    format_sharpe,
)
from pytest_overfit.stats.forecast import COVERAGE
from pytest_overfit.trials.dates import format_date
from pytest_overfit.utils.formatting import format_count, format_truncated_list

type AnswerOutcome = Literal["passed", "failed", "waived", "unclear", "not asked"]
type DetailLevel = Literal["brief", "normal", "full"]
type AnswerParts = tuple[AnswerOutcome, str, str]
NOT_ASKED: tuple[AnswerOutcome, str] = ("not asked", "Not asked.")
MAX_LISTED_VERDICTS, MAX_LISTED_LOADINGS = 5, 12
MAX_LABEL_LENGTH = 120
MIN_SHOWN_YEARS, MAX_FRACTIONAL_YEARS, MAX_SHOWN_YEARS = 0.5, 30, 1000
SHARPE_RESOLUTION = 0.01
# From these shares of the mean return, the factors explain it in part, and mostly.
MIN_PARTIAL_SHARE, MIN_MAJOR_SHARE = 0.25, 0.5


class Answer(NamedTuple):
    name: str
    question: str
    outcome: AnswerOutcome
    answer: str
    """One to three words."""
    detail: str
    """The evidence, or how to enable the check."""


class MonitoringSummary(NamedTuple):
    """Statistics of the out-of-sample returns since an approval."""

    n_observations: int
    sharpe: float | None
    contradicted_on: str | None
    evidence: float
    """The latest CUSUM statistic. At 1 or more, the forecast is contradicted."""
    forecast_sharpe: float


def summarize_monitoring(monitoring: MonitoringResult) -> MonitoringSummary:
    result, dates, _, forecast = monitoring
    alarm = None if result.alarm_index is None else format_date(dates[result.alarm_index])
    evidence = float(result.statistic[-1]) if len(dates) else 0
    return MonitoringSummary(len(dates), result.sharpe, alarm, evidence, forecast)


def answer_questions(
    verdict: Verdict, summary: TrialSummary, requirement: PassRequirement | None
) -> list[Answer]:
    return [
        Answer("luck", "Is it luck?", *_answer_significance(verdict, summary)),
        Answer("look_ahead", "Did it see the future?", *_answer_look_ahead(verdict, summary)),
        Answer("market", "Is it only the market?", *_answer_market(verdict, summary)),
        Answer("costs", "Does it survive costs?", *_answer_costs(verdict, summary, requirement)),
        Answer("watch", "Does it still work?", *_answer_monitoring(verdict, summary)),
    ]


def _answer_significance(verdict: Verdict, summary: TrialSummary) -> AnswerParts:
    assessment, replay = summary.assessment, summary.trial.replay
    if cause := _find_invalidity(verdict):
        return "unclear", "Cannot tell.", f"Its returns are {cause}."
    if assessment.unjudged:
        return "failed", "Cannot tell.", _extract_first_sentence(f"it is {assessment.unjudged}")
    if verdict.find_failed_checks("adaptive"):
        detail = "Its trials were chosen from earlier results, in a way that cannot be simulated."
        return _get_failure_outcome(verdict, "adaptive"), "Cannot tell.", detail
    if verdict.find_failed_checks(JUDGED_CHECK):
        return "failed", "Cannot tell.", "The evidence is incomplete."
    trials, _, _, _, dsr, fwer = format_claim_metrics(verdict)
    scope = "the only trial" if assessment.n_trials == 1 else f"{trials} trials"
    if assessment.blend:
        scope += " and their blends"
    elif assessment.iterative:
        scope += f" in {assessment.iterative.n_rounds:,} rounds"
    elif replay and replay.search:
        scope = "its whole search" + (f", among {scope}" if assessment.n_trials > 1 else "")
    subject = f" for beating {assessment.incumbent}" if assessment.incumbent else ""
    detail = f"FWER {fwer} and DSR {dsr}{subject}, counting {scope}."
    if replay and replay.search and not replay.reruns:
        detail = "Its winner would not pass even as a single trial, so the search was not rerun."
    if verdict.find_failed_checks("max_fwer", "min_dsr"):
        return _get_failure_outcome(verdict, "max_fwer", "min_dsr"), "It could be.", detail
    if (assessment.textbook if verdict.is_textbook else assessment).fwer > DEFAULT_MAX_FWER:
        return "unclear", "It could be.", f"{detail} The policy accepts that."
    return "passed", "Unlikely.", detail


def _find_invalidity(verdict: Verdict) -> str | None:
    if verdict.find_failed_checks("look_ahead"):
        return "invalid because of look-ahead"
    return "not certified free of look-ahead" if verdict.find_failed_checks("replay") else None


def _answer_look_ahead(verdict: Verdict, summary: TrialSummary) -> AnswerParts:
    replay = summary.trial.replay
    for name, answer in (("look_ahead", "Yes."), ("replay", "Cannot tell.")):
        for check in verdict.find_failed_checks(name):
            detail = _extract_first_sentence(check.detail.partition(": ")[2])
            if replay and replay.leak:  # Its source may hold a full stop.
                detail = f"T{str(replay.leak)[1:]}."
            return _get_failure_outcome(verdict, name), answer, detail
    owner = "strategy_trials" if verdict.id else "pytest_overfit"
    if verdict.find_failed_checks(IMPLAUSIBLE_CHECK):
        detail = f"Its Sharpe ratio suggests so. Run it through {owner}.replay(strategy, prices)."
        return _get_failure_outcome(verdict, IMPLAUSIBLE_CHECK), "It could have.", detail
    if replay is None:
        return *NOT_ASKED, f"Run it through {owner}.replay(strategy, prices)."
    if replay.uncertified_reason:
        return "unclear", "Not checked.", _extract_first_sentence(replay.uncertified_reason)
    return "passed", "No sign of it.", f"It ran on {format_count(replay.runs, 'placebo market')}."


def _answer_market(verdict: Verdict, summary: TrialSummary) -> AnswerParts:
    assessment = summary.assessment
    if assessment.loadings.keys() <= {*assessment.approved_claims}:
        hint = "Set factors in the policy" if verdict.id else "Pass factors="
        return *NOT_ASKED, f"It is measured against {assessment.measured_against}. {hint}."
    if cause := _find_invalidity(verdict):
        return "unclear", "Cannot tell.", f"Its returns are {cause}."
    detail = f"Its alpha over {assessment.measured_against} has Sharpe {assessment.sharpe:z.2f}."
    outcome, share = _answer_significance(verdict, summary)[0], summary.factor_share
    if share is None:
        return "passed" if outcome == "passed" else "unclear", "No profit.", detail
    detail += f" The factors explain {min(max(share, 0), 1):.0%} of its mean return."
    if outcome == "passed" or share < MIN_PARTIAL_SHARE:
        return "passed", "No.", detail
    if share < MIN_MAJOR_SHARE:
        return "unclear", "In part.", detail
    return outcome, "Mostly." if assessment.sharpe > 0 else "Yes.", detail


def _answer_costs(
    verdict: Verdict, summary: TrialSummary, requirement: PassRequirement | None
) -> AnswerParts:
    assessment = summary.assessment
    if verdict.find_failed_checks("cost"):
        detail = "The policy sets a cost, and it has neither turnover= nor net=True."
        return _get_failure_outcome(verdict, "cost"), "Cannot tell.", detail
    if summary.trial.metadata.net:
        return *NOT_ASKED, "Its returns are declared to be net, so no cost is charged."
    if assessment.cost is None:
        hint = "Record turnover= and set a cost" if verdict.id else "Pass turnover= and cost="
        return *NOT_ASKED, f"Its returns are taken to be net. {hint}."
    limits = {"stops passing": verdict.max_passing_cost, "breaks even": assessment.break_even_cost}
    cost_limits = [
        f"{event} at {format_basis_points(cost)}" for event, cost in limits.items() if cost
    ]
    turnover_text = f"Its annual turnover is {assessment.annual_turnover:,.1f} times its capital."
    turnover_text += f" It {' and '.join(cost_limits)}." if cost_limits else ""
    if not assessment.cost:
        hint = "Set a cost in the policy" if verdict.id else "Pass cost="
        return *NOT_ASKED, f"No cost is charged. {turnover_text} {hint}."
    gross = summary.gross_sharpe
    detail = (
        f"Sharpe {assessment.sharpe:z.2f} after {format_basis_points(assessment.cost)} per unit of "
        f"turnover, and {format_sharpe(gross)} before. {turnover_text}"
    )
    if assessment.sharpe <= 0:
        return "failed", "No.", detail
    if cause := _find_invalidity(verdict):
        return "unclear", "Cannot tell.", f"Its returns are {cause}."
    if verdict.find_failed_checks(*SHARPE_CHECKS):
        target = requirement.sharpe_to_pass if requirement else None
        if gross is not None and target is not None and gross >= target:
            outcome = _get_failure_outcome(verdict, *SHARPE_CHECKS)
            return outcome, "No.", f"It would pass without them. {detail}"
    elif _answer_significance(verdict, summary)[0] == "passed":
        return "passed", "Yes.", detail
    return "unclear", "Still profitable.", detail


def _answer_monitoring(verdict: Verdict, summary: TrialSummary) -> AnswerParts:
    if verdict.monitoring is None:
        if verdict.decision:
            return *NOT_ASKED, "Only returns with dates can be monitored. Record them with dates."
        if verdict.status == "blocked" or "::" not in verdict.id:
            return *NOT_ASKED, "Once a test's claim passes, pytest-overfit approve monitors it."
        command = f"pytest-overfit approve {shlex.quote(verdict.id)} --by NAME"
        return *NOT_ASKED, f"To monitor it out of sample: {command}"
    monitoring = summarize_monitoring(verdict.monitoring)
    if not monitoring.n_observations:
        return "unclear", "Too early.", "It has no out-of-sample returns yet."
    years = monitoring.n_observations / summary.assessment.periods_per_year
    periods = format_count(monitoring.n_observations, "period")
    span = f"{years:.1f} years" if years >= MIN_SHOWN_YEARS else periods
    detail = (
        f"Out-of-sample Sharpe {format_sharpe(monitoring.sharpe)} over {span}, against a forecast "
        f"of {format_sharpe(monitoring.forecast_sharpe)}."
    )
    if monitoring.contradicted_on:
        detail += f" Monitoring raised an alarm on {monitoring.contradicted_on}."
        return _get_failure_outcome(verdict, "watch"), "No.", detail
    detail += f" The CUSUM is {format_rounded(monitoring.evidence, 1)}, and an alarm needs 1."
    return "passed", "No alarm.", detail


def _get_failure_outcome(verdict: Verdict, *names: str) -> AnswerOutcome:
    outcomes = {check.outcome for check in verdict.find_failed_checks(*names)}
    return "waived" if outcomes == {"waived"} else "failed"


def _extract_first_sentence(clause: str) -> str:
    first = clause.split(". ")[0]
    return f"{first[:1].upper()}{first[1:]}."


class ClaimDocument(NamedTuple):
    """The text of a claim's section, apart from its checks. Empty if it has no summary."""

    answers: Sequence[Answer] = ()
    result: Sequence[str] = ()
    remarks: Sequence[str] = ()
    facts: Sequence[tuple[str, str]] = ()
    details: Sequence[tuple[str, str]] = ()
    """The power and the textbook figures."""


def build_claim_document(
    verdict: Verdict, level: DetailLevel = "normal", requirement: PassRequirement | None = None
) -> ClaimDocument:
    """Build the section of `verdict`. The level "brief" omits the facts that are slow to compute.

    `requirement` overrides `verdict.power_analysis` as the source of the Sharpe ratio to pass.
    """
    if (summary := verdict.summary) is None:
        return ClaimDocument()
    requirement = requirement or verdict.power_analysis
    power = None if level == "brief" or _find_invalidity(verdict) else verdict.power_analysis
    return ClaimDocument(
        answer_questions(verdict, summary, requirement),
        list(_describe_result(verdict, summary, requirement)),
        list(_list_remarks(verdict, summary)),
        [*_list_facts(verdict, summary), *(_list_margins(verdict, power) if power else ())],
        list(_list_details(power)) if power and level == "full" else [],
    )


def _describe_result(
    verdict: Verdict, summary: TrialSummary, requirement: PassRequirement | None
) -> Iterator[str]:
    """Yield the claimed Sharpe ratio, the expected maximum under the null, and `requirement`."""
    assessment = summary.assessment
    requirement = requirement if verdict.find_failed_checks(*SHARPE_CHECKS) else None
    _, k_eff, sharpe, max_sharpe, _, fwer = format_claim_metrics(verdict)
    target = requirement.sharpe_to_pass if requirement else None
    if target is not None and target - assessment.sharpe < SHARPE_RESOLUTION:
        sharpe = format_pair(assessment.sharpe, target)[0]
    rank = "the best of" if summary.is_best else "selected from"
    counts = f"{k_eff} effective"
    if verdict.decision:
        rank = "approved from"
    elif verdict.id:
        counts += f"; {f'{n:,}' if (n := verdict.history.n_earlier) else 'none'} from earlier runs"
    trial_count = assessment.n_trials
    trials = f"{rank} {trial_count:,} trials" if trial_count > 1 else "the only trial"
    baseline = assessment.measured_against
    baseline_text = "" if baseline == "cash" else f" over {baseline}"
    label = _format_trial_label(summary.trial.label)
    sharpe += format_correction(assessment, " corrected for serial correlation")
    yield f"{label} has Sharpe {sharpe}{baseline_text}, {trials} ({counts})."
    if assessment.incumbent:
        yield (
            f"It has to beat {assessment.incumbent}, which has Sharpe "
            f"{format_sharpe(assessment.incumbent_sharpe)} on the "
            f"{format_count(assessment.n_observations, 'period')} that they share."
        )
    is_invalid = verdict.find_failed_checks(*REPLAY_CHECKS, "adaptive", "watch")
    if is_invalid or assessment.unjudged or summary.is_discounted:
        return  # The checks and notes give the cause; the expected max Sharpe would mislead.
    if blend := assessment.blend:
        padding = [""] * (blend.n_ingredients - len(blend.ingredients))
        names = format_truncated_list([*blend.ingredients, *padding])
        yield f"{blend.share:.0%} of this trial is {names}; judged as the best of such blends."
    yield f"The expected max Sharpe without skill is {max_sharpe}, and the FWER is {fwer}."
    if iterative := assessment.iterative:
        yield (
            f"It was judged as an iterative search: each of {iterative.n_rounds:,} rounds could "
            "build on earlier results. With every trial fixed in advance, the expected max Sharpe "
            f"would be {iterative.fixed_expected_max_sharpe:.2f} and the FWER "
            f"{format_p_value(iterative.fixed_fwer)}."
        )
    if requirement:
        yield _describe_requirement(assessment, requirement)
    if requirement and iterative and not blend:
        yield (
            "Each change that is kept for its result adds selection bias. Claim the winner on a "
            "holdout, or have the search rerun on placebo markets, with replay(..., search=...)."
        )
    elif requirement and blend:
        yield (
            "A blend of winners inherits their selection bias. Claim it on a holdout, or have the "
            "choice of ingredients rerun on placebo markets, with replay(..., search=...)."
        )


def _format_trial_label(label: str) -> str:
    if len(label) > MAX_LABEL_LENGTH:
        return f"{label[:MAX_LABEL_LENGTH]}..."
    return f"Trial {label}" if label.isdigit() else label or "The trial"


def _describe_requirement(assessment: Assessment, requirement: PassRequirement) -> str:
    if requirement.sharpe_to_pass is None:
        return "No Sharpe ratio would pass on this history."
    alternative = ""
    # A selected trial is fitted to its history, so its Sharpe ratio would not last on more data.
    if (
        requirement.years_to_pass
        and requirement.years_to_pass < MAX_SHOWN_YEARS
        and not (assessment.blend or assessment.iterative)
    ):
        years = assessment.n_observations / assessment.periods_per_year
        steps = 10 if requirement.years_to_pass < max(MAX_FRACTIONAL_YEARS, 2 * years) else 1
        required_years = math.ceil(requirement.years_to_pass * steps) / steps
        alternative = (
            f", or {required_years:g} years of data at Sharpe {assessment.sharpe:.2f} (it has "
            f"{years:.1f})"
        )
    target = format_pair(requirement.sharpe_to_pass, assessment.sharpe)[0]
    qualifier = "" if requirement.is_exact else "about "
    return f"To pass it needs {qualifier}Sharpe {target} on this history{alternative}."


def _list_remarks(verdict: Verdict, summary: TrialSummary) -> Iterator[str]:
    """Yield the assumptions and caveats that qualify the metrics."""
    assessment, history = summary.assessment, verdict.history
    if (approved := verdict.approved) and any(
        c.value is not None and not c.passed for c in verdict.checks
    ):
        yield (
            f"It was approved with Sharpe {approved.sharpe:.2f} and FWER "
            f"{format_p_value(approved.fwer)} among {format_count(approved.n_trials, 'trial')}. "
            "Every run judges the approved dates again, with today's data, costs, factors and "
            "locked thresholds, against all trials recorded before the approval. If those are "
            f'right, end it: pytest-overfit withdraw {shlex.quote(verdict.id)} --reason "..."'
        )
    if verdict.is_textbook:
        yield "The policy gates on the textbook figures, which ignore serial correlation."
    if assessment.periods_per_year_source == "assumed":
        yield f"No dates: {assessment.periods_per_year:g} periods a year assumed."
    yield from assessment.notes
    if sequential := verdict.sequential_test:
        yield (
            f"The search was judged {format_count(len(sequential.looks) - 1, 'time')} before, "
            f"first {sequential.describe_first_data()}. Repeated testing inflates the error rate, "
            f"so this look is held to {sequential.alpha_fraction:.0%} of the policy's level."
        )
    has_other_trials = len(history.by_test) > 1 or history.n_earlier
    if verdict.find_failed_checks("max_fwer", "min_dsr") and history.by_test and has_other_trials:
        tests = [f"{test} ({format_count(trials, 'trial')})" for test, trials in history.by_test]
        yield f"Tests that raise the expected max Sharpe most: {format_truncated_list(tests)}."
    if history.n_changed:
        yield (
            f"{format_count(history.n_changed, 'earlier trial')} gave other returns for a "
            "configuration that is recorded now. Both count. If the backtest draws random "
            "numbers, seed it. An edit that was tried must keep counting. If the earlier version "
            "was a bug, retire it:"
        )


def _list_facts(verdict: Verdict, summary: TrialSummary) -> Iterator[tuple[str, str]]:
    """Yield the track record as (label, text) pairs."""
    assessment, record = summary.assessment, summary.track_record
    if forecast := _describe_forecast(verdict, summary):
        yield "Forecast", forecast
    if corrected := assessment.corrected_sharpe:
        text = (
            f"{corrected:.2f} on long-run volatility. Serial correlation inflates the other Sharpe "
            f"ratios here {assessment.sharpe / corrected:.1f} times; the DSR and FWER allow for it."
        )
        yield "Corrected Sharpe", text
    period = record.summarize_all()
    returns = format_count(len(summary.trial.series.observed), "return")
    yield "Covers", f"{period.first} to {period.last} ({period.years:.1f} years, {returns})"
    yield "Measured against", _describe_baseline(summary)
    if assessment.loadings:
        largest = sorted(assessment.loadings.items(), key=lambda item: -abs(item[1]))
        texts = [f"{factor} {loading:z.2f}" for factor, loading in largest]
        yield "Factor loadings", format_truncated_list(texts, MAX_LISTED_LOADINGS)
    if closest := verdict.closest:
        yield (
            "Closest approved claim",
            f"{closest.claim}, at correlation {closest.correlation:z.2f}",
        )
    if holdings := assessment.holdings:
        exposures = f"{holdings.gross_exposure:.0%} gross and {holdings.net_exposure:z.0%} net"
        yield "Exposure", f"{exposures}, on average"
        if holdings.largest_asset:
            share = f"{holdings.largest_share:.0%} of the profit"
            yield "Largest asset", f"{holdings.largest_asset} earns {share}"
        basis = ", before factors" if assessment.loadings else ""
        yield "One bar late", f"Sharpe {format_sharpe(holdings.delayed_sharpe)}{basis}"
    if drawdown := summary.max_drawdown:
        depth = drawdown.depth
        text = f"{depth:.1%}" if drawdown.compounded else f"{depth:,.2f} in its own units"
        yield "Max drawdown", f"{text}, from {drawdown.first} to {drawdown.last}"
    if parts := record.split_subperiods():
        ratios = (f"{format_sharpe(part.sharpe)} from {part.first}" for part in parts)
        yield "Sharpe by period", ", ".join(ratios)
    if verdict.previous_verdicts:
        latest = list(map(_format_past_verdict, verdict.previous_verdicts[-MAX_LISTED_VERDICTS:]))
        older_count = len(verdict.previous_verdicts) - len(latest)
        yield (
            "Earlier verdicts",
            "; ".join([f"{older_count:,} older ones"] * (older_count > 0) + latest),
        )


def _describe_forecast(verdict: Verdict, summary: TrialSummary) -> str | None:
    assessment = summary.assessment
    if assessment.forecast_interval is None:
        return None
    if cause := _find_invalidity(verdict):
        return f"None: its returns are {cause}."
    if verdict.find_failed_checks("adaptive"):
        return "None: its search cannot be simulated."
    low, high = map(format_sharpe, assessment.forecast_interval)
    return (
        f"Sharpe {format_sharpe(assessment.sharpe)} in sample; expect "
        f"{format_sharpe(assessment.forecast_sharpe)} out of sample "
        f"({low} to {high}, {COVERAGE:.0%} interval)."
    )


def _describe_baseline(summary: TrialSummary) -> str:
    assessment, text = summary.assessment, summary.assessment.measured_against
    if assessment.cost:
        text += f", after {format_basis_points(assessment.cost)} per unit of turnover"
    elif text == "cash":
        text += "; nothing was subtracted"
    if benchmark_sharpe := summary.settings.benchmark_sharpe:
        text += f"; it has to beat a Sharpe ratio of {benchmark_sharpe:g}"
    return text


def _format_past_verdict(verdict: PreviousVerdict) -> str:
    return (
        f"{verdict.status} on {verdict.time[:10]} ({verdict.trial}, FWER "
        f"{format_p_value(verdict.fwer)}, {format_count(verdict.n_trials, 'trial')})"
    )


def _list_margins(verdict: Verdict, power: PowerAnalysis) -> Iterator[tuple[str, str]]:
    if power.analysis.assessment.n_trials > 1 and (trials := power.significant_trials):
        names = format_truncated_list(trials)
        yield "Significant trials", f"{len(trials):,} at FWER {power.level:.2g} ({names})"
    if verdict.status == "passed":
        rounded = float(f"{power.spare_trials:.2g}")
        number = "over a billion" if rounded >= MAX_SPARE_TRIALS else f"about {rounded:,.0f}"
        yield "Trial budget", f"It would still pass with {number} more independent trials."


def _list_details(power: PowerAnalysis) -> Iterator[tuple[str, str]]:
    powers = ", ".join(f"{power.compute_power(sr):.0%} at {sr:g}" for sr in TRUE_SHARPES)
    yield "Power", f"The probability of passing, by true Sharpe ratio: {powers}."
    max_sharpe, dsr, fwer = astuple(power.analysis.assessment.textbook)
    figures = f"DSR {format_dsr(dsr)}, FWER {format_p_value(fwer)}"
    yield "Textbook figures", f"Expected max Sharpe {max_sharpe:.2f}, {figures}."
