"""The ranks of torch.distributed. They agree over a gloo group of ckpt's own."""

import contextlib
import sys
import weakref
from datetime import timedelta
from typing import Any, TypeVar

from .._errors import Error
from .group import SHORT_WAIT, Operation, Patience, wait_for

T = TypeVar("T")

# A rank may evaluate for hours between two steps. The trainer's own group judges what is too long.
_NO_TIMEOUT = timedelta(days=30)
_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()  # by default group


class TorchGroup:
    def __init__(self, dist: Any) -> None:  # noqa: ANN401
        self.rank: int = dist.get_rank()
        self.world_size: int = dist.get_world_size()
        self._dist = dist

    @classmethod
    def find(cls) -> "TorchGroup | None":
        dist = sys.modules.get("torch.distributed")
        return cls(dist) if dist and dist.is_available() and dist.is_initialized() else None

    def _connect(self) -> Any:  # noqa: ANN401
        """Its first call is collective."""
        world = self._dist.group.WORLD
        if world not in _groups:
            _groups[world] = self._dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
        return _groups[world]

    def reduce(self, votes: list[int], operation: Operation, patience: Patience) -> list[int]:
        torch, dist = sys.modules["torch"], self._dist
        tensor = torch.tensor(votes, dtype=torch.int64, device="cpu")
        work = dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), self._connect(), async_op=True)

        def arrives() -> bool:
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=SHORT_WAIT))
            return bool(work.is_completed())

        wait_for(arrives, patience)
        try:
            work.wait()
        except RuntimeError as error:
            raise Error(f"another rank has gone: {error}") from error
        return list(tensor.tolist())

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        try:
            self._dist.all_gather_object(values, value, self._connect())
        except RuntimeError as error:
            raise Error(f"another rank has gone: {error}") from error
        return values

    def share(self, text: str) -> str:
        texts = [text]
        self._dist.broadcast_object_list(texts, src=0, group=self._connect())
        return texts[0]

    def broadcast(self, tensor: Any, source: int) -> None:  # noqa: ANN401
        self._dist.broadcast(tensor.view(-1).view(sys.modules["torch"].uint8), source, self._connect())
