"""Inductor's generated kernels: noticing that they ran, and calling a package of them."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_unflatten, treespec_loads


def _compiles() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return sum(utils.counters.get("inductor", {}).values()) if utils else 0


@contextlib.contextmanager
def noticing_inductor(notice: Callable[[], None]) -> Iterator[None]:
    """Inductor is slow to import, so it is watched only once loaded. Until then, its counts tell."""
    graph: Any = getattr(sys.modules.get("torch._inductor.output_code"), "CompiledFxGraph", None)
    before, run = _compiles(), graph and graph.__call__

    def noticed(*args: Any, **kwargs: Any) -> Any:
        notice()
        return run(*args, **kwargs)

    if graph:
        graph.__call__ = noticed
    try:
        yield
    finally:
        if graph:
            graph.__call__ = run
        elif _compiles() != before:
            notice()


class AotiPackage:
    """A package's model, which takes flat tensors and gives its own outputs."""

    def __init__(self, path: Path, model: str) -> None:
        from torch._inductor.package import load_package

        self._loader = load_package(str(path), model).loader
        self._takes, self._gives = map(treespec_loads, self._loader.get_call_spec())
        self.device: str = self._loader.get_metadata().get("AOTI_DEVICE_KEY", "cpu")

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that it was exported with, with a number in place of each tensor or constant."""
        return tree_unflatten(range(self._takes.num_leaves), self._takes)

    def run(self, inputs: list[Tensor]) -> Any:
        return tree_unflatten(self._loader.boxed_run(inputs), self._gives)
