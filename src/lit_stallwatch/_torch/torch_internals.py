"""Every private torch call. tests/torch/test_internals.py notices when one of them changes."""

import gc
import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial, wraps
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler
from torch.autograd import profiler_legacy
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten
from torch.utils.hooks import RemovableHandle

from lit_stallwatch._torch.patches import Around, Patches, lasting

# A span in the trace that costs a tenth of what `record_function` does.
fast_mark: Callable[[str], AbstractContextManager[Any]] = torch._C._profiler._RecordFunctionFast
sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr
no_torch_function: Callable[[], AbstractContextManager[Any]] = torch._C.DisableTorchFunction
recording_here: Callable[[], bool] = torch.autograd._profiler_enabled  # whether a profiler records on this thread
# Switches the recording of operations on or off for this thread. A running profiler keeps running either way.
record_operations: Callable[[bool], None] = torch.autograd._enable_record_function
COMPILED_CALL = "_compiled_call_impl"  # the attribute that a module calls in place of its hooks and `forward`
REPLICATE = "_replicate_for_data_parallel"
gradient_hooks: Callable[[torch.Tensor], Any] = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
NEW_HOOK: CodeType = RemovableHandle.__init__.__code__  # it is given the `hooks_dict` that the hook is about to join
# Those that nearly every operator takes.
USUAL_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)

# Waits that the sync debug mode doesn't warn of: (owner, attribute, the name that users know it by).
SILENT_WAITS = [
    (owner, name, known_as)
    for owner, name, known_as in [
        (torch._C, "_cuda_synchronize", "torch.cuda.synchronize"),
        (torch._C, "_cuda_emptyCache", "torch.cuda.empty_cache"),
        (torch._C, "_accelerator_synchronizeDevice", "torch.accelerator.synchronize"),
        (torch._C, "_accelerator_emptyCache", "torch.accelerator.empty_cache"),
        (torch.cuda.Event, "synchronize", "Event.synchronize"),
    ]
    if hasattr(owner, name)
]
# Calls through `torch.ops`: (owner, attribute).
OPERATOR_CALLS = [(torch._ops.OpOverload, "__call__"), (torch._ops.OpOverloadPacket, "__call__")]
# What `F.dropout` and its like call: (owner, attribute).
DROPOUTS = [(torch._VF, name) for name in ("dropout", "dropout_", "feature_dropout", "feature_dropout_")]
# What `torch.save` writes inside, as a context manager, however the job has imported it: (owner, attribute).
SAVE_WRITER = torch.serialization, "_open_zipfile_writer"
RUNS_BACKWARD = "_engine_run_backward"  # the innermost function of a thread that is in a backward pass
# The methods with which any torch profiler starts: (owner, attribute).
PROFILER_STARTS = [
    (autograd_profiler.profile, "_prepare_trace"),
    (profiler_legacy.profile, "__enter__"),
    (autograd_profiler.emit_nvtx, "__enter__"),
    (autograd_profiler.emit_itt, "__enter__"),
]


def profiler_in_use() -> bool:
    if recording_here() or autograd_profiler._is_profiler_enabled:
        return True
    # A scheduled profiler sets neither flag during its warm-up. Searching for one is slow, so that is done only if
    # torch's step tracker shows that a profiler has been made.
    if "ProfilerStep" not in autograd_profiler.KinetoStepTracker._step_dict:
        return False
    kind = autograd_profiler.profile
    return any(type(other) is kind and other.entered and not other.kineto_results for other in gc.get_referrers(kind))


def new_profiler(activities: list[Any], *, sync_records: bool) -> torch.profiler.profile:
    """Makes a profiler, without leaving the entry in torch's step tracker that `profiler_in_use` looks for."""
    steps = autograd_profiler.KinetoStepTracker._step_dict
    known = "ProfilerStep" in steps
    config = torch._C._profiler._ExperimentalConfig(enable_cuda_sync_events=sync_records)  # type: ignore[call-arg]
    profiler = torch.profiler.profile(activities=activities, record_shapes=True, experimental_config=config)
    if not known:
        steps.pop("ProfilerStep", None)
    return profiler


def has_finished(started: Any) -> bool:
    """Whether a profiler has stopped. `started` is the object on which one of PROFILER_STARTS was called."""
    return getattr(started, "kineto_results", True) is not None


def end_session(profiler: torch.profiler.profile) -> None:
    """Ends a profiler's session from a thread other than its own.

    A thread can stop only what it has started, so this starts the profiler here first. Older torch raises otherwise.
    """
    inner: Any = profiler.profiler
    torch.autograd._enable_profiler(inner.config(), inner.kineto_activities)
    drop_recording()


def drop_recording() -> None:
    """Stops the profiler that records on this thread, and keeps none of its events."""
    torch.autograd._disable_profiler()


def renew_session(profiler: torch.profiler.profile) -> None:
    """Gives a profiler a new session after another thread has ended its own. Stopping it with none would crash."""
    profiler.profiler._prepare_trace()  # type: ignore[union-attr]


def skip_parsing(profiler: torch.profiler.profile) -> None:
    """Stops older torch from making a Python object of each event at the stop.

    That is slow, and the export needs none.
    """
    profiler.profiler._parse_kineto_results = lambda *_, **__: []  # type: ignore[union-attr,method-assign]


def has_device_events(profiler: torch.profiler.profile) -> bool:
    """Whether a profiler that has stopped recorded anything on a GPU."""
    events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    return any(event.device_type() == torch.autograd.DeviceType.CUDA for event in reversed(events))


def forget_trace(profiler: torch.profiler.profile) -> None:
    """Frees the profiler's events now, and clears the flag that a signal during the stop would have left set."""
    profiler.profiler = None
    autograd_profiler._set_is_profiler_enabled(False)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_partial_backward() -> bool:
    """Whether the running pass is for chosen tensors, as that of `autograd.grad` is."""
    return not torch.autograd._is_checkpoint_valid()


def watch_for_gradient_readers(tensor: torch.Tensor) -> Callable[[], bool]:
    """Gives a test of whether it has got a hook, or retains its gradient. The test doesn't keep it alive."""
    tensor.register_hook(lambda _: None).remove()  # makes the dictionary, which outlives the tensor
    hooks, alive = tensor._backward_hooks, weakref.ref(tensor)
    return lambda: bool(hooks) or getattr(alive(), "retains_grad", False)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def compile_callbacks() -> tuple[list[Any], list[Any]] | None:
    """Returns dynamo's lists of callbacks for the start and end of a compile, or None if it hasn't been imported."""
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    return handler and (handler.start_callbacks, handler.end_callbacks)


def hide_from_compiler(seen: set[str]) -> None:
    """Tells dynamo not to compile our functions, which it would try where a hook runs between two graphs.

    `seen` holds the modules that have been handled already, and is updated.
    """
    skip = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
    if skip is None:
        return
    for name in [name for name in list(sys.modules) if name.startswith("lit_stallwatch.") and name not in seen]:
        seen.add(name)
        homes = (name, "lit_stallwatch")  # the callbacks go by their public path
        owned = [value for value in vars(sys.modules[name]).values() if getattr(value, "__module__", None) in homes]
        members = [member for value in owned if inspect.isclass(value) for member in vars(value).values()]
        codes = [value.__code__ for value in owned + members if inspect.isfunction(value)]
        for code in codes:
            skip(code)
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def remove_function_mode(mode: Any) -> None:
    """Removes a function mode from anywhere in torch's stack, as the loop's body may have entered others since."""
    stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class defines `__torch_dispatch__`, as fake and distributed tensors do.

    Even asking such a tensor whether it is pinned would run that code.
    """
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_key(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def as_its_parts(op: Any) -> Callable[..., Any] | None:
    """Returns a function that runs a composite operator as the operators it is made of, or None for other operators.

    It is needed in inference mode, where a composite operator reaches a dispatch mode whole.
    """
    key = torch._C.DispatchKey.CompositeImplicitAutograd  # type: ignore[attr-defined]
    if not torch._C._dispatch_has_kernel(op.name()) or not op.has_kernel_for_dispatch_key(key):
        return None
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return partial(op._op_dk, key) if has_kernel(key) and not has_kernel("CPU") else None


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns all the arguments of an operator's call by name, with the defaults filled in."""
    schema = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return {**defaults, **dict(zip((argument.name for argument in schema), args, strict=False)), **kwargs}


def add_summary(writer: Any, summary: Any, step: int) -> None:
    """Gives a `SummaryWriter` many scalars as one event, which costs a tenth of one event each."""
    writer._get_file_writer().add_summary(summary, step)


def has_members(module: torch.nn.Module) -> bool:
    """Whether it has parameters or modules of its own. None of its code is run."""
    return bool(vars(module).get("_parameters") or vars(module).get("_modules"))


def has_own_weights(module: torch.nn.Module) -> bool:
    return bool(vars(module).get("_parameters"))


def replicas_of(module: torch.nn.Module) -> int | None:
    """The number of ranks over which a data-parallel wrapper averages its gradients. None for any other module."""
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if kinds & {"DistributedDataParallel", "FullyShardedDataParallel"}:
        return int(vars(module)["process_group"].size())
    if "FSDPModule" in kinds:  # the first dimension of its weights' mesh is a data-parallel one
        meshes = (getattr(weight, "device_mesh", None) for weight in module.parameters())
        return next((int(mesh.size(0)) for mesh in meshes if mesh is not None), None)
    return None


def last_trained_weight(module: torch.nn.Module) -> list[torch.Tensor]:
    """One, or none if all are frozen. None of its code is run."""
    for weight in reversed(vars(module).get("_parameters", {}).values()):
        if type(weight) is torch.nn.Parameter and weight.requires_grad and weight.layout == torch.strided:
            return [weight] if weight.is_cpu or weight.is_cuda else []
    inner = (each for each in reversed(list(vars(module).get("_modules", {}).values())) if each is not None)
    return next(filter(None, map(last_trained_weight, inner)), [])


def may_run_operators() -> bool:
    """Whether an operator of ours would simply run, with nothing to record, transform or capture it."""
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return False
    return not is_traced()


def graph_breaks() -> list[tuple[str, list[tuple[str, int, str]]]]:
    """Each one's reason, and the file, line and function of its frames, outermost first."""
    utils = sys.modules.get("torch._dynamo.utils")
    breaks = [
        (str(each.reason), [(frame.filename, frame.lineno or 0, frame.name) for frame in each.user_stack])
        for each in getattr(utils, "graph_break_reasons", ())
    ]
    # At a break inside a loop the compiler gives the whole function up, which only its metrics tell of.
    for each in utils.get_compilation_metrics() if hasattr(utils, "get_compilation_metrics") and utils else ():
        if "Unsupported" in str(getattr(each, "fail_type", None)) and each.fail_user_frame_lineno:
            place = each.fail_user_frame_filename, each.fail_user_frame_lineno, each.co_name
            breaks.append((str(each.fail_reason), [place]))
    return [(reason, stack) for reason, stack in breaks if stack]


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether it came from `torch.compile`, or its own `compile` has been called."""
    return "_orig_mod" in module._modules or getattr(module, COMPILED_CALL, None) is not None


def has_compiled_part(module: torch.nn.Module) -> bool:
    """As `is_compiled`, of it or of any module in it."""
    return any(map(is_compiled, module.modules()))


def uses_compiler(module: torch.nn.Module) -> bool:
    """As `is_compiled`, but not for a module that is only `graphed`."""
    call: Any = getattr(module, COMPILED_CALL, None)
    calls = call, getattr(call, "__wrapped__", None)  # `in_bfloat16` may stand before it
    return "_orig_mod" in module._modules or any(hasattr(each, "_torchdynamo_orig_callable") for each in calls)


def call_of(module: torch.nn.Module) -> Callable[..., Any]:
    """With its hooks, and with what compiles or replays it."""
    return getattr(module, COMPILED_CALL) or module._call_impl


@cache
def keep_out_of_replicas(*kinds: type) -> None:
    """DataParallel copies a module's attributes for each GPU, and a call of those `kinds` would run the original."""

    def replicate(original: Callable[[Any], Any], module: Any) -> Any:
        own = vars(replica := original(module))
        for name in (COMPILED_CALL, "forward"):
            if type(getattr(own.get(name), "func", own.get(name))) in kinds:
                del own[name]
        return replica

    lasting.around(torch.nn.Module, REPLICATE, replicate)


def replace_calls(module: torch.nn.Module, call: Callable[..., Any], undo: Patches) -> None:
    """Not by `setattr`, which a wrapper such as Fabric's passes on to the module that it calls."""
    undo.callback(vars(module).__setitem__, COMPILED_CALL, vars(module).get(COMPILED_CALL))
    vars(module)[COMPILED_CALL] = call


def call_uncompiled(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def has_hooks(module: torch.nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_intercepted() -> bool:
    """Whether a mode, a transform such as `vmap`, or a hook on all modules or on saved tensors is at work."""
    modules = torch.nn.modules.module
    if modules._global_forward_hooks or modules._global_forward_pre_hooks or modules._global_backward_hooks:
        return True
    modes = torch.overrides._get_current_function_mode_stack()  # a default device is one, and changes no operator
    if any(type(each).__name__ != "DeviceContext" for each in modes) or torch._C._len_torch_dispatch_stack():
        return True
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("raises if there are any"):
            return bool(torch._C._are_functorch_transforms_active() or modules._global_backward_pre_hooks)
    except RuntimeError:
        return True


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments that an operator changes in place."""
    names = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    given = named_arguments(op, args, kwargs) if names else {}
    return [each for each in tree_leaves([given[name] for name in names]) if torch.is_tensor(each)]


def copies_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """With one kernel for all, where they are of one floating-point dtype."""
    with torch.no_grad():
        if len(tensors) > 1 and all(each.is_floating_point() and not each.is_sparse for each in tensors):
            return list(torch._foreach_mul(tensors, 1))
        return [each.clone() for each in tensors]


def drop_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` was given, or else this one."""
    return getattr(module, "_orig_mod", module)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike `torch.compiler.disable`, it imports the compiler only at its first call."""
    return torch._disable_dynamo(partial(function))  # type: ignore[no-any-return,attr-defined]


def is_traced(caller: FrameType | None = None) -> bool:
    """Whether work is being recorded for later, or `caller` is the compiler's own code."""
    is_compilers = caller is not None and str(caller.f_globals.get("__name__")).startswith("torch._")
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return torch.compiler.is_compiling() or is_compilers or is_captured


def replace_traceably(owner: Any, name: str, around: Around) -> None:
    """For good, and with a plain function, as the compiler fails on any other stand-in for one that it reads."""
    lasting.wrap(owner, name, lambda old: wraps(old)(lambda *args, **kwargs: around(old, *args, **kwargs)))


def replace_operator(owner: Any, name: str, around: Around) -> None:
    """For good. TorchScript, which knows its operators by their ids, goes on using the original."""
    lasting.around(owner, name, around)
    torch.jit._builtins._register_builtin(getattr(owner, name), f"aten::{name}")


def switch_off_autograd_cache() -> None:
    """Where it is too late for the variable that does so. torch 2.4 has no such cache."""
    if hasattr(config := sys.modules.get("torch._functorch.config"), "enable_autograd_cache"):
        config.enable_autograd_cache = False  # type: ignore[union-attr]


def is_dynamo_frame(frame: FrameType) -> bool:
    """Whether the frame is the compiler's own, as it looks at the job's code, and not that of a compiled module."""
    module = str(frame.f_globals.get("__name__"))
    return module.startswith("torch._dynamo.") and module != "torch._dynamo.eval_frame"
