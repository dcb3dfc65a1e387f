"""Monte Carlo primitives: random streams, sequential estimates and correlated normals.

A direct draw costs a product with the whole loading matrix. Here only the leading factors are
redrawn. The residual is a random unit-norm combination of a small pool of direct draws, which is
exactly normal. Draws that share a pool form a block, and blocks are mutually independent.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cache, cached_property
from itertools import chain, count, islice, repeat
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, ndtri_exp

from pytest_overfit.stats.arrays import FloatArray, IntArray, dot_rows, iter_slices
from pytest_overfit.utils.progress import track_progress

SEED = 20_140_701
DECISION_Z = 3
# Limits on refining an estimate that stays within DECISION_Z standard errors of a threshold.
MAX_EXTRA_BATCHES = 64
MAX_EXTRA_FLOPS = 5e11
BLOCKS, DRAWS, TABLE_SIZE = 16, 256, 2**16
# A factor is redrawn if it explains this fraction of the residual variance of stronger factors.
MAX_FACTORS, MIN_FACTOR_FRACTION = 32, 0.025
# A larger pool makes draws less dependent. Its size is the maximum less the factor count.
MIN_POOL_SIZE, MAX_POOL_SIZE = 16, 28
# Above this many trials K_eff needs less precision, and the minimum pool suffices.
MAX_PRECISE_TRIALS = 5000
# Approximate numbers of trials sampled in each step of the power iteration.
SAMPLE_SIZES = (200, 200, 1000)
# Tiles of this many values fit in the CPU cache.
TILE_VALUES = 80_000
# Below this residual variance, rounding error would dominate the control variates.
MIN_CONTROL_VARIANCE = 0.01


class Estimate(NamedTuple):
    value: float
    error: float = 0.0


class Stream(IntEnum):
    """Identifiers of independent random streams, one per purpose."""

    MAXIMA = 1
    AXES = 2
    POOLS = 3
    FINGERPRINTS = 5
    UNION = 6
    UNOBSERVED_TRIALS = 7
    SINGLETONS = 8
    K_EFF = 9
    K_EFF_FLOORS = 10
    VARIANCES = 11
    ORDER_TEST = 12
    TABLE = 13


def create_rng(*stream: int) -> np.random.Generator:
    """Return the generator for a group number (0 for none), a `Stream` and any counters.

    SEED is constant, so that users cannot search for a favourable one.
    """
    return np.random.Generator(np.random.SFC64([SEED, *stream]))


@cache
def _get_normal_runs(length: int) -> FloatArray:
    """Return every run of `length` values in a cyclic, shuffled table of normal quantiles."""
    quantiles = ndtri((create_rng(0, Stream.TABLE).permutation(TABLE_SIZE) + 0.5) / TABLE_SIZE)
    table = np.resize(quantiles / quantiles.std(), TABLE_SIZE + length).astype(np.float32)
    return np.lib.stride_tricks.sliding_window_view(table, length)


def draw_independent_max(count: int, stream: Stream, batch: int, draws: int) -> FloatArray:
    """Draw the maximum of `count` normals, with shape (blocks, antithetic pair, draws)."""
    if not count:
        return np.full((BLOCKS, 2, draws), -np.inf)
    uniform = create_rng(0, stream, batch).uniform(1e-12, 1 - 1e-12, (BLOCKS, 1, draws))
    return np.asarray(ndtri_exp(np.log(np.hstack([uniform, 1 - uniform])) / count))


def estimate_mean(
    batches: Collection[FloatArray],
    controls: Collection[FloatArray] = (),
    weights: FloatArray | float = 1.0,
) -> Estimate:
    """Estimate the mean of independent values, by regression on any zero-mean control variates.

    `controls` has an array per batch, with a row per control. `weights` are the values' precisions,
    and apply only with `controls`.
    """
    values = np.concatenate([*batches]).astype(float)
    if not controls:
        return Estimate(float(values.mean()), float(values.std(ddof=1) / np.sqrt(len(values))))
    design = (np.vstack([np.ones(len(values)), np.hstack([*controls])]) * weights**0.5).T
    values *= weights**0.5
    solver = np.linalg.pinv(design)
    residuals = values - design @ (solver @ values)
    variance = residuals @ residuals / (len(values) - design.shape[1])
    return Estimate(float(solver[0] @ values), float(np.sqrt(variance * solver[0] @ solver[0])))


def refine_estimate(
    estimates: Iterable[Estimate],
    *,
    tolerance: Callable[[float], float],
    thresholds: Sequence[float],
    batch_flops: float,
    transform: Callable[[float], float] = float,
) -> Estimate:
    """Consume `estimates` until one is within `tolerance` and significantly off every threshold.

    `thresholds` apply to the monotonic `transform` of the estimate. A higher estimate is always
    worse for a claim, so one that remains undecided is replaced by its upper confidence bound.
    """

    def is_undecided(estimate: Estimate) -> bool:
        margin = DECISION_Z * estimate.error
        low, high = sorted(transform(estimate.value + offset) for offset in (-margin, margin))
        return any(low < threshold < high for threshold in thresholds)

    stream = track_progress(estimates, "simulating the null")
    estimate = next(e for e in stream if e.error <= tolerance(e.value))
    remaining = islice(stream, int(min(MAX_EXTRA_BATCHES, MAX_EXTRA_FLOPS / max(batch_flops, 1))))
    while is_undecided(estimate):
        if (refined := next(remaining, None)) is None:
            return Estimate(estimate.value + DECISION_Z * estimate.error, estimate.error)
        estimate = refined
    return estimate


def iter_max_estimates(*streams: Iterator[Estimate]) -> Iterator[Estimate]:
    """Yield the largest estimate of `streams`, refining only the one with the highest upper bound.

    A batch of one stream can cost a hundred times that of another, whose error may be far larger.
    """
    latest = [next(stream) for stream in streams]
    while True:
        yield max(latest)
        index = int(np.argmax([value + DECISION_Z * error for value, error in latest]))
        latest[index] = next(streams[index])


class Pools(NamedTuple):
    draws: FloatArray
    """Shape (trials, blocks, pool size). The pool is empty if the factors span the trials."""
    controls: FloatArray
    """Centred moments of each block's pool, whose magnitude scales all of the block's draws."""


class Batch(NamedTuple):
    """The random inputs for several blocks of draws."""

    factor_loadings: FloatArray
    factors: FloatArray
    """Shape (blocks, factors, draws), with the strongest factor first."""
    pools: Pools
    pool_weights: FloatArray
    """Shape (pool size, draws)."""

    def iter_tiles(self, trials: int) -> Iterator[tuple[int, slice, FloatArray]]:
        """Yield (block, rows, z) for the first `trials` rows. z is a reused, writable buffer."""
        blocks, n_factors, draws = self.factors.shape
        coefficients = np.hstack([self.factors, np.tile(self.pool_weights, (blocks, 1, 1))])
        out = np.empty((min(TILE_VALUES // draws, trials), draws), np.float32)
        for rows in iter_slices(trials, len(out)):
            basis = np.hstack([self.factor_loadings[rows], self.pools.draws[rows, 0]])
            for block in range(blocks):
                basis[:, n_factors:] = self.pools.draws[rows, block]
                yield block, rows, np.matmul(basis, coefficients[block], out=out[: len(basis)])

    def to_matrix(self) -> FloatArray:
        """Return every draw and its negation, with a row per trial."""
        (blocks, _, draws), trials = self.factors.shape, len(self.factor_loadings)
        z = np.empty((trials, blocks, draws), np.float32)
        for block, rows, tile in self.iter_tiles(trials):
            z[rows, block] = tile
        return np.hstack([z, -z]).reshape(trials, -1)


class CorrelatedNormals:
    """Z = loadings @ g, for standard normal g. Rows of `loadings` have unit norm.

    The first `directions` rows differ from each other by more than a sign. `stream` makes the
    draws of different groups independent.
    """

    def __init__(self, loadings: FloatArray, directions: int, stream: int) -> None:
        self.loadings, self.directions, self.stream = loadings, directions, stream

    @property
    def pool_flops(self) -> float:
        return float(2 * self.loadings.size * BLOCKS * self._pool_size)

    @property
    def draw_flops(self) -> float:
        """The cost of one draw per block, including about 50% for reading the draws."""
        return 3.0 * BLOCKS * (self.factor_loadings.size + len(self.loadings) * self._pool_size)

    @property
    def batch_flops(self) -> float:
        return self.pool_flops + DRAWS * self.draw_flops

    def get_batch(self, number: int, draws: int = DRAWS) -> Batch:
        """Return batch `number`, which is independent of all other batches."""
        return self.draw_batch(self.get_pools(number), draws, Stream.MAXIMA, number)

    def draw_batch(
        self, pools: Pools, draws: int, *stream: int, is_tabulated: bool = False
    ) -> Batch:
        """With `is_tabulated`, factors are runs of a table: faster, and cut off at 4.3 sd."""
        rng = create_rng(self.stream, *stream)
        shape = (pools.draws.shape[1], self.factor_loadings.shape[1], draws)
        if is_tabulated:
            factors = _get_normal_runs(draws)[rng.integers(TABLE_SIZE, size=shape[:2])]
        else:
            factors = rng.standard_normal(shape, np.float32)
        weights = rng.standard_normal((self._pool_size, draws), np.float32)
        weights /= np.linalg.norm(weights, axis=0)
        return Batch(self.factor_loadings, factors, pools, weights)

    def get_pools(self, number: int) -> Pools:
        return self._draw_pools(number) if number else self._first_pools

    @cached_property
    def factor_loadings(self) -> FloatArray:
        return np.asarray(self.loadings @ self._basis)

    @cached_property
    def _pool_size(self) -> int:
        width, factors = self._basis.shape
        if factors == width:
            return 0
        if self.directions > MAX_PRECISE_TRIALS:
            return MIN_POOL_SIZE
        return max(MAX_POOL_SIZE - factors, MIN_POOL_SIZE)

    @cached_property
    def _basis(self) -> FloatArray:
        """Approximate leading principal axes. Any orthonormal basis keeps the draws exact."""
        width = self.loadings.shape[1]
        rows = self.loadings[: self.directions]
        samples = [rows[:: max(len(rows) // n, 1)] for n in SAMPLE_SIZES]
        basis = np.eye(width, min(width, MAX_FACTORS), dtype=np.float32)
        if width > MAX_FACTORS:
            basis = create_rng(self.stream, Stream.AXES).standard_normal(basis.shape, np.float32)
            for sample in samples:
                # The ridge keeps rounding error from determining near-null axes.
                image = sample.T @ (sample @ basis)
                basis = _orthonormalise_columns(image + 1e-3 * np.abs(image).max() * basis)
        sample = samples[-1]
        scores = (sample @ basis).astype(float)
        eigenvalues, rotation = (part[..., ::-1] for part in np.linalg.eigh(scores.T @ scores))
        if width > MAX_FACTORS:
            residual = len(sample) - np.cumsum(eigenvalues) + eigenvalues
            threshold = MIN_FACTOR_FRACTION * np.maximum(residual, 1e-3 * len(sample))
            rotation = rotation[:, : np.flatnonzero(eigenvalues > threshold).max(initial=0) + 1]
        signs = np.where(rotation.sum(axis=0) < 0, -1, 1)
        return np.asarray(basis @ (rotation * signs), np.float32)

    def _draw_pools(self, number: int) -> Pools:
        trials, width = self.loadings.shape
        rng = create_rng(self.stream, Stream.POOLS, number)
        multipliers = rng.standard_normal((width, BLOCKS * self._pool_size), np.float32)
        multipliers -= self._basis @ (self._basis.T @ multipliers)
        draws = (self.loadings @ multipliers).reshape(trials, BLOCKS, self._pool_size)
        return Pools(draws, self._compute_controls(draws[: self.directions]))

    def _compute_controls(self, draws: FloatArray) -> FloatArray:
        factors, size = self.factor_loadings[: self.directions], self._pool_size
        variance = np.maximum(1 - dot_rows(factors, factors).astype(float), 0)
        if variance.mean() < MIN_CONTROL_VARIANCE:
            return np.zeros((2, BLOCKS))
        energy = np.einsum("ibp,ibp->ib", draws, draws).astype(float) / size  # Chi-squared.
        third_moment = (1 + 2 / size) * (1 + 4 / size)
        cubic = (energy * energy * energy).mean(axis=0) - third_moment * (variance**3).mean()
        return np.array([energy.mean(axis=0) - variance.mean(), cubic])

    @cached_property
    def _first_pools(self) -> Pools:
        """Cached, because every estimate starts with them."""
        return self._draw_pools(0)


def schedule_batches(fraction: float, draws: int = DRAWS) -> Iterator[tuple[int, int]]:
    """Yield (batch number, draw count): `fraction` of batch 0 as a pilot, then every full batch."""
    return chain([(0, int(fraction * draws))], zip(count(), repeat(draws)))


def _orthonormalise_columns(columns: IntArray) -> FloatArray:
    """Return Q by Cholesky QR, which is faster for tall, well-conditioned `columns`."""
    matrix = columns.astype(float)
    return np.asarray(matrix @ np.linalg.inv(np.linalg.cholesky(matrix.T @ matrix)).T, np.float32)
