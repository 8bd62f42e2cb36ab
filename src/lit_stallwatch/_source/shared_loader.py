"""Changes a setting of the training's loader alone, where the line that makes it makes other loaders too.

Those may have datasets that the setting would spoil, and may run only after training, which no trial reaches.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.script_layout import Caller
from lit_stallwatch._source import values
from lit_stallwatch._source.keywords import given_for, keyword_edits
from lit_stallwatch._source.sources import Sources
from lit_stallwatch._source.tree import Tree, argument, called, code_of, cst, is_literal, last_name, unpacked_in

Edits = list[tuple[str, Edit]]
_REPEATS_ONE_LOADER = ("range", "trange", "count", "split")  # a loop over these is of epochs or folds
_START_RANKS = ("spawn", "start_processes", "notebook_launcher")  # another way to start the same training
_NAMES_OF_TRAINING = ("train", "training")
_MAX_ASSIGNMENTS_FOLLOWED = 3


class CannotTellApart(Exception):
    """No edit would reach the training's loader and leave the others as they are."""


class Link(NamedTuple):
    """One of the calls that led to the loader."""

    path: str
    tree: Tree
    call: cst.Call
    callers: list[Caller]  # its function's frame, after those of any comprehensions in it

    @property
    def function(self) -> cst.FunctionDef | None:
        return self.tree.enclosing(self.call, cst.FunctionDef)


class CallChain:
    """`first` is the DataLoader's own call. `made_beside` is as in `Layout`."""

    def __init__(self, first: Link, sources: Sources, made_beside: list[bool]) -> None:
        self._sources, self._links = sources, [first]
        while True:
            link = self._links[-1]
            own = [each for each in link.callers if _is_in_function_of(link, each)]
            outer = link.callers[len(own) :]
            self._links[-1] = link._replace(callers=own)
            if not (link.function and outer and (tree := sources.tree_of(outer[0].place[0]))):
                break
            path, line = outer[0].place
            calls = [each for each in tree.calls_at(line) if called(each) == _called_as(link)]
            if len(calls) > 1:
                in_order = compress(sorted(calls, key=tree.end), made_beside) if len(made_beside) == len(calls) else ()
                calls = given_the_dataset(calls, outer[0]) or list(in_order)
            if len(calls) != 1:
                break
            self._links.append(Link(path, tree, calls[0], outer))

    def is_shared(self, level: int = 0) -> bool:
        return any(_loops_over_loaders(each) or self._has_other_callers(each) for each in self._links[level:])

    def may_get_another_dataset_later(self) -> bool:
        """As where the loader is made in each epoch, and a late epoch begins a second phase."""
        is_repeated = bool(self._sources.first_use("reload_dataloaders_every_n_epochs"))
        for link in reversed(self._links):
            loops = [each for each in link.tree.ancestors(link.call) if isinstance(each, cst.For | cst.While)]
            repeated = link.function if is_repeated and link.function else next(reversed(loops), None)
            is_repeated |= bool(loops)
            names = {name for each in link.callers for name in each.dataset_names}
            given = [each.value for each in link.call.args if last_name(each.value) in names]
            given += filter(None, [argument(link.call, "dataset", 0) if link is self._links[0] else None])
            if repeated and any(_has_alternatives(link.tree, each, repeated) for each in given):
                return True
        return False

    def set_keyword(self, keyword: str, new: str, old: str, position: int | None = None) -> Edits:
        """`old` is the value that the keyword has where it isn't given."""
        try:
            return self._pass_down(keyword, new, old, 0, position)
        except CannotTellApart:
            link = self._links[0]
            given, test = given_for(link.call, keyword, position), _test_in_the_call(link)
            return _written(link, keyword, given, f"{new} if {test} else {_value_now(link, keyword, given, old)}")

    def _pass_down(self, keyword: str, new: str, old: str, level: int, position: int | None = None) -> Edits:
        link = self._links[level]
        given = given_for(link.call, keyword, position)
        if not _loops_over_loaders(link) and self._is_shared_outside(level) and link.function:
            if parameter := values.parameter_for(link.tree, link.function, link.call, given):
                default = link.tree.code(parameter.default) if parameter.default else old
                place = _position_of(link.function, parameter)
                return self._pass_down(parameter.name.value, new, default, self._outer(level), place)
            if not given and (rest := link.function.params.star_kwarg):
                if last_name(unpacked_in(link.call)) == rest.name.value:
                    return self._pass_down(keyword, new, old, self._outer(level))
        code, edits = self._own_value(keyword, new, _value_now(link, keyword, given, old), level)
        return [*_written(link, keyword, given, code), *edits]

    def _own_value(self, name: str, new: str, old: str, level: int = 0) -> tuple[str, Edits]:
        """An expression that is `new` for the training's loader and `old` for the others, with its edits."""
        tests, edits = _tests_for_the_trainings_turn(self._links[level]), Edits()
        if self._is_shared_outside(level):
            default = old if is_literal(cst.parse_expression(old)) else "None"
            new, edits = self._add_parameter(name, new, default, level)
            tests += [] if default == old else [f"{new} is not None"]
        return f"{new} if {' and '.join(tests)} else {old}" if tests else new, edits

    def test_for_training(self, name: str) -> tuple[str, Edits]:
        """A condition that holds for the training's loader alone, with its edits. It may be a parameter, `name`."""
        tests, edits = _tests_for_the_trainings_turn(self._links[0]), Edits()
        if self._is_shared_outside(0):
            name, edits = self._add_parameter(name, "True", "False", 0)
            tests.append(name)
        return " and ".join(tests), edits

    def _add_parameter(self, name: str, given: str, default: str, level: int) -> tuple[str, Edits]:
        """Only the call that leads to the training's loader passes it. Returns the name that it gets."""
        link = self._links[level]
        if not (function := link.function) or link.tree.enclosing(link.call, cst.Lambda):
            raise CannotTellApart
        taken = values.variables_in(link.tree, function)
        name = next((each for each in (name, f"training_{name}") if each not in taken), "")
        if not (name and (added := _with_parameter(link.tree, function, f"{name}={default}"))):
            raise CannotTellApart
        return name, [(link.path, added), *self._pass_down(name, given, default, self._outer(level))]

    def _outer(self, level: int) -> int:
        if level + 1 == len(self._links):  # a library calls it
            raise CannotTellApart
        return level + 1

    def _is_shared_outside(self, level: int) -> bool:
        return self._has_other_callers(self._links[level]) or self.is_shared(level + 1)

    def _has_other_callers(self, link: Link) -> bool:
        """That may give its function another dataset."""
        if link.tree.enclosing(link.call, cst.Lambda):
            return True
        function, name = link.function, _called_as(link)
        parameters = {each.name.value for each in link.tree.find(cst.Param, function.params)} if function else set()
        if not (function and parameters) or name == "train_dataloader":
            return False
        uses = list(self._sources.callers.uses_of(link.tree, function, on_any_object=True))
        uses = [use for use in uses if called(use.tree.call_with(use.node)) not in _START_RANKS]
        if len(uses) > 1 or any(called(use.tree.call_with(use.node)) in ("map", "partial") for use in uses):
            return True
        # A module's helper that is handed its dataset may also serve a script that this run never imports.
        first, outer = self._links[0], self._links[1:2]
        is_handed = last_name(argument(first.call, "dataset", 0)) in parameters
        return link.call is first.call and is_handed and any(each.path != link.path for each in outer)


def _value_now(link: Link, keyword: str, given: cst.BaseExpression | None, default: str) -> str:
    if given:
        return link.tree.operand(given)
    options = unpacked_in(link.call)
    return f'{link.tree.operand(options)}.get("{keyword}", {default})' if options else default


def _written(link: Link, keyword: str, given: cst.BaseExpression | None, code: str) -> Edits:
    edits = [link.tree.replace(given, code)] if given else keyword_edits(link.tree, link.call, keyword, code)
    if not edits:
        raise CannotTellApart
    return [(link.path, edit) for edit in edits]


def _test_in_the_call(link: Link) -> str:
    """One that holds for the training's loader alone, where no caller can be edited to say so."""
    tree, dataset = link.tree, argument(link.call, "dataset", 0)
    parameters = tree.find(cst.Param, link.function.params) if link.function and not _loops_over_loaders(link) else []
    texts = {name: text for each in link.callers for name, text in each.texts.items()}
    for name in (each.name.value for each in parameters):
        if texts.get(name) in _NAMES_OF_TRAINING:
            return f"{name} == {code_of(texts[name])}"
        if name.removeprefix("is_") in _NAMES_OF_TRAINING and name not in texts:
            return f"{name} is True"
    holders = {name for each in link.callers for name in each.dataset_names}
    for held in (each for each in tree.find(cst.Name) if each.value in holders and tree.assigned_value(each)):
        is_fixed = len(tree.values_of(held)) == 1 and not tree.enclosing(held, cst.FunctionDef, cst.For, cst.While)
        if is_fixed and isinstance(dataset, cst.Name) and dataset.value != held.value:
            return f"{dataset.value} is {held.value}"
    raise CannotTellApart


def _has_alternatives(
    tree: Tree, node: cst.CSTNode, repeated: cst.CSTNode, hops: int = _MAX_ASSIGNMENTS_FOLLOWED
) -> bool:
    """Whether the code that is `repeated` may choose another value for the expression each time."""
    is_counted = isinstance(repeated, cst.For) and called(repeated.iter) in _REPEATS_ONE_LOADER
    counters = values.variables_in(tree, repeated.target) if isinstance(repeated, cst.For) and is_counted else set()
    if isinstance(node, cst.IfExp) or (isinstance(node, cst.Subscript) and counters & values.variables_in(tree, node)):
        return True
    assigned = tree.values_of(node) if isinstance(node, cst.Name | cst.Attribute) else []
    inside = [each for each in assigned if tree.within(each, repeated)]
    return bool(inside and hops) and (len(assigned) > 1 or _has_alternatives(tree, inside[0], repeated, hops - 1))


def _is_in_function_of(link: Link, caller: Caller) -> bool:
    path, line = caller.place
    statement = link.tree.enclosing(link.call, cst.SimpleStatementLine) or link.call
    return path == link.path and link.tree.spans(statement, line)


def _called_as(link: Link) -> str:
    name = link.function.name.value if link.function else ""
    owner = link.tree.enclosing(link.call, cst.ClassDef)
    return owner.name.value if owner and name == "__init__" else name


def given_the_dataset(calls: list[cst.Call], caller: Caller) -> list[cst.Call]:
    """Of several on one line, as in `train, test = load(train_set), load(test_set)`."""
    return [call for call in calls if any(last_name(each.value) in caller.dataset_names for each in call.args)]


def _loops_over_loaders(link: Link) -> list[cst.For | cst.CompFor]:
    tree, found = link.tree, []
    for loop, body in _loops_around(link):
        iterated = {called(each) for each in tree.find(cst.Call, loop.iter)}
        varying = values.variables_in(tree, loop.target)
        varying |= {name.value for name in tree.find(cst.Name, body) if tree.assigned_value(name)}
        if varying & values.variables_in(tree, link.call) and iterated.isdisjoint(_REPEATS_ONE_LOADER):
            found.append(loop)
    return found


def _loops_around(link: Link) -> Iterator[tuple[cst.For | cst.CompFor, cst.CSTNode]]:
    for outer in link.tree.ancestors(link.call):
        if isinstance(outer, cst.FunctionDef):
            return
        if isinstance(outer, cst.For) and link.tree.within(link.call, outer.body):
            yield outer, outer.body
        loop = outer.for_in if isinstance(outer, cst.BaseComp) and hasattr(outer, "for_in") else None
        while loop:
            yield loop, outer
            loop = loop.inner_for_in


def _position_of(function: cst.FunctionDef, parameter: cst.Param) -> int | None:
    """Its place among a call's positional arguments."""
    by_position = [*function.params.posonly_params, *function.params.params]
    by_position = [each for each in by_position if each.name.value not in ("self", "cls")]
    return by_position.index(parameter) if parameter in by_position else None


def _with_parameter(tree: Tree, function: cst.FunctionDef, code: str) -> Edit | None:
    """Adds one that has a default, after all that a caller may give by position."""
    parameters = function.params
    earlier = [*parameters.params, parameters.star_arg, *parameters.kwonly_params]
    if not (last := next((each for each in reversed(earlier) if isinstance(each, cst.Param)), None)):
        return None
    part = last.default or (last.annotation.annotation if last.annotation else last.name)
    end = tree.end(part.rpar[-1] if part.rpar else part)
    return Edit(end, end, f", {code}")


def _tests_for_the_trainings_turn(link: Link) -> list[str]:
    return [_is_the_trainings_turn(link, loop) for loop in _loops_over_loaders(link)]


def _is_the_trainings_turn(link: Link, loop: cst.For | cst.CompFor) -> str:
    """A test that is true in the pass of the loop that made the training's loader."""
    targets = sorted(values.variables_in(link.tree, loop.target))
    texts = {name: text for each in reversed(link.callers) for name, text in each.texts.items()}
    for name in (each for each in targets if each in texts):
        return f"{name} == {code_of(texts[name])}"
    holders = {name for each in link.callers for name in each.dataset_names}
    listed = sorted(holders & values.variables_in(link.tree, loop.iter) - set(targets))
    for name in (each for each in targets if each in holders and listed):
        return f"{name} is {listed[0]}"
    raise CannotTellApart
