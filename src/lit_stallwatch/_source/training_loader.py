"""Finds the call that makes the training's DataLoader, and sets a keyword for that loader alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import compress

from lit_stallwatch._model.script_layout import ANY_KEYWORD, Caller
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.keywords import given_for, keyword_edits
from lit_stallwatch._source.project import Project, options_of
from lit_stallwatch._source.shared_loader import CallChain, CannotTellApart, Link, given_the_dataset
from lit_stallwatch._source.sources import Code
from lit_stallwatch._source.tree import Tree, argument, called, cst, is_literal, last_name, positional, unpacked_in
from lit_stallwatch._source.values import key_of
from lit_stallwatch._source.way import Way, is_like, way_to

_WORKERS = "num_workers"
_OTHER_NAMES = {_WORKERS: ("workers", "n_workers")}  # that scripts and wrappers often give a keyword
_MAX_POSITIONAL = 3  # DataLoader's dataset, batch_size and shuffle. With more, a keyword might be given twice


class TrainingLoader:
    """`call` and `chain` are None where the source doesn't show it. The call may be of a subclass or a wrapper."""

    def __init__(self, project: Project) -> None:
        self.project, self._layout = project, project.layout
        found = next(_calls_of(project), None)
        self.call = found[0] if found else None
        callers = found[1] if found else []
        self._caller = callers[0] if callers else Caller(("", 0))
        link = self.call and Link(self.call.path, self.call.tree, self.call.node, callers)
        self.chain = CallChain(link, project.sources, self._layout.made_beside) if link else None

    def set_keyword(self, keyword: str, value: bool | int, default: str, code: str = "") -> Change | None:
        """`default` is what a DataLoader takes without it. `code` is what the call gets, if not the plain value.

        Raises `CannotTellApart` if other loaders would get it too.
        """
        if not (self.call and self.chain):
            return self._by_name_alone(keyword, value)
        if self.chain.may_get_another_dataset_later():
            raise CannotTellApart
        if not (name := self._name_taken(keyword)):
            return None
        if self.chain.is_shared():
            return Change(self.chain.set_keyword(name, str(value), default, position=self._position(name)))
        return self._followed(self.call, keyword, value, code) or self._in_call(self.call, keyword, code or str(value))

    def workers_code(self, new_count: int | None) -> str | None:
        """For its number of workers, once any `new_count` is written. None where that is a literal, or unknown."""
        if not (call := self.call):
            return None
        given, options = self._given(call, _WORKERS), options_of(call.node)
        is_written_over = bool(given) or _WORKERS in self._layout.given_keywords or not unpacked_in(call.node)
        if new_count and is_written_over and not self._followed(call, _WORKERS, new_count):
            return None
        if given:
            return None if is_literal(given) else call.tree.operand(given)
        otherwise = 0 if is_written_over else new_count or 0
        return f'{call.tree.operand(options)}.get("{_WORKERS}", {otherwise})' if options else None

    def _followed(self, call: Code[cst.Call], keyword: str, value: bool | int, code: str = "") -> Change | None:
        """The change where the value is set, if that changes nothing else."""
        given, is_in_use = self._given(call, keyword), keyword in self._layout.given_keywords
        if not self.project.follows_values or (given and is_literal(given)) or (code and not given):
            return None
        if not given and (in_config := self.project.set_in_options(call, keyword, value)):
            return in_config
        if not (given or (is_in_use and unpacked_in(call.node))):
            return None
        way = way_to(call, given or keyword, self.project.sources)
        if way.is_computed or self._reaches_other_code(call, way, keyword):
            return None
        return self.project.origins.set_value(way, value, self._layout.loader_settings.get(keyword))

    def _in_call(self, call: Code[cst.Call], keyword: str, code: str) -> Change | None:
        tree, given, is_in_use = call.tree, self._given(call, keyword), keyword in self._layout.given_keywords
        name = self._name_taken(keyword) or keyword
        edits = (
            [tree.replace(given, code)] if given else keyword_edits(tree, call.node, name, code, overrides=is_in_use)
        )
        earlier = given or (options_of(call.node) if is_in_use else None)
        is_cut_off = earlier and not is_literal(earlier) and tree.code(earlier) != code
        note = f"this loader no longer takes {keyword} from {tree.code(earlier)}" if earlier and is_cut_off else None
        return Change([(call.path, edit) for edit in edits], note=note) if edits else None

    def _by_name_alone(self, keyword: str, value: bool | int) -> Change | None:
        """For a loader that an installed package makes. Its other loaders may get the value too."""
        way = Way({keyword, *_OTHER_NAMES.get(keyword, ())})
        change = self.project.origins.set_value(way, value, self._layout.loader_settings.get(keyword))
        calls = self.project.sources.find(cst.Call, "DataLoader")
        if change and (self._layout.other_loaders or any(called(each.node).endswith("DataLoader") for each in calls)):
            raise CannotTellApart
        return change

    def _reaches_other_code(self, call: Code[cst.Call], way: Way, keyword: str) -> bool:
        """A loader of the very same data doesn't count, nor a read of a key of that name in another section."""
        others = self.project.sources.find(cst.Call, "Loader", called(call.node))
        others = (each for each in others if each.node is not call.node and is_like(call.node, each.node))
        loaders = {each: self._has_same_data(call, each) for each in others}
        if keyword in way.names and any(options_of(each.node) for each, is_same in loaders.items() if not is_same):
            return True
        sections = {each.keys[-1] for each in self.project.origins.sections if way.names & each.scalars.keys()}

        def is_harmless(read: Code[cst.BaseExpression]) -> bool:
            owner = key_of(read.node.value) if isinstance(read.node, cst.Attribute | cst.Subscript) else None
            is_in_same = any(read.tree.within(read.node, each.node) for each, is_same in loaders.items() if is_same)
            return is_in_same or owner in sections - way.words

        return not all(map(is_harmless, way.other_reads))

    def _has_same_data(self, call: Code[cst.Call], other: Code[cst.Call]) -> bool:
        """As another part of one `random_split` has. Its variable must never be given anything else."""
        tree, dataset = other.tree, argument(other.node, "dataset", 0)
        if not (dataset and other.path == call.path and tree.code(dataset) in self._caller.same_data_names):
            return False
        scope = cst.ClassDef if isinstance(dataset, cst.Attribute) else cst.FunctionDef
        assigned = [each for each in tree.values_of(dataset) if last_name(each) != "None"]
        is_in_scope = tree.enclosing(other.node, scope) is tree.enclosing(call.node, scope)
        return is_in_scope and len(assigned) == 1 and not any(map(tree.is_bound_unseen, tree.mentions(dataset)))

    def _name_taken(self, keyword: str) -> str | None:
        takes = self._caller.callee_takes
        if named := [each for each in (keyword, *_OTHER_NAMES.get(keyword, ())) if each in takes]:
            return named[0]
        is_plain = self.call and len(positional(self.call.node)) <= _MAX_POSITIONAL
        return keyword if ANY_KEYWORD in takes and is_plain else None

    def _position(self, name: str) -> int | None:
        return self._caller.callee_takes.index(name) if name in self._caller.callee_takes else None

    def _given(self, call: Code[cst.Call], keyword: str) -> cst.BaseExpression | None:
        name = self._name_taken(keyword) or keyword
        return given_for(call.node, name, self._position(name))


def _calls_of(project: Project) -> Iterator[tuple[Code[cst.Call], list[Caller]]]:
    """Each that may have made it, with its callers. A line that only has a library make it again is passed over."""
    layout = project.layout
    for number, (path, line) in enumerate(layout.loaders):
        callers = next((each for each in layout.loader_callers if each[0].place == (path, line)), [])
        caller, tree = callers[0] if callers else Caller((path, line)), project.sources.tree_of(path)
        if not tree or {ANY_KEYWORD, _WORKERS, *_OTHER_NAMES[_WORKERS]}.isdisjoint(caller.callee_takes):
            continue
        calls = _likeliest(tree, tree.calls_at(line), caller)
        if len(calls) > 1 and not number and len(layout.made_beside) == len(calls):
            calls = list(compress(sorted(calls, key=tree.end), layout.made_beside))
        if len(calls) > 1:
            return
        yield from ((Code(path, tree, call), callers) for call in calls)


def _likeliest(tree: Tree, calls: list[cst.Call], caller: Caller) -> list[cst.Call]:
    """Of the calls at the line that made the loader."""
    tests: list[Callable[[cst.Call], bool]] = [
        lambda call: called(call).endswith("DataLoader"),
        lambda call: called(call) == caller.callee,
        lambda call: "loader" in called(call).lower(),
        lambda call: call in given_the_dataset(calls, caller) and called(call) != "len",
        lambda call: not any(tree.within(call, other) for other in calls if other is not call),
    ]
    return next((found for test in tests if (found := list(filter(test, calls)))), calls)
