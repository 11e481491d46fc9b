"""One rank's random generators and place in its training data.

Lightning saves neither generators nor the place in a plain DataLoader, and has no public
way to its iterators, so this file uses the loop's private members.
"""

import copy
from typing import Any

import lightning.pytorch as pl
import torch

from .._errors import Error
from .._state import global_generators
from .._state.trainers import randomness
from .._state.trainers.compare import is_same
from .._state.trainers.samplers import Samplers
from .._state.trainers.wrappers import Wrappers
from .._state.values import Node, Value

# What a rank stores for itself. Keys that are read with get are missing in older checkpoints.
Position = dict[str, Any]

# The generators at those moments, and the state of some objects then.
_NOTES = (
    "at_setup",
    "at_epoch_start",
    "at_iter",
    "at_first_batch",
    "datamodule_at_iter",
    "samplers_at_iter",
    "loaders_at_first_batch",
)


class Data:
    """Notes what fixes an epoch's order, and after a resume goes the same way to the saved batch."""

    def __init__(self, trainer: pl.Trainer, wrappers: Wrappers) -> None:
        self._trainer = trainer
        self._epochs: Any = trainer.fit_loop
        self._workers, self._samplers = randomness.Workers(wrappers), Samplers()
        self._notes: Position = {"cycles": {}} | dict.fromkeys(_NOTES)
        self._loaders_before_prefetch: list[Any] | None = None

    @property
    def _loaders(self) -> list[Any]:
        return list(self._epochs._combined_loader.flattened)

    @property
    def _plain_loaders(self) -> list[Any]:
        return [loader for loader in self._loaders if not hasattr(loader, "load_state_dict")]

    def note(self, moment: str) -> None:
        self._notes[moment] = randomness.capture(self._loaders)

    def set_up(self, make_loaders: Any, position: Position | None) -> None:  # noqa: ANN401
        """Calls train_dataloader, if that is due. After a resume it sees what it saw the last time."""
        epochs = self._epochs.epoch_progress.current
        before, counts = self._epochs._combined_loader, epochs.state_dict()
        if before is not None and not self._epochs._should_reload_train_dl:
            make_loaders()
            return
        if before is None and position and position.get("at_setup"):
            global_generators.restore(position["at_setup"])
            epochs.processed = epochs.completed = position["reloaded_at"]
        self._notes["at_setup"] = global_generators.capture()
        try:
            make_loaders()
        finally:
            epochs.load_state_dict(counts)
        if before is None and position:
            # Lightning counts reload_dataloaders_every_n_epochs from the restart.
            self._epochs._last_train_dl_reload_epoch = position["reloaded_at"]

    def before_iter(self) -> None:
        for loader in self._loaders:
            self._workers.before_iter(loader, self._trainer.current_epoch)
        self.note("at_iter")
        self._notes["samplers_at_iter"] = self._samplers.changes(self._plain_loaders)
        self._notes |= {"datamodule_at_iter": self._datamodule_state(), "cycles": {}}

    def before_batch(self, done: int) -> None:
        combined, is_sized = self._epochs._combined_loader, self._epochs._data_fetcher.length is not None
        if done == 0 or self._notes["at_first_batch"] is None:
            self.note("at_first_batch")
            may_be_read_again = self._plain_loaders or any(
                getattr(x, "num_workers", 0) for x in self._loaders
            )
            states = combined._state_dicts() if may_be_read_again else []
            self._notes["loaders_at_first_batch"] = copy.deepcopy(states)
        elif is_sized and len(self._loaders) > 1:
            # A shorter loader starts over now, in a new order. Only its last start matters.
            for index, loader in enumerate(self._loaders):
                if done % max(len(loader), 1) == 0:
                    self._notes["cycles"][index] = done, randomness.capture(self._loaders)
        if not is_sized:
            # Lightning reads such a loader one batch ahead. Its state is now that after the coming batch.
            self._loaders_before_prefetch = copy.deepcopy(combined._state_dicts())

    def position(self, loaders: list[Any], is_mid_epoch: bool) -> Position:
        """loaders is what Lightning's checkpoint holds of the loaders that have a state."""
        if is_mid_epoch and self._loaders_before_prefetch is not None:
            loaders = self._loaders_before_prefetch
        validation = self._epochs.epoch_loop.val_loop._combined_loader
        return self._notes | {
            "generators": randomness.capture(self._loaders),
            "loaders": loaders,
            "reloaded_at": self._epochs._last_train_dl_reload_epoch,
            "samplers": None if is_mid_epoch else self._samplers.changes(self._plain_loaders),
            # A training_step that takes dataloader_iter reads as many batches as it likes.
            "fetched": self._epochs._data_fetcher.fetched,
            "datamodule": self._datamodule_state(),
            "workers_have_drawn": self._workers.have_drawn,
            "validating": None
            if validation is None
            else any(map(randomness.is_running, validation.flattened)),
        }

    def resume(self, position: Position) -> None:
        self._workers.resume(position.get("workers_have_drawn", False))
        if position.get("validating") is None:
            return
        # Making the loaders and starting their workers draws numbers, which the next validation must not.
        validation = self._epochs.epoch_loop.val_loop
        self._trainer.validating = True
        validation.setup_data()
        self._trainer.training = True
        if position["validating"] and validation._combined_loader is not None:
            for loader in validation._combined_loader.flattened:
                randomness.start(loader)

    def return_to_epoch_start(self, position: Position) -> None:
        self._epochs._combined_loader._load_state_dicts(position["loaders"])
        stateful = [loader for loader in self._loaders if hasattr(loader, "load_state_dict")]
        for loader, state in zip(stateful, position["loaders"], strict=False):
            if isinstance(state, dict) and "_iterator_finished" in state:
                # A StatefulDataLoader's next iterator is that of the old epoch, so it is used up
                # here. One that is marked as finished would also start the new epoch, too early.
                loader.load_state_dict(state | {"_iterator_finished": False})
                iter(loader)
        self._restore_datamodule(position.get("datamodule"))
        self._samplers.restore(self._plain_loaders, position.get("samplers"))
        self.restore_generators(position["generators"])

    def return_to_iter(self, position: Position) -> None:
        """Makes the interrupted epoch's iterator."""
        self._notes |= {key: position[key] for key in self._notes if key in position}
        for loader in self._loaders:
            self._workers.before_iter(loader, self._trainer.current_epoch)
        if self._trainer.current_epoch == 0:
            # Starting persistent workers draws a number, as it did the first time.
            self._epochs._combined_loader.reset()
        self._epochs._combined_loader._load_state_dicts(self._states_to_start_from(position)[0])
        self._restore_datamodule(position.get("datamodule_at_iter"))
        self._samplers.restore(self._plain_loaders, position.get("samplers_at_iter"))
        self.restore_generators(position["at_iter"])
        iter(self._epochs._data_fetcher)

    def return_to_batch(self, position: Position, done: int) -> None:
        fetcher, combined = self._epochs._data_fetcher, self._epochs._combined_loader
        batches = getattr(fetcher, "iterator_wrapper", fetcher)
        if batches is not fetcher:
            done = position.get("fetched", done)
        states, must_read = self._states_to_start_from(position)
        if not must_read:
            fetcher.fetched += done
            return
        if states and fetcher.length is None:  # they were taken after the first batch was read ahead
            combined._load_state_dicts(states)
            for index, loader in enumerate(self._loaders):
                if hasattr(loader, "load_state_dict"):
                    combined._iterator.iterators[index] = iter(loader)
        generators = {0: position["at_first_batch"]} | dict(position.get("cycles", {}).values())
        for batch in range(done):
            if batch in generators:
                self.restore_generators(generators[batch])
            if next(batches, None) is None:
                raise Error(f"the checkpoint is {done} batches into an epoch, and the loader has fewer")
        self._restore_datamodule(position.get("datamodule"))

    def _states_to_start_from(self, position: Position) -> tuple[list[Any], bool]:
        """Also returns whether the epoch must be read again, since no state holds the place."""
        first = position.get("loaders_at_first_batch")
        streams = (
            isinstance(getattr(x, "dataset", None), torch.utils.data.IterableDataset) for x in self._loaders
        )
        if first and (self._plain_loaders or (self._workers.have_drawn and not any(streams))):
            return first, True
        return position["loaders"], not position["loaders"]

    def restore_generators(self, state: Node) -> None:
        randomness.restore(self._loaders, state)
        if "loaders" in state:  # an older checkpoint lists only the generators that shuffle
            owners = [
                owner
                for loader in self._plain_loaders
                for batches in [getattr(loader, "batch_sampler", None)]
                for owner in (loader, getattr(loader, "sampler", None), getattr(batches, "sampler", None))
                if isinstance(getattr(owner, "generator", None), torch.Generator)
            ]
            for owner, saved in zip(owners, state["loaders"], strict=False):
                owner.generator.set_state(saved)  # type: ignore[union-attr]

    def _datamodule_state(self) -> Value:
        """Lightning stores only rank 0's. If a loader has a state, this one may well be a copy of that."""
        datamodule = self._trainer.datamodule  # type: ignore[attr-defined]
        if datamodule is None or len(self._plain_loaders) < len(self._loaders):
            return None
        try:
            return copy.deepcopy(datamodule.state_dict())
        except AttributeError:  # its state begins with the first batch
            return None

    def _restore_datamodule(self, state: Value) -> None:
        if state and not is_same(self._datamodule_state(), state):
            self._trainer.datamodule.load_state_dict(copy.deepcopy(state))  # type: ignore[attr-defined]
