"""Where a loader stands, and the saved form of that.

Each iterator has a `Pass`, which holds its own position and commits it to the loader's `Cursor` as a batch is handed
over. Nothing else moves the cursor, apart from `set_epoch` and `seek`, which the user asks for.

With two iterators alive, one is the training loop's and the other is a peek or was abandoned. The calls that they make
are the same either way, so `Pass._peeks_into` tells them apart by who asks for the batches and by how many.
"""

import dis
import weakref
from collections.abc import Iterable, Mapping
from numbers import Number
from types import FrameType
from typing import Any, NamedTuple

from feedline.errors import LONGEST_NUMBER, StateError
from feedline.sampling.order import Order

VERSION = 1
# A second iterator that takes more batches than this in a row may be a new training loop.
LONGEST_PEEK = 4

_REMEDIES = {
    "length": "use the same data",
    "source": "use the same files, labels and subset",
    "order": "pass the same shuffle, repeats, lanes, weights and sampler",
    "seed": "pass the same seed",
}


class Position(NamedTuple):
    epoch: int
    offset: int = 0  # This many of the epoch's samples have been handed over, on all ranks together.
    is_at_end: bool = False  # The epoch is finished, however long the source has become since.


class Cursor:
    """A loader's position, and where its next pass starts. They differ after a `break`, which restarts the epoch."""

    def __init__(self, epoch: int) -> None:
        self.start = self._committed = Position(epoch)
        self.restarts = 0  # The epoch at `start` was left unfinished and begun again this many times.
        self._has_begun = False
        self._was_set = False  # `set_epoch` chose `start`, and no pass has begun since.
        self._loaded: Position | None = None  # `set_epoch` keeps this position until its epoch is finished.
        # A running pass compares these with what it saw earlier, to notice calls that were made inside the loop.
        self._seeks = self._epochs_set = 0
        self._last_seek = self.start
        # These are the pass that committed last, and one that has handed over batches since without committing.
        self._loop: weakref.ref[Pass] | None = None
        self._peek: weakref.ref[Pass] | None = None

    @property
    def position(self) -> Position:
        """The position after the last batch that the training loop was handed."""
        peek, loop = _if_open(self._peek), _if_open(self._loop)
        return peek.position if peek is not None and peek._counts_while_held(loop) else self._committed

    def set_epoch(self, epoch: int) -> None:
        if self._loaded is not None and self._loaded.epoch != epoch:
            self._loaded = None
        self._committed, self._peek = self._loaded or Position(epoch), None
        self._start_at(self._committed)
        self._was_set = True
        self._epochs_set += 1

    def seek(self, position: Position) -> None:
        """Go to `position`. Passes start there until its epoch is finished or another epoch is set."""
        # If the script has asked for this very epoch, it gets an empty pass, so that no epoch is run twice.
        moves_on = position.is_at_end and not (self._was_set and self.start.epoch == position.epoch)
        self._committed = self._loaded = self._last_seek = position
        self._peek = None
        self._start_at(Position(position.epoch + 1) if moves_on else position)
        self._seeks += 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_committed": self.position, "_loop": None, "_peek": None}

    def _start_at(self, position: Position) -> None:
        self.start, self._has_begun, self.restarts = position, False, 0


class Pass:
    """One iterator's own position. Only the iterator holds it, so the cursor can tell when the iterator is dropped."""

    def __init__(self, cursor: Cursor, in_for_loop: bool) -> None:
        cursor.restarts += cursor._has_begun and _if_open(cursor._loop) is None  # A peek in a loop is no restart.
        cursor._has_begun, cursor._was_set = True, False
        self._cursor, self._seeks_seen, self._epochs_set_seen = cursor, cursor._seeks, cursor._epochs_set
        self.position, self._in_for_loop = cursor.start, in_for_loop
        self.is_finished = False  # The pass has no more batches.
        self.is_open = True  # Its loop is still running, because it has raised neither StopIteration nor an error.
        self._batches = self._batches_in_a_row = 0
        self._was_lapped = False  # Another pass has gone through a whole epoch since this one's last batch.

    def follow_seek(self) -> None:
        """Apply a seek that was made inside the loop. One that lands in another epoch finishes this pass."""
        cursor = self._cursor
        if self.is_finished or self._seeks_seen == cursor._seeks:
            return
        if cursor._last_seek.epoch == self.position.epoch:
            self._seeks_seen, self.position = cursor._seeks, cursor._last_seek
        else:
            self.is_finished = True

    def commit(self, offset: int, is_last: bool, batches: int = 1) -> None:
        """Move to `offset`, and take the loader along unless this pass is a peek inside another one's loop."""
        cursor, this = self._cursor, weakref.ref(self)
        position, following = Position(self.position.epoch, offset, is_last), Position(self.position.epoch + 1)
        in_a_row = self._batches_in_a_row + 1 if _if_open(cursor._peek) is self else 1
        loop = _if_open(cursor._loop)
        peeks_into = loop if loop is not None and self._peeks_into(loop, position, in_a_row) else None
        # Nothing below calls a function, where a Ctrl-C could be raised after the batch has been counted.
        self.position, self.is_finished, self.is_open = position, is_last, True
        self._batches, self._batches_in_a_row, self._was_lapped = self._batches + batches, in_a_row, False
        if peeks_into is None:
            cursor._committed, cursor._loop, cursor._peek = position, this, None
        else:
            cursor._peek = this
            peeks_into._was_lapped |= is_last
        if is_last and self._epochs_set_seen == cursor._epochs_set:  # A later `set_epoch` must not be undone.
            cursor.start, cursor._has_begun, cursor.restarts = following, False, 0
        if is_last and self._batches > 1:  # A single batch may have been a peek.
            cursor._loaded = None

    def stop(self) -> None:
        """Note that the iterator has raised StopIteration, which shows that it was no peek."""
        if self._seeks_seen == self._cursor._seeks:
            self._cursor._loaded = None
        self._seeks_seen, self.is_open = -1, False

    def _peeks_into(self, loop: "Pass", position: Position, in_a_row: int) -> bool:
        """Tell whether this pass is a peek, now that it has taken `in_a_row` batches since the last one of `loop`."""
        if loop is self or (position.is_at_end and loop.is_finished):
            return False
        if loop._is_surely_running():
            return True
        has_overtaken = self._in_for_loop and position > self._cursor._committed
        return in_a_row <= LONGEST_PEEK and not position.is_at_end and not has_overtaken

    def _counts_while_held(self, loop: "Pass | None") -> bool:
        """Tell whether a supposed peek is more likely a new loop. If it is dropped, the state goes back to `loop`."""
        if self._batches_in_a_row > LONGEST_PEEK:
            return True
        if loop is None or loop._is_surely_running():
            return False
        committed = self._cursor._committed
        return self._in_for_loop or (self.position.epoch == committed.epoch and self.position > committed)

    def _is_surely_running(self) -> bool:
        """A `for` statement drops its iterator when it ends, so one that is still alive is in the loop's body."""
        is_undisturbed = self._epochs_set_seen == self._cursor._epochs_set and not self._was_lapped
        return self._in_for_loop and is_undisturbed


def is_for_statement(caller: FrameType | None) -> bool:
    """Tell whether `caller` is asking for an item in a `for` statement, directly or through `enumerate` or the like."""
    if caller is None:
        return False
    operations = (dis.opname[code] for code in caller.f_code.co_code[caller.f_lasti :: 2])
    return next(name for name in operations if name != "EXTENDED_ARG") == "FOR_ITER"


def _if_open(reference: "weakref.ref[Pass] | None") -> Pass | None:
    found = None if reference is None else reference()
    return found if found is not None and found.is_open else None


def save_state(position: Position, order: Order, source: str) -> dict[str, Any]:
    """Make a loader's state.

    The keys are fixed for good. `torch.distributed.checkpoint` uses a fresh loader's state as a template, so a key
    that was added later would make every older checkpoint unreadable.
    """
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "position": order.length if position.is_at_end else position.offset,
        "length": order.length,
        "source": source,
        "order": order.describe(),
        "seed": order.seed,
    }


def read_state(state: Any, order: Order, source: str) -> Position:
    """Return the position that `state` records, after checking that it means the same batches here."""
    if not isinstance(state, Mapping):
        raise StateError(f"The state is a {type(state).__name__}; pass the dict that Loader.state_dict() returned.")
    check_version(state, VERSION)
    ours = save_state(Position(0), order, source)
    check_plain(state, ours)
    if missing := [key for key in ours if key not in state]:
        raise StateError(f"The state lacks {', '.join(missing)}; pass the dict that Loader.state_dict() returned.")
    if differences := [
        f"{key} was {state[key]!r} and is now {ours[key]!r} ({remedy})"
        for key, remedy in _REMEDIES.items()
        if state[key] != ours[key]
    ]:
        raise StateError(
            f"The state is from another loader: {'; '.join(differences)}. "
            "To go on with this one from the start of an epoch, call set_epoch instead."
        )
    epoch, position = state["epoch"], state["position"]
    if type(epoch) is not int or type(position) is not int or epoch < 0 or not 0 <= position <= order.length:
        raise StateError(
            f"The state has epoch={epoch!r} and position={position!r}, but both must be whole numbers from 0, and the "
            f"position at most {order.length}; load it as Loader.state_dict() returned it."
        )
    if epoch > order.last_epoch:
        raise StateError(f"The state has epoch={epoch}, and the last is {order.last_epoch}; load it as it was saved.")
    return Position(epoch, position, position == order.length)


def check_version(state: Mapping[str, Any], version: int) -> None:
    check_plain(state, ["version"])
    if state.get("version", version) != version:
        raise StateError(
            f"The state has version {state['version']!r} and this Feedline reads version {version}; upgrade Feedline."
        )


def check_plain(state: Mapping[str, Any], keys: Iterable[str]) -> None:
    """Refuse values that cannot even be compared or printed, such as tensors that were gathered from all ranks."""
    for key in keys:
        value = state.get(key)
        is_scalar = isinstance(value, str | Number | None) or getattr(value, "ndim", None) == 0
        if not is_scalar or (isinstance(value, int) and value.bit_length() > LONGEST_NUMBER):
            raise StateError(
                f"The state's {key} is a {type(value).__name__} that no loader saves; load the state as it was saved."
            )
