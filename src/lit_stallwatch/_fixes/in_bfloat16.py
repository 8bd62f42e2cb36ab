"""`in_bfloat16`: autocast around a module's calls, wherever those are made. Like `graphs/`, this file imports torch."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lit_stallwatch._config import require
from lit_stallwatch._torch import torch_internals
from lit_stallwatch._torch.patches import Patches

_Module = TypeVar("_Module", bound=torch.nn.Module)


def in_bfloat16(module: _Module, device_type: str = "cuda", *, evaluation: bool = False) -> _Module:
    """Has a module's training calls run under autocast in bfloat16, and give their outputs in float32.

        lit_stallwatch.in_bfloat16(model)

    It changes the module in place, and returns it. Call it after `graphed` or the module's `compile`. The weights stay
    as they are, and a copy of the module is a plain one. Where the caller has autocast on, that is left as it is.

    A call in `eval()` mode with no gradients stays in float32, unless `evaluation` is set, as for a teacher. So does
    what is exported.
    """
    require("in_bfloat16's argument", module, isinstance(module, torch.nn.Module), "a torch.nn.Module")
    autocast_until_undone(module, device_type, Patches(), evaluation=evaluation)
    return module


def autocast_until_undone(module: torch.nn.Module, device_type: str, undo: Patches, *, evaluation: bool) -> None:
    torch_internals.keep_out_of_replicas(_UnderAutocast)
    if type(call := torch_internals.call_of(module)) is not _UnderAutocast:
        torch_internals.replace_calls(module, _UnderAutocast(module, call, device_type, evaluation), undo)


class _UnderAutocast:
    """Stands where `Module.compile` puts its function."""

    def __init__(self, module: torch.nn.Module, call: Callable[..., Any], device_type: str, evaluation: bool) -> None:
        self._module, self._device_type, self._evaluation = module, device_type, evaluation
        self.__wrapped__ = call

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module is a plain one, which loads without us."""
        return type(None), ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_wanted = self._evaluation or self._module.training or torch.is_grad_enabled()
        if not is_wanted or torch.is_autocast_enabled(self._device_type) or _is_exporting():
            return self.__wrapped__(*args, **kwargs)
        with torch.autocast(self._device_type, torch.bfloat16):
            outputs = self.__wrapped__(*args, **kwargs)
        return torch_internals.tree_map_only(torch.Tensor, _widened, outputs)


def _is_exporting() -> bool:
    """`torch.export` counts as compiling, but by default it doesn't use Dynamo."""
    return torch.jit.is_tracing() or (torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling())


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
