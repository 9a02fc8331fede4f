"""A user's ONNX file as a target."""

from collections.abc import Mapping

from numerics._support.formats.precision import Precision
from numerics.model.program.sample import Sample
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Target
from numerics.onnx.made_up import made_up_sample
from numerics.onnx.model import OnnxModel
from numerics.onnx.source import OnnxSource


class OnnxTarget(OnnxModel, SavedGraph):
    """An ONNX model that can make up its inputs and give its programs."""

    def made_up(self, seed: int, sizes: Mapping[str, int] | None = None) -> Sample:
        return made_up_sample(self, seed, sizes or {})

    def source(self, target: Target, precision: Precision, seed: int) -> OnnxSource:
        return OnnxSource(target, precision, seed)
