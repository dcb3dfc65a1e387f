"""Trials that git discards come back, and git's failures are not ignored."""

import shutil

import pytest

from pytest_overfit import Ledger

ONLY_WINNER = ("range(20)", "[7]")


@pytest.fixture
def clone(repo):
    repo.run_cli("init")
    repo.write_sweep(*ONLY_WINNER)
    repo.commit()
    repo.write_sweep()
    repo.verdict = repo.run().claim
    return repo


@pytest.mark.parametrize("is_committed", [False, True])
def test_discarded_attempt_is_restored(clone, is_committed):
    if is_committed:
        clone.commit()
    clone.run_git("reset", "--hard", "HEAD~1" if is_committed else "HEAD")
    clone.run_git("clean", "-fdx")
    result = clone.run()
    assert (result.claim["fwer"], result.claim["n_trials"]) == (clone.verdict["fwer"], 20)
    assert "Restored 20 trials" in result.text
    assert "blocked" in str(clone.run_cli("check").text.lower())
    files = clone.list_ledger_files()
    assert ("Restored" in clone.run().text, clone.list_ledger_files()) == (False, files)
    shutil.rmtree(clone.path / ".git" / "pytest-overfit")
    assert len(Ledger().trials()) == 20


def test_discarded_verdicts_still_count_as_looks(clone):
    clone.run_git("reset", "--hard")
    clone.run_git("clean", "-fd")
    clone.write_sweep("range(20)", "[7, 21]")
    assert "this is a later look" in clone.run().text


def test_branch_can_be_merged_after_its_trials_were_restored(clone):
    clone.run_git("checkout", "-b", "idea")
    clone.run_cli("withdraw", "test_it.py::test_sweep", "--reason=no edge")
    clone.commit()
    clone.run_git("checkout", "main")
    assert (clone.run().claim["status"], len(Ledger().trials())) == ("blocked", 20)
    clone.run_git("merge", "idea")
    assert (clone.run().claim["status"], len(Ledger().trials())) == ("withdrawn", 20)
    assert "restored" not in clone.run_cli("ledger", "list").text


def test_compaction_is_not_a_loss(clone):
    clone.run_cli("ledger", "compact")
    files = clone.list_ledger_files()
    clone.run()
    assert clone.list_ledger_files() == files


def test_deleting_the_ledger_and_the_memory_starts_afresh(clone):
    for path in (".overfit", ".git/pytest-overfit"):
        shutil.rmtree(clone.path / path)
    clone.run_cli("init")
    clone.write_sweep(*ONLY_WINNER)
    assert clone.run().claim["n_trials"] == 1


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1", "dubious ownership"), ("PATH", "", "cannot run git")],
)
def test_git_failure_fails_the_gate_and_keeps_the_trials(repo, monkeypatch, variable, value, cause):
    repo.write_sweep(*ONLY_WINNER)
    repo.commit()
    with monkeypatch.context() as patch:
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        patch.setenv(variable, value)
        for result in (repo.run(), repo.run_cli("check"), repo.run_cli("lint")):
            assert (result.ret != 0, cause in result.text) == (True, True)
    assert len(Ledger().trials()) == 1


def test_moving_the_ledger_needs_its_trials(clone, tmp_path):
    clone.write("pytest.ini", f"[pytest]\noverfit_ledger = {tmp_path}")
    clone.write_sweep(*ONLY_WINNER)
    assert "pytest-overfit ledger merge .overfit" in clone.run().text
