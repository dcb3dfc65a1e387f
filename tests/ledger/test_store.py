"""Where a ledger is, and what happens to its files."""

import json
import multiprocessing
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pytest_overfit import Ledger, OverfitError
from pytest_overfit.ledger import backends
from pytest_overfit.ledger.catalogue import iter_series
from pytest_overfit.ledger.maintenance import compact_ledger
from pytest_overfit.ledger.records import Decisions, Withdrawal
from pytest_overfit.ledger.store import Store
from pytest_overfit.project.config import parse_location


def make_noise(seed, shape=100):
    return np.random.default_rng(seed).normal(0, 0.01, shape)


def list_files(ledger, pattern="*.*"):
    return sorted(ledger.path.rglob(pattern))


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    ledger.create()
    ledger.recorder().record_many(make_noise(0, (100, 3)))
    return ledger


@pytest.fixture
def format_1(tmp_path):
    return Ledger(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "old"))


@pytest.mark.parametrize("compactions", [1, 2])
@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"")])
def test_loss_of_a_compacted_file_is_detected_and_repaired(ledger, tmp_path, compactions, harm):
    for _ in range(compactions):
        snapshot = ledger.read()
        snapshot.append_run(snapshot.make_stamp(), kind="record")
        ledger.compact()
    good = shutil.copytree(ledger.path, tmp_path / "good")
    harm(*list_files(ledger, "*.parquet"))
    with pytest.raises(OverfitError, match=r"missing|damaged"):
        ledger.read()
    assert (ledger.merge([good]), len(ledger.trials())) == (1, 3)


def test_formats_mix_and_compact(format_1):
    def list_labels():
        snapshot = format_1.read()
        return [
            (s.to_trial().label, s in snapshot.reduce_log().fully_retired)
            for s in snapshot.catalogue.trials
        ]

    old = list_labels()
    format_1.recorder().record(make_noise(1), name="new")
    assert list_labels() == [*old, ("new", False)]
    format_1.compact()
    assert list_labels() == [*old, ("new", False)]


def test_format_1_trials_with_secrets_count_once_and_are_redacted(tmp_path, monkeypatch):
    def record_search():
        recorder = Ledger(tmp_path).recorder()
        for i in range(3):
            recorder.record(make_noise(i), params={"i": i, "api_key": "hunter2"})
            recorder.record_attempt(params={"j": i, "api_key": "hunter2"})

    with monkeypatch.context() as released:
        released.setattr("pytest_overfit.inputs.recorder.sanitize_params", dict)
        for module in ("store", "parquet_codec"):
            released.setattr(f"pytest_overfit.ledger.{module}.FORMAT_VERSION", 1)
        record_search()
    old = list_files(Ledger(tmp_path), "*.parquet")
    assert all("hunter2" in str(pq.read_table(file).to_pylist()) for file in old)
    monkeypatch.setattr("pytest_overfit.ledger.ledger._Cache.snapshot", None)
    record_search()
    trials, new = (
        Ledger(tmp_path).trials(),
        set(list_files(Ledger(tmp_path), "*.parquet")) - set(old),
    )
    assert len(trials) == 6
    assert "hunter2" not in str([trials, *(pq.read_table(file).to_pylist() for file in new)])


def test_new_files_state_their_format_for_format_1_readers(ledger):
    assert all(file.read_text().startswith('{"format":2,') for file in list_files(ledger, "*.json"))
    assert pq.read_metadata(*list_files(ledger, "*.parquet")).metadata[b"format"] == b"2"


def test_decisions_survive_merge_and_compaction(ledger, tmp_path):
    decisions = Decisions(withdrawal=Withdrawal(claim="a", reason="no edge"))
    snapshot = ledger.read()
    snapshot.append_run(snapshot.make_stamp(), kind="decide", decisions=decisions)
    merged = Ledger(tmp_path / "merged")
    merged.merge([ledger])
    merged.compact()
    assert [run.decisions for run in merged.read().runs.values() if run.decisions] == [decisions]


@pytest.mark.parametrize("sort_keys", [False, True])
def test_reformatted_json_is_not_corruption(repo, format_1, sort_keys):
    repo.write_sweep()
    verdict = repo.run().claim["fwer"]
    for file in repo.list_ledger_files("*.json") + list_files(format_1, "*.json") * (not sort_keys):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=2, sort_keys=sort_keys))
    assert repo.run_cli("check").claim["fwer"] == verdict
    assert len(format_1.read().catalogue.trials) == 4


def test_memory_error_is_not_corruption(ledger, monkeypatch):
    def raise_memory_error(*_, **__):
        raise pa.ArrowMemoryError

    monkeypatch.setattr(pq, "ParquetFile", raise_memory_error)
    with pytest.raises(OverfitError, match="ran out of memory"):
        ledger.read()


@pytest.mark.parametrize("kind", ["runs", "trials"])
@pytest.mark.parametrize("action", [Ledger.read, Ledger.compact])
def test_concurrent_compaction_is_not_corruption(ledger, monkeypatch, kind, action):
    ledger.recorder().record(make_noise(1))
    read = Store.read

    def run_after_compaction(store, expected, name):
        if expected == kind:
            monkeypatch.setattr(Store, "read", read)
            ledger.compact()
        return read(store, expected, name)

    monkeypatch.setattr(Store, "read", run_after_compaction)
    action(ledger)
    assert len(ledger.trials()) == 4


def test_files_removed_by_compaction_are_not_corruption(ledger, monkeypatch):
    ledger.recorder().record(make_noise(1))
    old = {file: file.read_bytes() for file in list_files(ledger, "*.parquet")}
    ledger.compact()
    for file, content in old.items():
        file.write_bytes(content)
    read = Store.read

    def read_during_removal(store, kind, name):
        for file in old if kind == "trials" else ():
            file.unlink(missing_ok=True)
        return read(store, kind, name)

    monkeypatch.setattr(Store, "read", read_during_removal)
    assert len(ledger.trials()) == 4


def test_two_compactions_of_the_same_files(ledger):
    ledger.recorder().record(make_noise(1))
    for snapshot in [ledger.read(), ledger.read()]:
        compact_ledger(snapshot)
    assert len(ledger.trials()) == 4


def test_abandoned_temporary_files_are_ignored_and_removed(ledger, monkeypatch):
    ledger.recorder().record(make_noise(1))
    leftover = ledger.path / ".killed.tmp"
    leftover.touch()
    monkeypatch.setattr(backends, "STALE_FILE_SECONDS", -1)
    ledger.recorder().record(make_noise(2))
    assert (len(ledger.trials()), leftover.exists()) == (5, False)


def test_other_families_are_verified_but_not_loaded(ledger):
    table = make_noise(1, (1000, 2000))
    for part in np.split(table, 10, axis=1):
        ledger.recorder("large").record_many(part)
    allocated = pa.total_allocated_bytes()
    tracemalloc.start()
    snapshot = ledger.read(["default"])
    large = snapshot.catalogue.trials[3:]
    assert all(
        np.array_equal(s.values, column)
        for (_, s), column in zip(iter_series(large), table.T, strict=True)
    )
    used = pa.total_allocated_bytes() - allocated + tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used < table.nbytes / 4
    assert np.array_equal(large[-1].series.values, table[:, -1])
    largest_file = max(list_files(ledger), key=lambda file: file.stat().st_size)
    largest_file.write_bytes(largest_file.read_bytes().replace(b"PAR1", b"PAR2", 1))
    with pytest.raises(OverfitError, match="damaged"):
        ledger.trials("default")


def test_a_with_block_writes_once_however_it_ends(ledger):
    before = len(list_files(ledger))

    def run_search():
        with ledger.recorder() as recorder:
            for seed in range(1, 51):
                recorder.record(make_noise(seed), params={"seed": seed})
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_search()
    assert (len(ledger.trials()), len(list_files(ledger))) == (53, before + 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_of_a_with_block_write_immediately(ledger):
    with ledger.recorder() as recorder:
        pickle.loads(pickle.dumps(recorder)).record(make_noise(1))
        child = multiprocessing.get_context("fork").Process(
            target=recorder.record, args=[make_noise(2)]
        )
        child.start()
        child.join()
        assert len(ledger.trials()) == 5


@pytest.mark.parametrize("setting", ["", "overfit_ledger = research/ledger"])
def test_a_notebook_finds_the_ledger_and_cannot_start_another(tmp_path, monkeypatch, setting):
    (tmp_path / "pytest.ini").write_text(f"[pytest]\n{setting}")
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    assert Ledger().path == tmp_path / ("research/ledger" if setting else ".overfit")
    with pytest.raises(OverfitError, match="not this project's ledger"):
        Ledger(".overfit")


def test_misplaced_ledger_can_be_merged(repo):
    stray = repo.path / "notebooks" / ".overfit"
    Ledger(stray, project=repo.path).recorder().record(make_noise(0))
    with pytest.raises(OverfitError, match="ledger merge") as refusal:
        Ledger(stray)
    repo.run_cli(*str(refusal.value).partition("pytest-overfit ")[2].split())
    assert len(Ledger().trials()) == 1


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("s3://team/ledger/", "s3://team/ledger"),
        (Path("s3://team/ledger"), "s3://team/ledger"),
        ("gcs://team/a/b", "gs://team/a/b"),
        ("S3://team?region=eu-west-1", "s3://team?region=eu-west-1"),
    ],
)
def test_urls_are_not_parsed_as_directories(given, url):
    assert parse_location(given, Path()) == url


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3://key:hunter2@team/ledger", "credentials"),
        ("s3://key:hun/ter2@team/ledger", "credentials"),
        ("s3://team/ledger?secret_key=hunter2", "takes only"),
        ("az://team/hunter2", "az://"),
        ("gs://", "needs a bucket"),
    ],
)
def test_bad_urls_are_refused_without_being_shown(url, cause):
    with pytest.raises(OverfitError, match=cause) as refusal:
        parse_location(url, Path())
    assert "ter2" not in str(refusal.value)
