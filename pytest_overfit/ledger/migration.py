"""Reading what earlier releases stored, which is never rewritten.

Format 1 stored parameters verbatim, left JSON keys unsorted, and did not record the default family
of a test. The Parquet columns that it lacks are optional in format 2 too. Release 0.2.0 stored
more text than is now shown to be harmless, and its withdrawals name no trials.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

from pytest_overfit.ledger.records import DEFAULT_FAMILY, ConfigKey, Run, Suite, get_test_function
from pytest_overfit.trials.params import Params, redact_strings, sanitize_params
from pytest_overfit.utils.redaction import hash_text, is_harmless

_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')


def serialize_format_1(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def read_params(text: str) -> str:
    """Return the stored JSON parameters `text`, as they would be stored today."""
    if all(map(is_harmless, _JSON_STRING.findall(text))):
        return text
    return json.dumps(sanitize_params(json.loads(text)))


def infer_default_family(owners: Collection[str], origins: Iterable[tuple[str, str]]) -> str:
    """Return the default family of a test, from the `(test, family)` of its trials."""
    return next((family for test, family in origins if test in owners), DEFAULT_FAMILY)


def list_claim_trials(claim: str, suites: Iterable[Suite]) -> list[str]:
    """Return the trial ids of `claim`, for a withdrawal that names none.

    Each of its tests is taken from the first of `suites` (newest first) that ran it.
    """
    ids: dict[str, list[str]] = {}
    for suite in suites:
        for test in suite.claims[claim].tests if claim in suite.claims else ():
            if test not in ids and suite.tests[test].outcome != "left out":
                owners = (test, *suite.tests[test].fixtures)
                ids[test] = [ref.trial for owner in owners for ref in suite.refs.get(owner, [])]
    return [id_ for group in ids.values() for id_ in group]


class Format1Attempts[T]:
    """An index of format 1 attempts, which lack returns and so are matched by parameters."""

    def __init__(
        self, attempts: Iterable[tuple[str, str, ConfigKey, str, T]], runs: Iterable[Run]
    ) -> None:
        """`attempts` holds the time, test, key, JSON parameters and trial of each stored one."""
        last_time = max((run.time for run in runs if run.format == 1), default="")
        self._attempts: dict[Hashable, list[tuple[Params, T]]] = defaultdict(list)
        for time, test, key, text, trial in attempts if last_time else ():
            if time <= last_time:
                params = json.loads(text)
                self._attempts[_make_lookup_key(test, key, params)].append((params, trial))

    def find(self, test: str, key: ConfigKey, params: Params) -> Iterator[T]:
        candidates = self._attempts.get(_make_lookup_key(test, key, params), [])
        return (trial for old, trial in candidates if _may_be_equal(params, old))


def _make_lookup_key(test: str, key: ConfigKey, params: Params) -> Hashable:
    """Return a key made of the fields that redaction does not change."""
    numbers = frozenset(value for value in params.values() if isinstance(value, int | float))
    return get_test_function(test), key[0], key[2], numbers


def _may_be_equal(new: Any, old: Any) -> bool:
    """Return whether format 1 may have stored the parameters `new` as `old`."""
    if isinstance(new, dict) and isinstance(old, dict):
        return new.keys() == old.keys() and all(_may_be_equal(new[key], old[key]) for key in old)
    if isinstance(new, list) and isinstance(old, list):
        # Sets are stored in the order of their members' text, which has changed.
        is_reordered = new != old and set(map(str, new)) == {hash_text(str(x)) for x in old}
        return len(new) == len(old) and (
            is_reordered or all(map(_may_be_equal, new, old, strict=True))
        )
    if isinstance(new, str) and isinstance(old, str):
        # A digest in `old` may stand for a path, which depends on the checkout that recorded it.
        return new in (old, hash_text(old), redact_strings(old)) or old.startswith(("<", "~"))
    return bool(new == old)
