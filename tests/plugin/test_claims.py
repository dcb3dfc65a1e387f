"""How claims are defined, and how pytest reports their verdicts."""

from xml.etree import ElementTree

import pytest

SIGNIFICANT_TEST = """
@claim
def test_real(strategy_trials):
    strategy_trials.record(make_noise(99, 5))
"""


def index_claims(result):
    return {
        claim["id"].partition("::")[2] or claim["id"]: claim for claim in result.report["claims"]
    }


@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
def test_blocked_claim_is_reported_as_a_test_failure(repo, workers):
    repo.write_sweep()
    result = repo.run("--junitxml=junit.xml", *workers)
    assert result.ret == 1
    result.assert_outcomes(passed=20, failed=1)
    result.stdout.fnmatch_lines(["FAILED overfit::test_it.py::test_sweep - FWER 0.* > 0.05"])
    for expected in (
        "i=7 has Sharpe 1.63, the best of 20 trials",
        "The expected max Sharpe without skill is",
        "To pass it needs Sharpe",
        "max_fwer from the built-in defaults",
    ):
        assert expected in result.text
    (case,) = ElementTree.parse(repo.path / "junit.xml").findall(".//testcase[failure]")
    assert case.find("properties/property[@name='n_trials']").get("value") == "20"


def test_xdist_does_not_change_the_verdict(repo):
    repo.write_sweep()
    assert repo.run("--overfit-no-ledger").claim == repo.run("--overfit-no-ledger", "-n", "2").claim


def test_significant_strategy_passes_and_unmarked_trials_count(repo):
    repo.write_sweep("@claim", SIGNIFICANT_TEST)
    result = repo.run()
    result.assert_outcomes(passed=22)
    assert (result.claim["n_trials"], result.claim["passed"], result.report["schema"]) == (
        21,
        True,
        1,
    )


def test_a_marker_gates_without_any_option(repo):
    repo.write_sweep()
    assert repo.pytester.runpytest().ret == 1


def test_each_marker_occurrence_is_one_claim(repo):
    repo.write_tests("""
        pytestmark = claim

        @claim
        class TestClass:
            def test_a(self, strategy_trials): strategy_trials.record(make_noise(1, 1))
            def test_b(self, strategy_trials): strategy_trials.record(make_noise(2, 5))

        @pytest.mark.parametrize("j", [0, 1])
        @pytest.mark.parametrize("t", [pytest.param(0.5, marks=claim), 3,
                                       pytest.param(6, marks=claim)])
        def test_param(strategy_trials, t, j):
            strategy_trials.record(make_noise(10 + j, t - j))
        """)
    claims = index_claims(repo.run())
    assert {name: (claim["passed"], claim["n_trials"]) for name, claim in claims.items()} == {
        "test_it.py": (True, 8),
        "TestClass": (True, 8),
        "test_param[0.5-0]": (False, 8),
        "test_param[6-0]": (True, 8),
    }


def test_selected_and_family_determine_the_evaluated_trials(repo):
    repo.write_tests("""
        @claim
        def test_selected(strategy_trials):
            table = {"best": make_noise(1, 6), "meant": make_noise(2, 1)}
            strategy_trials.record_many(table, selected="meant")

        @claim(family="two")
        def test_two(strategy_trials):
            for seed in (3, 4):
                strategy_trials.record(make_noise(seed, 6), selected=True)

        @claim
        def test_scattered(strategy_trials):
            for i in range(20):
                strategy_trials.record(make_trial(i), family=f"own {i}")

        @claim
        def test_holdout(strategy_trials):
            search = {i: make_trial(i + 20) for i in range(20)}
            strategy_trials.record_many(search, family="search", adaptive=True)
            strategy_trials.record(make_noise(50, 2.3), family="holdout", selected=True)
        """)
    claims = index_claims(repo.run())
    assert (claims["test_selected"]["trial"], claims["test_selected"]["passed"]) == ("meant", False)
    assert "2 trials have selected=True" in claims["test_two"]["checks"][0]["detail"]
    assert (claims["test_scattered"]["n_trials"], claims["test_scattered"]["passed"]) == (20, False)
    assert (claims["test_holdout"]["n_trials"], claims["test_holdout"]["passed"]) == (1, True)


@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
def test_module_fixture_trials_are_claimed_by_dependent_tests(repo, workers):
    repo.write_tests("""
        @pytest.fixture(scope="module")
        def sweep(strategy_trials_factory):
            table = np.column_stack([make_trial(i) for i in range(20)])
            strategy_trials_factory().record_many(table)

        @pytest.fixture
        def indirect(sweep): pass

        @claim(family="carry")
        @pytest.mark.parametrize("again", range(4))
        def test_depends(indirect, again): pass

        @claim(family="other")
        def test_does_not(): pass
        """)
    claims = index_claims(repo.run(*workers))
    assert (claims["test_depends"]["n_trials"], claims["test_depends"]["family"]) == (20, "carry")
    assert "recorded no returns" in claims["test_does_not"]["checks"][0]["detail"]


WALK_FORWARD_TEST = """
@claim
@pytest.mark.parametrize("fold", range(4))
@pytest.mark.parametrize("i", range(3))
def test_walk(strategy_trials, i, fold):
    strategy_trials.record({series}[125 * fold : 125 * fold + {length}], segment="fold")
"""


@pytest.mark.parametrize("series", ["make_noise(i, 2 * i)", "add_dates(make_noise(i, 2 * i))"])
def test_walk_forward_segments_form_one_trial(repo, series):
    repo.write_tests(WALK_FORWARD_TEST.format(series=series, length=125))
    claim = repo.run().claim
    assert (claim["n_trials"], claim["n_observations"], claim["params"]) == (3, 500, {"i": 2})
    assert repo.run("-k", "2-0 or 2-1 or 2-2 or 2-3").ret == 0
    assert "has 4 walk-forward pieces" in repo.run("-k", "2-1").text


def test_walk_forward_segments_must_not_overlap(repo):
    repo.write_tests(WALK_FORWARD_TEST.format(series="add_dates(make_noise(i, 6))", length=126))
    result = repo.run()
    assert result.ret == 1
    assert "overlap on 2015-06-25" in result.text


def test_data_is_copied_and_errors_point_at_the_record_line(repo):
    repo.write_tests("""
        @claim
        def test_reuse(strategy_trials):
            buffer = make_noise(1, 5)
            strategy_trials.record(buffer)
            buffer[:] = 0

        def test_bad(strategy_trials):
            strategy_trials.record([0.1, np.inf], name="broken")
        """)
    result = repo.run()
    assert (result.claim["passed"], result.claim["n_trials"]) == (True, 2)
    result.stdout.fnmatch_lines([">*record(*np.inf*", "E*trial 'broken' at position 1*"])


def test_recording_succeeds_in_threads_and_raises_in_child_processes(repo):
    repo.write_tests("""
        import pickle
        from concurrent.futures import ThreadPoolExecutor
        from pytest_overfit import OverfitError

        @claim
        def test_parallel(strategy_trials):
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(strategy_trials.record, [make_noise(i, 6) for i in range(64)]))
            with pytest.raises(OverfitError, match="Ledger"):
                pickle.dumps(strategy_trials)
            if os.fork() == 0:
                try:
                    strategy_trials.record(make_noise(100))
                except OverfitError:
                    os._exit(3)
                os._exit(0)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
        """)
    result = repo.run(isolated=True)
    assert (result.ret, result.claim["n_trials"]) == (0, 64)


@pytest.mark.parametrize(
    ("settings", "failed_check"),
    [
        ("min_dsr: 0.9999999", "min_dsr"),
        ("max_k_eff: 3", "max_k_eff"),
        ("max_trials: 30, prior_trials: 10", "max_trials"),
        ("min_sharpe: 2, periods_per_year: 12", "min_sharpe"),
        ("min_observations: 501", "min_observations"),
        ("benchmark_sharpe: 2.2, min_dsr: null", "max_fwer"),
        ("risk_free_rate: 0.35, min_dsr: null, method: textbook", "max_fwer"),
    ],
)
def test_each_policy_setting_can_fail_its_check(repo, settings, failed_check):
    repo.write_sweep("@claim", SIGNIFICANT_TEST)
    repo.write_policy(f"defaults: {{{settings}}}")
    assert [c["name"] for c in repo.run().claim["checks"] if c["outcome"] == "failed"] == [
        failed_check
    ]


def test_max_pbo_fails_when_it_cannot_be_computed(repo):
    repo.write_policy("defaults: {max_pbo: 0.3}")
    repo.write_tests(SIGNIFICANT_TEST)
    assert "PBO is not computable" in repo.run().text
    repo.write_sweep("@claim", SIGNIFICANT_TEST)
    assert repo.run().ret == 0


def test_teams_have_their_own_families_and_thresholds(repo):
    repo.write_policy("teams:\n  a: {paths: [a]}\n  b: {paths: [b], max_fwer: 0.4}")
    repo.write_sweep(name="a/test_a.py")
    repo.write_sweep(name="b/test_b.py")
    claims = repo.run().report["claims"]
    assert [(c["team"], c["family"], c["n_trials"], c["passed"]) for c in claims] == [
        ("a", "a", 20, False),
        ("b", "b", 20, True),
    ]


@pytest.mark.parametrize(
    ("expires", "exit_code", "outcome"), [("2999-01-01", 0, "waived"), ("2001-01-01", 1, "failed")]
)
def test_waiver_applies_until_it_expires(repo, expires, exit_code, outcome):
    repo.write_sweep()
    repo.write_policy(
        f"""
        waivers:
          - {{claim: "test_it.py::test_sweep", check: max_fwer, reason: paper only,
             approved_by: risk, expires: {expires}}}
        """.replace("\n        ", "\n")
    )
    result = repo.run("--overfit-markdown=r.md", "--overfit-html=r.html", "--junitxml=r.xml")
    assert (result.ret, result.claim["checks"][0]["outcome"]) == (exit_code, outcome)
    for text in [
        result.text,
        *((repo.path / f"r.{kind}").read_text() for kind in ("md", "html", "xml")),
    ]:
        assert ("waived by risk" in text) == (exit_code == 0)
        assert ("waiver expired on 2001-01-01" in text) == (exit_code == 1)


def test_warn_mode_evaluates_claims_without_changing_exit_code(repo):
    repo.write_sweep()
    repo.write("pytest.ini", "[pytest]\noverfit_mode = warn\noverfit_ledger = elsewhere")
    result = repo.run()
    assert (result.ret, result.report["passed"]) == (0, False)
    assert "To pass it needs" in result.text
    assert (repo.path / "elsewhere/trials").is_dir()


def test_sweep_of_arrays_loads_no_slow_module_and_no_rewritten_one(repo):
    repo.write(
        "test_it.py",
        """
        import numpy as np, pytest
        @pytest.mark.assert_not_overfit
        @pytest.mark.parametrize("i", range(5))
        def test_it(strategy_trials, i):
            strategy_trials.record(np.random.default_rng(i).normal(0, 0.01, 500))
        """,
    )
    repo.write(
        "conftest.py",
        """
        import sys, pytest
        pytest.register_assert_rewrite("pytest_overfit.gate.checks")  # As for an installed wheel.
        def pytest_unconfigure():
            slow = ("pandas", "scipy.optimize", "pyarrow.compute", "tabulate")
            loader = sys.modules["pytest_overfit.gate.checks"].__loader__
            print(type(loader).__name__, [name for name in slow if name in sys.modules])
        """,
    )
    result = repo.pytester.runpytest_subprocess("-q")
    assert (result.ret, result.outlines[-1]) == (1, "SourceFileLoader []")
    assert repo.list_ledger_files("*.parquet")


def test_unused_plugin_prints_writes_and_imports_nothing(repo):
    repo.write("test_plain.py", "def test_plain(): pass")
    repo.write(
        "conftest.py",
        """
        import sys
        def pytest_unconfigure():
            print("loaded:", [n for n in ("numpy", "pydantic", "yaml") if n in sys.modules])
        """,
    )
    result = repo.pytester.runpytest_subprocess("-q")
    assert result.outlines[-1] == "loaded: []"
    assert "overfit" not in result.stdout.str()
    assert not (repo.path / ".overfit").exists()
