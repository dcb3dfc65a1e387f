"""The commands of docs/ci.md and of its workflows, run as they are written."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

DOCS = Path(__file__).parents[2] / "docs"
ONE_JOB, SHARDS = re.findall(r"```sh\n(.*?)```", (DOCS / "ci.md").read_text("utf-8"), re.DOTALL)
GITHUB, GITLAB = (
    yaml.safe_load((DOCS / "workflows" / name).read_text()) for name in ("github.yml", "gitlab.yml")
)
TEAMS = ("equities", "macro")


@pytest.fixture
def pull_request(repo, tmp_path, monkeypatch):
    repo.run_cli("init")
    for seed, team in enumerate(TEAMS):
        source = (
            f"@claim\ndef test_it(strategy_trials): strategy_trials.record(make_noise({seed}, 6))"
        )
        repo.write_tests(source, f"tests/{team}/test_{team}.py")
    repo.commit()
    repo.run_git("update-ref", "refs/remotes/origin/main", "HEAD")
    repo.summary = tmp_path / "step_summary"
    repo.summary.touch()  # As GitHub does.
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(repo.summary))
    monkeypatch.setenv("GITHUB_BASE_REF", "main")
    monkeypatch.setenv("CI_MERGE_REQUEST_DIFF_BASE_SHA", repo.run_git("rev-parse", "HEAD"))
    return repo


def run(repo, lines):
    for line in lines:
        program, *tokens = shlex.split(
            os.path.expandvars(line.replace(":-HEAD", "")), comments=True
        )
        tokens = [w for word in tokens for w in (repo.path.glob(word) if "*" in word else [word])]
        if program == "pytest":
            assert repo.pytester.runpytest_inprocess(*tokens).ret == 0, line
        elif program == "pytest-overfit":
            assert repo.run_cli(*tokens).ret == 0, line
        else:
            assert program in ("pip", "test")


def record_shards(repo, lines, placeholder, target="shards/{}"):
    for team in TEAMS:
        run(repo, [line.replace(placeholder, team) for line in lines])
        shutil.copytree(repo.path / ".overfit", repo.path / target.format(team), dirs_exist_ok=True)
        repo.run_git("clean", "-fd", ".overfit")
        shutil.rmtree(repo.path / ".git" / "pytest-overfit")  # Each job has its own clone.


def test_one_job(pull_request):
    run(pull_request, ONE_JOB.splitlines())
    assert "test_macro" in pull_request.summary.read_text("utf-8")


def test_shards(pull_request):
    record, *gate = SHARDS.splitlines()
    record_shards(pull_request, [record], "equities")
    run(pull_request, gate)


def test_the_github_workflow(pull_request):
    record, gate = (GITHUB["jobs"][name]["steps"] for name in ("record", "gate"))
    checkouts = [step for step in record + gate if "actions/checkout" in step.get("uses", "")]
    assert [step["with"]["lfs"] for step in checkouts] == [True, True]
    record_shards(
        pull_request, [s["run"] for s in record if "run" in s], "${{ matrix.team }}", "shards"
    )
    (download,) = (step for step in gate if "download-artifact" in step.get("uses", ""))
    # Otherwise a single artifact is extracted into `path`, and several into its subdirectories.
    assert download["with"]["merge-multiple"]
    run(pull_request, [step["run"] for step in gate if "run" in step])
    assert "test_macro" in pull_request.summary.read_text("utf-8")


def test_the_gitlab_workflow(pull_request):
    record_shards(pull_request, GITLAB["record"]["script"], "$TEAM")
    for shard in pull_request.path.glob("shards/*"):
        shutil.copytree(shard, pull_request.path / ".overfit", dirs_exist_ok=True)
    run(pull_request, GITLAB["gate"]["script"])
