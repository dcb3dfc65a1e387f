"""Policy keys: the only declaration of each built-in check and setting."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, StringConstraints

from pytest_overfit.utils.errors import OverfitError

LooserPredicate = Callable[[Any, Any], bool]
Style = Literal["number", "count", "p-value", "confidence"]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Severity = Literal["error", "warning", "off"]
SEVERITIES: tuple[Severity, ...] = ("off", "warning", "error")
DEFAULT_MAX_FWER = 0.05
_Probability = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=1)]
_DEDUCTION_KEYS = ("risk_free_rate", "cost", "factors")
_SIGNIFICANCE_KEYS = ("method", "prior_trials", "benchmark_sharpe", *_DEDUCTION_KEYS)


def is_higher(old: Any, new: Any) -> bool:
    return old is not None and (new is None or new > old)


def is_lower(old: Any, new: Any) -> bool:
    return old is not None and (new is None or new < old)


def adds_names(old: Any, new: Any) -> bool:
    return old is not None and (new is None or not set(new) <= set(old))


def make_order_predicate(*loosest_first: object) -> LooserPredicate:
    return lambda old, new: loosest_first.index(new) < loosest_first.index(old)


@dataclass(frozen=True)
class PolicyKey:
    """A key of `overfit.yaml`. Direct instances are settings, and subclasses are checks."""

    name: str
    kind: Any
    """The type annotation that pydantic validates values against."""
    default: Any
    description: str
    is_looser: LooserPredicate
    """Given distinct old and new values, whether the new one lets more claims pass."""
    _: KW_ONLY
    written_in: Literal["marker", "team", "top level"] = "team"
    """The narrowest scope in which the key may be set."""
    fixed_by_lock: bool = False
    """Whether a lock forbids tightening it as well."""
    depends_on: tuple[str, ...] = ()
    """Settings that could weaken this key. A lock on the key also forbids loosening them."""

    def is_loosened(self, old: Any, new: Any) -> bool:
        return bool(new != old and self.is_looser(old, new))


class Measurement(NamedTuple):
    passed: bool
    value: float | None = None
    threshold: float | None = None
    detail: str = ""


class Threshold(PolicyKey):
    """A limit on a metric of every claim, which a policy can set, lock and waive.

    Parameters
    ----------
    name, description
        The policy key, which starts with `max_` or `min_`, and its text in the JSON schema.
    figure
        `figure(claim)` returns the metric, or the reason it is undefined, which fails the claim.
    default, kind
        The default limit (None disables the check), and the type of a limit.
    label, style
        How reports name and round the metric.
    depends_on
        Settings that a lock on this key also protects from loosening.

    Raises
    ------
    OverfitError
        If `name` has neither prefix.
    """

    def __init__(
        self,
        name: str,
        figure: Callable[[Any], float | str],
        description: str = "",
        *,
        default: float | None = None,
        label: str = "",
        style: Style = "number",
        kind: Any = float,
        depends_on: tuple[str, ...] = (),
    ) -> None:
        if not name.startswith(("max_", "min_")):
            raise OverfitError(f"a threshold's name starts with max_ or min_, and got '{name}'")
        self.get_metric, self.label, self.style = figure, label or name, style
        super().__init__(
            name,
            kind | None,
            default,
            description,
            is_higher if name.startswith("max_") else is_lower,
            written_in="marker",
            depends_on=depends_on,
        )

    def evaluate_claim(self, claim: Any, limit: float | None) -> Measurement | None:
        if limit is None:
            return None
        value = self.get_metric(claim)
        if isinstance(value, str):
            return Measurement(False, None, limit, value)
        return Measurement(self.is_within_limit(value, limit), value, limit)

    def is_within_limit(self, value: float, limit: float) -> bool:
        return bool(value <= limit if self.is_looser is is_higher else value >= limit)


class Requirement(PolicyKey):
    """Evidence that a policy can require of every claim, by setting `name` to true.

    Parameters
    ----------
    name, description, default
        The policy key, its text in the JSON schema, and its default value.
    lacking
        `lacking(claim)` returns what is missing and how to supply it, or None.
    """

    def __init__(
        self,
        name: str,
        lacking: Callable[[Any], str | None],
        description: str = "",
        *,
        default: bool = False,
    ) -> None:
        self.find_missing = lacking
        super().__init__(name, bool, default, description, is_lower, written_in="marker")

    def evaluate_claim(self, claim: Any, required: bool) -> Measurement | None:
        if not required:
            return None
        missing = self.find_missing(claim)
        return Measurement(missing is None, detail=missing or "")


PolicyCheck = Threshold | Requirement


CHECKS: tuple[PolicyCheck, ...] = (
    Threshold(
        "max_fwer",
        lambda claim: claim.metrics.fwer,
        "Maximum family-wise error rate.",
        default=DEFAULT_MAX_FWER,
        label="FWER",
        style="p-value",
        kind=Annotated[float, Field(gt=0, le=1)],
        depends_on=_SIGNIFICANCE_KEYS,
    ),
    Threshold(
        "min_dsr",
        lambda claim: claim.metrics.dsr,
        "Minimum deflated Sharpe ratio.",
        default=0.5,
        label="DSR",
        style="confidence",
        kind=_Probability,
        depends_on=_SIGNIFICANCE_KEYS,
    ),
    Threshold(
        "max_k_eff",
        lambda claim: claim.assessment.k_eff,
        "Maximum effective number of trials.",
        label="K_eff",
        style="count",
        kind=Annotated[float, Field(ge=1)],
        depends_on=("prior_trials",),
    ),
    Threshold(
        "max_trials",
        lambda claim: claim.assessment.n_trials,
        "Maximum trial count.",
        label="trials",
        kind=_Count,
        depends_on=("prior_trials",),
    ),
    Threshold(
        "min_sharpe",
        lambda claim: claim.assessment.sharpe,
        "Minimum annual Sharpe ratio.",
        label="Sharpe",
        depends_on=(*_DEDUCTION_KEYS, "periods_per_year"),
    ),
    Threshold(
        "min_observations",
        lambda claim: claim.assessment.n_observations,
        "Minimum number of returns.",
        label="observations",
        kind=_Count,
    ),
    Threshold(
        "max_pbo",
        lambda claim: claim.pbo,
        "Maximum probability of backtest overfitting.",
        label="PBO",
        kind=_Probability,
    ),
    Threshold(
        "min_delayed_sharpe",
        lambda claim: (
            claim.assessment.holdings.delayed_sharpe
            if claim.assessment.holdings
            else "trades can only be delayed if they are known. Pass weights= and prices= to "
            'record, or output="weights" to replay'
        ),
        "Minimum annual Sharpe ratio when every trade is one bar late.",
        label="Sharpe one bar late",
        depends_on=("risk_free_rate", "cost", "periods_per_year"),
    ),
    Threshold(
        "max_correlation",
        lambda claim: claim.max_correlation,
        "Maximum correlation with an approved claim.",
        label="correlation",
        kind=_Probability,
    ),
    Requirement(
        "require_turnover",
        lambda claim: (
            "no turnover was recorded, so costs cannot be charged. Pass turnover= to record"
            if claim.summary.trial.series.turnover is None
            else None
        ),
        "Whether a claim must come with its turnover.",
    ),
    Requirement(
        "require_replay",
        lambda claim: (
            claim.summary.trial.replay.uncertified_reason
            if claim.summary.trial.replay
            else "the strategy was not replayed. Use strategy_trials.replay(strategy, prices)"
        ),
        "Whether a claim must have been checked for look-ahead on placebo markets.",
    ),
)

SETTINGS = (
    PolicyKey(
        "method",
        Literal["calibrated", "textbook"],
        "calibrated",
        "The statistics that the checks use.",
        make_order_predicate("textbook", "calibrated"),
        fixed_by_lock=True,
    ),
    PolicyKey(
        "periods_per_year",
        Annotated[float, Field(gt=0)] | None,
        None,
        "Default: from the dates.",
        operator.ne,
        written_in="marker",
    ),
    PolicyKey(
        "risk_free_rate",
        Annotated[float, Field(gt=-0.5, lt=1)],
        0.0,
        "Annual; 0.04 is 4%.",
        is_lower,
        fixed_by_lock=True,
    ),
    PolicyKey(
        "benchmark_sharpe",
        Annotated[float, Field(ge=0, le=100)],
        0.0,
        "Annual Sharpe ratio to beat.",
        is_lower,
        written_in="marker",
    ),
    PolicyKey(
        "prior_trials",
        Annotated[int, Field(ge=0, le=10**15)],
        0,
        "Trials tried before recording.",
        is_lower,
        written_in="marker",
    ),
    PolicyKey(
        "cost",
        Annotated[float, Field(ge=0, lt=1)],
        0.0,
        "Charged on each unit of turnover; 0.0005 is 5 basis points.",
        is_lower,
        written_in="marker",
    ),
    PolicyKey(
        "factors",
        Text | None,
        None,
        "A file of factor returns, relative to this one. Trials are judged on their alpha.",
        lambda old, new: old is not None,
        fixed_by_lock=True,
    ),
    PolicyKey(
        "incumbent",
        Text | None,
        None,
        "The id of a test or claim whose Sharpe ratio is to be beaten.",
        lambda old, new: old is not None,
        written_in="marker",
    ),
    PolicyKey(
        "incremental",
        bool,
        False,
        "Whether trials are judged on their alpha over the approved claims.",
        is_lower,
        written_in="marker",
    ),
    PolicyKey(
        "ledger",
        Literal["required", "optional"],
        "optional",
        "Whether a run without the record of earlier trials fails.",
        make_order_predicate("optional", "required"),
        written_in="top level",
    ),
    PolicyKey(
        "require_claims",
        bool,
        False,
        "Whether a skipped claim, or a run without claims, fails.",
        is_lower,
        written_in="top level",
    ),
    PolicyKey(
        "families",
        list[Text] | None,
        None,
        "The only family names allowed.",
        adds_names,
        written_in="top level",
    ),
)


def collect_keys(custom: Iterable[PolicyCheck] = ()) -> dict[str, PolicyKey]:
    """Return the built-in checks, the `custom` checks and the settings, by name."""
    keys: dict[str, PolicyKey] = {}
    for key in (*CHECKS, *custom, *SETTINGS):
        if keys.setdefault(key.name, key) is not key or key.name in ("family", "paths", "lint"):
            raise OverfitError(f"a plugin declares the check '{key.name}', and that name is taken")
    return keys
