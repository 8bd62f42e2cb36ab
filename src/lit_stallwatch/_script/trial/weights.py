"""Finds a script's parameters and buffers, and gives them the names and first values of the original's."""

import gc
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch

from lit_stallwatch._script.trial.record import Sketch

_WRAPPERS = ("_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_SAMPLED_VALUES, _SKETCH_VALUES = 1024, 32
_COLUMNS = 509  # a prime, so that no layer's width lines up with it
_CHANCE_ERRORS = 6  # standard errors, by which no two draws of one distribution differ
_FEWEST_FOR_STATISTICS = 16


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of it, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[no-any-return]


@dataclass(eq=False)
class Named:
    """The values that one of the original's tensors has here, where layers may have been fused or split."""

    name: str
    parts: list[tuple[Callable[[], Any], slice]]  # a buffer may be replaced, so each is looked up when it is needed
    is_buffer: bool = False

    @property
    def tensors(self) -> list[Any]:
        return [look_up() for look_up, _ in self.parts]

    def values(self, read: Callable[[Any], Any] = lambda tensor: tensor) -> torch.Tensor:
        parts = [local(read(look_up())).reshape(-1)[span] for look_up, span in self.parts]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def fill(self, values: torch.Tensor) -> None:
        for look_up, span in self.parts:
            flat = (tensor := local(look_up())).flatten().clone()
            flat[span], values = values[: len(flat[span])], values[len(flat[span]) :]
            tensor.copy_(flat.view(tensor.shape))


def find(modules: Iterable[torch.nn.Module], optimized: list[Any]) -> list[Named]:
    """Those of the largest model that is trained get their plain names, and others their model's too."""
    gc.collect()  # `modules` holds them weakly
    alive, optimized_ids = list(modules), set(map(id, optimized))
    inner = {id(child) for module in alive for child in module.children()}
    roots = [module for module in alive if id(module) not in inner and next(module.parameters(), None) is not None]
    roots.sort(key=lambda root: -sum(each.numel() for each in _usable(root.parameters()) if id(each) in optimized_ids))
    found: dict[int, Named] = {}
    labels: Counter[str] = Counter()
    variables = {id(value): name for name, value in vars(sys.modules["__main__"]).items()}
    for root in roots:
        labels[kind := variables.get(id(root), type(root).__name__)] += 1
        is_plain = root is roots[0] and not isinstance(root, torch.nn.Sequential)  # whose own names are numbers
        label = "" if is_plain else kind if labels[kind] == 1 else f"{kind}#{labels[kind]}"
        for path, module in root.named_modules():
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                full = ".".join(each for each in (label, *path.split("."), name) if each and each not in _WRAPPERS)
                is_buffer = not isinstance(tensor, torch.nn.Parameter)
                look_up = partial(getattr, module, name) if is_buffer else partial(_itself, tensor)
                found.setdefault(id(tensor), Named(full, [(look_up, slice(None))], is_buffer))
    for number, tensor in enumerate((each for each in optimized if id(each) not in found), 1):
        found[id(tensor)] = Named(f"the optimizer's tensor {number}", [(partial(_itself, tensor), slice(None))])
    return [each for each in found.values() if _usable(each.tensors)]


def rename(own: list[Named], original: dict[str, tuple[bool, torch.Tensor]]) -> list[Named]:
    """By their names where those are the same. The rest are laid end to end, if they have as many values in all."""
    renamed = []
    for kind in ((False, False), (False, True), (True, False), (True, True)):
        ours = {each.name: each for each in own if (each.is_buffer, "bias" in each.name) == kind}
        sizes = {name: len(each.values()) for name, each in ours.items()}
        theirs = {name: len(value) for name, (buffer, value) in original.items() if (buffer, "bias" in name) == kind}
        # In a Sequential that has lost a layer, the same name stands for another layer.
        if list(sizes.values()) != list(theirs.values()) or sizes.keys() == theirs.keys():
            for name, _ in sizes.items() & theirs.items():
                renamed.append(ours.pop(name))
                del sizes[name], theirs[name]
        if sum(sizes.values()) != sum(theirs.values()):
            renamed += ours.values()
            continue
        spans = list(zip(ours.values(), accumulate(sizes.values()), sizes.values(), strict=True))
        for name, end, size in zip(theirs, accumulate(theirs.values()), theirs.values(), strict=True):
            parts = [
                (each.parts[0][0], slice(max(end - size - (stop - length), 0), end - (stop - length)))
                for each, stop, length in spans
                if stop > end - size and stop - length < end
            ]
            renamed.append(Named(name, parts, kind[0]))
    places = {name: place for place, name in enumerate(original)}
    return sorted(renamed, key=lambda each: places.get(each.name, math.inf))


def may_be_drawn_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether their means and spreads differ by no more than chance."""
    if len(one) == 1:
        return bool(one and other)
    spreads = sorted(float(each.float().std()) for each in (one, other))
    if len(one) < _FEWEST_FOR_STATISTICS:
        return spreads[0] > 0
    chance = _CHANCE_ERRORS * spreads[1] * math.sqrt(2 / len(one))
    return abs(float(one.float().mean() - other.float().mean())) < chance and spreads[1] - spreads[0] < chance / 2


def sample_of(values: torch.Tensor) -> torch.Tensor:
    return values[:: len(values) // _SAMPLED_VALUES | 1].to(_device_for(values), torch.float64, copy=True)


def projection_of(values: torch.Tensor, rounding: torch.Tensor | None = None) -> torch.Tensor:
    """The numbers of a `Sketch`. A random projection keeps the distance between two tensors to about an eighth."""
    values, device = values if values.dtype == torch.float64 else values.float(), _device_for(values)
    rows = torch.nn.functional.pad(values, (0, -len(values) % _COLUMNS)).view(-1, _COLUMNS)
    folded = (rows * _signs(rows.device, len(rows), 1)).sum(0).to(device).double()
    direction = (folded[:, None] * _signs(device, _COLUMNS, _SKETCH_VALUES)).sum(0) / math.sqrt(_SKETCH_VALUES)
    size = values.norm().to(device).double()
    return torch.cat([torch.stack([size, torch.zeros_like(size) if rounding is None else rounding]), direction])


def sketches_of(projections: dict[str, torch.Tensor]) -> dict[str, Sketch]:
    rows = zip(projections, read_at_once(list(projections.values())), strict=True)
    return {name: Sketch(float(row[0]), row[2:].float().numpy().tobytes(), float(row[1])) for name, row in rows}


def read_at_once(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Of one shape. Each wait for a GPU is long where other runs share it."""
    return list(torch.stack([each.to(tensors[0].device) for each in tensors]).cpu()) if tensors else []


def _device_for(values: torch.Tensor) -> torch.device:
    """Other accelerators may lack float64."""
    return values.device if values.is_cuda else torch.device("cpu")


@cache
def _signs(device: torch.device, *shape: int) -> torch.Tensor:
    signs = torch.randint(2, shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    return signs.to(device, torch.int8)


def _usable(tensors: Iterable[Any]) -> list[Any]:
    tensors = [each for each in tensors if not torch.nn.parameter.is_lazy(each) and each.layout == torch.strided]
    return [each for each in tensors if each.is_floating_point() and not each.is_meta and local(each).numel()]


def _itself(tensor: Any) -> Any:
    return tensor
