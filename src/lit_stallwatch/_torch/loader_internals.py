"""Every private part of torch's DataLoader that we use. tests/torch/test_internals.py notices a change."""

import copy
import itertools
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
)
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lit_stallwatch._model.journal import Loader
from lit_stallwatch._torch.patches import Patches, lasting

WORKER_LOOP = "_worker_loop"  # the function that a worker runs
NEXT = _BaseDataLoaderIter, "__next__"
NEXT_INDICES = _BaseDataLoaderIter, "_next_index"
RESET = _BaseDataLoaderIter, "_reset"
ITER = DataLoader, "__iter__"
NEW_ITERATOR = DataLoader, "_get_iterator"
USUAL_PREFETCH = 2  # batches for each worker
_FETCHERS = fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher
_FETCH_CODES = {kind.fetch.__code__ for kind in _FETCHERS}
_OF_ANY_MODULE = vars(torch.nn.Module()).keys() - {"training"}


def wrap_worker_init(patches: Patches, wrap: Callable[[Any, int, Any], Any]) -> None:
    """`wrap` is given a new iterator, its number of workers and its `worker_init_fn`, and returns the one to use."""

    class OnSet:
        """It has no `__get__`, so the attribute is read from the iterator as usual."""

        def __set__(self, iterator: Any, init: Any) -> None:
            workers = getattr(iterator, "_num_workers", 0)
            vars(iterator)["_worker_init_fn"] = wrap(iterator, workers, init) if workers else init

    patches.set(_BaseDataLoaderIter, "_worker_init_fn", OnSet())


def wrap_fetch(around: Callable[..., Any]) -> None:
    """For good, so only in a worker or a trial. `around` gets the function that makes a batch, and its arguments."""
    for kind in _FETCHERS:
        lasting.around(kind, "fetch", around)


def is_making_a_batch() -> bool:
    """Whether the caller runs inside a loader's dataset or its `collate_fn`."""
    return any(frame.f_code in _FETCH_CODES for frame, _ in traceback.walk_stack(sys._getframe()))


def endless_batches(loader: Any, keywords: dict[str, bool | int]) -> Iterator[Any]:
    """From a copy of the loader with these keywords. Its workers go on through its epochs, unless it is a stream."""
    vars(ours := copy.copy(loader)).update(keywords, persistent_workers=False)
    ours.prefetch_factor = (loader.prefetch_factor or USUAL_PREFETCH) if ours.num_workers else None
    indices = itertools.chain.from_iterable(itertools.repeat(loader._index_sampler))
    vars(ours)["batch_sampler" if loader._auto_collation else "sampler"] = indices
    while True:
        yield next(batches := ours._get_iterator())  # it raises for a stream that can be read only once
        yield from batches


def count_a_batch(iterator: Any) -> None:
    """For one that is given in its place. It ends the iterator's epoch where its own batches would."""
    dataset, sampler = iterator._dataset, iterator._index_sampler
    with suppress(TypeError, NotImplementedError):  # it has no length
        if not isinstance(dataset, IterableDataset) and iterator._num_yielded >= len(sampler):
            raise StopIteration
    iterator._num_yielded += 1


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


def sampler_of(iterator: Any) -> Any:
    return iterator._index_sampler


def parts_of(iterator: Any) -> dict[str, Any]:
    """What a worker would be given to fetch with."""
    return {"dataset": iterator._dataset, "collate_fn": iterator._collate_fn}


def has_workers(iterator: Any) -> bool:
    return bool(iterator._num_workers)


def global_generators() -> tuple[Any, ...]:
    """Those that torch seeds anew for each worker."""
    return vars(random)["_inst"], np.random.mtrand._rand, torch.default_generator


def times_changed(tensor: torch.Tensor) -> int:
    """In place. torch doesn't count that for a tensor that was made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def with_members(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's public attributes, with the parameters, buffers and modules that it keeps apart from them."""
    members = [attributes.get(name) or {} for name in ("_parameters", "_buffers", "_modules")]
    own = {name: value for name, value in attributes.items() if name not in _OF_ANY_MODULE}
    return own | {name: value for each in members for name, value in each.items()}


def is_unused(iterator: Any) -> bool:
    return not iterator._num_yielded


def settings_of(iterator: Any) -> tuple[Loader, int | None, Any]:
    """Its loader's settings, its `prefetch_factor`, and the sampler that gives the indices of each batch."""
    sampler = iterator._index_sampler
    size = getattr(sampler, "batch_size", None) if iterator._auto_collation else None
    pinned, persistent = bool(iterator._pin_memory), bool(iterator._persistent_workers)
    iterable = isinstance(iterator._dataset, IterableDataset)
    loader = Loader(iterator._num_workers, pinned, persistent, size if isinstance(size, int) else None, iterable)
    return loader, getattr(iterator, "_prefetch_factor", None), sampler


def length_if_whole(iterator: Any) -> int | None:
    """The length of its dataset, if one of torch's own samplers takes each sample of that once in an epoch."""
    batches = iterator._index_sampler
    sampler: Any = batches.sampler if type(batches) is BatchSampler else batches
    is_shuffle = type(sampler) is RandomSampler and not sampler.replacement and sampler._num_samples is None
    is_whole = (is_shuffle or type(sampler) is SequentialSampler) and sampler.data_source is iterator._dataset
    return len(sampler) if is_whole else None


def fetches_tensor_rows(iterator: Any) -> bool:
    """Whether it takes the rows of a plain TensorDataset one by one, and stacks them again."""
    dataset = iterator._dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    plain_collate = getattr(iterator._collate_fn, "__name__", "") == "default_collate"
    return type(dataset) is TensorDataset and iterator._auto_collation and plain_collate
