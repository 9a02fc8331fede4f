"""`diagnose` on a transformer with one norm that overflows float16: how its time and memory grow.

Run: python benchmarks/diagnosis.py [depth] [memory] [smollm]
"""

import os
import resource
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from examples.models import Encoder
from numerics._support.formats.precision import Precision
from numerics.comparison.request import Request
from numerics.comparison.targets import load_target
from numerics.diagnosis.diagnose import run_diagnosis
from numerics.diagnosis.search.limits import Limits
from numerics.model.capture.capture import capture
from numerics.model.program.state import contained
from numerics.model.source import open_source
from numerics.model.target import Target


class Outlier(nn.Module):
    """Gives a norm one channel whose square passes 65504."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.register_buffer("gain", torch.ones(64).index_fill(0, torch.tensor(5), 400))

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x * self.gain)


def transformer(depth: int, batch: int = 2, tokens: int = 16) -> Target:
    torch.manual_seed(0)
    model = Encoder(depth=depth)
    block = model.get_submodule(f"blocks.{depth // 2}")
    block.norm2 = Outlier(block.get_submodule("norm2"))
    with torch.no_grad():
        block.get_parameter("mlp.2.weight").mul_(30)
    return Target.checked(model.eval(), (torch.randn(batch, tokens, 64),))


def diagnosed(label: str, target: Target, limits: Limits | None = None) -> float:
    """The CPU seconds after capture. They include the float64 truth and the check of the fix."""
    with contained(0):
        start = time.process_time()
        nodes = len(open_source(target, Precision("float16"), 0).narrowed.nodes)
        captured = time.process_time()
        found = run_diagnosis(target, Request.of("cpu", dtype="float16"), label, limits or Limits())
    seconds = time.process_time() - captured - (captured - start)  # The diagnosis captures it again.
    blamed = ", ".join(f"{each.op} in {each.module} ({each.cause})" for each in found.culprits)
    fix = f"{len(found.fix.ops)} ops, verified: {found.fix.verified}" if found.fix else "none"
    print(
        f"{label}, {nodes} nodes: {seconds:.1f} CPU s after "
        f"{captured - start:.1f} s of capture; {blamed}; fix: {fix}"
    )
    return seconds


def depth() -> None:
    shallow, deep = (diagnosed(f"{blocks} blocks", transformer(blocks)) for blocks in (12, 120))
    print(f"10 times the depth takes {deep / shallow:.1f} times as long")


def memory() -> None:
    target = transformer(24, batch=32, tokens=64)
    with contained(0):
        total = (
            sum(node.meta["numerics"].size for node in capture(target, Precision("float16")).ops()) / 2**20
        )
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    diagnosed("24 blocks, 16 MiB budget", target, Limits(memory=16 * 2**20))
    rise = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(f"peak memory rose by {rise:.0f} MiB; every value in float64 would take {4 * total:.0f} MiB")


def smollm() -> None:
    """The model is sound in float16, so one norm is made to square in float16."""
    target = load_target("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    norm = target.model.get_submodule("model.layers.15.input_layernorm")

    def narrow(self: nn.Module, x: Tensor) -> Tensor:
        return self.get_parameter("weight") * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))

    norm.__class__ = type("NarrowNorm", (type(norm),), {"forward": narrow})
    start = time.perf_counter()
    diagnosed("SmolLM2-135M", target)
    print(
        f"{time.perf_counter() - start:.1f} s by the clock, "
        f"capture included, on {torch.get_num_threads()} threads"
    )


PARTS: dict[str, Callable[[], None]] = {"memory": memory, "depth": depth, "smollm": smollm}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        torch.set_num_threads(
            os.cpu_count() or 1 if part == "smollm" else 1
        )  # Idle threads count as CPU time.
        PARTS[part]()
