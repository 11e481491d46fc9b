"""Finds the points of Lightning's loop from which training can go on exactly, and returns to them.

Lightning's own hooks are not such points. After on_train_batch_end come the module's hook,
validation and plateau schedulers, and after on_train_epoch_end more of those. So this file
wraps private methods of the loop.
"""

from typing import Any, Protocol

import lightning.pytorch as pl
from lightning.pytorch.trainer import call

from .._state.trainers.wrappers import Wrappers
from .._state.values import Node
from ._data import Data, Position


class Listener(Protocol):
    """Hears of the loop's points, in this order."""

    def before_start_hooks(self) -> None: ...

    def after_start_hooks(self) -> None: ...

    def before_epoch_hooks(self, is_repeat: bool) -> None:
        """After a resume in mid-epoch they run again, for what they set that no checkpoint holds."""

    def complete_resume(self, *, has_finished: bool = False) -> None:
        """Puts back whatever the hooks have changed since Lightning restored it."""

    def at_rest(self, ends_epoch: bool) -> None:
        """Is called before each epoch, and between its optimizer steps."""

    def at_end(self) -> None: ...


class Loop:
    def __init__(self, trainer: pl.Trainer, listener: Listener, wrappers: Wrappers) -> None:
        self._trainer, self._listener = trainer, listener
        self._epochs: Any = trainer.fit_loop
        self._batches: Any = trainer.fit_loop.epoch_loop
        self._data = Data(trainer, wrappers)
        self._step_at_rest = 0
        self._has_ended = False
        self._counts_at_epoch_start: Node = None
        # What a resume has still to put back.
        self._progress: Node = None
        self._position: Position | None = None

        wrappers.add(self._epochs, "run", before=listener.before_start_hooks, after=self._after_run)
        wrappers.around(self._epochs, "setup_data", lambda make: self._data.set_up(make, self._position))
        wrappers.add(self._epochs, "on_run_start", after=listener.after_start_hooks)
        # The first epoch's iterator is made right after this call, and the later ones in on_run_start.
        wrappers.add(self._epochs, "_load_combined_loader_states", after=self._data.before_iter)
        wrappers.add(self._batches, "on_run_start", before=self._before_later_iter)
        wrappers.add(self._epochs, "on_advance_start", before=self._before_epoch)
        wrappers.add(self._batches, "advance", before=self._before_batch)
        wrappers.add(self._epochs, "on_run_end", after=self._after_training)

    def completed_epochs(self) -> int:
        return int(self._epochs.epoch_progress.total.completed - self._has_cut_epoch_short())

    def _is_within_epoch(self) -> bool:
        epochs = self._epochs.epoch_progress.total
        return bool(epochs.started > epochs.completed)

    def _has_cut_epoch_short(self) -> bool:
        """Lightning counts an epoch as complete although max_steps or a stop has ended it."""
        return self._has_ended and not self._batches._num_ready_batches_reached()

    def position(self, progress: Node) -> Position:
        """Returns this rank's position, and corrects the loop's state_dict to go with it."""
        loaders = progress["state_dict"].pop("combined_loader", [])
        if self._has_cut_epoch_short():
            for counts in progress["epoch_progress"].values():
                counts["processed"] = counts["completed"] = counts["started"] - 1
        position = self._data.position(loaders, self._is_within_epoch() or self._has_cut_epoch_short())
        return position | {"counts": self._counts_at_epoch_start}

    def resume(self, progress: Node, position: Position | None) -> None:
        """Takes what position gave. Without a position, an interrupted epoch starts over."""
        self._progress, self._position = progress, position

    def start(self) -> None:
        self._step_at_rest = self._trainer.global_step
        if self._progress is None:
            return
        # A restarting loop guesses what a checkpoint has left out. These leave out nothing.
        stage = self._epochs._restart_stage
        self._end_restart()
        if self._is_within_epoch():
            self._epochs._restart_stage = stage  # so that the epoch is not counted again
        if self._position:
            self._data.resume(self._position)

    def _end_restart(self) -> None:
        for loop in (self._epochs, self._batches, self._batches.val_loop):
            loop.on_iteration_done()

    def _before_later_iter(self) -> None:
        if self._trainer.current_epoch > 0:
            self._data.before_iter()

    def _before_epoch(self) -> None:
        if self._progress is None:
            self._step_at_rest = self._trainer.global_step
            self._listener.at_rest(True)
        elif self._is_within_epoch():
            return
        else:
            self._listener.complete_resume()
            if self._position:
                self._data.return_to_epoch_start(self._position)
            self._progress = self._position = None
        self._data.note("at_epoch_start")
        self._counts_at_epoch_start = self._batches.state_dict()
        self._listener.before_epoch_hooks(False)

    def _before_batch(self) -> None:
        if self._position is not None:
            self._return_to_batch(self._position)
        elif self._progress is not None:
            self._repeat_epoch_hooks()
            self._listener.complete_resume()
        elif (
            self._batches.batch_progress.current.completed and self._trainer.global_step != self._step_at_rest
        ):
            self._step_at_rest = self._trainer.global_step  # until it moves, gradients are accumulating
            self._listener.at_rest(False)
        self._progress = self._position = None
        self._data.before_batch(self._batches.batch_progress.current.completed)

    def _return_to_batch(self, position: Position) -> None:
        """Takes the steps with which the epoch began, in their order."""
        is_first_epoch = self._trainer.current_epoch == 0
        if is_first_epoch:
            self._data.return_to_iter(position)
        self._counts_at_epoch_start = position.get("counts")
        if self._counts_at_epoch_start:
            self._batches.load_state_dict(self._counts_at_epoch_start)
            self._data.restore_generators(position["at_epoch_start"])
        self._repeat_epoch_hooks()
        self._epochs.load_state_dict(self._progress)
        self._end_restart()
        self._listener.complete_resume()
        if not is_first_epoch:
            self._data.return_to_iter(position)
        self._data.return_to_batch(position, self._batches.batch_progress.current.completed)
        self._data.restore_generators(position["generators"])

    def _repeat_epoch_hooks(self) -> None:
        self._listener.before_epoch_hooks(True)
        call._call_callback_hooks(self._trainer, "on_train_epoch_start")
        call._call_lightning_module_hook(self._trainer, "on_train_epoch_start")

    def _after_training(self) -> None:
        self._has_ended = True
        self._listener.at_end()

    def _after_run(self) -> None:
        if self._progress is not None:  # the run had finished, and Lightning has skipped the loop
            self._listener.after_start_hooks()
            self._listener.complete_resume(has_finished=True)
