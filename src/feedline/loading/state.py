"""The saved form of a loader's place.

The keys are fixed for good: `torch.distributed.checkpoint` fills in a fresh loader's state as a template, so a key
added later would make every older checkpoint unreadable.
"""

from collections.abc import Mapping
from typing import Any

from feedline.errors import StateError
from feedline.loading.cursor import Place
from feedline.sampling.order import Order

VERSION = 1

_REMEDIES = {
    "length": "use the same data",
    "source": "use the same files, labels and subset",
    "order": "pass the same shuffle, repeats, lanes, weights and sampler",
    "seed": "pass the same seed",
}


def save(place: Place, order: Order, source: str) -> dict[str, Any]:
    return {
        "version": VERSION,
        "epoch": place.epoch,
        "position": place.position,
        "length": order.length,
        "source": source,
        "order": order.describe(),
        "seed": order.seed,
    }


def restore(state: Any, order: Order, source: str) -> Place:
    """The place that `state` records, once it is known to mean the same batches here."""
    if not isinstance(state, Mapping):
        raise StateError(f"The state is a {type(state).__name__}; pass the dict that Loader.state_dict() returned.")
    if state.get("version", VERSION) != VERSION:
        raise StateError(
            f"The state has version {state['version']!r} and this Feedline reads version {VERSION}; upgrade Feedline."
        )
    ours = save(Place(0, 0), order, source)
    if missing := [key for key in ours if key not in state]:
        raise StateError(f"The state lacks {', '.join(missing)}; pass the dict that Loader.state_dict() returned.")
    if differences := [
        f"{key} was {state[key]!r} and is now {ours[key]!r} ({remedy})"
        for key, remedy in _REMEDIES.items()
        if state[key] != ours[key]
    ]:
        raise StateError(
            f"The state is from another loader: {'; '.join(differences)}. "
            "To go on with this one from the start of an epoch, call set_epoch instead."
        )
    epoch, position = state["epoch"], state["position"]
    if type(epoch) is not int or type(position) is not int or epoch < 0 or not 0 <= position <= order.length:
        raise StateError(
            f"The state has epoch={epoch!r} and position={position!r}, but both must be whole numbers from 0, and the "
            f"position at most {order.length}; load it as Loader.state_dict() returned it."
        )
    return Place(epoch, position)
