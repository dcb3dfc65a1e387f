"""The fourth idea: value works best among small stocks, beyond what the value factor gives.

Fama and French (1993) found that their own model misprices small growth stocks. This is the
claim. It is judged after costs, on its alpha over four factors, among all 24 trials of the folder.
"""

import pytest

# The portfolios are re-formed each June. This assumes that both sides are then replaced in full.
TRADED_IN_JULY = 4.0


@pytest.mark.assert_not_overfit
@pytest.mark.parametrize("size", [1, 3, 5])
def test_value_by_size(strategy_trials, portfolios, size):
    spread = portfolios[f"S{size}V5"] - portfolios[f"S{size}V1"]
    turnover = TRADED_IN_JULY * (spread.index.month == 7)
    strategy_trials.record(spread, name="value", turnover=turnover)
