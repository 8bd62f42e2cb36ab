"""What a sync is, and the fix that suits that very operation."""

import re
from dataclasses import dataclass

from lit_stallwatch._model.report import Site
from lit_stallwatch._model.run import Location
from lit_stallwatch._model.steps import Part
from lit_stallwatch._replay.graph import ALLOCATIONS, Wait
from lit_stallwatch._rules.libraries import BATCH_TRANSFER, Known, recognise

_LOOP_TIMES = 8
_IN_A_LOOP = " In a loop, work on all the items at once (torch.stack them), and read one result at the end."


@dataclass(slots=True)
class Cause:
    """All that is known of one site."""

    location: Location | None
    op: str | None = None
    wait: Wait | None = None
    part: int | None = None
    node: str | None = None  # the backward node that syncs
    near: str | None = None  # the nearest thing to a line that a trace has
    pageable: bool = False
    tiny: bool = False  # a copy of one number
    per_step: float | None = None
    blocked_ms: float | None = None
    longest_ms: float | None = None  # of a step's waits here
    waited_for: str | None = None

    @property
    def in_a_loop(self) -> bool:
        own = not (self.location and self.location.library)
        return own and (self.per_step or 0) >= _LOOP_TIMES and self.wait not in ALLOCATIONS

    @property
    def fixable(self) -> bool:
        return advise(self).fixable and not (self.location and self.location.allowed)


def _rule(pattern: str, what: str, fix: str, code: str | None, edit: tuple[str, str] | None = None) -> Known:
    return Known(pattern, what, fix, edit, code)


_KEEP = "Keep the tensor, and read it only when you log."
_BRANCH = _rule(
    r"op=aten::is_nonzero|op=(aten::item)?\n.*\n(if|elif|while|assert)\b(?!.*(item|float|int)\()",
    "a tensor in a condition is read back",
    "Decide on the GPU with torch.where, or gather the flags in a tensor and test that every few hundred steps.",
    "result = torch.where(condition, if_true, if_false)",
)
_NOT_FINITE = _rule(
    r"\n(if|elif|assert|while)\b.*\b(isnan|isinf|isfinite)\b",
    "a check for NaN is read back",
    "Select on the GPU with torch.where, or gather the checks in a tensor and test that every few hundred steps.",
    "loss = torch.where(loss.isfinite(), loss, 0.0)",
)
_UPLOAD = Known(
    r"\.(to|cuda|type_as|copy_)\(",
    "a copy to the GPU waits for the queue",
    "Copy from pinned memory (pin_memory=True on the DataLoader) with non_blocking=True, or "
    "make the tensor on the GPU.",
    (r"(\.to\((?![^()]*non_blocking)[^()]+)\)", r"\1, non_blocking=True)"),
    "tensor.pin_memory().to(device, non_blocking=True)",
    copy=True,
)
_DOWNLOAD = Known(
    r"\.(cpu|numpy)\(|\.to\(\s*[\"']cpu",
    "a copy to the host waits for the queue",
    'Keep the tensors on the GPU and copy them once at the end. Or use .to("cpu", non_blocking=True), and '
    "synchronise before you read the result.",
    (r"\.cpu\(\)(\.numpy\(\))?", ".detach()"),
    'tensor.to("cpu", non_blocking=True)',
    copy=True,
)
_FROM_PYTHON = Known(
    r"\b(torch\.(as_)?tensor|new_tensor|[A-Z]\w*Tensor)\(",
    "a tensor made from Python data is copied to the GPU, and the copy waits for the queue",
    "Fill it on the GPU with torch.full, or make it once and keep it with register_buffer.",
    (r"torch\.(?:as_)?tensor\(([\w.]+|len\(\w+\)),\s*(?=device|dtype)", r"torch.full((), \1, "),
    "torch.full((), value, device=device)",
    copy=True,
)
_HOST_INDEX = Known(
    r"op=aten::index.*\n.*(\[\[|\[.*,\s*\[)",
    "an index that lives on the host is copied to the GPU, and the copy waits for the queue",
    "Make the index a GPU tensor once, with register_buffer, or use a slice.",
    code="x[self.index]  # self.register_buffer('index', torch.tensor([...]))",
    copy=True,
)
_ASSIGN = Known(
    r"op=aten::copy_\n.*\n.*\]\s*=[^=]",
    "a number assigned to an element is copied to the GPU, and the copy waits for the queue",
    "Fill the element on the GPU.",
    (r"^(.+\])\s*=\s*([\w.-]+)$", r"\1.fill_(\2)"),
    "x[i].fill_(value)",
    copy=True,
)
_MASK = _rule(
    r"op=aten::(index|masked_select|_index_put|masked_scatter)|masked_select\(",
    "the size of the result depends on the mask, so the mask's count is read back",
    "Keep the shape: multiply by the mask or use torch.where, and divide by mask.sum() for a mean.",
    "torch.where(mask, x, 0).sum() / mask.sum()",
)
_READ = _rule(r"", "a value is read back", _KEEP, "value = tensor.detach()")
# Each pattern is tried on "op=OPERATION", the expression and the line, one to a line.
_RULES = [
    _rule(
        r"empty_cache",
        "the cached memory goes back to the driver, which waits for the GPU, and is then allocated again",
        "Remove empty_cache(): PyTorch reuses that memory by itself. Against fragmentation, set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        None,
    ),
    _rule(
        r"synchronize",
        "the host is told to wait for the GPU",
        "Remove it. To time GPU work, record two events and read them once query() is true; to order streams, "
        "use wait_stream.",
        "end = torch.cuda.Event(enable_timing=True); end.record()",
    ),
    _NOT_FINITE,
    _rule(
        r"op=aten::(nonzero|where|argwhere)|\b(nonzero|argwhere)\(",
        "the number of hits is read back",
        "Keep the mask and use torch.where(mask, a, b), or fix the size with torch.nonzero_static.",
        "torch.nonzero_static(mask, size=limit)",
    ),
    _rule(
        r"op=aten::_?unique|\bunique\w*\(",
        "the number of distinct values is read back",
        "Count into a table of fixed size, or find the distinct values in the DataLoader.",
        "seen = torch.zeros(classes, device=ids.device).index_fill_(0, ids, 1)",
    ),
    _rule(
        r"bincount",
        "the largest value is read back, to size the result",
        "Add into a table of fixed size.",
        "ids.new_zeros(classes).scatter_add_(0, ids, torch.ones_like(ids))",
    ),
    _rule(
        r"op=aten::histc|op=\n.*histc\(",
        "the range is read back",
        "Give min and max.",
        "torch.histc(x, bins, min=low, max=high)",
    ),
    _rule(
        r"repeat_interleave",
        "the total of the repeats is read back",
        "Give output_size.",
        "x.repeat_interleave(repeats, output_size=total)",
    ),
    _rule(
        r"one_hot",
        "the largest class is read back",
        "Give num_classes.",
        "F.one_hot(ids, num_classes)",
        (r"(one_hot\([\w.]+)\)", r"\1, num_classes=num_classes)"),
    ),
    _rule(
        r"linalg[._]|op=aten::(inverse|cholesky|svd|pinverse)",
        "the solver's status is read back",
        "Use the _ex form where there is one (inv_ex, cholesky_ex, solve_ex), which leaves the status on the GPU.",
        "result, info = torch.linalg.inv_ex(matrix)",
        (r"(linalg\.(?:inv|cholesky|solve))(\([^()]*\))", r"\1_ex\2[0]"),
    ),
    _rule(
        r"op=aten::(equal|allclose)|\b(equal|allclose)\(",
        "the answer is read back",
        "Keep the answer as a tensor, and read it later.",
        "same = torch.isclose(a, b).all()",
    ),
    _rule(
        r"\.item\(\)",
        ".item() reads a value back",
        _KEEP,
        "value = tensor.detach()",
        (
            r"^(?!(?:if|elif|while|assert|print)\b|.*(?:\bf[\"']|set_postfix|add_scalar))(.*?)(?:\.detach\(\))?\.item\(\)",
            r"\1.detach()",
        ),
    ),
    _rule(
        r"op=print|\b(print|str|repr|format)\(|op=(?!aten::(index|is_nonzero|to\n)).*\n.*\bf[\"'].*\{",
        "printing or formatting a tensor reads it back",
        "Print less often, or keep the tensors and print them together later.",
        "if step % 200 == 0: print(...)",
    ),
    _rule(
        r"op=(?!aten::index).*\n(.*\b(float|int)\(|\n.*\b(float|int)\()",
        "turning a tensor into a number reads it back",
        _KEEP,
        "value = tensor.detach()",
        (r"(?<![\w.])(?:float|int)\(([\w.]+)\)", r"\1.detach()"),
    ),
    _rule(
        r"\.tolist\(\)",
        ".tolist() reads the values back",
        "Keep the tensors on the GPU, and convert them together at the end.",
        "values = tensor.detach()",
        (r"\.tolist\(\)", ".detach()"),
    ),
    _rule(
        r"op=aten::is_nonzero\n(max|min)\(",
        "Python's max and min compare on the host",
        "Use torch.maximum or torch.minimum.",
        "torch.maximum(a, b)",
        (r"(?<![\w.])(max|min)\(", r"torch.\1imum("),
    ),
    _BRANCH,
    _rule(
        r"op=aten::item\n(range\(|.*\[.*:)",
        "a tensor that is used as a size is read back",
        "Keep that size as a Python number, worked out in the DataLoader, or mask instead of slicing.",
        "x * (torch.arange(len(x), device=x.device) < length)",
    ),
    _DOWNLOAD,
    _HOST_INDEX,
    _ASSIGN,
    _MASK,
    _FROM_PYTHON,
    _UPLOAD,
]
_PATTERNS = [(re.compile(rule.frames), rule) for rule in _RULES]
_BACKWARD = _rule(
    "",
    "its backward pass syncs, on autograd's thread",
    "Rewrite the forward operation so that no size or branch depends on the data.",
    None,
)
_DEVICE_MEMORY = _rule(
    "",
    "GPU memory is allocated from the driver again and again",
    "Keep tensor sizes to a few values, leave the GPU some memory to spare, and set "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    None,
)
_PINNED_MEMORY = _rule(
    "",
    "pinned memory is allocated from the driver again and again",
    "Pin in the DataLoader (pin_memory=True), or allocate one pinned buffer and reuse it. Don't keep pinned tensors.",
    "buffer = torch.empty(shape, pin_memory=True)  # once",
)
_LIBRARY_OWN = Known(
    "", "a library reads a value back", "This sync is the library's own: no line of yours causes it.", fixable=False
)


def advise(cause: Cause) -> Known:
    location = cause.location
    if known := location and recognise(location.library):
        return known
    if location and not location.in_step and not location.deferred:
        return _LIBRARY_OWN
    # A line that calls into a library says nothing of the operation.
    direct = (
        location and not any(not frame.startswith("torch/") for frame in location.library) and not location.deferred
    )
    text, expression = (location.text or "", location.expression or "") if location and direct else ("", "")
    op = cause.op or ""
    by_wait = {Wait.DEVICE_MEMORY: _DEVICE_MEMORY, Wait.PINNED_MEMORY: _PINNED_MEMORY}
    if cause.wait in ALLOCATIONS and "empty_cache" not in op + text:
        return by_wait[cause.wait]
    if cause.wait == Wait.UPLOAD:
        if cause.part == Part.TRANSFER and cause.pageable and not text:
            return BATCH_TRANSFER
        candidates = [
            (re.compile("op=aten::index"), _HOST_INDEX),
            *(p for p in _PATTERNS if p[1] in (_ASSIGN, _FROM_PYTHON)),
        ]
        matching = (rule for pattern, rule in candidates if pattern.search(f"op={op}\n{expression}\n{text}"))
        return next(matching, _FROM_PYTHON if cause.tiny and not text else _UPLOAD)
    # The very expression decides, and the whole line only where that says nothing.
    leading = text if re.match(r"(if|elif|while|assert)\b", text) or expression[-1:] == "]" else ""
    for subject in (f"op={op}\n{expression}\n{leading}", f"op={op}\n{text}\n{text}"):
        for pattern, rule in _PATTERNS:
            if pattern.search(subject) and not (cause.wait == Wait.READ and rule.copy and rule is not _DOWNLOAD):
                return rule
    if cause.wait == Wait.EXPLICIT:
        return _RULES[1]
    if cause.node or (location and location.deferred):
        return _BACKWARD
    if op in ("aten::to", "aten::copy_", "aten::_to_copy"):
        return _DOWNLOAD
    return _MASK if not op and expression.endswith("]") else _READ


def site_of(cause: Cause) -> Site:
    advice, location = advise(cause), cause.location or Location("", 0)
    replacement = advice.code
    if advice.edit and location.text and location.in_step:
        line = re.sub(r"\s+#[^\"']*$", "", location.text)
        edited = re.sub(*advice.edit, line)
        replacement = edited if edited != line else replacement
    return Site(
        file=location.file or None,
        line=location.line or None,
        text=location.text,
        function=location.function or cause.near,
        library_frame=_telling_frame(location.library),
        op=cause.op or location.op,
        per_step=cause.per_step,
        blocked_ms=cause.blocked_ms,
        waited_for=cause.waited_for,
        fix="It is inside allow_syncs(), so it is taken as intended."
        if location.allowed
        else advice.fix + _IN_A_LOOP * cause.in_a_loop,
        replacement=None if location.allowed else replacement,
    )


def _telling_frame(frames: tuple[str, ...]) -> str | None:
    helpers = ("lightning_utilities/", "torch/_tensor")
    return next((frame for frame in frames if not frame.startswith(helpers)), frames[0] if frames else None)
