"""The package as it is installed, and the docs as they are pasted."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_overfit import stats
from pytest_overfit.lint.rules import pytest_overfit_rules

ROOT = Path(__file__).parents[2]
# pytester moves the home folder, and pip needs its settings and cache from the real one.
HOME = str(Path.home())
README = (ROOT / "README.md").read_text(encoding="utf-8")
FIRM_RULE = """
from pytest_overfit import Rule
def pytest_overfit_rules():
    return [Rule("X1", "firm-rule", lambda project: ["no owner"], "Name one.", scope="policy")]
"""


def test_the_readme_example_prints_what_the_readme_shows(repo):
    source, output = re.search(
        r"```python\n(.*?)```.*?```text\n(.*?)```", README, re.DOTALL
    ).groups()
    repo.write("test_demo.py", source)
    printed = repo.run("--overfit-report").outlines
    assert [line for line in output.splitlines() if line not in printed] == []


def test_the_docs_list_every_rule_and_function():
    rules, functions = (
        (ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("lint.md", "statistics.md")
    )
    assert all(f"| {r.code} | `{r.name}` | {r.severity} |" in rules for r in pytest_overfit_rules())
    assert all(f"`{name}(" in functions for name in stats.__all__)


def test_doc_links_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")]:
        for path, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8")
        ):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_github_workflow_passes_actionlint():
    process = subprocess.run(
        ["actionlint", ROOT / "docs/workflows/github.yml"], capture_output=True
    )
    assert (process.returncode, process.stdout) == (0, b"")


@pytest.mark.slow
def test_the_pre_commit_hook_installs_from_git_and_its_wheel_runs_the_gate(
    repo, tmp_path, monkeypatch
):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT / "pytest_overfit",
        source / "pytest_overfit",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for name in ("pyproject.toml", "README.md", "LICENSE", ".pre-commit-hooks.yaml"):
        shutil.copy(ROOT / name, source)
    for command in ("init", "add -A", "commit -m source"):
        repo.run_git("-C", source, *command.split())
    revision = repo.run_git("-C", source, "rev-parse", "HEAD")
    repo.write(
        ".pre-commit-config.yaml",
        f"repos: [{{repo: '{source}', rev: '{revision}', hooks: [{{id: pytest-overfit-lint}}]}}]",
    )
    repo.write_policy("lint: {firm-rule: error}")
    repo.write("conftest.py", FIRM_RULE)
    repo.write_sweep()
    repo.commit()
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HOME", HOME)
    hook = subprocess.run(
        [sys.executable, "-m", "pre_commit", "run", "--all-files"], capture_output=True, text=True
    )
    assert (hook.returncode, "X1 firm-rule" in hook.stdout) == (1, True), hook.stdout

    (python,) = (tmp_path / "home").glob("repo*/py_env-*/bin/python")
    repo.write_policy("version: 1")
    gate = repo.pytester.run(python, "-m", "pytest", "--overfit-report")
    gate.assert_outcomes(passed=20, failed=1)
    assert (
        "'html' extra"
        in repo.pytester.run(python, "-m", "pytest", "--overfit-html=r.html").stderr.str()
    )


def test_fresh_process_registers_every_documented_rule():
    script = (
        "import pytest_overfit.lint.rules as r; print(*(x.code for x in r.pytest_overfit_rules()))"
    )
    codes = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    documented = re.findall(r"^\| (OF\d+) ", (ROOT / "docs/lint.md").read_text("utf-8"), re.M)
    assert codes == sorted(documented)
