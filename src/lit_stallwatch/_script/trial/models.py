"""Notes the models that a step calls, and the names by which the user's code around it knows them."""

import os
import sys
import traceback
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from lit_stallwatch._model.script_layout import Model, ModelName, Place
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.device import tensors_in
from lit_stallwatch._script.steps.module_calls import ModuleCalls
from lit_stallwatch._script.trial.forward_calls import model_behind
from lit_stallwatch._torch import loader_internals, torch_internals
from lit_stallwatch._torch.live_job import makes_a_cache, text_models_in

TRAINERS = ("lightning", "pytorch_lightning", "transformers")
_MOST_HOPS = 2  # from a variable, as in `self.nets["critic"]`
_MOST_ITEMS = 64  # a larger container holds data


class Models:
    def __init__(self, sites: CallSites) -> None:
        self._sites, self._calls, self._hooks = sites, ModuleCalls(self._note), ExitStack()
        self._found: dict[int, tuple[torch.nn.Module, Model]] = {}

    def watch(self) -> None:
        self._calls.watch_all()

    def stop(self) -> None:
        self._calls.stop()
        self._hooks.close()

    def largest_first(self) -> list[tuple[torch.nn.Module, Model]]:
        return sorted(self._found.values(), key=lambda each: -sum(map(torch.numel, each[0].parameters())))

    def _note(self, module: torch.nn.Module) -> None:
        if loader_internals.is_making_a_batch():
            return
        module, caller = model_behind(module)
        frames = list(self._users_frames(caller or sys._getframe()))
        if id(module) not in self._found:
            names = [(frame, self._name(module, frame, may_hold_it=not inside), inside) for frame, inside in frames]
            model = Model(
                [_place(frame) for frame, _ in frames],
                [_described(module, *named, _place(frame), inside) for frame, named, inside in names if named],
                is_torchs=type(module).__module__.startswith("torch.nn."),
                has_convolutions=any(weight.dim() == 4 for weight in module.parameters()),
                makes_a_cache=makes_a_cache(module),
                has_text_model=bool(text_models_in(module)),
                is_only_evaluated=True,
                classes=sorted({kind.__name__ for each in module.modules() for kind in type(each).__mro__}),
                gives_own_objects=bool(caller),  # for all that is known, as no hook sees such a call
            )
            self._found[id(module)] = module, model
            if not torch_internals.has_compiled_part(module):  # where a hook would change what runs
                hook = module.register_forward_hook(lambda *call: _note_output(model, call[-1]))
                self._hooks.enter_context(hook)
        model = self._found[id(module)][1]
        model.is_only_evaluated &= not (module.training or torch.is_grad_enabled())
        calls = model.calls
        for frame, _ in frames[:1]:
            if (named := self._name(module, frame, may_hold_it=False)) and (_place(frame), named[0]) not in calls:
                calls.append((_place(frame), named[0]))

    def _users_frames(self, innermost: FrameType) -> Iterator[tuple[FrameType, bool]]:
        """Innermost first, each with whether a Trainer has called it."""
        frames = [frame for frame, _ in traceback.walk_stack(innermost)]
        modules = [str(each.f_globals.get("__name__")) for each in frames]
        in_trainer = [depth for depth, name in enumerate(modules) if name.partition(".")[0] in TRAINERS]
        for depth, (frame, module) in enumerate(zip(frames, modules, strict=True)):
            if self._sites.is_users(module, frame.f_code.co_filename) and Path(frame.f_code.co_filename).is_file():
                yield frame, depth < max(in_trainer, default=0)

    def _name(self, module: torch.nn.Module, frame: FrameType, *, may_hold_it: bool) -> tuple[str, Any] | None:
        """The shortest expression for it, or for a module that holds it, with what that names.

        A wrapper comes after what it wraps.
        """
        variables = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
        variables |= dict(frame.f_locals)
        variables |= {name: it for name, it in frame.f_globals.items() if it is module and name not in variables}
        to_visit = deque((name, value, 0) for name, value in variables.items())
        holders: list[tuple[int, int, str, Any]] = []
        while to_visit:
            name, value, hops = to_visit.popleft()
            if value is module:
                return min([(hops, 0, name, value), *holders])[2:]
            if may_hold_it and issubclass(type(value), torch.nn.Module) and any(it is module for it in value.modules()):
                holders.append((hops, len(list(value.modules())), name, value))
            if hops < _MOST_HOPS:
                to_visit += ((name + step, member, hops + 1) for step, member in self._members(value))
        return min(holders)[2:] if holders else None

    def _members(self, value: Any) -> list[tuple[str, Any]]:
        """A library's object may get hold of the model only once the training has begun. Hugging Face's has it."""
        kind = type(value)
        if any(each.__module__ == "transformers.trainer" for each in kind.__mro__):
            return [(".model", vars(value).get("model"))]
        if kind in (dict, OrderedDict, list, tuple):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            items = list(pairs) if len(value) <= _MOST_ITEMS else []
            return [(f"[{key!r}]", member) for key, member in items if type(key) in (str, int)]
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        if kind not in (Namespace, SimpleNamespace) and not (file and self._sites.is_users(kind.__module__, file)):
            return []
        children = dict(value.named_children()) if issubclass(kind, torch.nn.Module) else {}
        own = {name: member for name, member in getattr(value, "__dict__", {}).items() if name != "_modules"}
        return [(f".{name}", member) for name, member in (children | own).items() if name.isidentifier()]


def _described(model: torch.nn.Module, text: str, named: Any, place: Place, is_in_a_step: bool) -> ModelName:
    path = next(name for name, each in named.named_modules() if each is model)
    is_plain = all(step.isidentifier() for step in path.split("."))
    part = path and (f".{path}" if is_plain else f'.get_submodule("{path}")')
    kind = type(getattr(named, "module", named))
    kind_name = "" if kind.__module__.startswith("torch.") else kind.__name__
    has_own_to = type(named).to.__module__.partition(".")[0] not in ("torch", *TRAINERS)
    return ModelName(place, text, is_in_a_step, part, kind_name, has_own_to)


def _note_output(model: Model, output: Any) -> None:
    model.gives_one_tensor = torch.is_tensor(output) and output.is_floating_point()
    model.gives_own_objects = len(tensors_in(output)) > sum(map(torch.is_tensor, torch_internals.tree_leaves(output)))


def _place(frame: FrameType) -> Place:
    return os.path.realpath(frame.f_code.co_filename), frame.f_lineno
