"""Keeping activations, in place of computing them again in the backward pass."""

from __future__ import annotations

from collections.abc import Iterator

from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.settings.setting import Line, Switch
from lit_stallwatch._fixes.settings.setup import Setup
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._source.sources import Code
from lit_stallwatch._source.tree import called, cst, last_name, receiver

_OPTIONS = ("use_reentrant", "preserve_rng_state", "determinism_check", "debug", "early_stop")  # of `checkpoint`
_KEYWORDS = (
    "gradient_checkpointing", "activation_checkpointing", "use_gradient_checkpointing", "use_checkpoint",
    "grad_checkpointing",
)  # fmt: skip
_TURN_IT_ON = (
    "set_grad_checkpointing", "enable_gradient_checkpointing", "apply_activation_checkpointing", "checkpoint_wrapper",
    "prepare_model_for_kbit_training",
)  # fmt: skip


class KeepActivations(Switch):
    name = "recompute"
    label = "No gradient checkpointing"
    advice = Advice(
        "recomputing activations",
        "Turn gradient checkpointing off, and try that with your largest batch.",
        "nothing",
    )
    caution = "Without checkpointing the job needs more memory, and only its first batches were tried."
    trainer_arguments = {"transformers": ("gradient_checkpointing", False)}
    keywords = _KEYWORDS
    calls: list[CallSite] = []  # the lines that were seen to call `checkpoint`, or a model that does

    def lines(self, setup: Setup) -> Iterator[Line]:
        """The user's own calls of `checkpoint`, or else what switches a library's on."""
        sources, ran = setup.sources, {(each.file, each.line) for each in self.calls}
        own = [
            call
            for call in sources.calls_to("checkpoint", "checkpoint_sequential")
            if any(file == call.path and call.tree.spans(call.node, line) for file, line in ran)
        ]
        yield from map(_called_directly, own)
        if own:
            return
        yield from super().lines(setup)
        for call in sources.calls_to("gradient_checkpointing_enable", "activation_checkpointing_enable"):
            model = receiver(call.node)
            off = model and f"{call.tree.operand(model)}.{called(call.node).replace('enable', 'disable')}()"
            yield Line(call, call.tree.replace(call.node, off) if off else None)
        yield from map(Line, sources.calls_to(*_TURN_IT_ON))


def _called_directly(call: Code[cst.Call]) -> Line:
    """`layer(x)` for `checkpoint(layer, x, use_reentrant=False)`."""
    tree, given = call.tree, [each for each in call.node.args if last_name(each.keyword) not in _OPTIONS]
    is_plain = given and not (given[0].star or given[0].keyword) and all(each.star != "**" for each in given)
    if called(call.node) != "checkpoint" or not is_plain or "context_fn" in (last_name(each.keyword) for each in given):
        return Line(call)
    arguments = [(f"{each.keyword.value}=" if each.keyword else each.star) + tree.code(each.value) for each in given]
    return Line(call, tree.replace(call.node, f"{tree.operand(given[0].value)}({', '.join(arguments[1:])})"))
