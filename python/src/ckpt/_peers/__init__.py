"""Small agreements among the ranks of torch.distributed or jax.distributed.

They need no GPU, and never meet the trainer's collectives.
"""

from typing import Any, TypeVar

from .group import Group, Patience
from .jax import JaxGroup, has_stop_notice
from .torch import TorchGroup

__all__ = [
    "Group",
    "JaxGroup",
    "Peers",
    "TorchGroup",
    "find_group",
    "has_stop_notice",
    "largest",
    "world_size",
]

T = TypeVar("T")


def find_group() -> Group | None:
    """Returns that of the first framework which is initialized."""
    return TorchGroup.find() or JaxGroup.find()


def world_size() -> int | None:
    group = find_group()
    return group.world_size if group else None


def largest(votes: list[int], patience: Patience) -> list[int]:
    """Returns the largest of all ranks' votes in each place."""
    group = find_group()
    assert group
    return group.reduce(votes, "MAX", patience)


class Peers:
    """All ranks of a group. Its methods are collective."""

    def __init__(self, patience: Patience) -> None:
        group = find_group()
        assert group
        self.rank, self.world_size = group.rank, group.world_size
        self._group, self._patience = group, patience

    def total(self, numbers: list[int]) -> list[int]:
        return self._group.reduce(numbers, "SUM", self._patience)

    def broadcast(self, tensor: Any, source: int) -> None:  # noqa: ANN401
        """Overwrites a contiguous PyTorch tensor in main memory. Like gather, it has no time limit."""
        assert isinstance(self._group, TorchGroup)
        self._group.broadcast(tensor, source)

    def gather(self, value: T) -> list[T]:
        """It has no time limit, so call it right after total, or where a rank may rightly take hours."""
        return self._group.gather(value)
