"""Loading an AOTInductor package."""

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_unflatten, treespec_loads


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
