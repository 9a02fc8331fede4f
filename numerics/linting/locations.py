"""The user's line among the frames that a saved graph carries."""

import re
from collections.abc import Iterable

_NOT_THE_USERS = re.compile(
    r"-packages[\\/]torch[\\/]|[\\/]numerics[\\/]program[\\/]|^<eval_with_key>|^code/__torch__"
)


def users_frame(frames: Iterable[tuple[str, int]]) -> tuple[str | None, int | None]:
    """The first frame outside torch, which may have been installed on another machine."""
    return next(
        ((file, line) for file, line in frames if file and not _NOT_THE_USERS.search(file)), (None, None)
    )
