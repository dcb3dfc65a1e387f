"""An optimiser may search as it likes. Its winner is claimed on dates that it never saw."""

import optuna
import pandas as pd
import pytest
from arch.data import frenchdata

FACTOR = frenchdata.load()["Mkt-RF"].to_numpy() / 100
MARKET = pd.Series(FACTOR, pd.period_range("1926-07", periods=len(FACTOR), freq="M"))


def trend(lookback, threshold):
    return (MARKET * (MARKET.rolling(lookback).mean().shift() > threshold)).iloc[24:]


@pytest.mark.assert_not_overfit(family="holdout")
def test_search_then_holdout(strategy_trials):
    returns = {}

    def objective(trial):
        lookback = trial.suggest_int("lookback", 1, 24)
        searched = trend(lookback, trial.suggest_float("threshold", -0.01, 0.03))[:"1974"]
        if (searched != 0).mean() < 0.2:
            raise optuna.TrialPruned
        returns[trial.number] = searched
        return searched.mean() / searched.std()

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=40)

    strategy_trials.record_study(study, returns, family="search")
    strategy_trials.record(trend(**study.best_params)["1975":], params=study.best_params)
