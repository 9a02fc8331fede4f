"""`numerics backends`"""

from rich.text import Text

from numerics.cli import common
from numerics.reporting.documents import write_document
from numerics.reporting.text import table


def backends(json: common.Json = None, verbose: common.Verbose = False) -> None:
    """List the backends that can run here, and how to get the rest."""
    from numerics.runners.backends.registry import OTHER_FORMS, backend_names, find_backend

    found = [(backend, backend.unavailable()) for backend in map(find_backend, backend_names())]
    rows = [
        (backend.name, Text("missing", "yellow"), reason)
        if reason
        else (backend.name, Text("available", "green"), ", ".join(map(" ".join, backend.versions().items())))
        for backend, reason in found
    ]
    common.show([*table(("backend", "status", ""), rows), Text(), Text(f"Also: {', '.join(OTHER_FORMS)}.")])
    listed = [
        {"name": backend.name, "available": not reason, "reason": reason, "versions": backend.versions()}
        for backend, reason in found
    ]
    write_document(json, "backends", {"backends": listed})
