"""Trials of a quantised callable."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from numerics._support.tensors import named_leaves
from numerics.model.program.nodes import op_of
from numerics.model.program.program import Program
from numerics.model.quantised.eager.modules import RunningModules, closed_weights
from numerics.model.quantised.eager.twins import FloatShadowMode
from numerics.model.quantised.float_weights import FloatWeights
from numerics.model.quantised.records import Operand, QuantisedOp
from numerics.policy.ops import family


class CallableTrials:
    """Makes variants of a quantised callable with chosen ops in float."""

    def __init__(self, built: Callable[..., Any], model: Any, program: Program, is_declared: bool) -> None:
        """`model` and `program` are the float model. Unless `is_declared`, only quantisers are looked for."""
        self._built, self._model, self._is_declared = built, model, is_declared
        self._weights, self._modules = FloatWeights(program), RunningModules()
        self._written_out = not any(family(op_of(node)) == "round" for node in program.ops())
        self.operands: dict[QuantisedOp, list[Operand]] = {}
        """Those of the last call."""
        self.lost: set[QuantisedOp] = set()
        self.unknown: set[str] = set()
        self._sources: dict[QuantisedOp, set[QuantisedOp]] = {}

    def variant(
        self, in_float: Callable[[QuantisedOp], bool], coarse: Collection[QuantisedOp] = ()
    ) -> Callable[..., Any]:
        """The callable with some ops in float. Of those, the `coarse` ones keep their quantised weights."""

        def run(*args: Any, **kwargs: Any) -> Any:
            twins = FloatShadowMode(
                self._weights, self._modules, in_float, coarse, self._written_out, self._is_declared
            )

            def after(module: nn.Module, given: Any, keywords: Any, result: Any) -> Any:
                if (weights := closed_weights(module)) and isinstance(self._model, nn.Module):
                    own = self._model.get_submodule
                    return twins.replaced(module, weights, lambda path: own(path).forward(*given, **keywords))
                return None

            with (
                torch.compiler.set_stance("force_eager"),
                self._modules.followed(after),
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", ".*(global hooks|quantize_per_tensor)")
                with twins:
                    result = self._built(*args, **kwargs)
                result = _with_leaves(result, twins.returned)
            self.operands, self.lost, self.unknown = twins.operands, self.lost | twins.lost, twins.unknown
            self._sources |= twins.sources
            return result

        return run

    def modules_of(self, kept: Collection[QuantisedOp]) -> tuple[str, ...]:
        """What a quantiser must skip for these ops to be in float, in the order of the call."""
        wanted = {*kept, *(other for op in kept for other in self._sources.get(op, ()))}
        return tuple(dict.fromkeys(op.module for op in (*self.operands, *kept) if op in wanted and op.module))


def _with_leaves(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The result with its tensors changed in place, since it may be an object of any class."""
    for _, leaf in named_leaves(result):
        if isinstance(leaf, Tensor) and (new := change(leaf)) is not leaf:
            leaf.data = new.detach()
    return result
