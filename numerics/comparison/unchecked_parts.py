"""The parts of a model that its truth cannot judge on a runner, however right the numbers are."""

from collections.abc import Iterator

from numerics.comparison.alignment import read_numbers
from numerics.comparison.reference import Reference
from numerics.model.source import Source
from numerics.reference.derivatives import custom_backwards, wrong_derivative
from numerics.reference.judge.claims import AUTOCAST_CLAIM, output_claim
from numerics.reference.judge.records import Unchecked
from numerics.runners.runner import Runner


def unchecked_parts(reference: Reference, runner: Runner) -> Iterator[Unchecked]:
    source = reference.source
    yield from _cuda_regions(source, runner.backend.name)
    if runner.candidate and (model := reference.model).source.rejection:
        numbers = read_numbers(model, model.truth.outputs)
        yield from (
            Unchecked(output_claim(name), f"{name} is a number that it does not give") for name in numbers
        )
    if not runner.candidate_name and source.narrowed is source.original:
        reason = "{} cannot run in float64, so it would be held against itself"
        custom = (op for op in reference.truth.unlifted if op.partition(".")[0] != "aten")
        yield from (Unchecked(f"op:{op}", reason.format(op)) for op in custom)
    if (names := custom_backwards(source.original)) and (problem := _wrong_derivative(reference)):
        reason = f"the model's own {', '.join(names)} is not the derivative of its forward: {problem}"
        yield from (Unchecked(f"backward:{name}", reason) for name in names)


def _cuda_regions(source: Source, backend: str) -> Iterator[Unchecked]:
    own = [region for region in source.regions if region.asked.device == "cuda"]
    if unknown := next((region for region in own if region.asked.enabled is None), None):
        yield Unchecked(
            AUTOCAST_CLAIM,
            f'torch switched off a torch.autocast("cuda") that was made before the check ({unknown}), '
            "since there is no GPU. If it is meant to be on, write it as a `with` statement inside forward",
        )
    lowering = next((region for region in own if region.dtype_on("cuda")), None)
    if lowering and source.precision_on(backend).device == "cpu":
        yield Unchecked(
            AUTOCAST_CLAIM,
            f'torch.autocast("cuda") does nothing on the CPU, so the region in {lowering} was not '
            "checked there. Use --backend sim:pytorch-cuda, or cuda",
        )


def _wrong_derivative(reference: Reference) -> str | None:
    source = reference.source
    assert source.target.gradients is not None
    return wrong_derivative(source.original, reference.sample, reference.truth, source.target.gradients)
