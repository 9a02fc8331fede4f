import pytest
import torch
from torch import nn

from examples.models import outlier
from numerics import NumericsError, apply_policy, diagnose, measure
from tests.doubles import require


def test_a_fixed_model_exports_to_onnx_with_its_casts(tmp_path):
    require("onnxruntime")
    model, args = outlier()
    (tmp_path / "fix.toml").write_text(diagnose(model, args, dtype="float16").fix.policy)
    mended = apply_policy(model, args, tmp_path / "fix.toml", dtype="float16")
    exported = torch.onnx.export(mended, (args[0].half(),), dynamo=True, verbose=False)
    assert {node.outputs[0].dtype.name for node in exported.model.graph if node.op_type == "ReduceMean"} == {
        "FLOAT",
        "FLOAT16",
    }
    assert measure(exported(args[0].half())[0], model(*args)).relative_l2 < 1e-2


def test_apply_policy_keeps_the_signature_the_structure_and_the_state(policy_file):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x, *, shift):
            self.calls += 1
            return {"y": [(x * x).mean() + shift + self.calls], "note": "kept"}

    policy = policy_file('[[rule]]\nrole = "apply"\nop = ["mul", "mean"]\ncompute = "float32"')
    x, shift = torch.tensor([300.0, 0.0]), torch.ones(1)
    mended = apply_policy(Model(), (x,), policy, dtype="half", kwargs={"shift": shift})
    assert mended(x, shift=shift) == {"y": [torch.tensor([45002.0]).half()], "note": "kept"}
    mended(shift=shift, x=x)
    assert next(mended.buffers()) == 2
    with pytest.raises(NumericsError, match=r"shape \[2\], \[1\], and got \[3\], \[1\]. Use numerics.patch"):
        mended(torch.ones(3), shift=shift)
