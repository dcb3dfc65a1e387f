"""The HTML pages and their charts."""

import base64
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import matplotlib as mpl
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pytest_overfit.gate.status import FirmStatus
from pytest_overfit.gate.verdict import Report, Verdict
from pytest_overfit.report import formatting
from pytest_overfit.report.document import build_claim_document
from pytest_overfit.report.formatting import sort_by_status
from pytest_overfit.report.html.family_charts import FamilyPlotter
from pytest_overfit.report.html.status_charts import plot_correlations, plot_equity, plot_outcomes
from pytest_overfit.report.html.trial_charts import (
    RC_PARAMS,
    plot_cusum,
    plot_forecast_cone,
    plot_placebos,
    plot_track_record,
)
from pytest_overfit.report.status import describe_claim, format_title, list_sections
from pytest_overfit.utils.formatting import escape_controls
from pytest_overfit.utils.progress import track_progress

# Draws on the axes and returns the caption, or None if it has nothing to show.
type Plotter = Callable[[Axes], str | None]
MAX_SIGNIFICANT_ROWS, MAX_INSIGNIFICANT_ROWS = 500, 5
# Charts take about a second per claim, so only the most urgent claims get them.
MAX_CHARTED_CLAIMS = 20


class Chart(NamedTuple):
    title: str
    caption: str
    uri: str


def render_charts(verdict: Verdict) -> list[Chart]:
    return _draw_charts(_select_plotters(verdict))


def _draw_charts(plotters: dict[str, Plotter]) -> list[Chart]:
    charts = []
    with mpl.rc_context(RC_PARAMS), warnings.catch_warnings():
        # The browser has the fonts.
        warnings.filterwarnings("ignore", "Glyph|.*constrained_layout")
        for title, plot in plotters.items():
            figure = Figure((4.2, 3), layout="constrained")
            if caption := plot(figure.subplots()):
                svg = io.BytesIO()
                figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
                uri = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
                charts.append(Chart(title, caption, uri))
    return charts


def _select_plotters(verdict: Verdict) -> dict[str, Plotter]:
    plotters: dict[str, Plotter] = {}
    if (summary := verdict.summary) is None:
        return plotters
    if verdict.monitoring and len(verdict.monitoring.dates):
        plotters["Out-of-sample returns"] = partial(plot_forecast_cone, verdict.monitoring)
        plotters["CUSUM monitoring"] = partial(plot_cusum, verdict.monitoring)
    if summary.assessment.n_observations > 1:
        plotters["Cumulative returns"] = partial(plot_track_record, summary)
    if summary.trial.replay:
        plotters["Placebo distribution"] = partial(plot_placebos, summary, summary.trial.replay)
    if not verdict.power_analysis:
        return plotters
    family = FamilyPlotter(verdict.power_analysis)
    return plotters | {
        "Null distribution of the max Sharpe": family.plot_null_distribution,
        "All trials": family.plot_fan_chart,
        "Parameter grid": family.plot_parameter_grid,
        "Effective number of trials": family.plot_k_eff_estimates,
        "Correlation of the trials": family.plot_correlation,
        "Expected max Sharpe by trial count": family.plot_growth,
    }


def _load_template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_controls(value) if type(value) is str else value,
    )
    return environment.get_template(name)


def render_status_html(status: FirmStatus) -> str:
    plotters: dict[str, Plotter] = {}
    if status.portfolio:
        plotters["Equal-risk portfolio"] = partial(plot_equity, status.portfolio)
        plotters["Correlations"] = partial(plot_correlations, status.portfolio)
    plotters["Forecasts and outcomes"] = partial(plot_outcomes, status.claims)
    return _load_template("status.html").render(
        title=format_title(status),
        provenance=status.provenance,
        claims=status.claims,
        sections=list_sections(status),
        charts=_draw_charts(plotters),
        describe_claim=describe_claim,
    )


def render_html(report: Report) -> str:
    charted_ids = {verdict.id for verdict in sort_by_status(report.claims)[:MAX_CHARTED_CLAIMS]}
    sections = []
    for verdict in track_progress(report.claims, "drawing"):
        charts = render_charts(verdict) if verdict.id in charted_ids else []
        document = build_claim_document(verdict, "full" if charts else "brief")
        sections.append((verdict, document, charts))
    return _load_template("page.html").render(
        title=f"Overfit report: {formatting.format_claim_counts(report)}",
        provenance=report.provenance,
        report=report,
        sections=sections,
        max_charted_claims=MAX_CHARTED_CLAIMS,
        formatting=formatting,
        count_p_value_rows=_count_p_value_rows,
    )


def _count_p_value_rows(verdict: Verdict) -> int:
    """Return the number of rows of the table of adjusted p-values to show."""
    rows = verdict.power_analysis.adjusted_p_values if verdict.power_analysis else []
    return min(sum(row.survives for row in rows), MAX_SIGNIFICANT_ROWS) + MAX_INSIGNIFICANT_ROWS
