"""A format 2 ledger that version 0.2.0 wrote, with approvals, retirements and replays."""

import shutil
from pathlib import Path

import pytest

GOLDEN = Path(__file__).parents[1] / "golden" / "format_2"


@pytest.fixture
def project(repo):
    shutil.copytree(GOLDEN / "ledger", repo.path / ".overfit")
    shutil.copy(GOLDEN / "overfit.yaml", repo.path)
    shutil.copy(GOLDEN / "test_strategies.py.txt", repo.path / "test_strategies.py")
    return repo


@pytest.mark.parametrize("is_compacted", [False, True])
def test_check_gives_the_expected_report(project, assert_matches_golden, is_compacted):
    if is_compacted:
        assert project.run_cli("ledger", "compact").ret == 0
    assert_matches_golden(project.run_cli("check").report, "format_2/report.json")


def test_rerun_gives_the_expected_report_and_adds_no_trial(project, assert_matches_golden):
    # This run stores the results of today's replays.
    assert_matches_golden(project.run().report, "format_2/rerun_report.json")
    expected = (GOLDEN / "ledger_show.txt").read_text().splitlines()
    assert project.run_cli("ledger", "show").outlines == expected
    files = project.list_ledger_files()
    project.run()
    assert project.list_ledger_files() == files


@pytest.mark.parametrize("command", ["list", "show"])
def test_ledger_commands_print_the_released_output(project, command):
    expected = (GOLDEN / f"ledger_{command}.txt").read_text().splitlines()
    assert project.run_cli("ledger", command).outlines == expected
