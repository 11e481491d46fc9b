"""Small agreements among the ranks of torch.distributed.

They go over a gloo group of ckpt's own. So they need no GPU, and never meet the trainer's collectives.
"""

import contextlib
import sys
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ._errors import Error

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
    torch, dist = sys.modules["torch"], sys.modules["torch.distributed"]
    tensor = torch.tensor(votes, dtype=torch.int64, device="cpu")
    work = dist.all_reduce(tensor, dist.ReduceOp.MAX, group=connect(), async_op=True)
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


def is_equal(number: int, patience: Callable[[], float | None]) -> bool:
    most, least = largest([number, -number], patience)
    return most == -least
