"""A ledger in an object store, against a real MinIO server on loopback."""

import os
import shutil
import socket
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pyarrow import fs

from pytest_overfit import Ledger, OverfitError
from pytest_overfit.ledger.backends import LocalStorageBackend, ObjectStorageBackend

pytestmark = pytest.mark.skipif(
    not shutil.which("minio"), reason="needs conda-forge's minio-server"
)
USER, PASSWORD, REGION = "researcher", "not-a-real-password", "us-east-1"
ONLY_WINNER = ("range(20)", "[7]")


def make_noise(seed):
    return np.random.default_rng(seed).normal(0, 0.01, 100)


class Server:
    def __init__(self, directory):
        self.folder = directory
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.address = free.getsockname()
        self.endpoint = "http://{}:{}".format(*self.address)

    def start(self):
        settings = {
            "MINIO_ROOT_USER": USER,
            "MINIO_ROOT_PASSWORD": PASSWORD,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "HOME": str(self.folder),
        }
        command = [
            "minio",
            "server",
            "--quiet",
            "--address",
            self.endpoint[7:],
            self.folder / "data",
        ]
        self.process = subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        deadline = time.monotonic() + 60
        while True:
            try:
                return self.make_client().create_dir("team")
            except OSError:
                assert time.monotonic() < deadline
                time.sleep(0.1)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def make_client(self):
        return fs.S3FileSystem(
            access_key=USER,
            secret_key=PASSWORD,
            region=REGION,
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )

    def list_files(self, url):
        matches = self.make_client().get_file_info(fs.FileSelector(url[5:], recursive=True))
        return [
            info.path
            for info in sorted(matches, key=lambda info: info.mtime_ns or 0)
            if info.is_file
        ]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("minio"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        patch.setenv("AWS_REGION", REGION)
        patch.setenv("AWS_ACCESS_KEY_ID", USER)
        patch.setenv("AWS_SECRET_ACCESS_KEY", PASSWORD)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture
def new_machine(monkeypatch, tmp_path_factory):
    return lambda: monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def url(server, new_machine):
    new_machine()
    return f"s3://team/{uuid.uuid4().hex}"


@pytest.fixture
def shared(repo, url):
    repo.write("pytest.ini", f"[pytest]\noverfit_ledger = {url}\n")
    Ledger(url).create()
    return repo


def test_uncommitted_sweep_from_another_machine_counts(shared, new_machine, server, url):
    shared.write_sweep()
    texts = [shared.run().text]
    new_machine()
    shared.write_sweep(*ONLY_WINNER)
    for result in (shared.run(), shared.run_cli("check")):
        assert (result.ret, result.claim["n_trials"]) == (1, 20)
        texts += [result.text, str(result.report)]
    assert len(Ledger().trials()) == 20
    assert "default 20 0" in shared.run_cli("ledger", "list").text
    assert not {".overfit", "s3:"} & {path.name for path in shared.path.iterdir()}
    texts += [
        str(server.make_client().open_input_file(path).read()) for path in server.list_files(url)
    ]
    assert not any(USER in text or PASSWORD in text for text in texts)


def test_branches_share_trials_but_not_claims(shared):
    shared.write_tests(
        "@claim\ndef test_it(strategy_trials): strategy_trials.record(make_noise(50, 6))"
    )
    shared.commit()
    shared.run()
    shared.run_git("checkout", "-b", "idea")
    shared.write_sweep()
    shared.run()  # From the same commit as main, and then from its own.
    shared.commit()
    shared.write_sweep("range(20)", "range(21)")
    shared.run()
    shared.run_git("checkout", "-f", "main")
    result = shared.run_cli("check")
    assert [claim["id"] for claim in result.report["claims"]] == ["test_it.py::test_it"]
    assert (result.ret, result.claim["n_trials"]) == (0, 22)


@pytest.mark.slow
def test_server_outage_fails_the_gate_without_data_loss(shared, server, new_machine, url):
    shared.write_tests(f"""
        @claim
        def test_it(strategy_trials):
            strategy_trials.record(make_noise(0, 6))
            os.kill({server.process.pid}, 9)
            strategy_trials.record(make_noise(1))
        """)
    try:
        result = shared.run()
    finally:
        server.stop()
        server.start()
    assert (result.ret, "is kept in" in result.text) == (1, True)
    assert shared.run_cli("ledger", "verify").ret == 0
    new_machine()
    assert len(Ledger(url).trials()) == 2


@pytest.mark.slow
def test_dask_workers_write_concurrently(url, new_machine):
    from distributed import Client

    recorder = Ledger(url).recorder()

    def record_trial(seed):
        recorder.record(np.random.default_rng(seed).normal(size=100), params={"job": seed})

    with Client(
        n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ) as make_client:
        make_client.gather(make_client.map(record_trial, [*range(10), *range(5)], pure=False))
    new_machine()
    assert sorted(trial.params["job"] for trial in Ledger(url).trials()) == list(range(10))


@pytest.mark.slow
def test_listing_is_paginated(server, url, tmp_path, monkeypatch):
    local = Ledger(tmp_path)
    local.recorder().record(make_noise(0))
    snapshot, (time_, _) = local.read(), local.read().make_stamp()
    for _ in range(1005):
        snapshot.append_run((time_, None), kind="record")
    make_client = server.make_client()

    def upload_file(file):
        with make_client.open_output_stream(f"{url[5:]}/{file.relative_to(tmp_path)}") as target:
            target.write(file.read_bytes())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(upload_file, tmp_path.glob("*/*.*")))
    assert len(Ledger(url).read().runs) == 1006
    # Every download is written to the cache, so a second read must write nothing.
    monkeypatch.setattr(LocalStorageBackend, "_write_atomically", None)
    assert len(Ledger(url).read().runs) == 1006


def test_deletion_is_detected_and_repaired_but_compaction_is_not_deletion(
    server, url, monkeypatch, new_machine
):
    ledger, machine = Ledger(url), os.environ["XDG_CACHE_HOME"]
    ledger.recorder().record(make_noise(0))
    retained = server.list_files(url)
    ledger.recorder().record(make_noise(1))
    for path in set(server.list_files(url)).difference(retained):
        server.make_client().delete_file(path)
    with pytest.raises(OverfitError, match="this machine has seen it there") as refusal:
        ledger.read()
    assert ledger.merge([str(refusal.value).partition("merge ")[2]]) == 2
    new_machine()
    assert ledger.compact() == 2
    monkeypatch.setenv("XDG_CACHE_HOME", machine)
    assert len(ledger.trials()) == 2


def test_corrupt_cache_is_refetched_and_corrupt_bucket_is_reported(shared, server, url):
    ledger = Ledger(url)
    ledger.recorder().record(make_noise(0))
    (copy,) = ObjectStorageBackend(url).cache.path.rglob("*.parquet")
    damaged = copy.read_bytes()[::-1]
    copy.write_bytes(damaged)
    assert len(ledger.trials()) == 1
    with server.make_client().open_output_stream(f"{url[5:]}/trials/{copy.name}") as file:
        file.write(damaged)
    result = shared.run_cli("ledger", "verify")
    assert (result.ret, "damaged" in result.text) == (1, True)


@pytest.mark.parametrize("fault", ["password", "bucket"])
def test_a_wrong_password_or_bucket_is_an_error(url, monkeypatch, fault):
    if fault == "password":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2-hunter2")
    ledger = Ledger(url if fault == "password" else "s3://no-such-bucket/ledger")
    with pytest.raises(OverfitError, match="the ledger at s3://") as refusal:
        ledger.recorder().record(make_noise(0))
    assert "hunter2" not in str(refusal.value)


def test_mistyped_prefix_is_never_an_empty_ledger(shared, url):
    shared.write("pytest.ini", f"[pytest]\noverfit_ledger = {url}x\n")
    shared.write_sweep(*ONLY_WINNER)
    assert shared.run_cli("lint").ret == 1
    Ledger().recorder("other").record(make_noise(0))
    for result in (shared.run(), shared.run(), shared.run_cli("check")):
        assert (result.ret, "Check its bucket and prefix" in result.text) == (1, True)
    shared.run_cli("init")
    assert shared.run().ret == 0


def test_moving_to_a_bucket_needs_the_local_trials(shared):
    shared.write_sweep()
    shared.run("--overfit-ledger=.overfit")
    shared.write_sweep(*ONLY_WINNER)
    result = shared.run()
    assert (result.ret, "pytest-overfit ledger merge .overfit" in result.text) == (1, True)
    shared.run_cli("ledger", "merge", ".overfit")
    result = shared.run()
    assert (result.claim["n_trials"], "ledger merge" in result.text) == (20, False)


def test_withdrawal_applies_where_its_branch_is_merged(shared):
    shared.write_sweep()
    shared.commit()
    shared.run()
    shared.run_git("checkout", "-b", "cleanup")
    result = shared.run_cli("withdraw", "test_it.py::test_sweep", "--reason=no edge")
    assert "Commit .overfit/decisions" in result.text
    shared.commit()
    shared.run_git("checkout", "main")
    assert shared.run().claim["status"] == "blocked"
    shared.run_git("merge", "--squash", "cleanup")
    shared.commit()
    assert shared.run().claim["status"] == "withdrawn"
    shutil.rmtree(shared.path / ".overfit")
    assert "lacks 1 decision of HEAD" in shared.run_cli("lint", "--base=HEAD").text


def test_existing_keys_are_not_uploaded_again(server, url):
    backend, path = ObjectStorageBackend(url), f"{url[5:]}/runs/a.json"
    times = []
    for content in (b"same", b"same", b"else"):
        time.sleep(1.01 * (len(times) == 1))  # The server's resolution.
        backend.write([("runs/a.json", content)])
        times.append(server.make_client().get_file_info(path).mtime_ns)
    assert times[0] == times[1] < times[2]


def test_arrow_error_fails_the_gate_with_its_cause(shared, url):
    shared.write_sweep(*ONLY_WINNER)
    result = shared.run(f"--overfit-ledger={url}?scheme=ftp")
    assert (result.ret, "cannot read the ledger at" in result.text) == (1, True)
