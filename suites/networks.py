"""The models of the suites. diffusers and transformers are imported only when one is built."""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

TEXT_WIDTH, VOCABULARY, TRAINING_STEPS = 32, 1000, 1000


def unet(levels: int = 2) -> nn.Module:
    """Stable Diffusion's UNet. With one level it has no resampling, and attends only in its middle."""
    from diffusers import UNet2DConditionModel

    model: nn.Module = UNet2DConditionModel(
        block_out_channels=(32, 64)[:levels],
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D")[-levels:],
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D")[:levels],
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=4,
        cross_attention_dim=TEXT_WIDTH,
    )
    return model


def vae() -> nn.Module:
    from diffusers import AutoencoderKL

    model: nn.Module = AutoencoderKL(
        block_out_channels=(16, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=8,
    )
    return model


def clip_text_encoder() -> nn.Module:
    from transformers import CLIPTextConfig, CLIPTextModel

    sizes: dict[str, Any] = {"hidden_size": TEXT_WIDTH, "intermediate_size": 4 * TEXT_WIDTH}
    # With an end token of 2, as in Stable Diffusion's checkpoints, the pooled token is found by argmax.
    tokens: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }
    model: nn.Module = CLIPTextModel(
        CLIPTextConfig(num_hidden_layers=2, num_attention_heads=4, **sizes, **tokens)
    )
    return model


class Denoiser(nn.Module):
    """DDIM with classifier-free guidance, on Stable Diffusion's noise schedule. It returns every step."""

    def __init__(self, unet: nn.Module, timesteps: tuple[int, ...], guidance: float) -> None:
        super().__init__()
        self.unet, self.guidance = unet, guidance
        self.signals = [*map(_signal, timesteps), _signal(0)]

    def forward(self, latents: Tensor, timesteps: Tensor, prompts: Tensor) -> dict[str, Tensor]:
        steps = {}
        for step, (now, then) in enumerate(zip(self.signals, self.signals[1:], strict=False)):
            plain, prompted = self.unet(latents.repeat(2, 1, 1, 1), timesteps[step], prompts).sample.chunk(2)
            noise = plain + self.guidance * (prompted - plain)
            picture = (latents - math.sqrt(1 - now) * noise) / math.sqrt(now)
            latents = steps[f"step {step + 1}"] = math.sqrt(then) * picture + math.sqrt(1 - then) * noise
        return steps


def _signal(timestep: int) -> float:
    """The share of the variance that is not noise."""
    first, last = math.sqrt(0.00085), math.sqrt(0.012)
    roots = (first + (last - first) * index / (TRAINING_STEPS - 1) for index in range(timestep + 1))
    return math.prod(1 - root * root for root in roots)


class _Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)]
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    """Its layers have the names that timm's checkpoint uses, so that the suites need no timm."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Residual(max(width // 2, 64), width), _Residual(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, image: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(image))), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))
