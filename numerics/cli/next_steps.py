"""The command to run after one that did not pass, made from that one's own options."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from numerics._support.formats.floats import FLOATS, HALVES
from numerics.diagnosis.records import Diagnosis
from numerics.reference.judge.records import BETWEEN, FAIL, INCONCLUSIVE, PASS, Comparison, Result
from numerics.reporting.text import safe

Options = Mapping[str, Any]
"""A command's parameters, by name."""
_CARRIED = (
    "backend",
    "candidate",
    "samples",
    "inputs",
    "metrics",
    "dtype",
    "autocast",
    "gradients",
    "device",
    "policy",
    "per_op",
    "waive",
    "explore",
    "ranges",
    "modules",
    "tokens",
    "seed",
    "timeout",
)
_LIMITS = "memory_budget", "trials"
_REPEATED = "metrics", "ranges", "modules"


def after_compare(comparison: Comparison, options: Options) -> list[Text]:
    if comparison.interrupted:
        return []
    if comparison.verdict == PASS:
        return [line for result in comparison.results for line in _build_settings(result)]
    result = next(other for other in comparison.results if other.verdict == comparison.verdict)
    options = {**options, **_only(result, options)}
    if result.verdict == FAIL:
        return [Text(), *_next("to find the op at fault and a fix, run", _command("diagnose", options))]
    return [Text(), *lines] if (lines := _after_inconclusive(result, "compare", options)) else []


def after_diagnose(diagnosis: Diagnosis, options: Options) -> list[Text]:
    (result,), fix = diagnosis.results, diagnosis.fix
    is_file = any(str(options[name]).lower().endswith(".onnx") for name in ("target", "candidate", "fix"))
    if result.verdict == INCONCLUSIVE:
        return _after_inconclusive(result, "diagnose", options)
    if result.verdict == PASS:
        return _build_settings(result)
    if diagnosis.interrupted or diagnosis.loss_scale:
        return []
    if not (fix and fix.verified) or any(op.action == "eager" for op in fix.ops):
        if any(note.startswith("the search time of ") for note in diagnosis.notes):
            files = {name: options[name] for name in ("fix", "repro")}
            return _next("to search with no limit on the time, run", _command("diagnose", options, **files))
        lines = []
        if diagnosis.avoided_by:
            command = _command("compare", options, backend=diagnosis.avoided_by)
            lines += _next("to check the setting that avoids the fault, run", command)
        # None is cut from a callable, a backward or a quantised model.
        is_whole = (
            (result.candidate and not is_file) or options.get("gradients") or result.dtype not in FLOATS
        )
        if options["repro"] or is_whole or not diagnosis.culprits or result.module == BETWEEN:
            return lines
        why = "for a case to report, run"
        if fix and fix.verified:
            why = "keep that op out of the compiler, or write it another way. For a case to report, run"
        repro = _unused("repro.onnx" if is_file else "repro.py")
        return lines + _next(why, _command("diagnose", options, repro=repro))
    if fix.deployed_by == "file" and not str(options["fix"]).lower().endswith(".onnx"):
        is_plain = options["dtype"] or result.candidate or result.dtype in HALVES
        dtype = options["dtype"] if is_plain else result.dtype
        command = _command("diagnose", options, dtype=dtype, fix=_unused("mended.onnx"))
        return _next("to write the fix, run", command)
    if fix.deployed_by == "hand" and fix.modules:
        modules = ", ".join(name or "(root)" for name in fix.modules)
        return _next("to deploy the fix, run these modules uncast and outside any autocast", modules)
    if fix.deployed_by not in ("patch", "apply_policy"):
        return []
    if not diagnosis.written:
        return _next("to write the fix, run", _command("diagnose", options, fix=_unused("fix.toml")))
    is_pipeline = result.module and result.details.get("scope") == result.module.partition("#")[0]
    words = [
        "pipeline" if is_pipeline else "model",
        *["args"] * (fix.deployed_by == "apply_policy"),
        json.dumps(diagnosis.written[0]),
    ]
    if options.get("autocast") or options["dtype"] or fix.deployed_by == "patch":
        words += [f"{'autocast' if options.get('autocast') else 'dtype'}={json.dumps(result.dtype)}"]
    return _next("to deploy the fix, use the module", f"numerics.{fix.deployed_by}({', '.join(words)})")


def _build_settings(result: Result) -> list[Text]:
    """Those that the policy asked for, and that a user's own build lacks by default."""
    settings = ", and ".join(result.details.get("build_with", ()))
    return _next(f"the pass on {result.label} holds for an engine built with", settings) if settings else []


def _after_inconclusive(result: Result, name: str, options: Options) -> list[Text]:
    if result.ran_dtype not in (None, result.dtype) and result.label == result.backend != result.candidate:
        why = f"{result.backend} ran in {result.ran_dtype}. To see what {result.dtype} does, run"
        return _next(why, _command(name, options, backend="cpu"))
    if "--backend sim:tensorrt" in (result.reason or "") and result.label == result.backend:
        return _next("to simulate it, run", _command(name, options, backend="sim:tensorrt"))
    if result.basis != "simulated" and result.stage in ("compile", "run") and not options["verbose"]:
        return _next("to see its log, run", _command(name, options, verbose=True))
    return []


def _only(result: Result, options: Options) -> dict[str, str | None]:
    """The one backend and candidate that gave this result."""
    candidate = _meant(str(result.candidate), options["candidate"] or ()) if result.candidate else None
    if result.candidate and result.label == result.backend:
        return {"backend": None, "candidate": candidate}
    return {"backend": _meant(result.backend, options["backend"] or ()), "candidate": candidate}


def _meant(label: str, given: Sequence[str]) -> str | None:
    if label == "torch.compile":
        return None
    alike = [name for name in given if label.lower().startswith(name.lower())]
    return max(alike, key=len, default=label)


def _unused(name: str) -> str:
    """A suggestion must not replace a file of the user's."""
    path, count = Path(name), 1
    while path.exists():
        path = path.with_stem(f"{Path(name).stem}-{(count := count + 1)}")
    return str(path)


def _command(name: str, options: Options, **changes: Any) -> str:
    words = ["numerics", name, options["target"]]
    carried = (*_CARRIED, *(_LIMITS if name == "diagnose" else ()))
    for key, value in ({key: options.get(key) for key in carried} | changes).items():
        for item in value if isinstance(value, list | tuple) else [value]:
            flag = f"--{key.replace('_', '-')}".removesuffix("s" if key in _REPEATED else "")
            words += [] if item is None or item is False else [flag] if item is True else [flag, str(item)]
    return shlex.join(words)


def _next(why: str, what: str) -> list[Text]:
    return [Text("next: ", "cyan") + safe(why), safe(f"  {what}")]
