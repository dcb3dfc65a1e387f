"""Charts of the firm's status."""

import numpy as np
from matplotlib.axes import Axes

from pytest_overfit.gate.status import TARGET_VOLATILITY, ClaimStatus, PortfolioStatus
from pytest_overfit.report.html.trial_charts import (
    CLAIM_COLOUR,
    DARK_COLOUR,
    LINE_COLOUR,
    MAX_TIME_POINTS,
    add_top_legend,
    sample_evenly,
)

MAX_LABELLED_CLAIMS, MAX_LABEL_LENGTH = 15, 20


def plot_equity(portfolio: PortfolioStatus, axes: Axes) -> str:
    for label, returns, colour in (
        ("in sample", portfolio.in_sample, LINE_COLOUR),
        ("out of sample", portfolio.out_of_sample, CLAIM_COLOUR),
    ):
        if len(points := sample_evenly(np.flatnonzero(~np.isnan(returns)), MAX_TIME_POINTS)):
            dates, equity = portfolio.dates.astype("datetime64[ns]"), np.nancumprod(1 + returns)
            axes.plot(dates[points], equity[points], color=colour, linewidth=1.3, label=label)
    axes.set(ylabel="growth of 1, on a log scale", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("{x:g}" if np.ptp(np.log10(axes.get_ylim())) < 1 else "")
    axes.tick_params("x", labelrotation=30)
    add_top_legend(axes)
    return (
        f"Each approved claim at {TARGET_VOLATILITY:.0%} in-sample volatility, equally weighted. "
        "A claim moves from one curve to the other after its approved dates."
    )


def plot_correlations(portfolio: PortfolioStatus, axes: Axes) -> str | None:
    if (count := len(portfolio.claims)) < 2:
        return None
    image = axes.imshow(portfolio.correlations, "RdBu_r", vmin=-1, vmax=1, interpolation="none")
    axes.figure.colorbar(image, ax=axes)
    labels = [name.rpartition("::")[2][:MAX_LABEL_LENGTH] for name in portfolio.claims]
    labels = labels if count <= MAX_LABELLED_CLAIMS else []
    axes.set_yticks(range(len(labels)), [f"{text}  {i}" for i, text in enumerate(labels, 1)])
    axes.set_xticks(range(len(labels)), map(str, range(1, len(labels) + 1)))
    return "On the dates that each pair shares, in and out of sample."


def plot_outcomes(claims: list[ClaimStatus], axes: Axes) -> str | None:
    points = np.array([(c.forecast_sharpe, c.out_of_sample_sharpe) for c in claims], float)
    if not np.isfinite(points.sum(axis=-1)).any() or not claims:
        return None
    axes.axline((0, 0), slope=1, color=DARK_COLOUR, linewidth=0.8)
    sizes = [12 + 8 * min(claim.out_of_sample_years, 10) for claim in claims]
    axes.scatter(points[:, 0], points[:, 1], sizes, color=LINE_COLOUR, alpha=0.7)
    axes.set(xlabel="forecast Sharpe ratio", ylabel="out-of-sample Sharpe ratio")
    return "A claim below the line fell short of its forecast. A larger dot has more years."
