"""Whether the user wants the logs of torch and of the runtimes."""

import logging

LOG = logging.getLogger("numerics")


def is_verbose() -> bool:
    return LOG.level != logging.NOTSET and LOG.level <= logging.DEBUG
