"""TensorRT's builder flags. They keep their defaults, but for those that the policy asks to change."""

from numerics.model.program.nodes import op_of, site_of
from numerics.model.program.program import Program
from numerics.policy.ops import families, family, op_class
from numerics.runners.backends.base import Job
from numerics.runners.backends.options import RuntimeFlags

PRODUCTS = ("matmul", "convolution", "attention")
_MADE_OF_MATMULS = families("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")


def build_flags(options: RuntimeFlags) -> dict[str, bool]:
    """TF32 is on unless it is cleared. Without STRICT_NANS, `0 * x` may be folded and hide a NaN."""
    return {"TF32": options.tf32, "STRICT_NANS": options.strict_nans}


def departures(job: Job) -> list[str]:
    """The settings that a user's own build needs in order to compute as ours does."""
    changed = {
        "BuilderFlag.TF32 cleared (trtexec --noTF32)": not job.options.tf32
        and computes(job.program, PRODUCTS, "float32"),
        "BuilderFlag.STRICT_NANS set": job.options.strict_nans,
    }
    return [setting for setting, is_changed in changed.items() if is_changed]


def computes(program: Program, classes: tuple[str, ...], dtype: str) -> bool:
    """Whether the program has an op of one of these classes in this dtype."""
    ops = {op_of(node) for node in program.ops() if site_of(node).dtype == dtype}
    return any(("matmul" if family(op) in _MADE_OF_MATMULS else op_class(op)) in classes for op in ops)
