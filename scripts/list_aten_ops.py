"""Add the installed torch's ATen ops to the list that policy files are checked against.

Run it once under each supported torch version: python scripts/list_aten_ops.py
"""

from collections import defaultdict
from pathlib import Path

import torch

LIST = Path(__file__).parent.parent / "numerics" / "policy" / "aten_ops.txt"


def main() -> None:
    overloads: dict[str, set[str]] = defaultdict(set)
    if LIST.exists():
        for line in LIST.read_text().splitlines():
            name, *known = line.split()
            overloads[name].update(known)
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("aten::"):
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            overloads[name].add(overload or "default")
    LIST.write_text("".join(f"{name} {' '.join(sorted(overloads[name]))}\n" for name in sorted(overloads)))


if __name__ == "__main__":
    main()
