"""Short stand-ins for values, which are equal if the values are."""

import ctypes
import hashlib
import sys
from typing import Any, TypedDict

from .._arrays.dtensor import is_dtensor
from .._arrays.immutable import ImmutableKind
from .._arrays.lookup import derives_from
from .._arrays.registry import array_kind
from .._arrays.torch import is_lazy
from .._state.values import Value

_LONGEST_SHOWN = 24


class Item(TypedDict):
    """The Go package internal/rehearse describes the sorts."""

    sort: str
    digest: str
    type: str


Items = dict[str, Item]  # by path


def of_bytes(data: Any) -> str:  # noqa: ANN401
    return "#" + hashlib.sha1(data, usedforsecurity=False).hexdigest()[:16]


def of_text(text: str) -> str:
    """A short value stands for itself, so that the user can be shown it."""
    return text if len(text) <= _LONGEST_SHOWN else of_bytes(text.encode(errors="backslashreplace"))


def of_value(value: Value) -> str:
    if derives_from(type(value), "torch", "Tensor"):
        return _of_tensor(value)
    if derives_from(type(value), "numpy", "ndarray") and not value.dtype.hasobject:
        return of_bytes(value.tobytes())
    if isinstance(kind := array_kind(type(value)), ImmutableKind):
        parts = [next(iter(piece.copies.values())).array for piece in kind.pieces(value)]
        hosts = [sys.modules["numpy"].asarray(part) for part in parts]
        return of_value(hosts[0].item() if len(hosts) == 1 and hosts[0].size == 1 else hosts)
    if isinstance(value, dict):
        return of_text(ascii([(of_value(key), of_value(item)) for key, item in value.items()]))
    if isinstance(value, list | tuple):
        return of_text(ascii([of_value(item) for item in value]))
    is_plain = isinstance(value, int | float | str | bytes | None) or derives_from(
        type(value), "numpy", "generic"
    )
    return of_text(ascii(value)) if is_plain else type(value).__name__


def _of_tensor(tensor: Value) -> str:
    if is_lazy(tensor) or tensor.is_meta:
        return "empty"
    tensor = tensor.detach()
    tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    if hasattr(tensor, "__tensor_flatten__"):
        return of_value([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
    if tensor.numel() == 1:
        return of_text(ascii(tensor.to_dense().item()))
    data = tensor.to_dense().cpu().resolve_conj().contiguous()
    return of_bytes((ctypes.c_char * data.nbytes).from_address(data.data_ptr()) if data.nbytes else b"")
