"""Saves and resumes a Lightning Trainer.

trainer = L.Trainer(callbacks=[ckpt.lightning.Checkpoint("s3://bucket/exp1", every=1000)])
trainer.fit(model, loader)  # resumes from the newest checkpoint, if there is one
"""

import os
import traceback
from typing import Any

import lightning
import lightning.pytorch as pl
from lightning.pytorch import strategies

from .._engine import versions
from .._engine.roots import absolute_root
from .._errors import Error, UsageError, log
from .._saver import Saver
from .._schedule import DEFAULT_MAX_FAILED_SAVES, ScheduleOptions
from .._state.trainers.wrappers import require
from .._types import Keep, Ranks
from ._fit import Fit

__all__ = ["Checkpoint"]

_PRIVATE_MEMBERS = (
    *(f"_checkpoint_connector.{name}" for name in ("dump_checkpoint", "resume_start", "restore_optimizers")),
    "_checkpoint_connector.restore_optimizers_and_schedulers",
    *(f"_logger_connector.{name}" for name in ("_callback_metrics", "_current_fx", "_first_loop_iter")),
    *(f"fit_loop.{name}" for name in ("_combined_loader", "_data_fetcher", "_last_train_dl_reload_epoch")),
    *(f"fit_loop.{name}" for name in ("_load_combined_loader_states", "_restart_stage", "on_iteration_done")),
    *(f"fit_loop.epoch_loop.{name}" for name in ("_num_ready_batches_reached", "_results")),
)


class Checkpoint(pl.callbacks.Checkpoint):
    """Takes the place of ModelCheckpoint. Each fit opens a Saver on root, with keep and options.

    It saves in the background, every so many steps or seconds, and by default after each
    epoch. It also saves at the end, on SIGTERM, which then raises Stopped, and after each
    validation if keep has a rule for the best. memory_every, overlap, grace and max_failed_saves are
    as for Saver.steps.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        every: int | None = None,
        every_seconds: float | None = None,
        memory_every: int | None = None,
        overlap: bool = False,
        grace: float | None = None,
        max_failed_saves: int = DEFAULT_MAX_FAILED_SAVES,
        keep: Keep | None = None,
        **options: Any,  # noqa: ANN401 (they are the Saver's)
    ) -> None:
        self._when = ScheduleOptions(
            every=every,
            every_seconds=every_seconds,
            memory_every=memory_every,
            overlap=overlap,
            grace=grace,
            max_failed_saves=max_failed_saves,
        )
        if memory_every is not None and not options.get("memory_dir"):
            raise UsageError("memory_every needs a memory_dir, such as /dev/shm/ckpt")
        if "ranks" in options:
            raise UsageError("the ranks are the Trainer's; leave out ranks=")
        self.root = absolute_root(root)
        self._keep, self._options = keep, options
        self._fit: Fit | None = None

    def __getstate__(self) -> dict[str, object]:
        """A copy, such as a spawned worker gets with the Trainer, has no part in the fit."""
        return vars(self) | {"_fit": None, "_options": {} if self._fit else self._options}

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        _check_trainer(trainer)
        ranks = Ranks.from_torch() if trainer.world_size > 1 else Ranks()
        options = {"allow_foreign": _has_ckpt_path()} | self._options
        saver = Saver(self.root, keep=self._keep, ranks=ranks, **options)
        self._fit = Fit(trainer, saver, self._when, bool(self._keep and self._keep.best))
        self._fit.set_up()

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit:
            self._fit.prepare()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit:
            self._fit.start()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit and not trainer.sanity_checking:
            self._fit.note_validation()

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._close()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        try:
            self._close()
        except Error as failure:
            if isinstance(exception, SystemExit):
                raise
            log.error("%s", failure)  # it must not hide the error that ended the fit

    def _close(self) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.close()


def _has_ckpt_path() -> bool:
    """Reports whether fit was given one. The Trainer itself tells only after setup."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "_run")
    return any(frame.f_locals.get("ckpt_path") for frame in frames)


def _check_trainer(trainer: pl.Trainer) -> None:
    """Refuses what would lose state, before the root is opened."""
    if not isinstance(trainer, pl.Trainer):
        raise UsageError("ckpt.lightning needs the Trainer of the lightning package, not pytorch_lightning's")
    versions.check("lightning")
    require(trainer, _PRIVATE_MEMBERS, f"Lightning {lightning.__version__}")
    # A strategy that saves in its own way, as FSDP1's and DeepSpeed's do, keeps state out of the checkpoint.
    strategy = type(trainer.strategy)
    known = strategies.SingleDeviceStrategy, strategies.DDPStrategy, strategies.ModelParallelStrategy
    if not any(
        issubclass(strategy, cls) and strategy.save_checkpoint is cls.save_checkpoint for cls in known
    ):
        raise UsageError(
            f"ckpt.lightning does not work under {strategy.__name__}: "
            "use one device, DDP or, to shard the model, ModelParallelStrategy"
        )
    if sum(isinstance(callback, Checkpoint) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
        raise UsageError("a Trainer can resume from only one ckpt.lightning.Checkpoint")
    # Their trial runs would be saved as progress.
    finders = (pl.callbacks.LearningRateFinder, pl.callbacks.BatchSizeFinder)
    if any(isinstance(callback, finders) for callback in trainer.callbacks):  # type: ignore[attr-defined]
        raise UsageError("tune with a Trainer that has no ckpt.lightning.Checkpoint")
