"""The three models of Stable Diffusion, small and with seeded weights, and a short denoising loop."""

from typing import Any

import torch

from . import networks
from .cases import Case, Check, Sample, built, each_case
from .inputs import Data, holding, integers, normal, uniform

TIMESTEPS = (751, 501, 251, 1)


def _unet(data: Data) -> Sample:
    prompts = normal(2, 7, networks.TEXT_WIDTH)(data)
    return built(networks.unet, data), (normal(2, 4, 8, 8)(data), torch.tensor([981, 21]), prompts)


def _vae(data: Data) -> Sample:
    vae: Any = built(networks.vae, data)

    def both_ways(image: torch.Tensor, latents: torch.Tensor) -> dict[str, torch.Tensor]:
        encoded = vae.encode(image).latent_dist
        return {"mean": encoded.mean, "std": encoded.std, "decoded": vae.decode(latents / 0.18215).sample}

    return both_ways, (uniform(1, 3, 16, 16, low=-1, high=1)(data), normal(1, 4, 8, 8)(data))


def _clip(data: Data) -> Sample:
    end = networks.VOCABULARY - 1
    tokens = holding(integers(2, 77, low=3, high=end), ((0, slice(9, None)), end), ((1, 76), end))
    return built(networks.clip_text_encoder, data), (tokens(data),)


def _denoising(data: Data) -> Sample:
    loop = networks.Denoiser(built(lambda: networks.unet(levels=1), data), TIMESTEPS, guidance=7.5).eval()
    prompts = normal(2, 7, networks.TEXT_WIDTH)(data)
    return loop, (normal(1, 4, 8, 8)(data), torch.tensor(TIMESTEPS), prompts)


LOOP = Case("denoising/ddim", _denoising, heavy=True, needs=("diffusers",))
MODELS = [
    Case("unet/small", _unet, heavy=True, needs=("diffusers",)),
    Case("vae/small", _vae, heavy=True, needs=("diffusers",)),
    Case("clip/small", _clip, heavy=True, needs=("transformers",)),
]
CASES = [*MODELS, LOOP]


@each_case(MODELS)
def test_model(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)


@each_case([LOOP])
def test_denoising(check_numerics: Check, case: Case, dtype: str) -> None:
    """Each step is an output, and is judged. `-rP --show-capture=stdout` shows this table."""
    for step in check_numerics(*case.sample(dtype), dtype=dtype).outputs:
        found = step.measurement
        relative = f"relative L2 {found.relative_l2:.2e}, baseline {step.baseline_relative_l2:.2e}"
        print(f"{step.name}: largest error {found.max_abs_error:.2e}, {relative}")
