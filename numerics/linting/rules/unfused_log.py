from collections.abc import Iterator

from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope
from numerics.linting.view import Node

_FUSED = {"softmax": "log_softmax(x)", "sigmoid": "logsigmoid(x)", "1 - sigmoid": "logsigmoid(-x)"}


@rule("unfused-log")
def unfused_log(scope: Scope) -> Iterator[Hit]:
    """The logarithm of a softmax or a sigmoid, taken as a separate op.

    Both are also found where they are spelled out with `exp`, and behind indexing. It is an error where
    the probability is held in float16, and a warning otherwise. A probability that is clamped, or has an
    epsilon added, is left alone.

    **Why:** a small probability underflows to 0 and its logarithm is -inf, where the fused op gives an
    ordinary number. In float16 that takes a logit only 17 below the largest.

    **Instead:** use `log_softmax` or `logsigmoid`.

    **Allow it** where the logits are bounded.
    """
    for node in scope.of_kind("log", "log2", "log10", "log1p", "xlogy"):
        if not node.inputs:
            continue
        source = _behind(scope, node.inputs[-1])
        if node.kind == "log1p":
            complement = source.kind == "neg"
        else:
            complement = source.kind == "sub" and source.inputs[0].value == 1
        if complement:
            source = _behind(scope, source.inputs[-1])
        name = "1 - " * complement + _probability(scope, source)
        if name in _FUSED and (complement or node.kind != "log1p"):
            narrow = "float16" in (source.dtype, node.inputs[-1].dtype)
            dtype = "float16" if narrow else source.dtype or "its dtype"
            message = f"the logarithm of {name} is -inf once that rounds to 0 in {dtype}."
            yield Hit(node, message, f"Use {_FUSED[name]}.", mild=not narrow)


def _behind(scope: Scope, node: Node) -> Node:
    for _ in range(8):
        if (node := scope.root(node)).kind != "select":
            break
        node = node.inputs[0]
    return node


def _probability(scope: Scope, node: Node) -> str:
    if node.kind in ("softmax", "sigmoid", "special_expit"):
        return "softmax" if node.kind == "softmax" else "sigmoid"
    operands = [scope.root(other) for other in node.inputs]
    if (
        node.kind == "mul" and len(operands) == 2 and operands[1].value == 1
    ):  # How Python's 1 / x is captured.
        node, operands = operands[0], [scope.root(other) for other in operands[0].inputs]
    if node.kind not in ("div", "reciprocal") or not operands:
        return ""
    top, bottom = operands[0], operands[-1]
    terms = [scope.root(other) for other in bottom.inputs]
    if top.kind == "exp" and bottom.kind == "sum" and terms and _same_exp(scope, top, terms[0]):
        return "softmax"
    one_plus_exp = any(term.value == 1 for term in terms) and any(term.kind == "exp" for term in terms)
    is_share = node.kind == "reciprocal" or top.value == 1 or top in terms
    return "sigmoid" if bottom.kind == "add" and one_plus_exp and is_share else ""


def _same_exp(scope: Scope, first: Node, second: Node) -> bool:
    return second.kind == "exp" and scope.root(first.inputs[0]) is scope.root(second.inputs[0])
