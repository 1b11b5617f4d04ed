"""Lets pickles find the classes that have moved since a release.

Lightning's `save_hyperparameters` pickles its arguments into checkpoints, and a pickle names each class by its module.
"""

import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each key is a name as a release pickled it, and its value is the same class today.
_MOVED = {
    "topology:Topology": "ranks.topology:Topology",
    "loader:Loader": "loading.loader:Loader",
    "cursor:Cursor": "loading.position:Cursor",
    "cursor:Place": "loading.position:Position",
    "cuts:Cuts": "loading.epoch_range:StreamEpochs",
    "extent:Whole": "loading.epoch_range:FixedEpochs",
    "samplers:Sampling": "loading.samplers:Sampling",
    "samplers:_CountedSetEpoch": "loading.samplers:_CountedSetEpoch",
    "sharding:Sharding": "loading.sharding:Sharding",
    "tally:Tally": "loading.stats:Stats",
    "views:SamplerView": "loading.samplers:SamplerView",
    "views:BatchSamplerView": "loading.samplers:BatchSamplerView",
    "lightning.loaders:ModuleLoader": "lightning.resuming:ModuleLoader",
    "lightning.progress:Progress": "lightning.resuming:Progress",
    "lightning.progress:Saved": "lightning.resuming:ModuleState",
    "lightning.streams:StreamLoader": "lightning.resuming:StreamLoader",
    "picking:DistinctWeights": "sampling.weights:DistinctWeights",
    "picking:Weights": "sampling.weights:Weights",
    "image.renderer:Paths": "image.decoding:Paths",
    "sources.fake:Fake": "sources.arrays.fake:Fake",
    "sources.mnist:MNIST": "sources.arrays.mnist:MNIST",
    "sources.mnist:FashionMNIST": "sources.arrays.mnist:FashionMNIST",
    "sources.mapped:FileView": "sources.arrays.columns:FileView",
    "sources.listing:Listing": "sources.folder.listing:Listing",
    "sources.skipped:Skipped": "sources.folder.listing:Skipped",
    "sources.tars.own_index:OwnIndex": "sources.tars.index:OwnIndex",
    "storage.handle:Storage": "storage:Storage",
    "storage.settings:Settings": "storage.remote:StorageOptions",
    "storage.pages:Pages": "storage.disk_cache:DiskCache",
    "storage.ledger:Ledger": "storage.disk_cache:DiskBudget",
    "stream.address:Address": "stream.redis_internals:Address",
    "stream.modes:Coverage": "stream.log:Coverage",
    "stream.pages:Pages": "stream.redis:PageRows",
    "stream.samples:StreamCut": "stream.epoch_dataset:EpochDataset",
    "stream.selection:Selection": "stream.epoch_dataset:FieldSelection",
    "stream.wire:FieldType": "stream.wire_format:FieldType",
    "stream.wire:Home": "stream.wire_format:StoredStream",
    "stream.wire:Info": "stream.wire_format:StreamInfo",
    "stream.smartredis_log:Wanted": "stream.smartredis.datasets:TensorChoice",
    "stream.smartredis_record:Record": "stream.smartredis.merge_order:MergeOrder",
    "stream.smartredis_chunks:ChunkCache": "stream.smartredis.chunks:ChunkCache",
    "stream.smartredis_chunks:ChunkRows": "stream.smartredis.chunks:ChunkRows",
    "stream.smartredis_datasets:Datasets": "stream.smartredis.datasets:Datasets",
}


class _OldModules:
    """An import hook that makes up the modules that are gone. Python asks it last, when no real module was found."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_old = any(f"feedline.{old}".startswith(f"{name}:") for old in _MOVED)
        return ModuleSpec(name, self) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for old, present in _MOVED.items():
            old_module, name = f"feedline.{old}".split(":")
            if old_module == module.__name__:
                setattr(module, name, pkgutil.resolve_name(f"feedline.{present}"))


def install() -> None:
    sys.meta_path.append(_OldModules())
