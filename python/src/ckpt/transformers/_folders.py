"""Stores the folders that a Trainer writes."""

import os
import shutil
from pathlib import Path

from transformers import TrainingArguments

from .._engine.findings import Finding
from .._engine.memory_schedule import Save
from .._engine.scratch import Scratch
from .._engine.session import Outcome, Session
from .._engine.status import Status
from .._errors import Error
from ._ranks import on_every_rank
from ._resume import STATE_FILE, new_scratch


class Folders:
    def __init__(self, session: Session, args: TrainingArguments) -> None:
        self._session, self._args = session, args
        self._uploading: list[Scratch] = []
        self._linked: tuple[Path, list[Path]] | None = None

    def before_writing(self, folder: Path) -> None:
        """The Trainer overwrites files in place, and the save before may still be reading them."""
        if self._linked and self._linked[0] == folder:
            files = [folder / name for name in self._linked[1]]
            on_every_rank(self._args, lambda: [file.unlink(missing_ok=True) for file in files])  # type: ignore[func-returns-value]

    def prepare_save(self, folder: Path, status: Status, findings: list[Finding], exempt: list[str]) -> Save:
        """Call it once all ranks have written their files."""
        names = self._deal_files(folder)
        scratch = new_scratch(self._args)
        self._uploading.append(scratch)
        self._linked = folder, names
        on_every_rank(self._args, lambda: _link(folder, names, scratch.files))

        def save(background: bool) -> Outcome:
            outcome = self._session.save_folder(
                scratch.files, status, background=background, findings=findings, exempt=exempt
            )
            while len(self._uploading) > 1:  # a save starts only once the one before is written
                self._uploading.pop(0).remove()
            return outcome

        return save

    def close(self) -> None:
        """Call it after the Saver is closed, since that reads the scratch folders."""
        while self._uploading:
            self._uploading.pop().remove()

    def _deal_files(self, folder: Path) -> list[Path]:
        """Returns the files that this rank stores: those that no lower rank can see."""
        seen = on_every_rank(
            self._args, lambda: {file.relative_to(folder) for file in folder.rglob("*") if file.is_file()}
        )
        if Path(STATE_FILE) not in seen[0]:
            raise Error(f"the Trainer has not written {folder / STATE_FILE}")
        rank = self._args.process_index
        return sorted(seen[rank].difference(*seen[:rank]))


def _link(folder: Path, names: list[Path], into: Path) -> None:
    """Keeps the files from save_total_limit, which may delete the folder while it is being stored."""
    for name in names:
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(folder / name, into / name)
        except OSError:  # not every file system has hard links
            shutil.copy(folder / name, into / name)
