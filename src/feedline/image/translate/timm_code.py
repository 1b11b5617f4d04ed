"""Tells whether a class or function is timm's own, and still does what Feedline's translation does.

A version number would not show a patched function, and would shut out releases that changed nothing here. So each
function is known by a digest of its syntax tree, and of the functions and numbers of timm's that it names.
"""

import ast
import functools
import hashlib
import inspect
import textwrap
from types import CodeType, FunctionType
from typing import Any

from feedline.image.translate.settings import Unsupported
from feedline.image.translate.timm_digests import DIGESTS

_MODULES = ("timm.data.transforms", "timm.data.auto_augment", "timm.data.random_erasing")
_WITHOUT_EFFECT = ("annotation", "returns", "type_comment", "kind", "ctx")


def class_name(transform: Any) -> str | None:
    """None unless its class is one of timm's that Feedline knows. Raises if that class's code is not the known one."""
    kind = type(transform)
    if kind.__module__ not in _MODULES:
        return None
    methods = [name.partition(".")[2] for name in DIGESTS if name.startswith(f"{kind.__qualname__}.")]
    for method in methods:
        function = inspect.getattr_static(transform, method, None)
        _check(f"{kind.__qualname__}.{method}", function.__func__ if isinstance(function, staticmethod) else function)
    return kind.__qualname__ if methods else None


def function_name(function: Any) -> str:
    name = getattr(function, "__qualname__", type(function).__name__)
    _check(name, function)
    return name


def digest(function: FunctionType) -> str:
    return hashlib.blake2b(_described(function, ()).encode(), digest_size=6).hexdigest()


def _check(name: str, function: Any) -> None:
    try:
        if isinstance(function, FunctionType) and digest(function) in DIGESTS.get(name, ()):
            return
    except (OSError, SyntaxError):  # no source
        pass
    raise Unsupported(
        f"has a {name} that Feedline does not know; use timm's own, from 0.9.16 to 1.0.32, to run natively"
    )


def _described(function: FunctionType, callers: tuple[FunctionType, ...]) -> str:
    text, names = _syntax(function.__code__)
    parts = [text, repr(function.__defaults__)]
    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, float):
            parts.append(repr(value))
        elif isinstance(value, FunctionType) and function.__module__ in _MODULES and value not in callers:
            parts.append(_described(value, (*callers, function)))
    return "\n".join(parts)


@functools.cache
def _syntax(code: CodeType) -> tuple[str, list[str]]:
    """The code as text that is the same in every version of Python, and the names in it."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    return _text(tree), sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)})


def _text(node: Any) -> str:
    if isinstance(node, list):
        return ",".join(_text(each) for each in node if not _is_docstring(each))
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _WITHOUT_EFFECT]
    parts = [f"{name}={_text(value)}" for name, value in fields if value is not None and value != []]
    return f"{type(node).__name__}({' '.join(parts)})"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
