"""Works out a span's role from its category and name, for every version of the trace format."""

import re

from lit_stallwatch._model.steps import Part
from lit_stallwatch._model.trace import FETCH_MARK, LOOKUP_MARK, PART_MARK, SITE_MARK, Frame, Label, Role

_HOST = {"cpu_op", "operator", "user_annotation"}
_RUNTIME = {"cuda_runtime", "cuda_driver", "runtime"}
_COPIES = {"gpu_memcpy", "memcpy"}
_MEMSETS = {"gpu_memset", "memset"}

# The digits are limited so that a number fits 64 bits, and a line number 32.
_NUMBERED = re.compile(rf"(ProfilerStep#|{PART_MARK}|{SITE_MARK})(\d{{1,18}})")
_FRAME = re.compile(r"(.+)\((\d{1,9})\): (.+)", re.DOTALL)
_LIGHTNING_FETCH = re.compile(r"\[pl\]\[profile\]\[_\w+Loop\]\.\w+_next")
_COLLECTIVE = re.compile(r"[nr]ccl(Dev)?Kernel|msccl")
_BACKWARD = "autograd::engine::evaluate_function: "
_OLD_BACKWARD = re.compile(r"\w+Backward\d?|torch::autograd::AccumulateGrad")
_NAMED_PART = re.compile(r"\W*(forward|backward)\W*", re.IGNORECASE)
_NEEDS_GPU = re.compile(r"[nr]ccl:|aten::(record_stream|_?cudnn|miopen|_pin_memory|_(efficient|flash)_attention)")
_CALLS = [
    (re.compile(rf"(cuda|cu|hip)({names})(_\w+)?"), role)
    for names, role in [
        ("StreamSynchronize", Role.STREAM_SYNC),
        ("(Device|Ctx|Thread)Synchronize", Role.DEVICE_SYNC),
        ("EventSynchronize", Role.EVENT_SYNC),
        ("EventRecord(WithFlags)?", Role.EVENT_RECORD),
        ("StreamWaitEvent", Role.STREAM_WAIT),
        ("GraphLaunch", Role.GRAPH_LAUNCH),
        (r"\w*Launch(Cooperative)?Kernel\w*|Memset\w*Async", Role.LAUNCH),
        (r"Memcpy\w*Async", Role.COPY),
        (r"Memcpy\w*", Role.BLOCKING_COPY),
        ("HostAlloc|MallocHost|HostMalloc|MemHostAlloc|HostRegister", Role.HOST_ALLOC),
        ("FreeHost|HostFree|MemFreeHost|HostUnregister", Role.HOST_FREE),
        ("Malloc|MemAlloc|MemCreate|MemMap|MemSetAccess", Role.MALLOC),
        ("Free|MemFree|MemUnmap|MemRelease", Role.FREE),
    ]
]


def label_of(category: str, name: str) -> Label:
    category = category.lower()
    if category in _HOST:
        return _host_label(category, name)
    if category == "python_function":
        if name.startswith("nn.Module: "):
            return Label(re.sub(r"_\d+$", "", name.removeprefix("nn.Module: ")), Role.MODULE)
        return Label(name, Role.PYTHON, frame=frame_of(name))
    return Label(name, _other_role(category, name))


def frame_of(text: str) -> Frame | None:
    """Parses a Python frame as the profiler writes it, such as `train.py(12): main`."""
    match = _FRAME.fullmatch(text)
    return Frame(match[1], int(match[2]), match[3]) if match else None


def _host_label(category: str, name: str) -> Label:
    if match := _NUMBERED.fullmatch(name):
        role = {PART_MARK: Role.PART_MARK, SITE_MARK: Role.SITE_MARK}.get(match[1], Role.STEP)
        return Label(name, role, number=int(match[2]))
    if name == LOOKUP_MARK:
        return Label(name, Role.LOOKUP)
    if name.startswith(_BACKWARD):
        node = name.removeprefix(_BACKWARD)
        return Label(node, Role.BACKWARD, compiled="backward" if node == "CompiledFunctionBackward" else None)
    if name.startswith("Torch-Compiled Region"):
        return Label(name, Role.OP, compiled="region")
    if name.startswith("## Call CompiledFxGraph"):
        return Label(name, Role.ANNOTATION, compiled="graph")
    if category == "operator" and _OLD_BACKWARD.fullmatch(name):
        return Label(name, Role.BACKWARD)
    if name == FETCH_MARK or name.startswith("enumerate(DataLoader)") or _LIGHTNING_FETCH.fullmatch(name):
        return Label(name, Role.WORKER_FETCH if "MultiProcessing" in name else Role.FETCH)
    if name.startswith("Optimizer.step#"):
        return Label(name, Role.OPTIMIZER, owner=name.partition("#")[2].partition(".")[0])
    if name.startswith(("gloo:", "mpi:")):
        return Label(name, Role.HOST_COLLECTIVE)
    annotation = category == "user_annotation" or name.startswith(("Optimizer.", "[pl]"))
    if match := _NAMED_PART.fullmatch(name):
        return Label(name, Role.ANNOTATION if annotation else Role.OP, part=Part[match[1].upper()])
    return Label(name, Role.ANNOTATION if annotation else Role.OP, needs_gpu=bool(_NEEDS_GPU.match(name)))


def _other_role(category: str, name: str) -> Role:
    if category in _RUNTIME:
        return next((role for pattern, role in _CALLS if pattern.fullmatch(name)), Role.CALL)
    if category == "kernel":
        return Role.COLLECTIVE if _COLLECTIVE.search(name) else Role.KERNEL
    if category in _COPIES and "HtoD" in name:
        return Role.PAGEABLE_UPLOAD if "Pageable" in name else Role.UPLOAD
    if category in _COPIES and "DtoH" in name:
        return Role.PAGEABLE_DOWNLOAD if "Pageable" in name else Role.DOWNLOAD
    if category in _COPIES or category in _MEMSETS:
        return Role.DEVICE_COPY
    if category == "cuda_sync":
        return Role.SYNC_RECORD
    if category == "overhead" and "Loading" in name:
        return Role.KERNEL_LOADING
    return Role.IGNORED
