"""What the Trainer's folder leaves out, and a resume that puts all of it back.

The Trainer has no hooks for loading, so this file wraps private methods.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from .._errors import UsageError, log
from .._state.trainers import stopping
from .._state.trainers.groups import Groups, Unaveraged
from .._state.trainers.model import Settings, gradients_of, restore_gradients
from .._state.trainers.wrappers import Wrappers
from .._state.values import Value
from . import _files
from ._callback_states import CallbackStates
from ._data import Data, Position, guess_position, has_length
from ._weights import Weights

PRIVATE_MEMBERS = (
    *("_load_from_checkpoint", "_load_best_model", "_load_optimizer_and_scheduler", "_load_rng_state"),
    *("_load_callback_state", "_maybe_log_save_evaluate", "_save_checkpoint"),
)


class State:
    """A resume has two passes. The first comes before the callbacks' hooks of the start.

    The second comes after those hooks, and in mid-epoch after on_epoch_begin too. It puts back
    what they have changed. Under FSDP and DeepSpeed, weights and optimizer are left to the Trainer.
    """

    def __init__(self, trainer: Trainer, wrappers: Wrappers, allow_pickle: bool) -> None:
        self._trainer: Value = trainer
        self._wrappers, self._allow_pickle = wrappers, allow_pickle
        self.data = Data(trainer, wrappers)
        self._weights, self._callbacks = Weights(trainer), CallbackStates(trainer)
        self.has_finished = False  # whether the resumed run had reached its end, or had stopped early
        self._settings: Settings | None = None
        self._unaveraged: Unaveraged | None = None
        self._groups_at_epoch_start: int | None = None
        self._steps_per_epoch, self._has_length = 0, True
        # The loss since it was last logged. After a resume it waits here for the next batch's.
        self._running_loss: torch.Tensor | None = None

        # What a resume has still to put back.
        self._folder: Path | None = None
        self._shared: dict[str, Value] = {}
        self._own: dict[str, Value] = {}
        self._place, self._step = (0, 0), 0
        self._is_optimizer_waiting = False
        self._position: Position | None = None
        self._load_generators = trainer._load_rng_state
        self._load_again: dict[str, Callable[[], None]] = {}

        wrappers.around(trainer, "set_initial_training_values", self._note_epoch_length)
        wrappers.around(trainer, "_load_from_checkpoint", self._load_model)
        wrappers.around(trainer, "_load_best_model", self._load_best)
        wrappers.around(trainer, "_load_optimizer_and_scheduler", self._load_optimizer)
        wrappers.around(trainer, "_load_callback_state", self._after_trainer_state)
        wrappers.around(trainer, "_load_rng_state", lambda *_: None)

    @functools.cached_property
    def is_whole(self) -> bool:
        trainer = self._trainer
        is_sharded = (
            trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.args.device.type == "xla"
        )
        return not is_sharded and not any(hasattr(p, "placements") for p in trainer.model.parameters())

    @functools.cached_property
    def _groups(self) -> Groups:
        return Groups(self._trainer.model, self._trainer.optimizer)

    def _note_epoch_length(
        self, method: Callable[..., Value], args: object, loader: Value, *rest: object
    ) -> Value:
        values = method(args, loader, *rest)
        self._steps_per_epoch, self._has_length = values[1], has_length(loader)
        return values

    def _batching(self) -> list[int]:
        args = self._trainer.args
        sizes = [
            args.world_size,
            self._trainer.get_total_train_batch_size(args),
            args.gradient_accumulation_steps,
        ]
        return [*sizes, self._steps_per_epoch * self._has_length]

    def write(self, folder: Path, running_loss: torch.Tensor, *, has_stopped_early: bool) -> None:
        """Adds this rank's files to the folder that the Trainer has written."""
        trainer = self._trainer
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(self._capture_own(running_loss), folder / _files.rank_file(trainer.args.process_index))
        if not trainer.args.should_save:
            return
        shared = self._capture_shared()
        if has_stopped_early and not self._callbacks.has_run_out_of_patience():
            shared["stopped_by"] = stopping.suspects(trainer.callback_handler.callbacks)
        if self.is_whole:
            shared["weights"] = self._weights.left_out_of(folder)
        torch.save(shared, folder / _files.SHARED_FILE)

    def _capture_own(self, running_loss: torch.Tensor) -> dict[str, Value]:
        trainer = self._trainer
        return {
            "position": self.data.position(),
            "callbacks": self._callbacks.exported(),
            "loss": (running_loss.detach(), trainer._total_loss_scalar, trainer._globalstep_last_logged),
            # A pass over a stream may end between two optimizer steps.
            "gradients": gradients_of(trainer.model) if self.is_whole else {},
            "unaveraged": self._unaveraged.capture([trainer.optimizer]) if self._unaveraged else {},
        }

    def _capture_shared(self) -> dict[str, Value]:
        shared = {"batching": self._batching(), "callbacks": self._callbacks.state_dicts()}
        if not self._settings:
            return shared
        return shared | {
            "settings": self._settings.changes(),
            "optimizer": self._groups.describe(self._trainer.optimizer),
            "groups_at_epoch_start": self._groups_at_epoch_start,
        }

    def check(self) -> None:
        """Raises UsageError for what would be saved and then not load."""
        trainer = self._trainer
        parts = {"callbacks": {**self._callbacks.exported(), **self._callbacks.state_dicts()}}
        if self.is_whole:
            parts |= {
                "optimizer": trainer.optimizer.state_dict(),
                "scheduler": trainer.lr_scheduler.state_dict(),
            }
        refusals = [
            found
            for path, part in parts.items()
            for found in _files.unreadable(part, path, self._allow_pickle)
        ]
        if refusals and not self._allow_pickle:
            refusals[-1] += "\nConvert these to plain values, or pass allow_pickle=True."
        if refusals := [*self._callbacks.refusals(), *refusals]:
            raise UsageError("the state cannot be saved:\n  " + "\n  ".join(refusals))

    def _read_shared(self, folder: Path) -> dict[str, Value]:
        file = folder / _files.SHARED_FILE
        return _files.read(file, self._allow_pickle, mmap=True) if file.is_file() else {}

    def _open(self, folder: str) -> None:
        if self._folder is None:
            self._folder = Path(folder)
            self._shared = self._read_shared(self._folder)

    def _load_model(self, load: Callable[..., None], folder: str, *args: object) -> None:
        self._open(folder)
        theirs = functools.partial(load, folder, *args)
        if not self.is_whole:
            theirs()
            return
        self._load_again["model"] = lambda: self._weights.load(
            Path(folder), self._shared.get("weights"), theirs
        )
        self._load_again["model"]()

    def _load_best(self, load: Callable[[], None]) -> None:
        if self.is_whole:
            folder = Path(self._trainer.state.best_model_checkpoint)
            self._weights.load(folder, self._read_shared(folder).get("weights"), load)
        else:
            load()

    def _load_optimizer(self, load: Callable[[str | None], None], folder: str | None) -> None:
        if folder is None or not self.is_whole:
            load(folder)
            return
        trainer, file = self._trainer, Path(folder, "optimizer.pt")
        self._load_again["optimizer"] = functools.partial(self._load_optimizer, load, folder)
        if "optimizer" in self._shared:
            if self._settings is None and self._groups.lacking(trainer.optimizer, self._shared["optimizer"]):
                self._is_optimizer_waiting = True  # for the hook that makes those parameters
                return
            self._groups.arrange(trainer.optimizer, self._shared["optimizer"], "optimizer")
        is_own_way = type(trainer)._load_optimizer_and_scheduler is not Trainer._load_optimizer_and_scheduler
        if is_own_way or not file.is_file():
            load(folder)
            self._groups.note_loaded(trainer.optimizer, {})
            return
        # As in the Trainer, several ranks spare the host's memory, and one spares the device's.
        is_direct = trainer.args.world_size > 1 and trainer.args.device.type != "cpu"
        state = _files.read(file, self._allow_pickle, str(trainer.args.device) if is_direct else "cpu")
        trainer.optimizer.state.clear()
        trainer.optimizer.load_state_dict(state)
        self._groups.note_loaded(trainer.optimizer, state)
        trainer.lr_scheduler.load_state_dict(_files.read(Path(folder, "scheduler.pt"), self._allow_pickle))

    def _after_trainer_state(self, load_callbacks: Callable[[], None]) -> None:
        """Runs just before the Trainer works out its epoch, and the steps to skip, from the global step."""
        trainer, state = self._trainer, self._trainer.state
        callbacks = trainer.callback_handler.callbacks
        last = callbacks[-1]
        load_callbacks()
        callbacks.sort(key=lambda callback: callback is last)  # ours, which must see what the others decide
        self._own = self._read_own()
        for callback in callbacks:  # the Trainer fails to save one that is new
            if isinstance(callback, ExportableState):
                state.stateful_callbacks.setdefault(type(callback).__name__, callback.state())

        if position := self._own.get("position"):
            epoch, steps = position["epoch"], position["steps"]
        elif self._has_length:
            epoch, steps = divmod(state.global_step, self._steps_per_epoch)
        else:  # the Trainer takes a pass over a stream to have max_steps
            epoch, steps = int(state.epoch), round(state.epoch % 1 * state.max_steps)
        if steps and trainer.args.ignore_data_skip:
            log.warning("the epoch starts over, as ignore_data_skip asks")
        self._place = epoch, 0 if trainer.args.ignore_data_skip else min(steps, self._steps_per_epoch - 1)
        self._step, state.global_step = state.global_step, epoch * self._steps_per_epoch + self._place[1]

    def _read_own(self) -> dict[str, Value]:
        if not self._folder or not self._shared:
            return {"callbacks": self._callbacks.exported_by_trainer()}
        is_alike = self._shared["batching"] == self._batching()
        file = self._folder / _files.rank_file(self._trainer.args.process_index if is_alike else 0)
        own: dict[str, Value] = _files.read(file, self._allow_pickle)
        if not is_alike:
            log.warning(
                "the ranks or the batches have changed, so the place in the data is worked out from the step"
            )
            del own["position"], own["gradients"]
        return own

    def before_start_hooks(self) -> None:
        if self.is_whole:
            self._unaveraged = Unaveraged(self._trainer.model) if self._trainer.args.process_index else None
            self._weights.start()
            self._groups.rewind(self._trainer.optimizer)
        if self._own:
            self._trainer.state.global_step = self._trainer._globalstep_last_logged = self._step
            self._restore_callbacks()

    def after_start_hooks(self) -> None:
        trainer = self._trainer
        self._settings = Settings(trainer.model) if self.is_whole else None
        if not self._own:
            return
        self._load_generators(str(self._folder))  # it knows more kinds of devices
        batches_a_step = trainer.args.gradient_accumulation_steps
        position = self._own.get("position") or guess_position(
            *self._place, batches_a_step, self.data.generators()
        )
        self._position = position | {"steps": self._place[1]}
        self.has_finished = self._had_finished()
        if not self._place[1] or self.has_finished:
            self._complete_resume()
            self.data.resume(self._position | {"steps": 0})
            self._position = None
        else:
            self.data.resume(self._position)

    def _had_finished(self) -> bool:
        self._restore_callbacks()
        if self._callbacks.has_run_out_of_patience():
            log.warning(
                "the run stopped early at step %d, and stays stopped; to train on, give it more patience",
                self._step,
            )
            return True
        callbacks = self._trainer.callback_handler.callbacks
        is_stopped = stopping.stays_stopped(self._shared.get("stopped_by"), callbacks, self._step)
        return is_stopped or self._step >= self._trainer.state.max_steps

    def before_epoch_hooks(self) -> None:
        optimizer = self._trainer.optimizer
        if self._position is None:
            self._groups_at_epoch_start = len(optimizer.param_groups) if self.is_whole else None
            self.data.before_epoch_hooks()
        elif self._settings:
            self._groups_at_epoch_start = self._shared.get("groups_at_epoch_start")
            self._groups.rewind(optimizer, self._groups_at_epoch_start)
            self._settings.restore(self._shared.get("settings", {}))

    def after_epoch_hooks(self) -> None:
        position, self._position = self._position, None
        if position is None:
            self.data.before_iter()
        else:
            self._complete_resume()
            self.data.go_on_from(position)

    def _restore_callbacks(self) -> None:
        self._callbacks.restore(self._own["callbacks"], self._shared.get("callbacks", {}))

    def _complete_resume(self) -> None:
        trainer = self._trainer
        if self._settings:
            self._groups.return_to_loaded(trainer.optimizer)
            if self._is_optimizer_waiting or any(map(_acts_at_a_start, trainer.callback_handler.callbacks)):
                for load in list(self._load_again.values()):
                    load()
            self._settings.restore(self._shared.get("settings", {}))
            restore_gradients(trainer.model, self._own.get("gradients", {}))
        if self._unaveraged:
            self._unaveraged.restore([trainer.optimizer], self._own.get("unaveraged", {}))
        self._restore_callbacks()
        if "loss" in self._own:
            self._running_loss, trainer._total_loss_scalar, trainer._globalstep_last_logged = self._own[
                "loss"
            ]
            self._wrappers.around(trainer, "training_step", self._add_running_loss)
        self._shared, self._own, self._load_again = {}, {}, {}

    def _add_running_loss(
        self, step: Callable[..., torch.Tensor], /, *args: object, **kwargs: object
    ) -> Value:
        loss = step(*args, **kwargs)
        running, self._running_loss = self._running_loss, None
        return loss if running is None else running.to(loss.device) + loss

    def mean_loss(self) -> float:
        """Returns what Trainer.train reports, for a run that had finished."""
        total = self._trainer._total_loss_scalar + float(self._running_loss or 0)
        return float(total / max(self._trainer.state.global_step, 1))


def _acts_at_a_start(callback: TrainerCallback) -> bool:
    return bool(stopping.suspects([callback])) and any(
        getattr(type(callback), hook, None) is not getattr(TrainerCallback, hook)
        for hook in ("on_train_begin", "on_epoch_begin")
    )
