import contextlib
import json
import os
import pty
import subprocess
import sys
import termios

import jsonschema
import numpy as np
import pandas as pd
import pytest
import yaml

from pytest_overfit import evaluate

FRAME = pd.DataFrame(
    np.random.default_rng(0).normal(0, 0.01, (400, 8)),
    pd.bdate_range("2020", periods=400),
    list("abcdefgh"),
)
FRAME["c"] += 0.0018 - FRAME["c"].mean()


@pytest.fixture
def data(repo):
    FRAME.to_csv(repo.path / "r.csv")
    return repo


def test_file_library_and_plugin_agree_and_only_record_writes(data):
    result, expected = data.run_cli("check", "r.csv"), evaluate(FRAME)
    assert (result.ret, result.claim["trial"], data.list_ledger_files()) == (0, "c", [])
    assert result.claim["fwer"] == pytest.approx(expected.fwer, rel=1e-6)
    data.run_cli("check", "r.csv", "--record")
    assert data.run_cli("check", "r.csv", "--column=c").claim["n_trials"] == 8
    assert data.run_cli("check", "r.csv", "--column=c", "--no-ledger").claim["n_trials"] == 1
    data.write_tests("@claim\ndef test_file(strategy_trials): strategy_trials.record_many('r.csv')")
    assert data.run().claim["fwer"] == result.claim["fwer"]


def test_nonexistent_ledger_path_is_an_error(data):
    result = data.run_cli("check", "r.csv", "--ledger=typo")
    assert (result.ret, "there is no ledger" in result.text) == (2, True)
    assert data.run_cli("check", "r.csv", "--ledger=new", "--record").ret == 0
    assert data.run_cli("check", "r.csv", "--ledger=new").ret == 0


def test_select_team_and_equity(data):
    data.write_policy("teams: {strict: {paths: [elsewhere], max_fwer: 1e-5}}")
    assert data.run_cli("check", "r.csv", "--select=a").ret == 1
    assert data.run_cli("check", "r.csv", "--team=strict").ret == 1
    curve = pd.DataFrame(
        {"Equity": (1 + FRAME.c).cumprod(), "DrawdownPct": 0.1, "DrawdownDuration": "3 days"}
    )
    curve.to_csv(data.path / "curve.csv")
    assert "--equity" in data.run_cli("check", "curve.csv").text
    assert data.run_cli("check", "curve.csv", "--equity").claim["sharpe"] == pytest.approx(
        evaluate(FRAME.c[1:]).sharpe
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["check", "absent.csv"], "No such file"),
        (["check", "r.csv", "--column=cc"], "did you mean 'c'"),
        (["check", "r.csv", "--select=z"], "no trial is called"),
        (["check", "r.csv", "--team=z"], "no team"),
        (["check", "r.csv", "--periods-per-year=-1"], "periods_per_year"),
        (["check", "--html", "r.csv"], "is its path missing"),
        (["check", "--equity"], "needs a FILE"),
        (["ledger", "list"], "no ledger"),
        (["ledger", "merge", "absent"], "no ledger"),
        (["ledger", "retire", "--reason=x"], "which trials"),
        (["lint", "--base=absent"], "git"),
        (["lint", "--plugin=absent"], "cannot load plugin"),
    ],
)
def test_bad_input_is_one_message_and_exit_code_2(data, args, message):
    result = data.run_cli(*args)
    assert (result.ret, len(result.errlines)) == (2, 1)
    assert message in result.text


def test_init_gives_a_working_start_and_overwrites_nothing(repo):
    assert repo.run_cli("init").ret == 0
    assert (repo.path / "pytest.ini").read_text() == "[pytest]\n"
    repo.write_sweep("range(20)", "[7]")
    assert (repo.run("--overfit-report").ret, repo.run_cli("lint").ret) == (0, 0)
    repo.write_policy("# mine")
    assert (repo.run_cli("init").ret, (repo.path / "overfit.yaml").read_text()) == (2, "# mine")


def test_policy_show_gives_each_value_and_its_source(repo):
    repo.write_policy(
        "defaults: {max_fwer: 0.04}\nlocked: [max_fwer]\nteams:\n  a: {paths: [a], min_dsr: 0.9}"
    )
    repo.write_sweep("@claim", "@pytest.mark.assert_not_overfit(max_trials=50)", "a/test_a.py")
    repo.run_cli("policy", "show", "a/test_a.py::test_sweep").stdout.fnmatch_lines(
        [
            "max_fwer * 0.04 * overfit.yaml:1 (defaults), locked at overfit.yaml:2",
            "min_dsr * 0.9 * overfit.yaml:4 (team a)",
            "max_trials * 50 * a/test_a.py:* (marker)",
        ]
    )


def test_the_schema_accepts_good_policies_and_rejects_bad_ones(repo):
    schema = json.loads(repo.run_cli("policy", "schema").stdout.str())
    repo.run_cli("init")
    jsonschema.validate(yaml.safe_load((repo.path / "overfit.yaml").read_text()), schema)
    for bad in ({"defaults": {"max_fwer": 2}}, {"default": {}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(bad, schema)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "pytest_overfit", "check", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--equity" in process.stdout
    assert "numpy" not in process.stderr


@pytest.mark.parametrize(("ci", "shown"), [("", True), ("true", False)])
def test_progress_shows_on_a_terminal_but_not_in_ci(data, ci, shown):
    script = (
        "from pytest_overfit.utils import progress; progress.PROGRESS_DELAY_SECONDS = 0;"
        "from pytest_overfit.cli.main import main; main(['check', 'r.csv'])"
    )
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with subprocess.Popen(
        [sys.executable, "-c", script],
        stdout=subprocess.DEVNULL,
        stderr=terminal,
        env=os.environ | {"CI": ci},
    ):
        os.close(terminal)
        output = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                output += chunk
    os.close(screen)
    assert (b"simulating the null" in output) == shown


def test_each_policy_error_is_printed_on_its_own_line(repo):
    repo.write_policy("defaults:\n  max_fwer: 5\n  min_dsr: 7")
    assert [line.split()[1] for line in repo.run_cli("policy", "show").errlines] == [
        "overfit.yaml:2:",
        "overfit.yaml:3:",
    ]
