"""Works out the edits for one sync, where the code around it and what was recorded show them to be safe."""

from dataclasses import dataclass

import libcst as cst

from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.journal import CallSite, LoopEntry
from lit_stallwatch._model.usage import Rewrite
from lit_stallwatch._source import copies, settings, totals
from lit_stallwatch._source.callers import Callers
from lit_stallwatch._source.tree import Tree, called
from lit_stallwatch._source.usage import expressions_at

_ONLY_CALLS = {Rewrite.NO_PROGRESS_BAR: ("log", "log_dict"), Rewrite.LOG_A_TENSOR: ("log",)}


@dataclass(frozen=True, slots=True)
class Rewritten:
    """The lines of the call that a fix is about, and the edits, which may reach past them.

    `edits` is None if none is safe.
    """

    first_line: int
    last_line: int
    edits: list[Edit] | None


def rewrite(tree: Tree, location: CallSite, how: Rewrite, loop: LoopEntry | None, callers: Callers) -> Rewritten | None:
    """Tries one kind of rewrite at a call site. Returns None if it can't be made there."""
    nodes = expressions_at(tree, location)
    if how == Rewrite.PIN_BATCHES:
        return _pin_batches(tree, location, nodes, loop, callers)
    nodes = [node for node in nodes if how not in _ONLY_CALLS or called(node) in _ONLY_CALLS[how]]
    edits_by_node = [_edits(tree, node, location, how, loop, callers) for node in nodes]
    if not nodes or not all(edits_by_node):
        return None
    edits = [edit for found in edits_by_node for edit in found or ()]
    return Rewritten(min(tree.start(node)[0] for node in nodes), max(tree.end(node)[0] for node in nodes), edits)


def _edits(
    tree: Tree, node: cst.BaseExpression, location: CallSite, how: Rewrite, loop: LoopEntry | None, callers: Callers
) -> list[Edit] | None:
    match how:
        case Rewrite.KEEP_ON_DEVICE:
            # A notebook is not edited, because its other cells may use the value in ways that can't be seen.
            return (
                totals.keep_on_device(tree, node, location.operands, callers) if location.file.endswith(".py") else None
            )
        case Rewrite.UPLOAD_IN_BACKGROUND:
            loader_pins = loop.loader.pin_memory if loop and loop.loader else None
            return copies.upload_in_background(tree, node, location.operands, loader_pins, callers)
        case Rewrite.MAKE_ON_DEVICE:
            return copies.make_on_device(tree, node)
        case Rewrite.FILL_ELEMENT:
            return copies.fill_element(tree, node, callers)
        case Rewrite.LOG_A_TENSOR:
            return settings.log_a_tensor(tree, node, loop.precision if loop else None, callers)
        case _:
            return settings.no_progress_bar(tree, node, callers)


def _pin_batches(
    tree: Tree, location: CallSite, nodes: list[cst.BaseExpression], loop: LoopEntry | None, callers: Callers
) -> Rewritten | None:
    node = next((each for each in nodes if called(each) != "DataLoader"), None)
    if not (loader := settings.loader_behind(tree, location.line, node, loop.name if loop else "train")):
        return None
    # Pinning raises for a batch that holds a sparse tensor, or one that is on the GPU already.
    pinnable = all(operand.on_host and not operand.sparse for operand in location.operands)
    pinnable &= not (loop and loop.framework is None and loop.batch_on_host is False)
    edits = settings.pin_batches(tree, loader, callers) if pinnable else None
    return Rewritten(tree.start(loader)[0], tree.end(loader)[0], edits)
