import socket
import subprocess
import sys

import pytest

RECORD_LINE = "    strategy_trials.record(make_trial(i))"
BEST_NODE_ID = "test_it.py::test_sweep[7]"


@pytest.mark.parametrize(
    "selection",
    [
        ["-k", "7 and not 17"],
        [BEST_NODE_ID],
        [BEST_NODE_ID, "-n", "2"],
        ["-k", "7", "-n", "2"],
        ["--deselect", "test_it.py::test_sweep[0]"],
    ],
)
@pytest.mark.slow
def test_subset_with_unrecorded_tests_is_incomplete(repo, selection):
    repo.write_sweep()
    result = repo.run(*selection)
    assert result.ret == 1
    assert "incomplete" in result.text


def test_module_claim_includes_uncollected_classes(repo):
    repo.write_tests("""
        pytestmark = claim
        class TestBest:
            def test_it(self, strategy_trials): strategy_trials.record(make_trial(7))
        class TestOthers:
            def test_it(self, strategy_trials): strategy_trials.record(make_trial(1))
        """)
    assert "TestOthers::test_it" in repo.run("test_it.py::TestBest").text


@pytest.mark.parametrize("ledger", [[], ["--overfit-no-ledger"]])
def test_last_failed_subset_does_not_pass_the_claim(repo, monkeypatch, ledger):
    repo.write_sweep(RECORD_LINE, RECORD_LINE + "\n    assert i != 7 or 'FIXED' in os.environ")
    repo.run(*ledger).assert_outcomes(passed=19, failed=2)
    monkeypatch.setenv("FIXED", "1")
    repo.run("--lf", *ledger).assert_outcomes(passed=1, failed=1)


def test_no_matching_test_keeps_exit_code_5(repo):
    repo.write_sweep()
    assert repo.run("-k", "nothing", "--overfit-report").ret == 5


@pytest.mark.parametrize("workers", [[], ["-n", "1"]])
def test_pytest_exit_with_code_0_fails_the_run(repo, workers):
    repo.write_sweep(
        RECORD_LINE, RECORD_LINE + "\n    if i == 9: pytest.exit('done', returncode=0)"
    )
    result = repo.run(*workers)
    assert result.ret != 0
    assert not result.report["passed"]


@pytest.mark.parametrize(
    ("stop", "args"), [("assert i < 9", ["-x"]), ("if i == 9: raise KeyboardInterrupt", [])]
)
def test_interrupted_run_saves_trials_without_evaluating(repo, stop, args):
    repo.write_sweep(RECORD_LINE, f"{RECORD_LINE}\n    {stop}")
    result = repo.run(*args, isolated=True)
    assert "not judged" in result.text
    assert (result.ret in (1, 2), result.report["passed"]) == (True, False)
    assert "10 trials" in repo.run_cli("ledger", "verify").text


@pytest.mark.slow
def test_worker_crash_preserves_finished_trials(repo):
    crash = "    if i == 15 and not os.path.exists('crashed'): open('crashed', 'w'); os._exit(1)\n"
    repo.write_sweep(RECORD_LINE, crash + RECORD_LINE)
    result = repo.run("-n", "2", "--reruns", "1")
    assert (result.ret, result.claim["n_trials"]) == (1, 20)


@pytest.mark.slow
def test_unfinished_test_of_crashed_worker_fails_every_claim(repo):
    repo.write_tests("""
        @claim
        def test_real(strategy_trials): strategy_trials.record(make_noise(1, 6))
        def test_crash(strategy_trials): os._exit(1)
        """)
    result = repo.run("-n", "1")
    assert "did a worker crash" in result.claim["checks"][0]["detail"]


def test_a_killed_run_keeps_its_checkpoints(repo):
    repo.write("conftest.py", "import pytest_overfit.plugin.run as run\nrun.CHECKPOINT_SECONDS = 0")
    repo.write_sweep(RECORD_LINE, RECORD_LINE + "\n    if i == 9: os.kill(os.getpid(), 9)")
    repo.run(isolated=True)
    assert "10 trials" in repo.run_cli("ledger", "verify").text


@pytest.mark.slow
def test_reruns_and_dist_each_do_not_duplicate_trials(repo):
    repo.write_sweep(RECORD_LINE, RECORD_LINE + "\n    assert i != 3")
    assert repo.run("--reruns", "2").claim["n_trials"] == 20
    result = repo.run("--dist=each", "--tx=2*popen", "--overfit-no-ledger", isolated=True)
    assert result.claim["n_trials"] == 20


@pytest.mark.slow
def test_socket_workers_need_no_shared_directory(repo, tmp_path):
    repo.write_sweep()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if "Entering Accept loop" in line)
            remote = f"--tx=socket={address}//chdir={tmp_path / 'remote'}"
            result = repo.run(
                "-d", remote, "--rsyncdir", repo.path, repo.path / "test_it.py", isolated=True
            )
        finally:
            server.kill()
    assert (result.ret, result.claim["n_trials"]) == (1, 20)
    assert list(tmp_path.rglob("test_it.py"))
    assert not list(tmp_path.rglob(".overfit"))


def test_required_plugins_catches_a_missing_plugin(repo):
    (repo.path / "pytest.ini").unlink()
    repo.run_cli("init")
    repo.write_sweep()
    result = repo.pytester.runpytest_subprocess("--disable-plugin-autoload")
    assert result.ret == 4
    assert "pytest-overfit" in result.stderr.str()


def test_an_error_inside_the_statistics_fails_the_claim(repo, monkeypatch):
    monkeypatch.setattr("pytest_overfit.stats.null.search.simulate_k_eff", lambda *_: 1 / 0)
    repo.write_sweep()
    result = repo.run()
    result.assert_outcomes(passed=20, failed=1)
    assert "ZeroDivisionError" in result.text


@pytest.mark.parametrize("body", ["pass", "pytest.xfail()", "strategy_trials.record(np.zeros(99))"])
def test_claim_without_usable_returns_fails(repo, body):
    repo.write_tests(f"@claim\ndef test_empty(strategy_trials): {body}")
    assert repo.run().ret == 1


def test_a_marker_added_while_the_test_runs_gates(repo):
    repo.write_tests("""
        def test_late(request):
            request.applymarker(claim)
            request.getfixturevalue("strategy_trials").record(make_noise(1))
        """)
    assert repo.run().claim["status"] == "blocked"


@pytest.mark.parametrize(
    "skip", ["@pytest.mark.skip\n@claim", "pytest.importorskip('absent')\n@claim"]
)
def test_a_skipped_claim_never_passes_and_can_be_required(repo, skip):
    repo.write_sweep("@claim", skip)
    repo.write("test_other.py", "def test_other(): pass")
    result = repo.run("--overfit-report")
    assert (result.ret, result.claim["status"], result.claim["passed"]) == (0, "skipped", False)
    repo.write_policy("require_claims: true")
    assert repo.run("--overfit-report").ret == 1
    assert repo.pytester.runpytest_inprocess().ret == 1
    assert repo.pytester.runpytest_inprocess("test_other.py").ret == 0


def test_require_claims_fails_a_run_without_claims(repo):
    repo.write_sweep("@claim", "")
    assert "not gated" in repo.run("--overfit-report").text
    repo.write_policy("require_claims: true")
    repo.run("--overfit-report").assert_outcomes(passed=20, failed=1)
    repo.pytester.runpytest_inprocess().assert_outcomes(passed=20, failed=1)
    repo.write("test_it.py", "def test_plain(): pass")
    repo.pytester.runpytest_inprocess().assert_outcomes(passed=1, failed=1)


@pytest.mark.parametrize("option", ["--collect-only", "--setup-only", "--setup-plan"])
def test_dry_runs_evaluate_and_write_nothing(repo, option):
    repo.write_sweep()
    result = repo.run(option, "--overfit-report")
    assert (result.ret, result.report, repo.list_ledger_files()) == (0, None, [])


@pytest.mark.parametrize(
    ("marker", "policy", "args", "message"),
    [
        ("@claim", "# nothing\n", [], "the policy is empty"),
        ("@claim", "defaults: {max_fwer: 2}", [], "overfit.yaml:1"),
        ("@claim(max_fwer=0.5)", "defaults: {max_fwer: 0.05}", [], "loosens"),
        ("@claim(max_fwre=0.5)", "", ["-n", "2"], "did you mean 'max_fwer'"),
        ("@claim(0.5)", "", [], "keywords only"),
        ("@pytest.mark.assert_not_overfitted", "", [], "did you mean assert_not_overfit"),
        ("@claim", "teams: {a: {paths: ['*']}, b: {paths: ['**']}}", [], "teams a and b"),
        ("@claim", "", ["--overfit-policy=absent.yaml"], "cannot read policy"),
        ("@claim", "", ["--overfit-html", "test_it.py"], "is its path missing"),
        ("@claim", "", ["--overfit-mode=record", "--overfit-no-ledger"], "do nothing"),
    ],
)
def test_usage_errors_are_raised_before_any_test(repo, marker, policy, args, message):
    repo.write_sweep("@claim", marker)
    repo.write_policy(policy or "version: 1")
    result = repo.run(*args)
    assert (result.ret, repo.list_ledger_files()) == (4, [])
    assert message in result.text


def test_running_from_a_subdirectory_cannot_bypass_the_policy(repo, monkeypatch):
    (repo.path / "pytest.ini").unlink()
    repo.write_policy("defaults: {max_fwer: 0.01}")
    monkeypatch.chdir(repo.write_sweep(name="sub/test_it.py").parent)
    assert "overfit.yaml would be ignored" in repo.run().text
