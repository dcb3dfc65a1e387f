"""Searches that run in rounds, and families whose edges have faded.

Each takes a generator and `skill`, which is 0 for pure noise and 1 for a real edge. It returns a
(periods, trials) matrix per round, whose trials were chosen from the results of earlier rounds.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from benchmarks.moves import compute_t_statistics
from benchmarks.worlds import DAY_COUNT, backtest_crossovers, draw_noise

Search = Callable[[Generator, float], list[np.ndarray]]
DAYS_PER_MONTH = 21


def draw_signals(rng, count, t, skilled_count=None):
    """Independent trials, of which `skilled_count` (default: all) have the expected t `t`."""
    is_skilled = rng.permutation(count) < (skilled_count or count)
    return rng.standard_normal((DAY_COUNT, count)) + is_skilled * t / DAY_COUNT**0.5


def apply_edits(initial, edits):
    """Apply each edit to the best trial so far, and record every result as a round."""
    best, rounds = initial, [initial]
    for edit in edits:
        rounds.append(edit(best))
        best = max(best, rounds[-1], key=lambda trial: compute_t_statistics(trial)[0])
    return rounds


def search_small_edits(rng, skill, edit_count=50, correlation=0.93):
    def edit(best):
        return correlation * best + (1 - correlation**2) ** 0.5 * draw_signals(rng, 1, 0.4 * skill)

    return apply_edits(draw_signals(rng, 1, 2 * skill), [edit] * edit_count)


def search_calendar_filters(rng, skill):
    """Skip each weekday and then each month in turn, and keep the filters that help."""
    day = np.arange(DAY_COUNT)[:, None]
    masks = [day % 5 != weekday for weekday in range(5)]
    masks += [day // DAYS_PER_MONTH % 12 != month for month in range(12)]
    return apply_edits(draw_signals(rng, 1, 3.3 * skill), [mask.__mul__ for mask in masks])


def search_asset_removals(rng, skill):
    """Drop each of 20 assets in turn, and leave it out if that helps."""
    assets = draw_signals(rng, 20, 1.2 * skill, 10)
    edits = [asset[:, None].__rsub__ for asset in assets.T]
    return apply_edits(assets.sum(axis=1, keepdims=True), edits)


def search_forward_selection(rng, skill):
    """Add the best of 24 signals to a portfolio, four times, and record every candidate."""
    unused = draw_signals(rng, 24, 2 * skill, 5)
    rounds = [unused]
    for _ in range(3):
        index = compute_t_statistics(rounds[-1]).argmax()
        unused = np.delete(unused, index, axis=1)
        rounds.append(rounds[-1][:, [index]] + unused)
    return rounds


def search_generations(rng, skill):
    """Breed each generation of 16 from the three best trials so far, with mutations."""
    rounds = [draw_signals(rng, 16, 2 * skill, 4)]
    for _ in range(4):
        trials = np.hstack(rounds)
        elite = (trials / trials.std(axis=0))[:, compute_t_statistics(trials).argsort()[-3:]]
        parents = elite[:, rng.integers(3, size=(2, 16))].mean(axis=1)
        rounds.append(parents + 0.4 * draw_signals(rng, 16, 0.4 * skill))
    return rounds


def run_tpe(rng, backtest, trial_count=50):
    import optuna

    rounds = []

    def compute_objective(trial):
        rounds.append(backtest(trial))
        return compute_t_statistics(rounds[-1])[0]

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=int(rng.integers(2**31)))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.optimize(compute_objective, trial_count)
    return rounds


def search_tpe_weights(rng, skill):
    signals = draw_signals(rng, 8, 2.4 * skill, 3)
    return run_tpe(
        rng, lambda trial: signals @ [[trial.suggest_float(str(i), -1, 1)] for i in range(8)]
    )


def search_tpe_crossovers(rng, skill):
    """With skill, the market follows one particular crossover."""
    market = rng.standard_normal(DAY_COUNT + 250)
    prices = np.cumsum(market)
    for day in range(100, len(market)) if skill else ():
        trend = prices[day - 20 : day].mean() - prices[day - 100 : day].mean()
        market[day] += 0.09 * np.sign(trend)
        prices[day] = prices[day - 1] + market[day]

    def backtest(trial):
        pair = trial.suggest_int("fast", 2, 50), trial.suggest_int("slow", 51, 250)
        return backtest_crossovers(market, [pair])[-DAY_COUNT:]

    return run_tpe(rng, backtest)


def list_fixed_ideas(rng, skill):
    """Ideas that were listed in advance, and only recorded over 15 runs."""
    ideas = draw_noise(rng, trials=45, rho=0.3)
    ideas[:, rng.integers(45)] += 3.8 * skill / DAY_COUNT**0.5
    return np.split(ideas, 15, axis=1)


def add_trial_to_faded_family(rng, skill):
    """A steady trial after 20 whose Sharpe ratio fell from 1.5 to 0, in 25 years of months."""
    rivals = rng.standard_normal((300, 20)) + np.linspace(1.5, 0, 300)[:, None] / 12**0.5
    return [rivals, rng.standard_normal((300, 1)) + 4.5 * skill / 300**0.5]


def add_faded_trial(rng, skill):
    """A trial whose Sharpe ratio falls to a third of its initial value, after 20 without skill."""
    edge = skill * np.linspace(1.5, 0.5, 300)[:, None] / 12**0.5
    return [rng.standard_normal((300, 20)), rng.standard_normal((300, 1)) + edge]


ITERATIVE_SEARCHES: dict[str, Search] = {
    "50 small edits": search_small_edits,
    "calendar filters": search_calendar_filters,
    "20 assets dropped in turn": search_asset_removals,
    "forward selection in rounds": search_forward_selection,
    "genetic search": search_generations,
    "TPE on 8 weights": search_tpe_weights,
    "TPE on a crossover": search_tpe_crossovers,
    "fixed ideas in 15 runs": list_fixed_ideas,
}
# In these, the last trial is the claim.
FADING_SEARCHES: dict[str, Search] = {
    "steady beside 20 faded": add_trial_to_faded_family,
    "fading beside 20 empty": add_faded_trial,
}
