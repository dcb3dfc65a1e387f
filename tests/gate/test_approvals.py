"""Approval, monitoring and withdrawal of a claim, through pytest and the command line."""

import json
import shutil

import pytest

from pytest_overfit.cli.decide import run_pytest

CLAIM_ID = "test_it.py::test_it"
CLAIM_SOURCE = """
history = add_dates(np.concatenate([make_noise(1, {t}, 1000), make_noise(2, {oos_t}, 1500)]))

@claim
def test_it(strategy_trials):
    returns = history[:{end}].copy()
    {edit}
    strategy_trials.record(returns, name="carry")
"""
SWEEP_SOURCE = """
def test_other_sweep(strategy_trials):
    strategy_trials.record_many({i: make_noise(i + 10) for i in range(200)})
"""


def write_claim(repo, t=2.6, oos_t=3.0, end=1000, edit="", name="test_it.py"):
    repo.write_tests(CLAIM_SOURCE.format(t=t, oos_t=oos_t, end=end, edit=edit), name)


def get_metrics(claim):
    return {key: claim[key] for key in ("status", "n_trials", "sharpe", "fwer", "n_observations")}


def list_failed_checks(result):
    return [check["name"] for check in result.claim["checks"] if check["outcome"] == "failed"]


def get_findings(result):
    return {finding["name"]: finding["message"] for finding in result.report["findings"]}


@pytest.fixture
def approved_repo(repo):
    write_claim(repo)
    repo.commit()
    repo.verdict = get_metrics(repo.run().claim)
    assert repo.run_cli("approve", CLAIM_ID, "--by", "risk committee").ret == 0
    return repo


def test_approved_verdict_ignores_new_trials_and_counts_against_new_claims(approved_repo):
    approved_repo.write_tests(
        SWEEP_SOURCE
        + "@claim\ndef test_new(strategy_trials): strategy_trials.record(make_noise(3, 2.6))",
        "test_more.py",
    )
    result = approved_repo.run("--overfit-report")
    old, new = result.report["claims"]
    assert (get_metrics(old), new["status"], new["n_trials"]) == (
        approved_repo.verdict,
        "blocked",
        202,
    )
    assert get_metrics(approved_repo.run_cli("check").claim) == approved_repo.verdict
    assert "risk committee" in result.text


@pytest.mark.parametrize("change", ["rename", "compact", "merge", "leverage", "shards", "roll"])
def test_approval_survives_equivalent_changes(approved_repo, change):
    approved_repo.write_tests(SWEEP_SOURCE, "test_more.py")
    if change == "rename":
        (approved_repo.path / "test_it.py").rename(approved_repo.path / "test_carry.py")
    elif change == "compact":
        approved_repo.run_cli("ledger", "compact")
    elif change == "merge":
        shutil.move(approved_repo.path / ".overfit", approved_repo.path / "old")
        approved_repo.run_cli("ledger", "merge", "old")
    elif change == "leverage":
        write_claim(approved_repo, end=1200, edit="returns *= 3")
    elif change == "roll":
        write_claim(approved_repo, end=2100, edit="returns = returns[900:]")
    if change == "shards":
        for file in ("test_it.py", "test_more.py"):
            approved_repo.run("--overfit-mode=record", file)
    result = approved_repo.run_cli("check") if change == "shards" else approved_repo.run()
    assert get_metrics(result.claim) == pytest.approx(approved_repo.verdict)


@pytest.mark.parametrize("shift", [0.03, -0.03])
def test_changed_returns_invalidate_approval_and_report_changed_periods(approved_repo, shift):
    write_claim(approved_repo, edit=f"returns.iloc[[5, 9, 20]] += [{shift}, 3 * {shift}, {shift}]")
    approved_repo.write_tests(SWEEP_SOURCE, "test_more.py")
    result = approved_repo.run()
    assert list_failed_checks(result)[-1] == "approval-lapsed"
    assert (
        "3 periods from 2015-01-08 to 2015-01-29, most on 2015-01-14"
        in get_findings(result)["approval-lapsed"]
    )


def test_out_of_sample_alarm_persists_until_retired(approved_repo):
    write_claim(approved_repo, end=2500)
    assert approved_repo.run().ret == 0
    write_claim(approved_repo, oos_t=-5, end=2500)
    result = approved_repo.run()
    assert (list_failed_checks(result), "withdraw" in result.text) == (["watch"], True)
    for overrides in ({"oos_t": -5, "end": 1000}, {"oos_t": 3.0, "end": 2500}):
        write_claim(approved_repo, **overrides)
        result = approved_repo.run()
        assert list_failed_checks(result) == ["watch"]
    assert "--superseded" in result.text
    approved_repo.run_cli(
        "ledger", "retire", f"--test={CLAIM_ID}", "--superseded", "--reason=bad ticks"
    )
    assert approved_repo.run().ret == 0


@pytest.mark.parametrize("fee", [2e-5, 3e-4])
@pytest.mark.parametrize("name", ["test_it.py", "test_renamed.py"])
def test_fee_and_rename_do_not_clear_alarm(approved_repo, fee, name):
    (approved_repo.path / "test_it.py").unlink()
    write_claim(approved_repo, oos_t=-5, end=2500, edit=f"returns -= {fee}", name=name)
    failed = list_failed_checks(approved_repo.run())
    assert ("watch" in failed, "approval-lapsed" in failed) == (True, fee > 2e-5)


@pytest.mark.parametrize("is_withdrawn", [False, True])
def test_second_approval_does_not_clear_alarm(repo, is_withdrawn):
    source = "add_dates(np.concatenate([make_noise(1, 10, 3000), make_noise(2, -4, 400)]))"
    test = "@claim\ndef test_it(strategy_trials): strategy_trials.record({}[:{}])"
    for end in (3000, 3100):
        repo.write_tests(test.format(source, end))
        repo.run()
        assert repo.run_cli("approve", CLAIM_ID, "--by=risk").ret == 0
    repo.write_tests(test.format(source, 3400))
    assert list_failed_checks(repo.run()) == ["watch"]
    if is_withdrawn:
        repo.run_cli("withdraw", CLAIM_ID, "--reason=alarm")
    result = repo.run_cli("approve", CLAIM_ID, "--by=risk")
    assert (result.ret, "contradict the forecast" in result.text) == (1, True)


def test_approval_under_looser_policy_is_rejected_or_flagged(repo):
    repo.write_policy("defaults: {max_fwer: 0.05}")
    write_claim(repo, t=1)
    repo.run()
    repo.commit()
    repo.run_git("checkout", "-b", "work")
    repo.write("lax.yaml", "defaults: {max_fwer: 0.9}")
    assert (
        "own policy is stricter"
        in repo.run_cli("approve", CLAIM_ID, "--by=me", "--policy=lax.yaml").text
    )
    repo.write_policy("defaults: {max_fwer: 0.9}")
    assert repo.run_cli("approve", CLAIM_ID, "--by=me").ret == 0
    repo.write_policy("defaults: {max_fwer: 0.05}")
    assert run_lint(repo, "--base=main")["threshold-loosened"] == "error"


def test_monitoring_uses_approved_factors(repo):
    market = (
        "market = add_dates(np.concatenate([make_noise(5, 0, 1000), make_noise(6, 15, 1500)]))\n"
    )
    source = market + "market.rename('market').to_csv('market.csv')\n"
    repo.write_policy("defaults: {factors: market.csv}")
    for end in (1000, 2500):
        repo.write_tests(
            source + CLAIM_SOURCE.format(t=3, oos_t=-5, end=end, edit=f"returns += market[:{end}]")
        )
        result = repo.run()
        assert repo.run_cli("approve", CLAIM_ID, "--by=risk").ret == (end == 2500)
    assert list_failed_checks(result) == ["watch"]
    repo.write_tests((repo.path / "test_it.py").read_text().replace("market.csv", "moved.csv"))
    (repo.path / "market.csv").unlink()
    repo.write_policy("defaults: {factors: moved.csv}")
    assert list_failed_checks(repo.run()) == ["watch"]


def test_approve_requires_current_passing_verdict(repo):
    write_claim(repo, t=1)
    repo.run()
    assert repo.run_cli("approve", CLAIM_ID, "--by=risk").ret == 1
    ledger_files = repo.list_ledger_files()
    assert "did you mean" in repo.run_cli("approve", CLAIM_ID + "s", "--by=risk").text
    assert repo.run_cli("approve", CLAIM_ID, "--by= ").ret == 2
    assert repo.list_ledger_files() == ledger_files


def test_approve_reruns_the_tests(repo, monkeypatch):
    monkeypatch.setattr("pytest_overfit.cli.decide.run_pytest", run_pytest)
    write_claim(repo, t="float(open('config.txt').read())")
    repo.write("config.txt", "4")
    assert repo.run().ret == 0
    repo.write("config.txt", "1")
    result = repo.run_cli("approve", CLAIM_ID, "--by=risk")
    assert (result.ret, "BLOCKED" in result.text) == (1, True)


def test_approve_refuses_failing_tests(approved_repo):
    write_claim(approved_repo, edit="assert False")
    assert (
        "the tests of test_it.py::test_it fail"
        in approved_repo.run_cli("approve", CLAIM_ID, "--by=a").text
    )


def test_approved_claim_is_waived_until_waiver_expires(repo):
    waiver = "waivers: [{{claim: '{}', check: max_fwer, reason: r, approved_by: b, expires: {}}}]"
    repo.write_policy(waiver.format(CLAIM_ID, "2999-01-01"))
    write_claim(repo, t=1)
    repo.run()
    assert repo.run_cli("approve", CLAIM_ID, "--by=risk").ret == 0
    assert repo.run().claim["status"] == "waived"
    repo.write_policy(waiver.format(CLAIM_ID, "2001-01-01"))
    assert repo.run().claim["status"] == "blocked"


def test_tightened_policy_is_reported_for_approved_claim(approved_repo):
    approved_repo.write_policy("defaults: {max_fwer: 0.001}")
    result = approved_repo.run()
    assert result.ret == 0
    assert "misses" in get_findings(result)["policy-tightened"]
    approved_repo.write_policy("defaults: {max_fwer: 0.2}")
    assert get_findings(approved_repo.run()) == {}


def test_approval_does_not_apply_to_another_claim(approved_repo):
    approved_repo.write_tests(SWEEP_SOURCE, "test_more.py")
    write_claim(approved_repo, name="test_other.py")
    assert [claim["status"] for claim in approved_repo.run().report["claims"]] == [
        "passed",
        "blocked",
    ]
    assert approved_repo.run("test_other.py").claim["status"] == "blocked"


def run_lint(repo, *args):
    return {
        f["name"]: f["severity"]
        for f in json.loads(repo.run_cli("lint", "--format=json", *args).stdout.str())["findings"]
    }


def test_withdrawn_claim_can_be_deleted_and_its_trials_still_count(repo):
    repo.write_policy(
        "require_claims: true\nteams: {a: {paths: ['test_i*.py']}}\n"
        "waivers: [{claim: 'test_it.py::test_sweep',"
        " check: min_dsr, reason: r, approved_by: b, expires: 2999-01-01}]"
    )
    repo.write_sweep()
    assert repo.run().ret == 1
    repo.commit()
    repo.run_git("checkout", "-b", "work")
    assert (
        repo.run_cli("withdraw", "test_it.py::test_sweep", "--reason=no edge after costs").ret == 0
    )
    result = repo.run("--overfit-report")
    assert (result.ret, result.claim["status"], result.claim["passed"]) == (0, "withdrawn", False)

    (repo.path / "test_it.py").unlink()
    repo.write("test_plain.py", "def test_plain(): pass")
    result = repo.run("--overfit-report")
    assert (result.ret, "has 1 withdrawn claim; see" in result.text) == (0, True)
    assert "no edge after costs" in repo.run_cli("status").text
    assert run_lint(repo, "--base=main") == {"claim-withdrawn": "warning"}
    assert repo.run_cli("check").ret == 0
    repo.write_sweep("range(20)", "[7]", "test_idea.py")
    assert (repo.run().ret, repo.run().claim["n_trials"]) == (1, 20)


def test_new_trials_reactivate_withdrawn_claim(approved_repo):
    approved_repo.run_cli("withdraw", CLAIM_ID, "--reason=done")
    assert approved_repo.run().claim["status"] == "withdrawn"
    write_claim(approved_repo, t=0.5)
    assert approved_repo.run().claim["status"] == "blocked"


def test_report_lists_previous_verdicts(repo):
    for t in (0.5, 0.5, 4):
        write_claim(repo, t=t)
        repo.run()
    assert [old["status"] for old in repo.run().claim["earlier_verdicts"]] == ["blocked"]


@pytest.mark.parametrize("is_merged", [False, True])
def test_withdrawal_covers_only_the_trials_that_it_names(repo, is_merged):
    """The sweep is older than the withdrawal, whether it is in this ledger or on a branch."""
    repo.write_sweep(name="test_sweep.py")
    repo.run(*["--overfit-ledger=branch"] * is_merged)
    (repo.path / "test_sweep.py").unlink()
    write_claim(repo, t=1)
    repo.run()
    repo.run_cli("withdraw", CLAIM_ID, "--reason=no edge")
    if is_merged:
        repo.run_cli("ledger", "merge", "branch")
    assert repo.run().claim["status"] == "withdrawn"
    repo.write_tests(
        "@claim\ndef test_it(strategy_trials):\n"
        "    strategy_trials.record(make_trial(7), params={'i': 7})"
    )
    assert repo.run().claim["status"] == "blocked"
