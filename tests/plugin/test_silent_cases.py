"""A test case that ran without recording counts as an attempt."""

import pytest

RECORD_LINE = "    strategy_trials.record(make_trial(i))"


def get_status_and_count(result):
    return result.claim["status"], result.claim["n_trials"]


@pytest.mark.parametrize(
    ("stop", "args"),
    [
        ("pytest.skip()", []),
        ("pytest.xfail()", []),
        ("assert False", ["--reruns", "1"]),
        ("return", []),
    ],
)
def test_cases_that_exit_before_recording_are_counted(repo, stop, args):
    repo.write_sweep(RECORD_LINE, f"    if i != 7: {stop}\n{RECORD_LINE}")
    assert get_status_and_count(repo.run(*args)) == ("blocked", 20)


def test_attempt_counts_once_and_is_replaced_by_its_trial(repo, monkeypatch):
    repo.write_sweep(
        RECORD_LINE, f"    if i != 7 and 'ALL' not in os.environ: pytest.skip()\n{RECORD_LINE}"
    )
    first = repo.run()
    files = repo.list_ledger_files()
    assert "test_sweep[0]" in repo.run("--overfit-report").text
    assert (first.claim["n_trials"], repo.list_ledger_files()) == (20, files)
    monkeypatch.setenv("ALL", "1")
    assert repo.run().claim["n_trials"] == 20
    monkeypatch.delenv("ALL")
    assert repo.run().claim["n_trials"] == 20


SOURCES = {
    "in another family": """
        @claim
        @pytest.mark.parametrize("i", range(20))
        def test_it(strategy_trials, i):
            if i == 7: strategy_trials.record(make_trial(i), family="carry")
        """,
    "through a shared recorder": """
        @pytest.fixture(scope="module")
        def trials(strategy_trials_factory): return strategy_trials_factory()
        @claim
        @pytest.mark.parametrize("i", range(20))
        def test_it(trials, i):
            if i == 7: trials.record(make_trial(i))
        """,
    "in a fixture": """
        @pytest.fixture(params=range(20))
        def result(request): return make_trial(7) if request.param == 7 else pytest.skip()
        @claim
        def test_it(result, strategy_trials): strategy_trials.record(result)
        """,
    "in a wider fixture": """
        @pytest.fixture(scope="module", params=range(20))
        def result(request, strategy_trials_factory):
            if request.param != 7: pytest.skip()
            strategy_trials_factory().record(make_trial(7))
        @claim
        def test_it(result): pass
        """,
}


@pytest.mark.parametrize("scenario", SOURCES)
def test_unrecorded_cases_count_across_families_and_fixtures(repo, scenario):
    repo.write_tests(SOURCES[scenario])
    assert get_status_and_count(repo.run()) == ("blocked", 20)


def test_skipped_and_unrelated_tests_are_not_attempts(repo):
    repo.write_tests("""
        import unittest
        @pytest.fixture(autouse=True)
        def always(strategy_trials): pass
        @claim
        @pytest.mark.parametrize("i", [7, pytest.param(1, marks=pytest.mark.skip)])
        def test_it(strategy_trials, i): strategy_trials.record(make_trial(i))
        def test_ordinary(): pass
        def test_optional(strategy_trials): pytest.importorskip("absent")
        @pytest.fixture
        def data(): pytest.skip()
        def test_without_data(strategy_trials, data): pass
        class TestOld(unittest.TestCase):
            @unittest.skip("")
            def test_off(self): pass
        """)
    assert get_status_and_count(repo.run()) == ("passed", 1)


def test_retire_unrecorded_removes_attempts(repo):
    repo.write_sweep(RECORD_LINE, f"    if i != 7: pytest.skip()\n{RECORD_LINE}")
    assert "retire --unrecorded" in repo.run("--overfit-report").text
    repo.write_sweep("range(20)", "[7]")
    repo.run_cli("ledger", "retire", "--unrecorded", "--reason=never tried")
    assert get_status_and_count(repo.run()) == ("passed", 1)


def test_a_smoke_test_stores_nothing_and_cannot_claim(repo):
    source = """
        @pytest.fixture(scope="module")
        def toy(strategy_trials_factory): strategy_trials_factory().record(make_noise(3))
        @pytest.mark.overfit_smoke
        def test_smoke(strategy_trials, toy):
            strategy_trials.record(make_noise(1))
            with pytest.raises(ValueError): strategy_trials.record("text")
        @claim
        def test_it(strategy_trials): strategy_trials.record(make_trial(7))
        """
    repo.write_tests(source)
    assert [get_status_and_count(repo.run(*args)) for args in (["-k", "not smoke"], [])] == [
        ("passed", 1)
    ] * 2
    repo.write_tests(source + "\n        def test_real_use(toy): pass")
    assert repo.run().claim["n_trials"] == 2
    repo.write_sweep("@claim", "@claim\n@pytest.mark.overfit_smoke")
    assert repo.run().ret == 4


SUBTEST_SWEEP = """
@claim
def test_it(strategy_trials, subtests):
    for i in np.arange(20):
        with subtests.test("lookback", i=i):
            if i != 7 and "ALL" not in os.environ: {stop}
            strategy_trials.record(make_trial(i), params=dict(i=i))
    with subtests.test("a check"): pass
"""


@pytest.mark.parametrize("stop", ["pytest.skip()", "pytest.xfail()", "assert False", "continue"])
def test_subtests_that_exit_before_recording_count_until_they_record(repo, monkeypatch, stop):
    repo.write_tests(SUBTEST_SWEEP.format(stop=stop))
    assert [get_status_and_count(repo.run()) for _ in range(2)] == [("blocked", 20)] * 2
    monkeypatch.setenv("ALL", "1")
    assert get_status_and_count(repo.run()) == ("blocked", 20)


@pytest.mark.slow
def test_identical_subtests_count_separately_under_xdist(repo):
    source = SUBTEST_SWEEP.format(stop="pytest.skip()").replace('"lookback", i=i', "")
    repo.write_tests(source.replace('with subtests.test("a check"): pass', ""))
    assert get_status_and_count(repo.run("-n", "1")) == ("blocked", 20)


@pytest.mark.parametrize(("stop", "expected"), [("open('config')", 1), ("assert False", 21)])
@pytest.mark.parametrize(
    "fixed",
    [
        "@claim\ndef test_sweep(strategy_trials): strategy_trials.record(make_trial(7))",
        "@pytest.fixture(scope='module')\n"
        "def sweep(strategy_trials_factory): strategy_trials_factory().record(make_trial(7))\n"
        "@claim\ndef test_sweep(sweep): pass",
    ],
)
def test_crashed_cases_stop_counting_once_their_function_records(repo, stop, fixed, expected):
    repo.write_sweep(RECORD_LINE, f"    {stop}")
    repo.run()
    repo.write_tests(fixed)
    assert repo.run().claim["n_trials"] == expected


def test_losers_that_raise_count_after_they_are_deleted(repo):
    source = repo.write_sweep(RECORD_LINE, f"    if i != 7: raise ValueError\n{RECORD_LINE}")
    repo.run()
    source.write_text(source.read_text().replace("range(20)", "[7]"))
    assert repo.run().claim["n_trials"] == 20


def test_winner_does_not_resolve_subtests_with_its_keywords(repo):
    source = SUBTEST_SWEEP.format(stop="pytest.skip()").replace("i=i", "i=i // 10")
    repo.write_tests(source)
    assert repo.run().claim["n_trials"] == 20
