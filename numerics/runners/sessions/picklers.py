"""Pickling programs and models for a worker that this process started. They never come from a file."""

import contextlib
import marshal
import pickle
import sys
import types
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import cloudpickle
from torch import fx

from numerics._support.torch_internals import HigherOrderOperator, OpOverload, defining_function, find_op
from numerics._support.user_code import load_module
from numerics.model.program.nodes import info, op_of
from numerics.model.program.program import Program
from numerics.runners.sessions.mapped import Mapper


@dataclass(frozen=True)
class _Reference:
    name: str


@dataclass(frozen=True)
class _Op:
    name: str
    homes: tuple[str, ...] = ()
    """The files and modules that may register a custom op."""

    def find(self) -> Any:
        for home in (None, *self.homes):
            with contextlib.suppress(Exception):
                if home:
                    load_module(home)
                return find_op(self.name)
        raise LookupError(
            f"the op {self.name} is not registered in the worker; define it in an importable module"
        )


def _op(node: fx.Node) -> _Op:
    target = node.target
    if not isinstance(target, OpOverload) or target.namespace == "aten":
        return _Op(op_of(node))
    function = defining_function(target)
    files = [function and function.__code__.co_filename, info(node).file]
    script = getattr(sys.modules["__main__"], "__file__", None)  # Importing that would run it again.
    return _Op(op_of(node), (*(file for file in files if file and file != script), target.namespace))


def _row(node: fx.Node) -> tuple[Any, ...]:
    target = _op(node) if isinstance(node.target, OpOverload | HigherOrderOperator) else node.target
    arguments = fx.node.map_arg((node.args, node.kwargs), lambda other: _Reference(other.name))  # type: ignore[arg-type,return-value]
    return node.name, node.op, target, arguments, node.meta


def _rebuild(rows: list[tuple[Any, ...]], rest: dict[str, Any]) -> Program:
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}
    for name, kind, target, arguments, meta in rows:
        args, kwargs = fx.node.map_aggregate(
            arguments, lambda a: nodes[a.name] if isinstance(a, _Reference) else a
        )
        target = target.find() if isinstance(target, _Op) else target
        nodes[name] = graph.create_node(kind, target, args, kwargs, name=name)
        nodes[name].meta.update(meta)
    return Program(graph, **rest)


class _Mapping:
    scratch: str | None = None
    """Set by the worker that it pickles for."""

    @cached_property
    def _mapper(self) -> Mapper | None:
        return Mapper(self.scratch) if self.scratch else None

    def mapped(self, value: Any) -> Any:
        return self._mapper and self._mapper.reduced(value)


class ProgramPickler(_Mapping, pickle.Pickler):
    """Pickles programs, with their large weights in files."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Program):
            return self.mapped(value) or NotImplemented
        rows = list(map(_row, value.nodes))
        rest = {field.name: getattr(value, field.name) for field in fields(value)[1:]}
        return _rebuild, (rows, rest | {"file": None})


class ModelPickler(_Mapping, cloudpickle.Pickler):
    """Also sends lambdas, closures and classes that no module holds."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle drops its file's name, which rules go by.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.FunctionType):
            # Such a function arrives with globals of its own. Dynamo would read a module's if they named one.
            self.globals_ref.setdefault(
                id(value.__globals__), {"__package__": value.__globals__.get("__package__")}
            )
        return self.mapped(value) or super().reducer_override(value)
