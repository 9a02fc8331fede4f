"""False alarms of decoding, on a tiny random model of each of transformers' causal architectures.

    python benchmarks/decoding_architectures.py [--dtype bfloat16] [--tokens 16] [NAME ...]

Each is the unchanged library on `cpu`, on a padded batch. A run is sound unless the architecture's own
`generate()` disagrees with its own pass in float32, which is measured here without numerics.
"""

import argparse
import collections
import time
import warnings
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import numerics

VOCABULARY, MOST_WEIGHTS = 128, 2_000_000
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: """hidden_size n_embd d_model dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width
        intermediate_size n_inner ffn_dim decoder_ffn_dim d_ff dff d_inner dim_ff ffn_hidden_size
        attention_hidden_size input_embedding_size output_embedding_size moe_intermediate_size
        shared_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size
        intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size mamba_d_ssm""",
    16: """head_dim kv_channels v_head_dim kv_lora_rank q_lora_rank dim_head linear_key_head_dim
        linear_value_head_dim mamba_d_head mamba_head_dim global_head_dim swa_head_dim index_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size
        hidden_size_per_layer_input chunk_size mamba_chunk_size""",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    2: """num_attention_heads n_head n_heads num_heads decoder_attention_heads num_key_value_heads moe_k
        moe_topk num_experts_per_tok linear_num_key_heads linear_num_value_heads index_n_heads""",
    1: "n_group n_groups topk_group mamba_n_groups",
    0: "num_kv_shared_layers first_k_dense_replace",
}
SETTINGS: dict[str, Any] = {name: size for size, names in SIZES.items() for name in names.split()}
SETTINGS |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True}
DEPTHS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers"
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "codegen": {"n_head": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "mamba2": {"num_heads": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "rwkv": {},
    "xmod": {"default_language": "en_XX"},
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"), HYBRID),
}
IDS = torch.tensor([[11, 52, 7, 93, 34, 65], [0, 0, 28, 79, 40, 101]])


def tiny(name: str) -> Any:
    """With one layer, or two where they are of different kinds."""
    kind = transformers.CONFIG_MAPPING[name]
    known = kind().to_dict()
    settings = {key: value for key, value in SETTINGS.items() if key in known}
    is_mixed = name in SPECIAL or any(
        len({*map(str, value)}) > 1 for key, value in known.items() if key.endswith("_types") and value
    )
    settings |= {key: 1 + is_mixed for key in DEPTHS if key in known}
    if "qk_rope_head_dim" in known:
        settings.pop("head_dim", None)
    if "head_dim" in settings and known["head_dim"] is None:
        del settings["head_dim"]
    config = kind(**settings | SPECIAL.get(name, {}))
    if config.is_encoder_decoder:
        config.is_encoder_decoder = False
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def own_gap(model: Any, inputs: dict[str, Any], tokens: int) -> float:
    """The largest relative L2 between a step of `generate()` and a pass with no cache over the same text."""
    options = {
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
        "eos_token_id": None,
    }
    made = model.generate(**inputs, **options, max_new_tokens=tokens, use_cache=True)
    text, passes = made.sequences[:, :-1], []
    mask = torch.cat([inputs["attention_mask"], torch.ones(len(text), tokens - 1, dtype=torch.long)], 1)

    def keep_all(_: Any, args: Any, given: dict[str, Any]) -> Any:
        return args, given | ({"logits_to_keep": 0} if "logits_to_keep" in given else {})

    with (
        model.register_forward_pre_hook(keep_all, with_kwargs=True),
        model.register_forward_hook(lambda *call: passes.append(call[-1].logits)),
    ):
        model.generate(text, attention_mask=mask, **options, max_new_tokens=1, use_cache=False)
    pairs = zip(made.logits, passes[0][:, -tokens:].unbind(1), strict=True)
    return max(float((step - whole).norm() / whole.norm()) for step, whole in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tokens", type=int, default=16)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    inputs, counts = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}, collections.Counter[str]()
    for name in options.names:
        start = time.process_time()
        try:
            gap = own_gap(model := tiny(name), inputs, options.tokens)
        except Exception as error:
            counts["not built"] += 1
            print(f"{name:28} not built: {type(error).__name__}: {str(error)[:90]!r}", flush=True)
            continue
        call = {**inputs, "use_cache": False}
        (result,) = numerics.compare(model, call, dtype=options.dtype, tokens=options.tokens).results
        kind = f"{'sound' if gap < 1e-4 else 'unsound'}, {result.verdict}"
        text = f"{len(result.decoding)} steps  {result.reason or ''}"
        counts[kind] += 1
        print(f"{name:28} {kind:22} gap {gap:.1e}  {time.process_time() - start:4.1f} s  {text}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
