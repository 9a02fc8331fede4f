"""The ATen op that each op of MLIR's own dialects stands for."""

_FORMS = {
    "_to_copy": """arith.extf arith.extsi arith.extui arith.fptosi arith.fptoui arith.index_cast
        arith.index_castui arith.sitofp arith.truncf arith.trunci arith.uitofp""",
    "view": """bufferization.to_buffer bufferization.to_tensor tensor.cast tensor.collapse_shape
        tensor.expand_shape tensor.reshape torch.copy.to_tensor torch.copy.to_vtensor
        torch.prim.unchecked_cast torch.tensor_static_info_cast torch_c.from_builtin_tensor torch_c.from_f64
        torch_c.from_i1 torch_c.from_i64 torch_c.to_builtin_tensor torch_c.to_f64 torch_c.to_i1
        torch_c.to_i64""",
    "slice": "memref.load tensor.extract tensor.extract_slice tensor.gather",
    "cat": "tensor.concat tensor.from_elements tensor.insert tensor.insert_slice tensor.scatter",
    "full": "tensor.splat",
    "size": "memref.dim tensor.dim",
    "add": "arith.addf arith.addi",
    "sub": "arith.subf arith.subi",
    "mul": "arith.mulf arith.muli",
    "div": "arith.divf arith.divsi arith.divui arith.floordivsi",
    "remainder": "arith.remf arith.remsi arith.remui",
    "neg": "arith.negf",
    "maximum": "arith.maximumf arith.maxnumf arith.maxsi arith.maxui",
    "minimum": "arith.minimumf arith.minnumf arith.minsi arith.minui",
    "where": "arith.select",
    "pow": "math.fpowi math.ipowi math.powf",
    "abs": "math.absf math.absi",
    "sort": "tm_tensor.sort",
    "topk": "tm_tensor.topk",
    "softmax": "linalg.softmax",
    "scaled_dot_product_attention": "tm_tensor.attention",
    **{
        name: f"math.{name}"
        for name in ("exp", "log", "log2", "log10", "log1p", "rsqrt", "sqrt", "sin", "cos")
    },
}
ATEN = {op: f"aten.{name}" for name, ops in _FORMS.items() for op in ops.split()}
DIALECTS = frozenset(
    {"affine", "arith", "builtin", "complex", "index", "math", "ml_program", "tensor", "torch_c", "ub"}
)
"""Those whose ops hide no arithmetic, unless they have a region."""
_SUMS = {"matmul": "mm", "matvec": "mm", "vecmat": "mm", "dot": "mm", "contract": "mm", "mmt4d": "mm"}
_SUMS |= {"conv": "convolution", "pooling": "avg_pool2d", "scan": "cumsum", "scatter": "index_put"}


def summing_op(name: str, multiplies: bool) -> str:
    """The ATen op for the running total of a structured op."""
    return "aten." + next((op for word, op in _SUMS.items() if word in name), "prod" if multiplies else "sum")
