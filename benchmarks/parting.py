"""Whether `diagnose` names the module in which two implementations part, beside pytest-torch.

Run: python benchmarks/parting.py [ports] [held-out] [libraries] [mamba] [large]

`libraries` needs timm, and `mamba` transformers 5.8.0 with its dependencies.
pytest-torch is scored if it is installed.
"""

import copy
import functools
import importlib.util
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import numerics
from benchmarks import ports
from benchmarks.ports import Output, randomised
from numerics.diagnosis.names import pattern

DTYPES = ("float32", "bfloat16")


@dataclass(frozen=True)
class Case:
    """A target, a way to make its candidate, and the module that is wrong in that, if any."""

    name: str
    target: Callable[[], tuple[nn.Module, tuple[Tensor]]]
    port: Callable[[Any], nn.Module]
    module: str | None


def port_cases(held_out: bool) -> Iterator[Case]:
    for name, (target, port) in ports.PORTS.items():
        faults = {
            fault: at for fault, at in ports.FAULTS[name].items() if (fault in ports.HELD_OUT) == held_out
        }
        for fault, module in (faults if held_out else {"": None, **faults}).items():
            yield Case(f"{name} {fault or 'sound'}", target, functools.partial(port, fault=fault), module)


def vit() -> tuple[nn.Module, tuple[Tensor]]:
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    net = ViTModel(
        ViTConfig(image_size=16, patch_size=4, layer_norm_eps=1e-6, **sizes), add_pooling_layer=False
    )
    return randomised(Output(net, "last_hidden_state")), (torch.randn(2, 3, 16, 16),)


def timm_vit(model: Any, **options: Any) -> nn.Module:
    """The weights go across in order, but for the fused projection."""
    from timm.models.vision_transformer import VisionTransformer

    net = VisionTransformer(16, 4, 3, 0, "", embed_dim=32, depth=2, num_heads=4, mlp_ratio=2, **options)
    theirs = model.net
    net.cls_token, net.pos_embed = theirs.embeddings.cls_token, theirs.embeddings.position_embeddings
    pairs = [
        (net.patch_embed.proj, theirs.embeddings.patch_embeddings.projection),
        (net.norm, theirs.layernorm),
    ]
    layers = (module for module in theirs.modules() if hasattr(module, "layernorm_before"))
    for block, layer in zip(net.blocks, layers, strict=True):
        *qkv, out, up, down = (module for module in layer.modules() if isinstance(module, nn.Linear))
        block.attn.qkv.load_state_dict(
            {key: torch.cat([getattr(one, key) for one in qkv]) for key in ("weight", "bias")}
        )
        pairs += [(block.attn.proj, out), (block.mlp.fc1, up), (block.mlp.fc2, down)]
        pairs += [(block.norm1, layer.layernorm_before), (block.norm2, layer.layernorm_after)]
    for own, other in pairs:
        own.load_state_dict(other.state_dict())
    return net


def gemma2() -> tuple[nn.Module, tuple[Tensor]]:
    from transformers import Gemma2Config, Gemma2ForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    scores = {
        "head_dim": 8,
        "query_pre_attn_scalar": 8,
        "attn_logit_softcapping": 2.0,
        "attn_implementation": "eager",
    }
    net = Gemma2ForCausalLM(Gemma2Config(vocab_size=64, num_hidden_layers=2, **sizes, **scores))
    return randomised(Output(net, use_cache=False)), (torch.randint(64, (2, 10)),)


def with_attention(model: Any, path: str) -> nn.Module:
    """With no cap on the scores, which `sdpa` cannot apply."""
    model.net.config._attn_implementation = path
    for layer in model.net.model.layers:
        layer.self_attn.attn_logit_softcapping = None
    return model


def library_cases() -> Iterator[Case]:
    """Both halves are the libraries' own code. The two faults are settings."""
    yield Case("timm ViT", vit, timm_vit, None)
    yield Case(
        "timm ViT, quick GELU", vit, functools.partial(timm_vit, act_layer="quick_gelu"), "blocks.0.mlp.act"
    )
    yield Case("Llama, eager attention", ports.llama, functools.partial(with_attention, path="eager"), None)
    sdpa = functools.partial(with_attention, path="sdpa")
    yield Case("Gemma 2, sdpa with no cap", gemma2, sdpa, "net.model.layers.0.self_attn")


class Chunked(nn.Module):
    """The prompt in two halves, with the cache between them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.net = model.net

    def forward(self, ids: Tensor) -> Tensor:
        first = self.net(ids[:, :4], use_cache=True)
        return torch.cat(
            [first.logits, self.net(ids[:, 4:], cache_params=first.cache_params, use_cache=True).logits], 1
        )


class LeftPadded(Chunked):
    def forward(self, ids: Tensor) -> Tensor:
        padded, mask = (nn.functional.pad(tensor, (3, 0)) for tensor in (ids, torch.ones_like(ids)))
        return self.net(padded, attention_mask=mask, use_cache=False).logits[:, 3:]


def mamba() -> tuple[nn.Module, tuple[Tensor]]:
    from transformers import Mamba2Config, Mamba2ForCausalLM

    sizes = {
        "hidden_size": 16,
        "num_heads": 4,
        "head_dim": 8,
        "state_size": 4,
        "n_groups": 1,
        "chunk_size": 4,
    }
    net = Mamba2ForCausalLM(Mamba2Config(vocab_size=64, num_hidden_layers=2, **sizes))
    return randomised(Output(net, use_cache=False)), (torch.randint(1, 64, (1, 8)),)


def mamba_cases() -> Iterator[Case]:
    sys.modules["kernels"] = None  # type: ignore[assignment]  # That release cannot import today's.
    for kind in (Chunked, LeftPadded):
        yield Case(f"Mamba2, {kind.__name__}", mamba, kind, "net.backbone.layers.0.mixer")


def _cast(case: Case, model: nn.Module, dtype: str) -> nn.Module:
    port = case.port(model).eval().to(getattr(torch, dtype))
    port.register_forward_pre_hook(
        lambda _, xs: xs[0].to(getattr(torch, dtype)) if xs[0].is_floating_point() else None
    )
    return port


def _of_the_peer(model: nn.Module, candidate: nn.Module, args: tuple[Tensor]) -> str | None:
    from pytest_torch import localize_divergence

    first = localize_divergence(model, candidate, args[0]).first
    return first and first.name


def score(cases: Iterator[Case]) -> None:
    """A fault counts if the verdict is `fail`. The peer may name any module inside the right one."""
    counts = Counter[tuple[str, str]]()
    for case in cases:
        for dtype in DTYPES:
            torch.manual_seed(0)
            model, args = case.target()
            candidate = _cast(case, copy.deepcopy(model), dtype)
            found = numerics.diagnose(model, args, candidate=candidate, dtype=dtype)
            ours = found.culprits[0].module if found.culprits else None
            kind = "sound" if case.module is None else "faults" if found.verdict == "fail" else "unresolved"
            counts[dtype, kind] += 1
            counts[dtype, f"{kind} right"] += ours == case.module
            blamed = {pattern(one.module) for one in found.culprits} - {pattern(case.module or "")}
            counts[dtype, "with a sound module blamed too"] += bool(blamed)
            peer: str | None = "not installed"
            if importlib.util.find_spec("pytest_torch"):
                peer = _of_the_peer(model, candidate, args)
                is_inside = peer and case.module and f"{peer}.".startswith(f"{case.module}.")
                counts[dtype, f"{kind} right, pytest-torch"] += bool(peer == case.module or is_inside)
            said = (
                f"{found.culprits[0].cause}, confirmed {found.culprits[0].confirmed}"
                if found.culprits
                else ""
            )
            mark = "right" if ours == case.module else "WRONG"
            print(
                f"{case.name:26} {dtype:9} {found.verdict:5} {mark} {ours!r} {said}; peer {peer!r}",
                flush=True,
            )
    for (dtype, what), count in sorted(counts.items()):
        print(f"{dtype:9} {what:32} {count}")


def large() -> None:
    """SmolLM2-135M against its port, with one fault in every layer, in CPU seconds."""
    from transformers import AutoModelForCausalLM

    net = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    model, ids = (
        Output(net, use_cache=False).eval(),
        torch.randint(49152, (1, 32), generator=torch.manual_seed(0)),
    )
    candidate = ports.llama_port(model, "").eval()
    for block in candidate[1]:
        block.ff.fault = "activation"
    for call, options in ((numerics.compare, {}), (numerics.diagnose, {"memory_budget": 256})):
        start = time.process_time()
        found = call(model, ids, candidate=candidate, **options)  # type: ignore[operator]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"{call.__name__:9} {found.verdict} {time.process_time() - start:.1f} s, peak {peak:,.0f} MiB",
            flush=True,
        )
    print(Counter((one.cause, one.module.rpartition(".")[2], one.confirmed) for one in found.culprits))


PARTS: dict[str, Callable[[], None]] = {
    "ports": lambda: score(port_cases(False)),
    "held-out": lambda: score(port_cases(True)),
    "libraries": lambda: score(library_cases()),
    "mamba": lambda: score(mamba_cases()),
    "large": large,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or ("ports", "held-out"):
        PARTS[part]()
