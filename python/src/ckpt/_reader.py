"""Reading a root while its trainer runs."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat

from ._engine import rehearsal
from ._engine.command import Command, annotation_flags, flags, list_checkpoints, repeated
from ._engine.opening import open_reader
from ._engine.session import Session
from ._engine.spare import Spare, used_once
from ._errors import NoCheckpointError, UsageError
from ._state.bending.options import Bend
from ._state.restore import Restore
from ._state.stored.reading import PathRead
from ._types import (
    Checkpoint,
    Exported,
    Loaded,
    Number,
    Progress,
    Ranks,
    Rename,
    Restored,
    State,
    check_number,
    check_positive,
    checkpoint_fields,
)


class Reader:
    """Reads the checkpoints under a root, and fences nobody. Between calls it holds only an idle
    agent, which ends with it, so it needs no closing.

    It acts alone under any launcher, and writes only annotations. With ranks, load is collective: all
    load the same checkpoint or none does. They meet in the root, and each waits up to timeout seconds.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        ranks: Ranks | None = None,
        timeout: float | None = None,
        allow_pickle: bool = False,
        progress: Progress | None = None,
        binary: str | os.PathLike[str] | None = None,
    ) -> None:
        self.root = rehearsal.place(root, writes=False)
        if not isinstance(ranks, Ranks | None):
            raise UsageError(f"ranks must be a Ranks, such as ckpt.Ranks.from_torch(), not {ranks!r}")
        check_positive(timeout=timeout)
        self.ranks, self._timeout = ranks or Ranks(), timeout
        self._command = Command(binary)
        self._allow_pickle = allow_pickle
        self._progress = progress
        self._spare = Spare()

    def list(self) -> Sequence[Checkpoint]:
        """Returns the committed checkpoints, oldest first, damaged and abandoned ones too."""
        return list_checkpoints(self._command, self.root)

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
    ) -> Loaded:
        """Like Saver.load, but raises NoCheckpointError on an empty store."""
        bend = Bend(strict, cast, resize, rename)
        restore = Restore(state, self.ranks, generators, bend=bend, in_place=in_place)
        is_alone = self.ranks.world_size == 1
        with reading(self) if is_alone else used_once(self._open(self.ranks)) as session:
            found = restore.load(session, number)
        if found is None:
            raise NoCheckpointError(f"no checkpoint in {self.root}")
        return restore.result(found)

    def read(self, path: str, number: Number | None = None, *, rank: int | None = None) -> Any:  # noqa: ANN401
        """Returns the tensor, plain value or dict at a path such as "model.head.weight". It fetches no more.

        The path "" is the whole. rank picks one rank's, where the ranks saved different values.
        """
        read = PathRead(path, rank)
        with reading(self) as session:
            if session.load(read.stage, number) is None:
                raise NoCheckpointError(f"no checkpoint in {self.root}")
        return read.value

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
        check_positive(interval=interval, timeout=timeout or None)
        return self._watch(self._number_after(after), interval, timeout)

    def annotate(
        self,
        number: Number,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Checkpoint:
        """Adds to a checkpoint's metrics and labels. Raises NoCheckpointError if a prune has taken it."""
        check_number(number)
        root = rehearsal.place(self.root, writes=True)
        record = self._command.run("annotate", annotation_flags(metrics, labels), root, str(number))
        return Checkpoint(**checkpoint_fields(record))

    def export(
        self,
        out: str | os.PathLike[str],
        *,
        number: Number | None = None,
        average: str | Sequence[Number] | None = None,
        dtype: object = None,
        pretrained: bool = False,
        model: str | None = None,
        shard_size: int | str | None = None,
        part: str | Sequence[str] = (),
        match: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        force: bool = False,
    ) -> Exported:
        """Writes one safetensors file or, with pretrained, a folder for from_pretrained.

        out is a path or URL, and the options are the flags of `ckpt export`. average is a list of
        checkpoints or "last=K", and dtype a name or a type such as torch.bfloat16.
        """
        check_number(number)
        options = flags(number=number, pretrained=pretrained, model=model, shard_size=shard_size, force=force)
        options += flags(average=_spell_average(average), dtype=getattr(dtype, "__name__", dtype))
        options += repeated("part", part) + repeated("match", match) + repeated("exclude", exclude)
        record = self._command.run("export", options, self.root, os.fspath(out))
        names = tuple(tensor["name"] for tensor in record["tensors"])
        averaged = tuple(record.get("averaged", ()))
        return Exported(record["number"], record["step"], record["path"], record["bytes"], names, averaged)

    def _number_after(self, after: Number) -> int:
        check_number(after or None)
        try:
            return select(self, after) if isinstance(after, str) else after
        except NoCheckpointError:
            if after == "latest":
                return 0
            raise

    def _watch(self, after: int, interval: float, timeout: float | None) -> Iterator[Checkpoint]:
        with used_once(self._open()) as session:
            yield from session.watch(after, interval=interval, timeout=timeout)

    def _open(self, ranks: Ranks | None = None) -> Session:
        return open_reader(
            self._command,
            self.root,
            allow_pickle=self._allow_pickle,
            progress=self._progress,
            ranks=ranks,
            timeout=self._timeout,
        )


def _spell_average(average: str | Sequence[Number] | None) -> str | None:
    if average is None or isinstance(average, str):
        return average
    if isinstance(average, int):
        raise UsageError(f'average takes a list of checkpoints, or "last={average}"')
    return ",".join(map(str, average))


def reading(reader: Reader) -> contextlib.AbstractContextManager[Session]:
    """Lets a plug-in work with a Reader that the user has made."""
    return reader._spare.session(reader._open)


def select(reader: Reader, selector: str) -> int:
    """Returns the number that a selector names now."""
    return int(reader._command.run("show", [], reader.root, selector)["number"])
