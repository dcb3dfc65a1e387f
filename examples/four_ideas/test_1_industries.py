"""The first idea: buy the industries that have led, and sell those that have lagged.

It had too little alpha to be claimed. It was tried, so it stays, and counts against the next.
"""

import pytest


@pytest.mark.parametrize("each_side", [2, 3, 4])
@pytest.mark.parametrize("months", [1, 3, 6, 9, 12])
def test_industries(strategy_trials, industries, months, each_side):
    past = industries.rolling(months).sum().shift()
    leaders = past.rank(axis=1, ascending=False, method="first") <= each_side
    laggards = past.rank(axis=1, method="first") <= each_side
    weights = (leaders.astype(float) - laggards) / each_side
    strategy_trials.record(
        (weights * industries).sum(axis=1).iloc[12:],
        turnover=weights.diff().abs().sum(axis=1).iloc[12:],
    )
