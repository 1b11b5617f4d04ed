"""Where a loader stands, and where its next iteration starts."""

from typing import NamedTuple


class Place(NamedTuple):
    epoch: int
    position: int


class Cursor:
    def __init__(self, epoch: int) -> None:
        self.place = Place(epoch, 0)  # just after the last batch handed over
        self.is_at_end = False  # of that epoch, however long the source has become since
        self.jumps = 0  # a running iterator follows a jump
        self.landing = self.place  # where the last jump went
        self.requests = 0  # a running iterator must not undo a later `set_epoch`
        self.restarts = 0  # how often the current epoch was abandoned and begun again
        self._start = self.place
        self._loaded: Place | None = None
        self._loaded_at_end = False
        self._requested = False
        self._begun = False

    @property
    def upcoming_epoch(self) -> int:
        """The epoch that is running, or that the next iteration will run."""
        return self._start.epoch

    def position_in(self, length: int) -> int:
        return length if self.is_at_end else self.place.position

    def set_epoch(self, epoch: int) -> None:
        if self._loaded is not None and self._loaded.epoch != epoch:
            self._loaded = None
        self.move(self._loaded or Place(epoch, 0), self._loaded is not None and self._loaded_at_end)
        self._start_at(self.place)
        self._requested = True
        self.requests += 1

    def jump(self, place: Place, at_end: bool) -> None:
        """Go to `place`, and keep coming back to it until its epoch is finished or another is asked for."""
        epoch_was_asked_for = self._requested and self._start.epoch == place.epoch
        self.move(place, at_end)
        self.landing, self._loaded, self._loaded_at_end = place, place, at_end
        self._start_at(Place(place.epoch + 1, 0) if at_end and not epoch_was_asked_for else place)
        self.jumps += 1

    def begin(self) -> Place:
        self.restarts += self._begun
        self._begun, self._requested = True, False
        return self._start

    def move(self, place: Place, at_end: bool = False) -> None:
        self.place, self.is_at_end = place, at_end

    def forget_loaded(self) -> None:
        self._loaded = None

    def finish(self, place: Place, requests_seen: int) -> None:
        """The epoch ended at `place`."""
        self.move(place, at_end=True)
        if requests_seen == self.requests:
            self._start_at(Place(place.epoch + 1, 0))

    def _start_at(self, place: Place) -> None:
        self._start, self._begun, self.restarts = place, False, 0
