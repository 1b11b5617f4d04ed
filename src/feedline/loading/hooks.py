"""What the data modules and the command line may do with a `Loader`, beyond what its users can.

These are functions and not methods, so that they do not become part of the public interface. A subclass may also
override `Loader._prepare_pass` and `Loader._plan`.
"""

from typing import Any

from feedline.loading.group_by import GroupedEpochs
from feedline.loading.iterator import Setup
from feedline.loading.loader import Loader
from feedline.loading.position import Position
from feedline.loading.stats import Stats
from feedline.sampling.plan import Plan


def plan_of(loader: Loader[Any]) -> Plan:
    """Return the plan of the running epoch, or else of the next."""
    return loader._plan()


def setup_of(loader: Loader[Any]) -> Setup:
    """Return the settings that a pass would have if it began now."""
    return loader._setup()


def stats_of(loader: Loader[Any]) -> Stats:
    return loader._stats


def position_of(loader: Loader[Any]) -> Position:
    return loader._synced_cursor().position


def state_at(loader: Loader[Any], position: Position) -> dict[str, Any]:
    """Return the state that the loader had at `position`, a few batches ago."""
    return loader._epochs.save(position)


def seek(loader: Loader[Any], position: Position) -> None:
    """Go to `position`, as loading a state would."""
    loader._synced_cursor().seek(position)


def share_position(loader: Loader[Any], earlier: Loader[Any]) -> None:
    """Make a new loader of the same data go on from wherever `earlier` is or gets to."""
    loader._cursor = earlier._cursor


def group_steps_together(loader: Loader[Any], steps: int) -> None:
    """Make `group_by` treat this many steps as one batch, so that only the optimiser's batch decides the order."""
    if isinstance(loader._epochs, GroupedEpochs):
        loader._epochs.steps_together = steps


def silence(loader: Loader[Any], topic: str) -> None:
    """Leave out the warning about one of the topics of `explain.warnings_for`."""
    loader._warned.add(topic)


def requested_workers(loader: Loader[Any]) -> int | None:
    """Return `num_workers` as the user gave it, which is None if the loader chooses."""
    return loader._num_workers


def keep_on_cpu(loader: Loader[Any]) -> None:
    """Deliver whole batches in ordinary memory, since this machine need not be the one that trains."""
    loader._device, loader.pin_memory, loader._split_stages = None, False, False


def read_as_one_rank(loader: Loader[Any], batch_size: int | None, largest_guess: int) -> None:
    """Read all the data in this process, at `batch_size` or else at about one rank's batch size."""
    loader._sharding.use_one_rank(batch_size, largest_guess)
