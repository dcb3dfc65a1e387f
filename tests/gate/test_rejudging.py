"""An approved claim is judged again on every run."""

import pytest

from pytest_overfit import Ledger
from tests.gate.test_approvals import CLAIM_ID, get_findings, list_failed_checks

SOURCE = """
history = add_dates(make_noise(1, {t}, {length}))

@claim
def test_it(strategy_trials):
    returns, options = history[:{end}].copy(), dict(turnover=0.02)
    {edit}
    strategy_trials.record(returns, name="carry", **options)
"""
POLICY = "defaults: {cost: 0.001}\nlocked: [max_fwer]"
SWEEP = """
def test_sweep(strategy_trials):
    trials = {{i: add_dates(make_noise(i + 10, 0, 1500))[:1000] for i in range(199)}}
    trials["best"] = add_dates(make_noise(1, 3, 1500))[:1000] + {shift}
    strategy_trials.record_many(trials, family="{family}")
"""


def write_claim(repo, edit="", end=1000, t=3, length=1500, name="test_it.py"):
    repo.write_tests(SOURCE.format(edit=edit, end=end, t=t, length=length), name)


def approve(repo):
    repo.run()
    result = repo.run_cli("approve", CLAIM_ID, "--by=risk")
    assert result.ret == 0, result.text
    return result


@pytest.fixture
def approved_repo(repo):
    repo.write_policy(POLICY)
    write_claim(repo)
    approve(repo)
    return repo


def test_corrected_turnover_is_charged(approved_repo):
    write_claim(approved_repo, "options['turnover'] = 2.0", end=1200)
    result = approved_repo.run("--overfit-report")
    costs = next(q for q in result.claim["questions"] if q["name"] == "costs")
    assert (result.ret, costs["answer"], result.claim["n_observations"]) == (1, "No.", 1000)
    assert result.claim["sharpe"] < 0 < result.claim["approved"]["sharpe"]
    assert "It was approved with Sharpe" in result.text


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("defaults: {cost: 0.04}", "blocked"),
        ("defaults: {cost: 0.001, factors: factor.csv}", "blocked"),
        ("defaults: {cost: 0.001, max_fwer: 0.001}\nlocked: [max_fwer]", "blocked"),
        ("defaults: {cost: 0.001, min_sharpe: 3}\nlocked: [min_sharpe]", "blocked"),
        ("defaults: {cost: 0.001, prior_trials: 5000}\nlocked: [max_fwer]", "blocked"),
        ("defaults: {cost: 0.001, max_fwer: 0.001}", "passed"),
    ],
)
def test_todays_costs_factors_and_locked_thresholds_apply(approved_repo, policy, expected):
    factor = "(history + add_dates(make_noise(2, 1, 1500)) / 3).rename('f').to_csv('factor.csv')"
    write_claim(approved_repo, factor)
    approved_repo.write_policy(policy)
    assert approved_repo.run().claim["status"] == expected


def test_margin_does_not_apply_to_a_limit_that_the_approved_figure_misses(approved_repo):
    limit = round(0.8 * approved_repo.run().claim["fwer"], 6)
    approved_repo.write_policy(
        f"defaults: {{cost: 0.001, max_fwer: {limit:f}}}\nlocked: [max_fwer]"
    )
    assert list_failed_checks(approved_repo.run()) == ["max_fwer"]


@pytest.mark.parametrize(("family", "shift"), [("default", 0), ("other", 0), ("other", 1e-4)])
def test_earlier_sweep_counts_once_it_is_merged(repo, family, shift):
    repo.write_tests(SWEEP.format(family=family, shift=shift), "test_sweep.py")
    repo.run("--overfit-ledger=branch")
    (repo.path / "test_sweep.py").unlink()
    write_claim(repo)
    Ledger().recorder("other").record_attempt(name="known at the approval")
    approve(repo)
    repo.run_cli("ledger", "merge", "branch")
    claim = repo.run().claim
    assert (claim["status"], claim["approved"]["n_trials"]) == ("blocked", 1)
    assert claim["n_trials"] >= 200


def test_rivals_are_judged_on_the_approved_dates_too(repo):
    rivals = (
        "strategy_trials.record_many({{i: (history + add_dates(make_noise(i + 9, -3, 1500)))[:{}] "
        "for i in range(30)}})"
    )
    write_claim(repo, rivals.format(1000), t=5)
    approve(repo)
    expected = repo.run().claim
    write_claim(repo, rivals.format(1500), t=5, end=1500)
    claim = repo.run().claim
    for key in ("n_trials", "k_eff", "fwer"):
        assert claim[key] == pytest.approx(expected[key])


@pytest.mark.parametrize("sign", [1, -1])
def test_revision_of_nine_days_keeps_a_marginal_approval(repo, sign):
    write_claim(repo, end=5777, length=5777, t=1.7)
    approve(repo)
    flip = f"returns.iloc[np.flatnonzero({sign} * returns > 0)[:9]] *= -1"
    write_claim(repo, flip, end=5777, length=5777, t=1.7)
    claim = repo.run().claim
    assert (claim["status"], claim["decision"]["kind"], claim["n_trials"]) == (
        "passed",
        "approved",
        1,
    )
    assert (claim["fwer"] > 0.05) == (sign > 0)


@pytest.mark.parametrize("runs_between", [False, True])
def test_renamed_and_changed_claim_is_an_error_until_withdrawn(approved_repo, runs_between):
    (approved_repo.path / "test_it.py").unlink()
    if runs_between:
        write_claim(approved_repo, name="test_new.py")
        assert approved_repo.run().ret == 0
    write_claim(approved_repo, "returns[:] = make_noise(5, 4, 1000)", name="test_new.py")
    result = approved_repo.run()
    assert (result.ret, "pytest-overfit withdraw" in result.text) == (1, True)
    assert ("approval-lapsed" in get_findings(result)) == runs_between
    approved_repo.run_cli("withdraw", CLAIM_ID, "--reason=replaced")
    assert approved_repo.run().ret == 0


def test_different_returns_can_be_approved_under_a_new_name(approved_repo):
    (approved_repo.path / "test_it.py").unlink()
    write_claim(approved_repo, "returns += 3e-4", name="test_new.py")
    assert list_failed_checks(approved_repo.run()) == ["approval-lapsed"]
    assert approved_repo.run_cli("approve", "test_new.py::test_it", "--by=risk").ret == 0
    result = approved_repo.run()
    assert (result.ret, len(result.report["decisions"])) == (0, 1)


def test_skipped_or_uncollected_claim_does_not_orphan_its_approval(approved_repo):
    approved_repo.write("test_other.py", "def test_other(): pass")
    assert approved_repo.run("test_other.py").ret == 0
    (approved_repo.path / "test_it.py").write_text(
        "import pytest\npytest.importorskip('absent')\nclaim = pytest.mark.assert_not_overfit"
    )
    assert approved_repo.run().ret == 0


@pytest.mark.parametrize(
    "edit",
    [
        "options['turnover'] = 0.001",
        "options['net'] = True",
        "options['turnover'] = np.where(np.arange(1040) < 1000, 0.02, 0)",
        "options['turnover'] = 0.001; returns.iloc[:9] = returns.iloc[:9].abs()",
    ],
)
def test_lowered_costs_do_not_flatter_the_later_returns(approved_repo, edit):
    write_claim(approved_repo, end=1040)
    assert approved_repo.run().ret == 0
    write_claim(approved_repo, edit, end=1040)
    assert list_failed_checks(approved_repo.run()) == ["turnover-lowered"]


@pytest.mark.parametrize(
    ("t", "is_selected", "expected"),
    [(5, False, "blocked"), (5, True, "passed"), (1, False, "passed")],
)
def test_new_stronger_trial_needs_its_own_approval(approved_repo, t, is_selected, expected):
    new = f"strategy_trials.record(add_dates(make_noise(8, {t}, 1000)), name='new', turnover=0)"
    write_claim(approved_repo, f"{new}; options['selected'] = {is_selected}")
    result = approved_repo.run()
    assert result.claim["status"] == expected
    assert ("'new' is new, and stronger" in result.text) == (expected == "blocked")


def test_warnings_are_shown_to_the_approver_and_stay(repo):
    edit = "returns[:] = np.concatenate([make_noise(1, 8, 2000), make_noise(2, -1, 1000)])"
    write_claim(repo, edit, end=3000, length=3000)
    assert "edge-ended" in approve(repo).text
    assert "edge-ended" in get_findings(repo.run())


def test_rolled_and_revised_window_keeps_the_approved_dates(approved_repo):
    expected = approved_repo.run().claim
    edit = "returns = 2 * returns[300:]; returns.iloc[:9] = returns.iloc[:9].abs()"
    write_claim(approved_repo, f"{edit}; options['turnover'] = 0.04", end=1300)
    claim = approved_repo.run().claim
    assert (claim["status"], claim["n_observations"]) == ("passed", 1000)
    assert claim["sharpe"] == pytest.approx(expected["sharpe"], abs=0.15)


def test_net_does_not_avoid_a_cost_that_is_set_after_the_approval(repo):
    write_claim(repo)
    approve(repo)
    repo.write_policy("defaults: {cost: 0.04}")
    write_claim(repo, "options = dict(net=True)")
    assert list_failed_checks(repo.run()) == ["turnover-lowered"]


def test_look_ahead_in_the_later_dates_fails(approved_repo):
    write_claim(approved_repo, "returns[1000:] = returns[1000:].abs()", end=1500)
    assert list_failed_checks(approved_repo.run()) == ["too-good-to-be-true"]


GRID = """
@claim
@pytest.mark.parametrize("{name}", range(3))
def test_it(strategy_trials, {name}):
    returns = np.concatenate([make_noise({name}, 4 - {name}, 1000), make_noise(9, 4 * {name}, 500)])
    returns[:{revised}] *= 0.5
    strategy_trials.record(add_dates(returns)[:{end}])
"""


@pytest.fixture
def approved_grid(repo):
    repo.write_tests(GRID.format(name="k", revised=0, end=1000))
    approve(repo)
    return repo


def test_partial_run_may_leave_out_the_approved_trial(approved_grid):
    claim = approved_grid.run("test_it.py::test_it[2]").claim
    assert (claim["status"], claim["trial"]) == ("passed", "k=0")


def test_renamed_and_revised_rivals_are_not_new(approved_grid):
    approved_grid.write_tests(GRID.format(name="lookback", revised=12, end=1500))
    claim = approved_grid.run().claim
    assert (claim["status"], claim["trial"], claim["n_trials"]) == ("passed", "lookback=0", 3)


def test_approve_reruns_every_case(approved_grid):
    result = approved_grid.run_cli("approve", CLAIM_ID, "--by=risk", "--", "-k", "2")
    assert "3 passed" in result.text
