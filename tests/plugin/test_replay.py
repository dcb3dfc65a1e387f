"""Replay through real pytest runs."""

import io

import pytest

from pytest_overfit.utils import progress

STRATEGY_SOURCE = """
from pathlib import Path

def simulate_market(momentum, drift=0.0, n=600):
    shocks = make_noise(0, n=n)
    moves = drift + shocks + momentum * np.append(0, shocks[:-1])
    return add_dates(100 * np.cumprod(1 + moves))

MOMENTUM, DRIFT = simulate_market(0.4), simulate_market(0.0, 0.002)

def trend(prices, window=1, delay=1):
    rising = (prices > prices.shift(window)).shift(delay, fill_value=False)
    return (rising * prices.pct_change()).iloc[10:]

def search(prices, windows=(1, 3, 9)):
    with open("calls", "a") as calls:
        calls.write("x")
    values = prices.to_numpy()
    moves = values[10:] / values[9:-1] - 1
    return {"window": max(windows, key=lambda w: (values[9:-1] > values[9 - w : -1 - w]) @ moves)}
"""
CLAIM_TEMPLATE = "@claim\ndef test_it(strategy_trials):\n    {}\n"


def run_replay_test(repo, body, *args, source=CLAIM_TEMPLATE, research=STRATEGY_SOURCE):
    """Run pytest, and add the `failed` check names and `search_count` to its result."""
    repo.write_tests(research + source.format(body))
    calls = repo.write("calls", "")
    result = repo.run(*args)
    checks = result.claim["checks"] if result.claim else []
    result.failed = [check["name"] for check in checks if check["outcome"] == "failed"]
    result.search_count = len(calls.read_text())
    return result


LOOK_AHEAD_CALL = "strategy_trials.replay(trend, MOMENTUM, grid={'window': [3, 9], 'delay': [0]})"
SEARCH_CALL = "strategy_trials.replay(trend, MOMENTUM, search=search)"


@pytest.mark.parametrize(
    "record_call",
    [
        "strategy_trials.record(trend(MOMENTUM, 3, 0), name='trend', "
        "params=dict(window=3, delay=0))",
        "strategy_trials.record(2 * trend(MOMENTUM, 9, 0).to_numpy(), name='new')",
    ],
)
def test_look_ahead_blocks_the_claim_and_record_does_not_clear_it(repo, record_call):
    result = run_replay_test(repo, LOOK_AHEAD_CALL)
    assert (result.ret, result.failed, result.claim["n_trials"]) == (1, ["look_ahead"], 2)
    assert "missing shift" in result.text
    assert run_replay_test(repo, record_call).failed == ["look_ahead"]


def test_claim_passes_after_look_ahead_is_fixed(repo):
    run_replay_test(repo, LOOK_AHEAD_CALL)
    assert run_replay_test(repo, "strategy_trials.replay(trend, MOMENTUM)").ret == 0


def test_look_ahead_is_detected_without_negative_returns(repo):
    result = run_replay_test(repo, "strategy_trials.replay(trend, MOMENTUM, params={'delay': 0})")
    assert "look_ahead" in result.failed


def test_code_that_is_not_certified_is_blocked(repo):
    result = run_replay_test(
        repo, "strategy_trials.replay(lambda prices: trend(MOMENTUM), MOMENTUM)"
    )
    assert (result.failed, "ignores the prices" in result.text) == (["replay"], True)


@pytest.mark.parametrize(
    ("body", "failed"),
    [
        ("strategy_trials.replay(trend, MOMENTUM)", []),
        ("strategy_trials.record(trend(MOMENTUM))", ["require_replay"]),
        ("strategy_trials.replay(pd.Series.pct_change, DRIFT)", ["replay", "require_replay"]),
    ],
)
def test_require_replay_needs_a_replayed_strategy(repo, body, failed):
    repo.write_policy("version: 1\ndefaults: {require_replay: true}\n")
    result = run_replay_test(repo, body)
    assert (result.ret, result.failed) == (bool(failed), failed)


def test_selected_names_the_combination_to_replay(repo):
    repo.write_policy("version: 1\ndefaults: {require_replay: true}\n")
    body = (
        "strategy_trials.replay(trend, MOMENTUM, grid={'window': [1, 2]}, selected={'window': 2})"
    )
    result = run_replay_test(repo, body)
    assert (result.ret, result.claim["params"]) == (0, {"window": 2})


def test_search_is_one_trial_despite_nested_record_calls(repo):
    recording = "lambda p: strategy_trials.record(trend(p, 5), adaptive=True) or search(p)"
    result = run_replay_test(repo, SEARCH_CALL.replace("=search", f"={recording}"))
    assert (result.ret, result.claim["n_trials"]) == (0, 1)
    assert result.claim["fwer"] == pytest.approx(1 / 61, rel=0.01)


def test_unchanged_search_is_rerun_and_writes_nothing(repo):
    assert run_replay_test(repo, SEARCH_CALL).search_count == 62
    files = repo.list_ledger_files()
    result = run_replay_test(repo, SEARCH_CALL)
    assert (result.ret, result.search_count, repo.list_ledger_files()) == (0, 62, files)


@pytest.mark.parametrize(("old", "new"), [("trend", "follow"), ("[:595]", "[:600]")])
def test_passing_search_survives_a_rename_and_new_dates(repo, old, new):
    call = SEARCH_CALL.replace("MOMENTUM", "MOMENTUM[:595]")
    assert run_replay_test(repo, call).ret == 0
    result = run_replay_test(
        repo, call.replace(old, new), research=STRATEGY_SOURCE.replace(old, new)
    )
    assert (result.ret, result.claim["n_trials"]) == (0, 1)
    assert result.claim["fwer"] == pytest.approx(1 / 61, rel=0.01)


def test_approved_search_is_not_rerun(repo):
    run_replay_test(repo, SEARCH_CALL.replace("MOMENTUM", "MOMENTUM[:550]"))
    assert repo.run_cli("approve", "test_it.py::test_it", "--by=risk").ret == 0
    result = run_replay_test(repo, SEARCH_CALL)
    assert (result.ret, result.search_count) == (0, 1)
    assert result.claim["fwer"] == pytest.approx(1 / 61, rel=0.01)


def test_certificate_follows_the_environment(repo, monkeypatch):
    """The real returns are the same under both settings."""
    leak = "(prices.iloc[-1] == MOMENTUM.iloc[-1] or not os.environ['LEAK'])"
    call = f"strategy_trials.replay(lambda prices: trend(prices) * (1 + {leak}), MOMENTUM)"
    for value, failed in (("", []), ("1", ["look_ahead"]), ("", [])):
        monkeypatch.setenv("LEAK", value)
        assert run_replay_test(repo, call).failed == failed


@pytest.mark.parametrize(
    "strategy",
    [
        "lambda prices: SIGNAL * prices.pct_change()",
        "lambda prices: SIGNAL * MOMENTUM.pct_change()",
    ],
)
def test_unchecked_replay_fails_and_record_is_the_way_forward(repo, strategy):
    research = STRATEGY_SOURCE + "SIGNAL = np.sign(MOMENTUM.diff()).shift().clip(-0.1)\n"
    repo.write_policy("lint: {too-good-to-be-true: off}")
    result = run_replay_test(
        repo, f"strategy_trials.replay({strategy}, MOMENTUM)", research=research
    )
    assert (result.failed, "record" in result.claim["checks"][0]["detail"]) == (["replay"], True)
    record_call = f"strategy_trials.record(({strategy})(MOMENTUM))"
    result = run_replay_test(repo, record_call, research=research)
    assert (result.ret, result.claim["n_trials"]) == (0, 1)


def test_leaking_line_is_in_every_report_and_in_an_annotation(repo):
    source = "def smooth(prices):\n    return prices.rolling(53, center=True).mean()\n"
    repo.write("research/signals.py", source)
    repo.pytester.syspathinsert()
    research = STRATEGY_SOURCE + "from research.signals import smooth\n"
    call = "strategy_trials.replay(lambda p: smooth(p).diff().shift() * p.pct_change(), DRIFT)"
    options = ["--overfit-report", "--overfit-markdown=r.md", "--overfit-html=r.html"]
    result = run_replay_test(repo, call, *options, research=research)
    texts = [(repo.path / name).read_text("utf-8").replace("\\", "") for name in ("r.md", "r.html")]
    for text in (result.text, str(result.report), *texts):
        assert "research/signals.py:2 reads 26 bars ahead" in text.replace("\u200b", "")
    assert result.claim["replay"]["leak"]["source"] == source.splitlines()[1].strip()
    annotations = repo.run_cli("lint", "--format=github").text
    assert "::error file=research/signals.py,line=2," in annotations


PARAMETRIZED_TEMPLATE = """
@claim
@pytest.mark.parametrize("seed", range(3))
def test_it(strategy_trials, seed):
    {}
"""
LOOP_TEMPLATE = CLAIM_TEMPLATE.format("for seed in range(3):\n        {}")
SEEDED_SEARCH_CALL = SEARCH_CALL.replace(
    "MOMENTUM", "MOMENTUM * np.exp(make_noise(seed + 1, n=600).cumsum() / 2)"
)


@pytest.mark.parametrize(
    ("source", "args"),
    [(LOOP_TEMPLATE, ()), (PARAMETRIZED_TEMPLATE, ("-n", "2"))],
    ids=["a loop", "cases under xdist"],
)
@pytest.mark.slow
def test_rerun_count_covers_all_searches_on_the_first_run(repo, source, args):
    result = run_replay_test(repo, SEEDED_SEARCH_CALL, *args, source=source)
    assert (result.ret, result.claim["n_trials"]) == (0, 3)
    assert result.search_count >= 3 * 178


def test_check_uses_the_replay_stored_by_a_shard(repo):
    assert run_replay_test(repo, LOOK_AHEAD_CALL, "--overfit-mode=record").ret == 0
    result = repo.run_cli("check")
    assert (result.ret, "missing shift" in result.text) == (1, True)


def test_recording_the_best_trial_again_keeps_the_search_p_value(repo):
    first_result = run_replay_test(repo, SEARCH_CALL.replace("MOMENTUM", "DRIFT"))
    assert "max_fwer" in first_result.failed
    window = first_result.claim["params"]["window"]
    record_call = f"strategy_trials.record(trend(DRIFT, {window}).to_numpy(), name='fresh')"
    assert "max_fwer" in run_replay_test(repo, record_call).failed
    assert run_replay_test(repo, record_call, "--overfit-no-ledger").ret == 0


def test_replay_progress_bypasses_output_capture(repo, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr(progress, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    repo.write_tests(STRATEGY_SOURCE + CLAIM_TEMPLATE.format(SEARCH_CALL))
    repo.pytester.inline_run()
    assert "replay: rerunning the search" in terminal.getvalue()


def test_replay_writes_progress_to_a_ci_log(repo, monkeypatch):
    monkeypatch.setenv("CI", "true")
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    text = run_replay_test(repo, SEARCH_CALL).text
    assert "replay: rerunning the search: 30 of at most 60, up to 0:00:0" in text


POOL_SOURCE = """
from concurrent.futures import ProcessPoolExecutor
SETTINGS = {"windows": (1, 2)}

def search_with_settings(prices): return search(prices, SETTINGS["windows"])
"""
POOL_CALL = """SETTINGS["windows"] = range(1, 10)
    with ProcessPoolExecutor(1) as pool:
        strategy_trials.replay(trend, MOMENTUM, search=search_with_settings, executor=pool)"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "expected"),
    [("prepend", "other results on the executor"), ("importlib", "--import-mode=importlib")],
)
def test_process_pool_must_run_the_same_code(repo, mode, expected):
    repo.write_tests(
        STRATEGY_SOURCE + POOL_SOURCE + CLAIM_TEMPLATE.format(POOL_CALL), "v1.0/test_b.py"
    )
    result = repo.run(f"--import-mode={mode}", isolated=True)
    assert (result.ret, expected in result.text) == (1, True)
