"""Array types and argument checks."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pytest_overfit.utils.errors import OverfitError

FloatArray = NDArray[np.floating[Any]]
IntArray = NDArray[np.integer[Any]]
BoolArray = NDArray[np.bool_]
PackedBits = NDArray[np.uint8]
# The result of a broadcasting formula: a float for scalars, otherwise an array.
Number = Any

# Keeps log(1 - p) finite.
MAX_PROBABILITY = 1 - 1e-16


def iter_slices(length: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def find_root(function: Callable[[float], float], low: float, high: float, step: float) -> float:
    """Return the first x from `low`, to within `step`, where the decreasing `function` is <= 0.

    Importing scipy.optimize would take longer than judging a small sweep.
    """
    steps = range(math.ceil((high - low) / step))
    return float(low + step * bisect_left(steps, True, key=lambda i: function(low + i * step) <= 0))


def ignore_underflow() -> np.errstate:
    """Let tail probabilities round to zero, even under np.seterr(all="raise")."""
    return np.errstate(under="ignore")


def dot_rows(left: FloatArray, right: FloatArray) -> FloatArray:
    return np.asarray(np.vecdot(left, right))


def compute_empirical_tails(draws: FloatArray) -> FloatArray:
    """Return the fraction of `draws` that exceed each one, counting half of itself."""
    return (
        np.asarray(np.argsort(-draws, axis=None).argsort() + 0.5).reshape(draws.shape) / draws.size
    )


def count_bits(bits: PackedBits) -> IntArray:
    return np.asarray(np.bitwise_count(bits).sum(axis=1, dtype=np.int32))


def check_array(
    name: str,
    value: ArrayLike,
    requirement: str = "finite",
    predicate: Callable[[FloatArray], BoolArray] = np.isfinite,
) -> FloatArray:
    try:
        array = np.asarray(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise OverfitError(f"{name} must be numeric: {error}") from None
    invalid = ~(np.isfinite(array) & predicate(array))
    if invalid.any():
        raise OverfitError(f"{name} must be {requirement}, got {array[invalid].flat[0]:g}")
    return array


def check_minimum(name: str, value: ArrayLike, minimum: float) -> FloatArray:
    return check_array(name, value, f"finite and at least {minimum:g}", lambda x: x >= minimum)


def check_positive(name: str, value: ArrayLike) -> FloatArray:
    return check_array(name, value, "finite and above 0", lambda x: x > 0)


def check_probability(name: str, value: ArrayLike) -> FloatArray:
    return check_array(name, value, "between 0 and 1", lambda x: (x >= 0) & (x <= 1))
