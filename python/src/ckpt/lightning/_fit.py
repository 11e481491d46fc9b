"""One call of Trainer.fit: what it loads, and when and what it saves."""

import collections
import signal
import time
from typing import Any

import lightning
import lightning.pytorch as pl
import torch

from .._engine.load import Candidate, Staged
from .._engine.session import Encoded
from .._engine.status import Status
from .._errors import Error, IncompatibleError, Stopped, log
from .._saver import Saver, session_of
from .._state.encode import FORMAT, encode
from .._state.objects import Replicated
from .._state.plugin import NothingToApply, Sigterm, read_values
from .._types import Checkpoint, Ranks
from ._loop import Loop, Position

# Keys that are stored beside those of Lightning's own checkpoint.
_POSITION = "ckpt_position"
_MODULE_VERSIONS = "ckpt_module_versions"


class Fit:
    """Rank 0 saves Lightning's checkpoint, and every rank saves its own position."""

    def __init__(
        self,
        trainer: pl.Trainer,
        saver: Saver,
        every: int | None,
        every_seconds: float | None,
        after_validation: bool,
    ) -> None:
        self._trainer, self._saver = trainer, saver
        self._every, self._every_seconds, self._after_validation = every, every_seconds, after_validation
        # Lightning has no public way to take or to hand over a checkpoint without a path.
        self._connector = trainer._checkpoint_connector
        self._loop = Loop(trainer, self._at_rest, self._at_end)
        self._sigterm = Sigterm()
        self._users_handler = signal.getsignal(signal.SIGTERM)

        self._resumed: Checkpoint | None = None
        self._loaded: dict[str, Any] = {}
        self._position: Position | None = None
        self._saved_step = 0
        self._saved_at = time.monotonic()
        self._validated_step: int | None = None
        self._older_metrics: dict[str, object] = {}

    def load(self) -> None:
        """Leaves the newest checkpoint where Lightning restores from."""
        self._loop.attach()
        self._resumed = session_of(self._saver).load(self._stage, None)
        if self._resumed:
            self._connector._loaded_checkpoint = self._loaded

    def _stage(self, candidate: Candidate) -> Staged:
        ranks, allow_pickle = self._saver.ranks, session_of(self._saver).allow_pickle
        first = candidate.values(0)
        if not isinstance(first, dict) or first.get("format") != FORMAT or _POSITION not in first["state"]:
            raise IncompatibleError("it was not saved by ckpt.lightning, or needs a newer release of ckpt")
        loaded = read_values(candidate, first, lambda key: key != _POSITION, allow_pickle=allow_pickle)
        loaded["state_dict"] = collections.OrderedDict(loaded["state_dict"])
        loaded["state_dict"]._metadata = loaded.pop(_MODULE_VERSIONS)

        self._loaded, self._position = loaded, None
        if candidate.world_size == ranks.world_size:
            own = candidate.values(ranks.rank) if ranks.rank else first
            found = read_values(candidate, own, lambda key: key == _POSITION, allow_pickle=allow_pickle)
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
        self._saved_step, self._saved_at = self._trainer.global_step, time.monotonic()
        if self._resumed and self._resumed.step != self._saved_step:
            raise Error(f"Lightning {lightning.__version__} has not resumed from step {self._resumed.step}")
        self._loop.start()
        # Lightning's own handler stops the ranks at different steps, and saves nothing.
        self._sigterm.catch(also_call=self._users_handler)

    def note_validation(self) -> None:
        self._validated_step = self._trainer.global_step

    def _at_rest(self, ends_epoch: bool) -> None:
        step = self._trainer.global_step
        stop, overdue = self._agree_on_signal_and_clock()
        if stop:
            if step > self._saved_step:
                self._save(background=False)
            raise Stopped(step)
        on_schedule = step // self._every > self._saved_step // self._every if self._every else False
        by_default = ends_epoch and not self._every and not self._every_seconds
        validated = self._after_validation and self._validated_step == step
        if step > self._saved_step and (on_schedule or overdue or by_default or validated):
            self._save(background=True)
        self._older_metrics = dict(self._trainer.callback_metrics)

    def _at_end(self) -> None:
        self._save(background=False)

    def _agree_on_signal_and_clock(self) -> tuple[bool, bool]:
        overdue = self._every_seconds is not None and time.monotonic() - self._saved_at >= self._every_seconds
        if self._trainer.world_size == 1:
            return self._sigterm.received, overdue
        strategy = self._trainer.strategy
        votes = torch.tensor(
            [self._sigterm.received, overdue], dtype=torch.int64, device=strategy.root_device
        )
        stops, overdues = strategy.reduce(votes, reduce_op="sum").tolist()
        return stops > 0, overdues > 0

    def _save(self, *, background: bool) -> None:
        trainer = self._trainer
        # Lightning keeps each metric's last value. An old one could make worse weights the best.
        metrics = {
            name: value
            for name, value in trainer.callback_metrics.items()
            if value is not self._older_metrics.get(name) and torch.as_tensor(value).numel() == 1
        }
        status = Status(trainer.global_step, self._loop.completed_epochs(), metrics)
        session_of(self._saver).save(self._encode, status, background=background).result()
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()

    def _encode(self) -> Encoded:
        # Every rank takes the checkpoint, since hooks and sharded optimizers may be collective.
        checkpoint = self._connector.dump_checkpoint(weights_only=False)
        own = {_POSITION: self._loop.position(checkpoint["loops"]["fit_loop"])}
        if self._saver.ranks.rank > 0:
            encoded = encode(own, self._saver.ranks, allow_pickle=session_of(self._saver).allow_pickle)
            return Encoded(encoded.blocks, encoded.values)
        checkpoint[_MODULE_VERSIONS] = getattr(checkpoint["state_dict"], "_metadata", None)
        return self._encode_alone({key: Replicated(value) for key, value in checkpoint.items()} | own)

    def _encode_alone(self, state: dict[str, Any]) -> Encoded:
        return encode(state, Ranks(), allow_pickle=session_of(self._saver).allow_pickle)

    def close(self) -> None:
        """Returns once every save is in the store."""
        self._loop.detach()
        self._sigterm.release()
        self._saver.close()
