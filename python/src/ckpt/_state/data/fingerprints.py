"""Cheap checksums of batches, which tell whether a replay gives the data that the run got."""

import array
import ctypes
import dataclasses
import itertools
import sys
import zlib
from collections.abc import Mapping, Sequence

from ..._arrays.jax import KIND as JAX
from ..._arrays.lookup import derives_from
from ..values import Value

_ITEMS, _DEPTH = 16, 5  # of the lists that are looked into
_SLICES, _SLICE_SIZE = 16, 256  # of a tensor's bytes


def of_indices(indices: Sequence[Value], crc: int) -> int:
    """Covers every index, and does not depend on how they are cut into batches."""
    try:
        return zlib.crc32(array.array("q", indices), crc)
    except (TypeError, OverflowError):
        for index in indices:
            crc = of_indices(index, crc) if type(index) is list else of_value(index, crc)
        return crc


def of_value(value: Value, crc: int = 0, *, wait_for_device: bool = False, depth: int = _DEPTH) -> int:
    """Covers a sample of what is large. Objects of unknown types count by the arrays that they hold."""
    if _is_tensor(value):
        return _of_tensor(value, crc, wait_for_device)
    if value is None or isinstance(value, int | float | str | bytes):
        text = value[: _SLICES * _SLICE_SIZE] if isinstance(value, str | bytes) else value
        return zlib.crc32(ascii(text).encode(), crc)
    if _is_ndarray(value) and not value.dtype.hasobject:
        return zlib.crc32(value.flat[:: value.size // 256 | 1].tobytes(), crc)
    if derives_from(type(value), "jax", "Array"):
        return _of_jax_array(value, crc, wait_for_device)
    for part in _parts_of(value) if depth else ():
        crc = of_value(part, crc, wait_for_device=wait_for_device, depth=depth - 1)
    return crc


def _is_tensor(value: Value) -> bool:
    return derives_from(type(value), "torch", "Tensor")


def _is_ndarray(value: Value) -> bool:
    return derives_from(type(value), "numpy", "ndarray") or derives_from(type(value), "numpy", "generic")


def _parts_of(value: Value) -> list[Value]:
    if isinstance(value, list | tuple):
        return [len(value), *value[:: len(value) // _ITEMS + 1]]
    if isinstance(value, Mapping):  # whose order may be that of a set
        keys = [key for key in itertools.islice(value, 256) if isinstance(key, str | int)]
        return [value[key] for key in sorted(keys, key=str)]
    if _is_ndarray(value):
        return list(value.flat[:: value.size // _ITEMS + 1])
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return [part for part in getattr(value, "__dict__", {}).values() if _is_tensor(part) or _is_ndarray(part)]


def _of_tensor(tensor: Value, crc: int, wait_for_device: bool) -> int:
    if tensor.is_nested or str(tensor.layout) != "torch.strided" or tensor.is_meta:
        return crc
    crc = zlib.crc32(array.array("q", tensor.shape), crc)
    if not (tensor.is_cpu or wait_for_device):
        return crc
    if not (tensor.is_cpu and tensor.is_contiguous()):
        while tensor.dim() > 1 and tensor.numel() > _SLICES * _SLICE_SIZE:
            tensor = tensor[len(tensor) // 2]
        tensor = tensor.detach().cpu().contiguous()
    address, size = tensor.data_ptr(), tensor.numel() * tensor.element_size()
    if not address:  # it is empty, or a subclass that only wraps other tensors
        return crc
    if size <= _SLICES * _SLICE_SIZE:
        return zlib.crc32(ctypes.string_at(address, size), crc)
    for i in range(_SLICES):
        offset = (size - _SLICE_SIZE) * i // (_SLICES - 1)
        crc = zlib.crc32(ctypes.string_at(address + offset, _SLICE_SIZE), crc)
    return crc


def _of_jax_array(value: Value, crc: int, wait_for_device: bool) -> int:
    crc = zlib.crc32(array.array("q", value.shape), crc)
    for piece in JAX.pieces(value):
        view = next(iter(piece.copies.values()))
        if view.layout is None or wait_for_device:
            crc = of_value(sys.modules["numpy"].asarray(view.array), crc)
    return crc


def are_equal(one: Value, other: Value) -> bool:
    """Compares two states in full."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(are_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(are_equal, one, other))
    if _is_tensor(one) or _is_ndarray(one) or derives_from(type(one), "jax", "Array"):
        return type(one) is type(other) and one.shape == other.shape and bool((one == other).all())
    return type(one) is type(other) and (one == other) is True
