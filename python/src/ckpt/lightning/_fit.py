"""One call of Trainer.fit: what it loads, and when and what it saves."""

import collections
import signal
from typing import Any

import lightning
import lightning.pytorch as pl
import torch

from .._engine.load import Candidate, Staged
from .._engine.session import Encoded, Outcome
from .._engine.status import Status
from .._errors import Error, IncompatibleError, Stopped, log
from .._saver import Saver, session_of
from .._schedule import Decision, Schedule, ScheduleOptions
from .._state.encode import FORMAT, encode
from .._state.replicated import Replicated
from .._state.restore import NothingToApply, read_values
from .._types import Checkpoint, Ranks
from ._loop import Loop, Position

# Keys that are stored beside those of Lightning's own checkpoint.
_POSITION = "ckpt_position"
_MODULE_VERSIONS = "ckpt_module_versions"


class Fit:
    """Rank 0 saves Lightning's checkpoint, and every rank saves its own position."""

    def __init__(
        self, trainer: pl.Trainer, saver: Saver, when: ScheduleOptions, after_validation: bool
    ) -> None:
        self._trainer, self._saver, self._session = trainer, saver, session_of(saver)
        self._schedule = Schedule(self._session, when)
        self._after_epoch = when.every is None and when.every_seconds is None
        self._after_validation = after_validation
        # Lightning has no public way to take or to hand over a checkpoint without a path.
        self._connector = trainer._checkpoint_connector
        self._loop = Loop(trainer, self._at_rest, self._at_end)
        self._users_handler = signal.getsignal(signal.SIGTERM)

        self._resumed: Checkpoint | None = None
        self._loaded: dict[str, Any] = {}
        self._position: Position | None = None
        self._validated_step: int | None = None
        self._older_metrics: dict[str, object] = {}

    def load(self) -> None:
        """Leaves the newest checkpoint where Lightning restores from."""
        self._loop.attach()
        self._resumed = self._session.load(self._stage, None)
        if self._resumed:
            self._connector._loaded_checkpoint = self._loaded

    def _stage(self, candidate: Candidate) -> Staged:
        ranks = self._saver.ranks
        first = candidate.values(0)
        if not isinstance(first, dict) or first.get("format") != FORMAT or _POSITION not in first["state"]:
            raise IncompatibleError("it was not saved by ckpt.lightning, or needs a newer release of ckpt")
        loaded = read_values(candidate, first, lambda key: key != _POSITION)
        loaded["state_dict"] = collections.OrderedDict(loaded["state_dict"])
        loaded["state_dict"]._metadata = loaded.pop(_MODULE_VERSIONS)  # where PyTorch reads them

        self._loaded, self._position = loaded, None
        if candidate.world_size == ranks.world_size:
            own = candidate.values(ranks.rank) if ranks.rank else first
            found = read_values(candidate, own, lambda key: key == _POSITION)
            self._position = found[_POSITION]
        return NothingToApply()

    def prepare(self) -> None:
        """Runs once Lightning has restored the model, and before it restores the rest."""
        # A value that cannot be stored is better refused now than after hours of training.
        self._encode_alone({"hyper_parameters": dict(self._trainer.lightning_module.hparams)})
        if not self._resumed:
            return
        if self._trainer.ckpt_path is not None:
            # Otherwise a job that names its starting point would go back there at every restart.
            log.warning(
                "resuming from step %d in %s, and not from %s",
                self._resumed.step,
                self._saver.root,
                self._trainer.ckpt_path,
            )
            self._connector._loaded_checkpoint = self._loaded
            self._connector.restore_model()
            self._connector.restore_datamodule()
            self._connector.restore_callbacks()
        self._loop.resume(self._loaded["loops"]["fit_loop"], self._position)
        if self._position is None:
            log.warning(
                "%d rank(s) saved and %d resume, so the epoch starts over, with new random numbers",
                self._resumed.world_size,
                self._saver.ranks.world_size,
            )
        self._loaded = {}

    def start(self) -> None:
        """Runs before the first epoch."""
        if self._resumed and self._resumed.step != self._trainer.global_step:
            raise Error(f"Lightning {lightning.__version__} has not resumed from step {self._resumed.step}")
        self._schedule.start_from(self._trainer.global_step)
        self._loop.start()
        # Lightning's own handler stops the ranks at different steps, and saves nothing.
        self._schedule.sigterm.catch(also_call=self._users_handler)

    def note_validation(self) -> None:
        self._validated_step = self._trainer.global_step

    def _at_rest(self, ends_epoch: bool) -> None:
        step = self._trainer.global_step
        is_validated = self._after_validation and self._validated_step == step
        decision = self._schedule.decide(step, wants_save=is_validated or (ends_epoch and self._after_epoch))
        if decision is Decision.STOP:
            self._schedule.finish(step, self._save)
            raise Stopped(step)
        if decision is Decision.SAVE:
            self._schedule.save_and_go_on(step, self._save)
        self._older_metrics = dict(self._trainer.callback_metrics)

    def _at_end(self) -> None:
        self._schedule.save_last(self._trainer.global_step, self._save)

    def _save(self, background: bool) -> Outcome:
        trainer = self._trainer
        # Lightning keeps each metric's last value. An old one could make worse weights the best.
        metrics = {
            name: value
            for name, value in trainer.callback_metrics.items()
            if value is not self._older_metrics.get(name) and torch.as_tensor(value).numel() == 1
        }
        status = Status(trainer.global_step, self._loop.completed_epochs(), metrics)
        return self._session.save(self._encode, status, background=background)

    def _encode(self) -> Encoded:
        # Every rank takes the checkpoint, since hooks and sharded optimizers may be collective.
        checkpoint = self._connector.dump_checkpoint(weights_only=False)
        own = {_POSITION: self._loop.position(checkpoint["loops"]["fit_loop"])}
        if self._saver.ranks.rank > 0:
            encoded = encode(own, self._saver.ranks, allow_pickle=self._session.allow_pickle)
            return Encoded(encoded.blocks, encoded.values)
        checkpoint[_MODULE_VERSIONS] = getattr(checkpoint["state_dict"], "_metadata", None)
        return self._encode_alone({key: Replicated(value) for key, value in checkpoint.items()} | own)

    def _encode_alone(self, state: dict[str, Any]) -> Encoded:
        return encode(state, Ranks(), allow_pickle=self._session.allow_pickle)

    def close(self) -> None:
        """Returns once every save is in the store."""
        self._loop.detach()
        self._schedule.sigterm.release()
        self._saver.close()
