"""Refuses the versions of transformers and accelerate on which `trainer.py` would fail, or go wrong in silence."""

from importlib import import_module

# An older transformers miscounts a batch's targets. It declares accelerate 1.1, but passes an argument from 1.3.
_OLDEST = {"transformers": "5.10.1", "accelerate": "1.3"}


def check_transformers() -> None:
    try:
        found = {name: import_module(name).__version__ for name in _OLDEST}
        version = import_module("packaging.version").Version
    except ImportError as error:
        raise ImportError(
            'feedline.transformers needs transformers and accelerate; run pip install "feedline[transformers]".'
        ) from error
    for name, oldest in _OLDEST.items():
        if version(found[name]) < version(oldest):
            raise ImportError(
                f'{name} {found[name]} is too old for feedline.transformers; run pip install "{name}>={oldest}".'
            )
