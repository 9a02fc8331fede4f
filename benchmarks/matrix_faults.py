"""The model of the fault matrix, its kinds of output, and the kinds of fault that are planted in it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

ROWS, WIDTH, CLASSES = 128, 32, 48
Change = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Fault:
    """What differs from the right model. Each field is a place at which it may."""

    inputs: Callable[[], Callable[..., tuple[Tensor, ...]]] = lambda: lambda *given: given
    weight: Change = lambda weight: weight
    bias: Change = lambda bias: bias
    activation: Change = nn.functional.gelu
    hidden: Change = lambda hidden: hidden
    scores: Callable[[], Change] = lambda: lambda scores: scores
    shows_later: bool = False
    """Whether the first call is right."""
    in_a_graph: bool = True


def at_scores(change: Change) -> Fault:
    return Fault(scores=lambda: change)


def replaced(where: Callable[[Tensor, Tensor], Tensor], change: Change) -> Fault:
    """`where` gets the row and the column of each score."""
    chosen = where(torch.arange(ROWS)[:, None], torch.arange(CLASSES)[None]).expand(ROWS, CLASSES)
    return at_scores(lambda scores: torch.where(chosen, change(scores), scores))


def baked(place: int) -> Fault:
    def keeping() -> Callable[..., tuple[Tensor, ...]]:
        first = sample()[place]
        return lambda *given: (*given[:place], first.to(given[place].dtype), *given[place + 1 :])

    return Fault(inputs=keeping, shows_later=True)


def from_the_second_call(change: Callable[[Tensor, Tensor], Tensor]) -> Fault:
    """`change` gets a call's scores and the first call's."""

    def counting() -> Change:
        calls, first = itertools.count(), []
        return lambda y: change(y, first[0]) if next(calls) else first.append(y.detach()) or y

    return Fault(scores=counting, shows_later=True, in_a_graph=False)


DEVELOPMENT = {
    "last row negated": replaced(lambda row, _: row == ROWS - 1, torch.neg),
    "first row zero": replaced(lambda row, _: row == 0, torch.zeros_like),
    "one column doubled": replaced(lambda _, column: column == 7, lambda y: 2 * y),
    "one element off": replaced(lambda row, column: (row == 5) & (column == 9), lambda y: y + 20),
    "one NaN": replaced(lambda row, column: (row == 3) & (column == 3), lambda y: y * float("nan")),
    "scaled by 1.09": at_scores(lambda y: y * 1.09),
    "scaled by 1.005": at_scores(lambda y: y * 1.005),
    "offset": at_scores(lambda y: y + 0.2),
    "classes shifted": at_scores(lambda y: y.roll(1, -1)),
    "rows reversed": at_scores(lambda y: y.flip(0)),
    "extra ReLU": at_scores(torch.relu),
    "bias dropped": Fault(bias=torch.zeros_like),
    "weight column zero": Fault(weight=lambda w: w * (torch.arange(w.shape[1]) > 0).to(w.dtype)),
    "ReLU for GELU": Fault(activation=torch.relu),
    "no activation": Fault(activation=lambda h: h),
    "hidden clamped": Fault(hidden=lambda h: h.clamp(max=1.0)),
    "values baked in": baked(0),
    "mask baked in": baked(1),
    "stale after the first call": from_the_second_call(lambda y, first: first + 0 * y),
    "NaN after the first call": from_the_second_call(lambda y, _: y * float("nan")),
}
HELD_OUT = {
    "last tile unwritten": replaced(lambda row, column: (row >= 120) & (column >= 32), torch.zeros_like),
    "two rows swapped": replaced(lambda row, _: (row == 63) | (row == 64), lambda y: y.flip(0)),
    "odd columns shrunk": replaced(lambda _, column: column % 2 == 1, lambda y: 0.85 * y),
    "each row leaks into the next": at_scores(lambda y: y + 0.15 * y.roll(1, 0)),
    "soft cap": at_scores(lambda y: 3 * torch.tanh(y / 3)),
    "bias added twice": Fault(bias=lambda bias: 2 * bias),
    "weight halves swapped": Fault(weight=lambda w: w.roll(w.shape[1] // 2, 1)),
    "SiLU for GELU": Fault(activation=nn.functional.silu),
    "step baked in": baked(2),
    "accumulates over calls": from_the_second_call(lambda y, first: y + 0.25 * first),
}
"""These were written before any of the matrix ran, and first run once the judge was final."""
SOUND = Fault()

OUTPUTS: dict[str, Callable[[Tensor], object]] = {
    "float": lambda y: y,
    "index": lambda y: y.argmax(-1),
    "mask": lambda y: y > 0.5,
    "count": lambda y: (y > 0.5).sum(-1),
    "picture": lambda y: (y.sigmoid() * 255).round().to(torch.uint8).reshape(1, 3, 32, 64),
    "nested": lambda y: {"logits": y[:, :16], "rest": (y[:, 16:32].softmax(-1), y[:, 32:])},
    "written input": lambda y: y,
    "gradient": lambda y: y,
}


def sample(seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Values, a mask over their columns, and a step."""
    x = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(seed))
    return x, (torch.arange(WIDTH) < WIDTH - 4).long().repeat(ROWS, 1), torch.tensor([5])


def _quantised(x: Tensor, form: str | None) -> Tensor:
    if form is None:
        return x
    step = x.detach().nan_to_num(0).abs().max() / (127 if form == "int8" else 448)
    return ((x / step).round() if form == "int8" else (x / step).to(torch.float8_e4m3fn).float()) * step


@dataclass(eq=False)
class _Places:
    inputs: Callable[..., tuple[Tensor, ...]]
    scores: Change
    fault: Fault = field(repr=False)


class Net(nn.Module):
    """Two layers. For a gradient, the fault is in the backward alone."""

    def __init__(
        self, output: str, fault: Fault = SOUND, quantised: str | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.first, self.steps, self.last = (
                nn.Linear(WIDTH, 64),
                nn.Embedding(10, 64),
                nn.Linear(64, CLASSES),
            )
        self.last.weight.data *= 3
        self.output, self.quantised = output, quantised
        self.places = _Places(fault.inputs(), fault.scores(), fault)
        self.eval()

    def _scores(self, places: _Places, *given: Tensor) -> Tensor:
        (x, mask, step), fault, form = places.inputs(*given), places.fault, self.quantised
        hidden = nn.functional.linear(
            _quantised(x * mask.to(x.dtype), form), _quantised(self.first.weight, form), self.first.bias
        )
        hidden = _quantised(fault.hidden(fault.activation(hidden + 0.5 * self.steps(step))), form)
        weight = _quantised(fault.weight(self.last.weight), form)
        return places.scores(nn.functional.linear(hidden, weight, fault.bias(self.last.bias)))

    def forward(self, x: Tensor, mask: Tensor, step: Tensor, *cache: Tensor) -> object:
        scores = self._scores(self.places, x, mask, step)
        if self.output == "gradient" and self.places.fault is not SOUND:
            right = self._scores(_Places(SOUND.inputs(), SOUND.scores(), SOUND), x, mask, step)
            return right.detach() + (scores - scores.detach()).nan_to_num(0)
        if cache:
            cache[0].copy_(scores)
            return x * 2
        return OUTPUTS[self.output](scores)
