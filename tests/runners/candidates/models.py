import torch
from torch import nn

from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.candidates.registry import find_candidate


class Blend(nn.Module):
    """Its two float inputs have one shape, so that only names or order can tell them apart."""

    def forward(self, first, second, shift, scale=2):
        return first * scale - second, shift + 1


def blend_call():
    """With the keywords in another order than the parameters."""
    keywords = {"scale": 2, "shift": torch.arange(3), "second": torch.ones(2), "first": torch.full((2,), 3.0)}
    return Target.checked(Blend().eval(), (), keywords)


def shipped(spec, target, dtype="float32"):
    return find_candidate(str(spec)).ship(BuildRequest(target, dtype, 0))


def outcomes(spec, count=1, timeout=30):
    """What each call gives, where sample `k` is `x = [k, k]`."""
    samples = [Sample((torch.full((2,), float(k)),)) for k in range(count)]
    request = BuildRequest(Target(lambda x: x, samples[0]), "float32", 0)
    with find_candidate(str(spec)).session(request, samples, timeout) as session:
        return [session.run(each) for each in samples]
