"""How often challengers pass, and the speed of weights and of `status`.

python -m benchmarks.portfolio [--runs 400]
"""

import argparse
import os
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from benchmarks.interface_speed import PLUGIN_ARGS, create_project
from benchmarks.timing import format_row, make_command, time_call, time_interleaved
from pytest_overfit import Ledger, evaluate
from pytest_overfit.cli.check import load_stored_run
from pytest_overfit.cli.workspace import Workspace
from pytest_overfit.gate.claim_evaluation import build_approval, resolve_claim
from pytest_overfit.gate.evaluation import evaluate_run
from pytest_overfit.inputs.conversion import read_weights
from pytest_overfit.ledger.records import Decisions
from pytest_overfit.lint.rules import load_hooks

PERIODS, SHARPE, LEVEL = 2520, 0.7 / 252**0.5, 0.05


def make_challengers(rng, gain, count=20, correlation=0.9, dof=None, overlap=1):
    """Return challengers, of which the first has a higher Sharpe ratio by `gain` errors."""
    shape = PERIODS + overlap - 1, count + 1
    noise = rng.standard_t(dof, shape) * (1 - 2 / dof) ** 0.5 if dof else rng.normal(size=shape)
    noise[:, 1:] = correlation * noise[:, :1] + (1 - correlation**2) ** 0.5 * noise[:, 1:]
    noise[:, 1] += gain * (2 * (1 - correlation) / PERIODS) ** 0.5
    returns = pd.DataFrame(noise + SHARPE).rolling(overlap).mean().dropna().to_numpy() / 100
    return returns[:, 1:] * rng.uniform(0.5, 2, count), returns[:, 0]


def make_edits(rng, gain, count=40):
    """Each challenger swaps a tenth of the best one so far for an equally good new signal."""
    noise = rng.normal(size=(count + 1, PERIODS))
    best, challengers = noise[0], []
    for step, signal in enumerate(noise[1:]):
        edit = 0.95 * best + (1 - 0.95**2) ** 0.5 * signal + (step == 0) * gain / 160
        challengers.append(edit + SHARPE)
        best = max(best, edit, key=lambda x: (x.mean() + SHARPE) / x.std())
    return np.transpose(challengers) / 100, (noise[0] + SHARPE) / 100


SEARCHES = {
    "One challenger": (partial(make_challengers, count=1), 2.5),
    "20 challengers": (make_challengers, 3.5),
    "Uncorrelated with the incumbent": (partial(make_challengers, correlation=0), 3.5),
    "Fat tails, t(3)": (partial(make_challengers, dof=3), 3.5),
    "Returns that overlap by 21 days": (partial(make_challengers, overlap=21), 3.5),
    "40 edits, each kept if it helps": (make_edits, 4),
}


def compute_best_gain(challengers, incumbent):
    differences = challengers / challengers.std(0) - (incumbent / incumbent.std())[:, None]
    return (differences.mean(0) / differences.std(0)).max()


def report_calibration(run_count):
    """The oracle knows the null distribution of the best t-statistic of a difference."""
    print("| Search | Equally good passes | Power | Oracle |\n|---|---|---|---|")
    for name, (make_search, gain) in SEARCHES.items():
        rng, rates = np.random.default_rng(0), []
        limit = np.quantile([compute_best_gain(*make_search(rng, 0)) for _ in range(2000)], 0.95)
        for effect in (0, gain):
            searches = (make_search(rng, effect) for _ in range(run_count))
            results = [
                (
                    evaluate(table, incumbent=old).fwer <= LEVEL,
                    compute_best_gain(table, old) > limit,
                )
                for table, old in searches
            ]
            rates.append(np.mean(results, axis=0))
        print(f"| {name} | {rates[0][0]:.1%} | {rates[1][0]:.0%} | {rates[1][1]:.0%} |", flush=True)


def time_weights():
    rng, dates = np.random.default_rng(0), pd.bdate_range("2010", periods=PERIODS)
    prices = 100 * np.cumprod(1 + rng.normal(0, 0.02, (PERIODS, 3000)), axis=0)
    weights = rng.normal(0, 1 / 3000, prices.shape)
    frames = [pd.DataFrame(array, dates).add_prefix("asset ") for array in (weights, prices)]
    calls = {
        "evaluate, arrays": partial(evaluate, weights=weights, prices=prices),
        "evaluate, pandas": partial(evaluate, weights=frames[0], prices=frames[1]),
        "reading alone, pandas": partial(read_weights, *frames, None, None),
    }
    *times, plain = time_interleaved(
        *calls.values(), lambda: (weights[:-1] * (prices[1:] / prices[:-1] - 1)).sum(1), rounds=10
    )
    for name, seconds in zip(calls, times, strict=True):
        yield format_row(f"Weights of 3,000 assets: {name}", "NumPy", seconds, plain, faster=False)


FIRM_TEMPLATE = """
import os
import numpy as np, pandas as pd, pytest

def record_claim(strategy_trials, seed):
    returns = np.random.default_rng(seed).normal(0.003, 0.01, 1260)[: int(os.environ["LENGTH"])]
    dates = pd.bdate_range("2015", periods=len(returns))
    strategy_trials.record(pd.Series(returns, dates), name=str(seed))
"""
FIRM_POLICY = "lint: {too-good-to-be-true: warning}"
CLAIM_TEMPLATE = """
@pytest.mark.assert_not_overfit(family="team {}")
def test_{seed}(strategy_trials):
    record_claim(strategy_trials, {seed})
"""


def build_firm(directory, trial_count):
    """Approve the claims in `directory`, then add a year of returns and `trial_count` trials."""
    run_pytest = make_command(directory, *PLUGIN_ARGS)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        monkeypatch.setenv("LENGTH", "1008")
        run_pytest()
        workspace = Workspace(argparse.Namespace(policy=None, ledger=None))
        hooks = load_hooks([], workspace.root)
        _, context, options = load_stored_run(workspace, hooks)
        for verdict in evaluate_run(context, hooks, options).claims:
            if verdict.passed:
                claim = resolve_claim(verdict.id, context.state.claims[verdict.id], None, context)
                decisions = Decisions(approval=build_approval(verdict, claim, "committee", context))
                context.snapshot.append_decision(kind="decide", decisions=decisions)
        monkeypatch.setenv("LENGTH", "1260")
        run_pytest()
    recorder, dates = (
        Ledger(directory / ".overfit").recorder(),
        pd.bdate_range("2015", periods=1260),
    )
    for team in range(10):
        returns = np.random.default_rng(1000 + team).normal(0, 0.01, (1260, trial_count // 10))
        recorder.record_many(pd.DataFrame(returns, dates), name=str(team), family=f"team {team}")


def time_status():
    """Approved claims and `status`, at the usual size and at ten times that."""
    for claims, trials in ((10, 10_000), (100, 100_000)):
        source = FIRM_TEMPLATE + "".join(
            CLAIM_TEMPLATE.format(i % 10, seed=i) for i in range(claims)
        )
        with (
            create_project(test_firm=source, **{"overfit.yaml": FIRM_POLICY}) as directory,
            patch.dict(os.environ, LENGTH="1260"),
        ):
            build_firm(directory, trials)
            peer = time_call(make_command(directory, "pytest_overfit", "ledger", "verify"), 2)
            commands = {
                "status": ("pytest_overfit", "status"),
                "status --html": ("pytest_overfit", "status", "--html=status.html"),
                "pytest": PLUGIN_ARGS,
                "check": ("pytest_overfit", "check"),
                "approve": ("pytest_overfit", "approve", "test_firm.py::test_0", "--by=committee"),
            }
            for name, arguments in commands.items():
                seconds = time_call(make_command(directory, *arguments), 1)
                job = f"{name}, {claims} approved claims over {trials:,} trials"
                yield format_row(job, "ledger verify", seconds, peer, faster=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    report_calibration(parser.parse_args().runs)
