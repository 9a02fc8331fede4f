import importlib.util

import pytest
import safetensors.torch
import torch

from numerics import compare
from numerics.model.huggingface import load_pretrained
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


def checkpoint(folder, without=None):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    torch.manual_seed(0)
    if without == "mask_token":
        model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, image_size=8, patch_size=4))
    else:
        model = transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=8, patch_size=4))
    model.save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {name: weight for name, weight in weights.items() if not (without and without in name)}
    assert len(kept) < len(weights) or not without
    safetensors.torch.save_file(kept, folder / "model.safetensors")
    return f"hf:{folder}"


@pytest.mark.parametrize("without", ["layernorm_before.bias", "pooler"])
def test_weights_that_a_checkpoint_lacks_are_never_made_up(cli, tmp_path, without):
    whole, partial = checkpoint(tmp_path / "whole"), checkpoint(tmp_path / "partial", without)
    for words in ([partial, "--backend", "cpu"], [whole, "--candidate", partial]):
        run = cli("compare", *words)
        assert (run.status, "made-up values" in " ".join(run.err.split())) == (2, True), run.out + run.err


def test_a_missing_weight_that_no_output_reads_is_harmless_until_one_does(cli, tmp_path):
    spec = checkpoint(tmp_path, "mask_token")
    run = cli("compare", spec, "--backend", "cpu", "--candidate", spec, "--dtype", "float16")
    assert run.status == 0, run.out + run.err
    target = load_pretrained(str(tmp_path))
    masked = target.model(**target.sample.kwargs, bool_masked_pos=torch.ones(1, 4, dtype=torch.bool))
    assert masked.last_hidden_state.isnan().all()
