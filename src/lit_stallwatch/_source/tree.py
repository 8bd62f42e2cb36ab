"""One of the user's files as a syntax tree, with the questions that edits ask of it."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from lit_stallwatch._garbage import collector_paused
from lit_stallwatch._model.edit import Edit, Position


class _LibCstOnFirstUse:
    """LibCST is slow to import, and neither a training process nor most analyses need it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # other code asks every object that it meets for such names
            raise AttributeError(name)
        vars(self)[name] = value = getattr(import_module("libcst"), name)
        return value


if TYPE_CHECKING:
    import libcst as cst
    import libcst.metadata  # noqa: F401
else:
    cst = _LibCstOnFirstUse()

Node = TypeVar("Node", bound="cst.CSTNode", covariant=True)
Constant = bool | int | str


class Tree:
    def __init__(self, text: str) -> None:
        self.lines = text.split("\n")
        self._wrapper = cst.MetadataWrapper(cst.parse_module(text), unsafe_skip_copy=True)
        # The wrapper's `resolve` would also copy the whole tree, in a visit with no visitor.
        self._ranges: Mapping[cst.CSTNode, Any] = cst.metadata.PositionProvider()._gen(self._wrapper)
        self._by_kind: dict[type, list[Any]] = {}
        self._parents = _parents_in(self._wrapper.module)
        self._scopes: dict[cst.CSTNode, cst.metadata.Scope | None] = {}
        self._mentions: dict[cst.CSTNode, list[cst.BaseExpression]] = {}
        self._has_scopes: set[cst.CSTNode] = set()  # of the statements at the top level

    def start(self, node: cst.CSTNode) -> Position:
        """Returns where the node starts. Like `end`, it leaves out any parentheses around the node."""
        return self._ranges[node].start.line, self._ranges[node].start.column

    def end(self, node: cst.CSTNode) -> Position:
        return self._ranges[node].end.line, self._ranges[node].end.column

    def code(self, node: cst.CSTNode) -> str:
        """Returns the node's source text, including any parentheses around it."""
        return self._wrapper.module.code_for_node(node)

    def operand(self, node: cst.BaseExpression) -> str:
        """Returns the node's source text, in parentheses if it needs them before a dot or beside an operator."""
        is_atom = isinstance(node, cst.Name | cst.Attribute | cst.Call | cst.Subscript | cst.Integer | cst.Float)
        return self.code(node) if node.lpar or is_atom else f"({self.code(node)})"

    def indentation(self, node: cst.CSTNode) -> str:
        line = self.lines[self.start(node)[0] - 1]
        return line[: len(line) - len(line.lstrip())]

    def one_level(self, statement: cst.CSTNode) -> str:
        """Of indentation, as the file has it there."""
        outer = self.parent(self.enclosing(statement, cst.IndentedBlock))
        return self.indentation(statement).removeprefix(self.indentation(outer)) if outer else "    "

    def spans(self, node: cst.CSTNode, line: int) -> bool:
        return self.start(node)[0] <= line <= self.end(node)[0]

    def line_after(self, statement: cst.CSTNode, code: str) -> Edit:
        end = self.end(statement)[0], len(self.lines[self.end(statement)[0] - 1])
        return Edit(end, end, f"\n{self.indentation(statement)}{code}")

    def line_before(self, statement: cst.CSTNode, code: str) -> Edit:
        start = self.start(statement)[0], 0
        return Edit(start, start, f"{self.indentation(statement)}{code}\n")

    def replace(self, node: cst.CSTNode, text: str) -> Edit:
        return Edit(self.start(node), self.end(node), text)

    def set_keyword(self, call: cst.Call, keyword: str, value: str) -> Edit | None:
        """Returns the edit that sets a keyword argument, or None if that is unsafe, as beside `*args` or `**kwargs`."""
        if given := argument(call, keyword):
            return self.replace(given, value)
        if not call.args:
            line, column = self.end(call)
            return Edit((line, column - 1), (line, column - 1), f"{keyword}={value}")
        if any(each.star for each in call.args):
            return None
        last = call.args[-1]
        if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
            return None
        line, column = self.start(last)
        before, end = self.lines[line - 1][:column], self.end(last.value.rpar[-1] if last.value.rpar else last.value)
        if isinstance(last.comma, cst.Comma) and before.isspace() and end[0] < self.end(call)[0]:
            # With one argument to a line, add a line, and leave any comment where it is.
            end = end[0], len(self.lines[end[0] - 1])
            if self.start(last.comma)[0] == end[0]:
                return Edit(end, end, f"\n{before}{keyword}={value},")
            return None
        return Edit(end, end, f", {keyword}={value}")

    def parent(self, node: cst.CSTNode | None) -> cst.CSTNode | None:
        return self._parents.get(node) if node else None

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """Yields the nodes that contain this one, the nearest first."""
        while parent := self.parent(node):
            yield (node := parent)

    def enclosing(self, node: cst.CSTNode, *kinds: type[Node]) -> Node | None:
        return next((each for each in self.ancestors(node) if isinstance(each, kinds)), None)

    def within(self, node: cst.CSTNode, outer: cst.CSTNode) -> bool:
        return node is outer or outer in self.ancestors(node)

    def find(self, kind: type[Node], inside: cst.CSTNode | None = None) -> list[Node]:
        """Returns all the nodes of a kind in source order, from the whole file or only from `inside`."""
        if kind not in self._by_kind:
            kinds = {each for each in set(map(type, self._ranges)) if issubclass(each, kind)}
            self._by_kind[kind] = sorted((node for node in self._ranges if type(node) in kinds), key=self.start)
        if not inside:
            return list(self._by_kind[kind])
        parts = _parents_in(inside)
        return [node for node in self._by_kind[kind] if node in parts or node is inside]

    def calls_to(self, name: str) -> list[cst.Call]:
        """Returns the calls to any function or method with this name."""
        return [call for call in self.find(cst.Call) if called(call) == name]

    def calls_at(self, line: int) -> list[cst.Call]:
        return [call for call in self.find(cst.Call) if self.spans(call, line)]

    def call_on(self, node: cst.CSTNode | None) -> cst.Call | None:
        """Returns the call `node.method(...)`, if the node is the object of one."""
        attribute = self.parent(node)
        call = self.parent(attribute) if isinstance(attribute, cst.Attribute) else None
        return call if isinstance(call, cst.Call) and call.func is attribute else None

    def call_with(self, node: cst.CSTNode | None) -> cst.Call | None:
        """Returns the call that has the node as an argument, if there is one."""
        given = self.parent(node)
        return self.enclosing(given, cst.Call) if isinstance(given, cst.Arg) and not given.star else None

    def mentions(self, variable: cst.BaseExpression) -> list[cst.BaseExpression]:
        """Returns every place that names the same variable, or for an attribute, that attribute on any object."""
        if variable not in self._mentions:
            found = self._mentions[variable] = self._find_mentions(variable)
            self._mentions |= dict.fromkeys(found, found)
        return list(self._mentions[variable])

    def _find_mentions(self, variable: cst.BaseExpression) -> list[cst.BaseExpression]:
        if isinstance(variable, cst.Attribute):
            return [each for each in self.find(cst.Attribute) if each.attr.value == variable.attr.value]
        if not isinstance(variable, cst.Name) or (bindings := self._local_bindings(variable)) is None:
            return []
        alike = [each for each in self._names[variable.value] if self.names_a_variable(each)]
        if bindings:
            alike = [each for each in alike if self._top_statement(each) is self._top_statement(variable)]
        return [each for each in alike if self._local_bindings(each) == bindings]

    def assigned_value(self, target: cst.CSTNode) -> cst.BaseExpression | None:
        """Returns the value that is assigned to this target, if it is one. For `a, b = pair` that is the whole pair."""
        parent = self.parent(target)
        if isinstance(parent, cst.AssignTarget):
            return cst.ensure_type(self.parent(parent), cst.Assign).value
        if isinstance(parent, cst.AnnAssign | cst.NamedExpr) and parent.target is target:
            return parent.value
        if isinstance(parent, cst.Element) and isinstance(targets := self.parent(parent), cst.Tuple | cst.List):
            values = self.assigned_value(targets)
            if isinstance(values, cst.Tuple | cst.List) and len(values.elements) == len(targets.elements):
                return values.elements[targets.elements.index(parent)].value
            return values
        return None

    def is_bound_unseen(self, name: cst.CSTNode) -> bool:
        """Whether the name is bound here to a value that is not shown: as a parameter, in a `for`, or after `as`."""
        while isinstance(parent := self.parent(name), cst.Element | cst.StarredElement | cst.Tuple | cst.List):
            name = parent
        if isinstance(parent, cst.For | cst.CompFor):
            return parent.target is name
        return isinstance(parent, cst.Param | cst.AsName) and parent.name is name

    def has_name(self, *names: str) -> bool:
        """Whether any of these names appears anywhere in the file, as a variable or an attribute."""
        return any(self._names[name] for name in names)

    def words_in(self, node: cst.CSTNode | None) -> set[str]:
        """Its names and its strings. Where one of them would be a danger, a branch or a call around it is no safety."""
        names = {each.value for each in self.find(cst.Name, node)}
        return names | {str(each.evaluated_value) for each in self.find(cst.SimpleString, node)} if node else set()

    def values_of(self, variable: cst.BaseExpression) -> list[cst.BaseExpression]:
        """Returns all the values that the file assigns to a variable."""
        return [value for each in self.mentions(variable) if (value := self.assigned_value(each))]

    def imports_torch(self) -> bool:
        aliases = [
            alias for each in self.find(cst.Import) if not self.enclosing(each, cst.FunctionDef) for alias in each.names
        ]
        return any(alias.evaluated_name.partition(".")[0] == "torch" and not alias.asname for alias in aliases)

    def last_import_with_torch(self) -> cst.SimpleStatementLine | None:
        """The last of the imports that follow `import torch` at the top level, with nothing else between them."""
        last = None
        for line in (each for each in self._wrapper.module.body if isinstance(each, cst.SimpleStatementLine)):
            if last and not isinstance(line.body[0], cst.Import | cst.ImportFrom):
                break
            if last or self.code(line.body[0]) == "import torch":
                last = line
        return last

    def names_a_variable(self, name: cst.Name) -> bool:
        """False for the name of an attribute or a keyword."""
        parent = self.parent(name)
        is_attribute = isinstance(parent, cst.Attribute) and parent.attr is name
        is_keyword = isinstance(parent, cst.Arg) and parent.keyword is name
        return not (is_attribute or is_keyword or isinstance(parent, cst.NameItem))

    @cached_property
    def _names(self) -> dict[str, list[cst.Name]]:
        names = defaultdict(list)
        for name in self.find(cst.Name):
            names[name.value].append(name)
        return names

    def _top_statement(self, node: cst.CSTNode) -> Any:
        return [node, *self.ancestors(node)][-2]

    def _local_bindings(self, name: cst.Name) -> set[cst.metadata.BaseAssignment] | None:
        """Empty for a global or a builtin. Scopes are slow to find, so each statement at the top level has its own."""
        if name not in self._parents:
            return None
        if (statement := self._top_statement(name)) not in self._has_scopes:
            alone = cst.MetadataWrapper(cst.Module([statement]), unsafe_skip_copy=True)
            with collector_paused():
                self._scopes.update(alone.resolve(cst.metadata.ScopeProvider))
            self._has_scopes.add(statement)
        if not (scope := self._scopes.get(name)):
            return None
        outermost = cst.metadata.GlobalScope, cst.metadata.BuiltinScope
        return {each for each in scope[name.value] if not isinstance(each.scope, outermost)}


def _parents_in(root: cst.CSTNode) -> dict[cst.CSTNode, cst.CSTNode]:
    """LibCST's own provider copies each node that it visits, and takes ten times as long."""
    parents, unvisited, node_type = {}, [root], cst.CSTNode
    while unvisited:
        node = unvisited.pop()
        for field in node.__dataclass_fields__:
            value = getattr(node, field)
            for child in value if isinstance(value, (list, tuple)) else (value,):
                if node_type in type(child).__mro__:  # `isinstance` is slow for an abstract class
                    parents[child] = node
                    unvisited.append(child)
    return parents


@lru_cache(maxsize=32)  # a limit on memory: trees are large, and a job's syncs are usually in a few files
def parse(text: str) -> Tree | None:
    try:
        with collector_paused():
            return Tree(text)
    except (cst.ParserSyntaxError, cst.CSTValidationError, RecursionError):
        return None


def called(node: cst.CSTNode | None) -> str:
    """Returns the last name of the function that is called, such as `to` for `x.to(y)`, or "" if it isn't a call."""
    return last_name(node.func) if isinstance(node, cst.Call) else ""


def last_name(node: cst.CSTNode | None) -> str:
    """Returns `b` for both `a.b` and `b`, and an empty string for any other node."""
    return node.attr.value if isinstance(node, cst.Attribute) else node.value if isinstance(node, cst.Name) else ""


def receiver(node: cst.CSTNode | None) -> cst.BaseExpression | None:
    """Returns the `x` of `x.method()`, or None if the node isn't a method call."""
    return node.func.value if isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) else None


def positional(call: cst.Call) -> list[cst.BaseExpression]:
    return [each.value for each in call.args if not each.keyword and not each.star]


def argument(call: cst.Call, keyword: str, index: int | None = None) -> cst.BaseExpression | None:
    """Returns the argument of a call that is given by `keyword`, or else at position `index`."""
    by_position = positional(call)[index : index + 1] if index is not None else []
    return next((each.value for each in call.args if last_name(each.keyword) == keyword), next(iter(by_position), None))


def unpacked_in(call: cst.Call) -> cst.BaseExpression | None:
    """The `options` of `**options`, if the call unpacks no other keywords."""
    unpacked = [each.value for each in call.args if each.star == "**"]
    return unpacked[0] if len(unpacked) == 1 else None


def inherits(heir: cst.ClassDef, base: cst.ClassDef) -> bool:
    return any(last_name(each.value) == base.name.value for each in heir.bases)


def is_container(node: cst.CSTNode | None) -> bool:
    """Whether it is a tuple, a list or a dictionary that is written out, or an element of one."""
    return isinstance(node, cst.Element | cst.StarredElement | cst.DictElement | cst.Tuple | cst.List | cst.Dict)


def is_literal(node: cst.CSTNode) -> bool:
    return last_name(node) in ("True", "False", "None") or string_in(node) is not None or number_in(node) is not None


def code_of(value: Constant) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else str(value)


def number_in(node: cst.CSTNode | None) -> float | None:
    """Returns the value of a literal number, or None for any other node."""
    if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus):
        return None if (value := number_in(node.expression)) is None else -value
    return node.evaluated_value if isinstance(node, cst.Integer | cst.Float) else None


def string_in(node: cst.CSTNode | None) -> str | None:
    return str(node.evaluated_value) if isinstance(node, cst.SimpleString) else None
