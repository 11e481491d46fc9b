"""One call of Trainer.train: when it saves and stops."""

import signal
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .._engine.findings import drifted
from .._engine.memory_schedule import Save
from .._engine.session import Session
from .._engine.status import Status
from .._errors import Error, UsageError
from .._schedule import Decision, Schedule, ScheduleOptions
from .._state.trainers.drift import weights_of_majority
from .._state.trainers.wrappers import Wrappers
from .._state.values import Value
from .._types import Checkpoint
from ._folders import Folders
from ._health import exempt_weights, scan
from ._ranks import on_every_rank
from ._resume import new_scratch, output_dir, step_of
from ._sharding import check_is_complete
from ._state import State


class AlreadyFinished(Exception):
    """Leaves Trainer.train, which would take one more step after resuming from its last."""


def ranking_metric(args: TrainingArguments) -> str | None:
    name = args.metric_for_best_model
    return name if name is None or name.startswith("eval_") else f"eval_{name}"


class Callback(TrainerCallback):
    """It is the Trainer's last callback.

    A folder is stored once the Trainer has logged, evaluated and saved. After an epoch's last
    step that waits for the end of the epoch, which a resume would skip.
    """

    def __init__(
        self,
        trainer: Trainer,
        session: Session,
        when: ScheduleOptions,
        resumed: Checkpoint | None,
        after_load: Callable[[], None],
    ) -> None:
        """after_load runs once every rank has taken a step, and so has loaded all that it will."""
        self._after_load = after_load
        self._trainer: Value = trainer
        self._args, self._resumed = trainer.args, resumed
        self._session, self._schedule = session, Schedule(session, when)
        self._drifts: Mapping[str, int] = {}  # when the last folder was written
        self._exempt: list[str] = []
        self._folders = Folders(session, trainer.args)
        self._wrappers = Wrappers()
        self._state = State(trainer, self._wrappers, session.allow_pickle)
        self._stored_step = resumed.step if resumed else 0
        self._evaluated_step = -1
        self._metrics: dict[str, float] = {}
        self._latest_save: Save | None = None
        self._evaluates_on_start = trainer.args.eval_on_start
        self._is_tried = self._is_due = self._is_written = self._is_epoch_end = False
        self._is_stopping = self._has_stopped = False

        self._wrappers.add(trainer.callback_handler, "on_train_begin", before=self._state.before_start_hooks)
        self._wrappers.add(trainer.callback_handler, "on_epoch_begin", before=self._state.before_epoch_hooks)
        self._wrappers.around(trainer, "_save_checkpoint", self._write_folder)
        self._wrappers.around(trainer, "_maybe_log_save_evaluate", self._come_to_rest)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy, such as a spawned worker may get with the Trainer, does nothing."""
        return TrainerCallback, ()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._resumed and state.global_step != self._resumed.step:
            raise Error(f"the Trainer has not resumed from step {self._resumed.step}")
        if self._stored_step > state.global_step:  # as auto_find_batch_size does
            raise Error(f"the Trainer has started over after step {self._stored_step} was stored")
        self._state.after_start_hooks()
        if self._resumed and self._state.has_finished:
            on_every_rank(args, lambda: None)  # no rank may remove a folder that another still reads
            raise AlreadyFinished
        on_every_rank(args, self._state.check)
        if self._resumed:
            args.eval_on_start = False  # an unbroken run would not evaluate here
        self._exempt = exempt_weights(self._trainer)
        self._schedule.start_from(state.global_step)
        # The handler of enable_jit_checkpoint fires no on_save. It may also save in
        # mid-step, and at another step on each rank. So this one takes its place.
        self._schedule.signals.release()
        self._schedule.signals.catch(also_call=None if _is_jit(args) else signal.getsignal(signal.SIGTERM))

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        args.eval_on_start, self._is_epoch_end = self._evaluates_on_start, False
        self._state.after_epoch_hooks()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if control.should_save and self._ends_epoch(control):
            self._is_due, control.should_save = True, False

    def _ends_epoch(self, control: TrainerControl) -> bool:
        return control.should_training_stop or control.should_epoch_stop or self._state.data.is_used_up()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._is_epoch_end = True
        is_whole = control.should_epoch_stop or self._state.data.is_used_up()
        self._state.data.end_epoch(is_cut_short=control.should_training_stop and not is_whole)
        if self._has_stopped:
            control.should_save = control.should_evaluate = control.should_log = False

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        if state.global_step != self._evaluated_step:
            self._evaluated_step, self._metrics = state.global_step, {}
        metrics = given["metrics"]
        assert isinstance(metrics, dict)
        self._metrics |= {name: value for name, value in metrics.items() if isinstance(value, int | float)}

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._is_written = True

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._latest_save:
            self._schedule.finish(self._stored_step, self._latest_save)
        if args.load_best_model_at_end and state.best_global_step and not state.best_model_checkpoint:
            raise Error(f"the best model, of step {state.best_global_step}, was not saved or has been lost")

    def mean_loss(self) -> float:
        return self._state.mean_loss()

    def close(self) -> None:
        """Call it after the Saver is closed."""
        self._args.eval_on_start = self._evaluates_on_start
        self._wrappers.remove()
        self._schedule.close()
        self._folders.close()

    def _come_to_rest(
        self, log_save_evaluate: Callable[..., None], loss: torch.Tensor, /, *args: object, **kwargs: object
    ) -> None:
        self._is_written = False
        log_save_evaluate(loss, *args, **kwargs)
        state, control = self._trainer.state, self._trainer.control
        if self._has_stopped or state.global_step == 0:
            return
        self._is_due |= self._is_written
        if self._is_epoch_end:
            is_last = control.should_training_stop or self._state.data.epoch >= state.num_train_epochs
            if self._is_due or is_last:
                self._store(loss, is_last)
            return
        decision = self._schedule.decide(state.global_step, wants_save=self._is_due)
        self._is_stopping |= decision is Decision.STOP
        self._is_due |= decision is not Decision.GO_ON
        if not self._is_tried and not self._is_stopping:
            self._is_tried = True
            on_every_rank(self._args, self._try_saving)
            self._after_load()
        if self._is_due and not self._ends_epoch(control):
            self._store(loss, is_last=False)

    def _try_saving(self) -> None:
        """What cannot be saved is better refused now than after hours of training."""
        self._state.check()
        if self._resumed or self._is_due or not self._state.is_whole:
            return
        scratch = new_scratch(self._args)
        try:
            self._trainer.save_model(str(scratch.files), _internal_call=True)
        except Exception as error:
            raise UsageError(f"the Trainer cannot save its model: {error}") from error
        finally:
            scratch.remove()

    def _write_folder(self, write: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        self._folders.before_writing(self._folder())
        with weights_of_majority(self._session, self._trainer.model_wrapped) as self._drifts:
            write(*args, **kwargs)

    def _folder(self) -> Path:
        return output_dir(self._args) / f"checkpoint-{self._trainer.state.global_step}"

    def _store(self, loss: torch.Tensor, is_last: bool) -> None:
        trainer, args, state = self._trainer, self._args, self._trainer.state
        step, folder = state.global_step, self._folder()
        if not self._is_written:
            trainer._save_checkpoint(trainer.model_wrapped, None)
            trainer.control = trainer.callback_handler.on_save(args, state, trainer.control)
        if trainer.control.should_training_stop and not self._is_epoch_end:  # an on_save has stopped it
            return
        # A callback may stop the run because of SIGTERM, and then a restart is to go on.
        is_early = step < state.max_steps and not self._schedule.signals.is_received
        has_stopped_early = trainer.control.should_training_stop and is_early
        on_every_rank(args, lambda: self._state.write(folder, loss, has_stopped_early=has_stopped_early))
        on_every_rank(args, lambda: None if args.process_index else check_is_complete(trainer, folder))
        status = Status(step, int(state.epoch or 0), self._metrics_of(state))
        findings = drifted(self._drifts) + scan(trainer, self._exempt, with_weights=not self._state.is_whole)
        self._latest_save = self._folders.prepare_save(folder, status, findings, self._exempt)
        self._stored_step, self._is_due = step, False
        if self._is_stopping or is_last:
            self._schedule.save_last(step, self._latest_save)
        else:
            self._schedule.save_and_go_on(step, self._latest_save)
        if not self._is_stopping or step >= state.max_steps:
            return
        if not _is_jit(args):
            raise self._schedule.stopped(step)
        trainer.control.should_training_stop = self._has_stopped = True

    def _metrics_of(self, state: TrainerState) -> dict[str, float]:
        """Returns this step's, such that the store ranks first the checkpoint that the Trainer does."""
        metrics = dict(self._metrics) if self._evaluated_step == state.global_step else {}
        best, name = state.best_model_checkpoint, ranking_metric(self._args)
        if not best or name not in metrics or step_of(best) == state.global_step:
            return metrics
        # The Trainer gives a tie to the older. And once its best is a step that it has not
        # saved, it stays with an older checkpoint, whatever comes close.
        if metrics[name] == state.best_metric or step_of(best) != state.best_global_step:
            del metrics[name]
        return metrics


def _is_jit(args: TrainingArguments) -> bool:
    return getattr(args, "enable_jit_checkpoint", False)  # Transformers 4 lacks it
