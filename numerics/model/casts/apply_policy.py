"""`apply_policy`: a model with a policy's casts written out, ready to export."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from numerics._support.errors import NumericsError, TargetError
from numerics._support.formats.precision import Precision
from numerics._support.tensors import copy_of, named_leaves
from numerics._support.torch_internals import tree_flatten, tree_unflatten
from numerics.model.capture.autocast import called_under
from numerics.model.capture.capture import CaptureError
from numerics.model.capture.copier import Copier
from numerics.model.capture.devices import OnCpu, following_device
from numerics.model.program.nodes import info
from numerics.model.program.outputs import is_write, label_of
from numerics.model.program.program import Program
from numerics.model.program.state import contained
from numerics.model.source import open_source
from numerics.model.target import Target
from numerics.policy.load import PolicyLike, load_policy


class WithCasts(nn.Module):
    """Takes the model's arguments, in the old dtype or the new, and gives the model's structure back."""

    def __init__(self, program: Program, target: Target, example_output: Any) -> None:
        super().__init__()
        self.graph_module = following_device(program.module(copy_of))
        self._names, self._positional = program.output_names, target.parameter_names()
        self._inputs, self._shapes = list(map(info, program.placeholders)), target.sample.shapes
        self._count, self._keywords = len(target.sample.args), list(target.sample.kwargs)
        leaves, self._layout = tree_flatten(example_output)
        # An object that cannot be rebuilt, such as a cache, comes back as a tuple of its tensors.
        counts = [sum(isinstance(value, Tensor) for _, value in named_leaves(leaf)) for leaf in leaves]
        self._leaves = [
            (count, isinstance(leaf, Tensor), None if count else leaf)
            for count, leaf in zip(counts, leaves, strict=True)
        ]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._positional, args, strict=False)) | kwargs
        try:
            ordered = [
                *args[: self._count],
                *(given[name] for name in self._positional[len(args) : self._count]),
            ]
            tensors = [
                tensor
                for tensor in tree_flatten((ordered, [given[key] for key in self._keywords]))[0]
                if isinstance(tensor, Tensor)
            ]
        except KeyError as error:
            raise TargetError(
                f"the argument {error} is missing. Pass those that apply_policy was given."
            ) from None
        self._check_shapes(tensors)
        inputs = [tensor.to(details.dtypes[0]) for tensor, details in zip(tensors, self._inputs, strict=True)]
        results = dict(zip(self._names, self.graph_module(*inputs), strict=True))
        held = dict(self.graph_module.named_buffers()) | dict(self.graph_module.named_parameters())
        held |= {
            details.label: tensor
            for tensor, details in zip(tensors, self._inputs, strict=True)
            if details.label
        }
        for name in filter(is_write, results):
            if (target := held.get(label_of(name))) is not None:
                target.copy_(results[name])
        feed = iter(results.values())
        leaves = [
            next(feed) if is_tensor else tuple(next(feed) for _ in range(count)) if count else constant
            for count, is_tensor, constant in self._leaves
        ]
        return tree_unflatten(leaves, self._layout)

    def _check_shapes(self, tensors: Sequence[Tensor]) -> None:
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        if shapes != self._shapes:
            ours, theirs = (
                ", ".join(str(list(entry)) for entry in group) for group in (self._shapes, shapes)
            )
            raise TargetError(
                f"apply_policy's module is fixed to inputs of shape {ours}, and got {theirs or 'none'}. "
                "Use numerics.patch for a module that takes any shape."
            )


def apply_policy(
    model: Any,
    args: Sequence[Any] | Tensor,
    policy: PolicyLike,
    *,
    dtype: object = None,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    autocast: object = None,
) -> nn.Module:
    """The uncast `model` in `dtype`, with explicit casts around the ops that `apply` rules keep wider.

    The result holds a captured graph, so it is fixed to the shapes of `args` and to the values of
    any arguments that are not tensors. `backend` turns on the rules that select one. With `autocast`,
    the casts of that autocast are written out too, so the result is called outside any.
    It is on CUDA if the model or its inputs are, and `to` moves it.
    """
    target, loaded = Target.checked(model, args, kwargs), load_policy(policy)
    with contained(0):
        try:
            source = open_source(target, Precision.of(dtype, autocast), 0, may_trace=False)
            rewritten = source.rewritten(loaded, backend)
        except CaptureError as error:
            raise NumericsError(f"{error}. apply_policy needs a model that torch.export accepts.") from error
        sample = Copier().sample(target.sample)
        own = Copier().model(target.runnable().model)
        with called_under(source.target.autocast), OnCpu():
            example = own(*sample.args, **sample.kwargs)
        module = WithCasts(rewritten.program, target, example).eval()
    if eager := [
        str(applied.origin)
        for applied in rewritten.applied
        if applied.action == "run in eager" and applied.ops
    ]:
        warnings.warn(
            f"{', '.join(eager)}: a module cannot say to run an op in eager; tell your compiler.",
            stacklevel=2,
        )
    return module.cuda() if target.has_cuda_weights() or target.has_cuda_inputs() else module
