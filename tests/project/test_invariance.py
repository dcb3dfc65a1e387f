"""A verdict depends on the returns, and not on the interface, the container or any name."""

import numpy as np
import pandas as pd
import pytest

from pytest_overfit import evaluate

pytestmark = pytest.mark.filterwarnings("ignore::pytest_overfit.ReadingWarning")

FIGURES = ("n_trials", "n_observations", "sharpe", "k_eff", "dsr", "fwer")
COLUMN_NAMES = [
    ["SPY", "GLD", "TLT", "EEM"],
    ["Momentum", "Carry", "Reversal", "BenchmarkReturn"],
    [f"SMA_{window}" for window in range(5, 155, 5)],
]
TEST_SOURCE = """
@claim(family="{family}")
def {test}(strategy_trials):
    strategy_trials.record_many(pd.read_pickle("returns.pickle"))
"""


@pytest.fixture(params=range(6))
def frame(request):
    """A seeded search whose best trial clearly passes for odd seeds, and fails for even ones."""
    seed = request.param
    rng = np.random.default_rng(seed)
    names, row_count = COLUMN_NAMES[seed % 3], int(rng.integers(250, 600))
    values = rng.standard_t(6, (row_count, len(names)))
    values += rng.uniform(0, 1.5) * rng.standard_normal((row_count, 1))
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    values[:, 1] += (rng.uniform(4.5, 6) if seed % 2 else rng.uniform(0.5, 1.5)) / row_count**0.5
    dates = pd.date_range("1970", periods=row_count, freq=rng.choice(["B", "W", "ME"]), name="date")
    return pd.DataFrame(values / 100, dates, names)


def get_figures(claim):
    return [claim[name] for name in FIGURES]


def approximate_figures(assessment):
    return pytest.approx(get_figures(vars(assessment)), rel=1e-4)


def test_pytest_check_and_evaluate_agree(repo, frame):
    frame.to_pickle("returns.pickle")
    frame.to_csv("returns.csv")
    assessment = evaluate(frame)
    claims = [repo.run_cli("check", "returns.csv", "--no-ledger").claim]
    for family, test in (("default", "test_a"), ("Other Family", "test_z")):
        repo.write_tests(TEST_SOURCE.format(family=family, test=test))
        claims.append(repo.run("--overfit-no-ledger").claim)
    for claim in claims:
        assert get_figures(claim) == approximate_figures(assessment)
        assert claim["passed"] == str(assessment).startswith("It passes")
        assert claim["passed"] == (assessment.fwer <= 0.05)


@pytest.mark.parametrize("convert_case", [str, str.lower, str.upper])
def test_frame_and_csv_agree_in_any_letter_case(tmp_path, frame, convert_case):
    expected = approximate_figures(evaluate(frame))
    renamed = frame.rename(columns=convert_case)
    renamed.to_csv(tmp_path / "returns.csv")
    for table in (renamed, renamed.reset_index(), tmp_path / "returns.csv"):
        assert get_figures(vars(evaluate(table))) == expected


def test_column_names_and_order_do_not_change_the_figures(frame):
    trials = frame.drop(columns="BenchmarkReturn", errors="ignore")
    renamed = trials.set_axis([f"idea {i}" for i in range(trials.shape[1])], axis=1)
    assert get_figures(vars(evaluate(renamed.iloc[:, ::-1]))) == approximate_figures(
        evaluate(frame)
    )


@pytest.mark.parametrize("is_dated", [True, False])
def test_dropping_a_warm_up_row_keeps_the_verdict(frame, is_dated):
    trials = frame.drop(columns="BenchmarkReturn", errors="ignore").add_prefix("trial ")
    series = {name: values if is_dated else values.to_numpy() for name, values in trials.items()}
    expected = evaluate(series)
    shorter = evaluate(series | {expected.trial: series[expected.trial][1:]})
    assert (shorter.trial, shorter.fwer <= 0.05) == (expected.trial, expected.fwer <= 0.05)
    # Within a family, an undated series of another length counts as independent.
    assert 0.97 * expected.k_eff < shorter.k_eff < expected.k_eff + (0.5 if is_dated else 1.5)
