"""Naming a case so that it is the same on every backend."""

import re


def split_id(nodeid: str, backends: tuple[str, ...]) -> tuple[str, str | None]:
    """A test's id without its backend, and that backend."""
    test, bracket, parameters = nodeid.partition("[")
    for backend in sorted(backends, key=len, reverse=True) if bracket else ():
        shown = re.escape(backend.encode("unicode_escape").decode())
        rest, found = re.subn(rf"(^|-){shown}(-|$)", lambda m: m[1] and m[2], parameters[:-1], count=1)
        if found:
            return (f"{test}[{rest}]" if rest else test), backend
    return nodeid, None
