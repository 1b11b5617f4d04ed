"""Finds the device mesh that accelerate or Lightning has set up. It imports neither, and leans on their insides.

tests/support/jobs/tensor_parallel.py fails when those change.
"""

import gc
import sys
from typing import Any

_STRATEGY_PACKAGES = "lightning.fabric", "lightning_fabric", "lightning.pytorch", "pytorch_lightning"


def accelerate_mesh(name: str) -> Any:
    """Return the mesh of this name from the state that all `Accelerator`s share, or None."""
    module = sys.modules.get("accelerate.state")
    return None if module is None else module.AcceleratorState._shared_state.get(name)


def lightning_meshes() -> list[Any]:
    """Return the mesh of each `ModelParallelStrategy` that has been launched."""
    modules = [sys.modules.get(f"{package}.strategies.model_parallel") for package in _STRATEGY_PACKAGES]
    kinds = [module.ModelParallelStrategy for module in modules if module is not None]
    if not kinds:
        return []
    for kind in kinds:
        kinds += kind.__subclasses__()  # The loop reaches these too.

    def meshes() -> list[Any]:
        # Fabric keeps no global state and never sees the loader, so only the garbage collector knows its strategy.
        strategies = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
        return [mesh for each in strategies if (mesh := getattr(each, "_device_mesh", None)) is not None]

    if not meshes():
        return []
    gc.collect()  # A strategy that an earlier run has dropped must not count.
    return meshes()
