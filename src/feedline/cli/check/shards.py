"""Opens the sound shards of a pattern, and notes the others. `Tars` itself stops at the first bad one."""

import threading

from feedline.cli import output
from feedline.cli.check.findings import Bad
from feedline.errors import ConfigError
from feedline.image.translate.recognize import Transform
from feedline.sources.tars import Tars
from feedline.sources.tars.index import OwnIndex
from feedline.storage import Storage, StoredObject
from feedline.util.threads import as_finished


class NoSoundShard(Exception):
    """There is nothing left to read."""


def open_sound(bad: list[Bad], pattern: str, transform: Transform) -> Tars:
    storage = Storage()
    shards = storage.expand(pattern)

    def fault_of(shard: StoredObject, _: threading.Event) -> str | None:
        """A lost connection is raised, since it says nothing about the shard."""
        try:
            OwnIndex(storage, [shard])
        except ConfigError as error:
            return str(error).removeprefix(shard.url).strip().removeprefix("is ")
        return None

    faults: dict[StoredObject, str | None] = {}
    with output.progress("Indexing", len(shards)) as advance:
        for shard, fault in as_finished(fault_of, shards):
            faults[shard] = fault
            advance(1)
    bad += [Bad(None, shard.url, fault) for shard in shards if (fault := faults[shard]) is not None]
    if len(bad) == len(shards):
        raise NoSoundShard
    sound = [shard.address for shard in shards if not faults[shard]]
    return Tars(sound if bad else pattern, transform)
