"""The backward ops of the core set, called directly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .cases import Case, Check, aten, call, each_case, single
from .inputs import distinct, integers, normal

IMAGE, POOLED = distinct(2, 4, 7, 9), normal(2, 4, 4, 5)
ALL = [True, True, True]


def _max_pool(gradient: Tensor, x: Tensor) -> Tensor:
    window = [3, 3], [2, 2], [1, 1], [1, 1], False
    places = aten.max_pool2d_with_indices(x, *window)[1]
    return aten.max_pool2d_with_indices_backward(gradient, x, *window, places)


def _convolution(gradient: Tensor, x: Tensor, weight: Tensor) -> Any:
    return aten.convolution_backward(gradient, x, weight, [4], [2, 2], [1, 1], [1, 1], False, [0, 0], 2, ALL)


def _layer_norm(gradient: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return aten.native_layer_norm_backward(gradient, x, [33], mean, variance.rsqrt(), weight, bias, ALL)


def _group_norm(gradient: Tensor, x: Tensor, weight: Tensor) -> Any:
    variance, mean = torch.var_mean(x.view(2, 2, -1), -1, correction=0)
    return aten.native_group_norm_backward(gradient, x, mean, variance.rsqrt(), weight, 2, 4, 63, 2, ALL)


def _embedding(padding: int, by_frequency: bool) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda gradient, index: aten.embedding_dense_backward(gradient, index, 9, padding, by_frequency)


CASES = [
    call("convolution_backward/stride-groups", _convolution, POOLED, IMAGE, normal(4, 2, 3, 3)),
    call(
        "avg_pool2d_backward/padding-not-counted",
        lambda gradient, x: aten.avg_pool2d_backward(gradient, x, [3, 3], [2, 2], [1, 1], False, False, None),
        POOLED,
        IMAGE,
    ),
    call(
        "_adaptive_avg_pool2d_backward/uneven",
        lambda gradient, x: aten._adaptive_avg_pool2d_backward(gradient, x),
        POOLED,
        IMAGE,
    ),
    call("max_pool2d_with_indices_backward/overlapping", _max_pool, POOLED, IMAGE),
    call(
        "native_layer_norm_backward/affine", _layer_norm, normal(7, 33), normal(7, 33), normal(33), normal(33)
    ),
    call("native_group_norm_backward/affine", _group_norm, normal(2, 4, 7, 9), normal(2, 4, 7, 9), normal(4)),
    call(
        "embedding_dense_backward/padding-idx", _embedding(2, False), normal(3, 7, 6), integers(3, 7, high=8)
    ),
    single(
        "embedding_dense_backward/by-frequency", _embedding(-1, True), normal(21, 6), integers(21, high=8)
    ),
]


@each_case(CASES)
def test_gradient(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
