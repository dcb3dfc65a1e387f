"""The probability of backtest overfitting (Bailey, Borwein, Lopez de Prado and Zhu)."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from pytest_overfit.stats.arrays import FloatArray, count_bits, iter_slices
from pytest_overfit.stats.profile import FLAT_RTOL
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.progress import track_progress

MAX_BLOCKS = 24
TILE_VALUES = 32_000
TIE_TOLERANCE = np.float32(1e-6)


@dataclass(frozen=True)
class Pbo:
    probability: float
    """The fraction of splits whose in-sample best is at or below the out-of-sample median."""
    logits: FloatArray
    """For each split, the logit of that trial's relative out-of-sample rank."""
    n_trials: int
    n_periods: int


def compute_pbo(returns: FloatArray, n_blocks: int = 16) -> Pbo:
    """Run combinatorially symmetric cross-validation on complete (periods, trials) `returns`.

    Trailing periods that do not fill one of `n_blocks` equal blocks are dropped.
    """
    if not isinstance(n_blocks, int | np.integer) or n_blocks not in range(2, MAX_BLOCKS + 1, 2):
        raise OverfitError(f"n_blocks must be even and from 2 to {MAX_BLOCKS}, got {n_blocks!r}")
    periods, trials = returns.shape
    if trials < 2:
        raise OverfitError(f"PBO needs at least 2 trials that are not flat, got {trials}")
    if periods < 2 * n_blocks:
        raise OverfitError(
            f"PBO with {n_blocks} blocks needs {2 * n_blocks} periods that all trials share, "
            f"got {periods}"
        )
    length = periods // n_blocks
    blocks = returns[: length * n_blocks].reshape(n_blocks, length, trials)
    sums, squares = blocks.sum(axis=1), np.einsum("bpt,bpt->bt", blocks, blocks)
    # After scaling, float32 suffices. The floor gives an all-zero half a score of 0.
    scale = np.sqrt(np.maximum(squares.sum(axis=0), 1e-300))
    sums = (sums / scale).astype(np.float32)
    squares = np.maximum(squares / scale**2, FLAT_RTOL**4).astype(np.float32)

    splits = _enumerate_splits(int(n_blocks))
    ranks = np.empty((splits.shape[1], 2))
    for chunk in track_progress(
        list(iter_slices(splits.shape[1], max(TILE_VALUES // trials, 4))), "PBO"
    ):
        halves = splits[:, chunk].reshape(-1, n_blocks)
        # s |s| / sum(x^2) rises with the Sharpe ratio, and needs no square root.
        score = halves @ sums
        score *= np.abs(score)
        score /= halves @ squares
        size = len(score) // 2
        winners = score.argmax(axis=1).reshape(2, size)[::-1].ravel()
        test_score = score[np.arange(2 * size), winners][:, None]
        # Duplicates must tie, although rounding error can separate their scores.
        margin = TIE_TOLERANCE * (np.abs(test_score) + np.sqrt(np.abs(test_score)))
        wins = count_bits(np.packbits(score < test_score - margin, axis=1))
        losses = count_bits(np.packbits(score > test_score + margin, axis=1))
        ranks[chunk] = ((trials + 1 + wins - losses) / 2).reshape(2, size).T
    logits = np.log(ranks / (trials + 1 - ranks)).ravel()
    return Pbo(float(np.mean(logits <= 0)), logits, trials, length * n_blocks)


@cache
def _enumerate_splits(n_blocks: int) -> FloatArray:
    """Return a mask for each unordered split, shaped (half and complement, splits, blocks)."""
    codes = np.arange(2 ** (n_blocks - 1), dtype=np.uint32)
    codes = codes[np.bitwise_count(codes) == n_blocks // 2]
    half = (codes[:, None] >> np.arange(n_blocks, dtype=np.uint32) & 1).astype(np.float32)
    return np.stack([half, 1 - half])
