"""How often eager PyTorch on the CPU fails our tolerances, on the samples of PyTorch's OpInfo database.

Run: python -m benchmarks.false_alarms [--samples N] [--op NAME ...] [--rows FILE]

A sample is judged as `numerics.compare(..., backends="cpu", per_op=True)` judges it: both checks of each
output, and then each op. Only the graph is got another way, from one eager run, unless the sample is
impure and needs torch.export. A seeded share also goes through `numerics.compare` itself, to show that
the two agree. The peers hold the same outputs against the same float64 truth, rounded to their dtype.
"""

import argparse
import contextlib
import json
import os
import random
import sys
import tomllib
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import numerics
from benchmarks.opinfo import op_database
from numerics._support.errors import summarize
from numerics._support.tensors import copy_of, identical, named_leaves
from numerics._support.torch_internals import tree_flatten, tree_unflatten
from numerics.comparison.check import check
from numerics.comparison.request import Request
from numerics.model.capture.capture import CaptureError, capture
from numerics.model.capture.trace import READ
from numerics.model.program.nodes import op_of
from numerics.model.program.program import Program, random_ops
from numerics.model.program.sample import Sample
from numerics.model.program.state import contained
from numerics.model.target import Target
from numerics.policy.ops import family, op_class
from numerics.reference.expectation import Expectation
from numerics.reference.judge.checks import OutputChecks
from numerics.reference.judge.ops import has_defined_values
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, PASS, Result
from numerics.reference.truth import Truth
from numerics.runners.runner import Runner

DTYPES = ("float32", "float16", "bfloat16")
LIMIT = 0.001
SKIPPED = "skipped"
PEERS: dict[str, dict[str, Any]] = {
    "torch.testing.assert_close defaults": {},
    "rtol=1e-3, atol=1e-7": {"rtol": 1e-3, "atol": 1e-7},
}
FAULTS = Path(__file__).with_name("pytorch_faults.toml")


@dataclass(frozen=True)
class Row:
    """What became of one sample."""

    name: str
    dtype: str
    index: int
    verdict: str = SKIPPED
    reason: str | None = None
    ops: tuple[str, ...] = ()
    failed_peers: tuple[str, ...] = ()
    beyond_format: bool = False
    """Whether it fails only since its truth does not fit its dtype, and so would on any backend."""
    full: str | None = None
    """The verdict of `numerics.compare`, where it was asked too."""
    full_reason: str | None = None


def samples_of(entry: Any, dtype: str, most: int | None) -> Iterator[tuple[int, Any]]:
    if not entry.supports_dtype(getattr(torch, dtype), "cpu"):
        return
    seed = zlib.crc32(f"{entry.full_name} {dtype}".encode())
    torch.manual_seed(seed)
    # `sample_inputs` wraps this in a slow search of the stack, and gives every sample the same seed.
    samples = list(enumerate(entry.sample_inputs_func(entry, "cpu", getattr(torch, dtype), False)))
    yield from samples if most is None else random.Random(seed).sample(samples, min(most, len(samples)))


def as_function(entry: Any, sample: Any) -> tuple[Callable[..., Any], list[Tensor]]:
    """The sample as a function of its tensors."""
    leaves, layout = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    others = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    op = entry.op

    def function(*tensors: Tensor) -> Any:
        feed = iter(tensors)
        args, kwargs = tree_unflatten([next(feed) if each is Tensor else each for each in others], layout)
        return op(*args, **kwargs)

    return function, [copy_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]


def out_of_scope(program: Program) -> str | None:
    if random_ops(program):
        return "it draws random numbers"
    if any(op_class(op_of(node)) is None for node in program.ops()):
        return "it has an op with no class"
    if any(not has_defined_values(node) and node.users for node in program.ops()):
        return "it returns uninitialised memory"
    return None


def captured(target: Target) -> Program:
    """The graph of one run, which is far quicker than an export, unless Python read a value in that run."""
    with contextlib.suppress(CaptureError):
        program = capture(target, traced=True)
        if not any(READ in node.meta and not node.meta[READ].shape_only for node in program.nodes):
            return program
    return capture(target)


def judged(program: Program, sample: Sample, runner: Runner) -> tuple[Result, tuple[str, ...], bool]:
    """Our result, the peers that fail the same outputs, and whether only the format is to blame."""
    expectation = Expectation(program, sample, Truth.of(program, sample), runner.policy, runner.seed)
    checked = check(expectation, runner, every_op=True)
    failures = [each for each in checked.result.outputs if each.verdict == FAIL]
    beyond_format = (
        bool(failures)
        and all(
            each.conformant and OutputChecks(each.name, expectation).is_out_of_range() for each in failures
        )
        and not any(each.verdict == FAIL for each in checked.result.ops)
    )
    pairs = [
        (actual, OutputChecks(name, expectation).truth_for(actual))
        for name, actual in checked.outputs().items()
    ]
    failed = (peer for peer, limits in PEERS.items() if not all(is_close(*pair, limits) for pair in pairs))
    return checked.result, tuple(failed), beyond_format


def is_close(actual: Tensor, truth: Tensor, limits: dict[str, Any]) -> bool:
    try:
        torch.testing.assert_close(actual, truth.to(actual.dtype), equal_nan=True, **limits)
    except AssertionError:
        return False
    return True


def checked_row(row: Row, function: Callable[..., Any], inputs: list[Tensor], runner: Runner) -> Row:
    copies = list(map(copy_of, inputs))
    try:
        outputs = [leaf for _, leaf in named_leaves(function(*copies))]
    except Exception:
        return replace(row, reason="it raises in eager PyTorch")
    tensors = [each for each in outputs if isinstance(each, Tensor)]
    if not tensors:
        return replace(row, reason="it returns no tensor")
    if any(each.layout != torch.strided for each in (*inputs, *tensors)):
        return replace(row, reason="it has a sparse tensor")
    try:
        target = Target.checked(function, inputs)
        # Only an export shows a write that an op's schema does not declare, such as batch norm's.
        program = captured(target) if all(map(identical, copies, inputs)) else capture(target)
    except CaptureError as error:
        return replace(row, verdict=INCONCLUSIVE, reason=str(error))
    if reason := out_of_scope(program):
        return replace(row, reason=reason)
    try:
        result, failed_peers, beyond_format = judged(program, program.feed(target.sample), runner)
    except (RuntimeError, IndexError) as error:
        return replace(row, verdict=INCONCLUSIVE, reason=f"the reference failed: {summarize(error)}")
    ops = tuple(sorted({family(op_of(node)) for node in program.ops()}))
    row = replace(row, ops=ops, failed_peers=failed_peers, beyond_format=beyond_format)
    return replace(row, verdict=result.verdict, reason=result.reason)


def rows_of(entry: Any, most: int | None, share: float) -> Iterator[Row]:
    runner = Request.of("cpu", policy="default", seed=0).single("the benchmark")
    for dtype in DTYPES:
        for index, sample in samples_of(entry, dtype, most):
            function, inputs = as_function(entry, sample)
            row = checked_row(Row(entry.full_name, dtype, index), function, inputs, runner)
            if row.ops and random.Random(f"{row.name} {dtype} {index}").random() < share:
                options: dict[str, Any] = {"backends": "cpu", "policy": "default", "seed": 0, "per_op": True}
                (full,) = numerics.compare(function, inputs, **options).results
                row = replace(row, full=full.verdict, full_reason=full.reason)
            yield row


def report(rows: list[Row]) -> bool:
    """Print the figures, and say whether the limit is met."""
    faults = tomllib.loads(FAULTS.read_text())["fault"]
    causes = {(op, dtype): each["cause"] for each in faults for op in each["ops"] for dtype in each["dtypes"]}
    decided = [row for row in rows if row.verdict in (PASS, FAIL)]
    net = [row for row in decided if (row.name, row.dtype) not in causes]
    fitting = [row for row in net if not row.beyond_format]
    names, ops = {row.name for row in decided}, {op for row in decided for op in row.ops}
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}: {len(rows):,} samples")
    print(f"{len(decided):,} got a verdict, from {len(names)} OpInfo entries and {len(ops)} ATen ops")
    left = Counter(
        f"{row.verdict}: {str(row.reason).split(':')[0]}" for row in rows if row.verdict not in (PASS, FAIL)
    )
    for reason, count in left.most_common():
        print(f"{count:>7,} {reason}")

    def rate(among: list[Row], peer: str | None) -> str:
        count = sum(peer in row.failed_peers if peer else row.verdict == FAIL for row in among)
        return f"{count:,} ({count / max(len(among), 1):.2%})"

    groups = {dtype: [row for row in decided if row.dtype == dtype] for dtype in DTYPES}
    groups |= {"all": decided, "net": net, "fitting": fitting}
    print("\nSamples that fail. `net` leaves out each op and dtype with a fault traced to PyTorch.")
    print("`fitting` also leaves out each conformant result whose truth does not fit its dtype.")
    print(f"{'':36}", *(f"{f'{name} of {len(among):,}':>20}" for name, among in groups.items()))
    for peer in (None, *PEERS):
        print(f"{peer or 'numerics':36}", *(f"{rate(among, peer):>20}" for among in groups.values()))

    failures = [row for row in decided if row.verdict == FAIL]
    print("\nFaults traced to PyTorch")
    for cause, count in Counter(causes.get((row.name, row.dtype)) for row in failures).most_common():
        if cause:
            print(f"{count:>7,} {cause}")
    print("\nOther failures")
    alarms = [row for row in fitting if row.verdict == FAIL]
    for row in alarms:
        print(f"  {row.name} {row.dtype} #{row.index}: {row.reason}")

    twice = [row for row in rows if row.full]
    differing = [row for row in twice if row.full != row.verdict]
    print(f"\n`numerics.compare` gives the same verdict on {len(twice) - len(differing):,} of {len(twice):,}")
    for row in differing:
        print(
            f"  {row.name} {row.dtype} #{row.index}: {row.verdict} here, {row.full} there: {row.full_reason}"
        )
    return bool(fitting) and len(alarms) <= max(1, LIMIT * len(fitting))  # One is too few to give a rate.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--op", action="append", help="only this OpInfo entry")
    parser.add_argument("--entries", type=int, help="a seeded choice of this many entries")
    parser.add_argument("--samples", type=int, help="a seeded choice of this many for each entry and dtype")
    parser.add_argument("--compare", type=float, default=0.01, help="the share that is also exported")
    parser.add_argument("--rows", default=os.devnull, help="write a line of JSON for each sample, as it goes")
    options = parser.parse_args()
    entries = [each for each in op_database() if not options.op or each.full_name in options.op]
    if unknown := set(options.op or ()) - {each.full_name for each in entries}:
        parser.error(f"OpInfo has no {', '.join(sorted(unknown))}")
    if options.entries:
        entries = random.Random(0).sample(entries, min(options.entries, len(entries)))
    rows = []
    with contained(0), open(options.rows, "w", buffering=1) as log:
        for entry in entries:
            for row in rows_of(entry, options.samples, options.compare):
                rows.append(row)
                print(json.dumps(asdict(row)), file=log)
    sys.exit(0 if report(rows) else 1)


if __name__ == "__main__":
    main()
