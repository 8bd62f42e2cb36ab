"""All that fetching a batch can read: the user's functions that it may call, and the variables that those name."""

import dis
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, Generic, Literal, NamedTuple

import torch
from torch.utils.data import Dataset

from lit_stallwatch._record.datasets.contents import (
    Contents,
    Summariser,
    attributes_of,
    closure_of,
    is_setting,
    package_of,
)

# The methods that Python or a loader calls, though no code names them.
ENTRIES = frozenset(("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "__getattr__", "forward"))
NO_SETTING = object()
_MAX_VALUES_PER_LOOK = 5_000  # that many take some tens of milliseconds. Most looks see under a hundred
_PLAIN_BASES = (object, Generic, Dataset, torch.nn.Module)

Scope = Literal["attribute", "global", "closure"]
IsUsers = Callable[[str, str], bool]  # is given a module's name and its file


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    scope: Scope
    contents: Contents
    setting: object  # its value if that is a number, a short text or None, and otherwise `NO_SETTING`
    of_library: bool = False  # it belongs to a library's transform or tokenizer, which may change it as it likes
    knows_workers: bool = False  # it belongs to a library's object that allows for workers


@dataclass(slots=True)
class Reach:
    """One look. It keeps none of the user's objects alive."""

    variables: dict[tuple[int, str], Variable] = field(default_factory=dict)  # by its owner's id and its name
    functions: dict[CodeType, str] = field(default_factory=dict)  # the user's, with their modules' names
    names: set[str] = field(default_factory=set)  # the attributes, globals and texts in their code
    classes: set[str] = field(default_factory=set)  # of the owners, with their bases
    library_methods: set[str] = field(default_factory=set)
    owner_ids: set[int] = field(default_factory=set)
    knows_workers: bool = False  # a library's dataset in it does


class _Names(NamedTuple):
    attributes: frozenset[str]  # with the texts, which may be keys or be given to `getattr`
    globals: frozenset[str]


def look(roots: dict[str, Any], is_users: IsUsers, entries: Iterable[str] = ENTRIES) -> Reach:
    return _Walk(is_users, entries).run(roots)


class _Walk:
    def __init__(self, is_users: IsUsers, entries: Iterable[str]) -> None:
        self._is_users, self._reach = is_users, Reach()
        self._read = set(entries)  # the attributes that the code so far may read
        self._summariser = Summariser(self._adopt, self._read)
        self._unread: list[tuple[int, dict[str, Any]]] = []  # the attributes of each owner that no code has named yet
        self._queue: deque[tuple[Any, ...]] = deque()  # arguments for `_add`
        self._class_ids: set[int] = set()
        self._parts_of_models: set[int] = set()
        self._users_modules: dict[str, bool] = {}

    def run(self, roots: dict[str, Any]) -> Reach:
        self._queue.extend((0, name, value, "attribute") for name, value in roots.items())
        while self._queue and self._summariser.values_seen < _MAX_VALUES_PER_LOOK:
            self._add(*self._queue.popleft())
            if not self._queue:
                self._queue_what_is_named()
        self._reach.names |= self._read
        return self._reach

    def _add(self, owner: int, name: str, value: Any, scope: Scope, *flags: bool) -> None:
        if (owner, name) not in self._reach.variables:
            contents, setting = self._summariser.sum_up(value), value if is_setting(value) else NO_SETTING
            self._reach.variables[owner, name] = Variable(name, scope, contents, setting, *flags)

    def _queue_what_is_named(self) -> None:
        count = -1
        while not self._queue and count != len(self._read):
            count = len(self._read)
            for owner, attributes in self._unread:
                for name in sorted((attributes.keys() & self._read) - {"__init__", "__dict__", "__class__"}):
                    value = attributes.pop(name)
                    if type(value) is FunctionType and not (self._is_users_function(value) or _is_decorated(value)):
                        self._read |= names_in(value.__code__).attributes  # a method that a library's base gives
                    else:
                        self._queue.append((owner, name, value, "attribute"))

    def _adopt(self, value: Any) -> bool:
        kind = type(value)
        if id(value) in self._reach.owner_ids:
            return True
        if kind is FunctionType:
            add: Any = self._add_function if self._is_users_function(value) else None
        elif kind is ModuleType:
            add = self._add_module if self._is_users_module(vars(value).get("__name__")) else None
        elif issubclass(kind, type):
            add = self._add_class if self._is_users_module(value.__module__) else None
        elif kind in (Namespace, SimpleNamespace) or self._is_users_module(kind.__module__):
            add = self._add_object
        else:
            add = self._add_library_object if _is_dataset_or_transform(kind) else None
        if add:
            self._reach.owner_ids.add(id(value))
            add(value)
        return bool(add)

    def _add_function(self, function: FunctionType) -> None:
        code, names, namespace = function.__code__, names_in(function.__code__), function.__globals__
        self._reach.functions[code] = str(namespace.get("__name__"))
        self._reach.names |= names.globals
        self._read |= names.attributes
        defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()))  # noqa: B905
        kept = closure_of(function) | dict(defaults) | (function.__kwdefaults__ or {})
        self._queue.extend((id(function), name, value, "closure") for name, value in kept.items())
        read = [name for name in sorted(names.globals) if name in namespace]
        self._queue.extend((id(namespace), name, namespace[name], "global") for name in read)

    def _add_module(self, module: ModuleType) -> None:
        self._unread.append((id(module), dict(vars(module))))

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in _PLAIN_BASES and id(base) not in self._class_ids:
                self._class_ids.add(id(base))
                self._reach.classes.add(base.__name__)
                self._reach.owner_ids.add(id(base))
                self._unread.append((id(base), dict(vars(base))))

    def _add_object(self, owner: Any) -> None:
        self._add_class(type(owner))
        self._unread.append((id(owner), attributes_of(owner)))

    def _add_library_object(self, owner: Any) -> None:
        """Its code isn't followed, so all its attributes count as read."""
        kind: Any = type(owner)
        methods, knows_workers = _methods_of(kind)
        self._reach.library_methods |= methods
        self._reach.knows_workers |= knows_workers and "__iter__" in methods
        attributes = attributes_of(owner)
        if torch.nn.Module in kind.__mro__ and self._is_part_of_a_model(owner):
            attributes.pop("training", None)  # a collator holds a model for its tokenizer or its config
        of_library = Dataset not in kind.__mro__ and "__wrapped__" not in attributes  # a decorator's cache counts
        self._queue.extend((id(owner), *each, "attribute", of_library, knows_workers) for each in attributes.items())

    def _is_part_of_a_model(self, module: torch.nn.Module) -> bool:
        """Unlike a transform, a model has weights that are trained."""
        if id(module) not in self._parts_of_models and any(each.requires_grad for each in module.parameters()):
            self._parts_of_models.update(map(id, module.modules()))
        return id(module) in self._parts_of_models

    def _is_users_function(self, function: FunctionType) -> bool:
        return self._is_users_module(function.__globals__.get("__name__"), function.__code__.co_filename)

    def _is_users_module(self, name: object, file: str | None = None) -> bool:
        if type(name) is not str:
            return False
        if file:
            return self._is_users(name, file)
        if name not in self._users_modules:
            self._users_modules[name] = name == "__main__" or (bool(at := _file_of(name)) and self._is_users(name, at))
        return self._users_modules[name]


def _file_of(module: str) -> str:
    found = sys.modules.get(module)
    return str(vars(found).get("__file__") or "") if type(found) is ModuleType else ""


@lru_cache(maxsize=512)
def names_in(code: CodeType) -> _Names:
    """With those of the functions and comprehensions inside it."""
    attributes, in_globals = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith("_GLOBAL"):
            in_globals.add(instruction.argval)
        elif instruction.opcode in dis.hasname:
            attributes.add(instruction.argval)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            attributes |= names_in(constant).attributes
            in_globals |= names_in(constant).globals
        elif type(constant) is str:
            attributes.add(constant)
    return _Names(frozenset(attributes), frozenset(in_globals))


def _is_decorated(function: FunctionType) -> bool:
    return "__wrapped__" in vars(function)


def _is_dataset_or_transform(kind: type) -> bool:
    is_callable = any(type(vars(base).get("__call__")) is FunctionType for base in kind.__mro__)
    return is_callable or Dataset in kind.__mro__ or package_of(kind) == "datasets"


@lru_cache(maxsize=512)
def _methods_of(kind: type) -> tuple[frozenset[str], bool]:
    """Their names, and whether any asks which worker it is in."""
    members = [(name, each) for base in kind.__mro__ if base not in _PLAIN_BASES for name, each in vars(base).items()]
    methods = [(name, each.__code__) for name, each in members if type(each) is FunctionType]
    return frozenset(name for name, _ in methods), any("get_worker_info" in code.co_names for _, code in methods)
