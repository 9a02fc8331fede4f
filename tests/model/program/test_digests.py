import torch

from numerics.model.program.digests import graph_digest, tensors_digest
from tests.doubles import job_of
from tests.runners.recording.models import X


def test_digests_tell_programs_and_tensors_apart():
    def branch(factor):
        return lambda x, y: torch.cond(x.sum() > 0, lambda a: a * factor, lambda a: a + 1, (y,))

    functions = [torch.sub, lambda x, y: y - x, lambda x, y: torch.sub(x, y, alpha=2), branch(2), branch(3)]
    functions += [lambda x, y: x[1:] - y[1:], lambda x, y: x * 0.0 - y, lambda x, y: x * -0.0 - y]
    programs = [job_of(each, X, X + 1).program for each in functions]
    for loosely in (False, True):
        assert len({graph_digest(each, loosely) for each in programs}) == len(programs)
    assert graph_digest(job_of(lambda a, b: a.sub(b, alpha=1), X, X + 1).program) == graph_digest(programs[0])
    tensors = [
        X,
        X.reshape(-1),
        X.view(torch.int32),
        X * 0,
        X.abs() * 0,
        X[:, :1].expand(4, 12),
        X[:0],
        X[0, 0],
    ]
    assert len({tensors_digest([each]) for each in tensors}) == len(tensors)
    assert tensors_digest([torch.tensor(torch.nan)]) == tensors_digest([-torch.tensor(torch.nan)])
