"""What torch tensors and NumPy arrays look like as stored tensors."""

import ast
import functools
import importlib
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

Array = Any  # a torch.Tensor or a numpy.ndarray
DType = Any  # of either library
Shape = tuple[int, ...]

# The safetensors name of each element type, under the name that both libraries use.
STORED_NAMES = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
LIBRARY_NAMES = {stored: name for name, stored in STORED_NAMES.items()}

# Safetensors lacks these, so each element becomes a last dimension of two. Any other
# type that it lacks becomes a last dimension of bytes.
_PAIRS = {"complex32": "F16", "complex128": "F64"}


class Unsupported(Exception):
    """Says what kind of value cannot be stored."""


@dataclass(frozen=True, eq=False)
class Form:
    """The type and shape of a stored tensor, or of a shard of one."""

    dtype: str
    shape: Shape
    size: int
    # The library's name of a type that is stored as another, with one more dimension.
    packed: str | None = None
    whole: Shape | None = None
    offset: Shape | None = None

    def as_shard(self, whole: Sequence[int], offset: Sequence[int]) -> "Form":
        last = self.shape[-1:] if self.packed else ()
        return replace(self, whole=(*whole, *last), offset=(*offset, *(0 for _ in last)))


class View:
    """An array, and how to reach its bytes."""

    __slots__ = ("address", "array", "form", "is_flat")

    def __init__(self, array: Array, form: Form, address: int, is_flat: bool) -> None:
        self.array = array
        self.form = form
        self.address = address
        # Its bytes lie at address, in main memory, exactly as they are stored.
        self.is_flat = is_flat

    def is_same(self, other: "View") -> bool:
        """Reports whether both are the same elements of the same memory, as tied weights are."""
        if self.address != other.address or vars(self.form) != vars(other.form):
            return False
        return (self.is_flat and other.is_flat) or _layout(self.array) == _layout(other.array)


def _layout(array: Array) -> object:
    if is_numpy(array):
        return array.strides
    return array.device, array.stride(), array.is_conj(), array.is_neg()


def is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def plain_tensor_type() -> type | None:
    """Returns torch.Tensor if torch is in use. Comparing types is quicker than is_torch."""
    return getattr(sys.modules.get("torch"), "Tensor", None)


def is_numpy(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def is_array(value: object) -> bool:
    return is_torch(value) or is_numpy(value)


def view(array: Array) -> View:
    """Describes a tensor or an array, or raises Unsupported."""
    torch = sys.modules.get("torch")
    if torch is None or type(array) is not torch.Tensor:
        if torch is None or not isinstance(array, torch.Tensor):
            return _view_numpy(array)
        _check_subclass(array)
    if array.layout is not torch.strided or array.is_nested:
        raise Unsupported("a sparse or nested tensor")
    form = _torch_form(array.dtype, array.shape)
    if array.is_cpu:
        is_flat = array.is_contiguous() and not array.is_conj() and not array.is_neg()
        return View(array, form, array.data_ptr(), is_flat)
    if array.is_meta:
        raise Unsupported("a tensor on the meta device, which has no data")
    return View(array, form, array.data_ptr(), False)


def _check_subclass(tensor: Array) -> None:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        raise Unsupported("a lazy parameter that is not initialized")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unsupported(f"a {type(tensor).__qualname__}, whose data is not its own")


def _view_numpy(array: Array) -> View:
    numpy = sys.modules["numpy"]
    if type(array) not in (numpy.ndarray, numpy.memmap):
        raise Unsupported(f"a {type(array).__qualname__}")
    form = _numpy_form(array.dtype, array.shape)
    return View(array, form, array.__array_interface__["data"][0], array.flags.c_contiguous)


@functools.lru_cache(maxsize=4096)
def _torch_form(dtype: DType, shape: Shape) -> Form:
    name = str(dtype).removeprefix("torch.")
    if name.startswith(("qint", "quint")):
        raise Unsupported("a quantized tensor")
    return _form(name, dtype.itemsize, tuple(shape))


@functools.lru_cache(maxsize=4096)
def _numpy_form(dtype: DType, shape: Shape) -> Form:
    return _form(numpy_name(dtype), dtype.itemsize, shape)


def _form(name: str, item_size: int, shape: Shape) -> Form:
    size = math.prod(shape) * item_size
    if name in STORED_NAMES:
        return Form(STORED_NAMES[name], shape, size)
    if name in _PAIRS:
        return Form(_PAIRS[name], (*shape, 2), size, name)
    return Form("U8", (*shape, item_size), size, name)


def numpy_name(dtype: DType) -> str:
    """Returns a name from which numpy_dtype makes the same type."""
    if dtype.hasobject:
        raise Unsupported("a NumPy array of Python objects")
    if dtype.names is not None:
        return repr(sys.modules["numpy"].lib.format.dtype_to_descr(dtype))
    is_number = dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"
    return str(dtype.name if is_number and dtype.isnative else dtype.str)


def numpy_dtype(name: str) -> DType:
    numpy = importlib.import_module("numpy")
    if name.startswith("["):
        return numpy.lib.format.descr_to_dtype(ast.literal_eval(name))
    try:
        return numpy.dtype(name)
    except TypeError:
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), name))


def torch_dtype(name: str) -> DType:
    torch = importlib.import_module("torch")
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise Unsupported(f"a tensor of {name}, which this PyTorch lacks")
    return dtype


def over_buffer(buffer: object, like: Array) -> Array:
    """Returns an array of the same library, type and shape as like, which must not be empty."""
    if is_numpy(like):
        return sys.modules["numpy"].ndarray(like.shape, like.dtype, buffer)
    torch = sys.modules["torch"]
    return torch.frombuffer(buffer, dtype=torch.uint8).view(like.dtype).view(like.shape)
