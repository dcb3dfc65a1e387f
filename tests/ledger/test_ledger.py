import errno
import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from pytest_overfit import Ledger, OverfitError, evaluate
from pytest_overfit.ledger.suite_state import build_state, list_latest_suites

WRITER = """
import sys, numpy as np
from pytest_overfit import Ledger
recorder = Ledger(sys.argv[1]).recorder()
for i in range(int(sys.argv[3])):
    returns = np.random.default_rng([int(sys.argv[2]), i]).standard_normal(int(sys.argv[4]))
    recorder.record(returns, params={"writer": sys.argv[2], "i": i})
    print(i, flush=True)
"""
DAYS = pd.bdate_range("2015-01-01", periods=600)


def returns(seed):
    return pd.Series(np.random.default_rng(seed).normal(0, 0.01, 600), DAYS)


def start_writer(ledger, *args, **options):
    command = [sys.executable, "-c", WRITER, ledger.path, *map(str, args)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def list_files(ledger, pattern="*.*"):
    return sorted(ledger.path.rglob(pattern))


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    for seed in range(3):
        ledger.recorder().record(returns(seed), params={"seed": seed})
    return ledger


def test_stores_what_was_recorded(ledger):
    assert (
        evaluate(ledger.trials()).fwer == evaluate({seed: returns(seed) for seed in range(3)}).fwer
    )
    assert [trial.params for trial in ledger.trials()] == [{"seed": seed} for seed in range(3)]


def test_the_documented_format_reads_without_this_package(ledger):
    rows = pd.concat(pq.read_table(file).to_pandas() for file in list_files(ledger, "*.parquet"))
    row = rows[rows.params == json.dumps({"seed": 1})].iloc[0]
    assert np.array_equal(np.frombuffer(row.returns, "<f8"), returns(1))
    assert np.array_equal(np.frombuffer(row.dates, "<M8[ns]"), DAYS)


@pytest.mark.parametrize(
    ("change", "trials", "writes"),
    [
        (lambda r: r, 3, False),
        (lambda r: r * (1 + 1e-7), 3, False),
        (lambda r: r.mask(r.index == DAYS[5], r + 0.001), 3, False),
        (lambda r: r[100:400], 3, False),
        (lambda r: pd.concat([r[1:], pd.Series(0.01, [pd.Timestamp("2030-01-01")])]), 3, True),
        (lambda r: r - 0.00002, 4, True),
        (lambda r: r.mask(r.index == DAYS[5], r + 0.02), 4, True),
        (lambda r: r.shift(5000, freq="D"), 4, True),
    ],
    ids=[
        "same",
        "float noise",
        "small revision",
        "cut",
        "rolled",
        "costs",
        "big revision",
        "other dates",
    ],
)
def test_when_a_configuration_is_the_same_trial(ledger, change, trials, writes):
    before = list_files(ledger)
    ledger.recorder().record(change(returns(0)), params={"seed": 0})
    assert (len(ledger.trials()), list_files(ledger) != before) == (trials, writes)


def test_refused_input_is_never_stored(ledger):
    before = list_files(ledger)
    with pytest.raises(OverfitError, match="infinite"):
        ledger.recorder().record_many({"fine": returns(9), "bad": [0.1, np.inf]})
    assert list_files(ledger) == before


def test_walk_forward_pieces_join_outside_pytest(tmp_path):
    recorder = Ledger(tmp_path).recorder()
    for fold in range(3):
        recorder.record(returns(0)[200 * fold :][:200], params={"fold": fold}, segment="fold")
    assert [len(trial.series.values) for trial in Ledger(tmp_path).trials()] == [600]


@pytest.mark.slow
def test_eight_concurrent_writers_lose_no_trial(ledger):
    writers = [start_writer(ledger, number % 7, 10, 100) for number in range(8)]
    assert [(process.communicate()[1], process.returncode) for process in writers] == [("", 0)] * 8
    assert len(ledger.trials()) == 3 + 7 * 10


def is_writing(process, ledger):
    with suppress(OSError):
        opened = [str(link.readlink()) for link in Path(f"/proc/{process.pid}/fd").iterdir()]
        return any(path.startswith(str(ledger.path)) and path.endswith(".tmp") for path in opened)


@pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")
def test_kill_during_a_write_keeps_every_committed_trial(ledger):
    process = start_writer(ledger, 0, 1000, 1_000_000)
    process.stdout.readline()
    deadline = time.monotonic() + 30
    while not is_writing(process, ledger):
        assert time.monotonic() < deadline
    process.send_signal(signal.SIGKILL)
    committed = 1 + len(process.communicate()[0].split())
    assert len(ledger.trials()) - 3 in (committed, committed + 1)
    assert list_files(ledger, "*.tmp") == list(ledger.path.glob(".*.tmp"))


def test_write_over_the_size_limit_raises_and_changes_no_file(ledger):
    before = list_files(ledger)
    process = start_writer(
        ledger,
        0,
        1,
        100_000,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
    )
    assert f"cannot write the ledger at {ledger.path}" in process.communicate()[1]
    assert list_files(ledger) == before


def test_write_that_fails_everywhere_is_reported_by_the_next_run(ledger, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(OverfitError, match="No space left"):
            ledger.recorder().record(returns(9))
    with pytest.raises(OverfitError, match="could not store its trials") as refusal:
        ledger.recorder().record(returns(9))
    shutil.rmtree(str(refusal.value).partition("then delete ")[2])
    assert len(ledger.trials()) == 4


def test_read_only_directory_is_an_error_and_loses_nothing(ledger):
    (ledger.path / "trials").chmod(0o555)
    # Root ignores permissions until it gives up that capability.
    drop = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if drop and not shutil.which("setpriv"):
        pytest.skip("needs setpriv when run as root")
    command = [*drop, sys.executable, "-c", WRITER, ledger.path, "0", "1", "100"]
    assert "Permission denied" in subprocess.run(command, capture_output=True, text=True).stderr
    (ledger.path / "trials").chmod(0o755)
    assert len(ledger.trials()) == 4


def test_trials_whose_run_record_is_lost_still_count(ledger):
    max(
        list_files(ledger, "*.json"), key=lambda file: json.loads(file.read_text())["time"]
    ).unlink()
    assert len(ledger.trials()) == 3


def test_recorder_detects_removed_directory(ledger):
    shutil.rmtree(ledger.path)
    ledger.recorder().record(returns(0), params={"seed": 0})
    assert len(ledger.trials()) == 1


@pytest.mark.slow
def test_joblib_and_dask_workers(ledger):
    from distributed import Client

    recorder = pickle.loads(pickle.dumps(ledger.recorder("sweep")))

    def record_trial(seed):
        recorder.record(np.random.default_rng(seed).standard_normal(100), params={"job": seed})

    joblib.Parallel(2)(joblib.delayed(record_trial)(seed) for seed in range(10))
    with Client(
        n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ) as client:
        client.gather(client.map(record_trial, range(5, 20)))
    assert sorted(trial.params["job"] for trial in ledger.trials("sweep")) == list(range(20))


def test_merge_gives_the_union_and_compact_keeps_it(ledger, tmp_path):
    other = Ledger(tmp_path / "other")
    other.recorder().record(returns(0)[:500] * (1 + 1e-9), params={"seed": 0})
    other.recorder("carry").record(returns(5), params={"seed": 5})
    other.recorder().record(returns(6), params={"seed": 6})
    ledger.merge([other])
    other.retire("a bug", run=other.read().list_runs()[-1][0][:8])
    ledger.merge([other])

    def content():
        snapshot = ledger.read()
        retired = snapshot.reduce_log().fully_retired
        return [
            (s.id, s.origins, s.time, s.series.to_bytes(), s in retired)
            for s in snapshot.catalogue.trials
        ]

    merged = content()
    assert [retired for *_, retired in merged] == [False] * 4 + [True]
    assert ledger.compact() > 0
    assert (content(), len(list_files(ledger))) == (merged, 2)
    assert ledger.merge([other]) == 0
    ledger.recorder().record(returns(7))
    ledger.compact()
    shutil.copytree(other.path, ledger.path, dirs_exist_ok=True)
    assert content()[:5] == merged


def test_format_1_ledger_opens_completely():
    """The folder is what release 0.1.0 wrote. Never regenerate it."""
    snapshot = Ledger(Path(__file__).with_name("format_1")).read()
    retired = snapshot.reduce_log().fully_retired
    trials = {
        s.to_trial().label: (s.series.observed.sum(), s in retired)
        for s in snapshot.catalogue.trials
    }
    assert trials == {
        "dated(i=1)": (1.0, False),
        "dated(i=2)": (2.0, False),
        "undated": (-0.5, True),
        "pruned": (0.0, False),
    }
    state = build_state(list_latest_suites(snapshot), snapshot.catalogue)
    assert state.claims["test_it.py::test_it"].options == {"max_fwer": 0.01}
    assert len(state.recorded) == 2


def test_an_attempt_must_be_identifiable(ledger):
    with pytest.raises(OverfitError, match="name or params"):
        ledger.recorder().record_attempt()


def test_a_thread_that_outlives_the_main_one_can_read(tmp_path):
    Ledger(tmp_path).recorder().record_many(np.random.default_rng(0).normal(0, 0.01, (50, 3)))
    script = (
        "import threading, pytest_overfit\n"
        "ledger = pytest_overfit.Ledger('.')\n"
        "def read(): threading.main_thread().join(); print(len(ledger.trials('default')))\n"
        "threading.Thread(target=read).start()"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).strip() == b"3"
