"""What to do about a flagged test."""

from numerics._support.formats.floats import HALVES
from numerics.policy.ops import SUMMING, family, op_class
from numerics.runners.simulation.interception import Use

_DERIVE = "compare with a float64 reference by numerics.assert_close(actual, expected, op={name!r}, args=...)"


def remedy(use: Use, reordered: bool = False) -> str:
    name, kind = family(use.op), op_class(use.op)
    derive = _DERIVE.format(name=use.op.split(".")[1])
    if name in ("topk", "sort"):
        return "ties may come in any order: compare the values, make them distinct, or use sort(stable=True)"
    if name == "scatter" or (name == "index_put" and use.dtype not in HALVES and not reordered):
        return "where an index is repeated, any write may win: make the indices distinct"
    if kind == "cast":
        return "a cast of NaN or of a value out of range is undefined: use nan_to_num and clamp first"
    if reordered:
        return f"no order of summation is promised: {derive}, or use values whose sums are exact"
    if kind in ("convolution", "matmul") and use.dtype == "float32":
        flag = "cudnn" if kind == "convolution" else "cuda.matmul"
        return f"CUDA can use TF32: set torch.backends.{flag}.allow_tf32 = False, or allow an error of 1e-3"
    if use.dtype in HALVES and kind in (*SUMMING, "interpolation", "range"):
        return f"the devices round {use.dtype} at different points: compute this op in float32, or {derive}"
    if kind == "scatter":
        return f"CUDA's atomics race: call torch.use_deterministic_algorithms(True), or {derive}"
    return f"the devices differ in the last bits here: {derive}"
