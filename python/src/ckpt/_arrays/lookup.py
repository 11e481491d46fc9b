"""Finding the kind of a class, without importing the library that the kind is for."""

import sys
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar


class _Owner(Protocol):
    def owns(self, cls: type) -> bool: ...


Kind = TypeVar("Kind", bound=_Owner)


def first_owner(kinds: Sequence[Kind]) -> Callable[[type], Kind | None]:
    """Returns a lookup that is quick enough to call for every value."""

    class Known(dict[type, Kind | None]):
        def __missing__(self, cls: type) -> Kind | None:
            kind = next((kind for kind in kinds if kind.owns(cls)), None)
            # A class that was made on the fly may refer to a model, which must not be kept alive.
            module = cls.__module__
            if module == "builtins" or getattr(sys.modules.get(module), cls.__name__, None) is cls:
                self[cls] = kind
            return kind

    return Known().__getitem__


def derives_from(cls: type, module: str, name: str) -> bool:
    """Imports nothing: without its module, a class can have no subclass."""
    return issubclass(cls, getattr(sys.modules.get(module), name, ()))
