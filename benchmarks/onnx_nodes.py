"""The float64 truth of each of ONNX's own node tests, against the outputs that the test expects.

python benchmarks/onnx_nodes.py [PATTERN]
"""

import re
import sys
from collections import Counter

from tests.onnx.ops.node_cases import numeric_cases, outcome


def main(pattern: str = "") -> None:
    cases, tally = [each for each in numeric_cases() if re.search(pattern, each.name)], Counter[str]()
    for case in cases:
        kind, detail = outcome(case, "truth")
        tally[kind] += 1
        if kind != "agrees":
            print(f"{kind:8} {case.name}: {detail}")
    print(f"{dict(tally)} of {len(cases)}, {tally['agrees'] / len(cases):.1%} agree")


if __name__ == "__main__":
    main(*sys.argv[1:])
