"""One base class for `lightning` and `pytorch_lightning`, whose trainers each accept only their own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from feedline.errors import warn
from feedline.loading.lightning_internals import version_problem

# A trainer takes a hook that is not its own package's for an override, and would then ignore the model's.
_OPTIONAL_HOOKS = ("prepare_data", "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def _installed() -> list[Any]:
    packages, failure = [], None
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            packages.append(import_module(name))
        except ImportError as error:
            failure = error
    if not packages:
        raise ImportError(
            'feedline.lightning needs lightning or pytorch-lightning; run pip install "feedline[lightning]".'
        ) from failure
    # Of two packages, an old one may well be unused. A trainer of its own is still refused when it resumes.
    problems = [problem for each in packages if (problem := version_problem(each.__name__.partition(".")[0]))]
    if len(problems) == len(packages):
        warn(problems[0])
    return packages


_PACKAGES = _installed()


class _InheritedHook:
    """Gives the default hook of the package that the attached trainer is from."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type) -> Any:
        trainer = getattr(module, "trainer", None)
        package = next((each for each in _PACKAGES if isinstance(trainer, each.Trainer)), _PACKAGES[0])
        return getattr(package.LightningDataModule, self._name).__get__(module, owner)


if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule as Base
else:

    class Base(*(package.LightningDataModule for package in _PACKAGES)):
        pass

    if len(_PACKAGES) > 1:
        for _name in _OPTIONAL_HOOKS:
            setattr(Base, _name, _InheritedHook(_name))

__all__ = ["Base"]
