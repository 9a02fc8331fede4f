"""`numerics lint` on ONNX graphs of growing size, against onnx's checker with shape inference.

Each is timed as a whole process, imports included, in CPU seconds with its children.

Run: python benchmarks/lint.py
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SIZES = (10, 10_000, 20_000, 40_000)
PEER = "import onnx, sys; onnx.checker.check_model(sys.argv[1], full_check=True)"


def build(count: int) -> onnx.ModelProto:
    """float16 blocks of ten nodes, each with its own weights. Every tenth block widens to float64."""
    rng, nodes, weights, x = np.random.default_rng(0), [], [], "x"

    def node(kind: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weight(values: object) -> str:
        weights.append(numpy_helper.from_array(np.asarray(values, np.float16), f"w{len(weights)}"))
        return weights[-1].name

    for block in range(count // 10):
        h = node("Add", node("MatMul", x, weight(rng.normal(size=(16, 16)))), weight(1e-3))
        wide = node("Cast", h, to=TensorProto.FLOAT if block % 10 else TensorProto.DOUBLE)
        scale = node("Sqrt", node("ReduceMean", node("Mul", wide, wide), axes=[-1]))
        h = node("Cast", node("Div", wide, scale), to=TensorProto.FLOAT16)
        x = node("Add", x, node("Softmax", h))
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT16, [4, 16])] for name in ("x", x)]
    graph = helper.make_graph(nodes, "blocks", *ports, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def cpu_seconds(*arguments: object, status: int) -> float:
    """The best of three."""

    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    times = []
    for _ in range(3):
        before = used()
        done = subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, check=False)
        times.append(used() - before)
        assert done.returncode == status
    return min(times)


def main() -> None:
    print(f"{'nodes':>7} {'findings':>9} {'lint':>8} {'per node':>10} {'checker':>8} {'ratio':>6}")
    with tempfile.TemporaryDirectory() as folder:
        path, report, start = Path(folder) / "model.onnx", Path(folder) / "lint.json", None
        for count in SIZES:
            onnx.save(build(count), path)
            ours = cpu_seconds("-m", "numerics", "lint", path, "--json", report, status=1)
            theirs = cpu_seconds("-c", PEER, path, status=0)
            found = len(json.loads(report.read_text())["findings"])
            assert found == -(-count // 100)
            each = "" if start is None else f"{(ours - start) / count * 1e6:.0f} us"
            start = start or ours
            print(f"{count:7,} {found:9,} {ours:6.2f} s {each:>10} {theirs:6.2f} s {ours / theirs:6.1f}")
    print("The time per node leaves out that of the first row, which is start-up.")


if __name__ == "__main__":
    main()
