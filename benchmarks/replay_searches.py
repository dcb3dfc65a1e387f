"""Searches, and simulated markets with and without something for them to find."""

import numpy as np

PERIOD_COUNT = 1500


def simulate_market(rng, *, assets=1, drift=0.0, momentum=0.0):
    """Closes with fat tails and a shared factor, whose volatility clusters and rises on falls."""
    shocks = rng.standard_t(6, (PERIOD_COUNT, assets + 1)) / np.sqrt(1.5)
    shocks = 0.8 * shocks[:, 1:] + 0.6 * shocks[:, :1]
    moves, variance, last = np.empty((PERIOD_COUNT, assets)), np.ones(assets), np.zeros(assets)
    for t, shock in enumerate(shocks):
        innovation = np.sqrt(variance) * shock
        last = moves[t] = momentum * last + innovation
        variance = 0.03 + 0.89 * variance + np.where(innovation < 0, 0.12, 0.04) * innovation**2
    return 100 * np.cumprod(1 + 0.01 * np.clip(drift + moves, -30, 30), axis=0)


def to_returns(prices):
    return prices[1:] / prices[:-1] - 1


def compute_sharpe(returns):
    return returns.mean(axis=0) / np.maximum(returns.std(axis=0), 1e-12)


def trade_moving_average(prices, window):
    totals = np.cumsum(prices[:, 0])
    average = (totals[120:-1] - totals[120 - window : -1 - window]) / window
    return (prices[120:-1, 0] > average) * to_returns(prices)[120:, 0]


def search_window(prices):
    """Each round tries five windows around the best so far."""
    window = 60
    for step in (29, 9, 3, 1):
        evaluated = np.unique(np.clip(window + step * np.arange(-2, 3), 2, 120)).tolist()
        window = max(
            evaluated,
            key=lambda idiosyncratic: compute_sharpe(trade_moving_average(prices, idiosyncratic)),
        )
    return {"window": window}


def trade_low_volatility(prices, window, ceiling):
    moves = to_returns(prices)[:, 0]
    totals = np.cumsum(np.abs(moves))
    return (totals[59:-1] - totals[59 - window : -1 - window] < ceiling * window) * moves[60:]


def search_volatility_filter(prices):
    evaluated = [
        {"window": w, "ceiling": c / 1e3} for w in (5, 10, 20, 40) for c in (5, 6, 7, 8, 10)
    ]
    return max(
        evaluated,
        key=lambda idiosyncratic: compute_sharpe(trade_low_volatility(prices, **idiosyncratic)),
    )


def trade_autoregression(prices, weights):
    moves = to_returns(prices)
    return (np.sign(moves[:-1] @ weights) * moves[1:]).mean(axis=1)


def fit_autoregression(prices):
    moves = to_returns(prices)
    return {"weights": np.linalg.lstsq(moves[:-1], moves[1:])[0]}


def hold_portfolio(prices, weights):
    return to_returns(prices) @ weights


def fit_tangency(prices):
    moves = to_returns(prices)
    weights = np.linalg.solve(np.cov(moves.T), moves.mean(axis=0))
    return {"weights": weights / np.abs(weights).sum()}


# The market, the momentum that is skill to find (if any is), the strategy and the search.
SEARCHES = {
    "moving average, flat market": ({}, 0.2, trade_moving_average, search_window),
    "moving average, rising market": ({"drift": 0.06}, 0.2, trade_moving_average, search_window),
    "volatility timing, rising market": (
        {"drift": 0.06},
        None,
        trade_low_volatility,
        search_volatility_filter,
    ),
    "regression of 6 assets": ({"assets": 6}, 0.06, trade_autoregression, fit_autoregression),
    "best portfolio of 10 assets": ({"assets": 10}, None, hold_portfolio, fit_tangency),
}
