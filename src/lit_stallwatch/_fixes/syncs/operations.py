"""The kinds of sync that only a person can remove. tests/fixes/test_examples.py runs every example."""

import re

from lit_stallwatch._fixes.advice import Advice

_FLAGS = "gather the flags in a tensor and test that every few hundred steps"
_EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
_COPY_LATER = "kept.append(tensor.detach().clone())\n# after the loop:\nvalues = [each.{} for each in kept]"

INSIDE = Advice(
    "this call reads a value back for its own use",
    "No way to avoid that is known here. The call may have an argument that spares it the read, such as a Python "
    "number in place of a tensor.",
)
PRINT = Advice(
    "a value is read back to be printed or logged",
    "Print less often, or keep copies of the tensors and print them together later.",
    "training",
    'if step % 200 == 0:\n    print(f"loss {loss.item():.4f}")',
)
BRANCH = Advice(
    "a tensor in a condition is read back",
    f"If the branch only reports or stops, {_FLAGS}. If it chooses between two values, use torch.where. That "
    "computes both, so each must be finite and have no side effect: a NaN in either one reaches the gradients.",
    "numerics",
    "result = torch.where(condition, if_true, if_false)",
)
NOT_FINITE = Advice(
    "a check for NaN is read back",
    f"If the check only reports or stops, {_FLAGS}, and before you save. If it skips the batch, let a GradScaler "
    "skip the update on the GPU, with an optimizer made with fused=True; the rest of the step then still runs. Don't "
    "replace the loss by 0: the NaN would still flow backward into every weight.",
    "training",
    "scaler = torch.amp.GradScaler(device.type, init_scale=1.0)  # once\n"
    "scaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update(new_scale=1.0)",
)
COMPARISON = Advice(
    "Python's max and min compare on the host",
    "Use torch.maximum, torch.minimum or clamp. Unlike Python's, they give NaN if either value is NaN.",
    "numerics",
    "largest = torch.maximum(a, b)",
)
SIZE = Advice(
    "a tensor that is used as a size or an index is read back",
    "Work a size out in the DataLoader, as a Python number. Before a sum, you can mask instead of slicing. For a "
    "lookup in a list or a dictionary, keep a copy of the tensor, and look it up after the loop.",
    "numerics",
    "total = torch.where(torch.arange(len(x), device=x.device) < length, x, 0).sum()",
)
TO_LIST = Advice(
    ".tolist() reads the values back",
    "Keep copies of the tensors on the GPU, if they fit there, and convert them at the end.",
    "nothing",
    _COPY_LATER.format("tolist()"),
)
DOWNLOAD = Advice(
    "a tensor is copied to the CPU",
    "Keep copies of the tensors on the GPU, if they fit there, and move them at the end. Don't just add "
    "non_blocking=True: the host would read the result before it has arrived.",
    "nothing",
    _COPY_LATER.format("cpu()"),
    copy=True,
)
HOST_INDEX = Advice(
    "an index or a value that lives on the host is copied to the GPU",
    "Make the index a GPU tensor: once if it never changes, or else copy it with non_blocking=True. A boolean mask "
    "syncs on the GPU too, so use torch.where for that.",
    "nothing",
    "index = torch.tensor([0, 2, 5], device=device)  # once\nrows = x[index]",
    copy=True,
)
MASK = Advice(
    "the size of the result depends on the mask, so the mask's count is read back",
    "Keep the shape: zero the inputs with torch.where before you compute, and divide by the mask's count for a mean. "
    "Masking the result, or multiplying by the mask, would let a NaN in the masked places reach the gradients.",
    "numerics",
    "# for mse_loss(prediction[mask], target[mask]), where all three have one shape:\n"
    "error = torch.where(mask, prediction, 0) - torch.where(mask, target, 0)\n"
    "loss = error.float().square().sum() / mask.sum()",
)
MASKED_ASSIGN = Advice(
    "assigning through a mask reads the mask's count back",
    "Choose with torch.where, from values of the full shape. For a number, use masked_fill_.",
    "nothing",
    "x = torch.where(mask, values, x)  # for x[mask] = values[mask]",
)
EXPLICIT = Advice(
    "the host is told to wait for the GPU",
    "If it is there to time GPU work, record two events instead, and read them once the second one's query() is true. "
    "If it orders two streams, use wait_stream. Keep it if the host goes on to read a non_blocking copy, or to "
    "overwrite the source of one.",
    "nothing",
    "start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)\n"
    "start.record()\n# the work to time\nend.record()\n"
    "# a step or more later:\nelapsed_ms = start.elapsed_time(end) if end.query() else None",
)
AWAITS_COPY = Advice(
    "the host is told to wait for the GPU",
    "Keep it: this file copies with non_blocking=True, and the host may be about to read the result. To wait less, "
    "record an event after the copy, and wait for that event a step later.",
)
EMPTY_CACHE = Advice(
    "the cached memory goes back to the driver, which waits for the GPU, and is then allocated again",
    "Remove empty_cache(), unless another program or library needs that memory: PyTorch reuses it by itself. Against "
    f"fragmentation, set {_EXPANDABLE}.",
    "nothing",
)
DEVICE_MEMORY = Advice(
    "GPU memory goes to and from the driver again and again",
    f"Remove any empty_cache(). Keep tensor sizes to a few values, leave some memory to spare, and set {_EXPANDABLE}.",
    "nothing",
)
PINNED_MEMORY = Advice(
    "pinned memory is allocated from the driver again and again",
    "Pin in the DataLoader (pin_memory=True), and don't keep pinned tensors: clone() what you want to keep.",
    "nothing",
)
BACKWARD = Advice(
    "its backward pass syncs, on autograd's thread",
    "Rewrite the forward operation so that no size or branch depends on the data. For prod, sum logarithms, but only "
    "if every factor is above 0.",
    "numerics",
    "product = x.log().sum().exp()",
)
BACKWARD_SOMEWHERE = Advice(
    "the backward pass syncs, on autograd's thread",
    "The forward line behind it was not found. Look for indexing by a mask, for prod, and for anomaly detection.",
)
NOT_THE_USERS = Advice("a library reads a value back", "This sync is the library's own: no line of yours causes it.")


def _solver(unchecked_form: str, arguments: str) -> Advice:
    return Advice(
        "the solver's status is read back",
        f"Use torch.linalg.{unchecked_form}, which leaves the status on the GPU. It doesn't raise for a matrix that it "
        "can't solve, so test `info` now and then: anything but 0 is a failure.",
        "nothing",
        f"result, info = torch.linalg.{unchecked_form}({arguments})",
    )


_BY_NAME = {
    "synchronize": EXPLICIT,
    "empty_cache": EMPTY_CACHE,
    "index|masked_select": MASK,
    "index_put_?|_index_put_impl_": MASKED_ASSIGN,
    "nonzero|where|argwhere": Advice(
        "the number of hits is read back",
        "Keep the mask, and choose with torch.where. torch.nonzero_static is no drop-in: it drops the hits past its "
        "size, and pads with -1, which as an index picks the last element.",
        "numerics",
        "total = torch.where(mask, x, 0).sum()  # for x[mask.nonzero()].sum()",
    ),
    r"_?unique\w*": Advice(
        "the number of distinct values is read back",
        "For whole numbers from 0 to a known limit, mark them in a table of fixed size. Otherwise find the distinct "
        "values in the DataLoader.",
        "nothing",
        "seen = torch.zeros(classes, dtype=torch.bool, device=ids.device).index_fill_(0, ids, True)",
    ),
    "isin": Advice(
        "the number of distinct values is read back",
        "Compare with all the candidates at once, if a table of that size fits in memory.",
        "nothing",
        "found = (ids.unsqueeze(-1) == candidates).any(dim=-1)",
    ),
    "bincount": Advice(
        "the largest value is read back, to size the result",
        "If you know a limit that every value is below, add into a table of fixed size.",
        "nothing",
        "counts = ids.new_zeros(classes).scatter_add_(0, ids, torch.ones_like(ids))",
    ),
    "histc": Advice(
        "the range is read back",
        "Give min and max, if you know them: values outside are left out, and the bins no longer follow the data.",
        "training",
        "counts = torch.histc(x, bins, min=low, max=high)",
    ),
    "repeat_interleave": Advice(
        "the total of the repeats is read back",
        "Give output_size, which must be exactly the sum of the repeats.",
        "nothing",
        "repeated = x.repeat_interleave(repeats, output_size=total)",
    ),
    "one_hot": Advice(
        "the largest class is read back",
        "Give num_classes. The result then always has that many columns.",
        "nothing",
        "hot = torch.nn.functional.one_hot(ids, num_classes=classes)",
    ),
    "(linalg_)?inv|inverse": _solver("inv_ex", "matrix"),
    "(linalg_)?cholesky": _solver("cholesky_ex", "matrix"),
    "(linalg_)?solve": _solver("solve_ex", "matrix, x"),
    r"_?linalg_\w+|cholesky_\w+|svd\w*|eig\w*|pinv|pinverse|_?to_sparse\w*|masked_scatter_?": Advice(
        "the operation reads a size or a status back",
        "PyTorch has no form of it that doesn't. Only making the call less often would help.",
    ),
    "equal|allclose": Advice(
        "the answer is read back",
        "Keep the answer as a tensor, and read it later: (a == b).all() for equal, and isclose for allclose.",
        "nothing",
        "same = torch.isclose(a, b).all()",
    ),
    "masked_fill_?|index_fill_?": Advice(
        "a tensor that is given as the fill value is read back",
        "Give a Python number, or use torch.where.",
        "nothing",
        "x = torch.where(mask, value, x)",
    ),
}
_PATTERNS = [(re.compile(names), advice) for names, advice in _BY_NAME.items()]


def by_name(operation: str) -> Advice | None:
    """Returns the advice for an operation, whose name is given without its namespace."""
    return next((advice for pattern, advice in _PATTERNS if pattern.fullmatch(operation)), None)
