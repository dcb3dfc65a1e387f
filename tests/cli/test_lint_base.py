"""`lint --base` reads the ref as pytest would have read it."""

import json
import shutil

import pytest

STRICT, LAX = "defaults: {max_fwer: 0.01}", "defaults: {max_fwer: 0.2}"
RULE = """
from pytest_overfit import Rule
def pytest_overfit_rules():
    return [Rule("X1", "firm-rule", lambda subject: {}, "Fix it.", scope="{}")]
"""


@pytest.fixture
def project(repo):
    repo.write_sweep()
    repo.write_policy(STRICT)
    repo.run()
    return repo


def create_branch(repo):
    repo.commit()
    repo.run_git("checkout", "-b", "work")
    assert list_findings(repo) == []


def list_findings(repo, severity="error"):
    result = repo.run_cli("lint", "--base=main", "--format=json")
    findings = json.loads(result.stdout.str())["findings"]
    return sorted({finding["code"] for finding in findings if finding["severity"] == severity})


def loosen_policy(repo):
    (repo.path / "overfit.yaml").write_text(LAX)
    for file in list((repo.path / ".overfit").glob("*/*")):
        file.unlink()


def move_behind_links(repo, directory):
    (repo.path / directory).mkdir()
    for name in ("overfit.yaml", ".overfit"):
        (repo.path / name).rename(repo.path / directory / name)
        (repo.path / name).symlink_to(f"{directory}/{name}")


def convert_to_submodule(repo):
    move_behind_links(repo, "firm")
    for command in ("init", "add -A", "commit -m floor"):
        repo.run_git("-C", "firm", *command.split())


def test_changes_in_a_submodule_are_seen(project):
    convert_to_submodule(project)
    create_branch(project)
    loosen_policy(project)
    project.run_git("-C", "firm", "commit", "-am", "weaker")
    project.commit()
    assert list_findings(project) == ["OF201", "OF203"]


def test_what_cannot_be_read_at_the_ref_is_an_error(project):
    convert_to_submodule(project)
    create_branch(project)
    shutil.rmtree(project.path / "firm/.git")
    assert list_findings(project) == ["OF201", "OF203"]
    assert "submodule firm lacks commit" in project.run_cli("lint", "--base=main").text


def test_a_policy_that_did_not_load_at_the_ref_is_an_error(project):
    project.write_policy("defaults: {max_fwr: 0.01}")
    project.commit()
    project.write_policy(LAX.replace("0.2", "0.05"))
    assert list_findings(project) == ["OF201"]


def test_repointed_links_are_seen(project):
    move_behind_links(project, "old")
    create_branch(project)
    project.write("new/overfit.yaml", LAX.replace("0.2", "0.05"))
    (project.path / "new/.overfit").mkdir()
    for name in ("overfit.yaml", ".overfit"):
        (project.path / name).unlink()
        (project.path / name).symlink_to(f"new/{name}")
    assert list_findings(project) == ["OF201", "OF203"]


def test_export_ignore_hides_nothing(project):
    project.write(".gitattributes", "overfit.yaml export-ignore\n.overfit/** export-ignore")
    create_branch(project)
    project.run_cli("ledger", "compact")
    assert list_findings(project) == []
    loosen_policy(project)
    assert list_findings(project) == ["OF201", "OF203"]


def test_untracked_parent_policy_is_read_from_disk(project):
    project.commit()
    project.write(".git/info/exclude", "fetched.yaml")
    project.write("fetched.yaml", STRICT)
    project.write_policy("extends: fetched.yaml")
    create_branch(project)


@pytest.mark.parametrize(
    "ini", ["", "addopts = --overfit-mode warn", "addopts = -p no:overfit", "overfit_ledger = new"]
)
def test_pytests_settings_are_compared_by_their_effect(project, ini):
    (project.path / "pytest.ini").unlink()
    setting = "overfit_policy = 'strict.yaml'" if not ini else ""
    project.write("pyproject.toml", f"[tool.pytest.ini_options]\n{setting}")
    project.write("strict.yaml", "defaults: {max_fwer: 0.001}")
    create_branch(project)
    project.run_git("config", "color.ui", "always")
    project.write("pytest.ini", f"[pytest]\n{ini}")
    assert "OF201" in list_findings(project)


@pytest.mark.parametrize("start", [".", "research"])
def test_project_in_a_subdirectory_is_found(project, monkeypatch, start):
    (project.path / "research").mkdir()
    for name in ("overfit.yaml", ".overfit", "pytest.ini", "test_it.py"):
        (project.path / name).rename(project.path / "research" / name)
    create_branch(project)
    project.write("research/overfit.yaml", LAX)
    monkeypatch.chdir(project.path / start)
    result = project.run_cli("lint", "--base=main", "--format=github")
    assert (result.ret, "::error file=research/overfit.yaml,line=1" in result.text) == (1, True)
    project.write("other/overfit.yaml", "version: 1")
    assert project.run_cli("lint", "--base=main").ret == (2 if start == "." else 1)


def test_shallow_clone_error_names_the_fetch_command(project, tmp_path, monkeypatch):
    create_branch(project)
    project.commit()
    project.run_git(
        "clone", "--depth=1", "--no-single-branch", project.path.as_uri(), tmp_path / "c"
    )
    monkeypatch.chdir(tmp_path / "c")
    result = project.run_cli("lint", "--base=origin/main")
    assert (result.ret, "fetch-depth: 0" in result.text) == (2, True)


@pytest.mark.parametrize("scope", ["claim", "families", "policy"])
def test_a_rule_that_raises_fails_the_lint(project, scope):
    project.write("conftest.py", RULE.format("1 / 0", scope))
    result = project.run_cli("lint", "--plugin=auto", "--plugin=conftest.py")
    assert (result.ret, "ZeroDivisionError" in result.text) == (2, True)


def test_decisions_are_listed_and_withdrawn_claim_can_be_deleted(repo):
    repo.write_tests(
        "@claim\ndef test_it(strategy_trials): strategy_trials.record(add_dates(make_noise(1, 6)))"
    )
    repo.run()
    create_branch(repo)
    assert repo.run_cli("approve", "test_it.py::test_it", "--by=risk").ret == 0
    assert "OF206" in list_findings(repo, "warning")
    source = (repo.path / "test_it.py").read_text()
    repo.write_tests("")
    assert list_findings(repo) == ["OF204"]
    repo.write("test_it.py", source)
    assert repo.run_cli("withdraw", "test_it.py::test_it", "--reason=no edge").ret == 0
    repo.run().assert_outcomes(passed=1, skipped=1)
    repo.write_tests("")
    assert (list_findings(repo), "OF207" in list_findings(repo, "warning")) == ([], True)


@pytest.mark.parametrize(
    ("returns", "is_rerun", "expected"),
    [
        ("make_noise(1, 6)", False, []),
        ("1.0 * make_noise(1, 6)", True, []),
        ("make_noise(2, 6)", False, ["OF204"]),
        ("make_noise(2, 6)", True, ["OF204"]),
    ],
)
def test_deleted_claim_is_a_rename_only_if_its_code_or_trials_remain(
    repo, returns, is_rerun, expected
):
    repo.write_tests(
        "@claim\ndef test_old(strategy_trials): strategy_trials.record(make_noise(1, 6))"
    )
    repo.run()
    create_branch(repo)
    repo.write_tests(f"@claim\ndef test_new(strategy_trials): strategy_trials.record({returns})")
    if is_rerun:
        repo.run()
    assert list_findings(repo) == expected
