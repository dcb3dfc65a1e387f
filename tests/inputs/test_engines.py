"""Importers, tested on small files in the format of each engine."""

import json
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pytest_overfit import OverfitError
from pytest_overfit.inputs.conversion import ReadingWarning, to_trials
from pytest_overfit.inputs.importers.backtest import Backtest
from pytest_overfit.trials.model import NO_RETURNS, Trial

pytestmark = pytest.mark.filterwarnings("ignore::pytest_overfit.ReadingWarning")

# From Monday the 1st to Wednesday the 10th: 1,000 becomes 1,100, then 990.
CLOSED_TRADES = [("2024-01-02", 60.0), ("2024-01-02", 40.0), ("2024-01-09", -110.0)]
DAILY_RETURNS = [0, 0.1, 0, 0, 0, 0, 0, 0, -0.1, 0]
WEEKDAY_RETURNS = [0, 0.1, 0, 0, 0, 0, -0.1, 0]
FREQTRADE_RESULTS = {
    "trades": [
        {"close_date": f"{day} 07:20:00+00:00", "profit_abs": p} for day, p in CLOSED_TRADES
    ],
    "backtest_start": "2024-01-01 00:00:00",
    "backtest_end": "2024-01-10 04:45:00",
    "starting_balance": 1000,
    "timeframe": "5m",
}
FREQTRADE_JSON = json.dumps({"strategy": {"Dip": FREQTRADE_RESULTS}, "strategy_comparison": []})


def format_dates(trial):
    return trial.series.dates.astype("M8[ns]").astype("M8[D]").astype(str).tolist()


def test_freqtrade_json_and_zip_directory_are_imported(read_file, tmp_path):
    with pytest.warns(ReadingWarning, match="only closed trades"):
        [trial] = read_file(FREQTRADE_JSON, "result.json")
    assert_allclose(trial.series.values, DAILY_RETURNS)
    assert (trial.label, trial.metadata.from_equity, trial.metadata.adaptive) == (
        "Dip(timeframe=5m)",
        True,
        False,
    )
    (directory := tmp_path / "backtest_results").mkdir()
    (directory / "b.meta.json").write_text('{"Dip": {"run_id": "1"}}')
    with ZipFile(directory / "b.zip", "w") as archive:
        archive.writestr("b.json", FREQTRADE_JSON)
        archive.writestr("b_config.json", '{"strategy": "Dip"}')
        archive.writestr("b_Dip.json", '{"params": {"buy": {"rsi": 30}}}')
    with pytest.warns(ReadingWarning, match="b.meta.json: skipped"):
        [trial] = to_trials(directory)
    assert trial.params == {"timeframe": "5m", "rsi": 30}


def test_freqtrade_wallet_shows_open_losses(tmp_path):
    # One coin is bought for 100 on the first day, and held while it loses half of its value.
    dates = pd.date_range("2024-01-01", periods=20, freq="12h", tz="UTC")
    prices = np.linspace(100, 50, 20)
    cash = pd.DataFrame({"date": dates, "currency": "USDT", "rate": 1.0, "balance": 900.0})
    coins = pd.DataFrame({"date": dates, "currency": "ETH", "rate": prices, "balance": 1.0})
    spaces = {"enter": {"a": 1}, "exit": {"b": 2}, "protection": {"c": 3}, "roi": {"0": 0.1}}
    document = FREQTRADE_JSON.replace('"timeframe"', '"wallet_stats": {"sharpe": -1}, "timeframe"')
    with ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("b.json", document)
        archive.writestr("b_Dip.json", json.dumps({"params": spaces}))
        with archive.open("b_Dip_wallet.feather", "w") as file:
            pd.concat([cash, coins]).reset_index().to_feather(file, compression="lz4")
    [trial] = to_trials(tmp_path / "b.zip")
    assert_allclose(1000 * np.cumprod(1 + trial.series.values), 900 + prices[1::2])
    assert format_dates(trial)[0] == "2024-01-01"
    assert trial.params == {"timeframe": "5m", "a": 1, "b": 2, "c": 3}
    (tmp_path / "b.json").write_text(document)
    with pytest.raises(OverfitError, match="lacks the wallet"):
        to_trials(tmp_path / "b.json")


@pytest.mark.parametrize("status", ["RuntimeError", "Stopped", "Liquidated"])
def test_unfinished_lean_backtest_is_refused(read_file, status):
    points = [[86_400 * day, 0.1 * (-1) ** day] for day in range(10)]
    charts = {"Strategy Equity": {"series": {"Return": {"values": points}}}}
    with pytest.raises(OverfitError, match=f"did not finish .*{status}"):
        read_file(json.dumps({"charts": charts, "state": {"Status": status}}), "run.json")


def test_hyperopt_epochs_are_adaptive_and_include_empty_epochs(tmp_path, recorder):
    epochs = [
        {"params_dict": {"rsi": rsi}, "results_metrics": FREQTRADE_RESULTS | {"trades": trades}}
        for rsi, trades in [(20, []), (30, FREQTRADE_RESULTS["trades"])]
    ]
    (tmp_path / "h.fthypt").write_text("\n".join(map(json.dumps, epochs)))
    recorder.record_many(tmp_path / "h.fthypt")
    assert [(r.trial.params["rsi"], r.trial.metadata.adaptive) for r in recorder.recordings] == [
        (20, 1),
        (30, 1),
    ]
    assert_allclose([t.series.values for t in recorder.trials], [[0] * 10, DAILY_RETURNS])


@pytest.mark.parametrize("zone", ["America/New_York", "UTC", "Asia/Tokyo"])
@pytest.mark.parametrize("is_legacy", [False, True])
def test_lean_timestamps_map_to_the_previous_day(read_file, zone, is_legacy):
    midnights = pd.date_range("2024-01-01", periods=11, tz=zone).as_unit("s").asi8.tolist()
    points = [[t, 100 * r] for t, r in zip(midnights, [0, *DAILY_RETURNS], strict=True)]
    turnover = {"Portfolio Turnover": {"values": [[t, 0.5] for t in midnights[1:]]}}
    result = {
        "charts": {
            "Strategy Equity": {"series": {"Return": {"values": points}}},
            "Portfolio Turnover": {"series": turnover},
        },
        "algorithmConfiguration": {"parameters": {"fast": "10"}},
    }
    if is_legacy:
        series = {"Daily Performance": {"Values": [{"x": x, "y": y} for x, y in points]}}
        result = {"Charts": {"Strategy Equity": {"Series": series}}}
    [trial] = read_file(json.dumps(result), "run.json")
    assert_allclose(trial.series.values, DAILY_RETURNS)
    assert format_dates(trial)[1] == "2024-01-02"
    if not is_legacy:
        assert (trial.params, set(trial.series.turnover)) == ({"fast": 10}, {0.5})


def make_tradingview_trades(date_header, profit_header):
    rows = [
        (number, kind, f"{day} 10:00", amount, 1.5)
        for number, (exit_day, amount) in enumerate(CLOSED_TRADES, 1)
        for kind, day in [("Exit long", exit_day), ("Entry long", "2024-01-01")]
    ]
    rows += [(4, "Exit short", "Open", 0, 0), (4, "Entry short", "2024-01-10 09:00", 0, 0)]
    return pd.DataFrame(
        rows, columns=["Trade #", "Type", date_header, profit_header, f"{profit_header[:-4]} %"]
    )


@pytest.mark.parametrize("names", [("Date/Time", "Profit USD"), ("Date and time", "Net P&L USD")])
def test_tradingview_counts_each_trade_once(read_file, names):
    for options in ({}, {"columns": names[1]}):
        [trial] = read_file(make_tradingview_trades(*names).to_csv(index=False), **options)
        assert_allclose(trial.series.values, [0, 100, 0, 0, 0, 0, -110, 0])


def test_tradingview_accepts_reordered_columns_and_rejects_invalid_rows(read_file):
    trades = make_tradingview_trades("Date/Time", "Profit USD")
    assert read_file(trades.iloc[:, ::-1].to_csv(index=False))[0].series.values.sum() == -10
    for column, cell, message in [("Type", "*Exit*", "neither"), ("Profit USD", None, "missing")]:
        corrupted = trades.copy()
        corrupted.loc[4, column] = cell
        with pytest.raises(OverfitError, match=f"row 6, column '{column}': this is {message}"):
            read_file(corrupted.to_csv(index=False))


def test_tradingview_workbook_provides_capital_and_params(tmp_path):
    properties = {"name": ["Trading range", "Length", "Initial capital"], "value": ["x", 14, 1000]}
    with pd.ExcelWriter(tmp_path / "tv.xlsx") as workbook:
        pd.DataFrame({"All USD": [1, 2]}).to_excel(workbook, sheet_name="Performance")
        trades = make_tradingview_trades("Date and time", "Net P&L USD")
        trades.to_excel(workbook, sheet_name="List of trades", index=False)
        pd.DataFrame(properties).to_excel(workbook, sheet_name="Properties", index=False)
    [trial] = to_trials(tmp_path / "tv.xlsx")
    assert_allclose(trial.series.values, WEEKDAY_RETURNS)
    assert trial.params == {"Length": 14, "Initial capital": 1000}


def make_deal(day, kind, balance):
    return [f"2024.01.{day} 10:00:00", "1", "", kind, *[""] * 7, balance, ""]


METATRADER_ROWS = [
    ["Советник:", "Grid"],
    ["Символ:", "EURUSD"],
    ["Период:", "M5 (2024.01.01 - 2024.01.10)"],
    ["Параметры:", "=== Lots ==="],
    ["", "Lot=0.01"],
    [f"heading {i}" for i in range(13)],
    make_deal("01", "balance", "1 000.00"),
    make_deal("02", "buy", "1 060.00"),
    make_deal("02", "sell", "1 100.00"),
    make_deal("04", "balance", "2 000.00"),
    make_deal("09", "sell", "1 800.00"),
    ["", "0.00", "-100.00", "1 800.00"],
]


def test_localized_metatrader_report_excludes_deposits(read_file, tmp_path):
    rows = ["".join(f"<td nowrap><b>{cell}</b></td>" for cell in row) for row in METATRADER_ROWS]
    page = "<html><table>" + "".join(f"<tr align=right>{row}</tr>\n" for row in rows)
    frame = pd.DataFrame(dict(enumerate(row)) for row in METATRADER_ROWS)
    frame.to_excel(tmp_path / "r.xlsx", index=False, header=False)
    for [trial] in (read_file(page.encode("utf-16"), "r.html"), to_trials(tmp_path / "r.xlsx")):
        assert_allclose(trial.series.values, WEEKDAY_RETURNS)
        assert trial.label == "Grid(symbol=EURUSD, timeframe=M5, Lot=0.01)"


def test_custom_importer_takes_precedence(tmp_path):
    class CustomImporter:
        def pytest_overfit_import(self, file):
            if file.suffix == ".json":
                return [Backtest("ours", [0.01, -0.02], {"size": len(file.json)}, turnover=1)]
            return None

    (tmp_path / "r.json").write_text(FREQTRADE_JSON)
    [trial] = to_trials(tmp_path / "r.json", plugins=[object(), CustomImporter()])
    assert (trial.label, trial.series.turnover.tolist()) == ("ours(size=2)", [1, 1])


@pytest.mark.parametrize(
    ("content", "name", "options", "message"),
    [
        ('{"returns": [1, 2]}', "r.json", {}, "JSON from neither .* not read"),
        ("<html><td>1</td></html>", "r.htm", {}, "HTML, and no report"),
        (b"\x80\x04", "r.pkl", {}, "a Python pickle"),
        ("<Workbook/>", "r.xml", {}, "is XML"),
        (FREQTRADE_JSON[:-9], "r.json", {}, "not valid JSON"),
        (FREQTRADE_JSON.replace("starting_", ""), "r.json", {}, "freqtrade, but is damaged"),
        ("{", "r.fthypt", {}, "freqtrade, but is damaged"),
        ("text", "r.zip", {}, "not a readable zip"),
        (FREQTRADE_JSON, "r.json", {"equity": True}, "without --equity"),
        (FREQTRADE_JSON, "r.json", {"columns": "Dipp"}, "did you mean 'Dip'"),
    ],
    ids=range(10),
)
def test_unsupported_file_error_names_the_cause(read_file, content, name, options, message):
    with pytest.raises(OverfitError, match=message):
        read_file(content, name, **options)


def test_documented_importer_works_in_pytest_and_cli(repo):
    manual = (Path(__file__).parents[2] / "docs/files.md").read_text(encoding="utf-8")
    repo.write("conftest.py", manual.split("```python\n")[1].split("```")[0])
    days = pd.bdate_range("2020", periods=300).strftime("%Y-%m-%d")
    returns = dict(zip(days, np.random.default_rng(0).normal(0.003, 0.01, 300), strict=True))
    run = {"name": "carry", "returns_by_date": returns, "settings": {"lookback": 5}}
    repo.write("runs.json", json.dumps({"acme_runs": [run]}))
    repo.write_tests(
        "@claim\ndef test_it(strategy_trials): strategy_trials.record_many('runs.json')"
    )
    for result in (repo.run(), repo.run_cli("check", "runs.json", "--plugin", "conftest.py")):
        assert result.ret == 0, result.text
        assert result.claim["params"] == {"lookback": 5}


def test_many_params_give_a_short_unique_label():
    inputs = {f"InpSetting{n}": n for n in range(40)}
    first, second = (Trial("ea", inputs | {"InpSetting39": n}, NO_RETURNS) for n in (1, 2))
    assert first.label.startswith("ea(InpSetting0=0, InpSetting1=1, InpSetting2=2, 37 more=#")
    assert len(first.label) < 70
    assert first.label != second.label
