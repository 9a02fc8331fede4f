"""Policies on the terminal."""

from collections.abc import Sequence

from rich.text import Text

from numerics.policy.diff import Difference
from numerics.policy.lookup import Policy
from numerics.policy.views import Explanation
from numerics.reporting.text import field, safe, table


def _value(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(value) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    return "not set" if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)


def policy_lines(policy: Policy) -> list[Text]:
    lines = [
        safe(policy.name, "bold") + safe(f"  {policy.description}"),
        field("files", " < ".join(policy.files)),
    ]
    rows = [(key, _value(decision.value), decision.origin) for key, decision in policy.tables.items()]
    lines += [Text(), *table(("setting", "value", "from"), rows)]
    for rule in policy.rules:
        settings = ", ".join(f"{key} = {_value(value)}" for key, value in rule.settings.items())
        lines += [Text(), safe(rule.origin), field("selects", rule.describe()), field(rule.role, settings)]
    for suppression in policy.suppressions:
        lines += [
            Text(),
            safe(suppression.origin),
            field("hides", suppression.describe()),
            field("reason", suppression.reason),
        ]
    return lines


def explanation_lines(explanations: Sequence[Explanation]) -> list[Text]:
    first = explanations[0]
    lines = [
        safe(first.op, "bold") + safe(f"  class {first.op_class}" if first.op_class else "  has no class")
    ]
    for explanation in explanations:
        rows = [
            (
                setting.role,
                setting.key,
                _value(setting.value),
                str(setting.origin) + "".join(f", over {o}" for o in setting.overruled),
            )
            for setting in explanation.settings
        ]
        lines += [Text(), Text(explanation.dtype, "bold"), field("tolerance", explanation.tolerance)]
        lines += table(("role", "setting", "value", "from"), rows, indent=2) if rows else []
    return lines


def change_lines(changes: Sequence[Difference]) -> list[Text]:
    if not changes:
        return [Text("The two policies decide everything alike.")]
    rows = [
        (
            safe(change.effect, "bold red" if change.loosens else ""),
            change.key,
            _value(change.before),
            _value(change.after),
            change.where,
        )
        for change in sorted(changes, key=lambda difference: not difference.loosens)
    ]
    count = sum(change.loosens for change in changes)
    summary = (
        f"Changes that can let more through: {count} of {len(changes)}." if count else "Nothing is loosened."
    )
    return [*table(("effect", "setting", "before", "after", "for"), rows), Text(), Text(summary)]
