"""A partial run cannot pass while a search in the same family is absent from the ledger."""

import pytest

CLAIM_TEMPLATE = "@claim{}\ndef test_best(strategy_trials): strategy_trials.record(make_trial(7))\n"
SWEEP_TEMPLATE = """
@pytest.mark.parametrize("i", range(20))
def test_sweep(strategy_trials, i): strategy_trials.record(make_trial(i){})
"""
FIXTURE_TEMPLATE = """
@pytest.fixture(scope="session")
def grid(strategy_trials_factory):
    strategy_trials_factory({}).record_many({{i: make_noise(i) for i in range(20)}})
"""
CARRY_ARGS = "(family='carry')"


def run_subset(repo, selection, marker, other_source):
    if selection == "file":
        repo.write_tests(CLAIM_TEMPLATE.format(marker))
        repo.write_tests(other_source, "test_other.py")
        return repo.run("test_it.py")
    repo.write_tests(CLAIM_TEMPLATE.format(marker) + other_source)
    return repo.run("-k", "best")


@pytest.mark.parametrize("selection", ["keyword", "file"])
@pytest.mark.parametrize(
    ("marker", "other_source", "blocks"),
    [
        ("", SWEEP_TEMPLATE.format(""), True),
        (CARRY_ARGS, SWEEP_TEMPLATE.format(", family='carry'"), True),
        (CARRY_ARGS, SWEEP_TEMPLATE.format(", family='CARRY'.lower()"), True),
        (CARRY_ARGS, FIXTURE_TEMPLATE.format("'carry'") + "def test_sweep(grid): pass", True),
        (CARRY_ARGS, SWEEP_TEMPLATE.format(""), False),
        ("", "NAME = 'carry'" + SWEEP_TEMPLATE.format(", family=NAME"), False),
        ("", f"@claim{CARRY_ARGS}" + SWEEP_TEMPLATE.format(""), False),
        ("", "@pytest.mark.overfit_smoke" + SWEEP_TEMPLATE.format(""), False),
        ("", "def sweep(strategy_trials): pass\ndef test_sweep(): pass", False),
    ],
    ids=[
        "default",
        "named",
        "computed",
        "fixture",
        "default-elsewhere",
        "constant",
        "marker",
        "smoke",
        "unit",
    ],
)
def test_only_a_test_that_may_join_the_family_blocks(repo, selection, marker, other_source, blocks):
    result = run_subset(repo, selection, marker, other_source)
    assert (result.ret, "has never seen them (test_" in result.text) == (int(blocks), blocks)


@pytest.mark.parametrize("selection", ["keyword", "file"])
def test_subset_passes_after_one_full_run(repo, selection):
    other_source = "def test_other(strategy_trials): strategy_trials.record(make_trial(7) * 2)"
    assert [run_subset(repo, selection, "", other_source).ret, repo.run().ret] == [1, 0]
    assert run_subset(repo, selection, "", other_source).ret == 0


def test_sweep_added_to_a_collected_file_is_detected(repo):
    run_subset(repo, "file", "", "def test_unit(): pass")
    repo.run()
    assert run_subset(repo, "file", "", SWEEP_TEMPLATE.format("")).ret == 1


def test_another_teams_sweep_does_not_block(repo):
    repo.write_policy("teams: {macro: {paths: [test_other.py]}}")
    assert run_subset(repo, "file", "", SWEEP_TEMPLATE.format("")).ret == 0


def test_a_test_that_only_reads_a_fixture_which_ran_does_not_block(repo):
    repo.write_tests(
        FIXTURE_TEMPLATE.format("")
        + "def test_plot(grid): pass\n@claim\n"
        + "def test_best(grid, strategy_trials): strategy_trials.record(make_noise(99, 6))"
    )
    assert repo.run("-k", "best").ret == 0
