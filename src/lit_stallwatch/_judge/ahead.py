"""Starts runs before their turn, where the machine has room for several.

Most of a search is start-ups, checks and rehearsals, which can share a machine. Timed steps can't, so such a run waits
before its training until all the others are over or wait too. Callers ask for each run as usual.
"""

import time
from collections.abc import Callable

from lit_stallwatch._judge.running import Asked, Running
from lit_stallwatch._record.cores import cores_per_rank
from lit_stallwatch._record.machine import free_bytes
from lit_stallwatch._script.trial.record import Footprint

_MOST_PLACES, _CORES_FOR_A_RUN = 6, 2
_GROWTH = 1.5  # times a run's memory so far: a check is made in float32, and a fix may need more
_HOST_SHARE = 0.5  # of its free memory
_POLL_S = 0.02
_IDLE_CORES = 0.25  # that a run which waits may keep busy


class Ahead:
    """`start` is told whether the run must wait before its training."""

    def __init__(self, start: Callable[[Asked, bool], Running]) -> None:
        self._start = start
        self.places = 1  # for runs at once
        self._expected: list[Asked] = []
        self._started: list[Running] = []

    def expect(self, asked: Asked) -> None:
        """It starts beside the next run that is taken, or a later one."""
        self._expected.append(asked)

    def take(self, asked: Asked, start_up_s: float, checking_s: float) -> Running:
        """It is under way or over. A timed run waits that long for others' start-ups and checks, and then ends them."""
        self._end([each for each in self._started if each.waits and (each.run.is_over or not asked.needs_quiet)])
        self._look_at_all()
        running = next((each for each in self._started if each.asked == asked), None) or self._start_now(asked)
        if not running.is_waiting:  # or it would wait for yet another start-up
            self._fill_places(asked)
        if running.waits:
            self._wait_for_quiet(running, start_up_s, checking_s)
        self._started.remove(running)
        running.take_its_turn()
        return running

    @property
    def is_quiet(self) -> bool:
        """A run that waits may have threads or processes that work on."""
        return all(each.cores_while_waiting < _IDLE_CORES for each in self._started)

    def make_way(self, limit_s: float) -> None:
        """For a run that must be alone. Checks get that long to end, and their results are kept."""
        self._expected.clear()
        self._end([each for each in self._started if each.waits])
        deadline = time.monotonic() + limit_s
        while self._look_at_all() and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self._end(self._alive)

    def forget(self) -> None:
        self._expected.clear()
        self._end(self._started)

    def _start_now(self, asked: Asked) -> Running:
        if asked in self._expected:
            self._expected.remove(asked)
        self._end(self._alive[self.places - 1 :])
        return self._begin(asked, waits=asked.needs_quiet and self.places > 1 and bool(self._alive or self._expected))

    def _fill_places(self, taken: Asked) -> None:
        while self._expected and len(self._alive) < self.places and self.places > 1:
            asked = self._expected.pop(0)
            if taken.needs_quiet or not asked.needs_quiet:
                self._begin(asked, waits=asked.needs_quiet)

    def _begin(self, asked: Asked, *, waits: bool) -> Running:
        company, running = self._alive, self._start(asked, waits)
        self._started.append(running)
        for each in [*company, running] if company else ():
            each.has_had_company = True
        return running

    def _wait_for_quiet(self, running: Running, start_up_s: float, checking_s: float) -> None:
        """If the run itself doesn't get that far, another may hold a lock that it needs."""
        began_s = time.monotonic()
        while busy := self._look_at_all():
            if time.monotonic() - began_s > (start_up_s if any(each.waits for each in busy) else checking_s):
                break
            time.sleep(_POLL_S)
        self._end([each for each in (self._alive if running in busy else busy) if each is not running])

    def _look_at_all(self) -> list[Running]:
        """Returns those that are busy."""
        for each in self._started:
            each.look()
        return [each for each in self._started if not each.is_idle]

    @property
    def _alive(self) -> list[Running]:
        return [each for each in self._started if not each.run.is_over]

    def _end(self, runs: list[Running]) -> None:
        for each in list(runs):
            self._started.remove(each)
            each.close()


def places_for(footprints: list[Footprint | None]) -> int:
    """From those of the runs so far. The first had the machine to itself."""
    if not (known := [each for each in footprints if each]) or len(known) < len(footprints):
        return 1
    on_gpu = known[0].spare_gpu_bytes / max(each.gpu_bytes for each in known)
    on_host = _HOST_SHARE * free_bytes() / max(each.host_bytes for each in known)
    by_memory = int(min(on_gpu, on_host) / _GROWTH)
    return max(min(by_memory, cores_per_rank(1, 1) // _CORES_FOR_A_RUN, _MOST_PLACES), 1)
