"""What the rest of the user's code does with a dataset's variables, even in an epoch that no short run reaches.

Writes are matched by name, so another object's attribute of the same name can rule out a setting.
"""

import ast
import re
import sys
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property

from lit_stallwatch._model.samples import Line
from lit_stallwatch._record.datasets import syntax
from lit_stallwatch._record.datasets.contents import Kind
from lit_stallwatch._record.datasets.fetch_code import FetchCode
from lit_stallwatch._record.datasets.reach import Reach, Variable
from lit_stallwatch._record.datasets.syntax import Function, Loop, Source, Write, name_of, spans

_CLASS = re.compile(r"class (\w+)")
_SETS_UP = ("__init__", "__post_init__", "__new__", "__setstate__", "__getstate__", "setup", "prepare_data")
_TRAINS = ("fit", "train")
_RUNS_IN_A_STEP = re.compile(r"training_step|on_(train_batch|before|after|step|substep)_\w+")
_BEGINS_OR_ENDS = re.compile(r"on_(fit|train)_(start|begin|end)|teardown")


class When(IntEnum):
    """How often a line may still run, once a loader has begun."""

    NEVER = 0
    BETWEEN_EPOCHS = 1
    IN_STEPS = 2


class LoopCode:
    """`stack` has the user's lines that were running at a fetch, and `files` the names of their modules, by file."""

    def __init__(self, reach: Reach, fetching: FetchCode, stack: list[Line], files: dict[str, str]) -> None:
        self._reach, self._fetching, self._stack = reach, fetching, stack
        self._files = {each.file: each.module for each in stack} | files
        self._sources: dict[str, Source | None] = {}
        self._when_called: dict[Function, When] = {}
        self._budget = syntax.Budget()

    @property
    def is_complete(self) -> bool:
        """Whether all the files that might matter have been read."""
        return not self._budget.has_run_out

    def change_of(self, variable: Variable) -> tuple[When, Line] | None:
        """The write to it that may run most often."""
        names = [variable.name, *self._aliases(variable)]
        found = [
            (self._when(source, write.node), source.line(write.node))
            for name in names
            for source in self._sources_with(name, as_variable=True)
            for write in source.writes(name)
            if self._may_change(source, write, variable)
        ]
        return max((each for each in found if each[0]), key=lambda each: each[0], default=None)

    def library_setters(self) -> Iterator[tuple[When, Line, str]]:
        """Calls such as `table.set_transform(...)`, whose writes are in no file of the user's."""
        for name in sorted(each for each in self._reach.library_methods if each.startswith("set_")):
            for source in self._sources_with(name):
                for node in source.mentions[name]:
                    if self._is_on_an_owner(source, node) and (when := self._when(source, node)):
                        yield when, source.line(node), name

    def reads(self, variable: Variable) -> bool:
        is_read = any(
            not (syntax.is_stored(node) or source.write_at(node) or self._fetching.contains(source, node))
            and self._refers_to(source, node, getattr(node, "value", None), variable)
            and self._when(source, node)
            for source in self._sources_with(variable.name, as_variable=True)
            for node in source.mentions[variable.name]
        )
        return is_read or not self.is_complete

    def made_at(self, variable: Variable) -> Line | None:
        lines = (
            source.line(write.node)
            for source in self._sources_with(variable.name, as_variable=True)
            for write in source.writes(variable.name)
            if write.how == "replaces" and not self._fetching.contains(source, write.node)
            if self._refers_to(source, write.node, write.receiver, variable)
        )
        return next(lines, None)

    def _may_change(self, source: Source, write: Write, variable: Variable) -> bool:
        if self._fetching.contains(source, write.node) or (write.key and write.key not in self._reach.names):
            return False
        if write.how != "replaces" and Kind.SHARED in variable.contents.kinds:
            return False  # workers see that
        if write.name != variable.name:  # only a change of the object itself reaches it under another name
            return write.how != "replaces"
        return self._refers_to(source, write.node, write.receiver, variable) or (
            write.how != "replaces" and write.name in self._aliases(variable)
        )

    def _refers_to(self, source: Source, node: ast.expr, receiver: ast.expr | None, variable: Variable) -> bool:
        if receiver:
            return variable.scope != "closure" and self._may_be_an_owner(source, receiver)
        if variable.scope == "attribute":  # in its class's body, or as a global of a module that fetching reads from
            is_in_module = id(sys.modules.get(source.module)) in self._reach.owner_ids
            is_in_class = isinstance(source.parent(source.parent(node)), ast.ClassDef)
            return (is_in_module or is_in_class) and not source.is_local(node)
        lines = [code.co_firstlineno for code in self._reach.functions if code.co_filename == source.file]
        if not source.is_local(node):
            return bool(lines)
        function = source.function_around(node)  # only one that fetching's code is nested in shares its variables
        return variable.scope == "closure" and any(function and spans(function, line) for line in lines)

    def _is_on_an_owner(self, source: Source, node: ast.expr) -> bool:
        return isinstance(node, ast.Attribute) and self._may_be_an_owner(source, node.value)

    def _may_be_an_owner(self, source: Source, receiver: ast.expr) -> bool:
        if syntax.is_self(receiver):
            return source.class_around(receiver) in self._reach.classes
        if not isinstance(receiver, ast.Name):
            return name_of(receiver) not in ("grad", "weight", "bias", "sampler")
        for block, _ in source.blocks_around(receiver):
            if isinstance(block, ast.For) and receiver.id in syntax.names_under(block.target):
                return not (block is self._batch_loop or "param" in ast.unparse(block.iter))
        namespace = getattr(sys.modules.get(source.module), "__dict__", {})
        if source.is_local(receiver) or receiver.id not in namespace:
            return "sampler" not in receiver.id
        return id(namespace[receiver.id]) in self._reach.owner_ids

    def _aliases(self, variable: Variable) -> set[str]:
        """Under which the loop may hold the same list or array."""
        if not (ids := variable.contents.container_ids):
            return set()
        found = set()
        for source in self._running_sources:
            namespace = getattr(sys.modules.get(source.module), "__dict__", {})
            found |= {name for name, value in list(namespace.items()) if id(value) in ids}
            for node in source.mentions.get(variable.name, ()):
                if isinstance(statement := source.parent(node), ast.Assign) and isinstance(node, ast.Attribute):
                    found |= {name_of(each) for each in (statement.value, *statement.targets) if each is not node}
        for name in self._reach.classes:
            for source in self._sources_with(name):
                calls = (source.parent(node) for node in source.mentions[name])
                for call in (each for each in calls if isinstance(each, ast.Call)):
                    found |= set(map(name_of, self._given_for(variable, name, call)))
        return found - {""}

    def _given_for(self, variable: Variable, owner: str, call: ast.Call) -> Iterator[ast.expr]:
        """The argument that the owner's `__init__` keeps in that attribute."""
        for source in self._sources_with(owner):
            for write in source.writes(variable.name):
                function, value = source.function_around(write.node), source.assigned_value(write.node)
                if function and source.class_around(function) == owner and value:
                    parameters = [each.arg for each in function.args.args[1:]]
                    given = dict(zip(parameters, call.args, strict=False))
                    given |= {each.arg or "": each.value for each in call.keywords}
                    yield from filter(None, [given.get(name_of(value))])

    def _when(self, source: Source, node: ast.expr) -> When:
        function = source.function_around(node)
        loops = [block for block, _ in source.blocks_around(node) if isinstance(block, Loop)]
        if self._batch_loop in loops:
            return When.IN_STEPS
        for running in (each for each in self._stack if each.file == source.file):
            if function is _function_at(source, running.number):
                is_repeated = any(spans(each, running.number) for each in loops)
                if is_repeated or node.lineno > running.number:
                    return When.BETWEEN_EPOCHS
        return self._when_is_called(source, function) if function else When.NEVER

    def _when_is_called(self, source: Source, function: Function) -> When:
        if function not in self._when_called:
            self._when_called[function] = When.NEVER  # for a function that calls itself
            self._when_called[function] = max(self._calls_of(source, function), default=When.NEVER)
        return self._when_called[function]

    def _calls_of(self, source: Source, function: Function) -> Iterator[When]:
        if isinstance(function, ast.Lambda):
            yield When.BETWEEN_EPOCHS
            return
        if function.name in _SETS_UP or _BEGINS_OR_ENDS.fullmatch(function.name):
            return
        is_method = isinstance(source.parent(function), ast.ClassDef)
        is_owners_method = is_method and source.class_around(function) in self._reach.classes
        is_running = any(each.file == source.file and each.function == function.name for each in self._stack)
        mentions = [
            (other, node)
            for other in self._sources_with(function.name)
            for node in other.mentions[function.name]
            if isinstance(node, ast.Attribute) == is_method or (not is_method and other is not source)
        ]
        for other, node in mentions:
            parent = other.parent(node)
            if not other.call_of(node):  # it is handed to something that calls it
                yield When.NEVER if is_running or name_of(parent) or _is_for_workers(parent) else When.BETWEEN_EPOCHS
            elif not is_owners_method or self._is_on_an_owner(other, node):  # `sampler.set_epoch` is another's
                yield self._when(other, node)
        if is_owners_method and not function.name.startswith("on_"):
            if function.name == "set_epoch" and "accelerate" in sys.modules:  # its loaders call that
                yield When.BETWEEN_EPOCHS
        elif _RUNS_IN_A_STEP.fullmatch(function.name):
            yield When.IN_STEPS
        elif not (mentions or is_running) and (is_method or function.decorator_list):  # a framework's hook
            is_loader = function.name.endswith("_dataloader")
            yield When.NEVER if is_loader and not any(self._sources_with("reload_dataloaders")) else When.BETWEEN_EPOCHS

    @cached_property
    def _batch_loop(self) -> ast.AST | None:
        """None under a Trainer, whose loop isn't the user's."""
        for line in self._stack:
            source = self._source(line.file)
            if not source or any(each.lineno == line.number for name in _TRAINS for each in source.calls_of(name)):
                return None
            nodes = ast.walk(_function_at(source, line.number) or source.tree)
            if loops := [each for each in nodes if isinstance(each, Loop) and spans(each, line.number)]:
                return max(loops, key=lambda each: each.lineno)
        return None

    @cached_property
    def _running_sources(self) -> list[Source]:
        return list(filter(None, map(self._source, dict.fromkeys(each.file for each in self._stack))))

    def _sources_with(self, name: str, *, as_variable: bool = False) -> Iterator[Source]:
        """Far from the dataset's code and the loop's, a variable of the dataset's is another object's attribute."""
        anywhere, as_attribute = (
            re.compile(rf"{start}{re.escape(name)}\b") for start in (r"\b", r"((?<!self)\.|setattr.*)")
        )
        for file, text in self._texts.items():
            pattern = as_attribute if as_variable and file not in self._near_files else anywhere
            if name in text and self._budget.allows_more() and pattern.search(text) and (source := self._source(file)):
                yield source

    @cached_property
    def _near_files(self) -> set[str]:
        classes = self._reach.classes
        files = {file for file, text in self._texts.items() if not classes.isdisjoint(_CLASS.findall(text))}
        return files | {code.co_filename for code in self._reach.functions} | {each.file for each in self._stack}

    @cached_property
    def _texts(self) -> dict[str, str]:
        return {file: syntax.text_of(file) for file in self._files if self._budget.allows_more()}

    def _source(self, file: str) -> Source | None:
        if file not in self._sources:
            self._sources[file] = syntax.source_of(file, self._files[file])
        return self._sources[file]


def _function_at(source: Source, line: int) -> Function | None:
    around = [each for each in source.functions if each.lineno < line <= (each.end_lineno or 0)]
    return max(around, key=lambda each: each.lineno, default=None)


def _is_for_workers(given_to: ast.AST | None) -> bool:
    return isinstance(given_to, ast.keyword) and given_to.arg == "worker_init_fn"
