import shutil
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_only_the_missing_shift_has_look_ahead_and_every_search_is_rerun(
    repo, monkeypatch, assert_matches_golden
):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # Compiling takes longer than these small runs.
    for file in EXAMPLES.glob("replay_*/*.py"):
        shutil.copy(file, repo.path)
    has_vectorbt = sys.version_info < (3, 15)
    options = [] if has_vectorbt else ["--ignore=test_vectorbt.py"]
    report = repo.run(*options, isolated=True).report
    if has_vectorbt:
        assert_matches_golden(report, "examples/replay.json")
    claims = {claim["family"]: claim for claim in report["claims"]}
    failed = {
        family: {check["name"] for check in claim["checks"] if check["outcome"] == "failed"}
        for family, claim in claims.items()
    }
    assert (failed.pop("leaky"), claims.pop("leaky")["sharpe"] > 2) == ({"look_ahead"}, True)
    assert set().union(*failed.values()) == {"max_fwer", "min_dsr"}
    assert {family for family in failed if not failed[family]} == {"optuna", "scikit-learn"}
    notes = {family: " ".join(claim["notes"]) for family, claim in claims.items()}
    assert not [family for family in notes if "not checked" in notes[family]]
    searched = {family for family in notes if "Its search was rerun" in notes[family]}
    assert searched == set(claims) - {"pandas", "mended"}
    assert len(searched) == (4 if has_vectorbt else 3)
