"""The warnings that go with a verdict, and leave it true. A claim that nothing checked is not one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from torch import fx
from torch.export import ExportedProgram

from numerics._support.errors import counted
from numerics._support.formats.floats import HALVES, is_wider
from numerics.comparison.reference import Reference
from numerics.comparison.request import Request
from numerics.model.program.nodes import float_dtypes, info, op_of, site_of
from numerics.model.program.program import Program
from numerics.model.sizing import sizing_decisions
from numerics.model.source import Source
from numerics.model.target import Target
from numerics.policy.lookup import Policy
from numerics.policy.ops import family, op_class
from numerics.reference.judge.claims import is_waived
from numerics.reference.judge.records import FAIL, Result


def warnings_for(target: Target, request: Request, reference: Reference | None) -> tuple[str, ...]:
    policy, backends, found = request.policy, [runner.backend.name for runner in request.runners], []
    found += [*target.caveats, *_about_the_backward(target)]
    if target.is_made_up:
        found.append("the inputs are made up, and real ones may go otherwise. Give compare some --samples.")
    if reference is None:
        return tuple(found)
    if rejection := reference.source.rejection:
        found.append(
            f"torch.export rejects the model ({rejection}), so one eager run was traced. "
            "The result holds for the path that these inputs take."
        )
    original, dtype = reference.source.original, reference.source.precision_on(None).dtype
    if isinstance(target.model, ExportedProgram) and dtype not in (None, original.dtype):
        found.append(
            f"the program was exported in {original.dtype}, and every use of that dtype was "
            f"made {dtype}, deliberate upcasts too. Use a factory to cast before the export."
        )
    if ops := unclassified(original, policy):
        found.append(
            f"no class is known for {', '.join(ops)}: its tolerance is presumed. "
            "Give it a class with treat_as in a policy."
        )
    if original.draws:
        found.append(
            f"the model makes {counted(len(original.draws), 'random draw')}. The truth and each run were "
            "given the same numbers, so no backend's own generator was judged. --seed gives other numbers."
        )
    found += _narrow_truth(original)
    found += (
        []
        if all(backend.startswith("hf:") for backend in backends)
        else _cast_against_advice(reference.source)
    )
    found += _left_on_the_cpu(reference.source, request)
    found += _upcasts(reference.programs(), policy)
    if ops := reference.truth.unlifted:
        found.append(f"{', '.join(ops)} cannot run in float64, so the truth has it in its own precision.")
    return tuple(found)


def unused_waivers(results: Iterable[Result], request: Request) -> Iterator[str]:
    """Those that were given by hand, and match no claim of a run that got as far as having claims."""
    done = [result for result in results if result.verdict != FAIL and result.stage == "compare"]
    for waiver in request.waive if done else ():
        if not any(is_waived(claim.item, [waiver]) for result in done for claim in result.unchecked):
            yield f"the waiver {waiver} matches no unchecked claim."


def _left_on_the_cpu(source: Source, request: Request) -> Iterator[str]:
    backends = (runner.backend for runner in request.runners)
    left = [
        backend.label
        for backend in backends
        if (backend.can_move or request.is_default) and not backend.is_on_cuda
    ]
    if not left or request.device:
        return
    target, met_cuda = source.target, source.eager and source.eager.met_cuda
    if met_cuda or target.has_cuda_inputs() or target.has_cuda_weights():
        names = ", ".join(left)
        yield f"the model is meant for CUDA, and {names} ran on the CPU. Add --device cuda to judge it there."


def _about_the_backward(target: Target) -> list[str]:
    unchecked = "and the backward was not checked. Add --gradients to check it"
    if target.gradients:
        fixed = ", ".join(sorted(target.gradients.fixed_inputs))
        return [f"PyTorch has no derivative for the input {fixed}, so that was not checked."] if fixed else []
    if target.in_training():
        return [
            f"the model is in training mode, {unchecked}, or call model.eval() if that is what you deploy."
        ]
    return (
        [f"an input requires grad, {unchecked}."]
        if any(tensor.requires_grad for tensor in target.sample.tensors)
        else []
    )


def _narrow_truth(original: Program) -> Iterator[str]:
    """Rounding that the model spells out is part of what it means, so no verdict sees what it costs."""
    sizing = original.derived(sizing_decisions)  # A duration is rounded and clamped too.
    for kind, holds in (("narrow casts", _is_narrow_cast), ("fake quantisation", _quantises)):
        if nodes := [node for node in original.ops() if holds(node, original.dtype) and node not in sizing]:
            first, more = info(nodes[0]), (f", and {len(nodes) - 1:,} more" if len(nodes) > 1 else "")
            place = f"{Path(first.file).name}:{first.line}" if first.file else first.module or "the model"
            yield (
                f"the truth keeps the model's own {kind} ({op_of(nodes[0])} in {place}{more}), so that loss "
                "was not judged. To judge it, give the float model as the target and this one as --candidate."
            )


def _is_narrow_cast(node: fx.Node, dtype: str) -> bool:
    """Whether it makes data narrower than the model, and than it was."""
    if (
        op_class(op_of(node)) != "cast"
        or not (results := float_dtypes(node))
        or not is_wider(dtype, results[0])
    ):
        return False
    return any(is_wider(name, results[0]) for source in node.all_input_nodes for name in float_dtypes(source))


def _quantises(node: fx.Node, dtype: str) -> bool:
    """Whether it is an op of a quantisation library, or the `round` beside a `clamp` of one written out."""
    name = op_of(node)
    if family(name) != "round":
        return "quantize" in name and not any(word in name for word in ("dequantize_", "backward"))
    beside = [*node.users, *node.all_input_nodes]
    beside += [user for other in node.users if family(op_of(other)) == "add" for user in other.users]
    return any(family(op_of(other)) in ("clamp", "clip") for other in beside)


def _cast_against_advice(source: Source) -> Iterator[str]:
    """A Hugging Face model may name modules that `from_pretrained` keeps in float32."""
    model, dtype = source.target.model, source.precision_on(None).dtype
    lists = ["_keep_in_fp32_modules_strict", *(["_keep_in_fp32_modules"] if dtype == "float16" else [])]
    names = sorted({name for text in lists for name in getattr(model, text, None) or ()})
    if names and dtype in HALVES:
        name = getattr(model, "name_or_path", "") or "NAME"
        yield (
            f"the model declares that {', '.join(names)} stay in float32, and --dtype casts them too. "
            f"To judge what from_pretrained gives, add --candidate hf:{name}."
        )


def unclassified(program: Program, policy: Policy) -> tuple[str, ...]:
    ops = {op_of(node) for node in program.ops()}
    return tuple(
        sorted(op for op in ops if policy.class_of(op) is None and not op.startswith("higher_order."))
    )


def _upcasts(programs: Iterable[Program], policy: Policy) -> list[str]:
    """Each place at which the graph widens data further than the policy allows."""
    found = []
    for node in (node for program in programs for node in program.ops()):
        results = float_dtypes(node)
        for source in {name for operand in node.all_input_nodes for name in float_dtypes(operand)} - {
            *results
        }:
            limit = policy.setting("require", "widest", replace(site_of(node), dtype=source))
            if limit.value and results and is_wider(results[0], limit.value):
                where = f"{op_of(node)} in {info(node).module or 'the model'}"
                found.append(f"{where} widens {source} to {results[0]}, which {limit.origin} forbids.")
    return list(dict.fromkeys(found))
