"""Auxiliary columns are never read as trials, in files or in data frames."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pytest_overfit import OverfitError
from pytest_overfit.inputs.conversion import ReadingWarning, to_trials
from pytest_overfit.inputs.options import FileOptions

pytestmark = pytest.mark.filterwarnings("ignore::pytest_overfit.ReadingWarning")

RNG = np.random.default_rng(1)
DAYS = pd.bdate_range("2020", periods=200, name="date")
RETURNS, MARKET, OTHER = RNG.normal(0, 0.01, (3, 200))
TURNOVER = RNG.uniform(0, 1, 200)
COST = 0.001 * TURNOVER
POSITION = RNG.integers(-1, 2, 200)
RISK_FREE = 1e-4 * (1.5 + np.sin(np.arange(200) / 30))
EQUITY, PRICE = 1000 * np.cumprod(1 + RETURNS), 50 * np.cumprod(1 + MARKET)
DRAWDOWN = EQUITY / np.maximum.accumulate(EQUITY) - 1


def make_bars(close):
    open_prices = np.append(close[0], close[:-1])
    high, low = np.maximum(open_prices, close) * 1.002, np.minimum(open_prices, close) * 0.998
    return {"Open": open_prices, "High": high, "Low": low, "Close": close, "Volume": 1e6 * TURNOVER}


def make_equity(returns):
    return 1000 * np.cumprod(1 + returns)


@pytest.fixture(params=["frame", "csv"])
def read_table(request, tmp_path):
    def read_table(columns, /, equity=False, benchmark=None, **options):
        data = columns if hasattr(columns, "iloc") else pd.DataFrame(columns, DAYS)
        if request.param == "csv":
            data.to_csv(tmp_path / "r.csv")
            data = tmp_path / "r.csv"
        return to_trials(data, equity=equity, benchmark=benchmark, options=FileOptions(**options))

    return read_table


@pytest.mark.parametrize(
    "columns",
    [
        {"strategy": RETURNS, "benchmark": MARKET},
        {"sma": RETURNS, "BenchmarkReturn": MARKET},
        {"sma": RETURNS, "Buy & Hold": MARKET},
        {"sma": RETURNS, "S&P 500": MARKET, "RF": RISK_FREE},
        {"sma": RETURNS, "mkt_ret": MARKET, "US 3m": RISK_FREE},
        {"gross": RETURNS + COST, "net": RETURNS},
        {"ret_before_costs": RETURNS + COST, "ret_after_costs": RETURNS},
        {"sma": RETURNS + COST, "sma_net": RETURNS},
        {"gross": RETURNS + COST, "net_10bps": RETURNS},
        {"gross_return": RETURNS + COST, "transaction_cost": COST},
        {"gross": RETURNS + 2 * COST, "commission": -COST, "slippage_bps": 1e4 * COST},
        {"return": RETURNS, "cost": COST, "equity": EQUITY},
        {"sma": RETURNS, "turnover": TURNOVER, "n_names": np.full(200, 50), "drawdown": DRAWDOWN},
        {
            "returns": RETURNS,
            "Position": 0.5 + 60 * OTHER,
            "signal": 99 * OTHER,
            "rotación": TURNOVER,
        },
        {
            "Close": PRICE,
            "returns": MARKET,
            "position": POSITION,
            "strategy": RETURNS,
            "sma_20": PRICE,
        },
        {"pnl": np.diff(EQUITY, prepend=1000), "return": RETURNS, "log_return": np.log1p(RETURNS)},
        {
            "daily_return": RETURNS,
            "cum_return": EQUITY / 1000 - 1,
            "excess_return": RETURNS - MARKET,
        },
        {"nav": EQUITY, "daily_ret": RETURNS, "ihsg_ret": MARKET, "alpha": RETURNS - MARKET},
        {"return (%)": 100 * RETURNS, "benchmark (%)": 100 * MARKET},
        # Returns of the underlying asset.
        {"Close": PRICE, "returns": MARKET, "position": POSITION, "system_returns": RETURNS},
        {
            "Close": PRICE.round(2),
            "ret": np.log1p(MARKET),
            "signal": POSITION,
            "signal_ret": RETURNS,
        },
        {"price": PRICE, "returns": MARKET, "pnl": RETURNS},
        {"Close": PRICE, "daily_return": MARKET, "algo_return": RETURNS, "equity": EQUITY},
        {"returns": MARKET, "strategy_returns": RETURNS},
        # A near-duplicate that is never higher is the net return.
        {"ret_pre_cost": RETURNS + COST, "ret_post_cost": RETURNS},
        {"strategy_return": RETURNS + COST, "strategy_return_tc": RETURNS},
        {"returns": RETURNS + COST, "pnl": RETURNS, "cost": COST},
        {"ideal_ret": RETURNS + 2 * COST, "real": RETURNS, "half": RETURNS + COST},
        {"sma": RETURNS, "SPY Buy & Hold": MARKET, "qqq_benchmark": OTHER},
    ],
    ids="+".join,
)
def test_returns_column_is_selected_among_auxiliary_columns(read_table, columns):
    [trial] = read_table(columns)
    assert_allclose(trial.series.values, RETURNS, atol=1e-12)


@pytest.mark.parametrize(
    "columns",
    [
        make_bars(EQUITY),
        make_bars(EQUITY * np.linspace(1.2, 1, 200)) | {"Adj Close": EQUITY},
        {"Close": PRICE, "equity": EQUITY, "cash": EQUITY / 9, "shares": POSITION + 1},
        {"strategy": EQUITY, "buy_and_hold": PRICE, "drawdown_pct": DRAWDOWN},
        {
            "nav": EQUITY,
            "return": RETURNS,
            "precio_btc": PRICE,
            "peak": np.maximum.accumulate(EQUITY),
        },
        {"equity": EQUITY, "cash_balance": EQUITY / 9, "long_exposure": PRICE, "sma_50": PRICE},
        {"equity": EQUITY, "change_usd": np.diff(EQUITY, prepend=1000)},
        {"Last": EQUITY, "Volume": 1e6 * TURNOVER},
        {"Price": EQUITY, "Vol.": "1.2M", "Change %": RETURNS},
        {"gross_equity": EQUITY * np.cumprod(1 + COST), "net_equity": EQUITY},
        {"paper_nav": make_equity(RETURNS + COST).round(2), "live": EQUITY},
        {"Close": PRICE, "cum_return": make_equity(MARKET), "cum_strategy": EQUITY},
        {"equity": EQUITY, "nav": EQUITY / 10},
        {"close": PRICE, "cash": EQUITY * (POSITION == 0), "total": EQUITY},
    ],
    ids="+".join,
)
def test_equity_column_is_selected_among_auxiliary_columns(read_table, columns):
    [trial] = read_table(columns, equity=True)
    assert_allclose(trial.series.values, RETURNS[1:], atol=1e-12)


def test_close_column_is_selected_for_each_ticker(read_table):
    tickers = {"AAA": make_bars(EQUITY), "BBB": make_bars(PRICE)}
    frame = pd.concat({k: pd.DataFrame(v, DAYS) for k, v in tickers.items()}, axis=1)
    trials = read_table(
        frame.swaplevel(axis=1).rename_axis(columns=["Price", "Ticker"]), equity=True
    )
    assert_allclose([t.series.values for t in trials], [RETURNS[1:], MARKET[1:]], atol=1e-12)


@pytest.mark.parametrize(
    "names",
    [
        [
            "market_timing",
            "low_turnover",
            "high_beta",
            "low_cost",
            "position_sizing",
            "low_vol",
            "vol_target",
        ],
        ["Cash", "Price", "Leverage", "BM", "High52", "Equity", "low", "high"],
        ["net_margin", "gross_margin", "margin", "daily", "weekly", "max_sharpe"],
        ["SPY", "QQQ", "IWM", "BTC-USD", "BRK.B"],
        ["momentum", "value", "n_day", "cash_flow", "dd_control", "trend_signal"],
        ["n_estimators_50", "n_estimators_100", "ridge"],
        ["n_estimators=50", "n_estimators=100"],
        [f"{side}_{n}" for side in ("high", "low", "close") for n in (5, 10)],
        [f"strategy_{suffix}" for suffix in ("simple", "log", "adjusted", "net")],
        ["price_momentum", "earnings", "equity_carry", "close_open"],
        ["momentum", "momentum_vol", "momentum_dd"],
        ["beat_benchmark_1", "beat_benchmark_2"],
    ],
    ids="+".join,
)
def test_trial_names_containing_role_words_are_kept(read_table, names):
    returns = pd.DataFrame(RNG.normal(0, 0.01, (200, len(names))), DAYS, names)
    assert [trial.name for trial in read_table(returns)] == names
    if "Cash" not in names:
        assert len(read_table((1 + returns).cumprod(), equity=True)) == len(names)


def test_stop_loss_variant_and_cost_sweep_are_separate_trials(read_table):
    assert (
        len(read_table({"plain": RETURNS, "stopped": np.maximum(RETURNS, -0.012), "bench": MARKET}))
        == 2
    )
    assert len(read_table({f"fee_{n}": RETURNS - n * COST for n in range(4)})) == 4


def test_sparse_trial_is_not_classified_as_deposits(read_table):
    sparse = np.where(np.arange(200) % 10 == 5, RETURNS + 0.003, 0)
    assert (
        len(
            read_table(
                {"always": EQUITY, "seldom": make_equity(sparse), "bench": PRICE}, equity=True
            )
        )
        == 2
    )


def test_net_column_is_selected_for_each_trial_of_a_sweep(read_table):
    net_returns = RNG.normal(0, 0.01, (30, 200))
    costs = {"pre_cost": COST, "post_cost": 0}
    columns = {
        f"sma_{n}_{suffix}": net_returns[n] + costs[suffix] for n in range(30) for suffix in costs
    }
    assert_allclose([trial.series.values for trial in read_table(columns)], net_returns)


@pytest.mark.parametrize(
    ("columns", "equity"),
    [
        ({"LSTM": RETURNS, "SPY": MARKET}, False),
        ({"LSTM": RETURNS, "GRU": OTHER, "SPY": MARKET}, False),
        ({"Gold": RETURNS, "SPY": MARKET, "DAX": OTHER}, False),
        ({"sma": RETURNS, "beat_benchmark_1": MARKET, "beat_benchmark_2": OTHER}, False),
        ({"my_strategy": RETURNS, "baseline": MARKET}, False),
        ({"Portfolio": RETURNS, "AAPL": MARKET, "MSFT": OTHER, "XOM": OTHER[::-1]}, False),
        ({"total_ret": RETURNS, "long_ret": MARKET, "short_ret": RETURNS - MARKET}, False),
        ({"pnl": RETURNS, "returns": MARKET}, False),
        ({"returns": RETURNS, "signal": OTHER}, False),
        ({"net_10bps": RETURNS, "net_0bps": RETURNS + COST}, False),
        ({"sma": RETURNS, "AAPL": MARKET, "Close": PRICE}, False),
        ({"equity": EQUITY, "balance": EQUITY[::20].repeat(20)}, True),
        ({"total": EQUITY, "close": PRICE}, True),
        ({"total_assets": EQUITY, "BTC": PRICE, "cash": EQUITY * (POSITION == 0)}, True),
        (
            {
                "equity_curve": EQUITY,
                "signal_5": make_equity(MARKET),
                "signal_10": make_equity(OTHER),
            },
            True,
        ),
        ({"equity": EQUITY, "variant": make_equity(OTHER), "drawdown": DRAWDOWN}, True),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_ambiguous_column_requires_explicit_selection(read_table, columns, equity):
    with pytest.raises(OverfitError, match=r"may be a trial, or .*column"):
        read_table(columns, equity=equity)
    [trial] = read_table(columns, equity=equity, columns=next(iter(columns)))
    assert_allclose(trial.series.values, RETURNS[equity:], atol=1e-12)


def test_price_and_position_table_is_rejected(read_table):
    for equity in (False, True):
        with pytest.raises(OverfitError, match="holds only"):
            read_table({"Close": PRICE, "position": POSITION}, equity=equity)
    with pytest.raises(OverfitError, match="holds only"):
        read_table({"Close": PRICE, "returns": MARKET, "position": POSITION})


def test_turnover_and_cost_paid_attach_to_their_trial(read_table):
    columns = {"a_gross": RETURNS + COST, "a_net": RETURNS, "a_turnover": TURNOVER, "b": OTHER}
    a, b = read_table(columns)
    assert_allclose(a.series.turnover, TURNOVER)
    assert a.metadata.cost_paid == pytest.approx(0.001)
    assert b.series.turnover is None


def test_warning_lists_every_unused_column(read_table):
    with pytest.warns(
        ReadingWarning, match=r"'a' read as returns; 'bench' .* 'drawdown' set aside"
    ):
        read_table({"a": RETURNS, "bench": MARKET, "drawdown": DRAWDOWN})


@pytest.mark.parametrize(
    ("columns", "message", "options"),
    [
        (
            {"strategy": RETURNS, "ibovespa": MARKET},
            "may be a trial, or a bench",
            {"ignore": "ibov*"},
        ),
        ({"return": RETURNS, "cost": COST}, "before or after 'cost'", {"columns": "return"}),
        ({"a": RETURNS, "bench": MARKET, "Umschlag": TURNOVER}, "never negative", {"columns": "a"}),
        ({"gross": RETURNS, "cost": 1e5 * COST}, "too large", {"columns": "gross"}),
    ],
)
def test_ambiguity_error_is_resolved_by_an_option(read_table, columns, message, options):
    with pytest.raises(OverfitError, match=message):
        read_table(columns)
    [trial] = read_table(columns, **options)
    assert_allclose(trial.series.values, RETURNS)


def test_returns_inconsistent_with_equity_are_rejected(read_table):
    with pytest.raises(OverfitError, match="does not move with 'equity'"):
        read_table({"returns": MARKET, "equity": EQUITY})


def test_equity_only_table_error_suggests_equity_flag(read_table):
    with pytest.raises(OverfitError, match=r"'portfolio_value' looks like .*--equity"):
        read_table(
            {"portfolio_value": EQUITY, "cash": EQUITY / 9, "total_return": EQUITY / 1000 - 1}
        )


def test_benchmark_can_name_a_column(read_table):
    [trial] = read_table({"a": RETURNS, "bills": RISK_FREE}, benchmark="bills")
    assert_allclose(trial.series.values, RETURNS - RISK_FREE)
    assert trial.metadata.benchmark == "bills"
    [trial] = read_table({"a": EQUITY, "b": PRICE}, equity=True, benchmark="b")
    assert_allclose(trial.series.values, (RETURNS - MARKET)[1:], atol=1e-12)


def test_long_table_auxiliary_columns_are_detected(read_file):
    series = {"a": RETURNS, "b": OTHER, "benchmark": MARKET}
    frames = {
        name: pd.DataFrame({"gross": returns + COST, "net": returns, "turnover": TURNOVER}, DAYS)
        for name, returns in series.items()
    }
    a, b = read_file(pd.concat(frames, names=["strategy"]).to_csv())
    assert_allclose(
        [a.series.values, b.series.values, b.series.turnover], [RETURNS, OTHER, TURNOVER]
    )


def make_long_csv(key, series, **extra):
    frames = {
        name: pd.DataFrame({"ret": returns, **extra}, DAYS) for name, returns in series.items()
    }
    return pd.concat(frames, names=[key]).to_csv()


@pytest.mark.parametrize("name", ["SPY", "SPY Buy & Hold", "market"])
def test_long_table_benchmark_is_detected(read_file, name):
    content = make_long_csv("model", {"mom": RETURNS, name: MARKET})
    assert [trial.name for trial in read_file(content)] == ["mom"]
    assert len(read_file(content, columns="*")) == 2


@pytest.mark.parametrize(
    "content",
    [
        make_long_csv("model", {"LSTM": RETURNS, "SPY": MARKET}),
        make_long_csv("ticker", {"AAA": RETURNS, "BBB": MARKET}, weight=0.5),
    ],
    ids=["benchmark", "holdings"],
)
@pytest.mark.parametrize("selected", [(), ("ret",)])
def test_ambiguous_long_table_series_require_wildcard(read_file, content, selected):
    with pytest.raises(OverfitError, match=r"a trial, pass --column '\*'"):
        read_file(content, columns=selected)
    assert len(read_file(content, columns=(*selected, "*"))) == 2


def test_benchmark_file_in_directory_is_skipped(tmp_path):
    for name, values in {"a": RETURNS, "b": OTHER, "benchmark": MARKET}.items():
        pd.Series(values, DAYS, name="return").to_csv(tmp_path / f"{name}.csv")
    with pytest.warns(ReadingWarning, match="benchmark.csv: set aside"):
        assert [trial.name for trial in to_trials(tmp_path)] == ["a", "b"]


def test_qlib_and_zipline_tables_are_parsed(read_table):
    qlib = {"account": EQUITY, "return": RETURNS + COST, "total_cost": COST.cumsum(), "cost": COST}
    [trial] = read_table(qlib | {"turnover": TURNOVER, "value": EQUITY, "bench": MARKET})
    assert_allclose([trial.series.values, trial.series.turnover], [RETURNS, TURNOVER])
    zipline = {
        "period_open": DAYS.tz_localize("UTC") + pd.Timedelta(hours=14.5),
        "algorithm_period_return": EQUITY / 1000 - 1,
        "alpha": OTHER,
        "sharpe": OTHER.cumsum(),
        "portfolio_value": EQUITY,
        "returns": RETURNS,
        "orders": [[{"id": "a", "amount": 10}]] * 200,
        "AAPL": PRICE,
    }
    [trial] = read_table(zipline)
    assert_allclose(trial.series.values, RETURNS)


def test_cli_reports_column_roles_and_evaluates_only_the_trial(repo):
    pd.DataFrame({"a": 100 * RETURNS, "benchmark": 100 * MARKET + 1}, DAYS).to_csv("r.csv")
    result = repo.run_cli("check", "r.csv", "--percent")
    assert result.outlines[0] == (
        "r.csv: 'a' read as returns in percent; 'benchmark' set aside as benchmark"
    )
    assert (result.ret, result.claim["trial"]) == (1, "a")
