"""Ledger trials that explain a claim's returns on its dates count against it."""

import numpy as np
import pytest

from benchmarks.related import CASES, measure_related_rate
from pytest_overfit.stats.relatedness import FamilyComparison

SEARCH_SOURCE = """
table = pd.DataFrame({{i: add_dates(make_noise(i, 2.3 - i / 10)) for i in range(60)}})

def test_search(strategy_trials):
    strategy_trials.record_many(table, family="search")

@claim(family="{family}")
def test_it(strategy_trials):
    strategy_trials.record({claimed})
"""


@pytest.mark.parametrize(
    "claimed",
    [
        'table[0], name="0"',
        "table[0]",
        "3 * table[0] + make_noise(99) / 3",
        "table[[0, 1]].mean(axis=1)",
    ],
)
def test_search_counts_against_claim_in_new_family(repo, claimed):
    repo.write_tests(SEARCH_SOURCE.format(family="v2", claimed=claimed))
    result = repo.run("--overfit-report")
    assert (result.ret, result.claim["n_trials"] >= 60) == (1, True)
    assert "'search'" in result.text
    assert repo.run("-k", "not test_search", "--overfit-no-ledger").claim["fwer"] < 0.02


def test_blend_on_searched_dates_reports_holdout_overlap(repo):
    repo.write_tests(
        SEARCH_SOURCE.format(family="holdout", claimed="table[[0, 1, 2, 3]].mean(axis=1)[100:]")
    )
    result = repo.run()
    assert (result.ret, "holdout-overlap" in result.text) == (1, True)


@pytest.mark.parametrize(
    "claimed", ["add_dates(make_noise(0, 2.3), '2020')", "add_dates(make_noise(99, 2.3))"]
)
def test_disjoint_dates_and_independent_returns_are_unrelated(repo, claimed):
    repo.write_tests(SEARCH_SOURCE.format(family="holdout", claimed=claimed))
    result = repo.run()
    assert (result.ret, result.claim["n_trials"]) == (0, 1)


def test_common_market_factor_does_not_relate_families(repo):
    repo.write_tests("""
        market = make_noise(0, 2.3)
        def test_other_team(strategy_trials):
            table = {i: market + 0.3 * make_noise(i + 1) for i in range(200)}
            strategy_trials.record_many(table, family="theirs", adaptive=True)
        @claim
        def test_claim(strategy_trials): strategy_trials.record(market + 0.3 * make_noise(999))
        """)
    result = repo.run()
    assert (result.ret, result.claim["n_trials"]) == (0, 1)


@pytest.mark.parametrize("case", list(CASES))
def test_only_derived_strategies_are_related(case):
    assert measure_related_rate(case, 8) == float(CASES[case].is_derived)


@pytest.mark.parametrize("family", ["momentum", "combo"])
def test_blend_of_two_families_counts_both(repo, family):
    repo.write_tests(f"""
        table = pd.DataFrame({{i: add_dates(make_noise(i, 2.1 - i // 2 / 7)) for i in range(60)}})
        def test_search(strategy_trials):
            strategy_trials.record_many(table.iloc[:, ::2], family="{family}")
            strategy_trials.record_many(table.iloc[:, 1::2], family="value")
        @claim(family="combo")
        def test_it(strategy_trials):
            strategy_trials.record(table[0] + table[1], name="even", selected=True)
            strategy_trials.record(table[0] + 1.2 * table[1], name="tilted")
        """)
    result = repo.run()
    assert (result.ret, result.claim["n_trials"]) == (1, 62)


def test_exposure_to_two_market_factors_does_not_relate_families(repo):
    repo.write_tests("""
        def test_other_team(strategy_trials):
            for market in (0, 1):
                factor, seed = make_noise(market), 100 * market + 2
                table = {i: factor + 0.3 * make_noise(seed + i) for i in range(20)}
                strategy_trials.record_many(table, family=f"team {market}")
        @claim
        def test_claim(strategy_trials):
            for i in range(3):
                markets = make_noise(0, 2) + make_noise(1, 2)
                strategy_trials.record(markets + 0.3 * make_noise(900 + i))
        """)
    assert repo.run().claim["n_trials"] == 3


@pytest.mark.parametrize("claimed", ["table[0].to_numpy()", "table[0].resample('W').sum()"])
def test_undated_or_resampled_trial_is_related(repo, claimed):
    repo.write_tests(SEARCH_SOURCE.format(family="v2", claimed=claimed))
    result = repo.run()
    assert (result.ret, result.claim["n_trials"]) == (1, 61)


@pytest.mark.parametrize(
    "claimed", ["table[0][:-1]", "table[0] - 1e-5", "table[[0, 1]].mean(axis=1)"]
)
def test_claim_derived_from_retired_trials_counts_them(repo, claimed):
    repo.write_tests(SEARCH_SOURCE.format(family="search", claimed=claimed))
    repo.run("-k", "test_search")
    repo.run_cli("ledger", "retire", "--test=test_it.py::test_search", "--reason=tidying")
    repo.write_tests(
        SEARCH_SOURCE.format(family="search", claimed=claimed).replace("def test_search", "def old")
    )
    result = repo.run()
    assert (result.ret, result.claim["n_trials"] >= 60) == (1, True)


@pytest.mark.parametrize(
    ("searched", "claimed"),
    [
        ("table.to_numpy()", "table[0].to_numpy()[1:]"),
        ("table.to_numpy()", "table[0].to_numpy()[:-30]"),
        ("table.to_numpy()[30:]", "table[[0, 1, 2]].mean(axis=1).to_numpy()"),
        ("table", "table[0].shift(1)"),
        ("table", "table[0].shift(1, 'D')"),
        ("table", "table[[0, 1]].mean(axis=1).shift(-1, 'B')"),
        ("table.resample('ME').sum()", "table[0]"),
        ("table.resample('MS').sum()", "table[[0, 1]].mean(axis=1)"),
    ],
)
def test_search_counts_under_any_alignment_of_the_claim(repo, searched, claimed):
    source = SEARCH_SOURCE.format(family="v2", claimed=claimed).replace("/ 10)", "/ 10, 1300)")
    repo.write_tests(source.replace("record_many(table", f"record_many({searched}"))
    claim = repo.run().claim
    assert claim["n_trials"] == 61
    assert "mean" in claimed or not claim["passed"]


@pytest.mark.parametrize("weight", [0.3, 0.5, 0.7])
def test_blend_with_a_family_of_near_duplicates_counts_both_families(repo, weight):
    repo.write_tests(f"""
        wide = {{i: make_noise(i, 2.3 - i / 10) for i in range(60)}}
        narrow = {{i: make_noise(100, 1) + 0.02 * make_noise(200 + i) for i in range(3)}}
        def test_search(strategy_trials):
            strategy_trials.record_many(wide, family="wide")
            strategy_trials.record_many(narrow, family="narrow")
        @claim(family="blend")
        def test_it(strategy_trials):
            strategy_trials.record({weight} * wide[0] + (1 - {weight}) * narrow[0])
        """)
    assert repo.run().claim["n_trials"] == 64


def test_shared_market_factor_alone_does_not_relate_a_blend_of_its_own_family():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        market = rng.standard_normal(250)
        own_trials = 0.5 * market + rng.standard_normal((40, 250))
        other_trials = market + 0.5 * rng.standard_normal((100, 250))
        trials = np.vstack([other_trials, own_trials])
        comparison = FamilyComparison(
            (own_trials[:3].mean(axis=0) + 0.5 * market)[None], [other_trials]
        )
        comparison.add_trials(trials)
        families = np.repeat([0, 1], [100, 40])
        assert comparison.find_contributors(0, trials.__getitem__, families, 1) is None
