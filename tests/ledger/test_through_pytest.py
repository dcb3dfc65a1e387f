"""The ledger, through pytest and the command line."""

import re
import shlex
import shutil

import pytest

from pytest_overfit import Ledger

ONLY_WINNER = ("range(20)", "[7]")


def get_figures(claim):
    return {key: claim[key] for key in ("passed", "n_trials", "k_eff", "sharpe", "dsr", "fwer")}


@pytest.fixture
def blocked(repo):
    repo.write_sweep()
    repo.verdict = get_figures(repo.run().claim)
    assert not repo.verdict["passed"]
    return repo


def test_without_a_ledger_the_winner_alone_passes(blocked):
    blocked.write_sweep(*ONLY_WINNER)
    assert blocked.run("--overfit-no-ledger").ret == 0


@pytest.mark.parametrize(
    "args", [["-k", "7 and not 17"], ["test_it.py::test_sweep[7]"], ["--lf"], ["-n", "2"]]
)
def test_rerunning_changes_nothing(blocked, args):
    before = blocked.list_ledger_files()
    result = blocked.run(*args)
    assert (get_figures(result.claim), blocked.list_ledger_files()) == (blocked.verdict, before)
    assert result.report["partial"] == (args[0] not in ("--lf", "-n"))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("test_it.py", "@claim", "@claim"),
        ("test_it.py", "test_sweep", "test_renamed"),
        ("test_moved.py", "@claim", "@claim"),
        ("test_it.py", "@claim", "@claim(family='fresh')"),
        ("test_it.py", "make_trial(i))", "make_trial(i), family='fresh')"),
    ],
)
def test_deleting_the_losers_does_not_help(blocked, name, old, new):
    source = blocked.write_sweep(*ONLY_WINNER).read_text()
    (blocked.path / "test_it.py").unlink()
    blocked.write(name, source.replace(old, new))
    result = blocked.run()
    assert get_figures(result.claim) == blocked.verdict
    assert "19 from earlier runs" in result.text


def test_unnamed_trials_keep_their_identity_when_others_are_deleted(repo):
    source = """
        @claim
        def test_loop(strategy_trials):
            for i in {}: strategy_trials.record(make_trial(i))
        """
    for trials in ("range(20)", "[7]"):
        repo.write_tests(source.format(trials))
        assert repo.run().claim["n_trials"] == 20


def test_only_trials_of_the_latest_run_are_candidates(repo):
    for t in (6, 0):
        repo.write_tests(
            f"@claim\ndef test_it(strategy_trials): strategy_trials.record(make_noise(1, {t}))"
        )
        result = repo.run()
    assert (result.ret, result.claim["n_trials"]) == (1, 2)


@pytest.mark.slow
def test_one_new_configuration_a_run_counts_them_all(repo, monkeypatch):
    repo.write_tests(
        "@claim\ndef test_it(strategy_trials):\n"
        "    strategy_trials.record(make_noise(int(os.environ['RUN'])))"
    )
    for run in range(49):
        monkeypatch.setenv("RUN", str(run))
        repo.pytester.runpytest()
    monkeypatch.setenv("RUN", "49")
    assert repo.run().claim["n_trials"] == 50


def test_float_noise_changes_no_figure_and_adds_no_file(repo, monkeypatch):
    repo.write_sweep("make_trial(i))", "make_trial(i) * (1 + 1e-15 * int(os.environ['RUN'])))")
    seen = set()
    for run in range(5):
        monkeypatch.setenv("RUN", str(run))
        seen.add((str(get_figures(repo.run().claim)), *repo.list_ledger_files()))
    assert len(seen) == 1


@pytest.mark.parametrize("start", ["0", "night"])
@pytest.mark.slow
def test_a_nightly_window_counts_once_and_stays_small(repo, monkeypatch, start):
    repo.write_sweep(
        "strategy_trials.record(make_trial(i))",
        f"night = int(os.environ['NIGHT']); "
        f"strategy_trials.record(add_dates(make_noise(i, n=1300))[{start} : 1260 + night])",
    )
    sizes = []
    for night in range(12):
        monkeypatch.setenv("NIGHT", str(night))
        repo.pytester.runpytest()
        sizes.append(sum(file.stat().st_size for file in repo.list_ledger_files()))
    claim = repo.run().claim
    assert (claim["n_trials"], claim["n_observations"]) == (20, 1260 if start == "night" else 1271)
    assert sizes[-1] < 1.2 * sizes[0]
    assert get_figures(repo.run_cli("check").claim) == get_figures(claim)


def test_printed_retire_command_excludes_deleted_trials(blocked):
    source = blocked.write_sweep(*ONLY_WINNER).read_text()
    blocked.write(
        "test_it.py", source.replace("record(make_trial(i))", "record(make_trial(i) - 2e-5)")
    )
    blocked.run_cli(*shlex.split(blocked.run().claim["retire_command"])[1:])
    assert blocked.run().claim["n_trials"] == 20


def test_changed_returns_are_new_trials_until_retired(blocked):
    blocked.write_sweep("make_trial(i))", "make_trial(i + 100))")
    result = blocked.run()
    assert (result.claim["n_trials"], "ledger retire --run" in result.text) == (40, True)
    before = blocked.list_ledger_files()
    blocked.run_cli(*shlex.split(result.claim["retire_command"].replace("...", "a sign error"))[1:])
    result = blocked.run()
    assert (result.claim["n_trials"], set(before) < set(blocked.list_ledger_files())) == (20, True)
    assert ("has 20 retired trials; see" in result.text, "sign error" in result.text) == (
        True,
        False,
    )
    status = blocked.run_cli("status", "--json=s.json", "--markdown=s.md", "--html=s.html")
    for text in (status.text, *((blocked.path / f"s.{x}").read_text() for x in ("md", "html"))):
        assert re.search(r"20 trials retired on .*a sign error", text)
    assert '"reason": "a sign error"' in (blocked.path / "s.json").read_text()
    blocked.write_sweep()
    assert blocked.run().claim["n_trials"] == 40


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("*.parquet", lambda data: data[:-50], "damaged"),
        ("*.parquet", lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:], "damaged"),
        ("*.parquet", None, "missing"),
        ("suites/*", None, "missing"),
        ("runs/*", lambda data: data[:30], "damaged"),
        ("runs/*", lambda data: data.replace(b'"format":2', b'"format":3'), "format version 3"),
    ],
)
def test_corruption_fails_the_gate_with_the_cause(blocked, pattern, damage, cause):
    file = blocked.list_ledger_files(pattern)[0]
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    blocked.write_sweep(*ONLY_WINNER)
    for result in (
        blocked.run_cli("ledger", "verify"),
        blocked.run_cli("check"),
        blocked.run_cli("lint"),
        blocked.run(),
        blocked.run(),
    ):
        assert (result.ret, cause in result.text) == (1, True)


def test_a_ledger_that_cannot_be_written_fails_the_gate(repo):
    repo.write_sweep(*ONLY_WINNER)
    result = repo.run("--overfit-ledger=pytest.ini/ledger")
    assert (result.ret, "the ledger at" in result.text) == (1, True)


def test_ledger_required_and_families(repo):
    repo.write_sweep(*ONLY_WINNER)
    repo.write_policy("ledger: required\nfamilies: [default]")
    assert [repo.run().ret, repo.run().ret] == [1, 1]
    repo.run_cli("init")
    assert [repo.run().ret, repo.run("--overfit-no-ledger").ret] == [0, 1]
    repo.write_tests(
        "def test_hide(strategy_trials): strategy_trials.record(make_noise(1), family='x')",
        "test_hide.py",
    )
    assert "'x' is not among the families" in repo.run().text


def test_searches_run_elsewhere_count(repo):
    repo.write_sweep(*ONLY_WINNER)
    for i in range(30):
        Ledger(repo.path / ".overfit").recorder().record_attempt(params={"i": i})
    claim = repo.run().claim
    assert (claim["passed"], claim["k_eff"]) == (False, 31)


def test_git_branches_merge_into_the_union(blocked):
    blocked.commit()
    for branch, trials in (("one", "range(20, 25)"), ("two", "range(23, 30)")):
        blocked.run_git("checkout", "-b", branch, "main")
        blocked.write_sweep("range(20)", trials)
        blocked.run()
        blocked.write_sweep()
        blocked.commit()
    blocked.run_git("merge", "--no-edit", "one")
    assert blocked.run().claim["n_trials"] == 30
    assert (
        "Retired 10 trials"
        not in blocked.run_cli("ledger", "retire", "--commit=one", "--reason=x").text
    )
    assert (
        "Retired 10 trials"
        in blocked.run_cli("ledger", "retire", "--commit=main", "--reason=x").text
    )


@pytest.mark.parametrize(
    "shards",
    [[["-k", "7"], ["-k", "not 7"]], [["test_it.py"], ["test_more.py"]]],
    ids=["by test", "by file"],
)
def test_shards_give_the_verdict_of_a_single_run(repo, shards):
    repo.write_sweep()
    repo.write_tests(
        "def test_more(strategy_trials): strategy_trials.record(make_noise(50))", "test_more.py"
    )
    single = get_figures(repo.run("--overfit-no-ledger").claim)
    for number, args in enumerate(shards):
        assert repo.run("--overfit-mode=record", f"--overfit-ledger=shard{number}", *args).ret == 0
    repo.run_cli("ledger", "merge", "shard0")
    assert "Is a shard missing?" in repo.run_cli("check").text
    repo.run_cli("ledger", "merge", "shard1")
    result = repo.run_cli("check")
    assert (result.ret, get_figures(result.claim)) == (1, single)
    assert "shard" not in result.text
    repo.run_cli("ledger", "compact")
    assert get_figures(repo.run_cli("check").claim) == single


def test_check_refuses_stale_claims_and_empty_ledgers(repo):
    file = repo.write_sweep(*ONLY_WINNER)
    assert repo.run_cli("check").ret == 2
    repo.run()
    assert repo.run_cli("check").ret == 0
    file.write_text(file.read_text() + "# edited")
    assert "stale: test_it.py changed" in repo.run_cli("check").text
    repo.run("--overfit-mode=record")
    assert repo.run_cli("check").ret == 0
    file.unlink()
    assert repo.run_cli("check").ret == 1


def test_shards_alone_do_not_meet_ledger_required(repo):
    repo.write_sweep(*ONLY_WINNER)
    repo.write_policy("ledger: required")
    repo.run("--overfit-mode=record")
    assert "requires one" in repo.run_cli("check").text
    repo.run_cli("init")
    assert repo.run_cli("check").ret == 0


def test_list_and_show(blocked):
    blocked.commit()
    shutil.rmtree(blocked.path / ".overfit")
    blocked.run()
    assert "default 20 0" in blocked.run_cli("ledger", "list").text
    trial = re.search(r"(\w{16}) \S+ i=7", blocked.run_cli("ledger", "show").text)[1]
    expected_text = blocked.run_cli("ledger", "show", trial[:8]).text
    assert all(
        part in expected_text
        for part in ('{"i": 7}', "test_sweep[7]", blocked.run_git("rev-parse", "HEAD"))
    )


def test_attempts_are_listed_in_trials_by_test(repo):
    repo.write_tests("""
        @claim
        def test_a_winner(strategy_trials): strategy_trials.record(make_trial(7))

        def test_pruned(strategy_trials):
            for i in range(30): strategy_trials.record_attempt(params={"i": i})
        """)
    assert list(repo.run().claim["trials_by_test"].items()) == [
        ("test_it.py::test_pruned", 30),
        ("test_it.py::test_a_winner", 1),
    ]


def test_ledger_commands_agree_with_the_gate_after_a_file_is_renamed(repo):
    repo.write_sweep("make_trial(i)", "add_dates(make_trial(i))[:400]").rename("test_old.py")
    repo.run()
    (repo.path / "test_old.py").unlink()
    repo.write_sweep(
        "make_trial(i)", "add_dates(make_trial(i + 100 * (i < 5)))", name="test_new.py"
    )
    claim = repo.run().claim
    assert claim["n_trials"] == 25
    assert "default 25 0" in repo.run_cli("ledger", "list").text
    assert "Retired 5 trials" in repo.run_cli(*shlex.split(claim["retire_command"])[1:]).text
    assert repo.run().claim["n_trials"] == 20
