"""Probing a backend, holding the findings against a policy, and writing them as one."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from numerics._support.formats.floats import FLOATS, HALVES, is_wider
from numerics.comparison.probing import hidden, linear
from numerics.comparison.probing.ops import PROBES, PlainSum
from numerics.comparison.probing.records import UNKNOWN, Probe, Probing, Reading
from numerics.model.capture.capture import capture
from numerics.model.program.sample import Sample
from numerics.model.program.state import contained
from numerics.model.runs import Stopped
from numerics.model.target import Target
from numerics.policy.lookup import Policy
from numerics.policy.ops import family, op_class
from numerics.policy.views import to_toml
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, PASS, worst_verdict
from numerics.runners.runner import Runner

R = TypeVar("R", bound=Reading)
_TERMS = 2048
_TERMS_OF_HALF_MEAN = 128
"""A longer mean of the probe's small values would underflow float16."""
_ALSO_COVERS = {"var": ("std", "var_mean", "std_mean"), "matmul": ("addmm", "addmv", "baddbmm")}


class _NoReadingError(Exception):
    pass


def probe(runner: Runner, ops: Sequence[str], dtypes: Sequence[str], policy: Policy | None) -> Probing:
    """With no policy nothing can fail, and the result is inconclusive only if nothing could be probed."""
    backend = runner.backend
    with contained(runner.seed):
        probes = [_probe(runner, name, dtype) for name in ops for dtype in dtypes]
    if policy is None:
        verdict = PASS if any(other.accumulate != UNKNOWN for other in probes) else INCONCLUSIVE
    else:
        probes = [_judged(other, policy, backend.name) for other in probes]
        verdict = worst_verdict(str(other.verdict) for other in probes)
    return Probing(
        backend.label, backend.facts.basis, policy.name if policy else None, verdict, tuple(probes)
    )


class _Bench:
    """Runs one op in one dtype on tables of rows."""

    def __init__(self, runner: Runner, dtype: str) -> None:
        self._runner, self.dtype = runner, dtype
        self.ran_dtype: str | None = None

    def runner(self, function: Callable[..., Tensor], *operands: Tensor) -> linear.Run:
        return lambda tables: self._run(function, [(self._cast(table), *operands) for table in tables])

    def _cast(self, table: Tensor) -> Tensor:
        """Through float32, as some processors round float64 to 16 bits in one step and others in two."""
        return (table.float() if self.dtype in HALVES else table).to(getattr(torch, self.dtype))

    def _run(self, function: Callable[..., Tensor], feeds: list[tuple[Tensor, ...]]) -> list[Tensor]:
        samples = list(map(Sample, feeds))
        with self._runner.open(capture(Target(function, samples[0])), samples[0]) as session:
            runs = session.run_all(samples)
        if isinstance(runs, Stopped):
            raise _NoReadingError(f"{runs.stage} failed: {runs.reason}")
        if unmodelled := runs[-1].unmodelled:
            raise _NoReadingError(f"the policy does not model {', '.join(unmodelled)}")
        shape = function(
            *(tensor.float() if tensor.is_floating_point() else tensor for tensor in feeds[0])
        ).shape
        if not all(len(ran.outputs) == 1 and getattr(ran.outputs[0], "shape", None) == shape for ran in runs):
            raise _NoReadingError("the backend gave a result of the wrong shape")
        self.ran_dtype = runs[-1].ran_dtype
        return [ran.outputs[0].double() for ran in runs]


def _probe(runner: Runner, name: str, dtype: str) -> Probe:
    runner.progress(f"probing {name} in {dtype}")
    op, form = PROBES[name]
    bench, terms = _Bench(runner, dtype), hidden.TERMS
    try:
        if isinstance(form, PlainSum):
            terms = _TERMS_OF_HALF_MEAN if form.averages and dtype == "float16" else _TERMS
            reading = _read_plain(bench, form, terms, op_class(op) in ("matmul", "convolution"))
        else:
            reading = hidden.read_hidden(bench.runner(form.kept), form, dtype)
    except _NoReadingError as error:
        reading = Reading(note=str(error))
    if bench.ran_dtype not in (None, dtype):
        reading = _noted(reading, f"the whole op ran in {bench.ran_dtype}")
    return Probe(**asdict(reading), op=op, dtype=dtype, terms=terms)


def _noted(found: R, note: str) -> R:
    return replace(found, note="; ".join(filter(None, (note, found.note))))


def _read_plain(bench: _Bench, form: PlainSum, terms: int, products: bool) -> Reading:
    dtype = bench.dtype
    operands = [form.operand(terms, getattr(torch, dtype))] if form.operand else []
    run, scale = bench.runner(form.function, *operands), terms if form.averages else 1
    reading = linear.read_linear(
        lambda tables: [tensor[:, 0] * scale for tensor in run(tables)], terms, dtype, products
    )
    if reading.accumulate in HALVES:
        return replace(reading, tf32=None)  # The accumulator has cut the value, whatever the factors were.
    if not form.averages or dtype in HALVES or reading.accumulate != dtype:
        return reading
    table = torch.zeros(linear.ROWS, 7, dtype=getattr(torch, dtype))
    table[:, 0] = torch.arange(1, linear.ROWS + 1)
    got, sums = run([table])[0][:, 0], table[:, 0]
    ways = {"true": sums / 7, "reciprocal": sums * torch.tensor(1 / 7, dtype=sums.dtype)}
    return replace(
        reading, divide=next((way for way, value in ways.items() if torch.equal(value.double(), got)), None)
    )


def _judged(found: Probe, policy: Policy, backend: str) -> Probe:
    required = policy.accumulation(found.op, found.dtype, backend=backend)
    found = replace(found, required=required.value, verdict=PASS)
    if found.accumulate == UNKNOWN:
        return replace(found, verdict=INCONCLUSIVE)
    if found.tf32 and not policy.tolerance(found.op, found.dtype, backend=backend).tf32:
        return replace(
            found, verdict=FAIL, note="its factors are cut to TF32, which the policy does not allow"
        )
    if required.value is None:
        return found
    narrow = [is_wider(required.value, name) for name in (found.accumulate, *found.indistinguishable)]
    if any(narrow):
        return replace(
            found,
            verdict=FAIL if all(narrow) else INCONCLUSIVE,
            note=f"{required.origin} requires {required.value}",
        )
    return _noted(found, "wider than required") if is_wider(found.accumulate, required.value) else found


def as_policy(probing: Probing) -> str:
    """The findings as a policy for `sim:`."""
    rules: list[dict[str, Any]] = [
        {
            "name": "pointwise",
            "role": "model",
            "class": "pointwise",
            "evidence": "assumed",
            "source": "not probed",
        }
    ]
    for other in probing.probes:
        name = family(other.op)
        settings = {
            "order": None if other.order == UNKNOWN else other.order,
            "block": other.block,
            "divide": other.divide,
            "tf32": bool(other.tf32) or None,
            "tf32_rounding": other.tf32,
        }
        if other.accumulate in FLOATS:
            rules.append(
                {"name": f"{name}-{other.dtype}", "role": "model", "op": [name, *_ALSO_COVERS.get(name, ())]}
                | {"dtype": other.dtype, "accumulate": other.accumulate}
                | {key: value for key, value in settings.items() if value is not None}
                | {"evidence": "assumed" if probing.basis == "simulated" else "measured"}
                | {"source": f"a probe of {other.op} on {probing.backend}, with {other.terms} terms"}
            )
    return to_toml(f"How {probing.backend} accumulates, as probed.", "default", rules)
