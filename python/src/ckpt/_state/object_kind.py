"""All that the walks ask of one sort of stateful object, and what it may ask of them."""

import copy
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

from .._arrays.view import Array
from .._engine.load import Stored
from .._types import Ranks
from .bending.options import Bend
from .changes import Aspect, Changes
from .plan import Plan
from .values import Node, Value

# Returns what is to stand in a value's place. It runs once the arrays are read, and must not fail.
Replacement = Callable[[], Value]


class Writer(enum.Enum):
    """Who writes an array."""

    EACH_RANK = enum.auto()
    ANY_RANK = enum.auto()
    RANK_0 = enum.auto()


class Surveyed(Protocol):
    """What a state holds, by path, as far as that shows without asking any object for its state."""

    arrays: dict[str, Array]
    loose_arrays: dict[str, Array]  # those in containers, and not in modules
    objects: dict[str, Value]
    containers: dict[str, Value]
    has_immutable: bool  # among its arrays

    def path_of(self, value: Value) -> str | None:
        """Returns the first path of an array or an object."""

    def anchors(self) -> dict[str, Value]:
        """Returns what any restart has too: objects, parameters, and top-level containers and arrays."""

    def is_saved_by_itself(self, value: Value) -> bool:
        """Is False for what was found only through another object's attributes, or not at all."""


class Surveying(Protocol):
    arrays: dict[str, Array]

    def visit(self, value: Value, path: str) -> None: ...

    def visit_arrays(self, items: Mapping[Value, Value], path: str) -> dict[Value, Value]:
        """Visits the arrays among a container's items at once, and returns the items that remain."""

    def visit_attributes(self, value: Value, path: str) -> None:
        """Visits the stateful objects that value refers to."""

    def facts(self, aspect: Aspect) -> dict[str, object]:
        """Returns where to note, by path, what training may change and a restarted script would lack."""


class Saving(Protocol):
    is_untrained: bool  # this is only a trial, before the first step
    ranks: Ranks
    survey: Surveyed
    document: Node  # a kind may add what its fill will need
    writers: dict[int, Writer]  # what the kinds' shared_arrays have returned

    def encode(self, value: Value, path: str, writer: Writer) -> Node: ...

    def encode_extra(self, value: Value, path: str, writer: Writer) -> None:
        """Stores a value that no state_dict has a place for."""

    def try_encode(self, value: Value, path: str, writer: Writer) -> Node:
        """Returns None where encode would refuse."""

    def live_parts(self, value: Value) -> Iterator[Value]: ...

    def holds(self, array: Array) -> bool:
        """Reports whether the walk has stored these very bytes so far."""

    def at_end(self, action: Callable[[], None]) -> None:
        """Runs action once the whole state has been walked."""


class Filling(Protocol):
    bend: Bend
    document: Node
    plan: Plan
    is_for_trainer: bool  # and not for a Reader
    ranks: Ranks
    saved_world_size: int
    survey: Surveyed
    # What training had changed when the checkpoint was saved and, if the load goes back, by now.
    stored_changes: Changes
    live_changes: Changes

    def document_of(self, rank: int) -> Node:
        """Returns what a rank saved. On another number of ranks, document is rank 0's."""

    def fill(self, value: Value, node: Node, path: str) -> Replacement | None:
        """Returns None if value is filled in place."""

    def make(
        self, node: Node, path: str, like: Value = None, parameter: Array = None, *, reuse: bool = False
    ) -> Value:
        """Returns a new value, whose arrays are still empty.

        They are placed as those at the same paths in like are, or as parameter is. With reuse, like's
        own arrays are filled where they fit. Stateful objects are never made: like's are filled.
        """

    def make_anew(self, node: Node, path: str, like: Value = None) -> Value:
        """Is make for the value that is being filled, even if the state holds that in other places too."""

    def make_bent(self, node: Node, path: str, wanted: Stored, like: Array, rest: Array | float) -> Array:
        """Is make for an array that is to have another float type or shape. rest gives the new elements."""

    def stored(self, node: Node) -> Stored | None:
        """Returns None unless node is an array's."""

    def stored_at(self, path: str) -> Stored | None:
        """Returns the array that was saved there, if there is one outside the optimizers' states."""

    def converts(self, array: Array, node: Node) -> bool:
        """Reports whether node differs from the array, and only as the load may cast or resize it."""

    def extra(self, path: str) -> Node:
        """Returns what encode_extra stored, or None."""

    def fits(self, array: Array, node: Node, *, any_type: bool = False) -> bool:
        """Reports whether node is an array of that shape and type."""

    def is_provisional(self) -> bool:
        """Reports whether make has given None for an array, so that this walk will be made again."""

    def held_object(self, path: str) -> bool:
        """Reports whether a stateful object was saved there."""

    def has_changed(self, aspect: Aspect, path: str) -> bool: ...

    def live_parts(self, value: Value) -> Iterator[Value]:
        """Yields the arrays and stateful objects in value, looking through containers."""


class ObjectKind(ABC):
    """Each is the KIND of a module that registry.py lists. encode and fill may raise Unsupported."""

    # A container has no state but its contents, and a load can make one.
    is_container = False
    # False if asking for the state has side effects.
    may_be_tried_before_training = True
    # A container that may have functions among its items, which a load leaves as they are.
    may_hold_code = False
    # A container of JAX's, which a load changes in place unless the script has another use for it.
    changes_in_place = False
    # Marks the nodes that this kind's make takes.
    tag: str | None = None

    @abstractmethod
    def owns(self, cls: type) -> bool: ...

    @abstractmethod
    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node: ...

    @abstractmethod
    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> Replacement | None:
        """Like Filling.fill. It only adds to walk.plan, and changes nothing yet."""

    def make(self, walk: Filling, node: Node, path: str, like: Value, parameter: Array) -> Value:
        """Like Filling.make, for a node with this kind's tag."""
        raise NotImplementedError

    def copy(self, value: Value) -> Value:
        """Returns another container with the same items."""
        return copy.copy(value)

    def survey(self, walk: Surveying, value: Value, path: str) -> None:  # noqa: B027 (most have nothing to tell)
        """Tells of value's parts, without asking for its state."""

    def contents(self, value: Value) -> Iterable[Value]:
        """Returns what is known to be in value without asking for its state. That sizes the shared memory."""
        return ()

    def arrays_to_come(self, value: Value) -> Iterable[Array]:
        """Returns arrays as large as those that value will gain in its first step."""
        return ()

    def shared_arrays(self, value: Value, world_size: int) -> dict[int, Writer]:
        """Returns, by ID, the arrays that value keeps equal on all ranks, and who is to write each."""
        return {}

    def likely_replicas(self, value: Value) -> Iterable[Value]:
        """Returns other objects of the state, each of which is stored once if all ranks have it alike."""
        return ()
