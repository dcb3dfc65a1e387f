"""Observing, and optionally replacing, each value that the user's code computes."""

import ast
import linecache
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

TOOL_NAME = "pytest-overfit"
# The other ids are reserved for debuggers, coverage, profilers and optimisers.
TOOL_IDS = (3, 4)
# How many of the latest returned arrays are remembered, to name the function that computed one.
MAX_RETURNED_VALUES = 16
_SOURCES = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return | ast.Expr | ast.Lambda
_INDEXERS = ("loc", "iloc", "at", "iat")
_LIBRARY_PATHS = (
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
)


class Statement(NamedTuple):
    file: str
    line: int


class Site(NamedTuple):
    """An assigned, passed or read value, or with no `target` a returned one."""

    statement: Statement
    """For a parameter, the statement that made the call."""
    target: str


# Takes a site, its value, and the `return` statements that the value came through, innermost
# first. It returns a replacement for the value, or None.
type Observer = Callable[[Site, Any, tuple[Statement, ...]], Any]


@cache
def is_user_file(file: str) -> bool:
    path = Path(file)
    is_installed = "site-packages" in path.parts or any(map(path.is_relative_to, _LIBRARY_PATHS))
    return not (is_installed or file.startswith(("<frozen", "<string")))


class _SourceIndex(dict[str, dict[int, tuple[int, list[str]]]]):
    """By file and line, the first line of its simple statement and that statement's targets."""

    def __missing__(self, file: str) -> dict[int, tuple[int, list[str]]]:
        index = self[file] = {}
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
                if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return):
                    targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
                    entry = node.lineno, [text for t in targets for text in _list_targets(t)]
                    index |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), entry)
        return index


def _list_targets(node: ast.expr | None) -> Iterator[str]:
    """Yield the source of each target in `node` that can be evaluated without a call."""
    if isinstance(node, ast.Tuple | ast.List):
        for element in node.elts:
            yield from _list_targets(element)
    elif node and not any(isinstance(child, ast.Call | ast.Starred) for child in ast.walk(node)):
        yield ast.unparse(node)


def _list_inputs(statement: Statement) -> list[str]:
    """Return the variables, attributes and named columns that `statement` reads."""

    def is_variable(node: ast.AST) -> bool:
        is_column = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
        if is_column or (isinstance(node, ast.Attribute) and node.attr not in _INDEXERS):
            return is_variable(node.value)  # type: ignore[attr-defined]
        return isinstance(node, ast.Name)

    def visit(node: ast.AST) -> Iterator[str]:
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return
        if is_variable(node):
            yield ast.unparse(node)
            return
        for child in ast.iter_child_nodes(node):
            is_called = child is getattr(node, "func", None)
            yield from visit(
                child.value if is_called and isinstance(child, ast.Attribute) else child
            )

    tree = ast.parse("".join(linecache.getlines(statement.file)))
    nodes = (node for node in ast.walk(tree) if getattr(node, "lineno", 0) == statement.line)
    return list(
        dict.fromkeys(text for node in nodes if isinstance(node, _SOURCES) for text in visit(node))
    )


@cache
def _compile_access(target: str) -> tuple[CodeType, CodeType]:
    """Return code that reads `target`, and code that assigns `replacement__` to it."""
    write = compile(f"{target} = replacement__", "<string>", "exec")
    return compile(target, "<string>", "eval"), write


class _Tracer:
    def __init__(self, tool: int, observe: Observer, reader: Statement | None) -> None:
        self._reader, self._inputs = reader, _list_inputs(reader) if reader else []
        self._tool, self._observe, self._thread = tool, observe, threading.get_ident()
        self._sources = _SourceIndex()
        self._running: dict[FrameType, tuple[Statement, list[str]]] = {}
        self._returned: dict[int, tuple[Any, tuple[Statement, ...]]] = {}
        self.codes: set[CodeType] = set()

    def handle_start(self, code: CodeType, _offset: int) -> Any:
        if not is_user_file(code.co_filename):
            return sys.monitoring.DISABLE
        if code not in self.codes:
            self.codes.add(code)
            events = sys.monitoring.events
            sys.monitoring.set_local_events(self._tool, code, events.LINE | events.PY_RETURN)
        frame = sys._getframe(1)
        caller = frame.f_back
        while caller and caller not in self._running:
            caller = caller.f_back
        if caller:
            parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            self._observe_targets(frame, self._running[caller][0], parameters)
        return None

    def handle_line(self, code: CodeType, line: int) -> None:
        if threading.get_ident() != self._thread:
            return
        frame = sys._getframe(1)
        first_line, targets = self._sources[code.co_filename].get(line, (line, []))
        if code.co_name.startswith("<"):  # A lambda is not the statement that defined it.
            first_line, targets = code.co_firstlineno, []
        statement, previous = Statement(code.co_filename, first_line), self._running.get(frame)
        if previous and previous[0] != statement:
            self._observe_targets(frame, *previous)
        if statement == self._reader and not (previous and previous[0] == statement):
            self._observe_values(frame, statement, self._inputs)
        self._running[frame] = statement, targets

    def handle_return(self, _code: CodeType, _offset: int, value: Any) -> None:
        frame = sys._getframe(1)
        if (last := self._running.pop(frame, None)) and not self._reader:
            self._observe_targets(frame, *last)
            replacement = self._observe(Site(last[0], ""), value, self._find_origins(value))
            if replacement is not None and np.shape(replacement) == np.shape(value):
                with suppress(Exception):  # A returned value can only be changed in place.
                    getattr(value, "iloc", value)[:] = np.asarray(replacement)
            if hasattr(value, "shape"):  # The reference keeps its id from being reused.
                self._returned[id(value)] = value, (*self._find_origins(value), last[0])
                if len(self._returned) > MAX_RETURNED_VALUES:
                    del self._returned[next(iter(self._returned))]

    def _find_origins(self, value: Any) -> tuple[Statement, ...]:
        return self._returned.get(id(value), (None, ()))[1]

    def _observe_targets(self, frame: FrameType, statement: Statement, targets: Any) -> None:
        self._observe_values(frame, statement, () if self._reader else targets)

    def _observe_values(self, frame: FrameType, statement: Statement, targets: Any) -> None:
        for target in targets:
            # The statement may have raised, and any target may run user code that does.
            with suppress(Exception):
                read, write = _compile_access(target)
                value = eval(read, frame.f_globals, frame.f_locals)
                replacement = self._observe(
                    Site(statement, target), value, self._find_origins(value)
                )
                if replacement is not None:
                    exec(write, frame.f_globals | {"replacement__": replacement}, frame.f_locals)


@contextmanager
def trace_values(observe: Observer, reader: Statement | None = None) -> Iterator[None]:
    """Pass to `observe` what this thread's user code assigns, passes and returns.

    With `reader`, only the values that this statement reads are passed.
    Nothing is observed if other tools hold every id of `sys.monitoring`.
    """
    monitoring = sys.monitoring
    tool = next((id_ for id_ in TOOL_IDS if monitoring.get_tool(id_) is None), None)
    if tool is None:
        yield
        return
    tracer, events = _Tracer(tool, observe, reader), monitoring.events
    monitoring.use_tool_id(tool, TOOL_NAME)
    try:
        monitoring.register_callback(tool, events.PY_START, tracer.handle_start)
        monitoring.register_callback(tool, events.LINE, tracer.handle_line)
        monitoring.register_callback(tool, events.PY_RETURN, tracer.handle_return)
        monitoring.set_events(tool, events.PY_START)
        yield
    finally:
        for code in tracer.codes:
            monitoring.set_local_events(tool, code, 0)
        monitoring.free_tool_id(tool)
