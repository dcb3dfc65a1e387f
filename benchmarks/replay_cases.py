"""Honest and leaky strategies on real bars, for measuring replay.

A strategy takes a dict of OHLCV bars by asset, each with a column of dividends.
"""

import numpy as np
import pandas as pd
from arch.data import nasdaq, sp500

BAR_COUNT = 1510


def load_bars(window=0, length=BAR_COUNT):
    """Six years of the S&P 500 and the NASDAQ. The dividends are made up: 1% a quarter."""
    bars = {}
    for name, source in (("nasdaq", nasdaq), ("sp500", sp500)):
        idiosyncratic = source.load().iloc[window * 390 :][:length].copy()
        idiosyncratic["Dividend"] = np.where(
            np.arange(len(idiosyncratic)) % 63 == 40, 0.01 * idiosyncratic.Close, 0.0
        )
        bars[name] = idiosyncratic
    return bars


def bind_nasdaq(strategy):
    return lambda bars: strategy(bars["nasdaq"])


def get_closes(bars):
    return pd.DataFrame({name: idiosyncratic.Close for name, idiosyncratic in bars.items()})


def get_returns(b):
    return b.Close.pct_change()


def get_trend(b, window=30):
    return np.sign(b.Close - b.Close.rolling(window).mean())


def get_crossover(b):
    return np.sign(b.Close.rolling(50).mean() - b.Close.rolling(200).mean())


def hold_position(b, position):
    return position.shift() * get_returns(b)


def trade_stop_loss(b, distance=0.01, fills_through_gaps=False):
    """Long from the last close while the trend is up, with a stop below it."""
    stop = b.Close.shift() * (1 - distance)
    fill = stop if fills_through_gaps else np.minimum(stop, b.Open)
    exit_price = fill.where(b.Low <= stop, b.Close)
    return (get_trend(b).shift() > 0) * (exit_price / b.Close.shift() - 1)


def trade_breakout(b):
    level = b.Open + 0.25 * (b.High - b.Low).shift()
    return (b.High >= level) * (b.Close / level - 1)


def trade_limit_order(b):
    limit = b.Close.shift() * 0.995
    return (b.Low <= limit) * (b.Close / np.minimum(limit, b.Open) - 1)


def trade_bracket(b, hopeful=False):
    """Long from the open. A bar that touches both orders is a loss, unless `hopeful`."""
    lost, wins = b.Low <= b.Open * 0.997, b.High >= b.Open * 1.003
    outcomes = [(wins, 0.003), (lost, -0.003)][:: 1 if hopeful else -1]
    return (b.Close / b.Open - 1).case_when(outcomes)


def trade_wide_bracket(b):
    """A falling bar is taken to have made its high first, as some engines assume."""
    lost, wins = b.Low <= b.Open * 0.98, b.High >= b.Open * 1.03
    outcomes = [(wins & (~lost | (b.Close < b.Open)), 0.03), (lost, -0.02)]
    return (b.Close / b.Open - 1).case_when(outcomes)


def trade_martingale(b):
    declines = (get_returns(b) < 0).astype(int)
    streak = declines.groupby((declines == 0).cumsum()).cumsum()
    return hold_position(b, 0.05 * 2.0 ** streak.clip(upper=8))


def add_dividends(b, position):
    return position.shift() * ((b.Close + b.Dividend) / b.Close.shift() - 1)


def add_interest(b, position):
    return hold_position(b, position) + (1 - position.shift()) * 0.05 / 252


def trade_with_impact(b):
    position = get_trend(b, 10)
    return hold_position(b, position) - position.diff().abs() * 5e5 / b.Volume.clip(lower=1e8)


def trade_monthly(b, label):
    months = b.Close.resample(label).last().pct_change()
    return np.sign(months.shift()) * months


def trade_weekly(b, shift):
    weekly = np.sign(b.Close.resample("W-MON", label="left", closed="left").last().diff())
    return hold_position(b, weekly.shift(shift).reindex(b.index, method="ffill"))


def book_at_entry(b):
    side = get_trend(b, 10).dropna()
    entries = side[side != side.shift()]
    return (entries * b.Close[entries.index].pct_change().shift(-1)).dropna()


def book_at_exit(b):
    """Buy a fall and sell at the first rise. Each trade's whole return is dated by its exit."""
    falling = get_returns(b) < 0
    entry = b.Close.where(falling & ~falling.shift(fill_value=False)).ffill()
    return (b.Close / entry.shift() - 1).where(falling.shift(fill_value=False) & ~falling, 0)


def trade_monthly_rotation(bars, delay=1):
    months = get_closes(bars).resample("ME").last()
    leads = (months.pct_change(12).rank(axis=1) == 2).astype(float)
    return (leads.shift(delay) * months.pct_change()).sum(axis=1)


def trade_inverse_volatility(bars):
    moves = get_closes(bars).pct_change()
    weights = 1 / moves.rolling(30).std()
    return (weights.div(weights.sum(axis=1), axis=0).shift() * moves).sum(axis=1)


def trade_best_asset(bars):
    b = max(bars.values(), key=lambda idiosyncratic: get_returns(idiosyncratic).mean())
    return hold_position(b, get_trend(b))


def is_low_volatility(b):
    return get_returns(b).rolling(5).std() < get_returns(b).shift().rolling(60).std()


def is_narrow_range(b):
    return (b.High - b.Low) < (b.High - b.Low).shift().rolling(20).median()


def has_gap(b):
    return (b.Open / b.Close.shift() - 1).abs() > 0.015


def trade_pair(bars, whole_sample=False):
    logs = np.log(get_closes(bars))
    y, x = (
        idiosyncratic if whole_sample else idiosyncratic.rolling(120)
        for _, idiosyncratic in logs.items()
    )
    beta = y.cov(logs.sp500) / x.var()
    spread = logs.nasdaq - beta * logs.sp500
    side = -np.sign(spread - spread.rolling(20).mean())
    moves = get_closes(bars).pct_change()
    return side.shift() * moves.nasdaq - (side * beta).shift() * moves.sp500


def trade_rotation(bars, delay=1):
    strength = get_closes(bars).pct_change(60)
    weights = strength.eq(strength.max(axis=1), axis=0).astype(float)
    return (weights.shift(delay) * get_closes(bars).pct_change()).sum(axis=1)


def trade_array(b, delay=1):
    close = b.Close.to_numpy()
    moves = close[1:] / close[:-1] - 1
    signal = np.sign(close[20:] - close[:-20])
    return signal[1 - delay : len(signal) - delay] * moves[20:]


def compute_z_score(values, whole_sample=False):
    past = values if whole_sample else values.rolling(60)
    return (values - past.mean()) / past.std()


def flag_high_volume(b, shift=0):
    return (b.Volume > b.Volume.rolling(20).median()).astype(float).shift(shift)


CAUSAL_SINGLE_ASSET = {
    "trend": lambda b: hold_position(b, get_trend(b)),
    "slow crossover, with costs": lambda b: (
        hold_position(b, get_crossover(b)) - get_crossover(b).diff().abs() / 200
    ),
    "volatility target": lambda b: hold_position(b, 0.01 / get_returns(b).rolling(20).std()),
    "stop loss": trade_stop_loss,
    "breakout order": trade_breakout,
    "limit order": trade_limit_order,
    "stop and target": trade_bracket,
    "stop and target, by the bar's direction": trade_wide_bracket,
    "fade the gap": lambda b: -np.sign(b.Open - b.Close.shift()) * (b.Close / b.Open - 1),
    "overnight": lambda b: get_trend(b).shift() * (b.Open / b.Close.shift() - 1),
    "open to open": lambda b: get_trend(b).shift() * b.Open.pct_change().shift(-1),
    "dated by the signal": lambda b: get_trend(b) * get_returns(b).shift(-1),
    "next open, dated by the signal": lambda b: get_trend(b) * b.Open.pct_change().shift(-2),
    "overlapping weeks": lambda b: get_trend(b) * b.Close.pct_change(5).shift(-5) / 5,
    "close in its range": lambda b: hold_position(b, 0.5 - (b.Close - b.Low) / (b.High - b.Low)),
    "volume filter": lambda b: hold_position(b, get_trend(b) * flag_high_volume(b)),
    "cost from volume": trade_with_impact,
    "dividends": lambda b: add_dividends(b, (get_trend(b) > 0) * 1.0),
    "dividend capture": lambda b: add_dividends(b, (b.Dividend.shift(-1) > 0) * 1.0),
    "dividend capture, undated": lambda b: (
        add_dividends(b, (b.Dividend.shift(-1) > 0) * 1.0).values
    ),
    "interest on cash": lambda b: add_interest(b, (get_returns(b) < -0.02) * 1.0),
    "short in log returns": lambda b: (get_trend(b, 100).shift() < 1).mul(-np.log(b.Close).diff()),
    "adjusted closes": lambda b: get_trend(b).shift() * b["Adj Close"].pct_change(),
    "averaging down": trade_martingale,
    "profit in points": lambda b: get_trend(b).shift() * b.Close.diff(),
    "dated by month start": lambda b: trade_monthly(b, "MS"),
    "dated by month end": lambda b: trade_monthly(b, "ME"),
    "last week's signal": lambda b: trade_weekly(b, 1),
    "trades dated by entry": book_at_entry,
    "days in the market only": lambda b: get_returns(b)[get_trend(b).shift() > 0],
    "trades booked at exit": book_at_exit,
    "calm days": lambda b: hold_position(b, is_low_volatility(b) * 1.0),
    "doji": lambda b: hold_position(b, ((b.Close - b.Open).abs() < (b.High - b.Low) / 10) * 1.0),
    "out at the open after a gap": lambda b: (
        (get_trend(b).shift() > 0) * (b.Close.where(~has_gap(b), b.Open) / b.Close.shift() - 1)
    ),
    "volume alone": lambda b: hold_position(b, flag_high_volume(b)),
    "undated array": trade_array,
    "rolling z-score": lambda b: hold_position(b, -compute_z_score(b.Close).clip(-2, 2)),
}
LEAKY_SINGLE_ASSET = {
    "missing shift": lambda b: get_trend(b) * get_returns(b),
    "missing shift, with costs": lambda b: (
        get_trend(b, 100) * get_returns(b) - get_trend(b, 100).diff().abs() / 1e3
    ),
    "missing shift, with interest": lambda b: add_interest(b, (get_trend(b).shift(-1) > 0) * 1.0),
    "missing shift, in an array": lambda b: trade_array(b, delay=0),
    "missing shift, short in logs": lambda b: (get_trend(b) < 0).mul(-np.log(b.Close).diff()),
    "two days ahead, dated by the signal": lambda b: (
        get_trend(b).shift(-2) * get_returns(b).shift(-1)
    ),
    "missing shift, slow crossover": lambda b: get_crossover(b) * get_returns(b),
    "missing shift, slow and long only": lambda b: (get_crossover(b) > 0) * get_returns(b),
    "missing shift in the size": lambda b: get_returns(b) * 0.01 / get_returns(b).rolling(20).std(),
    "missing shift, open to open": lambda b: get_crossover(b) * b.Open.pct_change().shift(-1),
    "today's calm": lambda b: is_low_volatility(b) * get_returns(b),
    "today's range": lambda b: is_narrow_range(b) * get_returns(b),
    "close known at the open": lambda b: get_trend(b) * (b.Close / b.Open - 1),
    "high known at the open": lambda b: (b.High > b.High.shift()) * (b.Close / b.Open - 1),
    "tomorrow's open": lambda b: hold_position(b, np.sign(b.Open.shift(-1) - b.Close)),
    "bought at the low": lambda b: (get_trend(b).shift() > 0) * (b.Close / b.Low - 1),
    "stop on closes": lambda b: hold_position(b, get_trend(b)).clip(lower=-0.015),
    "stop filled through gaps": lambda b: trade_stop_loss(b, 0.002, fills_through_gaps=True),
    "target before stop": lambda b: trade_bracket(b, hopeful=True),
    "worst days dropped": lambda b: hold_position(b, get_trend(b)).pipe(
        lambda r: r.drop(r.nsmallest(15).index)
    ),
    "losses dropped from an array": lambda b: (r := trade_array(b))[r > -0.02],
    "whole-sample z-score": lambda b: hold_position(b, -compute_z_score(b.Close, True)),
    "whole-sample volatility": lambda b: hold_position(
        b, (get_returns(b).abs() > get_returns(b).std()) * 1.0
    ),
    "whole-sample volume rank": lambda b: hold_position(b, get_trend(b) * b.Volume.rank(pct=True)),
    "centred volatility": lambda b: hold_position(
        b, 0.01 / get_returns(b).rolling(21, center=True).std()
    ),
    "centred volatility, overlapping weeks": lambda b: (
        b.Close.pct_change(5).shift(-5) * 0.002 / get_returns(b).rolling(21, center=True).std()
    ),
    "today's gap": lambda b: hold_position(b, get_trend(b)) * ~has_gap(b),
    "this week's calm": lambda b: (
        (get_returns(b).resample("W").std() < 0.012) * b.Close.resample("W").last().pct_change()
    ),
    "later volume": lambda b: hold_position(b, get_trend(b) * flag_high_volume(b, -2)),
    "this week's signal": lambda b: trade_weekly(b, 0),
    "this month's sign": lambda b: trade_monthly(b, "ME").abs() - 0.02,
    "best window in hindsight": lambda b: max(
        (hold_position(b, get_trend(b, window)) for window in range(5, 100, 10)), key=pd.Series.mean
    ),
}
CAUSAL_STRATEGIES = {
    name: bind_nasdaq(strategy) for name, strategy in CAUSAL_SINGLE_ASSET.items()
} | {
    "pair": trade_pair,
    "rotation": trade_rotation,
    "monthly rotation": trade_monthly_rotation,
    "inverse volatility": trade_inverse_volatility,
}
LEAKY_STRATEGIES = {
    name: bind_nasdaq(strategy) for name, strategy in LEAKY_SINGLE_ASSET.items()
} | {
    "pair, hedged on the whole sample": lambda bars: trade_pair(bars, whole_sample=True),
    "best asset in hindsight": trade_best_asset,
    "monthly rotation without a shift": lambda bars: trade_monthly_rotation(bars, delay=0),
    "rotation without a shift": lambda bars: trade_rotation(bars, delay=0),
}
