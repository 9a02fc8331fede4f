"""`sim:POLICY`: the engine as a backend."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, fx

from numerics._support.torch_internals import Args, Kwargs, OpOverload
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import float_dtypes, info, site_of
from numerics.model.program.program import Program
from numerics.policy.catalog.backends import PREFIXED
from numerics.policy.ops import family
from numerics.runners.backends import cpu
from numerics.runners.backends.base import Backend, Compiled, Job
from numerics.runners.backends.options import RuntimeFlags
from numerics.runners.backends.tensorrt_flags import departures
from numerics.runners.simulation.device import Device, device_for
from numerics.runners.simulation.engine import Adjustment, Simulation
from numerics.runners.simulation.interception import Use
from numerics.runners.simulation.onnx_path import stages_of
from numerics.runners.simulation.onnx_path.folding import foldable, folded
from numerics.runners.simulation.onnx_path.gaps import is_folded, refuse_lacked_call, refuse_lacked_ops
from numerics.runners.simulation.onnx_path.parser import resized
from numerics.runners.simulation.onnx_path.stage import Respelling
from numerics.runners.simulation.simulate import Simulated

_SPEC = re.compile(r"(?P<policy>.*?)(?:@(?P<gpu>\w+))?(?P<choices>(?:\+[\w-]*)*)")


class SimulatedInterpreter(Interpreter):
    """Tells the simulation which node each op belongs to."""

    def __init__(self, simulation: Simulation, backend: str) -> None:
        self.simulation, self._backend = simulation, backend

    def op(self, node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        details = info(node)
        self.simulation.where = site_of(node, self._backend)
        self.simulation.line = details.file, details.line
        with self.simulation:
            return self.computed(node, op, args, kwargs)

    def computed(self, node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        return op(*args, **kwargs)


class ExportingInterpreter(SimulatedInterpreter):
    """Takes each op through the ONNX exporter, unless it is from a file, and then through the parser."""

    def __init__(self, simulation: Simulation, backend: str, stages: Sequence[Respelling]) -> None:
        super().__init__(simulation, backend)
        self._parser, self._exporter = stages
        self._folds: dict[fx.Node, tuple[Program, fx.Node]] = {}
        self._taken_in: set[fx.Node] = set()
        self._constants: set[fx.Node] = set()
        self._shapes: dict[str, tuple[int, ...]] = {}

    def seen(self, node: fx.Node, value: Any) -> Any:
        if (at := info(node).onnx) and at.value and isinstance(value, Tensor):
            self._shapes[at.value] = tuple(value.shape)
        return value

    def run(self, program: Program, inputs: Sequence[Any]) -> Any:
        self._folds |= {layer: (program, norm) for layer, norm in program.derived(foldable).items()}
        outputs = super().run(program, inputs)
        if program.file:
            refuse_lacked_ops(program, frozenset(self._shapes.items()))
        return outputs

    def computed(self, node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if is_folded(node, args, self._constants):
            self._constants.add(node)
        else:
            refuse_lacked_call(node, op, args, kwargs)
        if node in self._taken_in:
            return (args[0], None, None) if info(node).several else args[0]
        if at := info(node).onnx:
            result = self._parser.run(op, args, kwargs)
            blends = at.op_type in ("Resize", "Upsample") and family(str(op)) == "sum"
            return resized(result) if blends else result
        if node in self._folds and (changed := folded(*self._folds[node], op, args, kwargs)):
            args, kwargs = changed
            self._taken_in.add(self._folds[node][1])
            self._exporter.changed.add("batch_norm")
        with self._parser:
            return self._exporter.run(op, args, kwargs)


class Sim(Backend):
    """A `sim:` backend: one device, with some of its choices taken."""

    facts = PREFIXED["sim"]

    def __init__(
        self,
        name: str,
        device: Device,
        settled: bool = True,
        adjust: Adjustment | None = None,
        only: Collection[Use] | None = None,
    ) -> None:
        """Unless `settled`, the device may still take any of its policy's choices."""
        self.name, self.device, self.settled, self._adjust, self._only = name, device, settled, adjust, only
        if any(Path(file).stem == "tensorrt" for file in device.policy.files):
            self.facts = replace(self.facts, device="tensorrt")
        self.is_inference_only = device.policy.is_given_onnx
        self.simulation: Simulation | None = None
        """That of the last run."""

    @classmethod
    def named(cls, spec: str) -> Sequence[Backend]:
        """`POLICY[@GPU][+CHOICE...]`. A bare `+` takes no choice."""
        parts = _SPEC.fullmatch(spec)
        assert parts is not None
        choices = list(filter(None, parts["choices"].split("+")))
        device = device_for(parts["policy"], parts["gpu"], choices)
        return [cls(f"sim:{spec}", device, bool(parts["choices"]))]

    def alternatives(self, program: Program) -> dict[str, Backend]:
        if self.settled:
            return {}
        policy = self.device.policy
        uses = {
            (policy.class_of(site_of(node).op), dtype)
            for node in program.ops()
            for other in (node, *node.all_input_nodes)
            for dtype in (site_of(node).dtype, *float_dtypes(other))
        }
        uses |= {("softmax", dtype) for kind, dtype in uses if kind == "attention"}

        def reaches(rule: Any) -> bool:
            kinds = {*rule.selectors.get("class", ()), *map(policy.class_of, rule.selectors.get("op", ()))}
            classes = {kind for kind, dtype in uses if dtype in rule.selectors.get("dtype", [dtype])}
            return bool(classes & {*kinds, "composite"} if kinds else classes)

        reached = {
            name for rule in policy.rules for name in rule.selectors.get("choice", ()) if reaches(rule)
        }
        names = [name for name in policy.tried_choices() if name in reached]
        sets = [[name] for name in names] + ([names] if len(names) > 1 else [])
        return {
            "+".join(group): Sim(self.name, replace(self.device, choices=frozenset(group))) for group in sets
        }

    def repro_source(self, options: RuntimeFlags) -> str | None:
        return cpu.REPRO  # A fault of the dtype shows in eager too. One of the simulation alone will not.

    def compile(self, job: Job) -> Compiled:
        program, options = job.program, job.options
        # The flags are those that the real backend would be given under the same policy.
        allowed = {
            "matmul_tf32": options.tf32_matmul,
            "convolution_tf32": options.tf32_convolution,
            "lstm_tf32": options.tf32_convolution,
            "reduced_precision_reduction": program.dtype in options.half_accumulation,
            "half_accumulation": "float16" in options.half_accumulation,
        }
        device = replace(self.device, flags=frozenset(flag for flag, on in allowed.items() if on))
        simulation = self.simulation = Simulation(device, options.seed, self._adjust, self._only, trace=True)
        details: dict[str, Any] = {"gpu": simulation.gpu, "flags": allowed}
        if stages := stages_of(device.policy):
            refuse_lacked_ops(program)
            details["build_with"] = departures(job)
        so_far = Simulated(simulation, stages)

        def run(*inputs: Any) -> Any:
            interpreter = (
                ExportingInterpreter(simulation, self.name, stages)
                if stages
                else SimulatedInterpreter(simulation, self.name)
            )
            outputs = interpreter.run(program, inputs)
            details.update(evidence=so_far.evidence, unmodelled=so_far.unmodelled)
            return outputs

        return Compiled(
            run,
            details=details,
            unmodelled=lambda: so_far.unmodelled,
            narrow_sums=lambda: simulation.narrow_sums,
        )
