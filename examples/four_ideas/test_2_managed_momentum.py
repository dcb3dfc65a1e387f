"""The second idea: hold less of stock momentum when it has been volatile.

It is Barroso and Santa-Clara's (2015). Its turnover costs more than its alpha.
"""

WARM_UP = 24


def leverage(returns, months):
    volatility = returns.pow(2).rolling(months).mean().shift() ** 0.5
    return (0.03 / volatility).clip(upper=2)


def managed(returns, months):
    return (leverage(returns, months) * returns).iloc[WARM_UP:]


def turnover(returns, months):
    """Changes of leverage trade both legs, and each month about a third of each is replaced."""
    held = leverage(returns, months)
    return (2 * held.diff().abs() + 4 / 3 * held).bfill().iloc[WARM_UP:]


def test_managed(strategy_trials, momentum):
    grid = {"months": [3, 6, 12, 24]}
    strategy_trials.replay(managed, returns=momentum, grid=grid, turnover=turnover)
