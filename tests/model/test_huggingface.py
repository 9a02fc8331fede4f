import importlib.util

import pytest
import torch

from numerics import compare
from tests.doubles import require_download

transformers = pytest.importorskip("transformers")

MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("target", "options", "status"),
    [
        (MINILM, "--backend cpu --backend onnxruntime --backend openvino", 0),
        (MINILM, "--backend cpu --dtype float16", 0),
        ("hf:HuggingFaceTB/SmolLM2-135M-Instruct", "--backend cpu --dtype bfloat16", 0),
        ("hf:google/flan-t5-small", "--backend cpu --dtype float16", 1),
        ("hf:microsoft/resnet-50", "--backend cpu", 0),
    ],
)
def test_pretrained_models(cli, target, options, status):
    require_download(target)
    run = cli("compare", target, *options.split())
    assert run.status == status, run.out


def test_a_cache_in_the_output_is_judged_too():
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50)
    model = transformers.GPT2LMHeadModel(config).eval()
    (result,) = compare(model, (torch.randint(50, (1, 6)),), {"use_cache": True}).results
    assert result.verdict == "pass"
    assert sum(".layers[" in output.name for output in result.outputs) >= 4


def test_a_folder_without_a_model_is_bad_input(cli, tmp_path):
    run = cli("compare", f"hf:{tmp_path}")
    assert (run.status, "cannot be loaded" in run.err) == (2, True)


@pytest.mark.skipif(importlib.util.find_spec("timm") is not None, reason="timm is installed")
def test_a_package_that_the_model_still_needs_is_named(cli, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "timm_wrapper", "architecture": "resnet18"}')
    run = cli("compare", f"hf:{tmp_path}")
    assert run.status == 2
    assert run.err.endswith("Run: pip install timm\n")


@pytest.mark.parametrize(("free", "dtype"), [(2**40, "float32"), (2**30, "bfloat16")])
def test_a_checkpoint_keeps_its_dtype_only_where_float32_would_not_fit(
    cli, tmp_path, monkeypatch, free, dtype
):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.ViTConfig(**sizes, image_size=8, patch_size=4)
    transformers.ViTModel(config).bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr("numerics.model.huggingface.available_bytes", lambda: free)
    run = cli("compare", f"hf:{tmp_path}", "--backend", "cpu")
    assert (run.status, f"{dtype} against float64" in " ".join(run.out.split())) == (0, True), (
        run.out + run.err
    )
    assert ("float32 would not fit" in run.out) == (dtype == "bfloat16")
