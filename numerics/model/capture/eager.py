"""Running the user's own model once, and leaving it as it was."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from numerics._support.errors import TargetError, summarize
from numerics._support.formats.floats import name_of
from numerics._support.formats.precision import AS_IS, Precision
from numerics._support.tensors import tensors_in
from numerics._support.time_limits import stage
from numerics._support.torch_internals import Args, DispatchMode, Kwargs, written_arguments
from numerics.model.capture.autocast import Autocasting
from numerics.model.capture.capture import CaptureError
from numerics.model.capture.copier import Copier
from numerics.model.capture.devices import OnCpu
from numerics.model.capture.drawing import SharedDraws
from numerics.model.capture.effects import Effects, observe_call
from numerics.model.capture.flat import copied_sample, copy_model, input_names
from numerics.model.program.state import seeded
from numerics.model.target import Target


@dataclass(frozen=True)
class EagerRun:
    """One call of the model in eager PyTorch."""

    effects: Effects
    model: Any
    """The copy that ran, in the state in which the call left it."""
    only_reads: bool
    """Whether it was seen to leave its parameters alone, so that captures can share them."""
    has_compiled_parts: bool
    """Whether the user has compiled any of it. Those parts ran plain."""
    met_cuda: bool = False
    """Whether its code asked for CUDA, and got the CPU."""

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {name: output for name, output in self.effects.outputs.items() if isinstance(output, Tensor)}


class _ReadOnly(DispatchMode):
    """Stops a run before it writes to shared memory, or detaches it as `.data` and `.numpy()` do."""

    def __init__(self, shared: set[int]) -> None:
        super().__init__()
        self._shared, self.stopped = shared, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        at_risk = args if op is torch.ops.aten.detach.default else written_arguments(op, args, kwargs)
        if any(tensor.untyped_storage().data_ptr() in self._shared for tensor in tensors_in(at_risk)):
            self.stopped = True
            raise RuntimeError("the model writes to a parameter")
        return op(*args, **kwargs)


@stage("running the model", CaptureError)
def run_eagerly(target: Target, seed: int, precision: Precision = AS_IS, draws: bool = False) -> EagerRun:
    """Run a copy of the model. Its parameters are copied only if it cannot run on the user's own.

    Its random numbers are the shared ones. `draws` says that it is known to draw some.
    """
    target, stored = target.runnable(), precision.dtype or target.dtype()

    def run(share: bool, draws: bool = draws) -> EagerRun:
        copier = Copier(precision, share=([nn.Parameter] if share else []))
        (model, modules), guard, on_cpu = copy_model(target, copier), _ReadOnly(copier.shared), OnCpu()
        guarding = guard if copier.shared else contextlib.nullcontext()
        # A dispatch mode changes how some ops run, so the first is added only if the model is seen to draw.
        sharing, drew = SharedDraws(seed) if draws or copier.shared else None, []

        def guarded(*args: Any, **kwargs: Any) -> Any:
            with seeded(seed):
                before = torch.get_rng_state()
                with _without_fast_path(), on_cpu, guarding, sharing or contextlib.nullcontext():
                    result = model(*args, **kwargs)
                drew.append(not before.equal(torch.get_rng_state()))
            return result

        with Autocasting(precision, stored).running():
            effects = observe_call(
                replace(target, sample=copied_sample(target, copier)), guarded, modules, model
            )
        if guard.stopped:
            raise RuntimeError("the model went on after it was stopped")
        if any(drew) and not sharing:
            with contextlib.suppress(Exception):
                return run(share, draws=True)
        return EagerRun(effects, model, share, copier.met_compiled, on_cpu.met_cuda)

    with contextlib.suppress(Exception):
        return run(share=True)
    try:
        return run(share=False)
    except Exception as error:
        inputs = zip(input_names(target), target.sample.tensors, strict=True)
        shapes = [f"{name} {name_of(tensor.dtype)}{list(tensor.shape)}" for name, tensor in inputs]
        raise TargetError(
            f"the model raised in eager PyTorch on its inputs ({', '.join(shapes) or 'none'}): "
            f"{summarize(error)}. Check their names, shapes and dtypes."
        ) from error


@contextlib.contextmanager
def _without_fast_path() -> Iterator[None]:
    """Run `nn.Transformer` as exporters and compilers do. Its fast path puts zeros at padded positions."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
