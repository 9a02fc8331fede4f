"""From `--candidate` to the kind of shipped thing that it names."""

import os
from pathlib import Path

from numerics._support.errors import NumericsError
from numerics._support.ledger import note_read
from numerics._support.user_code import is_attribute_spec
from numerics.model.inputs.tensor_files import JSON, SUFFIXES
from numerics.runners.candidates.base import Candidate
from numerics.runners.candidates.command import Command
from numerics.runners.candidates.openvino import OpenVinoFile
from numerics.runners.candidates.pretrained import Pretrained
from numerics.runners.candidates.pt2 import Pt2File
from numerics.runners.candidates.saved import SavedOutputs
from numerics.runners.candidates.tensorrt import EngineFile

_ARTIFACTS = {
    ".pt2": Pt2File,
    ".xml": OpenVinoFile,
    ".engine": EngineFile,
    ".plan": EngineFile,
    ".trt": EngineFile,
}
_FORMS = (
    f"file.py:function, hf:NAME, cmd:COMMAND, a built model (.onnx, {', '.join(_ARTIFACTS)}), "
    f"or saved outputs ({', '.join(SUFFIXES)}, or a folder of them)"
)


def find_candidate(spec: str) -> Candidate:
    """Nothing is loaded or run yet. An ONNX file is none of these, since backends run it."""
    if spec.startswith("cmd:"):
        return Command(spec)
    if spec.startswith("hf:"):
        return Pretrained(spec)
    if engine := EngineFile.at(spec):
        return engine
    path, suffix = Path(spec), Path(spec).suffix.lower()
    note_read(path)  # A worker may be the one that reads it.
    if os.path.isdir(spec):
        return SavedOutputs(spec, path)
    if suffix in (*_ARTIFACTS, *SUFFIXES) and os.path.isfile(path):
        return _ARTIFACTS[suffix](spec) if suffix in _ARTIFACTS else SavedOutputs(spec, path)
    location, _, runner = spec.rpartition(":")
    if _is_polygraphys(Path(location)) and location:
        return SavedOutputs(spec, Path(location), runner)
    if is_attribute_spec(spec) and not location.lower().endswith(JSON):
        from numerics.runners.candidates.builder import Builder

        return Builder(spec)
    if suffix == ".py":
        raise NumericsError(f"{spec} names no function. Write it as {spec}:function.")
    problem = f"{spec} is no kind of candidate" if os.path.exists(spec) else f'there is no file "{spec}"'
    raise NumericsError(f"{problem}. A candidate is one of: {_FORMS}.")


def _is_polygraphys(path: Path) -> bool:
    """Whether it may hold several runners. A folder with Python files in it is a package."""
    if os.path.isdir(path):
        return any(path.glob(f"*{JSON}")) and not any(path.glob("*.py"))
    return path.suffix.lower() == JSON and os.path.isfile(path)
