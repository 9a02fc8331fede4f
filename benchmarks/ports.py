"""Ports of three of transformers' architectures, each written another way, with faults that can be planted.

Each port takes the name of a fault, and plants it in its second block unless it is one of the whole model.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, HEADS, TOKENS = 32, 4, 10


def randomised(model: nn.Module) -> nn.Module:
    """With weights of a trained model's size, and norms and biases that do something."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if "inv_freq" in name or not tensor.is_floating_point():
            continue
        if tensor.dim() > 1:
            tensor.data.normal_(
                std=0.1 if "embed" in name or "wte" in name or "wpe" in name else tensor[0].numel() ** -0.5
            )
        else:
            tensor.data.normal_(std=0.1).add_(not name.endswith(("bias", "mean")))
    return model.eval()


class Output(nn.Module):
    """One tensor of what a model returns."""

    def __init__(self, net: nn.Module, key: str = "logits", **options: Any) -> None:
        super().__init__()
        self.net, self.key, self.options = net, key, options

    def forward(self, x: Tensor) -> Tensor:
        return getattr(self.net(x, **self.options), self.key)


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(1, 1, bias is not None)
    layer.weight = nn.Parameter(weight.detach().clone())
    layer.bias = None if bias is None else nn.Parameter(bias.detach().clone())
    return layer


def llama() -> tuple[nn.Module, tuple[Tensor]]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": 48,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 2,
    }
    net = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes))
    return randomised(Output(net, use_cache=False)), (torch.randint(64, (2, TOKENS)),)


class Rms(nn.Module):
    def __init__(self, theirs: Any, fault: str = "") -> None:
        super().__init__()
        self.gain, self.eps, self.fault = nn.Parameter(theirs.weight.clone()), theirs.variance_epsilon, fault

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float() - (x.float().mean(-1, keepdim=True) if self.fault == "centred" else 0)
        unit = wide / torch.sqrt(
            (wide * wide).mean(-1, keepdim=True) + (0.1 if self.fault == "epsilon" else self.eps)
        )
        return unit.type_as(x) * (1 + self.gain if self.fault == "offset" else self.gain)


class RotaryAttention(nn.Module):
    """One projection for all three, and rotation of neighbouring pairs, for which the rows are permuted."""

    def __init__(self, theirs: Any, fault: str) -> None:
        super().__init__()
        self.size, self.fault = theirs.head_dim, fault
        self.theta = 500.0 if fault == "rope_base" else theirs.config.rope_parameters["rope_theta"]

        def paired(weight: Tensor) -> Tensor:
            return weight.unflatten(0, (-1, 2, self.size // 2)).transpose(1, 2).flatten(0, 2)

        parts = paired(theirs.q_proj.weight), paired(theirs.k_proj.weight), theirs.v_proj.weight
        self.widths, self.qkv = [len(part) for part in parts], linear(torch.cat(parts))
        self.out = linear(theirs.o_proj.weight.T if fault == "transposed" else theirs.o_proj.weight)

    def rotated(self, x: Tensor, start: int = 0) -> Tensor:
        rates = 1 / self.theta ** (torch.arange(0, self.size, 2) / self.size)
        angles = torch.outer(torch.arange(x.shape[2]) + start, rates)
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2).type_as(x)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            t.unflatten(-1, (-1, self.size)).transpose(1, 2) for t in self.qkv(x).split(self.widths, -1)
        )
        q, k, groups = (
            self.rotated(q, int(self.fault == "position")),
            self.rotated(k),
            q.shape[1] // k.shape[1],
        )
        if self.fault == "groups":
            k, v = k.repeat(1, groups, 1, 1), v.repeat(1, groups, 1, 1)
        else:
            k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
        scores = q @ k.mT / (self.size if self.fault == "scale" else math.sqrt(self.size))
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(2 if self.fault == "mask" else 1)
        mixed = scores.masked_fill(hidden, -math.inf).float().softmax(-1).type_as(v) @ v
        return self.out((mixed if self.fault == "heads" else mixed.transpose(1, 2)).reshape(x.shape))


class Gated(nn.Module):
    def __init__(self, theirs: Any, fault: str) -> None:
        super().__init__()
        self.both = linear(torch.cat([theirs.gate_proj.weight, theirs.up_proj.weight]))
        self.down, self.fault = linear(theirs.down_proj.weight), fault
        self.down.weight.data[3] *= -1 if fault == "weight" else 1

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.both(x).chunk(2, -1)[:: -1 if self.fault == "halves" else 1]
        return self.down((F.gelu(gate) if self.fault == "activation" else gate * gate.sigmoid()) * up)


class Block(nn.Module):
    def __init__(self, *parts: nn.Module, fault: str) -> None:
        super().__init__()
        (self.n1, self.mix, self.n2, self.ff), self.fault = parts, fault

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix(self.n1(x))
        return self.ff(self.n2(x)) if self.fault == "residual" else x + self.ff(self.n2(x))


def llama_port(model: Any, fault: str) -> nn.Module:
    def block(old: Any, fault: str) -> Block:
        first, second = Rms(old.input_layernorm), Rms(old.post_attention_layernorm, fault)
        return Block(first, RotaryAttention(old.self_attn, fault), second, Gated(old.mlp, fault), fault=fault)

    net = model.net.model
    blocks = nn.Sequential(*(block(old, fault * (n == 1)) for n, old in enumerate(net.layers)))
    return nn.Sequential(net.embed_tokens, blocks, Rms(net.norm), model.net.lm_head)


def gpt2() -> tuple[nn.Module, tuple[Tensor]]:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=64, n_positions=16, n_embd=WIDTH, n_layer=2, n_head=HEADS, bos_token_id=0, eos_token_id=0
    )
    return randomised(Output(GPT2LMHeadModel(config), use_cache=False)), (torch.randint(64, (2, 6)),)


class CachedAttention(nn.Module):
    """Three projections, with the heads in reverse order, and a cache."""

    def __init__(self, theirs: Any, fault: str) -> None:
        super().__init__()
        order = torch.arange(WIDTH).view(HEADS, -1).flip(0).flatten()
        weights, biases = theirs.c_attn.weight.T.chunk(3), theirs.c_attn.bias.chunk(3)
        self.q, self.k, self.v = (linear(w[order], b[order]) for w, b in zip(weights, biases, strict=True))
        self.out, self.fault = linear(theirs.c_proj.weight.T[:, order], theirs.c_proj.bias), fault
        self.v.weight.data = self.v.weight.data.T if fault == "transposed" else self.v.weight.data
        self.cache: list[tuple[Tensor, Tensor]] = []

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        self.cache.append((k, v))
        k, v = (
            torch.cat(kept, 2)
            for kept in zip(*self.cache[-2 if self.fault == "window" else 0 :], strict=True)
        )
        mixed = F.scaled_dot_product_attention(
            q, k, v, is_causal=q.shape[2] > 1, scale=1.0 if self.fault == "scale" else None
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


def _norm(theirs: nn.LayerNorm, eps: float | None = None) -> nn.Module:
    norm = nn.LayerNorm(WIDTH, eps or theirs.eps)
    norm.load_state_dict(theirs.state_dict())
    return norm


class Decoder(nn.Module):
    """GPT-2 with a prompt of three tokens, and then one token at a time."""

    def __init__(self, model: Any, fault: str) -> None:
        super().__init__()

        def block(old: Any, fault: str) -> Block:
            up = linear(old.mlp.c_fc.weight.T, None if fault == "bias" else old.mlp.c_fc.bias)
            down = linear(old.mlp.c_proj.weight.T, old.mlp.c_proj.bias)
            bend = nn.ReLU() if fault == "activation" else nn.GELU("tanh")
            norms = _norm(old.ln_1, 0.1 if fault == "epsilon" else None), _norm(old.ln_2)
            return Block(
                norms[0],
                CachedAttention(old.attn, fault),
                norms[1],
                nn.Sequential(up, bend, down),
                fault=fault,
            )

        net, self.fault = model.net.transformer, fault
        self.words, self.places, self.last, self.head = net.wte, net.wpe, _norm(net.ln_f), model.net.lm_head
        self.blocks = nn.Sequential(*(block(old, fault * (n == 1)) for n, old in enumerate(net.h)))

    def forward(self, ids: Tensor) -> Tensor:
        for block in self.blocks:
            block.mix.cache.clear()
        logits = []
        for start, end in ((0, 3), *((n, n + 1) for n in range(3, ids.shape[1]))):
            places = torch.arange(start, end) + int(self.fault == "position" and start > 0)
            logits.append(
                self.head(self.last(self.blocks(self.words(ids[:, start:end]) + self.places(places))))
            )
        return torch.cat(logits, 1)


def mobilenet() -> tuple[nn.Module, tuple[Tensor]]:
    from transformers import MobileNetV1Config, MobileNetV1Model

    net = MobileNetV1Model(
        MobileNetV1Config(depth_multiplier=0.25, tf_padding=False), add_pooling_layer=False
    )
    net.layer = net.layer[:6]
    return randomised(Output(net, "last_hidden_state")), (12 * torch.randn(2, 3, 16, 16),)


class Folded(nn.Module):
    """A convolution with its batch norm folded in, on channels that come last."""

    def __init__(self, theirs: Any, fault: str) -> None:
        super().__init__()
        conv, norm, self.fault = theirs.convolution, theirs.normalization, fault
        gain = norm.weight / (norm.running_var + (0.5 if fault == "epsilon" else norm.eps)).sqrt()
        kernel = conv.weight.flip(2, 3) if fault == "flipped" else conv.weight
        self.kernel = nn.Parameter((kernel.mT if fault == "transposed" else kernel) * gain.view(-1, 1, 1, 1))
        self.shift = nn.Parameter(norm.bias - norm.running_mean * gain + (fault == "offset"))
        self.stride, self.border, self.groups = conv.stride, conv.padding[0], conv.groups

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(
            x.permute(0, 3, 1, 2), [self.border] * 4, "replicate" if self.fault == "padding" else "constant"
        )
        x = F.conv2d(x, self.kernel, self.shift, self.stride, groups=self.groups).permute(0, 2, 3, 1)
        x = F.leaky_relu(x, 0.2) if self.fault == "activation" else x.relu()
        return x if self.fault == "clamp" else x.clamp(max=6)


class ChannelsLast(nn.Module):
    def __init__(self, model: Any, fault: str) -> None:
        super().__init__()
        layers = model.net.conv_stem, *model.net.layer
        self.stages = nn.Sequential(*(Folded(old, fault * (n == 1)) for n, old in enumerate(layers)))

    def forward(self, x: Tensor) -> Tensor:
        return self.stages(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


PORTS = {"llama": (llama, llama_port), "gpt2": (gpt2, Decoder), "mobilenet": (mobilenet, ChannelsLast)}
FAULTS = {
    "llama": {
        **dict.fromkeys(("epsilon", "offset", "centred"), "1.1.n2"),
        **dict.fromkeys(("position", "scale", "mask", "rope_base", "groups", "heads"), "1.1.mix"),
        **dict.fromkeys(("activation", "halves"), "1.1.ff"),
        **{"transposed": "1.1.mix.out", "weight": "1.1.ff.down", "residual": "1.1"},
    },
    "gpt2": {
        **{"epsilon": "blocks.1.n1", "transposed": "blocks.1.mix.v", "position": "", "residual": "blocks.1"},
        **{
            "scale": "blocks.1.mix",
            "window": "blocks.1.mix",
            "bias": "blocks.1.ff.0",
            "activation": "blocks.1.ff.1",
        },
    },
    "mobilenet": dict.fromkeys(
        ("epsilon", "transposed", "offset", "activation", "clamp", "flipped", "padding"), "stages.1"
    ),
}
"""For each fault, the module of the port that has it."""
HELD_OUT = ("centred", "rope_base", "groups", "window", "bias", "flipped", "padding")
"""The kinds that were first run when the matcher was finished."""
