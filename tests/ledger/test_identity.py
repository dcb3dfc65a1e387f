"""When two recordings are one trial, and what the ledger gives back for it."""

import numpy as np
import pandas as pd
import pytest

from pytest_overfit import Ledger
from pytest_overfit.ledger import catalogue
from pytest_overfit.trials.model import ReplayResult, Series, Trial

DAYS = pd.bdate_range("2015-01-01", periods=1500)


def make_returns(seed, t=0.0):
    x = np.random.default_rng(seed).standard_normal(len(DAYS))
    return pd.Series(((x - x.mean()) / x.std() + t / len(x) ** 0.5) / 100, DAYS)


def get_size(ledger):
    return sum(file.stat().st_size for file in ledger.path.rglob("*.*"))


def record_sweep(ledger, change=lambda r: r, parameter="i", family="default"):
    """Trial 0 is the best."""
    table = np.column_stack([change(make_returns(i, 0 if i else 2)) for i in range(10)])
    index = change(make_returns(0)).index
    recorder = ledger.recorder(family)
    for i, column in enumerate(table.T):
        recorder.record(pd.Series(column, index), params={parameter: i})
    return table


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.mark.parametrize(
    ("change", "parameter"),
    [
        (lambda r: r[:1400] / 2, "i"),
        (lambda r: r[:1400], "lookback"),
        (lambda r: r[:1400].astype("f4").astype(float) / 3, "lookback"),
        (lambda r: r / 2, "lookback"),
        (lambda r: r[100:] / 2, "lookback"),
    ],
    ids=["rescaled", "renamed", "both, with float noise", "grown too", "rolled too"],
)
@pytest.mark.parametrize("compacted", [False, True])
def test_copy_is_the_same_trial_and_round_trips(ledger, change, parameter, compacted):
    record_sweep(ledger, lambda r: r[:1400])
    table = record_sweep(ledger, change, parameter)
    if compacted:
        ledger.compact()
    trials, written = ledger.trials(), get_size(ledger)
    assert [trial.params for trial in trials] == [{parameter: i} for i in range(10)]
    restored = np.column_stack([trial.series.values[-len(table) :] for trial in trials])
    np.testing.assert_allclose(restored, table, rtol=1e-6)
    record_sweep(ledger, change, parameter)
    assert get_size(ledger) == written
    record_sweep(ledger, lambda r: r[:1400])
    assert ledger.trials()[0].params == {"i": 0}
    assert ledger.trials()[0].series.values[0] == make_returns(0, 2).iloc[0]


def test_the_opposite_position_is_another_trial(ledger):
    record_sweep(ledger)
    record_sweep(ledger, lambda r: -r)
    assert len(ledger.trials()) == 20


def test_equal_returns_of_one_sweep_stay_distinct_after_rename(ledger):
    for parameter in ("stop", "stop_loss"):
        recorder = ledger.recorder()
        for stop in (0.5, 0.6):
            recorder.record(make_returns(0), params={parameter: stop})
        assert [trial.params for trial in ledger.trials()] == [{parameter: 0.5}, {parameter: 0.6}]


def test_strategies_that_share_only_idle_days_are_not_copies(ledger):
    ledger.recorder().record(make_returns(0)[:1000].mask(DAYS[:1000] >= DAYS[700], 0), name="early")
    ledger.recorder().record(make_returns(1)[700:].mask(DAYS[700:] < DAYS[1000], 0), name="late")
    assert len(ledger.trials()) == 2


def make_crossovers(prices, slower=0):
    moves = prices.pct_change()
    return {
        f"{fast}/{slow}": (
            np.sign(prices.rolling(fast).mean() - prices.rolling(slow + slower).mean()).shift()
            * moves
        )[250:]
        for fast in (5, 10, 20, 30, 40)
        for slow in range(50, 210, 20)
    }


def test_data_revisions_add_few_trials_and_code_changes_count(ledger):
    prices = 30 * (1 + make_returns(3, 1)).cumprod()
    ledger.recorder().record_many(make_crossovers(prices.round(2)))
    first = get_size(ledger)
    for dividends in (1, 2, 3):
        table = make_crossovers((prices * 0.99**dividends).round(2))
        ledger.recorder().record_many(table)
    trials = {trial.name: trial.series.values for trial in ledger.trials()}
    assert len(ledger.trials()) <= 42
    assert get_size(ledger) < 1.5 * first
    for name, now in table.items():
        assert trials[name].sum() == pytest.approx(now.sum(), abs=0.021 * np.linalg.norm(now))
    ledger.recorder().record_many(make_crossovers(prices.round(2), slower=20))
    # The slowest five are new. The others are the old ones, each under its neighbour's name.
    assert len(ledger.trials()) >= 45
    ledger.recorder().record_many(make_crossovers(prices.round(2), slower=7))
    assert len(ledger.trials()) >= 83


@pytest.mark.parametrize(
    ("trial", "shift", "options", "count"),
    [(0, -0.03, {}, 10), (5, 0.03, {}, 10), (0, 0.03, {}, 11), (5, 0.03, {"selected": True}, 11)],
    ids=["hurts the best", "helps a loser", "flatters the best", "flatters the selected"],
)
def test_corrected_day_is_a_revision_unless_it_improves_the_result(
    ledger, trial, shift, options, count
):
    record_sweep(ledger)
    edited = make_returns(trial, 0 if trial else 2)
    edited.iloc[100] += shift
    ledger.recorder().record(edited, params={"i": trial}, **options)
    trials = ledger.trials()
    assert len(trials) == count
    latest = [matches for matches in trials if matches.params == {"i": trial}][-1]
    np.testing.assert_allclose(latest.series.values, edited, rtol=1e-6)


@pytest.mark.parametrize(
    "edit",
    [lambda r: r - 2e-5, lambda r: r.clip(lower=-0.024), lambda r: r + make_returns(99) / 8],
    ids=["costs", "capped losses", "an overlay"],
)
def test_a_small_change_of_the_strategy_counts(ledger, edit):
    record_sweep(ledger)
    ledger.recorder().record(edit(make_returns(5)), params={"i": 5})
    assert len(ledger.trials()) == 11


def test_turnover_follows_a_trial_through_growth_merge_and_compaction(ledger, tmp_path):
    turnover = make_returns(1).abs() * 10
    ledger.recorder().record(make_returns(0)[:1000], name="a")
    other = Ledger(tmp_path / "other")
    other.recorder().record(make_returns(0)[:1200], name="a", turnover=turnover[:1200])
    ledger.merge([other])
    ledger.recorder().record(make_returns(0)[100:], name="a", turnover=turnover[100:])
    ledger.compact()
    (trial,) = ledger.trials()
    assert np.array_equal(trial.series.turnover, turnover)
    ledger.recorder().record(make_returns(0) / 2, name="a")
    (trial,) = ledger.trials()
    np.testing.assert_allclose(trial.series.turnover, turnover / 2)


@pytest.mark.parametrize("dated", [True, False])
def test_changed_turnover_is_the_same_trial_and_round_trips(ledger, dated):
    data = make_returns(0) if dated else make_returns(0).to_numpy()
    for turnover in (None, np.full(1500, 0.4), np.full(1500, 0.1)):
        ledger.recorder().record(data, name="a", turnover=turnover)
    (trial,) = ledger.trials()
    np.testing.assert_allclose(trial.series.turnover, 0.1, rtol=1e-6)


def test_replay_result_persists_through_records_renames_and_compaction(ledger):
    leak = ReplayResult(look_ahead="it earns on nothing")
    series = Series(make_returns(0).to_numpy())
    ledger.recorder().record_many([Trial("a", {}, series, leak)])
    ledger.recorder().record(series.values * 2, name="b")
    ledger.compact()
    assert [trial.replay for trial in ledger.trials()] == [leak]
    ledger.recorder().record_many([Trial("a", {}, series, ReplayResult(runs=9))])
    assert [trial.replay for trial in ledger.trials()] == [ReplayResult(runs=9)]


def test_the_library_keeps_adaptive(ledger):
    ledger.recorder().record(make_returns(0), name="a", adaptive=True)
    ledger.recorder().record(make_returns(0), name="by hand")
    assert [trial.metadata.adaptive for trial in ledger.trials()] == [True]


@pytest.mark.parametrize("compacted", [False, True])
def test_opening_does_not_compare_what_the_writer_compared(ledger, monkeypatch, compacted):
    for night in range(5):
        ledger.recorder().record(make_returns(night), name="unseeded")
    if compacted:
        ledger.compact()
    monkeypatch.setattr(catalogue, "are_identical", None)
    assert len(ledger.trials()) == 5


CLAIM = """
@claim
def test_it(strategy_trials):
    for i in range(5):
        strategy_trials.record({})
"""


def test_a_claim_is_judged_and_shown_as_it_is_recorded_now(repo):
    repo.write_tests(CLAIM.format("make_noise(i, i), params={'old_name': i}"))
    before = repo.run().claim
    repo.write_tests(CLAIM.format("make_noise(i, i) / 2, params={'new_name': i}"))
    for result in (repo.run(), repo.run_cli("check")):
        assert (result.claim["n_trials"], result.claim["fwer"]) == (
            5,
            pytest.approx(before["fwer"]),
        )
        assert "new_name=4" in str(result.report)
        assert "old_name" not in str(result.report) + result.text
    assert "default 5 0" in repo.run_cli("ledger", "list").text


def test_a_copy_in_another_family_is_not_counted_twice(repo):
    repo.write_tests("""
        @claim(family="a")
        def test_a(strategy_trials): strategy_trials.record(make_noise(0, 5))

        @claim(family="b")
        def test_b(strategy_trials): strategy_trials.record(make_noise(0, 5) / 2)
        """)
    repo.run()
    assert [len(Ledger().trials(family)) for family in "ab"] == [1, 1]
    assert Ledger().trials("b")[0].series.values.std() == pytest.approx(0.005)


def test_lowered_turnover_blocks_the_claim(repo):
    for scale, turnover, blocked in ((1, 0.2, False), (0.5, 0.1, False), (1, 0.1, True)):
        repo.write_tests(
            CLAIM.format(f"make_noise(i, i) * {scale}, turnover=np.full(500, {turnover})")
        )
        result = repo.run()
        assert (result.claim["n_trials"], result.ret) == (5, blocked)
    assert "turnover is now 50% lower" in result.text


def test_unseeded_backtest_is_reported(repo):
    repo.write_tests(CLAIM.format("make_noise(None, i), params={'i': i}"))
    texts = [repo.run("--overfit-report").text for _ in range(4)]
    assert "other returns in each of" not in texts[2]
    assert "other returns in each of 4 runs" in texts[3]
