"""Brings the newest checkpoint, and the best, from the store to where a Trainer reads them."""

import contextlib
import json
import shutil
from pathlib import Path

from transformers import TrainingArguments

from .._engine.scratch import Scratch
from .._errors import CorruptError, IncompatibleError, NoCheckpointError, log
from .._reader import Reader
from .._saver import Saver, session_of
from .._types import Restored
from ._ranks import on_every_node, on_first_rank

STATE_FILE = "trainer_state.json"


def restore(
    saver: Saver, reader: Reader, args: TrainingArguments, stack: contextlib.ExitStack
) -> Restored | None:
    """Returns None on a first run. Each node gets one copy, which lasts as long as stack."""
    saver.wait()  # for what an earlier run left in cache_dir

    def make_scratch() -> Path:
        scratch = new_scratch(args)
        stack.callback(scratch.remove)
        return scratch.files

    scratch = on_every_node(args, make_scratch)
    folder = scratch / "newest"
    first = on_first_rank(args, lambda: _restore_newest(saver, reader, folder))
    if first is None:
        return None
    on_every_node(args, lambda: folder.exists() or reader.restore_to(folder, number=first.number, merge=True))
    if not (folder / STATE_FILE).is_file():
        raise IncompatibleError(f"checkpoint {first.number} in {saver.root} was not saved by a Trainer")

    state = json.loads((folder / STATE_FILE).read_bytes())
    if state["best_model_checkpoint"]:
        best = _restore_best(reader, args, state["best_model_checkpoint"], first.number, scratch / "best")
        state["best_model_checkpoint"] = best and str(best)
        on_every_node(args, lambda: (folder / STATE_FILE).write_text(json.dumps(state)))
    return Restored(**vars(first) | {"directory": folder})


def output_dir(args: TrainingArguments) -> Path:
    assert args.output_dir is not None
    return Path(args.output_dir).absolute()


def new_scratch(args: TrainingArguments) -> Scratch:
    """push_to_hub publishes all of output_dir but checkpoint-* and what starts with an underscore."""
    return Scratch(output_dir(args), initial="_")


def step_of(checkpoint_folder: str) -> int:
    return int(checkpoint_folder.rpartition("-")[2])


def _restore_newest(saver: Saver, reader: Reader, folder: Path) -> Restored | None:
    if saver.ranks.world_size == 1:
        # Unlike a Reader, it marks damage, so that no prune counts on that checkpoint.
        found = session_of(saver).load_folder(folder, None, merge=True)
        return Restored(**vars(found), directory=folder) if found else None
    try:
        return reader.restore_to(folder, merge=True)
    except NoCheckpointError:
        return None


def _restore_best(
    reader: Reader, args: TrainingArguments, old_path: str, newest: int, staging: Path
) -> Path | None:
    """Puts the best checkpoint in output_dir, under its own name. What is there may be half written."""
    step, target = step_of(old_path), output_dir(args) / Path(old_path).name

    def download() -> int | None:
        found = [
            c.number
            for c in reader.list()
            if c.step == step and c.number <= newest and not (c.abandoned or c.diverged)
        ]
        for number in reversed(found):
            try:
                return reader.restore_to(staging, number=number, merge=True).number
            except CorruptError as error:
                log.warning("the best checkpoint is damaged: %s", error)
        return None

    number = on_first_rank(args, download)
    if number is None:
        log.warning("the best checkpoint so far, of step %d, is not in %s", step, reader.root)
        return target if on_first_rank(args, (target / STATE_FILE).is_file) else None

    def place() -> None:
        try:
            staging.rename(target)
        except OSError:
            if not (target / STATE_FILE).is_file():  # unless a node that shares the disk came first
                raise

    on_every_node(args, lambda: staging.exists() or reader.restore_to(staging, number=number, merge=True))
    on_every_node(args, lambda: shutil.rmtree(target, ignore_errors=True))
    on_every_node(args, place)
    return target
