"""The switches and the memory that a job runs with. These are journal entries: add fields only with a default."""

from msgspec import Struct


class Settings(Struct, frozen=True, tag=True):
    """As they were during one window."""

    loop: str
    launch_blocking: bool
    tf32: bool  # for matrix products
    cudnn_benchmark: bool
    deterministic: bool
    threads: int  # of torch's operators
    cores: float  # that this rank has
    idle_gpu: str | None  # the name of a GPU that torch could use, for a loop that runs on the CPU
    compiles: bool  # torch.compile can work here


class SettingSources(Struct, frozen=True, tag=True):
    """More of the user's files that make a setting or an optimizer, as they were when the job ran."""

    files: dict[str, str]


class MemoryLimits(Struct, frozen=True, tag=True):
    """In MiB. A later entry for the loop replaces an earlier one."""

    loop: str
    device_free: float | None  # with what torch has reserved and not handed out
    host_free: float  # this rank's share
    steps_left: int | None  # 0 once the loop has ended
