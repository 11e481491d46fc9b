"""Finds the points of Lightning's loop from which training can go on exactly, and returns to them.

Lightning's own hooks are not such points. After on_train_batch_end come the module's hook,
validation and plateau schedulers, and after on_train_epoch_end more of those. Nor does
Lightning save random generators, or the place in a plain DataLoader. So this file wraps
private methods of the loop, and is the only one that does.
"""

import copy
from collections.abc import Callable
from typing import Any

import lightning
import lightning.pytorch as pl
import torch

from .._errors import Error
from .._state import global_generators
from .._state.values import Node

# One rank's random generators and place in its data.
Position = dict[str, Any]


class Loop:
    """Calls at_rest(ends_epoch) between epochs and between optimizer steps, and at_end after training."""

    def __init__(
        self, trainer: pl.Trainer, at_rest: Callable[[bool], None], at_end: Callable[[], None]
    ) -> None:
        self._trainer, self._at_rest, self._at_end = trainer, at_rest, at_end
        self._epochs: Any = trainer.fit_loop
        self._batches: Any = trainer.fit_loop.epoch_loop
        self._wrapped: list[tuple[object, str]] = []
        self._step_at_rest = 0
        self._has_ended = False
        # The generators when this epoch's iterator was made and first used, which fix its order.
        self._at_iter: Node = None
        self._at_first_batch: Node = None
        self._loaders_before_prefetch: list[Any] | None = None
        # What a resume has still to put back.
        self._progress: Node = None
        self._position: Position | None = None

    def attach(self) -> None:
        # The first epoch's iterator is made right after this call, and the later ones in on_run_start.
        self._wrap(self._epochs, "_load_combined_loader_states", after=self._note_iter)
        self._wrap(self._batches, "on_run_start", before=self._before_later_iter)
        self._wrap(self._epochs, "on_advance_start", before=self._before_epoch)
        self._wrap(self._batches, "advance", before=self._before_batch)
        self._wrap(self._epochs, "on_run_end", after=self._after_training)

    def _wrap(
        self,
        loop: object,
        name: str,
        before: Callable[[], None] = lambda: None,
        after: Callable[[], None] = lambda: None,
    ) -> None:
        method = getattr(loop, name, None)
        if method is None:
            raise Error(
                f"ckpt.lightning does not work with Lightning {lightning.__version__}, which lacks {name}"
            )

        def wrapper(*args: object, **kwargs: object) -> None:
            before()
            method(*args, **kwargs)
            after()

        setattr(loop, name, wrapper)
        self._wrapped.append((loop, name))

    def detach(self) -> None:
        while self._wrapped:
            delattr(*self._wrapped.pop())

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
        is_mid_epoch = self._is_within_epoch() or self._has_cut_epoch_short()
        if is_mid_epoch and self._loaders_before_prefetch is not None:
            loaders = self._loaders_before_prefetch
        return {
            "generators": self._capture_generators(),
            "at_iter": self._at_iter,
            "at_first_batch": self._at_first_batch,
            "loaders": loaders,
            "reloaded_at": self._epochs._last_train_dl_reload_epoch,
        }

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
            self._epochs._restart_stage = stage  # the hooks of the epoch's start have run

    def _end_restart(self) -> None:
        for loop in (self._epochs, self._batches, self._batches.val_loop):
            loop.on_iteration_done()

    def _note_iter(self) -> None:
        self._at_iter = self._capture_generators()

    def _before_later_iter(self) -> None:
        if self._trainer.current_epoch > 0:
            self._note_iter()

    def _before_epoch(self) -> None:
        if self._position is None:
            self._step_at_rest = self._trainer.global_step
            self._at_rest(True)
            return
        # Lightning counts reload_dataloaders_every_n_epochs from the restart.
        self._epochs._last_train_dl_reload_epoch = self._position["reloaded_at"]
        if not self._is_within_epoch():
            self._return_to_epoch_start(self._position)
            self._position = None

    def _before_batch(self) -> None:
        fetcher = self._epochs._data_fetcher
        if self._position is not None:
            self._return_to_batch(self._position)
            self._position = None
        elif self._batches.batch_progress.current.completed == 0 or self._at_first_batch is None:
            self._at_first_batch = self._capture_generators()
        elif self._trainer.global_step != self._step_at_rest:  # otherwise gradients are accumulating
            self._step_at_rest = self._trainer.global_step
            self._at_rest(False)
        if fetcher.length is None:
            # Lightning reads such a loader one batch ahead. Its state is now that after the coming batch.
            self._loaders_before_prefetch = copy.deepcopy(self._epochs._combined_loader._state_dicts())

    def _after_training(self) -> None:
        self._has_ended = True
        self._at_end()

    def _return_to_epoch_start(self, position: Position) -> None:
        loaders = self._epochs._combined_loader
        loaders._load_state_dicts(position["loaders"])
        stateful = [loader for loader in loaders.flattened if hasattr(loader, "load_state_dict")]
        for loader, state in zip(stateful, position["loaders"], strict=False):
            if isinstance(state, dict) and "_iterator_finished" in state:
                # A StatefulDataLoader's next iterator is that of the old epoch, so it is used up
                # here. One that is marked as finished would also start the new epoch, too early.
                loader.load_state_dict(state | {"_iterator_finished": False})
                iter(loader)
        self._restore_generators(position["generators"])

    def _return_to_batch(self, position: Position) -> None:
        self._epochs.load_state_dict(self._progress)
        self._end_restart()
        fetcher, loaders = self._epochs._data_fetcher, self._epochs._combined_loader
        done = self._batches.batch_progress.current.completed
        self._at_iter, self._at_first_batch = position["at_iter"], position["at_first_batch"]

        if self._trainer.current_epoch == 0:
            loaders.reset()  # starting persistent workers draws a number, as it did the first time
        loaders._load_state_dicts(position["loaders"])
        self._restore_generators(self._at_iter)
        iter(fetcher)
        if position["loaders"]:
            fetcher.fetched += done
        else:
            self._restore_generators(self._at_first_batch)
            for _ in range(done):
                if next(fetcher, None) is None:
                    raise Error(f"the checkpoint is {done} batches into an epoch, and the loader has fewer")
        self._restore_generators(position["generators"])

    def _loader_generators(self) -> list[torch.Generator]:
        """Returns those that plain loaders shuffle with. A loader with state saves its own."""
        found = []
        for loader in self._epochs._combined_loader.flattened:
            if not hasattr(loader, "load_state_dict"):
                batched = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
                for owner in (loader, getattr(loader, "sampler", None), batched):
                    found.append(getattr(owner, "generator", None))
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _capture_generators(self) -> Node:
        own = [generator.get_state() for generator in self._loader_generators()]
        return {"global": global_generators.capture(), "loaders": own}

    def _restore_generators(self, state: Node) -> None:
        global_generators.restore(state["global"])
        for generator, saved in zip(self._loader_generators(), state["loaders"], strict=False):
            generator.set_state(saved)
