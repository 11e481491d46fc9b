"""All that the package asks of a library whose arrays never change, so that a load must make new ones."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .array_kind import ArrayKind
from .view import Array, Shape, View


@dataclass
class Piece:
    """One distinct part of an array that this process has."""

    # One for each of its devices that has the part, by the device's number.
    copies: dict[int, View]
    # The ranks that have it, in order. It is empty if the array is this process's alone.
    holders: list[int]

    @property
    def size(self) -> int:
        return next(iter(self.copies.values())).form.size


class Draft:
    """An array that is still to be read."""

    # NumPy arrays, one for each distinct part that this process needs. They take no memory until filled.
    views: list[View]

    @abstractmethod
    def start_from(self, array: Array) -> None:
        """Fills the views with the values of the array that the draft was made like."""

    @abstractmethod
    def build(self, parts: Sequence[Array]) -> Array:
        """Takes a NumPy array for each view. The result shares no memory with them."""

    @abstractmethod
    def wait(self, array: Array) -> None:
        """Returns once what build has returned no longer needs the parts."""


class ImmutableKind(ArrayKind):
    """Its view only describes the whole array, which may be abstract. The bytes are in its pieces."""

    @abstractmethod
    def pieces(self, array: Array) -> list[Piece]:
        """They are valid until training goes on."""

    @abstractmethod
    def ranks(self, array: Array) -> list[int]:
        """Returns those that have a part of it, and none if it is this process's alone."""

    @abstractmethod
    def notes(self, array: Array) -> dict[str, Any]:
        """Returns what its node is to say, beside its name and type."""

    @abstractmethod
    def placement(self, array: Array) -> str | None:
        """Describes how it is spread over devices."""

    @abstractmethod
    def draft(
        self,
        like: Array | None,
        node: dict[str, Any],
        stored: tuple[str, Shape] | None,
        others: Iterable[Array] | None,
    ) -> Draft:
        """The array gets the stored type and shape if those are given, and else like's.

        It is placed as like is. With others it is placed as it was saved, if one of them shows the devices.
        """

    @abstractmethod
    def count_not_finite(self, array: Array) -> tuple[int, int, int]:
        """Returns how many of this process's values are NaN, how many are infinite, and how many it has."""
