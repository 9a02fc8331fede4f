import base64
import io
import json
import math

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

from numerics import compare
from numerics._support.errors import NumericsError
from tests.cli.test_compare import Trap

from .models import outcomes

TRTEXEC = """[
  { "name" : "out10"
  , "dimensions" : "-1x2"
  , "values" : [ Final shape is 2x2 reported by the output allocator.
inf, -nan, 1.23457e-05, -2 ]
  }
, { "name" : "nan"
  , "dimensions" : ""
  , "values" : [ 9007199254740993 ]
  }
, { "name" : "out9"
  , "dimensions" : "0x3"
  , "values" : [  ]
  }
]
"""


def named(ran):
    return {name: each.tolist() for name, each in zip(ran.names, ran.outputs, strict=True)}


def run_results(**runners):
    results = pytest.importorskip("polygraphy.comparator").RunResults()
    for name, iterations in runners.items():
        results.add(iterations, runner_name=name)
    return results


def test_a_folder_has_one_file_for_each_sample(tmp_path):
    np.save(tmp_path / "1.npy", [1.0])
    np.savez(tmp_path / "2.npz", y=[2.0], hidden=[0.5])
    safetensors.torch.save_file({"y": torch.tensor([3.0]).bfloat16()}, tmp_path / "10.safetensors")
    torch.save((torch.ones(1), None), tmp_path / "11.pt")
    (tmp_path / "timings.json").write_text("{}")
    wanted = [{"output": [1]}, {"y": [2], "hidden": [0.5]}, {"y": [3]}, {"output[0]": [1]}]
    assert list(map(named, outcomes(tmp_path, 4))) == wanted
    for count in (3, 5):
        with pytest.raises(NumericsError, match=f"outputs of 4 samples, but the model is given {count}"):
            outcomes(tmp_path, count)


def test_polygraphys_outputs_as_a_file_and_as_a_folder(tmp_path):
    results = run_results(trt=[{"y": np.ones(1, "f2")}, {"y": torch.tensor([2.0]).bfloat16()}])
    results.save(str(tmp_path / "out.json"))
    (tmp_path / "out").mkdir()
    for index, each in enumerate(results.split()):
        each.save(str(tmp_path / "out" / f"{index}.json"))
    for spec in ("out.json", "out", "out:trt"):
        assert list(map(named, outcomes(tmp_path / spec, 2))) == [{"y": [1]}, {"y": [2]}]


def test_one_of_several_runners_must_be_chosen(tmp_path):
    run_results(onnxrt=[{"y": np.ones(1)}], trt=[{"y": np.zeros(1)}]).save(str(tmp_path / "out.json"))
    assert named(outcomes(tmp_path / "out.json:tr")[0]) == {"y": [0]}
    for spec in ("out.json", "out.json:tvm"):
        with pytest.raises(NumericsError, match=r"onnxrt, trt\. Choose one"):
            outcomes(tmp_path / spec)


def test_the_files_of_old_polygraphy_releases(tmp_path):
    def marked(kind, **parts):
        return {f"__polygraphy_encoded_{kind}": "polygraphy_serialized_json_type", **parts}

    np.savez(archive := io.BytesIO(), np.array([4.0]))
    lazy = marked("LazyNumpyArray", values=marked("ndarray", array=archive.getvalue().decode("latin-1")))
    content = marked("RunResults", lst=[["trt", [marked("IterationResult", outputs={"y": lazy})]]])
    (tmp_path / "out.json").write_text(json.dumps(content))
    assert named(outcomes(tmp_path / "out.json")[0]) == {"y": [4]}


def test_trtexecs_outputs(tmp_path):
    (tmp_path / "out.json").write_text(TRTEXEC, encoding="utf-16", newline="\r\n")
    (ran,) = outcomes(tmp_path / "out.json")
    assert (ran.names, ran.digits) == (("nan", "out9", "out10"), 6)
    wanted = torch.tensor([[math.inf, math.nan], [1.23457e-05, -2]], dtype=torch.float64)
    torch.testing.assert_close(ran.outputs[2], wanted, rtol=0, atol=0, equal_nan=True)
    assert (ran.outputs[0].item(), ran.outputs[1].shape) == (2**53 + 1, (0, 3))


def test_text_with_more_digits_is_held_to_them(tmp_path):
    (tmp_path / "out.json").write_text('[{"name": "y", "dimensions": "1", "values": [-0.0123456789]}]')
    assert outcomes(tmp_path / "out.json")[0].digits == 9


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TRTEXEC[:90], "cannot be read"),
        (TRTEXEC.replace("0x3", "2x3"), "cannot be read"),
        ('{"y": [1]}', "holds no outputs"),
        ("[]", "holds no tensors"),
    ],
)
def test_bad_json(tmp_path, text, words):
    (tmp_path / "out.json").write_text(text)
    with pytest.raises(NumericsError, match=words):
        outcomes(tmp_path / "out.json")


def test_pickled_code_never_runs(tmp_path):
    trap = Trap(tmp_path / "ran")
    np.savez(tmp_path / "out.npz", y=np.array([trap]))
    torch.save(trap, tmp_path / "out.pt")
    tensor = {
        "polygraphy_class": "Tensor",
        "tensor": base64.b64encode((tmp_path / "out.pt").read_bytes()).decode(),
    }
    content = {"polygraphy_class": "RunResults", "lst": [["trt", [{"outputs": {"y": tensor}}]]]}
    (tmp_path / "out.json").write_text(json.dumps(content))
    for name in ("out.npz", "out.pt", "out.json"):
        with pytest.raises(NumericsError, match="pickled"):
            outcomes(tmp_path / name)
    assert not trap.path.exists()


def test_polygraphys_files_from_the_command_line(cli, tmp_path):
    save_json = pytest.importorskip("polygraphy.json").save_json
    (tmp_path / "model.py").write_text("import torch\ndef make(): return lambda x: x.exp(), (torch.ones(4),)")
    inputs = [np.linspace(0, 1, size, dtype="f4") for size in (4, 6)]
    save_json([{"input": each} for each in inputs], str(tmp_path / "in.json"))
    right = [{"y": np.exp(each)} for each in inputs]
    run_results(sound=right, faulty=[right[0], {"y": 1 + inputs[1]}]).save(str(tmp_path / "out.json"))
    options = [
        word for name in ("sound", "faulty") for word in ("--candidate", f"{tmp_path}/out.json:{name}")
    ]
    run = cli("compare", f"{tmp_path}/model.py:make", "--samples", tmp_path / "in.json", *options)
    verdicts = [[each["verdict"] for each in result["samples"]] for result in run.json["results"]]
    assert (run.status, verdicts) == (1, [["pass", "pass"], ["pass", "fail"]])
    assert {result["basis"] for result in run.json["results"]} == {"recorded"}


def test_float8_outputs_need_a_file_that_names_their_format(tmp_path):
    np.save(tmp_path / "named.npy", np.array([1.5], ml_dtypes.float8_e5m2))
    assert named(outcomes(tmp_path / "named.npy")[0]) == {"output": [1.5]}
    np.savez(tmp_path / "bits.npz", y=np.array([1.5], ml_dtypes.float8_e4m3fn))
    with pytest.raises(NumericsError, match='"y" is in an 8-bit format'):
        outcomes(tmp_path / "bits.npz")


@pytest.mark.parametrize("suffix", [".safetensors", ".json"])
def test_a_format_without_an_order_is_never_paired_by_alphabet(tmp_path, suffix):
    x, path = torch.arange(1.0, 5), tmp_path / f"out{suffix}"

    def verdict(model, **outputs):
        if suffix == ".json":
            entries = [
                {"name": k, "dimensions": str(len(v)), "values": v.tolist()} for k, v in outputs.items()
            ]
            path.write_text(json.dumps(entries))
        else:
            safetensors.torch.save_file(outputs, path)
        return compare(model, (x,), candidate=str(path)).verdict

    def alike(x):
        return x * 2, -x

    for outputs in ({"start": x * 2, "end": -x}, {"start": -x, "end": x * 2}):
        with pytest.raises(NumericsError, match=r"keeps no order.*Give them the same names"):
            verdict(alike, **outputs)
    assert verdict(alike, output_1=-x, output_0=x * 2) == verdict(alike, end=-x, output_0=x * 2) == "pass"
    assert verdict(alike, output_0=-x, output_1=x * 2) == "fail"
    assert verdict(lambda x: (x * 2, -x[:3]), start=x * 2, end=-x[:3]) == "pass"
