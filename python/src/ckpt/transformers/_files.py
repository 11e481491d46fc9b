"""Reads and writes files as the Trainer does, with torch.save."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy
import torch
from torch.utils._pytree import tree_map_only  # private: it has no public form

from .._state.values import Value

# What ckpt adds to the Trainer's folder.
SHARED_FILE = "ckpt_shared.pt"


def rank_file(rank: int) -> str:
    return f"ckpt_rank_{rank}.pt"


def read(file: Path | io.BytesIO, allow_pickle: bool, device: str = "cpu", mmap: bool = False) -> Value:
    """Without allow_pickle it takes tensors, plain values and NumPy's numbers, as schedules often give."""
    kinds = (numpy.bool_, numpy.int32, numpy.int64, numpy.float32, numpy.float64)
    makers = (value.__reduce__()[0] for value in (numpy.float64(), numpy.empty(0)))
    numbers = {*makers, numpy.ndarray, numpy.dtype, *(type(numpy.dtype(kind)) for kind in kinds)}
    with torch.serialization.safe_globals(list(numbers.difference(torch.serialization.get_safe_globals()))):
        return torch.load(file, map_location=device, weights_only=not allow_pickle, mmap=mmap)


def unreadable(value: Value, path: str, allow_pickle: bool) -> Iterator[str]:
    """Describes the parts of value that would not come back from a file."""
    if _comes_back(value, allow_pickle):
        return
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if type(value) is list else ()
    inner = [found for key, item in items for found in unreadable(item, f"{path}.{key}", allow_pickle)]
    yield from inner or [f"{path} is a {type(value).__module__}.{type(value).__qualname__}"]


def _comes_back(value: Value, allow_pickle: bool) -> bool:
    file = io.BytesIO()
    try:
        torch.save(tree_map_only(torch.Tensor, lambda _: torch.empty(0), value), file)
        file.seek(0)
        read(file, allow_pickle)
    except Exception:  # noqa: BLE001 (pickle raises anything)
        return False
    return True
