"""Private copies of a model and its inputs, cast where asked. The user's own are never touched."""

import copy
import functools
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from numerics._support.formats.floats import HALVES
from numerics._support.formats.precision import AS_IS, Precision
from numerics._support.overlaps import with_sharing
from numerics._support.tensors import copy_of, named_leaves
from numerics._support.torch_internals import tree_flatten, tree_unflatten
from numerics._support.torch_internals.deferred import DeferredCast
from numerics._support.torch_internals.dynamo import carry_compiles, unwrapped, wrapping_of
from numerics.model.program.sample import Sample

_MANY_BYTES = 3 << 27
"""A cast of a model that would take more than this is deferred."""
_LARGE_WEIGHT = 1 << 16
"""A weight of fewer elements is not worth deferring, or cutting out of a file that it lies in."""


class Copier:
    """Copies modules, tensors, and the functions that refer to them."""

    def __init__(
        self,
        precision: Precision = AS_IS,
        share: Collection[type[Tensor]] = (),
        compiled: bool = False,
        deferral: Literal["lazy", "blank"] | None = None,
        device: torch.device | str | None = "cpu",
    ) -> None:
        """Parameters, or buffers too, keep the user's memory if `share` has their type and no cast is due.

        Whatever the user has compiled is compiled again with `compiled`, and is otherwise plain.
        With a `deferral`, the casts of a large model take no memory. A lazy one is made when an op reads
        it. A blank one is a plain tensor with no values, which is what an export can take.
        With no `device`, each copy is where its original is.
        """
        self._deferral, self._defers = deferral, False
        self.deferred: dict[int, tuple[Tensor, DeferredCast]] = {}
        """Each blank by its address, with the cast that it stands for."""
        self._precision, self._share, self._compiled = precision, share, compiled
        self._device = device
        self.met_compiled = False
        self.shared: set[int] = set()
        """The addresses of that memory."""
        self.modules: dict[str, nn.Module] = {}
        """The copied modules that a function refers to, by the name it has for them."""
        self.originals: dict[int, Tensor] = {}
        """The user's tensor behind each copy, by the copy's id."""
        self._memo: dict[int, Any] = {}

    def tensor(self, tensor: Tensor, cast: bool = True) -> Tensor:
        dtype = getattr(torch, self._precision.stored(tensor.dtype)) if cast else None
        return _as_kind_of(tensor, copy_of(tensor, dtype, self._device or tensor.device))

    def cast_as(self, tensor: Tensor, cast: Tensor) -> None:
        """Have a cast of the model hold a copy of `cast` in the place of `tensor`."""
        if self._precision != AS_IS:
            self._memo[id(tensor)] = own = self.tensor(cast, cast=False)
            self.originals[id(own)] = tensor

    def expect(self, weights: Iterable[Tensor]) -> None:
        """Hear of all of a model's weights, which decide whether its casts are deferred."""
        sizes = (
            part.numel() * getattr(torch, self._precision.stored(part.dtype)).itemsize for part in weights
        )
        self._defers |= self._deferral is not None and sum(sizes) > _MANY_BYTES

    def weight(self, tensor: Tensor, precision: Precision) -> Tensor:
        """A parameter or a buffer at `precision`, in as little new memory as is allowed."""
        dtype = getattr(torch, precision.stored(tensor.dtype))
        device = torch.device(self._device or tensor.device)
        same = _standing_alone(tensor) if type(tensor) in self._share and tensor.device == device else None
        if same is None or not (dtype == tensor.dtype or (self._defers and tensor.numel() >= _LARGE_WEIGHT)):
            return _as_kind_of(tensor, copy_of(tensor, dtype, device))
        self.shared.add(tensor.data_ptr())
        if dtype == tensor.dtype:
            return _as_kind_of(tensor, same)
        cast = DeferredCast(_as_kind_of(tensor, same), dtype)
        if self._deferral == "lazy":
            return cast
        blank = torch.empty_like(same, dtype=dtype)  # Its pages are never touched, and so take no memory.
        self.deferred[blank.data_ptr()] = blank, cast
        return _as_kind_of(tensor, blank)

    def value(self, value: Any) -> Any:
        """A deep copy of an input that is not itself a tensor."""
        memo = {id(leaf): self.tensor(leaf) for _, leaf in named_leaves(value) if isinstance(leaf, Tensor)}
        try:
            return copy.deepcopy(value, memo)
        except Exception:  # Locks and handles hold no numbers, so they can be shared.
            return value

    def inputs(self, sample: Sample, uncast: Collection[int] = ()) -> list[Tensor]:
        """Copies of the sample's tensors. Those at the places `uncast` are not narrowed."""
        kept = uncast if self._precision.dtype in HALVES else ()
        return [self.tensor(part, place not in kept).detach() for place, part in enumerate(sample.tensors)]

    def sample(self, sample: Sample, uncast: Collection[int] = ()) -> Sample:
        leaves, layout = tree_flatten((sample.args, dict(sample.kwargs)))
        tensors = iter(with_sharing(self.inputs(sample, uncast), sample.tensors))
        copies = [next(tensors) if isinstance(leaf, Tensor) else self.value(leaf) for leaf in leaves]
        return Sample(*tree_unflatten(copies, layout))

    def model(self, model: Any, name: str = "model") -> Any:
        if id(model) not in self._memo:
            self._memo[id(model)] = model  # A function that calls itself ends the search here.
            self._memo[id(model)] = self._copy(model, name)
        return self._memo[id(model)]

    def _copy(self, value: Any, name: str) -> Any:
        if isinstance(value, nn.Module):
            del self._memo[id(value)]
            module = self._module(value)
            self.modules.setdefault(name, module)
            return module
        if isinstance(value, Tensor):
            return self.tensor(value)
        if wrap := wrapping_of(value):
            self.met_compiled, inner = True, self.model(unwrapped(value), name)
            return wrap(inner) if self._compiled else inner
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.model(value.__self__, name))
        if isinstance(value, functools.partial):
            keywords = {key: self.model(keyword, key) for key, keyword in value.keywords.items()}
            return functools.partial(self.model(value.func), *self._copy(value.args, name), **keywords)
        if type(value) in (list, tuple) and any(isinstance(item, Tensor | nn.Module) for item in value):
            return type(value)(self.model(item, f"{name}_{index}") for index, item in enumerate(value))
        if type(value) is dict and any(isinstance(item, Tensor | nn.Module) for item in value.values()):
            return {key: self.model(item, f"{name}_{key}") for key, item in value.items()}
        if isinstance(value, types.FunctionType) and not (value.__module__ or "").startswith("torch."):
            return self._function(value)
        return value

    def _module(self, module: nn.Module) -> nn.Module:
        """Like `deepcopy(module).to(dtype)`: tensors held as plain attributes keep their dtype."""
        weights = *module.parameters(), *module.buffers()
        self.expect(weights)
        for tensor in weights:
            if id(tensor) not in self._memo:
                own = self.weight(tensor, self._precision) if self._share else self.tensor(tensor)
                self._memo[id(tensor)], self.originals[id(own)] = own, tensor
        attributes = [value for inner in module.modules() for value in vars(inner).values()]
        for value in attributes:
            if isinstance(value, Tensor) and id(value) not in self._memo:
                self._memo[id(value)] = self.tensor(value, cast=False)
        self._memo |= {id(wrap): wrap for wrap in map(wrapping_of, module.modules()) if wrap}
        memo = dict(self._memo)
        try:
            result = copy.deepcopy(module, memo)
        except Exception:
            memo = {**self._memo, **{id(value): value for value in attributes if not _can_copy(value)}}
            result = copy.deepcopy(module, memo)
        for inner, twin in zip(module.modules(), result.modules(), strict=False):
            self._memo[id(inner)] = memo.setdefault(id(inner), twin)  # A script module copies its own parts.
        for inner in module.modules():
            self.met_compiled |= carry_compiles(inner, memo[id(inner)], self._compiled)
        return result

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        """The function over copies of the modules and tensors in its closure, defaults and globals."""
        code, scope = function.__code__, function.__globals__

        def own(value: Any, name: str) -> Any:
            foreign = isinstance(value, types.FunctionType) and value.__globals__ is not function.__globals__
            return value if foreign and not wrapping_of(value) else self.model(value, name)

        def cell(old: types.CellType, name: str) -> types.CellType:
            try:
                return types.CellType(own(old.cell_contents, name))
            except ValueError:  # Not yet assigned.
                return old

        changed = {name: own(scope[name], name) for name in global_names(code) if name in scope}
        closure = tuple(map(cell, function.__closure__ or (), code.co_freevars))
        defaults = tuple(own(value, "default") for value in function.__defaults__ or ())
        scope = {**scope, **changed}
        if "__name__" not in changed and any(
            item is not function.__globals__[key] for key, item in changed.items()
        ):
            scope.pop("__name__", None)  # Dynamo would read the globals of the module of that name.
        result = types.FunctionType(code, scope, function.__name__, defaults, closure)
        result.__kwdefaults__ = {k: own(v, k) for k, v in (function.__kwdefaults__ or {}).items()}
        result.__dict__.update(function.__dict__)
        return result


def _as_kind_of(original: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, requires_grad=False) if isinstance(original, nn.Parameter) else values


def _standing_alone(tensor: Tensor) -> Tensor | None:
    """The tensor's own memory as one that fills its storage, and so can stand in for a copy of it."""
    if tensor.layout != torch.strided or tensor.is_quantized or 0 in tensor.stride() or not tensor.numel():
        return None
    storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
    if tensor.nbytes == storage.nbytes() and not tensor.is_inference():
        return tensor.detach()
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    if span != tensor.numel() or span < _LARGE_WEIGHT or tensor.is_conj() or tensor.is_neg():
        return None
    own = storage[start : start + tensor.nbytes]
    return tensor.detach().new_empty(0).set_(own, 0, tensor.shape, tensor.stride())


def global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from global_names(constant)


def _can_copy(value: Any) -> bool:
    if isinstance(value, dict) and any(isinstance(item, nn.Module | Tensor) for item in value.values()):
        return True
    try:
        copy.deepcopy(value)
    except Exception:
        return False
    return True
