"""The distinct trials of one panel, and the probability that any of them exceeds its limit."""

from collections.abc import Iterator
from itertools import count, repeat
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from pytest_overfit.stats.arrays import (
    MAX_PROBABILITY,
    BoolArray,
    FloatArray,
    IntArray,
    PackedBits,
    dot_rows,
    iter_slices,
)
from pytest_overfit.stats.null.sampling import (
    BLOCKS,
    DRAWS,
    CorrelatedNormals,
    Estimate,
    Stream,
    create_rng,
    estimate_mean,
    iter_max_estimates,
    schedule_batches,
)
from pytest_overfit.stats.profile import StandardisedPanel
from pytest_overfit.utils.errors import OverfitError

KEY_TOLERANCE = 2e-6
COLUMN_BLOCK_VALUES = 2_000_000
# Spurious correlations matter once this many trials have fewer than this many trades.
MIN_SHORT_TRIALS, SHORT_TRIAL_TRADES = 16, 150
DRIFT_FREQUENCIES = 16
# Above this many periods per trial, the loadings are replaced by a square factor.
MIN_FACTORISE_RATIO = 2.6
EIGENVALUE_ATOL = 1e-4
MIN_PROBABILITY = 1e-12
# Direct simulation beats importance sampling above this hit rate and this sum of tails.
MIN_HIT_RATE, MIN_TAIL_SUM = 0.03, 0.25
BATCH_FLOPS, FLOPS_PER_NORMAL = 4e8, 500
CHUNK_VALUES, MAX_CHUNK_ROWS = 2_000_000, 1024
EXACT_RTOL = 1e-6
MIN_STUDENT_TAIL = 1e-30


class Group(NamedTuple):
    trials: slice
    """The trial indices of the panel."""
    members: IntArray
    """The trial index of each row of `normals`."""
    rows: IntArray
    """For each trial of the panel, its row of `normals`; -1 if it is flat."""
    normals: CorrelatedNormals
    support: PackedBits | None
    """For short records only: the periods in which each row traded."""
    drift_group: Group | None = None
    """If any trial drifts: the same trials, with their low-frequency correlations."""


def build_group(panel: StandardisedPanel, offset: int, stream: int) -> Group:
    """Deduplicate and sort trials by content, reordering `panel.unit_rows` in place.

    `offset` is the index of the panel's first trial.
    """
    profile, units = panel.profile, panel.unit_rows
    varying_indices = np.flatnonzero(profile.sd > 0)
    periods = np.flatnonzero(panel.period_mask)
    keys = _compute_fingerprints(units, periods)[varying_indices]
    signs = np.where(keys[:, 0] < 0, -1, 1)
    keys *= signs[:, None]

    by_key = np.argsort(keys[:, 0], kind="stable")
    direction = np.empty(len(varying_indices), int)
    direction[by_key] = np.cumsum(_mark_run_starts(keys[by_key])) - 1
    # A negated or shifted duplicate has the same direction but is a separate test.
    sharpe = profile.mean[varying_indices] / profile.sd[varying_indices]
    ranked = np.lexsort((sharpe, signs, direction))
    is_new = _mark_run_starts(np.column_stack([direction, signs, sharpe])[ranked])
    distinct = ranked[is_new]
    repeats_direction = np.diff(direction[distinct], prepend=-1) == 0
    row_order = np.argsort(repeats_direction, kind="stable")
    retained = distinct[row_order]
    rows = np.full(len(units), -1)
    rows[varying_indices[ranked]] = np.argsort(row_order)[np.cumsum(is_new) - 1]

    members, directions = varying_indices[retained], int(direction.max()) + 1
    loadings = _gather_in_place(units, members, periods)
    trials, support, drift_group = slice(offset, offset + len(units)), None, None
    if profile.has_drift[members].any() and len(periods) > 4 * DRIFT_FREQUENCIES:
        full_support = np.packbits(np.ones((len(members), DRIFT_FREQUENCIES), bool), axis=1)
        normals = CorrelatedNormals(_project_low_frequencies(loadings), directions, stream)
        drift_group = Group(trials, members + offset, rows, normals, full_support)
    if np.count_nonzero(profile.trades[members] < SHORT_TRIAL_TRADES) >= MIN_SHORT_TRIALS:
        support = _select_bits(panel.trade_mask[members], periods)
    elif len(periods) > MIN_FACTORISE_RATIO * directions:
        flips = signs[retained[:directions]]
        factor = factorise_correlation(compute_gram(loadings[:directions]) * np.outer(flips, flips))
        loadings = factor[direction[retained]] * signs[retained, None].astype(np.float32)
    normals = CorrelatedNormals(loadings, directions, stream)
    return Group(trials, members + offset, rows, normals, support, drift_group)


def compute_gram(rows: FloatArray) -> FloatArray:
    """Return rows @ rows.T in float64, without a float64 copy of `rows`."""
    total = np.zeros((len(rows), len(rows)))
    for columns in iter_slices(rows.shape[1], max(COLUMN_BLOCK_VALUES // len(rows), 1024)):
        column_block = rows[:, columns].astype(float)
        total += column_block @ column_block.T
    return total


def factorise_correlation(correlation: FloatArray) -> FloatArray:
    """Return unit-norm loadings whose Gram matrix is `correlation`, which may be singular."""
    try:
        # The ridge is too small to affect K_eff and large enough to absorb rounding error.
        factor = np.linalg.cholesky(correlation + 1e-9 * np.eye(len(correlation)))
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(correlation)
        if values[0] < -EIGENVALUE_ATOL * np.sqrt(len(values)):
            raise OverfitError(
                f"correlation is not positive semi-definite (eigenvalue {values[0]:.3g}). Pairwise "
                "correlations of ragged histories often are not: pass the returns to evaluate()"
            ) from None
        factor = np.asarray(vectors[:, ::-1] * np.sqrt(np.maximum(values[::-1], 0)))
    return np.asarray(factor / np.linalg.norm(factor, axis=1, keepdims=True), np.float32)


def _compute_fingerprints(units: FloatArray, periods: IntArray) -> FloatArray:
    """Return each row's float64 products with four fixed random vectors."""
    probes = np.zeros((units.shape[1], 4))
    probes[periods] = create_rng(0, Stream.FINGERPRINTS).standard_normal((len(periods), 4))
    keys = np.zeros((len(units), 4))
    for columns in iter_slices(len(probes), 4096):
        for rows in iter_slices(len(units), 64):
            keys[rows] += units[rows, columns] @ probes[columns]
    return keys


def _project_low_frequencies(units: FloatArray) -> FloatArray:
    """Return each row's lowest Fourier coefficients, scaled to unit norm."""
    length, cycles = units.shape[1], np.arange(1, DRIFT_FREQUENCIES // 2 + 1)
    angles = np.outer(np.arange(length) * (2 * np.pi / length), cycles)
    basis = np.hstack([np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)])
    coefficients = units @ basis + np.float32(1e-12)
    return np.asarray(coefficients / np.linalg.norm(coefficients, axis=1, keepdims=True))


def _mark_run_starts(sorted_keys: FloatArray) -> BoolArray:
    differs = np.abs(np.diff(sorted_keys, axis=0)).max(axis=1, initial=0) > KEY_TOLERANCE
    return np.append(True, differs)


def _gather_in_place(matrix: FloatArray, rows: IntArray, columns: IntArray) -> FloatArray:
    """Return matrix[rows][:, columns], by following the cycles of a row permutation."""
    selection: slice | IntArray = slice(None) if len(columns) == matrix.shape[1] else columns
    gathered = matrix[:, : len(columns)]
    dropped = np.setdiff1d(np.arange(len(matrix)), rows, assume_unique=True)
    sources = dict(enumerate([*rows.tolist(), *dropped.tolist()]))
    while sources:
        start, source = sources.popitem()
        saved_row, row = matrix[start, selection].copy(), start
        while source != start:
            gathered[row] = matrix[source, selection]
            row, source = source, sources.pop(source)
        gathered[row] = saved_row
    return gathered[: len(rows)]


def _select_bits(packed: PackedBits, columns: IntArray) -> PackedBits:
    chunks = iter_slices(len(packed), COLUMN_BLOCK_VALUES // packed.shape[1])
    selected = (np.unpackbits(packed[chunk], axis=1)[:, columns] for chunk in chunks)
    return np.vstack([np.packbits(bits, axis=1) for bits in selected])


def iter_union_estimates(
    group: Group, limits: FloatArray, error_scale: float = 1
) -> Iterator[Estimate]:
    """Yield successively refined estimates of P(Z_i > limits[i] for some i).

    The batch size is divided by `error_scale`.
    """
    tails = ndtr(-limits)
    low, high = float(tails.max()), float(tails.sum())
    if high < MIN_PROBABILITY or high - low <= EXACT_RTOL * high:
        return repeat(Estimate(min(high, 1)))
    estimates = _simulate_union(group, limits, tails, error_scale)
    if group.drift_group:
        # Trials with correlated noise can have independent drifts, which raises the probability.
        drift_estimates = _simulate_union(group.drift_group, limits, tails, error_scale)
        estimates = iter_max_estimates(estimates, drift_estimates)
    return (Estimate(min(max(value, low), high, 1), error) for value, error in estimates)


def _simulate_union(
    group: Group, limits: FloatArray, tails: FloatArray, error_scale: float
) -> Iterator[Estimate]:
    sampler = _Sampler(group, limits, tails, error_scale)
    if tails.sum() > MIN_TAIL_SUM:
        pooled = _iter_pooled_hit_rates(group.normals, limits, int(DRAWS / error_scale))
        hits = pooled if group.support is None else sampler.iter_hit_rates()
        if (first := next(hits)).value >= MIN_HIT_RATE:
            yield first
            yield from hits
    # ALOE (Owen, Maximov and Chertkov): condition on one event, and weight by 1 / the event count.
    weights = []
    for batch in count():
        counts = sampler.count_exceedances(batch, conditional=True)
        weights.append(tails.sum() / np.maximum(counts, 1))
        yield estimate_mean(weights)


def _iter_pooled_hit_rates(
    normals: CorrelatedNormals, limits: FloatArray, max_draws: int
) -> Iterator[Estimate]:
    """Yield the fraction of draws and antithetic draws that exceed any of `limits`."""
    column = limits.astype(np.float32)[:, None]
    rates, controls = {}, {}
    for number, draws in schedule_batches(1 / 2, max_draws):
        batch = normals.get_batch(number, draws)
        hit = np.zeros((BLOCKS, 2, draws), bool)
        for block, rows, z in batch.iter_tiles(len(limits)):
            hit[block, 0] |= (z > column[rows]).any(axis=0)
            hit[block, 1] |= (z < -column[rows]).any(axis=0)
            if block == BLOCKS - 1 and hit.all():
                break
        rates[number], controls[number] = hit.mean(axis=(1, 2)), batch.pools.controls
        rate, error = estimate_mean(rates.values(), controls.values())
        # The between-block error is noisy, so the binomial error is a lower bound.
        binomial_error = np.sqrt(max(rate * (1 - rate), 0) / (len(rates) * hit.size))
        yield Estimate(rate, max(error, float(binomial_error)))


class _Sampler:
    """Direct draws, each a product with the whole loading matrix.

    Short records have spurious correlations, which under normal multipliers would understate the
    trial count. If the group has a `support`, each trial's draw is therefore studentised over its
    trades. That is a rotation of the data, which is valid despite spurious correlations.
    """

    def __init__(
        self, group: Group, limits: FloatArray, tails: FloatArray, error_scale: float
    ) -> None:
        self.loadings, self.support = group.normals.loadings, group.support
        self.stream, self.limits, self.tails = group.normals.stream, limits, tails
        self.is_dense = False
        trials, width = self.loadings.shape
        flops_per_draw = width * (2 * trials + FLOPS_PER_NORMAL)
        self.draws = int(np.clip(BATCH_FLOPS / flops_per_draw, 128, 2048) / error_scale)
        if self.support is not None:
            trades = np.bitwise_count(self.support).sum(axis=1)
            self.is_dense = bool((trades == width).all())
            self.dof = np.maximum(trades - 1.0, 1)
            t = -stdtrit(self.dof, np.clip(tails, MIN_STUDENT_TAIL, MAX_PROBABILITY))
            self.limits = np.where(tails > MIN_STUDENT_TAIL, t / np.hypot(t, np.sqrt(self.dof)), 2)

    def iter_hit_rates(self) -> Iterator[Estimate]:
        batches = []
        for batch in count():
            batches.append(1.0 * (self.count_exceedances(batch, conditional=False) > 0))
            yield estimate_mean(batches)

    def count_exceedances(self, batch: int, *, conditional: bool) -> IntArray:
        """Return the number of trials that exceed their limits, for each draw."""
        rng = create_rng(self.stream, Stream.UNION, batch, conditional)
        trials, width = self.loadings.shape
        counts = np.zeros(self.draws, int)
        for chunk in iter_slices(self.draws, 4 * CHUNK_VALUES // width):
            multipliers = rng.standard_normal((chunk.stop - chunk.start, width), np.float32)
            if conditional:
                self._force_one_event(multipliers, rng)
            if self.is_dense:
                multipliers /= np.sqrt(dot_rows(multipliers, multipliers))[:, None]
            energy = None if self.support is None or self.is_dense else np.square(multipliers).T
            step = min(CHUNK_VALUES // max(len(multipliers), width), MAX_CHUNK_ROWS)
            for rows in iter_slices(trials, step):
                loadings, limits = self.loadings[rows], self.limits[rows, None].astype(np.float32)
                if energy is not None:
                    loadings, mask = self._mask_loadings(rows)
                    limits = limits * np.sqrt(mask @ energy)
                exceeded = loadings @ multipliers.T > limits
                counts[chunk] += exceeded.view(np.uint8).sum(axis=0, dtype=np.uint16)
        return counts

    def _force_one_event(self, multipliers: FloatArray, rng: np.random.Generator) -> None:
        cumulative = np.cumsum(self.tails)
        strata = (np.arange(len(multipliers)) + rng.random()) / len(multipliers)
        events = np.searchsorted(cumulative, strata * cumulative[-1])
        tail = self.tails[events] * (1 - rng.random(len(events)))
        if self.support is None:
            loadings = self.loadings[events]
            current, forced = dot_rows(loadings, multipliers), -ndtri(tail)
        else:
            loadings, mask = self._mask_loadings(events)
            current = dot_rows(loadings, multipliers)
            dof = self.dof[events]
            residual = np.maximum(dot_rows(mask, np.square(multipliers)) - current**2, 1e-12)
            forced = np.minimum(-stdtrit(dof, tail) * np.sqrt(residual / dof), 1e6)
        multipliers += (forced - current).astype(np.float32)[:, None] * loadings

    def _mask_loadings(self, rows: slice | IntArray) -> tuple[FloatArray, FloatArray]:
        assert self.support is not None
        loadings = self.loadings[rows]
        mask = np.unpackbits(self.support[rows], axis=1, count=loadings.shape[1]).astype(np.float32)
        loadings = loadings * mask
        return loadings / np.sqrt(dot_rows(loadings, loadings))[:, None], mask
