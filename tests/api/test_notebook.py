import dataclasses
import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from pytest_overfit import Assessment, Ledger, evaluate, replay


def make_table(t=2.3, factor_loading=0.0):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((1000, 30)) + factor_loading * rng.standard_normal((1000, 1))
    noise = (noise - noise.mean(axis=0)) / noise.std(axis=0)
    noise[:, 7] += t / 1000**0.5
    return pd.DataFrame(noise / 100, pd.bdate_range("2015", periods=1000)).add_prefix("s")


def format_text(assessment):
    return " ".join(str(assessment).split())


def test_printable_result_behaves_as_an_assessment():
    printable = evaluate(make_table())
    base = Assessment(**vars(printable))
    assert isinstance(printable, Assessment)
    assert printable == base == pickle.loads(pickle.dumps(printable)) == evaluate(make_table())
    assert printable != evaluate(make_table(3))
    assert dataclasses.asdict(printable) == dataclasses.asdict(base)
    assert str(pickle.loads(pickle.dumps(printable))) == str(printable)
    assert "trial='x'" in str(dataclasses.replace(printable, trial="x"))


def test_result_releases_input_and_imports_report_lazily():
    values = make_table().to_numpy().copy()
    reference, assessment = weakref.ref(values), evaluate(values)
    del values
    gc.collect()
    assert (reference(), assessment.trial) == (None, "7")
    code = (
        "import sys, pytest_overfit; a = pytest_overfit.evaluate([.01, -.02, .03] * 20)\n"
        "assert 'pytest_overfit.report' not in sys.modules; a._repr_html_()\n"
        "assert not {'jinja2', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("factor_loading", [0, 1.5])
def test_text_matches_cli_report(repo, factor_loading):
    make_table(1.5, factor_loading).to_csv("sweep.csv", index_label="date")
    cli_result, text = (
        repo.run_cli("check", "sweep.csv"),
        format_text(evaluate(make_table(1.5, factor_loading))),
    )
    assert text.startswith("It does not pass the default policy: FWER")
    for heading in ("The expected max", "Forecast", "Max drawdown"):
        assert text[text.index(heading) :][:55] in cli_result.text
    required = float(text.partition("needs about Sharpe ")[2].split()[0])
    assert required == pytest.approx(cli_result.claim["outlook"]["sharpe_to_pass"], rel=0.04)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("{}", "It passes overfit.yaml. The gate also counts"),
        ("{min_sharpe: 3}", "It does not pass overfit.yaml: Sharpe 2.55 < 3."),
        ("{min_sharpe: 3}", "needs about Sharpe 3.00 on this history."),
        ("{require_turnover: true}", "It does not pass overfit.yaml: no turnover"),
        ("{max_pbo: 0.5}", "Only the gate can check max_pbo."),
        ("{prior_trials: 9}", "not those that overfit.yaml judges: it sets prior_trials: 9."),
        ("{max_fwr: 1}", "policy could not be read"),
    ],
)
def test_project_policy_is_loaded_from_a_subdirectory(repo, monkeypatch, policy, expected):
    assessment = evaluate(make_table(5))
    repo.write_policy(f"defaults: {policy}")
    monkeypatch.chdir(repo.pytester.mkdir("notebooks"))
    assert expected in format_text(assessment)


def test_html_escapes_trial_names(repo):
    name = "<script>$x$</script>"
    page = BeautifulSoup(
        evaluate(make_table().rename(columns={"s7": name}))._repr_html_(), "html.parser"
    )
    assert name in page.get_text()
    assert "Is it luck?" in page.get_text()
    assert not page.select("script")


@pytest.mark.parametrize("returns", [[0.01], [0.0] * 50, [0.01, -0.01] * 4])
def test_unjudged_trial_prints_a_failure(repo, returns):
    assert format_text(evaluate(returns)).startswith("It does not pass the default policy: it is")


def test_replay_with_look_ahead_prints_a_failure(repo):
    prices = 100 * np.exp(make_table()["s0"].cumsum())
    text = format_text(replay(lambda p: np.sign(p.diff(5)) * p.pct_change(), prices))
    assert text.startswith("It does not pass the default policy: look-ahead")
    assert "Did it see the future? Yes." in text


def test_copy_of_a_leaking_trial_has_look_ahead_in_every_interface(repo):
    repo.write_tests("""
        prices = 100 * np.exp(add_dates(make_noise(0)).cumsum())
        def trade_with_leak(prices): return np.sign(prices.diff(5)) * prices.pct_change()
        def test_replay(strategy_trials): strategy_trials.replay(trade_with_leak, prices)
        @claim
        def test_copy(strategy_trials):
            strategy_trials.record(trade_with_leak(prices) - 1e-4, name="copy")
        """)
    claim = repo.run().claim
    assert [c["name"] for c in claim["checks"] if c["outcome"] == "failed"] == ["look_ahead"]
    assert (claim["questions"][1]["answer"], bool(claim["look_ahead"])) == ("Yes.", True)
    assessment = evaluate(Ledger().trials(), selected="copy")
    assert format_text(assessment).startswith("It does not pass the default policy: look-ahead")
    assert (assessment.look_ahead, assessment.fwer) == (claim["look_ahead"], 1)
