"""Correlation matrices: estimating them on ragged rows, and their effective number of trials."""

import warnings

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr

from pytest_overfit.stats.arrays import (
    FloatArray,
    IntArray,
    check_array,
    check_minimum,
    ignore_underflow,
)
from pytest_overfit.stats.null.effective import simulate_k_eff
from pytest_overfit.stats.null.group import factorise_correlation
from pytest_overfit.stats.null.sampling import CorrelatedNormals
from pytest_overfit.utils.errors import OverfitError, require_extra

INPUT_ATOL = 1e-6
EXACT_ATOL = 1e-12
DUPLICATE_ATOL = 1e-3
MIN_DISTANCE = 1e-6


def _check_correlation(matrix: ArrayLike) -> FloatArray:
    name = "correlation (drop flat trials, for which it is undefined)"
    values = check_array(name, matrix, "between -1 and 1", lambda x: np.abs(x) <= 1 + INPUT_ATOL)
    values = np.atleast_2d(values)
    if values.ndim != 2 or values.shape[0] != values.shape[1] or values.size == 0:
        raise OverfitError(f"correlation must be square and non-empty, got shape {values.shape}")
    if np.abs(np.diag(values) - 1).max() > INPUT_ATOL:
        raise OverfitError("correlation must have ones on its diagonal; is it a covariance matrix?")
    if np.abs(values - values.T).max() > INPUT_ATOL:
        raise OverfitError("correlation must be symmetric")
    return values


@ignore_underflow()
def k_eff(correlation: ArrayLike) -> float:
    """Return the effective number of trials (Vertox, "The Effective Number of Tested Strategies").

    Parameters: `correlation` is the trials' correlation matrix.
    Returns: the number of independent trials with the same E[max Z^2]. Its standard error is at
        most 0.35%, or 1% above 5,000 trials.
    Raises: OverfitError if `correlation` is not a positive semi-definite correlation matrix.
    """
    matrix = _check_correlation(correlation)
    original = ((np.abs(matrix) >= 1 - EXACT_ATOL) | np.eye(len(matrix), dtype=bool)).argmax(axis=1)
    duplicates = np.flatnonzero(original != np.arange(len(matrix)))
    sign = np.sign(matrix[duplicates, original[duplicates]])[:, None]
    if (np.abs(matrix[duplicates] - sign * matrix[original[duplicates]]) > DUPLICATE_ATOL).any():
        factorise_correlation(matrix)  # Raises: the duplicates are inconsistent.
    distinct = np.delete(np.delete(matrix, duplicates, axis=0), duplicates, axis=1)

    correlated = np.flatnonzero((np.abs(distinct) > EXACT_ATOL).sum(axis=1) > 1)
    normals = []
    if len(correlated):
        # A canonical order and signs make the result invariant to those of the input.
        order = correlated[(distinct[correlated] ** 2).sum(axis=1).round(9).argsort(stable=True)]
        signs = np.where(distinct[order[-1], order] < 0, -1, 1)
        ordered = distinct[np.ix_(order, order)] * np.outer(signs, signs)
        normals.append(CorrelatedNormals(factorise_correlation(ordered), len(order), stream=1))
    return simulate_k_eff(normals, len(distinct) - len(correlated)).value


def participation_ratio(correlation: ArrayLike) -> float:
    """Return the participation ratio, which falls towards 1 as duplicates are added.

    Parameters: `correlation` is the trials' correlation matrix.
    Returns: (sum of eigenvalues)^2 / sum of squared eigenvalues.
    Raises: OverfitError if `correlation` is not a correlation matrix.
    """
    matrix = _check_correlation(correlation)
    return float(len(matrix) ** 2 / np.square(matrix).sum())


def effective_rank(correlation: ArrayLike) -> float:
    """Return the effective rank (Roy and Vetterli), which duplicates also reduce.

    Parameters: `correlation` is the trials' correlation matrix.
    Returns: exp(entropy of the normalised eigenvalues).
    Raises: OverfitError if `correlation` is not a correlation matrix.
    """
    eigenvalues = np.maximum(np.linalg.eigvalsh(_check_correlation(correlation)), 0)
    return float(np.exp(entr(eigenvalues / eigenvalues.sum()).sum()))


def average_correlation_trials(correlation: ArrayLike) -> float:
    """Return the trial count implied by the mean correlation rho (Bailey and Lopez de Prado 2014).

    Parameters: `correlation` is the correlation matrix of K trials.
    Returns: rho + (1 - rho) K.
    Raises: OverfitError if `correlation` is not a correlation matrix.
    """
    matrix = _check_correlation(correlation)
    trials = len(matrix)
    rho = (matrix.sum() - trials) / max(trials * (trials - 1), 1)
    return float(rho + (1 - rho) * trials)


def onc_clusters(
    correlation: ArrayLike,
    *,
    max_clusters: int | None = None,
    restarts: int = 3,
    rng: np.random.Generator | int | None = 0,
) -> list[list[int]]:
    """Cluster trials by ONC (Lopez de Prado, Machine Learning for Asset Managers).

    k-means runs on sqrt((1 - rho) / 2), with the k that maximises the silhouettes' mean over their
    sd. Clusters of below-average quality are clustered again.

    Parameters: `correlation` is the trials' correlation matrix; `max_clusters` defaults to half
        the trials; `restarts` counts k-means++ seedings; `rng` seeds them and affects the result.
    Returns: each cluster's trial indices. The cluster count estimates the number of trials.
    Raises: OverfitError if `correlation` is invalid, `max_clusters` < 2 or `restarts` < 1.
    """
    require_extra("onc", "ONC", "sklearn")
    matrix = _check_correlation(correlation)
    default = max(len(matrix) // 2, 2)
    limit = default if max_clusters is None else int(check_minimum("max_clusters", max_clusters, 2))
    restart_count = int(check_minimum("restarts", restarts, 1))
    labels = _cluster_rows(matrix, limit, restart_count, np.random.default_rng(rng))
    return sorted(np.flatnonzero(labels == label).tolist() for label in np.unique(labels))


def _cluster_rows(
    matrix: FloatArray, limit: int, restarts: int, rng: np.random.Generator
) -> IntArray:
    from scipy.spatial.distance import pdist, squareform

    features = np.sqrt(np.maximum(1 - matrix, 0) / 2)
    distances = squareform(pdist(features))
    labels = _fit_k_means(features, distances, limit, restarts, rng)
    if labels.max() == 0:
        return labels
    quality = _score_clusters(distances, labels)
    weak_labels = np.flatnonzero(quality < quality.mean())
    if len(weak_labels) < 2:
        return labels
    weak_rows = np.flatnonzero(np.isin(labels, weak_labels))
    revised = labels.copy()
    sublabels = _cluster_rows(matrix[np.ix_(weak_rows, weak_rows)], limit, restarts, rng)
    revised[weak_rows] = labels.max() + 1 + sublabels
    revised = np.unique(revised, return_inverse=True)[1]
    return revised if _score_clusters(distances, revised).mean() > quality.mean() else labels


def _fit_k_means(
    features: FloatArray, distances: FloatArray, limit: int, restarts: int, rng: np.random.Generator
) -> IntArray:
    from sklearn.cluster import KMeans, kmeans_plusplus
    from sklearn.exceptions import ConvergenceWarning

    best_labels, best_quality = np.zeros(len(features), int), -np.inf
    n_distinct = np.count_nonzero(
        (distances < MIN_DISTANCE).argmax(axis=1) == np.arange(len(features))
    )
    limit = min(limit, len(features) - 1, int(n_distinct))
    for _ in range(restarts if limit >= 2 else 0):
        # The first k centres of a k-means++ seeding are a valid seeding for k clusters.
        centres = kmeans_plusplus(features, limit, random_state=int(rng.integers(2**31)))[0]
        for k in range(2, limit + 1):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                labels = KMeans(k, init=centres[:k], n_init=1).fit_predict(features)
            labels = np.unique(labels, return_inverse=True)[1]
            quality = _compute_t_ratio(_compute_silhouettes(distances, labels))
            if quality > best_quality:
                best_labels, best_quality = labels, quality
    return best_labels


def _compute_silhouettes(distances: FloatArray, labels: IntArray) -> FloatArray:
    """Return scikit-learn's silhouettes by one matrix product, since ONC needs thousands."""
    membership = np.eye(labels.max() + 1)[labels]
    sizes, totals = membership.sum(axis=0), distances @ membership
    mean_within = totals[np.arange(len(labels)), labels] / np.maximum(sizes[labels] - 1, 1)
    nearest = np.where(membership > 0, 1e300, totals / sizes).min(axis=1)
    widths = (nearest - mean_within) / np.maximum(np.maximum(nearest, mean_within), 1e-300)
    return np.where(sizes[labels] > 1, widths, 0)


def _score_clusters(distances: FloatArray, labels: IntArray) -> FloatArray:
    widths = _compute_silhouettes(distances, labels)
    return np.array([_compute_t_ratio(widths[labels == i]) for i in range(labels.max() + 1)])


def _compute_t_ratio(widths: FloatArray) -> float:
    return float(widths.mean() / max(float(widths.std()), 1e-9))


def compute_pairwise_correlations(rows: FloatArray, min_overlap: int) -> FloatArray:
    """Correlate each pair of `rows` where neither is NaN. A shorter overlap gives NaN."""
    observed, values = (~np.isnan(rows)).astype(float), np.nan_to_num(rows)
    counts, sums = observed @ observed.T, values @ observed.T
    with np.errstate(divide="ignore", invalid="ignore"):
        variances = values**2 @ observed.T - sums**2 / counts
        matrix = (values @ values.T - sums * sums.T / counts) / np.sqrt(variances * variances.T)
    matrix[(counts < min_overlap) | ~np.isfinite(matrix)] = np.nan
    np.fill_diagonal(matrix, 1)
    return np.asarray(matrix.clip(-1, 1))
