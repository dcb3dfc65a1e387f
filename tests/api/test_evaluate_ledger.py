import numpy as np

from pytest_overfit import Ledger, evaluate


def test_adaptive_search_from_ledger_has_a_round_per_trial(tmp_path):
    returns = np.random.default_rng(0).normal(0.003, 0.01, (500, 2))
    for family in ("grid", "adaptive"):
        recorder = Ledger(tmp_path / family).recorder()
        recorder.record_many(returns, adaptive=family == "adaptive")
    grid, adaptive = (evaluate(Ledger(tmp_path / name).trials()) for name in ("grid", "adaptive"))
    assert (grid.iterative, adaptive.iterative.n_rounds, adaptive.fwer < 0.001) == (None, 2, True)
