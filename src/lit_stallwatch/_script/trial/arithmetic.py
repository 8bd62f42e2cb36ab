"""Notes which coarser arithmetic a script asks for, and can give it plain float32 in its place."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from lit_stallwatch._script.trial.record import COMPILING, TF32
from lit_stallwatch._torch import versions
from lit_stallwatch._torch.patches import lasting, patch

_Function = Callable[..., Any]
_LOSS_SCALE = 1024.0  # a GradScaler starts higher, and then skips its first steps


class _Arithmetic:
    def __init__(self) -> None:
        self.loss_scale, self.hides_calls = 1.0, False
        self._asked_for: set[str] = set()

    def start(self, *, is_plain: bool) -> None:
        self._is_plain = is_plain
        if is_plain:
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        lasting.around(torch.autocast, "__init__", self._autocast)
        patch("torch:compile", self._compile)
        patch("torch.cuda:CUDAGraph.replay", self._replay)
        patch("torch.amp:GradScaler.__init__", self._make_scaler)

    def asked_for(self) -> set[str]:
        uses_tf32 = torch.cuda.is_initialized() and versions.uses_tf32(torch.backends.cuda.matmul)
        return self._asked_for | ({TF32} if uses_tf32 else set())

    def _autocast(
        self,
        init: _Function,
        context: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if enabled and (device_type != "cuda" or torch.cuda.is_available()):
            self._asked_for.add(str(dtype or torch.get_autocast_dtype(device_type)).removeprefix("torch."))
        init(context, device_type, dtype, enabled and not self._is_plain, *args, **kwargs)

    def _compile(self, make: _Function, *args: Any, **kwargs: Any) -> Any:
        compiled = make(*args, **kwargs)
        if not kwargs.get("disable"):
            self._asked_for.add(COMPILING)
        if self._is_plain:
            lasting.enter_context(eager := versions.eager())
        self.hides_calls |= not self._is_plain or isinstance(eager, nullcontext)
        return compiled

    def _replay(self, replay: _Function, graph: Any) -> None:
        self.hides_calls = True
        replay(graph)

    def _make_scaler(self, init: _Function, scaler: Any, *args: Any, **kwargs: Any) -> None:
        init(scaler, *args, **kwargs)
        if scaler.is_enabled():
            self.loss_scale = _LOSS_SCALE
            scaler.load_state_dict(scaler.state_dict() | {"scale": _LOSS_SCALE})


arithmetic = _Arithmetic()
