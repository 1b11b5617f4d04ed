"""Decides which documents share a row, from their lengths alone. States depend on this, so it must never change.

Documents of one length are interchangeable, so the rows are planned on the histogram of lengths, many equal rows at a
time. The documents then take their places in a fixed shuffled order, which mixes every row from the whole source.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from feedline.sampling.keys import derive
from feedline.sampling.permutation import Indices, permute

_FULL_ENOUGH = 0.995  # If best fit leaves the rows emptier than this, exact fit is tried too.
_EXACT_FIT_STEPS = 6_000_000  # This bounds the search at a few seconds. Best fit places whatever is left.


class Packing(NamedTuple):
    """Row r holds `pieces[starts[r] : starts[r + 1]]`. Of n documents, part p of document d is piece `p * n + d`."""

    starts: Indices
    pieces: Indices


class _Placement(NamedTuple):
    """Each of `rows` consecutive rows gets `copies` pieces of this size."""

    size: int
    first_row: int
    rows: int
    copies: int


def pack(lengths: Indices, length: int, split: bool) -> Packing:
    """Pack documents into rows of `length`. A longer one is cut into parts if `split`, and else gives its first."""
    pieces, sizes = _pieces(lengths, length, split)
    if not len(pieces):
        return Packing(np.zeros(1, np.int64), pieces)
    order = permute(np.arange(len(pieces)), len(pieces), derive(0, "packed pieces"))
    order = order[_stable_order(length - sizes[order])]
    counts = dict(zip(*(each.tolist() for each in np.unique(sizes, return_counts=True)), strict=True))
    placements, rows = _best_fit(counts, length)
    if int(sizes.sum()) < _FULL_ENOUGH * (rows - 1) * length:
        placements, rows = min((placements, rows), _exact_fit(counts, length), key=lambda plan: plan[1])
    # The rows were planned from the longest pieces to the shortest, which an unshuffled loader should not see.
    row_of = permute(np.arange(rows), rows, derive(0, "packed rows"))[_row_numbers(placements)]
    starts = np.concatenate([[0], np.bincount(row_of, minlength=rows).cumsum()])
    return Packing(starts, pieces[order[_stable_order(row_of)]])


def _pieces(lengths: Indices, length: int, split: bool) -> tuple[Indices, Indices]:
    """Return the pieces and their sizes. An empty document has none."""
    parts = -(-lengths // length) if split else np.minimum(lengths, 1)
    documents, part = np.repeat(np.arange(len(lengths)), parts), _count_within(parts)
    return part * len(lengths) + documents, np.minimum(lengths[documents] - part * length, length)


def _best_fit(counts: dict[int, int], length: int, rows: int = 0) -> tuple[list[_Placement], int]:
    """Put each piece, longest first, into the fullest row that has room. New rows are numbered from `rows`."""
    placements = []
    rooms: list[int] = []  # These are the sorted keys of `with_room`.
    with_room: dict[int, list[range]] = defaultdict(list)

    def put(room: int, span: range) -> None:
        if span and room:
            if not with_room[room]:
                insort(rooms, room)
            with_room[room].append(span)

    for size, left in sorted(counts.items(), reverse=True):
        while left:
            if (place := bisect_left(rooms, size)) < len(rooms):
                room = rooms[place]
                span = with_room[room].pop()
                if not with_room[room]:
                    del rooms[place]
            else:
                room, span = length, range(rows, rows + max(left // (length // size), 1))
                rows = span.stop
            copies = min(room // size, left)
            used = min(len(span), left // copies)
            placements.append(_Placement(size, span.start, used, copies))
            put(room, span[used:])
            put(room - size * copies, span[:used])
            left -= used * copies
    return placements, rows


def _exact_fit(counts: dict[int, int], length: int) -> tuple[list[_Placement], int]:
    """Fill each row as exactly as possible. This beats best fit where there are few short pieces to fill its gaps."""
    counts, sizes = dict(counts), sorted(counts)
    placements, rows, steps = [], 0, 0
    while sizes and steps < _EXACT_FIT_STEPS:
        pattern, cost = _fullest_row(counts, sizes, length)
        repeats = min(counts[size] // copies for size, copies in pattern.items())
        for size, copies in pattern.items():
            placements.append(_Placement(size, rows, repeats, copies))
            counts[size] -= repeats * copies
            if not counts[size]:
                sizes.remove(size)
        rows, steps = rows + repeats, steps + cost
    rest, rows = _best_fit(counts, length, rows)
    return placements + rest, rows


def _fullest_row(counts: dict[int, int], sizes: list[int], length: int) -> tuple[dict[int, int], int]:
    """Choose how many of each size go with the longest piece, preferring long ones. Return that and its cost."""
    longest = sizes[-1]
    room = length - longest
    # Bit k of `rooms` says that some choice of the pieces so far leaves k places free.
    rooms, tried = 1 << room, []
    for place in reversed(range(bisect_right(sizes, room))):
        size = sizes[place]
        for _ in range(min(counts[size] - (size == longest), room // size)):
            tried.append((size, rooms))
            rooms |= rooms >> size
        if rooms & 1:
            break
    free, pattern = (rooms & -rooms).bit_length() - 1, {longest: 1}
    for size, earlier in reversed(tried):
        if not earlier >> free & 1:
            free += size
            pattern[size] = pattern.get(size, 0) + 1
    return pattern, (len(tried) + 16) * (1 + room // 2048)


def _row_numbers(placements: list[_Placement]) -> Indices:
    """Return the row of each piece, from the longest piece to the shortest."""
    _, first_rows, rows, copies = np.array(sorted(placements, key=lambda each: -each.size), np.int64).T
    return np.repeat(np.repeat(first_rows, rows) + _count_within(rows), np.repeat(copies, rows))


def _count_within(counts: Indices) -> Indices:
    """Count from 0 up to each of `counts` in turn."""
    firsts: Indices = np.repeat(counts.cumsum() - counts, counts)
    return np.arange(len(firsts)) - firsts


def _stable_order(keys: Indices) -> Indices:
    """Sort by 16 bits at a time, which NumPy does in linear time."""
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    for shift in range(16, int(keys.max()).bit_length(), 16):
        order = order[np.argsort((keys >> shift).astype(np.uint16)[order], kind="stable")]
    return order
