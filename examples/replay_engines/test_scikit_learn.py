"""GridSearchCV tunes a model, and the strategy refits it as it walks forward.

The search may use every date: its reruns allow for that. The strategy may use only the past.
"""

import numpy as np
import pandas as pd
import pytest
from arch.data import sp500
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit

CLOSE = sp500.load().Close
FOLDS = TimeSeriesSplit(5)


def samples(close):
    """Each day's return, beside the two before it."""
    returns = close.pct_change()
    lags = pd.concat({lag: returns.shift(lag) for lag in (1, 2)}, axis=1).dropna()
    return lags.to_numpy(), returns[lags.index]


def walk_forward(close, alpha):
    lags, returns = samples(close)
    earned = []
    for train, test in FOLDS.split(lags):
        model = Ridge(alpha, fit_intercept=False).fit(lags[train], returns.iloc[train])
        earned.append(np.sign(model.predict(lags[test])) * returns.iloc[test])
    return pd.concat(earned)


def grid_search(close):
    search = GridSearchCV(Ridge(fit_intercept=False), {"alpha": [0.01, 0.1, 1]}, cv=FOLDS)
    return search.fit(*samples(close)).best_params_


@pytest.mark.assert_not_overfit(family="scikit-learn")
def test_walk_forward(strategy_trials):
    strategy_trials.replay(walk_forward, CLOSE, search=grid_search)
