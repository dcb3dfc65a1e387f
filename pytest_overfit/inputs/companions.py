"""Applying cost, turnover and deposit columns to trials, and reporting the column roles."""

import re
from collections import defaultdict

import numpy as np

from pytest_overfit.inputs.column_names import MAX_FEW_TRIALS, Role, normalize_words
from pytest_overfit.inputs.column_statistics import (
    compounds_to_levels,
    is_cumulative,
    is_percent_scale,
)
from pytest_overfit.inputs.equity import compute_flows
from pytest_overfit.inputs.options import FileOptions
from pytest_overfit.inputs.schema import TableSchema
from pytest_overfit.inputs.table import Column, RawTable, Table
from pytest_overfit.stats.arrays import FloatArray, IntArray
from pytest_overfit.trials.dates import infer_periods_per_year
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import format_count, format_truncated_list

# A larger mean per period is in currency or shares, not a fraction of capital.
MAX_MEAN_TURNOVER = 50
MAX_FRACTION_TURNOVER = 4
OUTFLOW_NAME = re.compile("withdraw|out.?flow", re.I)


class AuxiliaryColumns:
    """Trial values with costs, turnover and deposits. Arrays are raw rows by trials."""

    def __init__(self, schema: TableSchema, dates: IntArray | None, options: FileOptions) -> None:
        self.schema, self.raw, self.dates = schema, schema.raw, dates
        self.trials = schema.trials
        self.values = self.raw.get_values(self.trials, options.missing)
        self.turnover: FloatArray | None = None
        self.deposits: FloatArray | None = None
        self.cost_paid = np.zeros(len(self.trials))
        self._usages: dict[int, str] = {}
        self._by_stem = defaultdict(list)
        for column, role in schema.roles.items():
            self._by_stem[role, schema.names[column].stem].append(column)
        self._in_percent = options.percent or self._has_percent_header()
        if self._in_percent:
            self.values /= 100
        for index in range(len(self.trials)) if schema.roles else ():
            if schema.equity:
                self._read_deposits(index)
                self._read_turnover(index, 0.0)
            else:
                self._read_turnover(index, self._apply_costs(index, options))

    def build_table(self, rows: IntArray, columns: list[Column]) -> Table:
        raw, trials = self.raw, self.trials

        def format_cell(row: int, column: int) -> str:
            location = raw.format_location(row, trials[column])
            is_unchanged = columns[column] == raw.columns[trials[column]]
            return location if is_unchanged else f"{location} ({columns[column]})"

        return Table(
            self.values,
            self.dates,
            columns,
            None if raw.line_numbers is None else format_cell,
            turnover=self.turnover,
            deposits=self.deposits,
            cost_paid=self.cost_paid,
        ).take_rows(rows)

    def format_note(self, excluded: dict[int, Role]) -> str:
        """Return a note on the columns that are not trials. `excluded` are not in the schema."""
        usages = {i: self._usages.get(i, f"set aside as {r}") for i, r in self.schema.roles.items()}
        usages |= {i: f"set aside as {role}" for i, role in excluded.items()}
        if not usages and not self._in_percent:
            return ""
        kind = "equity" if self.schema.equity else "returns" + " in percent" * self._in_percent
        labels = [quote_column(self.raw, i) for i in self.trials]
        is_few = len(labels) <= MAX_FEW_TRIALS
        subject = format_truncated_list(labels) if is_few else format_count(len(labels), "column")
        return "; ".join([f"{subject} read as {kind}", *describe_columns(self.raw, usages)])

    def _has_percent_header(self) -> bool:
        """Return whether names and values both indicate percent: `pct_change` gives fractions."""
        schema = self.schema
        has_tag = not schema.equity and all("percent" in schema.names[i].tags for i in self.trials)
        per_year = infer_periods_per_year(None if self.dates is None else np.unique(self.dates))
        return has_tag and is_percent_scale(self.values.ravel(), per_year)

    def _find_columns(self, index: int, role: Role) -> list[int]:
        """Return the `role` columns with the stem of trial `index`, or all for a single trial."""
        matches = self._by_stem[role, self.schema.names[self.trials[index]].stem]
        is_single = len(self.trials) == 1
        return matches or [i for i, r in self.schema.roles.items() if is_single and r is role]

    def _find_period_columns(self, index: int, role: Role) -> list[int]:
        columns = self._find_columns(index, role)
        return [i for i in columns if not is_cumulative(self.schema.get_values(i))]

    def _read_column(self, column: int) -> FloatArray:
        return np.asarray(np.nan_to_num(self.raw.get_values([column], ())[:, 0]))

    def _apply_costs(self, index: int, options: FileOptions) -> float:
        """Subtract costs from trial `index` if it is gross, and return the total it is net of."""
        column, returns = self.trials[index], self.values[:, index]
        tags = self.schema.names[column].tags
        scale = 100 if self._in_percent else 1
        if "net" in tags and (gross := self._find_columns(index, Role.GROSS)):
            return float(np.nansum(self.raw.numbers[:, gross[0]] / scale - returns))
        columns = self._find_period_columns(index, Role.COST)
        totals = [i for i in columns if "total" in normalize_words(self.raw.columns[i].name)]
        columns = totals[:1] or columns
        scales = {i: 10_000 if "bps" in self.schema.names[i].tags else scale for i in columns}
        costs = sum((np.abs(self._read_column(i)) / scales[i] for i in columns), np.zeros(1))
        if not costs.any():
            return 0.0
        has_same_units = costs.mean() < np.nanstd(returns)
        if "net" in tags or self._is_net(column, float(costs.mean())):
            return float(costs.sum()) if has_same_units else 0.0
        if options.columns:
            return 0.0
        trial, cost = quote_column(self.raw, column), quote_column(self.raw, columns[0])
        if "gross" not in tags:
            raise OverfitError(
                f"{self.raw.source}: {trial} may be before or after {cost}. If after, pass "
                f"{self.raw.format_option('columns', trial)}; if before, add 'gross' to its name "
                "and the costs are subtracted",
                "columns",
            )
        if not has_same_units:
            raise OverfitError(
                f"{self.raw.source}: {cost} is too large to be in the units of {trial}; give "
                "both as fractions of capital, or add a column of net returns"
            )
        returns -= costs
        self._usages |= dict.fromkeys(columns, "subtracted as costs")
        return float(costs.sum())

    def _is_net(self, column: int, mean_cost: float) -> bool:
        """Return whether `column` compounds to an equity curve, which is always net of costs."""
        schema, returns = self.schema, self.schema.get_values(column)
        curves = (schema.get_values(i) for i, role in schema.roles.items() if role is Role.LEVEL)
        return any(compounds_to_levels(returns, curve, mean_cost / 4) for curve in curves)

    def _read_turnover(self, index: int, costs: float) -> None:
        for column in self._find_period_columns(index, Role.TURNOVER)[:1]:
            turnover, tags = self._read_column(column), self.schema.names[column].tags
            if "percent" in tags and turnover.max() > MAX_FRACTION_TURNOVER:
                turnover /= 100
            if turnover.min() < 0 or turnover.mean() > MAX_MEAN_TURNOVER:
                return
            if self.turnover is None:
                self.turnover = np.full(self.values.shape, np.nan)
            self.turnover[:, index] = turnover
            self.cost_paid[index] = max(costs, 0) / (turnover.sum() or np.inf)
            self._usages[column] = "read as turnover"

    def _read_deposits(self, index: int) -> None:
        schema, applied = self.schema, np.zeros(len(self.schema.rows))
        for column in self._find_columns(index, Role.FLOW):
            is_outflow = bool(OUTFLOW_NAME.search(self.raw.columns[column].name))
            equity = schema.get_values(self.trials[index])
            flows = compute_flows(schema.get_values(column), equity, is_outflow=is_outflow)
            # A running total repeats the flows of another column.
            if flows is not None and 2 * np.sum(flows * applied > 0) < np.count_nonzero(flows):
                applied += flows
                if self.deposits is None:
                    self.deposits = np.zeros(self.values.shape)
                self.deposits[schema.rows, index] += flows
                self._usages[column] = f"taken out as {'withdrawals' if is_outflow else 'deposits'}"


def quote_column(raw: RawTable, column: int) -> str:
    label = raw.columns[column].label
    return f"'{label}'" if label else f"column {column + 1}"


def describe_columns(raw: RawTable, usages: dict[int, str]) -> list[str]:
    """Return one clause per distinct value of `usages`, naming its columns."""
    columns = defaultdict(list)
    for column, usage in sorted(usages.items()):
        columns[usage].append(quote_column(raw, column))
    return [f"{', '.join(labels)} {usage}" for usage, labels in columns.items()]
