"""The writer of a root."""

import collections
import itertools
import math
import numbers
import operator
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, SupportsFloat, SupportsIndex

from . import _load
from ._agent import Agent, Message, Progress, check
from ._command import Command, Error, UsageError, log
from ._encode import Encoded, encode
from ._errors import from_failure, to_failure
from ._estimate import estimate
from ._events import Event, EventPipe
from ._lag import Lag, to_lag
from ._presence import Presence
from ._pretrained import pretrained_files
from ._ranks import Ranks, detect
from ._restore import Restore
from ._status import Status
from ._steps import Rollback, Schedule, Steps
from ._store import _absolute, _identity
from ._types import Checkpoint, Keep, Number, check_number, checkpoint_fields

State = dict[Any, Any]

# Each opening of a root needs a launch ID of its own.
_openings: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


class Saver:
    """The one writer of a root: a path, or a file://, hdfs://, s3://, gs:// or azblob:// URL.

    Making a Saver fences every earlier writer of the root. With several ranks, making one,
    save, load, rollback and steps are collective: all ranks call them in the same order, and each
    waits up to timeout seconds for the others.

    A state is a dict, nested at will, of tensors, DTensors, NumPy arrays, objects with
    state_dict and load_state_dict, and plain values.

    pretrained lists a Transformers model and its tokenizer, whose configuration is then
    saved with each state, for an export. events is called on another thread. Rank 0 serves
    Prometheus metrics on metrics_listen, a port on loopback or "HOST:PORT".
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        keep: Keep | None = None,
        compress: bool = False,
        incremental: bool = False,
        max_chain: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | None = None,
        ranks: Ranks | None = None,
        timeout: float | None = None,
        allow_pickle: bool = False,
        pretrained: Sequence[object] = (),
        progress: Progress | None = None,
        events: Callable[[Event], object] | None = None,
        metrics_listen: int | str | None = None,
        binary: str | os.PathLike[str] | None = None,
    ) -> None:
        self.root = absolute_root(root)
        identity = _identity(self.root)
        if "CKPT_RUN" in os.environ and _identity(os.environ.get("CKPT_ROOT", "")) == identity:
            raise UsageError(
                f"ckpt run is the writer of {self.root}: start a trainer that has a Saver without it"
            )
        _check_positive(max_chain=max_chain, cache_size=cache_size, timeout=timeout)
        if not (events is None or callable(events)):
            raise UsageError(f"events must be a function, not {events!r}")
        command = Command(binary)
        self.ranks = ranks or _find_ranks(command)
        self._allow_pickle = allow_pickle
        self._last_rollback: Rollback | None = None
        files = pretrained_files(pretrained)  # on every rank, since state_dict may be collective
        writer: Message = {
            "keep": _keep_message(keep or Keep()),
            "rank": self.ranks.rank,
            "world_size": self.ranks.world_size,
            "launch": self.ranks.launch and f"{self.ranks.launch}.saver{next(_openings[identity])}",
            "timeout": timeout,
            "compress": compress,
            "incremental": incremental,
            "max_chain": max_chain,
            "cache_dir": cache_dir and _absolute_cache(cache_dir),
            "cache_size": cache_size,
        }
        if self.ranks.rank == 0:
            writer |= {
                "pretrained": files,
                "metrics_listen": "" if metrics_listen is None else str(metrics_listen),
            }
        presence, pipe = Presence(identity), EventPipe(events) if events else None
        writer |= {"presence": presence.path, "event_pipe": pipe and pipe.descriptor}
        self._agent = Agent(command._binary, progress, presence, pipe)
        self._closed = False
        try:
            opened = self._agent.call("open", open={"root": self.root, "writer": writer})
        except BaseException:
            self._agent.process.kill()  # it may be waiting for other ranks, and has no save to lose
            self._release()
            raise
        self.metrics_address: str | None = opened.get("metrics_address")

    def __enter__(self) -> "Saver":  # noqa: PYI034 (typing.Self needs Python 3.11)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except Error as failure:
            if error is None or isinstance(error, SystemExit):
                raise
            log.error("%s", failure)  # it must not hide the error that ended the block

    def save(
        self,
        state: State,
        *,
        step: SupportsIndex,
        epoch: SupportsIndex = 0,
        metrics: Mapping[str, SupportsFloat] | None = None,
        labels: Mapping[str, str] | None = None,
        background: bool = False,
    ) -> Checkpoint | None:
        """Saves the state and this rank's random generators, and then prunes.

        It returns the checkpoint once that is durable: in the store, or in cache_dir. With
        background it returns None once the state is copied. A failure in the background is
        raised by wait or close, or by the next such save after that one has started.
        """
        return self._save_encoded(
            lambda: self._encode(state), Status(step, epoch, metrics, labels), background
        )

    def load(
        self, state: State, *, number: Number | None = None, generators: bool = False
    ) -> Checkpoint | None:
        """Fills the state from the newest checkpoint that verifies, or returns None on a first run.

        Tensors and arrays are filled in place, and plain values are replaced. Only the keys
        that the state has are read. After a failure the state is as it was. A number never
        falls back, and raises NoCheckpointError if it is not there.
        """
        return self._restore(Restore(state, self.ranks, self._allow_pickle, generators), number)

    def rollback(self, state: State, number: Number, *, generators: bool = False) -> Checkpoint:
        """Loads that checkpoint and makes every restart resume from it. This Saver stays the writer.

        The checkpoints after it are abandoned. In a loop over steps, the current step does not
        count, and the next is the checkpoint's. Changes to the state after this call stay, such
        as a lower learning rate, so train no more in that step.
        """
        if number is None:
            raise UsageError("a rollback needs a number or a selector")
        found = self._restore(
            Restore(state, self.ranks, self._allow_pickle, generators, roll_back=True), number
        )
        assert found
        self._last_rollback = Rollback(state, found)
        return found

    def steps(
        self,
        state: State,
        total: int,
        *,
        every: int | None = None,
        every_seconds: float | None = None,
        background: bool = True,
        generators: bool = True,
        grace: float = 25,
        max_failed_saves: int = 3,
    ) -> Steps:
        """Loads the state now, and returns the steps that remain up to total.

        Iterating over them saves every so many steps or seconds, at the end, and on SIGTERM,
        which then raises Stopped. That last save may take grace seconds. Up to
        max_failed_saves periodic saves in a row may fail, each with a warning.
        """
        _check_positive(every=every, every_seconds=every_seconds, grace=grace)
        if operator.index(total) < 0 or operator.index(max_failed_saves) < 0:
            raise UsageError("total and max_failed_saves must not be negative")
        schedule = Schedule(total, every, every_seconds, background, grace, max_failed_saves)
        return Steps(self, state, schedule, generators)

    def wait(self) -> Checkpoint | None:
        """Waits until every save is in the store, and raises the failures not yet seen.

        Returns the checkpoint of the last save, if that succeeded.
        """
        reply = self._wait()
        failures = [reply[key] for key in ("failure", "earlier") if key in reply]
        if failures:
            raise from_failure(
                failures[0] | {"message": "\n".join(failure["message"] for failure in failures)}
            )
        return to_checkpoint(reply.get("checkpoint"))

    def lag(self) -> Lag | None:
        """Says how far the store is behind this rank's cache_dir, or returns None if it is not."""
        with self._agent.turn():
            return to_lag(self._agent.call("lag").get("lag"))

    def close(self) -> None:
        """Like wait, and then frees the agent and the shared memory. It may be called again."""
        if self._closed or self._agent.is_inherited:
            return
        try:
            self.wait()
        except Error:
            self._release()
            raise
        self._release()

    def _release(self) -> None:
        self._closed = True
        self._agent.close()

    def _encode(self, state: State) -> Encoded:
        return encode(state, self.ranks, allow_pickle=self._allow_pickle)

    def _wait(self) -> Message:
        with self._agent.turn():
            return self._agent.receive(self._agent.send("wait"))

    def _give_up_after(self, seconds: float | None) -> None:
        """Sets a deadline for all work, or with None lifts it."""
        with self._agent.turn():
            self._agent.call("deadline", grace=0 if seconds is None else max(seconds, 1e-3))

    def _restore(self, restore: Restore, number: Number | None) -> Checkpoint | None:
        check_number(number)
        with self._agent.turn():
            record = restore.run(self._agent, number)
        if record is None:  # else the load has made the memory ready
            self._reserve(restore.state)
        return to_checkpoint(record)

    def _reserve(self, state: State) -> None:
        try:
            size, device = estimate(state)
        except (RuntimeError, ValueError):  # a save will say what is wrong with the state
            return
        with self._agent.turn():
            self._agent.reserve_memory(size, device)

    def _start_save(self, make: Callable[[], Encoded], status: Status, background: bool) -> Message:
        """Returns the agent's reply. If this rank cannot encode its state, the others are told."""
        agent, began = self._agent, time.monotonic()
        with agent.turn():
            try:
                fields: Message = {"status": status.message(), "background": background}
                encoded = make()
                fields |= {"blocks": encoded.blocks.message(), "shared": encoded.shared}
                memory = agent.borrow_memory(encoded.blocks.size)
                if background:
                    encoded.blocks.copy_out(memory)
            except Exception as error:
                self._fail_save(error)
                raise
            fields["elapsed"] = time.monotonic() - began
            if background:
                return agent.call("save", encoded.values, **fields)

            # The agent writes behind the copy.
            request = agent.send("save", encoded.values, filling=True, **fields)
            try:
                encoded.blocks.copy_out(memory, lambda size: agent.send("filled", size=size))
                agent.send("filled", size=memory.size)
            except BaseException as error:
                if agent.usable:
                    agent.send("filled", failure=to_failure(error))
                raise
            return check(agent.receive(request))

    def _fail_save(self, error: Exception) -> None:
        if self._agent.usable and self.ranks.world_size > 1:
            self._agent.receive(self._agent.send("save", failure=to_failure(error)))

    # The plug-ins build on the methods below.

    def _save_encoded(
        self, make: Callable[[], Encoded], status: Status, background: bool
    ) -> Checkpoint | None:
        """Like save, for explicit blocks and any JSON."""
        return _finish_save(self._start_save(make, status, background))

    def _save_folder(
        self, folder: str | os.PathLike[str], status: Status, background: bool
    ) -> Checkpoint | None:
        """Like save, for a folder, as `ckpt commit` stores it. It must not change until it is written."""
        with self._agent.turn():
            try:
                fields = {"status": status.message(), "folder": os.path.abspath(folder)}
            except Exception as error:
                self._fail_save(error)
                raise
            return _finish_save(self._agent.call("save", b"", background=background, **fields))

    def _load_with(
        self, stage: Callable[[_load.Candidate], _load.Staged], number: Number | None
    ) -> Checkpoint | None:
        """Like load, for a caller that picks its own blocks."""
        check_number(number)
        with self._agent.turn():
            return to_checkpoint(_load.load(self._agent, number, stage))

    def _load_folder(
        self, folder: str | os.PathLike[str], number: Number | None, merge: bool
    ) -> Checkpoint | None:
        """Like load, into a missing or empty folder."""
        check_number(number)
        with self._agent.turn():
            return to_checkpoint(_load.load_folder(self._agent, number, os.path.abspath(folder), merge=merge))


def _finish_save(reply: Message) -> Checkpoint | None:
    if "earlier" in reply:
        earlier = reply["earlier"]
        raise from_failure(
            earlier | {"message": f"{earlier['message']} (an earlier save; this one has started)"}
        )
    return to_checkpoint(reply.get("checkpoint"))


def to_checkpoint(record: Message | None) -> Checkpoint | None:
    return None if record is None else Checkpoint(**checkpoint_fields(record))


def absolute_root(root: str | os.PathLike[str]) -> str:
    if not os.fspath(root):
        raise UsageError("the root is empty")
    _check_no_tilde(root)
    return _absolute(os.fspath(root))


def _absolute_cache(folder: str | os.PathLike[str]) -> str:
    if "://" in os.fspath(folder):
        raise UsageError("cache_dir is a folder on local disk, not a URL")
    _check_no_tilde(folder)
    return os.path.abspath(folder)


def _check_no_tilde(path: str | os.PathLike[str]) -> None:
    if os.fspath(path).partition("/")[0] == "~":
        raise UsageError(f"only a shell expands the ~ in {os.fspath(path)!r}; use os.path.expanduser")


def _check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
            raise UsageError(f"{name} must be a positive number, not {value!r}")


def _find_ranks(command: Command) -> Ranks:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return Ranks.from_torch()
    return detect(command)


def _keep_message(keep: Keep) -> Message:
    if not isinstance(keep, Keep):
        raise UsageError(f"keep must be a Keep, such as ckpt.Keep(last=3), not {keep!r}")
    if not isinstance(keep.within, timedelta | None):
        raise UsageError(f"keep.within must be a datetime.timedelta, not {keep.within!r}")
    within = None if keep.within is None else keep.within.total_seconds()
    rules = {
        "last": keep.last,
        "best": keep.best,
        "every": keep.every,
        "within": within,
        "unscored": keep.unscored,
    }
    _check_positive(**{f"keep.{name}": value for name, value in rules.items()})
    return rules | {"best_by": keep.best_by}
