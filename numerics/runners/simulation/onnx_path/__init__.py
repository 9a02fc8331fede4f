"""What becomes of an op on its way to TensorRT: torch's ONNX exporter, and then TensorRT's parser."""

from numerics.policy.lookup import Policy
from numerics.runners.simulation.onnx_path.exporter import exporter
from numerics.runners.simulation.onnx_path.parser import parser
from numerics.runners.simulation.onnx_path.stage import Respelling


def stages_of(policy: Policy) -> tuple[Respelling, ...]:
    """The parser and the exporter, nearest to the device first. None unless the device is given ONNX."""
    return (parser(), exporter()) if policy.is_given_onnx else ()
