"""Searches the user's imported source for a call that was made before anything was watching."""

import ast
import sys
from collections.abc import Iterator

from msgspec.structs import replace

from lit_stallwatch._model.samples import Line, Samples, Transform
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.datasets.syntax import name_of, source_of, text_of

_MAX_SEARCHED_FILES = 500


def find_calls(name: str, sites: CallSites) -> Iterator[tuple[Line, list[str]]]:
    """Each call of a function or method of that name, with the names of the calls in the same list or statement."""
    for file, module in users_files(sites).items():
        if f"{name}(" in text_of(file) and (source := source_of(file, module)):
            for call in source.calls_of(name):
                beside = ast.iter_child_nodes(source.parent(call) or call)
                names = [name_of(each.func) for each in beside if isinstance(each, ast.Call)]
                yield sites.complete(Line(file, call.lineno, "", module)), names


def users_files(sites: CallSites) -> dict[str, str]:
    """The names of the user's imported modules, by file."""
    # Read from each module's own dictionary, as a lazy module imports something for any attribute that it lacks.
    modules = [
        (name, vars(each).get("__file__")) for name, each in list(sys.modules.items()) if type(each) is type(sys)
    ]
    files = [(file, name) for name, file in modules if isinstance(file, str) and sites.is_users(name, file)]
    return dict(files[:_MAX_SEARCHED_FILES])


def completed(samples: Samples, sites: CallSites, known: dict[Transform, Line | None]) -> Samples:
    """Adds whose each line is, its text, and where transforms are built. `known` keeps those for the next call."""
    transforms = {stack.transform for stack in samples.stacks if stack.transform}
    known.update({each: _built_at(each, sites) for each in transforms if each not in known})
    built_at = {each.name: line for each in transforms if (line := known[each])}
    return replace(samples, lines=list(map(sites.complete, samples.lines)), built_at=built_at)


def _built_at(transform: Transform, sites: CallSites) -> Line | None:
    """The one call of that name in the user's code whose neighbours best match the pipeline. A tie gives None."""
    scored = [
        (sum(1 if name in transform.pipeline else -1 for name in neighbours), line)
        for line, neighbours in find_calls(transform.name, sites)
    ]
    best = [line for score, line in scored if score == max(score for score, _ in scored)]
    return best[0] if len(best) == 1 else None
