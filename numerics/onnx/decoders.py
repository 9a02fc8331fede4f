"""A decoder file: one that takes its cache as `past` inputs, and gives it back as `present` outputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from numerics.model.capture.flat import input_names
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.onnx.model import OnnxModel, sizes_of, torch_dtype_of

_KNOWN = "input_ids", "attention_mask", "position_ids", "cache_position", "use_cache_branch"
_TENSE = re.compile("(past|present)(_key_values)?")


@dataclass(frozen=True)
class DecoderFile:
    """The inputs and outputs by which a file decodes."""

    model: OnnxModel
    presents: Mapping[str, str]
    """For each past input, the output that is fed to it in the next step."""
    logits: str

    @classmethod
    def of(cls, model: OnnxModel) -> "DecoderFile | None":
        """None for any other file, and for one whose cache has a fixed length."""
        outputs = [str(value.name) for value in model.ir.graph.outputs]
        pasts, presents = [n for n in model.inputs if "past" in n], [n for n in outputs if "present" in n]
        logits = next((name for name in outputs if "logits" in name), None)
        is_known = "input_ids" in model.inputs and {*model.inputs} <= {*pasts, *_KNOWN}
        can_grow = all((sizes_of(model.inputs[name]) or []).count(-1) in (1, 2) for name in pasts)
        if not (logits and is_known and can_grow and 0 < len(pasts) == len(presents)):
            return None
        named = {_TENSE.sub("", name): name for name in presents}
        pairs = zip(pasts, presents, strict=True)
        return cls(model, {past: named.get(_TENSE.sub("", past), other) for past, other in pairs}, logits)

    @property
    def takes_a_padded_batch(self) -> bool:
        rows = (sizes_of(self.model.inputs["input_ids"]) or [-1])[0]
        return rows == -1 and {"attention_mask", "position_ids"} <= self.model.inputs.keys()

    def blank_past(self, rows: int, length: int = 0) -> dict[str, Tensor]:
        """Of a past's open dimensions, the last is its length and any other its batch."""

        def blank(name: str) -> Tensor:
            sizes = sizes_of(self.model.inputs[name]) or []
            last = max(axis for axis, size in enumerate(sizes) if size < 0)
            shape = [
                length if axis == last else rows if size < 0 else size for axis, size in enumerate(sizes)
            ]
            return torch.zeros(shape, dtype=torch_dtype_of(self.model.inputs[name]))

        return {name: blank(name) for name in self.presents}

    def feeds(self, ids: Tensor, mask: Tensor, past: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """In the file's order. `ids` are the new tokens, and `mask` covers the past too."""
        count = ids.shape[1]
        values = {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": (mask.long().cumsum(1) - 1).clamp(min=0)[:, -count:],
            "cache_position": torch.arange(mask.shape[1])[-count:],
            "use_cache_branch": torch.tensor([past is not None]),
            **(past or self.blank_past(len(ids))),
        }
        return {
            name: values[name].to(torch_dtype_of(value)).contiguous()
            for name, value in self.model.inputs.items()
        }


def with_blank_past(target: Target, model: OnnxModel) -> Target:
    """The call with what a decoder file takes beside a model's own inputs, for the same forward pass."""
    file, sample = DecoderFile.of(model), target.sample
    given = dict(zip(input_names(target), sample.tensors, strict=True)) if file else {}
    if not file or "input_ids" not in given or any("past" in name or "cache[" in name for name in given):
        return target
    feeds = file.feeds(given["input_ids"], torch.ones_like(given["input_ids"]))
    lacking = {name: value for name, value in feeds.items() if name not in given}
    return replace(target, sample=Sample(sample.args, {**sample.kwargs, **lacking}))
