"""Secrets and absolute paths are redacted from the ledger and the reports."""

import itertools
import random
import re
import shutil
import string
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from pytest_overfit import Ledger
from pytest_overfit.trials.params import sanitize_params
from pytest_overfit.utils.redaction import redact_text

SECRET_PARAMS_SOURCE = """
from dataclasses import dataclass
from pathlib import Path
HERE = Path(__file__).parent
URL = "postgres://quant:hunter2@db.internal/prices"

@dataclass
class Feed:
    login: str
    depth: int

@pytest.fixture(params=[{"api_key": "sk-hunter2", "account": "hunter2"}])
def vendor(request): pass

@claim
@pytest.mark.parametrize("config", [{"db": URL, "file": HERE / "a.csv", "n": 5}], ids=["prod"])
@pytest.mark.parametrize("feed", [Feed("hunter2", 3)])
@pytest.mark.parametrize("kind", ["ema", "sma", "off"])
def test_it(strategy_trials, vendor, config, feed, kind):
    if kind == "off": return strategy_trials.record_attempt()
    strategy_trials.record(make_noise(ord(kind[0]), 6), params={"ticker": "SPY"})
"""
SECRET_IDS_SOURCE = """
@pytest.mark.parametrize("url", [URL, URL.replace("quant", "other")])
@pytest.mark.parametrize(("password", "file"), [("hunter2", str(HERE / "a.csv"))])
def test_ids(strategy_trials, url, password, file):
    strategy_trials.record(make_noise(ord(url[11])), name=file, params={"source": url, "dir": HERE})

@pytest.mark.parametrize("url", [pytest.param(URL, marks=claim(family="other"))])
def test_claim_id(strategy_trials, url): strategy_trials.record(make_noise(1))
"""
FORMAT_1_LEDGER = Path(__file__).parent / "format_1_verbatim"


def read_ledger_text(repo):
    tables = [pq.read_table(file).to_pylist() for file in repo.list_ledger_files("*.parquet")]
    return str(tables) + "".join(file.read_text() for file in repo.list_ledger_files("*.json"))


def test_secrets_and_paths_are_not_stored_or_reported(repo):
    repo.write_tests(SECRET_PARAMS_SOURCE + SECRET_IDS_SOURCE)
    result = repo.run("--overfit-markdown=r.md")
    output = read_ledger_text(repo) + str(result.report) + (repo.path / "r.md").read_text()
    assert [word for word in ("hunter2", str(repo.path)) if word in output] == []
    assert result.claim["n_trials"] == 5
    params = next(t.params for t in Ledger().trials() if t.params.get("kind") == "ema")
    assert (params["ticker"], params["config"]["n"]) == ("SPY", 5)
    assert params["feed"].endswith("depth=3)")


def test_another_checkout_records_nothing_new(repo, tmp_path, monkeypatch):
    repo.write_tests(SECRET_PARAMS_SOURCE + SECRET_IDS_SOURCE)
    repo.run()
    original_files = [file.name for file in repo.list_ledger_files()]
    repo.path = shutil.copytree(repo.path, tmp_path / "another checkout")
    monkeypatch.chdir(repo.path)
    assert repo.run().claim["n_trials"] == 5
    assert [file.name for file in repo.list_ledger_files()] == original_files


def test_trials_that_format_1_stored_verbatim_count_once(repo):
    """Release 0.1.0 wrote this ledger from SECRET_PARAMS_SOURCE, in another directory."""
    shutil.copytree(FORMAT_1_LEDGER, repo.path / ".overfit")
    assert "hunter2" in read_ledger_text(repo)
    repo.write_tests(SECRET_PARAMS_SOURCE)
    results = [repo.run(), repo.run()]
    assert [result.claim["n_trials"] for result in results] == [3, 3]
    assert "hunter2" not in str(results[0].report)
    for file in FORMAT_1_LEDGER.rglob("*.*"):
        (repo.path / ".overfit" / file.relative_to(FORMAT_1_LEDGER)).unlink()
    assert "hunter2" not in read_ledger_text(repo)


def test_format_1_secrets_are_redacted_in_check_and_approvals(repo):
    shutil.copytree(FORMAT_1_LEDGER, repo.path / ".overfit")
    repo.write_tests(SECRET_PARAMS_SOURCE)
    claim = repo.run().claim["id"]
    check_result = repo.run_cli("check")
    assert repo.run_cli("approve", claim, "--by=risk").ret == 0
    for file in FORMAT_1_LEDGER.rglob("*.*"):
        (repo.path / ".overfit" / file.relative_to(FORMAT_1_LEDGER)).unlink()
    assert "hunter2" not in check_result.text + str(check_result.report) + read_ledger_text(repo)


Login = namedtuple("Login", ["user", "password"])


@pytest.mark.parametrize(
    "params",
    [
        {"header": "Authorization: Basic swordfish"},
        {"header": "Authorization=Basic swordfish"},
        {"headers": [("Authorization", "Basic swordfish")]},
        {"auth": ("quant", "swordfish")},
        {"command": "fetch --api-key swordfish"},
        {"command": "mysql -p swordfish"},
        {"command": ["fetch", "--api-key", "swordfish"]},
        {"pw": "swordfish"},
        {"dbPw": "swordfish"},
        {"vendor": {"login": {"value": "swordfish"}}},
        {"vendor": Login("quant", "swordfish")},
        {"vendor": SimpleNamespace(pw="swordfish")},
        {"token_prod": "swordfish"},
        {"source": "quant:swordfish@db"},
        {"source": "https://data.example/swordfish/prices"},
        {"anything": "swordfish2"},
        {"anything": "Zq7swordfishXk29"},
        {"pin": 90210},
        {"password": 90210.0},
        {"env": {"PGPASS": "swordfish"}},
        {"feeds": {"https://data.example/swordfish": 0.5}},
    ],
)
def test_credentials_are_not_stored(params):
    stored = sanitize_params(params)
    assert not re.search("swordfish|90210", str(stored))
    assert sanitize_params(stored) == stored


@pytest.mark.parametrize(
    "params",
    [
        {"kind": "equal_weight", "low_pass": "ema", "keyword": "value", "model": "XGBRegressor"},
        {"pair": "BTC/USDT", "token": "ETH", "ticker": "KEY", "index": "SP500", "future": "ESZ24"},
        {"timeframe": "5m", "start": "2020-01-01T09:30:00", "file": "data/prices.csv"},
        {"rule": "Config(fast=10, kind='ema')", "style": "mean reversion", "name": "strategy12"},
        {"universe": ["AAPL", "BRK.B"], "sector": "Basic Materials", "market": "沪深"},
    ],
)
def test_ordinary_parameters_stay_readable(params):
    assert sanitize_params(params) == params


def test_random_keys_are_not_stored():
    generator = random.Random(0)
    alphabets = [string.ascii_letters + string.digits, string.hexdigits[:16], string.ascii_letters]
    for alphabet, length in itertools.product(alphabets, (16, 20, 40)):
        keys = ["".join(generator.choices(alphabet, k=length)) for _ in range(300)]
        assert [key for key in keys if sanitize_params({"x": key})["x"] == key] == []


def test_credentials_in_ids_names_and_replay_errors_are_not_stored(repo):
    repo.write_tests("""
        PRICES = 100 * (1 + add_dates(make_noise(1))).cumprod()

        def trade(prices):
            if not prices.equals(PRICES): raise KeyError("login failed with " + "sword" + "fish")
            return np.sign(prices.diff()).shift() * prices.pct_change()

        @claim
        @pytest.mark.parametrize(("pw", "flag"), [("swordfish", "--api-key swordfish")])
        def test_it(strategy_trials, pw, flag):
            strategy_trials.replay(trade, PRICES)
            for name in ("Authorization: Basic swordfish", "token=swordfish2"):
                strategy_trials.record_attempt(name=name)

        @pytest.mark.parametrize("pin", [90210])
        @pytest.mark.parametrize("vendor", [{"n": 5, "pw": "swordfish"}], ids=str)
        def test_ids(strategy_trials, vendor, pin): strategy_trials.record_attempt()
        """)
    result = repo.run()
    assert not re.search("swordfish|-90210", read_ledger_text(repo) + str(result.report))
    assert "KeyError at test_it.py:" in str(result.report)


def test_text_that_an_earlier_release_stored_counts_once_and_is_not_copied(repo, monkeypatch):
    source = """
        from collections import namedtuple
        LOGIN = namedtuple("Login", ["user", "password"])("quant", "opensesame")
        @claim
        def test_it(strategy_trials):
            for params in ({"pw": "swordfish"}, {"cmd": "get --api-key swordfish"}):
                strategy_trials.record(make_noise(len(str(params)), 0, 15), params=params)
                strategy_trials.record_attempt(name="pruned", params=params)
            strategy_trials.record_attempt(params={"vendor": LOGIN})
        """
    repo.write_tests(source)
    with monkeypatch.context() as patch:
        patch.setattr("pytest_overfit.trials.params._conceal_value", lambda value, _: value)
        assert repo.run().claim["n_trials"] == 5
    assert "swordfish" in read_ledger_text(repo)
    result = repo.run()
    assert (result.claim["n_trials"], "swordfish" in str(result.report)) == (5, False)
    repo.run_cli("ledger", "compact")
    tables = [pq.read_table(file).to_pylist() for file in repo.list_ledger_files("*.parquet")]
    assert "swordfish" not in str(tables)


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("mysql://u:p@ss/w@db:3306/x", "mysql://<hidden>@db:3306/x"),
        ("https://h/a?apikey=abc&n=1", "https://h/a?apikey=<hidden>&n=1"),
        ("db_pass=abc low_pass=ema", "db_pass=<hidden> low_pass=ema"),
        ("Server=x;Pwd=abc;", "Server=x;Pwd=<hidden>;"),
        ("{'password': 'a b', 'token': 'BTC'}", "{'password': <hidden>, 'token': 'BTC'}"),
        ("Bearer abcdefghijklmnopqrst", "Bearer <hidden>"),
        ("/project/data/a.csv", "data/a.csv"),
        ("5-/project/a.csv]", "5-a.csv]"),
        *[(text, text) for text in ("BTC/USD", "/ES", "1/2/2020", "s3://b/k/x", "../a/b/c")],
    ],
)
def test_redact_text_masks_credentials_and_paths(text, redacted):
    assert redact_text(text, Path("/project")) == redacted


@pytest.mark.parametrize(
    "path", ["/mnt/Jo Doe/a.csv", r"C:\Users\Jo\a.csv", "sqlite:////mnt/Jo/a.csv"]
)
def test_external_path_keeps_only_its_basename(path):
    redacted = redact_text(path, Path("/project"))
    assert (redacted.endswith(">/a.csv"), "Jo" in redacted) == (True, False)
    assert redact_text(path.replace("Jo", "Al"), Path("/project")) != redacted
