"""Torch's compilers: symbolic sizes, and AOTInductor's packages."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx


@contextlib.contextmanager
def open_sizes() -> Iterator[None]:
    """Keep Dynamo from making a case of its own of size 1, and from giving up after a few recompiles."""
    import torch._dynamo
    from torch.fx.experimental import _config

    with (
        _config.patch(backed_size_oblivious=True, use_duck_shape=False),  # type: ignore[attr-defined]
        torch._dynamo.config.patch(
            recompile_limit=sys.maxsize,
            accumulated_recompile_limit=sys.maxsize,
            capture_scalar_outputs=True,
            capture_dynamic_output_shape_ops=True,
        ),
    ):
        yield


def mark_varying(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    import torch._dynamo

    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


def annotate_symbolic_values(
    module: fx.GraphModule, inputs: Sequence[Tensor], varying: Sequence[Sequence[int]]
) -> None:
    """Give each node a fake `meta["val"]` whose varying sizes are symbols."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
    from torch.fx.passes.fake_tensor_prop import FakeTensorProp

    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())

    def fake(tensor: Tensor, dims: Sequence[int]) -> Tensor:
        sizes = [DimDynamic.DYNAMIC if dim in dims else DimDynamic.STATIC for dim in range(tensor.dim())]
        return mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(dynamic_sizes=sizes))

    with contextlib.suppress(Exception):  # A graph that branches on data keeps the values found so far.
        FakeTensorProp(module, mode).propagate_dont_convert_inputs(*map(fake, inputs, varying))


def build_inductor_package(exported: torch.export.ExportedProgram, path: Path) -> None:
    import torch._inductor

    torch._inductor.aoti_compile_and_package(exported, package_path=str(path))


def load_inductor_package(path: Path) -> Callable[[list[Tensor]], list[Tensor]]:
    """The package's native code alone. `aoti_load_package` also probes the compiler, and may unpickle."""
    loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)
    return loader.run


def largest_size(size: Any) -> int | None:
    """A size, the upper bound of a symbolic one, or else the size that it was captured with."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(bound) if bound < 2**31 else size.node.hint
