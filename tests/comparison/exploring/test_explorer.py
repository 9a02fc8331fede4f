import copy
import json
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import numerics
from benchmarks import hidden_faults, unseen_faults
from benchmarks.exploring import judged
from numerics.comparison.patterns import size_rule
from numerics.model.capture.copier import Copier
from numerics.model.program.sample import Sample

from ...doubles import honest


def result_of(model, *args, **options):
    (result,) = numerics.compare(model, args, **options).results
    return result


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", drawn(16, 16) / 4)

    def forward(self, x):
        hidden = x @ self.weight
        return hidden * (hidden.pow(2).mean(-1, keepdim=True) + 1e-4).rsqrt()


@pytest.mark.parametrize(
    ("name", "calls", "words"),
    [
        ("softmax_padded_with_zeros", 6, "x.shape[1] is not a multiple of 32"),
        ("softmax_with_no_maximum", 6, "times as large"),
        ("softmax_on_assumed_strides", 6, "x is transposed in memory"),
        ("last_token_by_counting", 8, "mask is padded on the left"),
        ("table_without_its_last_row", 6, "holds the last id of its table"),
        ("table_kept_from_the_first_call", 12, "after an earlier call on [2, 17]"),
        ("write_to_an_aliased_argument", 20, "change is the same tensor as state"),
        ("rounding_half_away", 10, "the operand of round reaches"),
        ("backward_past_a_clamp", 4, "times as large"),
    ],
)
def test_a_hidden_fault_is_found_and_replayed_and_its_twin_passes(name, calls, words, tmp_path):
    make = getattr(hidden_faults, name)
    result = judged(make, "faulty", explore=calls, found=tmp_path / "found")
    assert (result.verdict, result.blame) == ("fail", "runtime")
    assert any(words in found.inputs and words in found.reason for found in result.found)
    assert all((tmp_path / "found" / found.file).is_file() for found in result.found)
    assert judged(make, "faulty", samples=tmp_path / "found").verdict == "fail"
    sound = judged(make, "sound", explore=calls)
    assert (sound.verdict, sound.explored, sound.found) == ("pass", calls, ())


def test_an_axis_takes_the_size_of_another():
    result = judged(unseen_faults.axis_of_a_scale_guessed_from_its_length, "faulty", explore=60)
    assert result.found[0].inputs.startswith("x.shape[0] is 24")


def test_two_inputs_are_offset_in_opposite_ways():
    def floored(a, b):
        return (a * b).amax().clamp(min=-100)

    result = result_of(lambda a, b: (a * b).amax(), *drawn(2, 32), candidate=floored, explore=16)
    assert "up and down in turn" in result.found[0].inputs


def test_offsets_get_an_empty_sequence():
    result = judged(unseen_faults.empty_sequence_shifts_the_later_ones, "faulty", explore=6)
    assert "offsets has two equal neighbours" in result.found[0].inputs
    assert judged(unseen_faults.empty_sequence_shifts_the_later_ones, "sound").verdict == "pass"


def test_a_backward_gets_gaps_where_an_input_has_them():
    make = unseen_faults.backward_takes_its_gradient_as_contiguous
    assert "slice of longer rows" in judged(make, "faulty", explore=14).found[0].inputs
    assert judged(make, "sound", explore=14).verdict == "pass"


def test_a_write_to_an_input_fails_beside_an_error_that_is_not_sure():
    def writes_if_large(x):
        if x.abs().max() < 50:
            return x * 3
        result = x * 3 * (1 + 5e-7)
        x.zero_()
        return result

    result = result_of(lambda x: x * 3, drawn(8, 32), candidate=writes_if_large, explore=1)
    assert (result.verdict, result.blame) == ("fail", "runtime")


def test_a_seed_gives_the_same_calls_and_a_range_holds_for_all():
    def calls(seed):
        seen = []

        def spy(x):
            seen.append(x.clone())
            return x * 2

        ranges = {"x": (-3, 4), "x.shape[1]": (2, 9)}
        assert numerics.compare(
            lambda x: x * 2, drawn(2, 5), candidate=spy, explore=20, ranges=ranges, seed=seed
        )
        assert all(-3 <= x.min() <= x.max() <= 4 and 2 <= x.shape[1] <= 9 for x in seen)
        assert {2, 9} <= {x.shape[1] for x in seen}
        return [x.tolist() for x in seen]

    assert calls(0) == calls(0) != calls(1)


def test_an_overflow_beyond_the_samples_is_the_margin_and_inside_a_range_a_failure():
    x, options = drawn(4, 16), {"backends": "cpu", "dtype": "float16", "explore": 30}
    result = result_of(Norm(), x, **options)
    limit = 65504**0.5 / float((x @ Norm().weight).abs().max())
    assert result.verdict == "pass"
    assert 0.8 * limit < result.margin <= limit
    assert result.notes == (
        f"float16 holds until the inputs are {result.margin:g} times as large, when pow overflows",
    )
    assert result_of(Norm().half(), x.half(), **options).margin == result.margin
    ranged = result_of(Norm(), x, ranges={"x": (-1000, 1000)}, **{**options, "explore": 4})
    assert (ranged.verdict, ranged.blame) == ("fail", "precision")


def test_a_nan_inside_the_samples_own_range_fails():
    result = result_of(F.normalize, drawn(4, 8), backends="cpu", dtype="float16", explore=8)
    assert (result.verdict, result.blame) == ("fail", "precision")
    assert "zeros" in result.found[0].inputs


def test_a_diagnosis_goes_on_from_the_call_and_its_fix_is_explored():
    ranges = {"x": (-1000, 1000)}
    found = numerics.diagnose(Norm(), drawn(4, 16), backend="cpu", dtype="float16", explore=6, ranges=ranges)
    assert (found.verdict, found.culprits[0].cause) == ("fail", "overflow")
    assert found.results[0].found
    assert found.fix.verified
    assert found.fix.after.explored == 6


def test_a_build_for_one_shape_is_not_blamed_for_refusing_others():
    def fixed(x):
        assert x.shape == (4, 8)
        return x.tanh()

    result = result_of(torch.tanh, drawn(4, 8), candidate=fixed, explore=12)
    assert (result.verdict, result.explored) == ("pass", 12)
    assert result.skipped > 0
    assert result_of(torch.tanh, drawn(4, 8), backends=honest, explore=12).verdict == "pass"


def test_an_error_on_ordinary_values_is_no_pass():
    def fussy(x):
        assert x.any(-1).all()
        return x.tanh()

    result = result_of(torch.tanh, drawn(4, 8), candidate=fussy, explore=12)
    assert (result.verdict, [claim.item for claim in result.unchecked]) == ("inconclusive", ["explore"])


def test_saved_outputs_cannot_be_explored(tmp_path):
    torch.save(drawn(4).tanh(), tmp_path / "out.pt")
    result = result_of(torch.tanh, drawn(4), candidate=tmp_path / "out.pt", explore=5)
    assert (result.verdict, result.explored, result.unchecked[0].item) == ("inconclusive", 0, "explore")


def test_a_result_that_pytorch_leaves_open_is_no_failure():
    def saturating(x):
        return x.double().clamp(-(2**31), 2**31 - 1).int()

    assert result_of(lambda x: x.int(), 1e8 * drawn(8), candidate=saturating, explore=6).verdict == "pass"


def test_a_coordinate_with_too_many_reflections_to_count_is_no_failure():
    pair = unseen_faults.coordinates_reflected_only_once()
    image, grid = pair.args
    options = {"candidate": lambda grid: pair.sound(image, grid), "ranges": {"grid": (-1e25, 1e25)}}
    result = result_of(lambda grid: pair.model(image, grid), grid, explore=4, **options)
    assert (result.verdict, result.skipped > 0) == ("pass", True)


def test_each_call_of_a_model_with_state_starts_afresh():
    model = nn.BatchNorm1d(4)
    before = copy.deepcopy(model.state_dict())
    result = result_of(model, drawn(8, 4), build=lambda model, args: model, explore=6)
    assert (result.verdict, result.explored) == ("pass", 6)
    torch.testing.assert_close(model.state_dict(), before)


def test_a_command_is_explored(tmp_path):
    (tmp_path / "run.py").write_text(
        "import sys, pathlib, numpy as np\n"
        "for file in pathlib.Path(sys.argv[1]).iterdir():\n"
        "    np.savez(pathlib.Path(sys.argv[2], file.name), np.load(file)['x'].clip(-50, 50) * 2)\n"
    )
    command = f"cmd:{sys.executable} {tmp_path / 'run.py'} {{inputs}} {{outputs}}"
    result = result_of(lambda x: x * 2, drawn(1), candidate=command, explore=4)
    assert (result.verdict, len(result.found)) == ("fail", 1)


def test_an_input_reaches_a_candidate_as_it_lies_in_memory():
    expanded, inner = Copier().sample(Sample((drawn(1, 3).expand(4, 3), drawn(3, 2)[1]))).args
    assert (expanded.stride(), inner.storage_offset(), inner.tolist()) == ((0, 1), 2, drawn(3, 2)[1].tolist())


def test_a_size_that_a_range_asks_for_may_not_be_refused():
    def short(x):
        return x * torch.full((8,), 2.0)[torch.arange(len(x))]

    result = result_of(lambda x: x * 2, drawn(4), candidate=short, explore=3, ranges={"x.shape[0]": (1, 64)})
    assert (result.verdict, result.unchecked[0].item) == ("inconclusive", "explore")


def test_made_up_calls_keep_to_a_range():
    options = {"candidate": lambda x: x.clamp(min=1).log(), "explore": 2, "ranges": {"input": (1, 2)}}
    assert result_of(lambda input: input.log(), torch.linspace(1, 2, 9), **options).verdict == "pass"


def test_either_slope_of_a_kink_is_right():
    result = result_of(
        nn.ReLU(), drawn(4, 4), candidate=lambda x: x.where(x >= 0, 0), gradients=True, explore=4
    )
    assert (result.verdict, result.skipped > 0) == ("pass", True)


def test_a_file_that_leaves_a_size_open_must_take_it(tmp_path):
    import onnx.parser

    text = """<ir_version: 9, opset_import: ["": 19]>
    g (float[n, 4] x) => (float[m] y) <int64[1] s = {8}> {y = Reshape(x, s)}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    result = result_of(
        lambda x: x.flatten(), drawn(2, 4), candidate=tmp_path / "m.onnx", backends="cpu", explore=12
    )
    assert (result.verdict, result.blame, result.found[0].inputs) == (
        "fail",
        "export",
        "x.shape[0] is not 2 (x [1, 4])",
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"explore": -1}, "whole number"),
        ({"ranges": {"x": (0, 1)}}, "Add --explore"),
        ({"explore": 1, "ranges": ["x=1"]}, "x=0:255"),
        ({"explore": 1, "ranges": {"x": (2, 1)}}, "the lower first"),
        ({"explore": 1, "ranges": {"y": (0, 1)}}, 'unknown input tensor "y"'),
        ({"explore": 1, "ranges": {"x.shape[2]": (1, 4)}}, "has shape"),
        ({"explore": 1, "ranges": {"x.shape[1]": (1, 4)}}, "takes no other size"),
        ({"explore": 1, "found": __file__}, "no folder"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(numerics.NumericsError, match=words):
        numerics.compare(Norm(), drawn(4, 16), **options)


@pytest.mark.parametrize(
    ("bad", "good", "rule"),
    [
        ({1, 3, 16, 63, 65}, {32, 64, 128}, "not a multiple of 32"),
        ({17, 18, 32}, {1, 10, 16}, "17 or more"),
        ({1, 3, 9}, {2, 4, 8}, "odd"),
        ({1, 3, 9, 16}, {8}, "not 8"),
        ({65, 66, 160}, {1, 3, 64, 128}, "65 or more, and not a multiple of 64"),
        ({1}, {2, 3}, None),
    ],
)
def test_sizes_in_words(bad, good, rule):
    assert size_rule(bad, good) == rule


def test_the_command_reports_it_and_a_plain_pass_names_it(cli, tmp_path):
    (tmp_path / "m.py").write_text(
        "import torch\ndef make():\n    return torch.nn.Softmax(-1), (torch.ones(2, 3),)\n"
    )
    target, report = f"{tmp_path / 'm.py'}:make", tmp_path / "r.json"
    assert "--explore" in cli("compare", target).out
    assert cli("compare", target, "--explore", "3", "--range", "input=0:9", "--json", report).status == 0
    (result,) = json.loads(report.read_text())["results"]
    assert (result["explored"], result["found"], result["margin"]) == (3, [], None)
