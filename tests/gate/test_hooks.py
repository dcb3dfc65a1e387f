import pytest

CUSTOM_CHECK_SOURCE = """
from pytest_overfit import Check
def pytest_overfit_checks(claim):
    return [Check("long_enough", len(claim.returns) > {}, detail="needs more history")]
"""


@pytest.fixture
def passing_repo(repo):
    repo.write_sweep("range(20)", "[7]")
    return repo


def test_custom_check_blocks_in_pytest_and_cli(passing_repo):
    passing_repo.write("conftest.py", CUSTOM_CHECK_SOURCE.format(999))
    assert passing_repo.run().claim["status"] == "blocked"
    assert "needs more history" in passing_repo.run_cli("check", "--plugin=conftest.py").text


def test_cli_fails_if_custom_check_is_not_loaded(passing_repo):
    passing_repo.write("conftest.py", CUSTOM_CHECK_SOURCE.format(1))
    assert passing_repo.run().ret == 0
    assert "Pass --plugin conftest.py" in passing_repo.run_cli("check").text
    assert passing_repo.run_cli("check", "--plugin=conftest.py").ret == 0


@pytest.mark.slow
def test_check_loaded_only_by_workers_fails_run(passing_repo):
    (passing_repo.path / "test_it.py").rename(passing_repo.write("deep/er/test_it.py", ""))
    passing_repo.write("deep/er/conftest.py", CUSTOM_CHECK_SOURCE.format(999))
    assert passing_repo.run("-n", "1").ret == 1


def test_entry_point_plugin_applies_in_pytest_and_cli(passing_repo):
    passing_repo.write("site/firm_checks.py", CUSTOM_CHECK_SOURCE.format(999))
    passing_repo.write(
        "site/firm-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: firm\nVersion: 1\n"
    )
    passing_repo.write(
        "site/firm-1.dist-info/entry_points.txt", "[pytest_overfit]\nfirm = firm_checks\n"
    )
    passing_repo.pytester.syspathinsert(passing_repo.path / "site")
    for result in (passing_repo.run(), passing_repo.run_cli("check")):
        assert [c["name"] for c in result.claim["checks"] if c["outcome"] == "failed"] == [
            "long_enough"
        ]


@pytest.mark.parametrize("hook", ["checks(claim)", "rules()", "verdict(verdict)"])
def test_hook_exception_fails_claim(passing_repo, hook):
    passing_repo.write("conftest.py", f"def pytest_overfit_{hook}: raise KeyError('oops')")
    result = passing_repo.run()
    assert (result.ret, "oops" in result.text) == (1, True)


POLICY_CHECKS_SOURCE = """
from pytest_overfit import Requirement, Threshold
def pytest_overfit_policy_checks():
    yield Threshold("max_loss", lambda claim: -claim.returns.min(), label="worst loss")
    yield Requirement("require_dates", lambda claim: "undated" if claim.dates is None else None)
"""


def test_policy_sets_locks_and_waives_declared_check(passing_repo):
    passing_repo.write("conftest.py", POLICY_CHECKS_SOURCE)
    assert passing_repo.run().ret == 0
    passing_repo.write_policy("defaults: {max_loss: 0.01, require_dates: true}")
    for result in (passing_repo.run(), passing_repo.run_cli("check", "--plugin=conftest.py")):
        assert "worst loss 0.03 > 0.01; max_loss from overfit.yaml:1" in result.text
        assert "undated" in result.text
    assert "--plugin" in passing_repo.run_cli("check").text
    assert "max_loss" in passing_repo.run_cli("policy", "schema", "--plugin=conftest.py").text

    waiver = "claim: 'test_it.py::test_sweep', check: max_loss, reason: r, approved_by: b"
    passing_repo.write_policy(
        f"defaults: {{max_loss: 0.01}}\nwaivers: [{{{waiver}, expires: 2999-01-01}}]"
    )
    assert passing_repo.run().claim["status"] == "waived"
    passing_repo.write_policy("defaults: {max_loss: 0.01}\nlocked: [max_loss]")
    passing_repo.write_sweep("@claim", "@claim(max_loss=0.5)")
    assert "which is locked" in passing_repo.run().text


def test_check_declared_after_policy_load_is_an_error(passing_repo):
    passing_repo.write_policy("version: 1")
    (passing_repo.path / "test_it.py").rename(passing_repo.write("deep/er/test_it.py", ""))
    passing_repo.write("deep/er/conftest.py", POLICY_CHECKS_SOURCE)
    assert "declared after the policy was read" in passing_repo.run().text
