"""Rules about the policy itself."""

from collections.abc import Iterator
from functools import partial

from pytest_overfit.gate.verdict import Problem
from pytest_overfit.ledger.records import get_test_file, get_test_function
from pytest_overfit.lint.project import BUILT_IN_RULES, Project, register_rule
from pytest_overfit.policy.resolution import LocatedWaiver, ResolvedPolicy
from pytest_overfit.policy.schema import PolicyError
from pytest_overfit.project.source_index import index_file
from pytest_overfit.utils.formatting import suggest_choice

# At these limits, about half or more of the searches without an edge pass.
LOOSE_FWER, LOOSE_DSR, LOOSE_PBO = 0.5, 0.1, 0.9
LOOSE_SOLE_DSR = 0.5  # Applies when max_fwer is null.

register_policy_rule = partial(register_rule, severity="error", scope="policy")


def _list_team_policies(project: Project) -> list[ResolvedPolicy]:
    return [project.policy.resolve_team(team) for team in [None, *project.policy.teams]]


def _list_active_waivers(project: Project) -> list[LocatedWaiver]:
    withdrawn = project.snapshot.reduce_log().withdrawn
    return [entry for entry in project.policy.waivers if entry.waiver.claim not in withdrawn]


@register_policy_rule("OF101", "invalid-policy", "Correct it as the message says.")
def check_invalid_policy(project: Project) -> Iterator[Problem]:
    """Yield the policy errors that depend on the project. `load_policy` reports the others."""
    for rule, setting in project.policy.severities.items():
        if rule not in project.rule_names:
            hint = suggest_choice(rule, project.rule_names)
            yield Problem(f"no loaded lint rule is called '{rule}'; {hint}", setting.location)
    for path in project.python_files:
        try:
            project.policy.get_team(path)
        except PolicyError as error:
            yield Problem(error.diagnostics[0].message, error.diagnostics[0].location)
            return


@register_policy_rule("OF102", "contradictory-policy", "Change one of the two values.")
def check_contradictions(project: Project) -> Iterator[Problem]:
    problems: dict[Problem, None] = {}
    for policy in _list_team_policies(project):
        conflicts = {
            key: f"prior_trials is already {policy['prior_trials']}"
            for key in ("max_trials", "max_k_eff")
            if policy[key] is not None and policy["prior_trials"] + 1 > policy[key]
        }
        if policy["min_dsr"] == 1:
            conflicts["min_dsr"] = "no finite record gives certainty"
        if policy["max_pbo"] is not None and policy["max_trials"] == 1:
            conflicts["max_pbo"] = "PBO needs two trials and max_trials is 1"
        for key, reason in conflicts.items():
            message = f"no claim can meet {key}: {policy[key]}, because {reason}"
            problems[Problem(message, policy.values[key].location)] = None
    yield from problems


@register_policy_rule(
    "OF103",
    "unmatched-team-path",
    "Correct the pattern, or remove it. Patterns start at the rootdir.",
)
def check_unmatched_paths(project: Project) -> Iterator[Problem]:
    withdrawn = project.snapshot.reduce_log().withdrawn
    for entry in project.policy.paths:
        paths = [*project.python_files, *map(get_test_file, withdrawn)]
        if not any(map(entry.matches_path, paths)):
            message = f"'{entry.pattern}' of team {entry.team} matches no Python file"
            yield Problem(message, entry.location)


@register_policy_rule("OF104", "expired-waiver", "Remove the waiver, or have it approved again.")
def check_expired_waivers(project: Project) -> Iterator[Problem]:
    for waiver, location in _list_active_waivers(project):
        if waiver.expires < project.today:
            message = f"the waiver of {waiver.check} for {waiver.claim} expired on {waiver.expires}"
            yield Problem(message, location)


@register_policy_rule(
    "OF105",
    "unused-waiver",
    "Use the claim's id and the check's name from the report, or remove the waiver.",
)
def check_unused_waivers(project: Project) -> Iterator[Problem]:
    for waiver, location in _list_active_waivers(project):
        path = get_test_file(waiver.claim)
        definition = index_file(project.root, path).get(get_test_function(waiver.claim))
        # For the `check` command, a returns file is a claim.
        is_data_file = not path.endswith(".py") and (project.root / path).exists()
        is_declared = is_data_file or (definition and definition.has_claim)
        if not (is_declared or waiver.claim in project.recorded_claims):
            yield Problem(f"no claim is called {waiver.claim}", location)
        elif project.check_names is not None:
            names = {*project.check_names, *project.rule_names}
            if waiver.check not in names:
                hint = suggest_choice(waiver.check, names)
                yield Problem(f"no check or rule is called '{waiver.check}'; {hint}", location)


@register_policy_rule(
    "OF106",
    "loose-threshold",
    "Tighten it. For one claim that needs an exception, use a waiver.",
    severity="warning",
)
def check_loose_thresholds(project: Project) -> Iterator[Problem]:
    problems: dict[Problem, None] = {}
    for policy in _list_team_policies(project):
        fwer, dsr, pbo = policy["max_fwer"], policy["min_dsr"], policy["max_pbo"]
        is_loose = {
            "max_fwer": (dsr or 0) <= LOOSE_SOLE_DSR if fwer is None else fwer >= LOOSE_FWER,
            "min_dsr": dsr is not None and dsr <= LOOSE_DSR,
            "max_pbo": pbo is not None and pbo >= LOOSE_PBO,
        }
        for key in filter(is_loose.get, is_loose):
            value = "null" if policy[key] is None else policy[key]
            message = f"{key}: {value} passes pure luck about half the time or more"
            problems[Problem(message, policy.values[key].location)] = None
    yield from problems


INVALID_POLICY = BUILT_IN_RULES["OF101"]
