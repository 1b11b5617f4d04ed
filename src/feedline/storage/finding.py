"""Finds the remote objects that names, folders and globs stand for."""

import contextlib
from collections import defaultdict

from feedline.errors import ConfigError
from feedline.storage.objects import (
    StorageError,
    StoredObject,
    check_address,
    expand_braces,
    is_glob,
    is_web,
    literal_prefix,
    matches_glob,
    shown,
)
from feedline.storage.remote import Remote
from feedline.util.threads import in_order

_PARALLEL_LOOKUPS = 32
_WORTH_A_LISTING = 16  # For this many names in one folder, one listing is cheaper than a request for each.


def find_objects(remote: Remote, names: list[str], inside: str) -> dict[str, list[StoredObject]]:
    """Return the objects that each name stands for, in few requests. Stop at the first name that has none."""
    for name in names:
        check_address(name)
    listed = _find_by_listing(remote, names)
    found = {name: [listed[name]] for name in names if name in listed}
    others = [name for name in dict.fromkeys(names) if name not in listed]
    if others:
        # The first name is looked up alone, so that a wrong address fails only once.
        found[others[0]] = _resolve(remote, others[0], inside)
    if len(others) > 1 and found[others[0]]:
        answers = in_order(lambda name: _resolve(remote, name, inside), others[1:], _PARALLEL_LOOKUPS, "feedline-find")
        with contextlib.closing(answers):
            for name, objects in zip(others[1:], answers, strict=True):
                found[name] = objects
                if not objects:
                    break
    return found


def _find_by_listing(remote: Remote, names: list[str]) -> dict[str, StoredObject]:
    folders = defaultdict(list)
    for name in names:
        if not is_web(name) and not is_glob(name) and not _is_folder(name):
            folders[name.rpartition("/")[0]].append(name)
    listed: dict[str, StoredObject] = {}
    for folder, in_folder in folders.items():
        if len(in_folder) >= _WORTH_A_LISTING:
            with contextlib.suppress(StorageError):  # A user who may read need not be allowed to list.
                listed |= {
                    each.address: each for each in remote.listing(folder, True, (min(in_folder), max(in_folder)))
                }
    return listed


def _resolve(remote: Remote, name: str, inside: str) -> list[StoredObject]:
    pattern = f"{name.rstrip('/')}/{inside}" if _is_folder(name) else name
    if not is_glob(pattern):
        if (one := remote.head(name)) is None:
            return [] if is_web(name) else _resolve(remote, name + "/", inside)
        if one.size == 0 and not is_web(name):  # Some tools mark a folder with an empty object of its name.
            with contextlib.suppress(StorageError):
                return _resolve(remote, name + "/", inside) or [one]
        return [one]
    if is_web(name):
        raise ConfigError(f"{shown(name)} needs a listing, which web servers lack; write a range, {{000..099}}.tar.")
    folder = literal_prefix(pattern).rpartition("/")[0]
    if folder.count("/") < 2:
        raise ConfigError(f"{name} has a wildcard in the bucket's name; name the bucket in full.")
    wanted = pattern[len(folder) + 1 :].split("/")
    objects = remote.listing(folder, is_deep=len(wanted) > 1 or wanted == ["**"])
    globs = [[*wanted[:-1], last] for last in expand_braces(wanted[-1])]  # `inside` may still have braces.
    kept = [
        each for each in objects if any(matches_glob(each.url[len(folder) + 1 :].split("/"), glob) for glob in globs)
    ]
    return sorted(kept, key=lambda each: each.url)


def _is_folder(name: str) -> bool:
    return shown(name) == name and (name.endswith("/") or name.count("/") == 2)
