"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.refusals import choose

SPARE_FIRST = {"SAME_UPPER": 0, "SAME_LOWER": 1}
"""Whether the odd one of an automatic padding goes at the start."""


@dataclass(frozen=True)
class SlidingWindow:
    """The kernel, strides and padding of one node."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def over(
        cls,
        x: Tensor,
        kernel: Sequence[int],
        strides: Sequence[int],
        dilations: Sequence[int],
        pads: Sequence[int],
        auto_pad: str,
    ) -> "SlidingWindow":
        rank = choose("spatial axes", len(kernel), {1: 1, 2: 2, 3: 3})
        steps, gaps = list(strides or [1] * rank), list(dilations or [1] * rank)
        if auto_pad in ("NOTSET", "", "VALID"):
            pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
            return cls(list(kernel), steps, gaps, list(pads[:rank]), list(pads[rank:]))
        totals = [
            max(0, (-(-size // step) - 1) * step + (width - 1) * gap + 1 - size)
            for size, width, step, gap in zip(x.shape[2:], kernel, steps, gaps, strict=True)
        ]
        before = [(total + choose("auto_pad", auto_pad, SPARE_FIRST)) // 2 for total in totals]
        return cls(list(kernel), steps, gaps, before, [a - b for a, b in zip(totals, before, strict=True)])

    @property
    def spans(self) -> list[int]:
        return [(width - 1) * gap + 1 for width, gap in zip(self.kernel, self.dilations, strict=True)]


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Along the last axes. A negative amount crops."""
    flat = [number for pair in zip(before[::-1], after[::-1], strict=True) for number in pair]
    return functional.pad(x, flat, value=value) if any(flat) else x
