"""The controller's side of xdist: what each worker is told, and going on without one that is gone."""

import json
from collections.abc import Sequence
from typing import Any

import pytest

from numerics.pytest_plugin import options

_PLACE = "numerics_place"


def place_of(config: pytest.Config) -> int | None:
    """This worker's number among those on its machine. None outside xdist."""
    return getattr(config, "workerinput", {}).get(_PLACE)


def _machine(spec: Any) -> str:
    if spec.socket:
        return str(spec.socket).rpartition(":")[0]
    return str(spec.ssh or spec.via or "").rpartition(" ")[2].rpartition("@")[2]


class Gateways:
    """The hooks that set up xdist's workers and hear of their loss."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._specs: Sequence[Any] = ()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        self._specs = specs
        if options.is_used(self._config) and not all(spec.popen for spec in specs):
            self._survive_lost_hosts()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """A replacement has the spec of the worker that died, and so gets its GPU."""
        own = node.gateway.spec
        beside = [spec for spec in self._specs if _machine(spec) == _machine(own)]
        node.workerinput[_PLACE] = next((index for index, spec in enumerate(beside) if spec is own), 0)
        node.workerinput[options.KNOWN_FILES] = json.dumps(options.known_files(self._config))

    def _survive_lost_hosts(self) -> None:
        """xdist ends the run if it cannot replace a worker, and a socket server dies with its worker."""
        session: Any = self._config.pluginmanager.getplugin("dsession")
        replace = getattr(session, "_clone_node", None)
        if replace is None:
            return

        def if_reachable(node: Any) -> Any:
            try:
                return replace(node)
            except Exception as error:
                session.report_line(f"it cannot be replaced ({error!r}), so the other workers take its tests")
                return None

        session._clone_node = if_reachable
