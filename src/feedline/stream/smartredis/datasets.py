"""Reads the producers' keys, and says what is wrong with them. It never writes to one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from feedline.errors import StreamError
from feedline.stream.server import Refusal, Server
from feedline.stream.smartredis import wire

_Decoded = TypeVar("_Decoded")


class DatasetError(StreamError):
    """One of a list's datasets cannot be used."""


class Datasets:
    def __init__(self, server: Server, name: str, prefixes: Sequence[str]) -> None:
        self.server, self._name = server, name
        self.lists = [prefix + name for prefix in prefixes]
        self.infos = [wire.info_key(prefix, name) for prefix in dict.fromkeys([*prefixes, ""])]

    def __str__(self) -> str:
        keys = ", ".join(self.lists[:3]) + (", ..." if len(self.lists) > 3 else "")
        return f"SmartRedis list {self._name!r}{'' if keys == self._name else f' ({keys})'} at {self.server}"

    def lengths(self) -> list[int]:
        try:
            return self.server.pipeline([(key, ("LLEN", key)) for key in self.lists])
        except Refusal as refusal:
            if not refusal.reply.startswith("WRONGTYPE"):
                raise
        raise StreamError(f"The {self} is a key of another type; pass the name that was given to append_to_list.")

    def entries(self, ranges: Sequence[tuple[int, int]]) -> list[list[bytes]]:
        """A range of each list, with its end included."""
        return self.server.pipeline([(key, ("LRANGE", key, *at)) for key, at in zip(self.lists, ranges, strict=True)])

    def info(self) -> dict[str, Any] | None:
        """What `publish_info` stored, from the first producer that called it."""
        for key, flat in zip(self.infos, self.server.pipeline([(k, ("HGETALL", k)) for k in self.infos]), strict=True):
            if flat:
                fields = dict(zip(flat[::2], flat[1::2], strict=True))
                return self._decode(key.encode().removesuffix(b".meta"), "metadata", wire.metadata_of, fields)
        return None

    def tensor_names(self, entry: bytes) -> list[str]:
        key = wire.meta_key(entry)
        names, complete = self.server.call(key, "HMGET", key, wire.TENSOR_NAMES, wire.COMPLETE)
        if complete is None:
            raise self._missing(entry)
        return self._decode(entry, "metadata", wire.values_of, names) if names else []

    def headers(self, entries: Sequence[bytes], tensors: Sequence[str]) -> list[list[wire.Header]]:
        """The types and shapes of each entry's tensors. None of their data is moved."""
        return self._get(entries, tensors, wire.header_of, "META")

    def arrays(self, entries: Sequence[bytes], tensors: Sequence[str]) -> list[list[Any]]:
        return self._get(entries, tensors, wire.array_of, "META", "BLOB")

    def fault(self, entry: bytes, problem: str) -> DatasetError:
        return DatasetError(f"Dataset {wire.text(entry)!r} of the {self} {problem}")

    def _get(
        self, entries: Sequence[bytes], tensors: Sequence[str], decode: Callable[[Any], _Decoded], *parts: str
    ) -> list[list[_Decoded]]:
        commands: list[tuple[bytes, tuple[Any, ...]]] = []
        for entry in entries:
            commands += [(key := wire.tensor_key(entry, name), ("AI.TENSORGET", key, *parts)) for name in tensors]
            # Last, since whoever overwrites a dataset takes this flag away first.
            commands.append((key := wire.meta_key(entry), ("HEXISTS", key, wire.COMPLETE)))
        try:
            replies = iter(self.server.pipeline(commands))
        except Refusal as refusal:
            raise self._diagnose(entries, tensors) or refusal from None
        found = []
        for entry in entries:
            found.append([self._decode(entry, f"tensor {name!r}", decode, next(replies)) for name in tensors])
            if not next(replies):
                raise self._missing(entry)
        return found

    def _diagnose(self, entries: Sequence[bytes], tensors: Sequence[str]) -> DatasetError | None:
        """RedisAI's errors name no key, so ask for one tensor at a time."""
        for entry in entries:
            held = self.tensor_names(entry)
            for name in tensors:
                if name not in held:
                    return self.lacks(entry, name, held)
                try:
                    self.server.call(key := wire.tensor_key(entry, name), "AI.TENSORGET", key, "META")
                except Refusal as refusal:
                    if "unknown command" in refusal.reply:
                        return self.fault(
                            entry,
                            "has no tensors, since the server lacks the RedisAI module, which SmartRedis needs. Use "
                            "SmartSim's database, or write with feedline.StreamWriter, which needs only Redis.",
                        )
                    return self.fault(
                        entry,
                        f"is marked complete, but its tensor {name!r} cannot be read ({refusal.reply}). It was deleted "
                        "or evicted, or put_dataset failed; see the producer's log, and write the list anew.",
                    )
        return None

    def lacks(self, entry: bytes, name: str, held: Sequence[str]) -> DatasetError:
        return self.fault(
            entry,
            f"has no tensor {name!r}; it has {', '.join(map(repr, held)) or 'none'}. Put the same tensors in every "
            "dataset, and name them with sample_name= and target_name=, or with publish_info().",
        )

    def _missing(self, entry: bytes) -> DatasetError:
        return self.fault(
            entry,
            "was deleted, is being overwritten, or was appended before it was put. Call put_dataset before "
            "append_to_list, and leave a dataset alone while it may be read.",
        )

    def _decode(self, entry: bytes, part: str, decode: Callable[[Any], _Decoded], raw: Any) -> _Decoded:
        try:
            return decode(raw)
        except ValueError as error:
            raise self.fault(entry, f"has {part} that cannot be used: {error}. Write it with SmartRedis.") from None
