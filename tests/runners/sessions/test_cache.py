import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn

from numerics import load_policy
from numerics.runners.backends.options import RuntimeFlags
from numerics.runners.backends.registry import find_backend
from numerics.runners.runner import Runner
from numerics.runners.sessions import cache
from tests.comparison.shapes.commands import Stored
from tests.doubles import job_of, run_job


@pytest.fixture
def stored(tmp_path):
    runner = Runner(Stored(), load_policy("default"), 0, 60, cache=cache.checked_cache(tmp_path / "cache"))
    return runner, job_of(torch.neg, torch.ones(2))


def test_the_key_covers_all_that_a_compiled_form_depends_on(monkeypatch):
    layer, other, x = nn.Linear(2, 2), nn.Linear(2, 2), torch.ones(2, 2)
    backend, job = find_backend("inductor"), job_of(layer, x)

    def key(job=job, backend=backend, options=RuntimeFlags()):  # noqa: B008
        return cache.cache_key(backend, replace(job, options=options))

    assert key() == key(job_of(layer, x + 1), options=RuntimeFlags(seed=1))
    jobs = [job_of(other, x), job_of(layer, x[:1]), job_of(layer, x.t()), job_of(lambda x: -layer(x), x)]
    keys = [key(), *map(key, jobs), key(job_of(layer, x, dtype="float16"))]
    keys += [
        key(job_of(layer, x, serves=[(x[:1],)])),
        key(options=RuntimeFlags(tf32=True)),
        key(backend=Stored()),
    ]
    for owner, name, value in [
        (backend, "versions", lambda: {"compiler": "2"}),
        (torch, "__version__", "9.9"),
        (torch, "get_num_threads", lambda: 99),
        (torch.backends.cpu, "get_cpu_capability", lambda: "NEW"),
        (os, "environ", os.environ | {"TORCHINDUCTOR_FREEZING": "1"}),
    ]:
        monkeypatch.setattr(owner, name, value)
        keys.append(key())
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"1.0 ", b"2.0 "),
        lambda data: data.replace(b"factor", b"tactor"),
    ],
    ids=["empty", "cut", "changed", "renamed"],
)
def test_a_damaged_entry_is_rebuilt(stored, damage):
    runner, job = stored
    states = [run_job(runner, job).details["cache"]]
    (entry,) = runner.cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    runs = [run_job(runner, job), run_job(runner, job)]
    assert [*states, *(run.details["cache"] for run in runs)] == ["miss", "rebuilt", "hit"]
    assert ([run.outputs[0].tolist() for run in runs], runner.backend.builds) == ([[-1, -1]] * 2, 2)


def test_an_entry_under_another_s_name_is_rebuilt(stored):
    runner, job = stored
    run_job(runner, job)
    run_job(runner, job_of(torch.exp, *job.example.tensors))
    first, second = runner.cache.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    assert run_job(runner, job).details["cache"] == "rebuilt"


def test_writers_that_race_leave_one_whole_entry(stored, monkeypatch):
    runner, job = stored
    together, pack = threading.Barrier(4, timeout=60), cache._packed
    monkeypatch.setattr(cache, "_packed", lambda *args: (together.wait(), pack(*args))[1])
    arguments = runner.backend, replace(job, options=runner.options(job.program)), runner.cache
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda _: cache.compile_or_load(*arguments).details, range(4)))
    assert found == [{"cache": "miss"}] * 4
    assert (len(list(runner.cache.iterdir())), run_job(runner, job).details["cache"]) == (1, "hit")


def test_a_cache_that_cannot_be_written_loses_no_result(stored):
    runner, job = stored
    runner.cache.rmdir()
    ran = run_job(runner, job)
    assert (ran.outputs[0].tolist(), "cannot write" in ran.details["cache_error"]) == ([-1, -1], True)


def test_what_a_killed_writer_left_is_cleared(tmp_path):
    old, new = tmp_path / ".numerics-1.tmp", tmp_path / ".numerics-2.tmp"
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    assert list(cache.checked_cache(tmp_path).iterdir()) == [new]
