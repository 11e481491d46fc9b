"""All that the walks ask of one sort of stateful object, and what it may ask of them."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from .._arrays.view import Array
from .._types import Ranks
from .plan import Plan
from .values import Node, Value

# Returns what is to stand in a value's place. It runs once the arrays are read, and must not fail.
Replacement = Callable[[], Value]


class Writer(enum.Enum):
    """Who writes an array."""

    EACH_RANK = enum.auto()
    ANY_RANK = enum.auto()
    RANK_0 = enum.auto()


class Saving(Protocol):
    ranks: Ranks
    document: Node  # a kind may add what its fill will need
    writers: dict[int, Writer]  # what the kinds' shared_arrays have returned

    def encode(self, value: Value, path: str, writer: Writer) -> Node: ...


class Filling(Protocol):
    document: Node
    plan: Plan
    ranks: Ranks
    saved_world_size: int

    def document_of(self, rank: int) -> Node:
        """Returns what a rank saved. On another number of ranks, document is rank 0's."""

    def fill(self, value: Value, node: Node, path: str) -> Replacement | None:
        """Returns None if value is filled in place."""

    def make(self, node: Node, path: str, like: Value = None, parameter: Array = None) -> Value:
        """Returns a new value, whose arrays are still empty.

        They are placed as those at the same paths in like are, or as parameter is.
        """

    def live_parts(self, value: Value) -> Iterator[Value]:
        """Yields the arrays and stateful objects in value, looking through containers."""


class ObjectKind(ABC):
    """Each is the KIND of a module that registry.py lists. encode and fill may raise Unsupported."""

    # A container has no state but its contents. It may hold objects, and be in an object's state_dict.
    is_container = False

    @abstractmethod
    def owns(self, cls: type) -> bool: ...

    @abstractmethod
    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node: ...

    @abstractmethod
    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> Replacement | None:
        """Like Filling.fill. It only adds to walk.plan, and changes nothing yet."""

    def contents(self, value: Value) -> Iterable[Value]:
        """Returns what is known to be in value without asking for its state. That sizes the shared memory."""
        return ()

    def arrays_to_come(self, value: Value) -> Iterable[Array]:
        """Returns arrays as large as those that value will gain in its first step."""
        return ()

    def shared_arrays(self, value: Value, world_size: int) -> dict[int, Writer]:
        """Returns, by ID, the arrays that value keeps equal on all ranks, and who is to write each."""
        return {}
