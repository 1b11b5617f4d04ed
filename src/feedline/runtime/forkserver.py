"""Makes workers that come from a fork server, as they do by default from Python 3.14 on, start quickly and current.

The server lives as long as the program. It has the environment of its first use, and only the modules that it was told
to load. tests/runtime/test_forkserver.py fails when multiprocessing changes what this file uses of its inside.
"""

import os
from multiprocessing import forkserver
from multiprocessing.context import get_spawning_popen
from typing import Any

# Without these, each worker of each epoch would spend seconds on importing torch.
_PRELOADED = "feedline.runtime.processes.worker", "torchvision"


class ForkserverSetup:
    """Goes with a new worker's arguments, and arrives as None.

    It is pickled just before the server is first started. It brings along the variables that begin with `prefix`.
    """

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix

    def __reduce__(self) -> tuple[Any, ...]:
        if getattr(get_spawning_popen(), "method", None) != "forkserver":
            return type(None), ()
        listed = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
        forkserver.set_forkserver_preload(list(dict.fromkeys([*listed, *_PRELOADED])))
        return _adopt, (self._prefix, _variables(self._prefix))


def _variables(prefix: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(prefix)}


def _adopt(prefix: str, variables: dict[str, str]) -> None:
    for name in _variables(prefix).keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
