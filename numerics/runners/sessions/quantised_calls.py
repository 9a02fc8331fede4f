"""The audit of a callable: the kernels of its `torch.ao` modules, and its ONNX Runtime sessions."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from numerics._support.arrays import from_bits
from numerics._support.errors import is_out_of_memory, summarize
from numerics._support.tensors import copy_of, map_tensors
from numerics.model.quantised.eager.audit import KernelAudit
from numerics.model.quantised.eager.modules import is_ao_module
from numerics.model.quantised.records import Audit, worst_first


class CallAudit:
    """Notes what a call runs, and judges it afterwards, so that the call itself is the user's own."""

    def __init__(self) -> None:
        self._modules: list[tuple[Any, ...]] = []
        self._runs: list[tuple[Any, dict[str, Any], dict[str, Any]]] = []
        self._paths: dict[nn.Module, str] = {}
        self._auditors: dict[Any, Callable[..., Audit] | None] = {}

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        self._modules, self._runs = [], []
        with contextlib.ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*global hooks")
            # torch never quite removes a global hook that takes keywords, and torch.compile then warns of it.
            stack.enter_context(register_module_forward_hook(self._note_module))
            if runtime := sys.modules.get("onnxruntime"):
                kind = runtime.InferenceSession
                stack.enter_context(mock.patch.object(kind, "run", self._noting(kind.run)))
            yield

    def _note_module(self, module: nn.Module, args: Any, result: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if args and is_ao_module(module) and callable(getattr(module, "weight", None)):
            self._modules.append((module, *map_tensors(torch.clone, (args, {}, result))))
        elif self._modules:  # The outermost module ends last.
            self._paths.update((each, path) for path, each in module.named_modules() if is_ao_module(each))

    def _noting(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def noted(session: Any, output_names: Any, input_feed: Any, *rest: Any, **options: Any) -> Any:
            results = run(session, output_names, input_feed, *rest, **options)
            names = output_names or [each.name for each in session.get_outputs()]
            self._runs.append(
                (session, _tensors(input_feed), _tensors(dict(zip(names, results, strict=True))))
            )
            return results

        return noted

    def audit(self) -> Audit:
        """Of the last call."""
        kernels, graphs = KernelAudit(), list[Audit]()
        for module, *call in self._modules:
            kernels.again(module, self._paths.get(module, ""), *call)
        for session, feeds, outputs in self._runs:
            try:
                graphs += [auditor(feeds, outputs)] if (auditor := self._auditor(session)) else []
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                graphs.append(
                    Audit(note=f"its session was not held against its graph: {summarize(error, 160)}")
                )
        used = max([*kernels.used, *(each.used for each in graphs)], default=0.0)
        departures = worst_first([*kernels.departures, *(one for each in graphs for one in each.departures)])
        note = next((each.note for each in graphs if each.note), None)
        is_checked = bool(kernels.used) or any(each.is_checked for each in graphs)
        return Audit(used=used, departures=departures, is_checked=is_checked, note=note)

    def _auditor(self, session: Any) -> Callable[..., Audit] | None:
        from numerics.onnx.quantised.audit import Auditor
        from numerics.onnx.quantised.graph import QuantisedGraph
        from numerics.onnx.quantised.runtime import model_of, session_like

        if session not in self._auditors:
            self._auditors[session], model = None, model_of(session)
            if model.is_quantised:
                opener = functools.partial(session_like, session)
                self._auditors[session] = Auditor(QuantisedGraph(model), opener, has_entries=True)
        return self._auditors[session]


def _tensors(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: copy_of(from_bits(each)) for name, each in arrays.items() if hasattr(each, "dtype")}
