"""A small script that shows a fault with nothing but torch and the backend."""

import io
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.formats.rounding import roundoff
from numerics._support.output_kinds import REPRO, REPRO_DATA
from numerics._support.outputs import check_replaceable, write_output
from numerics._support.tensors import copy_of
from numerics._support.workers import worker_environment
from numerics.diagnosis.locate.shadow import Shadow, uncast
from numerics.diagnosis.locate.suspects import Suspect, consumers, upstream
from numerics.diagnosis.records import Culprit, Diagnosis
from numerics.diagnosis.search.search import Search
from numerics.model.program.nodes import is_control_flow, is_op, is_tensor, op_of, reshape_for_view
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.runs import Run
from numerics.reference.baseline import Draw
from numerics.reference.judge.measure import measure
from numerics.reference.judge.records import FAIL, PASS
from numerics.reference.truth import Truth
from numerics.reference.wide_nodes import as_declared
from numerics.runners.backends.cuda_flags import flags_source

_SHOWN = "FAULT"
_Cut = tuple[Program, bytes, float]
"""A region as a program, its data file, and the error to allow it."""
_SCRIPT = '''\
"""Shows a numerical fault. It exits with status 1 while the fault is there."""

import sys
from pathlib import Path

import torch

ABOUT = {about!r}
DEVICE = {device!r}
LIMIT = {limit:.3g}  # The relative L2 error to allow.
data = torch.load(Path(__file__).with_name({data!r}), weights_only=True)


{flags}class Model(torch.nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.device = torch.device(device)
        for name, weight in data["weights"].items():
            self.register_buffer(name, weight.to(device))

{forward}


{run}


def error(actual, expected):
    actual, expected = torch.as_tensor(actual).cpu().double(), expected.double()
    if actual.shape != expected.shape:
        return float("inf")
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = (actual - expected).masked_fill(same, 0).nan_to_num(float("inf"), float("inf"), float("inf"))
    return float(difference.norm() / expected.nan_to_num(0, 0, 0).norm().clamp(min=1e-300))


with torch.no_grad():
    eager = max(map(error, Model()(*data["inputs"]), data["float64"]))
    inputs = tuple(tensor.to(DEVICE) for tensor in data["inputs"])
    tested = max(map(error, run(Model(DEVICE).eval(), inputs), data["float64"]))
print(ABOUT)
print(f"relative L2 against float64: {{tested:.3g}} on the backend, {{eager:.3g}} in eager on the CPU")
print("{shown}" if tested > LIMIT else "no fault")
sys.exit(int(tested > LIMIT))
'''


def data_path(script: Path) -> Path:
    return script.with_name(script.stem + "_data.pt")


def inputs_path(graph: Path) -> Path:
    return graph.with_name(graph.stem + "_inputs.json")


def write_repro(path: Path, culprits: Sequence[Culprit], search: Search) -> str | None:
    """Write the smallest script that is seen to show the first culprit's fault, or say why there is none."""
    runner = search.trials.runner
    options = runner.options(search.program)
    source = runner.backend.repro_source(options)
    suspects = {other.node.name: other for other in (*search.scan.suspects, *search.found_by_bisecting)}
    if source is None:
        return f"{runner.backend.name} cannot be called from a script of its own"
    if any(map(is_control_flow, search.program.nodes)):
        return "the graph has control flow"
    suspect = suspects.get(culprits[0].node) if culprits else None
    about = (
        f"{culprits[0].cause} in {culprits[0].op}: {culprits[0].evidence}" if culprits else "an accuracy drop"
    )
    for piece, data, limit in _likeliest_first(regions(search.program, suspect), search):
        script = _SCRIPT.format(
            about=about,
            limit=limit,
            data=data_path(path).name,
            forward=_forward(piece, runner.backend.repro_device),
            run=source,
            shown=_SHOWN,
            device=runner.backend.repro_device,
            flags=f"{flags_source(options)}\n\n" if runner.backend.repro_device == "cuda" else "",
        )
        with tempfile.TemporaryDirectory() as folder:
            trial = Path(folder) / path.name
            trial.write_text(script, encoding="utf-8")
            data_path(trial).write_bytes(data)
            if _shows_fault(trial, runner.timeout):
                check_replaceable(path, REPRO)
                write_output(data_path(path), REPRO_DATA, data)
                write_output(path, REPRO, script)
                return None
    return "no script with only torch and the backend showed the fault"


def with_repro_note(diagnosis: Diagnosis, path: Path) -> Diagnosis:
    """Whoever asked for a script and gets none is told why, and of any older one that lies in its place."""
    if diagnosis.repro:
        return diagnosis
    notes = [*diagnosis.notes, f"no repro was written: {diagnosis.no_repro or _why_none(diagnosis)}."]
    notes += [f"{path} is from before this run."] if path.is_file() else []
    return replace(diagnosis, notes=tuple(notes))


def _why_none(diagnosis: Diagnosis) -> str:
    if diagnosis.verdict != FAIL:
        return "it passes, so there is no fault to show" if diagnosis.verdict == PASS else "no fault was seen"
    if candidate := diagnosis.results[0].candidate:
        return f"a script holds a part of the captured graph, and {candidate} is called as a whole"
    return "a script makes one call of the captured graph, and that does not show this fault"


def _shows_fault(script: Path, timeout: float) -> bool:
    try:
        command, environment = [sys.executable, "-P", str(script)], worker_environment()
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment)
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 1 and _SHOWN in done.stdout.splitlines()


def regions(program: Program, suspect: Suspect | None) -> Iterator[list[fx.Node]]:
    """Ever larger runs of the graph: the culprit, its neighbours, and the whole."""
    computed = [node for node in program.nodes if node.op == "call_function"]
    groups = []
    if suspect is not None:
        readers = [consumer for node in suspect.nodes for consumer in consumers(node)]
        further = [consumer for node in readers for consumer in consumers(node)]
        groups = [
            set(suspect.nodes),
            upstream(suspect.nodes, 1) | set(readers),
            upstream(suspect.nodes, 3) | {*readers, *further},
        ]
    tried = []
    for group in [*groups, set(computed)]:
        after, before = set(group), set(group)
        for node in computed:
            after.update([node] if after.intersection(node.all_input_nodes) else [])
        for node in reversed(computed):
            before.update([node] if before.intersection(node.users) else [])
        inside = after & before
        picked = {user for node in inside for user in node.users if not is_op(user)}
        nodes = [node for node in computed if node in inside or node in picked]
        if nodes not in tried:
            tried.append(nodes)
            yield nodes


def on_true_inputs(nodes: list[fx.Node], search: Search) -> tuple[Program, Sample, list[fx.Node]]:
    """The region as a program, the truth's inputs to it in their own dtypes, and the nodes that it gives."""
    program, inside = search.program, set(nodes)
    shadow = Shadow(program, search.trials.reference)
    values: dict[fx.Node, Any] = {}
    for node in nodes:
        shadow.advance(node)
        values |= {source: shadow.values[source] for source in node.all_input_nodes if source not in inside}
    stored = {
        node: as_declared(node, value) if isinstance(value, Tensor) else value
        for node, value in values.items()
    }
    outputs = [node for node in nodes if is_tensor(node) and not inside.issuperset(node.users)]
    return *program.piece(nodes, outputs, stored), outputs


def _likeliest_first(runs: Iterable[list[fx.Node]], search: Search) -> Iterator[_Cut]:
    """A script takes many seconds to start, so the regions that the warm backend gets right come last."""
    sound = []
    for nodes in runs:
        search.trials.runner.progress(f"trying a repro of {len(nodes)} ops")
        cut, is_right = _cut_out(nodes, search)
        if is_right:
            sound.append(nodes)
        else:
            yield cut
    yield from (_cut_out(nodes, search)[0] for nodes in sound)


def _cut_out(nodes: list[fx.Node], search: Search) -> tuple[_Cut, bool]:
    """The region, and whether the backend stays within its limit here."""
    program, policy, reference = search.program, search.trials.runner.policy, search.trials.reference
    piece, inputs, outputs = on_true_inputs(nodes, search)
    if len(nodes) == sum(node.op == "call_function" for node in program.nodes):
        truths = reference.truth.outputs
        expected = [truths[program.output_names[program.outputs.index(node)]].value for node in outputs]
    else:
        expected = [
            output.value
            for output in Truth.of(uncast(piece, reference.source.original), inputs).outputs.values()
        ]
    sound = max(
        measure(a, e).relative_l2
        for a, e in zip(Draw(piece, policy, None, 0).run(piece, inputs.tensors), expected, strict=True)
    )
    limit = min(
        policy.tables[f"gate.{program.dtype}.relative_l2"].value, 8 * max(sound, roundoff(program.dtype))
    )
    weights = {f"w{index}": weight.clone() for index, weight in enumerate(piece.weights.values())}
    buffer = io.BytesIO()
    tensors = {
        "inputs": list(map(copy_of, inputs.tensors)),
        "float64": [tensor.clone() for tensor in expected],
    }
    torch.save({"weights": weights, **tensors}, buffer)
    with search.trials.runner.open(piece, inputs) as session:
        run = session.run(inputs)
    is_right = (
        isinstance(run, Run)
        and len(run.outputs) == len(expected)
        and all(
            a.shape == e.shape and a.isfinite().all() and measure(a, e).relative_l2 <= limit
            for a, e in zip(run.outputs, expected, strict=True)
        )
    )
    return (piece, buffer.getvalue(), limit), is_right


def _forward(piece: Program, device: str) -> str:
    if device != "cpu":
        piece = piece.copy()[0]
        reshape_for_view(piece.graph)
    weights = {name: f"self.w{index}" for index, name in enumerate(piece.weights)}

    def text(value: Any) -> str:
        if isinstance(value, fx.Node):
            return weights[str(value.target)] if value.op == "get_attr" else f"v_{value.name}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        return "self.device" if isinstance(value, torch.device) else repr(value)

    inputs = "".join(f", {text(node)}" for node in piece.placeholders)
    lines = [f"    def forward(self{inputs}):"]
    for node in piece.nodes:
        if node.op == "call_function":
            arguments = [
                *map(text, node.args),
                *(f"{key}={text(argument)}" for key, argument in node.kwargs.items()),
            ]
            home = "torch.ops" if is_op(node) else f"__import__({node.target.__module__!r})"
            call = f"{home}.{op_of(node)}({', '.join(arguments)})"
            if op_of(node) == "getitem":
                call = f"{arguments[0]}[{arguments[1]}]"
            lines.append(f"        {text(node)} = {call}")
    return "\n".join([*lines, f"        return {text(piece.outputs)}"])
