"""One call's forward pass as a CUDA graph, with a graph for each of the backward passes that it has had."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from lit_stallwatch._fixes.graphs.call import Call, CannotCapture
from lit_stallwatch._fixes.graphs.guard import Guard
from lit_stallwatch._fixes.graphs.outputs import Gradients, linked, stop_at_results
from lit_stallwatch._fixes.graphs.watching import Operators
from lit_stallwatch._garbage import collector_paused
from lit_stallwatch._torch import torch_internals, versions
from lit_stallwatch._torch.tensors import is_plain
from lit_stallwatch._torch.torch_internals import storage_key, tree_flatten, tree_leaves, tree_unflatten

SECOND_DERIVATIVE = "is differentiated twice"
_LOOKED_INTO = "returns a tensor that another of its outputs is made from, and whose gradient may be read"
# What a graph would do to its stand-in for a weight, or only once.
_NOT_IN_A_GRAPH = {"backward", "register_hook", "retain_grad", "register_post_accumulate_grad_hook"}
_READS_GRAD = inspect.getattr_static(torch.Tensor, "grad").__get__


class _Backward(NamedTuple):
    graph: torch.cuda.CUDAGraph
    given: list[torch.Tensor]
    gradients: Gradients


class _Turn:
    """One replay. It lives as long as the autograd node that may still ask for its gradients."""

    def __init__(self, number: int, random_state: torch.Tensor) -> None:
        self.number, self.random_state = number, random_state
        self.is_looked_into = False  # so the gradients between its results go through autograd's own edges


class Capture:
    """Capturing runs no kernel, so it moves no buffer and draws no random number. Making one raises `CannotCapture`.

    `written` are the module's tensors that the call changes in place. `refuse` is told if the job needs eager calls.
    """

    def __init__(self, call: Call, guard: Guard, written: list[torch.Tensor], refuse: Callable[[str], None]) -> None:
        self._guard, self._written, self._refuse = guard, written, refuse
        self._device = call.tensors[0].device
        self._stream, self._pool = torch.cuda.Stream(self._device), torch.cuda.graph_pool_handle()
        self._inputs = [torch.empty_like(each, requires_grad=each.requires_grad) for each in call.tensors]
        self._call = call.with_tensors(self._inputs)
        # A weight's own autograd node may belong to the default stream, which a capture must not touch.
        weights = {each: each.data.requires_grad_() for each in guard.tensors if each.requires_grad}
        mode = _WithStandIns(weights)
        # With hooks, autograd doesn't ask whether a saved tensor has been written to since: each replay does that.
        with self._capturing() as self._graph, torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda it: it):
            self._before_writing = torch_internals.copies_of(written)
            with mode:
                self._outputs, self._structure = tree_flatten(self._call.run_again())
        self._kept_alive = [each() for each in mode.seen]  # such as a mask in a cache, which may drop it
        self._handed_on = list(map(self._call.place_of, self._outputs))
        self._results = self._results_in(self._outputs)
        behind = [_edges_behind(each) for each in self._results]
        self._made_from = [self._results_behind(*each) for each in zip(self._results, behind, strict=True)]
        reached = self._check_leaves(behind, weights)
        self._weights = [weight for weight, stand_in in weights.items() if stand_in in reached]
        self._sources = [*self._inputs, *(weights[each] for each in self._weights)]
        self._gets_gradient = [each in reached for each in self._inputs]  # not one that the call detaches
        self._backwards: dict[tuple[bool, ...], _Backward | None] = {}
        self._turns = 0
        self._waiting: Callable[[], _Turn | None] = lambda: None

    def _results_in(self, outputs: list[Any]) -> list[torch.Tensor]:
        pairs = zip(outputs, self._handed_on, strict=True)
        return list({id(each): each for each, place in pairs if torch.is_tensor(each) and place is None}.values())

    def _results_behind(self, result: torch.Tensor, edges: set[tuple[Any, int]]) -> list[int]:
        places = [place for place, each in enumerate(self._results) if (each.grad_fn, each.output_nr) in edges]
        if any(storage_key(self._results[place]) == storage_key(result) for place in places):
            raise CannotCapture("returns a view of another of its outputs")
        return places

    def _check_leaves(
        self, behind: list[set[tuple[Any, int]]], stand_ins: dict[torch.Tensor, torch.Tensor]
    ) -> set[torch.Tensor]:
        """Returns the tensors that get a gradient. A replay is one node, from all of those to all the results."""
        behind = [edges for edges, each in zip(behind, self._results, strict=True) if each.requires_grad]
        leaves = [{node.variable for node, _ in each if hasattr(node, "variable")} for each in behind]
        reached = set[torch.Tensor]().union(*leaves)
        if not reached <= {*self._inputs, *stand_ins.values()}:
            raise CannotCapture("uses a tensor with a gradient that is neither an input nor one of its weights")
        # If such an output isn't used, autograd still calls whatever lies behind it, with no gradient.
        hooked = [stand_in for weight, stand_in in stand_ins.items() if any(torch_internals.gradient_hooks(weight))]
        if any(each in reached and not all(each in its for its in leaves) for each in (*self._inputs, *hooked)):
            raise CannotCapture("has an input, or a weight with a hook, that only some of its outputs depend on")
        return reached

    @property
    def is_free(self) -> bool:
        """Whether no backward pass still needs the activations of its latest replay."""
        return self._waiting() is None

    def replay(self, call: Call) -> Any:
        inputs = [each if gets else each.detach() for each, gets in zip(call.tensors, self._gets_gradient, strict=True)]
        results = list(_Replay.apply(self, *inputs, *self._weights))
        copies = dict(zip(map(id, self._results), linked(results, self._made_from), strict=True))
        outputs = [
            call.tensors[place] if place is not None else copies.get(id(each), each)
            for each, place in zip(self._outputs, self._handed_on, strict=True)
        ]
        return tree_unflatten(outputs, self._structure)

    def forward(self, node: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        inputs = tensors[: len(self._inputs)]
        self._turns += 1
        node.turn = _Turn(self._turns, torch.cuda.get_rng_state(self._device))
        self._waiting = weakref.ref(node.turn)
        for ours, given in zip(self._inputs, inputs, strict=True):
            ours.copy_(given)
        self._graph.replay()
        copies = torch_internals.copies_of(self._results)
        node.save_for_backward(*inputs)
        node.mark_non_differentiable(
            *(new for new, old in zip(copies, self._results, strict=True) if not old.requires_grad)
        )
        return copies

    def backward(self, node: Any, given: Gradients) -> Gradients:
        given = [each if result.requires_grad else None for each, result in zip(given, self._results, strict=True)]
        if torch.is_grad_enabled() or node.turn.number != self._turns or node.turn.is_looked_into:
            return self._eagerly(node, given)[0]
        self._waiting = lambda: None
        # A weight that only an unused output depends on must get no gradient, and not a gradient of zeros.
        if (used := tuple(each is not None for each in given)) not in self._backwards:
            self._backwards[used] = self._capture_backward(given)
        if backward := self._backwards[used]:
            for ours, theirs in zip(backward.given, (each for each in given if each is not None), strict=True):
                ours.copy_(theirs)
            backward.graph.replay()
        gradients = backward.gradients if backward else _gradients(self._results, self._sources, given)
        copies = iter(torch_internals.copies_of([each for each in gradients if each is not None]))
        return [None if each is None else next(copies) for each in gradients]

    def _capture_backward(self, given: Gradients) -> _Backward | None:
        """None if it must run eagerly. It can, as a replay has filled the very tensors that the capture saved."""
        ours = [None if each is None else torch.empty_like(each) for each in given]
        try:
            with self._capturing() as graph, Operators(self._device, raises=CannotCapture):
                gradients = _gradients(self._results, self._sources, ours)
        except CannotCapture:
            return None
        is_dense = all(each is None or is_plain(each) for each in gradients)
        return _Backward(graph, [each for each in ours if each is not None], gradients) if is_dense else None

    def between_results(self, node: Any, place: int, gradient: torch.Tensor) -> Gradients:
        """What each result gets of the gradient of the one at that place, other than by way of a third."""
        return self._eagerly(node, [gradient if each == place else None for each in range(len(self._results))])[1]

    def _eagerly(self, node: Any, given: Gradients) -> tuple[Gradients, Gradients]:
        """The gradients of the sources. If the turn is looked into, also those that arrive at the results."""
        create_graph = torch.is_grad_enabled()
        with ExitStack() as undo:
            if create_graph or node.turn.number != self._turns:
                results, sources = undo.enter_context(self._called_again(node))
            else:
                self._refuse(_LOOKED_INTO)
                results, sources = self._results, self._sources
            arrived = stop_at_results(results, given, undo) if node.turn.is_looked_into else []
            return _gradients(results, sources, given, create_graph=create_graph), arrived

    @contextmanager
    def _called_again(self, node: Any) -> Iterator[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        """Makes the call again, eagerly, for a second derivative or for activations that have been overwritten."""
        create_graph, state = torch.is_grad_enabled(), [each for each in self._guard.tensors if not each.requires_grad]
        self._refuse(SECOND_DERIVATIVE if create_graph else "has a backward pass again after a later call")
        state_now = torch_internals.copies_of(state)
        for tensor, before in zip(self._written, self._before_writing, strict=True):
            tensor.data.copy_(before)
        with torch.enable_grad(), torch.random.fork_rng([self._device]), self._guard.restored():
            if not self._guard.holds():
                raise RuntimeError("The module has changed since its call, which can't be made again. Drop graphed().")
            torch.cuda.set_rng_state(node.turn.random_state, self._device)
            # With views of its own, no gradient goes further back than this call.
            inputs, weights = ([each.view_as(each) for each in group] for group in (node.saved_tensors, self._weights))
            with _WithStandIns(dict(zip(self._weights, weights, strict=True))):
                results = self._results_in(tree_leaves(self._call.with_tensors(inputs).run_again()))
            yield results, [*inputs, *weights]
        for tensor, now in zip(state, state_now, strict=True):
            tensor.data.copy_(now)

    @contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Not `torch.cuda.graph`, which waits for the GPU, empties the cache and may collect all garbage."""
        graph = torch.cuda.CUDAGraph()
        torch_internals.drop_cublas_workspaces()  # so that the graph's own is in its pool, and goes with it
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            with collector_paused(), torch.cuda.stream(self._stream):  # freeing another graph would spoil the capture
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    yield graph
                finally:
                    versions.end_capture(graph, self._device, self._pool)
        except CannotCapture:
            raise
        except Exception as error:
            raise CannotCapture(f"fails in a capture, with {type(error).__name__}: {error}".splitlines()[0]) from None
        finally:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
            torch_internals.drop_cublas_workspaces()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, capture: Capture, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        node.capture = capture
        node.set_materialize_grads(False)
        return tuple(capture.forward(node, tensors))

    @staticmethod
    def backward(node: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *node.capture.backward(node, given)


class _WithStandIns(TorchFunctionMode):
    """Gives each of torch's functions a stand-in in place of a weight, however the module has got hold of that."""

    def __init__(self, stand_ins: dict[torch.Tensor, torch.Tensor]) -> None:
        super().__init__()
        self._stand_ins = {id(weight): stand_in for weight, stand_in in stand_ins.items()}
        self.seen: list[weakref.ref[torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _NOT_IN_A_GRAPH or func == _READS_GRAD:
            raise CannotCapture(f"uses {name if name in _NOT_IN_A_GRAPH else '.grad'} in its forward pass")
        return func(*map(self._replaced, args), **{key: self._replaced(each) for key, each in (kwargs or {}).items()})

    def _replaced(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replaced, value))
        if torch.is_tensor(value):
            self.seen.append(weakref.ref(value))
        return self._stand_ins.get(id(value), value)


def _gradients(
    results: list[torch.Tensor], sources: list[torch.Tensor], given: Gradients, *, create_graph: bool = False
) -> Gradients:
    used = [(result, each) for result, each in zip(results, given, strict=True) if each is not None]
    if not used:
        return [None] * len(sources)
    outputs, seeds = zip(*used, strict=True)
    wanted = [each for each in sources if each.requires_grad]
    with torch.autocast("cuda", enabled=False):
        found = iter(torch.autograd.grad(outputs, wanted, seeds, True, create_graph, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in sources]


def _edges_behind(result: torch.Tensor) -> set[tuple[Any, int]]:
    """Each is an autograd node, and which of its outputs is used."""
    edges: set[tuple[Any, int]] = set()
    nodes: list[Any] = [result.grad_fn] if result.grad_fn else []
    for node in nodes:  # which grows
        if isinstance(node, BackwardCFunction):
            raise CannotCapture(f"has a backward pass that is written in Python, {type(node).__name__}")
        new = {edge for edge in node.next_functions if edge[0] is not None} - edges
        nodes += [each for each, _ in new]
        edges |= new
    return edges
