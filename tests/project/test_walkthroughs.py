"""The pages that a reader follows, step by step."""

import re
import shlex
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_walkthrough(repo, page):
    """Saves each named Python block, runs each command, and returns their exit codes.

    A line under a command must be part of what it prints.
    """
    codes = []
    for kind, block in re.findall(r"```(python|console)\n(.*?)```", page.read_text(), re.DOTALL):
        if kind == "python":
            repo.write(block.splitlines()[0].removeprefix("# "), block)
            continue
        for step in block.split("$ ")[1:]:
            command, *expected_text = step.splitlines()
            program, *tokens = shlex.split(command)
            if program == "git":
                repo.run_git(*tokens)
            elif program == "rm":
                (repo.path / tokens[0]).unlink()
            else:
                result = {"pytest": repo.run, "pytest-overfit": repo.run_cli}[program](*tokens)
                assert [line for line in expected_text if line not in result.text] == [], (
                    result.text
                )
                codes.append((int(result.ret), result.claim))
    return codes


def test_the_tutorial(repo):
    (repo.path / "pytest.ini").unlink()
    codes, claims = zip(*run_walkthrough(repo, ROOT / "docs/tutorial.md"), strict=True)
    assert codes == (0, 1, 1, 0, 1, 0, 0, 0, 0, 0)
    sweep, blend, real = (claims[step] for step in (1, 2, 6))
    assert (blend["sharpe"] > sweep["sharpe"], blend["blend"]["n_ingredients"]) == (True, 3)
    assert (real["n_trials"], real["forecast_sharpe"] < real["sharpe"]) == (53, True)


def test_research_loop_reads_documented_fields_and_counts_discarded_edits(repo):
    source = """
        @pytest.mark.assert_not_overfit
        def test_it(strategy_trials):
            strategy_trials.record(np.random.default_rng({}).normal(0, 0.01, 500))
    """
    repo.commit()
    for seed in range(3):
        repo.write_tests(source.format(10**seed))
        report = repo.run("-q").report
        repo.run_git("clean", "-fd")
    (claim,) = report["claims"]
    assert claim["n_trials"] == 3
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/loops.md").read_text(), re.M)
    names = {name for cell in cells for name in re.findall(r"\w+", cell)}
    assert names - {*report, *claim, *claim["outlook"]} == {"leak"}  # Null without a replay.


def test_firm_example_claim_lifecycle(repo):
    import arch.data.frenchdata  # noqa: F401  An in-process run would import it, and then forget it.

    ignored = shutil.ignore_patterns(".*", "__pycache__")
    shutil.copytree(ROOT / "examples/firm", repo.path, dirs_exist_ok=True, ignore=ignored)
    steps = run_walkthrough(repo, repo.path / "README.md")
    assert [code for code, _ in steps] == [1, 0, 0, 0, 1, *[0] * 8]
    statuses = [claim["status"] for _, claim in steps if claim]
    assert statuses == ["blocked", "passed", "passed", "blocked", "withdrawn", "passed", "passed"]
