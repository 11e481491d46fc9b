"""What an array of any library looks like as a stored tensor."""

import enum
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

Array = Any  # of any library
Shape = tuple[int, ...]

# The safetensors name of each element type, under the name that the libraries use.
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
# In bytes. The first number in a name counts bits.
ITEM_SIZES = {name: int(next(iter(re.findall(r"\d+", name)), 8)) // 8 for name in LIBRARY_NAMES}

# Safetensors lacks these, so each element becomes a last dimension of two. Any other
# type that it lacks becomes a last dimension of bytes.
_PAIRS = {"complex32": "F16", "complex128": "F64"}


class Role(enum.IntEnum):
    """What an array is for. Package health, in Go, has the same numbers and says what follows."""

    MODEL = 0
    WEIGHTS = 1
    OTHER = 2
    EXEMPT = 3
    UNSURE = 4
    MASKED = 5


class Unsupported(Exception):
    """Says what kind of value cannot be stored."""


class LacksData(Unsupported):
    """Not even a pickle would hold the value's data, as with an offloaded weight."""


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

    @property
    def whole_shape(self) -> Shape:
        return self.shape if self.whole is None else self.whole

    def as_shard(self, whole: Sequence[int], offset: Sequence[int]) -> "Form":
        last = self.shape[-1:] if self.packed else ()
        return replace(self, whole=(*whole, *last), offset=(*offset, *(0 for _ in last)))


def form_of(dtype: str, item_size: int, shape: Shape) -> Form:
    """Takes the library's name of the element type."""
    size = math.prod(shape) * item_size
    if dtype in STORED_NAMES:
        return Form(STORED_NAMES[dtype], shape, size)
    if dtype in _PAIRS:
        return Form(_PAIRS[dtype], (*shape, 2), size, dtype)
    return Form("U8", (*shape, item_size), size, dtype)


class View:
    """An array in this process, and how to reach its bytes."""

    __slots__ = ("address", "array", "form", "is_writable", "layout")

    def __init__(self, array: Array, form: Form, address: int, layout: object, is_writable: bool) -> None:
        self.array = array
        self.form = form
        self.address = address
        # None if the bytes lie at address, in main memory, exactly as they are stored. Otherwise
        # only the array's kind can copy them, and this tells one arrangement from another.
        self.layout = layout
        self.is_writable = is_writable

    def is_tied_to(self, other: "View") -> bool:
        """Reports whether both are the same elements of the same memory. XLA's tensors all have address 0."""
        mine, theirs = (
            (self.address, self.layout, vars(self.form)),
            (other.address, other.layout, vars(other.form)),
        )
        return self.address != 0 and self.form.size > 0 and mine == theirs
