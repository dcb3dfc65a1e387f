"""Inferring the role of each column of a table.

A name proposes a role and the values must confirm it, so a trial called `low_turnover` stays a
trial. Each rule is a pure function of an immutable schema.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, permutations

import numpy as np

from pytest_overfit.inputs.column_names import (
    MAX_FEW_TRIALS,
    MAX_PAIRWISE_COLUMNS,
    NUMBER,
    ParsedName,
    Role,
    find_benchmarks,
    get_header_text,
    is_sweep,
    normalize_words,
    parse_name,
    rank_name,
)
from pytest_overfit.inputs.column_statistics import (
    MAX_TYPICAL_CHANGE,
    are_correlated,
    are_price_returns,
    are_return_like,
    compute_growth,
    is_curve_like,
    is_net_of,
    is_price_bar,
    is_rate_like,
    matches_direction,
)
from pytest_overfit.inputs.equity import are_deposits
from pytest_overfit.inputs.options import FileOptions, select_columns
from pytest_overfit.inputs.table import RawTable, compute_max_magnitude
from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_truncated_list

# A column this many times the size of the returns is in other units.
MAX_SCALE_RATIO = 10
# A column with this many gains and no loss is not a column of returns.
MIN_GAIN_COUNT = 20
BENCHMARK_ROLES = (Role.BENCHMARK, Role.MARKET)
TRIAL_ROLES = (None, Role.LEVEL, Role.PRICE)
ACCOUNT_ROLES = {Role.POSITION, Role.DRAWDOWN, Role.COST, Role.TURNOVER, Role.RETURNS, Role.FLOW}


@dataclass(frozen=True)
class TableSchema:
    """The roles of the columns in `names`. A column without a role is a trial."""

    raw: RawTable
    rows: IntArray
    """The rows of `raw` in time order."""
    equity: bool
    names: dict[int, ParsedName]
    return_like: frozenset[int] = frozenset()
    flat: frozenset[int] = frozenset()
    roles: dict[int, Role] = field(default_factory=dict)

    @cached_property
    def trials(self) -> list[int]:
        return [i for i in self.names if i not in self.roles]

    @cached_property
    def candidates(self) -> list[int]:
        """The trials whose values are of the requested kind, returns or levels."""
        return [i for i in self.trials if self.is_candidate(i)]

    @cached_property
    def curves(self) -> list[int]:
        """The equity curves that are named as an account's, such as `equity` or `nav`."""
        levels = self.find_columns(Role.LEVEL)
        return [i for i in levels if not self.names[i].stem and i not in self.return_like]

    @cached_property
    def has_positions(self) -> bool:
        """Whether a column such as `position` or `cash` makes it the record of one strategy."""
        return any(r is Role.POSITION and not self.names[i].stem for i, r in self.roles.items())

    def is_candidate(self, column: int) -> bool:
        return (column in self.return_like) != self.equity and column not in self.flat

    def find_columns(self, *roles: Role | None) -> list[int]:
        """Return the columns whose names propose one of `roles`."""
        return [i for i, name in self.names.items() if name.role in roles]

    def get_text(self, column: int) -> str:
        return get_header_text(self.raw.columns[column])

    def get_values(self, column: int) -> FloatArray:
        return np.asarray(self.raw.numbers[self.rows, column])

    def compute_changes(self, column: int) -> list[FloatArray]:
        """Return returns as they are, and the absolute and the relative changes of levels."""
        values = self.get_values(column)
        return [np.diff(values), compute_growth(values)] if self.equity else [values]

    def add_roles(self, roles: Iterable[tuple[int, Role]]) -> TableSchema:
        return replace(self, roles=self.roles | dict(roles))


def infer_schema(
    raw: RawTable, columns: list[int], rows: IntArray, options: FileOptions
) -> TableSchema:
    """Return the roles of `columns`. An ambiguous one raises, unless `options` names the trials."""
    names = {i: parse_name(get_header_text(raw.columns[i])) for i in columns}
    schema = TableSchema(raw, rows, options.equity, names)
    needs_roles = len(columns) > 1 and not is_sweep([raw.columns[i] for i in columns])
    if needs_roles:
        values = raw.numbers[np.ix_(rows, columns)]
        flat = frozenset(compress(columns, ~(compute_max_magnitude(values) > 0)))
        return_like = frozenset(compress(columns, are_return_like(values)))
        schema = replace(schema, return_like=return_like, flat=flat)
        schema = _select_variants(_assign_by_value(_assign_by_name(schema)))
    if selected := select_columns(raw, columns, options.columns):
        unused = {i: schema.roles.get(i, Role.UNUSED) for i in set(columns).difference(selected)}
        return replace(schema, roles=unused)
    if needs_roles:
        _reject_ambiguous_columns(schema)
    return schema


def _assign_by_name(schema: TableSchema) -> TableSchema:
    roles, names = {}, dict(schema.names)
    stems = {names[i].stem for i in schema.find_columns(*TRIAL_ROLES)}
    generic = [i for i, name in names.items() if name.is_generic]
    for i, (role, _, _) in schema.names.items():
        if role is None or role in BENCHMARK_ROLES or (schema.equity and role in TRIAL_ROLES):
            continue
        if _confirms_role(schema, i, stems, generic):
            roles[i] = role
        else:
            names[i] = parse_name(schema.get_text(i), as_trial=True)
    texts = {i: schema.get_text(i) for i in names if i not in roles}
    return replace(schema, names=names, roles=roles | find_benchmarks(texts).confirmed)


def _confirms_role(schema: TableSchema, column: int, stems: set[str], generic: list[int]) -> bool:
    """Return whether the values confirm the role. `stems` and `generic` describe the trials."""
    (role, stem, _), values = schema.names[column], schema.get_values(column)
    if column in schema.flat:
        return not stem and bool(generic or schema.curves or column in schema.raw.text_columns)
    if role is Role.COUNT and not schema.raw.is_integer(column):
        return False
    if not schema.equity:
        sds = [float(np.nanstd(schema.get_values(i))) for i in generic if schema.is_candidate(i)]
        is_rescaled = not stem and np.nanstd(values) > MAX_SCALE_RATIO * min(sds, default=np.inf)
        return bool(column not in schema.return_like or is_rescaled)
    if not is_curve_like(values):
        # The curve of a trial that was ruined or never traded is no usual curve either.
        return not stem or stem in stems or bool(schema.curves)
    if role is Role.BAR:
        words = normalize_words(schema.get_text(column)).split()
        side = ("high" in words) - ("low" in words)
        closes = [i for i in schema.find_columns(Role.PRICE) if schema.names[i].stem == stem]
        return any(is_price_bar(values, schema.get_values(i), side) for i in closes)
    if schema.curves and not _is_separate_curve(schema, column):
        return True
    return not stem and "" in stems and role in (Role.POSITION, Role.VOLUME, Role.FLOW)


def _assign_by_value(schema: TableSchema) -> TableSchema:
    """Apply rules that read only the roles from names. For one column, the last rule wins."""
    cost_pairs = [
        (net, gross)
        for net, gross in _find_cost_pairs(schema)
        if len({NUMBER.sub("", schema.get_text(i)) for i in (net, gross)}) > 1
    ]
    names, deposits = dict(schema.names), dict(_find_deposits(schema))
    for net, _ in cost_pairs:
        names[net] = names[net]._replace(tags=names[net].tags | {"net"})
    for column, curve in deposits.items():
        names[column] = names[column]._replace(stem=names[curve].stem)
    return replace(schema, names=names).add_roles(
        [
            *_find_account_details(schema),
            *_find_kind_mismatches(schema),
            *_find_asset_columns(schema),
            *((gross, Role.GROSS) for _, gross in cost_pairs),
            *((column, Role.FLOW) for column in deposits),
        ]
    )


def _find_account_details(schema: TableSchema) -> Iterator[tuple[int, Role]]:
    """Yield the non-trial columns of a single account: a table with a curve such as `equity`."""
    if schema.equity:
        # Without bookkeeping columns, `equity` may be an asset class or one of several strategies.
        roles = {*schema.roles.values(), *dict(_find_kind_mismatches(schema)).values()}
        if schema.curves and roles & ACCOUNT_ROLES:
            others = [i for i in schema.trials if schema.names[i].role is not Role.LEVEL]
            yield from ((i, Role.DETAIL) for i in others if not _is_separate_curve(schema, i))
        return
    results = [i for i in schema.trials if schema.names[i].is_generic and _tracks_curve(schema, i)]
    if results or (schema.curves and not schema.candidates):
        yield from ((i, Role.DETAIL) for i in schema.trials if i not in results)


def _find_kind_mismatches(schema: TableSchema) -> Iterator[tuple[int, Role]]:
    """Yield returns among levels, and levels or interest rates among returns."""
    has_generic = any(schema.names[i].is_generic for i in schema.candidates)
    mismatches = set(schema.trials).difference(schema.candidates, schema.flat)
    for i in mismatches if schema.candidates else ():
        if schema.equity:
            if schema.names[i].is_generic or schema.curves or schema.has_positions:
                yield i, Role.RETURNS
        elif has_generic:
            if not schema.raw.is_integer(i):  # Whole numbers may be ticks, and are validated later.
                yield i, Role.OTHER
        elif is_rate_like(values := schema.get_values(i)) and all(
            np.nanstd(values) < np.nanstd(schema.get_values(j)) / 2 for j in schema.candidates
        ):
            yield i, Role.RATE


def _find_asset_columns(schema: TableSchema) -> Iterator[tuple[int, Role]]:
    """Yield the price of the traded asset, and that price's own returns."""
    names, prices = schema.names, schema.find_columns(Role.PRICE)
    others = [i for i in schema.candidates if i not in prices]
    is_account = schema.has_positions or schema.curves or any(names[i].is_strategy for i in others)
    has_level = any(names[i].role is Role.LEVEL for i in others)
    for price in prices:
        # `Close` beside a strategy is the asset's price, but `price_momentum` may be a trial.
        stem = names[price].stem
        is_trial = stem and schema.curves and _is_separate_curve(schema, price)
        if schema.equity and (is_trial or not (is_account or (has_level and not stem))):
            continue
        yield price, Role.PRICE
        for i in others[:MAX_PAIRWISE_COLUMNS] if len(others) > 1 or schema.has_positions else ():
            if names[i].stem in ("", stem) and _copies_price(schema, i, price):
                yield i, Role.MARKET


def _find_cost_pairs(schema: TableSchema) -> Iterator[tuple[int, int]]:
    """Yield `(net, gross)` where the first column is the second one after costs."""
    groups = defaultdict(list)  # In a wide table, the forms of one trial share their parameters.
    for i in schema.candidates:
        # Log and excess returns are never higher either.
        if schema.names[i].role is not Role.PRICE and not schema.names[i].tags & {"log", "excess"}:
            is_wide = len(schema.candidates) > MAX_PAIRWISE_COLUMNS
            groups[tuple(NUMBER.findall(schema.get_text(i))) if is_wide else ()].append(i)
    for group in (group for group in groups.values() if 1 < len(group) <= MAX_PAIRWISE_COLUMNS):
        changes = {i: schema.compute_changes(i) for i in group}
        for net, gross in permutations(group, 2):
            if any(map(is_net_of, changes[net], changes[gross], strict=True)):
                yield net, gross


def _find_deposits(schema: TableSchema) -> Iterator[tuple[int, int]]:
    """Yield `(column, curve)` where the column explains the jumps of the curve."""
    curves = [i for i in schema.candidates if schema.equity and is_curve_like(schema.get_values(i))]
    for i, (role, _, tags) in schema.names.items() if len(curves) <= MAX_FEW_TRIALS else ():
        # Dividends and profits move a curve too, and a trial may move with another.
        is_excluded = i in curves or tags & {"profit", "return"}
        if role in (*TRIAL_ROLES, Role.POSITION) and not is_excluded:
            values = schema.get_values(i)
            yield from ((i, c) for c in curves if are_deposits(values, schema.get_values(c)))


def _select_variants(schema: TableSchema) -> TableSchema:
    """Keep one form of each trial. If no trial is left, reinstate a curve or a market series."""
    for role in (Role.LEVEL, *(() if schema.has_positions else (Role.PRICE, *BENCHMARK_ROLES))):
        if not schema.trials:
            schema = replace(schema, roles={i: r for i, r in schema.roles.items() if r is not role})
    names, variants, roles = schema.names, defaultdict(list), {}
    for i in schema.trials:
        if names[i].role is None or (names[i].role in TRIAL_ROLES and schema.equity):
            variants[names[i].stem].append(i)
    has_net = any("net" in names[i].tags for i in schema.trials)
    for stem, columns in variants.items():
        best = max(columns, key=lambda i: (schema.is_candidate(i), rank_name(names[i])))
        for i in columns:
            tags, is_curve = names[i].tags, i in schema.curves
            if not stem and has_net and "gross" in tags and "net" not in tags:
                roles[i] = Role.GROSS
            elif i != best and (is_curve or rank_name(names[i]) < rank_name(names[best])):
                is_derived = not stem and ("excess" in tags or not schema.is_candidate(i))
                if is_derived or _are_similar(schema, i, best):
                    roles[i] = Role.GROSS if "gross" in tags else Role.COPY
                elif names[best].is_strategy and not (names[i].is_strategy or is_curve):
                    roles[i] = Role.MARKET
    return schema.add_roles(roles.items())


def _reject_ambiguous_columns(schema: TableSchema) -> None:
    raw, trials = schema.raw, schema.trials
    option = raw.format_option("columns")
    hint = (
        f"name the trials ('*' for all) with {option}, or leave one out with "
        f"{raw.format_option('ignore')}"
    )
    if not trials:
        roles = format_truncated_list(
            [f"'{raw.columns[i].label}' ({role})" for i, role in schema.roles.items()]
        )
        raise OverfitError(
            f"{raw.source} holds only {roles}; name a trial with {option}", "columns"
        )
    for i, alternative in _find_alternatives(schema) if len(schema.candidates) > 1 else ():
        raise OverfitError(
            f"{raw.format_location(-1, i)} may be a trial, or {alternative}; {hint}", "columns"
        )
    if schema.equity or not schema.candidates:
        return
    for i in sorted(set(trials).difference(schema.candidates)) if schema.roles else ():
        values = schema.get_values(i)
        if not (values < 0).any() and (values > 0).sum() >= MIN_GAIN_COUNT:
            raise OverfitError(
                f"{raw.format_location(-1, i)} is never negative, like positions, costs or "
                f"prices and unlike the returns beside it; {hint}",
                "columns",
            )
    is_confirmed = any(schema.names[i].is_strategy or _tracks_curve(schema, i) for i in trials)
    if schema.curves and len(trials) < MAX_FEW_TRIALS and not is_confirmed:
        raise OverfitError(
            f"{raw.format_location(-1, trials[0])} does not move with "
            f"'{raw.columns[schema.curves[0]].label}', so it may be the market's returns. Name "
            f"the strategy's column with {option}, and add {raw.format_option('equity')} if it "
            "holds levels",
            "columns",
        )


def _find_alternatives(schema: TableSchema) -> Iterator[tuple[int, str]]:
    """Yield each trial that could have another role, with a description of that role."""
    names, columns, labels = schema.names, schema.candidates, schema.raw.columns
    is_few, prices = len(columns) <= MAX_FEW_TRIALS, schema.find_columns(Role.PRICE)
    proposed = {i: parse_name(schema.get_text(i)) for i in columns}
    rejected = {i: name for i, name in proposed.items() if name.role != names[i].role}
    stems = {names[i].stem for i in schema.find_columns(*TRIAL_ROLES)}
    for i, (role, stem, _) in rejected.items():
        has_owner = schema.equity and role is Role.POSITION and stem in stems
        is_bare = not stem and len(rejected) < len(schema.trials) <= MAX_FEW_TRIALS
        if (has_owner or is_bare) and not names[i].tags & {"return", "profit", "net"}:
            yield i, f"what its name suggests ({role})"
    for i in find_benchmarks({i: schema.get_text(i) for i in columns}).ambiguous:
        yield i, "a benchmark"
    other_count = len(set(columns).difference(prices))
    can_be_asset = other_count > 0 and not schema.curves
    for price in prices[:MAX_PAIRWISE_COLUMNS]:
        if price in schema.roles:
            copies = (i for i in columns[:MAX_PAIRWISE_COLUMNS] if _copies_price(schema, i, price))
            yield from ((i, f"a copy of '{labels[price].label}'") for i in copies)
        elif can_be_asset and (other_count < MAX_FEW_TRIALS or not names[price].stem):
            yield price, "the asset's price"
    for net, gross in _find_cost_pairs(schema) if is_few else ():  # More are a sweep over the cost.
        yield gross, f"'{labels[net].label}' at a lower cost"
    strategies = [i for i in columns if "strategy" in names[i].tags]
    primaries = [i for i in columns if names[i].is_generic or i in schema.curves]
    if primaries := primaries or (strategies if is_few and len(strategies) == 1 else []):
        primary = primaries[0]
        duplicates = (
            [primary] if schema.equity else [i for i in primaries if names[i] == names[primary]]
        )
        for i in sorted(
            set(columns).difference(strategies if primary in strategies else duplicates)
        ):
            yield i, f"a benchmark or component of '{labels[primary].label}'"
    elif is_few and schema.has_positions:
        yield columns[0], "the asset that the table's positions are in"


def _is_separate_curve(schema: TableSchema, column: int) -> bool:
    """Return whether `column` starts at the account's capital and then diverges from it."""
    values, curve = schema.get_values(column), schema.curves[0]
    start, capital = (v[np.isnan(v).argmin()] for v in (values, schema.get_values(curve)))
    has_same_start = bool(np.isclose(start, capital, rtol=MAX_TYPICAL_CHANGE))
    return has_same_start and is_curve_like(values) and not _are_similar(schema, column, curve)


def _are_similar(schema: TableSchema, first: int, second: int) -> bool:
    are_prices = schema.names[first].role is schema.names[second].role is Role.PRICE
    changes = map(schema.compute_changes, (first, second))
    return are_prices or any(map(are_correlated, *changes, strict=True))


def _tracks_curve(schema: TableSchema, column: int) -> bool:
    return any(
        matches_direction(schema.get_values(column), schema.get_values(i)) for i in schema.curves
    )


def _copies_price(schema: TableSchema, column: int, price: int) -> bool:
    returns, prices = schema.compute_changes(column)[-1], schema.get_values(price)
    return not schema.names[column].is_strategy and are_price_returns(returns, prices)
