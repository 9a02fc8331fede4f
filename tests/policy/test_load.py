import re
import subprocess
import sys

import pytest
import torch

from numerics import NumericsError, load_policy
from numerics.policy.ops import op_class, op_name
from numerics.policy.schema import TABLES, PolicyFile, shipped_policies
from tests.doubles import ROOT

EVERY_KEY = ROOT / "tests" / "policy" / "schema-1.toml"
SUMS = ["sum", "mean", "var", "std", "layer_norm", "group_norm", "linalg_vector_norm", "softmax", "cumsum"]
SUMS += ["matmul", "linear", "conv2d", "scaled_dot_product_attention"]


@pytest.mark.parametrize("op", SUMS)
def test_default_accumulators(op):
    policy = load_policy("default")
    dtypes = ("float16", "bfloat16", "float32", "float64")
    assert [policy.accumulation(op, each).value for each in dtypes] == [*["float32"] * 3, "float64"]


def test_relaxed_changes_only_products():
    policy = load_policy("relaxed")
    assert policy.accumulation(torch.ops.aten.mm.default, torch.half).value == "float16"
    assert policy.accumulation("mean", "float16").value == "float32"
    assert policy.tolerance("conv2d", "float32").tf32
    assert not load_policy("strict").tolerance("conv2d", "float32").tf32


def test_every_core_op_has_a_class():
    names = [
        n.removeprefix("aten::") for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::")
    ]
    ops = [
        getattr(getattr(torch.ops.aten, n.partition(".")[0]), n.partition(".")[2] or "default") for n in names
    ]
    core = [str(op) for op in ops if torch.Tag.core in op.tags]
    assert len(core) >= 191
    assert [op for op in core if op_class(op) is None] == []


def test_an_op_without_a_class_has_no_tolerance():
    assert load_policy("default").tolerance("linalg_eig", "float32").kind == "unclassified"


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("mean", "aten.mean"),
        (" Aten.MEAN.Dim ", "aten.mean.dim"),
        ("torch.ops.aten.mean", "aten.mean"),
        ("aten::sum.dim_intlist", "aten.sum.dim_IntList"),
        ("torch.nn.functional.layer_norm", "aten.layer_norm"),
        ("torch.linalg.vector_norm", "aten.linalg_vector_norm"),
        ("mylib.fused_op", "mylib.fused_op"),
        (torch.ops.aten.mean, "aten.mean"),
        (torch.ops.aten.mean.dim, "aten.mean.dim"),
        (torch.mean, "aten.mean"),
    ],
)
def test_op_spellings(spelling, name):
    assert op_name(spelling) == name


def test_precedence(policy_file):
    policy = load_policy(
        policy_file("""
[[rule]]
name = "module"
module = "encoder.*.attn"
ulp = 6
[[rule]]
name = "overload"
op = "aten.mean.dim"
ulp = 5
[[rule]]
name = "op-and-backend"
op = "mean"
backend = "mlir"
ulp = 4
[[rule]]
name = "earlier"
op = "mean"
atol = 1
[[rule]]
name = "op"
op = "mean"
ulp = 3
[[rule]]
name = "class"
class = "reduction"
dtype = "half"
ulp = 2
""")
    )

    def winner(op, **where):
        return policy.tolerance(op, "float16", **where).origin.rule

    assert winner("mean.dim", module="encoder.3.attn.q") == 'rule "module"'
    assert winner("mean.dim", backend="mlir", module="encoder.3.mlp") == 'rule "overload"'
    assert winner("mean.default", backend="mlir") == 'rule "op-and-backend"'
    assert winner("mean.default", backend="cpu") == 'rule "op"'
    assert winner("sum") == 'rule "class"'
    assert policy.tolerance("mean", "float16").atol == 0
    assert policy.tolerance("sum", "float32").origin.file == "policies/default.toml"


def test_the_extending_file_wins_and_is_remembered(policy_file):
    policy_file('[[rule]]\nop = "sum.default"\naccumulate = "float16"', "base.toml")
    path = policy_file('extends = "base.toml"\n\n[[rule]]\nclass = "reduction"\naccumulate = "double"')
    decision = load_policy(path).accumulation("sum.default", "float16")
    assert (decision.value, decision.origin.file, decision.origin.line) == ("float64", str(path), 4)


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "latin-1"]
)
def test_files_as_people_save_them(tmp_path, encoding):
    text = '# café\r\nSchema = 1\r\nEXTENDS = " Strict"\r\n[Gate.FP16]\r\nRelative-L2 = 0.5\r\n[[Rule]]\r\n'
    text += 'Op = "torch.ops.aten.MEAN"\r\nDType = ["Half", "torch.bfloat16"]\r\nAccumulate = "F64"\r\n'
    (tmp_path / "p.toml").write_bytes(text.encode(encoding))
    policy = load_policy(tmp_path / "p.toml")
    assert policy.accumulation("mean", "bf16").value == "float64"
    assert policy.accumulation("mean", "bf16").origin.line == 6
    assert policy.tables["gate.float16.relative_l2"].value == 0.5


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[[rule]]\nop = "mean"\nrtoll = 1', [":4 rule 1", 'Did you mean "rtol"']),
        ('[[rule]]\nulp = 1\n[[rule]]\nop = ["sum", "aten.meen"]\nulp = 1', [":5 rule 2", '"aten.mean"']),
        ('[[rule]]\nop = "aten.mean.dimm"\nulp = 1', ['"aten.mean.dim"']),
        ('[[rule]]\nop = "atn.mean"\nulp = 1', ['"aten.mean"']),
        ('[[rule]]\ndtype = "flaot16"\nulp = 1', [":3", '"float16"']),
        ('[[rule]]\nclass = "reductions"\nulp = 1', ['"reduction"']),
        ('[[rule]]\nbackend = "inductr"\nulp = 1', ['"inductor"']),
        ("[gate.float61]\ncosine = 0.5", [":2", 'Did you mean "float']),
        ("[gate.float16]\ncosin = 0.5", [":3 [gate.float16]", '"cosine"']),
        ('extend = "strict"', [":2", '"extends"']),
        ('extends = "strikt"', [":2", '"strict"']),
        ("[[rule]]\nrtol = nan", ["finite"]),
        ("[[rule]]\nrtol = -1", ["greater than or equal to 0"]),
        ('[[rule]]\nop = "mean"', ["sets nothing"]),
        ('[[rule]]\ncompute = "float32"', ['role = "apply"']),
        ("[rule]\nulp = 1", ["[[rule]]"]),
        ("[[rule]\n", ["not valid TOML", "line 2"]),
        pytest.param("x = " + "[" * 5000, [":2", "32 levels"], id="brackets"),
        pytest.param("a." * 1_000_000 + "a = 1", ["32 levels"], id="dotted-key"),
        pytest.param("#" * 2**22, ["4 MiB"], id="size"),
        pytest.param("[[rule]]\n" * 20_001, ["20,000 rules"], id="rules"),
        pytest.param("[[rule]]\nop = '" + "a" * 5000 + "'", ["4,096 characters"], id="text"),
        pytest.param("[[rule]]\nop = [" + "'meen', " * 50_000 + "]", ["and more"], id="many-slips"),
        ('extends = "~nobody-here/a.toml"', ["no policy file"]),
        ("[gate.half]\ncosine = 0.5\n[gate.fp16]\ncosine = 0.9", ['"float16" is given twice']),
        ('[coverage]\nforbid_fallback = ["meen"]', [":3 [coverage]", '"aten.mean"']),
        ('[lint.severity]\nf64-upcats = "off"', [":3 [lint.severity]", 'Did you mean "f64-upcast"']),
        ('[lint.severity]\nf64-upcast = "warn"', ['Did you mean "warning"']),
        ('[[lint.suppress]]\nreason = "x"\nrule = "needles-f64"', [":4 suppression 1", '"needless-f64"']),
        ('[[lint.suppress]]\nreason = "x"\nop = "aten.meen"', ['"aten.mean"']),
        ('[[lint.suppress]]\nrule = "f64-upcast"\nreason = " "', [":2", "needs a reason"]),
        ('[[lint.suppress]]\nreason = "x"', ["every finding"]),
        ('[lint.suppress]\nreason = "x"', ["[[lint.suppress]]"]),
    ],
)
def test_errors_name_the_place_and_the_remedy(policy_file, text, words):
    path = policy_file(text)
    with pytest.raises(NumericsError) as error:
        load_policy(path)
    assert [word for word in [str(path), *words] if word not in str(error.value)] == []


@pytest.mark.parametrize(
    ("text", "word"), [("", "empty"), ("schema = 2", "upgrade"), ('extends = "strict"', "schema")]
)
def test_the_version_is_required(tmp_path, text, word):
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(NumericsError, match=word):
        load_policy(tmp_path / "p.toml")


def test_a_cycle_is_an_error_and_a_diamond_is_not(policy_file):
    policy_file('extends = "a.toml"', "b.toml")
    with pytest.raises(NumericsError, match="cycle"):
        load_policy(policy_file('extends = "b.toml"', "a.toml"))
    assert len(load_policy(policy_file('extends = ["strict", "relaxed"]')).files) == 4


def test_pasted_text_is_mended_outside_strings(policy_file):
    text = (
        'description = "True\u00a0\u201cas is\u201d"\nextends\u00a0=\u00a0\u201cstrict\u201d\n'
        + " " * 100_000
    )
    policy = load_policy(
        policy_file(text + '\n[[rule]]\nbackend = " SIM:TensorRT"\ntf32 = True # TRUE\n\x1a')
    )
    assert policy.description == "True\u00a0\u201cas is\u201d"
    assert "policies/strict.toml" in policy.files
    assert policy.tolerance("mm", "float32", backend="sim:tensorrt").tf32


def test_every_key_of_schema_1_still_opens(cli):
    written = set(re.findall(r"\w+(?= =|\]|\.)", EVERY_KEY.read_text()))
    assert {key for table in (PolicyFile, *TABLES.values()) for key in table.accepted_keys()} - written == {
        "strict_nans"  # It came after that file's release.
    }
    policy = load_policy(EVERY_KEY)
    assert policy.tables["coverage.forbid_fallback"].value == ("aten.matmul",)
    assert policy.class_of("library.fused.default") == "pointwise"
    shown = cli("policy", "show", EVERY_KEY)
    assert "lint.severity.f64-upcast" in shown.out
    assert "It runs once." in shown.out
    assert shown.json["suppressions"][0]["origin"]["line"] == 29


def test_lint_settings_are_inherited_with_their_origins(policy_file):
    entry = '[[lint.suppress]]\nreason = "{}"\nrule = "F64_Upcast"\n'
    base = policy_file(
        '[lint.severity]\nf64-upcast = "off"\nunfused-log = "Note"\n' + entry.format("a"), "b.toml"
    )
    policy = load_policy(
        policy_file('extends = "b.toml"\nlint.severity.F64_upcast = "warning"\n' + entry.format("b"))
    )
    assert (policy.severity("f64-upcast").value, policy.severity("f64-upcast").origin.line) == ("warning", 3)
    assert (policy.severity("unfused-log").value, policy.severity("unfused-log").origin.file) == (
        "note",
        str(base),
    )
    assert policy.severity("needless-f64").origin is None
    assert [each.reason for each in policy.suppressing("f64-upcast")] == ["b", "a"]
    assert policy.suppressing("needless-f64") == []


@pytest.mark.parametrize(
    ("key", "pattern", "hit", "miss"),
    [
        ("op", "layer_norm", "aten.native_layer_norm.default", "aten.group_norm.default"),
        ("op", "aten::mean", "aten.mean.dim", "aten.nanmean.default"),
        ("op", "cast", "onnx.Cast", "onnx.CastLike"),
        ("op", "arith.*", "arith.extf", "linalg.generic"),
        ("op", "aten::Int", "aten.Int.Tensor", None),
        ("module", "encoder.*.norm", "encoder.3.norm.inner", "encoder.3.normal"),
        ("file", "models/rope.py", "/home/a/models/rope.py", "/home/a/my_models/rope.py"),
        ("file", "./vendor/", "vendor/deep/net.py", "vendored/net.py"),
        ("file", "*.onnx", "build/net.onnx", "net.onnx.py"),
    ],
)
def test_what_a_suppression_selects(policy_file, key, pattern, hit, miss):
    policy = load_policy(policy_file(f'[[lint.suppress]]\nreason = "x"\n{key} = "{pattern}"'))
    for value, count in ((hit, 1), (miss, 0)):
        where = {"files": [value]} if key == "file" else {key: value}
        assert len(policy.suppressing("f64-upcast", **where)) == count


def test_commands(cli, tmp_path):
    path = tmp_path / "ours.toml"
    assert cli("policy", "init", path).status == 0
    assert cli("policy", "init", path).status == 2
    assert cli("policy", "check", path, *shipped_policies()).status == 0
    assert cli("policy", "diff", "default", path).json["changes"] == []
    lines = path.read_text().splitlines()
    path.write_text(
        "\n".join(
            line[2:] if ("=" in line[2:] and line[0] == "#") or line[:3] == "# [" else line for line in lines
        )
    )
    changes = cli("policy", "diff", "default", path).json["changes"]
    assert {(each["key"], each["after"]) for each in changes} == {
        ("relative_l2", 5e-3),
        ("rtol", 1e-5),
        ("compute (apply)", "float32"),
    }
    assert "accumulate-in-float32" in cli("policy", "show", path).out
    shown = cli("policy", "explain", "mm", "--dtype", "half", "--policy", "relaxed").out
    assert "policies/relaxed.toml" in shown
    assert "over policies/default.toml" in shown
    assert "has no class" in cli("policy", "explain", "linalg_eig").out


def test_policy_commands_do_not_import_torch():
    code = "import sys, numerics.cli\ntry: numerics.cli.main(['policy', 'check', sys.argv[1]])\n"
    code += "except SystemExit as stop: sys.exit(stop.code or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, EVERY_KEY]).returncode == 0
