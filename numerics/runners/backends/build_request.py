"""What a shipped thing is opened with."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from numerics._support.formats.precision import AS_IS, Precision
from numerics._support.torch_internals.dynamo import CompileExclusions
from numerics.model.capture.flat import input_names
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.runners.backends.options import RuntimeFlags


@dataclass(frozen=True, eq=False)
class BuildRequest:
    """The target, precision and flags that a callable backend is built for."""

    target: Target
    """The uncast model, with the first sample."""
    dtype: str
    """The precision that the shipped thing is meant to compute in."""
    seed: int
    precision: Precision = AS_IS
    """The cast that it and its samples get from us, as a model does before it is compiled."""
    exclusions: CompileExclusions = CompileExclusions()  # noqa: RUF009
    default_dtype: torch.dtype = torch.float32
    options: RuntimeFlags = RuntimeFlags()  # noqa: RUF009
    is_quantised: bool = False

    def named(self, sample: Sample) -> dict[str, Tensor]:
        """The sample's tensors, by the names of the model's parameters."""
        return dict(zip(input_names(replace(self.target, sample=sample)), sample.tensors, strict=True))
