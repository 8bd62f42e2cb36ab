"""Stands in for a CUDA graph where there is no GPU: it repeats one call's operators on the same memory."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lit_stallwatch._fixes.graphs import capture, module
from lit_stallwatch._torch.torch_internals import written_by


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # Batch norm's schema doesn't say that it moves its statistics.
        changed = (
            [each for each in args[3:5] if each is not None] if op is torch.ops.aten.native_batch_norm.default else []
        )
        changed += written_by(op, args, kwargs or {})
        self.overwritten += [(each.data, each.data.clone()) for each in changed]
        results = op(*args, **kwargs or {})
        if not op.is_view:
            self.calls.append((op, *tree_map_only(torch.Tensor, lambda each: each.data, (args, kwargs or {}, results))))
        return results

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, results in self.calls:
            for ours, new in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(ours) and not op._schema.is_mutable:
                    ours.copy_(new)


@contextmanager
def capturing(_):
    """A real capture runs no kernel, so what this one wrote is put back."""
    try:
        with RecordedGraph() as graph:
            yield graph
    finally:
        for tensor, before in reversed(graph.overwritten):
            tensor.copy_(before)


def use_on_cpu(monkeypatch):
    monkeypatch.setattr(capture.Capture, "_capturing", capturing)
    monkeypatch.setattr(torch, "empty_like", torch.zeros_like)  # a recording does read its inputs, such as tokens
    monkeypatch.setattr(module, "_is_on_gpu", lambda _: True)
    monkeypatch.setattr(torch.random, "fork_rng", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "Stream", type("Stream", (), {"__init__": lambda *_: None}))
    for name in ("graph_pool_handle", "get_rng_state", "set_rng_state", "memory_allocated", "memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1, 1))
