"""Incumbents, incremental claims and the status page, through real runs."""

import json

import numpy as np
import pandas as pd
import pytest

MARKET = """
LENGTH = int(os.environ.get("LENGTH", 1500))

def make_strategy(seed, t=6.0, later_t=6.0):
    values = np.append(make_noise(seed, t, 1500), make_noise(seed + 100, later_t, 1500))
    return add_dates(values[:LENGTH])

@claim(family="first")
def test_first(strategy_trials):
    strategy_trials.record(make_strategy(1, later_t=float(os.environ.get("LATER_T", 6))))
"""
FIRST, SECOND = "test_it.py::test_first", "test_it.py::test_second"


def write_second(repo, options, returns, market=MARKET):
    repo.write_tests(
        f"{market}\n@claim({options})\n"
        f"def test_second(strategy_trials):\n    strategy_trials.record({returns})\n"
    )


def approve(repo, name=FIRST):
    repo.run()
    result = repo.run_cli("approve", name, "--by", "risk committee")
    assert result.ret == 0, result.text


def judge_second(repo, *args):
    result = repo.run("--overfit-report", *args)
    (claim,) = (claim for claim in result.report["claims"] if claim["id"] == SECOND)
    return claim, [check["name"] for check in claim["checks"] if check["outcome"] == "failed"]


@pytest.mark.parametrize(
    ("returns", "failed"),
    [
        ("make_strategy(1) + 0.3 * make_strategy(2, 4.5)", []),
        ("make_strategy(1) + 0.3 * make_strategy(2, 1)", ["max_fwer", "min_dsr"]),
        ("2 * make_strategy(1)", ["judged"]),
    ],
)
def test_challenger_must_beat_its_incumbent(repo, returns, failed):
    write_second(repo, f"incumbent='{FIRST}', family='first'", returns)
    claim, actual = judge_second(repo, "--overfit-html=report.html")
    assert actual[:1] == failed[:1]
    assert claim["incumbent_sharpe"] == pytest.approx(6 * (261 / 1500) ** 0.5, rel=0.01)
    assert judge_second(repo, "-k", "second")[1] == actual


def test_worthless_incumbent_lets_nothing_pass(repo):
    market = "def test_first(strategy_trials):\n    strategy_trials.record(make_noise(1, -3))\n"
    write_second(repo, f"incumbent='{FIRST}'", "make_noise(1, -1) + 0.1 * make_noise(2)", market)
    assert judge_second(repo)[1] == ["unproven-incumbent"]


def test_challenger_cannot_choose_the_dates_on_which_its_incumbent_lost(repo, monkeypatch):
    repo.write_tests(MARKET)
    approve(repo)
    monkeypatch.setenv("LENGTH", "3000")
    monkeypatch.setenv("LATER_T", "-3")
    write_second(repo, f"incumbent='{FIRST}'", "make_strategy(2, 0, 0.5)[1500:]")
    assert judge_second(repo)[1] == ["unproven-incumbent"]


def test_challenger_needs_the_benchmark_of_its_incumbent(repo):
    market = MARKET.replace("6))))", "6))), benchmark=1e-4)")
    write_second(repo, f"incumbent='{FIRST}'", "make_strategy(2, 12)", market)
    assert "benchmark= differs" in judge_second(repo)[0]["checks"][0]["detail"]


@pytest.mark.parametrize(("name", "text"), [(SECOND, "names this"), (FIRST[:-1], f"mean '{FIRST}")])
def test_invalid_incumbent_is_explained(repo, name, text):
    write_second(repo, f"incumbent='{name}'", "make_strategy(2)")
    assert text in judge_second(repo)[0]["checks"][0]["detail"]


def test_approved_challenger_outlives_its_incumbent(repo, monkeypatch):
    options = f"incumbent='{FIRST}', max_correlation=0.5, family='first'"
    write_second(repo, options, "make_strategy(1) + 0.3 * make_strategy(2)")
    approve(repo)
    approve(repo, SECOND)
    assert repo.run_cli("withdraw", FIRST, "--reason", "replaced").ret == 0
    write_second(repo, options, "make_strategy(1) + 0.3 * make_strategy(2)", MARKET.split("@")[0])
    monkeypatch.setenv("LENGTH", "3000")
    claim, failed = judge_second(repo)
    assert (failed, claim["watch"]["sharpe"] > 2.5) == ([], True)


@pytest.mark.parametrize(
    ("options", "returns", "failed"),
    [
        ("incremental=True", "make_strategy(1) + make_strategy(2, 0)", ["max_fwer"]),
        ("incremental=True", "make_strategy(1) + make_strategy(2, 5)", []),
        ("incremental=True", "(make_strategy(1) + make_strategy(2, 0)).shift()", ["max_fwer"]),
        ("max_correlation=0.6", "make_strategy(1) + make_strategy(2, 5)", ["max_correlation"]),
        ("max_correlation=0.8", "make_strategy(1) + make_strategy(2, 0)", []),
    ],
)
def test_claim_is_compared_with_the_approved_ones(repo, options, returns, failed):
    repo.write_tests(MARKET)
    approve(repo)
    write_second(repo, options, returns)
    claim, actual = judge_second(repo)
    assert actual[:1] == failed
    expected = {"claim": FIRST, "correlation": pytest.approx(0.707, abs=0.03)}
    assert claim["closest_approved"] == expected


@pytest.mark.parametrize("options", ["incremental=True", "max_correlation=0.9"])
@pytest.mark.parametrize("returns", ["add_dates(make_noise(5, 6), '2000')", "make_noise(5, 6)"])
def test_comparison_without_shared_dates_fails(repo, options, returns):
    repo.write_tests(MARKET)
    approve(repo)
    write_second(repo, options, returns)
    claim, failed = judge_second(repo)
    assert (len(failed), claim["closest_approved"]) == (1, None)
    assert "fewer than 20 periods with every approved claim" in str(claim["checks"])


def test_another_test_neither_raises_the_alarm_nor_rescales_an_approved_claim(repo, monkeypatch):
    repo.write_tests(MARKET)
    approve(repo)
    monkeypatch.setenv("LENGTH", "3000")
    copy = "\ndef test_z(strategy_trials):\n    strategy_trials.record(2 * make_strategy(1))\n"
    returns = "make_strategy(1, later_t=-9) + 0.3 * make_strategy(2)"
    write_second(repo, "incremental=True", returns, MARKET + copy)
    first, second = repo.run().report["claims"]
    assert (first["status"], first["watch"]["sharpe"] > 2) == ("passed", True)
    assert second["loadings"][FIRST] == pytest.approx(1, abs=0.05)


def test_challenger_cannot_hide_losses_after_the_dates_of_its_incumbent(repo):
    repo.write_tests(MARKET)
    approve(repo)
    losses = "add_dates(make_noise(3, -9, 1500), '2021')"
    write_second(repo, f"incumbent='{FIRST}'", f"pd.concat([make_strategy(2, 10), {losses}])")
    assert judge_second(repo)[1] == ["unproven-incumbent"]


def test_status_survives_factors_that_no_longer_cover_an_approval(repo):
    repo.write_policy("defaults: {factors: factors.csv}")
    factors = pd.Series(np.random.default_rng(9).normal(0, 0.01, 2000), name="market")
    factors.index = pd.bdate_range("2015", periods=2000, name="date")
    factors.to_csv(repo.path / "factors.csv")
    repo.write_tests(MARKET)
    approve(repo)
    factors[1600:].to_csv(repo.path / "factors.csv")
    assert read_status(repo)[0]["claims"][0]["watch"] == "needs its factors file"


def test_longer_copy_of_an_approved_claim_adds_nothing(repo):
    repo.write_tests(MARKET)
    approve(repo)
    earlier = "add_dates(make_noise(7, 9, 1200), '2010-01-01')"
    copy = f"pd.concat([{earlier}, make_strategy(1) + 0.2 * make_strategy(2, 0)])"
    write_second(repo, "incremental=True", copy)
    assert "max_fwer" in judge_second(repo)[1]


def test_incremental_claim_is_monitored_on_its_alpha(repo, monkeypatch):
    repo.write_tests(MARKET)
    approve(repo)
    write_second(repo, "incremental=True", "2 * make_strategy(1) + make_strategy(2, 6, -1)")
    approve(repo, SECOND)
    monkeypatch.setenv("LENGTH", "3000")
    claim, failed = judge_second(repo)
    assert (failed, claim["watch"]["sharpe"] < 0) == (["watch"], True)


def test_later_approval_does_not_fail_an_earlier_one(repo):
    repo.write_policy("defaults: {max_correlation: 0.5, incremental: true}")
    repo.write_tests(MARKET)
    approve(repo)
    repo.write_policy("version: 1")
    write_second(repo, "", "make_strategy(1) + make_strategy(2)")
    approve(repo, SECOND)
    result = repo.run()
    assert (result.ret, result.claim["closest_approved"]["claim"]) == (0, SECOND)


def test_marker_may_raise_the_cost_and_not_lower_it(repo):
    repo.write_policy("defaults: {cost: 0.0001}")
    market = MARKET.split("@")[0]
    write_second(repo, "cost=0.0005", "make_strategy(1), turnover=0.1", market)
    assert judge_second(repo)[0]["cost"] == 0.0005
    write_second(repo, "cost=0.0", "make_strategy(1), turnover=0.1", market)
    result = repo.run()
    assert (result.ret != 0, "loosens 0.0001" in result.text) == (True, True)


@pytest.fixture
def firm(repo, monkeypatch):
    """Two approved claims, of which the second in order has since failed, and a blocked one."""
    repo.write_policy("""
        teams: {macro: {paths: [test_it.py]}}
        waivers:
          - claim: test_it.py::test_a
            check: watch
            reason: a hedge
            approved_by: <b>cro
            expires: 2099-01-01
        """)
    repo.write_tests(
        MARKET + "\n@claim\ndef test_a(strategy_trials):\n"
        "    strategy_trials.record(make_strategy(2))\n"
        "@claim\ndef test_noise(strategy_trials):\n"
        "    strategy_trials.record_many({str(i): make_strategy(i, 0, 0) for i in range(5, 9)})\n"
    )
    approve(repo)
    approve(repo, "test_it.py::test_a")
    monkeypatch.setenv("LENGTH", "3000")
    monkeypatch.setenv("LATER_T", "-1")
    repo.result = repo.run("--overfit-report")
    return repo


def read_status(repo, *args):
    result = repo.run_cli("status", "--json", repo.path / "status.json", *args)
    assert result.ret == 0, result.text
    return json.loads((repo.path / "status.json").read_text()), result


def test_status_puts_the_failed_claim_first(firm):
    files = firm.list_ledger_files()
    status, result = read_status(firm, "--markdown", "status.md")
    first, blocked, sound = status["claims"]
    assert (first["id"], first["team"], first["approver"]) == (FIRST, "macro", "risk committee")
    assert first["attention"][0] == "forecast contradicted"
    assert first["out_of_sample_sharpe"] == pytest.approx(-((261 / 1500) ** 0.5), rel=0.01)
    assert first["forecast_sharpe"] == firm.result.claim["watch"]["forecast_sharpe"]
    assert (blocked["state"], blocked["findings"][0]) == ("blocked", "max_fwer")
    assert (sound["attention"], sound["waivers"][0]["expires"]) == ([], "2099-01-01")
    (team,) = status["teams"]
    assert [team[key] for key in ("trials", "claims", "approvals", "outcomes")] == [6, 3, 2, 2]
    assert team["k_eff"] == pytest.approx(6, rel=0.1)
    portfolio = status["portfolio"]
    assert portfolio["effective_strategies"] == pytest.approx(2, abs=0.01)
    for curve, t in (("in_sample", 12), ("out_of_sample", 5)):
        assert portfolio[curve]["sharpe"] == pytest.approx(t * np.sqrt(261 / 3000), rel=0.05)
    assert max(map(len, result.outlines)) <= 100
    assert "&lt;b&gt;cro" in (firm.path / "status.md").read_text()
    assert firm.list_ledger_files() == files
    assert "FWER OOS" in firm.result.text
    assert "<1e-6 -0.42" in firm.result.text


def test_status_needs_only_the_ledger(firm):
    expected, _ = read_status(firm)
    (firm.path / "test_it.py").unlink()
    firm.write_policy("defaults: {max_loss: 0.1}")
    expected["claims"][2]["waivers"] = []
    actual, _ = read_status(firm)
    assert actual | {"provenance": None} == expected | {"provenance": None}


def test_status_follows_renames_and_withdrawals(firm):
    file = firm.path / "test_it.py"
    file.write_text(file.read_text().replace("test_a(", "test_b("))
    firm.run()
    assert firm.run_cli("withdraw", FIRST, "--reason", "failed").ret == 0
    status, _ = read_status(firm)
    states = [(claim["id"].partition("::")[2], claim["state"]) for claim in status["claims"]]
    assert states == [
        ("test_noise", "blocked"),
        ("test_b", "approved"),
        ("test_first", "withdrawn"),
    ]
    assert [status["teams"][0][key] for key in ("approvals", "withdrawals", "outcomes")] == [
        2,
        1,
        2,
    ]


def test_status_lists_a_claim_once_after_a_second_approval_and_flags_a_deleted_test(firm):
    file = firm.path / "test_it.py"
    source = file.read_text().replace("test_a(", "test_b(")
    file.write_text(source)
    approve(firm, "test_it.py::test_b")
    file.write_text(source.replace("def test_b(", "def record_b("))
    firm.run()
    claims = {claim["id"].partition("::")[2]: claim for claim in read_status(firm)[0]["claims"]}
    assert claims.keys() == {"test_first", "test_b", "test_noise"}
    assert claims["test_b"]["attention"] == ["its test is gone"]


def test_status_without_a_ledger_is_an_error(repo):
    result = repo.run_cli("status")
    assert (result.ret, "there is no ledger" in result.text) == (2, True)


@pytest.mark.slow
def test_status_page_renders_in_a_browser(open_page, firm):
    read_status(firm, "--html", "status.html")
    for width in (1200, 380):
        page = open_page(firm.path / "status.html", width)
        assert page.title() == "Status: 3 claims, 2 to look at"
        assert (page.locator("img").count(), page.locator("b").count()) == (3, 0)
