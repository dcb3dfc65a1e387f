"""Charts of the claimed trial, and the style that all charts share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from numpy.typing import NDArray

from pytest_overfit.analysis.trial_analysis import TrialSummary
from pytest_overfit.gate.monitoring import MonitoringResult
from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.stats.forecast import COVERAGE
from pytest_overfit.trials.model import ReplayResult
from pytest_overfit.utils.formatting import format_count

CLAIM_COLOUR, LINE_COLOUR, FILL_COLOUR, DARK_COLOUR = "#b3261e", "#35689a", "#c5d5e6", "#1c2430"
RC_PARAMS: Any = {
    "font.size": 9.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "pytest-overfit",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
BAND_STYLE: Any = {"color": FILL_COLOUR, "linewidth": 0}
CLAIM_STYLE: Any = {"color": CLAIM_COLOUR, "linewidth": 1.3}
MAX_TIME_POINTS = 300
MAX_SEGMENTS = 250


def sample_evenly(items: IntArray, limit: int) -> IntArray:
    return items.take(np.linspace(0, len(items) - 1, min(len(items), limit)).round().astype(int))


def add_top_legend(axes: Axes) -> None:
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, columnspacing=1)


def style_histogram(axes: Axes) -> None:
    axes.set(xlabel="annual Sharpe ratio", yticks=[])
    axes.spines["left"].set_visible(False)
    add_top_legend(axes)


def plot_track_record(summary: TrialSummary, axes: Axes) -> str:
    cumulative = np.cumsum(summary.net.observed)
    peaks = np.maximum.accumulate(np.maximum(cumulative, 0))
    points, dates = _find_extrema(cumulative), summary.net.dates
    time = points + 1 if dates is None else _prepare_date_axis(axes, dates[points])
    axes.fill_between(time, cumulative[points], peaks[points], **BAND_STYLE)
    axes.plot(time, cumulative[points], label="recorded, after costs", **CLAIM_STYLE)
    if summary.assessment.loadings:
        alpha = np.cumsum(summary.trial.series.observed)
        axes.plot(time, alpha[points], color=LINE_COLOUR, linewidth=1.3, label="alpha")
        add_top_legend(axes)
    axes.set(ylabel="sum of returns", xlabel="period" if dates is None else "")
    return "The shaded area is the drawdown. Look for gains in the latest years."


def plot_placebos(summary: TrialSummary, replay: ReplayResult, axes: Axes) -> str | None:
    search = replay.search if replay.search and replay.search.placebos else None
    if not (placebos := (search or replay).placebos):
        return None
    sharpes = np.array(placebos) * summary.annual_scale
    observed = search.sharpe * summary.annual_scale if search else summary.assessment.sharpe
    span = (min(sharpes.min(), observed, 0), max(sharpes.max(), observed, 0))
    axes.hist(sharpes, 30, range=span, histtype="stepfilled", color=FILL_COLOUR, label="placebos")
    axes.axvline(observed, color=CLAIM_COLOUR, linewidth=2, label="real prices")
    style_histogram(axes)
    markets = format_count(len(placebos), "placebo market")
    if search:
        p_value = summary.assessment.search_p_value
        return (
            f"The whole search, rerun on {markets} that keep each asset's drift. "
            f"{len(search.find_exceedances()):,} did as well"
        ) + ("." if p_value is None else f" (p = {p_value:.2g}).")
    return (
        f"The strategy on {markets} without drift. Honest code earns nothing there, apart from "
        "costs and carry."
    )


def plot_forecast_cone(monitoring: MonitoringResult, axes: Axes) -> str:
    result, dates = monitoring.result, monitoring.dates
    points = _find_extrema(result.cumulative_return)
    time, expected, margin = _prepare_date_axis(axes, dates[points]), result.expected, result.margin
    axes.fill_between(time, (expected - margin)[points], (expected + margin)[points], **BAND_STYLE)
    axes.plot(time, expected[points], "--", color=LINE_COLOUR, linewidth=1, label="forecast")
    axes.plot(time, result.cumulative_return[points], label="actual", **CLAIM_STYLE)
    if result.alarm_index is not None:
        alarm_date = _prepare_date_axis(axes, dates[[result.alarm_index]])
        alarm_return = result.cumulative_return[[result.alarm_index]]
        axes.plot(alarm_date, alarm_return, "o", color=DARK_COLOUR, label="alarm")
    axes.set_ylabel("sum of returns, as judged")
    add_top_legend(axes)
    return (
        f"On any one date the forecast puts the sum inside the cone {COVERAGE:.0%} of the time. "
        "Leaving it raises no alarm: the CUSUM decides."
    )


def plot_cusum(monitoring: MonitoringResult, axes: Axes) -> str:
    result, dates = monitoring.result, monitoring.dates
    points = _find_extrema(result.statistic)
    axes.plot(_prepare_date_axis(axes, dates[points]), result.statistic[points], **CLAIM_STYLE)
    axes.axhline(1, color=DARK_COLOUR, linestyle="--", linewidth=1)
    axes.set(ylabel="CUSUM / control limit", ylim=(0, 1.1 * result.statistic.max(initial=1)))
    return (
        "The statistic rises while the out-of-sample Sharpe ratio is more than 1 below the "
        "forecast, and falls otherwise. Reaching the dashed line raises the alarm."
    )


def _find_extrema(values: FloatArray) -> IntArray:
    """Return the indices to plot: both ends, and each segment's minimum and maximum."""
    segments = np.array_split(np.arange(len(values)), min(MAX_SEGMENTS, len(values)))
    extremes = [part[[values[part].argmin(), values[part].argmax()]] for part in segments]
    return np.unique([[0, len(values) - 1], *extremes])


def _prepare_date_axis(axes: Axes, dates: IntArray) -> NDArray[np.datetime64]:
    """Give `axes` a few concise date ticks, and return `dates` as datetime64."""
    locator = AutoDateLocator(minticks=2, maxticks=6)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    return dates.astype("datetime64[ns]")
