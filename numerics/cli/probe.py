"""`numerics probe`"""

from pathlib import Path
from typing import Annotated

import typer

from numerics._support.formats.floats import float_name
from numerics._support.output_kinds import PROBED_POLICY
from numerics._support.outputs import write_output
from numerics._support.settings import split_names
from numerics._support.time_limits import time_limit
from numerics.cli import common
from numerics.cli.progress import working
from numerics.reporting.documents import write_document
from numerics.reporting.probes import probing_lines
from numerics.reporting.text import console, safe

_DTYPES = ("float32", "float16", "bfloat16")


def probe(
    backend: common.Backend = None,
    op: Annotated[
        list[str] | None,
        typer.Option("--op", metavar="OP", help="Such as sum. Repeat it for several; all by default."),
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="D", help="float32, float16 and bfloat16 by default.")
    ] = None,
    device: common.Device = None,
    policy: Annotated[
        str | None, typer.Option(metavar="P", help="Fail on an accumulator narrower than this policy's.")
    ] = None,
    write_policy: Annotated[
        Path | None,
        typer.Option(
            metavar="F.toml",
            callback=common.output(PROBED_POLICY),
            help="Write the findings as a policy for sim:.",
        ),
    ] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Store the backend's outputs, for replay:DIR.")
    ] = None,
    timeout: common.Timeout = None,
    json: common.Json = None,
    verbose: common.Verbose = False,
) -> None:
    """Find which format and order a backend really accumulates in."""
    dtypes = list(dict.fromkeys(map(float_name, split_names(",".join(dtype or _DTYPES)))))
    with working("importing torch") as progress:
        from numerics.comparison.probing import probe as probing
        from numerics.comparison.probing.ops import probe_names
        from numerics.comparison.request import Request
        from numerics.runners.recording.folder import Folder
        from numerics.runners.recording.recorder import case_runner

        request = Request.of(backend, progress, policy=policy, timeout=timeout, device=device)
        runner, ops = request.single("probe"), probe_names(split_names(",".join(op or ())))
        folder = Folder.checked(record, [runner.backend.label]) if record else None
        if folder:
            runner = case_runner(runner, "probe", folder.save)
        missing = runner.backend.unavailable()
        with time_limit(runner.timeout):
            found = probing.probe(runner, ops, dtypes, request.policy if policy else None)
    if missing:
        console(stderr=True).print(safe(f"{found.backend} cannot run here: {missing}"))
    else:
        common.show([*probing_lines(found), *([safe(""), safe(folder.summary())] if folder else [])])
    if write_policy and not missing:
        write_output(write_policy, PROBED_POLICY, probing.as_policy(found))
    write_document(json, "probe", found, request.seed)
    raise typer.Exit(common.EXIT_STATUS[found.verdict])
