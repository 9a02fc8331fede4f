"""Write the table from which `numerics coverage` estimates Torch-TensorRT's support.

It reads the real package's converter registry and decompositions, and needs no GPU. The release is the one
named in tests/nvidia_packages.py, and torch should be the one that it was built for.

    python scripts/list_torch_tensorrt_ops.py [FILE]
"""

import dataclasses
import json
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TABLE = ROOT / "numerics" / "backends" / "torch_tensorrt" / "ops.json"


def names(targets) -> list[str]:
    """Overloads and Python functions, as graphs spell them. No node has a whole packet as its target."""
    single = (each for each in targets if not hasattr(each, "overloads"))
    return sorted({str(each) if hasattr(each, "overloadpacket") else each.__name__ for each in single})


def read_table() -> dict:
    """The table of the `torch_tensorrt` that this process can import."""
    import torch_tensorrt
    from torch_tensorrt.dynamo.conversion import DYNAMO_CONVERTERS
    from torch_tensorrt.dynamo.conversion._ConverterRegistry import ConverterSupport
    from torch_tensorrt.dynamo.lowering import get_decompositions
    from torch_tensorrt.dynamo.lowering._decomposition_groups import TORCH_TRT_DECOMPOSITIONS
    from torch_tensorrt.dynamo.lowering.passes import complex_graph_rewrite

    from numerics._support.torch_internals.decompositions import all_composite_decompositions

    (registry,) = DYNAMO_CONVERTERS.registries
    (always,) = (f.default for f in dataclasses.fields(ConverterSupport) if f.name == "capability_validator")
    decompositions, composites = get_decompositions().keys(), all_composite_decompositions().keys()
    own = decompositions & TORCH_TRT_DECOMPOSITIONS.keys()

    def without(quality) -> list[str]:
        return names(op for op, converters in registry.items() if not any(map(quality, converters)))

    return {
        "schema": 1,
        "version": torch_tensorrt.__version__.partition("+")[0],
        "converted": names(registry),
        "conditional": without(lambda converter: converter.capability_validator is always),
        "static_only": without(lambda converter: converter.supports_dynamic_shapes),
        "decomposed": names(decompositions - composites - own),
        "kept_whole": names(composites - decompositions),
        "replaced": names(own),
        "complex": names(
            [*complex_graph_rewrite.ComplexGraphRewriter._DISPATCH, *complex_graph_rewrite._ELEMENTWISE_SAFE]
        ),
    }


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    from tests.nvidia_packages import import_torch_tensorrt

    import_torch_tensorrt()
    Path(sys.argv[1] if sys.argv[1:] else TABLE).write_text(json.dumps(read_table(), indent=1) + "\n")
