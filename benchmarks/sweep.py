"""Checks the simulation of a GPU against a real one, over the operators in PyTorch's own test database.

    python benchmarks/sweep.py --record FILE     # on a GPU: which samples sync
    CUDA_VISIBLE_DEVICES= python benchmarks/sweep.py --check FILE

The database needs `pip install expecttest`. Samples are matched by operator and by their arguments' shapes.
"""

import argparse
import json
import warnings
from contextlib import suppress
from itertools import islice
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from lit_stallwatch import find_syncs

SAMPLES = 6


def describe(value):
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype)[6:]}{list(value.shape)}"
    return "" if isinstance(value, str | torch.device) or callable(value) else str(value)[:12]


def sweep(device, places):
    """For each sample: whether it syncs, and which of its tensors are on the device."""
    found = {}
    for op in op_db:
        dtype = next((each for each in (torch.float32, torch.int64) if op.supports_dtype(each, device)), None)
        if dtype is None or "jiterator" in op.name or "sparse" in op.full_name:
            continue
        torch.manual_seed(0)
        with suppress(Exception):
            for sample in islice(op.sample_inputs(device, dtype), SAMPLES):
                leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
                key = f"{op.full_name}({','.join(map(describe, leaves))})"
                tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
                where = [tensor.is_cuda for tensor in tensors] if device == "cuda" else places.get(key, (0, []))[1]
                if not any(where) or "device" in sample.kwargs or not all(tensor.numel() for tensor in tensors):
                    continue
                with suppress(Exception):
                    op(sample.input, *sample.args, **sample.kwargs)
                    with find_syncs([tensor for tensor, there in zip(tensors, where, strict=True) if there]) as syncs:
                        op(sample.input, *sample.args, **sample.kwargs)
                    found[key] = (bool(syncs.sites), where)
    return found


def check(real, simulated):
    def operators(on_gpu, here):
        return {
            key.partition("(")[0] for key, (syncs, _) in simulated.items() if (real[key][0], syncs) == (on_gpu, here)
        }

    caught, missed, false = operators(True, True), operators(True, False), operators(False, True)
    blocking, total = caught | missed, len({key.partition("(")[0] for key in simulated})
    print(f"{len(simulated)} samples of {total} operators; {len(blocking)} operators sync on the GPU.")
    print(f"Found in every sample that syncs: {len(caught - missed)} ({len(caught - missed) / len(blocking):.0%})")
    print(f"Missed in some sample: {sorted(missed)}\nFalse alarms in some sample: {sorted(false)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--record", type=Path)
    parser.add_argument("--check", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.record:
        arguments.record.write_text(json.dumps(sweep("cuda", {})))
    else:
        real = json.loads(arguments.check.read_text())
        check(real, sweep("cpu", real))
