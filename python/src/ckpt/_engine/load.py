"""The trainer's side of a load: it reads and checks each candidate that the host offers."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .._arrays.blocks import Blocks
from .._arrays.memory import Memory
from .._arrays.view import Shape
from .._errors import to_failure
from .._types import Message
from . import collector as _collector
from . import interrupts, window
from .connection import Connection


@dataclass(frozen=True)
class Stored:
    """A tensor in a checkpoint. It is whole, even if ranks saved it in shards."""

    dtype: str  # as safetensors names it
    shape: Shape


class Candidate:
    """A checkpoint that a load is trying. Its methods raise CorruptError for damage."""

    def __init__(
        self, host: Connection, world_size: int, allow_pickle: bool, *, is_in_parts: bool = False
    ) -> None:
        self.allow_pickle = allow_pickle
        self.is_in_parts = is_in_parts  # it holds no Python state, so only parts describes it
        self.world_size = world_size  # of the ranks that saved it
        self._host = host
        self._catalog: dict[str, Stored] | None = None
        self._adapter: Callable[[int], Any] | None = None
        self._unstored: Mapping[str, Stored] = {}

    def adapted(self, values: Callable[[int], Any], empty: Mapping[str, Stored] | None = None) -> "Candidate":
        """Returns the same checkpoint with other JSON, and with the empty tensors that it has not stored."""
        other = copy.copy(self)
        other._adapter = values
        if empty:
            other._unstored, other._catalog = empty, None
        return other

    def parts(self) -> list[Message]:
        parts: list[Message] = self._host.call("contents") or []
        return parts

    def file(self, stored: Message) -> bytes:
        """Takes one of the files that parts has listed."""
        return bytes(self._host.call("file", id=stored["id"]) or b"")

    def values(self, rank: int) -> Any:  # noqa: ANN401
        """Returns the JSON that one rank saved."""
        if self._adapter:
            return self._adapter(rank)
        text = self._host.call("values", rank=rank)
        with _collector.paused():
            return json.loads(text)

    def catalog(self) -> dict[str, Stored]:
        """Returns the tensors of all ranks, by name."""
        if self._catalog is None:
            tensors = self._host.call("catalog")
            self._catalog = {t["name"]: Stored(t["dtype"], tuple(t["shape"])) for t in tensors}
            self._catalog |= self._unstored
        return self._catalog

    def read(self, blocks: Blocks) -> Memory:
        """Reads the blocks into the memory, from where blocks.copy_in takes them until the next read."""
        self._host.call("read", blocks=blocks.message(), size=blocks.size)
        self._host.memory.map(blocks.size)
        return self._host.memory

    def check(self, blocks: Blocks) -> None:
        """Raises the IncompatibleError that read would, and reads no tensor."""
        self._host.call("check", blocks=blocks.message())

    def read_in_pieces(self, blocks: Blocks, indexes: Sequence[int]) -> Iterator[tuple[Blocks, Memory]]:
        """Is read with little memory. Each batch of pieces is there until the next is asked for."""
        for pieces in window.read_through(self._host, blocks, indexes):
            yield pieces, self._host.memory

    def different(self, pairs: Sequence[tuple[str, str]]) -> set[str]:
        """Returns the first name of each pair whose two tensors differ."""
        return set(self._host.call("compare", pairs=pairs) or ()) if pairs else set()


class Staged(Protocol):
    """What was read of a candidate, and is not live yet."""

    def overwrite(self) -> None:
        """Makes the changes that can fail. It runs once every rank has staged."""

    def undo(self) -> None:
        """Takes back as much as overwrite has done, which may be nothing."""

    def apply(self) -> None:
        """Makes the other changes, and cannot fail. It runs once every rank has overwritten."""


Stage = Callable[[Candidate], Staged]


def load(
    host: Connection,
    op: str,
    args: Message,
    stage: Stage,
    *,
    allow_pickle: bool,
    applied: Callable[[Message], None] = lambda _: None,
    is_alone: bool = False,
) -> Message:
    """Loads one checkpoint on all ranks or on none, and returns its record.

    A load of the newest falls back past damage, so stage may be called again. Call it within a turn.
    After Ctrl-C the state is all old, or all new and applied has been called. Among other ranks,
    which may have loaded all the same, the connection is then given up.
    """
    staged: Staged | None = None
    own_error: Exception | None = None
    is_settled = False
    try:
        reply = host.receive(host.send(op, **args))
        while not reply.failure and "phase" in reply.result:
            try:
                if reply.result["phase"] == "stage":
                    if staged:  # the last candidate may have turned out damaged as it overwrote
                        with interrupts.deferred():
                            staged.undo()
                    staged = own_error = None
                    size, is_in_parts = reply.result["world_size"], reply.result.get("in_parts", False)
                    staged = stage(Candidate(host, size, allow_pickle, is_in_parts=is_in_parts))
                elif staged:
                    with interrupts.deferred():
                        staged.overwrite()
            except Exception as failure:  # noqa: BLE001 (raised below, once the ranks know)
                own_error = failure
            reply = host.receive(host.send("next", failure=own_error and to_failure(own_error)))
        with interrupts.deferred():
            is_settled = True
            if reply.failure:
                if staged:
                    staged.undo()
                raise reply.failure from own_error
            assert staged
            staged.apply()
            record: Message = reply.result["checkpoint"]
            applied(record)
    except BaseException as error:
        if not is_settled:
            with interrupts.deferred():
                if staged:
                    staged.undo()
            _call_off(host, error if is_alone else None)
        raise
    return record


def _call_off(host: Connection, cause: BaseException | None) -> None:
    """Waits for the read that is under way, unless a second Ctrl-C comes."""
    is_over = False
    try:
        while cause and host.usable and not is_over:
            # Once the load has failed, or if it had ended, the host refuses this.
            is_over = bool(host.receive(host.send("next", failure=to_failure(cause)), quietly=True).failure)
    finally:
        if not is_over:
            host.abandon("a load was interrupted")
