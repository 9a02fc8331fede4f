"""Gradients that add each element back into the places that it came from."""

import torch
from torch import Tensor

from numerics._support.torch_internals import find_op
from numerics.runners.simulation.kernels.call import OpCall
from numerics.runners.simulation.kernels.indexed import pooling_windows
from numerics.runners.simulation.summation import accumulator, scatter

Taps = tuple[Tensor, Tensor, Tensor]
"""Along one dim: a place of the gradient, a place of the result, and the weight between them."""


def _added(call: OpCall, size: int, places: Tensor, values: Tensor) -> Tensor:
    return scatter(values.new_zeros(size), places.flatten(), values.flatten(), call.how, call.generator)


def _is_plain(call: OpCall) -> bool:
    """Whether PyTorch's own kernel, run wide, is what the policy describes."""
    return accumulator(call.how) == call.working and call.how.order in (None, "sequential")


def _numbered(shape: list[int], start: int = 0) -> Tensor:
    return torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.float64).reshape(shape)


def padding(call: OpCall) -> Tensor:
    """The forward op, run on the numbers of the places, shows where each element came from."""
    source = call.given["self"]
    forward = find_op(f"aten.{call.name.removesuffix('_backward')}")
    places = forward(_numbered(source.shape), call.given["padding"])
    return _added(call, source.numel(), places.long(), call.first)


def max_pool(call: OpCall) -> Tensor:
    if _is_plain(call):
        return call.run_in(call.working)
    dims, source = 3 if "3d" in call.name else 2, call.given["self"]
    plane = source.shape[-dims:].numel()
    indices = call.given["indices"].reshape(source.numel() // plane, -1)
    return _added(call, source.numel(), indices + plane * torch.arange(len(indices))[:, None], call.first)


def embedding(call: OpCall) -> Tensor:
    if _is_plain(call):
        return call.run_in(call.working)
    given, width = call.given, call.first.shape[-1]
    rows, values = given["indices"].flatten().long(), call.first.to(call.working).reshape(-1, width)
    if given["scale_grad_by_freq"]:
        values = values / rows.bincount()[rows, None]
    kept = rows != given["padding_idx"]
    places = rows[kept, None] * width + torch.arange(width)
    return _added(call, given["num_weights"] * width, places, values[kept])


def embedding_bag(call: OpCall) -> Tensor:
    if call.given["sparse"]:
        raise NotImplementedError("sparse tensors are not modelled")
    return call.run_in(call.working)


def fold(call: OpCall) -> Tensor:
    if _is_plain(call):
        return call.run_in(call.working)
    window = [call.given[key] for key in ("kernel_size", "dilation", "padding", "stride")]
    shape = [call.first.shape[:-1].numel() // torch.Size(window[0]).numel(), *call.given["output_size"]]
    places = torch.ops.aten.im2col(_numbered(shape, start=1), *window)  # The padding reads place 0.
    return _added(call, torch.Size(shape).numel() + 1, places.long(), call.first)[1:]


def windows(call: OpCall) -> Tensor:
    """The gradient of `Tensor.unfold`."""
    given = call.given
    places = _numbered(given["input_sizes"]).unfold(given["dim"], given["size"], given["step"])
    return _added(call, torch.Size(given["input_sizes"]).numel(), places.long(), call.first)


def _spread(call: OpCall, grad: Tensor, sizes: list[int], taps: list[Taps]) -> Tensor:
    """For an op that treats each of the last dims on its own."""
    values = grad.to(call.working).reshape(-1, *grad.shape[-len(taps) :])
    places, total = torch.arange(len(values)), len(values) * torch.Size(sizes).numel()
    for size, (sources, targets, weights) in zip(sizes, taps, strict=True):
        values = values.movedim(1, -1)[..., sources] * weights.to(values.dtype)
        places = places[..., None] * size + targets
    return _added(call, total, places, values)


def average_pool(call: OpCall) -> Tensor:
    if _is_plain(call):
        return call.run_in(call.working)
    dims, source = 3 if "3d" in call.name else 2, call.given["self"]
    sizes, taps = list(source.shape[-dims:]), []
    forward = find_op(f"aten.{call.name.removesuffix('_backward')}")
    shares = forward(torch.ones(1, *sizes, dtype=torch.float64), *_pooling_arguments(call, dims))[0]
    for dim, size in enumerate(sizes):
        places, valid = pooling_windows(call, dim, dims, size, shares.shape[dim])
        sources = valid.nonzero()[:, 0]
        taps.append((sources, places[valid], 1 / valid.sum(-1).double()[sources]))
    return _spread(call, call.first * shares, sizes, taps)


def _pooling_arguments(call: OpCall, dims: int) -> list[object]:
    return [call.first.shape[-dims:]] if "adaptive" in call.name else list(call.given.values())[2:]


def resample(call: OpCall) -> Tensor:
    """The forward op, run on an identity along one dim, shows that dim's weights."""
    if _is_plain(call):
        return call.run_in(call.working)
    given, taps = call.given, []
    sizes, scales = given["input_size"][2:], [given[key] for key in given if key.startswith("scales")]
    forward = (
        torch.ops.aten.upsample_bicubic2d if "cubic" in call.name else torch.ops.aten.upsample_bilinear2d
    )
    for size, results, scale in zip(sizes, given["output_size"], scales, strict=True):
        identity = torch.eye(size, dtype=call.working).reshape(size, 1, 1, size)
        weights = forward(identity, [1, results], given["align_corners"], None, scale).reshape(size, results)
        targets, sources = weights.nonzero().unbind(1)
        taps.append((sources, targets, weights[targets, sources]))
    return _spread(call, call.first, sizes, taps)
