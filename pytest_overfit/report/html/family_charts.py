"""Charts that compare a claim with the other trials of its family."""

from functools import cached_property
from importlib.util import find_spec
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.cluster.hierarchy import leaves_list, linkage

from pytest_overfit import stats
from pytest_overfit.analysis.family import align_returns
from pytest_overfit.analysis.power_analysis import PowerAnalysis
from pytest_overfit.report.html.trial_charts import (
    BAND_STYLE,
    CLAIM_COLOUR,
    CLAIM_STYLE,
    DARK_COLOUR,
    FILL_COLOUR,
    LINE_COLOUR,
    MAX_TIME_POINTS,
    sample_evenly,
    style_histogram,
)
from pytest_overfit.stats.arrays import FloatArray
from pytest_overfit.stats.null.group import compute_gram
from pytest_overfit.utils.formatting import escape_controls

# Charts of a larger family use an evenly spaced sample, which the caption states.
MAX_HEATMAP_TRIALS, MAX_CLUSTERED_TRIALS, MAX_FAN_CHART_VALUES = 500, 200, 5_000_000
MAX_GRID_BINS = 60


def _truncate_label(value: object) -> str:
    return escape_controls(str(value))[:24]


class FamilyPlotter:
    def __init__(self, power_analysis: PowerAnalysis) -> None:
        self.analysis, self.power_analysis = power_analysis.analysis, power_analysis
        self.aligned_indices = self.analysis.family.search.get_aligned_trials(self.analysis.index)

    def plot_null_distribution(self, axes: Axes) -> str | None:
        if self.analysis.sharpe_discount:
            return None  # The placebo chart shows this search's null distribution.
        sharpes = self.analysis.score_to_sharpe(self.analysis.null.draw_max_scores().ravel())
        axes.hist(sharpes, 45, histtype="stepfilled", color=FILL_COLOUR, label="null maximum")
        axes.axvline(self.analysis.sharpe, color=CLAIM_COLOUR, linewidth=2, label="claimed")
        if (target := self.power_analysis.sharpe_to_pass) is not None:
            axes.axvline(target, color=DARK_COLOUR, linestyle="--", linewidth=1, label="to pass")
        style_histogram(axes)
        return (
            "The distribution of this search's max Sharpe if no trial has skill. A claim passes "
            "to the right of the dashed line."
        )

    def plot_fan_chart(self, axes: Axes) -> str | None:
        if len(self.aligned_indices) < 2:
            return None
        trial, trials = self.analysis.trial, self.analysis.family.own_trials
        dates, period_count = trial.series.dates, len(trial.series.values)
        limit = int(np.clip(MAX_FAN_CHART_VALUES // period_count, 20, 2 * MAX_HEATMAP_TRIALS))
        sample = sample_evenly(self.aligned_indices, limit)
        returns = align_returns([trial, *(trials[i] for i in sample)])
        observed = np.flatnonzero(~np.isnan(returns[:, 0]))
        totals = np.nancumsum(returns[observed[0] : observed[-1] + 1], axis=0)
        points = sample_evenly(np.arange(len(observed)), MAX_TIME_POINTS)
        totals = totals[observed[points] - observed[0]]
        time = observed[points] if dates is None else dates[points].astype("datetime64[ns]")
        for low, high, alpha in ((0, 100, 0.45), (25, 75, 1.0)):
            band = np.percentile(totals[:, 1:], [low, high], axis=1)
            axes.fill_between(time, band[0], band[1], alpha=alpha, **BAND_STYLE)
        axes.plot(time, totals[:, 0], **CLAIM_STYLE)
        axes.set(ylabel="sum of returns", xlabel="period" if dates is None else "")
        axes.tick_params("x", labelrotation=30)
        return (
            "The line is the claimed trial; the bands hold all trials and their middle half"
            f"{self._format_sample_note(limit)}. Some trial always ends on top, so look for a "
            "steady lead."
        )

    def plot_parameter_grid(self, axes: Axes) -> str | None:
        params, trials = self.analysis.trial.params, self.analysis.family.trials
        indices = [i for i, trial in enumerate(trials) if trial.params.keys() == params.keys()]
        cells = {key: [_make_sort_key(trials[i].params[key]) for i in indices] for key in params}
        steps = {key: sorted(set(values)) for key, values in cells.items()}
        varying_keys = [key for key in params if len(steps[key]) > 1]
        keys = sorted(varying_keys, key=lambda key: -len(steps[key]))[:2]
        if not keys:
            return None
        sizes = [min(len(steps[key]), MAX_GRID_BINS) for key in keys]
        coordinates = []
        for key, size, axis in zip(keys, sizes, (axes.xaxis, axes.yaxis), strict=False):
            bins = {value: rank * size // len(steps[key]) for rank, value in enumerate(steps[key])}
            coordinates.append(np.array([bins[value] for value in cells[key]]))
            ticks = {bins[value]: value[1] for value in steps[key][:: -(-len(steps[key]) // 6)]}
            labels = [f"{v:.4g}" if isinstance(v, float) else v for v in ticks.values()]
            axis.set_ticks(list(ticks), [_truncate_label(label)[:10] for label in labels])
            axis.set_label_text(_truncate_label(key))
        max_sharpes = np.full(sizes, np.nan)
        np.fmax.at(max_sharpes, tuple(coordinates), self.analysis.sharpes[indices])
        claim_point = [column[indices.index(self.analysis.index)] for column in coordinates]
        if len(keys) == 1:
            axes.plot(max_sharpes, "o-", color=LINE_COLOUR, markersize=3)
            axes.set_ylabel("annual Sharpe ratio")
            claim_point.append(self.analysis.sharpe)
        else:
            image = axes.imshow(max_sharpes.T, origin="lower", aspect="auto", interpolation="none")
            axes.figure.colorbar(image, label="annual Sharpe ratio")
        x, y = claim_point
        axes.plot(x, y, "*", color=CLAIM_COLOUR, markersize=13, mec="white", clip_on=False)
        return (
            "The best Sharpe ratio at each setting; the star is the claimed trial. "
            "A plateau is more robust than an isolated peak or the edge of the grid."
        )

    def plot_k_eff_estimates(self, axes: Axes) -> str | None:
        if len(self.aligned_indices) < 2:
            return None
        assessment = self.analysis.assessment
        estimates = {
            "trials": assessment.n_trials,
            "K_eff": assessment.k_eff,
            "average correlation": stats.average_correlation_trials(self._correlation),
            "effective rank": stats.effective_rank(self._correlation),
            "participation ratio": stats.participation_ratio(self._correlation),
        }
        if find_spec("sklearn"):
            rows = sample_evenly(np.arange(len(self._correlation)), MAX_CLUSTERED_TRIALS)
            sample = self._correlation[np.ix_(rows, rows)]
            estimates["ONC clusters"] = len(stats.onc_clusters(sample, max_clusters=30, restarts=1))
        values = list(estimates.values())
        colours = [DARK_COLOUR, CLAIM_COLOUR, *[FILL_COLOUR] * (len(values) - 2)]
        bars = axes.barh(list(estimates), values, color=colours)
        axes.bar_label(bars, [f"{value:,.1f}".removesuffix(".0") for value in values], padding=3)
        axes.set(xticks=[], xlim=(0, 1.25 * max(values)))
        axes.invert_yaxis()
        axes.spines["bottom"].set_visible(False)
        return (
            "K_eff is the number of independent trials with the same expected maximum. The pale "
            f"bars are other estimators{self._format_sample_note(MAX_HEATMAP_TRIALS)}, most of "
            "which fall as duplicates are added."
        )

    def plot_correlation(self, axes: Axes) -> str | None:
        if len(self.aligned_indices) < 2:
            return None
        distances = np.sqrt((1 - self._correlation[np.triu_indices(len(self._correlation), 1)]) / 2)
        order = leaves_list(linkage(distances, "average"))
        image = axes.imshow(self._correlation[np.ix_(order, order)], cmap="RdBu_r", vmin=-1, vmax=1)
        axes.figure.colorbar(image, label="correlation")
        axes.set_axis_off()
        return (
            f"Each row and column is a trial{self._format_sample_note(MAX_HEATMAP_TRIALS)}, with "
            "similar ones side by side. A dark square is a cluster of near duplicates."
        )

    def plot_growth(self, axes: Axes) -> str | None:
        if len(self.power_analysis.growth) < 2:
            return None
        trials, k_eff, max_sharpes = zip(*self.power_analysis.growth, strict=True)
        axes.plot(trials, max_sharpes, "o-", color=LINE_COLOUR, markersize=3)
        axes.axhline(self.analysis.sharpe, color=CLAIM_COLOUR, linewidth=2)
        axes.set_xlabel("trials, in recording order")
        axes.set_ylabel("expected max Sharpe", color=LINE_COLOUR)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        right_axes = axes.twinx()
        right_axes.plot(trials, k_eff, ":", color=DARK_COLOUR)
        right_axes.set_ylabel("K_eff (dotted)")
        right_axes.spines["right"].set_visible(True)
        return (
            "Each new trial raises the expected max Sharpe. The red line is the claimed Sharpe "
            "ratio. Where the curve levels off, new trials are correlated with earlier ones."
        )

    @cached_property
    def _correlation(self) -> FloatArray:
        sample = sample_evenly(self.aligned_indices, MAX_HEATMAP_TRIALS)
        matrix = compute_gram(self.analysis.family.search.get_loadings(sample))
        np.fill_diagonal(matrix, 1)
        return np.clip(matrix, -1, 1)

    def _format_sample_note(self, limit: int) -> str:
        return f" (a sample of {limit:,})" if len(self.aligned_indices) > limit else ""


def _make_sort_key(value: object) -> tuple[bool, Any]:
    return (False, value) if isinstance(value, Real) else (True, str(value))
