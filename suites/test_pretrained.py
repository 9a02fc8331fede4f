"""Trained weights, which have the outliers that seeded ones lack. These run only under `-m pretrained`."""

from collections.abc import Callable
from typing import Any

import pytest
from torch import Tensor

from .cases import Case, Check, Sample, each_case
from .inputs import Data
from .networks import ResNet18

SENTENCES = (
    "A lighthouse keeper wrote down the height of every tide for forty years, and nobody asked him why.",
    "The kettle is on.",
)


def _fetched(load: Callable[..., Any], name: str, *arguments: str) -> Any:
    try:
        return load(name, *arguments)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {str(error).splitlines()[0]}")


def _minilm(data: Data) -> Sample:
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = _fetched(AutoModel.from_pretrained, name).to(data.dtype).eval()
    tokens = _fetched(AutoTokenizer.from_pretrained, name)(list(SENTENCES), padding=True, return_tensors="pt")
    return model, (tokens["input_ids"], tokens["attention_mask"])


def _distilgpt2(data: Data) -> Sample:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = _fetched(AutoModelForCausalLM.from_pretrained, name).to(data.dtype).eval()
    tokens = _fetched(AutoTokenizer.from_pretrained, name)(SENTENCES[0], return_tensors="pt")

    def logits(input_ids: Tensor) -> Any:
        return model(input_ids, use_cache=False).logits

    return logits, (tokens["input_ids"],)


def _resnet18(data: Data) -> Sample:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet18()
    model.load_state_dict(load_file(_fetched(hf_hub_download, "timm/resnet18.a1_in1k", "model.safetensors")))
    # Patches of every size, which is nearer to a photograph than white noise is.
    image = sum(
        data.random.normal(0, 0.45, (1, 3, 224 // side, 224 // side)).repeat(side, 2).repeat(side, 3)
        for side in (2, 8, 16, 32, 112)
    )
    return model.to(data.dtype).eval(), (data.tensor(image),)


CASES = [
    Case("minilm/pretrained", _minilm, heavy=True, needs=("transformers",)),
    Case("distilgpt2/pretrained", _distilgpt2, heavy=True, needs=("transformers",)),
    Case("resnet18/pretrained", _resnet18, heavy=True, needs=("huggingface_hub",)),
]


@pytest.mark.pretrained
@each_case(CASES)
def test_pretrained(check_numerics: Check, case: Case, dtype: str, pytestconfig: pytest.Config) -> None:
    if "pretrained" not in pytestconfig.option.markexpr:
        pytest.skip("it downloads a model; ask for it with -m pretrained")
    check_numerics(*case.sample(dtype), dtype=dtype)
