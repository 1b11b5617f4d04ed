"""Turns a loader's `group_by` into a number for each sample, and its epochs into grouped ones."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError, StateError
from feedline.loading.epoch_range import FixedEpochs
from feedline.loading.position import Position
from feedline.loading.samplers import Sampling
from feedline.loading.sharding import Sharding
from feedline.sampling.grouping import GroupedOrder
from feedline.sampling.order import Order
from feedline.sampling.plan import Plan
from feedline.sources import datasets_internals
from feedline.sources.adapters import DatasetsReader, reader_for
from feedline.sources.growing import GrowingSource
from feedline.sources.mixtures import pool_of
from feedline.sources.parquet import ParquetReader
from feedline.sources.protocol import Reader, digest
from feedline.sources.text.lengths import lengths_of, numbers_for

_TOKEN_COUNTS = ("length", "input_ids")


class GroupedEpochs(FixedEpochs):
    """Every epoch covers the whole dataset, with similar samples in each global batch."""

    steps_together = 1

    def __init__(self, dataset: Any, sampling: Sampling, sharding: Sharding, group_by: Any) -> None:
        if isinstance(dataset, GrowingSource):
            raise ConfigError("A stream has no fixed samples for group_by= to describe; leave it out.")
        pool = pool_of(dataset)
        given = _named_values(group_by, pool) if isinstance(group_by, str) else group_by
        # This is a copy, and the same whichever type the numbers came in.
        self._values = numbers_for("group_by", given, len(pool)).astype(np.float64)
        self._values_name = digest(self._values)
        super().__init__(dataset, sampling, sharding)

    def plan(self, epoch: int) -> Plan:
        plan = super().plan(epoch)
        return dataclasses.replace(plan, order=self._grouped(plan.order))

    def load(self, state: Any) -> Position:
        """The order depends on the global batch size, so that may change only between epochs."""
        if isinstance(state, Mapping):
            ours = self._look()[0].describe()
            (grouping, _, size), (our_grouping, _, our_size) = (
                each.rpartition(" in batches of ") for each in (str(state.get("order")), ours)
            )
            if grouping == our_grouping and size != our_size:
                if state.get("position") not in (0, state.get("length")):
                    raise StateError(
                        f"The state is from within an epoch that group_by= cut into global batches of {size}, and they "
                        f"are now of {our_size}; pass global_batch_size={size}, which works on any number of ranks."
                    )
                state = {**state, "order": ours}
        return super().load(state)

    def _look(self) -> tuple[Order, Reader]:
        order, reader = super()._look()
        return self._grouped(order), reader

    def _grouped(self, order: Order) -> Order:
        if (size := len(pool_of(self._dataset))) != len(self._values):
            raise ConfigError(
                f"group_by= has {len(self._values):,} numbers and there are now {size:,} samples; make a new loader."
            )
        batch = self._sharding.plan(order).global_batch_size * self.steps_together
        return GroupedOrder(**vars(order), values=self._values, values_name=self._values_name, batch=batch)


def _named_values(name: str, dataset: Any) -> NDArray[Any]:
    reader = reader_for(dataset)
    columns = dataset.column_names if isinstance(reader, DatasetsReader) and reader.is_as_made else []
    if isinstance(reader, ParquetReader) and name in (columns := reader.measurable_columns()) and name != "input_ids":
        return reader.column_numbers(name)
    # A transform may change the tokens, so they are counted as the samples give them.
    if name in _TOKEN_COUNTS and (name == "input_ids" or name not in columns):
        return lengths_of(reader)[0]
    if name not in columns or (values := datasets_internals.column_numbers(dataset, name)) is None:
        choices = f"a column of numbers, lists or text among {columns!r:.200}, " if columns else ""
        raise ConfigError(
            f'group_by={name!r} names nothing to group by; use {choices}"length" for the count of tokens, or a number '
            "for each sample."
        )
    return values
