"""NumPy's arrays, scalars and dtypes."""

import ast
import base64
import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

from .array_kind import CHECKSUM_BYTES, CHECKSUM_PIECES, ArrayKind, Decoders
from .lookup import derives_from
from .memory import Memory
from .view import Array, Form, Shape, Unsupported, View, form_of

DType = Any


@functools.lru_cache(maxsize=4096)
def _form(dtype: DType, shape: Shape) -> Form:
    return form_of(_name_of(dtype), dtype.itemsize, shape)


def _name_of(dtype: DType) -> str:
    """Returns a name from which _dtype_named makes the same type."""
    if dtype.hasobject:
        raise Unsupported("a NumPy array of Python objects")
    if dtype.names is not None:
        return repr(sys.modules["numpy"].lib.format.dtype_to_descr(dtype))
    is_number = dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"
    return str(dtype.name if is_number and dtype.isnative else dtype.str)


def _dtype_named(name: str) -> DType:
    numpy = importlib.import_module("numpy")
    if name.startswith("["):
        return numpy.lib.format.descr_to_dtype(ast.literal_eval(name))
    try:
        return numpy.dtype(name)
    except TypeError:
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), name))


def _decode_scalar(dtype: str, data: str) -> object:
    return importlib.import_module("numpy").frombuffer(base64.b64decode(data), _dtype_named(dtype))[0]


def _checksum(array: Array) -> bytes:
    numpy = sys.modules["numpy"]
    data = numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8)
    whole = len(data) - len(data) % CHECKSUM_BYTES
    sums = data[:whole].view(numpy.uint64).reshape(CHECKSUM_PIECES, -1).sum(1).tobytes() if whole else b""
    return bytes(sums + data[whole:].tobytes())


class NumPyKind(ArrayKind):
    tag, library = "$array", "numpy"
    decoders: ClassVar[Decoders] = {
        "$numpy_dtype": _dtype_named,
        "$numpy_scalar": lambda pair: _decode_scalar(*pair),
    }

    def owns(self, cls: type) -> bool:
        return derives_from(cls, "numpy", "ndarray")

    def view(self, array: Array) -> View:
        numpy = sys.modules["numpy"]
        if type(array) not in (numpy.ndarray, numpy.memmap):
            raise Unsupported(f"a {type(array).__qualname__}")
        form, flags = _form(array.dtype, array.shape), array.flags
        layout = None if flags.c_contiguous else array.strides
        return View(array, form, array.__array_interface__["data"][0], layout, flags.writeable)

    def empty(self, dtype: str, shape: Shape, like: Array | None) -> Array:
        return importlib.import_module("numpy").empty(shape, _dtype_named(dtype))

    def copy(self, memory: Memory, blocks: Sequence[tuple[View, int]], *, to_memory: bool) -> None:
        for view, position in blocks:
            array, buffer = view.array, memory.bytes_at(position, view.form.size)
            shared = sys.modules["numpy"].ndarray(array.shape, array.dtype, buffer)
            target, source = (shared, array) if to_memory else (array, shared)
            target[...] = source

    def checksums(self, arrays: Sequence[Array]) -> list[bytes]:
        return list(map(_checksum, arrays))

    def encode_scalar(self, value: object) -> dict[str, Any] | None:
        if derives_from(type(value), "numpy", "dtype"):
            return {"$numpy_dtype": _name_of(value)}
        if derives_from(type(value), "numpy", "generic"):
            array = sys.modules["numpy"].asarray(value)
            return {"$numpy_scalar": [_name_of(array.dtype), base64.b64encode(array.tobytes()).decode()]}
        return None


KIND = NumPyKind()
