"""Small agreements among the ranks of torch.distributed.

They go over a gloo group of ckpt's own. So they need no GPU, and never meet the trainer's collectives.
"""

import contextlib
import sys
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from ._errors import Error

T = TypeVar("T")

# A rank may evaluate for hours between two steps. The trainer's own group judges what is too long.
_NO_TIMEOUT = timedelta(days=30)
_SHORT_WAIT = timedelta(milliseconds=100)
_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()  # by default group


def world_size() -> int | None:
    """Returns None unless torch.distributed is initialized."""
    dist = sys.modules.get("torch.distributed")
    return dist.get_world_size() if dist and dist.is_available() and dist.is_initialized() else None


def connect() -> Any:  # noqa: ANN401
    """Its first call is collective."""
    dist = sys.modules["torch.distributed"]
    if dist.group.WORLD not in _groups:
        _groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
    return _groups[dist.group.WORLD]


def largest(votes: list[int], patience: Callable[[], float | None]) -> list[int]:
    """Returns the largest of all ranks' votes in each place.

    It waits for ever while patience returns None, and from then on for so many seconds.
    """
    return _reduce(votes, "MAX", patience)


class Peers:
    """All ranks of torch.distributed. Its methods are collective."""

    def __init__(self, patience: Callable[[], float | None]) -> None:
        dist = sys.modules["torch.distributed"]
        self.rank: int = dist.get_rank()
        self.world_size: int = dist.get_world_size()
        self._patience = patience

    def total(self, numbers: list[int]) -> list[int]:
        return _reduce(numbers, "SUM", self._patience)

    def broadcast(self, tensor: Any, source: int) -> None:  # noqa: ANN401
        """Overwrites a contiguous tensor in main memory. Like gather, it has no time limit."""
        torch, dist = sys.modules["torch"], sys.modules["torch.distributed"]
        dist.broadcast(tensor.view(-1).view(torch.uint8), source, connect())

    def gather(self, value: T) -> list[T]:
        """It has no time limit, so call it only right after total."""
        values = [value] * self.world_size
        try:
            sys.modules["torch.distributed"].all_gather_object(values, value, connect())
        except RuntimeError as error:
            raise Error(f"another rank has gone: {error}") from error
        return values


def _reduce(votes: list[int], operation: str, patience: Callable[[], float | None]) -> list[int]:
    torch, dist = sys.modules["torch"], sys.modules["torch.distributed"]
    tensor = torch.tensor(votes, dtype=torch.int64, device="cpu")
    work = dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), group=connect(), async_op=True)
    since = time.monotonic()
    while not work.is_completed():
        with contextlib.suppress(RuntimeError):  # in short waits, between which signal handlers can run
            work.wait(_SHORT_WAIT)
        if (seconds := patience()) is None:
            since = time.monotonic()
        elif not work.is_completed() and time.monotonic() - since > seconds:
            raise Error(f"another rank has not come to the same call within {seconds:g} s")
    try:
        work.wait()
    except RuntimeError as error:
        raise Error(f"another rank has gone: {error}") from error
    return list(tensor.tolist())
