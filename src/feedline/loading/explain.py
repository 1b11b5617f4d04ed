"""Puts a loader's set-up into words: on request, and as warnings where it is probably not what was meant."""

from collections import Counter
from collections.abc import Iterator

from feedline.image.lazy import FAST, why_off
from feedline.image.translate.recognize import name_of
from feedline.loading.iterator import Setup
from feedline.loading.position import Position
from feedline.loading.repetition import is_random
from feedline.loading.torch_samplers import Listed
from feedline.runtime.batch_queue import engine_for
from feedline.runtime.batching import IS_RANDOM
from feedline.runtime.shared_memory import is_supported
from feedline.runtime.threads import Inline, Threads
from feedline.sampling.blocks import Blocks
from feedline.sampling.segments import SegmentLanes
from feedline.sampling.weights import Quotas
from feedline.sources.combining import leaves_of
from feedline.sources.images import ImageReader

_TAILS = {
    "exact": "every sample once",
    "even": "samples that do not divide over the ranks dropped",
    "drop": "a partial last batch dropped",
    "repeat": "the last batch evened out with repeats",
    "mask": "the last batch filled up and masked",
}
_COLLATE_REMEDY = "collate_fn needs the samples one by one; use batch_transform= for work on a whole batch"


def describe(setup: Setup) -> str:
    plan, work = setup.plan, setup.work
    lines = [
        f"Source: {type(work.dataset).__name__}, {plan.order.size:,} samples.",
        f"Order: {plan.order.describe()}, seed {plan.order.seed}; {_TAILS[plan.tail]}.",
        f"Steps: {plan.count():,} an epoch, of {plan.batch_size} samples on data-parallel rank {plan.rank} of "
        f"{plan.ranks} (global batch {plan.global_batch_size}).",
        *work.reader.explain(),
    ]
    if work.collate_fn is not None:
        lines.append(f"Not native: collate_fn {name_of(work.collate_fn)}.")
        if work.filler is not None:
            lines.append(f"Why: {_COLLATE_REMEDY}.")
    if work.reads and not work.is_native and not (work.is_better_forked and work.collate_fn is None):
        lines += _about_lazy_images(setup.stats.images or Counter())
    if setup.batch_transform is not None:
        name = name_of(setup.batch_transform)
        if work.keyed_transform is None:
            lines.append(f"Not native: batch_transform {name}, on the caller's thread.")
        else:
            lines.append(f"Native: {name}." if work.is_native else f"Not native: {name}, on the caller's thread.")
    engine = engine_for(work)
    if not work.reads:
        lines.append("Runs on: nothing, since this is a middle stage of the pipeline.")
    elif engine is Inline:
        lines.append("Runs on: the caller's thread.")
    elif engine is Threads:
        lines.append(f"Runs on: {work.workers} thread(s), writing straight into the batch.")
    else:
        why = ", since Pillow holds the GIL for most of a small file's time" if work.is_better_forked else ""
        lines.append(f"Runs on: {work.workers} worker process(es){why}.")
        lines.append(f"Transport: {'shared buffers that are used again' if is_supported() else 'a socket'}.")
    if setup.delivery.gpu is not None and work.reads:
        form = "" if setup.delivery.pixel_table is None else " as uint8, and normalised there"
        lines.append(f"Delivery: copied to {setup.delivery.gpu} on a side stream{form}.")
    if work.worker_init_fn is not None and engine in (Inline, Threads):
        lines.append("worker_init_fn is not called, since there is no worker process.")
    return "\n".join(lines)


def _about_lazy_images(counts: Counter[str]) -> list[str]:
    if reason := why_off():
        return [f"Lazy images: off, since {reason}."]
    lines = ["Lazy images: any that the Python code opens with Pillow are decoded and edited natively where possible."]
    if counts:
        lines.append(f"So far: {counts[FAST]:,} of {counts.total():,} images went the fast way.")
    return lines + [f"Fell back: {count:,}, {reason}." for reason, count in counts.most_common() if reason != FAST]


def warnings_for(setup: Setup, start: Position, restarts: int) -> Iterator[tuple[str, str]]:
    """Yield a topic and a message for each warning. A loader warns only once about a topic."""
    plan, work = setup.plan, setup.work
    if work.reader.warning is not None:
        yield "native", f"{work.reader.warning} See loader.explain()."
    elif work.filler is not None and work.collate_fn is not None:
        yield "native", f"Batches are made by Python code, which is slower: {_COLLATE_REMEDY}."
    if work.timeout and work.workers == 0:
        yield "timeout", f"timeout={work.timeout:g} has no effect with num_workers=0; use at least one worker."
    if isinstance(blocks := plan.order.picker, Blocks | SegmentLanes) and blocks.lanes % plan.ranks:
        yield (
            "lanes",
            f"lanes={blocks.lanes} does not divide over {plan.ranks} data-parallel ranks, so the order is right but "
            f"reads are scattered; use lanes={-(-blocks.lanes // plan.ranks) * plan.ranks}, which gives another order.",
        )
    if plan.forces_padding(start.offset):
        yield (
            "padding",
            f"The epoch's last samples are fewer than the {plan.ranks} ranks, so some samples are repeated to give "
            'every rank a batch. To count each exactly once, use pad="mask".',
        )
    if isinstance(plan.order.picker, Quotas) and plan.order.repeats != 1:
        yield (
            "repeats",
            f"With repeats={plan.order.repeats:g}, each epoch of a Mix skips the rest of its draws, so some samples "
            "come again before others have come at all, and some may never come. Leave repeats out, or join the "
            "sources with torch.utils.data.ConcatDataset and pass shuffle=True.",
        )
    if isinstance(listed := plan.order.picker, Listed) and listed.is_share_of(plan.rank, plan.ranks, plan.order.size):
        yield (
            "divided twice",
            f"The sampler's indices are already one rank's share of {plan.ranks}, and the loader divides them again, "
            "so samples are left out. Give all ranks the same indices, or pass topology=feedline.Topology().",
        )
    if (seeds := work.facts.epoch_seeds).left_alone and seeds.shuffle:
        yield (
            "set_seed",
            f"{seeds.left_alone}.set_seed is not called, since a new seed would change which samples its Subset holds. "
            "To have it seeded for each epoch, make a dataset for each split and leave the Subset out.",
        )
    if restarts >= 2 and (is_random(plan.order) or _samples_are_random(setup)):
        yield (
            "restart",
            f"Epoch {start.epoch} was left unfinished and started again {restarts} times, each time with the same "
            "batches. For a new order and new draws, call loader.set_epoch(epoch) before each pass.",
        )


def _samples_are_random(setup: Setup) -> bool:
    known = [leaf.translation for leaf in leaves_of(setup.work.reader) if isinstance(leaf, ImageReader)]
    steps = [step for each in known for step in (*each.geometry, *each.operations, *each.erasings)]
    # Only a random step has a stream of draws.
    return IS_RANDOM in setup.work.facts.topics or any(hasattr(step, "stream") for step in steps)
