"""Facts about the public interface, by name. A later version may add facts, and must keep those of the release."""

import inspect
import re
from pathlib import Path

import feedline
import feedline.lightning

from .batches import SHARDS, loader, numbers, photos
from .recording import command

PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__getitems__", "__iter__", "__len__")


def examples():
    """Objects of the public classes, since some attributes exist only on objects. Streams connect at first use."""
    address = f"unix://{Path.cwd()}/unused.sock"
    yield from (feedline.RedisStream(address, "name"), feedline.SmartRedisList("name", address=address))
    yield from (feedline.Fake(4, (1,)), feedline.MNIST("."), feedline.FashionMNIST("."), feedline.Tars(SHARDS))
    yield from (numbers(), photos(), loader(numbers()), feedline.Mixup(), feedline.Topology())
    yield from (feedline.Cached(photos()), feedline.Mix([numbers()]), feedline.Weighted(numbers(), "balanced"))
    yield feedline.lightning.DataModule(numbers(), batch_size=1)
    yield feedline.lightning.ImageNetDataModule("imagenet")


def python(servers):
    objects = {type(example): example for example in examples()}
    public = {name: getattr(module, name) for module in (feedline, feedline.lightning) for name in module.__all__}
    for name, value in public.items():
        yield name, "class" if inspect.isclass(value) else "function"
        if not inspect.isclass(value):
            yield from _parameters(name, value)
            continue
        for base in value.__mro__[1:]:
            if base in public.values() or not base.__module__.startswith("feedline"):
                yield f"{name} derives from {base.__module__.partition('.')[0]}'s {base.__name__}", True
        if not issubclass(value, BaseException):
            yield from _parameters(name, value)
            yield from _members(name, value, objects.get(value, value))
    for key in loader(numbers()).stats():
        yield f"Loader.stats()[{key!r}]", True
    yield "stream/stream.lua is in the package", Path(feedline.__path__[0], "stream", "stream.lua").is_file()


def _members(owner, cls, example):
    for name in dir(example):
        if name.startswith("_") and name not in PROTOCOLS:
            continue
        member = inspect.getattr_static(example, name)
        is_method = inspect.isroutine(getattr(cls, name, None)) and (
            callable(member) or isinstance(member, classmethod)
        )
        yield f"{owner}.{name}", "method" if is_method else "attribute"
        if not is_method and not (isinstance(member, property) and member.fset is None):
            yield f"{owner}.{name} can be set", True
        if is_method and name not in PROTOCOLS:  # Python passes a protocol's arguments by position.
            yield from _parameters(f"{owner}.{name}", getattr(cls, name))


def _parameters(owner, function):
    required = []
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        place = "" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else f" at {position}"
        default = "" if parameter.default is parameter.empty else f", default {parameter.default!r}"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            name = "..." + parameter.kind.description  # No caller uses its name.
        elif not default:
            required.append(name)
        yield f"{owner}({name})", parameter.kind.description + place + default
    yield f"{owner} requires", required


def command_line(servers):
    overview = command("--help")
    yield from _flags("feedline", overview)
    for name in re.findall(r"^│ (\w+) ", overview.partition("─ Commands ─")[2], re.MULTILINE):
        yield from _flags(f"feedline {name}", command(name, "--help"))


def _flags(owner, text):
    yield f"{owner} usage", re.search(r"Usage: (.*\S)", text)[1]
    yield f"{owner} requires", re.findall(r"^│ \* +(\S+)", text, re.MULTILINE)
    for flags, rest in re.findall(r"^│[ *]+((?:--?\w[\w-]* +)+)(.*)", text, re.MULTILINE):
        for flag in flags.split():
            yield f"{owner} {flag}", [rest.split("  ")[0], *re.findall(r"\[default: .*?\]", rest)]
