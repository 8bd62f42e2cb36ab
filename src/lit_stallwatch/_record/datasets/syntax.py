"""The user's source as Python's own syntax tree, which is quick enough to make inside the job."""

import ast
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Literal

from lit_stallwatch._model.samples import Line
from lit_stallwatch._record.source_lines import source_lines
from lit_stallwatch._record.warning_filters import ignoring_warnings

Loop = ast.For | ast.While
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Mention = ast.Name | ast.Attribute
_BUDGET_S = 0.5  # enough for some tens of thousands of lines. A single script takes a few milliseconds
_STORES = ("setdefault", "add", "update", "move_to_end", "put")
_TAKES = ("pop", "popleft", "popitem", "setdefault")  # these change their object even where the result is used
_CHANGES = ("append", "appendleft", "extend", "insert", "remove", "discard", "clear", "sort", "reverse", "fill")
_VIEWS = ("loc", "iloc", "at", "iat", "data", "flat", "values", "value")  # writing through one changes its object

How = Literal["replaces", "stores", "changes", "seeds"]  # `stores` puts an item in it, as a cache does


@dataclass(frozen=True, slots=True)
class Write:
    node: ast.expr  # the variable, or the text that names it for `setattr`
    name: str
    how: How
    receiver: ast.expr | None  # the `x` of `x.name`
    key: str | None = None  # the `"key"` of `name["key"] = ...`


class Source:
    def __init__(self, file: str, module: str, tree: ast.Module) -> None:
        self.file, self.module, self.tree = file, module, tree
        self._parents: dict[ast.AST, ast.AST] = {}
        self.mentions: dict[str, list[Mention]] = defaultdict(list)  # by name, in the order of their lines
        self.functions: list[Function] = []
        self._locals: dict[Function, set[str]] = {}
        for node in ast.walk(tree):
            self._parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, Mention):
                self.mentions[name_of(node)].append(node)
            elif isinstance(node, Function):
                self.functions.append(node)
        for nodes in self.mentions.values():
            nodes.sort(key=lambda node: (node.lineno, node.col_offset))

    def line(self, node: ast.expr | ast.stmt) -> Line:
        function = self.function_around(node)
        return Line(self.file, node.lineno, getattr(function, "name", ""), self.module)

    def parent(self, node: ast.AST | None) -> ast.AST | None:
        return self._parents.get(node) if node else None

    def call_of(self, node: ast.AST | None) -> ast.Call | None:
        """The call in which it is what is called."""
        return call if isinstance(call := self.parent(node), ast.Call) and call.func is node else None

    def calls_of(self, name: str) -> list[ast.Call]:
        return list(filter(None, map(self.call_of, self.mentions.get(name, ()))))

    def is_statement(self, node: ast.AST) -> bool:
        return isinstance(self.parent(node), ast.Expr)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while parent := self._parents.get(node):
            yield (node := parent)

    def function_around(self, node: ast.AST) -> Function | None:
        return next((each for each in self.ancestors(node) if isinstance(each, Function)), None)

    def class_around(self, node: ast.AST) -> str:
        return next((each.name for each in self.ancestors(node) if isinstance(each, ast.ClassDef)), "")

    def blocks_around(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Each node that contains it inside its function, with that one's child on the way there."""
        while (parent := self._parents.get(node)) and not isinstance(parent, Function):
            yield parent, node
            node = parent

    def functions_of(self, code: CodeType) -> list[Function]:
        """A decorated function's code begins at its first decorator."""
        return [
            each
            for each in self.functions
            if getattr(each, "name", "<lambda>") == code.co_name
            and min(node.lineno for node in (each, *getattr(each, "decorator_list", ()))) == code.co_firstlineno
        ]

    def writes(self, name: str) -> Iterator[Write]:
        yield from filter(None, map(self.write_at, self.mentions.get(name, ())))
        for call in self.calls_of("setattr"):
            if len(call.args) == 3 and text_in(call.args[1]) == name:
                yield Write(call.args[1], name, "replaces", call.args[0])

    def write_at(self, node: Mention) -> Write | None:
        outer: ast.expr = node
        key = text_in(parent.slice) if isinstance(parent := self.parent(node), ast.Subscript) else None
        while isinstance(parent := self.parent(outer), ast.Subscript | ast.Attribute) and parent.value is outer:
            if isinstance(parent, ast.Attribute) and parent.attr not in _VIEWS:
                break
            outer = parent
        how = self._how_written(node, outer)
        return Write(node, name_of(node), how, getattr(node, "value", None), key) if how else None

    def _how_written(self, node: Mention, outer: ast.expr) -> How | None:
        """`outer` is the variable with all its subscripts."""
        parent, context = self.parent(outer), getattr(outer, "ctx", None)
        if isinstance(context, ast.Store | ast.Del):
            if isinstance(parent, ast.AugAssign) or isinstance(context, ast.Del):
                return "changes"
            return "replaces" if outer is node else "stores"
        if isinstance(parent, ast.Call) and name_of(parent.func) == "shuffle" and outer in parent.args:
            return "changes"
        if not (isinstance(parent, ast.Attribute) and (call := self.call_of(parent))):
            return None
        method, is_statement = parent.attr, self.is_statement(call)
        if method in ("seed", "manual_seed", "set_state", "setstate"):
            return "seeds"
        is_in_place = method.endswith("_") and not method.endswith("__")
        if method in _TAKES or is_in_place or (is_statement and method in _STORES + _CHANGES):
            return "stores" if method in _STORES else "changes"
        return None

    def assigned_value(self, target: ast.AST) -> ast.expr | None:
        parent = self.parent(target)
        if isinstance(parent, ast.Tuple) and isinstance(values := self.assigned_value(parent), ast.Tuple):
            return next((value for each, value in zip(parent.elts, values.elts, strict=False) if each is target), None)
        return parent.value if isinstance(parent, ast.Assign | ast.AnnAssign) and parent.value is not target else None

    def is_local(self, node: ast.AST) -> bool:
        """Whether it is a plain name that its function binds, and so is no global and no closure's."""
        if not (isinstance(node, ast.Name) and (function := self.function_around(node))):
            return False
        if function not in self._locals:
            nodes = list(ast.walk(function))
            declared = {name for each in nodes if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names}
            stores = [each for each in nodes if isinstance(each, ast.Name) and is_stored(each)]
            bound = {each.id for each in stores if self.function_around(each) is function}
            self._locals[function] = (bound | set(_required_parameters(function))) - declared
        return node.id in self._locals[function]


class Budget:
    """Of processor time, for reading a code base of any size inside the job."""

    def __init__(self) -> None:
        self._ends_s = time.thread_time() + _BUDGET_S
        self.has_run_out = False  # so something was left unread

    def allows_more(self) -> bool:
        self.has_run_out = time.thread_time() > self._ends_s
        return not self.has_run_out


def source_of(file: str, module: str) -> Source | None:
    return _parsed(file, module, text_of(file))


def text_of(file: str) -> str:
    return "".join(source_lines(file))


@lru_cache(maxsize=16)
def _parsed(file: str, module: str, text: str) -> Source | None:
    try:
        with ignoring_warnings():  # the job has had any warning about its own source already
            return Source(file, module, ast.parse(text)) if text else None
    except (SyntaxError, ValueError, RecursionError):  # it has been edited since it was imported
        return None


def name_of(node: ast.AST | None) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def names_under(node: ast.AST) -> set[str]:
    return {name_of(each) for each in ast.walk(node)} - {""}


def text_in(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def is_self(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def is_stored(node: Mention) -> bool:
    return not isinstance(node.ctx, ast.Load)


def _required_parameters(function: Function) -> list[str]:
    """A parameter with a default may keep state there."""
    positional = [*function.args.posonlyargs, *function.args.args]
    return [each.arg for each in positional[: len(positional) - len(function.args.defaults)]]
