"""A run that is terminated by a signal keeps its trials."""

import gc
import signal

import pytest

from pytest_overfit.utils.progress import pause_gc

pytestmark = pytest.mark.slow

RECORD_LINE = "    strategy_trials.record(make_trial(i))"
CONTROLLER_PID = "os.getppid() if 'PYTEST_XDIST_WORKER' in os.environ else os.getpid()"
PARAMETRIZE_WORKERS = pytest.mark.parametrize("workers", [[], ["-n", "1"]])


@PARAMETRIZE_WORKERS
def test_sigterm_saves_every_finished_trial(repo, workers):
    kill_statement = f"import time; time.sleep(0.3); os.kill({CONTROLLER_PID}, 15); time.sleep(30)"
    repo.write_sweep(
        RECORD_LINE,
        f"    if i == 3: pytest.skip()\n    if i == 10: {kill_statement}\n{RECORD_LINE}",
    )
    assert repo.run(*workers, isolated=True).ret == 128 + signal.SIGTERM
    assert "10 trials" in repo.run_cli("ledger", "verify").text


@pytest.mark.parametrize(
    ("name", "workers"),
    [("SIGHUP", []), ("SIGTERM", ["-n", "1"]), ("SIGINT", ["-n", "1"])],
)
def test_signal_saves_the_trials_of_a_running_test(repo, name, workers):
    repo.write_tests(f"""
        import signal, threading, time
        def test_sweep(strategy_trials):
            for i in range(9): strategy_trials.record(make_trial(i))
            thread = threading.Thread(target=strategy_trials.record, args=[make_trial(9)])
            thread.start(), thread.join()
            for pid in dict.fromkeys([{CONTROLLER_PID}, os.getpid()]): os.kill(pid, signal.{name})
            time.sleep(30)
        """)
    # A shell starts its background jobs with SIGINT ignored, and nohup does the same for SIGHUP.
    repo.write(
        "conftest.py",
        "from signal import *\nsignal(SIGINT, default_int_handler), signal(SIGHUP, SIG_DFL)",
    )
    assert repo.run(*workers, isolated=True).ret != 0
    assert "10 trials" in repo.run_cli("ledger", "verify").text


@PARAMETRIZE_WORKERS
def test_checkpoint_runs_during_a_long_test(repo, workers):
    repo.write("conftest.py", "import pytest_overfit.plugin.run as run\nrun.CHECKPOINT_SECONDS = 1")
    repo.write_tests("""
        import time
        from pytest_overfit import Ledger
        @pytest.mark.parametrize("i", range(3))
        def test_sweep(strategy_trials, i): strategy_trials.record(make_trial(i))
        def test_busy():
            for _ in range(200):
                if os.path.exists(".overfit/runs") and len(Ledger().trials()) == 3: return
                time.sleep(0.1)
            assert False
        """)
    repo.run(*workers, isolated=True).assert_outcomes(passed=4)


def test_sigterm_handler_is_reset_after_fork_and_session(repo):
    repo.write_tests("""
        import signal
        def test_it(strategy_trials):
            strategy_trials.record(make_noise(1))
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
            if not (child := os.fork()):
                os._exit(signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)
            assert os.waitpid(child, 0)[1] == 0
        """)
    assert (repo.run().ret, signal.getsignal(signal.SIGTERM)) == (0, signal.SIG_DFL)


def test_concurrent_gc_pauses_leave_gc_enabled(monkeypatch):
    """The first pause exits immediately after the second has called `gc.isenabled`."""
    first, is_enabled = pause_gc(), gc.isenabled

    def check_then_exit_first():
        state = is_enabled()
        first.__exit__(None, None, None)
        return state

    first.__enter__()
    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", check_then_exit_first)
        with pause_gc():
            pass
    enabled = gc.isenabled()
    gc.enable()
    assert enabled
