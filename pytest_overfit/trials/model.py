"""A trial: its returns, its metadata, its replay result and its walk-forward segments."""

import hashlib
import json
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict

from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray
from pytest_overfit.trials.dates import format_date
from pytest_overfit.trials.params import Params, encode_params, format_label
from pytest_overfit.utils.errors import OverfitError

# A search's reruns stop once this many have reached the real Sharpe ratio.
MAX_EXCEEDANCES = 3
# Enough for a family of 100 independent trials at a FWER of 0.05.
DEFAULT_MAX_RERUNS = 2000
MAX_LABEL_PARAMS, TRUNCATED_LABEL_PARAMS = 12, 3


class SearchReruns(BaseModel):
    """A search's result on the real prices, and on placebos that keep each asset's drift."""

    model_config = ConfigDict(frozen=True)

    sharpe: float
    volatility: float
    """The standard deviation of the real returns."""
    periods: int
    placebos: tuple[float, ...] = ()
    """The winner's Sharpe ratio in each rerun, in order. Empty if the trial could not pass."""
    has_incumbent: bool = False
    """Whether `placebos` also cover each winner's gain over the real winner's parameters."""

    def find_exceedances(self, sharpe: float | None = None) -> list[int]:
        """Return the 1-based reruns that reached the lower of `sharpe` and the real ratio."""
        threshold = self.sharpe if sharpe is None else min(sharpe, self.sharpe)
        return [rerun for rerun, value in enumerate(self.placebos, 1) if value >= threshold]

    def compute_p_value(self, sharpe: float | None = None) -> float:
        """Return h / l if rerun l is exceedance h; with g < h in n reruns, (g + 1) / (n + 1).

        Besag and Clifford (1991), "Sequential Monte Carlo p-values".
        """
        exceedances = self.find_exceedances(sharpe)
        if len(exceedances) >= MAX_EXCEEDANCES:
            return MAX_EXCEEDANCES / exceedances[MAX_EXCEEDANCES - 1]
        return (len(exceedances) + 1) / (len(self.placebos) + 1)

    @property
    def is_final(self) -> bool:
        """Whether further reruns cannot change the p-value."""
        return len(self.find_exceedances()) >= MAX_EXCEEDANCES

    def has_lower_p_value(self, other: SearchReruns) -> bool:
        """Return whether `other` is final, with the same Sharpe ratio and a higher p-value."""
        is_comparable = self.sharpe == other.sharpe and other.is_final
        return is_comparable and self.compute_p_value() < other.compute_p_value()


class Leak(BaseModel):
    """The statement at which a strategy uses data too early."""

    model_config = ConfigDict(frozen=True)

    file: str
    line: int
    source: str
    horizon: str
    """What it does, such as "reads 26 bars ahead"."""

    def __str__(self) -> str:
        return f"the code at {self.file}:{self.line} {self.horizon}: `{self.source}`"


class ReplayResult(BaseModel):
    """At most one of the three messages is set. With none, the strategy is certified."""

    model_config = ConfigDict(frozen=True)

    look_ahead: str | None = None
    """The evidence of look-ahead, if any."""
    leak: Leak | None = None
    """Where it is, if a line can be named."""
    problem: str | None = None
    """Why the reruns are unreliable."""
    unchecked: str | None = None
    """Why the reruns, though valid, cannot detect look-ahead."""
    runs: int = 0
    """The number of placebo runs in the look-ahead checks."""
    placebos: tuple[float, ...] = ()
    """The strategy's Sharpe ratio on each driftless placebo."""
    search: SearchReruns | None = None

    @property
    def certified(self) -> bool:
        return not (self.look_ahead or self.problem or self.unchecked)

    @property
    def uncertified_reason(self) -> str | None:
        return self.problem or self.unchecked

    @property
    def reruns(self) -> int:
        """The number of placebo runs: of the search if there was one, else of the strategy."""
        return len(self.search.placebos) if self.search else self.runs

    def merge_previous(self, previous: ReplayResult | None) -> ReplayResult:
        """Return this result merged with the `previous` replay of the same returns.

        Only a certified replay clears look-ahead. The previous search is retained if its winner is
        replayed alone, or if a narrower search finds the same winner.
        """
        if previous is None:
            return self
        is_inconclusive = not (self.certified or self.look_ahead)
        result = previous if previous.look_ahead and is_inconclusive else self
        search, previous_search = self.search, previous.search
        if previous_search and (not search or search.has_lower_p_value(previous_search)):
            search = previous_search
        return result.model_copy(update={"search": search})


class Series(NamedTuple):
    """Dated values are in date order with none missing. Undated ones keep NaN in place."""

    values: FloatArray
    dates: IntArray | None = None
    """Nanoseconds since 1970, UTC."""
    turnover: FloatArray | None = None
    """The fraction of capital traded in each period."""

    def to_bytes(self) -> tuple[bytes, bytes | None]:
        dates = None if self.dates is None else np.asarray(self.dates, "<i8").tobytes()
        return np.asarray(self.values, "<f8").tobytes(), dates

    def take(self, rows: slice | IntArray | BoolArray) -> Series:
        return Series._make(None if array is None else array[rows] for array in self)

    @property
    def observed(self) -> FloatArray:
        return self.values if self.dates is not None else self.values[~np.isnan(self.values)]


NO_RETURNS = Series(np.empty(0))


class WeightsProfile(NamedTuple):
    """What a trial's weights show and its returns do not."""

    gross: float
    net: float
    """The mean exposures."""
    delayed_mean: float
    delayed_square: float
    """The first two moments of the returns if every trade is one bar late."""
    largest_asset: str | None
    largest_share: float | None
    """That asset's share of the profit. None without a profit."""
    delisting_count: int

    def to_text(self) -> str:
        """Return JSON, rounded so that it is equal across machines."""
        rounded = self._replace(net=round(self.net, 9))
        return json.dumps([float(f"{x:.5g}") if isinstance(x, float) else x for x in rounded])

    @classmethod
    def from_text(cls, text: str) -> WeightsProfile:
        return cls._make(json.loads(text))


class TrialMetadata(NamedTuple):
    """How a trial's returns were produced. Each field is a column of the ledger."""

    adaptive: bool = False
    """An optimiser chose the trial from earlier results."""
    benchmark: str = ""
    """The name of the series that was subtracted from the returns, if any."""
    from_equity: bool = False
    """The returns were computed from levels, so they are fractions of capital."""
    cost_paid: float = 0.0
    """The cost per unit of turnover that the returns are known to be net of."""
    net: bool = False
    """The returns are declared to be after all costs, so no cost is charged."""
    replayed: bool = False
    """The returns were recorded by a replay, which must therefore certify them."""
    crashed: bool = False
    """The case raised an error other than an assertion's, and no case of its test recorded."""
    weights: str = ""
    """The text of a `WeightsProfile`, if the returns were computed from weights."""


class Trial(NamedTuple):
    name: str
    """Empty for an unnamed trial."""
    params: Params
    series: Series
    """Empty for an attempt without returns."""
    replay: ReplayResult | None = None
    metadata: TrialMetadata = TrialMetadata()
    session_time: str = ""
    """For a trial from a ledger, the start of the session that first stored it."""

    def update_metadata(self, **changes: Any) -> Trial:
        return self._replace(metadata=self.metadata._replace(**changes))

    @property
    def label(self) -> str:
        """The name and parameters. A long parameter list is truncated and given a digest."""
        if len(self.params) <= MAX_LABEL_PARAMS:
            return format_label(self.name, self.params)
        digest = hashlib.sha256(encode_params(self.params).encode()).hexdigest()[:8]
        head = dict(islice(self.params.items(), TRUNCATED_LABEL_PARAMS))
        head[f"{len(self.params) - TRUNCATED_LABEL_PARAMS} more"] = f"#{digest}"
        return format_label(self.name, head)


class Recording(NamedTuple):
    """A trial, with the options with which it was recorded."""

    trial: Trial
    occurrence: int = 0
    """The number of earlier trials of the same recorder with this name and these parameters."""
    family: str | None = None
    selected: bool = False
    segment: str | None = None
    pieces: int = 0
    """The number of walk-forward segments that were joined; 0 if none."""


def intern_dates(dates: bytes, cache: dict[bytes, IntArray]) -> IntArray:
    """Return one shared array for equal `dates`, which saves memory and alignment work."""
    return cache.setdefault(dates, np.frombuffer(dates, "<i8"))


def get_join_key(recording: Recording) -> Hashable:
    """Return a key that is equal for the segments of one trial."""
    params = encode_params(_get_shared_params(recording))
    return recording.trial.name, params, recording.occurrence, recording.family


def join_segments(segments: Sequence[Recording]) -> Recording:
    distinct = {(repr(_get_segment(s)), s.trial.series.values.tobytes()): s for s in segments}
    ordered = sorted(distinct.values(), key=_get_sort_key)
    first, count = ordered[0], len(ordered)
    joined = first.trial._replace(params=_get_shared_params(first))
    subject = f"the pieces of trial '{joined.label}' (segment='{first.segment}')"
    if len({key for key, _ in distinct}) < count:
        raise OverfitError(f"{subject} overlap: one was recorded twice, with other returns")
    parts = [segment.trial.series for segment in ordered]
    date_arrays = [part.dates for part in parts if part.dates is not None]
    if 0 < len(date_arrays) < count:
        raise OverfitError(f"{subject} cannot be joined: only some have dates")
    turnovers = [part.turnover for part in parts if part.turnover is not None]
    if 0 < len(turnovers) < count:
        raise OverfitError(f"{subject} cannot be joined: only some have turnover")
    if len({bool(segment.trial.metadata.benchmark) for segment in ordered}) > 1:
        raise OverfitError(f"{subject} cannot be joined: only some have a benchmark")
    if len({segment.trial.metadata.net for segment in ordered}) > 1:
        raise OverfitError(f"{subject} cannot be joined: only some have net=True")

    values = np.concatenate([part.values for part in parts])
    series = Series(values, turnover=np.concatenate(turnovers) if turnovers else None)
    if date_arrays:
        dates = np.concatenate(date_arrays)
        order = np.argsort(dates)
        series = series._replace(dates=dates).take(order)
        if len(repeats := np.flatnonzero(np.diff(dates[order]) == 0)):
            raise OverfitError(f"{subject} overlap on {format_date(dates[order][repeats[0]])}")
    adaptive = any(segment.trial.metadata.adaptive for segment in segments)
    from_equity = all(segment.trial.metadata.from_equity for segment in segments)
    trial = joined.update_metadata(from_equity=from_equity, adaptive=adaptive)
    selected = any(segment.selected for segment in segments)
    return first._replace(trial=trial._replace(series=series), selected=selected, pieces=count)


def _get_shared_params(recording: Recording) -> Params:
    return {key: value for key, value in recording.trial.params.items() if key != recording.segment}


def _get_segment(recording: Recording) -> object:
    return recording.trial.params[recording.segment or ""]


def _get_sort_key(recording: Recording) -> tuple[float, int, str]:
    value = _get_segment(recording)
    return (value, 0, "") if isinstance(value, int | float) else (0, len(str(value)), str(value))
