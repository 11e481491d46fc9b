"""Reading a root while its trainer runs."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import SupportsFloat

from . import _load
from ._agent import Agent, Message, Progress
from ._command import Command, NoCheckpointError, annotation_flags, flags, repeated
from ._ranks import Ranks
from ._restore import Restore
from ._saver import State, _check_positive, absolute_root
from ._types import Checkpoint, Exported, Number, Restored, check_number, checkpoint_fields, list_checkpoints


class Reader:
    """Reads the checkpoints under a root. It writes only annotations there, fences nobody,
    and acts alone under any launcher. It holds nothing between calls, so it needs no closing.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        progress: Progress | None = None,
        binary: str | os.PathLike[str] | None = None,
    ) -> None:
        self.root = absolute_root(root)
        self._command = Command(binary)
        self._allow_pickle = allow_pickle
        self._progress = progress

    def list(self) -> Sequence[Checkpoint]:
        """Returns the committed checkpoints, oldest first, damaged and abandoned ones too."""
        return list_checkpoints(self._command, self.root)

    def load(self, state: State, *, number: Number | None = None, generators: bool = False) -> Checkpoint:
        """Like Saver.load, but raises NoCheckpointError on an empty store."""
        return self._restore(Restore(state, Ranks(), self._allow_pickle, generators), number)

    def restore_to(
        self,
        directory: str | os.PathLike[str],
        *,
        number: Number | None = None,
        merge: bool = False,
        include: str | Sequence[str] = (),
    ) -> Restored:
        """Writes a checkpoint's files, or those that fit the globs in include, to a new or empty folder."""
        check_number(number)
        directory = Path(directory).absolute()
        options = flags(number=number, merge=merge) + repeated("include", include)
        record = self._command.run("restore", options, self.root, str(directory))
        return Restored(**checkpoint_fields(record), directory=directory)

    def watch(
        self, *, after: Number = 0, timeout: float | None = None, interval: float = 1
    ) -> Iterator[Checkpoint]:
        """Yields each checkpoint above after once: those that are there, and then new ones.

        It looks every interval seconds, and ends once it has waited timeout seconds for a new one.
        Metrics and labels are as they were saved; list also has the annotations.
        """
        _check_positive(interval=interval, timeout=timeout or None)
        seconds = 0 if timeout is None else max(timeout, 1e-6)  # to the agent, 0 is for ever
        return self._watch({"number": self._number_after(after), "timeout": seconds, "interval": interval})

    def annotate(
        self,
        number: Number,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Checkpoint:
        """Adds to a checkpoint's metrics and labels. Raises NoCheckpointError if a prune has taken it."""
        check_number(number)
        return self._found(
            self._command.run("annotate", annotation_flags(metrics, labels), self.root, str(number))
        )

    def export(
        self,
        out: str | os.PathLike[str],
        *,
        number: Number | None = None,
        pretrained: bool = False,
        model: str | None = None,
        shard_size: int | str | None = None,
        part: str | Sequence[str] = (),
        match: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        force: bool = False,
    ) -> Exported:
        """Writes one safetensors file or, with pretrained, a folder for from_pretrained.

        out is a path or URL, and the options are the flags of `ckpt export`.
        """
        check_number(number)
        options = flags(number=number, pretrained=pretrained, model=model, shard_size=shard_size, force=force)
        options += repeated("part", part) + repeated("match", match) + repeated("exclude", exclude)
        record = self._command.run("export", options, self.root, os.fspath(out))
        names = tuple(tensor["name"] for tensor in record["tensors"])
        return Exported(record["number"], record["step"], record["path"], record["bytes"], names)

    def _select(self, selector: str) -> int:
        return self._found(self._command.run("show", [], self.root, selector)).number

    def _number_after(self, after: Number) -> int:
        check_number(after or None)
        try:
            return self._select(after) if isinstance(after, str) else after
        except NoCheckpointError:
            if after == "latest":
                return 0
            raise

    def _watch(self, request: Message) -> Iterator[Checkpoint]:
        with self._open() as agent:
            while record := agent.call("watch", **request).get("checkpoint"):
                yield self._found(record)

    def _restore(self, restore: Restore, number: Number | None) -> Checkpoint:
        check_number(number)
        with self._open() as agent, agent.turn():
            return self._found(restore.run(agent, number))

    @contextlib.contextmanager
    def _open(self) -> Iterator[Agent]:
        agent = Agent(self._command._binary, self._progress)
        try:
            agent.call("open", open={"root": self.root})
            yield agent
        finally:
            agent.process.kill()  # it has nothing to finish
            agent.close()

    def _found(self, record: Message | None) -> Checkpoint:
        if record is None:
            raise NoCheckpointError(f"no checkpoint in {self.root}")
        return Checkpoint(**checkpoint_fields(record))

    # The plug-ins build on the methods below, which are like the Saver's.

    def _load_with(
        self, stage: Callable[[_load.Candidate], _load.Staged], number: Number | None
    ) -> Checkpoint:
        check_number(number)
        with self._open() as agent, agent.turn():
            return self._found(_load.load(agent, number, stage))
