"""Sequential testing of a claim that is re-evaluated as dates or trials are added."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.waiting import list_ideas, simulate_added_trials, simulate_repeated_tests

SOURCE = """
@claim
def test_it(strategy_trials):
    parts = [make_noise(1, {initial_t}, 1000), make_noise(2, {added_t}, 500)]
    history = add_dates(np.concatenate(parts))
    strategy_trials.record(history[{start}:{end}], name="{name}")
"""


def run_look(repo, initial_t, added_t, end, start=0, name="idea"):
    repo.write_tests(
        SOURCE.format(initial_t=initial_t, added_t=added_t, start=start, end=end, name=name)
    )
    return repo.run("--overfit-report")


def get_fwer_threshold(result):
    return next(c["threshold"] for c in result.claim["checks"] if c["name"] == "max_fwer")


@pytest.mark.parametrize(("start", "name"), [(0, "idea"), (0, "renamed"), (60, "idea")])
def test_repeated_look_tightens_threshold_and_reports_reason(repo, start, name):
    assert get_fwer_threshold(run_look(repo, 1.0, 2.1, 1000)) == 0.05
    result = run_look(repo, 1.0, 2.1, 1500, start, name)
    assert get_fwer_threshold(result) < result.claim["fwer"] < 0.05
    assert (result.ret, "fell short on its history to 2018-10-31" in result.text) == (1, True)
    assert result.claim["outlook"]["sharpe_to_pass"] > result.claim["sharpe"]
    assert repo.run_cli("check").ret == 1
    assert repo.run("--overfit-no-ledger").ret == 0


def test_threshold_is_unchanged_if_first_look_passed(repo):
    assert [run_look(repo, 2.0, 0.7, end).ret for end in (1000, 1000, 1500)] == [0, 0, 0]
    assert 0.02 < repo.run().claim["fwer"] < get_fwer_threshold(repo.run()) == 0.05


def test_later_trials_do_not_invalidate_first_look(repo):
    run_look(repo, 1.9, 1.0, 1000)
    repo.write_tests(
        "def test_more(strategy_trials): strategy_trials.record(add_dates(make_noise(3, n=1500)))",
        "test_more.py",
    )
    result = run_look(repo, 1.9, 1.0, 1500)
    assert (result.ret, result.claim["fwer"] > 0.016) == (0, True)


def test_significant_claim_passes_tightened_threshold(repo):
    assert [run_look(repo, 1.0, 4, end).ret for end in (1000, 1500)] == [1, 0]


def test_repeated_look_tightens_strict_min_dsr(repo):
    repo.write_policy("defaults: {max_fwer: null, min_dsr: 0.95}")
    assert [run_look(repo, 1.0, 2.1, end).ret for end in (1000, 1500)] == [1, 1]
    assert repo.run("--overfit-no-ledger").ret == 0


@pytest.mark.parametrize("trial_count", [1, 50])
def test_false_positive_rate_of_weekly_looks_is_below_ten_percent(trial_count):
    uncorrected, corrected = simulate_repeated_tests(5, 10, trial_count, sharpe=0, paths=60_000)
    assert corrected < 0.10 < 0.13 < uncorrected


def test_repeated_file_checks_count_as_looks(repo):
    returns = np.random.default_rng(0).standard_normal((3, 500))
    returns += np.array([[0.7], [0.7], [2.1]]) / 500**0.5 - returns.mean(axis=1, keepdims=True)
    history = pd.Series(returns.ravel() / 100, pd.bdate_range("2015", periods=1500), name="idea")
    for end in (1000, 1500):
        history[:end].to_csv(repo.path / "r.csv")
        result = repo.run_cli("check", "r.csv", "--record")
    assert (result.ret, get_fwer_threshold(result) < result.claim["fwer"] < 0.05) == (1, True)


def test_small_edit_does_not_reset_looks(repo):
    run_look(repo, 1.0, 2.1, 1000)
    result = run_look(repo, 1.05, 2.3, 1500)
    assert (result.claim["n_trials"], get_fwer_threshold(result) < result.claim["fwer"] < 0.05) == (
        2,
        True,
    )


def run_ideas(repo, t_statistics, name="test_it"):
    repo.write_tests(
        f"""
        @claim
        @pytest.mark.parametrize(("seed", "t"), list(enumerate({t_statistics})))
        def {name}(strategy_trials, seed, t):
            strategy_trials.record(make_noise(seed, t))
        """
    )
    return repo.run("--overfit-report")


@pytest.mark.parametrize("name", ["test_it", "test_renamed"])
def test_blocked_claim_with_new_trials_is_a_later_look(repo, name):
    assert get_fwer_threshold(run_ideas(repo, [0.5])) == 0.05
    result = run_ideas(repo, [0.5, 2.2], name)
    assert get_fwer_threshold(result) < result.claim["fwer"] < 0.05
    assert "fell short with 1 trial" in result.text
    assert [repo.run().ret, repo.run_cli("check").ret] == [1, 1]
    assert repo.run("--overfit-no-ledger").ret == 0


def test_new_trials_are_no_later_look_for_a_claim_that_passed(repo):
    assert [run_ideas(repo, t).ret for t in ([2.2], [2.2, 0.5])] == [0, 0]


def test_claim_that_passed_a_later_look_keeps_the_policy_level(repo):
    results = [run_ideas(repo, t) for t in ([0.5], [0.5, 2.7], [0.5, 2.7, *[0] * 9])]
    assert [result.ret for result in results] == [1, 0, 0]
    assert results[-1].claim["fwer"] > 0.02


def test_retired_failure_is_no_look(repo):
    run_ideas(repo, [0.5])
    assert repo.run_cli("ledger", "retire", "--test", "test_it.py", "--reason", "a bug").ret == 0
    assert run_ideas(repo, [2.0, 2.2]).ret == 0


def test_file_checks_with_new_trials_are_later_looks(repo):
    returns = np.random.default_rng(0).standard_normal((500, 2))
    returns += np.array([0.5, 2.2]) / 500**0.5 - returns.mean(axis=0)
    table = pd.DataFrame(returns / 100, pd.bdate_range("2015", periods=500), ["first", "second"])
    for name in table:
        table[[name]].to_csv(repo.path / f"{name}.csv")
        result = repo.run_cli("check", f"{name}.csv", "--record")
    assert (result.ret, get_fwer_threshold(result) < result.claim["fwer"] < 0.05) == (1, True)


@pytest.mark.slow
def test_stopping_at_the_first_pass_is_corrected():
    uncorrected, corrected = simulate_added_trials(list_ideas, 0, 200)
    assert corrected < 0.12 < 0.15 < uncorrected
