"""Saves and resumes a Transformers Trainer.

ckpt.transformers.train(trainer, "s3://bucket/exp1", keep=ckpt.Keep(last=3))  # for trainer.train()
"""

import contextlib
import dataclasses
import os
from typing import Any

import transformers
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from .._engine import rehearsal, versions
from .._errors import UsageError, log
from .._reader import Reader
from .._saver import Saver, session_of
from .._schedule import DEFAULT_MAX_FAILED_SAVES, ScheduleOptions
from .._state.trainers.wrappers import require
from .._types import Keep, Ranks
from . import _sharding
from ._callback import AlreadyFinished, Callback, ranking_metric
from ._resume import Download
from ._state import PRIVATE_MEMBERS

__all__ = ["train"]


def train(
    trainer: Trainer,
    root: str | os.PathLike[str],
    *,
    grace: float | None = None,
    max_failed_saves: int = DEFAULT_MAX_FAILED_SAVES,
    keep: Keep | None = None,
    resume_from_checkpoint: str | bool | None = None,
    ignore_keys_for_eval: list[str] | None = None,
    **options: Any,  # noqa: ANN401 (they are the Saver's)
) -> TrainOutput:
    """Calls trainer.train, from the newest checkpoint that verifies, and stores each one that it writes.

    It opens a Saver on root, with keep and options, and returns once all is in the store.
    resume_from_checkpoint counts only while the root is empty. SIGTERM saves and raises
    Stopped; with enable_jit_checkpoint it saves and returns, as the Trainer does.
    grace and max_failed_saves are as for Saver.steps.
    """
    versions.check("transformers")
    require(trainer, PRIVATE_MEMBERS, f"Transformers {transformers.__version__}")
    args = trainer.args
    if args.save_only_model:
        raise UsageError("with save_only_model, a restart would lose the optimizer's state")
    _sharding.check(trainer)
    if "ranks" in options:
        raise UsageError("the ranks are the Trainer's; leave out ranks=")
    if options.keys() & {"memory_every", "memory_dir", "memory_copies"}:
        raise UsageError("the Trainer writes its checkpoints as folders, which cannot be saved to memory")
    when = ScheduleOptions(grace=grace, max_failed_saves=max_failed_saves)
    keep = _keep_the_best(keep or (Keep(last=2) if rehearsal.is_on() else Keep()), args)
    ranks = Ranks.from_torch() if args.world_size > 1 else Ranks()
    options.setdefault("allow_foreign", bool(resume_from_checkpoint))

    # The Saver closes first, since it may still be reading a scratch folder.
    with contextlib.ExitStack() as stack, Saver(root, keep=keep, ranks=ranks, **options) as saver:
        if rehearsal.is_on():
            if resume_from_checkpoint is True:
                resume_from_checkpoint = get_last_checkpoint(args.output_dir) or True  # type: ignore[no-untyped-call]
            _confine(trainer, f"{saver.root}-output")
        download = Download(saver, Reader(saver.root, binary=options.get("binary")), args)
        stack.callback(download.remove)
        resumed = download.restore()
        if resumed:
            _sharding.check_can_resume(trainer, resumed.directory)
        if resumed and resume_from_checkpoint:
            log.warning(
                "resuming from step %d in %s, whatever resume_from_checkpoint says", resumed.step, root
            )
        callback = Callback(trainer, session_of(saver), when, resumed, download.remove)
        stack.callback(callback.close)
        trainer.add_callback(callback)
        stack.callback(trainer.remove_callback, callback)
        try:
            output: TrainOutput = trainer.train(
                resume_from_checkpoint=str(resumed.directory) if resumed else resume_from_checkpoint,
                ignore_keys_for_eval=ignore_keys_for_eval,
            )
        except AlreadyFinished:
            return _finish_without_training(trainer, callback.mean_loss())
        return output


def _confine(trainer: Trainer, folder: str) -> None:
    """Keeps a rehearsal out of the real output_dir, the Hub and the trackers, also once train returns."""
    args = trainer.args
    args.output_dir, args.push_to_hub, args.save_total_limit = folder, False, args.save_total_limit or 2
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__module__.startswith("transformers.integrations"):
            trainer.remove_callback(callback)


def _keep_the_best(keep: Keep, args: TrainingArguments) -> Keep:
    """Adds the rule without which a prune would take what load_best_model_at_end needs."""
    metric = ranking_metric(args)
    if metric is None or keep == Keep():
        return keep
    best_by = f"{metric}:{'max' if args.greater_is_better else 'min'}"
    if keep.best_by in (None, best_by):
        return dataclasses.replace(keep, best=keep.best or 1, best_by=best_by)
    if args.load_best_model_at_end:
        raise UsageError(f"load_best_model_at_end needs best_by={best_by!r}, not {keep.best_by!r}")
    return keep


def _finish_without_training(trainer: Trainer, loss: float) -> TrainOutput:
    if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
        trainer._load_best_model()  # it has no public form
    trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
    trainer.is_in_train = False
    return TrainOutput(trainer.state.global_step, loss, {"train_loss": loss})
