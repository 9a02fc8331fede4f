import torch
from torch import nn

from numerics._support.workers import Worker
from numerics.comparison.request import Request
from numerics.model.program.sample import Sample
from tests import doubles


def test_a_session_builds_once_for_many_samples():
    builds = []

    def counting(module, inputs):
        builds.append(module)
        return module

    job = doubles.job_of(torch.neg, torch.ones(2))
    with Request.of(counting).runners[0].open(job.program, job.example) as session:
        runs = [session.run(Sample((torch.full((2,), value),))) for value in (1.0, 2.0)]
    assert [(run.outputs[0].tolist(), run.compiles) for run in runs] == [([-1, -1], 1), ([-2, -2], 0)]
    assert len(builds) == 1


def test_weights_reach_a_worker_once(monkeypatch):
    sizes, request = [], Worker._request

    def measured(*args):
        sizes.append((made := request(*args)).tell())
        return made

    monkeypatch.setattr(Worker, "_request", measured)
    job = doubles.job_of(nn.Linear(512, 500), torch.ones(512))  # A larger weight goes by file.
    (runner,) = Request.of(doubles.named(doubles.honest)).runners
    first, second = (doubles.run_job(runner, job).outputs[0] for _ in range(2))
    runner.release()
    assert torch.equal(first, second)
    assert 1 < sum(sizes) / (512 * 500 * 4) < 1.1
