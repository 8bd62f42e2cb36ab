"""What the code that fetches a batch does with a variable, on any fetch: a short run sees only some of its branches."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lit_stallwatch._model.samples import Line
from lit_stallwatch._record.datasets import syntax
from lit_stallwatch._record.datasets.reach import ENTRIES, Reach, Scope
from lit_stallwatch._record.datasets.syntax import Function, Mention, Source, Write, name_of, names_under

_ASKS_FOR_ITS_PROCESS = {"get_worker_info", "getpid", "initial_seed", "current_process"}
_SAVES = {"save", "savez", "savez_compressed", "save_file", "dump", "tofile", "write_bytes", "imwrite", "to_pickle"}
_SAVES |= {"to_parquet", "to_feather", "to_csv", "write", "write_text", "copy", "copyfile", "copy2", "urlretrieve"}
_LOOKS_FOR_A_FILE = {"exists", "isfile", "is_file", "FileNotFoundError", "OSError"}
_BRANCHES = (ast.If, ast.IfExp, ast.ExceptHandler, ast.Match, ast.BoolOp, ast.While)
_MAX_CALL_DEPTH, _MAX_CALLERS = 3, 8  # in following a helper back to its callers


class Use(NamedTuple):
    source: Source
    node: ast.expr
    write: Write | None

    @property
    def line(self) -> Line:
        return self.source.line(self.node)

    @property
    def call(self) -> ast.Call | None:
        return self.source.call_of(self.node)

    @property
    def assigned_value(self) -> ast.expr | None:
        return self.source.assigned_value(self.node)


class FetchCode:
    """`settings` are the variables that keep their values, by name. A branch that they switch off is left out."""

    def __init__(self, reach: Reach, settings: Mapping[str, object]) -> None:
        self._settings, budget = settings, syntax.Budget()
        self.functions: dict[Function, Source] = {}
        self._lines: dict[str, set[int]] = defaultdict(set)  # by file
        self._uses: dict[tuple[str, Scope | None], list[Use]] = {}
        self._switched_off: dict[ast.AST, bool] = {}
        for code, module in reach.functions.items():
            if budget.allows_more() and (source := syntax.source_of(code.co_filename, module)):
                for function in source.functions_of(code):
                    self.functions[function] = source
                    self._lines[source.file].update(range(function.lineno, (function.end_lineno or 0) + 1))
        self._sources = list(dict.fromkeys(self.functions.values()))

    def contains(self, source: Source, node: ast.expr) -> bool:
        """A tree may have been made again since, so it goes by lines."""
        return node.lineno in self._lines[source.file]

    def uses(self, name: str, scope: Scope | None = None) -> list[Use]:
        return [use for use in self.all_uses(name, scope) if not self._is_switched_off(use.source, use.node)]

    def all_uses(self, name: str, scope: Scope | None = None) -> list[Use]:
        if (name, scope) in self._uses:
            return self._uses[name, scope]
        found = self._uses[name, scope] = []
        for source in self._sources:
            writes = {write.node: write for write in source.writes(name)}
            for node in dict.fromkeys([*source.mentions.get(name, ()), *writes]):
                is_named = scope is None or isinstance(node, ast.Name) == (scope != "attribute")
                if is_named and self.contains(source, node) and not source.is_local(node):
                    found.append(Use(source, node, writes.get(node)))
        return found

    def starts_afresh(self, uses: list[Use]) -> bool:
        """Whether each fetch sets the variable before it reads it, so that nothing is carried over."""
        for use in uses:
            if use.write and _overwrites(use) and self._always_runs(use.source, use.node):
                function = use.source.function_around(use.node)
                statement = next(each for each in use.source.ancestors(use.node) if isinstance(each, ast.stmt))
                beside = [each.node for each in uses if each.source.function_around(each.node) is function]
                if not any(each.lineno <= (statement.end_lineno or 0) for each in beside if each is not use.node):
                    return True
        return False

    def runs_once(self, use: Use) -> bool:
        """Whether it is under a test such as `if self.file is None`."""
        return any(_tests_for_unset(each) for each in self._conditions(use.source, use.node))

    def asks_for_its_process(self, use: Use) -> bool:
        function = use.source.function_around(use.node)
        tests = [function, *self._conditions(use.source, use.node)]
        return any(names_under(each) & _ASKS_FOR_ITS_PROCESS for each in tests if each)

    def saves_to_disk(self) -> Line | None:
        """The line that writes a file, in code that also looks whether a file is there."""
        if not any(self.uses(name) for name in _LOOKS_FOR_A_FILE):
            return None
        saves = [use for name in sorted(_SAVES) for use in self.uses(name)]
        return next((use.line for use in saves if use.call and use.source.is_statement(use.call)), None)

    def entry(self, *names: str) -> Line | None:
        functions = self.functions.items()
        return next((source.line(each) for each, source in functions if getattr(each, "name", "") in names), None)

    def _callers(self, source: Source, node: ast.AST) -> list[Use]:
        name = getattr(source.function_around(node), "name", "")
        return [] if name in ENTRIES else self.all_uses(name)[:_MAX_CALLERS]

    def _conditions(self, source: Source, node: ast.AST, calls: int = _MAX_CALL_DEPTH) -> Iterator[ast.expr]:
        """The tests that are true where it runs, with those around the calls of its function."""
        for block, child in source.blocks_around(node):
            if isinstance(block, ast.If) and child in block.body:
                yield block.test
        for caller in self._callers(source, node) if calls else ():
            yield from self._conditions(caller.source, caller.node, calls - 1)

    def _always_runs(self, source: Source, node: ast.expr, calls: int = _MAX_CALL_DEPTH) -> bool:
        function = source.function_around(node)
        if not function or any(isinstance(block, _BRANCHES) for block, _ in source.blocks_around(node)):
            return False
        if any(isinstance(each, ast.Return) and (each.end_lineno or 0) < node.lineno for each in ast.walk(function)):
            return False
        callers = self._callers(source, node)
        return not callers or (calls > 0 and any(self._always_runs(*each[:2], calls - 1) for each in callers))

    def _is_switched_off(self, source: Source, node: ast.AST) -> bool:
        for block, child in source.blocks_around(node):
            if isinstance(block, ast.If | ast.IfExp) and child is not block.test:
                is_in_body = child in block.body if isinstance(block, ast.If) else child is block.body
                if self._outcome(source, block.test) is (not is_in_body):
                    return True
        function = source.function_around(node) or node
        if function not in self._switched_off:
            self._switched_off[function] = False  # for a function that calls itself
            callers = self._callers(source, node)
            self._switched_off[function] = 0 < len(callers) < _MAX_CALLERS and all(
                self._is_switched_off(*each[:2]) for each in callers
            )
        return self._switched_off[function]

    def _outcome(self, source: Source, test: ast.expr) -> bool | None:
        """None unless the settings alone decide it."""
        match test:
            case ast.UnaryOp(op=ast.Not()):
                return None if (outcome := self._outcome(source, test.operand)) is None else not outcome
            case ast.BoolOp():
                outcomes, decides = {self._outcome(source, each) for each in test.values}, isinstance(test.op, ast.Or)
                return decides if decides in outcomes else None if None in outcomes else not decides
            case ast.Compare(
                ops=[ast.Eq() | ast.Is() | ast.NotEq() | ast.IsNot() as op], comparators=[ast.Constant() as other]
            ):
                if self._is_setting(source, test.left):
                    return (self._settings[name_of(test.left)] == other.value) == isinstance(op, ast.Eq | ast.Is)
        return bool(self._settings[name_of(test)]) if self._is_setting(source, test) else None

    def _is_setting(self, source: Source, node: ast.expr) -> bool:
        return isinstance(node, Mention) and name_of(node) in self._settings and not source.is_local(node)


def _overwrites(use: Use) -> bool:
    """With a new value, a new seed, or `buffer[:] = ...`."""
    parent = use.source.parent(use.node)
    if use.write and use.write.how == "stores" and isinstance(parent, ast.Subscript):
        return ast.unparse(parent.slice) in (":", "...")
    return bool(use.write and use.write.how in ("replaces", "seeds"))


def _tests_for_unset(test: ast.expr) -> bool:
    match test:
        case ast.Compare(left=ast.Name() | ast.Attribute() | ast.Call(func=ast.Name(id="getattr")), ops=[ast.Is()]):
            return True
        case ast.UnaryOp(op=ast.Not(), operand=ast.Name() | ast.Attribute() | ast.Call(func=ast.Name(id="hasattr"))):
            return True
    return False
