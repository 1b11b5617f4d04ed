"""Keeps the seek indexes of one data set's JPEGs, for later epochs, later runs and other ranks."""


class SeekStore:
    hits = 0
    misses = 0

    @staticmethod
    def of(namespace: str) -> "SeekStore":
        return SeekStore()

    def refresh(self) -> None:
        """Pick up packs that other ranks or runs published."""

    def flush(self) -> None:
        """Publish what is pending."""

    def describe(self) -> str:
        return "no seek index: the native extension is not in use"
