"""An ONNX file that is held against another model, as a source of programs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from numerics._support.errors import TargetError
from numerics._support.formats.floats import FORMATS, name_of
from numerics._support.formats.precision import Precision
from numerics._support.formats.rounding import ulp
from numerics.model.capture.capture import CaptureError
from numerics.model.casts.kept_ops import uncast_weight
from numerics.model.inputs.tensor_files import converted
from numerics.model.program.nodes import info
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.program.weights import Weights
from numerics.model.source import Source
from numerics.model.target import Target
from numerics.onnx.convert import Converter
from numerics.onnx.model import OnnxModel, torch_dtype_of
from numerics.onnx.originals import adopt_names, find_weights
from numerics.onnx.source import OnnxSource
from numerics.onnx.tracing import Choice, Input, trace_model


@dataclass
class CandidateFile:
    """What all the calls of one file share."""

    model: OnnxModel
    target: Source
    precision: Precision
    """What the file is converted to first, if anything."""

    def __post_init__(self) -> None:
        original = self.target.target.model
        self._adopted = adopt_names(self.model, original) if isinstance(original, OnnxModel) else None

    @cached_property
    def originals(self) -> Mapping[str, Tensor]:
        """The target's weights, by the file's name for what it has rounded them to."""
        if self._adopted is not None:
            return self._adopted
        weights = self.target.original.weights.values()
        return find_weights(self.model, (weight for weight in weights if isinstance(weight, Tensor)))


class CandidateSource(OnnxSource):
    """Its programs take the target's tensors, and give the target's outputs by the target's names."""

    def __init__(
        self,
        file: CandidateFile,
        sample: Sample,
        ports: Sequence[tuple[str, str | None]],
        choose: Choice,
        like: "CandidateSource | None" = None,
    ) -> None:
        """`ports` has the target's name for each tensor of the sample, and the file's if it takes it."""
        self.file, self._ports, self._choose = file, ports, choose
        super().__init__(Target(file.model, sample), file.precision, file.target.seed, like)

    def _open(self, precision: Precision) -> None:
        super()._open(precision)
        if self.narrowed is self.original:
            self.original = _with_weights(self.original, self.file.originals)

    def unrounded(self, draw: int) -> tuple[Program, Sample]:
        """The file's program with the target's own weights and inputs, for a run in float64.

        A weight that the target lacks, such as a folded one, moves at random within its rounding.
        """
        program, generator = self.narrowed, torch.Generator().manual_seed(draw)
        weights = Weights(program.weights)
        for name, own in program.weights.items():
            whole = uncast_weight(name, program, self.original)
            if isinstance(own, Tensor) and own.is_floating_point():
                weights[name] = _shaken(own, generator) if whole is None else whole
        pairs = zip(self.target.sample.tensors, program.feed(self.target.sample).tensors, strict=True)
        inputs = tuple(
            given if given.is_floating_point() and fed.is_floating_point() else fed for given, fed in pairs
        )
        return replace(program, weights=weights), Sample(inputs)

    def _first_trace(self) -> Program:
        return self._traced(self.model)

    def _converter(self) -> Converter:
        return Converter(self.model, self.original.dtype, self.dtype, self.file.originals)

    def _traced(self, model: OnnxModel) -> Program:
        pairs = zip(self._ports, self.target.sample.tensors, strict=True)
        inputs = [Input(label, self._fitted(tensor, label, port), port) for (label, port), tensor in pairs]
        return trace_model(model, inputs, self.seed, self._choose, self._follow)

    def _fitted(self, tensor: Tensor, label: str, port: str | None) -> Tensor:
        """A float that overflows the input's format becomes infinite, as it would in deployment."""
        if port is None:
            return tensor
        if problem := self.model.misfit(port, tensor):
            raise CaptureError(f'input "{label}" {problem}. Export with that dimension left open')
        dtype = torch_dtype_of(self.model.inputs[port]) or tensor.dtype
        if dtype.is_floating_point and tensor.is_floating_point():
            return tensor.to(dtype)
        try:
            return converted(tensor, dtype, f'input "{label}"', self.model.name)
        except TargetError as error:
            raise CaptureError(str(error).rstrip(".")) from None


def _shaken(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Numbers that need only half of their format's bits, such as an exponent of 2, were never rounded."""
    form, wide = FORMATS[name_of(weight.dtype)], weight.double()
    step = ulp(wide.abs().nan_to_num(0, 0, 0), form)
    if not (wide % (step * 2 ** (form.precision // 2))).nan_to_num(0, 0, 0).any():
        return weight
    is_rounded = (wide != 0) & (wide.abs() != torch.finfo(weight.dtype).max)  # Not a mask's fill.
    return wide + step * (torch.rand(weight.shape, generator=generator) - 0.5) * is_rounded


def _with_weights(program: Program, originals: Mapping[str, Tensor]) -> Program:
    """The program with its weights as they were before the file rounded them."""
    labels = {str(node.target): info(node).label or "" for node in program.nodes if node.op == "get_attr"}
    wide = {name: originals[label] for name, label in labels.items() if label in originals}
    return replace(program, weights=Weights(program.weights | wide)) if wide else program
