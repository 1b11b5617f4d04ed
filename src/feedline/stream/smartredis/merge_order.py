"""The order in which the producers' datasets were merged, which is recorded in keys of Feedline's own.

The record only grows and every reader follows it, so a range means the same samples to any rank and any later job.
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from feedline.errors import StreamError
from feedline.stream.server import Server
from feedline.stream.wire_format import FieldType

_VERSION = "1"

# Every action may be repeated after a lost reply. It returns false if the record is not the one that its caller saw.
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
elseif action == 'checksum' then
  for i = 3, #ARGV, 2 do
    local known = call('HGET', entries, ARGV[i])
    if not known then return false end
    if known ~= '' and known ~= ARGV[i + 1] then return {ARGV[i]} end
    if known == '' then call('HSET', entries, ARGV[i], ARGV[i + 1]) end
  end
elseif action == 'delete' then
  call('DEL', head, chunks, entries)
end
return answer
"""


class Chunk(NamedTuple):
    """One dataset, which holds the samples `start` to `stop` of the merged order."""

    start: int
    stop: int
    entry: bytes


class MergeState(NamedTuple):
    """Says how far the lists have been merged."""

    origin: str  # This is empty until the first dataset is recorded.
    stop: int
    tensors: list[tuple[str, FieldType]]  # These make a sample. An autoencoder's tensor is listed twice.
    taken: list[tuple[int, bytes]]  # Each list has the number of its entries that were merged, and the last of them.


class MergeOrder:
    def __init__(self, server: Server, name: str, lists: int) -> None:
        self.server, self.key, self._lists = server, f"feedline:smartredis:{{{name}}}", lists

    def state(self) -> MergeState:
        names = "version", "origin", "stop", "tensors", "taken"
        version, origin, stop, tensors, taken = self.server.call(self.key, "HMGET", self.key, *names)
        if version is None:
            return MergeState("", 0, [], [(0, b"")] * self._lists)
        if version.decode() != _VERSION:
            raise StreamError(
                f"The record {self.key} at {self.server} has version {version.decode()!r} and this Feedline reads "
                f"version {_VERSION}; upgrade Feedline."
            )
        return MergeState(
            origin.decode(),
            int(stop),
            [(name, FieldType(dtype, tuple(shape))) for name, dtype, shape in json.loads(tensors)],
            [(count, entry.encode("latin-1")) for count, entry in json.loads(taken)],
        )

    def append(self, state: MergeState, datasets: Sequence[tuple[bytes, int]]) -> bytes | None:
        """Add (entry, length) pairs, unless another reader came first. If an entry is already there, return it.

        `state` has the origin and `stop` from before the addition, and `tensors` and `taken` from after it.
        """
        tensors = json.dumps([[name, *kind] for name, kind in state.tensors])
        taken = json.dumps([[count, entry.decode("latin-1")] for count, entry in state.taken])
        changes = _VERSION, state.origin or secrets.token_hex(6), tensors, taken
        repeated = self._run("append", state.origin, state.stop, *changes, *chain(*datasets))
        return repeated[0] if repeated else None

    def locate(self, origin: str, indices: Sequence[int]) -> list[Chunk]:
        """Find the chunks that hold these sorted samples."""
        found = self._run_on_existing("locate", origin, *indices)
        return [Chunk(int(start), int(stop), entry) for name, stop in found for start, entry in [name.split(b" ", 1)]]

    def compare_checksums(self, origin: str, checksums: Mapping[bytes, str]) -> bytes | None:
        """MergeOrder each dataset's checksum at its first download. If one has changed since then, return its entry."""
        changed = self._run_on_existing("checksum", origin, *chain(*checksums.items()))
        return changed[0] if changed else None

    def delete(self, origin: str) -> None:
        self._run("delete", origin)

    def _run(self, action: str, *arguments: Any) -> Any:
        keys = self.key, f"{self.key}:chunks", f"{self.key}:entries"
        return self.server.call(self.key, "EVAL", _SCRIPT, len(keys), *keys, action, *arguments)

    def _run_on_existing(self, action: str, *arguments: Any) -> list[Any]:
        reply: list[Any] | None = self._run(action, *arguments)
        if reply is None:
            raise StreamError(
                f"The record {self.key} at {self.server}, which says where this epoch's samples are, was flushed or "
                f"deleted, or its list was written anew. Run DEL {self.key}, and start with a new loader and no state."
            )
        return reply
