"""Notices loaders that repeat each other's order, which torch's would not: side by side, or one after another."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline.loading.callers import Site, is_in_scripts_loop
from feedline.loading.iterator import Setup
from feedline.loading.position import Pass, Position
from feedline.loading.stats import Stats
from feedline.loading.torch_samplers import Listed
from feedline.ranks.topology import Topology
from feedline.sampling.order import Order

_BUILDS = 3  # Building a loader twice is a usual way to check that it repeats.
_FEWEST_STEPS = 10
_MOST_SITES = 64


@dataclass
class _Builds:
    """The loaders that were built at one site, with equal settings, and were each read from the very beginning."""

    settings: Any
    count: int
    stats: Stats  # These are the last one's, and outlive it.


_sites: weakref.WeakKeyDictionary[Any, Site] = weakref.WeakKeyDictionary()  # These loaders have had no pass yet.
_builds: dict[Site, _Builds] = {}
# For each pass, this holds its loader's id, its order, and where it stands after one batch.
_passes: weakref.WeakKeyDictionary[Pass, tuple[int, Any, Position]] = weakref.WeakKeyDictionary()
# For a pass that began right after the first batch of an equal one, this holds that one and where it stood.
_partners: weakref.WeakKeyDictionary[Pass, tuple[weakref.ref[Pass], Position]] = weakref.WeakKeyDictionary()


def is_random(order: Order) -> bool:
    return order.kind != "sequential" or not isinstance(order.picker, Listed | None)


def note_built(loader: Any, site: Site) -> None:
    _sites[loader] = site


def note_placed(loader: Any) -> None:
    """The script chooses this loader's epoch, so a repeat is meant."""
    _sites.pop(loader, None)


def note_saved(stats: Stats) -> None:
    """A script that asks the loader with these `stats` for its state looks after the position by itself."""
    for builds in list(_builds.values()):
        if builds.stats is stats:
            builds.count = 0


def check_second_step(setup: Setup, this_pass: Pass) -> None:
    """Warn if this pass and an equal one have taken their batches in turn."""
    partner, position = _partners.pop(this_pass, (lambda: None, None))
    if (other := partner()) is not None and other.position != position:
        setup.work.facts.note(
            "in step",
            f"Two loaders with seed={setup.plan.order.seed} and {setup.plan.order.length:,} samples are read side by "
            "side, so they run in step and pair the same indices in every epoch. Give each its own seed=, or, if the "
            "pairs are meant, load one torch.utils.data.StackDataset.",
        )


def repeats_of(loader: Any, setup: Setup, new_pass: Pass, topology: Topology) -> Iterator[tuple[str, str]]:
    """Note that a pass begins, and yield a topic and a message for each warning."""
    plan, work, start, site = setup.plan, setup.work, new_pass.position, _sites.pop(loader, None)
    if not is_random(plan.order) or work.facts.is_stream or plan.order.size < 2:
        return
    order = plan.order.describe(), plan.order.length, plan.order.seed, plan.rank, plan.ranks
    for other, (owner, its_order, after_one) in list(_passes.items()):
        if owner != id(loader) and its_order == (order, start) and other.is_open and other.position == after_one:
            _partners[new_pass] = weakref.ref(other), after_one
    if plan.count(start.offset) > 1:
        _passes[new_pass] = id(loader), (order, start), Position(start.epoch, plan.position_after(start.offset, 1))

    if site is None or start != Position(0):
        return
    engine = work.workers, work.context, work.is_native, work.persistent_workers, topology
    settings = order, plan.batch_size, plan.tail, type(work.dataset).__qualname__, work.reader.fingerprint(), engine
    last, whole = _builds.pop(site, None), plan.sample_count()
    # One that gave a few batches was a look at the data, and one that gave several epochs was a run of its own.
    enough = min(whole, _FEWEST_STEPS * plan.batch_size)
    earlier = last.count if last and last.settings == settings and enough <= last.stats.samples <= whole else 0
    builds = _builds[site] = _Builds(settings, earlier + 1, setup.stats)
    if len(_builds) > _MOST_SITES:
        del _builds[next(iter(_builds))]
    if builds.count == _BUILDS and is_in_scripts_loop(site):
        yield (
            "rebuilt",
            f"This loader has been built {_BUILDS} times, and each one starts at epoch 0 with the same order and "
            "augmentation. Build it once, outside the loop, or call loader.set_epoch(epoch) on each new one.",
        )
