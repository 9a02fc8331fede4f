"""Probes on the terminal."""

from rich.text import Text

from numerics.comparison.probing.records import Probe, Probing
from numerics.reporting.text import safe, table, verdict


def probing_lines(probing: Probing) -> list[Text]:
    judged = probing.policy is not None
    header = ["op", "dtype", "accumulates in", "order", *["required", "verdict"] * judged, "note"]
    title = safe(probing.backend, "bold") + safe(
        f"  {probing.basis}" + f", against policy {probing.policy}" * judged
    )
    return [title, Text(), *table(header, (_row(probe, judged) for probe in probing.probes))]


def _row(probe: Probe, judged: bool) -> list[object]:
    notes = [
        probe.indistinguishable and "the inputs cannot tell these formats apart",
        probe.tf32 and f"TF32 factors ({probe.tf32})",
        probe.divide == "reciprocal" and "times 1/N",
        probe.note,
    ]
    order = f"{probe.order}, {probe.block} lanes" if probe.block else probe.order
    against = [probe.required or "-", verdict(str(probe.verdict))] if judged else []
    formats = " or ".join((probe.accumulate, *probe.indistinguishable))
    noted = "; ".join(str(note)[:160] for note in notes if note)
    return [probe.op, probe.dtype, formats, order, *against, noted]
