"""Running many variants of one program in eager PyTorch, each only from where it differs."""

from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.errors import OpError, call_op
from numerics.model.program.half_products import through_float32
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import op_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.runs import Run, Stopped
from numerics.policy.ops import PRODUCTS, op_class


class SharedRuns(Interpreter):
    """Keeps the results of products. Equal ops on equal values share a number, whatever their program."""

    def __init__(self, sample: Sample, budget: int) -> None:
        self._sample, self._budget = sample, budget
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._weights: dict[int, Any] = {}
        """They are numbered by their ids, so they must stay alive."""
        self._results: dict[int, Tensor] = {}
        """The last used come last."""
        self._size = 0
        self._current: dict[fx.Node, int] = {}

    def __call__(self, program: Program) -> Run | Stopped:
        self._current = self._numbered(program)
        try:
            with torch.no_grad():
                return Run(tuple(self.run(program, self._sample.tensors)))
        except OpError as error:
            return Stopped("run", str(error))

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        number = self._current.get(node)
        if number is None or op_class(op_of(node)) not in PRODUCTS:
            return super().call(node, args, kwargs)
        if (result := self._results.pop(number, None)) is None:
            if not isinstance(result := super().call(node, args, kwargs), Tensor):
                return result
            self._size += result.nbytes
        self._results[number] = result
        while self._size > self._budget:
            self._size -= self._results.pop(next(iter(self._results))).nbytes
        return result

    def op(self, node: fx.Node, op: Any, args: Any, kwargs: Any) -> Any:
        return call_op(through_float32, (op, args, kwargs), {})

    def _numbered(self, program: Program) -> dict[fx.Node, int]:
        found: dict[fx.Node, int] = {}
        for node in program.nodes[:-1]:
            if node.op == "get_attr":
                weight = program.weights[str(node.target)]
                key: tuple[Any, ...] = (id(self._weights.setdefault(id(weight), weight)),)
            else:
                arguments = fx.node.map_arg((node.args, node.kwargs), lambda other: f"%{found[other]}")
                key = node.target, repr(arguments)
            found[node] = self._numbers.setdefault(key, len(self._numbers))
        return found
