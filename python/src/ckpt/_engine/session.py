"""An open root: all that a Saver, a Reader, a Store, a loop or a plug-in asks of the host."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .._arrays.blocks import Blocks
from .._errors import Error, from_failure, to_failure
from .._types import Checkpoint, Lag, Message, Number, Ranks, check_number, to_checkpoint, to_lag
from .agent import Agent, check
from .load import Stage, load, load_folder
from .status import Status


@dataclass
class Encoded:
    """One rank's share of a checkpoint."""

    blocks: Blocks
    # Any JSON text.
    values: bytes
    # Describes the tensors that the ranks split among them. All must give the same.
    shared: str = ""


@dataclass(frozen=True)
class Outcome:
    """How a save went, and what went wrong with the background saves before it."""

    # None while the save runs in the background, or if it failed.
    checkpoint: Checkpoint | None
    failure: Error | None
    earlier: Error | None

    def result(self) -> Checkpoint | None:
        """Returns the checkpoint, or raises all failures as one."""
        failures = [failure for failure in (self.failure, self.earlier) if failure]
        if failures:
            raise type(failures[0])("\n".join(map(str, failures)))
        return self.checkpoint


@dataclass(frozen=True, eq=False)
class Rollback:
    """What a rollback has filled, and from where."""

    filled: object
    to: Checkpoint


class Session:
    """Knows blocks, JSON and folders, and nothing of states. The functions in opening.py make one.

    With several ranks, saves, loads and rollbacks are collective.
    """

    def __init__(self, agent: Agent, root: str, ranks: Ranks, *, allow_pickle: bool = False) -> None:
        self.agent = agent
        self.root = root
        self.ranks = ranks
        self.allow_pickle = allow_pickle
        self.metrics_address: str | None = None
        self.last_rollback: Rollback | None = None

    @property
    def usable(self) -> bool:
        """Is False once no later call could succeed."""
        return self.agent.usable

    def save(self, encode: Callable[[], Encoded], status: Status, *, background: bool) -> Outcome:
        """Raises this save's failure. If this rank cannot encode its state, the others are told."""
        agent, began = self.agent, time.monotonic()
        with agent.turn():
            try:
                fields: Message = {"status": status.message(), "background": background}
                encoded = encode()
                fields |= {"blocks": encoded.blocks.message(), "shared": encoded.shared}
                memory = agent.borrow_memory(encoded.blocks.size)
                if background:
                    encoded.blocks.copy_out(memory)
            except Exception as error:
                self._fail_save(error)
                raise
            fields["elapsed"] = time.monotonic() - began
            if background:
                return _started(agent.call("save", encoded.values, **fields))

            # The host writes behind the copy.
            request = agent.send("save", encoded.values, filling=True, **fields)
            try:
                encoded.blocks.copy_out(memory, lambda size: agent.send("filled", size=size))
                agent.send("filled", size=memory.size)
            except BaseException as error:
                if agent.usable:
                    agent.send("filled", failure=to_failure(error))
                raise
            return _started(check(agent.receive(request)))

    def save_folder(self, folder: str | os.PathLike[str], status: Status, *, background: bool) -> Outcome:
        """Like save, for a folder, as `ckpt commit` stores it. It must not change until it is written."""
        with self.agent.turn():
            try:
                fields = {"status": status.message(), "folder": os.path.abspath(folder)}
            except Exception as error:
                self._fail_save(error)
                raise
            return _started(self.agent.call("save", b"", background=background, **fields))

    def _fail_save(self, error: Exception) -> None:
        if self.agent.usable and self.ranks.world_size > 1:
            self.agent.receive(self.agent.send("save", failure=to_failure(error)))

    def wait(self) -> Outcome:
        """Waits until every save is in the store, and returns the outcome of the last."""
        with self.agent.turn():
            reply = self.agent.receive(self.agent.send("wait"))
        failure, earlier = (
            from_failure(reply[key]) if key in reply else None for key in ("failure", "earlier")
        )
        return Outcome(to_checkpoint(reply.get("checkpoint")), failure, earlier)

    def give_up_after(self, seconds: float | None) -> None:
        """Sets a deadline for all work, or with None lifts it."""
        with self.agent.turn():
            self.agent.call("deadline", grace=0 if seconds is None else max(seconds, 1e-3))

    def reserve(self, size: int, device: object | None) -> None:
        """Gets so much shared memory ready on another thread, pinned if there is a device."""
        with self.agent.turn():
            self.agent.reserve_memory(size, device)

    def lag(self) -> Lag | None:
        with self.agent.turn():
            return to_lag(self.agent.call("lag").get("lag"))

    def load(self, stage: Stage, number: Number | None) -> Checkpoint | None:
        """Loads on all ranks or on none. Without a number it returns None if the store is empty."""
        check_number(number)
        with self.agent.turn():
            return to_checkpoint(load(self.agent, number, stage, "load", allow_pickle=self.allow_pickle))

    def roll_back(self, stage: Stage, number: Number, filled: object) -> Checkpoint:
        """Like load, and makes every restart resume from that checkpoint. filled is what stage fills."""
        check_number(number)
        with self.agent.turn():
            found = to_checkpoint(load(self.agent, number, stage, "rollback", allow_pickle=self.allow_pickle))
        assert found
        self.last_rollback = Rollback(filled, found)
        return found

    def load_folder(
        self, folder: str | os.PathLike[str], number: Number | None, *, merge: bool
    ) -> Checkpoint | None:
        """Like load, into a missing or empty folder."""
        check_number(number)
        with self.agent.turn():
            return to_checkpoint(load_folder(self.agent, number, os.path.abspath(folder), merge=merge))

    def watch(self, after: int, *, interval: float, timeout: float | None) -> Iterator[Checkpoint]:
        seconds = 0 if timeout is None else max(timeout, 1e-6)  # to the host, 0 is for ever
        request: Message = {"number": after, "interval": interval, "timeout": seconds}
        while found := to_checkpoint(self.agent.call("watch", **request).get("checkpoint")):
            yield found

    def close(self) -> None:
        """Returns once the host has finished the saves that it was handed."""
        self.agent.close()


def _started(reply: Message) -> Outcome:
    earlier = reply.get("earlier")
    if earlier:
        earlier = from_failure(
            earlier | {"message": f"{earlier['message']} (an earlier save; this one has started)"}
        )
    return Outcome(to_checkpoint(reply.get("checkpoint")), None, earlier)
