"""A strict stand-in for the `torch_tensorrt` package, with the traps of the real one."""

import operator
import types
from dataclasses import replace

import torch
from torch import fx, nn
from torch.fx.passes.split_utils import split_by_tags

from numerics.runners.backends.torch_tensorrt import TorchTensorRT

aten = torch.ops.aten
UNSUPPORTED = {aten.lgamma.default, aten.cummax.default}


class Engine(fx.Interpreter):
    """Computes as badly as its settings allow."""

    def __init__(self, part, disable_tf32, use_fp32_acc):
        super().__init__(part)
        self.disable_tf32, self.use_fp32_acc = disable_tf32, use_fp32_acc

    def call_function(self, target, args, kwargs):
        if target is aten.matmul.default and args[0].dtype == torch.float32 and not self.disable_tf32:
            args = [(each.view(torch.int32) & ~0x1FFF).view(torch.float32) for each in args]
        if target is aten.matmul.default and args[0].dtype == torch.float16 and not self.use_fp32_acc:
            return sum(torch.outer(column, row) for column, row in zip(args[0].t(), args[1], strict=True))
        return target(*args, **kwargs)


class EngineModule(nn.Module):
    def __init__(self, engine, truncate_double):
        super().__init__()
        self.engine, self.truncate_double = engine, truncate_double

    def forward(self, *inputs):
        wide = any(each.dtype == torch.float64 for each in inputs)
        assert self.truncate_double or not wide, "TensorRT has no float64"
        outputs = self.engine.run(*(each.float() if each.dtype == torch.float64 else each for each in inputs))
        return fx.node.map_aggregate(outputs, torch.Tensor.double) if wide else outputs


def compile(
    exported_program,
    inputs=None,
    *,
    arg_inputs=None,
    device=None,
    disable_tf32=False,
    truncate_double=False,
    min_block_size=5,
    pass_through_build_failures=False,
    dryrun=False,
    use_fp32_acc=False,
    **ignored,
):
    assert isinstance(exported_program, torch.export.ExportedProgram)
    assert (inputs is None) != (arg_inputs is None)
    assert all(each.is_contiguous() and each.device == device for each in arg_inputs)
    assert not ignored, f"the real package would silently ignore {list(ignored)}"
    module = exported_program.module(check_guards=False)
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    supported = [node for node in calls if _op(node) not in UNSUPPORTED]
    if not supported or (len(supported) < min_block_size and not dryrun):
        return module
    tags = []
    for node in calls:
        kind = "_run_on_acc_" if node in supported else "_run_on_gpu_"
        if not tags or not tags[-1].startswith(kind):
            tags.append(f"{kind}{len(tags)}")
        node.tag = tags[-1]
    split = split_by_tags(module, tags)
    for name in () if dryrun else (tag for tag in tags if "acc" in tag):
        engine = Engine(getattr(split, name), disable_tf32, use_fp32_acc)
        setattr(split, name, EngineModule(engine, truncate_double))
    return split


def _op(node):
    return node.args[0].target if node.target is operator.getitem else node.target


def package(compile=compile):
    module = types.ModuleType("torch_tensorrt")
    module.__version__, module.dynamo = "0.double", types.SimpleNamespace(compile=compile)
    return module


class InThisProcess(TorchTensorRT):
    """The adapter with the CPU for its device, on whatever `torch_tensorrt` is in `sys.modules`."""

    facts = replace(TorchTensorRT.facts, isolated=False)

    def unavailable(self):
        return None

    def device(self):
        return torch.device("cpu"), "no GPU"
