"""Tells whether a piece of state is still as it was stored."""

from collections.abc import Mapping

import torch

from ..._arrays.dtensor import is_dtensor
from ..values import Value


def is_same(live: Value, stored: Value) -> bool:
    """Says False when in doubt. Tensors may be on different devices. It compares only this rank's shards."""
    if is_dtensor(live) or is_dtensor(stored):
        is_alike = is_dtensor(live) and is_dtensor(stored) and live.placements == stored.placements
        return is_alike and is_same(live.to_local(), stored.to_local())
    if isinstance(live, torch.Tensor) or isinstance(stored, torch.Tensor):
        return (
            isinstance(live, torch.Tensor)
            and isinstance(stored, torch.Tensor)
            and (live.dtype, live.layout) == (stored.dtype, torch.strided)
            and torch.equal(live.to(stored.device), stored)
        )
    if isinstance(live, Mapping) and isinstance(stored, Mapping):
        return live.keys() == stored.keys() and all(is_same(live[key], stored[key]) for key in live)
    if isinstance(live, list | tuple) and isinstance(stored, list | tuple):
        return len(live) == len(stored) and all(map(is_same, live, stored))
    try:
        equal = live == stored
        return bool(equal.all() if hasattr(equal, "all") else equal)
    except (TypeError, ValueError, RuntimeError):
        return False
