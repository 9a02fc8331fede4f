"""Tiny models that generate, and candidates whose decoding is wrong."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

PADDED = {
    "input_ids": torch.tensor([[5, 9, 3, 7, 11], [8, 4, 6, 0, 0]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
    "use_cache": False,
}
ROW = {"input_ids": PADDED["input_ids"][:1], "use_cache": False}


def gpt2(layers=1, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "n_embd": 16, "n_head": 2, "n_layer": layers, "initializer_range": 0.2}
    config = transformers.GPT2Config(**sizes | options, bos_token_id=None, eos_token_id=None)
    return transformers.GPT2LMHeadModel(config).eval()


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).eval()


def late_position(model, args):
    model.transformer.wpe.register_forward_pre_hook(
        lambda _, inputs: (inputs[0] + 1,) if inputs[0].shape[-1] == 1 else None
    )
    return model


def float8_in_the_last_layer(model, args):
    def narrow(module, inputs, output):
        if output.past_key_values is not None:
            layer = output.past_key_values.layers[-1]
            layer.values = layer.values.to(torch.float8_e4m3fn).to(layer.values.dtype)

    model.transformer.register_forward_hook(narrow)
    return model


def greedy(model, ids, steps):
    """The new tokens, from one pass with no cache for each."""
    for _ in range(steps):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    return ids[0, -steps:].tolist()
