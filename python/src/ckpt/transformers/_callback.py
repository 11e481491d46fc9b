"""Stores the folders that a Trainer writes, through its public hooks."""

import os
import shutil
import signal
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .._engine.scratch import Scratch
from .._engine.session import Outcome, Session
from .._engine.status import Status
from .._errors import Error, Stopped
from .._schedule import Decision, Save, Schedule, ScheduleOptions
from .._types import Checkpoint
from ._ranks import on_every_rank
from ._resume import STATE_FILE, new_scratch, output_dir, step_of


class AlreadyFinished(Exception):
    """Leaves Trainer.train, which would take one more step after resuming from its last."""


def ranking_metric(args: TrainingArguments) -> str | None:
    name = args.metric_for_best_model
    return name if name is None or name.startswith("eval_") else f"eval_{name}"


class Callback(TrainerCallback):
    def __init__(
        self, session: Session, when: ScheduleOptions, args: TrainingArguments, resumed: Checkpoint | None
    ) -> None:
        self._session, self._args, self._resumed = session, args, resumed
        self._schedule = Schedule(session, when)
        self._stored_step = resumed.step if resumed else 0
        self._evaluated_step = -1
        self._metrics: dict[str, float] = {}
        self._uploading: list[Scratch] = []
        self._latest_save: Save | None = None
        self._is_stopping = self._has_stopped = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._resumed and state.global_step != self._resumed.step:
            raise Error(f"the Trainer has not resumed from step {self._resumed.step}")
        if self._stored_step > state.global_step:  # as auto_find_batch_size does
            raise Error(f"the Trainer has started over after step {self._stored_step} was stored")
        if self._resumed and state.global_step >= state.max_steps:
            raise AlreadyFinished
        self._schedule.start_from(state.global_step)
        # The handler of enable_jit_checkpoint fires no on_save. It may also save in
        # mid-step, and at another step on each rank. So this one takes its place.
        self._schedule.sigterm.release()
        self._schedule.sigterm.catch(
            also_call=None if args.enable_jit_checkpoint else signal.getsignal(signal.SIGTERM)
        )

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._schedule.decide(state.global_step, wants_save=control.should_save) is Decision.STOP:
            self._is_stopping = True
        # A resume would skip what ends an epoch, so there the save waits for that.
        if self._is_stopping and not float(state.epoch or 0).is_integer():
            control.should_save = True

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        is_last = self._is_stopping or control.should_training_stop
        if self._has_stopped:
            control.should_save = control.should_evaluate = False
        elif is_last and state.global_step != self._stored_step:
            control.should_save = True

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
        self._latest_save, self._stored_step = self._prepare_save(state), state.global_step
        if self._is_stopping or control.should_training_stop:
            self._schedule.save_last(state.global_step, self._latest_save)
        else:
            self._schedule.save_and_go_on(state.global_step, self._latest_save)
        if not self._is_stopping or state.global_step >= state.max_steps:
            return
        if not args.enable_jit_checkpoint:
            raise Stopped(state.global_step)
        control.should_training_stop = self._has_stopped = True

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._latest_save:
            self._schedule.finish(self._stored_step, self._latest_save)
        if args.load_best_model_at_end and state.best_global_step and not state.best_model_checkpoint:
            raise Error(f"the best model, of step {state.best_global_step}, was not saved or has been lost")

    def close(self) -> None:
        """Call it after the Saver is closed, since that reads the scratch folders."""
        self._schedule.sigterm.release()
        while self._uploading:
            self._uploading.pop().remove()

    def _prepare_save(self, state: TrainerState) -> Save:
        folder = output_dir(self._args) / f"checkpoint-{state.global_step}"
        names = self._deal_files(folder)
        scratch = new_scratch(self._args)
        self._uploading.append(scratch)
        on_every_rank(self._args, lambda: _link(folder, names, scratch.files))
        status = Status(state.global_step, int(state.epoch or 0), self._metrics_of(state))

        def save(background: bool) -> Outcome:
            outcome = self._session.save_folder(scratch.files, status, background=background)
            while len(self._uploading) > 1:  # a save starts only once the one before is written
                self._uploading.pop(0).remove()
            return outcome

        return save

    def _deal_files(self, folder: Path) -> list[Path]:
        """Returns the files that this rank stores: those that no lower rank can see."""
        on_every_rank(self._args, lambda: None)  # until all have written theirs
        seen = on_every_rank(
            self._args, lambda: {file.relative_to(folder) for file in folder.rglob("*") if file.is_file()}
        )
        if Path(STATE_FILE) not in seen[0]:
            raise Error(f"the Trainer has not written {folder / STATE_FILE}")
        rank = self._args.process_index
        return sorted(seen[rank].difference(*seen[:rank]))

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


def _link(folder: Path, names: list[Path], into: Path) -> None:
    """Keeps the files from save_total_limit, which may delete the folder while it is being stored."""
    for name in names:
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(folder / name, into / name)
        except OSError:  # not every file system has hard links
            shutil.copy(folder / name, into / name)
