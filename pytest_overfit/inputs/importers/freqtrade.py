"""freqtrade's backtest results, as JSON or zipped, and its hyperopt files.

The format follows `store_backtest_results` and `generate_strategy_stats`. All times are UTC.
"""

import json
from typing import Any

import numpy as np

from pytest_overfit.inputs.importers.backtest import Backtest, compute_account_returns, parse_days
from pytest_overfit.inputs.layouts.trades import ACCOUNT_RETURNS_NOTE, build_calendar
from pytest_overfit.inputs.readers.result_file import ResultFile
from pytest_overfit.utils.errors import OverfitError

SETTING_KEYS = ("timeframe", "stoploss", "minimal_roi", "trailing_stop", "max_open_trades")
# The parameter spaces that `SETTING_KEYS` describe. A strategy may define any other space.
SETTING_SPACES = ("roi", "stoploss", "max_open_trades")
WALLET_NOTE = "freqtrade's backtest results, read as the daily change in its wallet at market value"


def pytest_overfit_import(file: ResultFile) -> list[Backtest] | None:
    if file.suffix == ".fthypt":
        epochs = (json.loads(line) for line in file.data.splitlines() if line.strip())
        return [_parse_epoch(epoch, file) for epoch in epochs]
    is_zip = file.suffix == ".zip"
    documents = file.zipped_json if is_zip else {file.name: file.json}
    backtests = []
    for stem, document in documents.items():
        if not (isinstance(document, dict) and {"strategy", "strategy_comparison"} <= {*document}):
            continue
        for name, results in document["strategy"].items():
            params = _read_settings(results, documents.get(f"{stem}_{name}"))
            wallet = file.read_zipped_feather(f"{stem}_{name}_wallet.feather") if is_zip else None
            if wallet is not None and len(wallet):
                returns = _compute_wallet_returns(wallet)
                backtests.append(
                    Backtest(name, returns, params, from_equity=True, note=WALLET_NOTE)
                )
            elif results.get("wallet_stats"):
                raise OverfitError(
                    f"{file.source} lacks the wallet of strategy '{name}', and its closed trades "
                    "would hide open losses; give the .zip file that freqtrade wrote"
                )
            else:
                backtests.append(_build_backtest(name, results, params))
    return backtests or None


def _read_settings(results: dict[str, Any], parameter_file: Any) -> dict[str, Any]:
    """Merge the settings in `results` with those in the `parameter_file` of a zip archive."""
    settings = {key: results[key] for key in SETTING_KEYS if key in results}
    for space, values in (parameter_file or {}).get("params", {}).items():
        if space not in SETTING_SPACES:
            settings = {**settings, **values, **settings}
    return settings


def _compute_wallet_returns(wallet: Any) -> Any:
    """Return daily returns from `wallet`, which has a row per candle and currency."""
    equity = (wallet["rate"] * wallet["balance"]).groupby(wallet["date"]).sum()
    closes = equity.resample("1D").last().dropna()
    return (closes / closes.shift(fill_value=equity.iloc[0]) - 1).tz_localize(None)


def _parse_epoch(epoch: dict[str, Any], file: ResultFile) -> Backtest:
    results = epoch["results_metrics"]
    name = results.get("strategy_name") or file.name
    return _build_backtest(name, results, epoch["params_dict"], "hyperopt")


def _build_backtest(
    name: str, results: dict[str, Any], params: dict[str, Any], kind: str = "backtest"
) -> Backtest:
    dated_profits = results.get("daily_profit") or [
        (trade["close_date"], trade["profit_abs"]) for trade in results["trades"]
    ]
    times = parse_days([day for day, _ in dated_profits])
    span = parse_days([results[k] for k in ("backtest_start", "backtest_end") if k in results])
    days = build_calendar(times, span, every_day=True)
    deposits = np.where(days == days[0], float(results["starting_balance"]), 0)
    profits = np.array([profit for _, profit in dated_profits], float)
    returns = compute_account_returns(profits, times, days, deposits)
    note = f"freqtrade's {kind} results, read as {ACCOUNT_RETURNS_NOTE}"
    return Backtest(name, returns, params, from_equity=True, adaptive=kind == "hyperopt", note=note)
