"""Decides for each call of a module whether it is replayed, watched or only run."""

import inspect
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from lit_stallwatch._config import require
from lit_stallwatch._fixes.graphs.call import Call, CannotCapture, check_outputs, is_inside_a_call
from lit_stallwatch._fixes.graphs.capture import SECOND_DERIVATIVE, Capture
from lit_stallwatch._fixes.graphs.guard import Guard
from lit_stallwatch._fixes.graphs.lengths import FewLengths
from lit_stallwatch._fixes.graphs.watching import Operators, PythonReads
from lit_stallwatch._torch import torch_internals
from lit_stallwatch._torch.live_job import text_models_in
from lit_stallwatch._torch.patches import Patches
from lit_stallwatch._torch.torch_internals import storage_key

_Module = TypeVar("_Module", bound=torch.nn.Module)
_MAX_CASES, _MAX_CAPTURES = 12, 16  # of one module
_MAX_PLAIN_CALLS = 32  # in a row, neither watched nor replayed. Then the module is given up, and its parts are tried
_MIN_IDLE_CALLS = 200  # after which a case makes way for a new one
_MIN_WEIGHTS_OF_A_PART = 3  # one layer gains nothing: a replay costs the host about as much as five operators
_TIMES_ITS_ACTIVATIONS = 4  # a capture holds those, its gradients, and all that comes between
_MIN_FREE_SHARE = 0.25  # of the GPU's memory, which is left for the rest of the job
_prepared = threading.Event()  # a call has been watched or captured


def graphed(module: _Module, *, pad_lengths: bool = False, **keywords: Any) -> _Module:
    """Has a module's training calls replay CUDA graphs, so that the GPU no longer waits for Python's launches.

        model = lit_stallwatch.graphed(model)

    It changes the module in place, and returns it. The results are those of the eager module. Where a graph can't give
    those, the module runs eagerly, the log says why, and its parts are captured. It does nothing on a CPU.

    Calls on a GPU that record gradients get the `keywords` that their `forward` takes and they don't give. A Hugging
    Face decoder needs `use_cache=False`, as no graph can hold its cache.

    `pad_lengths` is for a Hugging Face text model whose batches keep changing length. Its layers then get each batch
    padded to one of a few lengths, and masked. Dropout draws other masks then. A model that mixes tokens by more than
    attention, as by a convolution, gives other results, so check it with `stallwatch verify`.
    """
    require("graphed's argument", module, isinstance(module, torch.nn.Module), "a torch.nn.Module")
    graph_until_undone(module, Patches(), pad_lengths=pad_lengths, **keywords)
    return module


def has_been_preparing() -> bool:
    """Since this was last asked. It takes four calls, and as many again for each level of parts."""
    has_been = _prepared.is_set()
    _prepared.clear()
    return has_been


def graph_until_undone(root: torch.nn.Module, undo: Patches, *, pad_lengths: bool = False, **keywords: Any) -> None:
    torch_internals.keep_out_of_replicas(_Replayer, FewLengths)
    text_models = text_models_in(root) if pad_lengths else []
    for model in (each for each in text_models if not torch_internals.has_compiled_part(each)):
        _replay(_parts_of(model), graphs := undo.enter_context(Patches()), keywords)
        undo.shadow(model, "forward", FewLengths(model, graphs, keywords, _could_replay))
    for model in _image_models_in(root) if text_models else [root]:
        _replay([model, *_parts_of(model)], undo, keywords)
    # These would hand their own defaults on to a text model, as if the caller had given them.
    holders = [each for each in root.modules() if each not in text_models and {*text_models} & {*each.modules()}]
    _replay(holders, undo, keywords, only_keywords=True)


def _image_models_in(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Those beside a text model, whose sizes don't change with the text's."""
    if not (inside := text_models_in(module)):
        return [module] if any(each.dim() == 4 for each in module.parameters()) else []
    return [] if module in inside else [each for child in module.children() for each in _image_models_in(child)]


def _parts_of(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [each for each in list(module.modules())[1:] if len(list(each.parameters())) >= _MIN_WEIGHTS_OF_A_PART]


def _replay(
    modules: list[torch.nn.Module], undo: Patches, keywords: dict[str, Any], *, only_keywords: bool = False
) -> None:
    said: list[str] = []
    for module in modules:
        if not (
            isinstance(module, DataParallel | DistributedDataParallel) or torch_internals.has_compiled_part(module)
        ):
            torch_internals.replace_calls(module, _Replayer(module, said, keywords, has_given_up=only_keywords), undo)


@dataclass(eq=False)
class _Case:
    """Calls with one kind of input, and with the same Python values around them. They launch the same kernels."""

    key: object
    guard: Guard
    used_at: int
    obstacle: str | None
    activation_bytes: int | None = None  # known once a second call has been watched
    written: list[torch.Tensor] = field(default_factory=list)
    captures: list[Capture] = field(default_factory=list)  # several, where it is called again before a backward pass


class _Replayer:
    """Stands where `Module.compile` puts its function. `said` is shared with the other parts of one model."""

    def __init__(
        self, module: torch.nn.Module, said: list[str], keywords: dict[str, Any], *, has_given_up: bool
    ) -> None:
        self._module, self._said = module, said
        taken = list(inspect.signature(module.forward).parameters) if keywords else []
        self._keywords = [(taken.index(name), name, value) for name, value in keywords.items() if name in taken]
        self._cases: list[_Case] = []
        self._seen_once: deque[object] = deque(maxlen=_MAX_PLAIN_CALLS)
        self._calls = self._useful_at = 0
        self._has_given_up = has_given_up

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module is a plain one, which loads without us."""
        return type(None), ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._keywords and torch.is_grad_enabled():
            kwargs |= self._lacking_keywords(args, kwargs)
        if not (torch.compiler.is_compiling() or self._has_given_up or is_inside_a_call()) and _is_plain_training():
            call = Call(self._module, args, kwargs)
            if any(map(_is_on_gpu, call.tensors)) and (run := self._choose(call)):
                return run()
        return torch_internals.call_uncompiled(self._module, *args, **kwargs)

    def _lacking_keywords(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if not any(torch.is_tensor(each) and _is_on_gpu(each) for each in (*args, *kwargs.values())):
            return {}
        return {name: value for at, name, value in self._keywords if at >= len(args) and kwargs.get(name) is None}

    def _choose(self, call: Call) -> Callable[[], Any] | None:
        """None leaves the call to the module's parts."""
        self._calls += 1
        try:
            key = call.key
        except CannotCapture as reason:
            self._refuse(None, str(reason))
            return None if self._has_given_up else call.run
        case = next((each for each in self._cases if each.key == key and each.guard.holds()), None)
        if case and (capture := self._free_capture(case, call)):
            self._useful_at = case.used_at = self._calls
            return partial(capture.replay, call)
        if case and case.captures:  # all of them wait for a backward pass
            self._useful_at = self._calls
            return call.run
        if self._calls - self._useful_at > _MAX_PLAIN_CALLS:
            for each in self._cases:
                each.captures.clear()
            self._refuse(None, "keeps getting other sizes, or the Python values that it reads keep changing")
        if self._has_given_up:
            return None
        if case and (case.obstacle or case.activation_bytes is not None):
            return call.run
        _prepared.set()
        if case:
            return partial(self._check, case, call)
        if key in self._seen_once and sys.getprofile() is None and self._has_room_for_a_case():
            return partial(self._follow, key, call)
        self._seen_once.append(key)
        return call.run

    def _has_room_for_a_case(self) -> bool:
        for idle in [each for each in self._cases if self._calls - each.used_at > _MIN_IDLE_CALLS]:
            idle.captures.clear()  # they refer to their case, so only a collection would free them
            self._cases.remove(idle)
        return len(self._cases) < _MAX_CASES

    def _follow(self, key: object, call: Call) -> Any:
        """The first watched call shows what Python it runs."""
        reads, self._useful_at = PythonReads(), self._calls
        outputs = reads.follow(call)
        self._cases.append(case := _Case(key, Guard(self._module, reads, call.tensors[0].device), self._calls, None))
        self._note(case, outputs, reads.obstacle or case.guard.obstacle)
        return outputs

    def _check(self, case: _Case, call: Call) -> Any:
        """The second shows what it changes, and what operators it has."""
        device, state = call.tensors[0].device, case.guard.tensors
        given = list(map(storage_key, call.tensors))
        allocated, self._useful_at = torch.cuda.memory_allocated(device), self._calls
        with Operators(device) as operators:
            outputs = call.run()
        case.activation_bytes = torch.cuda.memory_allocated(device) - allocated
        case.written = [each for each in state if storage_key(each) in operators.written]
        obstacle = operators.obstacle
        try:
            check_outputs(outputs, call, state)
        except CannotCapture as reason:
            obstacle = str(reason)
        if call.has_changed() or list(map(storage_key, call.tensors)) != given or operators.written & set(given):
            obstacle = "changes what it is given"
        elif not case.guard.holds():
            obstacle = "changes a Python value, or stores a tensor"
        self._note(case, outputs, obstacle)
        return outputs

    def _note(self, case: _Case, outputs: Any, obstacle: str | None) -> None:
        def in_backward(_: torch.Tensor) -> None:
            if torch.is_grad_enabled():
                self._refuse(case, SECOND_DERIVATIVE)

        if obstacle:
            self._refuse(case, obstacle)
        for output in torch_internals.tree_leaves(outputs):
            if torch.is_tensor(output) and output.grad_fn:
                output.register_hook(in_backward)

    def _free_capture(self, case: _Case, call: Call) -> Capture | None:
        if case.obstacle or case.activation_bytes is None:
            return None
        if capture := next((each for each in case.captures if each.is_free), None):
            return capture
        if sum(len(each.captures) for each in self._cases) >= _MAX_CAPTURES:
            return None
        _prepared.set()
        try:
            free_bytes, all_bytes = torch.cuda.mem_get_info(call.tensors[0].device)
            if free_bytes - _TIMES_ITS_ACTIVATIONS * case.activation_bytes < _MIN_FREE_SHARE * all_bytes:
                raise CannotCapture("needs more memory than the GPU has to spare")
            case.captures.append(Capture(call, case.guard, case.written, partial(self._refuse, case)))
        except CannotCapture as reason:
            self._refuse(case, str(reason))
            return None
        return case.captures[-1]

    def _refuse(self, case: _Case | None, reason: str) -> None:
        """Other cases go on being replayed. If there are none, the whole module is given up."""
        _prepared.set()
        if case:
            case.obstacle, case.captures = reason, []
        if not any(each.captures for each in self._cases):
            self._has_given_up, self._cases = True, []
        if not self._said:
            self._said.append(reason)
            text = "StallWatch: %s runs without a CUDA graph where it %s. Its parts get graphs where they can."
            logging.getLogger("lit_stallwatch").warning(text, type(self._module).__name__, reason)


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def _could_replay(given: torch.Tensor) -> bool:
    return _is_on_gpu(given) and not is_inside_a_call() and _is_plain_training()


def _is_plain_training() -> bool:
    """Not an evaluation, nor a call that another tool traces, transforms, hooks into or will make again."""
    if not torch.is_grad_enabled() or torch.is_anomaly_enabled() or torch.jit.is_tracing():
        return False
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not (is_capturing or torch_internals.in_backward() or torch_internals.is_intercepted())
