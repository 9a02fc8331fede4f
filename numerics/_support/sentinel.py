"""A script that ends a program's process group, and removes its folder, once the parent has gone.

Its arguments are the parent's id and the folder. The group's id comes on standard input.
"""

import contextlib
import os
import select
import shutil
import signal
import sys


def main() -> None:
    parent, folder, group = int(sys.argv[1]), sys.argv[2], sys.stdin.readline()
    while os.getppid() == parent and not select.select([0], [], [], 0.5)[0]:
        pass  # A fork of the parent may hold the pipe open, so its end alone would not tell.
    with contextlib.suppress(OSError, ValueError):
        os.killpg(int(group), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
