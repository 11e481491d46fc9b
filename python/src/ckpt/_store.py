"""Saving, restoring and listing."""

import collections
import contextlib
import itertools
import json
import operator
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, SupportsFloat, SupportsIndex

from ._engine.command import Command, annotation_flags, flags, keep_flags, list_checkpoints, repeated
from ._engine.launcher import detect, supervised
from ._engine.scratch import Scratch
from ._errors import Error, NoCheckpointError, UsageError, log
from ._types import Checkpoint, Keep, Number, Ranks, Restored, checkpoint_fields

# Every collective call needs a launch ID of its own. The count is shared by all
# of a process's Stores on one root, or a second Store would reuse the first's IDs.
_calls: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


class Store:
    """The checkpoints under one root: a path, or a file://, hdfs://, s3://, gs:// or azblob:// URL.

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
        run_root = os.environ.get("CKPT_ROOT", "")
        self.root = _absolute(run_root if root is None else os.fspath(root))
        self._command = Command(binary)
        self._timeout = None if timeout is None else f"{timeout:f}s"
        self._commit_flags = keep_flags(keep or Keep()) + flags(compress=compress, incremental=incremental)
        self._scratch = Path(scratch).absolute()
        self._committer = ThreadPoolExecutor(1, "ckpt")
        self._pending: Future[Checkpoint] | None = None
        self._committed: Checkpoint | None = None

        # What `ckpt run` says of itself, if it supervises this root.
        self._run: dict[str, Any] = {}
        if "CKPT_RUN" in os.environ and _identity(run_root) == _identity(self.root):
            self._run = json.loads(Path(os.environ["CKPT_RUN"], "run.json").read_bytes())
            self.ranks = supervised(self._command, ranks, self._run["rank"], self._run["world_size"])
        else:
            self.ranks = ranks or detect(self._command)
            _check_keep(self._command, keep or Keep())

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
        # Counted first, so that the ranks stay in step if this one raises.
        collective = self._collective_flags()
        status = flags(step=operator.index(step), epoch=operator.index(epoch))
        status += annotation_flags(metrics, labels)
        self.wait()
        scratch = Scratch(self._scratch)
        try:
            yield scratch.files
        except BaseException:
            scratch.remove()
            raise
        # Even a blocking commit runs on the other thread, out of KeyboardInterrupt's reach.
        self._pending = self._committer.submit(self._commit, scratch, status, collective)
        if not background:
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
            yield self._resumed(merge)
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
        if not merge and self.ranks.world_size > 1:
            options += flags(rank=self.ranks.rank)
        if not self._run:
            options += self._collective_flags(with_rank=merge)
            options += flags(no_fence=self.ranks.world_size > 1)
        elif number is None and include:
            raise UsageError("under ckpt run, include needs a number")
        elif number is None:
            return self._copy_resumed(directory, merge)
        self.wait()
        record = self._command.run("restore", options, self.root, str(directory))
        return Restored(**checkpoint_fields(record), directory=directory)

    def list(self) -> Sequence[Checkpoint]:
        """Returns the committed checkpoints, oldest first, damaged and abandoned ones too.

        It is not collective.
        """
        return list_checkpoints(self._command, self.root)

    def _collective_flags(self, *, with_rank: bool = True) -> Sequence[str]:
        if self.ranks.world_size == 1:
            return []
        return flags(
            rank=self.ranks.rank if with_rank else None,
            world_size=self.ranks.world_size,
            launch=f"{self.ranks.launch}.{next(_calls[_identity(self.root)])}",
            timeout=self._timeout,
        )

    def _commit(self, scratch: Scratch, status: Sequence[str], collective: Sequence[str]) -> Checkpoint:
        # The command inherits the lock, so no sweep takes its files if this process dies.
        files, lock = str(scratch.files), [scratch.lock]
        try:
            if self._run:
                record = self._command.run("done", status, files, inherit=lock)
            else:
                options = [*status, *collective, *self._commit_flags]
                record = self._command.run("commit", options, self.root, files, inherit=lock)
        except Error as error:
            scratch.keep()
            # Logged as well as raised, for a program that exits without waiting.
            log.error("commit failed, and its files are left in %s: %s", files, error)
            raise
        scratch.remove()
        return Checkpoint(**checkpoint_fields(record))

    def _resumed(self, merge: bool) -> Restored | None:
        """Returns what `ckpt run` restored, which all ranks have agreed on."""
        record = self._run.get("resumed")
        if record is None:
            return None
        if merge != self._run["merge"] and max(record["world_size"], self.ranks.world_size) > 1:
            raise UsageError(f"merge={merge} needs ckpt run {'with' if merge else 'without'} --merge")
        return Restored(**checkpoint_fields(record), directory=Path(os.environ["CKPT_RESUME"]))

    def _copy_resumed(self, directory: Path, merge: bool) -> Restored:
        found = self._resumed(merge)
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


def _check_keep(command: Command, keep: Keep) -> None:
    """Plans a prune of an empty folder, so that the binary judges the rules before any training."""
    rules = keep_flags(keep)
    if not rules:
        return
    try:
        with tempfile.TemporaryDirectory() as empty, contextlib.suppress(NoCheckpointError):
            command.run("prune", [*rules, "--dry-run"], empty)
    except UsageError as error:
        log.error("%s is refused: %s", keep, error)
        raise


def _absolute(root: str) -> str:
    """Fixes a relative root, so that a later chdir does not move the store."""
    if not root:
        raise UsageError("Store needs a root, unless the process runs under ckpt run")
    return root if "://" in root else os.path.abspath(root)


def _identity(root: str) -> str:
    """Gives the usual spellings of one root the same value."""
    root = root.removeprefix("file://")
    return root.partition("?")[0].rstrip("/") if "://" in root else os.path.realpath(root)
