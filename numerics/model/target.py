"""A model with the arguments to call it on, as the user gave them."""

import inspect
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from numerics._support.errors import TargetError
from numerics._support.formats.floats import FLOATS, format_of, name_of
from numerics._support.tensors import named_leaves
from numerics._support.torch_internals import tree_flatten
from numerics._support.torch_internals.dynamo import Wrapping, wrapping_of
from numerics.model.capture.autocast import has_regions, without_dtype_checks
from numerics.model.capture.copier import Copier
from numerics.model.capture.devices import CPU, exported_for
from numerics.model.capture.gradients import Gradients
from numerics.model.program.sample import Sample
from numerics.model.saved_graph import SavedGraph

Carried = tuple[tuple[Tensor, Tensor], ...]


@dataclass(frozen=True)
class Target:
    """The model as it should be, with one sample and how it is called."""

    model: Any
    sample: Sample
    origin: tuple[str, int] | None = None
    """The file and line of the factory that made it."""
    is_made_up: bool = field(default=False, kw_only=True)
    """Whether we made up the inputs."""
    varying: tuple[tuple[int, ...], ...] = ()
    """For each tensor among the arguments, the dimensions that a capture leaves open."""
    wrapping: Wrapping | None = None
    """How the user compiled the model as a whole, if they did."""
    carried: Carried = ()
    """What earlier calls have left in the model, each with what they would have left after the cast."""
    keeps_memory: bool = False
    """Whether a capture spells out how the inputs lie in memory: their gaps, and where they overlap."""
    others: tuple[Sample, ...] = ()
    """Further inputs of the same shapes, on which a fix is checked where the user has no samples."""
    autocast: str | None = None
    """The dtype of the autocast that it is made under."""
    defaults_to_cuda: bool = False
    """Whether CUDA is the caller's default device, which the model's code may rely on."""
    gradients: Gradients | None = None
    """Set if its backward is run too."""
    caveats: tuple[str, ...] = ()
    """What a verdict on it must warn of, about how it was loaded."""
    uncast_inputs: frozenset[str] = frozenset()
    """The inputs that a cast to 16 bits leaves as they are, such as a timestep."""

    @classmethod
    def checked(cls, model: Any, args: Any = (), kwargs: Any = None) -> "Target":
        if isinstance(model, SavedGraph):
            return cls(model, _graph_sample(model, args, kwargs))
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
        if any(
            isinstance(value, Tensor) and value.is_meta for value in tree_flatten((held, args, kwargs))[0]
        ):
            raise TargetError("a weight or an input is on the meta device, with no values. Load real ones.")
        sample = Sample(tuple(args), dict(kwargs or {}))
        return cls(
            getattr(model, "_orig_mod", model),
            sample,
            wrapping=wrapping_of(model) if isinstance(model, nn.Module) else None,
            defaults_to_cuda=torch.get_default_device().type == "cuda",
        )

    def completed(self, seed: int) -> "Target":
        """With made-up inputs, if it is that of a file for which none were given."""
        if isinstance(self.model, SavedGraph) and self.model.input_names and not self.sample.args:
            return replace(self, sample=self.model.made_up(seed), is_made_up=True)
        return self

    def runnable(self, device: torch.device = CPU) -> "Target":
        if not isinstance(model := self.model, ExportedProgram):
            return self
        model = (
            without_dtype_checks(model) if self.autocast or self.gradients or has_regions(model) else model
        )
        return replace(self, model=exported_for(model, device).module())

    def parameter_names(self) -> list[str]:
        """The names of the model's positional parameters, where it shows them."""
        if isinstance(model := self.runnable().model, SavedGraph):
            return model.input_names
        try:
            parameters = inspect.signature(
                model.forward if isinstance(model, nn.Module) else model
            ).parameters
        except (TypeError, ValueError):
            return []
        return [p.name for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    def dtype(self) -> str:
        """The floating dtype that holds most of the parameters, or else of the inputs or buffers."""
        if isinstance(self.model, SavedGraph):
            return self.model.dtype
        parameters, buffers = self._weights()
        for group in (parameters, self._inputs(), buffers):
            sizes: Counter[str] = Counter()
            for tensor in group:
                if (form := format_of(tensor.dtype)) and form.name in FLOATS:
                    sizes[form.name] += tensor.numel() + 1
            if sizes:
                return sizes.most_common(1)[0][0]
        return name_of(torch.get_default_dtype())

    def _weights(self) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters and the buffers. A function's are all taken as the first."""
        if isinstance(self.model, nn.Module | ExportedProgram):
            return list(self.model.parameters()), list(self.model.buffers())
        copier = Copier(share=(nn.Parameter, Tensor), device=None)
        copier.model(self.model)
        return list(copier.originals.values()), []

    def _inputs(self) -> list[Tensor]:
        leaves = named_leaves((self.sample.args, self.sample.kwargs))
        return [leaf for _, leaf in leaves if isinstance(leaf, Tensor)]

    def has_cuda_weights(self) -> bool:
        return torch.cuda.is_initialized() and any(
            tensor.is_cuda for own in self._weights() for tensor in own
        )

    def has_cuda_inputs(self) -> bool:
        return any(tensor.is_cuda for tensor in self._inputs())

    def ordered(self) -> "Target":
        """The call with its keywords in the order in which an exported program takes them."""
        if not isinstance(self.model, ExportedProgram):
            return self
        keywords = [key for key in self.model.call_spec.in_spec.child(1).context if key in self.sample.kwargs]
        return replace(
            self, sample=Sample(self.sample.args, {key: self.sample.kwargs[key] for key in keywords})
        )

    def in_training(self) -> bool:
        """A new wrapper around modules in eval mode is not, unless it adds a layer that heeds the mode."""
        modules = list(self.model.modules()) if isinstance(self.model, nn.Module) else []
        training = [module for module in modules if module.training]
        return 0 < len(training) == len(modules) or any(map(_follows_the_mode, training))


def _follows_the_mode(module: nn.Module) -> bool:
    drops = "Drop" in type(module).__name__ or (
        isinstance(rate := getattr(module, "dropout", 0), float) and rate > 0
    )
    return drops or bool(getattr(module, "track_running_stats", False))


def _graph_sample(model: SavedGraph, args: Any, kwargs: Any) -> Sample:
    if not isinstance(args, Mapping):
        args = dict(enumerate(args if isinstance(args, tuple | list) else [args]))
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TargetError(f"the keyword arguments must be a dict, not a {type(kwargs).__name__}.")
    given = {**args, **(kwargs or {})}
    return model.sample_of(given, "the call") if given else Sample(())


def case_name(model: Any) -> str:
    if isinstance(model, SavedGraph | str | os.PathLike):
        return model.name if isinstance(model, SavedGraph) else os.fspath(model)
    model = getattr(model, "_orig_mod", model)
    return str(getattr(model, "__name__", type(model).__name__))
