import pytest

from pytest_overfit.analysis.power_analysis import PowerAnalysis

CLAIMS = 40


@pytest.fixture
def many(repo, monkeypatch):
    monkeypatch.setenv("CI", "true")  # There pytest does not trim its short summary.
    test = "@claim\ndef test_{0}(strategy_trials): strategy_trials.record(make_noise({0}, {1}))\n"
    repo.write_tests("".join(test.format(i, 6 * (i < 5)) for i in range(CLAIMS)))
    return repo


@pytest.mark.parametrize(("options", "lines"), [((), 24), (("--overfit-report",), 50)])
def test_many_claims_fit_a_screen_and_only_what_is_shown_is_computed(
    many, monkeypatch, options, lines
):
    asked_questions = set()
    monkeypatch.setattr(
        PowerAnalysis, "sharpe_to_pass", property(lambda self: asked_questions.add(self) or 2.0)
    )
    result = many.pytester.runpytest_inprocess("-q", *options)
    result.assert_outcomes(passed=CLAIMS + 5, failed=CLAIMS - 5)
    assert len(result.outlines) <= lines
    assert "35 more claims (30 blocked, 5 passed)" in result.stdout.str()
    assert len(asked_questions) == 1


def test_verbose_shows_every_claim(many):
    text = many.pytester.runpytest_inprocess("-v").stdout.str()
    assert text.count("To pass it needs") == text.count("\nBLOCKED") == CLAIMS - 5
