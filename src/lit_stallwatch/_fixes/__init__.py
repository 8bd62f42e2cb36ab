"""The fixes. Each is a file with a `Fix`, and a line here. Findings, the log and `tune` all go by `FIXES`."""

from pkgutil import resolve_name

from lit_stallwatch._fixes.fix import Fix

_CLASSES = [
    "settings.anomaly_mode:AnomalyMode",
    "settings.launch_blocking:LaunchBlocking",
    "settings.cudnn_benchmark:CudnnBenchmark",
    "settings.cudnn_attention:CudnnAttention",
    "settings.grad_in_eval:GradInEval",
    "settings.unused_gpu:UnusedGpu",
    "settings.threads:Threads",
    "settings.tf32:Tf32",
    "settings.mixed_precision:MixedPrecision",
    "settings.channels_last:ChannelsLast",
    "settings.fused_optimizer:FusedOptimizer",
    "settings.set_to_none:SetToNone",
    "settings.attention:Attention",
    "settings.deterministic:Deterministic",
    "settings.graphed:Graphed",
    "settings.cuda_graphs:CudaGraphs",  # before Compile: they have one subject, and the first that applies is shown
    "settings.compile:Compile",
    "wasted_work.recompute:KeepActivations",
    "wasted_work.optimizer_groups:MergeGroups",
    "loader.prefetch_factor:PrefetchFactor",  # before NumWorkers, which is the advice where nothing else applies
    "loader.num_workers:NumWorkers",
    "loader.persistent_workers:PersistentWorkers",
    "loader.pin_memory:PinMemory",
    "loader.index_by_batch:IndexByBatch",
    "syncs.keep_on_device:KeepOnDevice",
    "syncs.non_blocking:NonBlocking",
    "syncs.make_on_device:MakeOnDevice",
    "syncs.fill_element:FillElement",
    "syncs.no_progress_bar:NoProgressBar",
    "syncs.log_a_tensor:LogATensor",
]
FIXES: list[Fix] = [resolve_name(f"{__name__}.{name}")() for name in _CLASSES]


def fix_named(name: str | None) -> Fix | None:
    return next((fix for fix in FIXES if fix.name == name), None)
