"""The writer of a root."""

import inspect
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import SupportsFloat, SupportsIndex

from ._engine import memory_saves, rehearsal
from ._engine.command import Command
from ._engine.connection import encode_path
from ._engine.launcher import find_ranks
from ._engine.memory_saves import Destination
from ._engine.opening import keep_rules, new_launch, open_writer
from ._engine.position import Ending
from ._engine.roots import absolute_cache
from ._engine.session import Session
from ._engine.status import Status
from ._errors import Error, UsageError, log
from ._rehearsal.observer import observe
from ._schedule import DEFAULT_MAX_FAILED_SAVES, ScheduleOptions
from ._state.bending.options import Bend
from ._state.encode import encode_for
from ._state.history import History
from ._state.pretrained import pretrained_files
from ._state.restore import Restore, load_state
from ._steps import Steps
from ._types import (
    Checkpoint,
    Event,
    Keep,
    Lag,
    Loaded,
    MemorySaves,
    Message,
    Number,
    Progress,
    Ranks,
    Rename,
    State,
    check_positive,
)

_PATIENCE_AFTER_FAILURE = 60  # seconds, as the host has after its trainer has died


class Saver:
    """The one writer of a root: a path, or a file://, hdfs://, s3://, gs:// or azblob:// URL.

    Making a Saver fences every earlier writer of the root. With several ranks, making one,
    save, load, rollback and steps are collective: all ranks call them in the same order, and each
    waits up to timeout seconds for the others.

    A state is a dict, nested at will, of tensors, DTensors, NumPy arrays, JAX pytrees, objects
    with state_dict and load_state_dict, and plain values.

    memory_dir is a folder in a tmpfs, such as /dev/shm/ckpt, for saves to memory. memory_copies other
    hosts get a copy of each. Only with copies does anything listen.

    A new root that holds another program's checkpoints is refused, unless allow_foreign is set.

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
        memory_dir: str | os.PathLike[str] | None = None,
        memory_copies: int = 0,
        ranks: Ranks | None = None,
        timeout: float | None = None,
        allow_pickle: bool = False,
        allow_foreign: bool = False,
        pretrained: Sequence[object] = (),
        progress: Progress | None = None,
        events: Callable[[Event], object] | None = None,
        metrics_listen: int | str | None = None,
        binary: str | os.PathLike[str] | None = None,
    ) -> None:
        self.root = rehearsal.place(root, writes=True)
        check_positive(max_chain=max_chain, cache_size=cache_size, timeout=timeout)
        if not (events is None or callable(events)):
            raise UsageError(f"events must be a function, not {events!r}")
        if not hasattr(memory_copies, "__index__") or operator.index(memory_copies) < 0:
            raise UsageError(f"memory_copies must be a whole number from 0, not {memory_copies!r}")
        if memory_copies and not memory_dir:
            raise UsageError("memory_copies needs a memory_dir, such as /dev/shm/ckpt")
        self._has_memory_dir = bool(memory_dir)
        self._keep = keep
        if rehearsal.is_on():  # a real job may be using these, and every step is saved
            memory_dir = None
            cache_dir, cache_size, metrics_listen, keep = None, None, None, keep or Keep(last=2)
        command = Command(binary)
        self.ranks = ranks or find_ranks(command, self.root)
        files = pretrained_files(pretrained)  # on every rank, since state_dict may be collective
        options: Message = {
            "keep": keep_rules(keep),
            "launch": new_launch(self.root, self.ranks),
            "timeout": timeout,
            "compress": compress,
            "incremental": incremental,
            "max_chain": max_chain,
            "cache_dir": cache_dir and encode_path(absolute_cache(cache_dir)),
            "cache_size": cache_size,
        }
        if memory_dir:
            options |= {
                "memory_dir": encode_path(absolute_cache(memory_dir, "memory_dir")),
                "memory_copies": operator.index(memory_copies),
                "memory_address": memory_saves.own_address() if memory_copies else "",
            }
        if allow_foreign:
            options["allow_foreign"] = True
        if self.ranks.rank == 0:
            options |= {
                "pretrained": files,
                "metrics_listen": "" if metrics_listen is None else str(metrics_listen),
            }
        self._session = open_writer(
            command,
            self.root,
            self.ranks,
            options,
            allow_pickle=allow_pickle,
            progress=progress,
            events=events,
        )
        observe(self._session)
        self._session.timeout, self._session.has_memory = timeout, bool(memory_dir)
        self._history = History()
        self._closed = False
        self.metrics_address = self._session.metrics_address

    def __enter__(self) -> "Saver":  # noqa: PYI034 (typing.Self needs Python 3.11)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._session.position.end(Ending.FAILED)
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
        return self._session.save(
            lambda: encode_for(self._session, state, self._history),
            Status(step, epoch, metrics, labels),
            background=background,
        ).result()

    def save_to_memory(
        self,
        state: State,
        *,
        step: SupportsIndex,
        epoch: SupportsIndex = 0,
        labels: Mapping[str, str] | None = None,
        background: bool = False,
    ) -> bool:
        """Saves to memory_dir, which outlasts this process but not its host. It makes no call to the store.

        It returns True once the state is there, and the copies follow. With background it returns once
        the state is copied, and it returns False, and saves nothing, where it would have to wait.
        """
        session = self._session
        if not self._has_memory_dir:
            raise UsageError("save_to_memory needs a Saver with a memory_dir, such as /dev/shm/ckpt")
        if not session.has_memory:  # in a rehearsal
            self.save(state, step=step, epoch=epoch, labels=labels)
            return True
        status, peers = memory_saves.ask(session.host, wait=not background), session.peers()
        if peers.total([status.is_busy])[0] if peers else status.may_skip_alone:
            memory_saves.ask(session.host, skip=True)
            return False
        return session.save(
            lambda: encode_for(session, state, self._history),
            Status(step, epoch, None, labels),
            background=background,
            to=Destination.MEMORY,
        ).is_in_memory

    def memory_saves(self) -> MemorySaves:
        """Counts this rank's saves to memory."""
        return memory_saves.ask(self._session.host).counts

    def load(
        self,
        state: State,
        *,
        number: Number | None = None,
        generators: bool = False,
        strict: bool = True,
        cast: bool = False,
        resize: bool = False,
        rename: Rename | None = None,
        in_place: bool = False,
    ) -> Loaded | None:
        """Fills the state from the newest checkpoint that verifies, or returns None on a first run.

        Tensors and arrays are filled in place, and plain values and JAX arrays are replaced. Only
        the keys that the state has are read. After a failure the state is as it was. A number never
        falls back, and raises NoCheckpointError if it is not there.

        The other options are for a model that has changed, and optimizer state follows it. Without
        strict it fills what matches, and the result lists the rest as missing or unexpected. cast
        converts float types, and resize fills the block that both shapes share. rename maps
        stored paths, or their starts, to the state's. Tensors on the meta device get memory.

        in_place needs no second copy of the state. Names, shapes and types are still checked first,
        but a load that then fails leaves the state partly overwritten.
        """
        bend = Bend(strict, cast, resize, rename)
        restore = Restore(state, self.ranks, generators, self._history, bend=bend, in_place=in_place)
        found = load_state(self._session, restore, number)
        return restore.result(found) if found else None

    def rollback(self, state: State, number: Number, *, generators: bool = False) -> Checkpoint:
        """Loads that checkpoint and makes every restart resume from it. This Saver stays the writer.

        The checkpoints after it are abandoned. In a loop over steps, the current step does not
        count, and the next is the checkpoint's. Changes to the state after this call stay, such
        as a lower learning rate, so train no more in that step.

        It first waits for the background saves and their uploads. If state is not the dict that steps
        holds, the loop loads its own at the end of that step.
        """
        if number is None:
            raise UsageError("a rollback needs a number or a selector")
        restore = Restore(state, self.ranks, generators, self._history, goes_back=True)
        return restore.roll_back(self._session, number)

    def steps(
        self,
        state: State,
        total: int,
        *,
        every: int | None = None,
        every_seconds: float | None = None,
        memory_every: int | None = None,
        background: bool = True,
        overlap: bool = False,
        in_place: bool = False,
        generators: bool = True,
        grace: float | None = None,
        max_failed_saves: int = DEFAULT_MAX_FAILED_SAVES,
        on_diverged: Callable[[int], object] | None = None,
    ) -> Steps:
        """Loads the state now, and returns the steps that remain up to total.

        Iterating over them saves every so many steps or seconds, at the end, and on SIGTERM or
        SIGUSR1, which then raise Stopped. After such a signal it waits only grace seconds for a
        dead store or rank; the default follows the launcher. Up to max_failed_saves periodic
        saves in a row may fail, each with a warning.

        It also saves to a memory_dir, at each step or every memory_every, and a restart goes on from there.
        In the background, such a save is skipped where it would have to wait.

        With overlap, weights and optimizer state are copied during the next forward and backward
        passes, and the optimizer's step waits for that. in_place is as for load.

        Once a save has found weights or optimizer state that are not finite, it raises DivergedError.
        With on_diverged it instead rolls back to the last healthy checkpoint, calls that with 1, 2
        or 3, saves what that has changed and goes on. After three attempts from one step it gives up.
        """
        if not (on_diverged is None or _takes_one_argument(on_diverged)):
            raise UsageError(f"on_diverged must be a function that takes the attempt, not {on_diverged!r}")
        if not hasattr(total, "__index__") or operator.index(total) < 0:
            raise UsageError(f"total must be a whole number from 0, not {total!r}")
        if memory_every is not None and not self._has_memory_dir:
            raise UsageError("memory_every needs a Saver with a memory_dir, such as /dev/shm/ckpt")
        options = ScheduleOptions(
            every=every,
            every_seconds=every_seconds,
            memory_every=memory_every,
            background=background,
            overlap=overlap,
            grace=grace,
            max_failed_saves=max_failed_saves,
        )
        return Steps(
            self._session,
            self._history,
            state,
            total,
            options,
            generators,
            on_diverged,
            in_place=in_place,
            best_by=self._keep.best_by if self._keep else None,
        )

    def wait(self) -> Checkpoint | None:
        """Waits until every save is in the store, and raises the failures not yet seen.

        Returns the checkpoint of the last save, if that succeeded. It also gives the last save to memory
        some seconds to be copied.
        """
        if self._session.has_memory:
            memory_saves.ask(self._session.host, wait=True)
        return self._session.wait().result()

    def lag(self) -> Lag | None:
        """Says how far the store is behind this rank's cache_dir, or returns None if it is not."""
        return self._session.lag()

    def close(self) -> None:
        """Like wait, and then frees the shared memory. It may be called again.

        It frees the saves to memory too, unless an exception is under way and the store lacks their step.

        A program that exits without closing still waits for its saves, and prints their failures.
        """
        if self._closed or self._session.host.is_inherited:
            return
        if self.ranks.world_size > 1 and isinstance(sys.exc_info()[1], Exception) and not self._session.grace:
            # The failure may be the loss of another node, and the job cannot restart while this rank waits.
            self._session.give_up_after(_PATIENCE_AFTER_FAILURE)
        try:
            self._session.wait().result()
            # In an atexit handler, only last_value tells of the exception that has ended the program.
            if self._session.has_memory and sys.exc_info()[1] is None and not hasattr(sys, "last_value"):
                memory_saves.ask(self._session.host, free=True)
        except Error:
            self._release()
            raise
        self._release()

    def _release(self) -> None:
        self._closed = True
        self._history.close()
        self._session.close()


def _takes_one_argument(function: Callable[[int], object]) -> bool:
    try:
        inspect.signature(function).bind(1)
    except TypeError:
        return False
    except ValueError:  # a built-in may have no signature
        pass
    return True


def session_of(saver: Saver) -> Session:
    """Lets a plug-in work with a Saver that the user has made."""
    return saver._session
