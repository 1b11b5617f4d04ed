"""Which samples the next epoch covers."""

from dataclasses import dataclass
from typing import Literal

from feedline.errors import ConfigError, whole_number
from feedline.sources.growing import EpochRange
from feedline.stream.log import Status

Mode = Literal["snapshot", "all", "once"]
_EVERYTHING = 1 << 52  # the server's numbers are doubles


@dataclass(frozen=True)
class Coverage:
    mode: Mode
    window: int | None

    def __post_init__(self) -> None:
        if self.mode not in ("snapshot", "all", "once"):
            raise ConfigError(f'mode={self.mode!r} is not a way to read a stream; use "snapshot", "all" or "once".')
        if self.window is not None:
            object.__setattr__(self, "window", whole_number("window", self.window, 1))
            if self.mode == "once":
                raise ConfigError(f'window={self.window} skips samples and mode="once" reads each; choose one.')

    def reach(self, previous: EpochRange | None) -> int:
        """How many of the newest samples the next cut may need that nothing holds yet."""
        return (self.window or _EVERYTHING) if previous is None or self.mode == "all" else 0

    def start(self, status: Status, previous: EpochRange | None) -> int:
        if previous is not None and self.mode != "all":
            return previous.stop if self.mode == "once" else previous.start
        return max(status.first, status.stop - (self.window or _EVERYTHING))

    def next_cut(self, status: Status, previous: EpochRange | None, batch: int) -> EpochRange | None:
        """None until there is a global batch, or the log has ended."""
        start, stop = self.start(status, previous), status.stop
        if previous is not None and self.mode == "snapshot":
            return previous._replace(is_last=status.ended)
        if not status.ended and stop - start < batch:
            return None
        if not status.ended and self.mode == "once":
            # Two cuts are held at a time, so a larger one would leave the writers no room.
            count = min(stop - start, max((status.capacity or _EVERYTHING) // 2, batch))
            stop = start + count - count % batch
        return EpochRange(status.origin, start, stop, status.ended)

    def follows(self, cut: EpochRange, previous: EpochRange | None) -> bool:
        """Whether a cut that was recorded earlier can come after `previous`."""
        if previous is None or self.mode == "all":
            return True
        return cut.start == previous.stop if self.mode == "once" else cut[:3] == previous[:3]

    def check_batch(self, status: Status, batch: int) -> None:
        for name, most in ("window", self.window), ("max_samples", None if status.ended else status.capacity):
            if most is not None and most < batch:
                raise ConfigError(
                    f"{name}={most} can never hold a global batch of {batch} samples; raise it, or use a smaller batch."
                )

    def stalls(self, status: Status, previous: EpochRange | None, cut: EpochRange) -> bool:
        """Whether a writer waits for room that neither the last epoch nor this one will ever make."""
        if self.mode != "all" or previous != cut or not (status.waits and status.waiting and status.capacity):
            return False
        return cut.stop - cut.start + status.waiting > status.capacity
