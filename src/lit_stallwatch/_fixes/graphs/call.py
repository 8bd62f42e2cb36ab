"""One call of a module, taken apart so that it can be made again with other tensors."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lit_stallwatch._torch import torch_internals, versions
from lit_stallwatch._torch.tensors import is_plain

CONSTANTS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_state = threading.local()


class CannotCapture(Exception):
    """Its message goes on from "it"."""


class Call:
    def __init__(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module, self._arguments = module, (args, kwargs)
        self._leaves, self._structure = torch_internals.tree_flatten(self._arguments)
        self.tensors = list({id(each): each for each in self._leaves if torch.is_tensor(each)}.values())
        self._autocast = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for calls that differ only in what their tensors hold. Raises `CannotCapture`."""
        places = {id(each): place for place, each in enumerate(self.tensors)}
        leaves = [places[id(each)] if id(each) in places else _constant(each, "is given") for each in self._leaves]
        if any(not is_plain(each) or each.device != self.tensors[0].device for each in self.tensors):
            raise CannotCapture("is given a tensor that is sparse, of a subclass, or on another device")
        tensors = [(each.shape, each.stride(), each.dtype, each.device, each.requires_grad) for each in self.tensors]
        switches = versions.uses_tf32(torch.backends.cuda.matmul), torch.are_deterministic_algorithms_enabled()
        return tensors, leaves, self._autocast, switches, self._structure

    def has_changed(self) -> bool:
        """Whether a list or a dictionary among its arguments now holds something else."""
        return list(map(id, torch_internals.tree_leaves(self._arguments))) != list(map(id, self._leaves))

    def place_of(self, value: Any) -> int | None:
        """Among its tensors. A module may hand one of those on, as T5's blocks do with their bias."""
        return next((place for place, each in enumerate(self.tensors) if each is value), None)

    def run(self) -> Any:
        with parts_left_alone():
            return torch_internals.call_uncompiled(self.module, *self._arguments[0], **self._arguments[1])

    def with_tensors(self, tensors: list[torch.Tensor]) -> "Call":
        by_id = dict(zip(map(id, self.tensors), tensors, strict=True))
        leaves = [by_id.get(id(each), each) for each in self._leaves]
        other = Call(self.module, *torch_internals.tree_unflatten(leaves, self._structure))
        other._autocast = self._autocast
        return other

    def run_again(self) -> Any:
        """Under the autocast that it was made in. Its cache would keep a weight's cast for a graph to go on using."""
        with torch.autocast("cuda", self._autocast[1], self._autocast[0], cache_enabled=False):
            return self.run()


def is_inside_a_call() -> bool:
    return bool(getattr(_state, "is_inside", False))


def check_outputs(outputs: Any, call: Call, state: list[torch.Tensor]) -> None:
    """A replay hands out copies of tensors. Raises `CannotCapture` where that would show."""
    taken = set(map(torch_internals.storage_key, [*call.tensors, *state]))
    for each in torch_internals.tree_leaves(outputs):
        if not (torch.is_tensor(each) and is_plain(each) and each.device == call.tensors[0].device):
            _constant(each, "returns")
        elif torch_internals.storage_key(each) in taken and call.place_of(each) is None:
            raise CannotCapture("returns a view of what it was given, or memory that it keeps")


def _constant(value: Any, verb: str) -> tuple[type, Any]:
    if type(value) not in CONSTANTS:
        raise CannotCapture(f"{verb} a {type(value).__name__}, which a graph can't hold")
    return type(value), value


@contextmanager
def parts_left_alone() -> Iterator[None]:
    """While a module may yet be captured whole, its parts run eagerly."""
    was_inside, _state.is_inside = is_inside_a_call(), True
    try:
        yield
    finally:
        _state.is_inside = was_inside
