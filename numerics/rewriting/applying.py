"""`apply_policy`: a model with a policy's casts written out, ready to export."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from numerics._errors import NumericsError, TargetError
from numerics._formats import float_name
from numerics._tensors import named_leaves
from numerics._torch import tree_flatten, tree_unflatten
from numerics.policy.loading import PolicyLike, load_policy
from numerics.program.capture import Call, CaptureError, Flat, run_eagerly
from numerics.program.graph import Program, info
from numerics.program.state import contained
from numerics.rewriting.rules import Captures


class WithCasts(nn.Module):
    """Takes the model's arguments, in the old dtype or the new, and gives the model's structure back."""

    def __init__(self, program: Program, call: Call, example_output: Any) -> None:
        super().__init__()
        self.graph_module = program.module()
        self._names, self._positional = program.output_names, call.parameter_names()
        self._inputs = [info(node) for node in program.nodes if node.op == "placeholder"]
        self._count, self._keywords = len(call.args), list(call.kwargs)
        leaves, self._layout = tree_flatten(example_output)
        # An object that cannot be rebuilt, such as a cache, comes back as a tuple of its tensors.
        counts = [sum(isinstance(each, Tensor) for _, each in named_leaves(leaf)) for leaf in leaves]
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
                each
                for each in tree_flatten((ordered, [given[key] for key in self._keywords]))[0]
                if isinstance(each, Tensor)
            ]
        except KeyError as error:
            raise TargetError(
                f"the argument {error} is missing. Pass those that apply_policy was given."
            ) from None
        inputs = [each.to(details.dtypes[0]) for each, details in zip(tensors, self._inputs, strict=True)]
        results = dict(zip(self._names, self.graph_module(*inputs), strict=True))
        held = dict(self.graph_module.named_buffers()) | dict(self.graph_module.named_parameters())
        held |= {
            details.label: each for each, details in zip(tensors, self._inputs, strict=True) if details.label
        }
        for name in [name for name in results if not name.startswith("output")]:
            if (target := held.get(name.partition(" ")[2])) is not None:
                target.copy_(results[name])
        feed = iter(results.values())
        leaves = [
            next(feed) if is_tensor else tuple(next(feed) for _ in range(count)) if count else constant
            for count, is_tensor, constant in self._leaves
        ]
        return tree_unflatten(leaves, self._layout)


def apply_policy(
    model: Any,
    args: Sequence[Any] | Tensor,
    policy: PolicyLike,
    *,
    dtype: object = None,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
) -> nn.Module:
    """The uncast `model` in `dtype`, with explicit casts around the ops that `apply` rules keep wider.

    The result holds a captured graph, so it is fixed to the shapes of `args` and to the values of
    any arguments that are not tensors. `backend` turns on the rules that select one.
    """
    call, loaded = Call.checked(model, args, kwargs), load_policy(policy)
    with contained(0):
        run_eagerly(call)
        try:
            rewritten = Captures(call, None if dtype is None else float_name(dtype), 0).rewritten(
                loaded, backend
            )
        except CaptureError as error:
            raise NumericsError(f"{error}. apply_policy needs a model that torch.export accepts.") from error
        flat = Flat(call.runnable(), None)
        module = WithCasts(rewritten.program, call, flat.call(*flat.inputs())).eval()
    if eager := [
        str(each.origin) for each in rewritten.applied if each.action == "run in eager" and each.ops
    ]:
        warnings.warn(
            f"{', '.join(eager)}: a module cannot say to run an op in eager; tell your compiler.",
            stacklevel=2,
        )
    return module
