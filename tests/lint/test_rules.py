"""Each rule on an input that violates it, and on a similar input that does not."""

import json
import shutil

import pytest

from benchmarks.lint_rate import count_findings

WAIVER = "waivers: [{{claim: '{}', check: {}, reason: r, approved_by: b, expires: {}}}]"
CLAIM = "test_it.py::test_sweep"
VALID_WAIVER = WAIVER.format(CLAIM, "max_fwer", "2999-01-01")


def run_lint(repo, *args):
    result = repo.run_cli("lint", "--format=json", *args)
    findings = json.loads(result.stdout.str())["findings"]
    assert result.ret == any(f["severity"] == "error" and not f["waiver"] for f in findings)
    return {finding["name"] for finding in findings}


@pytest.mark.parametrize(
    ("rule", "violating", "compliant"),
    [
        ("invalid-policy", "defaults: {max_fwer: 5}", "defaults: {max_fwer: 0.05}"),
        ("invalid-policy", "lint: {lone-peek: off}", "lint: {lone-peak: off}"),
        (
            "contradictory-policy",
            "defaults: {max_trials: 9, prior_trials: 9}",
            "defaults: {max_trials: 9, prior_trials: 8}",
        ),
        (
            "unmatched-team-path",
            "teams: {a: {paths: ['tests/*']}}",
            "teams: {a: {paths: ['test*']}}",
        ),
        ("expired-waiver", WAIVER.format(CLAIM, "max_fwer", "2001-01-01"), VALID_WAIVER),
        ("unused-waiver", VALID_WAIVER.replace("sweep", "swept"), VALID_WAIVER),
        ("unused-waiver", VALID_WAIVER.replace("max_fwer", "fwer"), VALID_WAIVER),
        ("loose-threshold", "defaults: {max_fwer: 0.5}", "defaults: {max_fwer: 0.2}"),
        (
            "loose-threshold",
            "defaults: {max_fwer: null}",
            "defaults: {max_fwer: null, min_dsr: 0.95}",
        ),
    ],
)
def test_policy_rules_detect_violations(repo, rule, violating, compliant):
    repo.write_sweep()
    repo.write_policy(violating)
    assert run_lint(repo) == {rule}
    assert (
        repo.run_cli("lint", "--format=github")
        .outlines[0]
        .split(",title=")[0]
        .endswith(" file=overfit.yaml,line=1")
    )
    repo.write_policy(compliant)
    assert run_lint(repo) == set()


MARKER = "@pytest.mark.assert_not_overfit(max_trials={})"
BASE_POLICY = "defaults: {max_fwer: 0.04}\nteams: {a: {paths: [test_it.py], min_dsr: 0.9}}\n"


def edit_test_file(repo, old, new):
    repo.write("test_it.py", (repo.path / "test_it.py").read_text().replace(old, new))


def rewrite_ledger(repo):
    shutil.rmtree(repo.path / ".overfit")
    edit_test_file(repo, "range(20)", "[7]")
    repo.run()


@pytest.mark.parametrize(
    ("rules", "apply_change"),
    [
        ({"threshold-loosened"}, lambda r: r.write_policy(BASE_POLICY.replace("0.04", "0.05"))),
        ({"threshold-loosened"}, lambda r: r.write_policy(BASE_POLICY.replace("test_it", "other"))),
        ({"threshold-loosened"}, lambda r: r.write_policy(BASE_POLICY + "lint: {OF201: off}")),
        ({"threshold-loosened"}, lambda r: (r.path / "overfit.yaml").unlink()),
        (set(), lambda r: r.write_policy(BASE_POLICY.replace("0.04", "0.03"))),
        ({"threshold-loosened"}, lambda r: r.write("pytest.ini", "[pytest]\noverfit_mode = warn")),
        ({"threshold-loosened"}, lambda r: r.write_sweep("@claim", MARKER.format(60))),
        (set(), lambda r: r.write_sweep("@claim", MARKER.format(40))),
        ({"waiver-added"}, lambda r: r.write_policy(BASE_POLICY + VALID_WAIVER)),
        (
            set(),
            lambda r: (
                r.write_policy(BASE_POLICY + VALID_WAIVER),
                r.run_git("checkout", "main"),
                r.commit(),
            ),
        ),
        ({"ledger-rewritten"}, rewrite_ledger),
        (
            set(),
            lambda r: (
                edit_test_file(r, "range(20)", "range(22)"),
                r.run(),
                r.run_cli("ledger", "compact"),
            ),
        ),
        ({"claim-removed"}, lambda r: r.write_sweep("@claim", "")),
        ({"claim-removed"}, lambda r: r.write_tests("")),
        (set(), lambda r: r.write_sweep("test_sweep", "test_renamed")),
        (
            {"trials-retired"},
            lambda r: r.run_cli("ledger", "retire", f"--test={CLAIM}[1]", "--reason=x"),
        ),
    ],
)
def test_diff_rules_detect_changes_since_git_ref(repo, rules, apply_change):
    repo.write_sweep("@claim", MARKER.format(50))
    repo.write("other.py", "")
    repo.write_policy(BASE_POLICY)
    repo.run()
    repo.commit()
    repo.run_git("checkout", "-b", "work")
    apply_change(repo)
    assert run_lint(repo, "--base=main") == rules


def make_source(*lines, marker="@claim"):
    return (
        f"{marker}\ndef test_it(strategy_trials):\n    record = strategy_trials.record\n    "
        + "\n    ".join(lines)
    )


def make_grid_source(t_values):
    return make_source(
        f"for i, t in enumerate({t_values}): record(make_noise(i, t, 2500), params=dict(window=i))"
    )


def make_split_source(noise_scale):
    return make_source(
        "record(make_noise(1, 4))",
        f"record(make_noise(1, 3) + {noise_scale} * make_noise(2), family='other')",
        marker="@claim(family='claimed')",
    )


def make_holdout_source(start):
    return make_source(
        "full = add_dates(make_noise(1, 5, 900))",
        "record(full[:600], family='search', name='search')",
        f"record(full[{start}:], name='last')",
        marker="@claim(family='holdout')",
    )


@pytest.mark.parametrize(
    ("rule", "violating", "compliant"),
    [
        ("family-split", make_split_source(0.1), make_split_source(1)),
        (
            "unclaimed-family",
            make_source("record(make_noise(1))", marker=""),
            make_source("record(make_noise(1))"),
        ),
        ("holdout-overlap", make_holdout_source(598), make_holdout_source(600)),
        (
            "too-good-to-be-true",
            make_source("record(make_noise(1, 9))"),
            make_source("record(make_noise(1, 4))"),
        ),
        (
            "smoothed-returns",
            *(make_source(f"record(np.convolve(make_noise(1, 4), [1, {w}]))") for w in (0.5, 0.05)),
        ),
        (
            "few-periods",
            *(
                make_source(
                    "r = make_noise(1, 0.5)", f"r[::{step}] += 0.0012 * {step}", "record(r)"
                )
                for step in (125, 5)
            ),
        ),
        (
            "grid-edge",
            make_grid_source([1, 1.5, 2.5, 3.5, 4.5]),
            make_grid_source([1, 2.5, 3.5, 4.5, 4]),
        ),
        ("lone-peak", make_grid_source([0, 1, 4.5, 1, 0]), make_grid_source([0, 3, 4.5, 3, 0])),
    ],
    ids=lambda value: value if len(value) < 25 else "",
)
def test_claim_rules_detect_violations(repo, rule, violating, compliant):
    for source, expected in ((compliant, False), (violating, True)):
        shutil.rmtree(repo.path / ".overfit", ignore_errors=True)
        repo.write_tests(source)
        assert (rule in repo.run("--overfit-report").text) == expected
        assert (rule in run_lint(repo)) == expected


@pytest.mark.parametrize(("trials", "expected"), [("[7]", True), ("range(20)", False)])
def test_renaming_family_and_test_keeps_trial_count(repo, trials, expected):
    source = repo.write_sweep().read_text()
    repo.run()
    repo.write(
        "test_it.py",
        source.replace("@claim", "@claim(family='new')")
        .replace("test_sweep", "test_new")
        .replace("range(20)", trials),
    )
    result = repo.run()
    assert (result.ret, "family-renamed" in result.text) == (1, expected)


@pytest.mark.parametrize(
    ("selector", "expected"), [("[500:]", True), (".nlargest(970)", True), ("[:500]", False)]
)
def test_dropping_losing_periods_triggers_window_rule(repo, selector, expected):
    for window in ("", selector):
        repo.write_tests(
            make_source(
                f"record(add_dates(np.append(make_noise(1, -1), make_noise(2, 3))){window})"
            )
        )
        result = repo.run()
    assert ("flattering-window" in result.text, result.ret) == (expected, 1)


def test_only_error_severity_blocks_claim(repo):
    repo.write_tests(make_source("record(make_noise(1, 9))"))
    assert repo.run().ret == 1
    repo.write_policy("lint: {too-good-to-be-true: warning}")
    assert repo.run().ret == 0
    repo.write_policy(
        "lint: {OF307: error}\n" + WAIVER.format("test_it.py::test_it", "OF307", "2999-01-01")
    )
    assert repo.run().claim["status"] == "waived"
    assert run_lint(repo) == {"too-good-to-be-true"}


@pytest.mark.slow
def test_valid_sweeps_have_low_false_positive_rate():
    counts = count_findings(40)
    assert min(counts["passed"], counts["blocked"]) > 5
    assert counts["error"] == 0
    assert counts["warning"] <= 4
