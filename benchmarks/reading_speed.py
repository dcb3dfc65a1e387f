"""Reading files, beside the few lines of pandas or json that a user would write instead."""

import json
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import format_row, time_interleaved
from pytest_overfit.inputs.conversion import to_trials


def draw_sweep(periods, trials):
    values = np.random.default_rng(0).normal(0, 0.01, (periods, trials))
    return pd.DataFrame(values, pd.bdate_range("2000", periods=periods, name="date")).add_prefix(
        "s"
    )


def draw_trades(count):
    rng = np.random.default_rng(0)
    exits = pd.Timestamp("2015") + pd.to_timedelta(np.sort(rng.integers(0, 5e6, count)), "min")
    return pd.DataFrame(
        {"close_date": exits, "pair": rng.choice(list("ABC"), count), "profit_abs": 1.0}
    ).assign(profit_abs=rng.normal(0, 1, count).round(4))


def write_wide(path, size):
    draw_sweep(1260, size).to_csv(path, float_format="%.6g")
    return partial(pd.read_csv, path, index_col=0, parse_dates=True)


def write_long(path, size):
    rows = draw_sweep(1260, size // 4).rename_axis(columns="trial").stack().rename("return")
    rows.to_csv(path, float_format="%.6g")
    return lambda: pd.read_csv(path, parse_dates=["date"]).pivot(index="date", columns="trial")


def write_trade_list(path, size):
    draw_trades(100 * size).to_csv(path, index=False)
    return lambda: pd.read_csv(path, index_col=0, parse_dates=True).profit_abs.resample("D").sum()


def write_hyperopt(path, size):
    closed = draw_trades(200).astype({"close_date": str}).to_dict("records")
    epoch = {"params_dict": {}, "results_metrics": {"trades": closed, "starting_balance": 1000}}
    path.write_text(f"{json.dumps(epoch)}\n" * (size // 2))

    def baseline():
        for line in path.read_text().splitlines():
            frame = pd.DataFrame(json.loads(line)["results_metrics"]["trades"])
            frame.set_index(pd.to_datetime(frame.close_date)).profit_abs.resample("D").sum()

    return baseline


def time_reading_files():
    cases = {
        write_wide: "r.csv",
        write_long: "r.csv",
        write_trade_list: "r.csv",
        write_hyperopt: "r.fthypt",
    }
    for write, name in cases.items():
        for size in (20, 10_000 if write is write_wide else 2000):
            with (
                tempfile.TemporaryDirectory() as directory,
                warnings.catch_warnings(action="ignore"),
            ):
                path = Path(directory, name)
                baseline = write(path, size)
                our_seconds, peer_seconds = time_interleaved(
                    partial(to_trials, path), baseline, rounds=3
                )
                job = (
                    f"read {write.__name__.removeprefix('write_').replace('_', ' ')}, "
                    f"{path.stat().st_size / 1e6:.1f} MB"
                )
                yield format_row(job, "pandas", our_seconds, peer_seconds, faster=False)
