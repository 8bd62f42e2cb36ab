"""Each kind of operation that syncs, with the fix that suits it."""

import re
from dataclasses import dataclass

from lit_stallwatch._rules.edits import Edit, keep_tensor, substitution


@dataclass(frozen=True, slots=True)
class Advice:
    what: str
    fix: str
    code: str | None = None  # the pattern of the fix, for where the user's own line can't be edited
    edit: Edit | None = None
    fixable: bool = True
    copy: bool = False


_LATER = "or gather the flags in a tensor and test that every few hundred steps."
_EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"

READ = Advice(
    "a value is read back", "Keep the tensor, and read it only when you log.", "value = tensor.detach()", keep_tensor
)
INSIDE = Advice(
    "this call reads a value back for its own use",
    "Look for an argument that spares it that: a Python number in place of a tensor, or a check that can be switched "
    "off. Or make the call less often.",
)
PRINT = Advice(
    "a value is read back to be printed or logged",
    "Print less often, or keep the tensors and print them together later.",
    "if step % 200 == 0: print(...)",
)
BRANCH = Advice(
    "a tensor in a condition is read back",
    f"Decide on the GPU with torch.where, {_LATER}",
    "result = torch.where(condition, if_true, if_false)",
)
NOT_FINITE = Advice(
    "a check for NaN is read back",
    f"Select on the GPU with torch.where, {_LATER}",
    "loss = torch.where(loss.isfinite(), loss, 0.0)",
)
COMPARISON = Advice(
    "Python's max and min compare on the host", "Use torch.maximum, torch.minimum or clamp.", "torch.maximum(a, b)"
)
SIZE = Advice(
    "a tensor that is used as a size or an index is read back",
    "Keep that size as a Python number, worked out in the DataLoader, or mask instead of slicing.",
    "x * (torch.arange(len(x), device=x.device) < length)",
)
TO_LIST = Advice(
    ".tolist() reads the values back",
    "Keep the tensors on the GPU, and convert them together at the end.",
    "kept.append(tensor.detach())  # later: torch.cat(kept).tolist()",
)
DOWNLOAD = Advice(
    "a copy to the host waits for the queue",
    'Keep the tensors on the GPU and copy them once at the end. Or use .to("cpu", non_blocking=True), and '
    "synchronise before you read the result.",
    "kept.append(tensor.detach())  # later: torch.cat(kept).cpu()",
    copy=True,
)
UPLOAD = Advice(
    "a copy to the GPU waits for the queue",
    "Copy with non_blocking=True, from pinned memory (pin_memory=True on the DataLoader). Or "
    "make the tensor on the GPU.",
    "tensor.pin_memory().to(device, non_blocking=True)",
    substitution(r"(\.to\([\w.\"':]+)\)", r"\1, non_blocking=True)"),
    copy=True,
)
FROM_PYTHON = Advice(
    "a tensor made from Python data is copied to the GPU, and the copy waits for the queue",
    "Fill it on the GPU with torch.full, or make it once and keep it with register_buffer.",
    "torch.full((), value, device=device)",
    substitution(r"torch\.(?:as_)?tensor\((-?[\d.]+|len\(\w+\)),\s*(?=device|dtype)", r"torch.full((), \1, "),
    copy=True,
)
HOST_INDEX = Advice(
    "an index or a value that lives on the host is copied to the GPU, and the copy waits for the queue",
    "Make the index a GPU tensor once, with register_buffer, or use a slice. To set elements to "
    "a number, use index_fill_.",
    "x[self.index]  # self.register_buffer('index', torch.tensor([...]))",
    copy=True,
)
ASSIGN = Advice(
    "what is assigned here is copied to the GPU, and the copy waits for the queue",
    "Fill the element on the GPU, or move the value there first with non_blocking=True.",
    "x[i].fill_(number)",
    substitution(r"^([\w.]+\[[\w\s,-]+\])\s*=\s*(-?[\d.]+)$", r"\1.fill_(\2)"),
    copy=True,
)
MASK = Advice(
    "the size of the result depends on the mask, so the mask's count is read back",
    "Keep the shape: multiply by the mask or use torch.where, and divide by mask.sum() for a mean.",
    "torch.where(mask, x, 0).sum() / mask.sum()",
)
EXPLICIT = Advice(
    "the host is told to wait for the GPU",
    "Remove it. To time GPU work, record two events and read them once query() is true; to order streams, "
    "use wait_stream.",
    "end = torch.cuda.Event(enable_timing=True); end.record()",
)
EMPTY_CACHE = Advice(
    "the cached memory goes back to the driver, which waits for the GPU, and is then allocated again",
    f"Remove empty_cache(): PyTorch reuses that memory by itself. Against fragmentation, set {_EXPANDABLE}.",
)
DEVICE_MEMORY = Advice(
    "GPU memory goes to and from the driver again and again",
    f"Remove any empty_cache(). Keep tensor sizes to a few values, leave some memory to spare, and set {_EXPANDABLE}.",
)
PINNED_MEMORY = Advice(
    "pinned memory is allocated from the driver again and again",
    "Pin in the DataLoader (pin_memory=True), or allocate one pinned buffer and reuse it. Don't keep pinned tensors.",
    "buffer = torch.empty(shape, pin_memory=True)  # once",
)
BACKWARD = Advice(
    "its backward pass syncs, on autograd's thread",
    "Rewrite the forward operation so that no size or branch depends on the data: for prod, sum logarithms.",
)
LIBRARY_OWN = Advice(
    "a library reads a value back", "This sync is the library's own: no line of yours causes it.", fixable=False
)

_BY_NAME = {
    "synchronize": EXPLICIT,
    "empty_cache": EMPTY_CACHE,
    "index|index_put_?|_index_put_impl_|masked_select|masked_scatter_?": MASK,
    "nonzero|where|argwhere": Advice(
        "the number of hits is read back",
        "Keep the mask and use torch.where(mask, a, b), or fix the size with torch.nonzero_static.",
        "torch.nonzero_static(mask, size=limit)",
    ),
    r"_?unique\w*|isin": Advice(
        "the number of distinct values is read back",
        "Count into a table of fixed size, or find the distinct values in the DataLoader.",
        "seen = torch.zeros(classes, device=ids.device).index_fill_(0, ids, 1)",
    ),
    "bincount": Advice(
        "the largest value is read back, to size the result",
        "Add into a table of fixed size.",
        "ids.new_zeros(classes).scatter_add_(0, ids, torch.ones_like(ids))",
    ),
    "histc": Advice("the range is read back", "Give min and max.", "torch.histc(x, bins, min=low, max=high)"),
    "repeat_interleave": Advice(
        "the total of the repeats is read back", "Give output_size.", "x.repeat_interleave(repeats, output_size=total)"
    ),
    "one_hot": Advice("the largest class is read back", "Give num_classes.", "F.one_hot(ids, num_classes=classes)"),
    r"_?linalg_\w+|inv|inverse|cholesky\w*|solve|svd\w*|eig\w*|pinv|pinverse": Advice(
        "the solver's status is read back",
        "Use the _ex form where there is one (inv_ex, cholesky_ex, solve_ex), which leaves the status on the GPU.",
        "result, info = torch.linalg.inv_ex(matrix)",
    ),
    "equal|allclose": Advice(
        "the answer is read back", "Keep the answer as a tensor, and read it later.", "same = torch.isclose(a, b).all()"
    ),
    "masked_fill_?|index_fill_?": Advice(
        "a tensor that is given as the fill value is read back",
        "Give a Python number, or use torch.where.",
        "torch.where(mask, value, x)",
    ),
}
_PATTERNS = [(re.compile(names), advice) for names, advice in _BY_NAME.items()]


def by_name(operation: str) -> Advice | None:
    return next((advice for pattern, advice in _PATTERNS if pattern.fullmatch(operation)), None)
