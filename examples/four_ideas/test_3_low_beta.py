"""The third idea: buy what has low beta and sell what has high (Frazzini and Pedersen 2014).

It has no significant alpha after costs.
"""

WARM_UP = 61


def weights(returns, months):
    market = returns.mean(axis=1)
    beta = returns.rolling(months).cov(market).div(market.rolling(months).var(), axis=0).shift()
    ranks = beta.rank(axis=1) - (returns.shape[1] + 1) / 2
    low, high = -ranks.clip(upper=0), ranks.clip(lower=0)
    # Each side is scaled to a beta of 1.
    return sum(
        sign * side.div((side * beta).sum(axis=1), axis=0) for sign, side in ((1, low), (-1, high))
    )


def low_beta(returns, months):
    return (weights(returns, months) * returns).sum(axis=1).iloc[WARM_UP:]


def turnover(returns, months):
    return weights(returns, months).diff().abs().sum(axis=1).iloc[WARM_UP:]


def test_low_beta(strategy_trials, portfolios):
    strategy_trials.replay(
        low_beta, returns=portfolios, grid={"months": [24, 60]}, turnover=turnover
    )
