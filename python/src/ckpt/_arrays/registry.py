"""Finds the ArrayKind of a value, or of a stored tag."""

import functools
import importlib
import importlib.util
from collections.abc import Sequence

from .array_kind import ArrayKind
from .immutable import ImmutableKind
from .lookup import first_owner
from .view import Array, Shape, View

# The first kind that owns a class gets its arrays.
_MODULES = (
    "dtensor",
    "torch",
    "numpy",
    "jax",
)
KINDS: list[ArrayKind] = [importlib.import_module(f".{name}", __package__).KIND for name in _MODULES]
array_kind = first_owner(KINDS)  # of a class, or None


def is_array(value: object) -> bool:
    return array_kind(type(value)) is not None


def is_immutable(value: object) -> bool:
    return isinstance(array_kind(type(value)), ImmutableKind)


def can_be_weight(value: object) -> bool:
    kind = array_kind(type(value))
    return kind is not None and kind.holds_weights


def kind_of(array: Array) -> ArrayKind:
    kind = array_kind(type(array))
    assert kind
    return kind


def kind_of_tag(tag: str | None) -> ArrayKind | None:
    for kind in KINDS:
        if kind.tag == tag:
            return kind
    return None


def view(array: Array) -> View:
    return kind_of(array).view(array)


def empty(stored: ArrayKind, dtype: str, shape: Shape, like: object) -> Array:
    """Returns an array of the library that saved it. It is placed as like is, if that library has like."""
    kind = array_kind(type(like))
    if kind and (kind.library == stored.library or isinstance(stored, ImmutableKind)):
        return kind.empty(dtype, shape, like)
    return installed(stored).empty(dtype, shape, None)


@functools.cache
def installed(kind: ArrayKind) -> ArrayKind:
    """Returns kind, or one that stands in for it where its library is missing."""
    choices = (kind, kind_of_tag("$tensor"), kind_of_tag("$array"))
    return next((each for each in choices if each and importlib.util.find_spec(each.library)), kind)


def note_filled(arrays: Sequence[Array]) -> None:
    classes = set(map(type, arrays))
    for kind in KINDS:
        owned = {cls for cls in classes if array_kind(cls) is kind}
        if owned:
            kind.note_filled([array for array in arrays if type(array) in owned])


def checksums(arrays: Sequence[Array]) -> list[bytes]:
    kinds = list(map(kind_of, arrays))
    by_kind = {
        kind: iter(kind.checksums([array for array, own in zip(arrays, kinds, strict=True) if own is kind]))
        for kind in set(kinds)
    }
    return [next(by_kind[kind]) for kind in kinds]
