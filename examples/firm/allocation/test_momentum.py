import numpy as np
import pytest


@pytest.mark.assert_not_overfit(family="momentum", incremental=True, max_correlation=0.5)
def test_last_month(strategy_trials, prices):
    weights = np.sign(prices[["SMB", "HML"]].pct_change()) / 2
    strategy_trials.record(weights=weights, prices=prices)
