"""A ledger after a year of a team's use."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.interface_speed import PLUGIN_ARGS, create_project
from benchmarks.timing import format_row, make_command, time_call, time_interleaved
from pytest_overfit import Ledger

DATES = pd.bdate_range("2015", periods=1260)
CLAIM_TEMPLATE = """
import numpy as np, pandas as pd, pytest

@pytest.mark.assert_not_overfit
def test_it(strategy_trials):
    returns = np.random.default_rng({seed}).normal(0, 0.01, ({periods}, {trials}))
    strategy_trials.record_many(pd.DataFrame(returns, pd.bdate_range("2015", periods={periods})))
"""
# A child's peak starts at its parent's, so the parent has to be a small process.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", *sys.argv[1:]], capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def draw_returns(seed, periods, trials):
    returns = np.random.default_rng(seed).normal(0, 0.01, (periods, trials))
    return pd.DataFrame(returns, DATES[:periods])


def time_unseeded():
    claim = CLAIM_TEMPLATE.format(seed=None, periods=252, trials=200)
    with create_project(test_it=claim) as same, create_project(test_it=claim) as distinct:
        for directory in (same, distinct):
            ledger = Ledger(directory / ".overfit")
            for night in range(249):
                name = None if directory is same else f"night {night}"
                recorder = ledger.recorder(source="test_it.py::test_it")
                recorder.record_many(draw_returns(night, 252, 200), name=name)
        calls = [make_command(directory, *PLUGIN_ARGS) for directory in (same, distinct)]
        our_seconds, peer_seconds = time_interleaved(*calls, rounds=2)
    job = "pytest, night 250 of 200 unseeded trials x 252"
    yield format_row(job, "the same under distinct names", our_seconds, peer_seconds, faster=False)


def time_other_family():
    def peak(directory):
        arguments_text = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *PLUGIN_ARGS]
        return int(subprocess.check_output(arguments_text, cwd=directory)) / 1024

    with create_project(
        test_it=CLAIM_TEMPLATE.format(seed=0, periods=1260, trials=20)
    ) as directory:
        standalone = peak(directory)
        recorder = Ledger(directory / ".overfit").recorder("other")
        for part in range(1, 5):
            recorder.record_many(draw_returns(part, 1260, 10_000), name=f"part {part}")
        adjacent = peak(directory)
    job = "pytest, 20 trials beside another family's 40,000"
    sizes = f"{adjacent:.0f} MB against {standalone:.0f} MB"
    yield job, "the same alone", sizes, f"{adjacent / standalone:.2f}x the memory"


def time_single_records():
    table = draw_returns(0, 1260, 10_000)
    columns = [table[name] for name in table]

    def record(recorder, count):
        for i, returns in enumerate(columns[:count]):
            recorder.record(returns, params={"i": i})

    def gathered(ledger):
        with ledger.recorder() as recorder:
            record(recorder, len(columns))

    with create_project() as directory:
        peer_seconds = (
            time_call(partial(record, Ledger(directory / "each").recorder(), 200), 1) / 200
        )
        our_seconds = time_call(partial(gathered, Ledger(directory / "with")), 1) / len(columns)
        files = len(list((directory / "with").glob("*/*")))
    job = f"10,000 record calls in a with block, {files} files"
    times = f"{our_seconds * 1000:.2f} ms a call against {peer_seconds * 1000:.1f} ms"
    yield job, "200 calls outside one", times, f"{peer_seconds / our_seconds:.0f}x faster"
