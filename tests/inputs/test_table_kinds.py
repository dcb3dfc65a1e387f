"""Missing-value sentinels and tables without returns, in data frames and in files."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pytest_overfit import OverfitError, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::pytest_overfit.ReadingWarning")

RNG = np.random.default_rng(5)
DAYS = pd.bdate_range("2020", periods=300, name="date")
RETURNS = pd.DataFrame(RNG.normal(0, 0.01, (300, 4)), DAYS, ["a", "b", "c", "d"])
SIGNS = RNG.choice([-1, 1, 1], (15, 4)).repeat(20, axis=0)
HOLDINGS = 20_000 * SIGNS * (1 + RETURNS).cumprod()
DAILY_HOLDINGS = 20_000 * RNG.choice([-1, 1, 1], (300, 4)) * (1 + RETURNS)
FILLS = pd.DataFrame(
    {
        "symbol": ["AAA", "BBB", "CCC"] * 40,
        "price": RNG.uniform(40, 60, 120),
        "quantity": RNG.normal(100, 300, 120).round(),
    },
    DAYS[::7][:40].repeat(3),
)
METRICS = [f"{span}_{name}" for span in ("daily", "yearly") for name in ("mean", "vol", "sharpe")]
METRICS += ["skew", "kurtosis", "best", "worst", "cagr", "calmar", "sortino", "win_rate"]


@pytest.fixture(params=["frame", "csv"])
def to_source(request, tmp_path):
    """Return a function that converts a frame to the source type: itself or a CSV path."""

    def convert_frame(frame):
        frame.to_csv(tmp_path / "table.csv")
        return frame if request.param == "frame" else tmp_path / "table.csv"

    return convert_frame


def test_sentinel_requires_missing_option(to_source):
    is_missing = np.zeros(RETURNS.shape, bool)
    is_missing[::30, 0] = True
    table = to_source(RETURNS.mask(is_missing, 999))
    with pytest.raises(OverfitError, match="999 looks like a code") as error:
        evaluate(table)
    assert error.value.option == "missing"
    expected = RETURNS.a[~is_missing[:, 0]]
    assessment = evaluate(table, selected="a", missing=999)
    assert assessment.sharpe == pytest.approx(evaluate(expected).sharpe)
    assert evaluate(table, selected="a", missing=()).n_observations == 300


def test_sentinel_in_series_requires_missing_option(recorder):
    returns = np.append(RETURNS.a, -99.99).astype(np.float32)
    with pytest.raises(OverfitError, match=r"missing=-99\.99"):
        recorder.record(returns)
    recorder.record(returns, missing=-99.99)
    assert len(recorder.trials[0].series.observed) == 300


def test_in_range_loss_is_not_a_sentinel(to_source):
    profits = (1e4 * RETURNS).round(2)
    profits.iloc[7, 0] = -99.99
    assert evaluate(to_source(profits), selected="a").n_observations == 300


def test_sentinel_in_factors_requires_missing_option(to_source):
    factors = RETURNS[["b", "c"]].copy()
    factors.iloc[0, 0] = -99.99
    with pytest.raises(OverfitError, match=r"-99\.99 looks like a code"):
        evaluate(RETURNS.a[1:], factors=to_source(factors))
    assessment = evaluate(RETURNS.a[1:], factors=to_source(factors), missing=-99.99)
    assert assessment.loadings == pytest.approx(
        evaluate(RETURNS.a[1:], factors=factors[1:]).loadings
    )


def test_missing_flag_applies_to_factor_file(repo):
    RETURNS.a[1:].to_csv("returns.csv")
    RETURNS[["b"]].replace(RETURNS.b.iloc[0], -99.99).to_csv("factors.csv")
    command = ("check", "returns.csv", "--factors=factors.csv")
    assert "--missing=-99.99" in repo.run_cli(*command).text
    assert list(repo.run_cli(*command, "--missing=-99.99").claim["loadings"]) == ["b"]


@pytest.mark.parametrize(
    "holdings",
    [
        HOLDINGS,
        HOLDINGS[["a"]],
        pd.DataFrame(SIGNS / 4, DAYS, RETURNS.columns),
        HOLDINGS.stack().rename_axis(["date", "symbol"]).to_frame("value"),
        DAILY_HOLDINGS.assign(cash=1e5 - DAILY_HOLDINGS.sum(axis=1)),
    ],
    ids=["values", "one asset", "weights", "long", "rebalanced daily"],
)
def test_holdings_are_rejected(to_source, holdings):
    with pytest.raises(OverfitError, match="position values"):
        evaluate(to_source(holdings))


@pytest.mark.parametrize(
    "fills",
    [
        FILLS,
        FILLS.drop(columns="price"),
        FILLS.drop(columns="symbol")[::3],
        FILLS.rename(columns={"quantity": "Qty", "price": "Fill Price"}).assign(commission=1.0),
    ],
    ids=["full", "no price", "one symbol", "broker's names"],
)
def test_fills_are_rejected(to_source, fills):
    with pytest.raises(OverfitError, match="list of fills"):
        evaluate(to_source(fills))


def test_fill_quantity_cannot_be_selected_as_returns(to_source):
    with pytest.raises(OverfitError, match="list of fills"):
        evaluate(to_source(FILLS), columns="quantity")


@pytest.mark.parametrize("column_count", [1, 2])
def test_metrics_by_row_are_rejected(to_source, column_count):
    metrics = RETURNS.iloc[: len(METRICS), :column_count].set_axis(METRICS)
    metrics.iloc[5] = np.nan
    with pytest.raises(OverfitError, match="a summary, with a row for each metric"):
        evaluate(to_source(metrics))


def test_block_option_does_not_split_metrics(read_file):
    metrics = RETURNS[: len(METRICS)].set_axis(METRICS)
    metrics.iloc[2] = np.nan
    with pytest.raises(OverfitError, match="a summary"):
        read_file(metrics.to_csv(), block=2)


def test_numbered_row_labels_are_periods(to_source):
    assert evaluate(to_source(RETURNS.set_axis([f"day {i}" for i in range(300)]))).n_trials == 4


def test_trades_with_few_exit_dates_are_summed_by_exit_date(read_file):
    exits = DAYS + pd.offsets.BMonthEnd(0)
    trades = pd.DataFrame({"entry_date": DAYS, "exit_date": exits, "pnl": RETURNS.a.to_numpy()})
    (trial,) = read_file(trades.to_csv(index=False))
    assert_allclose(
        trial.series.values[trial.series.values != 0], trades.groupby("exit_date").pnl.sum()
    )


def test_table_followed_by_longer_report_is_parsed(read_file):
    report = "".join(f"  - {day}: 0.001\n" for day in DAYS.repeat(2))
    assert len(read_file(f"{RETURNS.to_csv()}Analyzers:\n{report}")) == 4


def test_excel_headers_that_look_like_floats_stay_distinct(tmp_path):
    RETURNS[["a", "b"]].set_axis(["v1", "v1.0"], axis=1).to_excel(tmp_path / "returns.xlsx")
    assert evaluate(tmp_path / "returns.xlsx", selected="v1.0").trial == "v1.0"


def test_error_shows_a_column_name_with_dashes_unchanged():
    frame = RETURNS[["a", "b"]].set_axis(["strategy", "fast--slow"], axis=1)
    with pytest.raises(OverfitError, match=r"'fast--slow' may be a trial.* columns=") as error:
        evaluate(frame)
    assert error.value.option == "columns"


@pytest.mark.parametrize(
    ("date_format", "frequency"),
    [
        ("%m/%d/%Y %I:%M %p", "7h"),
        ("%d.%m.%Y %H:%M:%S", "7h"),
        ("%Y/%m/%d %H:%M UTC", "7h"),
        ("%a, %d %b %Y %H:%M:%S GMT", "7h"),
        ("%A, %B %d, %Y", "D"),
        ("%d%b%y", "D"),
        ("%Y-%b-%d", "D"),
        ("%b-%y", "MS"),
        ("%B %Y", "MS"),
        ("%m/%Y", "MS"),
        ("%Ym%m", "MS"),
        ("%Y-%m", "MS"),
    ],
)
def test_each_date_format_is_parsed(read_file, date_format, frequency):
    dates = pd.date_range("1995", periods=300, freq=frequency, name="date", unit="ns")
    (trial,) = read_file(RETURNS.a.set_axis(dates).to_csv(date_format=date_format))
    assert trial.series.dates.tolist() == dates.asi8.tolist()


def test_series_with_repeated_labels_is_one_trial():
    assert evaluate(RETURNS.a.set_axis(["AAA", "BBB", "CCC"] * 100)).n_trials == 1


def test_mirrored_trials_that_earn_interest_are_not_holdings():
    returns = np.random.default_rng(0).normal(0, 0.01, (300, 100))
    assert evaluate(np.hstack([returns, -returns]) + 0.0002).n_trials == 200
