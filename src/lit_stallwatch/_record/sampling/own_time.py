"""Tells a line's own time from a pause that only happens to fall on it.

A thread uses no processor time while it sleeps. Nor does it while it waits for a core, or while its process, container
or virtual machine is paused. The clocks can't tell these apart, but the thread's state can.
"""

import sys
import threading
from contextlib import suppress
from pathlib import Path

from lit_stallwatch._model.samples import Tick

_ASLEEP = (b"S", b"D")
# How often the sampler gives up its core for any sample: for its nap, and to get the interpreter lock after the nap and
# after reading the state.
_USUAL_YIELDS = 3


class OwnTime:
    """Made on the thread that is sampled, and called on the sampler's. Off Linux, it takes nothing out."""

    def __init__(self) -> None:
        self._status = Path(f"/proc/self/task/{threading.get_native_id()}/stat")
        self._was_asleep, self._yields = False, 0

    def without_pauses(self, tick: Tick, nap_s: float) -> Tick:
        """Call it straight after the sample, for which the sampler had meant to sleep for `nap_s`."""
        if not (state := self._state()):
            return tick
        idle_ms, was_asleep, self._was_asleep = max(tick.ms - tick.cpu_ms, 0), self._was_asleep, state in _ASLEEP
        # A sampler that is late may have been paused too, so all of its time counts only between two sleeps.
        asleep_ms = 0.0 if not self._was_asleep else idle_ms if was_asleep else min(idle_ms, nap_s * 1e3)
        # A call that keeps the interpreter lock has ended by the time of the sample. It may have waited or not.
        unseen_ms = min(idle_ms - asleep_ms, self._locked_out_ms())
        return tick._replace(ms=tick.ms - idle_ms + asleep_ms + unseen_ms, cpu_ms=tick.cpu_ms + unseen_ms)

    def _state(self) -> bytes | None:
        with suppress(OSError):
            return self._status.read_bytes().rpartition(b") ")[2][:1]
        return None

    def _locked_out_ms(self) -> float:
        """A thread that waits for the interpreter lock wakes up once in each switch interval. A paused one does not."""
        import resource

        before, self._yields = self._yields, resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        return max(self._yields - before - _USUAL_YIELDS, 0) * sys.getswitchinterval() * 1e3
