"""RNN, GRU and LSTM: torch's own op where it means the same, and otherwise step by step."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.indexing import reversed_steps
from numerics.onnx.ops.pointwise import activated
from numerics.onnx.ops.quantize import dequantized, quantize_dynamically
from numerics.onnx.ops.refusals import choose
from numerics.onnx.ops.registry import NodeCall, listed, op

_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_TORCH_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
_TORCH_OPS = {"RNN": torch.rnn_tanh, "GRU": torch.gru, "LSTM": torch.lstm}
_TAKE_BOTH = ("affine", "scaledtanh", "hardsigmoid")
_TAKE_ALPHA = (*_TAKE_BOTH, "leakyrelu", "thresholdedrelu", "elu")


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer."""

    kind: str
    weights: list[Tensor]
    """For the input and the state, and then their biases."""
    activations: list[Callable[[Tensor], Tensor]]
    peepholes: Tensor | None
    clip: float | None
    variant: int
    """GRU's `linear_before_reset`, or LSTM's `input_forget`."""
    rounds_state: bool
    """Whether the hidden state is quantised before each product."""

    def whole(self, x: Tensor, state: list[Tensor]) -> list[Tensor]:
        order = _TORCH_ORDER[self.kind]
        weights = [weight.unflatten(0, (len(order), -1))[order].flatten(0, 1) for weight in self.weights]
        first: Any = [tensor[None] for tensor in state] if self.kind == "LSTM" else state[0][None]
        y, *last = _TORCH_OPS[self.kind](x, first, weights, True, 1, 0.0, False, False, False)  # type: ignore[operator]
        return [y, *(value[0] for value in last)]

    def stepwise(self, x: Tensor, state: list[Tensor], lengths: Tensor) -> list[Tensor]:
        outputs = []
        for step, given in enumerate(functional.linear(x, self.weights[0], self.weights[2]).unbind()):
            running, new = (lengths > step)[:, None], self._step(given, *state)
            state = [torch.where(running, *pair) for pair in zip(new, state, strict=True)]
            outputs.append(torch.where(running, new[0], 0))
        return [torch.stack(outputs), *state]

    def _gate(self, index: int, x: Tensor) -> Tensor:
        return self.activations[index](x if self.clip is None else x.clamp(-self.clip, self.clip))

    def _step(self, given: Tensor, hidden: Tensor, memory: Any = None) -> list[Tensor]:
        size, (_, weight, _, bias) = hidden.shape[-1], self.weights
        held = functional.linear(_rounded(hidden) if self.rounds_state else hidden, weight, bias)
        if self.kind == "RNN":
            return [self._gate(0, given + held)]
        if self.kind == "GRU":
            update, reset = self._gate(0, (given + held)[:, : 2 * size]).chunk(2, 1)
            if self.variant:
                held = reset * held[:, 2 * size :]
            else:
                held = functional.linear(reset * hidden, weight[2 * size :], bias[2 * size :])
            return [(1 - update) * self._gate(1, given[:, 2 * size :] + held) + update * hidden]
        entering, leaving, forgetting, new = (given + held).chunk(4, 1)
        peep = (0, 0, 0) if self.peepholes is None else self.peepholes.chunk(3)
        entering = self._gate(0, entering + peep[0] * memory)
        forgetting = 1 - entering if self.variant else self._gate(0, forgetting + peep[2] * memory)
        memory = forgetting * memory + entering * self._gate(1, new)
        return [self._gate(0, leaving + peep[1] * memory) * self.activations[2](memory), memory]


def _activations(
    names: list[str], alphas: list[float], betas: list[float]
) -> list[Callable[[Tensor], Tensor]]:
    """Each takes from the lists only what it has a use for."""
    functions: list[Callable[[Tensor], Tensor]] = []
    for name in names:
        wanted = ([alphas] if name in _TAKE_ALPHA else []) + ([betas] if name in _TAKE_BOTH else [])
        functions.append(
            functools.partial(activated, name, parameters=[group.pop(0) for group in wanted if group])
        )
    return functions


@op("RNN", "GRU", "LSTM")
def _recurrent(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    at: NodeCall,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    rounds_state: bool = False,
) -> tuple[Tensor, ...]:
    kind, x = at.node.op_type.removeprefix("DynamicQuantize"), x.transpose(0, 1) if layout else x
    backward = choose("direction", direction, {"forward": [0], "reverse": [1], "bidirectional": [0, 1]})
    usual, variant = _ACTIVATIONS[kind], input_forget or linear_before_reset
    names = [activation.lower() for activation in activations] or usual * len(backward)
    functions = _activations(names, list(activation_alpha), list(activation_beta))
    ragged = lengths is not None and any(value != len(x) for value in listed(lengths))
    special = ragged or clip is not None or peepholes is not None or bool(variant) != (kind == "GRU")
    special = special or rounds_state
    lengths = torch.full(x.shape[1:2], len(x)) if lengths is None else lengths.long()
    bias = w.new_zeros(len(w), 2 * w.shape[1]) if bias is None else bias
    states = [
        x.new_zeros(len(w), x.shape[1], r.shape[2]) if tensor is None else tensor.transpose(0, layout)
        for tensor in (hidden, memory)[: 1 + (kind == "LSTM")]
    ]
    results = []
    for way, back in enumerate(backward):
        own = slice(way * len(usual), (way + 1) * len(usual))
        holes = None if peepholes is None else peepholes[way]
        cell = _Cell(
            kind, [w[way], r[way], *bias[way].chunk(2)], functions[own], holes, clip, variant, rounds_state
        )
        data, state = reversed_steps(x, lengths) if back else x, [tensor[way] for tensor in states]
        y, *last = (
            cell.stepwise(data, state, lengths) if special or names[own] != usual else cell.whole(data, state)
        )
        results.append([reversed_steps(y, lengths) if back else y, *last])
    ys, *lasts = zip(*results, strict=True)
    y = torch.stack(ys, 1)
    return y.permute(2, 0, 1, 3) if layout else y, *(torch.stack(entry, layout) for entry in lasts)


def _rounded(x: Tensor) -> Tensor:
    return dequantized(*quantize_dynamically(x))


def lstm_weight(whole: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """One of `DynamicQuantizeLSTM`'s, as `LSTM` takes it. Each direction or gate has a scale."""
    return dequantized(whole.mT, scale.reshape(len(whole), -1, 1), zero.reshape(len(whole), -1, 1))


@op("com.microsoft::DynamicQuantizeLSTM")
def _quantised_lstm(x: Tensor, w: Tensor, r: Tensor, *rest: Any, at: NodeCall, **options: Any) -> Any:
    weights = lstm_weight(w, *rest[5:7]), lstm_weight(r, *rest[7:9])
    return _recurrent(_rounded(x), *weights, *rest[:5], at=at, rounds_state=True, **options)
