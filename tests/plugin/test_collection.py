"""Alternative collection and skip mechanisms, and options that must not change the verdict."""

import shutil

import pytest

STRICT_TEAM_POLICY = "teams: {a: {paths: [src/strat], max_fwer: 0.001}}"
BEST_TRIAL_ONLY = ("range(20)", "[7]")


def test_claims_under_a_conftest_that_skips_itself_are_reported(repo):
    repo.write_policy("require_claims: true")
    repo.write_sweep(*BEST_TRIAL_ONLY)
    repo.write_sweep(name="gpu/deep/test_gpu.py")
    repo.write("gpu/conftest.py", "import pytest\npytest.importorskip('absent')")
    result = repo.run("--overfit-report")
    blocked = [claim["id"] for claim in result.report["claims"] if not claim["passed"]]
    assert (result.ret, blocked) == (1, ["gpu/deep/test_gpu.py"])


@pytest.mark.parametrize("in_project", [False, True])
def test_an_installed_copy_keeps_its_team(repo, tmp_path, in_project):
    repo.write_policy(STRICT_TEAM_POLICY)
    repo.write("src/strat/__init__.py", "")
    repo.write_sweep(*BEST_TRIAL_ONLY, name="src/strat/test_it.py")
    installed = (repo.path / ".venv" if in_project else tmp_path) / "site-packages"
    shutil.copytree(repo.path / "src", installed)
    repo.pytester.syspathinsert(installed)
    claim = repo.run("--pyargs", "strat").claim
    assert (claim["id"], claim["passed"]) == ("src/strat/test_it.py::test_sweep", False)
    shutil.rmtree(repo.path / "src")
    result = repo.run("--pyargs", "strat")
    assert (result.ret, "team is unknown" in result.text) == (4, True)


def test_pyargs_from_another_directory_cannot_bypass_the_policy(repo, tmp_path, monkeypatch):
    repo.write_policy(STRICT_TEAM_POLICY)
    repo.write("src/strat/__init__.py", "")
    repo.write_sweep(*BEST_TRIAL_ONLY, name="src/strat/test_it.py")
    repo.pytester.syspathinsert(repo.path / "src")
    monkeypatch.chdir(tmp_path)
    assert "overfit.yaml would be ignored" in repo.run("--pyargs", "strat").text


@pytest.mark.slow
def test_testmon_reruns_claims_and_deselects_other_tests(repo):
    repo.write_sweep()
    repo.write("test_unit.py", "def test_unit(): pass")
    repo.run("--testmon", isolated=True).assert_outcomes(passed=21, failed=1)
    repo.run("--testmon", isolated=True).assert_outcomes(passed=20, failed=1)


def test_a_report_file_does_not_change_the_exit_code(repo):
    repo.write_policy("lint: {unclaimed-family: error}")
    repo.write_sweep("@claim", "")
    assert [repo.pytester.runpytest_inprocess().ret, repo.run().ret] == [1, 1]


@pytest.mark.parametrize("option", ["--fixtures", "--fixtures-per-test"])
def test_listing_fixtures_is_a_dry_run(repo, option):
    repo.write_sweep()
    result = repo.run(option)
    assert (result.ret, "stopped" in result.text, repo.list_ledger_files()) == (0, False, [])
