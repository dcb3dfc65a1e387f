"""The library beside the plain method, its peers, and itself on larger inputs."""

import time
import tracemalloc
import warnings
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pandas as pd

from benchmarks.inputs import GENERATORS, HELD_OUT_GENERATORS, make_returns
from benchmarks.timing import format_row, time_call, time_interleaved
from pytest_overfit import evaluate, pbo, stats
from pytest_overfit.stats.maxima import compute_max_chi2_slope

BASELINE_DRAWS, SEED_COUNT = 40_000, 40


def _time_baseline(returns, error):
    """Time the plain method on some draws, and scale to those that reach this relative error."""
    centred = np.nan_to_num(returns - np.nanmean(returns, axis=0))
    units = centred / np.linalg.norm(centred, axis=0)
    correlation = units.T @ units + 1e-10 * np.eye(units.shape[1])
    factor, maxima = np.linalg.cholesky(correlation), []

    def draw():
        normals = np.random.default_rng(0).standard_normal((len(factor), BASELINE_DRAWS))
        maxima[:] = np.square(factor @ normals).max(axis=0)

    draw_function = time_call(draw)
    slope = compute_max_chi2_slope(stats.inverse_expected_max_chi2(np.mean(maxima)))
    needed = (np.std(maxima) / slope / error) ** 2
    return (
        time_call(partial(np.linalg.cholesky, correlation))
        + draw_function * needed / BASELINE_DRAWS
    )


def time_plain():
    yield from _compare_with_baseline(GENERATORS, "inputs that shaped the method")
    yield from _compare_with_baseline(HELD_OUT_GENERATORS, "held-out inputs")


def _compare_with_baseline(kinds, title):
    ratios = []
    for kind in kinds:
        returns, results, times = make_returns(kind, 2520, 1000), [], []
        evaluate(returns)
        for seed in range(SEED_COUNT):
            with patch("pytest_overfit.stats.null.sampling.SEED", seed):
                start = time.perf_counter()
                results.append(evaluate(returns))
                times.append(time.perf_counter() - start)
        stated = np.mean([a.k_eff_se / a.k_eff for a in results])
        observed = np.std([np.log(a.k_eff) for a in results], ddof=1)
        our_seconds, peer_seconds = np.mean(times), _time_baseline(returns, stated)
        ratios.append(peer_seconds / our_seconds)
        adjacent = f"plain K_eff (our error: {stated:.2%} stated, {observed:.2%} seen)"
        yield format_row(f"evaluate, 1,000 x 2,520, {kind}", adjacent, our_seconds, peer_seconds)
    yield _format_mean_row(f"evaluate, geometric mean of {title}", "plain K_eff", ratios)


def _format_mean_row(job, peer, ratios):
    return job, peer, "", f"{np.exp(np.log(ratios).mean()):.1f}x faster"


def time_peers():
    from arch.bootstrap import SPA
    from tokio_ai import check_backtest

    def spa(returns):
        SPA(np.zeros(len(returns)), -returns, reps=1000, seed=0).compute()

    for trials, periods in ((200, 1264), (1000, 2520)):
        ratios = []
        for kind in GENERATORS | HELD_OUT_GENERATORS:
            returns = make_returns(kind, periods, trials)
            filled, job = np.nan_to_num(returns), f"evaluate, {trials:,} x {periods:,}, {kind}"
            our_seconds, peer_seconds = time_interleaved(
                partial(evaluate, returns), partial(check_backtest, filled), rounds=2
            )
            ratios.append(peer_seconds / our_seconds)
            yield format_row(job, "tokio-ai", our_seconds, peer_seconds)
            yield format_row(job, "arch SPA", our_seconds, time_call(partial(spa, filled), 1))
        job = f"evaluate, {trials:,} x {periods:,}, geometric mean"
        yield _format_mean_row(job, "tokio-ai", ratios)


def time_overfitting():
    from phacker.cscv import cscv

    for trials in (200, 2000):
        for kind in ("grid", "independent"):
            returns = make_returns(kind, 1264, trials)
            our_seconds, peer_seconds = (
                time_call(partial(method, returns, 16), 5) for method in (pbo, cscv)
            )
            yield format_row(
                f"pbo, {trials:,} trials, {kind}", "phacker", our_seconds, peer_seconds
            )


def time_clustering():
    from RiskLabAI.cluster.clustering import cluster_k_means_top

    for trials in (60, 200):
        matrix = np.corrcoef(make_returns("clusters", 1000, trials).T)
        our_seconds = time_call(partial(stats.onc_clusters, matrix, max_clusters=30, restarts=3), 2)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            peer_seconds = time_call(
                partial(cluster_k_means_top, pd.DataFrame(matrix), 30, 3, 0), 2
            )
        yield format_row(f"ONC, {trials} trials", "RiskLabAI", our_seconds, peer_seconds)


def call_ten_times(call):
    for _ in range(10):
        call()


def time_scaling():
    size_sweeps = [
        [(1260, 1000), (1260, 10_000), (1260, 100_000)],
        [(10_000, 100), (100_000, 100), (1_000_000, 100)],
    ]
    for kind in GENERATORS:
        for size_steps in size_sweeps:
            inputs = [partial(evaluate, make_returns(kind, *shape)) for shape in size_steps]
            for (small, large), (periods, trials) in zip(
                pairwise(inputs), size_steps[1:], strict=True
            ):
                # Ten small calls last as long as a large one, so they meet as much noise.
                elapsed, scaled_up = time_interleaved(
                    large, partial(call_ten_times, small), rounds=3
                )
                tracemalloc.start()
                large()
                peak = tracemalloc.get_traced_memory()[1] + 8 * periods * trials
                tracemalloc.stop()
                allowed = 16 * periods * trials + 300e6
                job = f"evaluate, {trials:,} x {periods:,}, {kind}"
                adjacent = f"a tenth of it (memory {peak / 1e6:,.0f} of {allowed / 1e6:,.0f} MB)"
                yield format_row(job, adjacent, elapsed, scaled_up / 10, faster=False)
