"""`ledger: required` needs a ledger that contains earlier trials and persists new ones."""

import shutil

import pandas as pd
import pytest

from tests.conftest import PRELUDE


@pytest.fixture
def strict_repo(repo):
    repo.run_cli("init")
    repo.write_policy("ledger: required")
    repo.write_sweep("range(20)", "[7]")
    return repo


def test_running_again_does_not_replace_a_lost_ledger(strict_repo):
    assert strict_repo.run().ret == 0
    shutil.rmtree(strict_repo.path / ".overfit")
    assert [strict_repo.run().ret, strict_repo.run().ret, strict_repo.run_cli("check").ret] == [
        1,
        1,
        1,
    ]
    assert [strict_repo.run_cli("init").ret, strict_repo.run().ret] == [0, 0]


def test_a_new_ledger_does_not_replace_the_committed_one(strict_repo):
    strict_repo.run()
    strict_repo.commit()
    shutil.rmtree(strict_repo.path / ".overfit")
    strict_repo.run_cli("init")
    assert "Run git restore .overfit" in strict_repo.run().text
    strict_repo.run_git("restore", ".overfit")
    strict_repo.run_cli("ledger", "compact")
    assert strict_repo.run().ret == 0


def test_committing_the_first_ledger_initializes_it(strict_repo):
    shutil.rmtree(strict_repo.path / ".overfit")
    assert strict_repo.run().ret == 1
    strict_repo.commit()
    assert strict_repo.run().ret == 0


@pytest.mark.parametrize("rule", [".overfit/", ".*", "*.parquet", "runs/"])
def test_gitignored_ledger_fails_until_it_is_unignored(strict_repo, rule):
    strict_repo.commit()
    strict_repo.write(".gitignore", rule)
    assert f"(.gitignore:1:{rule})" in strict_repo.run().text
    strict_repo.write(".gitignore", f"{rule}\n!.overfit/\n!.overfit/**")
    assert strict_repo.run().ret == 0


def test_checking_a_file_records_it(strict_repo):
    namespace = {}
    exec(PRELUDE, namespace)
    table = pd.DataFrame(
        {f"t{i}": namespace["add_dates"](namespace["make_trial"](i)) for i in range(20)}
    )
    table.to_csv(strict_repo.path / "all.csv")
    table[["t7"]].to_csv(strict_repo.path / "best.csv")
    assert strict_repo.run_cli("check", "all.csv").ret == 1
    result = strict_repo.run_cli("check", "best.csv")
    assert (result.ret, result.claim["n_trials"]) == (1, 20)
