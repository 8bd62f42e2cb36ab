"""The cores that a rank has, and how much of their time its loader's workers take."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_WORKER_NAME = "pt_data_worker"  # as torch names its workers' processes
_MAX_CORES_OF_ONE_THREAD = 1.3  # with its helpers
_MAX_CORES_OF_OUR_THREADS = 0.1


def allowed_cores() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def cores_per_rank(ranks_here: int, ranks_on_these_cores: int, cores: frozenset[int] | None = None) -> int:
    """Returns the cores that one rank can count on. If each rank is bound to its own, they are not divided again."""
    allowed = len(cores or allowed_cores())
    machine = min([max(os.cpu_count() or 1, allowed), *map(_limit_in, control_groups("cpu"))])
    return max(int(min(allowed / max(ranks_on_these_cores, 1), machine / max(ranks_here, 1))), 1)


def control_groups(controller: str) -> list[Path]:
    """Returns the folders of this process's control groups and their parents, for cgroup v1 or v2."""
    groups = []
    with suppress(FileNotFoundError):  # not Linux
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups += [_CGROUPS / controllers / group for group in (own, *own.parents)]
    return groups


def _limit_in(group: Path) -> float:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(FileNotFoundError, PermissionError):
            quota, period = " ".join((group / name).read_text() for name in files).split()
            return int(quota) / int(period) if quota.isdecimal() else math.inf
    return math.inf


class WorkerClock:
    """Measures the processor time that a DataLoader's workers take, from now on."""

    def __init__(self) -> None:
        self._before = _worker_threads_s()

    def batch_interval_ms(self, workers: int, batches: int) -> float | None:
        """Returns the time between batches that the workers could achieve, or None if it can't be measured.

        Only processor time counts, so time that they spend waiting, as for a disk, is left out.
        """
        after = _worker_threads_s()
        if len(after) < workers or after.keys() != self._before.keys() or batches < 1:
            return None
        # One thread makes a worker's batches and another sends them, so the busier of the two sets its pace.
        busy_s = [
            max(seconds - self._before[worker].get(thread, 0) for thread, seconds in threads.items())
            for worker, threads in after.items()
        ]
        return sum(sorted(busy_s)[-workers:]) * 1e3 / batches / workers


def _worker_threads_s() -> dict[int, dict[int, float]]:
    """Returns the processor seconds that each thread of each DataLoader worker has used, by process and thread id."""
    import psutil

    found = {}
    for worker in worker_processes():
        with suppress(psutil.Error):  # the process has just ended
            found[worker.pid] = {each.id: each.user_time + each.system_time for each in worker.threads()}
    return found


def worker_processes() -> list[Any]:
    import psutil

    workers = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # the process has just ended
            if child.name() == _WORKER_NAME:
                workers.append(child)
    return workers


class BusyCores:
    """How many cores this process has kept busy since now. Use it on the loop's thread."""

    def __init__(self) -> None:
        self._began_s, self._process_s, self._loop_s = time.monotonic(), time.process_time(), time.thread_time()

    def fill_all(self, operator_threads: int) -> bool:
        """Whether it leaves no core free: on the whole, or in the part of each step in which its operators run."""
        elapsed_s, cores = max(time.monotonic() - self._began_s, 1e-9), len(allowed_cores())
        busy = (time.process_time() - self._process_s) / elapsed_s
        beside_the_loop = busy - (time.thread_time() - self._loop_s) / elapsed_s
        has_thread_on_each = operator_threads >= cores > 1 and beside_the_loop > _MAX_CORES_OF_OUR_THREADS
        return has_thread_on_each or busy > max(cores - 1, _MAX_CORES_OF_ONE_THREAD)
