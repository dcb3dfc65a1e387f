import runpy
import shutil
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(repo, name, *args):
    shutil.copytree(
        EXAMPLES / name,
        repo.path,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns(".*", "__pycache__"),
    )
    result = repo.run(*args, isolated=True)
    assert not [f for f in result.report["findings"] if f["severity"] == "error"]
    return result


@pytest.mark.slow
def test_the_crossover_is_blocked(repo, assert_matches_golden):
    result = run_example(repo, "sma_crossover")
    assert_matches_golden(result.report, "examples/sma_crossover.json")
    assert (result.ret, result.claim["n_trials"], result.report["findings"]) == (1, 200, [])
    assert (result.claim["sharpe"], result.claim["fwer"]) == pytest.approx((0.49, 0.4), rel=0.25)


@pytest.mark.slow
def test_trend_following_beats_cash_and_not_the_market(repo, assert_matches_golden):
    result = run_example(repo, "trend_following", "test_trend.py", "versus_market.py")
    assert_matches_golden(result.report, "examples/trend_following.json")
    assert [claim["passed"] for claim in result.report["claims"]] == [True, False]
    assert (result.claim["sharpe"], result.claim["n_trials"]) == (pytest.approx(0.56, abs=0.01), 48)
    assert {finding["name"] for finding in result.report["findings"]} == {"family-split"}


@pytest.mark.slow
def test_small_value_passes_on_its_alpha_with_every_idea_counted(repo, assert_matches_golden):
    result = run_example(repo, "four_ideas")
    assert_matches_golden(result.report, "examples/four_ideas.json")
    claim = result.claim
    assert (claim["passed"], claim["n_trials"], claim["cost"]) == (True, 24, 0.005)
    assert list(claim["loadings"]) == ["MktRF", "SMB", "HML", "Mom"]
    assert result.report["findings"] == []


@pytest.mark.slow
def test_the_firm(repo, assert_matches_golden):
    result = run_example(repo, "firm")
    assert_matches_golden(result.report, "examples/firm.json")
    assert (result.ret, [claim["status"] for claim in result.report["claims"]]) == (
        0,
        ["passed", "waived"],
    )
    assert "max_loss" in [check["name"] for check in result.claim["checks"]]
    assert "audit trail: tests/macro/test_timing.py::test_timing waived" in result.text
    assert repo.run_cli("lint", "--plugin=conftest.py").text == "0 errors, 0 warnings"


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="vectorbt has no build for Python 3.15")
@pytest.mark.slow
def test_vectorbt(repo, monkeypatch, assert_matches_golden):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # Compiling takes far longer than this small grid.
    result = run_example(repo, "engines", "test_vectorbt.py")
    assert_matches_golden(result.report, "examples/vectorbt.json")
    claim = result.claim
    assert (claim["n_trials"], set(claim["params"]), claim["passed"]) == (
        10,
        {"fast_window", "slow_window"},
        False,
    )


@pytest.mark.slow
def test_backtesting_py(repo, assert_matches_golden):
    result = run_example(repo, "engines", "test_backtesting_py.py")
    assert_matches_golden(result.report, "examples/backtesting_py.json")
    claim = result.claim
    assert (claim["n_trials"], claim["n_observations"], claim["passed"]) == (4, 1259, False)


@pytest.mark.slow
def test_optuna_is_judged_on_a_holdout_and_on_its_search(repo, assert_matches_golden):
    result = run_example(repo, "engines", "test_optuna_holdout.py")
    assert_matches_golden(result.report, "examples/optuna_holdout.json")
    assert (result.ret, result.claim["n_trials"], result.report["findings"]) == (0, 1, [])
    test = repo.path / "test_optuna_holdout.py"
    test.write_text(test.read_text().replace('family="holdout"', 'family="search"'))
    claim = repo.run(test.name, isolated=True).claim
    assert claim["fwer"] >= claim["iterative"]["fixed_fwer"]
    assert claim["n_trials"] == 41
    assert any("without returns" in note for note in claim["notes"])


@pytest.mark.slow
def test_the_k_eff_plots(tmp_path):
    script = runpy.run_path(str(EXAMPLES / "plot_k_eff.py"))
    copied = {name: rule(script["with_copies"](200)) for name, rule in script["ESTIMATES"].items()}
    assert copied["K_eff"] == 10 > 2 > max(copied["effective rank"], copied["participation ratio"])
    script["main"](tmp_path)
    assert len(list(tmp_path.glob("*.png"))) == 2
