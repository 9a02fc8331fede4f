"""The audit of a callable: the kernels of its `torch.ao` modules, and its ONNX Runtime sessions."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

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
    def call(self, is_compiled: bool) -> Iterator[None]:
        """Sessions are not looked for in compiled code, since a profile function slows Dynamo down."""
        self._modules, self._runs = [], []
        with contextlib.ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*global hooks")
            # torch never quite removes a global hook that takes keywords, and torch.compile then warns of it.
            stack.enter_context(register_module_forward_hook(self._note_module))
            if (runtime := sys.modules.get("onnxruntime")) and not is_compiled:
                stack.callback(sys.setprofile, sys.getprofile())
                sys.setprofile(functools.partial(self._note_return, runtime.InferenceSession.run.__code__))
            yield

    def _note_module(self, module: nn.Module, args: Any, result: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if args and is_ao_module(module) and callable(getattr(module, "weight", None)):
            self._modules.append((module, *map_tensors(torch.clone, (args, {}, result))))
        elif self._modules:  # The outermost module ends last.
            self._paths.update((value, path) for path, value in module.named_modules() if is_ao_module(value))

    def _note_return(self, run: CodeType, frame: FrameType, event: str, results: Any) -> None:
        if event == "return" and frame.f_code is run and results is not None:
            session, names, feeds = (frame.f_locals[name] for name in run.co_varnames[:3])
            names = names or [output.name for output in session.get_outputs()]
            self._runs.append((session, _tensors(feeds), _tensors(dict(zip(names, results, strict=True)))))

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
        used = max([*kernels.used, *(graph.used for graph in graphs)], default=0.0)
        kernel_faults = worst_first(
            [*kernels.kernel_faults, *(one for graph in graphs for one in graph.kernel_faults)]
        )
        note = next((graph.note for graph in graphs if graph.note), None)
        is_checked = bool(kernels.used) or any(graph.is_checked for graph in graphs)
        return Audit(used=used, kernel_faults=kernel_faults, is_checked=is_checked, note=note)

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
    return {name: copy_of(from_bits(array)) for name, array in arrays.items() if hasattr(array, "dtype")}
