"""Searches the user's imported source for a call that was made before anything was watching."""

import ast
import sys
from collections.abc import Iterator

from lit_stallwatch._model.samples import Line
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.source_lines import source_lines
from lit_stallwatch._record.warning_filters import ignoring_warnings

_MAX_FILES = 500  # a limit on the user's modules that are searched, so that it takes milliseconds


def find_calls(name: str, sites: CallSites) -> Iterator[tuple[Line, list[str]]]:
    """Each call of a function or method of that name, with the names of the calls in the same list or statement."""
    for module, file, tree in _files_with(f"{name}(", sites):
        for parent in ast.walk(tree):
            calls = [node for node in ast.iter_child_nodes(parent) if isinstance(node, ast.Call)]
            names = [getattr(call.func, "attr", None) or getattr(call.func, "id", "") for call in calls]
            for call in (call for call, called in zip(calls, names, strict=True) if called == name):
                yield sites.complete(Line(file, call.lineno, "", module)), names


def users_files(sites: CallSites) -> dict[str, str]:
    """The names of the user's imported modules, by file."""
    # Read from each module's own dictionary, as a lazy module imports something for any attribute that it lacks.
    modules = [
        (name, vars(each).get("__file__")) for name, each in list(sys.modules.items()) if type(each) is type(sys)
    ]
    files = [(file, name) for name, file in modules if isinstance(file, str) and sites.is_users(name, file)]
    return dict(files[:_MAX_FILES])


def _files_with(text: str, sites: CallSites) -> Iterator[tuple[str, str, ast.Module]]:
    for file, module in users_files(sites).items():
        if text not in (source := "".join(source_lines(file))):
            continue
        try:
            with ignoring_warnings():  # the job has had any warning about its own source already
                tree = ast.parse(source)
        except (SyntaxError, ValueError):  # it has been edited since it was imported
            continue
        yield module, file, tree
