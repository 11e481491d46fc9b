"""Reading a root while its trainer runs."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from . import _load
from ._agent import Agent, Message, Progress
from ._command import Command, NoCheckpointError, flags
from ._ranks import Ranks
from ._restore import Restore
from ._saver import State, absolute_root, check_number
from ._types import Checkpoint, Restored, checkpoint_fields, list_checkpoints


class Reader:
    """Reads the checkpoints under a root. It writes nothing there, fences nobody, and acts
    alone under any launcher. It holds nothing between calls, so it needs no closing.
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
        """Returns the committed checkpoints, oldest first."""
        return list_checkpoints(self._command, self.root)

    def load(self, state: State, *, number: int | None = None, generators: bool = False) -> Checkpoint:
        """Like Saver.load, but raises NoCheckpointError on an empty store."""
        return self._restore(Restore(state, Ranks(), self._allow_pickle, generators), number)

    def restore_to(
        self, directory: str | os.PathLike[str], *, number: int | None = None, merge: bool = False
    ) -> Restored:
        """Writes a checkpoint's files to a new or empty folder, as `ckpt restore` does."""
        check_number(number)
        directory = Path(directory).absolute()
        record = self._command.run("restore", flags(number=number, merge=merge), self.root, str(directory))
        return Restored(**checkpoint_fields(record), directory=directory)

    def _restore(self, restore: Restore, number: int | None) -> Checkpoint:
        check_number(number)
        with self._open() as agent:
            return self._found(restore.run(agent, number))

    @contextlib.contextmanager
    def _open(self) -> Iterator[Agent]:
        agent = Agent(self._command._binary, self._progress)
        try:
            agent.call("open", open={"root": self.root})
            with agent.turn():
                yield agent
        finally:
            agent.process.kill()  # it has nothing to finish
            agent.close()

    def _found(self, record: Message | None) -> Checkpoint:
        if record is None:
            raise NoCheckpointError(f"no checkpoint in {self.root}")
        return Checkpoint(**checkpoint_fields(record))

    # The plug-ins build on the methods below, which are like the Saver's.

    def _load_with(self, stage: Callable[[_load.Candidate], _load.Staged], number: int | None) -> Checkpoint:
        check_number(number)
        with self._open() as agent:
            return self._found(_load.load(agent, number, stage))
