"""Tells ordinary tensors from those on which not every operator works."""

import torch


def is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_quantized)
