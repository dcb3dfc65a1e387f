"""K_eff = M^-1(E[max Z^2]), by simulation with control variates.

The strongest factor is integrated by quadrature, with several draws at each node. Conditional on
it, the sum of max(Z^2, floor) over the trials tracks their maximum closely and has a known mean.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from pytest_overfit.stats.arrays import FloatArray, iter_slices
from pytest_overfit.stats.maxima import (
    compute_floored_max_chi2,
    compute_max_chi2_slope,
    inverse_expected_max_chi2,
)
from pytest_overfit.stats.null.sampling import (
    BLOCKS,
    DRAWS,
    MAX_PRECISE_TRIALS,
    TILE_VALUES,
    Batch,
    CorrelatedNormals,
    Estimate,
    Pools,
    Stream,
    estimate_mean,
    refine_estimate,
)

# Relative standard errors: just below the documented 0.35% and 1%, as they are estimates too.
PRECISE_RTOL, COARSE_RTOL = 0.0033, 0.0094
# Candidate floors, as fractions of a typical maximum. Highly correlated trials need a low one.
FLOOR_FRACTIONS = (0.88, 0.65, 0.4)
# Pools are redrawn once their draws have cost this multiple of the pools' own cost.
MAX_DRAW_COST_RATIO = 4

# Gauss-Legendre nodes for the absolute value of a standard normal. The maximum is even in it.
NODES, _LEGENDRE_WEIGHTS = np.polynomial.legendre.leggauss(10)
NODES = 2.5 * (NODES + 1)
WEIGHTS = _LEGENDRE_WEIGHTS * np.exp(-(NODES**2) / 2)
WEIGHTS /= WEIGHTS.sum()


class RoundStats(NamedTuple):
    """Moments of the zero-mean control variates and, as the last variable, the maximum."""

    means: FloatArray
    """Shape (nodes, blocks, variables)."""
    covariances: FloatArray
    """Within-block covariances, of shape (nodes, variables, variables)."""


def simulate_k_eff(
    groups: Sequence[CorrelatedNormals],
    singletons: int,
    thresholds: Sequence[float] = (),
    precision: float | None = None,
) -> Estimate:
    """Estimate K_eff (Vertox) of independent `groups` plus `singletons` independent trials."""
    singletons += sum(group.directions == 1 for group in groups)
    groups = [group for group in groups if group.directions > 1]
    if not groups:
        return Estimate(float(max(singletons, 1)))
    n_simulated = sum(group.directions for group in groups)
    rtol = precision or (PRECISE_RTOL if n_simulated <= MAX_PRECISE_TRIALS else COARSE_RTOL)
    simulation = _Simulation(groups, singletons, DRAWS * (2 if rtol < COARSE_RTOL else 1))
    value, error = refine_estimate(
        simulation.iter_estimates(rtol),
        tolerance=lambda k: rtol * min(k, n_simulated + singletons),
        thresholds=thresholds,
        batch_flops=sum(group.batch_flops for group in groups),
    )
    return Estimate(min(value, float(n_simulated + singletons)), error)


class _Simulation:
    def __init__(self, groups: Sequence[CorrelatedNormals], singletons: int, draws: int) -> None:
        self.groups = sorted(groups, key=lambda group: -group.directions)
        self.singletons = singletons
        self.counts = np.maximum(np.round(WEIGHTS * (draws - 12)), 4).astype(int)
        self.node = np.repeat(np.arange(len(NODES)), self.counts)
        self.floors = self._select_floors()
        first, *others = self.groups
        lead = first.factor_loadings[: first.directions, 0].astype(float)
        chunks = (lead[rows, None] for rows in iter_slices(len(lead), 4096))
        lead_mean = sum(_integrate_max(b * NODES, 1 - b**2, self.floors).sum(0) for b in chunks)
        other_count = sum(group.directions for group in others)
        self.floored_mean = lead_mean + other_count * _integrate_max(0.0, 1.0, self.floors)

    def iter_estimates(self, rtol: float) -> Iterator[Estimate]:
        """Yield successively refined estimates. `rtol` is the target relative error."""
        draw_cost = len(self.node) * sum(group.draw_flops for group in self.groups)
        pool_cost = max(sum(group.pool_flops for group in self.groups), 1)
        generations: list[tuple[FloatArray, list[RoundStats]]] = []
        for generation in count():
            pools = [group.get_pools(generation) for group in self.groups]
            rounds: list[RoundStats] = []
            generations.append((np.sum([pool.controls for pool in pools], axis=0), rounds))
            for number in count():
                batches = self._draw_batches(pools, Stream.K_EFF, generation, number)
                rounds.append(self._run_round(batches))
                (mean, error), draw_var = self._combine_rounds(generations)
                k_eff = float(inverse_expected_max_chi2(max(mean, 1)))
                slope = compute_max_chi2_slope(k_eff)
                yield Estimate(k_eff, float(k_eff * error / slope))
                # Redraw the pools early if their variance dominates and justifies the cost.
                cost, pool_var = len(rounds) * draw_cost / pool_cost, error**2 - draw_var
                target_var = min(rtol * slope, error) ** 2
                if cost > MAX_DRAW_COST_RATIO or pool_var > max(target_var / 2, draw_var / cost):
                    break

    def _draw_batches(self, pools: list[Pools], *stream: int) -> list[Batch]:
        batches = [
            group.draw_batch(pool, len(self.node), *stream, is_tabulated=True)
            for group, pool in zip(self.groups, pools, strict=True)
        ]
        batches[0].factors[:, 0] = NODES[self.node]
        return batches

    def _select_floors(self) -> FloatArray:
        """Return the floor for each node, selected on one block of draws."""
        pools = [Pools._make(array[:, :1] for array in group.get_pools(0)) for group in self.groups]
        batches = self._draw_batches(pools, Stream.K_EFF_FLOORS)
        peak, _ = self._reduce_draws(batches, np.zeros(len(NODES)))
        curve = np.polyfit(NODES[self.node], np.sqrt(peak[0]), 2)
        typical = np.polyval(curve, NODES) ** 2

        def score_floors(floors: FloatArray) -> float:
            floored = self._reduce_draws(batches, floors)[1][0]
            means = np.bincount(self.node, floored) / self.counts
            excess = floored - means[self.node]
            return float(excess @ peak[0] / max(np.linalg.norm(excess), 1e-9))

        # Multiples of 1/4 sum exactly in float32 and are insensitive to input rounding.
        candidates = (np.maximum(np.round(4 * f * typical), 1) / 4 for f in FLOOR_FRACTIONS)
        return max(candidates, key=score_floors)

    def _reduce_draws(
        self, batches: list[Batch], floors: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return each draw's maximum Z^2 and its sum of max(Z^2, floor)."""
        peak = np.zeros((len(batches[0].factors), len(self.node)), np.float32)
        floored = np.zeros(peak.shape)
        for group, batch in zip(self.groups, batches, strict=True):
            rows = min(group.directions, TILE_VALUES // len(self.node))
            # A whole tile of floors is faster than one broadcast row.
            floor = np.tile(floors[self.node].astype(np.float32), (rows, 1))
            ones = np.ones(rows, np.float32)
            for block, _, z in batch.iter_tiles(group.directions):
                np.square(z, out=z)
                np.maximum(peak[block], z.max(axis=0), out=peak[block])
                floored[block] += ones[: len(z)] @ np.maximum(z, floor[: len(z)], out=z)
        return peak.astype(float), floored

    def _run_round(self, batches: list[Batch]) -> RoundStats:
        peak, floored = self._reduce_draws(batches, self.floors)
        factors = batches[0].factors[:, 1:]
        variances = np.square(batches[0].factor_loadings[: self.groups[0].directions, 1:]).mean(0)
        columns = [
            floored - self.floored_mean[self.node],
            variances @ (np.square(factors) - 1),
            *factors[:, :2].swapaxes(0, 1),
            *(np.square(factors[:, :2]) - 1).swapaxes(0, 1),
            compute_floored_max_chi2(peak, self.singletons),
        ]
        variables = np.stack(columns, axis=-1)
        means, covariances = [], []
        for samples in np.split(variables, np.cumsum(self.counts)[:-1], axis=1):
            means.append(samples.mean(axis=1))
            centred = (samples - means[-1][:, None]).reshape(-1, variables.shape[-1])
            covariances.append(centred.T @ centred / (len(centred) - BLOCKS))
        return RoundStats(np.array(means), np.array(covariances))

    def _combine_rounds(
        self, generations: list[tuple[FloatArray, list[RoundStats]]]
    ) -> tuple[Estimate, float]:
        """Return the mean maximum, and the part of its variance that more draws would remove."""
        covariances = np.mean([r.covariances for _, rounds in generations for r in rounds], axis=0)
        inverse = np.linalg.pinv(covariances[:, :-1, :-1], 1e-10, hermitian=True)
        slopes = inverse @ covariances[:, :-1, -1:]
        residual = np.hstack([-slopes[..., 0], np.ones((len(NODES), 1))])
        blocks = [
            np.einsum("rnbv,nv,n->b", [r.means for r in rounds], residual, WEIGHTS) / len(rounds)
            for _, rounds in generations
        ]
        weights = np.repeat([len(rounds) for _, rounds in generations], BLOCKS)
        controls = [controls for controls, _ in generations]
        mean, error = estimate_mean(blocks, controls, weights)
        # The between-block error is noisy, so the within-block variance is a lower bound.
        within_variance = np.einsum("nv,nvw,nw->n", residual, covariances, residual) / self.counts
        # Regressing on the pools' controls costs degrees of freedom.
        weighted = np.hstack(controls) * weights**0.5
        lost_dof = np.sum(np.square(weights**0.5 @ np.linalg.pinv(weighted) @ weighted))
        draw_var = float(within_variance @ WEIGHTS**2 / (weights.sum() - lost_dof))
        return Estimate(mean, max(error, draw_var**0.5)), draw_var


def _integrate_max(
    mean: FloatArray | float, variance: FloatArray | float, floor: FloatArray
) -> FloatArray:
    """Return E[max(Z^2, floor)] for a normal Z with this `mean` and `variance`."""
    sd, root = np.sqrt(np.maximum(variance, 1e-12)), np.sqrt(floor)
    total = floor
    for centre in (mean, -mean):
        gap = (root - centre) / sd
        density = np.exp(-gap * gap / 2) / np.sqrt(2 * np.pi)
        total = total + (centre**2 + sd**2 - floor) * ndtr(-gap) + sd * (root + centre) * density
    return total
