"""Finds what ends a training loop. A short run with shortened epochs never gets that far."""

import ast
from collections.abc import Iterator
from contextlib import suppress

from lit_stallwatch._source.variant import Variant
from lit_stallwatch._words import nearby

_Limit = tuple[str, tuple[object, ...]]  # its kind and its numbers, as names may change harmlessly


def new_limit(form: Variant, original: Variant) -> str | None:
    """The place of a count of epochs, a `break` or an `islice` that only `form` has."""
    had = original.edited if original.name else {path: original.text(path) for path in form.edited}
    known = {limit for text in had.values() for limit, _ in _limits_in(text)}
    for path, text in form.edited.items():
        for limit, line in _limits_in(text):
            if limit not in known:
                return f"{nearby(path)}:{line}"
    return None


def _limits_in(text: str) -> Iterator[tuple[_Limit, int]]:
    with suppress(SyntaxError):  # Python will say so, if the file is used
        for loop in ast.walk(ast.parse(text)):
            if isinstance(loop, ast.For | ast.While) and any(_calls(loop, "backward")):
                yield from _limits_of(loop)


def _limits_of(loop: ast.For | ast.While) -> Iterator[tuple[_Limit, int]]:
    header = loop.iter if isinstance(loop, ast.For) else loop.test
    counts = (each for each in _calls(header, "range") if all(isinstance(one, ast.Constant) for one in each.args))
    for call in (*counts, *_calls(header, "islice")):
        yield ("count", _constants(call)), call.lineno
    for test in (each for each in loop.body if isinstance(each, ast.If)):
        if any(isinstance(each, ast.Break | ast.Return) for each in test.body):
            yield ("exit", _constants(test.test)), test.lineno


def _calls(node: ast.AST, name: str) -> Iterator[ast.Call]:
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    return (each for each in calls if ast.unparse(each.func).rpartition(".")[2] == name)


def _constants(node: ast.AST) -> tuple[object, ...]:
    return tuple(each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
