"""Notes each step's losses, gradients and updates, for comparing two forms of a script.

Training magnifies rounding from step to step. So after each update the weights are put at a point near their first
values, which depends only on the step. Both forms take each step from the same point, with their optimizer's state.
"""

import inspect
import math
import threading
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from msgspec.structs import replace
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lit_stallwatch._script.contain.aside import Aside
from lit_stallwatch._script.steps.module_calls import ModuleCalls
from lit_stallwatch._script.trial import weights
from lit_stallwatch._script.trial.arithmetic import arithmetic
from lit_stallwatch._script.trial.epochs import epochs
from lit_stallwatch._script.trial.randomness import randomness
from lit_stallwatch._script.trial.record import DROPOUT, WHOLE_STEP, Behaviour, Check, Length, Step
from lit_stallwatch._script.trial.training import is_plain_and_real, training
from lit_stallwatch._script.trial.weights import Named, local, projection_of, read_at_once, sample_of, sketches_of
from lit_stallwatch._torch import torch_internals
from lit_stallwatch._torch.patches import patch

_Function = Callable[..., Any]
_MOST_SAVED_BYTES = 4 << 30
_MOST_KEPT_BYTES = 1 << 29  # on the GPU, which spares a wait for each tensor at each step
_FEWEST_STEPS, _USUAL_STEPS, _STEPS_OF_RANKS, _MOST_STEPS = 5, 13, 25, 300
_CUDNN_ROUNDING = 5e-6  # its algorithms for a convolution differ by more than float32's own rounding
_ENOUGH_S, _MOST_S = 10, 120
# The weights move enough to show a value that was computed from them once and kept, and to get all-zero ones going.
_MOVE_SHARE, _MOVE_FROM_ZERO = 0.05, 1e-3


class _Learning:
    def __init__(self) -> None:
        self.behaviour = Behaviour()
        self._made: WeakValueDictionary[int, Any] = (
            WeakValueDictionary()
        )  # modules, optimizers and schedulers, in order
        self._calls = ModuleCalls(self._before_forward)
        self._called_in_fetches: WeakValueDictionary[int, torch.nn.Module] = WeakValueDictionary()
        self._named: list[Named] = []
        self._first: dict[str, torch.Tensor] = {}  # the values of those that are trained
        self._samples: dict[str, torch.Tensor] = {}  # as each was left
        # Since the last update.
        self._gradients: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # a projection, and a sample's sizes
        self._losses: list[float] = []
        self._clipped_at: set[float] = set()
        self._optimizer_depth = 0  # one optimizer's step may call another's

    def start(self, check: Check, aside: Aside) -> None:
        self._check, self._aside = check, aside
        arithmetic.start(is_plain=check.is_plain)
        for name in ("nn.Module.__setstate__", "optim.Optimizer.__init__", "optim.lr_scheduler.LRScheduler.__init__"):
            patch(f"torch:{name}", self._make)
        torch.nn.modules.module.register_module_parameter_registration_hook(self._note)
        torch.nn.modules.module.register_module_module_registration_hook(self._note)
        torch_internals.replace_traceably(torch.nn.utils, "clip_grad_norm_", self._clip)
        torch_internals.replace_traceably(torch.autograd, "backward", torch_internals.never_compiled(self._backward))
        register_optimizer_step_pre_hook(torch_internals.never_compiled(self._before_update))
        register_optimizer_step_post_hook(torch_internals.never_compiled(self._after_update))
        epochs.before_fetch = self._look_for_update
        self._calls.watch_all()

    def has_enough(self, took_s: float | None) -> bool:
        """`took_s` is None among several ranks, which would not agree on it."""
        steps = len(self.behaviour.steps)
        if self._check.steps:
            return steps >= self._check.steps or (took_s or 0) > _MOST_S
        if steps >= _USUAL_STEPS and any(0 < each.first_step <= steps - _FEWEST_STEPS for each in epochs.trained):
            return True
        if took_s is None:
            return steps >= _STEPS_OF_RANKS
        return steps >= _MOST_STEPS or took_s > (_ENOUGH_S if steps >= _FEWEST_STEPS else _MOST_S)

    def read(self, *, has_ended: bool, length: Length) -> Behaviour:
        """The last step of a run that is stopped may lack an optimizer's update."""
        tensors = [tensor for each in self._named if not each.is_buffer for tensor in each.tensors]
        roundings = {torch.finfo(each.dtype).eps / 2 for each in tensors}
        roundings |= {_CUDNN_ROUNDING for each in tensors if each.is_cuda and each.dim() > 2}
        return replace(
            self.behaviour,
            steps=self.behaviour.steps if has_ended else self.behaviour.steps[:-1],
            epochs=epochs.trained,
            has_ended=has_ended,
            kept_batches=epochs.kept_batches or 0,
            hides_calls=arithmetic.hides_calls,
            length=length,
            arithmetic=sorted(arithmetic.asked_for()),
            weights_rounding=max(roundings, default=0.0),
        )

    def _all(self, kind: type) -> list[Any]:
        return [each for each in self._made.values() if isinstance(each, kind)]

    def _optimized(self) -> list[Any]:
        groups = [group for optimizer in self._all(torch.optim.Optimizer) for group in optimizer.param_groups]
        return [weight for group in groups for weight in group["params"]]

    def _note(self, made: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._made[id(made)] = made

    def _make(self, init: _Function, made: Any, /, *args: Any, **kwargs: Any) -> None:
        init(made, *args, **kwargs)
        self._note(made)
        if isinstance(made, torch.optim.Optimizer) and not training.backwards:
            randomness.begin_step(0)
            self._calls.watch_all()

    def _clip(self, clip: _Function, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and math.isfinite(max_norm):
            self._clipped_at.add(float(max_norm))
        return clip(parameters, max_norm, *args, **kwargs)

    def _before_forward(self, module: torch.nn.Module) -> None:
        if randomness.is_apart:
            self._called_in_fetches[id(module)] = module
        elif training.backwards:
            self._look_for_update()
        elif self._is_waiting() and torch.is_grad_enabled():
            self._calls.stop()
            self._find_weights(may_change=True)

    def _look_for_update(self) -> None:
        """One that is written by hand shows only in the weights, by the next fetch or forward pass."""
        if training.backwards and self._is_waiting() and (self._note_updates_by_hand() or training.optimizers):
            self._calls.stop()

    def _is_waiting(self) -> bool:
        is_loops = threading.current_thread() is threading.main_thread() and not randomness.is_apart
        return self._calls.is_watching and is_loops and not torch_internals.is_traced()

    def _transforms(self, optimized: set[int]) -> set[int]:
        """The ids of a dataset's own modules. It may write their weights for each sample, unseen in a worker."""
        called = self._called_in_fetches.values() if optimized else ()
        return {
            id(part) for each in called if optimized.isdisjoint(map(id, each.parameters())) for part in each.modules()
        }

    def _find_weights(self, *, may_change: bool) -> None:
        """The original saves their first values, and another form takes those in place of other random ones."""
        found, optimized = self.behaviour, self._optimized()
        ids = set(map(id, optimized))
        transforms = self._transforms(ids)
        modules = (it for key, it in self._made.items() if isinstance(it, torch.nn.Module) and key not in transforms)
        own = self._named = weights.find(modules, optimized)
        rank = (
            torch.distributed.get_rank()
            if torch.distributed.is_available() and torch.distributed.is_initialized()
            else 0
        )
        path, size = Path(self._check.folder, f"first{rank}.pt"), sum(each.values().nbytes for each in own)
        if self._check.is_original and size <= _MOST_SAVED_BYTES and self._aside.has_room_for(size):
            torch.save({each.name: (each.is_buffer, each.values().cpu()) for each in own}, path)
        elif not self._check.is_original and path.exists():
            original = torch.load(path, mmap=True, weights_only=True)
            self._named, names = weights.rename(own, original), {each.name for each in own}
            for each in self._named if may_change else ():
                ours, theirs = each.values().cpu(), original.get(each.name, (True, torch.empty(0)))[1]
                if ours.shape != theirs.shape or torch.equal(ours, theirs.to(ours.dtype)):
                    continue
                found.is_guessed |= each.name not in names
                if weights.may_be_drawn_alike(ours, theirs):
                    each.fill(theirs)
                    found.drawn_otherwise.append(each.name)
                elif not each.is_buffer:
                    found.start_otherwise.append(each.name)
        found.names = [each.name for each in self._named]
        for each in self._named:
            if any(tensor.requires_grad or id(tensor) in ids for tensor in each.tensors):
                self._first[each.name] = each.values().to(None if size <= _MOST_KEPT_BYTES else "cpu", copy=True)
            if self._check.nudge and may_change and not each.is_buffer:
                each.fill(self._nudged(each.values()))
            self._samples[each.name] = sample_of(each.values())

    def _backward(self, backward: _Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if torch_internals.in_backward() or torch_internals.is_traced():
            return backward(tensors, *args, **kwargs)
        self._calls.stop()
        optimized = set(map(id, self._optimized()))
        known = {id(tensor) for each in self._named for tensor in each.tensors}
        if not training.backwards and not (known and known >= optimized):  # as where a layer is lazy
            self._find_weights(may_change=False)
        self._note_updates_by_hand(may_change=False)
        if is_plain_and_real(tensors) and tensors.numel() == 1:
            self._losses.append(float(tensors.detach()) / arithmetic.loss_scale)
        result = backward(tensors, *args, **kwargs)
        by_hand = [each for each in self._named if id(each.tensors[0]) not in optimized]
        if self._note_gradients(by_hand, arithmetic.loss_scale):
            self._calls.watch_all()
        return result

    def _note_gradients(self, named: list[Named], scale: float) -> bool:
        with_gradients = [each for each in named if any(_has_gradient(tensor) for tensor in each.tensors)]
        for each in with_gradients:
            values = each.values(_gradient_of).float() / scale
            self._gradients[each.name] = projection_of(values), sample_of(values).abs()
        return bool(with_gradients)

    def _groups_of(self, optimizer: Any) -> list[tuple[Named, dict[str, Any]]]:
        groups = {id(weight): group for group in optimizer.param_groups for weight in group["params"]}
        return [(each, groups[id(each.tensors[0])]) for each in self._named if id(each.tensors[0]) in groups]

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An optimizer may overwrite the gradients, and Lightning computes them in the closure."""
        self._optimizer_depth += 1
        if self._optimizer_depth > 1 or torch_internals.is_traced():
            return None

        def note() -> None:
            scale = getattr(optimizer, "grad_scale", None)  # that a fused optimizer takes off by itself
            self._note_gradients(
                [each for each, _ in self._groups_of(optimizer)], 1.0 if scale is None else float(scale)
            )

        def noting_closure() -> Any:
            loss = closure()  # type: ignore[misc]
            note()
            return loss

        if not callable(closure := kwargs.get("closure", args[1] if len(args) == 2 else None)):
            note()
            return None
        return (
            (args, kwargs | {"closure": noting_closure}) if "closure" in kwargs else ((args[0], noting_closure), kwargs)
        )

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        self._optimizer_depth -= 1
        if not (self._optimizer_depth or torch_internals.is_traced()):
            groups = self._groups_of(optimizer)
            changed = self._changed([each for each, _ in groups if each.name not in self._gradients])
            updated = [each for each, _ in groups if each.name in self._gradients or each in changed]
            self._note_updates(updated, {each.name: _numbers_in(group) for each, group in groups})

    def _note_updates_by_hand(self, *, may_change: bool = True) -> bool:
        named = [each for each in self._named if each.name in self._gradients and not self._optimizer_depth]
        if not self._changed(named):
            return False
        self._note_updates(named, {}, may_change=may_change)
        return True

    def _changed(self, named: list[Named]) -> list[Named]:
        samples = {each: (sample_of(each.values()), self._samples[each.name]) for each in named}
        are_same = {
            each: torch.isclose(now, before.to(now.device), 0, 0, equal_nan=True).all()
            for each, (now, before) in samples.items()
            if now.shape == before.shape
        }
        answers = zip(are_same, read_at_once(list(are_same.values())), strict=True)
        return [each for each, is_same in answers if not is_same]

    def _note_updates(self, updated: list[Named], settings: dict[str, Any], *, may_change: bool = True) -> None:
        """A step lasts until a parameter is updated again, however many optimizers that takes."""
        steps = self.behaviour.steps
        others: list[Named] = []  # buffers, and averages of weights
        if not updated:
            return
        if not steps or any(each.name in steps[-1].updates for each in updated):
            steps.append(Step(draws=randomness.draws(), settings={WHOLE_STEP: self._settings()}))
            optimized = set(map(id, self._optimized()))
            untrained = [each for each in self._named if each.name not in self._gradients]
            others = self._changed([each for each in untrained if id(each.tensors[0]) not in optimized])
        step, epochs.steps = steps[-1], len(steps)
        step.losses, self._losses = step.losses + self._losses, []
        gradients, updates = {}, {}
        for each in updated + others:
            now = sample_of(values := each.values())
            before, weighting = self._samples[each.name].to(now.device), torch.ones(())
            if each.name in self._gradients:
                gradients[each.name], sizes = self._gradients.pop(each.name)
                step.settings[each.name] = settings.get(each.name, {})
                # Adam makes a full update of a gradient that is only rounding, so those count for little.
                weighting = (sizes / sizes.square().mean().sqrt()).nan_to_num()
            rounding = torch.finfo(values.dtype).eps * (before * weighting).norm()
            updates[each.name] = projection_of((now - before) * weighting, rounding)
            if may_change and each.name in self._first and each not in others:
                each.fill(self._nudged(_near(self._first[each.name].to(values.device, non_blocking=True), len(steps))))
            self._samples[each.name] = sample_of(each.values())
        step.gradients |= sketches_of(gradients)
        step.updates |= sketches_of(updates)
        randomness.begin_step(len(steps))

    def _settings(self) -> dict[str, list[float]]:
        """Those whose effect may lie far beyond a short run."""
        found = {DROPOUT: set(randomness.dropout_rates)}
        if self._clipped_at:
            found["the norm that gradients are clipped at"] = self._clipped_at
        for scheduler in self._all(torch.optim.lr_scheduler.LRScheduler):
            given = {name: vars(scheduler).get(name) for name in inspect.signature(type(scheduler)).parameters}
            for name, values in _numbers_in(given).items():
                words = "the count of steps" if name == "last_epoch" else name
                found.setdefault(f"{words} of its {type(scheduler).__name__}", set()).update(values)
        return {name: sorted(values) for name, values in found.items()}

    def _nudged(self, values: torch.Tensor) -> torch.Tensor:
        if not self._check.nudge:
            return values
        generator = torch.Generator(values.device).manual_seed(len(self.behaviour.steps))
        noise = torch.rand(values.shape, generator=generator, device=values.device) * 2 - 1
        return values + values * noise * self._check.nudge


def _near(first: torch.Tensor, step: int) -> torch.Tensor:
    first = first if first.dtype == torch.float64 else first.float()
    wave = torch.sin(step + torch.arange(len(first), device=first.device).float())
    return torch.where(first.any(), first * (1 + _MOVE_SHARE * wave), wave * _MOVE_FROM_ZERO)


def _has_gradient(tensor: Any) -> bool:
    return tensor.is_leaf and tensor.grad is not None and bool(local(tensor.grad).numel())


def _gradient_of(tensor: Any) -> Any:
    if tensor.grad is None:
        return torch.zeros_like(tensor)
    return tensor.grad.to_dense() if tensor.grad.is_sparse else tensor.grad


def _numbers_in(settings: dict[str, Any]) -> dict[str, list[float]]:
    found = {}
    for name, value in settings.items():
        values = list(value) if isinstance(value, list | tuple | dict) and name != "params" else [value]
        is_number = [isinstance(each, Real | torch.Tensor) and not isinstance(each, bool) for each in values]
        if values and all(is_number) and all(torch.as_tensor(each).numel() == 1 for each in values):
            found[name] = list(map(float, values))
    return found


learning = _Learning()
