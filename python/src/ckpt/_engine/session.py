"""An open root: all that a Saver, a Reader, a Store, a loop or a plug-in asks of the host."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .. import _peers
from .._arrays.blocks import Blocks
from .._arrays.memory import Memory
from .._errors import Error, NoCheckpointError, from_failure, to_failure
from .._types import (
    Checkpoint,
    Lag,
    Message,
    Number,
    Ranks,
    check_number,
    checkpoint_fields,
    to_checkpoint,
    to_lag,
)
from .connection import Connection, check, encode_path
from .findings import Finding, drifted
from .late_copy import LateCopy
from .load import Stage, load
from .memory_saves import Destination
from .position import Ending, Position
from .status import Status

_DEFAULT_TIMEOUT = 600  # seconds, as in the host
_SHORTEST_PATIENCE = 5  # the same: a short grace is no reason to give up on a rank that is a little late


@dataclass
class Encoded:
    """One rank's share of a checkpoint."""

    blocks: Blocks
    # Any JSON text.
    values: bytes
    # Describes the tensors that the ranks split among them. All must give the same.
    shared: str = ""
    # By the name of a tensor, a rank whose replica differs from the one that is stored.
    drifts: Mapping[str, int] = field(default_factory=dict)
    # What else is wrong that no scan of the blocks would find.
    findings: Sequence[Finding] = ()


@dataclass(frozen=True)
class Outcome:
    """How a save went, and what went wrong with the background saves before it."""

    # None while the save runs in the background, or if it failed.
    checkpoint: Checkpoint | None
    failure: Error | None
    earlier: Error | None
    # Whether a save to memory has begun, and was not skipped.
    is_in_memory: bool = False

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


class Observer(Protocol):
    """Hears where training starts, and of each save once it is durable."""

    def starts(self, step: int) -> None:
        """It may be called again, closer to the first step."""

    def has_saved(self, step: int, encoded: Encoded, memory: Memory) -> None: ...

    def has_saved_folder(self, step: int, folder: str | os.PathLike[str]) -> None: ...


class Overlapping(Protocol):
    def copy_out(self, blocks: Blocks, memory: Memory, report: Callable[..., None]) -> LateCopy | None:
        """Copies some blocks at once, and returns the copy of the others if there are any."""


class Session:
    """Knows blocks, JSON and folders, and nothing of states. The functions in opening.py make one.

    With several ranks, saves, loads and rollbacks are collective.
    """

    def __init__(self, host: Connection, root: str, ranks: Ranks, *, allow_pickle: bool = False) -> None:
        self.host = host
        self.root = root
        self.ranks = ranks
        self.allow_pickle = allow_pickle
        self.metrics_address: str | None = None
        self.last_rollback: Rollback | None = None
        self.position = Position()
        self.has_memory = False
        self.grace: float | None = None
        self.timeout: float | None = None
        # Whether the last checkpoint that was loaded is known to hold only finite values.
        self.has_loaded_finite = False
        self._waited_for_verdict = 0.0  # seconds, which count toward the next save's stall
        # Once all ranks have agreed to stop, a save goes before those that wait in the cache.
        self.is_stopping = False
        # With one, loops save at every step, and no save is in the background.
        self.observer: Observer | None = None
        # These run once the host has finished.
        self.after_close: list[Callable[[], None]] = []

    @property
    def usable(self) -> bool:
        """Is False once no later call could succeed."""
        return self.host.usable

    def peers(self) -> _peers.Peers | None:
        """Returns None unless several ranks save together, and are those of their framework."""
        if self.ranks.world_size == 1 or _peers.world_size() != self.ranks.world_size:
            return None
        timeout = self.timeout or _DEFAULT_TIMEOUT
        return _peers.Peers(lambda: min(timeout, self.patience() or timeout))

    def patience(self) -> float | None:
        """Says how long to wait for another rank once the job has been asked to stop."""
        return self.grace and max(self.grace, _SHORTEST_PATIENCE)

    def begin(self, step: int) -> None:
        """Says that training goes on from that step. It may be called again, closer to the first."""
        self.position.begin(step)
        if self.observer:
            self.observer.starts(step)

    def save(
        self,
        encode: Callable[[], Encoded],
        status: Status,
        *,
        background: bool,
        overlap: Overlapping | None = None,
        to: Destination = Destination.STORE,
    ) -> Outcome:
        """Raises this save's failure. If this rank cannot encode its state, the others are told."""
        host, began = self.host, time.monotonic() - self._take_wait()
        background = background and not self.observer
        report = functools.partial(host.tell, "filled")
        with host.turn():
            with self._failing_on_all_ranks(to):
                encoded = encode()  # first, since it may be collective
                if to is Destination.MEMORY:  # a metric may be on a device, and no keep rule would see it
                    status = dataclasses.replace(status, metrics=None)
                args: Message = {
                    "status": status.message(),
                    "background": background,
                    "last": self.is_stopping,
                    "to": to.value,
                }
                args |= {"blocks": encoded.blocks.message(), "shared": encoded.shared}
                args["findings"] = [*drifted(encoded.drifts), *encoded.findings]
                memory = host.borrow_memory(encoded.blocks.size)
                if background and overlap:
                    host.late_copy = overlap.copy_out(encoded.blocks, memory, report)
                    args["filling"] = host.late_copy is not None
                elif background:
                    encoded.blocks.copy_out(memory)
            self.position.note_save(args["status"]["step"])
            args["elapsed"] = time.monotonic() - began
            if background:
                return _started(host.call("save", encoded.values, **args))

            # The host writes behind the copy.
            try:
                request = host.send("save", encoded.values, filling=True, **args)
                encoded.blocks.copy_out(memory, lambda size: report(size=size))
                report(done=True)
            except BaseException as error:
                report(failure=to_failure(error))  # the host passes over it if it has all it needs
                raise
            outcome = _started(check(host.receive(request)))
            if self.observer:
                self.observer.has_saved(args["status"]["step"], encoded, memory)
            return outcome

    def save_folder(
        self,
        folder: str | os.PathLike[str],
        status: Status,
        *,
        background: bool,
        lock: int | None = None,
        findings: Sequence[Finding] = (),
        exempt: Sequence[str] = (),
    ) -> Outcome:
        """Like save, for a folder, as `ckpt commit` stores it. It must not change until it is written.

        The host holds the descriptor lock until this call would have returned, even if this process dies.
        exempt names the tensors in its safetensors files that are not finite by design.
        """
        with self.host.turn():
            with self._failing_on_all_ranks():
                args: Message = {"status": status.message(), "folder": encode_path(os.path.abspath(folder))}
                args |= {"findings": findings, "exempt": exempt, "elapsed": self._take_wait()}
            self.position.note_save(args["status"]["step"])
            background = background and not self.observer
            outcome = _started(
                self.host.call("save_folder", b"", lock, background=background, last=self.is_stopping, **args)
            )
            if self.observer:
                self.observer.has_saved_folder(args["status"]["step"], folder)
            return outcome

    def check_verdict(self, *, wait: bool) -> bool:
        """Raises DivergedError if the last written save has diverged. Reports whether all are written."""
        began = time.monotonic()
        with self.host.turn():
            is_final = bool(self.host.call("verdict", wait=wait)["final"])
        self._waited_for_verdict = time.monotonic() - began
        return is_final

    def _take_wait(self) -> float:
        waited, self._waited_for_verdict = self._waited_for_verdict, 0.0
        return waited

    def skip_save(self, error: BaseException) -> None:
        """Fails the save that the other ranks are making, and does not wait for them."""
        with self.host.turn():
            self._fail_save(error, hurry=True)

    @contextlib.contextmanager
    def _failing_on_all_ranks(self, to: Destination = Destination.STORE) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if to is not Destination.STORE and self.host.usable:
                self.host.call("memory", skip=True)
            if to is not Destination.MEMORY:
                self._fail_save(error, hurry=not isinstance(error, Exception))
            raise

    def _fail_save(self, error: BaseException, *, hurry: bool) -> None:
        if self.host.usable and self.ranks.world_size > 1:
            self.host.receive(self.host.send("fail_save", failure=to_failure(error), hurry=hurry))

    def wait(self) -> Outcome:
        """Waits until every save is in the store, and returns the outcome of the last."""
        with self.host.turn():
            reply = self.host.receive(self.host.send("wait"))
        earlier = reply.result.get("earlier")
        checkpoint = to_checkpoint(reply.result.get("checkpoint"))
        return Outcome(checkpoint, reply.failure, earlier and from_failure(earlier))

    def give_up_after(self, seconds: float | None) -> None:
        """Bounds the waits for a dead store or rank; None lifts that. A signal handler may call it."""
        self.grace = seconds
        self.host.tell("deadline", grace=seconds or 0)

    def reserve(self, size: int, padded_size: int, device: object | None) -> None:
        """Gets so much shared memory ready on another thread, to be pinned if there is a device."""
        with self.host.turn():
            self.host.reserve_memory(size, padded_size, device)

    def pin_if_reserved(self) -> None:
        """Call it between steps. It spares the first save that wait."""
        if self.host.is_ready_to_pin:
            with self.host.turn():
                pass

    def lag(self) -> Lag | None:
        with self.host.turn():
            return to_lag(self.host.call("lag"))

    def load(self, stage: Stage, number: Number | None) -> Checkpoint | None:
        """Loads on all ranks or on none. Without a number it returns None if the store is empty."""
        with self._loading(number) as args:
            record = self._load("load", args, stage)
            self.has_loaded_finite = record["health"] == {"scanned": True}
            if number is None:
                self.begin(record["step"])
            return to_checkpoint(record)
        self.position.begin(0)
        return None

    def roll_back(self, stage: Stage, number: Number, filled: object) -> Checkpoint:
        """Like load, and makes every restart resume from that checkpoint. filled is what stage fills."""

        def note(record: Message) -> None:
            self.last_rollback = Rollback(filled, Checkpoint(**checkpoint_fields(record)))
            self.position.reach(record["step"])

        with self._loading(number) as args:
            self._load("rollback", args, stage, note)
        assert self.last_rollback
        return self.last_rollback.to

    def load_folder(
        self, folder: str | os.PathLike[str], number: Number | None, *, merge: bool
    ) -> Checkpoint | None:
        """Like load, into a missing or empty folder."""
        with self._loading(number) as args:
            args |= {"folder": encode_path(os.path.abspath(folder)), "merge": merge}
            return to_checkpoint(self.host.call("load", **args)["checkpoint"])
        return None

    def _load(
        self, op: str, args: Message, stage: Stage, applied: Callable[[Message], None] = lambda _: None
    ) -> Message:
        alone = self.ranks.world_size == 1
        return load(
            self.host, op, args, stage, allow_pickle=self.allow_pickle, applied=applied, is_alone=alone
        )

    @contextlib.contextmanager
    def _loading(self, number: Number | None) -> Iterator[Message]:
        """Yields the request's arguments. Without a number, an empty store ends the block quietly."""
        check_number(number)
        expected = [NoCheckpointError] if number is None else []
        with self.host.turn(), contextlib.suppress(*expected):
            yield {"selector": str(number or "")}

    def watch(self, after: int, *, interval: float, timeout: float | None) -> Iterator[Checkpoint]:
        seconds = 0 if timeout is None else max(timeout, 1e-6)  # to the host, 0 is for ever
        args = {"after": after, "interval": interval, "timeout": seconds}
        while found := to_checkpoint(self.host.call("watch", **args).get("checkpoint")):
            yield found

    def close(self) -> None:
        """Returns once the host has finished the saves that it was handed."""
        self.position.end(Ending.LEFT)
        self.host.close()
        while self.after_close:
            self.after_close.pop()()


def _started(saved: Message) -> Outcome:
    earlier = saved.get("earlier")
    if earlier:
        message = f"{earlier['message']} (an earlier save; this one has started)"
        earlier = from_failure(earlier | {"message": message})
    return Outcome(to_checkpoint(saved.get("checkpoint")), None, earlier, saved.get("in_memory", False))
