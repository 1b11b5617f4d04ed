"""The order in which the producers' datasets were merged, kept in keys of Feedline's own. docs/smartsim.md has them.

It only grows, and every reader follows it, so a range of samples means the same to any rank and any later job.
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from feedline.errors import StreamError
from feedline.stream.server import Server
from feedline.stream.wire import FieldType

VERSION = "1"

# Every action may be repeated after a lost reply.
_SCRIPT = """
local call, head, chunks, entries = redis.call, KEYS[1], KEYS[2], KEYS[3]
local action, stored = ARGV[1], call('HMGET', head, 'origin', 'stop')
if (stored[1] or '') ~= ARGV[2] then return false end
local answer = {}
if action == 'append' then
  local stop, seen = tonumber(stored[2] or 0), {}
  if stop ~= tonumber(ARGV[3]) then return false end
  if not stored[1] then call('DEL', chunks, entries) end
  for i = 8, #ARGV, 2 do
    if seen[ARGV[i]] or call('HEXISTS', entries, ARGV[i]) == 1 then return {ARGV[i]} end
    seen[ARGV[i]] = true
  end
  for i = 8, #ARGV, 2 do
    call('ZADD', chunks, stop + ARGV[i + 1], string.format('%d ', stop) .. ARGV[i])
    call('HSET', entries, ARGV[i], '')
    stop = stop + ARGV[i + 1]
  end
  call('HSET', head, 'version', ARGV[4], 'origin', ARGV[5], 'tensors', ARGV[6], 'taken', ARGV[7], 'stop', stop)
elseif action == 'locate' then
  local stop = 0
  for i = 3, #ARGV do
    if tonumber(ARGV[i]) >= stop then
      local chunk = call('ZRANGEBYSCORE', chunks, '(' .. ARGV[i], '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
      if #chunk == 0 then return false end
      answer[#answer + 1], stop = chunk, tonumber(chunk[2])
    end
  end
elseif action == 'witness' then
  for i = 3, #ARGV, 2 do
    local known = call('HGET', entries, ARGV[i])
    if not known then return false end
    if known ~= '' and known ~= ARGV[i + 1] then return {ARGV[i]} end
    if known == '' then call('HSET', entries, ARGV[i], ARGV[i + 1]) end
  end
elseif action == 'retire' then
  call('DEL', head, chunks, entries)
end
return answer
"""


class Chunk(NamedTuple):
    """A dataset, and the samples of the merged order that it holds."""

    start: int
    stop: int
    entry: bytes


class Head(NamedTuple):
    origin: str  # empty before the first dataset
    stop: int
    tensors: list[tuple[str, FieldType]]  # those of a sample; an autoencoder's one is there twice
    taken: list[tuple[int, bytes]]  # of each producer's list: how many entries, and the last of them


class Record:
    def __init__(self, server: Server, name: str, lists: int) -> None:
        self.server, self.key, self._lists = server, f"feedline:smartredis:{{{name}}}", lists

    def head(self) -> Head:
        names = "version", "origin", "stop", "tensors", "taken"
        version, origin, stop, tensors, taken = self.server.call(self.key, "HMGET", self.key, *names)
        if version is None:
            return Head("", 0, [], [(0, b"")] * self._lists)
        if version.decode() != VERSION:
            raise StreamError(
                f"The record {self.key} at {self.server} has version {version.decode()!r} and this Feedline reads "
                f"version {VERSION}; upgrade Feedline."
            )
        return Head(
            origin.decode(),
            int(stop),
            [(name, FieldType(dtype, tuple(shape))) for name, dtype, shape in json.loads(tensors)],
            [(count, entry.encode("latin-1")) for count, entry in json.loads(taken)],
        )

    def append(self, head: Head, datasets: Sequence[tuple[bytes, int]]) -> bytes | None:
        """Add (entry, rows) pairs, unless another reader came first. Gives an entry that is there already, if any.

        `head` has the origin and stop from before them, and the tensors and counts from after.
        """
        tensors = json.dumps([[name, *kind] for name, kind in head.tensors])
        taken = json.dumps([[count, entry.decode("latin-1")] for count, entry in head.taken])
        changes = VERSION, head.origin or secrets.token_hex(6), tensors, taken
        repeated = self._run("append", head.origin, head.stop, *changes, *(part for pair in datasets for part in pair))
        return repeated[0] if repeated else None

    def locate(self, origin: str, indices: Sequence[int]) -> list[Chunk]:
        """The chunks that hold these ascending samples."""
        found = self._still_there(self._run("locate", origin, *indices))
        return [Chunk(int(start), int(stop), entry) for name, stop in found for start, entry in [name.split(b" ", 1)]]

    def witness(self, origin: str, checksums: Mapping[bytes, str]) -> bytes | None:
        """Note what some datasets held. Gives one that held something else when it was first read, if any."""
        changed = self._still_there(
            self._run("witness", origin, *(part for pair in checksums.items() for part in pair))
        )
        return changed[0] if changed else None

    def retire(self, origin: str) -> None:
        self._run("retire", origin)

    def _run(self, action: str, *arguments: Any) -> Any:
        keys = self.key, f"{self.key}:chunks", f"{self.key}:entries"
        return self.server.call(self.key, "EVAL", _SCRIPT, len(keys), *keys, action, *arguments)

    def _still_there(self, reply: list[Any] | None) -> list[Any]:
        if reply is None:
            raise StreamError(
                f"The record {self.key} at {self.server}, which says where this epoch's samples are, was flushed or "
                f"deleted, or its list was written anew. Run DEL {self.key}, and start with a new loader and no state."
            )
        return reply
