"""The fixes. Each is a file with a `Fix`, and a line in `FIXES`. Findings, the log and `tune` all go by that list."""

from lit_stallwatch._fixes.fix import Fix
from lit_stallwatch._fixes.loader.index_by_batch import IndexByBatch
from lit_stallwatch._fixes.loader.num_workers import NumWorkers
from lit_stallwatch._fixes.loader.persistent_workers import PersistentWorkers
from lit_stallwatch._fixes.loader.pin_memory import PinMemory
from lit_stallwatch._fixes.loader.prefetch_factor import PrefetchFactor
from lit_stallwatch._fixes.settings.anomaly_mode import AnomalyMode
from lit_stallwatch._fixes.settings.attention import Attention
from lit_stallwatch._fixes.settings.batch_size import BatchSize
from lit_stallwatch._fixes.settings.channels_last import ChannelsLast
from lit_stallwatch._fixes.settings.compile import Compile
from lit_stallwatch._fixes.settings.cuda_graphs import CudaGraphs
from lit_stallwatch._fixes.settings.cudnn_benchmark import CudnnBenchmark
from lit_stallwatch._fixes.settings.deterministic import Deterministic
from lit_stallwatch._fixes.settings.fused_optimizer import FusedOptimizer
from lit_stallwatch._fixes.settings.grad_in_eval import GradInEval
from lit_stallwatch._fixes.settings.launch_blocking import LaunchBlocking
from lit_stallwatch._fixes.settings.mixed_precision import MixedPrecision
from lit_stallwatch._fixes.settings.set_to_none import SetToNone
from lit_stallwatch._fixes.settings.tf32 import Tf32
from lit_stallwatch._fixes.settings.threads import Threads
from lit_stallwatch._fixes.settings.unused_gpu import UnusedGpu
from lit_stallwatch._fixes.syncs.fill_element import FillElement
from lit_stallwatch._fixes.syncs.keep_on_device import KeepOnDevice
from lit_stallwatch._fixes.syncs.log_a_tensor import LogATensor
from lit_stallwatch._fixes.syncs.make_on_device import MakeOnDevice
from lit_stallwatch._fixes.syncs.no_progress_bar import NoProgressBar
from lit_stallwatch._fixes.syncs.non_blocking import NonBlocking

FIXES: list[Fix] = [
    AnomalyMode(),
    LaunchBlocking(),
    CudnnBenchmark(),
    GradInEval(),
    UnusedGpu(),
    Threads(),
    Tf32(),
    MixedPrecision(),
    ChannelsLast(),
    FusedOptimizer(),
    SetToNone(),
    Attention(),
    Deterministic(),
    CudaGraphs(),  # before Compile: they have one subject, and the first that applies is shown
    Compile(),
    BatchSize(),
    PrefetchFactor(),  # before NumWorkers, which is the advice where nothing else applies
    NumWorkers(),
    PersistentWorkers(),
    PinMemory(),
    IndexByBatch(),
    KeepOnDevice(),
    NonBlocking(),
    MakeOnDevice(),
    FillElement(),
    NoProgressBar(),
    LogATensor(),
]


def fix_named(name: str | None) -> Fix | None:
    return next((fix for fix in FIXES if fix.name == name), None)
