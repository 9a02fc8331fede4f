import numpy as np
import pytest
import torch

import numerics
from numerics._support.errors import TargetError
from numerics.comparison.targets import load_target
from numerics.model.inputs.input_files import with_inputs
from numerics.model.inputs.sample_files import read_samples
from numerics.model.target import Target

CALL = Target.checked(lambda x, mask=None, scale=1: x, (torch.zeros(1), torch.ones(1).bool()), {"scale": 2})
FUNCTIONS = """
import itertools, numpy as np, torch
def forms():
    yield torch.ones(2), torch.ones(2).bool()
    yield {"mask": np.ones(3, "i4"), "x": np.ones(3)}
    yield torch.ones(4)
def endless():
    for _ in itertools.count(): yield (torch.randn(1),)
def empty(): return []
def one(): return {"x": torch.ones(1)}
def breaks():
    yield (torch.ones(1),)
    raise KeyError("no such row")
def misnamed(): yield {"maks": torch.ones(1)}
"""


def samples(spec, call=CALL, target="model.py:make"):
    return list(read_samples(str(spec), call, target))


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "data.py").write_text(FUNCTIONS)
    return tmp_path / "data.py"


def test_a_folder_is_read_lazily_in_natural_order(tmp_path):
    for number in (10, 2, 1):
        np.save(tmp_path / f"case{number}.npy", [float(number)])
    for name in ("README.txt", "._case1.npy", "case11.npz"):
        (tmp_path / name).write_text("no array")
    found = read_samples(str(tmp_path), CALL, "model.py:make")
    assert [next(found).args[0].item() for _ in range(3)] == [1, 2, 10]
    with pytest.raises(TargetError, match=r"case11\.npz cannot be read"):
        next(found)


def product(left, right):
    return (left * right).sum(-1)


@pytest.mark.parametrize(
    ("files", "verdict", "warned"),
    [
        ("left.npy right.npy", "fail", None),
        ("0/left.npy 0/right.npy 1/left.npy 1/right.npy", "fail", None),
        ("right.npy", "pass", 'lacks the input "left"'),
        ("0.npy 1.npy", "pass", 'lacks the input "right"'),
        ("0.npy hard/deeper/left.npy", "pass", "inner folders were left out"),
    ],
)
def test_arrays_go_by_name_and_what_is_missing_is_said(tmp_path, files, verdict, warned):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / name, np.full((2, 4), 400.0))
    (tmp_path / "up").symlink_to(tmp_path)
    found = numerics.compare(product, (torch.ones(2, 4),) * 2, samples=tmp_path, dtype="float16")
    assert found.verdict == verdict
    assert any(warned in text for text in found.warnings) if warned else not found.warnings


def test_an_array_that_names_no_input_among_those_that_do_is_refused(tmp_path):
    for name in ("x", "mask", "labels"):
        np.save(tmp_path / f"{name}.npy", [1])
    with pytest.raises(TargetError, match='unknown input "labels"'):
        samples(tmp_path)


def test_polygraphys_inputs_go_by_name_and_then_by_order(tmp_path):
    save_json = pytest.importorskip("polygraphy.json").save_json
    path = tmp_path / "inputs.json"
    save_json([{"mask": np.ones(n, bool), "input.1": np.full(n, n, "f4")} for n in (1, 2)], str(path))
    assert [each.args[0].tolist() for each in samples(path)] == [[1], [2, 2]]
    with pytest.raises(TargetError, match="2 samples, not one"):
        with_inputs(CALL, path)


def test_a_functions_samples_take_the_form_of_the_targets_call(functions):
    found = samples(f"{functions}:forms")
    assert [each.shapes for each in found] == [((2,), (2,)), ((3,), (3,)), ((4,),)]
    assert [each.dtype for each in found[1].args] == [torch.float32, torch.bool]
    assert [each.kwargs for each in found] == [{"scale": 2}] * 3


def test_a_function_draws_the_same_whatever_runs_between(functions):
    first, second = (read_samples(f"{functions}:endless", CALL, "model.py:make") for _ in range(2))
    drawn = [next(first).args[0].item() for _ in range(3)]
    assert [(torch.randn(9), next(second))[1].args[0].item() for _ in range(3)] == drawn
    assert len(set(drawn)) == 3


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("data.py:empty", "gave no samples"),
        ("data.py:one", "returned a dict"),
        ("data.py:breaks", "no such row"),
        ("data.py:misnamed", 'Did you mean "mask"'),
        ("data.py", "names no function"),
        ("absent", "no file or folder"),
        ("plain/empty", "holds no .npy"),
        ("lines.txt", "need an hf: target"),
        ("plain/x.json", "not a file of Polygraphy's inputs"),
    ],
)
def test_bad_samples(functions, tmp_path, name, words):
    (tmp_path / "lines.txt").write_text("one\n")
    (tmp_path / "plain" / "empty").mkdir(parents=True)
    (tmp_path / "plain" / "x.json").write_text('{"x": [1]}')
    with pytest.raises(TargetError, match=words):
        samples(tmp_path / name)


def test_text_is_one_input_a_line(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "café", "null", "007"]
    (tmp_path / "vocab.txt").write_text("\n".join(words), encoding="utf-8")
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    config = transformers.BertConfig(vocab_size=8, max_position_embeddings=32, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    target, path = f"hf:{tmp_path}", tmp_path / "lines.txt"
    call = load_target(target)
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        path.write_bytes(f"café null\r\n \r\n007\r\n{'null ' * 99}".encode(encoding))
        found = samples(path, call, target)
        assert [each.kwargs["input_ids"].tolist() for each in found[:2]] == [[[2, 5, 6, 3]], [[2, 7, 3]]]
        assert call.model(**found[2].kwargs)[0].shape == (1, 32, 4)
    for content, problem in (
        (b"\n\n", "holds no text"),
        (b"\x08\x07\x00\x01\x02\x00\x00\x03\x04", "is not text"),
    ):
        path.write_bytes(content)
        with pytest.raises(TargetError, match=problem):
            samples(path, call, target)


def test_pictures_are_upright_and_in_the_models_colours(tmp_path):
    transformers, image = pytest.importorskip("transformers"), pytest.importorskip("PIL.Image")
    config = transformers.ViTConfig(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, image_size=16)
    transformers.ViTModel(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 16}'
    )
    levels = np.arange(256, dtype="uint8").reshape(16, 16)
    upright, turn = image.fromarray(levels), image.Exif()
    turn[0x0112] = 3
    upright.convert("RGBA").save(tmp_path / "1.PNG")
    upright.rotate(180).save(tmp_path / "2.png", exif=turn)
    image.fromarray(levels.astype("uint16") * 257).save(tmp_path / "3.png")
    target = f"hf:{tmp_path}"
    call = load_target(target)
    found = torch.cat([each.kwargs["pixel_values"] for each in samples(tmp_path, call, target)])
    torch.testing.assert_close(
        found, (torch.tensor(levels) / 127.5 - 1).expand(3, 3, 16, 16), rtol=0, atol=0.01
    )
    (tmp_path / "4.jpg").write_text("no picture")
    with pytest.raises(TargetError, match=r"4\.jpg cannot be read as a picture"):
        samples(tmp_path, call, target)
