"""torch's tensors as nodes."""

import torch
from torch import Tensor

from numerics.linting.readers.arrays import span_of_array
from numerics.linting.spans import Span


def span_of_tensor(tensor: object) -> Span | None:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not isinstance(tensor, Tensor):
        return None
    if tensor.is_meta or tensor.is_complex() or tensor.is_quantized or tensor.layout != torch.strided:
        return None
    plain = tensor.detach().cpu().resolve_neg()
    return span_of_array(
        (plain.float() if plain.is_floating_point() and plain.itemsize < 4 else plain).numpy()
    )


def span_of_example(tensor: object) -> Span | None:
    """An example's floats say little about other inputs. Its positions and ids show how large they get."""
    is_index = isinstance(tensor, Tensor) and tensor.dtype in (torch.int32, torch.int64)
    return span_of_tensor(tensor) if is_index else None
