import pytest

SOURCE = """
@claim
def test_it(strategy_trials):
    strategy_trials.record(add_dates({}), name="claimed", selected=True)
    strategy_trials.record(add_dates({}), name="other")
"""
STABLE_EDGE, NO_EDGE = "make_noise(1, 4, 2500)", "make_noise(9, 0, 2500)"


@pytest.mark.parametrize(
    ("claimed", "other", "rule", "substring"),
    [
        (STABLE_EDGE, NO_EDGE, None, ""),
        ("np.r_[make_noise(1, 6, 1200), make_noise(2, 2, 1300)]", NO_EDGE, None, ""),
        (
            "np.r_[make_noise(1, 6, 1200), make_noise(2, -0.5, 1300)]",
            NO_EDGE,
            "edge-ended",
            "until 2019-",
        ),
        ("12 * make_noise(1, 2.5, 2500)", NO_EDGE, "compounds-to-a-loss", "to a loss of 9"),
        ("17 * make_noise(1, 4, 2500)", NO_EDGE, "compounds-to-a-loss", "to a loss of 9"),
        ("100 * make_noise(1, 4, 2500)", NO_EDGE, None, ""),
        (STABLE_EDGE, "make_noise(9, 60, 2500)", "too-good-to-be-true", "up to 19.4 (other)"),
    ],
)
def test_return_rules_report_only_expected_findings(repo, claimed, other, rule, substring):
    repo.write_tests(SOURCE.format(claimed, other))
    repo.write_policy("defaults: {max_fwer: 0.5}")
    result = repo.run()
    findings = result.report["findings"]
    assert [finding["name"] for finding in findings] == [rule] * bool(rule)
    assert all(substring in finding["message"] for finding in findings)
    assert result.ret == 0
    assert (f"Findings on claims that pass: {rule}." in result.text) == bool(rule)
