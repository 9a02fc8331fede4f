"""Which faults in whole models pass, and which sound runs fail, beside two other checks.

Run: python -m benchmarks.whole_models [--half development] [--model NAME] [--dtype D] [--seeds N]

A faulty run is a copy of the model with one fault, cast and run in eager PyTorch. How far a fault moves an
output is measured in float64, as relative L2. It is `large` if in some row that is over four times the
error of the sound run's median row.

`torch.testing.assert_close` holds a run against the float64 truth, rounded to the run's dtype. Dynamo's
`same` also gets the sound eager run as its reference, so it cannot reject that run.
"""

import argparse
import copy
import itertools
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn
from torch._dynamo.utils import same

from benchmarks.architectures import ARCHITECTURES
from benchmarks.false_alarms import DTYPES, is_close
from benchmarks.model_faults import HALVES, ModelFault
from numerics._support.formats.precision import Precision
from numerics._support.tensors import results_of
from numerics.comparison.check import check
from numerics.comparison.reference import Reference
from numerics.comparison.request import Request
from numerics.model.runs import Run
from numerics.model.source import open_source
from numerics.model.target import Target
from numerics.reference.judge.judge import judge
from numerics.reference.judge.measure import measure
from numerics.reference.judge.records import PASS, Result

LARGE = 4
JUDGES = ("numerics", "assert_close", "dynamo")


@dataclass(frozen=True)
class Row:
    model: str
    dtype: str
    seed: int
    fault: str | None
    """None for the sound run."""
    passes: tuple[str, ...]
    """The judges that accept it."""
    conformant: bool
    reason: str | None
    used: float
    moved: float = 0.0
    """The row that the fault moves most, in errors of the sound run's median row."""
    moved_overall: float = 0.0
    """The same for a whole output."""
    over_resolution: bool = False
    """Whether the fault is larger than the smallest error that the sound run's pass claims to see."""


def outputs_of(model: nn.Module, inputs: Sequence[Tensor], dtype: str) -> tuple[Tensor, ...]:
    kind = getattr(torch, dtype)
    with torch.no_grad():
        cast = [each.to(kind) if each.is_floating_point() else each for each in inputs]
        return results_of(model.to(kind)(*cast))


def faulty(model: nn.Module, fault: ModelFault) -> nn.Module:
    broken = copy.deepcopy(model)
    fault.plant(broken.parts()[fault.part])
    return broken


def row_errors(actual: Tensor, truth: Tensor) -> Tensor:
    return (actual.double() - truth).norm(dim=-1) / truth.norm(dim=-1)


def accepting(
    result: Result, outputs: Sequence[Tensor], eager: Sequence[Tensor], truths: Sequence[Tensor]
) -> tuple[str, ...]:
    verdicts = (
        result.verdict == PASS,
        all(is_close(*pair, {}) for pair in zip(outputs, truths, strict=True)),
        same(list(eager), list(outputs), list(truths)),
    )
    return tuple(itertools.compress(JUDGES, verdicts))


def runs_of(name: str, dtype: str, seed: int, faults: Sequence[ModelFault]) -> Iterator[Row]:
    """The sound run on `cpu`, and then each fault that the model has a part for."""
    torch.manual_seed(seed)
    model = ARCHITECTURES[name]().eval()
    inputs = model.example()
    runner = Request.of("cpu", policy="default", seed=0).single("the benchmark")
    reference = Reference(open_source(Target.checked(model, inputs), Precision(dtype), 0))
    expectation = reference.prepared_for(runner).expectation
    truths = [each.value for each in reference.truth.outputs.values()]
    sound = check(expectation, runner)
    eager = list(sound.outputs().values())
    medians = [float(row_errors(*pair).median()) for pair in zip(eager, truths, strict=True)]

    def run(fault: str | None, result: Result, outputs: Sequence[Tensor], *sizes: float) -> Row:
        conformant = all(each.conformant for each in result.outputs)
        passes = accepting(result, outputs, eager, truths)
        return Row(name, dtype, seed, fault, passes, conformant, result.reason, result.tolerance_used, *sizes)

    yield run(None, sound.result, eager)
    for fault in (each for each in faults if each.part in model.parts()):
        wide = list(zip(outputs_of(faulty(model, fault), inputs, "float64"), truths, strict=True))
        moves = [row_errors(*pair) / median for pair, median in zip(wide, medians, strict=True)]
        overall, claimed = [measure(*pair).relative_l2 for pair in wide], sound.result.resolution
        sizes = (
            max(float(each.max()) for each in moves),
            max(error / median for error, median in zip(overall, medians, strict=True)),
            claimed is not None and max(overall) > claimed,
        )
        outputs = outputs_of(faulty(model, fault), inputs, dtype)
        yield run(fault.name, judge(expectation, Run(outputs)), outputs, *sizes)


def report(runs: Sequence[Row], halves: Sequence[str]) -> bool:
    """Print the counts, and say whether no large fault passed and every sound run conformed."""

    def line(label: str, cells: Sequence[object]) -> None:
        print(f"{label:52}", *(f"{cell:>13}" for cell in cells))

    def passing(label: str, among: Sequence[Row]) -> None:
        line(label, [len(among), *(sum(name in each.passes for each in among) for name in JUDGES)])

    for half in halves:
        names = {each.name for each in HALVES[half]}
        faults = [each for each in runs if each.fault in names]
        line(f"\nFaults that pass, {half} ({len(names)} kinds)".ljust(53), ("of", *JUDGES))
        for dtype in DTYPES:
            passing(f"{dtype}, all", [each for each in faults if each.dtype == dtype])
            passing(
                f"{dtype}, large", [each for each in faults if each.dtype == dtype and each.moved > LARGE]
            )
        passing("large in some row", [each for each in faults if each.moved > LARGE])
        passing("large over a whole output", [each for each in faults if each.moved_overall > LARGE])
        passing("over the stated resolution", [each for each in faults if each.over_resolution])
    sound = [each for each in runs if each.fault is None]
    line("\nSound runs".ljust(53), ("of", *JUDGES))
    passing("that pass", sound)
    alarms = [each for each in sound if not each.conformant]
    line("that are called non-conformant", [len(sound), len(alarms)])
    misses = [each for each in runs if each.moved > LARGE and "numerics" in each.passes]
    for each in (*misses, *(each for each in sound if "numerics" not in each.passes)):
        what = f"{each.fault} passes at {each.moved:.1f} times" if each.fault else each.reason
        print(f"  {each.model} {each.dtype} seed {each.seed}: {what}")
    return not misses and not alarms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--half", action="append", choices=HALVES)
    parser.add_argument("--model", action="append", choices=ARCHITECTURES)
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rows", default=os.devnull, help="write a line of JSON for each run, as it goes")
    options = parser.parse_args()
    logging.getLogger("torch._dynamo.utils").disabled = True
    halves = options.half or list(HALVES)
    faults = [fault for half in halves for fault in HALVES[half]]
    cases = itertools.product(options.model or ARCHITECTURES, options.dtype or DTYPES, range(options.seeds))
    runs = []
    with open(options.rows, "w", buffering=1) as log:
        for case in cases:
            for run in runs_of(*case, faults):
                runs.append(run)
                print(json.dumps(asdict(run)), file=log)
    sys.exit(0 if report(runs, halves) else 1)


if __name__ == "__main__":
    main()
