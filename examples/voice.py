"""Writes voice.onnx, a toy with the parts of a Piper voice: noise, rounded durations and a decoder."""

import numpy as np
import onnx

GRAPH = """<ir_version: 10, opset_import: ["": 17]>
voice (int64[1,N] input, int64[1] input_lengths, float[3] scales) => (float[1,T] output)
<int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] last = {1}, int64[2] row = {1, -1}> {
    ids = Squeeze(input, first)
    spoken = Slice(ids, first, input_lengths)
    noise_scale = Gather(scales, zero)
    length_scale = Gather(scales, one)
    usual = Gather(lengths, spoken)
    [stretch] exact = Mul(usual, length_scale)
    [durations] durations = Ceil(exact)
    whole = Cast<to = 7>(durations)
    ends = CumSum(whole, zero)
    total = ReduceSum<keepdims = 0>(whole)
    frames = Range(zero, total, one)
    column = Unsqueeze(frames, last)
    is_over = GreaterOrEqual(column, ends)
    over = Cast<to = 7>(is_over)
    places = ReduceSum<keepdims = 0>(over, last)
    phonemes = Gather(spoken, places)
    mean = Gather(sounds, phonemes)
    [noise] noise = RandomNormalLike(mean)
    breath = Mul(noise, noise_scale)
    latent = Add(mean, breath)
    [decoder] wave = MatMul(latent, decoder)
    [square] power = Mul(wave, wave)
    [mean] energy = ReduceMean<axes = [1]>(power)
    [root] loudness = Sqrt(energy)
    [level] even = Div(wave, loudness)
    limited = Tanh(even)
    output = Reshape(limited, row)
}"""

random = np.random.default_rng(0)
weights = {
    "lengths": np.append(random.integers(1, 6, 31) + 0.5, 3.0004),  # float16 takes the last for 3.
    "sounds": random.normal(size=(32, 16)),
    "decoder": 40 * random.normal(size=(16, 64)),
}
model = onnx.parser.parse_model(GRAPH)
model.graph.initializer.extend(
    onnx.numpy_helper.from_array(value.astype("float32"), name) for name, value in weights.items()
)
onnx.save(model, "voice.onnx")
