"""All that the package asks of an array library."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from .memory import Memory
from .view import Array, Shape, View

Decoders = Mapping[str, Callable[[Any], object]]

CHECKSUM_PIECES = 16
CHECKSUM_BYTES = 8 * CHECKSUM_PIECES


class ArrayKind:  # not an ABC, whose isinstance is too slow to call for every array
    """Each is the KIND of a module that registry.py lists. It imports its library only to make a value."""

    tag: str  # marks its arrays in a stored document
    library: str  # kinds of one library load each other's arrays
    holds_weights = False  # modules and optimizers train its arrays
    # By tag, what turns the nodes of encode_scalar back into values.
    decoders: ClassVar[Decoders] = {}

    @abstractmethod
    def owns(self, cls: type) -> bool: ...

    @abstractmethod
    def view(self, array: Array) -> View:
        """Describes this process's part of the array, or raises Unsupported."""

    @abstractmethod
    def empty(self, dtype: str, shape: Shape, like: Array | None) -> Array:
        """Returns an array for a load to fill. It is placed as like is, an array of this kind."""

    @abstractmethod
    def copy(self, memory: Memory, blocks: Sequence[tuple[View, int]], *, to_memory: bool) -> None:
        """Copies views that have a layout to or from their positions, and has ended when it returns."""

    @abstractmethod
    def checksums(self, arrays: Sequence[Array]) -> list[bytes]:
        """Sums each array's 64-bit words where it lives, in CHECKSUM_PIECES equal pieces.

        The bytes that are left over follow as they are. A smaller array has only those.
        """

    def part(self, array: Array, box: Iterable[slice]) -> Array:
        """Returns that block of the array, sharing its memory."""
        return array[(*box, ...)]

    def check_converts(self, dtype: str) -> None:
        """Raises Unsupported if copy could not convert from that stored type."""

    def largest_finite(self, memory: Memory, view: View, position: int) -> float:
        """Returns the largest magnitude among the stored numbers that copy would put in the view."""
        raise NotImplementedError

    def assign(self, array: Array, values: Array | float) -> None:
        """Sets every element."""
        array[...] = values

    def note_filled(self, arrays: Sequence[Array]) -> None:
        """Hears of the arrays that a load has overwritten."""

    def set_aside(self, array: Array) -> Callable[[], Array]:
        """Copies the array to main memory, and returns what gives that copy on the array's device."""
        aside = copy.deepcopy(array)
        return lambda: aside

    def outlines(self, arrays: Collection[Array]) -> list[object]:
        """Returns for each what differs between arrays of another shape or type."""
        return [(getattr(array, "shape", None), getattr(array, "dtype", None)) for array in arrays]

    def replace(self, old: Array, new: Array) -> Array:
        """Returns what is to stand in the place of an array that could not be filled."""
        return new

    def footprint(self, array: Array) -> tuple[int, object | None]:
        """Returns this process's bytes, and the CUDA device that holds them, if any."""
        return array.nbytes, None

    def encode_scalar(self, value: object) -> dict[str, Any] | None:
        """Returns the JSON of one of the library's plain values, such as a dtype, and None for all else."""
        return None


class DistributedKind(ArrayKind):
    """Its arrays span several ranks, and say by themselves which rank holds what."""

    @abstractmethod
    def ranks(self, array: Array) -> list[int]: ...

    @abstractmethod
    def holders(self, array: Array) -> list[int]:
        """Returns the ranks that hold the same part as this one, in order."""
