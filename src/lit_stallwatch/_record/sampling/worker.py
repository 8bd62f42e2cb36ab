"""Reaches inside a DataLoader's workers, whether they are forked, spawned or persistent.

Each iterator gets a mailbox in shared memory, which goes to its workers with a wrapper of `worker_init_fn`. The
user's loader isn't changed. A worker looks at the mailbox once for each batch, and samples itself when it is asked to.
"""

import math
import multiprocessing.context
import os
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from multiprocessing.sharedctypes import RawArray
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace
from torch.utils.weak import WeakIdKeyDictionary

from lit_stallwatch._model.samples import Line, Samples, WorkerSamples
from lit_stallwatch._model.steps import Part
from lit_stallwatch._record.cores import allowed_cores
from lit_stallwatch._record.sampling.pipelines import Pipelines
from lit_stallwatch._record.sampling.stacks import StackSampler, compacted, cpu_clock, stack_of
from lit_stallwatch._record.signals import pass_on_signals, suppress_own
from lit_stallwatch._torch import loader_internals
from lit_stallwatch._torch.patches import Patches

_Answer = TypeVar("_Answer")
_SAMPLES, _STACK = 0, 1  # the two things that a worker can be asked for
_ANSWER_BYTES = 16 << 10  # room for some hundreds of stacks, and little of a container's 64 MB of shared memory
_MAX_SAMPLED_BATCHES = 50
_IDLE_POLL_S = 0.1  # how soon the sampler of an idle worker sees that its window has closed
LISTEN_S = 1.0  # how soon a worker that is stuck says where

mailboxes = WeakIdKeyDictionary()  # each iterator's `Mailbox`


class Mailbox:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        # The number of the latest request of each kind. That for samples is negative once its window has closed.
        self.requests: Any = RawArray("q", 2)
        self._answers: Any = RawArray("c", 2 * workers * _ANSWER_BYTES)

    def ask_for_samples(self, *, wanted: bool) -> None:
        """A worker samples until they are no longer `wanted`, but for one batch at least."""
        latest = self.requests[_SAMPLES]
        self.requests[_SAMPLES] = -abs(latest) if not wanted else latest if latest > 0 else 1 - latest

    def ask_for_stacks(self) -> None:
        self.requests[_STACK] += 1

    def samples(self) -> list[WorkerSamples]:
        return list(filter(None, (self._read(_SAMPLES, worker, WorkerSamples) for worker in range(self.workers))))

    def stacks(self) -> list[list[Line] | None]:
        """An empty stack for a worker that is idle, and None for one that hasn't answered."""
        return [self._read(_STACK, worker, list[Line]) for worker in range(self.workers)]

    def answer(self, kind: int, worker: int, request: int, value: object) -> bool:
        """Says whether it fitted."""
        data, start = zlib.compress(msgspec.msgpack.encode((request, value)), 1), (2 * worker + kind) * _ANSWER_BYTES
        if len(data) <= _ANSWER_BYTES:
            self._answers[start : start + len(data)] = data
        return len(data) <= _ANSWER_BYTES

    def _read(self, kind: int, worker: int, as_type: type[_Answer]) -> _Answer | None:
        start = (2 * worker + kind) * _ANSWER_BYTES
        with suppress(zlib.error, msgspec.DecodeError):  # there is none, or zlib's checksum shows it half written
            data = zlib.decompress(self._answers[start : start + _ANSWER_BYTES])
            request, value = msgspec.msgpack.decode(data, type=tuple[int, msgspec.Raw])
            return msgspec.msgpack.decode(value, type=as_type) if request == abs(self.requests[kind]) else None
        return None


def reach_workers(patches: Patches) -> None:
    """Gives a mailbox to each iterator with workers that is made until `patches` is closed."""

    def with_mailbox(iterator: Any, workers: int, init: Callable[[int], None] | None) -> Any:
        with suppress_own(Exception):  # no shared memory or no file descriptor to spare: the loader works without us
            mailboxes[iterator] = mailbox = Mailbox(workers)
            return _WorkerInit(mailbox, init)
        return init

    loader_internals.wrap_worker_init(patches, with_mailbox)


class _WorkerInit:
    def __init__(self, mailbox: Mailbox, init: Callable[[int], None] | None) -> None:
        self._mailbox, self._init, self._parent = mailbox, init, os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        """Shared memory can be pickled only for a process that is being started."""
        return vars(self) | ({} if multiprocessing.context.get_spawning_popen() else {"_mailbox": None})

    def __call__(self, worker: int) -> None:
        if self._mailbox and os.getpid() != self._parent and not _listeners:
            with suppress(RuntimeError):  # no thread can be started
                _listeners.append(_Listener(self._mailbox, worker))
        if self._init is not None:
            self._init(worker)


class _Listener:
    """Lives in a worker for as long as that does. A failure of its own ends the sampling, and never the batch."""

    def __init__(self, mailbox: Mailbox, worker: int) -> None:
        self._mailbox, self._worker, self._thread = mailbox, worker, threading.get_ident()
        self._sampler: StackSampler | None = None
        self._request = self._stack_request = self._batches = 0
        self._sending_before_s = 0.0
        self._depth = 0  # a dataset may fetch from a DataLoader of its own
        self._pipelines = Pipelines()
        self._wake, self._fetching = threading.Event(), threading.Event()
        threading.Thread(target=self._listen, name="stallwatch-sampler", daemon=True).start()
        loader_internals.wrap_fetch(self._fetch_in_worker)

    def _fetch_in_worker(self, fetch: Callable[..., Any], *args: Any) -> Any:
        request = abs(self._mailbox.requests[_SAMPLES])
        if asked := not self._depth and request != self._request:
            self._request = request
            self._guarded(self._start)
        self._depth += 1
        if self._sampler:
            self._fetching.set()
        try:
            with self._pipelines.learning() if asked else nullcontext():
                return fetch(*args)
        finally:
            self._depth -= 1
            if self._sampler and not self._depth:
                self._fetching.clear()
                self._guarded(self._send_samples)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._sampler = None
            pass_on_signals(error)

    def _start(self) -> None:
        self._batches, self._sending_before_s = 0, _sending_s()
        depth = partial(getattr, self, "_depth")
        self._sampler = StackSampler(
            depth, lambda fetching: (Part.DATA_WAIT, None) if fetching else None, self._pipelines, "_fetch_in_worker"
        )
        self._wake.set()

    def _send_samples(self) -> None:
        """Before the batch is handed over, so that whoever has the batch can read them."""
        assert self._sampler
        self._batches += 1
        samples, sending_ms = self._sampler.samples(), (_sending_s() - self._sending_before_s) * 1e3
        if self._batches >= _MAX_SAMPLED_BATCHES or self._mailbox.requests[_SAMPLES] < 0:
            self._sampler = None
        # The latest batch hasn't been sent yet, but the one before the first may have been while it was fetched.
        found = WorkerSamples(self._batches, sending_ms, sorted(allowed_cores()), compacted(samples))
        while not self._mailbox.answer(_SAMPLES, self._worker, self._request, found):
            found = replace(found, samples=_shallower(found.samples))

    def _listen(self) -> None:
        while True:
            self._wake.wait(LISTEN_S)
            self._wake.clear()
            self._guarded(self._sample_or_answer)

    def _sample_or_answer(self) -> None:
        def is_over() -> bool:
            self._send_stack()
            self._fetching.wait(_IDLE_POLL_S)
            return self._sampler is not sampler or (not self._depth and self._mailbox.requests[_SAMPLES] < 0)

        if sampler := self._sampler:
            sampler.run(time.sleep, is_over)
            if self._sampler is sampler:
                self._sampler = None
        self._send_stack()

    def _send_stack(self) -> None:
        if (request := self._mailbox.requests[_STACK]) != self._stack_request:
            stack, self._stack_request = stack_of(self._thread, loader_internals.WORKER_LOOP), request
            idle = not self._depth and bool(stack) and stack[-1].module == "multiprocessing.queues"
            self._mailbox.answer(_STACK, self._worker, request, [] if idle else stack)


_listeners: list[_Listener] = []  # this worker's one, though a DataPipe's `worker_init_fn` is wrapped twice


def _sending_s() -> float:
    """The processor time of the threads that pickle batches and copy them to shared memory."""
    feeders = [each.ident for each in threading.enumerate() if each.name == "QueueFeederThread" and each.ident]
    return sum(cpu_clock(thread)() for thread in feeders) if hasattr(time, "pthread_getcpuclockid") else 0.0


def _shallower(samples: Samples) -> Samples:
    """Fewer stacks with the same total: each keeps the outer two thirds of its frames, where the user's lines are."""
    cut = [
        replace(each, lines=each.lines[math.ceil(len(each.lines) / 3) :], image_size=None) for each in samples.stacks
    ]
    if cut == samples.stacks:
        raise ValueError("the samples can't be made to fit")
    return compacted(replace(samples, stacks=cut))
