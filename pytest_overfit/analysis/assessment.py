"""The metrics of one trial: its selection-adjusted assessment and its track record."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from pytest_overfit.inputs.column_statistics import is_percent_scale
from pytest_overfit.stats.arrays import FloatArray
from pytest_overfit.stats.profile import is_varying
from pytest_overfit.trials.dates import format_date
from pytest_overfit.trials.model import ReplayResult, Series
from pytest_overfit.trials.params import Params

MAX_SUBPERIODS, MIN_SUBPERIOD_LENGTH = 4, 12
# The minimum fraction of the observations on each side of a structural break.
MIN_BREAK_FRACTION = 0.15


@dataclass(frozen=True)
class Settings:
    """Rates and Sharpe ratios are annual."""

    periods_per_year: float | None = None
    risk_free_rate: float = 0.0
    benchmark_sharpe: float = 0.0
    prior_trials: int = 0


@dataclass(frozen=True)
class Thresholds:
    """Decision thresholds. An estimate near one is refined, so that noise does not decide."""

    fwer: tuple[float, ...] = (0.05, 0.01)
    dsr: tuple[float, ...] = ()
    k_eff: tuple[float, ...] = ()


@dataclass(frozen=True)
class TextbookMetrics:
    expected_max_sharpe: float
    dsr: float
    fwer: float


@dataclass(frozen=True)
class Blend:
    """Other trials largely reproduce this one, so it is tested as the best of their blends."""

    share: float
    """The fraction of the trial's variance that the blend explains."""
    n_ingredients: int
    ingredients: tuple[str, ...]
    """The ten trials with the largest weights, in descending order."""


@dataclass(frozen=True)
class IterativeSearch:
    """Later trials may have been chosen from earlier results, so the null chooses them too."""

    n_rounds: int
    fixed_fwer: float
    fixed_expected_max_sharpe: float
    """The figures if every trial had been fixed in advance."""


@dataclass(frozen=True)
class Holdings:
    """What the weights of a trial show. Exposures are means, as fractions of capital."""

    gross_exposure: float
    net_exposure: float
    largest_asset: str | None
    largest_share: float | None
    """That asset's share of the profit before costs. None without a profit."""
    delayed_sharpe: float
    """The annual Sharpe ratio after costs, and before factors, if every trade is one bar late."""


@dataclass(frozen=True)
class Assessment:
    """Sharpe ratios are annualised. Fields that end in `_se` are simulation standard errors."""

    trial: str
    params: Params
    n_trials: int
    n_observations: int
    k_eff: float
    k_eff_se: float
    sharpe: float
    expected_max_sharpe: float
    dsr: float
    fwer: float
    fwer_se: float
    textbook: TextbookMetrics
    periods_per_year: float
    periods_per_year_source: Literal["given", "dates", "assumed"]
    unjudged: str | None = None
    """Why the trial cannot be judged. If set, `dsr` is 0 and `fwer` is 1."""
    notes: list[str] = field(default_factory=list)
    measured_against: str = "cash"
    """A description of the baseline: cash, a risk-free rate, a benchmark or factors."""
    loadings: dict[str, float] = field(default_factory=dict)
    """The exposure to each factor. With factors, every metric describes the trial's alpha."""
    cost: float | None = None
    """The cost per unit of turnover. None without turnover: the returns are then assumed net."""
    annual_turnover: float | None = None
    break_even_cost: float | None = None
    """The cost per unit of turnover at which the Sharpe ratio would be 0."""
    forecast_sharpe: float | None = None
    """The out-of-sample Sharpe ratio to expect, corrected for selection bias and decay."""
    forecast_interval: tuple[float, float] | None = None
    """The 90% interval for the true out-of-sample Sharpe ratio."""
    look_ahead: str | None = None
    """The evidence of look-ahead that a replay found, if any."""
    reruns: int = 0
    """The number of placebo runs: of the search if there was one, otherwise of the strategy."""
    replay: ReplayResult | None = None
    blend: Blend | None = None
    iterative: IterativeSearch | None = None
    forecast_decay: float = 0.0
    """The amount subtracted from `forecast_sharpe` because real edges fade."""
    search_p_value: float | None = None
    """For the winner of a replayed search, the p-value of its returns after any deductions."""
    holdings: Holdings | None = None
    incumbent: str | None = None
    incumbent_sharpe: float | None = None
    """On the shared dates, as `sharpe` then is. The DSR and the FWER test their difference."""
    approved_claims: tuple[str, ...] = ()
    """The keys of `loadings` that are approved claims, for an incremental claim."""
    corrected_sharpe: float | None = None
    """For serially correlated returns: `sharpe` on their long-run volatility (Lo 2002)."""


class Subperiod(NamedTuple):
    """`first` and `last` are dates, or 1-based period numbers for an undated series."""

    first: str
    last: str
    years: float
    sharpe: float | None
    """Annual. None if the returns do not vary."""


class Drawdown(NamedTuple):
    depth: float
    """A fraction of the peak if `compounded`, otherwise in the units of the returns."""
    compounded: bool
    first: str
    """The first period after the peak."""
    last: str


class StructuralBreak(NamedTuple):
    before: Subperiod
    after: Subperiod
    z: float
    """The decrease in the Sharpe ratio, in standard errors for independent returns."""


class TrackRecord:
    """Descriptive statistics of a series. Sharpe ratios are net of the annual risk-free `rate`."""

    def __init__(self, series: Series, periods_per_year: float, rate: float = 0.0) -> None:
        self._period_indices = np.flatnonzero(~np.isnan(series.values))
        self._dates, self._periods_per_year = series.dates, periods_per_year
        self._returns = series.values[self._period_indices].astype(float)
        self._excess = self._returns - rate / periods_per_year

    def summarize_all(self) -> Subperiod:
        return self._summarize_range(0, len(self._returns))

    def split_subperiods(self) -> list[Subperiod]:
        """Return subperiods of equal length; none if the series is too short for two."""
        count = min(len(self._returns) // MIN_SUBPERIOD_LENGTH, MAX_SUBPERIODS)
        bounds = np.linspace(0, len(self._returns), count + 1).round().astype(int).tolist()
        return [self._summarize_range(*pair) for pair in pairwise(bounds)] if count > 1 else []

    def compute_log_wealth(self) -> FloatArray | None:
        """Return log wealth at each period boundary; None if any return is below -1."""
        if self._returns.min() < -1:
            return None
        with np.errstate(divide="ignore"):  # After a total loss, log wealth stays -inf.
            return np.append(0, np.cumsum(np.log1p(self._returns)))

    def find_max_drawdown(self) -> Drawdown | None:
        """Return the maximum drawdown; None if the cumulative return never decreases."""
        is_percent = is_percent_scale(self._returns, self._periods_per_year)
        wealth = None if is_percent else self.compute_log_wealth()
        level = np.append(0, np.cumsum(self._returns)) if wealth is None else wealth
        drawdowns = np.maximum.accumulate(level) - level
        trough = int(drawdowns.argmax())
        if not trough:
            return None
        peak = int(np.flatnonzero(drawdowns[:trough] == 0)[-1])
        depth = drawdowns[trough] if wealth is None else -np.expm1(-drawdowns[trough])
        first, last = self._format_period(peak), self._format_period(trough - 1)
        return Drawdown(float(depth), wealth is not None, first, last)

    def find_sharpe_break(self) -> StructuralBreak | None:
        """Return the split that maximises the z-score of the decrease in the Sharpe ratio.

        z = (SR before - SR after) / sqrt(1 / n before + 1 / n after), with ratios per period. This
        is Quandt's statistic for a break at an unknown date.
        """
        length = len(self._excess)
        min_length = max(round(MIN_BREAK_FRACTION * length), MIN_SUBPERIOD_LENGTH)
        splits = np.arange(min_length, length - min_length + 1)
        if not len(splits):
            return None
        before = _compute_expanding_sharpes(self._excess)[splits - 1]
        after = _compute_expanding_sharpes(self._excess[::-1])[length - splits - 1]
        z = (before - after) / np.sqrt(1 / splits + 1 / (length - splits))
        split = int(splits[z.argmax()])
        return StructuralBreak(
            self._summarize_range(0, split), self._summarize_range(split, length), float(z.max())
        )

    def _summarize_range(self, start: int, stop: int) -> Subperiod:
        excess = self._excess[start:stop]
        mean, sd = excess.mean(), excess.std(ddof=min(len(excess) - 1, 1))
        annual_scale = np.sqrt(self._periods_per_year)
        sharpe = float(mean / sd * annual_scale) if is_varying(sd, mean) else None
        years = len(excess) / self._periods_per_year
        return Subperiod(self._format_period(start), self._format_period(stop - 1), years, sharpe)

    def _format_period(self, index: int) -> str:
        period = int(self._period_indices[index])
        return f"period {period + 1:,}" if self._dates is None else format_date(self._dates[period])


def _compute_expanding_sharpes(returns: FloatArray) -> FloatArray:
    """Return the per-period Sharpe ratio of each prefix of `returns`; 0 for a constant prefix."""
    counts = np.arange(1, len(returns) + 1)
    means = np.cumsum(returns) / counts
    sds = np.sqrt(np.maximum(np.cumsum(returns**2) / counts - means**2, 0))
    return np.asarray(np.divide(means, sds, out=np.zeros(len(sds)), where=is_varying(sds, means)))
