"""The stateful objects that another object refers to, as a wrapper does to its optimizers."""

from collections.abc import Iterator

from .values import Value, items_of

_LONGEST = 256  # a longer container holds data, and is slow to search
_DEEPEST = 2


def is_stateful(cls: type) -> bool:
    return hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")


def stateful_attributes(value: Value) -> Iterator[tuple[str, Value]]:
    """Yields each with its path below value, also from within small lists and dicts."""
    for name, attribute in list(getattr(value, "__dict__", {}).items()):
        yield from _search(attribute, name, _DEEPEST)


def _search(value: Value, path: str, depth: int) -> Iterator[tuple[str, Value]]:
    if is_stateful(type(value)):
        yield path, value
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= _LONGEST:
        for key, item in list(items_of(value) or ()):
            if isinstance(key, str | int):
                yield from _search(item, f"{path}.{key}", depth - 1)
