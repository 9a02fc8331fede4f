"""The user's line among the frames that a saved graph carries."""

import re
from collections.abc import Iterable

_NOT_THE_USERS = re.compile(
    r"-packages[\\/]torch[\\/]|[\\/]numerics[\\/](model|onnx|program|sources)[\\/]|^<eval_with_key>|^code/__torch__"
)
_FRAME = re.compile(r'^\s*File "([^"]+)", line (\d+)|^(\S.*?)\((\d+)\): ', re.MULTILINE)


def frames_in(text: str) -> list[tuple[str, int]]:
    """The file and line of each frame, as Python or TorchScript's tracer prints them."""
    return [(match[1] or match[3], int(match[2] or match[4])) for match in _FRAME.finditer(text)]


def users_frame(frames: Iterable[tuple[str, int]]) -> tuple[str | None, int | None]:
    """The first frame outside torch, which may have been installed on another machine."""
    users = (frame for frame in frames if frame[0] and not _NOT_THE_USERS.search(frame[0]))
    return next(users, (None, None))
