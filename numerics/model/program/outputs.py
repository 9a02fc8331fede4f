"""The names of a program's outputs. Beside what the model returns, they are its writes and its gradients."""

import enum
import re


class ValueKind(enum.Enum):
    """Each value is how a report's name for such an output starts."""

    RETURNED = "output"
    ASSIGNED = "assigned"
    """A tensor that the model put into one of its arguments."""
    INPUT = "input"
    BUFFER = "buffer"
    PARAMETER = "parameter"
    GRADIENT = "gradient of"
    WEIGHED = "the input of"
    """What a decision weighs, where its outcome is held."""
    OUTCOME = "the outcome of"


class OutputName(str):
    """The name of a write or a gradient. A plain string names something that is returned."""

    kind: ValueKind
    label: str
    """The user's name for the tensor. For a gradient, the `OutputName` of what it is the gradient of."""


def output_name(kind: ValueKind, label: str) -> OutputName:
    name = OutputName(f"{kind.value} {label}")
    name.kind, name.label = kind, label
    return name


def kind_of(name: str) -> ValueKind:
    return name.kind if isinstance(name, OutputName) else ValueKind.RETURNED


def label_of(name: str) -> str:
    return name.label if isinstance(name, OutputName) else name


def is_returned(name: str) -> bool:
    return kind_of(name) is ValueKind.RETURNED


def is_gradient(name: str) -> bool:
    return kind_of(name) is ValueKind.GRADIENT


def is_weighed(name: str) -> bool:
    return kind_of(name) is ValueKind.WEIGHED


def is_state(name: str) -> bool:
    """Whether the output is the new value of a weight."""
    return kind_of(name) in (ValueKind.BUFFER, ValueKind.PARAMETER)


def is_write(name: str) -> bool:
    """Whether the output is the new value of a weight or of an input."""
    return is_state(name) or kind_of(name) is ValueKind.INPUT


def dotted(path: str) -> str:
    """`past.0.key` for `past[0]['key']`, which a shell takes unquoted."""
    return ".".join(re.findall(r"[^\[\]'\".]+", path))
