"""Lets pickles find the classes that have moved since a release.

Lightning's `save_hyperparameters` pickles its arguments into checkpoints, and a pickle names each class by its module.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each row gives a module that no longer exists, and the present place of each name that a pickle may ask it for.
_MOVED = {
    "feedline.topology": {"Topology": "ranks.topology:Topology"},
}


class _OldModules:
    """An import hook that makes up those modules. Python asks it last, after the real modules were not found."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, place in _MOVED[module.__name__].items():
            home, present_name = place.split(":")
            setattr(module, name, getattr(importlib.import_module(f"feedline.{home}"), present_name))


def install() -> None:
    sys.meta_path.append(_OldModules())
