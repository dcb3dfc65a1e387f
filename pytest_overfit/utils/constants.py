"""Marker, fixture and file names. Every pytest run imports this module."""

MARKER = "assert_not_overfit"
SMOKE_MARKER = "overfit_smoke"
FIXTURE_NAMES = ("strategy_trials", "strategy_trials_factory")
DEFAULT_POLICY, MISSPELT_POLICY = "overfit.yaml", "overfit.yml"
DEFAULT_LEDGER = ".overfit"
REPORT_FORMATS = {"json": "JSON", "html": "one HTML file", "markdown": "Markdown"}
