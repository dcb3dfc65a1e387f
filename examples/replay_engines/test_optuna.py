"""Optuna's TPE chooses each trial from the earlier ones. Replayed, it needs no holdout."""

import optuna
import pandas as pd
import pytest
from arch.data import frenchdata

FACTOR = frenchdata.load()["SMB"].to_numpy() / 100
SMALL_LESS_BIG = pd.Series(FACTOR, pd.period_range("1926-07", periods=len(FACTOR), freq="M"))

optuna.logging.set_verbosity(optuna.logging.WARNING)


def factor_momentum(returns, lookback, threshold):
    recent = returns.rolling(lookback).mean().shift()
    return (returns * (1.0 * (recent > threshold) - (recent < -threshold))).iloc[24:]


def tpe(returns):
    def objective(trial):
        lookback = trial.suggest_int("lookback", 1, 24)
        earned = factor_momentum(returns, lookback, trial.suggest_float("threshold", 0, 0.005))
        return earned.mean() / earned.std()

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=20)
    return study.best_params


@pytest.mark.assert_not_overfit(family="optuna")
def test_factor_momentum(strategy_trials):
    strategy_trials.replay(factor_momentum, returns=SMALL_LESS_BIG, search=tpe)
