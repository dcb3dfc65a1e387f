"""Rounds that come from the ledger, through real pytest runs."""

from types import SimpleNamespace

import numpy as np
import optuna
import pytest

from pytest_overfit import Ledger, evaluate
from pytest_overfit.analysis.family import build_schedule

FILTERED = """
@claim
def test_it(strategy_trials):
    returns = add_dates(make_noise(4, 1.3, 1260))
    weekday, month = returns.index.day_of_week, returns.index.month
    skipped = {skipped}
    strategy_trials.record(returns.mask(np.isin(weekday, skipped) | np.isin(month + 4, skipped), 0))
"""
# Each trial is an edit of the best one before it.
EDITS = """
def list_edits(count):
    trials = [make_noise(0, 0.5)]
    for seed in range(1, count):
        best = max(trials, key=lambda x: x.mean() / x.std())
        trials.append(0.9 * best + 0.44 * make_noise(seed, (-1) ** (seed // 2)))
    return trials

@claim
@pytest.mark.parametrize("i", range(12))
def test_it(strategy_trials, i):
    strategy_trials.record(list_edits(12)[i], adaptive={adaptive})

@pytest.mark.skip
def test_skipped(strategy_trials): pass
"""
STUDY = """
import optuna

{marker}
def test_study(strategy_trials):
    signals, returns = np.column_stack([make_noise(i, {t}) for i in range(6)]), {{}}

    def objective(trial):
        x = signals @ [trial.suggest_float(str(i), -1, 1) for i in range(6)]
        returns[trial.number] = x
        return x.mean() / x.std()

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, 30)
    strategy_trials.record_study(study, {returns})
"""
IDEA = "@claim\ndef test_idea(strategy_trials): strategy_trials.record(make_noise(99, 3.6))"


def list_rounds(repo):
    return build_schedule(Ledger(repo.path / ".overfit").trials(), None).rounds.tolist()


def test_editing_one_line_a_run_does_not_turn_noise_green(repo):
    kept, best = [], -np.inf
    for candidate in [None, *range(15)]:
        skipped = [] if candidate is None else [*kept, candidate]
        repo.write_tests(FILTERED.format(skipped=skipped))
        result = repo.run()
        assert result.ret == 1
        if result.claim["sharpe"] > best:
            kept, best, claim = skipped, result.claim["sharpe"], result.claim
    assert claim["iterative"]["fixed_fwer"] < 0.05 < claim["fwer"]
    assert list_rounds(repo) == list(range(16))
    repo.write_tests(FILTERED.format(skipped=kept))
    result = repo.run("--overfit-report")
    assert "iterative search: each of 16 rounds" in result.text
    assert "unseeded" not in result.text


@pytest.mark.parametrize("adaptive", [False, True])
def test_verdict_is_the_same_for_shards_in_any_order_and_for_checkpoints(
    repo, monkeypatch, adaptive
):
    repo.write_tests(EDITS.format(adaptive=adaptive))
    expected = repo.run("--overfit-no-ledger").claim
    monkeypatch.setattr("pytest_overfit.plugin.run.CHECKPOINT_SECONDS", 0)
    for shard in ([9, 2, 5, 11], [0, 10, 7, 4], [1, 3, 6, 8]):
        tests = [f"test_it.py::test_it[{i}]" for i in shard]
        repo.run("--overfit-mode=record", *tests, "test_it.py::test_skipped")
    claim = repo.run_cli("check").claim
    assert list_rounds(repo) == [i * adaptive for i in range(12)]
    assert (claim["fwer"], claim["iterative"]) == (expected["fwer"], expected["iterative"])
    assert claim["iterative"]["n_rounds"] == 12


@pytest.mark.slow
def test_xdist_workers_are_one_round(repo):
    repo.write_tests(EDITS.format(adaptive=False))
    assert repo.run("-n", "2").claim["fwer"] == repo.run("--overfit-no-ledger").claim["fwer"]
    assert list_rounds(repo) == [0] * 12


def test_recording_runs_of_edited_code_are_separate_rounds(repo):
    for index in range(3):
        repo.write_tests(
            f"def test_{index}(strategy_trials): strategy_trials.record(make_noise({index}))"
        )
        repo.run("--overfit-mode=record")
    assert list_rounds(repo) == [0, 1, 2]


def test_each_library_recorder_is_a_round_and_compaction_keeps_them(repo):
    ledger, rng = Ledger(repo.path / ".overfit"), np.random.default_rng(0)
    for batch in range(2):
        recorder = ledger.recorder()
        for index in range(3):
            recorder.record(rng.normal(0, 0.01, 100), name=f"{batch}-{index}")
    assert list_rounds(repo) == [0, 0, 0, 1, 1, 1]
    ledger.compact()
    assert list_rounds(repo) == [0, 0, 0, 1, 1, 1]


def test_writes_without_a_session_id_are_one_round(repo, monkeypatch):
    monkeypatch.setattr("pytest_overfit.ledger.ledger.uuid4", lambda: SimpleNamespace(hex=None))
    for seed in range(3):
        returns = np.random.default_rng(seed).normal(0, 0.01, 100)
        Ledger(repo.path / ".overfit").recorder().record(returns, name=str(seed))
    assert list_rounds(repo) == [0, 0, 0]


@pytest.mark.parametrize(("t", "exit_code"), [(0.9, 1), (2.5, 0)])
def test_study_is_judged(repo, t, exit_code):
    repo.write_tests(STUDY.format(marker="@claim", t=t, returns="returns"))
    result = repo.run()
    assert (result.ret, result.claim["iterative"]["n_rounds"]) == (exit_code, 30)
    assert evaluate(Ledger(repo.path / ".overfit").trials()).fwer == result.claim["fwer"]


def test_study_does_not_block_an_unrelated_claim(repo):
    repo.write_tests(STUDY.format(marker="", t=0.9, returns="{0: returns[0]}") + IDEA)
    result = repo.run()
    assert (result.ret, result.claim["n_trials"], result.claim["iterative"]) == (0, 31, None)


def test_study_with_only_its_winner_is_not_judged(repo):
    winner = "{study.best_trial.number: returns[study.best_trial.number]}"
    repo.write_tests(STUDY.format(marker="@claim", t=2.5, returns=winner))
    result = repo.run()
    assert (result.ret, "only 1 of the optimiser's 30 trials" in result.text) == (1, True)


@pytest.mark.parametrize(("adaptive", "expected"), [(None, [0, 1, 2]), (False, [0, 0, 0])])
def test_any_study_is_adaptive_unless_declared_otherwise(repo, adaptive, expected):
    study = optuna.create_study(sampler=optuna.samplers.QMCSampler(warn_independent_sampling=False))
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 3)
    returns = dict(enumerate(np.random.default_rng(0).normal(0, 0.01, (3, 100))))
    Ledger(repo.path / ".overfit").recorder().record_study(study, returns, adaptive=adaptive)
    assert list_rounds(repo) == expected


def test_blocked_claim_is_never_listed_as_surviving(repo):
    repo.write_tests(
        """
        @claim
        def test_strong(strategy_trials):
            strategy_trials.record_many({i: make_noise(i, 6) for i in range(10)})

        @claim(max_fwer=0.01)
        def test_strict(strategy_trials):
            strategy_trials.record(make_noise(20, 2.9), name="strict")

        @claim
        def test_weak(strategy_trials):
            strategy_trials.record(make_noise(21, 2.1), name="weak")
        """
    )
    claims = repo.run("--overfit-report").report["claims"]
    assert [claim["passed"] for claim in claims] == [True, False, False]
    for claim in claims:
        rows = {row["trial"]: row for row in claim["outlook"]["step_down"]}
        assert [name for name in rows if not rows[name]["survives"]] == ["strict", "weak"]
        assert rows["weak"]["p_value"] == pytest.approx(claims[2]["fwer"], rel=0.2)
