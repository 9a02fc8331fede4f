"""What a pass is worth: the smallest error that it would have seen."""

from rich.text import Text

from numerics._support.formats.floats import FORMATS, is_wider
from numerics.reference.judge.records import PASS, Result
from numerics.reporting.text import field, number


def resolution_lines(result: Result) -> list[Text]:
    """What a pass would have seen, and how to look closer. Any other verdict has no such lines."""
    if result.verdict != PASS or not result.resolution:
        return []
    seen = f"an error from about {number(result.resolution, 2)} in relative L2; a smaller fault may pass"
    ways = [] if result.ops else ["--per-op judges each op on its own inputs"]
    if not result.candidate and (result.dtype not in FORMATS or is_wider("float32", result.dtype)):
        ways.insert(0, "--dtype float32 shows a fault in the graph with far less noise")
    return [field("sees", seen), *([field("closer", "; ".join(ways))] if ways else [])]
