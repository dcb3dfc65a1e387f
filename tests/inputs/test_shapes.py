"""Month grids, trade lists, summaries and annual series."""

import calendar

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pytest_overfit import OverfitError, evaluate
from pytest_overfit.inputs.conversion import to_trials

pytestmark = pytest.mark.filterwarnings("ignore::pytest_overfit.ReadingWarning")

RNG = np.random.default_rng(2)
MONTHS = list(calendar.month_abbr)[1:]
GRID = pd.DataFrame(RNG.normal(0, 3, (15, 12)).round(2), range(2005, 2020), MONTHS)
GRID.iloc[-1, 4:] = np.nan
SPANISH_MONTHS = [
    "ene",
    "feb",
    "mar",
    "abr",
    "may",
    "jun",
    "jul",
    "ago",
    "sep",
    "oct",
    "nov",
    "dic",
]


def to_series(trial):
    return pd.Series(trial.series.values, trial.series.dates.astype("M8[ns]"))


@pytest.mark.parametrize(
    "content",
    [
        GRID.to_csv(),
        GRID.rename_axis("Year").assign(YTD=GRID.sum(axis=1))[::-1].to_csv() + "Avg" + ",1" * 13,
        GRID.set_axis(list(calendar.month_name)[1:], axis=1).sort_index(axis=1).to_csv(),
        GRID.set_axis(range(1, 13), axis=1).rename_axis("year").to_csv(),
        GRID.set_axis(SPANISH_MONTHS, axis=1).rename_axis("año").to_csv(sep=";", decimal=","),
        GRID.T.rename_axis("Month").to_csv(),
        GRID.rename_axis("Year").reset_index().iloc[:, ::-1].to_csv(index=False),
        GRID.rename_axis("Year").to_csv().replace("\n", "\n" + ",-" * 12 + "\n", 1),
        GRID,
    ],
    ids=range(9),
)
def test_month_grid_is_one_trial(read_file, content):
    [trial] = read_file(content) if isinstance(content, str) else to_trials(content)
    assert_allclose(trial.series.values, GRID.to_numpy().ravel()[:172])
    assert list(to_series(trial).index) == list(pd.date_range("2005", periods=172, freq="ME"))


EXITS = pd.Timestamp("2021") + pd.to_timedelta(np.sort(RNG.integers(30, 7000, 150)), "h")
PROFITS = RNG.normal(5, 50, 150).round(2)
SYMBOLS = RNG.choice(["AAA", "BBB", "CCC"], 150)
DAILY_PROFITS = pd.Series(PROFITS, EXITS).resample("D").sum()


@pytest.mark.parametrize(
    "columns",
    [
        {"close_date": EXITS, "pair": SYMBOLS, "profit_ratio": PROFITS},
        {"date": EXITS.date, "symbol": SYMBOLS, "return": PROFITS},
        {"date": EXITS.date, "pnl": PROFITS},
        {"EntryTime": EXITS.floor("D"), "ExitTime": EXITS, "PnL": PROFITS, "ReturnPct": -0.1},
        {"time": EXITS, "side": "buy", "Gross P/L": PROFITS + 1, "fee": 1, "Net P/L": PROFITS},
        {"exit_date": EXITS, "entry_price": 9.5, "profit": PROFITS, "cum_pnl": PROFITS.cumsum()},
        {"exit_date": EXITS, "total_pnl": PROFITS.cumsum(), "pnl": PROFITS},
        {"exit_date": EXITS, "pnl": PROFITS + 4, "pnlcomm": PROFITS},
    ],
    ids="+".join,
)
def test_trade_list_is_one_daily_trial(read_file, columns):
    [trial] = read_file(pd.DataFrame(columns).sample(frac=1, random_state=0).to_csv(index=False))
    assert list(to_series(trial).index) == list(DAILY_PROFITS.index)
    assert_allclose(trial.series.values, DAILY_PROFITS, atol=1e-9)


def test_ambiguous_costs_and_running_totals_in_trades_are_rejected(read_file):
    trades = pd.DataFrame({"exit_time": EXITS, "profit": PROFITS, "brokerage": 4})
    content = trades.assign(balance=1e4 + PROFITS.cumsum()).to_csv(index=False)
    with pytest.raises(OverfitError, match="before or after 'brokerage'"):
        read_file(content)
    with pytest.raises(OverfitError, match="'balance' is a running total"):
        read_file(content, columns="balance")


@pytest.mark.parametrize("step", [1, -1])
def test_trades_are_grouped_by_parameter(read_file, step):
    run = pd.DataFrame({"exit_time": EXITS, "lots": 1 + np.arange(150) // 50, "slow": 50})
    runs = pd.concat([run.assign(fast=n, pnl=PROFITS + n) for n in (5, 10, 20)])[::step]
    sums = {t.params["fast"]: t.series.values.sum() for t in read_file(runs.to_csv(index=False))}
    assert sums == pytest.approx({n: PROFITS.sum() + 150 * n for n in (5, 10, 20)})
    by_symbol = runs.assign(symbol=runs.fast.map({5: "ES", 10: "NQ", 20: "CL"}))
    assert len(read_file(by_symbol.rename(columns={"fast": "multiplier"}).to_csv(index=False))) == 1


def test_deposit_rows_in_trades_are_excluded(read_file):
    kinds = np.where(np.arange(150) % 10 == 5, "Deposit", "buy")
    statement = pd.DataFrame({"time": EXITS, "type": kinds, "name": SYMBOLS, "profit": PROFITS})
    with pytest.warns(UserWarning, match="135 trades .* 15 rows left out"):
        [trial] = read_file(statement.to_csv(index=False))
    assert trial.series.values.sum() == pytest.approx(PROFITS[kinds == "buy"].sum())


def test_paired_entry_and_exit_rows_are_rejected(read_file):
    rows = pd.DataFrame({"Negociação": np.arange(150) // 2, "Data": EXITS, "L&P": PROFITS})
    with pytest.raises(OverfitError, match="two rows for each trade"):
        read_file(rows.to_csv(index=False), columns="L&P")


def test_weekday_trades_are_grouped_by_strategy_on_business_days(read_file):
    trades = pd.DataFrame({"exit_time": EXITS, "strategy": SYMBOLS, "pnl": PROFITS})
    trades = trades[EXITS.day_of_week < 5]
    trials = read_file(trades.to_csv())
    days = pd.bdate_range(trades.exit_time.min(), trades.exit_time.max())
    assert {len(trial.series.values) for trial in trials} == {len(days)}
    sums = {trial.name: trial.series.values.sum() for trial in trials}
    assert sums == pytest.approx(trades.groupby("strategy").pnl.sum().to_dict())


@pytest.mark.parametrize("key", ["symbol", "window", "which"])
def test_long_table_of_daily_profits_is_not_a_trade_list(read_file, key):
    wide = pd.DataFrame(RNG.normal(0, 9, (60, 3)), pd.bdate_range("2020", periods=60))
    wide.columns = [5, 10, 20] if key == "window" else ["A", "B", "C"]
    assert len(read_file(wide.stack().rename("pnl").rename_axis(["date", key]).to_csv())) == 3


SWEEP = pd.MultiIndex.from_product([range(5, 45, 5), [50, 100, 200]], names=["fast", "slow"])
SWEEP = SWEEP.to_frame(index=False).assign(result=RNG.normal(0.1, 0.2, 24))
METRICS = {"Sharpe Ratio": RNG.normal(size=24), "max_drawdown": -RNG.uniform(size=24)}


@pytest.mark.parametrize("columns", [(), "result"])
@pytest.mark.parametrize(
    "summary",
    [
        SWEEP,
        SWEEP.assign(**METRICS),
        SWEEP[["result"]].assign(**METRICS),
        SWEEP.assign(**METRICS, start="2020-01-01", end="2023-12-31", time=RNG.uniform(size=24)),
        SWEEP.assign(**METRICS, timestamp=pd.date_range("2024", periods=24, freq="5s")),
        SWEEP[["result"]].assign(strategy=[f"s{i}" for i in range(24)]),
        SWEEP[["result"]].assign(lookback=range(10, 250, 10), total_return=SWEEP.result),
    ],
    ids=range(7),
)
def test_summary_is_rejected_for_any_column_option(read_file, summary, columns):
    with pytest.raises(OverfitError, match=r"a summary, with a row for each of 24 .* Export"):
        read_file(summary.to_csv(index=False), columns=columns)


def test_in_memory_summary_is_rejected_but_metric_named_trials_are_not():
    with pytest.raises(OverfitError, match="a summary"):
        to_trials(SWEEP.assign(**METRICS))
    returns = pd.DataFrame(RNG.normal(0, 0.01, (99, 3)), columns=["sharpe", "sortino", "calmar"])
    assert len(to_trials(returns)) == 3


def test_integer_year_index_is_annual(read_file, recorder):
    annual = pd.Series(RNG.normal(0.05, 0.15, 34), range(1990, 2024), name="a")
    for data in (annual, annual.set_axis(list(annual.index)), read_file(annual.to_csv())):
        assert evaluate(data).periods_per_year == pytest.approx(1, abs=0.001)
    recorder.record(annual, params={"fold": 1}, segment="fold")
    assert recorder.trials[0].series.dates is None
