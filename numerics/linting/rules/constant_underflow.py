from collections.abc import Iterator

from numerics.linting.patterns import describe, first_misfits, guarded_ops, is_kept_wide, too_small
from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope
from numerics.linting.spans import vanishes

_SHARE = 0.1
_THRESHOLDS = frozenset({"gt", "le"})


@rule("constant-underflow")
def constant_underflow(scope: Scope) -> Iterator[Hit]:
    """A weight or a constant that becomes zero in its dtype.

    It is an error where every value vanishes. It is a warning where a tenth or more of them do, judged on
    a sample, and for a Python factor or divisor, which eager PyTorch keeps wide.

    **Why:** float16 holds nothing between 0 and 6e-8, so whatever the weight scales is lost.

    **Instead:** keep the module in float32 with an `apply` rule, use bfloat16, or rescale the weight.

    **Allow it** for channels that training has switched off.
    """
    for node, span, form in first_misfits(scope, too_small):
        users = tuple(user for user, _ in scope.uses(node))
        if guarded_ops(scope, node) or (users and all(user.kind in _THRESHOLDS for user in users)):
            continue
        share = sum(vanishes(magnitude, form) for magnitude in span.magnitudes) / len(span.magnitudes)
        whole = vanishes(span.largest, form)
        if whole or share >= _SHARE:
            part = "" if whole else f"about {min(share, 0.99):.0%} of "
            message = f"{part}{describe(scope, node)} becomes 0: {form.name} ends at {form.smallest:.2g}."
            mild = not whole or is_kept_wide(scope, node)
            yield Hit(node, message, "Keep this part wider, or rescale it.", mild=mild, related=users)
