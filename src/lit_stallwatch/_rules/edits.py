"""The user's line with a fix applied. Where that can't be done safely there is none, and a pattern is shown instead."""

import ast
import re
from collections.abc import Callable, Iterator

# Given a line and the expression in it that syncs, if that is known.
Edit = Callable[[str, str | None], str | None]


def parse(source: str | None) -> ast.stmt | None:
    try:
        return ast.parse(source or "").body[0]
    except (SyntaxError, ValueError, IndexError):
        return None


def substitution(pattern: str, replacement: str) -> Edit:
    def edit(line: str, _: str | None) -> str | None:
        line = re.sub(r"\s+#[^\"']*$", "", line)
        edited = re.sub(pattern, replacement, line)
        return edited if edited != line and parse(edited) else None

    return edit


def keep_tensor(line: str, expression: str | None) -> str | None:
    """`x.item()` or `float(x)` to `x.detach()`, only where the value is just stored or summed."""
    statement = parse(line)
    value = statement.value if isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr) else None
    if isinstance(statement, ast.Expr):
        value = value.args[0] if isinstance(value, ast.Call) and called(value) == "append" and value.args else None
    reads = [(node, tensor) for node in _operands(value) if (tensor := _read_by(node))]
    reads = [read for read in reads if expression in (None, ast.get_source_segment(line, read[0]))]
    if len(reads) != 1 or not statement:
        return None
    (node, tensor), source = reads[0], line.encode()
    kept = ast.get_source_segment(line, tensor) or ""
    kept = kept if isinstance(tensor, ast.Name | ast.Attribute | ast.Call | ast.Subscript) else f"({kept})"
    before, after = source[: node.col_offset], source[node.end_col_offset : statement.end_col_offset]
    return f"{before.decode()}{kept.removesuffix('.detach()')}.detach(){after.decode()}"


def called(node: ast.AST | None) -> str | None:
    """The last name of the function that a call calls."""
    function = node.func if isinstance(node, ast.Call) else None
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", None)


def _operands(node: ast.expr | None) -> Iterator[ast.expr]:
    if isinstance(node, ast.BinOp):
        yield from (*_operands(node.left), *_operands(node.right))
    elif isinstance(node, ast.IfExp):
        yield from (*_operands(node.body), *_operands(node.orelse))
    elif node:
        yield node


def _read_by(node: ast.expr) -> ast.expr | None:
    if not isinstance(node, ast.Call):
        return None
    if isinstance(node.func, ast.Attribute):
        return node.func.value if node.func.attr == "item" else None
    return node.args[0] if called(node) == "float" and len(node.args) == 1 else None
