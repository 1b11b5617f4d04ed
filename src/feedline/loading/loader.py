"""The loader: what replaces `DataLoader` and `DistributedSampler`."""

import dataclasses
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.context import BaseContext
from numbers import Real
from typing import Any, Generic, Literal, TypeVar, cast

import torch
from torch.utils.data import default_collate

from feedline.errors import ConfigError, check_callable, whole_number
from feedline.image.lazy import why_off
from feedline.loading import repetition
from feedline.loading.callers import iterates_attribute, site_of
from feedline.loading.check_ranks import check_ranks
from feedline.loading.epoch_range import epochs_of
from feedline.loading.explain import describe, warnings_for
from feedline.loading.group_by import GroupedEpochs
from feedline.loading.iterator import LoaderIterator, LoaderQueues, Setup
from feedline.loading.lightning_internals import position_to_resume, steps_resumed_by_caller
from feedline.loading.old_pickles import upgraded
from feedline.loading.position import Cursor, Pass
from feedline.loading.samplers import BatchSamplerView, SamplerView, Sampling
from feedline.loading.sharding import Sharding
from feedline.loading.stats import Stats
from feedline.loading.torch_samplers import unpack_batch_sampler
from feedline.loading.transformers_internals import check_evaluation, check_skipping
from feedline.ranks.resources import fair_share
from feedline.ranks.topology import Topology
from feedline.runtime.context_parallel import ContextShare
from feedline.runtime.delivery import Delivery, parse_device, parse_dtype, part_for
from feedline.runtime.work import LoaderFacts, Work, is_keyed
from feedline.sampling.plan import Plan, Step
from feedline.sources.adapters import check_dataset, reader_for, scaling_method
from feedline.sources.growing import GrowingSource
from feedline.sources.own_datasets import dataset_with_state

_Sample = TypeVar("_Sample")


# This is not a subclass of DataLoader, because a trainer that saw one would shard it a second time.
class Loader(Generic[_Sample]):
    """Batches of a map-style dataset, each a pure function of the dataset, `seed`, the epoch and the position in it.

    Arguments that `DataLoader` has keep their meaning. The data is always divided over the data-parallel ranks, which
    are found at first use unless `topology` gives them. docs/reference/loader.md describes every argument.
    """

    _split_context = False  # A loader that an earlier release pickled has no value of its own.

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool | Literal["blocks"] | None = None,
        *,
        global_batch_size: int | None = None,
        seed: int = 0,
        repeats: float = 1,
        lanes: int = 64,
        group_by: Any = None,
        generator: torch.Generator | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        drop_last: bool = False,
        pad: Literal["repeat", "mask"] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        batch_transform: Callable[..., Any] | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        pin_memory_device: str = "",
        channels_last: bool = False,
        num_workers: int | None = None,
        prefetch_factor: int | None = None,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        persistent_workers: bool = False,
        multiprocessing_context: BaseContext | str | None = None,
        in_order: bool = True,
        topology: Topology | None = None,
        split_stages: bool = False,
        split_context: bool = False,
        on_error: Literal["raise", "replace"] = "raise",
        max_errors: int | None = None,
    ) -> None:
        check_dataset(dataset)
        if batch_sampler is not None:
            sampler, batch_size, drop_last = unpack_batch_sampler(
                batch_sampler,
                batch_size=batch_size,
                global_batch_size=global_batch_size,
                shuffle=shuffle,
                sampler=sampler,
                drop_last=drop_last,
            )
        check_callable("collate_fn", collate_fn)
        check_callable("batch_transform", batch_transform)
        check_callable("worker_init_fn", worker_init_fn)
        self._dataset, self._generator = dataset, generator
        self._sampling = Sampling(shuffle, seed, repeats, lanes, generator, sampler, batch_sampler)
        self._sharding = Sharding(batch_size, global_batch_size, drop_last, pad, topology, self._sampling.distributed)
        # As on a DataLoader, these may be changed between epochs.
        self.collate_fn = default_collate if collate_fn is None else collate_fn
        self.batch_transform = batch_transform
        self.pin_memory = pin_memory
        self.timeout = _parse_timeout(timeout)
        self.worker_init_fn = worker_init_fn
        self.prefetch_factor = 2 if prefetch_factor is None else whole_number("prefetch_factor", prefetch_factor, 1)
        self.persistent_workers = persistent_workers
        self.multiprocessing_context = _parse_context(multiprocessing_context)
        self._num_workers = None if num_workers is None else whole_number("num_workers", num_workers, 0)
        self._dtype, self._device, self._channels_last = parse_dtype(dtype), parse_device(device), bool(channels_last)
        self._stats = Stats(on_error, max_errors)
        self._split_stages, self._split_context = split_stages, split_context
        self._cursor = Cursor(self._sampling.requested_epoch() or 0)
        self._warned: set[str] = set()
        self._queues = LoaderQueues()
        repetition.note_built(self, site_of(sys._getframe(1)))
        covered = dataset, self._sampling, self._sharding
        self._epochs = epochs_of(*covered) if group_by is None else GroupedEpochs(*covered, group_by)

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int:
        """The batch size of one data-parallel rank."""
        return self._sharding.batch_size()

    @property
    def drop_last(self) -> bool:
        return self._sharding.tail == "drop"

    @property
    def num_workers(self) -> int:
        return fair_share() if self._num_workers is None else self._num_workers

    @num_workers.setter
    def num_workers(self, count: int) -> None:
        self._num_workers = whole_number("num_workers", count, 0)

    @property
    def sampler(self) -> Any:
        """The `DistributedSampler` that was passed, or an object with `set_epoch`, `len` and this rank's indices."""
        if self._sampling.distributed is None:
            return SamplerView(self)
        caller = sys._getframe(1)
        if self._sampling.shuffled and iterates_attribute(caller.f_code, caller.f_lasti):
            self._facts().note(
                "sampler's order",
                "loader.sampler is your DistributedSampler, whose order is not that of the batches, since a Loader "
                "only reads its settings. For the batches' indices, go through loader.batch_sampler.",
            )
        return self._sampling.distributed

    @property
    def batch_sampler(self) -> BatchSamplerView:
        check_skipping(sys._getframe(1))
        return BatchSamplerView(self)

    @property
    def generator(self) -> torch.Generator | None:
        return self._generator

    @property
    def epoch(self) -> int:
        """The epoch of the last batch handed over, or the one that was set or loaded since."""
        return self._synced_cursor().position.epoch

    @property
    def finished(self) -> bool:
        """Whether a stream has ended and an epoch has covered its end. It turns true at the same step on all ranks."""
        return self._epochs.is_used_up(self._synced_cursor().position)

    def __len__(self) -> int:
        """Count the steps of a whole epoch, even after a resume. For a stream, that is the running or next epoch."""
        return self._plan().count()

    def __iter__(self) -> Iterator[Any]:
        return LoaderIterator(self, self._queues)

    def set_epoch(self, epoch: int) -> None:
        """Start `epoch` from its beginning, or from a position just loaded for it. Without it, epochs count up."""
        self._synced_cursor().set_epoch(whole_number("epoch", epoch, 0))
        repetition.note_placed(self)

    def skip(self, steps: int) -> None:
        """Go on as if `steps` more batches had been handed over, without reading them. It may cross epochs."""
        if whole_number("steps", steps, 0):
            cursor = self._synced_cursor()
            if position := self._epochs.position_after(cursor.position, int(steps)):
                cursor.seek(position)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed over. It is plain, small and equal on all ranks."""
        self._warn_of_datasets_state()
        repetition.note_saved(self._stats)
        return self._epochs.save(self._synced_cursor().position)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved position, at any batch size and on any number of ranks."""
        self._synced_cursor().seek(self._epochs.load(state_dict))
        repetition.note_placed(self)
        self._warn_of_datasets_state()

    def check_ranks(self) -> None:
        """Raise on every rank, naming those that differ, unless all see the same data. Every rank must call it."""
        check_ranks(lambda: (self._setup(may_send_pixels=False), self._epochs.save(self._synced_cursor().position)))

    def explain(self) -> str:
        """Say what runs natively, what does not, and why."""
        return describe(self._setup())

    def stats(self) -> dict[str, Any]:
        """Return totals for the batches that this rank has been handed: counts, and where their time went."""
        return self._stats.as_dict()

    def close(self) -> None:
        """Stop all workers and let go of their memory. Iterating again starts new ones."""
        self._queues.close()
        self._epochs.close()

    def __enter__(self) -> "Loader[_Sample]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_queues"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(upgraded(attributes), _queues=LoaderQueues())  # A copy starts with nothing running.

    def _plan(self) -> Plan:
        return self._epochs.plan(self._synced_cursor().start.epoch)

    def _facts(self) -> LoaderFacts:
        return LoaderFacts(self._warned, self._epochs.seeds, 0, isinstance(self._dataset, GrowingSource))

    def _warn_of_datasets_state(self) -> None:
        if "dataset's state" not in self._warned:
            name = dataset_with_state(self._dataset)
            self._facts().note(
                "dataset's state",
                name
                and f"{name}.state_dict() is not part of a Loader's state, which holds only the position; save and "
                "load it yourself, beside the loader's.",
            )

    def _listed_steps(self) -> Iterator[Step]:
        """Return the steps that `sampler` and `batch_sampler` show."""
        plan, epoch, following = self._plan(), self.epoch, self._cursor.start.epoch
        if epoch != following and repetition.is_random(plan.order):
            self._facts().note(
                "sampler's order",
                f"The sampler shows the order of epoch {epoch}, which is over, and the next pass is epoch "
                f"{following}. Call loader.set_epoch(epoch) first, to say which you mean.",
            )
        return plan.steps(epoch, 0)

    def _synced_cursor(self) -> Cursor:
        """Return the cursor, after passing on any `set_epoch` call that the user's own sampler has had."""
        if (epoch := self._sampling.requested_epoch()) is not None:
            self._cursor.set_epoch(epoch)
        return self._cursor

    def _setup(self, may_send_pixels: bool = True) -> Setup:
        plan, transform = self._plan(), self.batch_transform
        delivery = Delivery.here(self._dtype, self._channels_last, self._device, self.pin_memory)
        keyed = cast(Any, transform).__feedline_keyed__(plan.order.seed) if is_keyed(transform) else None
        # A batch transform must see what it would have seen from a DataLoader, so conversions wait until after it.
        is_final = transform is None
        topology = self._sharding.topology()
        part = part_for(topology, self._split_stages)
        context = ContextShare(topology.context_rank, topology.context_parallel) if self._split_context else None
        has_collate = self.collate_fn is not None and self.collate_fn is not default_collate
        dataset = self._epochs.dataset(self._cursor.start.epoch)
        work = Work(
            dataset=dataset,
            reader=reader_for(dataset, self._dtype if is_final else None),
            reads=part != "nothing",
            collate_fn=self.collate_fn if has_collate else scaling_method(self._dataset, "collate"),
            replace_from=plan.order if self._stats.replaces else None,
            batch_size=plan.batch_size,
            channels_last=self._channels_last and (is_final or keyed is not None),
            keyed_transform=keyed,
            pinned_for=delivery.pinned_for,
            workers=self.num_workers,
            prefetch_factor=self.prefetch_factor,
            timeout=self.timeout,
            worker_init_fn=self.worker_init_fn,
            persistent_workers=self.persistent_workers,
            context=_parse_context(self.multiprocessing_context),
            shared_buffers=self._queues.shared_buffers,
            facts=dataclasses.replace(self._facts(), batch_size=plan.batch_size),
        )
        if self._num_workers is None and not work.is_native and multiprocessing.current_process().daemon:
            work = dataclasses.replace(work, workers=0)  # A daemonic process may have no children.
        # Images cross to a GPU as uint8 where they can, which is a quarter of the bytes of float32.
        sends_inputs = may_send_pixels and delivery.gpu is not None and part in ("all", "inputs")
        if sends_inputs and is_final and work.is_native and work.filler and work.filler.pixel_table is not None:
            delivery = dataclasses.replace(delivery, pixel_table=work.filler.pixel_table)
            work = dataclasses.replace(work, reader=reader_for(dataset, torch.uint8))
        return Setup(plan, work, transform, part, delivery, self._stats, context)

    def _prepare_pass(self) -> None:
        """Put the loader where its trainer expects it, at the first `next` of a pass. Subclasses may override this."""
        if done := steps_resumed_by_caller(self):
            plan = self._plan()
            if position := position_to_resume(self._cursor.position, plan, done):
                self._cursor.seek(position)

    def _begin(self, in_for_loop: bool) -> tuple[Setup, Pass]:
        self._prepare_pass()
        ignored = list(self._sampling.ignored_changes())
        setup = self._setup()
        check_evaluation(setup.plan)
        self._epochs.begin(setup.plan.order, setup.work.reader)
        setup.work.reader.begin_epoch(self._cursor.start.epoch)
        if self._stats.images:
            why_off()  # This runs the trials of lazy images here, so that forked workers need not repeat them.
        new_pass = Pass(self._cursor, in_for_loop)
        doubts = warnings_for(setup, new_pass.position, self._cursor.restarts)
        repeats = repetition.repeats_of(self, setup, new_pass, self._sharding.topology())
        for topic, message in (*ignored, *doubts, *repeats):
            setup.work.facts.note(topic, message)
        return setup, new_pass

    def _before_second_step(self, setup: Setup, this_pass: Pass) -> None:
        repetition.check_second_step(setup, this_pass)


def _parse_timeout(timeout: Any) -> float:
    if not isinstance(timeout, Real) or not float(timeout) >= 0:
        raise ConfigError(f"timeout={timeout!r} is not a time; use a number of seconds, or 0 to wait without limit.")
    return float(timeout)


def _parse_context(context: Any) -> BaseContext | None:
    if context is None or isinstance(context, BaseContext):
        return context
    methods = multiprocessing.get_all_start_methods()
    if context not in methods:
        raise ConfigError(f"multiprocessing_context={context!r} is not a start method; use {', '.join(methods)}.")
    return multiprocessing.get_context(str(context))
