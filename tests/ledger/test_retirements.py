"""Retiring trials, and the ways in which they come back."""

import shlex

import numpy as np
import pandas as pd
import pytest

from pytest_overfit import Ledger, OverfitError

ONLY_WINNER = ("range(20)", "[7]")


def make_returns(seed, start="2015"):
    return pd.Series(
        np.random.default_rng(seed).normal(0, 0.01, 99), pd.bdate_range(start, periods=99)
    )


@pytest.mark.parametrize(
    ("selector", "marker"),
    [
        ("--test=test_it.py", "@claim"),
        ("--family=default", "@claim"),
        ("--family=default", "@claim(family='v2')"),
    ],
)
def test_recording_a_retired_winner_revives_its_search(repo, selector, marker):
    repo.write_sweep()
    repo.run()
    assert "Retired 20" in repo.run_cli("ledger", "retire", selector, "--reason=x").text
    source = repo.write_sweep(*ONLY_WINNER).read_text()
    repo.write("test_it.py", source.replace("@claim", marker).replace("test_sweep", "test_new"))
    result = repo.run()
    assert (result.ret, result.claim["n_trials"]) == (1, 20)
    files = repo.list_ledger_files()
    repo.run()
    assert repo.list_ledger_files() == files


@pytest.mark.parametrize("selector", [{"test": "sweep"}, {"family": "default"}])
@pytest.mark.parametrize("family", ["default", "v2"])
def test_renamed_winner_revives_trials_of_any_length(tmp_path, selector, family):
    ledger, sweep = Ledger(tmp_path), [make_returns(i).to_numpy()[i:] for i in range(5)]
    recorder = ledger.recorder(source="sweep")
    for i, trial in enumerate(sweep):
        recorder.record(trial, params={"i": i})
    ledger.retire("x", **selector)
    ledger.recorder(family).record(sweep[3] * 2, name="final")
    assert len(ledger.trials("default" if "test" in selector else family)) == 5


def test_superseded_trials_stay_retired_if_one_is_unchanged(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.recorder(source="sweep").record_many({i: make_returns(i) for i in range(5)})
    ledger.retire("a sign error", test="sweep")
    ledger.recorder(source="sweep").record_many({i: make_returns(i * 10) for i in range(5)})
    assert len(ledger.trials()) == 5


@pytest.mark.parametrize("adaptive", [True, False])
def test_study_can_be_retired_from_a_holdout(tmp_path, adaptive):
    ledger = Ledger(tmp_path)

    def record_search(family):
        recorder = ledger.recorder("holdout")
        recorder.record_many(
            {i: make_returns(i) for i in range(5)}, family=family, adaptive=adaptive
        )
        recorder.record_attempt(name="pruned", family=family, adaptive=adaptive)
        recorder.record(make_returns(9, "2020"), name="winner")

    ledger.recorder("holdout").record(make_returns(8, "2020"), name="an earlier look")
    record_search(None)
    assert ledger.retire("the study lacked family=", family="holdout") == 8
    record_search("search")
    ledger.compact()
    assert [trial.name for trial in ledger.trials("holdout")] == ["an earlier look", "winner"]
    assert len(ledger.trials("search")) == 6


def test_an_unknown_family_or_run_is_refused(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.recorder("carry").record(make_returns(0))
    with pytest.raises(OverfitError, match="did you mean 'carry'"):
        ledger.retire("x", family="cary")
    with pytest.raises(OverfitError, match="no run 'zz'"):
        ledger.retire("x", run="zz")


def test_printed_retire_command_selects_the_oldest_version(repo):
    for offset in (0, 100, 200):
        repo.write_sweep("make_trial(i))", f"make_trial(i + {offset}))")
        command = repo.run().claim["retire_command"]
    tokens = shlex.split(command)[1:]
    oldest = Ledger(repo.path / ".overfit").read().list_runs()[0][0]
    assert oldest.startswith(tokens[tokens.index("--run") + 1])
    assert "Retired 40 trials" in repo.run_cli(*tokens).text


def test_gate_api_and_cli_count_the_same_trials(repo):
    repo.write_sweep()
    repo.run()
    source = repo.write_sweep(*ONLY_WINNER).read_text()
    repo.write("test_it.py", source.replace("@claim", "@claim(family='renamed')"))
    assert repo.run().claim["n_trials"] == 20
    assert len(Ledger(repo.path / ".overfit").trials("renamed")) == 20
    assert "renamed 20 0" in repo.run_cli("ledger", "list").text
    assert repo.run_cli("ledger", "show", "renamed").text.count("i=") == 20


@pytest.mark.parametrize("selector", [{"test": "mine"}, {"family": "default"}])
@pytest.mark.parametrize(("source", "expected"), [("mine", 0), ("theirs", 5)])
def test_retirement_does_not_cover_another_test_on_a_branch(tmp_path, selector, source, expected):
    main, branch = Ledger(tmp_path / "main"), Ledger(tmp_path / "branch")
    sweep = {i: make_returns(i) for i in range(5)}
    branch.recorder(source=source).record_many(sweep)
    main.recorder(source="mine").record_many(sweep)
    main.retire("a bug", **selector)
    main.merge([branch])
    main.recorder().record(make_returns(9))
    assert len(main.trials()) == expected + 1
