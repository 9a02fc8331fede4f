"""Tensors that a call leaves in a module's buffers and attributes, such as a cache of keys."""

import contextlib
from typing import Any

from torch import Tensor, nn

from numerics._support.errors import TargetError
from numerics._support.formats.precision import Precision
from numerics._support.tensors import identical, named_leaves
from numerics.model.capture.eager import EagerRun, run_eagerly
from numerics.model.target import Carried, Target

_TORCHS_OWN = frozenset(vars(nn.Module())) - {"_buffers"}


def carried_by(target: Target, eager: EagerRun, precision: Precision, seed: int) -> Carried:
    """Each tensor that `eager` left, with the one that the cast model leaves in its place."""
    before, after = _attributes(target.model), _attributes(eager.model)
    if target.carried or not all(identical(tensor, before.get(path)) for path, tensor in after.items()):
        with contextlib.suppress(TargetError):
            cast = _attributes(run_eagerly(target, seed, precision).model)
            pairs = ((tensor, cast[path]) for path, tensor in after.items() if path in cast)
            return tuple(pair for pair in pairs if pair[0].shape == pair[1].shape)
    return ()


def _attributes(model: Any) -> dict[str, Tensor]:
    held = {  # By id, since many modules hold one large configuration.
        id(value): (value, f"{name}.{key}")
        for name, module in (model.named_modules() if isinstance(model, nn.Module) else ())
        for key, value in vars(module).items()
        if key not in _TORCHS_OWN
    }
    leaves = (leaf for value, path in held.values() for leaf in named_leaves(value, path))
    return {path: leaf for path, leaf in leaves if isinstance(leaf, Tensor)}
