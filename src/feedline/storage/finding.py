"""Turns URLs and globs into objects, with few requests."""

import contextlib
from collections import defaultdict

from feedline.errors import ConfigError
from feedline.storage.objects import Object, StorageError, check_address, is_web, shown
from feedline.storage.patterns import fixed_start, is_glob, matches
from feedline.storage.remote import Remote
from feedline.util.threads import in_order

_AT_ONCE = 32
_WORTH_A_LISTING = 16  # names in one folder


def find(remote: Remote, names: list[str], inside: str) -> dict[str, list[Object]]:
    """What each name stands for. It stops at the first that stands for nothing."""
    for name in names:
        check_address(name)
    listed = _listed(remote, names)
    found = {name: [listed[name]] for name in names if name in listed}
    others = [name for name in dict.fromkeys(names) if name not in listed]
    if others:
        found[others[0]] = _resolve(remote, others[0], inside)  # alone, so that a wrong address fails only once
    if len(others) > 1 and found[others[0]]:
        answers = in_order(lambda name: _resolve(remote, name, inside), others[1:], _AT_ONCE, "feedline-find")
        with contextlib.closing(answers):
            for name, objects in zip(others[1:], answers, strict=True):
                found[name] = objects
                if not objects:
                    break
    return found


def _listed(remote: Remote, names: list[str]) -> dict[str, Object]:
    folders = defaultdict(list)
    for name in names:
        if not is_web(name) and not is_glob(name) and not _is_folder(name):
            folders[name.rpartition("/")[0]].append(name)
    listed: dict[str, Object] = {}
    for folder, its in folders.items():
        if len(its) >= _WORTH_A_LISTING:
            with contextlib.suppress(StorageError):  # the right to read need not include the right to list
                listed |= {each.address: each for each in remote.listing(folder, True, (min(its), max(its)))}
    return listed


def _resolve(remote: Remote, name: str, inside: str) -> list[Object]:
    pattern = f"{name.rstrip('/')}/{inside}" if _is_folder(name) else name
    if not is_glob(pattern):
        if one := remote.head(name):
            return [one]
        return [] if is_web(name) else _resolve(remote, name + "/", inside)
    if is_web(name):
        raise ConfigError(f"{shown(name)} needs a listing, which web servers lack; write a range, {{000..099}}.tar.")
    folder = fixed_start(pattern).rpartition("/")[0]
    if folder.count("/") < 2:
        raise ConfigError(f"{name} has a wildcard in the bucket's name; name the bucket in full.")
    wanted = pattern[len(folder) + 1 :].split("/")
    objects = remote.listing(folder, is_deep=len(wanted) > 1 or wanted == ["**"])
    kept = [each for each in objects if matches(each.url[len(folder) + 1 :].split("/"), wanted)]
    return sorted(kept, key=lambda each: each.url)


def _is_folder(name: str) -> bool:
    return shown(name) == name and (name.endswith("/") or name.count("/") == 2)
