"""What the dispatch modes need to know of each op, worked out once."""

from typing import NamedTuple

import torch

from numerics._support.torch_internals import OpOverload, is_mutating, is_view, pure_form
from numerics.policy.ops import SUMMING, op_class
from numerics.pytest_plugin.portability.refusals import may_be_refused
from numerics.pytest_plugin.portability.streams import is_random
from numerics.runners.simulation.conditions import has_traits
from numerics.runners.simulation.interception import SAME_EVERYWHERE

LSTSQ = torch.ops.aten.linalg_lstsq.default
"""Its default driver is another on CUDA, and so are the shapes of its results."""
_ARITHMETIC = frozenset(("pointwise", "cast", "comparison", "integer"))
_NEVER_RAISE = _ARITHMETIC | SUMMING | {"movement", "interpolation", "range", "spectral"}
"""Classes of ops that accept any floating values."""
_BY_VALUE = frozenset((torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape))


class Role(NamedTuple):
    """What one op does with its values."""

    op: OpOverload
    names: tuple[str, str]
    """Its own, and that of its form which writes to no argument."""
    is_view: bool
    is_exact: bool
    """Every device gives the same result."""
    is_pointwise: bool
    reads: bool
    """Its arguments' values may decide a number, a shape or an error."""
    may_index: bool
    writes: bool
    draws: bool
    may_be_refused: bool


_ROLES: dict[int, Role] = {}


def role_of(op: OpOverload) -> Role:
    if (role := _ROLES.get(id(op))) is None:  # An op's own hash is computed in Python.
        name, kind = str(op), op_class(str(op))
        role = _ROLES[id(op)] = Role(
            op,
            (name, str(pure_form(op) or op)),
            is_view(op),
            is_exact=kind in SAME_EVERYWHERE and not has_traits(name),
            is_pointwise=kind == "pointwise" and not has_traits(name),
            reads=kind not in _NEVER_RAISE or not _BY_VALUE.isdisjoint(op.tags),
            may_index=kind not in _ARITHMETIC,
            writes=is_mutating(op),
            draws=is_random(name),
            may_be_refused=may_be_refused(op),
        )
    return role
