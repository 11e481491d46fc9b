"""Committing and restoring folders that the trainer writes itself."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import SupportsFloat, SupportsIndex

from ._engine import rehearsal
from ._engine.command import Command, flags, list_checkpoints, repeated
from ._engine.launcher import Supervisor, ask_supervisor, check_supervised, detect
from ._engine.opening import attach, check_keep, keep_rules, new_launch, open_writer
from ._engine.roots import is_supervised
from ._engine.scratch import Scratch
from ._engine.session import Session
from ._engine.status import Status
from ._errors import Error, NoCheckpointError, UsageError, log
from ._rehearsal.observer import observe
from ._types import Checkpoint, Keep, Number, Ranks, Restored, check_positive, checkpoint_fields


class Store:
    """The checkpoints under one root: a path, or a file://, hdfs://, s3://, gs:// or azblob:// URL.

    Its first save fences every earlier writer, and it then stays the writer. A restore
    fences nobody.

    With several ranks, save and restore are collective: every rank calls them in
    the same order, and waits up to timeout seconds for the others. A Store is for
    use from one thread.

    Files pass through hidden folders in scratch. Under `ckpt run`, root may be left
    out, and that command's flags take the place of keep, compress, incremental and
    timeout.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        *,
        keep: Keep | None = None,
        compress: bool = False,
        incremental: bool = False,
        ranks: Ranks | None = None,
        timeout: float | None = None,
        scratch: str | os.PathLike[str] = ".",
        binary: str | os.PathLike[str] | None = None,
    ) -> None:
        if root is None and "CKPT_ROOT" not in os.environ:
            raise UsageError("Store needs a root, unless the process runs under ckpt run")
        self.root = rehearsal.place(os.environ["CKPT_ROOT"] if root is None else root, writes=True)
        check_positive(timeout=timeout)
        self._command = Command(binary)
        self._timeout = timeout
        self._keep = keep_rules(keep)
        self._options = {
            "keep": self._keep,
            "compress": compress,
            "incremental": incremental,
            "timeout": timeout,
        }
        self._scratch = Path(scratch).absolute()
        self._committer = ThreadPoolExecutor(1, "ckpt")
        self._pending: Future[Checkpoint | None] | None = None
        self._committed: Checkpoint | None = None
        self._session: Session | None = None
        self._run: Supervisor | None = None
        if is_supervised(self.root):
            self._run = ask_supervisor()
            self.ranks = self._run.ranks
            if self._run.refusal:
                raise self._run.refusal
            check_supervised(self._command, ranks, self.ranks)
        else:
            self.ranks = ranks or detect(self._command)
            check_keep(self._command, self._keep)

    def __enter__(self) -> "Store":  # noqa: PYI034 (typing.Self needs Python 3.11)
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    @contextlib.contextmanager
    def save(
        self,
        *,
        step: SupportsIndex,
        epoch: SupportsIndex = 0,
        metrics: Mapping[str, SupportsFloat] | None = None,
        labels: Mapping[str, str] | None = None,
        background: bool = False,
    ) -> Iterator[Path]:
        """Yields an empty folder, and commits it if the block ends without an exception.

        With background, the block does not wait for the commit: a failure is raised by
        the next save, restore or wait. The files of a failed commit are left in scratch.
        """
        # Drawn first, so that the ranks stay in step if this one raises.
        launch = new_launch(self.root, self.ranks)
        with self._skipping_on_failure():
            status = Status(step, epoch, metrics, labels).frozen()
            self.wait()
            scratch = Scratch(self._scratch)
            try:
                yield scratch.files
            except BaseException:
                scratch.remove()
                raise
        # Even a blocking commit runs on the other thread, out of KeyboardInterrupt's reach.
        self._pending = self._committer.submit(self._commit, scratch, status, launch)
        if not background or rehearsal.is_on():  # which looks at the trainer as it is at this step
            self.wait()

    def wait(self) -> Checkpoint | None:
        """Waits for a background commit. Returns the last checkpoint that this Store committed."""
        if pending := self._pending:
            pending.exception()  # if interrupted here, the commit is still pending
            self._pending = None
            self._committed = pending.result()
        return self._committed

    @contextlib.contextmanager
    def restore(self, *, number: Number | None = None, merge: bool = False) -> Iterator[Restored | None]:
        """Yields the newest checkpoint that verifies, or None if the store holds none.

        Its files last until the block ends. Each rank gets the files it saved or, with
        merge, those of all ranks in one folder. A number that is not there raises
        NoCheckpointError. A restore never fences a job that is saving.
        """
        if self._run and number is None:
            yield self._resumed(self._run, merge)
            return
        scratch = Scratch(self._scratch)
        try:
            try:
                found = self.restore_to(scratch.files, number=number, merge=merge)
            except NoCheckpointError:
                if number is not None:
                    raise
                found = None
            yield found
        finally:
            scratch.remove()

    def restore_to(
        self,
        directory: str | os.PathLike[str],
        *,
        number: Number | None = None,
        merge: bool = False,
        include: str | Sequence[str] = (),
    ) -> Restored:
        """Restores into a new or empty folder, which stays. Raises NoCheckpointError on an empty store.

        include picks files by glob, as in `ckpt restore`.
        """
        directory = Path(directory).absolute()
        options = flags(number=number, merge=merge) + repeated("include", include)
        if self._run and number is None:
            if include:
                raise UsageError("under ckpt run, include needs a number")
            return self._copy_resumed(self._run, directory, merge)
        if self.ranks.world_size > 1 and not self._run:
            options += flags(
                rank=self.ranks.rank,
                world_size=self.ranks.world_size,
                launch=new_launch(self.root, self.ranks),
                timeout=self._timeout and f"{self._timeout:f}s",
                no_fence=True,
            )
        elif self.ranks.world_size > 1 and not merge:
            options += flags(rank=self.ranks.rank)
        self.wait()
        record = self._command.run("restore", options, self.root, str(directory))
        return Restored(**checkpoint_fields(record), directory=directory)

    def list(self) -> Sequence[Checkpoint]:
        """Returns the committed checkpoints, oldest first, damaged and abandoned ones too.

        It is not collective.
        """
        return list_checkpoints(self._command, self.root)

    @contextlib.contextmanager
    def _skipping_on_failure(self) -> Iterator[None]:
        """Takes this rank's turn in a save that it will not make, after any commit under way."""
        try:
            yield
        except BaseException as error:
            if not self._run and self.ranks.world_size > 1:
                self._committer.submit(self._skip, error)
            raise

    def _skip(self, error: BaseException) -> None:
        if self._session:
            self._session.skip_save(error)

    def _commit(self, scratch: Scratch, status: Status, launch: str) -> Checkpoint | None:
        try:
            self._session = self._session or self._open(launch)
            # The host holds the lock too, so no sweep takes the files if this process dies.
            outcome = self._session.save_folder(scratch.files, status, background=False, lock=scratch.lock)
        except Error as error:
            scratch.keep()
            # Logged as well as raised, for a program that exits without waiting.
            log.error("commit failed, and its files are left in %s: %s", scratch.files, error)
            raise
        scratch.remove()
        return outcome.checkpoint

    def _open(self, launch: str) -> Session:
        if self._run:
            return attach(self.root, self.ranks)
        options = self._options | {"launch": launch, "allow_foreign": True}  # the work is done by now
        session = open_writer(self._command, self.root, self.ranks, options, owner="Store")
        observe(session)
        return session

    def _resumed(self, run: Supervisor, merge: bool) -> Restored | None:
        """Returns what `ckpt run` restored, which all ranks have agreed on."""
        record = run.resumed
        if record is None:
            return None
        if merge != run.merge and max(record["world_size"], self.ranks.world_size) > 1:
            raise UsageError(f"merge={merge} needs ckpt run {'with' if merge else 'without'} --merge")
        return Restored(**checkpoint_fields(record), directory=Path(os.environ["CKPT_RESUME"]))

    def _copy_resumed(self, run: Supervisor, directory: Path, merge: bool) -> Restored:
        found = self._resumed(run, merge)
        if found is None:
            raise NoCheckpointError(f"{self.root} held no checkpoint when ckpt run started this process")
        scratch = Scratch(directory.parent)
        try:
            shutil.copytree(found.directory, scratch.files, symlinks=True, dirs_exist_ok=True)
            scratch.files.rename(directory)
        except OSError as error:
            raise Error(f"restore into {directory}: {error}") from error
        finally:
            scratch.remove()
        return Restored(**vars(found) | {"directory": directory})
