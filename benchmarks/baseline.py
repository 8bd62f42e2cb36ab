"""What a few mechanical changes buy in an unedited script, applied from outside at run time. Timing only.

    python benchmarks/baseline.py FORM SKIP COUNT (SCRIPT | -m MODULE) [ARG...]

FORM is `written`; `graphs` (the settings, and CUDA graphs captured from the eager modules); or `ladder` (the settings,
then bfloat16 too, then torch.compile too, one after another in the same process). Each rung prints one RESULT line:
the mean of COUNT steps after SKIP more have used up the prefetched batches, without one in which the script pauses for
a validation or a checkpoint, as one form may reach those and another not. It shares a machine by the turns of
`side_by_side.py` where TURNS_FOLDER is set.

Switches, in the environment: KEEP_WORKERS, KEEP_LAYOUT (no channels_last), STEP_BY_CLIPPING (a script with no
optimizer), and MODE for torch.compile. With FADED, a script whose batches keep changing shape loses cuDNN's attention,
whose cost for each new length fades in a real run, but would fill a short one.

It contains nothing and checks nothing, so run it on a copy of the project.
"""

import multiprocessing
import os
import runpy
import socket
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
from torch import nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import _pytree as tree

FORM, SKIP, COUNT, SCRIPT = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
RUNGS = {"written": ["written"], "graphs": ["graphs"], "ladder": ["settings", "bf16", "compiled"]}[FORM]
WARM = 2 if COUNT < 10 else 6
LEAST_PAUSE_S, PAUSE_TIMES = 0.5, 3  # the next longest step. Waits for workers come again and again
rung, step, depth, models, notes, first, ends = 0, 0, 0, [], [], None, []


def settings():
    torch.set_float32_matmul_precision("high")
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.benchmark = True
    loader = torch.utils.data.DataLoader.__init__

    def with_workers(self, *args, **options):
        if not os.environ.get("KEEP_WORKERS"):
            options["num_workers"] = max(options.get("num_workers", 0), os.cpu_count() - 2 or 1)
        loader(self, *args, **{**options, "pin_memory": GPU})

    torch.utils.data.DataLoader.__init__ = with_workers
    for kind in (torch.optim.Adam, torch.optim.SGD):

        def fused(self, *args, _init=kind.__init__, **options):
            _init(self, *args, **{**options, "fused": True, "foreach": None})

        kind.__init__ = fused


def fade_new_lengths():
    fetch, shapes = torch.utils.data.dataloader._BaseDataLoaderIter.__next__, set()

    def noted(iterator):
        batch = fetch(iterator)
        leaves = tree.tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
        shapes.add(tuple(each.shape for each in leaves if torch.is_tensor(each)))
        if len(shapes) > 3:
            torch.backends.cuda.enable_cudnn_sdp(False)
        return batch

    torch.utils.data.dataloader._BaseDataLoaderIter.__next__ = noted


def floats(out):
    return tree.tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype == torch.bfloat16 else t, out)


def capture(module, forward, flat, spec):
    """Forward and backward as two graphs, on aliases of the weights. Raises where the module waits for the GPU."""
    static = [t.detach().clone().requires_grad_(t.requires_grad) if torch.is_tensor(t) else t for t in flat]
    weights = {name: p for name, p in module.named_parameters() if p.requires_grad}
    aliases = {name: p.detach().requires_grad_() for name, p in weights.items()}
    sources = [t for t in static if torch.is_tensor(t)] + list(aliases.values())
    half = torch.is_autocast_enabled("cuda")

    def run():
        args, options = tree.tree_unflatten(static, spec)
        with (
            _reparametrize_module(module, aliases, tie_weights=True),
            torch.autocast("cuda", torch.get_autocast_dtype("cuda"), half, False),
        ):
            return tree.tree_flatten(forward(*args, **options))

    def gradients(outs, seeds):
        with torch.autocast("cuda", enabled=False):
            return torch.autograd.grad(
                [outs[i] for i in seeds],
                [s for s in sources if s.requires_grad],
                list(seeds.values()),
                allow_unused=True,
            )

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(side):
            for mode in ("default", "error"):
                torch.cuda.set_sync_debug_mode(mode)
                outs, _ = run()
                seeds = {i: torch.zeros_like(o) for i, o in enumerate(outs) if torch.is_tensor(o) and o.requires_grad}
                gradients(outs, seeds)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    del outs
    ahead, back = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(ahead, stream=side, capture_error_mode="thread_local"):
        outs, out_spec = run()
    with torch.cuda.graph(back, pool=ahead.pool(), stream=side, capture_error_mode="thread_local"):
        grads = gradients(outs, seeds)

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *given):
            for old, new in zip(sources[: len(sources) - len(weights)], given, strict=False):
                old.detach().copy_(new)
            ahead.replay()
            copies = [o.detach().clone() if torch.is_tensor(o) else o for o in outs]
            ctx.mark_non_differentiable(*(c for i, c in enumerate(copies) if i not in seeds and torch.is_tensor(c)))
            return tuple(copies)

        @staticmethod
        def backward(ctx, *given):
            for i, seed in seeds.items():
                seed.copy_(given[i])
            back.replay()
            copies = iter(torch._foreach_mul([g for g in grads if g is not None], 1))
            each = iter([g if g is None else next(copies) for g in grads])
            return tuple(next(each) if s.requires_grad else None for s in sources)

    return lambda flat: tree.tree_unflatten(
        list(Replay.apply(*(t for t in flat if torch.is_tensor(t)), *weights.values())), out_spec
    )


def graphed(module):
    """Where a module can't be captured, its children are tried."""
    forward, graphs = module.forward, {}

    def call(*args, **options):
        flat, spec = tree.tree_flatten((args, options))
        if not (GPU and module.training and torch.is_grad_enabled()) or None in graphs:
            return forward(*args, **options)
        key = tuple((t.shape, t.requires_grad) if torch.is_tensor(t) else t for t in flat)
        if key not in graphs:
            if len(graphs) == 3:
                return forward(*args, **options)
            try:
                graphs[key] = capture(module, forward, flat, spec)
                notes.append(f"+{type(module).__name__}")
            except Exception as error:
                graphs[None] = None
                notes.append(f"-{type(module).__name__}:{str(error)[:50]}")
                todo = list(module.children())
                for child in todo:
                    if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
                        todo += child.children()
                    elif len(list(child.parameters())) > 2:
                        graphed(child)
                return forward(*args, **options)
        return graphs[key](flat)

    module.forward = call


def adopt(module):
    models.append(module)
    if any(isinstance(m, nn.Conv2d) for m in module.modules()) and not os.environ.get("KEEP_LAYOUT"):
        module.to(memory_format=torch.channels_last)
    if FORM == "graphs":
        return graphed(module)
    forward = module.forward
    compiled = (
        torch.compile(forward, mode=os.environ.get("MODE", "reduce-overhead"), backend="inductor") if GPU else forward
    )

    def call(*args, **options):
        if not rung or not module.training:
            return forward(*args, **options)
        with torch.autocast(
            DEVICE, torch.get_autocast_dtype(DEVICE) if torch.is_autocast_enabled(DEVICE) else torch.bfloat16
        ):
            if rung == 1:
                return floats(forward(*args, **options))
            return floats(tree.tree_map_only(torch.Tensor, torch.clone, compiled(*args, **options)))

    module.forward = call


def find_models():
    """The outermost modules that train, seen through DataParallel."""
    plain = nn.Module._call_impl

    def call(self, *args, **options):
        global depth
        if isinstance(self, nn.DataParallel):
            return plain(self, *args, **options)
        if (
            not depth
            and self.training
            and not any(self is m for m in models)
            and any(p.requires_grad for p in self.parameters())
        ):
            adopt(self)
        depth += 1
        try:
            return plain(self, *args, **options)
        finally:
            depth -= 1

    nn.Module._call_impl = call
    return lambda: setattr(nn.Module, "_call_impl", plain)


def now():
    GPU and torch.cuda.synchronize()
    return time.perf_counter()


def on_step(optimizer=None, *_):
    global step, rung, first, turn
    first = first or optimizer
    if optimizer is not first:
        return
    step += 1
    if step == 2 and not rung:
        restore()
    if rung == 2:
        torch.compiler.cudagraph_mark_step_begin()
    if step == WARM and "TURNS_FOLDER" in os.environ:
        folder = Path(os.environ["TURNS_FOLDER"])
        turn = socket.socket(socket.AF_UNIX)
        turn.connect(str(folder.parent / "socket"))
        turn.sendall(f"{folder.name}\n".encode())
        turn.recv(1)
    ends.append(now() if step in (WARM + SKIP, WARM + SKIP + COUNT) else time.perf_counter())
    if step == WARM + SKIP + COUNT:
        *others_s, longest_s = sorted(end - start for start, end in pairwise(ends[-COUNT - 1 :]))
        is_pause = longest_s > max(LEAST_PAUSE_S, PAUSE_TIMES * others_s[-1])
        ms = fmean(others_s if is_pause else [*others_s, longest_s]) * 1e3
        finite = all(p.isfinite().all() for m in models for p in m.parameters())
        print(f"\nRESULT {RUNGS[rung]} {ms:.2f} ms finite={bool(finite)} {sorted(set(notes))}", flush=True)
        if "TURNS_FOLDER" in os.environ:
            turn.shutdown(socket.SHUT_RDWR)
        step, rung = 0, rung + 1
        if rung == len(RUNGS):
            for worker in multiprocessing.active_children():
                worker.terminate()
            os._exit(0)


def restore():
    pass


if FORM != "written":
    settings()
    restore = find_models()
if os.environ.get("FADED"):
    fade_new_lengths()
if os.environ.get("STEP_BY_CLIPPING"):  # a script with no optimizer
    clip = nn.utils.clip_grad_norm_
    nn.utils.clip_grad_norm_ = lambda *a, **k: (on_step(), clip(*a, **k))[1]
else:
    register_optimizer_step_post_hook(on_step)
if SCRIPT[0] == "-m":
    sys.argv, sys.path[0] = SCRIPT[1:], str(Path.cwd())
    runpy.run_module(SCRIPT[1], run_name="__main__", alter_sys=True)
else:
    sys.argv, sys.path[0] = SCRIPT, str(Path(SCRIPT[0]).resolve().parent)
    runpy.run_path(SCRIPT[0], run_name="__main__")
