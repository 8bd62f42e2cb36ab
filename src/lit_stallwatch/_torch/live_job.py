"""The objects of a running job, in which a fix switches itself on."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from lit_stallwatch._torch.patches import Patches


@dataclass(frozen=True, slots=True)
class LiveJob:
    models: list[Any]  # the outermost modules that a step calls
    optimizers: list[Any]
    loader_keywords: dict[str, bool | int] = field(default_factory=dict)  # the training's loader follows these
    with_new_shapes: list[Any] = field(default_factory=list)  # those of its models that get some in nearly every step

    def give_loader(self, keyword: str, value: bool | int, undo: Patches) -> None:
        self.loader_keywords[keyword] = value
        undo.callback(self.loader_keywords.pop, keyword)


def text_models_in(model: Any) -> list[Any]:
    """Hugging Face's own, without their heads. Each turns masked tokens into states."""
    found = [each for each in model.modules() if _takes_masked_tokens(each)]
    return [each for each in found if sum(map(_takes_masked_tokens, each.modules())) == 1]


def _takes_masked_tokens(module: Any) -> bool:
    forward = type(module).forward
    if not (
        str(getattr(forward, "__module__", "")).startswith("transformers.") and hasattr(module, "base_model_prefix")
    ):
        return False
    return {"input_ids", "attention_mask"} <= inspect.signature(forward).parameters.keys()


def makes_a_cache(model: Any) -> bool:
    """Of keys and values, as a Hugging Face decoder does even in training."""
    return any(getattr(vars(each).get("config"), "use_cache", None) is True for each in model.modules())
