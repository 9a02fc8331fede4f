"""The suites as data: what they reach, and that they are the same everywhere."""

import hashlib
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from numerics.model.capture.capture import capture
from numerics.model.program.nodes import op_of
from numerics.model.program.state import contained
from numerics.model.target import Target
from suites import catalog
from suites.cases import DTYPES, each_case
from tests.doubles import ROOT
from tests.suites.exported import is_exported

RANDOM = "no two backends draw the same numbers"
FOLDED = "torch.export turns it into a constant, or into arithmetic on sym_size"
UNREACHABLE = {
    "aten.rand.default": RANDOM,
    "aten.randn.default": RANDOM,
    "aten.randperm.default": RANDOM,
    "aten.sym_is_contiguous.default": FOLDED,
    "aten.sym_numel.default": FOLDED,
    "aten.sym_storage_offset.default": FOLDED,
    "aten.sym_stride.int": FOLDED,
}
# These write to an argument, and a backend gets a graph that is free of mutation.
FUNCTIONAL_FORMS = {
    "aten._native_batch_norm_legit.default": "aten._native_batch_norm_legit_functional.default",
    "aten.atan2.out": "aten.atan2.default",
    "aten.resize_.default": "aten.resize.default",
}
DIFFUSION = """
var_mean _unsafe_view arange bmm amax erf full _to_copy permute sum exp slice argmax unsqueeze index
_unsafe_index sqrt mm embedding reciprocal clone sin cos split group_norm layer_norm
scaled_dot_product_attention
"""


def core_overloads():
    names = [(each.name, each.overload_name) for each in torch._C._jit_get_all_schemas()]
    packets = [
        (getattr(torch.ops.aten, name[6:], None), form) for name, form in names if name[:6] == "aten::"
    ]
    ops = [getattr(packet, form or "default", None) for packet, form in packets]
    return {str(op) for op in ops if torch.Tag.core in getattr(op, "tags", ())}


def ops_of(case, traced):
    return set(map(op_of, capture(Target.checked(*case.sample(case.dtypes[0])), traced=traced).nodes))


def short_name(op):
    return op.removeprefix("aten.").split(".")[0]


def goals_met(ops, case):
    return ops | {(short_name(op), dtype) for op in ops for dtype in case.dtypes}


@pytest.fixture(scope="module")
def reached():
    """The dtypes of the cases whose exported graph, as a backend gets it, has each op.

    A trace takes a tenth of an export's time, so it picks the cases worth exporting. The suites export all.
    """
    wanted = {FUNCTIONAL_FORMS.get(op, op) for op in core_overloads() - set(UNREACHABLE)}
    wanted |= {(op, dtype) for op in (*DIFFUSION.split(), "getitem") for dtype in DTYPES}
    found = defaultdict(set)
    with contained(0):
        left = [(case, ops_of(case, traced=True)) for case in catalog.core_cases() if is_exported(case)]
        assert [case.id for case, ops in left if not ops.isdisjoint(UNREACHABLE)] == []
        # A trace has a clone where an export has `item`, `sym_size` or `resize`.
        left.sort(key=lambda pair: "aten.clone.default" not in pair[1])
        left = [(case, goals_met(ops, case)) for case, ops in left]
        while wanted and left:
            case, _ = left.pop(max(range(len(left)), key=lambda at: len(left[at][1] & wanted)))
            ops = ops_of(case, traced=False)
            wanted -= goals_met(ops, case)
            for op in ops:
                found[op].update(case.dtypes)
    return dict(found)


def test_every_core_overload_is_reached(reached):
    core = core_overloads()
    assert len(core) > 180
    assert sorted(op for op in core - set(UNREACHABLE) if FUNCTIONAL_FORMS.get(op, op) not in reached) == []
    assert set(UNREACHABLE).isdisjoint(reached)


def test_the_ops_of_stable_diffusion_are_reached_in_every_dtype(reached):
    dtypes = defaultdict(set)
    for op, some in reached.items():
        dtypes[short_name(op)] |= some
    assert [op for op in (*DIFFUSION.split(), "getitem") if not dtypes[op] >= set(DTYPES)] == []


def test_ids_are_plain_and_core_cases_need_no_extra():
    assert [case.id for case in catalog.all_cases() if not re.fullmatch(r"[\w-]+/[\w-]+", case.id)] == []
    assert [case.id for case in catalog.core_cases() if case.needs] == []


def bits(case, dtype):
    model, args = case.sample(dtype)
    weights = model.state_dict().values() if isinstance(model, torch.nn.Module) else ()
    return b"".join(
        each.flatten().contiguous().view(torch.uint8).numpy().tobytes() for each in (*args, *weights)
    )


def test_inputs_and_weights_owe_nothing_to_torch_and_its_generator():
    for case in catalog.core_cases():
        state = torch.get_rng_state()
        first = bits(case, case.dtypes[-1])
        assert torch.equal(state, torch.get_rng_state()), case.id
        torch.rand(1)
        assert bits(case, case.dtypes[-1]) == first, case.id


def test_the_streams_are_the_same_on_every_machine():
    """If this fails, recordings of the suites made elsewhere no longer fit."""
    names = ("log/ranges", "max/dim", "scatter/source", "where/nan-inf", "conv2d/batch-norm-relu")
    cases = {case.id: case for case in catalog.all_cases()}
    found = b"".join(bits(cases[name], dtype) for name in names for dtype in DTYPES)
    assert hashlib.sha256(found).hexdigest()[:16] == "7ecb34982e5c3ea9"


def test_a_repeated_id_is_refused():
    case = catalog.core_cases()[0]
    with pytest.raises(ValueError, match=f"used twice: {case.id}"):
        each_case([case, replace(case, dtypes=("float64",))])


def test_a_case_skips_without_its_package():
    case = replace(catalog.core_cases()[0], needs=("no_such_package",))
    (skip,) = [mark for mark in each_case([case]).args[1][0].marks if mark.name == "skip"]
    assert "pip install no_such_package" in skip.kwargs["reason"]


def test_listing_the_cases_imports_no_model_library():
    probe = (
        "import sys, suites.catalog; suites.catalog.all_cases(); "
        "sys.exit(bool({'diffusers', 'transformers', 'huggingface_hub'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", probe], cwd=ROOT).returncode == 0
