"""Finds the ObjectKind of a value."""

import importlib
from collections.abc import Iterator

from .._arrays.lookup import first_owner
from .._arrays.registry import is_array, is_immutable
from .object_kind import ObjectKind
from .values import Value

# The first kind that owns a class gets its objects.
_MODULES = (
    "containers",
    "replicated",
    "composites",
    "modules",
    "zero",
    "optimizers",
    "batches",
    "loaders",
    "loader_holders",
    "stateful",
    "generators",
    "jax.variables",
    "jax.nnx",
    "jax.pytrees",
    "records",
)
KINDS: list[ObjectKind] = [importlib.import_module(f".{name}", __package__).KIND for name in _MODULES]
object_kind = first_owner(KINDS)  # of a class, or None for that of an array or a plain value


def live_parts(value: Value, within: tuple[int, ...] = ()) -> Iterator[Value]:
    """Yields the arrays and stateful objects in value, looking through containers."""
    kind = object_kind(type(value))
    if kind and kind.is_container:
        if id(value) not in within:  # one that holds itself is refused elsewhere
            within = (*within, id(value))
            for item in kind.contents(value):
                yield from live_parts(item, within)
    elif kind or is_array(value):
        yield value


def is_functional(container: Value) -> bool:
    """Reports whether it is one of JAX's, or holds arrays that cannot change."""
    kind = object_kind(type(container))
    return bool(kind and kind.changes_in_place) or any(map(is_immutable, live_parts(container)))


def kind_of_tag(tag: str) -> ObjectKind | None:
    return next((kind for kind in KINDS if kind.tag == tag), None)
