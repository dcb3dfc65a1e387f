"""The entry point and the arguments of every command. Imports are light, so that --help is fast."""

import io
import os
import sys
from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pytest_overfit.utils.constants import DEFAULT_LEDGER, DEFAULT_POLICY, REPORT_FORMATS
from pytest_overfit.utils.errors import OverfitError
from pytest_overfit.utils.formatting import escape_controls
from pytest_overfit.utils.progress import show_progress

EXIT_CODE_HELP = "exit codes: 0 passed, 1 blocked or lint errors, 2 bad input or usage"
CHECK_DESCRIPTION = """\
Judge the best trial in files of returns, allowing for all the others.
With no FILE, judge the claims that pytest recorded in the ledger.

A file is CSV or TSV (also .gz), Parquet or xlsx. It is wide (a column per trial)
or long (date, trial, return), a grid of years by months, or a list of trades.
The results of freqtrade, Lean, MetaTrader 5, qlib, TradingView and zipline need
no options. Several files, or a directory, make one family. Include every trial that
was tried, not only the winner.

examples:
  pytest-overfit check sweep.csv
  pytest-overfit check curve.csv --equity
  pytest-overfit check runs/ --select sma_20 --html report.html
"""
ANSI_CODES = {"red": 31, "green": 32, "yellow": 33}


def add_group(commands: Any, name: str, summary: str) -> Any:
    parser = commands.add_parser(name, help=summary, description=summary)
    add_path_options(parser, SUPPRESS)
    return parser.add_subparsers(title="commands", metavar="COMMAND", required=True)


def add_command(commands: Any, name: str, target: str, summary: str) -> ArgumentParser:
    """Add the subcommand `name`, which calls `target`, a `module:function` of this package."""
    parser: ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.epilog, parser.formatter_class = EXIT_CODE_HELP, RawDescriptionHelpFormatter
    parser.set_defaults(command=target)
    add_path_options(parser, SUPPRESS)
    return parser


def add_path_options(parser: ArgumentParser, default: str | None) -> None:
    for name, default_path in (("policy", DEFAULT_POLICY), ("ledger", DEFAULT_LEDGER)):
        text = f"default: as in pytest, {default_path} in the project's root"
        parser.add_argument(f"--{name}", type=Path, metavar="PATH", default=default, help=text)


def add_plugin_option(parser: ArgumentParser) -> None:
    text = (
        "load custom checks, rules and importers from a file or module, such as conftest.py; "
        "auto takes the conftest.py files that define any; repeatable"
    )
    parser.add_argument("--plugin", action="append", default=[], metavar="NAME", help=text)


def add_check_command(commands: Any) -> None:
    summary = "judge files of returns, or the ledger's claims"
    check = add_command(commands, "check", "check:run_check", summary)
    check.description = CHECK_DESCRIPTION
    check.add_argument("files", nargs="*", type=Path, metavar="FILE", help="a file or a directory")
    add = check.add_argument_group("what to judge").add_argument
    add_flag = partial(add, action="store_true")
    add_flag("--equity", help="the values are levels (equity, prices), not returns")
    add(
        "--column",
        dest="columns",
        action="append",
        default=[],
        metavar="NAME",
        help="read only this column; repeatable, and * matches any characters. "
        "In a long file or a list of trades: the column of returns",
    )
    add("--ignore", action="append", default=[], metavar="NAME", help="leave this column out")
    add("--benchmark", metavar="NAME", help="subtract this column from every trial")
    add_flag("--percent", help="the returns are in percent: 1.5 stands for 0.015")
    add("--select", metavar="NAME", help="claim this trial (default: the best)")
    add("--team", metavar="NAME", help="use this team's policy")
    add("--family", metavar="NAME", help="the ledger's family to count too (default: the team's)")
    add(
        "--factors",
        type=Path,
        metavar="FILE",
        help="judge each trial on its alpha over these returns (default: the policy's)",
    )
    add("--periods-per-year", type=float, metavar="N", help="default: from the dates, else 252")
    add(
        "--prior-trials",
        type=int,
        metavar="N",
        help="trials that were tried and are not in the files",
    )
    add_flag("--adaptive", help="an optimiser chose the trials from earlier results")
    add_flag("--net", help="the returns are after costs, so the policy's cost is not charged")
    add_flag("--record", help="start a ledger if there is none; one that exists is always written")
    add_flag("--no-ledger", help="neither read nor write the ledger")
    group = check.add_argument_group("ambiguous files (an error says when one is needed)")
    add = group.add_argument
    add("--date-order", choices=["dmy", "mdy", "ymd"], help="how to read 01/02/2024")
    add("--decimal", choices=["point", "comma"], help="the decimal mark")
    add("--header", choices=["yes", "no"], help="whether a first row of numbers is a header")
    add(
        "--missing",
        action="append",
        metavar="VALUE",
        help="a code for a missing value, as in --missing=-99.99; or none",
    )
    add("--sheet", metavar="NAME", help="the worksheet to read")
    add("--block", type=int, metavar="N", help="which of several stacked tables to read, from 1")
    text = "add the power and the textbook figures"
    check.add_argument("-v", "--verbose", action="store_true", help=text)
    add_report_options(check)
    add_plugin_option(check)


def add_report_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reports").add_argument
    for kind, name in REPORT_FORMATS.items():
        add(f"--{kind}", type=Path, metavar="PATH", help=f"write the report as {name}")


def add_ledger_commands(commands: Any) -> None:
    add = partial(add_command, commands)
    listing = add("list", "ledger:list_ledger", "list families, runs and retirements")
    listing.add_argument("--family", metavar="NAME", help="list this family's trials instead")
    show = add("show", "ledger:show_ledger", "show a trial, a run or a family")
    show.add_argument(
        "name", nargs="?", metavar="ID", help="an id, its start, or a name (default: all trials)"
    )
    add("verify", "ledger:verify_ledger", "check that every file is present and intact")
    merge = add("merge", "ledger:merge_ledgers", "copy other ledgers into this one")
    merge.add_argument("sources", nargs="+", metavar="LEDGER")
    add("compact", "ledger:compact_ledger", "rewrite many small files as few")
    summary = "stop counting trials that came from a bug; deletes nothing"
    add_option = add("retire", "ledger:retire_trials", summary).add_argument
    add_option("--test", metavar="ID", help="recorded by this test, file or directory")
    add_option("--run", action="append", metavar="ID", help="first stored by this run; repeatable")
    add_option("--commit", metavar="REF", help="first stored at this git commit")
    add_option("--family", metavar="NAME", help="in this family; other families keep them")
    add_flag = partial(add_option, action="store_true")
    add_flag("--unrecorded", help="only test cases that ran and recorded nothing")
    add_flag("--superseded", help="only those whose configuration now gives other returns")
    add_option("--reason", required=True, help="stored in the ledger, and shown by status")


def add_decision_options(parser: ArgumentParser, option: str, help_text: str) -> None:
    parser.add_argument("claim", metavar="CLAIM", help="its id, as reports show it")
    parser.add_argument(option, required=True, metavar="TEXT", help=help_text)
    add_plugin_option(parser)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="pytest-overfit",
        description="Block trading strategies whose backtest could be luck.",
        epilog=EXIT_CODE_HELP,
    )
    add_path_options(parser, None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    add_check_command(commands)

    add = partial(add_command, commands)
    lint = add("lint", "lint:run_lint", "look for weak policies and weak evidence")
    lint.add_argument("--base", metavar="REF", help="also report what was weakened since a git ref")
    lint.add_argument(
        "--format", choices=["text", "json", "github"], default="text", help="default: text"
    )
    add_plugin_option(lint)

    approve = add(
        "approve",
        "decide:approve_claim",
        "rerun a claim, approve it if it passes, and monitor it out of sample",
    )
    add_decision_options(approve, "--by", "who approves it")
    text = "after --, options that its tests need"
    approve.add_argument("pytest_options", nargs="*", metavar="PYTEST_OPTION", help=text)
    withdraw = add("withdraw", "decide:withdraw_claim", "end a claim; its trials still count")
    add_decision_options(withdraw, "--reason", "stored in the ledger, and shown by status")

    status = add(
        "status", "ledger:show_status", "show every claim, team and the approved portfolio"
    )
    add_report_options(status)
    add_plugin_option(status)

    ledger = add_group(commands, "ledger", "inspect and maintain the record of all trials")
    add_ledger_commands(ledger)
    policy = add_group(commands, "policy", "inspect the policy")
    show = add_command(
        policy, "show", "policy:show_policy", "print each value, and where it comes from"
    )
    show.add_argument("test", nargs="?", metavar="TEST", help="a test's path or node id")
    add_plugin_option(show)
    schema = add_command(policy, "schema", "policy:print_schema", "print a JSON Schema for editors")
    add_plugin_option(schema)
    add(
        "init",
        "policy:init_project",
        "write a starter policy and start the ledger; overwrites nothing",
    )
    return parser


def print_lines(lines: Iterable[tuple[str, str | None]]) -> None:
    use_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for text, colour in list(lines):
        print(f"\x1b[{ANSI_CODES[colour]}m{text}\x1b[0m" if colour and use_colour else text)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Commands are imported lazily, so that --help is fast.
        command = resolve_name(f"pytest_overfit.cli.{arguments.command}")
        with show_progress():
            exit_code = int(command(arguments))
        sys.stdout.flush()
        return exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OverfitError, OSError, MemoryError) as error:
        message = str(error) or "out of memory"
        # Only a PolicyError has several lines, one per diagnostic.
        for line in message.split("\n") if hasattr(error, "diagnostics") else [message]:
            print(f"error: {escape_controls(line)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
