"""`check` judges as pytest did."""

import shutil
import sys

import pytest

STRICT = "defaults: {max_fwer: 0.001}"


@pytest.fixture
def winner(repo):
    repo.write_sweep("range(20)", "[7]")
    repo.write("strict.yaml", STRICT)
    return repo


def record(repo, *args):
    assert repo.run("--overfit-mode=record", *args).ret == 0


@pytest.mark.parametrize(
    ("ini", "args"),
    [
        ("addopts = --overfit-policy=strict.yaml", []),
        pytest.param(
            "addopts = -q -o overfit_policy=strict.yaml",
            [],
            marks=pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 8 ignores it"),
        ),
        ("", ["--overfit-policy=strict.yaml"]),
    ],
)
def test_the_policy_is_the_one_that_pytest_used(winner, ini, args):
    winner.write_policy("version: 1")
    record(winner)
    assert winner.run_cli("check").ret == 0
    winner.write("pytest.ini", f"[pytest]\n{ini}")
    record(winner, *args)
    assert [winner.run_cli("check").ret, winner.run_cli("check", "--policy=overfit.yaml").ret] == [
        1,
        0,
    ]


def test_run_under_a_looser_policy_does_not_loosen_check(winner):
    winner.write_policy(STRICT)
    winner.write("lax.yaml", "version: 1")
    record(winner, "--overfit-policy=lax.yaml")
    result = winner.run_cli("check")
    assert (result.ret, "looser than overfit.yaml" in result.text) == (2, True)


def test_a_policy_outside_the_project_must_be_named_again(winner, tmp_path):
    outside = shutil.copy(winner.path / "strict.yaml", tmp_path)
    record(winner, f"--overfit-policy={outside}")
    assert str(tmp_path) not in "".join(
        file.read_text() for file in winner.list_ledger_files("*.json")
    )
    assert [winner.run_cli("check").ret, winner.run_cli("check", f"--policy={outside}").ret] == [
        2,
        1,
    ]


@pytest.mark.parametrize(
    "ini", ["testpaths = .", "overfit_ledger = ~/kept", "addopts = --overfit-ledger kept"]
)
def test_settings_mean_what_they_mean_to_pytest(winner, ini):
    winner.write("pytest.ini", f"[pytest]\n{ini}")
    record(winner)
    assert winner.run_cli("check").ret == 0


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("conftest.py", "collect_ignore = ['old']"),
        ("old/conftest.py", "collect_ignore_glob = ['*_old.py']"),
        ("pytest.ini", "[pytest]\naddopts = --ignore=old"),
    ],
)
def test_files_that_the_project_ignores_are_no_shard(winner, name, text):
    winner.write_sweep(name="old/test_old.py")
    record(winner, "--ignore=old")
    assert "Is a shard missing" in winner.run_cli("check").text
    winner.write(name, text)
    record(winner)
    assert winner.run_cli("check").ret == 0


def test_an_environment_in_the_project_is_not_its_source(winner):
    winner.write(".venv/pyvenv.cfg", "")
    launcher = winner.write(".venv/bin/pytest", "import pytest\npytest.console_main()")
    winner.pytester.run(sys.executable, launcher, "--overfit-mode=record")
    shutil.rmtree(winner.path / ".venv")
    assert winner.run_cli("check").ret == 0


@pytest.mark.parametrize("home", ["src", "libs/strat"])
def test_a_strategy_installed_as_a_copy_goes_stale(winner, tmp_path, home):
    source = winner.write(f"{home}/strat/__init__.py", "LOOKBACK = 5")
    installed = shutil.copytree(winner.path / home, tmp_path / "site-packages")
    (installed / "strat-1.dist-info").mkdir()
    (installed / "strat-1.dist-info/METADATA").write_text("Name: strat")
    url = (winner.path / "libs/strat").as_uri()
    (installed / "strat-1.dist-info/direct_url.json").write_text(f'{{"url": "{url}"}}')
    winner.pytester.syspathinsert(installed)
    winner.write("conftest.py", "import strat")
    record(winner)
    assert winner.run_cli("check").ret == 0
    source.write_text("LOOKBACK = 6")
    assert f"stale: {home}/strat/__init__.py" in winner.run_cli("check").text
