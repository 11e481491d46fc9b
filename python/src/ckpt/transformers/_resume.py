"""Brings the newest checkpoint, and the best, from the store to where a Trainer reads them.

The copy of the newest is deleted after the first step.
"""

import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from transformers import TrainingArguments

from .._engine.scratch import Scratch
from .._errors import CorruptError, Error, IncompatibleError, NoCheckpointError, log
from .._reader import Reader
from .._saver import Saver, session_of
from .._types import Checkpoint, Restored
from ._ranks import on_every_rank

T = TypeVar("T")

STATE_FILE = "trainer_state.json"


class Download:
    """Fetches once for each disk that the nodes have, and to all of those at the same time."""

    def __init__(self, saver: Saver, reader: Reader, args: TrainingArguments) -> None:
        self._saver, self._reader, self._args = saver, reader, args
        self._scratch: Scratch | None = None
        self._folder = Path()  # this rank's, which all on the same disk share
        self._is_fetcher = False

    def remove(self) -> None:
        """Call it once no rank reads the newest checkpoint any more."""
        scratch, self._scratch = self._scratch, None
        if scratch:
            scratch.remove()

    def restore(self) -> Restored | None:
        """Returns None on a first run. Raises on all ranks or on none."""
        self._saver.wait()  # for what an earlier run left in cache_dir
        self._find_disks()
        folder = self._folder / "newest"
        found = self._agree_on_newest(folder)
        if found is None:
            return None
        if not (folder / STATE_FILE).is_file():
            raise IncompatibleError(
                f"checkpoint {found.number} in {self._saver.root} was not saved by a Trainer"
            )
        # The file changes below, so all must have read it by then.
        state = self._together(lambda: json.loads((folder / STATE_FILE).read_bytes()))[0]
        if state["best_model_checkpoint"]:
            best = self._restore_best(state["best_model_checkpoint"], found)
            state["best_model_checkpoint"] = best and str(best)
            self._on_every_disk(lambda: (folder / STATE_FILE).write_text(json.dumps(state)))
        return Restored(**vars(found) | {"directory": folder})

    def _together(self, work: Callable[[], T]) -> list[T]:
        """A download may take longer than the Trainer's own group lets a rank wait."""
        return on_every_rank(self._args, work, session_of(self._saver).peers())

    def _on_every_disk(self, work: Callable[[], T]) -> list[T]:
        results = self._together(lambda: [work()] if self._is_fetcher else [])
        return [result for own in results for result in own]

    def _find_disks(self) -> None:
        """Each node makes a folder with a new name, and takes the first that its output_dir shows."""
        args = self._args
        here, leader = output_dir(args), args.process_index - args.local_process_index

        def make() -> Path | None:
            self._scratch = new_scratch(args) if args.process_index == leader else None
            return self._scratch.files.relative_to(here) if self._scratch else None

        def choose() -> tuple[Path, Path] | None:
            visible = (name for name in made if self._scratch and name and (here / name).is_dir())
            return next(((here, name) for name in visible), None)

        made = self._together(make)
        chosen = self._together(choose)
        self._folder = Path(*chosen[leader] or ())
        self._is_fetcher = made[args.process_index] in (each[1] for each in chosen if each)

    def _agree_on_newest(self, folder: Path) -> Checkpoint | None:
        """Each disk falls back past damage by itself, so some may have to follow another further back."""
        own: Checkpoint | None = None

        def fetch(number: int | None) -> Checkpoint | None:
            nonlocal own
            if own is None or own.number != number:
                shutil.rmtree(folder, ignore_errors=True)
                own = self._fetch(folder, number)
            return own

        found = self._on_every_disk(lambda: fetch(None))
        numbers = {checkpoint.number for checkpoint in found if checkpoint}
        if numbers and not all(found):
            raise Error(f"some nodes see no checkpoint in {self._saver.root}: give all of them the same root")
        return self._on_every_disk(lambda: fetch(min(numbers)))[0] if len(numbers) > 1 else found[0]

    def _fetch(self, folder: Path, number: int | None) -> Checkpoint | None:
        if self._saver.ranks.world_size == 1:
            # Unlike a Reader, it marks damage, so that no prune counts on that checkpoint.
            return session_of(self._saver).load_folder(folder, number, merge=True)
        try:
            return self._reader.restore_to(folder, number=number, merge=True)
        except NoCheckpointError:
            if number:
                raise
            return None

    def _restore_best(self, old_path: str, newest: Checkpoint) -> Path | None:
        """Puts the best checkpoint in output_dir, under its own name. What is there may be half written."""
        step, target = step_of(old_path), output_dir(self._args) / Path(old_path).name
        staging = self._folder / "best"

        def list_numbers() -> list[int]:
            stored = self._reader.list() if self._args.process_index == 0 else []
            sound = (c for c in stored if c.step == step and not (c.abandoned or c.diverged))
            return [checkpoint.number for checkpoint in sound if checkpoint.number <= newest.number]

        def fetch(number: int) -> bool:
            shutil.rmtree(staging, ignore_errors=True)
            if number == newest.number:
                # A later save of that step would write into links, so the files are copied.
                shutil.copytree(self._folder / "newest", staging)
                return True
            try:
                self._reader.restore_to(staging, number=number, merge=True)
            except CorruptError as error:
                log.warning("the best checkpoint is damaged: %s", error)
                return False
            return True

        def place() -> None:
            try:
                staging.rename(target)
            except OSError:
                if not (target / STATE_FILE).is_file():  # unless another node came first on this disk
                    raise

        for number in reversed(self._together(list_numbers)[0]):
            if all(self._on_every_disk(functools.partial(fetch, number))):
                self._on_every_disk(lambda: shutil.rmtree(target, ignore_errors=True))
                self._on_every_disk(place)
                return target
        log.warning("the best checkpoint so far, of step %d, is not in %s", step, self._reader.root)
        return target if self._together((target / STATE_FILE).is_file)[0] else None


def output_dir(args: TrainingArguments) -> Path:
    assert args.output_dir is not None
    return Path(args.output_dir).absolute()


def new_scratch(args: TrainingArguments) -> Scratch:
    """push_to_hub publishes all of output_dir but checkpoint-* and what starts with an underscore."""
    return Scratch(output_dir(args), initial="_")


def step_of(checkpoint_folder: str) -> int:
    return int(checkpoint_folder.rpartition("-")[2])
