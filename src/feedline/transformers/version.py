"""Refuses a transformers whose `Trainer` lacks the hooks that `trainer.py` overrides, and would resume wrongly."""

from importlib import import_module

_OLDEST = "5.26"


def check_transformers() -> None:
    remedy = 'run pip install --upgrade "feedline[transformers]"'
    try:
        transformers, _, versions = map(import_module, ("transformers", "accelerate", "packaging.version"))
    except ImportError as error:
        raise ImportError(f"feedline.transformers needs transformers and accelerate; {remedy}.") from error
    if versions.Version(transformers.__version__) < versions.Version(_OLDEST):
        raise ImportError(
            f"transformers {transformers.__version__} is too old for feedline.transformers, which needs the hook for "
            f"resuming that came with {_OLDEST}; {remedy}."
        )
