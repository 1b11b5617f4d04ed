"""What a benchmark found."""

from dataclasses import dataclass, field

STAGES = ("read", "decode", "transform", "dataset", "collate")


@dataclass(frozen=True)
class Epoch:
    """Some runs of Feedline."""

    rates: list[float]  # samples a second, of each run
    seconds: float  # on the clock, of all runs
    spent: dict[str, float]  # seconds in each stage, summed over workers

    def share(self, stage: str) -> float:
        return self.spent[stage] / (sum(self.spent.values()) or 1)


@dataclass(frozen=True)
class Images:
    """Of a few of the image files."""

    slow_formats: dict[str, float] = field(default_factory=dict)  # the share of the files in each that Pillow decodes
    width: int = 0  # medians
    height: int = 0


@dataclass(frozen=True)
class Figures:
    as_stored: Epoch  # the very first reading, before the system has cached the files
    first: Epoch
    later: Epoch
    stock: dict[int, list[float]] = field(default_factory=dict)  # the rate of each run, by the number of workers
    # The set-up:
    source: str = "the dataset"
    recipe: str = ""
    samples: int = 0
    samples_timed: int = 0
    bad_samples: int = 0
    batch_size: int = 64
    workers: int = 1  # 0 if the caller's thread does the work
    cores: int = 1
    is_inline_by_choice: bool = False  # Feedline's own, since a batch is quicker made than handed over
    is_remote: bool = False
    is_cached: bool = False
    native_missing: str | None = None
    images: Images | None = None
    index_obstacle: str | None = None
    index_hit_rate: float | None = None
    # The user's own code:
    python_steps: dict[str, float] = field(default_factory=dict)  # seconds a sample, of each step that is not fused
    obstacle: str | None = None  # why the first of them is not, and the remedy
    own_dataset: str | None = None
    dataset_obstacle: str | None = None
    collate_fn: str | None = None
    batch_transform: str | None = None
    batch_transform_seconds: float = 0.0  # a batch; they are part of the transform stage too
