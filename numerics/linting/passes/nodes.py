"""Reading the nodes of an exported graph, whose values are fake tensors."""

from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.torch_internals import OpOverload, is_mutating, may_alias, named_arguments
from numerics.model.casts import kept_ops
from numerics.model.program.locations import module_stack
from numerics.model.program.nodes import op_of

aten = torch.ops.aten


def module_of(node: fx.Node) -> str:
    return next((path for path, _ in reversed(module_stack(node, None).values())), "")


def value_of(argument: Any) -> Any:
    """The fake value of a node, or else the constant itself."""
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def dtype_of(argument: Any) -> torch.dtype | None:
    return value.dtype if isinstance(value := value_of(argument), Tensor) else None


def arguments_of(node: fx.Node) -> dict[str, Any]:
    assert isinstance(node.target, OpOverload)
    return named_arguments(node.target, node.args, node.kwargs)


def users_of(node: fx.Node) -> list[fx.Node]:
    """Those that use its value, as export's checks of dtypes do not."""
    return [user for user in node.users if user.target is not aten._assert_tensor_metadata.default]


def may_be_written(node: fx.Node) -> bool:
    """Whether an in-place op may change the node's value, itself or through a view."""
    for user in users_of(node):
        if not isinstance(value_of(user), Tensor | list | tuple) and not is_mutating(user.target):
            continue
        if is_mutating(user.target) and user.target is not aten.detach_.default:
            if (
                user.args[:1] == (node,)
                or node in user.kwargs.values()
                or not op_of(user).startswith("aten.")
            ):
                return True
        elif may_alias(user.target) and user.op != "output" and may_be_written(user):
            return True
    return False


def is_cast(node: fx.Node) -> bool:
    return kept_ops.is_cast(node) or op_of(node) == "prims.convert_element_type.default"
