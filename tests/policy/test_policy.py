import textwrap

import pytest

from pytest_overfit.policy.loader import load_policy
from pytest_overfit.policy.schema import PolicyError, SourceLocation

MARKER_LOCATION = SourceLocation("test_it.py", 3)
WAIVER = "waivers: [{claim: a, check: max_fwer, reason: r, approved_by: b, expires: 2099-01-01}]"


@pytest.fixture
def load_yaml(tmp_path):
    def load_yaml(text, parent=None, encoding="utf-8"):
        text = textwrap.dedent(text)
        if parent is not None:
            (tmp_path / "firm.yaml").write_text(textwrap.dedent(parent))
            text = "extends: firm.yaml\n" + text
        (tmp_path / "overfit.yaml").write_bytes(text.encode(encoding))
        return load_policy(tmp_path / "overfit.yaml", tmp_path)

    return load_yaml


def test_reports_every_error_with_its_line(load_yaml):
    with pytest.raises(PolicyError) as raised:
        load_yaml("""\
            defaults:
              max_fwr: 0.05
              min_dsr: 95
              min_sharpe: .nan
              max_trials: 10
              max_trials: 20
              method: textbok
              max_pbo:
              max_k_eff: true
            max_fwer: 0.01
            """)
    pytest.LineMatcher(str(raised.value).splitlines()).fnmatch_lines(
        [
            "overfit.yaml:2: unknown key 'max_fwr'; did you mean 'max_fwer'?",
            "overfit.yaml:3: min_dsr must be less than or equal to 1, got 95; did you mean 0.95?",
            "overfit.yaml:4: min_sharpe must be a number*",
            "overfit.yaml:6: duplicate key 'max_trials' (first on line 5)",
            "overfit.yaml:7: *did you mean 'textbook'?",
            "overfit.yaml:8: 'max_pbo' has no value*",
            "overfit.yaml:9: max_k_eff must be a number*",
            "overfit.yaml:10: 'max_fwer' belongs under 'defaults' or a team",
        ]
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_reads_files_from_windows_editors(load_yaml, encoding):
    policy = load_yaml(
        "# Zürich\r\ndefaults:\r\n  max_fwer: 1e-3\r\nlint:\r\n  lone-peak: off\r\n",
        encoding=encoding,
    )
    assert policy.resolve_team(None).values["max_fwer"][:2] == (0.001, ("overfit.yaml", 3))
    assert policy.severities["lone-peak"].value == "off"


def test_resolves_anchors_and_merge_keys(load_yaml):
    policy = load_yaml(
        "defaults: &base {max_fwer: 0.02}\nteams:\n  a: {<<: *base, paths: [a], min_dsr: 0.7}"
    )
    assert (policy.resolve_team("a")["max_fwer"], policy.resolve_team("a")["min_dsr"]) == (
        0.02,
        0.7,
    )


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x]\n"
        + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 30)),
        "a: &a [*a]",
        "a: &a {<<: *a}",
        "[" * 100_000,
        "# " + "x" * 300_000,
    ],
    ids=["alias bomb", "cycle", "merge cycle", "deep", "large"],
)
def test_rejects_oversized_files(load_yaml, text):
    with pytest.raises(PolicyError, match=r"too large|at most"):
        load_yaml(text)


def test_layers_apply_in_order(load_yaml):
    policy = load_yaml(
        "defaults: {min_dsr: 0.6}\nteams: {a: {max_trials: 9}}",
        parent="defaults: {max_fwer: 0.04, min_dsr: 0.7}\nteams: {a: {paths: [a], max_fwer: 0.01}}",
    )
    values = policy.resolve_claim("a", {"max_trials": 5}, MARKER_LOCATION).values
    assert {
        key: (values[key].value, values[key].source)
        for key in ("max_fwer", "min_dsr", "max_trials")
    } == {
        "max_fwer": (0.01, "firm.yaml:2 (team a)"),
        "min_dsr": (0.6, "overfit.yaml:2 (defaults)"),
        "max_trials": (5, "test_it.py:3 (marker)"),
    }


def test_team_is_resolved_by_path_pattern(load_yaml):
    policy = load_yaml("teams:\n  a: {paths: ['t/a/**']}\n  b: {paths: [t/b, '**/test_b*.py']}")
    paths = ["t/a/x/y.py", "t/b/y.py", "test_b1.py", "t/ab/y.py"]
    assert [policy.get_team(path) for path in paths] == ["a", "b", "b", None]
    with pytest.raises(PolicyError, match="teams a and b"):
        policy.get_team("t/a/test_b.py")


def test_rejects_extends_cycle_and_missing_parent(load_yaml):
    with pytest.raises(PolicyError, match=r"cycle: overfit.yaml -> firm.yaml -> overfit.yaml"):
        load_yaml("", parent="extends: overfit.yaml")
    with pytest.raises(PolicyError, match=r"overfit.yaml:1: cannot read policy missing.yaml"):
        load_yaml("extends: missing.yaml")


PARENT_POLICY = """
defaults: {max_fwer: 0.05, min_sharpe: 0.5, prior_trials: 10,
           benchmark_sharpe: 0.2, risk_free_rate: 0.02}
teams: {strict: {paths: [strict], max_fwer: 0.01}}
ledger: required
families: [a, b]
lint: {lone-peak: error}
locked: [max_fwer, min_sharpe, ledger, families, lint]
"""
LOOSER_SETTINGS = [
    "max_fwer: 0.06",
    "max_fwer: null",
    "min_sharpe: 0.4",
    "method: textbook",
    "prior_trials: 0",
    "benchmark_sharpe: 0.1",
    "risk_free_rate: 0.0",
    "periods_per_year: 9000",
]


@pytest.mark.parametrize(
    "text",
    [
        *(f"defaults: {{{change}}}" for change in LOOSER_SETTINGS),
        *(f"teams: {{t: {{paths: [t], {change}}}}}" for change in LOOSER_SETTINGS),
        "teams: {strict: {max_fwer: 0.02}}",
        "locked: []\ndefaults: {max_fwer: 0.2}",
        "ledger: optional",
        "families: null",
        "families: [a, c]",
        "lint: {lone-peak: warning}",
        "lint: {OF304: off}",
        WAIVER,
        WAIVER.replace("max_fwer", "OF304"),
    ],
)
def test_child_policy_cannot_loosen_locked_key(load_yaml, text):
    with pytest.raises(PolicyError, match=r"overfit.yaml:\d+: .* locked at firm.yaml:8"):
        load_yaml(text, PARENT_POLICY)


def test_locks_allow_tightening(load_yaml):
    policy = load_yaml(
        "families: [a]\ndefaults: {max_fwer: 0.02, prior_trials: 20}", PARENT_POLICY + WAIVER
    )
    resolved = policy.resolve_claim(
        "strict", {"max_fwer": 0.005, "benchmark_sharpe": 0.3}, MARKER_LOCATION
    )
    assert (resolved["max_fwer"], resolved["prior_trials"]) == (0.005, 20)


def test_lock_applies_to_built_in_default(load_yaml):
    assert (
        load_yaml("version: 1").resolve_claim(None, {"max_fwer": 0.2}, MARKER_LOCATION)["max_fwer"]
        == 0.2
    )
    with pytest.raises(PolicyError, match="locked"):
        load_yaml("locked: [max_fwer]").resolve_claim(None, {"max_fwer": 0.2}, MARKER_LOCATION)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_fwer": 0.2}, "loosens 0.1, set at overfit.yaml:1"),
        ({"max_fwer": None}, "loosens"),
        ({"prior_trials": 1}, "loosens"),
        ({"periods_per_year": 365}, "loosens"),
        ({"method": "textbook"}, "belongs in the policy"),
        ({"max_fwre": 0.01}, "did you mean 'max_fwer'"),
        ({"min_dsr": float("nan")}, "finite"),
        ({"family": "new"}, "not among the families"),
    ],
)
def test_rejects_invalid_or_looser_marker_options(load_yaml, options, message):
    policy = load_yaml(
        "defaults: {max_fwer: 0.1, prior_trials: 5, periods_per_year: 252}\nfamilies: [a]"
    )
    with pytest.raises(PolicyError, match=f"test_it.py:3: .*{message}"):
        policy.resolve_claim(None, options, MARKER_LOCATION)


@pytest.mark.parametrize("change", ["cost: 0.0001", "factors: other.csv", "factors: null"])
@pytest.mark.parametrize("lock", ["max_fwer", "cost, factors"])
def test_costs_and_factors_can_be_locked(load_yaml, lock, change):
    parent = f"defaults: {{cost: 0.001, factors: data/../f.csv}}\nlocked: [{lock}]"
    assert (
        load_yaml("defaults: {cost: 0.002, factors: f.csv}", parent).resolve_team(None)["cost"]
        == 0.002
    )
    with pytest.raises(PolicyError, match="locked"):
        load_yaml(f"defaults: {{{change}}}", parent)
