"""All that the package asks of a framework's ranks."""

import time
from collections.abc import Callable
from typing import Literal, Protocol, TypeVar

from .._errors import Error

T = TypeVar("T")
Operation = Literal["MAX", "SUM"]
# A wait lasts for ever while this returns None, and from then on for so many seconds.
Patience = Callable[[], float | None]

SHORT_WAIT = 0.1  # seconds; signal handlers can run only between two waits


class Group(Protocol):
    """Its methods are collective."""

    rank: int
    world_size: int

    def reduce(self, votes: list[int], operation: Operation, patience: Patience) -> list[int]: ...

    def gather(self, value: T) -> list[T]:
        """value is made of Python's literals."""

    def share(self, text: str) -> str:
        """Returns rank 0's."""


def wait_for(arrives: Callable[[], bool], patience: Patience) -> None:
    """Each call of arrives is one short wait."""
    since = time.monotonic()
    while not arrives():
        if (seconds := patience()) is None:
            since = time.monotonic()
        elif time.monotonic() - since > seconds:
            raise Error(f"another rank has not come within the timeout or the grace period, {seconds:g} s")
