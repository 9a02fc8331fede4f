"""Error models: from an op's class and its data to the error that a sound kernel makes."""

from numerics._support.tensors import is_inexact
from numerics.reference.spreads import perturbed, pointwise, softmax, statistics, sums
from numerics.reference.spreads.spread import Model, Spread, WideCall, rms, rounded, size_of

_BY_CLASS: dict[str, Model] = {
    "pointwise": pointwise.pointwise,
    "range": pointwise.ranges,
    "reduction": sums.plain,
    "scan": sums.running,
    "scatter": sums.scattered,
    "matmul": sums.product,
    "convolution": sums.product,
    "pooling": sums.pooled,
    "interpolation": sums.interpolated,
    "norm": statistics.normalized,
    "softmax": softmax.softmax,
    "attention": softmax.attention,
    "composite": perturbed.composite,
    "spectral": perturbed.normwise,
    "linalg": perturbed.normwise,
}
_BY_OP: dict[str, Model] = {
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), statistics.variance),
    **dict.fromkeys(
        ("prod", "cumprod", "norm", "linalg_norm", "linalg_vector_norm", "frobenius_norm"),
        statistics.relative,
    ),
    **dict.fromkeys(("logsumexp", "logcumsumexp"), softmax.logsumexp),
    "cdist": perturbed.distances,
}


def spreads_of(call: WideCall, op_class: str | None) -> list[Spread]:
    """One spread for each of the call's results. An exact or unclassified op has none to give."""
    model = _BY_CLASS.get(op_class or "")
    if model is None or not any(is_inexact(value) and value.numel() for value in call.results):
        return [Spread()] * len(call.results)
    if call.op.namespace != "aten" and op_class != "pointwise":
        model = perturbed.composite  # The other models read ATen's argument names.
    spreads = _BY_OP.get(call.name, model)(call)
    for result in call.results[len(spreads) :]:
        spreads.append(rounded(8 * (size_of(result) + rms(result))) if is_inexact(result) else Spread())
    return spreads[: len(call.results)]
