"""How often a claim gets through by being looked at again, with new dates or new trials.

python -m benchmarks.waiting [PATHS]
"""

import sys

import numpy as np
from scipy.special import ndtri
from tabulate import tabulate

from benchmarks.calibration import compute_fwer
from benchmarks.moves import compute_t_statistics
from benchmarks.searches import draw_signals, search_small_edits
from pytest_overfit.gate.sequential_testing import Look, compute_alpha_fraction

LEVEL, WEEKS_PER_YEAR, BATCH_SIZE = 0.05, 52, 20_000


def _compute_critical_t(level, trials):
    return -ndtri(1 - (1 - np.asarray(level)) ** (1 / trials))


def simulate_repeated_tests(first, last, trials, sharpe, paths):
    """With weekly looks from year `first` to `last`: at a constant level, and as the gate judges.

    The trials are independent and normal. One has this annual Sharpe ratio, and the others none.
    """
    rng, ends = (
        np.random.default_rng(0),
        np.arange(first * WEEKS_PER_YEAR, last * WEEKS_PER_YEAR + 1),
    )
    looks = [Look(0, end, trials) for end in ends.tolist()]
    shares = [compute_alpha_fraction(looks[: count + 1]) for count in range(len(looks))]
    hurdles = [_compute_critical_t(LEVEL * np.array(share), trials) for share in (1, shares)]
    steps, passed = np.sqrt(np.diff(ends, prepend=0), dtype=np.float32), np.zeros((2, 2))
    for _ in range(paths // BATCH_SIZE):
        t = (rng.standard_normal((BATCH_SIZE, len(ends)), np.float32) * steps).cumsum(1) / ends**0.5
        for row, edge in enumerate((0, sharpe * (ends / WEEKS_PER_YEAR) ** 0.5)):
            passed[row] += [(t > hurdle - edge).any(axis=1).sum() / paths for hurdle in hurdles]
    return 1 - (1 - passed[0]) ** (trials - 1) * (1 - passed[1])


def list_ideas(rng, skill):
    return np.hsplit(draw_signals(rng, 50, 4 * skill, 1), 50)


def rejudge_search(rounds, stores_every_run):
    """Return whether the best trial so far ever passes: at a constant level, and as judged.

    The ledger stores a verdict when the claimed trial changes: at each new best trial of a sweep,
    and in every run of a test that is edited.
    """
    returns, failures, passes_constant = np.hstack(rounds) / 100, [], False
    t = compute_t_statistics(returns)
    for count, is_best in enumerate(t >= np.maximum.accumulate(t), 1):
        if not (is_best or stores_every_run):
            continue
        look, fwer = Look(0, len(returns), count), 1
        if is_best and t[count - 1] > 1:
            fwer = compute_fwer(returns[:, :count], None, np.arange(count))
        passes_constant |= fwer <= LEVEL
        if fwer <= LEVEL * compute_alpha_fraction([*failures, look]):
            return True, True
        failures += [look] * (fwer > LEVEL)
    return passes_constant, False


def simulate_added_trials(search, skill, paths):
    rng = np.random.default_rng(0)
    return np.mean(
        [rejudge_search(search(rng, skill), search is search_small_edits) for _ in range(paths)],
        axis=0,
    )


if __name__ == "__main__":
    rows = []
    for first, trials in ((5, 1), (5, 50), (3, 50), (1, 50)):
        null_returns, skill = (
            simulate_repeated_tests(first, 10, trials, s, 400_000) for s in (0, 1)
        )
        cells = [f"{null_returns[0]:.1%}", f"{null_returns[1]:.1%}", f"{skill[1] / skill[0]:.2f}"]
        rows.append([f"{first} to 10", trials, *cells])
    headers = ["Years", "Trials", "Luck, at 5% each time", "Luck, as judged", "Skill kept"]
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n")
    rows, paths = [], int(sys.argv[1]) if len(sys.argv) > 1 else 600
    for name, search in (("50 ideas", list_ideas), ("50 edits", search_small_edits)):
        null, skill = (
            simulate_added_trials(search, 0, paths),
            simulate_added_trials(search, 1, paths // 3),
        )
        rows.append([name, f"{null[0]:.1%}", f"{null[1]:.1%}", f"{skill[1] / skill[0]:.2f}"])
    print(tabulate(rows, ["Search", *headers[2:]], "github", disable_numparse=True))
