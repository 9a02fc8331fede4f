"""ONNX's own node tests, and how a run of one is scored."""

import warnings

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx.backend.test.case import node as catalogue

from numerics.model.capture.capture import capture
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.onnx.ops.dtypes import tensor_of
from numerics.onnx.ops.evaluate import Evaluator
from numerics.onnx.ops.refusals import UnknownOp
from numerics.reference.truth import Truth


def numeric_cases():
    """Those on tensors of numbers in the standard domain. To make them all takes a quarter of a minute."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = catalogue.collect_testcases(None)
    return [each for each in cases if is_numeric(each.model.graph)]


def is_numeric(graph):
    kinds = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
    return not kinds & {0, onnx.TensorProto.STRING} and not any(node.domain for node in graph.node)


def as_tensor(value):
    return tensor_of(ir.tensor(value if isinstance(value, onnx.TensorProto) else np.asarray(value)))


def directly(proto, feeds):
    return list(Evaluator(ir.from_proto(proto)).run(feeds).values())


def as_truth(proto, feeds):
    evaluator = Evaluator(ir.from_proto(proto))
    run = evaluator.run
    target = Target(
        lambda *given: tuple(run(dict(zip(feeds, given, strict=True))).values()),
        Sample(tuple(feeds.values())),
    )
    return [each.value for each in Truth.of(capture(target, traced=True), target.sample).outputs.values()]


WAYS = {"direct": directly, "truth": as_truth}


def difference(ours, theirs, case, exact_dtype):
    """Why an output is not the expected one. A 16-bit one was computed with rounding at each step."""
    if ours.shape != theirs.shape:
        return f"shape {list(ours.shape)}, not {list(theirs.shape)}"
    if ours.dtype != theirs.dtype and (exact_dtype or not theirs.is_floating_point()):
        return f"{ours.dtype}, not {theirs.dtype}"
    if not theirs.is_floating_point():
        return "" if ours.tolist() == theirs.tolist() else f"{ours.flatten()[:8]}, not {theirs.flatten()[:8]}"
    relative = max(case.rtol, 2 * torch.finfo(theirs.dtype).eps if theirs.itemsize == 2 else 0)
    ours, theirs = ours.to(theirs.dtype).double(), theirs.double()
    close = torch.isclose(ours, theirs, relative, case.atol, equal_nan=True)
    return "" if close.all() else f"{ours[~close][:4].tolist()}, not {theirs[~close][:4].tolist()}"


def is_rounding(ours, theirs, case, way):
    """Whether only rounding parts the two: noise in place of a zero, or a tie that float32 broke."""
    if ours.shape != theirs.shape:
        return False
    apart = (ours.double() - theirs.double()).abs().max()
    if not theirs.is_floating_point():
        return way == "truth" and bool(apart <= 1) and outcome(case, "direct")[0] == "agrees"
    step = torch.finfo(theirs.dtype).eps * theirs.double().abs().max() + torch.finfo(ours.dtype).eps
    return theirs.itemsize > 1 and bool(apart <= step < torch.inf)


def outcome(case, way):
    """`agrees`, `rounding`, `refused`, `random`, `wrong` or `crashes`, and the reason."""
    best = "agrees", ""
    for inputs, expected in case.data_sets:
        try:
            names = [each.name for each in case.model.graph.input]
            feeds, state = dict(zip(names, map(as_tensor, inputs), strict=False)), torch.get_rng_state()
            results = directly(case.model, feeds)
            if not torch.equal(state, torch.get_rng_state()):
                return "random", "a random op reaches an output"
            results = results if way == "direct" else WAYS[way](case.model, feeds)
        except UnknownOp as refusal:
            return "refused", str(refusal)
        except Exception as error:
            return "crashes", repr(error)[:300]
        for index, (ours, theirs) in enumerate(zip(results, map(as_tensor, expected), strict=True)):
            if reason := difference(ours, theirs, case, way == "direct"):
                if not is_rounding(ours, theirs, case, way):
                    return "wrong", f"output {index} is {reason}"
                best = "rounding", f"output {index} is {reason}"
    return best
