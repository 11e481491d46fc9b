"""Fills an array from a stored tensor of another float type or shape."""

from .registry import kind_of
from .view import ITEM_SIZES, LIBRARY_NAMES, Shape, View, form_of

# The largest number of each type that can be converted. Types with the same exponents count as equal.
_LARGEST = {
    "F64": 1.7976931348623157e308,
    "F32": 3.4028234663852886e38,
    "BF16": 3.4028234663852886e38,
    "F16": 65504.0,
    "F8_E5M2": 57344.0,
    "F8_E5M2FNUZ": 57344.0,
    "F8_E4M3": 448.0,
    "F8_E4M3FNUZ": 240.0,
}


def is_float(dtype: str) -> bool:
    return dtype in _LARGEST


class Window(View):
    """The part of a view that lies within a stored tensor. Its form is that of the stored box."""

    __slots__ = ("limit",)

    def __init__(self, view: View, dtype: str, whole: Shape) -> None:
        form = view.form
        offset = form.offset or (0,) * len(whole)
        shape = tuple(min(n, end - start) for n, start, end in zip(form.shape, offset, whole, strict=True))
        if any(length <= 0 for length in shape):
            offset = shape = (0,) * len(whole)
        box = form_of(LIBRARY_NAMES[dtype], ITEM_SIZES[dtype], shape)
        kind = kind_of(view.array)
        kind.check_converts(dtype)
        part = kind.part(view.array, map(slice, shape))
        super().__init__(part, box.as_shard(whole, offset) if whole else box, view.address, "window", True)
        # The largest number that the array can hold, if the stored type has larger ones.
        is_narrower = dtype != form.dtype and _LARGEST[form.dtype] < _LARGEST[dtype]
        self.limit = _LARGEST[form.dtype] if is_narrower else None


def is_grown(shape: Shape, stored: Shape) -> bool:
    return any(here > there for here, there in zip(shape, stored, strict=True))
