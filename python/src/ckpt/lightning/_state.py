"""Lightning's checkpoint, and what it leaves out of the model, the optimizers and the Trainer."""

import collections
import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.trainer import call

from .._errors import IncompatibleError, log
from .._state.trainers import stopping
from .._state.trainers.compare import is_same
from .._state.trainers.groups import Groups
from .._state.trainers.model import Settings, plain_name
from .._state.trainers.wrappers import Wrappers
from .._state.values import Node, Value
from . import _pruning
from ._shards import WEIGHTS, Shards

# Keys that are stored beside those of Lightning's own checkpoint.
_MODULE_VERSIONS = "ckpt_module_versions"
_SUPPLEMENT = "ckpt_supplement"

# Any other key has been put there by a hook.
_LIGHTNINGS = {
    *("epoch", "global_step", "pytorch-lightning_version", "state_dict", "loops", "callbacks"),
    *("optimizer_states", "lr_schedulers", "hparams_name", "hparams_type", "hyper_parameters"),
    *("datamodule_hparams_name", "datamodule_hparams_type", "datamodule_hyper_parameters"),
}


class State:
    """A resume has two passes. Lightning makes the first, before the hooks of the start, as it always does.

    The second comes after those hooks, and puts back what they have changed.
    """

    def __init__(self, trainer: pl.Trainer, wrappers: Wrappers, shards: Shards | None) -> None:
        self._trainer: Any = trainer
        self._wrappers, self._shards = wrappers, shards
        # Lightning has no public way to take or to hand over a checkpoint without a path.
        self._connector = trainer._checkpoint_connector
        self._groups: list[Groups] = []
        self._settings: Settings | None = None
        self._groups_at_epoch_start: list[int] = []
        # What a resume has loaded, and the copy that hooks may change.
        self._stored: dict[str, Value] = {}
        self._handed_over: dict[str, Value] = {}
        self._supplement: dict[str, Value] = {}
        self._are_optimizers_waiting = False
        # The model's keys when Lightning loads it. Any other is made by a hook, as an average of it often is.
        self._first_keys: set[str] = set()
        wrappers.add(self._connector, "resume_start", after=self._before_model_loads)

    def capture(self, *, is_preempted: bool) -> dict[str, Value]:
        """Every rank must call it, since hooks and sharded optimizers may be collective."""
        assert self._settings
        checkpoint = self._dump()
        _drop_functions_of_schedulers(checkpoint)
        checkpoint[_MODULE_VERSIONS] = getattr(checkpoint["state_dict"], "_metadata", None)
        checkpoint[_SUPPLEMENT] = {
            "late_keys": [key for key in checkpoint["state_dict"] if plain_name(key) not in self._first_keys],
            "settings": self._settings.changes(),
            "optimizers": [groups.describe(optimizer) for groups, optimizer in self._optimizers()],
            "groups_at_epoch_start": self._groups_at_epoch_start,
            "pruning": _pruning.capture(self._trainer),
            "stopped_by": self._stopped_by(is_preempted),
        }
        return checkpoint

    def _dump(self) -> dict[str, Value]:
        with self._shards.dumping_plainly() if self._shards else contextlib.nullcontext():
            return self._connector.dump_checkpoint(weights_only=False)

    def _optimizers(self) -> list[tuple[Groups, Value]]:
        optimizers = self._trainer.optimizers
        self._groups += [
            Groups(self._trainer.lightning_module, new) for new in optimizers[len(self._groups) :]
        ]
        return list(zip(self._groups, optimizers, strict=False))

    def _stopped_by(self, is_preempted: bool) -> list[str] | None:
        callbacks = self._trainer.callbacks
        if not self._trainer.should_stop:
            return None
        if stoppers := _stoppers(callbacks):
            return stoppers
        # A Timer looks at its own state when a fit starts, so a longer max_time trains on.
        is_late = any((c.time_remaining() or 1) <= 0 for c in callbacks if isinstance(c, Timer))
        return None if is_late or is_preempted else stopping.suspects(callbacks)

    def resume(self, stored: dict[str, Value]) -> None:
        """Takes what capture gave, before Lightning restores anything."""
        stored["state_dict"] = collections.OrderedDict(stored["state_dict"])
        stored["state_dict"]._metadata = stored.pop(_MODULE_VERSIONS)  # where PyTorch reads them
        self._supplement, self._stored = stored.pop(_SUPPLEMENT, {}), stored
        self._groups_at_epoch_start = self._supplement.get("groups_at_epoch_start", [])
        if self._shards:
            self._shards.load_plainly(self._wrappers)
        self._wrappers.around(self._trainer.strategy, "load_model_state_dict", self._load_weights)
        self._wrappers.around(self._connector, "restore_optimizers", self._restore_optimizers)

    def _before_model_loads(self) -> None:
        self._first_keys = set(self._live_keys())
        if self._stored:
            self._hand_over()

    def _live_keys(self) -> dict[str, str]:
        """Maps from the keys that the model would have if no hook had compiled or wrapped a part."""
        return {plain_name(key): key for key in self._trainer.lightning_module.state_dict()}

    def _load_weights(self, load: Callable[..., None], checkpoint: dict[str, Value], strict: bool) -> None:
        live, late = self._live_keys(), set(self._supplement.get("late_keys", ()))
        weights = copy.copy(checkpoint["state_dict"])  # with its _metadata
        for key in list(weights):
            weights[live.get(plain_name(key), key)] = weights.pop(key)
        if any(key in late and plain_name(key) not in live for key in weights):
            misfits = self._trainer.lightning_module.load_state_dict(weights, strict=False)
            if not misfits.missing_keys and late.issuperset(misfits.unexpected_keys):
                return
        load(checkpoint | {"state_dict": weights}, strict=strict)

    def _hand_over(self) -> None:
        large = (*WEIGHTS, "optimizer_states", "callbacks")
        self._connector._loaded_checkpoint = self._handed_over = {
            key: copy.copy(value) if key in large else copy.deepcopy(value)
            for key, value in self._stored.items()
        }
        if self._supplement:
            model = self._trainer.lightning_module
            _pruning.fit_to_model(self._handed_over["state_dict"], model, self._supplement["pruning"])

    def _restore_optimizers(self, restore: Callable[[], None]) -> None:
        pairs = list(zip(self._optimizers(), self._supplement.get("optimizers", []), strict=False))
        self._are_optimizers_waiting = self._settings is None and any(
            groups.lacking(optimizer, described) for (groups, optimizer), described in pairs
        )
        if self._are_optimizers_waiting:
            return
        for index, ((groups, optimizer), described) in enumerate(pairs):
            groups.arrange(optimizer, described, f"optimizer_states.{index}")
        restore()
        states = self._connector._loaded_checkpoint["optimizer_states"]
        for (groups, optimizer), state in zip(self._optimizers(), states, strict=False):
            groups.note_loaded(optimizer, state)

    def before_start_hooks(self) -> None:
        if self._shards:
            self._shards.reshard()
        for groups, optimizer in self._optimizers():
            groups.rewind(optimizer)
        callbacks = self._trainer.callbacks
        # An older checkpoint does not say that the run has stopped, but its EarlyStopping does.
        stopped_by = self._supplement.get("stopped_by", (self._stored and _stoppers(callbacks)) or None)
        if stopping.stays_stopped(stopped_by, callbacks, self._trainer.global_step):
            self._trainer.should_stop = True

    def after_start_hooks(self) -> None:
        self._settings = self._settings or Settings(self._trainer.lightning_module)

    def before_epoch_hooks(self, is_repeat: bool) -> None:
        if not is_repeat:
            self._groups_at_epoch_start = [
                len(optimizer.param_groups) for optimizer in self._trainer.optimizers
            ]
            return
        for (groups, optimizer), count in zip(self._optimizers(), self._groups_at_epoch_start, strict=False):
            groups.rewind(optimizer, count)
        self._restore_supplement()

    def complete_resume(self, *, has_finished: bool) -> None:
        """In a run that has finished, the hooks of the start have not run."""
        trainer, stored = self._trainer, self._stored
        for groups, optimizer in self._optimizers():
            groups.return_to_loaded(optimizer)
        self._restore_supplement()
        now = self._dump_if_possible()
        changed = {key for key in now.keys() & stored.keys() if not is_same(now[key], stored[key])}
        if changed - _LIGHTNINGS - {type(trainer.datamodule).__qualname__}:
            self._hand_over()
            self._connector.restore_model()
            call._call_callbacks_on_load_checkpoint(trainer, self._handed_over)
        elif "state_dict" in changed or not now:  # also if precision has widened the weights after the load
            weights = self._handed_over.get(WEIGHTS[1], self._handed_over[WEIGHTS[0]])
            trainer.strategy.load_model_state_dict(self._handed_over | {"state_dict": weights}, strict=False)
        if not has_finished:
            self._check_late_keys()
        for callback in trainer.callbacks:
            state = stored["callbacks"].get(callback.state_key)
            if state and not is_same(now.get("callbacks", {}).get(callback.state_key), state):
                callback.load_state_dict(copy.deepcopy(state))
        self._connector._loaded_checkpoint = self._handed_over
        if not has_finished and (self._are_optimizers_waiting or "optimizer_states" in changed):
            for optimizer in trainer.optimizers:
                optimizer.state.clear()  # to make room on the device
            self._connector.restore_optimizers()
        if "lr_schedulers" in changed:
            self._handed_over["lr_schedulers"] = stored["lr_schedulers"]
            self._connector.restore_lr_schedulers()
        self._restore_supplement()
        self._connector._loaded_checkpoint, self._stored, self._handed_over, self._supplement = {}, {}, {}, {}

    def _check_late_keys(self) -> None:
        late = set(self._supplement.get("late_keys", ())) & self._handed_over["state_dict"].keys()
        late -= {
            f"{path}{end}"
            for path in self._supplement.get("pruning", {}).get("masked", ())
            for end in ("", "_orig", "_mask")
        }
        lacking = sorted(set(map(plain_name, late)) - self._live_keys().keys())
        if lacking and self._trainer.lightning_module.strict_loading:
            raise IncompatibleError(
                f"the model lacks {lacking[0]}, which it gained in training: make it in on_load_checkpoint"
            )

    def _restore_supplement(self) -> None:
        assert self._settings
        if self._supplement:
            with torch.enable_grad():
                _pruning.restore(self._trainer, self._supplement["pruning"])
            self._settings.restore(self._supplement["settings"])

    def _dump_if_possible(self) -> dict[str, Value]:
        try:
            return self._dump()
        except Exception:  # noqa: BLE001 (a hook may need what only a step or a validation sets)
            log.debug("Lightning has no checkpoint yet", exc_info=True)
            return {}


def parameter_names(state: Node, trainer: pl.Trainer) -> list[list[list[str]]]:
    """Returns those in each group of each optimizer of an encoded checkpoint, or else of the live ones."""
    if _SUPPLEMENT in state:
        return [optimizer["groups"] for optimizer in state[_SUPPLEMENT]["optimizers"]]
    model = trainer.lightning_module
    return [Groups(model, optimizer).describe(optimizer)["groups"] for optimizer in trainer.optimizers]


def _drop_functions_of_schedulers(checkpoint: dict[str, Value]) -> None:
    """Older releases of PyTorch list some, such as SWALR's anneal_func. The script makes them again."""
    averaging = checkpoint.get("callbacks", {}).get("StochasticWeightAveraging", {})
    for state in (*checkpoint.get("lr_schedulers", ()), averaging.get("scheduler_state")):
        if isinstance(state, dict):
            for key in [key for key, value in state.items() if inspect.isroutine(value)]:
                del state[key]


def _stoppers(callbacks: list[Any]) -> list[str]:
    return [
        type(callback).__name__
        for callback in callbacks
        if isinstance(callback, EarlyStopping)
        and (callback.stopped_epoch or callback.wait_count >= max(callback.patience, 1))
    ]
