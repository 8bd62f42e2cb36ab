"""Gives a Hugging Face text model a few lengths in place of ever new ones, as a graph serves only one.

What is added is masked, and is cut off the results again, so heads and losses see the lengths that they had.
"""

import bisect
import gc
import inspect
import logging
import re
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import torch

from lit_stallwatch._fixes.graphs.call import CONSTANTS, parts_left_alone
from lit_stallwatch._torch import torch_internals
from lit_stallwatch._torch.patches import Patches

# Where launches set the pace, some more tokens cost nothing. Beyond the last, they seldom do.
_LENGTHS = (32, 64, 128, 192, 256, 384, 512, 768, 1024)
_FOR_EACH_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_SOURCE, _SOURCE_MASK = "encoder_hidden_states", "encoder_attention_mask"  # which a decoder attends to
_STATES, _POOLED = "last_hidden_state", "pooler_output"
_LIMITS_POSITIONS = re.compile(r"n_positions|max_(?!relative)\w*position\w*|max_seq\w*")  # in a config
_BY_NAME = {"return_dict": True}
_HARMLESS_HOOK = "make_inputs_require_grad"  # starts the name of one that LoRA scripts put on the embeddings


class FewLengths:
    """Stands in for the model's `forward`, which some libraries call directly.

    `graphs` undoes those of its parts. `is_wanted` says whether a call with those tokens could replay them.
    """

    def __init__(
        self, model: Any, graphs: Patches, keywords: dict[str, Any], is_wanted: Callable[[torch.Tensor], bool]
    ) -> None:
        self._model, self._forward, self._graphs, self._is_wanted = model, model.forward, graphs, is_wanted
        self._signature, self._parts = inspect.signature(model.forward), list(model.modules())[1:]
        self._keywords = {name: value for name, value in keywords.items() if name in self._signature.parameters}
        self._limit, self._longest, self._has_given_up = _most_positions(model.config), 0, False
        update_wrapper(self, model.forward, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._has_given_up:
            return self._forward(*args, **kwargs)
        given = dict(zip(self._signature.parameters, args, strict=False)) | kwargs
        if self._can_pad(given) and (outputs := self._padded_call(given)) is not None:
            return outputs
        with parts_left_alone():  # or they would fill their few graphs with lengths that don't come again
            return self._forward(*args, **kwargs)

    def _can_pad(self, given: dict[str, Any]) -> bool:
        tokens, source = given.get("input_ids"), given.get(_SOURCE)
        if not (torch.is_tensor(tokens) and tokens.dim() == 2 and self._is_wanted(tokens)):
            return False
        shapes = dict.fromkeys(_FOR_EACH_TOKEN, tokens.shape[1:])
        if torch.is_tensor(source):
            shapes |= {_SOURCE: source.shape[1:], _SOURCE_MASK: source.shape[1:2]}
        if not (torch.is_tensor(given.get("attention_mask")) or (torch.is_tensor(source) and self._is_causal)):
            return False
        for name, value in given.items():
            if torch.is_tensor(value) and value.dim():
                if value.shape[1:] != shapes.get(name):
                    return False
            elif not (torch.is_tensor(value) or type(value) in CONSTANTS):
                return False
        return not any(map(_would_see_padding, self._parts))

    @property
    def _is_causal(self) -> bool:
        """Given a source, its tokens never see later ones, and so it needs no mask. Some decide that for each call."""
        is_decoder = any(getattr(self._model.config, name, False) for name in ("is_decoder", "is_encoder_decoder"))
        return is_decoder and "is_decoder" not in self._signature.parameters

    def _padded_call(self, given: dict[str, Any]) -> Any:
        """None if the call must be made as it was given."""
        config, tokens = self._model.config, given["input_ids"]
        names = [*_FOR_EACH_TOKEN, *((_SOURCE, _SOURCE_MASK) if given.get(_SOURCE_MASK) is not None else ())]
        lengths = {name: _padded(given[name].shape[1], self._limit) for name in names if given.get(name) is not None}
        padded = lengths["input_ids"] + lengths.get(_SOURCE, 0)
        if padded > self._longest > 0 and not _has_room_to_grow(padded / self._longest, tokens.device):
            return self._give_up("may need their memory for a longer batch")
        self._longest = max(self._longest, padded)
        if max(lengths.values()) > _LENGTHS[-1]:
            return None
        pad_token = getattr(config, "pad_token_id", None)
        fillers = {"input_ids": pad_token if pad_token in range(config.vocab_size) else 0}
        longer = {name: _filled(given[name], length, fillers.get(name, 0)) for name, length in lengths.items()}
        lacking = {name: value for name, value in self._keywords.items() if given.get(name) is None}
        wants_tuple = given.get("return_dict") is False
        outputs = self._forward(**given | lacking | longer | (_BY_NAME if wants_tuple else {}))
        if not (isinstance(outputs, dict) and outputs.keys() - {_POOLED} == {_STATES}):
            return self._give_up("returns more than its last states, from which padding can't be cut off")
        outputs[_STATES] = outputs[_STATES][:, : tokens.shape[1]].contiguous()
        return tuple(outputs.values()) if wants_tuple else outputs

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        self._graphs.close()
        gc.collect()
        text = "StallWatch: %s runs without CUDA graphs, as it %s."
        logging.getLogger("lit_stallwatch").warning(text, type(self._model).__name__, reason)


def _would_see_padding(part: torch.nn.Module) -> bool:
    if not torch_internals.has_hooks(part):
        return False
    names = [getattr(each, "__name__", "") for each in torch_internals.forward_hooks(part)]
    return not (names and all(each.startswith(_HARMLESS_HOOK) for each in names))


def _most_positions(config: Any) -> int:
    """A model that has learnt its positions raises for more."""
    limits = [value for name, value in vars(config).items() if _LIMITS_POSITIONS.fullmatch(name) and type(value) is int]
    return min((each for each in limits if each > 0), default=_LENGTHS[-1])


def _padded(length: int, limit: int) -> int:
    return max(min(_LENGTHS[min(bisect.bisect_left(_LENGTHS, length), len(_LENGTHS) - 1)], limit), length)


def _filled(tensor: torch.Tensor, length: int, filler: Any) -> torch.Tensor:
    return torch.nn.functional.pad(tensor, (*(0, 0) * (tensor.dim() - 2), 0, length - tensor.shape[1]), value=filler)


def _has_room_to_grow(times: float, device: torch.device) -> bool:
    """It takes all the memory in use to grow with the length, though the weights don't."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return bool((times - 1) * torch.cuda.memory_reserved(device) < free_bytes)
