"""Test whether a family's trials reproduce a series beyond their common factor.

Strategies on one market are all correlated, so the family's first principal component is removed
from both sides. A regression fitted on half of the periods must hold on the other half.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pytest_overfit.stats.arrays import BoolArray, FloatArray, IntArray, dot_rows
from pytest_overfit.stats.regression import fit_stepwise

MIN_SHARED_PERIODS = 24
# The fraction of the variance, net of the common factor, that the trials must explain.
MIN_EXPLAINED_SHARE = 0.75
# A family of near-duplicates equals its common factor, so copies are detected by raw correlation.
MIN_COPY_CORRELATION = 0.995
# Fit on at most this many trials, and only if their correlations agree across the two halves.
MAX_CANDIDATES, MIN_SPLIT_AGREEMENT = 400, 0.3
# In a blend, a family has a common factor only if its equicorrelation reaches this value.
MIN_FACTOR_CORRELATION = 0.3
# A family must contribute this fraction of a blend. Trials this correlated with it are variants.
MIN_CONTRIBUTION, MIN_VARIANT_CORRELATION = 0.1, 0.85
MIN_RESIDUAL_SS = 1e-8
MIN_NORM = 1e-15

type RowLoader = Callable[[IntArray], FloatArray]
"""Returns the rows of the added trials at the given indices."""


class SplitHalfFit(NamedTuple):
    """A regression fitted on one half of the periods and validated on `test_slice`."""

    regressors: IntArray
    test_slice: slice
    residual_ss: float
    """The target's sum of squares on `test_slice`, net of the common factors."""
    share: float
    """The explained fraction of the target's total variance."""


class FamilyComparison:
    """`targets`, and a sample of each family, are rows on the same periods, NaN where missing."""

    def __init__(self, targets: FloatArray, samples: Sequence[FloatArray]) -> None:
        self._periods = ~np.all([np.isnan(sample).all(axis=0) for sample in samples], axis=0)
        self.has_enough_periods = self._periods.sum() >= MIN_SHARED_PERIODS
        if not self.has_enough_periods:
            return
        middle = int(self._periods.sum()) // 2
        self._halves = slice(middle), slice(middle, None)
        factors = [self._compute_first_component(sample) for sample in samples]
        self._factor_families = np.flatnonzero(
            [rho >= MIN_FACTOR_CORRELATION or len(samples) == 1 for _, rho in factors]
        )
        self._factors = np.array([factor for factor, _ in factors])[self._factor_families]
        self._factor_basis = np.linalg.qr(self._factors.T)[0]
        self._targets = self._standardize_rows(targets)
        self._residuals = self._remove_factors(self._targets)
        self._correlations: list[FloatArray] = []

    def add_trials(self, rows: FloatArray) -> None:
        """Store the targets' correlations with `rows`: residual in each half, and raw overall."""
        unit_rows = self._standardize_rows(rows)
        residuals = self._remove_factors(unit_rows)
        halves = [
            _normalize_rows(self._residuals[:, half]) @ _normalize_rows(residuals[:, half]).T
            for half in self._halves
        ]
        self._correlations.append(np.array([*halves, self._targets @ unit_rows.T], np.float16))

    def compute_explained_share(self, target: int, load_rows: RowLoader) -> float | None:
        """Return the R-squared of `target` on a single family, or None if it is immaterial."""
        corr = self._get_correlations(target)
        if (max_corr := np.abs(corr[2]).max()) >= MIN_COPY_CORRELATION:
            return float(min(max_corr, 1) ** 2)
        mask = np.ones(corr.shape[1], bool)
        fit = next(self._iter_fits(target, corr, load_rows, mask, MIN_SPLIT_AGREEMENT), None)
        return fit.share if fit else None

    def find_contributors(
        self, target: int, load_rows: RowLoader, families: IntArray, target_family: int
    ) -> tuple[list[int], float] | None:
        """Return the other families that contribute to a blend, and the blend's R-squared.

        `families` holds the family index of each added trial, and `target_family` that of `target`.
        """
        corr = self._get_correlations(target)
        corr[:, (families == target_family) & (np.abs(corr[2]) > MIN_VARIANT_CORRELATION)] = 0
        is_other = families != target_family
        for fit in self._iter_fits(target, corr, load_rows, is_other, MIN_CONTRIBUTION / 2):
            rows = np.vstack([self._standardize_rows(load_rows(fit.regressors)), self._factors])
            rows, values = rows[:, fit.test_slice], self._targets[target, fit.test_slice]
            limit = _compute_residual(values, rows) + MIN_CONTRIBUTION * fit.residual_ss
            # The common factor is all that near duplicates contribute. But it may be the market,
            # so it counts only in a blend to which another family contributes trials.
            sources = families[fit.regressors]
            by_trials = _find_required(values, rows, sources, limit)
            with_factors = _find_required(
                values, rows, np.append(sources, self._factor_families), limit
            )
            if by_trials - {target_family} and len(with_factors) > 1:
                return sorted(with_factors - {target_family}), fit.share
        return None

    def _iter_fits(
        self,
        target: int,
        corr: FloatArray,
        load_rows: RowLoader,
        mask: BoolArray,
        min_agreement: float,
    ) -> Iterator[SplitHalfFit]:
        """Yield validated fits, skipping a half if the trials in `mask` lack `min_agreement`."""
        for half, (train, test) in enumerate((self._halves, self._halves[::-1])):
            indices = np.sort(np.argsort(np.abs(corr[half]))[-MAX_CANDIDATES:])
            indices = indices[corr[half, indices] != 0]
            if (corr[0] * corr[1] * mask)[indices].sum() <= min_agreement:
                continue
            y = self._residuals[target]
            rows = self._remove_factors(self._standardize_rows(load_rows(indices)))
            norms = np.maximum(np.linalg.norm(rows[:, train], axis=1), 1e-12)
            y_norm = np.linalg.norm(y[train])
            fit = fit_stepwise(y[train] / y_norm, _normalize_rows(rows[:, train]), len(y[train]))
            terms = (y_norm * fit.weights / norms[fit.indices])[:, None] * rows[fit.indices, test]
            errors, total_ss = y[test] - terms.sum(axis=0), float(y[test] @ y[test])
            if errors @ errors < (1 - MIN_EXPLAINED_SHARE) * total_ss:
                share = 1 - errors @ errors / np.square(self._targets[target, test]).sum()
                yield SplitHalfFit(indices[fit.indices], test, total_ss, float(share))

    def _get_correlations(self, target: int) -> FloatArray:
        return np.hstack([part[:, target] for part in self._correlations]).astype(float)

    def _compute_first_component(self, sample: FloatArray) -> tuple[FloatArray, float]:
        """Return the first principal component and the equicorrelation with the same eigenvalue."""
        unit_rows = self._standardize_rows(sample)
        eigenvalues, eigenvectors = np.linalg.eigh(unit_rows @ unit_rows.T)
        n_others = int(np.count_nonzero(unit_rows.any(axis=1))) - 1
        return eigenvectors[:, -1] @ unit_rows, float(eigenvalues[-1] - 1) / max(n_others, 1)

    def _standardize_rows(self, rows: FloatArray) -> FloatArray:
        rows = rows[:, self._periods]
        missing = np.isnan(rows)
        rows = np.where(missing, 0, rows)
        means = rows.sum(axis=1) / np.maximum(rows.shape[1] - missing.sum(axis=1), 1)
        return _normalize_rows(np.where(missing, 0, rows - means[:, None])).astype(np.float32)

    def _remove_factors(self, unit_rows: FloatArray) -> FloatArray:
        residuals = unit_rows - (unit_rows @ self._factor_basis) @ self._factor_basis.T
        # Zero the rows whose residual is only rounding error.
        return np.asarray(residuals * (dot_rows(residuals, residuals) > MIN_RESIDUAL_SS)[:, None])


def _find_required(
    values: FloatArray, rows: FloatArray, owners: IntArray, limit: float
) -> set[int]:
    """Return the `owners` of the first rows without which the residual would reach `limit`."""
    return {
        owner
        for owner in np.unique(owners).tolist()
        if _compute_residual(values, np.delete(rows, np.flatnonzero(owners == owner), 0)) >= limit
    }


def _compute_residual(values: FloatArray, rows: FloatArray) -> float:
    """Return the residual sum of squares of the least-squares fit of `values` by `rows`."""
    return float(np.square(values - np.linalg.lstsq(rows.T, values)[0] @ rows).sum())


def _normalize_rows(rows: FloatArray) -> FloatArray:
    norms = np.sqrt(dot_rows(rows, rows))[:, None]
    return np.asarray(np.divide(rows, norms, out=np.zeros_like(rows), where=norms > MIN_NORM))
