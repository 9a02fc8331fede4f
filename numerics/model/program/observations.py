"""One op with the values that a backend gave it and got from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from numerics._support.tensors import tensors_in
from numerics._support.torch_internals import Args, Kwargs
from numerics.model.program.nodes import is_tensor


@dataclass(frozen=True)
class Observation:
    """One op as the backend ran it."""

    node: fx.Node
    args: Args
    kwargs: Kwargs
    results: tuple[Any, ...]
    """None for a result that nothing uses."""
    inferred: bool = False
    """Whether eager PyTorch stood in, since the op is a step inside one node of an ONNX file."""
    slack: Sequence[Tensor | float] = ()
    """How far each result may be off because the arguments were inferred."""

    def slack_of(self, index: int) -> Tensor | float:
        return self.slack[index] if self.slack else 0.0

    def inputs(self) -> dict[fx.Node, Tensor]:
        """The tensors among the arguments, by the node that gave each."""
        sources: list[fx.Node] = []
        fx.node.map_arg((self.node.args, self.node.kwargs), sources.append)
        return dict(zip(filter(is_tensor, sources), tensors_in((self.args, self.kwargs)), strict=False))
