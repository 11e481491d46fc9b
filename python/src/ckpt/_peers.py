"""Small agreements among the ranks of torch.distributed.

They go over a gloo group of ckpt's own. So they need no GPU, and never meet the trainer's collectives.
"""

import sys
import weakref
from datetime import timedelta
from typing import Any

from ._errors import Error

# A rank may evaluate for hours between two steps. The trainer's own group judges what is too long.
_NO_TIMEOUT = timedelta(days=30)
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


def largest(votes: list[int], timeout: float | None = None) -> list[int]:
    """Returns the largest of all ranks' votes in each place."""
    torch, dist = sys.modules["torch"], sys.modules["torch.distributed"]
    tensor = torch.tensor(votes, dtype=torch.int64, device="cpu")
    options = dist.AllreduceOptions()
    options.reduceOp, options.timeout = (
        dist.ReduceOp.MAX,
        _NO_TIMEOUT if timeout is None else timedelta(seconds=timeout),
    )
    try:
        connect().allreduce([tensor], options).wait()
    except RuntimeError as error:
        raise Error(f"another rank has gone, or has not made the same call: {error}") from error
    return list(tensor.tolist())


def is_equal(number: int, timeout: float) -> bool:
    most, least = largest([number, -number], timeout)
    return most == -least
