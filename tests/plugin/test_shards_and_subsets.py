"""Shards and partial runs must not undercount the trials of a search."""

import pytest

CLAIM_SOURCE = (
    "@claim\ndef test_real(strategy_trials): strategy_trials.record(make_noise(7, 2.3))\n"
)
NULL_TRIALS = "{i: make_noise(i + 10) for i in range(30)}"
ZERO_INTERVAL_CONFTEST = "import pytest_overfit.plugin.run as run\nrun.CHECKPOINT_SECONDS = 0"


def run_shard(repo, *args):
    return repo.run("--overfit-mode=record", *args)


def test_same_named_fixture_in_another_module_is_not_claimed(repo):
    for directory, t in (("a", 6), ("b", -1)):
        source = f"""
            @pytest.fixture(scope="session")
            def sweep(strategy_trials_factory):
                strategy_trials_factory().record(make_noise({t + 1}, {t}))
            @claim
            def test_it(sweep): pass
            """
        repo.write_tests(source, f"{directory}/test_{directory}.py")
    assert [claim["passed"] for claim in repo.run().report["claims"]] == [True, False]


def test_a_fixture_fetched_by_name_counts(repo):
    repo.write_tests(f"""
        @pytest.fixture(scope="module")
        def sweep(strategy_trials_factory): strategy_trials_factory().record_many({NULL_TRIALS})
        def test_first(sweep): pass
        @claim(family="carry")
        def test_it(strategy_trials, request):
            request.getfixturevalue("sweep")
            strategy_trials.record(make_noise(7, 2.3))
        """)
    assert repo.run().claim["n_trials"] == 31


def test_external_trials_count_but_do_not_satisfy_required_ledger(repo):
    repo.write("conftest.py", ZERO_INTERVAL_CONFTEST)
    repo.write_policy("ledger: required")
    recorder_test = f"def test_later(): Ledger().recorder().record_many({NULL_TRIALS})"
    repo.write_tests(f"from pytest_overfit import Ledger\n{CLAIM_SOURCE}{recorder_test}")
    result = repo.run(isolated=True)
    assert (result.claim["n_trials"], "requires one" in result.text) == (31, True)


@pytest.mark.parametrize(
    "intermediate_args", [[], ["-x"], ["--overfit-mode=warn"], ["--overfit-mode=record"]]
)
def test_last_failed_runs_a_blocked_claim_again(repo, intermediate_args):
    repo.write_sweep()
    repo.write("test_other.py", "def test_other(): assert False")
    repo.run()
    repo.run(*intermediate_args)
    repo.write("test_other.py", "def test_other(): pass")
    assert repo.run("--lf").claim["status"] == "blocked"


def test_last_failed_deselects_a_passed_claim(repo):
    repo.write_tests(CLAIM_SOURCE)
    repo.write("test_other.py", "def test_other(): assert False")
    repo.run()
    repo.run("-x")
    repo.run("--lf").assert_outcomes(failed=1)


def test_ledger_in_a_subdirectory_is_not_ignored(repo, monkeypatch):
    (repo.path / "pytest.ini").unlink()
    monkeypatch.chdir(repo.write_sweep(name="tests/test_it.py").parent)
    repo.commit()
    assert repo.run().claim["status"] == "blocked"
    repo.write_sweep("range(20)", "[7]", name="tests/test_it.py")
    monkeypatch.chdir(repo.path)
    result = repo.run()
    assert (result.ret, ".overfit would be ignored" in result.text) == (4, True)
    (repo.path / "tests/.overfit").rename(repo.path / ".overfit")
    assert repo.run().claim["n_trials"] == 20


def test_deselecting_the_selected_trial_does_not_select_another(repo):
    repo.write_tests("""
        @claim
        @pytest.mark.parametrize("t", [0, 6])
        def test_it(strategy_trials, t): strategy_trials.record(make_noise(t, t), selected=not t)
        """)
    assert [repo.run().ret, repo.run("-k", "6").ret] == [1, 1]


def test_a_subset_does_not_merge_families(repo):
    repo.write_sweep(
        "make_trial(i))", "make_trial(i), family='own' if i == 7 else 'rest', selected=i == 7)"
    )
    assert [repo.run(*args).claim["n_trials"] for args in ([], ["test_it.py::test_sweep[7]"])] == [
        1,
        1,
    ]


def test_deselected_unittest_methods_are_detected(repo):
    repo.write_tests("""
        import unittest
        @claim
        class TestIt(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def recorder(self, strategy_trials): self.trials = strategy_trials
            def test_win(self): self.trials.record(make_trial(7))
            def test_rest(self): self.trials.record(make_trial(1))
        """)
    assert "incomplete" in repo.run("-k", "win").text


def test_a_nested_ini_file_cannot_drop_the_policy(repo):
    repo.write_policy("version: 1")
    repo.write("pkg/pytest.ini", "[pytest]")
    repo.write_tests(CLAIM_SOURCE, "pkg/test_it.py")
    repo.commit()
    assert "overfit.yaml would be ignored" in repo.run("pkg").text


def test_check_rejects_folds_split_across_shards(repo):
    repo.write_tests("""
        @claim
        @pytest.mark.parametrize("fold", [0, 1])
        def test_it(strategy_trials, fold):
            strategy_trials.record(make_noise(fold, 4 - 8 * fold), segment="fold")
        """)
    for fold in "01":
        run_shard(repo, "-k", fold)
    result = repo.run_cli("check")
    assert (result.ret, "one shard" in result.text) == (1, True)


def test_a_fixtures_trials_from_every_shard_are_claimed(repo):
    repo.write_tests("""
        @pytest.fixture(scope="module")
        def trials(strategy_trials_factory): return strategy_trials_factory()
        @claim
        @pytest.mark.parametrize("t", [0, 6])
        def test_it(trials, t): trials.record(make_noise(t, t), selected=not t)
        """)
    for t in "06":
        run_shard(repo, "-k", t)
    assert repo.run_cli("check").claim["sharpe"] == pytest.approx(0)


def test_check_reports_files_that_no_run_collected(repo):
    repo.write_tests(CLAIM_SOURCE)
    repo.write("conftest.py", "import pytest\n@pytest.fixture\ndef log(strategy_trials): pass")
    run_shard(repo)
    repo.write("test_new.py", "def test_new(log): pass")
    assert "no run collected test_new.py" in repo.run_cli("check").text
    repo.write("test_new.py", "import pytest\npytest.importorskip('absent')\ndef test_new(): pass")
    run_shard(repo, "test_new.py")
    assert repo.run_cli("check").ret == 0


def test_check_rejects_a_test_that_failed_after_recording(repo):
    repo.write_tests(CLAIM_SOURCE.rstrip() + "; raise KeyError")
    run_shard(repo)
    assert repo.run_cli("check").ret == 1


def test_the_gate_works_where_numpy_raises_on_underflow(repo):
    repo.write_tests("""
        from scipy.signal import lfilter
        from pytest_overfit import evaluate, k_eff
        np.seterr(all="raise")

        @claim
        def test_it(strategy_trials):
            columns = [lfilter([1], [1, -0.8], make_noise(i, 6, 2500)) for i in range(5)]
            table = np.column_stack(columns)
            assert evaluate(table).k_eff == pytest.approx(k_eff(np.corrcoef(table.T)), rel=0.02)
            strategy_trials.record_many(table)
        """)
    repo.write_policy("lint: {too-good-to-be-true: warning}")
    assert repo.run("--overfit-report", isolated=True).ret == 0


def test_the_gate_works_without_a_terminal(repo):
    repo.write_tests(CLAIM_SOURCE)
    assert repo.run("-p", "no:terminal", isolated=True).ret == 0


def test_a_report_path_that_moves_the_rootdir_cannot_drop_the_ledger(repo, tmp_path):
    repo.write_tests(CLAIM_SOURCE)
    report = ["--overfit-markdown", str(tmp_path / "report.md")]
    assert repo.run(*report).ret == 0
    assert ".overfit would be ignored" in repo.run(*report).text
