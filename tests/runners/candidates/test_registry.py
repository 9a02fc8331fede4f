import pickle

import pytest

from numerics._support.errors import NumericsError
from numerics.runners.candidates.registry import find_candidate


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("m.PT2", "m.xml", "m.plan", "m.onnx", "m.bin", "a:b.npz", "out.json", "build.py"):
        (tmp_path / name).touch()
    (tmp_path / "out.json").write_text('[{"name": "y", "dimensions": "1", "values": [1]}]')


@pytest.mark.parametrize(
    ("spec", "kind"),
    [
        ("m.PT2", "Pt2File"),
        ("m.xml", "OpenVinoFile"),
        ("m.plan", "EngineFile"),
        ("hf:a/b.pt", "Pretrained"),
        ("cmd:run m.onnx", "Command"),
        ("a:b.npz", "SavedOutputs"),
        ("out.json:trt", "SavedOutputs"),
        (".", "SavedOutputs"),
        ("build.py:engine", "Builder"),
        ("package.module:engine", "Builder"),
    ],
)
def test_kinds(spec, kind):
    candidate = pickle.loads(pickle.dumps(find_candidate(spec)))
    assert (type(candidate).__name__, candidate.name) == (kind, spec)
    assert (candidate.facts.basis == "recorded") == (kind == "SavedOutputs")


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("m.bin", "no kind of candidate"),
        ("absent.pt2", "no file"),
        ("absent.json:trt", "no file"),
        ("", "no file"),
        pytest.param("x" * 300 + ".npz", "no file", id="long"),
        ("build.py", "names no function"),
        ("hf:", "names no model"),
        ("cmd: ", "names no program"),
        ("cmd:run 'open", "closing quotation"),
    ],
)
def test_bad_specs(spec, words):
    with pytest.raises(NumericsError, match=words):
        find_candidate(spec)
