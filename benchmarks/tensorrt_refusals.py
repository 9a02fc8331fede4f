"""What `sim:tensorrt` refuses, against torch's exporter and TensorRT for RTX's parser and builder.

    python benchmarks/tensorrt_refusals.py nodes|suites|opinfo ANSWERS.jsonl [--dtype D] [--every N]
        [--match PATTERN] [--layers]

`nodes` are ONNX's own node tests, `suites` the small suite cases that are one forward pass, each in `--dtype`
if it has that, and `opinfo` the ops of PyTorch's database. The builder's answers are added to ANSWERS.jsonl,
and those that it holds are not asked again. `--layers` lists the ONNX ops that the parser turns into several
computing layers.
"""

import argparse
import contextlib
import functools
import json
import logging
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import onnx
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from numerics._support.formats.precision import Precision
from numerics.model.capture.capture import capture
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.onnx.model import OnnxModel
from numerics.onnx.tracing import Input, trace_model
from numerics.runners.backends.base import BackendError, Job
from numerics.runners.backends.registry import find_backend
from numerics.runners.backends.tensorrt import TensorRTRtx, builder
from suites.catalog import all_cases
from tests.onnx.ops.node_cases import as_tensor, numeric_cases

DIFFERENCES = {
    "NonZero": "NonZero plugin",
    "RoiAlign": "ROIAlign plugin",
    "DeformConv": "DeformConv.*Plugin not found",
    "NonMaxSuppression": "has no runners that implement it",
    "ScatterElements with a reduction": "Unsupported reduction type",
    "Attention with no fused kernel": "not supported by a dedicated kernel",
    "ConvTranspose with a stride and a dilation": "Strided & Dilated Deconv",
}
"""Refusals by TensorRT for RTX of what TensorRT's own table of operators lists, by the builder's message."""
MOVING = re.compile(
    "CONSTANT|SHUFFLE|SHAPE|CAST|IDENTITY|SLICE|GATHER|CONCATENATION|SQUEEZE|UNSQUEEZE|FILL|ASSERTION"
)


def node_jobs(arguments, folder):
    """Each test as it is, and again with its axes, sizes and scales as constants, as exporters write them."""

    def job(case, constants):
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        feeds = dict(zip([value.name for value in model.graph.input], case.data_sets[0][0], strict=False))
        for value in [value for value in model.graph.input if value.name in constants]:
            data = feeds[value.name]
            tensor = data if isinstance(data, onnx.TensorProto) else onnx.numpy_helper.from_array(data[...])
            model.graph.initializer.append(tensor)
            model.graph.initializer[-1].name = value.name
            model.graph.input.remove(value)
        onnx.save(model, folder / "case.onnx")
        read = OnnxModel.read(folder / "case.onnx")
        inputs = [Input(name, as_tensor(feeds[name]), name) for name in read.input_names]
        program = trace_model(read, inputs, 0)
        return Job(
            program, Sample(tuple(each.tensor for each in inputs)), file=program.file.job(program.graph)
        )

    jobs = {}
    for case in numeric_cases():
        jobs[case.name] = functools.partial(job, case, ())
        if small := [
            value.name for value in case.model.graph.input[1:] if len(value.type.tensor_type.shape.dim) < 2
        ]:
            jobs[f"{case.name}-constants"] = functools.partial(job, case, small)
    return jobs


def suite_jobs(arguments, folder):
    def job(case, dtype):
        model, args = case.sample(dtype)
        program = capture(Target(model, Sample(args)), Precision(dtype))
        return Job(program, program.feed(Sample(args)))

    cases = [case for case in all_cases() if case.is_plain and not case.heavy]
    chosen = [(case, arguments.dtype if arguments.dtype in case.dtypes else case.dtypes[0]) for case in cases]
    return {f"{case.id}-{dtype}": functools.partial(job, case, dtype) for case, dtype in chosen}


def opinfo_jobs(arguments, folder):
    from benchmarks.op_coverage import job_of, op_database

    ops = [op for op in op_database() if op.supports_dtype(torch.float32, "cpu")]
    return {op.full_name: functools.partial(job_of, op) for op in ops}


def ask(backend, job):
    """The builder's answer, with the layers that the parser made."""
    log, layers = backend.log(), []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), contextlib.redirect_stdout(None):
        try:
            parsed = builder.parse(log, job, Path(folder))
            made = map(parsed.network.get_layer, range(parsed.network.num_layers))
            layers = [layer.type.name for layer in made if not MOVING.fullmatch(layer.type.name)]
            builder.build(log, parsed, job)
        except BackendError as error:
            return {"answer": "refused", "reason": str(error), "layers": layers}
        except torch.onnx.OnnxExporterError as error:
            return {"answer": "not exported", "reason": str(error.__cause__)[:200]}
    return {"answer": "built", "layers": layers}


def simulated(job):
    """What the simulation refuses, or has no rule for. Either makes it inconclusive."""
    try:
        with torch.no_grad():
            compiled = find_backend("sim:tensorrt+").compile(job)
            compiled.run(*job.example.tensors)
    except BackendError as error:
        return [str(error)]
    return list(compiled.unmodelled())


def outcome(real, lacked):
    if real["answer"] == "built":
        return "WRONGLY REFUSED" if lacked else "both build"
    if real["answer"] == "crashed":
        return real["answer"]
    if lacked:
        return "both refuse"
    known = (name for name, pattern in DIFFERENCES.items() if re.search(pattern, real["reason"]))
    return f"known difference: {name}" if (name := next(known, None)) else "MISSED"


CASES = {"nodes": node_jobs, "suites": suite_jobs, "opinfo": opinfo_jobs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", choices=list(CASES))
    parser.add_argument("answers", type=Path)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--match", default="")
    parser.add_argument("--layers", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    backend, tally, several = TensorRTRtx(), Counter(), {}
    backend.load()
    arguments.answers.touch()
    answers = dict(map(json.loads, arguments.answers.read_text().splitlines()))
    with tempfile.TemporaryDirectory() as folder, arguments.answers.open("a", buffering=1) as file:
        for name, make in list(CASES[arguments.cases](arguments, Path(folder)).items())[:: arguments.every]:
            if not re.search(arguments.match, name):
                continue
            try:
                job = make()
                Interpreter().run(job.program, job.example.tensors)
            except Exception:
                tally["no truth, so never a pass"] += 1
                continue
            if name not in answers:
                print(json.dumps([name, {"answer": "crashed"}]), file=file)  # Unless a later line says more.
                answers[name] = ask(backend, job)
                print(json.dumps([name, answers[name]]), file=file)
            real, lacked = answers[name], simulated(job)
            tally[found := outcome(real, lacked)] += 1
            if found.isupper():
                print(f"{found} {name}: {real.get('reason') or lacked}", flush=True)
            if (
                job.file
                and len(real.get("layers", ())) > 1
                and len(nodes := job.program.file.model.nodes) == 1
            ):
                several.setdefault(next(iter(nodes.values())).op_type, real["layers"])
    for op, layers in several.items() if arguments.layers else ():
        print(f"{op}: {dict(Counter(layers))}")
    for name, count in tally.most_common():
        print(f"{count:5}  {name}")


if __name__ == "__main__":
    main()
