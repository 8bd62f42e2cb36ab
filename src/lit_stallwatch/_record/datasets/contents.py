"""Sums up one value, so that a later summary shows whether it has changed. No code of the value's own is run."""

import functools
import gc
import io
import itertools
import mmap
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from types import BuiltinMethodType, FunctionType, GeneratorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from lit_stallwatch._torch import loader_internals

# So that a huge dataset takes no longer than a small one.
_MAX_CONTAINER_ITEMS, _MAX_VARIABLE_VALUES, _MAX_DEPTH, _MAX_ARRAY_NUMBERS = 32, 400, 5, 1024
_MAX_SETTING_CHARACTERS = 200
_MEMO: Any = type(functools.cache(print))
_SCALARS = (type(None), bool, int, float)
_CONTAINERS = (list, tuple, deque, set, frozenset)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, torch.Generator)
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
_ITERATORS: tuple[type, ...] = (GeneratorType, itertools.count, itertools.cycle, type(iter([])), type(iter(range(0))))
# C libraries keep these files' positions where we can't see them.
_OPAQUE_FILES = {
    "h5py": ("File", "Group", "Dataset"),
    "tables": ("File", "Leaf"),
    "netCDF4": ("Dataset", "Variable"),
    "sqlite3": ("Connection", "Cursor"),
    "cv2": ("VideoCapture",),
    "decord": ("VideoReader",),
    "soundfile": ("SoundFile",),
    "rasterio": ("DatasetReader",),
    "socket": ("socket",),
}
_DISK_CACHES = ("joblib", "diskcache", "shelve")
_NO_STATE = ("logging", "tqdm", "pathlib", "threading", "lit_stallwatch", "lightning", "pytorch_lightning")


class Kind(Enum):
    GENERATOR = auto()  # of random numbers, and not a global one: torch seeds those for each worker
    FILE = auto()  # open for reading, at a position that forked processes share
    MAPPED = auto()  # a file that is mapped into memory, which has no such position
    ITERATOR = auto()
    MEMO = auto()  # functools' cache
    DISK_CACHE = auto()
    ON_DEVICE = auto()
    SHARED = auto()  # memory that is shared between processes
    DATA = auto()  # an array, a text or a library's object
    OWNER = auto()  # an object or a function that has variables of its own


@dataclass(slots=True)
class Contents:
    """It keeps no reference to the value."""

    kinds: set[Kind] = field(default_factory=set)
    checksum: int = 0
    items: int = 0  # in its containers
    data_bytes: int = 0  # as far as they were looked at
    container_ids: set[int] = field(default_factory=set)  # with those of its arrays


class Summariser:
    """`adopt` is offered each object, and says whether it has variables of its own, which are then summed up apart.

    `keys` are the texts in the code that reads the value. Where a dictionary has some of them, only those count.
    """

    def __init__(self, adopt: Callable[[Any], bool], keys: Container[str]) -> None:
        self._adopt, self._keys = adopt, keys
        self.values_seen = 0

    def sum_up(self, value: Any) -> Contents:
        contents, seen = Contents(), set[int]()
        queue = deque([(value, 0, False)])
        while queue and len(seen) < _MAX_VARIABLE_VALUES:
            value, depth, is_private = queue.popleft()
            if is_setting(value):
                contents.checksum = contents.checksum if is_private else hash((contents.checksum, repr(value)))
            elif id(value) not in seen:
                seen.add(id(value))
                # What a library's object changes inside itself is its own business, but not its files or generators.
                found = Contents() if is_private else contents
                found.checksum = hash((found.checksum, id(value)))
                inner, are_private = self._look_at(value, found)
                contents.kinds |= found.kinds & {Kind.GENERATOR, Kind.FILE, Kind.SHARED}
                if depth < _MAX_DEPTH:
                    queue.extend((each, depth + 1, is_private or are_private) for each in inner)
        self.values_seen += len(seen) + 1
        return contents

    def _look_at(self, value: Any, found: Contents) -> tuple[list[Any], bool]:
        """Returns the values inside it, and whether those are a library's own."""
        kind = type(value)
        if known := _kind_of(value):
            found.kinds.add(known)
            return [], False
        if kind is _MEMO:
            found.kinds.add(Kind.MEMO)
            self._adopt(value.__wrapped__)
            found.items += (size := value.cache_info().currsize)
            return _results_in(value) if size <= _MAX_CONTAINER_ITEMS else [], False
        if kind in (np.ndarray, torch.Tensor, torch.nn.Parameter, bytearray):
            _add_numbers(value, found)
            return [], False
        if inner := _wrapped_by(value):
            return inner, False
        if is_owner := self._adopt(value):
            found.kinds.add(Kind.OWNER)
        if base := next((each for each in (dict, *_CONTAINERS) if issubclass(kind, each)), None):
            found.container_ids.add(id(value))
            return self._items_of(value, base, found), False
        if is_owner or package_of(kind) in _NO_STATE or issubclass(kind, (type, ModuleType, *_GENERATORS, *_FILES)):
            return [], False
        if kind is FunctionType:  # a library's decorator, which may keep a cache
            return [vars(value).get("__wrapped__"), *closure_of(value).values()], False
        found.kinds.add(Kind.DATA)
        found.data_bytes += len(value) if kind in (str, bytes) else 0
        return list(attributes_of(value).values())[:_MAX_CONTAINER_ITEMS], Mapping not in kind.__mro__

    def _items_of(self, container: Any, base: Any, found: Contents) -> list[Any]:
        size = base.__len__(container)
        if base is dict:
            pairs = list(itertools.islice(dict.items(container), _MAX_VARIABLE_VALUES))
            if named := [value for key, value in pairs if type(key) is str and key in self._keys]:
                return named
            items = [value for _, value in pairs[:_MAX_CONTAINER_ITEMS]]
        elif base in (list, tuple):
            items = list(base.__getitem__(container, slice(None, None, size // _MAX_CONTAINER_ITEMS + 1)))
        else:
            items = list(itertools.islice(base.__iter__(container), _MAX_CONTAINER_ITEMS))
        found.items += size
        found.checksum = hash((found.checksum, size))
        return items


def is_setting(value: Any) -> bool:
    kind = type(value)
    if kind is str:
        return len(value) <= _MAX_SETTING_CHARACTERS
    return value.bit_length() <= 64 if kind is int else kind in _SCALARS


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def attributes_of(owner: Any) -> dict[str, Any]:
    """Those of the instance alone. A property is code, and isn't read."""
    found: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(owner, "__dict__"))
    for kind in (each for each in type(owner).__mro__ if "__slots__" in vars(each)):
        for name, slot in vars(kind).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = slot.__get__(owner)
    return loader_internals.with_members(found) if torch.nn.Module in type(owner).__mro__ else found


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


def _kind_of(value: Any) -> Kind | None:
    """For a value that has nothing inside it to look at."""
    kind = type(value)
    if issubclass(kind, _GENERATORS):
        is_global = any(value is each for each in loader_internals.global_generators())
        return None if is_global or kind is random.SystemRandom else Kind.GENERATOR
    if kind in _FILES:
        return Kind.FILE if _is_read(value) else None
    if any(each.__name__ in _OPAQUE_FILES.get(package_of(each), ()) for each in kind.__mro__):
        return Kind.FILE
    if issubclass(kind, mmap.mmap | np.memmap) or (kind is np.ndarray and _is_mapped(value)):
        return Kind.MAPPED
    if kind in (torch.Tensor, torch.nn.Parameter) and not value.is_cpu:
        return Kind.ON_DEVICE
    if kind in _ITERATORS:
        return Kind.ITERATOR
    if package_of(kind) == "multiprocessing":
        return Kind.SHARED
    return Kind.DISK_CACHE if package_of(kind) in _DISK_CACHES else None


def _is_read(file: Any) -> bool:
    try:
        return file.readable() and file.fileno() > 2 and file is not sys.stdout and file is not sys.stderr
    except (ValueError, OSError):  # it is closed, or is in memory
        return False


def _is_mapped(array: Any) -> bool:
    while type(array) is np.ndarray:
        array = array.base
    return issubclass(type(array), (mmap.mmap, np.memmap, memoryview))


def _add_numbers(array: Any, found: Contents) -> None:
    found.kinds.add(Kind.DATA)
    found.container_ids.add(id(array))
    if type(array) in (np.ndarray, bytearray):
        array = np.frombuffer(array, np.uint8) if type(array) is bytearray else array
        found.data_bytes += array.nbytes
        changes = zlib.crc32(array.flat[:: array.size // _MAX_ARRAY_NUMBERS + 1].tobytes())
    elif array.layout == torch.strided and not array.is_nested:
        found.data_bytes += array.nbytes
        found.kinds |= {Kind.SHARED} if array.is_shared() else set()
        changes = loader_internals.times_changed(array)
    else:
        return
    found.checksum = hash((found.checksum, changes))


def _wrapped_by(value: Any) -> list[Any]:
    kind = type(value)
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is BuiltinMethodType:
        return [value.__self__]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    return [value.fget] if kind is property else [value.func] if kind is functools.cached_property else []


def _results_in(memo: Any) -> list[Any]:
    """It has no public way to give them. One with a limit keeps them beside their keys, which are left out."""
    own = (vars(memo), memo.__wrapped__)
    held = [each for each in gc.get_referents(memo) if all(each is not other for other in own)]
    tables = [each for each in held if type(each) is dict]
    if memo.cache_info().maxsize is None:
        return [result for table in tables for result in table.values()]
    return [each for each in held if type(each) not in (type, object, dict, tuple, str)]
