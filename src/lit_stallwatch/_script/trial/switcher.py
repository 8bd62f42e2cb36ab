"""The probe of a live trial. It switches fixes on and off in the running job as it is asked, and times their steps."""

import gc
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import msgspec
import torch

from lit_stallwatch._fixes import FIXES
from lit_stallwatch._fixes.fix import Advised, Fix
from lit_stallwatch._record.device import shapes_in
from lit_stallwatch._record.probe import AfterStep, LoopState, NextCall, Probe, Stage
from lit_stallwatch._script.request import Request
from lit_stallwatch._script.steps.counter import stop_script
from lit_stallwatch._script.steps.module_calls import ModuleCalls
from lit_stallwatch._script.trial import record
from lit_stallwatch._script.trial.feeder import feeder
from lit_stallwatch._script.trial.forward_calls import call_in_place_of_forward, model_behind
from lit_stallwatch._script.trial.record import Block
from lit_stallwatch._script.trial.training import training
from lit_stallwatch._script.trial.training_end import note_error
from lit_stallwatch._store.folder import whole_file
from lit_stallwatch._torch import loader_internals, torch_internals
from lit_stallwatch._torch.live_job import LiveJob
from lit_stallwatch._torch.patches import lasting

_FIRST_STEPS = 2  # in which the `Recorder` looks at it
_WATCHED_STEPS, _MOST_SHAPES = 6, 4  # in which its models and its loader are found, and that graphs can serve in those
_POLL_S = 0.002


class Switcher(Probe):
    _blocks_done = 0  # in this process: a script may fit several times

    def __init__(self, stage: Stage, request: Request) -> None:
        super().__init__(stage)
        self._request = request
        self._on: dict[Fix, tuple[Advised, ExitStack]] = {}  # in the order of switching
        self._models: dict[int, torch.nn.Module] = {}
        self._shapes: dict[int, dict[int, list[object]]] = {}  # that each model is given, by step
        self._calls, self._hooks = ModuleCalls(self._note_model), ExitStack()
        self._waits = self._do_blocks()
        self._step = self._due_step = 0
        self._has_several_shapes = False  # each of which may have to warm up
        self._spent_s = 0.0  # in steps
        self._since_s: float | None = None  # None between epochs

    def step(self, loop: LoopState) -> NextCall:
        if loop.entry.name != "train":
            self._stop_clock()
            return NextCall()
        self._step, self._since_s = loop.steps, self._since_s or self._now_s()
        if loop.steps >= self._due_step:
            try:
                self._due_step = loop.steps + next(self._waits)
            except Exception as error:  # of a fix
                note_error(self._request, error)
                stop_script(self.stage, self._request)
        return NextCall(self._due_step)

    def end_step(self, then: AfterStep, *, whole: bool) -> None:
        if then is not AfterStep.STEP:
            self._stop_clock()

    def close(self) -> None:
        self._stop_watching()
        self._switch_off(list(self._on))
        feeder.forget_fetches()

    def _note_model(self, module: torch.nn.Module) -> None:
        module, caller = model_behind(module)
        if id(module) not in self._models and not loader_internals.is_making_a_batch():
            if caller:
                call_in_place_of_forward(module, lasting)
            self._models[id(module)], self._shapes[id(module)] = module, defaultdict(list)
            if not torch_internals.has_compiled_part(module):  # where a hook would change what runs
                self._hooks.enter_context(module.register_forward_pre_hook(self._note_shapes, with_kwargs=True))

    def _note_shapes(self, module: torch.nn.Module, *given: object) -> None:
        steps = self._shapes.get(id(module), defaultdict(list))  # a copy of the model has the hook too
        steps[self._step] += shapes_in(given)

    def _stop_watching(self) -> None:
        self._calls.stop()
        self._hooks.close()

    def _do_blocks(self) -> Iterator[int]:
        """Yields the number of steps after which it wants to go on."""
        yield _FIRST_STEPS
        self._calls.watch_all()
        yield from [1] * (_WATCHED_STEPS - 1)
        yield from self._steps_to_an_update(1)
        self._stop_watching()
        gc.freeze()  # so that a collection at each switch is quick
        counts = {key: len(set(map(tuple, steps.values()))) for key, steps in self._shapes.items()}
        varying = [key for key, count in counts.items() if count > _MOST_SHAPES]
        self._has_several_shapes = max(counts.values(), default=0) > 1
        job = LiveJob(list(self._models.values()), training.optimizers, {}, [self._models[key] for key in varying])
        while True:
            block = self._next_block()
            self._switch(job, {fix: block.fixes[fix.name] for fix in FIXES if fix.name in block.fixes})
            feeder.feed(job.loader_keywords, is_ready=block.has_ready_batches)
            yield from self._warm_up(block.warm_up_steps)
            if block.has_ready_batches:
                feeder.feed(job.loader_keywords, is_ready=True)
            first_step, before_s = self._step, self._read_clock()
            yield from self._steps_to_an_update(block.steps)
            self._answer((self._read_clock() - before_s) * 1e3 / (self._step - first_step))

    def _steps_to_an_update(self, fewest: int) -> Iterator[int]:
        """Where gradients are accumulated, steps with an update take longer than the others."""
        if fewest > 1:
            yield fewest - 1
        while True:
            updates = training.updates
            yield 1
            if training.updates > updates or not training.has_optimizer:
                return

    def _warm_up(self, fewest_steps: int) -> Iterator[int]:
        """Ranks would not agree on when a fix has warmed up."""
        yield from self._steps_to_an_update(fewest_steps)
        if self.stage.output.ranks.world_size > 1:
            if self.stage.device.type == "cuda":
                yield from self._steps_to_an_update(record.USUAL_WARM_UP_STEPS)
            return
        last_step = self._step + record.MOST_WARM_UP_STEPS
        while any(fix.is_warming_up() for fix in self._on) and self._step < last_step:
            yield from self._steps_to_an_update(record.READY_BATCHES if self._has_several_shapes else 1)

    def _switch(self, job: LiveJob, wanted: dict[Fix, Advised]) -> None:
        are_on = {fix: advised for fix, (advised, _) in self._on.items()}
        changed = [fix for fix in are_on | wanted if are_on.get(fix) != wanted.get(fix)]
        if all(fix.leaves_the_model_alone for fix in changed):
            self._switch_off([fix for fix in changed if fix in are_on])
        else:
            self._switch_off(list(are_on))
            gc.collect()
            torch.cuda.empty_cache()  # of the graphs that have gone
        for fix in sorted((fix for fix in wanted if fix not in self._on), key=lambda each: each.intrusion):
            self._on[fix] = wanted[fix], (undo := ExitStack())
            undo.enter_context(fix.applied(job, wanted[fix]))

    def _switch_off(self, fixes: list[Fix]) -> None:
        for fix in reversed(fixes):
            self._on.pop(fix)[1].close()

    def _next_block(self) -> Block:
        path = Path(self._request.scratch, record.BLOCK.format(Switcher._blocks_done))
        while not path.exists():
            time.sleep(_POLL_S)
        return msgspec.msgpack.decode(path.read_bytes(), type=Block)

    def _answer(self, step_ms: float) -> None:
        if not self.stage.output.rank:
            with whole_file(Path(self._request.scratch, record.STEP_MS.format(Switcher._blocks_done))) as file:
                file.write(msgspec.msgpack.encode(step_ms))
        Switcher._blocks_done += 1

    def _read_clock(self) -> float:
        self._stop_clock()
        self._since_s = time.perf_counter()
        return self._spent_s

    def _stop_clock(self) -> None:
        if self._since_s is not None:
            self._spent_s, self._since_s = self._spent_s + self._now_s() - self._since_s, None

    def _now_s(self) -> float:
        if self.stage.device.type == "cuda":
            torch.cuda.synchronize(self.stage.device)
        return time.perf_counter()
