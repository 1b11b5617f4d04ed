"""Reads every sample in the loader's workers, and goes on past any that hangs or kills one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import ConcatDataset, default_collate
from torchvision import transforms as T

from feedline.cli import opening, output, parts
from feedline.cli.check import files, shards
from feedline.cli.check.findings import Bad, Findings
from feedline.cli.check.probe import Probe, fills_in_bulk
from feedline.errors import ConfigError, SampleError, WorkerError, warn
from feedline.image.mixup import Mixup
from feedline.loading.loader import Loader
from feedline.ranks.topology import Topology
from feedline.sources.adapters import OpaqueReader, reader_for
from feedline.sources.combining import leaves_of, locate
from feedline.sources.protocol import filler_of

_FILES_AT_A_TIME = 32
_BYTES_AT_A_TIME = 1 << 23
_MOST_LOSSES_IN_A_ROW = 16


@dataclass
class Survey:
    sources: list[Any]
    findings: Findings
    problems: list[str]  # what would stop training, although no one sample is to blame
    is_configured: bool  # if not, the transform was the check's own


def survey(path: str, section: str | None, labels: str | None) -> Survey:
    findings = Findings()
    whole_image = T.Compose([T.Resize((32, 32)), T.PILToTensor()])  # unlike a crop, a resize decodes all of it
    try:
        open_shards = partial(shards.open_sound, findings.bad)
        loader = opening.open_loader(path, section, labels, whole_image, open_shards, batch_size=1)
    except shards.NoSoundShard:
        return Survey([], findings, [], False)
    sources = parts.parts_of(loader.dataset)
    if not (total := sum(map(len, sources))):
        raise ConfigError(f"The dataset of {path!r} has no samples; check where it looks for them.")
    whole = sources[0] if len(sources) == 1 else ConcatDataset(sources)
    if (reader := reader_for(whole)).warning:
        warn(reader.warning)
    with output.progress("Reading", total) as advance:
        for found in _Reading(whole, loader).of(range(total), _at_a_time(whole)):
            findings.add(found)
            advance(found.samples)
    is_configured = opening.is_config(path)
    return Survey(sources, findings, list(_problems(loader, findings)) if is_configured else [], is_configured)


class _Reading:
    def __init__(self, dataset: Any, configured: Loader[Any]) -> None:
        self._dataset, self._reader, self._losses = dataset, reader_for(dataset), 0
        # The user's own code may be kept out of workers for a reason.
        stays_here = configured.num_workers == 0 and any(isinstance(e, OpaqueReader) for e in leaves_of(self._reader))
        self._options: dict[str, Any] = {
            "collate_fn": _unchanged,
            "topology": Topology(),
            "num_workers": 0 if stays_here else None,
            "timeout": 0 if stays_here else configured.timeout or opening.PATIENCE_SECONDS,
            "multiprocessing_context": configured.multiprocessing_context,
            "worker_init_fn": parts.starting(configured.worker_init_fn, configured.dataset),
        }

    def of(self, span: range, at_a_time: int) -> Iterator[Findings]:
        while span:
            try:
                with Loader[Any](Probe(self._dataset, span), at_a_time, **self._options) as loader:
                    for findings in loader:
                        span, self._losses = span[findings.samples :], 0
                        yield findings
            except WorkerError as error:
                suspects, span = span[:at_a_time], span[at_a_time:]
                yield from self.of(suspects, 1) if at_a_time > 1 else [self._loss(suspects[0], error)]

    def _loss(self, sample: int, error: WorkerError) -> Findings:
        self._losses += 1
        if self._losses >= _MOST_LOSSES_IN_A_ROW:
            raise WorkerError(f"Gave up after losing a worker on {self._losses} samples in a row: {error}") from error
        return Findings(1, [Bad(sample, files.name_of(*locate(self._reader, sample)), str(error))])


def _at_a_time(dataset: Any) -> int:
    reader = reader_for(dataset)
    if (filler := filler_of(reader)) is None or not fills_in_bulk(reader):
        return _FILES_AT_A_TIME
    sample_bytes = filler.layout.sample_bytes
    return max(1, _BYTES_AT_A_TIME // max(sample_bytes, 256))


def _problems(loader: Loader[Any], findings: Findings) -> Iterator[str]:
    work = loader._setup().work
    shapes = list(findings.shapes)
    if work.collate_fn in (None, default_collate) and loader.batch_size > 1 and len(set(map(_sizes, shapes))) > 1:
        yield (
            f"Samples differ in shape, such as {shapes[0]} and {shapes[1]}, so they cannot be stacked; end the "
            "transform with a crop or a Resize to a fixed (height, width), or give the loader a collate_fn."
        )
    elif not findings.bad:
        try:
            with loader:
                next(iter(loader), None)
        except (SampleError, WorkerError, ConfigError) as error:
            yield f"The first batch cannot be made: {str(error).splitlines()[0]}"
    if type(mixup := loader.batch_transform) is Mixup:
        for label in sorted(label for label, _ in findings.classes if not 0 <= label < mixup.num_classes)[-1:]:
            yield f"There is a label {label}, and Mixup has num_classes={mixup.num_classes}; make them agree."


def _sizes(shape: str) -> tuple[str, ...]:
    """Samples that differ only in their types of number can be stacked."""
    return tuple(word for word in shape.replace("(", " ").split() if word[0].isdigit())


def _unchanged(findings: Any) -> Any:
    return findings
