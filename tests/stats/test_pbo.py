from itertools import combinations

import numpy as np
import pytest
from scipy.stats import rankdata

from pytest_overfit import OverfitError, pbo


def iter_reference_logits(returns, n_blocks):
    blocks = np.split(returns[: len(returns) // n_blocks * n_blocks], n_blocks)
    for train_blocks in combinations(range(n_blocks), n_blocks // 2):
        halves = [
            np.vstack([b for i, b in enumerate(blocks) if (i in train_blocks) == side])
            for side in (True, False)
        ]
        train, test = (half.mean(axis=0) / half.std(axis=0) for half in halves)
        rank = rankdata(test)[train.argmax()] / (len(test) + 1)
        yield np.log(rank / (1 - rank))


@pytest.mark.parametrize(("n_blocks", "expected"), [(16, 0.480031), (8, 0.528571)])
def test_matches_public_packages(n_blocks, expected):
    returns = np.random.default_rng(0).standard_normal((1264, 200)) * 0.01
    assert pbo(returns, n_blocks).probability == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("trials", [2, 7, 30])
def test_logits_match_reference_with_duplicates(trials):
    returns = np.random.default_rng(trials).standard_normal((131, trials)) + 0.05
    returns = np.hstack([returns, returns[:, :2]])
    assert np.sort(pbo(returns, 8).logits) == pytest.approx(
        sorted(iter_reference_logits(returns, 8))
    )


def test_uses_shared_periods_of_trials_that_vary():
    returns = np.random.default_rng(1).standard_normal((200, 6))
    padded = np.column_stack([returns, np.zeros(200)])
    padded[:40, 0] = np.nan
    assert pbo(padded, 8).probability == pbo(returns[40:], 8).probability


@pytest.mark.parametrize(
    ("shape", "n_blocks", "message"),
    [((100, 1), 16, "2 trials"), ((20, 5), 16, "32 periods"), ((99, 5), 7, "even")],
)
def test_invalid_input_raises_with_reason(shape, n_blocks, message):
    with pytest.raises(OverfitError, match=message):
        pbo(np.random.default_rng(0).standard_normal(shape), n_blocks)
