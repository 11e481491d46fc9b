"""The trainer's side of a load: it reads and checks each candidate that the agent offers."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from .._arrays.blocks import Blocks
from .._arrays.memory import Memory
from .._arrays.view import Shape
from .._errors import NoCheckpointError, from_failure, to_failure
from .._state.values import Node
from .._types import Message, Number
from . import collector as _collector
from .agent import Agent


@dataclass(frozen=True)
class Stored:
    """A tensor in a checkpoint. It is whole, even if ranks saved it in shards."""

    dtype: str  # as safetensors names it
    shape: Shape


class Candidate:
    """A checkpoint that a load is trying. Its methods raise CorruptError for damage."""

    def __init__(self, agent: Agent, world_size: int, allow_pickle: bool) -> None:
        self.allow_pickle = allow_pickle
        self.world_size = world_size  # of the ranks that saved it
        self._agent = agent
        self._catalog: dict[str, Stored] | None = None

    def values(self, rank: int) -> Node:
        """Returns the JSON that one rank saved."""
        text = self._agent.call("values", rank=rank)["body"]
        with _collector.paused():
            return json.loads(text)

    def catalog(self) -> dict[str, Stored]:
        """Returns the tensors of all ranks, by name."""
        if self._catalog is None:
            tensors = self._agent.call("catalog").get("tensors", [])
            self._catalog = {t["name"]: Stored(t["dtype"], tuple(t["shape"])) for t in tensors}
        return self._catalog

    def read(self, blocks: Blocks) -> Memory:
        """Reads the blocks into the memory, from where blocks.copy_in takes them until the next read."""
        reply = self._agent.call("read", blocks=blocks.message(), size=blocks.size)
        self._agent.memory.map(reply.get("size", 0))
        return self._agent.memory

    def different(self, pairs: Sequence[tuple[str, str]]) -> set[str]:
        """Returns the first name of each pair whose two tensors differ."""
        return set(self._agent.call("compare", pairs=pairs).get("different", [])) if pairs else set()


class Staged(Protocol):
    """What was read of a candidate, and is not live yet."""

    def overwrite(self) -> None:
        """Makes the changes that can fail. It runs once every rank has staged."""

    def undo(self) -> None:
        """Takes back as much as overwrite has done, which may be nothing."""

    def apply(self) -> None:
        """Makes the other changes, and cannot fail. It runs once every rank has overwritten."""


Stage = Callable[[Candidate], Staged]


def load(agent: Agent, number: Number | None, stage: Stage, op: str, *, allow_pickle: bool) -> Message | None:
    """Loads one checkpoint on all ranks or on none, and returns its record.

    Without a number it falls back past damage, so stage may be called again, and returns
    None if the store is empty. Call it within agent.turn().
    """
    staged: Staged | None = None
    own_error: Exception | None = None
    try:
        reply = agent.receive(agent.send(op, selector=str(number or "")))
        while "phase" in reply:
            try:
                if reply["phase"] == "stage":
                    staged = own_error = None
                    staged = stage(Candidate(agent, reply["world_size"], allow_pickle))
                elif staged:
                    staged.overwrite()
            except Exception as error:  # noqa: BLE001 (raised below, once the ranks know)
                own_error = error
            reply = agent.receive(agent.send("next", failure=own_error and to_failure(own_error)))
    except BaseException:
        agent.abandon("a load was interrupted")
        if staged:
            staged.undo()
        raise

    if "failure" not in reply:
        assert staged
        staged.apply()
        record: Message = reply["checkpoint"]
        return record
    if staged:
        staged.undo()
    failure = from_failure(reply["failure"])
    if isinstance(failure, NoCheckpointError) and number is None:
        return None
    raise failure from own_error


def load_folder(agent: Agent, number: Number | None, folder: str, *, merge: bool) -> Message | None:
    """Like load, for a checkpoint that is a folder. It must be missing or empty."""
    try:
        reply = agent.call("load", selector=str(number or ""), folder=folder, merge=merge)
    except NoCheckpointError:
        if number is None:
            return None
        raise
    record: Message = reply["checkpoint"]
    return record
