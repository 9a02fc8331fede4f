"""Decoder files, whose presents are fed back as their past."""

import pytest
import torch
from torch import nn

from numerics import compare, watch

from .models import PADDED, ROW, gpt2, greedy, transformers

pytest.importorskip("onnxruntime")


class WithPast(nn.Module):
    def __init__(self, model, forgets_positions):
        super().__init__()
        self.model, self.forgets_positions = model, forgets_positions

    def forward(self, ids, mask, positions, key, value):
        cache = transformers.DynamicCache()
        cache.update(key, value, 0)
        if self.forgets_positions:
            positions = positions - key.shape[2]
        sees = torch.arange(mask.shape[1]) <= torch.arange(ids.shape[1])[:, None] + key.shape[2]
        bias = torch.where(sees & mask.bool()[:, None, None], 0.0, -1e9)
        out = self.model(ids, past_key_values=cache, attention_mask=bias, position_ids=positions.clamp(min=0))
        return out.logits, cache.layers[0].keys, cache.layers[0].values


def exported(path, forgets_positions=False):
    past = [f"past_key_values.0.{part}" for part in ("key", "value")]
    tokens = {name: {0: "batch", 1: "new"} for name in ("input_ids", "attention_mask", "position_ids")}
    tokens["attention_mask"] = {0: "batch", 1: "past + new"}
    ids, kept = torch.ones(2, 3, dtype=torch.long), torch.ones(2, 2, 4, 8)
    torch.onnx.export(
        WithPast(gpt2(attn_implementation="eager"), forgets_positions).eval(),
        (ids, torch.ones(2, 7, dtype=torch.long), ids + 4, kept, kept + 1),
        path,
        input_names=[*tokens, *past],
        output_names=["logits", "present.0.key", "present.0.value"],
        dynamic_axes=tokens | {name: {0: "batch", 2: "past"} for name in past},
        dynamo=False,
    )
    return str(path)


def test_a_decoder_file_decodes_as_a_candidate_and_as_the_target(tmp_path):
    model, file = gpt2(), exported(tmp_path / "decoder.onnx")
    (found,) = compare(model, candidate=file, samples=[PADDED, ROW], tokens=4).results
    assert (found.verdict, found.unchecked) == ("pass", ()), found.reason
    assert [step.token for step in found.decoding] == greedy(model, ROW["input_ids"], 4)
    (alone,) = compare(file, backends="onnxruntime", tokens=3).results
    assert (alone.verdict, [step.verdict for step in alone.decoding]) == ("pass", ["pass"] * 3), alone.reason


def test_a_file_that_is_wrong_only_with_a_past_blames_the_export(tmp_path):
    file = exported(tmp_path / "decoder.onnx", forgets_positions=True)
    (found,) = compare(gpt2(), ROW, candidate=file, tokens=3).results
    assert [step.verdict for step in found.decoding] == ["pass", "fail", "fail"]
    assert (found.verdict, found.blame) == ("fail", "export")


@pytest.mark.parametrize(("forgets", "cache", "verdict"), [(False, "static", "pass"), (True, None, "fail")])
def test_a_decoder_file_decodes_from_a_programs_prompt(tmp_path, forgets, cache, verdict):
    model, ids = gpt2(), torch.tensor([[5, 9, 3, 7], [0, 0, 4, 6]])
    with watch() as calls:
        model.generate(ids, attention_mask=ids.sign(), max_new_tokens=2, cache_implementation=cache)
    (found,) = compare(calls, candidate=exported(tmp_path / "decoder.onnx", forgets)).results
    assert (found.verdict, [step.verdict for step in found.decoding]) == (verdict, ["pass", verdict])
