"""Every kind of fault on every route, at every precision and in every kind of output.

Run: python -m benchmarks.fault_matrix [--kinds development|held-out|sound] [--count N] [--seed N]
"""

import argparse
import copy
import functools
import itertools
import random
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.matrix_faults import CLASSES, DEVELOPMENT, HELD_OUT, OUTPUTS, ROWS, SOUND, Net, sample
from numerics._support.tensors import named_leaves
from numerics.comparison.calls import Calls, ProbeKind
from numerics.comparison.checker import RunnerResult, check_calls
from numerics.comparison.reference import Reference
from numerics.comparison.request import Request
from numerics.comparison.shapes.sweep import sweep
from numerics.comparison.shapes.variants import Variant
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.reference.judge.records import Result

KINDS = {"development": DEVELOPMENT, "held-out": HELD_OUT, "sound": {"sound": SOUND}}
FAULTS = {name: fault for kinds in KINDS.values() for name, fault in kinds.items()}
ROUTES = "backend", "callable", "builder", "file", "saved", "command", "shapes"
FLOATS, QUANTISED = ("float32", "float16", "bfloat16"), ("int8", "float8_e4m3fn")
TIMES_SOUND = 4
"""A discrete output has no resolution. Its fault is large from this many times a sound run's error."""


@dataclass(frozen=True)
class Case:
    output: str
    precision: str
    fault: str
    route: str
    seed: int = 0

    @property
    def can_be_expressed(self) -> bool:
        fault, is_quantised = FAULTS[self.fault], self.precision in QUANTISED
        if self.output == "gradient":
            return self.route in ("callable", "builder", "shapes") and not is_quantised
        if self.route == "backend":
            return not is_quantised
        if self.output == "written input":
            return self.route in ("callable", "builder", "shapes")
        if self.route == "file":
            return fault.in_a_graph and self.precision != "float8_e4m3fn"
        return self.route != "saved" or not fault.shows_later

    @property
    def args(self) -> tuple[Tensor, ...]:
        cache = [torch.zeros(ROWS, CLASSES)] if self.output == "written input" else []
        return (*sample(), *cache)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision if self.precision in FLOATS else "float32")

    def net(self) -> Net:
        quantised = self.precision if self.precision in QUANTISED and self.route != "file" else None
        return Net(self.output, FAULTS[self.fault], quantised, self.seed).to(self.dtype)

    def options(self) -> dict[str, Any]:
        return {
            "dtype": self.precision,
            "gradients": self.output == "gradient",
            "policy": "default",
            "seed": 0,
        }


class Shipped(torch.nn.Module):
    """The faulty net in its precision, which takes the samples as they are."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        net = case.net()
        self.first, self.steps, self.last, self.net, self.dtype = (
            net.first,
            net.steps,
            net.last,
            [net],
            case.dtype,
        )

    def forward(self, x: Tensor, mask: Tensor, step: Tensor, *cache: Tensor) -> Any:
        return self.net[0](x.to(self.dtype), mask, step, *cache)


def cases(kinds: str, seeds: range) -> list[Case]:
    every = itertools.product(OUTPUTS, (*FLOATS, *QUANTISED), KINDS[kinds], ROUTES, seeds)
    found = (case for case in itertools.starmap(Case, every) if case.can_be_expressed)
    return sorted(found, key=lambda case: (case.seed, case.output, case.precision))


@functools.lru_cache(maxsize=2)
def _calls(case: Case) -> Calls:
    """One truth serves every fault and route of an output and a precision."""
    request = Request.of(None, candidate=print, **case.options())
    return Calls(request.made(Target(Net(case.output, seed=case.seed), Sample(case.args))), None, request)


def calls_of(case: Case) -> Calls:
    return _calls(replace(case, fault="sound", route="callable"))


def _leaves(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in named_leaves(value)]


def _exported(case: Case, folder: Path) -> str:
    from onnxruntime.quantization import quantize_dynamic

    path, (x, *rest) = folder / "net.onnx", case.args
    torch.onnx.export(
        case.net(), (x.to(case.dtype), *rest), path, dynamo=False, input_names=["x", "mask", "step"]
    )
    if case.precision == "int8":
        quantize_dynamic(path, path, reduce_range=True)
    return str(path)


def _saved(case: Case, folder: Path, samples: list[Sample]) -> str:
    shipped = Shipped(case)
    for index, given in enumerate(samples):
        outputs = [leaf.detach() for leaf in _leaves(shipped(*given.args))]
        np.savez(
            folder / f"{index}.npz", *(leaf.float() if leaf.is_floating_point() else leaf for leaf in outputs)
        )
    return str(folder)


def _route(case: Case, folder: Path) -> tuple[Any, dict[str, Any]]:
    """The backends and the options that give the case to a comparison."""

    def backend(module: Any, inputs: Any) -> Any:
        net = case.net()

        def run(*given: Tensor) -> list[Tensor]:
            x, mask, step, *cache = copy.deepcopy(given)
            return [*_leaves(net(x, mask, step, *cache)), *cache]

        return run

    calls = calls_of(case)
    if case.route == "backend":
        return backend, {}
    if case.route == "file":
        return "cpu", {"candidate": _exported(case, folder)}
    if case.route == "saved":
        return None, {"candidate": _saved(case, folder, [calls.target.sample])}
    if case.route == "command":
        made_up = calls.made_up(None, ProbeKind(recaptures=True))
        samples = [call.sample for call in made_up if isinstance(call.reference, Reference)]
        return None, {
            "candidate": f"cmd:cp -r {_saved(case, folder, [calls.target.sample, *samples])}/. {{outputs}}"
        }
    return None, {"build": lambda model, args: Shipped(case)} if case.route == "builder" else {
        "candidate": Shipped(case)
    }


def result_of(case: Case) -> tuple[Result, RunnerResult | None]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        backends, options = _route(case, Path(folder))
        request = Request.of(backends, **case.options(), **options)
        if case.route == "shapes":
            variant = Variant({"rows": ROWS}, Target(Net(case.output, seed=case.seed), Sample(case.args)))
            return sweep([variant], request, "net", dynamic=False).results[0], None
        with request.working():
            outcome = check_calls(calls_of(case), request.runners[0], "net")
        return outcome.result, outcome


def is_large(case: Case, result: Result) -> bool:
    """Whether a fault that passed is above what the result says that it can see."""
    if FAULTS[case.fault].shows_later:
        return True
    sound, _ = result_of(replace(case, fault="sound", route="callable"))
    if result.resolution:
        return result.relative_l2 > result.resolution
    return result.relative_l2 > TIMES_SOUND * sound.relative_l2


def standings(chosen: list[Case]) -> Iterator[tuple[Case, str, Result]]:
    """`caught`, `small` or `MISSED` for a fault, and `pass` or `ALARM` for a sound run."""
    for case in chosen:
        result, _ = result_of(case)
        if case.fault == "sound":
            yield case, "pass" if result.verdict == "pass" else "ALARM", result
        elif result.verdict == "pass":
            yield case, "MISSED" if is_large(case, result) else "small", result
        else:
            yield case, "caught" if result.verdict == "fail" else "inconclusive", result


def sampled(kinds: str, count: int | None, seed: int, seeds: int = 1) -> list[Case]:
    every = cases(kinds, range(seed, seed + seeds))
    chosen = set(random.Random(seed).sample(every, min(count or len(every), len(every))))
    return [case for case in every if case in chosen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", choices=KINDS, action="append")
    parser.add_argument("--count", type=int, help="a seeded sample of each set of kinds, and not the whole")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--sound-seeds", type=int, default=3, help="how many sets of weights the sound runs take"
    )
    given = parser.parse_args()
    for kinds in given.kinds or KINDS:
        tally = Counter[str]()
        for case, standing, result in standings(
            sampled(kinds, given.count, given.seed, given.sound_seeds if kinds == "sound" else 1)
        ):
            tally[standing] += 1
            if standing in ("MISSED", "ALARM", "inconclusive"):
                print(
                    standing,
                    *vars(case).values(),
                    f"{result.relative_l2:.3g}",
                    result.reason,
                    sep=" | ",
                    flush=True,
                )
        print(f"{kinds}: {dict(tally)} of {tally.total()}", flush=True)


if __name__ == "__main__":
    main()
