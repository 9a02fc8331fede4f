"""From a model and its inputs to a `Program`, through torch.export."""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from numerics._errors import TargetError, summarize
from numerics._formats import FLOATS, format_of, name_of
from numerics._tensors import named_leaves
from numerics._torch import tree_flatten, tree_unflatten
from numerics._torch.frames import frames_below
from numerics.program.copying import Copier
from numerics.program.flattening import flatten
from numerics.program.graph import Program, dynamic_shapes
from numerics.program.retyping import retyped
from numerics.program.state import seeded

Preparation = Callable[[dict[str, nn.Module], Copier], None]
"""Changes the copied modules, given by name, before they are captured."""


class CaptureError(Exception):
    """The model runs, but torch.export cannot capture it."""


@dataclass(frozen=True)
class Call:
    """A model with the arguments to call it on."""

    model: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    origin: tuple[str, int] | None = None
    """The file and line of the factory that made it."""
    varying: tuple[tuple[int, ...], ...] = ()
    """For each tensor among the arguments, the dimensions that a capture leaves open."""

    @classmethod
    def checked(cls, model: Any, args: Any = (), kwargs: Any = None) -> "Call":
        if isinstance(model, type) or not (callable(model) or isinstance(model, ExportedProgram)):
            raise TargetError(f"the model must be an nn.Module instance or a function, not {model!r:.80}.")
        if isinstance(model, nn.Module) and any(
            map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))
        ):
            raise TargetError(
                "the model has lazy modules with no weights yet. Call it once on its inputs first."
            )
        if isinstance(args, Mapping) and kwargs is None:
            args, kwargs = (), args
        args = (args,) if isinstance(args, Tensor) else args
        if not isinstance(args, tuple | list):
            raise TargetError(f"the arguments must be a tuple, such as (x,), not a {type(args).__name__}.")
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise TargetError(f"the keyword arguments must be a dict, not a {type(kwargs).__name__}.")
        if isinstance(model, ExportedProgram) and not (args or kwargs) and model.example_inputs:
            args, kwargs = model.example_inputs
        held = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
        if any(isinstance(each, Tensor) and each.is_meta for each in tree_flatten((held, args, kwargs))[0]):
            raise TargetError("a weight or an input is on the meta device, with no values. Load real ones.")
        return cls(getattr(model, "_orig_mod", model), tuple(args), dict(kwargs or {}))

    def runnable(self) -> "Call":
        return replace(self, model=self.model.module()) if isinstance(self.model, ExportedProgram) else self

    def captured(self, dtype: str | None, prepare: Preparation | None) -> Program:
        exported = isinstance(self.model, ExportedProgram)
        return _adopt(self, dtype) if exported else _export(self, dtype, prepare)

    def parameter_names(self) -> list[str]:
        """The names of the model's positional parameters, where it shows them."""
        model = self.runnable().model
        try:
            parameters = inspect.signature(
                model.forward if isinstance(model, nn.Module) else model
            ).parameters
        except (TypeError, ValueError):
            return []
        return [p.name for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    def dtype(self) -> str:
        """The floating dtype that holds most of the parameters, or else of the inputs or buffers."""
        model, inputs = self.model, [leaf for _, leaf in named_leaves((self.args, self.kwargs))]
        if isinstance(model, nn.Module | ExportedProgram):
            groups = [list(model.parameters()), inputs, list(model.buffers())]
        else:
            copier = Copier(None)
            copier.model(model)
            groups = [list(copier.originals.values()), inputs]
        for group in groups:
            sizes: Counter[str] = Counter()
            for tensor in group:
                if isinstance(tensor, Tensor) and (form := format_of(tensor.dtype)) and form.name in FLOATS:
                    sizes[form.name] += tensor.numel() + 1
            if sizes:
                return sizes.most_common(1)[0][0]
        return name_of(torch.get_default_dtype())

    def in_training(self) -> bool:
        return isinstance(self.model, nn.Module) and any(each.training for each in self.model.modules())


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any], referred: list[nn.Module]) -> None:
        super().__init__()
        self.function, self.referred = function, nn.ModuleList(referred)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Flat(nn.Module):
    """A private copy of a call, which takes flat tensors and returns flat tensors."""

    def __init__(self, call: Call, dtype: torch.dtype | None, prepare: Preparation | None = None) -> None:
        super().__init__()
        copier = Copier(dtype)
        model = copier.model(call.model)
        self.model = (
            model if isinstance(model, nn.Module) else _Function(model, list(copier.modules.values()))
        )
        modules = dict(self.model.named_modules())
        if not isinstance(model, nn.Module):  # A function's modules go by the names that it has for them.
            referred = (root.named_modules(prefix=name) for name, root in copier.modules.items())
            modules = {"": self.model, **dict(itertools.chain(*referred))}
        theirs = {id(module): name for name, module in modules.items()}
        if prepare:
            prepare(modules, copier)
        paths = self.named_modules(remove_duplicate=False)
        self.module_names = {path: theirs[id(each)] for path, each in paths if id(each) in theirs}

        leaves, self._layout = tree_flatten((call.args, dict(call.kwargs)))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.input_names = list(_input_names(call))
        # Held in closures, since torch.export takes a module's attributes for its state and resets them.
        returned: list[str] = []
        self.output_names = lambda: returned
        inputs = tuple(copier.tensor(leaf).detach() for leaf in tensors)
        others = [Tensor if isinstance(leaf, Tensor) else copier.value(leaf) for leaf in leaves]
        self.inputs, self._others = (lambda: inputs), (lambda: others)

    def call(self, *tensors: Tensor) -> Any:
        """The model's own output."""
        feed = iter(tensors)
        args, kwargs = tree_unflatten(
            [next(feed) if each is Tensor else each for each in self._others()], self._layout
        )
        return self.model(*args, **kwargs)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        leaves = named_leaves(self.call(*tensors), "output")
        outputs = {name: tensor for name, leaf in leaves if (tensor := _as_tensor(leaf)) is not None}
        self.output_names()[:] = outputs
        return tuple(outputs.values())


def _input_names(call: Call) -> Iterator[str]:
    """A name for each tensor: that of its argument, with a number where the argument holds several."""
    positional = [*call.parameter_names(), *[None] * len(call.args)]
    named = [(positional[index] or f"args{index}", value) for index, value in enumerate(call.args)]
    for name, value in (*named, *call.kwargs.items()):
        count = sum(isinstance(leaf, Tensor) for leaf in tree_flatten(value)[0])
        yield from [name] if isinstance(value, Tensor) else (f"{name}[{index}]" for index in range(count))


def _as_tensor(leaf: Any) -> Tensor | None:
    """A tensor, or a number that was read from one. Other leaves are constants of the graph."""
    kinds = {torch.SymInt: torch.int64, torch.SymFloat: torch.get_default_dtype(), torch.SymBool: torch.bool}
    if type(leaf) in kinds:
        return torch.scalar_tensor(leaf, dtype=kinds[type(leaf)])
    return leaf if isinstance(leaf, Tensor) else None


def run_eagerly(call: Call) -> dict[str, Tensor]:
    """What a copy of the model itself returns, by output name."""
    flat = Flat(call.runnable(), None)
    try:
        outputs = flat(*flat.inputs())
    except Exception as error:
        shapes = [
            f"{n} {name_of(t.dtype)}{list(t.shape)}"
            for n, t in zip(flat.input_names, flat.inputs(), strict=True)
        ]
        raise TargetError(
            f"the model raised in eager PyTorch on its inputs ({', '.join(shapes) or 'none'}): "
            f"{summarize(error)}. Check their names, shapes and dtypes."
        ) from error
    return dict(zip(flat.output_names(), outputs, strict=True))


def capture(
    call: Call, dtype: str | None = None, prepare: Preparation | None = None, seed: int = 0
) -> Program:
    """Export a copy of the model, cast to `dtype` first. `prepare` may change the copy."""
    try:
        with seeded(seed):
            program = call.captured(dtype, prepare)
    except Exception as error:
        raise CaptureError(f"torch.export failed: {summarize(error)}") from error
    if not program.outputs:
        raise TargetError("the model returns no tensor, so there is nothing to check. Return its results.")
    return program


def _export(call: Call, dtype: str | None, prepare: Preparation | None) -> Program:
    flat = Flat(call, getattr(torch, dtype) if dtype else None, prepare)
    open_sizes = (dynamic_shapes(call.varying),) if any(call.varying) else None
    with frames_below(Flat.forward.__code__):
        exported = torch.export.export(flat, flat.inputs(), dynamic_shapes=open_sizes, strict=False)
    program = flatten(exported, flat.inputs(), flat.input_names, flat.output_names(), flat.module_names)
    return replace(program, dtype=dtype or call.dtype())


def _adopt(call: Call, dtype: str | None) -> Program:
    exported: ExportedProgram = call.model
    keywords = exported.call_spec.in_spec.child(1).context
    leaves = tree_flatten((call.args, {key: call.kwargs[key] for key in keywords}))[0]
    inputs = tuple(Copier(None).tensor(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    layout = exported.call_spec.out_spec
    outputs = [name for name, _ in named_leaves(tree_unflatten([0] * layout.num_leaves, layout), "output")]
    program = flatten(exported, inputs, None, outputs, None)
    program = replace(program, dtype=call.dtype())
    return retyped(program, dtype) if dtype else program
