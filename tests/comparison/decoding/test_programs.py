"""A program's own decoding, whose faults each recorded call would take on trust."""

import copy

import pytest
import torch

from numerics import compare, diagnose, watch
from numerics.comparison.decoding.programs import own_decoding
from numerics.comparison.request import Request
from tests.comparison.decoding.models import float8_in_the_last_layer, gpt2, late_position, t5

IDS = torch.tensor([[5, 9, 3, 7], [0, 0, 4, 6]])


def generated(model, steps=3, **options):
    with watch() as calls:
        model.generate(IDS, attention_mask=IDS.sign(), max_new_tokens=steps, pad_token_id=0, **options)
    return calls


def looped(shifts=(0,), carry=lambda cache: cache):
    """One reply for each shift of the positions."""
    model = gpt2()
    with watch() as calls, torch.no_grad():
        for shift in shifts:
            cache = carry(model(IDS[:1]).past_key_values)
            model(IDS[:1, :1], cache=cache, position_ids=torch.tensor([[4 + shift]]))
    return calls


def decoded(calls):
    return own_decoding(calls.components[-1], Request.of(None))


def test_a_fault_of_the_cache_fails_the_program():
    found = diagnose(generated(late_position(gpt2(), ()), steps=2))
    assert found.verdict == "fail"
    assert found.results[0].reason.startswith("as the program ran, in decoding, at step 1")
    assert "no policy mends that" in found.notes[-1]


def test_a_narrow_cache_fails():
    assert decoded(generated(float8_in_the_last_layer(gpt2(), ()))).first_failure == 1


def test_a_wrong_position_in_the_loop_of_a_later_reply_fails():
    assert "in the reply that begins at step 2" in decoded(looped((0, 1))).reason


@pytest.mark.parametrize("model", [gpt2, t5])
def test_beam_search_is_followed(model):
    found = decoded(generated(model(), steps=5, num_beams=3))
    assert ([step.verdict for step in found.steps], found.unchecked) == (["pass"] * 5, ())


def test_a_cache_from_elsewhere_is_unchecked():
    (result,) = compare(looped(carry=copy.deepcopy)).results
    assert (result.verdict, [claim.item for claim in result.unchecked]) == ("inconclusive", ["decoding"])


def test_a_cache_that_is_passed_by_position_is_followed():
    model = gpt2()
    with watch() as calls, torch.no_grad():
        model(IDS[:1, :1], model(IDS[:1]).past_key_values, position_ids=torch.tensor([[5]]))
    assert decoded(calls).first_failure == 1


def test_the_cache_of_a_model_with_no_head_is_unchecked():
    body = gpt2().transformer
    with watch() as calls, torch.no_grad():
        body(IDS[:1, :1], cache=body(IDS[:1]).past_key_values)
    assert [(claim.item, claim.waived) for claim in decoded(calls).unchecked] == [("decoding", False)]
