"""The plugin and the command line, as whole processes."""

import re
import shutil
from contextlib import contextmanager
from functools import partial
from importlib.metadata import entry_points
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks.inputs import make_returns
from benchmarks.timing import format_row, make_command, time_call, time_interleaved
from pytest_overfit import Ledger, evaluate

SWEEP_TEMPLATE = """
import time
import numpy as np, pandas as pd, pytest

DAYS = pd.bdate_range("2015", periods=1260)
MARKET = np.random.default_rng(0).standard_normal(1260)

def backtest(i):
    end = time.perf_counter() + 0.005
    returns = pd.Series((MARKET + np.random.default_rng(i + 1).standard_normal(1260)) / 100, DAYS)
    while time.perf_counter() < end:
        pass
    return returns

@pytest.mark.parametrize("i", range({tests}))
"""
RECORDING_TEST = """@pytest.mark.assert_not_overfit
def test_it(i, strategy_trials):
    strategy_trials.record(backtest(i))
"""
BASELINE_TEST = "def test_it(i):\n    backtest(i)\n"
# Other installed plugins would slow both sides, and flatter the ratio.
OTHER_PLUGINS = [
    e.name for e in entry_points(group="pytest11") if e.name not in ("overfit", "xdist")
]
PLUGIN_ARGS = ("pytest", "-q", *(f"-pno:{name}" for name in [*OTHER_PLUGINS, "cacheprovider"]))
BASELINE_ARGS = (*PLUGIN_ARGS, "-pno:overfit")


@contextmanager
def create_project(**files):
    with TemporaryDirectory() as name:
        for file, text in {"pytest.ini": "[pytest]", **files}.items():
            Path(name, file if "." in file else f"{file}.py").write_text(text)
        yield Path(name)


def time_recording():
    """Each run with the plugin starts without a ledger, so it writes every trial."""
    cases = [(50, 0, (), 15), (2000, 5, (), 3), (2000, 5, ("-n", "2"), 3)]
    for (tests, milliseconds, workers, rounds), kind in product(cases, ("arrays", "pandas")):
        head = SWEEP_TEMPLATE.format(tests=tests).replace("0.005", str(milliseconds / 1000))
        if kind == "arrays":
            head = re.sub(r"pandas as pd, |pd\.Series|, DAYS|DAYS = .*", "", head)
        files = {"test_on": head + RECORDING_TEST, "test_off": head + BASELINE_TEST}
        with create_project(**files) as directory:
            times = time_interleaved(
                make_command(directory, *PLUGIN_ARGS, *workers, "test_on.py", resets_ledger=True),
                make_command(directory, *BASELINE_ARGS, *workers, "test_off.py"),
                rounds=rounds,
            )
        job = f"pytest, {tests:,} tests of {milliseconds} ms, {kind}" + ", -n 2" * bool(workers)
        yield format_row(job, "without the plugin", *times, faster=False)


def time_rerun():
    returns = make_returns("equal_correlation", 1260, 100_000)
    table = pd.DataFrame(returns, pd.bdate_range("2015", periods=1260), copy=False)
    # A claim that is blocked but not hopeless costs most: it is simulated, and told what it needs.
    claim = RECORDING_TEST.replace("backtest(i)", "backtest(i) + 0.0023")
    with create_project(test_it=SWEEP_TEMPLATE.format(tests=1) + claim) as directory:
        recorder = Ledger(directory / ".overfit").recorder()
        for start in range(0, 100_000, 100):
            recorder.record_many(table.iloc[:, start : start + 100])
        our_seconds, peer_seconds = time_interleaved(
            make_command(directory, *PLUGIN_ARGS), partial(evaluate, table), rounds=4
        )
    yield format_row(
        "pytest over 100,000 trials in 1,000 files",
        "evaluate",
        our_seconds,
        peer_seconds,
        faster=False,
    )


MANY_CLAIMS_TEMPLATE = """
import numpy as np, pandas as pd, pytest

DAYS, claim = pd.bdate_range("2015", periods=1260), pytest.mark.assert_not_overfit
MARKET = np.random.default_rng(0).standard_normal(1260)

def backtest(i):
    own = np.random.default_rng(i + 1).standard_normal(1260)
    return pd.Series((MARKET + own + i % 7 / 35) / 100, DAYS)

def test_sweep(strategy_trials):
    strategy_trials.record_many({{i: backtest(i) for i in range(300, {trials})}})

@pytest.mark.parametrize("i", [pytest.param(i, marks=[claim] * (i < {claims})) for i in range(300)])
def test_it(strategy_trials, i):
    strategy_trials.record(backtest(i))
"""


def time_many_claims():
    for trials in (301, 3000):
        many, one = (
            create_project(test_it=MANY_CLAIMS_TEMPLATE.format(trials=trials, claims=n))
            for n in (300, 1)
        )
        with many as first, one as second:
            options = (*PLUGIN_ARGS, "--overfit-report", "--overfit-no-ledger")
            calls = [make_command(directory, *options) for directory in (first, second)]
            our_seconds, peer_seconds = time_interleaved(*calls, rounds=2)
        yield format_row(
            f"pytest, 300 claims among {trials:,} trials",
            "one claim",
            our_seconds,
            peer_seconds,
            faster=False,
        )


def time_factors():
    for trials in (50, 10_000):
        table, market = (
            make_returns("equal_correlation", 1260, trials),
            make_returns("independent", 1260, 5),
        )
        our_seconds, peer_seconds = time_interleaved(
            partial(evaluate, table, factors=market), partial(evaluate, table), rounds=3
        )
        yield format_row(
            f"evaluate, {trials:,} x 1,260, five factors",
            "none",
            our_seconds,
            peer_seconds,
            faster=False,
        )
        sweep = "import pytest\n@pytest.mark.assert_not_overfit\ndef test_it(strategy_trials):\n"
        files = {
            "test_it": sweep + "    strategy_trials.record_many('r.parquet')",
            "on.yaml": "defaults: {factors: f.csv}",
        }
        with create_project(**files) as directory:
            days = pd.bdate_range("2015", periods=1260)
            pd.DataFrame(table, days).rename(columns=str).to_parquet(directory / "r.parquet")
            pd.DataFrame(market, days, list("abcde")).to_csv(directory / "f.csv")
            for job, arguments_text, option in (
                ("pytest", (*PLUGIN_ARGS, "--overfit-no-ledger"), "--overfit-policy=on.yaml"),
                ("check", ("pytest_overfit", "check", "r.parquet"), "--factors=f.csv"),
            ):
                our_seconds, peer_seconds = time_interleaved(
                    make_command(directory, *arguments_text, option),
                    make_command(directory, *arguments_text),
                    rounds=2,
                )
                yield format_row(
                    f"{job}, {trials:,} x 1,260, five factors",
                    "none",
                    our_seconds,
                    peer_seconds,
                    faster=False,
                )


def time_start_up():
    with create_project(test_it="def test_it(): pass") as directory:
        calls = [
            make_command(directory, *arguments, "-pno:xdist")
            for arguments in (PLUGIN_ARGS, BASELINE_ARGS)
        ]
        our_seconds, peer_seconds = time_interleaved(*calls, rounds=80)
    yield format_row(
        "pytest start-up, plugin unused",
        "without the plugin",
        our_seconds,
        peer_seconds,
        faster=False,
    )


def time_command_line():
    for trials in (50, 10_000):
        table = pd.DataFrame(
            make_returns("grid", 1260, trials), pd.bdate_range("2015", periods=1260)
        )
        table.columns = table.columns.astype(str)
        library = time_call(partial(evaluate, table), 2)
        sweep = "import pytest\n@pytest.mark.assert_not_overfit\ndef test_it(strategy_trials):\n"
        with create_project(
            test_it=sweep + "    strategy_trials.record_many('r.parquet')"
        ) as directory:
            table.to_csv(directory / "r.csv", float_format="%.6g")
            table.to_parquet(directory / "r.parquet")
            make_command(directory, *PLUGIN_ARGS)()
            for arguments_text in (
                "lint",
                "check r.csv",
                "check r.parquet",
                "check r.parquet --html r.html",
            ):
                elapsed = time_call(
                    make_command(directory, "pytest_overfit", *arguments_text.split()), 1
                )
                shutil.rmtree(directory / ".overfit", ignore_errors=True)
                size = (
                    f", {(directory / 'r.html').stat().st_size / 1e6:.1f} MB"
                    if "html" in arguments_text
                    else ""
                )
                yield format_row(
                    f"{arguments_text}, {trials:,} x 1,260{size}",
                    "evaluate",
                    elapsed,
                    library,
                    faster=False,
                )
