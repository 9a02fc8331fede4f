import torch

from tests.comparison.models import result
from tests.doubles import answering


def test_a_lucky_close_decision_is_no_sign_of_a_wider_run():
    """The baseline rounds the first two scores to a tie, and goes on from the wrong one."""
    table = torch.eye(4).roll(1, 1)

    def generate(scores, table):
        tokens = [(scores * 3).argmax(-1)]
        for _ in range(5):
            tokens.append((table[tokens[-1]] * 3).argmax(-1))
        return torch.stack(tokens, 1)

    args = torch.tensor([[1.0, 1.002, 0.0, 0.0]]), table
    lucky = answering(generate(*args))
    found = result(generate, args, dtype="bfloat16", backends=lucky)
    assert found.outputs[0].baseline_relative_l2 > 0.1
    assert (found.verdict, found.ran_dtype) == ("pass", "bfloat16")


def test_a_decision_that_overflow_would_lose_is_such_a_sign():
    right = answering(torch.tensor(1))
    found = result(lambda x: (x * x).argmax(), torch.tensor([300.0, 400.0]), dtype="float16", backends=right)
    assert (found.verdict, found.ran_dtype) == ("inconclusive", "float32")
