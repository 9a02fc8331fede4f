"""A call whose outputs pass and whose gradients do not."""

from dataclasses import replace

from torch import Tensor, fx

from numerics._support.formats.floats import HALVES
from numerics.comparison.callers import exclusions_for
from numerics.comparison.check import check_reference
from numerics.comparison.checker import RunnerResult
from numerics.comparison.reference import Reference
from numerics.comparison.request import Request
from numerics.diagnosis.deploy.as_deployed import with_deployable_fix
from numerics.diagnosis.locate.culprits import culprit
from numerics.diagnosis.locate.loss_scale import find_underflow, mending_scale
from numerics.diagnosis.locate.parting.eager import Pair, paired
from numerics.diagnosis.locate.parting.relations import relation
from numerics.diagnosis.locate.suspects import computes, reached
from numerics.diagnosis.on_graph import diagnose_graph
from numerics.diagnosis.records import Diagnosis
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.limits import Limits
from numerics.diagnosis.search.own_compile import CompileKnobs, diagnose_compile
from numerics.diagnosis.search.plans import FixRule, Plan
from numerics.model.program.nodes import float_dtypes, info, op_of
from numerics.model.program.outputs import is_gradient
from numerics.model.program.program import Program
from numerics.policy.ops import family
from numerics.reference.judge.records import FAIL
from numerics.runners.backends.cpu import Cpu
from numerics.runners.runner import Runner

CAUSE, RECOMPUTED = "wrong_backward", "recomputed_value"
_CLOSE = 0.05


def diagnose_backward(
    blank: Diagnosis,
    judged: RunnerResult,
    reference: Reference,
    request: Request,
    verify: Verifier,
    limits: Limits,
) -> Diagnosis:
    runner = judged.runner.plain()
    program = reference.prepared_for(runner).rewritten.program
    found = blank
    if underflow := find_underflow(program, reference, _behind(program, judged)):
        if mended := mending_scale(underflow, verify.calls, request, runner):
            scale, after = mended
            note = (
                f"a loss scale of {scale:.0f} mends it (verified: relative L2 {after.relative_l2:.3g}). "
                "Multiply the loss by it and divide the gradients in float32, as GradScaler does."
            )
            first = culprit(underflow.suspect, True, judged.result.relative_l2)
            return replace(blank, culprits=(first,), loss_scale=scale, notes=(note,))
        found = replace(blank, notes=("gradients underflow, and no loss scale was found that mends it all.",))
    plain = (
        judged.checked.runner if runner.backend.facts.basis == "simulated" else replace(runner, backend=Cpu())
    )
    if (checked := check_reference(reference, plain, blank.case)).result.verdict == FAIL:
        by_graph = diagnose_graph(blank, reference, plain, checked, verify, limits, None)
        notes = [*found.notes, *by_graph.notes]
        if plain.backend.name != runner.backend.name:
            notes.append(
                "it fails in eager PyTorch too, so the culprits were found, and the fix checked, on cpu."
            )
        return _by_module(replace(by_graph, notes=tuple(notes)), reference, plain, verify)
    budget = limits.budget(reference.source.narrowed)
    if trials := CompileKnobs.showing(verify.calls, judged, budget):
        return _of_the_compile(blank, judged, trials, verify)
    if isinstance(pair := paired(judged, reference), Pair) and (parted := pair.diagnose(found, limits)):
        named = (replace(one, cause=CAUSE) if one.backward else one for one in parted.culprits)
        return replace(parted, culprits=tuple(named))
    why = f"cannot be followed, since {pair}" if isinstance(pair, str) else "was not seen to leave it"
    return found.noting(f"eager PyTorch's backward passes, and that of {runner.backend.name} {why}.")


def _by_module(found: Diagnosis, reference: Reference, runner: Runner, verify: Verifier) -> Diagnosis:
    """Nobody can deploy a rule for one op of a backward, so the fix keeps the modules that hold them."""
    if found.fix is None:
        return found
    wide = "float32" if reference.source.dtype in HALVES else "float64"
    owners, names = {op.module for op in found.fix.ops}, reference.source.modules()
    fix = verify(Plan(FixRule.of_module(name, wide) for name in owners), False, reference, runner)
    while not fix.verified and owners != names:
        inside = tuple(f"{name.rpartition('.')[0]}.".removeprefix(".") for name in owners)
        owners = {name for name in names if f"{name}.".startswith(inside)}
        fix = verify(Plan(FixRule.of_module(name, wide) for name in owners), False, reference, runner)
    found = replace(found, fix=replace(fix, minimal=len(owners) == 1))
    return with_deployable_fix(found, reference, runner, verify)


def _failed(judged: RunnerResult) -> list[str]:
    return [one.name for one in judged.result.outputs if one.verdict == FAIL and is_gradient(one.name)]


def _behind(program: Program, judged: RunnerResult) -> set[fx.Node]:
    """Every node that goes into a gradient that fails."""
    ends = [program.outputs[program.output_names.index(name)] for name in _failed(judged)]
    return {*ends, *reached(ends)}


def _shape(judged: RunnerResult, reference: Reference) -> str:
    """What the first wrong gradient is, where that is quickly said."""
    for name in _failed(judged)[:1]:
        ours, truth = judged.checked.outputs().get(name), reference.truth.outputs[name].value
        if isinstance(ours, Tensor) and ours.isfinite().all() and (said := relation(ours, truth, _CLOSE)):
            return f"; the {name} {said[1]}"
    return ""


def _of_the_compile(
    blank: Diagnosis, judged: RunnerResult, trials: CompileKnobs, verify: Verifier
) -> Diagnosis:
    """A compile is bisected by source lines. Name the op of each line's backward that is to blame."""
    reference = judged.call.reference
    assert isinstance(reference, Reference)
    program = reference.prepared_for(judged.runner).rewritten.program
    shape, reaching = _shape(judged, reference), _behind(program, judged)
    ops = [node for node in program.ops() if info(node).backward and node in reaching]
    first = trials.calls.first.prepared_for(judged.runner).rewritten.program
    among = [node for node in first.ops() if node.meta["nn_module_stack"] and not info(node).backward]
    has_nans = any(
        output.measurement and output.measurement.nonfinite_mismatches for output in judged.result.outputs
    )
    ties = {_place(node): node for node in ops if has_nans and _finds_its_result(node)}
    if ties and trials([exclusions_for(ties.values())]).passed:
        among = [node for node in among if _place(node) in ties]
    found, culprits = diagnose_compile(blank, judged, trials, verify, among), []
    for other in found.culprits:
        place = other.module, other.file, other.line
        own = [node for node in ops if _place(node) == place]
        if node := ties.get(place):
            text = (
                f"it looks for the saved result among its inputs, which {found.stage} may compute again "
                f"without their rounding; {other.evidence}"
            )
            other = replace(other, cause=RECOMPUTED, evidence=text)
        if node := node or next(filter(computes, own), next(iter(own), None)):
            other = replace(other, op=op_of(node), node=node.name, backward=info(node).backward)
        culprits.append(replace(other, evidence=other.evidence + shape))
    return replace(found, culprits=tuple(culprits))


def _place(node: fx.Node) -> tuple[str, str | None, int | None]:
    return info(node).module, info(node).file, info(node).line


def _finds_its_result(node: fx.Node) -> bool:
    """The backward of a maximum, a minimum or a median compares its input with its result."""
    operands = node.all_input_nodes
    return (
        family(op_of(node)) == "eq" and len(operands) == 2 and bool({*float_dtypes(operands[0])} & {*HALVES})
    )
