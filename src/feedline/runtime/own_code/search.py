"""Looks through what a dataset or function holds, without calling or changing any of it."""

import contextlib
import functools
import io
import itertools
import mmap
import queue
import socket
import sys
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.util.torch_internals import edit_count

_MOST_OBJECTS = 3000
_LONGEST_CONTAINER = 64  # A longer list or dict holds data, and not settings.
_VALUES_COMPARED = 1000
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_CONTAINERS = (list, tuple, dict, deque)
_LIBRARIES = sys.stdlib_module_names | {"feedline", "torch", "torchvision", "numpy", "PIL"}
_LIBRARIES_IF_INSTALLED = ("datasets", "pyarrow")  # Many projects have a module called `datasets` of their own.
_LINKS = (socket.socket, threading.Thread, queue.Queue, queue.SimpleQueue, Executor)
_LINK_PACKAGES = ("multiprocessing", "subprocess", "redis", "zmq", "grpc")


class Held(NamedTuple):
    """What was found under one object. A path is the same in every process, so keys are derived from it."""

    objects: dict[str, Any]
    has_own_code: bool
    summary: list[Any]  # A change in this shows that reading has changed something.

    def has_iterator(self) -> bool:
        return any(hasattr(type(each), "__next__") and not _is(each, io.IOBase) for each in self.objects.values())

    def stored(self, index: int, length: int) -> list[Any]:
        """Summarise one sample's entry in each list or array of `length` entries, so that an edit in place shows."""
        summary = []
        for value in self.objects.values():
            if (type(value) is list and len(value) == length) or (_is_editable(value) and value.shape[:1] == (length,)):
                entry = search(value[index : index + 1])
                arrays = filter(_is_editable, entry.objects.values())
                summary += entry.summary
                summary += [each.flat[:: each.size // _VALUES_COMPARED + 1].tobytes() for each in arrays]
        return summary

    def reaches_outside(self) -> bool:
        """Tell whether a forked copy could use up or change something that the original sees too."""
        return any(map(_reaches_outside, self.objects.values()))


def search(root: Any) -> Held:
    """Go through attributes, small containers, closures, and the globals that the user's own functions name."""
    home = _package_of(root if _is(root, FunctionType) else type(root))
    objects: dict[str, Any] = {}
    summary: list[Any] = []
    waiting, seen, has_own_code = deque([("", root)]), {id(root)}, False
    while waiting and len(objects) < _MOST_OBJECTS:
        path, value = waiting.popleft()
        objects[path] = value
        if _is(value, (*_CONTAINERS, set)):
            summary.append(next(kind for kind in (*_CONTAINERS, set) if _is(value, kind)).__len__(value))
        elif _is(value, torch.Tensor):
            summary.append(edit_count(value))
        has_own_code = has_own_code or not _is_library(_package_of(value if _is(value, FunctionType) else type(value)))
        for name, part in _parts(value, home):
            if type(part) in _PLAIN:
                summary.append(part)
            elif id(part) not in seen:
                seen.add(id(part))
                waiting.append((f"{path}/{name}", part))
    return Held(objects, has_own_code, summary)


def _parts(value: Any, home: str) -> list[tuple[Any, Any]]:
    parts: list[tuple[Any, Any]] = []
    with contextlib.suppress(Exception):  # Another thread may be changing it, and any object may be an odd one.
        if _is(value, type):
            if _is_own(value, home):
                parts += [(name, part) for name, part in vars(value).items() if name != "__annotations__"]
                parts += enumerate(value.__bases__)
        elif _is(value, FunctionType):
            parts += _function_parts(value, home)
        elif _is(value, (MethodType, staticmethod, classmethod)):
            parts += [("function", value.__func__), ("self", getattr(value, "__self__", None))]
        elif _is(value, property):
            parts.append(("function", value.fget))
        elif type(value) is type(len) or type(value).__name__ == "cython_function_or_method":
            parts.append(("self", value.__self__))  # This finds the generator of a stored `rng.uniform`.
        elif not _is(value, (ModuleType, torch.Tensor, np.ndarray)):
            parts += _items(value)
            parts += _attributes(value)
    return parts


def _items(value: Any) -> list[tuple[Any, Any]]:
    kind: Any = next((kind for kind in _CONTAINERS if _is(value, kind)), None)
    if kind is None or kind.__len__(value) > _LONGEST_CONTAINER:
        return []
    if kind is not dict:
        return list(enumerate(kind.__iter__(value)))
    return [(f"[{name if type(name) is str else at}]", part) for at, (name, part) in enumerate(dict.items(value))]


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    kind: type = type(value)
    if kind.__module__ in ("builtins", "logging"):
        return
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for name, slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            yield name, slot.__get__(value)
    yield "class", kind


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[tuple[str, Any]]:
    """List the fields that are not in `__dict__`, such as those of `functools.partial`."""
    members = itertools.chain.from_iterable(vars(base).items() for base in kind.__mro__)
    return [(name, slot) for name, slot in members if type(slot) is MemberDescriptorType and name[:2] != "__"]


def _function_parts(function: FunctionType, home: str) -> Iterator[tuple[str, Any]]:
    yield "defaults", function.__defaults__
    yield "keywords", function.__kwdefaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
    if not _is_own(function, home):
        return
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if type(each) is type(code)]
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    for name in filter(function.__globals__.__contains__, names):
        value = function.__globals__[name]
        if not _is(value, ModuleType):
            yield name, value
        elif _is_own(value, home):
            yield from ((f"{name}.{each}", vars(value)[each]) for each in names if each in vars(value))


def _is_own(code: Any, home: str) -> bool:
    """Tell whether a class, function or module is the user's: not installed, or from the package that was asked for."""
    package = _package_of(code)
    return not _is_library(package) and (package == home or not _is_installed(package))


def _is_library(package: str) -> bool:
    """Tell whether the package's datasets and transforms are known to keep no state."""
    return package in _LIBRARIES or (package in _LIBRARIES_IF_INSTALLED and _is_installed(package))


def _is_installed(package: str) -> bool:
    return "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")


def _is_editable(value: Any) -> bool:
    return type(value) is np.ndarray and value.flags.writeable


def _package_of(code: Any) -> str:
    return str(code.__name__ if _is(code, ModuleType) else code.__module__).partition(".")[0]


def _is(value: Any, kinds: Any) -> bool:
    """`isinstance` would ask a proxy for its class, which may run the user's code."""
    return issubclass(type(value), kinds)


def _reaches_outside(value: Any) -> bool:
    if _is(value, torch.Tensor):
        return bool(value.layout == torch.strided and value.is_shared())
    if _is(value, np.memmap):
        return value.mode in ("r+", "w+")
    if _is(value, np.ndarray):
        return bool(value.flags.writeable and _is(value.base, (memoryview, mmap.mmap)))
    is_shared_ctypes = hasattr(type(value), "_type_") and hasattr(value, "_wrapper")
    return _is(value, _LINKS) or is_shared_ctypes or _package_of(type(value)) in _LINK_PACKAGES
