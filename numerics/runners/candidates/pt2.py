"""`F.pt2`: an exported program, or an AOTInductor package."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from numerics._support.errors import NumericsError, summarize
from numerics._support.formats.floats import FLOATS, name_of
from numerics._support.tensors import tensors_in
from numerics._support.torch_internals import tree_flatten, tree_unflatten
from numerics._support.torch_internals.inductor_kernels import AotiPackage
from numerics.model.exported_files import read_exported
from numerics.policy.catalog.backends import Facts
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.candidates.base import Candidate
from numerics.runners.candidates.feed import Feed, Port

_LIBRARY = re.compile(r"data/aotinductor/([^/]+)/[^/]+\.(?:so|pyd|dll)$")
_CHECKED_DTYPE = re.compile(rb"_expected_dtype = aoti_torch_dtype_(\w+)\(\);[^\]]*input_handles\[(\d+)\]")


class Pt2File(Candidate):
    """A candidate that is a `.pt2` file."""

    facts = Facts(exposes=False)

    def __init__(self, spec: str) -> None:
        self.name, self._path = spec, Path(spec).absolute()

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        try:
            with zipfile.ZipFile(self._path) as archive:
                models = sorted({match[1] for match in map(_LIBRARY.search, archive.namelist()) if match})
                if len(models) > 1 and "model" not in models:
                    raise NumericsError(
                        f"{self.name} holds several models: {', '.join(models)}. Load one in a function "
                        "build(model, args), and name that as file.py:build."
                    )
                model = "model" if len(models) != 1 else models[0]
                dtypes = _input_dtypes(archive, model)
        except (OSError, zipfile.BadZipFile) as error:
            raise NumericsError(
                f"{self.name} is not a whole exported program or package ({summarize(error, 160)}). "
                "Save it again."
            ) from error
        return self._compiled(request, model, dtypes) if models else self._exported(request)

    def _exported(self, request: BuildRequest) -> Callable[..., Any]:
        program = read_exported(self._path, as_saved=True)
        values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
        taken = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
        ports = {
            item.name: Port([n if isinstance(n, int) else -1 for n in value.shape], value.dtype, value.device)
            for item in taken
            if isinstance(value := values.get(item.name), Tensor)
        }
        feed, module = Feed(request, ports, self.name), program.module()

        def run(*args: Any, **kwargs: Any) -> Any:
            names = request.target.parameter_names()
            given = {**dict(zip(names, args, strict=False)), **kwargs, **feed(args, kwargs)}
            leaves = [given.get(value.name, getattr(value, "value", None)) for value in taken]
            positional, keywords = tree_unflatten(leaves, program.call_spec.in_spec)
            return module(*positional, **keywords)

        run.ran_dtype = _only_float(program)  # type: ignore[attr-defined]
        return run

    def _compiled(self, request: BuildRequest, model: str, dtypes: list[torch.dtype]) -> Callable[..., Any]:
        package, sample = AotiPackage(self._path, model), request.target.sample
        constants = {key for key, value in sample.kwargs.items() if not _holds_tensors(value)}
        keywords = [
            key if isinstance(value, int) else f"{key}[{index}]"
            for key, value in package.arguments()[1].items()
            if key not in constants
            for index in range(len(tree_flatten(value)[0]))
        ]
        count = len(dtypes) or len(sample.tensors)
        names = [*(f"argument {index}" for index in range(count - len(keywords))), *keywords]
        ports = {
            name: Port(None, dtypes[index] if dtypes else None, package.device)
            for index, name in enumerate(names[:count])
        }
        feed = Feed(request, ports, self.name)
        declared = getattr(torch, request.dtype) if request.dtype in FLOATS and not dtypes else None

        def run(*args: Any, **kwargs: Any) -> Any:
            inputs = feed(args, kwargs).values()
            return package.run(
                [tensor.to(declared) if tensor.is_floating_point() else tensor for tensor in inputs]
            )

        return run


def _only_float(program: ExportedProgram) -> str | None:
    """The dtype of all its floating values, unless it mixes several."""
    values = tensors_in([node.meta.get("val") for node in program.graph.nodes])
    dtypes = {name_of(value.dtype) for value in values if value.is_floating_point()}
    has_regions = any(node.op == "get_attr" for node in program.graph.nodes)  # Such as one under autocast.
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= set(FLOATS) and not has_regions else None


def _holds_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_flatten(value)[0])


def _input_dtypes(archive: zipfile.ZipFile, model: str) -> list[torch.dtype]:
    """The dtypes in the package's C++ source, where it has that. Its library reads any bytes as those."""
    sources = [
        name for name in archive.namelist() if f"/aotinductor/{model}/" in name and name.endswith(".cpp")
    ]
    found = {int(at): name for source in sources for name, at in _CHECKED_DTYPE.findall(archive.read(source))}
    return [getattr(torch, found[place].decode()) for place in sorted(found)]
