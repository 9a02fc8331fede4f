"""Files that draw noise, and whose length follows from a rounded duration or a threshold."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from numerics import compare, diagnose
from numerics.onnx.model import OnnxModel
from tests.comparison.models import result
from tests.onnx_files import parsed

VOICE = """(float[N] x) => (float[T] audio) <float stretch = {STRETCH}, float gain = {GAIN}, int64 zero = {0},
        int64 one = {1}, int64[1] last = {1}, int64[1] first = {0}, float quiet = {0.1}> {
    [stretch] w = Mul(x, stretch)
    [round] durations = ROUND(w)
    ends = CumSum(durations, zero)
    total = ReduceSum<keepdims = 0>(durations)
    count = Cast<to = 7>(total)
    frames = Range(zero, count, one)
    times = Cast<to = 1>(frames)
    column = Unsqueeze(times, last)
    [done] is_done = GreaterOrEqual(column, ends)
    done = Cast<to = 7>(is_done)
    phoneme = ReduceSum<keepdims = 0>(done, last)
    tone = Gather(x, phoneme)
    [noise] noise = RandomNormalLike(tone)
    breath = Mul(noise, quiet)
    mixed = Add(tone, breath)
    [loud] loud = Mul(mixed, gain)
    [square] power = Mul(loud, loud)
    [root] size = Sqrt(power)
    [scale] audio = Div(size, gain)
}"""
DETECTOR = """(float[N] x) => (float[1,K] found) <float threshold = {THRESHOLD}> {
    scores = Sigmoid(x)
    [threshold] kept = Greater(scores, threshold)
    places = NonZero(kept)
    found = Gather(scores, places)
}"""
NOISY = """(float[N,M] x, float ratio, bool training) => (float[N,M] y, bool[N,M] mask) {
    normal = RandomNormalLike<mean = 1.0, scale = 2.0>(x)
    uniform = RandomUniform<shape = [8], low = -1.0, high = 3.0>()
    chance = Sigmoid(x)
    coins = Bernoulli(chance)
    sum = Sum(x, normal, uniform, coins)
    y, mask = Dropout(sum, ratio, training)
}"""


def voice(path, stretch=1, gain=1, rounding="Ceil"):
    return parsed(
        path, VOICE.replace("STRETCH", str(stretch)).replace("GAIN", str(gain)).replace("ROUND", rounding)
    )


def phonemes(close=3.0004):
    """float16 takes `close` for 3."""
    return torch.tensor([1.3, 2.6, close, 1.5, 4.2, 2.4, 3.7, 1.8])


def test_a_runtime_draws_what_the_truth_does(tmp_path):
    model = OnnxModel.read(parsed(tmp_path / "noisy.onnx", NOISY))
    feeds = {"x": torch.randn(9000, 8), "ratio": torch.tensor(0.25), "training": torch.tensor(True)}
    drawn = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        ours = model(**feeds)
        session = onnxruntime.InferenceSession(model.sharing_draws(seed))
        y, mask = session.run(["y", "mask"], {name: value.numpy() for name, value in feeds.items()})
        np.testing.assert_allclose(y, ours["y"], atol=1e-5)
        np.testing.assert_array_equal(mask, ours["mask"])
        assert (mask.mean(), y[mask].std() * 0.75) == pytest.approx((0.75, 2.6), rel=0.15)
        drawn.append(y)
    assert not np.allclose(*drawn)


def test_a_voice_passes_on_a_runtime_at_its_real_settings(tmp_path):
    found = compare(voice(tmp_path / "voice.onnx"), phonemes(), backends="onnxruntime")
    assert found.verdict == "pass", found.results[0].reason
    assert "flips" not in found.results[0].details


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
def test_a_flipped_duration_is_reported_and_held(tmp_path, backend):
    original, half = voice(tmp_path / "voice.onnx"), tmp_path / "half.onnx"
    diagnose(original, phonemes(2.5), backend="cpu", dtype="float16", fix=half)
    found = result(original, phonemes(3.00001), candidate=half, backends=backend, metrics="spectral<1")
    if backend == "cpu":
        (flip,) = found.details["flips"]
        assert (flip["decision"], flip["index"], flip["outcome"], flip["expected_outcome"]) == (
            "Ceil round",
            (2,),
            3,
            4,
        )
        assert flip["margin"] == pytest.approx(1e-5, rel=0.05)
        assert "held as the truth took it" in found.notes[0]
    assert found.verdict == "pass", found.reason


@pytest.mark.parametrize("fault", [{"stretch": 1.2}, {"rounding": "Floor"}, {"rounding": "Round"}])
def test_holding_hides_no_fault_of_the_durations(tmp_path, fault):
    original, wrong = voice(tmp_path / "voice.onnx"), voice(tmp_path / "wrong.onnx", **fault)
    found = result(original, phonemes(), candidate=wrong, backends="cpu")
    assert (found.verdict, found.blame) == ("fail", "export")
    assert found.notes[0].startswith("Ceil round decides otherwise") == ("rounding" in fault)


def test_a_trace_that_flips_in_float32_follows_the_truth(tmp_path):
    x = phonemes(np.float32(3) / np.float32(1.1))
    assert (x[2] * 1.1).ceil() != (x[2].double() * float(np.float32(1.1))).ceil()
    found = result(voice(tmp_path / "voice.onnx", stretch=1.1), x, backends="onnxruntime")
    assert found.verdict == "pass", found.reason
    assert found.details["flips"][0]["count"] == 1


def test_a_fix_mends_the_fault_behind_a_flip_and_keeps_the_noise(tmp_path):
    original, fixed = voice(tmp_path / "voice.onnx", gain=200), tmp_path / "fixed.onnx"
    found = diagnose(original, phonemes(), backend="cpu", dtype="float16", fix=fixed)
    assert found.fix.verified, found.notes
    assert {op.node for op in found.fix.ops} == {"square", "root"}
    kinds = {node.op_type for node in onnx.load(fixed).graph.node}
    assert {"RandomNormalLike", "Ceil"} <= kinds
    assert "Mod" not in kinds


def scores():
    return torch.tensor([2.0, -1.0, 1e-4, 0.3, -3.0, 1.5])


@pytest.mark.parametrize(("threshold", "verdict"), [(0.5, "pass"), (0.6, "fail")])
def test_a_detection_at_the_threshold_is_held_and_another_threshold_is_not(tmp_path, threshold, verdict):
    original, other = (
        parsed(tmp_path / f"{index}.onnx", DETECTOR.replace("THRESHOLD", str(value)))
        for index, value in enumerate((0.5, threshold))
    )
    options = {"candidate": other} if verdict == "fail" else {"dtype": "float16"}
    found = result(original, scores(), backends="cpu", **options)
    assert (found.verdict, "flips" in found.details) == (verdict, verdict == "pass")


def test_a_torch_detector_is_held_too():
    found = result(lambda x: x[x.sigmoid() > 0.5] * 3, scores(), backends="cpu", dtype="float16")
    assert found.verdict == "pass", found.reason
    assert "shape [3] in place of [4]" in found.notes[0]


def test_a_torch_voice_is_held_too():
    def speak(x):
        tone = x.repeat_interleave(x.ceil().long())
        return tone + 0.1 * torch.randn(len(tone))

    found = result(speak, phonemes(), backends="cpu", dtype="float16")
    assert found.verdict == "pass", found.reason
    assert found.details["flips"][0]["index"] == (2,)


def test_a_suppression_is_held(tmp_path):
    graph = """(float[1,3,4] boxes, float[1,1,3] x) => (float[K,4] found) <int64[1] most = {9},
            float[1] overlap = {0.5}, float[1] least = {0.5}, int64 two = {2}, int64[1] first = {0}> {
        scores = Sigmoid(x)
        [suppress] rows = NonMaxSuppression(boxes, scores, most, overlap, least)
        places = Gather<axis = 1>(rows, two)
        all = Squeeze(boxes, first)
        found = Gather(all, places)
    }"""
    boxes = torch.tensor([[[0.0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]])
    file, x = parsed(tmp_path / "detector.onnx", graph), torch.tensor([[[2.0, 1e-4, 1.0]]])
    found = result(file, (boxes, x), backends="cpu", dtype="float16")
    assert found.verdict == "pass", found.reason
    assert "NonMaxSuppression suppress flipped 1 of 3" in found.notes[0]


def test_a_quantised_voice_is_judged_beyond_its_length(tmp_path):
    original = voice(tmp_path / "voice.onnx")
    text = VOICE.replace("STRETCH", "1").replace("GAIN", "1").replace("ROUND", "Ceil")
    text = text.replace("float quiet", "float step = {0.03125}, uint8 offset = {0}, float quiet").replace(
        "[stretch] w = Mul(x, stretch)",
        "q = QuantizeLinear(x, step, offset) r = DequantizeLinear(q, step, offset) w = Mul(r, stretch)",
    )
    quantised = parsed(tmp_path / "int8.onnx", text)
    found = result(original, phonemes(3.01), candidate=quantised, backends="onnxruntime")
    assert (found.dtype, found.verdict) == ("int8", "pass"), found.reason
    assert found.details["flips"][0]["margin"] == pytest.approx(0.01, rel=0.01)


def test_a_backend_that_loses_a_detection_is_not_excused_by_a_flip():
    def losing(graph, inputs):
        return lambda *given: [value[:-1] if value.numel() < 6 else value for value in graph(*given)]

    found = result(lambda x: x[x.sigmoid() > 0.5] * 3, scores(), backends=losing, dtype="float16")
    assert found.verdict == "fail"


def test_a_call_after_one_that_flipped_has_its_own_sizes():
    def speak(x):
        tone = x.repeat_interleave(x.ceil().long())
        return tone + 0.1 * torch.randn_like(tone)

    samples = [(phonemes(),), (phonemes(3.5),)]
    found = result(speak, phonemes(), samples=samples, backends="cpu", dtype="float16")
    assert found.verdict == "pass", found.reason


def test_a_flip_is_held_where_the_trace_keeps_the_length(tmp_path):
    graph = """(float[N] x) => (float[T] audio) <float zero = {0}, float one = {1}> {
        durations = Ceil(x)
        total = ReduceSum<keepdims = 0>(durations)
        times = Range(zero, total, one)
        audio = Sin(times)
    }"""
    found = result(parsed(tmp_path / "tone.onnx", graph), phonemes(), backends="cpu", dtype="float16")
    assert found.verdict == "pass", found.reason
    assert found.details["flips"][0]["index"] == (2,)


def test_a_mask_before_the_durations_does_not_take_their_place(tmp_path):
    graph = VOICE.replace("STRETCH", "1").replace("GAIN", "1").replace("ROUND", "Ceil")
    masked = """inside = Greater(x, quiet)
        places = NonZero(inside)
        chosen = Gather(x, places)
        row = Squeeze(chosen, first)
        [stretch] w = Mul(row, stretch)"""
    path = parsed(tmp_path / "voice.onnx", graph.replace("[stretch] w = Mul(x, stretch)", masked))
    diagnose(path, phonemes(2.5), backend="cpu", dtype="float16", fix=(half := tmp_path / "half.onnx"))
    found = result(path, phonemes(), candidate=half, backends="cpu")
    assert found.verdict == "pass", found.reason
    assert found.details["flips"][0]["index"] == (2,)
