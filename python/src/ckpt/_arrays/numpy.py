"""NumPy's arrays, scalars and dtypes."""

import ast
import base64
import functools
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

from .array_kind import CHECKSUM_BYTES, CHECKSUM_PIECES, ArrayKind, Decoders
from .lookup import derives_from
from .memory import Memory
from .view import LIBRARY_NAMES, Array, Form, Shape, Unsupported, View, form_of

DType = Any


@functools.lru_cache(maxsize=4096)
def form_for(dtype: DType, shape: Shape) -> Form:
    return form_of(_name_of(dtype), dtype.itemsize, shape)


def _name_of(dtype: DType) -> str:
    """Returns a name from which dtype_named makes the same type."""
    if dtype.hasobject:
        raise Unsupported("a NumPy array of Python objects")
    if dtype.names is not None:
        return repr(sys.modules["numpy"].lib.format.dtype_to_descr(dtype))
    is_number = dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"
    return str(dtype.name if is_number and dtype.isnative else dtype.str)


def dtype_named(name: str) -> DType:
    numpy = importlib.import_module("numpy")
    if name.startswith("["):
        return numpy.lib.format.descr_to_dtype(ast.literal_eval(name))
    try:
        return numpy.dtype(name)
    except TypeError:
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), name))


def array_at(memory: Memory, position: int, view: View) -> Array:
    """Returns an array over the memory. NumPy lacks bfloat16, so that gives a float32 copy."""
    numpy, array, form = sys.modules["numpy"], view.array, view.form
    buffer = memory.bytes_at(position, form.size)
    if form.dtype == form_for(array.dtype, array.shape).dtype:
        return numpy.ndarray(array.shape, array.dtype, buffer)
    if form.dtype == "BF16":
        bits = numpy.ndarray(array.shape, numpy.uint16, buffer).astype(numpy.uint32)
        return numpy.left_shift(bits, 16, out=bits).view(numpy.float32)
    return numpy.ndarray(array.shape, dtype_named(LIBRARY_NAMES[form.dtype]), buffer)


def _decode_scalar(dtype: str, data: str) -> object:
    return importlib.import_module("numpy").frombuffer(base64.b64decode(data), dtype_named(dtype))[0]


def _checksum(array: Array) -> bytes:
    numpy = sys.modules["numpy"]
    data = numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8)
    whole = len(data) - len(data) % CHECKSUM_BYTES
    sums = data[:whole].view(numpy.uint64).reshape(CHECKSUM_PIECES, -1).sum(1).tobytes() if whole else b""
    return bytes(sums + data[whole:].tobytes())


class NumPyKind(ArrayKind):
    tag, library = "$array", "numpy"
    decoders: ClassVar[Decoders] = {
        "$numpy_dtype": dtype_named,
        "$numpy_scalar": lambda pair: _decode_scalar(*pair),
    }

    def owns(self, cls: type) -> bool:
        return derives_from(cls, "numpy", "ndarray")

    def view(self, array: Array) -> View:
        numpy = sys.modules["numpy"]
        if type(array) not in (numpy.ndarray, numpy.memmap):
            raise Unsupported(f"a {type(array).__qualname__}")
        form, flags = form_for(array.dtype, array.shape), array.flags
        layout = None if flags.c_contiguous else array.strides
        return View(array, form, array.__array_interface__["data"][0], layout, flags.writeable)

    def empty(self, dtype: str, shape: Shape, like: Array | None) -> Array:
        return importlib.import_module("numpy").empty(shape, dtype_named(dtype))

    def copy(self, memory: Memory, blocks: Sequence[tuple[View, int]], *, to_memory: bool) -> None:
        for view, position in blocks:
            array, shared = view.array, array_at(memory, position, view)
            target, source = (shared, array) if to_memory else (array, shared)
            target[...] = source

    def checksums(self, arrays: Sequence[Array]) -> list[bytes]:
        return list(map(_checksum, arrays))

    def check_converts(self, dtype: str) -> None:
        if dtype.startswith("F8") and importlib.util.find_spec("ml_dtypes") is None:
            raise Unsupported(
                f"{dtype} in the checkpoint, which NumPy converts only with the package ml_dtypes"
            )

    def largest_finite(self, memory: Memory, view: View, position: int) -> float:
        numpy, stored = sys.modules["numpy"], array_at(memory, position, view)
        finite = numpy.isfinite(stored)
        return max(float(stored.max(initial=0, where=finite)), -float(stored.min(initial=0, where=finite)))

    def encode_scalar(self, value: object) -> dict[str, Any] | None:
        if derives_from(type(value), "numpy", "dtype"):
            return {"$numpy_dtype": _name_of(value)}
        if derives_from(type(value), "numpy", "generic"):
            array = sys.modules["numpy"].asarray(value)
            return {"$numpy_scalar": [_name_of(array.dtype), base64.b64encode(array.tobytes()).decode()]}
        return None


KIND = NumPyKind()
