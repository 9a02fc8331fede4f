"""Quantised torch models, and callables that hide a session."""

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx

from numerics import compare, diagnose
from numerics.model.quantised.saturation import ORT_REMEDY, clamps_pairs
from tests.model.quantised.models import exported, mlp, outlier, quantised_file, rows, uneven_channels

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")


def _scaled(scale):
    return lambda model, args: lambda x: model(torch.fake_quantize_per_tensor_affine(x, scale, 0, -128, 127))


def _dynamic(skip=()):
    return lambda model, args: ao.quantize_dynamic(model, {"0", "2", "4"} - set(skip))


def _static(skip=()):
    def build(model, args):
        for name in {"0", "2", "4"} - set(skip):
            model.add_module(name, wrapper := ao.QuantWrapper(model.get_submodule(name)))
            wrapper.qconfig = ao.default_qconfig
        ao.prepare(model, inplace=True)(*args)
        return ao.convert(model)

    return build


def _written_out(skip=()):
    def rounded(x):
        scale = x.abs().max() / 127
        return (x / scale).round().clamp(-127, 127) * scale

    def build(model, args):
        for layer in map(model.get_submodule, {"0", "2", "4"} - set(skip)):
            layer.weight.data = rounded(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, given: rounded(*given))
        return model

    return build


@pytest.mark.parametrize("dtype", ["int8", None])
def test_a_scale_that_clips_is_named_with_its_line(dtype):
    found = diagnose(mlp(), rows()[0], build=_scaled(1e-3), dtype=dtype)
    (culprit,) = found.culprits
    assert (culprit.cause, culprit.module, culprit.confirmed) == ("clipping", "0", True)
    assert (culprit.file, culprit.line) == (__file__, _scaled.__code__.co_firstlineno + 1)
    assert "the range is -0.128 to 0.127" in culprit.evidence
    assert any("--dtype int8" in each for each in found.notes) == (dtype is None)


def test_a_scale_that_fits_passes():
    (result,) = compare(mlp(), rows()[0], build=_scaled(0.03), dtype="int8").results
    assert (result.verdict, result.dtype, result.outputs[0].conformant) == ("pass", "int8", True)


@pytest.mark.parametrize("quantiser", [_dynamic, _static, _written_out])
@pytest.mark.parametrize(
    ("make", "cause"), [(uneven_channels, "per_tensor_scale"), (outlier, "outlier_range")]
)
def test_quantising_again_without_the_named_modules_passes(quantiser, make, cause):
    model, (args,) = make(), rows()
    found = diagnose(model, args, build=quantiser(), dtype="int8")
    assert (cause, "2") in [(each.cause, each.module) for each in found.culprits]
    assert found.fix.verified
    assert "4" not in found.fix.skip
    assert compare(model, args, build=quantiser(found.fix.skip), dtype="int8").verdict == "pass"


def test_leaving_every_op_in_float_is_no_fix():
    model, (args,) = uneven_channels(), rows()
    found = diagnose(model, args, build=_dynamic(skip=("0", "4")), dtype="int8")
    assert (found.fix, found.culprits[0].module, found.culprits[0].confirmed) == (None, "2", True)
    assert "no fix was found: it passes only with every quantised op in float." in found.notes


def test_a_quantiser_after_a_layer_goes_only_if_that_layer_is_skipped():
    def builder(skip=()):
        def build(model, args):
            mapping = ao.QConfigMapping().set_global(ao.default_qconfig)
            for name in skip:
                mapping.set_module_name(name, None)
            (prepared := quantize_fx.prepare_fx(model, mapping, args))(*args)
            return quantize_fx.convert_to_reference_fx(prepared)

        return build

    model, (args,) = nn.Sequential(nn.Linear(32, 32), nn.Hardsigmoid(), nn.Linear(32, 8)).eval(), rows()
    model[0].bias.data[0], model[2].weight.data[:, 0] = 2000, 0
    found = diagnose(model, args, build=builder(), dtype="int8")
    assert (found.fix.verified, found.fix.skip[0]) == (True, "0")
    assert compare(model, args, build=builder(found.fix.skip), dtype="int8").verdict == "pass"


def test_many_samples_leave_room_for_others(policy_file):
    model, samples, build = outlier(), rows(8), _dynamic()
    first = diagnose(model, samples=samples, build=build, dtype="int8")
    assert (first.fix.skip, first.fix.minimal) == (("2",), True)
    tight = policy_file(f"[gate.int8]\nrelative_l2 = {1.01 * first.fix.after.relative_l2}")
    found = diagnose(model, samples=samples, build=build, dtype="int8", policy=tight)
    assert (len(found.fix.skip), found.fix.minimal) == (2, False)
    assert "need only 1 op in float" in found.notes[0]


def test_the_kernels_of_torch_are_held_to_their_operands():
    (result,) = compare(mlp(), rows()[0], build=_dynamic(), dtype="int8").results
    assert (result.verdict, result.outputs[0].conformant) == ("pass", True)


@pytest.mark.skipif(not clamps_pairs(), reason="needs AVX2 without VNNI")
def test_the_kernels_of_torch_saturate_without_a_reduced_range():
    def build(model, args):
        model = ao.QuantWrapper(model)
        model.qconfig = ao.QConfig(ao.MinMaxObserver, ao.default_weight_observer)
        ao.prepare(model, inplace=True)(*args)
        return ao.convert(model)

    found = diagnose(nn.Linear(32, 32).eval(), rows()[0], build=build, dtype="int8")
    assert (found.results[0].blame, found.culprits[0].cause) == ("runtime", "int16_saturation")


def test_the_fixture_takes_a_format(check_numerics):
    assert check_numerics(mlp(), rows()[0], build=_dynamic(), dtype="int8").dtype == "int8"


def test_a_fault_beside_quantisation_is_not_blamed_on_it():
    def build(model, args):
        return nn.Sequential(_dynamic()(model, args), nn.ReLU())

    found = diagnose(mlp(), rows()[0], build=build, dtype="int8")
    assert (found.verdict, found.fix) == ("fail", None)
    assert [(each.module, each.cause) for each in found.culprits] == [("1", "extra_op")]
    assert "more than quantisation" in found.notes[0]


def _in_a_session(way, folder):
    onnxruntime = pytest.importorskip("onnxruntime")

    def build(model, args):
        path = quantised_file(way, exported(model, args, folder / "float.onnx"), [args])
        session = onnxruntime.InferenceSession(path.read_bytes())
        return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])

    return build


def test_a_session_inside_a_callable_is_held_to_its_graph(tmp_path):
    (result,) = compare(mlp(), rows()[0], build=_in_a_session("reduced", tmp_path), dtype="int8").results
    assert (result.verdict, result.outputs[0].conformant) == ("pass", True)


@pytest.mark.skipif(not clamps_pairs(), reason="needs AVX2 without VNNI")
def test_saturation_inside_a_callable_is_named(tmp_path):
    found = diagnose(mlp(), rows()[0], build=_in_a_session("dynamic", tmp_path), dtype="int8")
    assert (found.culprits[0].cause, found.culprits[0].confirmed) == ("int16_saturation", True)
    assert ORT_REMEDY in found.notes[0]
