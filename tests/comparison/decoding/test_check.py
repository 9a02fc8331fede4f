"""Decoding with the cache, against one float64 pass with none."""

import copy
import json

import pytest
import torch
from torch import nn

from examples.models import RMSNorm
from numerics import compare, diagnose
from numerics.model.decoding.prompts import prompt_of, within_context
from numerics.model.huggingface import load_pretrained
from tests.doubles import honest

from .models import PADDED, ROW, float8_in_the_last_layer, gpt2, greedy, late_position, t5, transformers


def result(model, inputs, **options):
    (found,) = compare(model, inputs, **options).results
    return found


def verdicts(found):
    return [step.verdict for step in found.decoding]


def test_a_padded_batch_decodes_by_default():
    found = result(model := gpt2(), PADDED)
    assert (found.verdict, verdicts(found), found.unchecked) == ("pass", ["pass"] * 16, ())
    wanted = greedy(model, ROW["input_ids"], 16)
    assert [(step.token, step.expected_token) for step in found.decoding] == [(one, one) for one in wanted]
    assert 0 < max(step.relative_l2 for step in found.decoding) <= found.relative_l2 < 1e-5


def test_a_late_position_fails_from_the_first_cached_step():
    found = result(gpt2(), ROW, build=late_position, tokens=6, metrics="tokens")
    assert (found.verdict, found.blame, verdicts(found)) == ("fail", "runtime", ["pass"] + ["fail"] * 5)
    assert "from step 1 the error is" in found.reason
    assert "at or before layer 0's cache" in found.reason
    assert (
        found.metrics["tokens"] == sum(step.token == step.expected_token for step in found.decoding) / 6 < 1
    )
    assert found.relative_l2 == max(step.relative_l2 for step in found.decoding)
    unseen = result(gpt2(), ROW, build=late_position, tokens=0)
    assert (unseen.verdict, unseen.decoding) == ("pass", ())


def test_rounding_that_shifts_all_logits_alike_misses_no_gate():
    model = gpt2()
    # The last norm's results add up to zero, so a constant in the head only passes on their rounding.
    model.lm_head.weight = nn.Parameter((model.lm_head.weight / 8 + 4).half().float())
    found = result(model, ROW, dtype="float16", tokens=4)
    assert max(step.relative_l2 for step in found.decoding) > 0.01
    assert verdicts(found) == ["pass"] * 4


def test_a_narrow_cache_is_traced_to_its_layer():
    found = diagnose(gpt2(layers=2), PADDED, build=float8_in_the_last_layer, tokens=3)
    assert found.results[0].reason.endswith("it enters at layer 1's cache")
    assert [culprit.module for culprit in found.culprits] == ["transformer.h.1.attn"]
    assert found.progression.before.errors[0] < 1e-5 < found.progression.before.errors[1]


def test_a_fault_of_the_models_own_cache_fails_and_the_truth_keeps_its_tokens():
    model, sound = late_position(gpt2(), ()), gpt2()
    found = result(model, ROW, tokens=5)
    assert (found.verdict, verdicts(found)) == ("fail", ["pass"] + ["fail"] * 4)
    assert [step.expected_token for step in found.decoding] == greedy(sound, ROW["input_ids"], 5)
    assert any("uncast model's own steps" in note for note in found.notes)


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = late_position(gpt2(), ())

    def forward(self, ids):
        out = self.lm(ids[:, :6], use_cache=True)
        for place in range(6, ids.shape[1]):
            out = self.lm(ids[:, place : place + 1], past_key_values=out.past_key_values)
        return out.logits[:, -1]


def test_a_module_that_decodes_inside_the_target_is_judged_as_far_as_it_goes():
    found = result(Looping().eval(), torch.arange(7)[None])
    assert (found.verdict, verdicts(found)) == ("fail", ["pass", "fail"])


def test_a_token_that_rounding_changes_is_called_a_tie():
    model = gpt2(tie_word_embeddings=False)
    best = greedy(model, ROW["input_ids"], 1)[0]
    model.lm_head.weight.data[0] = model.lm_head.weight.data[best] * (1 - 1e-6)
    found = result(model, ROW, dtype="bfloat16", tokens=2)
    assert (found.verdict, found.decoding[0].token, found.decoding[0].expected_token) == ("pass", 0, best)
    assert found.notes[0].startswith("token 0 differs, and it is a tie within bfloat16's noise")


def test_an_overflow_in_a_later_step_gets_a_fix_that_holds_in_decoding():
    model = gpt2()
    model.transformer.ln_f = RMSNorm(16)
    model.transformer.wpe.weight.data[6, 3] = 400
    found = diagnose(model, ROW, dtype="float16", tokens=3)
    assert verdicts(found.results[0]) == ["pass", "pass", "fail"]
    assert (found.culprits[0].module, found.fix.verified) == ("transformer.ln_f", True)
    assert found.progression.before.errors[2] > 0.5 > 0.01 > max(found.progression.after.errors)


def test_an_encoder_decoder_model_and_functions_with_its_interface():
    model, inputs = t5(), {**PADDED, "decoder_input_ids": torch.tensor([[0, 4], [0, 5]])}
    twin = copy.deepcopy(model)

    def function(**inputs):
        return twin(**inputs)

    def forgetful(past_key_values=None, **inputs):
        is_step = past_key_values is not None and past_key_values.get_seq_length()
        return twin(**inputs | ({"attention_mask": None} if is_step else {}), past_key_values=past_key_values)

    found = compare(model, inputs, backends="cpu", candidate=[function, forgetful], tokens=3).results
    assert list(map(verdicts, found)) == [["pass"] * 3, ["pass"] * 3, ["pass", "fail", "fail"]]
    wanted = model.generate(PADDED["input_ids"][:1], max_new_tokens=3, eos_token_id=None)[0, 1:].tolist()
    assert [step.expected_token for step in found[0].decoding] == wanted


def test_the_steps_of_a_compiled_model_are_compiled():
    def wrong_on_one_token(graph, inputs):
        def run(*given):
            return [one * 1.1 if getattr(one, "shape", ()) == (1, 1, 128) else one for one in graph(*given)]

        return run

    model = gpt2()
    found = result(torch.compile(model, backend=wrong_on_one_token), ROW, tokens=2)
    assert (found.verdict, found.decoding[1].verdict) == ("fail", "fail")


@pytest.mark.parametrize(("tokens", "verdict"), [(None, "pass"), (2, "inconclusive")])
def test_what_is_one_forward_pass_says_so(tokens, verdict):
    model = gpt2()

    def plain(input_ids):
        return model(input_ids, use_cache=False)

    model.config.use_cache = False
    for found in compare(model, ROW["input_ids"], backends=honest, candidate=plain, tokens=tokens).results:
        claims = [(claim.item, claim.waived) for claim in found.unchecked]
        assert (found.verdict, found.decoding, claims) == (verdict, (), [("decoding", tokens is None)])


def test_a_candidate_that_raises_in_a_step_does_not_pass():
    model = gpt2()

    def fragile(**inputs):
        assert inputs["input_ids"].shape[1] > 1
        return model(**inputs)

    found = result(model, ROW, candidate=fragile)
    assert (found.verdict, [claim.item for claim in found.unchecked]) == ("inconclusive", ["decoding"])


@pytest.mark.parametrize(("positions", "length", "steps"), [(64, 5, 16), (8, 5, 4), (5, 2, 4)])
def test_decoding_stops_at_the_last_position(positions, length, steps):
    prompt, count = within_context(gpt2(n_positions=positions), ROW, 16, may_exceed=True)
    assert (prompt["input_ids"].tolist(), count) == (ROW["input_ids"][:, -length:].tolist(), steps)


def test_generated_ids_give_no_headline_figure():
    def reply(table):
        first = table[0].argmax()
        return torch.stack([first, table.index_select(0, first[None])[0].argmax()]), table * 2

    def other(table):
        return reply(table)[0] + 50, table * 2

    found = result(reply, torch.randn(8, 8), candidate=other)
    assert (found.verdict, found.relative_l2) == ("fail", 0)


def test_the_tokens_metric_counts_no_prompt():
    def reply(ids):
        return torch.cat([ids, ids[:, :2] + 1], 1)

    def other(ids):
        return torch.cat([ids, ids[:, :1] + 1, ids[:, :1]], 1)

    assert result(reply, ROW["input_ids"], candidate=other, metrics="tokens").metrics["tokens"] == 0.5


def test_a_chat_model_is_prompted_with_its_template_in_a_padded_batch(cli, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "user", "assistant"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path)
    tokenizer.chat_template = (
        "user {{ messages[0].content }}{% if add_generation_prompt %} assistant{% endif %}"
    )
    tokenizer.save_pretrained(tmp_path)
    gpt2().save_pretrained(tmp_path)
    prompt = prompt_of(load_pretrained(str(tmp_path)))
    assert (prompt["input_ids"][:, -1].tolist(), prompt["attention_mask"][:, 0].tolist()) == ([6, 6], [1, 0])
    run = cli("compare", f"hf:{tmp_path}", "--tokens", "3", "--json", tmp_path / "out.json")
    assert (run.status, "of 3 steps with the cache, all pass" in run.out) == (0, True), run.out + run.err
    (found,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [list(step) for step in found["decoding"]] == [
        ["relative_l2", "token", "expected_token", "verdict"]
    ] * 3
