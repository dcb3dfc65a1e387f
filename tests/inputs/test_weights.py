"""Returns and turnover from weights, against a share-by-share ledger and against vectorbt."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from pytest_overfit import Ledger, OverfitError, evaluate, replay
from pytest_overfit.inputs.conversion import read_weights

RNG = np.random.default_rng(0)
DATES = pd.bdate_range("2020-01-01", periods=300, name="date")
PRICES = pd.DataFrame(
    100 * np.cumprod(1 + RNG.normal(0.001, 0.02, (300, 4)), axis=0), DATES, list("ABCD")
)
WEIGHTS = pd.DataFrame(RNG.normal(0.1, 0.3, (300, 4)), DATES, list("ABCD"))


def compute_series(weights, prices=PRICES, **options):
    return read_weights(weights, prices, options.get("asset_returns"), None).series


def simulate_shares(weights, prices):
    """Return the returns and turnover of an account that holds cash and shares."""
    cash, shares, values, turnovers = 1.0, 0 * prices.iloc[0], [], []
    for date, closes in prices.loc[weights.index[0] :].iterrows():
        values.append(cash + shares @ closes)
        target = weights.loc[date] * values[-1] / closes if date in weights.index else shares
        turnovers.append((target - shares).abs() @ closes / values[-1])
        cash, shares = cash - (target - shares) @ closes, target
    return np.diff(values) / values[:-1], turnovers[:-1]


def to_long(frame, name):
    return frame.rename_axis(columns="ticker").stack().rename(name).reset_index()


@pytest.mark.parametrize("step", [1, 7, 299])
def test_returns_and_turnover_match_an_account(step):
    weights = WEIGHTS.iloc[3::step]
    values, dates, turnover = compute_series(weights)
    expected = simulate_shares(weights, PRICES)
    np.testing.assert_allclose([values, turnover], expected, atol=1e-12)
    assert list(pd.DatetimeIndex(dates)) == list(DATES[4:])


@pytest.mark.slow
def test_returns_match_vectorbt():
    vectorbt = pytest.importorskip("vectorbt")
    weights = WEIGHTS.iloc[::10].abs().pipe(lambda w: 0.9 * w.div(w.sum(axis=1), axis=0))
    portfolio = vectorbt.Portfolio.from_orders(
        PRICES,
        weights.reindex(DATES),
        size_type="targetpercent",
        group_by=True,
        cash_sharing=True,
        call_seq="auto",
    )
    np.testing.assert_allclose(compute_series(weights).values, portfolio.returns()[1:], atol=1e-10)


LAYOUTS = {
    "reordered": lambda frame, name: frame.iloc[::-1, ::-1],
    "date column": lambda frame, name: frame.reset_index(),
    "long": lambda frame, name: to_long(frame, name).sample(frac=1, random_state=0),
    "long with other columns": lambda frame, name: to_long(frame, name).assign(volume=5.0),
    "stacked": lambda frame, name: frame.stack(),
    "Polars": lambda frame, name: pl.from_pandas(frame.reset_index()),
    "long Polars": lambda frame, name: pl.from_pandas(to_long(frame, name)),
    "dict": lambda frame, name: {asset: frame[asset] for asset in frame},
    "fields": lambda frame, name: pd.concat({"Open": frame * 2, name.title(): frame}, axis=1),
    "objects": lambda frame, name: frame.astype(object),
    "closing time": lambda frame, name: frame.set_axis(frame.index + pd.Timedelta(hours=16)),
    "suffixes": lambda frame, name: frame.add_suffix("_close") if name == "close" else frame,
    "array": lambda frame, name: frame.to_numpy(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_returns(layout):
    convert, expected = LAYOUTS[layout], (WEIGHTS.shift() * PRICES.pct_change()).sum(axis=1)[1:]
    for pair in (convert(WEIGHTS, "weight"), PRICES), (WEIGHTS, convert(PRICES, "close")):
        np.testing.assert_allclose(compute_series(*pair).values, expected, atol=1e-12)


@pytest.mark.parametrize("start", [0, 1])
def test_asset_returns_replace_prices(start):
    series = compute_series(WEIGHTS[::5], None, asset_returns=PRICES.pct_change()[start:])
    np.testing.assert_allclose(series.values, compute_series(WEIGHTS[::5]).values, atol=1e-12)


def test_long_weights_may_list_one_asset_for_each_date():
    leaders = WEIGHTS.eq(WEIGHTS.max(axis=1), axis=0) * 1.0
    sparse = to_long(leaders, "weight").query("weight > 0")
    np.testing.assert_allclose(compute_series(sparse).values, compute_series(leaders).values)


def test_weights_without_a_close_trade_at_the_next_one():
    saturday = pd.DataFrame({"A": 1.0}, pd.to_datetime(["2020-01-04"]))
    assert pd.Timestamp(compute_series(saturday).dates[0]) == pd.Timestamp("2020-01-07")


@pytest.mark.parametrize("hours", [range(10, 16), range(24)])
def test_daily_weights_do_not_earn_the_bars_of_their_own_day(hours):
    times = pd.DatetimeIndex([day + pd.Timedelta(hours=h) for day in DATES[:12] for h in hours])
    prices = PRICES[: len(times)].set_axis(times)
    assert pd.Timestamp(compute_series(WEIGHTS[:12], prices).dates[0]).date() == DATES[1].date()


@pytest.mark.parametrize("label", ["%Y-%m", "%Y%m", "%b %Y"])
def test_weights_labelled_by_month_are_decided_at_its_end(label):
    monthly = WEIGHTS.resample("ME").last()
    labelled = monthly.set_axis(monthly.index.strftime(label))
    np.testing.assert_array_equal(compute_series(labelled).values, compute_series(monthly).values)


def test_weights_from_after_the_close_trade_at_the_next_one():
    weights, prices = (f.shift(freq=f"{hour}h") for f, hour in ((WEIGHTS, 23), (PRICES, 16)))
    expected = compute_series(WEIGHTS.shift()).values
    np.testing.assert_allclose(compute_series(weights, prices).values, expected)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/New_York"])
def test_monthly_weights_keep_their_local_date(zone):
    monthly = WEIGHTS.resample("BME").last()
    actual = compute_series(monthly.tz_localize(zone), PRICES.tz_localize(zone))
    np.testing.assert_allclose(actual.values, compute_series(monthly).values)


def test_asset_returns_in_percent_are_refused():
    with pytest.raises(OverfitError, match="look like percentages"):
        compute_series(WEIGHTS, None, asset_returns=100 * PRICES.pct_change().abs())


def test_asset_may_be_named_like_a_field():
    names = ["PRICE", "T Rowe Price", "Equal Weight", "D"]
    weights, prices = (frame.set_axis(names, axis=1) for frame in (WEIGHTS, PRICES))
    for columns in (slice(None), slice(3, None)):
        expected = compute_series(WEIGHTS.iloc[:, columns]).values
        np.testing.assert_allclose(
            compute_series(weights.iloc[:, columns], prices).values, expected
        )


def test_weights_cannot_be_recorded_in_segments(tmp_path):
    with pytest.raises(OverfitError, match="cannot be combined with segment="):
        Ledger(tmp_path).recorder().record(weights=WEIGHTS, prices=PRICES, segment="fold")


def test_weight_without_a_price_names_the_asset_and_the_date():
    with pytest.raises(OverfitError, match=r"'C' on 2020-01-08, and no price"):
        compute_series(WEIGHTS, PRICES.assign(C=PRICES.C.drop(DATES[5])))
    with pytest.raises(OverfitError, match=r"'E' on 2020-01-01, and no price"):
        compute_series(WEIGHTS.assign(E=0.1))
    unused = compute_series(WEIGHTS.assign(E=0.0))
    np.testing.assert_allclose(unused.values, compute_series(WEIGHTS).values)


@pytest.mark.parametrize(
    ("closes", "expected"),
    [
        ([10, 10, 4, np.nan, np.nan, np.nan], [0, -0.6, 0, 0, 0]),
        ([10, 10, 10, 0, np.nan, np.nan], [0, 0, -1, 0, 0]),
        ([10, 10, 10, np.nan, np.nan, 3], [0, 0, 0, 0, -0.7]),
    ],
    ids=["delisted", "bankrupt", "sold while halted"],
)
def test_missing_prices_drop_no_loss(closes, expected):
    prices = pd.DataFrame({"A": closes, "B": 1.0}, DATES[:6])
    weights = pd.DataFrame({"A": [1, 1, 1, 0, 0, 0], "B": 0.0}, DATES[:6])
    np.testing.assert_allclose(compute_series(weights, prices).values, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("weights", "prices", "message"),
    [
        (WEIGHTS[::5].reindex(DATES), PRICES, "2020-01-02 are all missing"),
        (WEIGHTS.assign(A=np.inf), PRICES, "infinite"),
        (WEIGHTS, -PRICES, "prices: the value of 'A' on 2020-01-01 must be finite"),
        (WEIGHTS, PRICES[:200], "prices only from 2020-01-01 to 2020-10-06"),
        (WEIGHTS.to_numpy()[1:], PRICES, "299 rows and the prices 300"),
        (WEIGHTS.to_numpy()[:, 1:], PRICES, "3 assets and the prices 4"),
        (WEIGHTS.set_axis(list("AABC"), axis=1), PRICES, "2 columns for 'A'"),
        (pd.concat([WEIGHTS, WEIGHTS]), PRICES, "weights repeat 2020-01-01"),
        (WEIGHTS[-1:], PRICES, "no weights are dated before"),
        (WEIGHTS[["B"]], PRICES[["A"]], "weight in 'B' on 2020-01-01, and no price"),
        (WEIGHTS.to_numpy(), PRICES[::-1], "cannot be matched by row"),
        (WEIGHTS.reset_index(drop=True)[5:], PRICES.reset_index(drop=True)[:-5], "matched by row"),
        (WEIGHTS[:0], PRICES, "hold no numbers"),
        ({"A": 0.6, "B": 0.4}, PRICES, "a value for each date"),
        (WEIGHTS, None, "needs either prices="),
    ],
)
def test_bad_input_names_its_cause(weights, prices, message):
    with pytest.raises(OverfitError, match=message):
        compute_series(weights, prices)


def test_report_describes_the_holdings():
    assessment = evaluate(weights=WEIGHTS, prices=PRICES, cost=1e-4, periods_per_year=252)
    late = (WEIGHTS.shift(2) * PRICES.pct_change()).sum(axis=1)[1:]
    late -= 1e-4 * assessment.annual_turnover / 252
    profits = (WEIGHTS.shift() * PRICES.pct_change()).sum()
    assert vars(assessment.holdings) == {
        "gross_exposure": pytest.approx(WEIGHTS[:-1].abs().sum(axis=1).mean(), rel=1e-4),
        "net_exposure": pytest.approx(WEIGHTS[:-1].sum(axis=1).mean(), rel=1e-4),
        "largest_asset": profits.idxmax(),
        "largest_share": pytest.approx(profits.max() / profits.sum(), rel=1e-4),
        "delayed_sharpe": pytest.approx(late.mean() / late.std() * 252**0.5, rel=5e-3),
    }
    assert all(label in str(assessment) for label in ("Exposure", "Largest asset", "One bar late"))


def allocate(prices, lead):
    prices["mean"] = prices.mean(axis=1)
    signal = prices[list("ABCD")].pct_change(10).shift(-lead)
    return np.sign(signal).iloc[10::3].fillna(0) / 4


def test_replay_takes_weights():
    valid, leaky = (replay(allocate, PRICES, output="weights", params={"lead": n}) for n in (0, 1))
    assert valid.replay.certified
    assert valid.sharpe == evaluate(weights=allocate(PRICES.copy(), 0), prices=PRICES).sharpe
    assert "reads 1 bar ahead: `signal =" in leaky.look_ahead


def test_gate_limits_the_delayed_sharpe_ratio(repo):
    repo.write_tests("""
        def make_market(length):
            signal = np.sign(np.random.default_rng(0).standard_normal(length))
            noise = np.random.default_rng(1).normal(0, 0.01, length)
            return add_dates(signal), add_dates(np.roll(signal, 1) * 0.0015 + noise)

        @claim(min_delayed_sharpe=1.2)
        def test_fast(strategy_trials):
            weights, returns = make_market(int(os.environ.get("LENGTH", 1000)))
            strategy_trials.record(weights=weights, asset_returns=returns)

        @claim(min_delayed_sharpe=0, family="other")
        def test_returns(strategy_trials):
            strategy_trials.record(make_noise(5, 4))
        """)
    result = repo.run()
    failed = [
        [c["name"] for c in v["checks"] if c["outcome"] == "failed"]
        for v in result.report["claims"]
    ]
    assert failed == [["min_delayed_sharpe"]] * 2
    assert "Pass weights= and prices=" in result.text
    files = repo.list_ledger_files()
    assert (repo.run().claim["n_trials"], repo.list_ledger_files()) == (1, files)
    assert repo.run_cli("check").claim["holdings"] == result.claim["holdings"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LENGTH", "1100")
        grown = repo.run().claim
    assert (grown["n_trials"], grown["holdings"] != result.claim["holdings"]) == (1, True)
