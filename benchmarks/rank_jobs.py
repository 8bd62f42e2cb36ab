"""Jobs on two ranks that waste work, each with its fix, and twins that only look as if they did.

    GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/rank_jobs.py [JOB...]

Each run's files go to `runs/JOB`. With a GPU, both ranks use the first, over gloo.
"""

import argparse
import contextlib
import logging
import os
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from lit_stallwatch import Watcher

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
BATCH, CYCLE = 16, 4
size = argparse.Namespace(width=768, steps=48)


def network():
    torch.manual_seed(0)
    layers = nn.Linear(32, size.width), nn.ReLU(), nn.Linear(size.width, size.width), nn.Linear(size.width, 10)
    return nn.Sequential(*layers).to(DEVICE)


def samples(seed=0, ranks=1):
    draws, count = torch.Generator().manual_seed(seed), size.steps * BATCH * ranks
    return TensorDataset(torch.randn(count, 32, generator=draws), torch.randint(10, (count,), generator=draws))


def loader_of(dataset, **options):
    return DataLoader(dataset, BATCH, **options)


def own_share():
    dataset = samples(ranks=2)
    return loader_of(dataset, sampler=DistributedSampler(dataset))


def loss_of(model, batch):
    return cross_entropy(model(batch[0].to(DEVICE)), batch[1].to(DEVICE))


def train(model, batches, after_backward=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in batches:
        loss_of(model, batch).backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()


def average_gradients(model):
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
        weight.grad /= 2


def reduces_each_batch(watch, fixed=False, loader=own_share):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for number, batch in enumerate(watch.steps(loader()), 1):
        with model.no_sync() if fixed and number % CYCLE else contextlib.nullcontext():
            loss_of(model, batch).backward()  # reduces
        if not number % CYCLE:
            optimizer.step()
            optimizer.zero_grad()


def reduces_once(watch):
    reduces_each_batch(watch, fixed=True)


def reduces_each_chunk_by_hand(watch):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for inputs, labels in watch.steps(own_share()):
        for chunk in zip(inputs.chunk(CYCLE), labels.chunk(CYCLE), strict=True):
            loss_of(model, chunk).backward()  # reduces
            average_gradients(model)
        optimizer.step()
        optimizer.zero_grad()


def two_models_of_one_shape(watch):
    models = nn.ModuleList(DistributedDataParallel(network()) for _ in range(2))
    optimizer = torch.optim.SGD(models.parameters(), 0.01)
    for batch in watch.steps(own_share()):
        for model in models:
            loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def no_sampler(watch):
    train(DistributedDataParallel(network()), watch.steps(loader_of(samples(), shuffle=True)))


def no_sampler_and_reduces_each_batch(watch):
    reduces_each_batch(watch, loader=lambda: loader_of(samples()))


def no_sampler_and_own_order(watch):
    order = torch.Generator().manual_seed(dist.get_rank())
    train(DistributedDataParallel(network()), watch.steps(loader_of(samples(), shuffle=True, generator=order)))


def own_files(watch):
    train(DistributedDataParallel(network()), watch.steps(loader_of(samples(seed=dist.get_rank()), shuffle=True)))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples())


def one_stream_reduced_by_hand(watch):
    model = network()
    train(model, watch.steps(loader_of(Stream())), lambda: average_gradients(model))


def one_seed_and_no_loader(watch):
    def draws(dataset):
        for _ in range(size.steps):
            watch.step()
            yield dataset[torch.randint(len(dataset), (BATCH,))]

    train(DistributedDataParallel(network()), draws(samples()))


def slices_each_batch(watch):
    batches = watch.steps(loader_of(samples(), shuffle=True))
    train(DistributedDataParallel(network()), ([each[dist.get_rank() :: 2] for each in batch] for batch in batches))


class SumOverRanks(nn.Module):
    def forward(self, part):
        whole = part.detach().clone()
        dist.all_reduce(whole)
        return part + (whole - part.detach())


def splits_the_model(watch):
    train(nn.Sequential(network(), SumOverRanks()), watch.steps(loader_of(samples(), shuffle=True)))


JOBS = [
    reduces_each_batch,
    reduces_once,
    reduces_each_chunk_by_hand,
    two_models_of_one_shape,
    no_sampler,
    no_sampler_and_reduces_each_batch,
    no_sampler_and_own_order,
    own_files,
    one_stream_reduced_by_hand,
    one_seed_and_no_loader,
    slices_each_batch,
    splits_the_model,
]


def measured_saving(turns):
    """Of no_sync(), with no watching."""
    reduces_each_batch(SimpleNamespace(steps=iter), True)  # the first call also imports and warms up
    seconds = {False: 0.0, True: 0.0}
    for fixed in (False, True) * turns:
        began = time.perf_counter()
        reduces_each_batch(SimpleNamespace(steps=iter), fixed)
        seconds[fixed] += time.perf_counter() - began
    return 1 - seconds[True] / seconds[False]


def main():
    jobs = {job.__name__: job for job in JOBS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--width", type=int, default=size.width)
    parser.add_argument("--steps", type=int, default=size.steps)
    parser.add_argument("--turns", type=int, default=0, help="first measure what no_sync() saves, in that many turns")
    parser.parse_args(namespace=size)
    logging.disable(logging.WARNING)
    dist.init_process_group("gloo")
    if size.turns:
        print(f"no_sync() saves {measured_saving(size.turns):.0%}", flush=True)
    for name in size.jobs:
        with Watcher(dirpath=f"runs/{name}", device=DEVICE) as watch:
            jobs[name](watch)
        if not dist.get_rank():
            report = watch.report().to_dict()
            loop, wasted = (
                report["loops"]["train"],
                [each for each in report["findings"] if each["kind"] == "wasted_work"],
            )
            figures = [loop[key] for key in ("step_ms", "exposed_communication_ms", "samples_per_step", "verdict")]
            print(name, *figures, [(each["subject"], each["saving"]) for each in wasted], flush=True)
    os._exit(0)  # gloo's threads now and then abort a process as Python shuts down


if __name__ == "__main__":
    main()
