"""One call of Trainer.fit: what it loads, and when and what it saves."""

import dataclasses
import signal
from collections.abc import Callable, Mapping
from typing import Any

import lightning
import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from .._engine.load import Candidate, Staged
from .._engine.session import Encoded, Outcome
from .._engine.status import Status
from .._errors import Error, IncompatibleError, log
from .._saver import Saver, session_of
from .._schedule import Decision, Schedule, ScheduleOptions
from .._state import global_generators, replicas
from .._state.encode import FORMAT, encode
from .._state.replicated import Replicated
from .._state.roles import Exemptions, Roles, find_exemptions
from .._state.scalers import find_collapse
from .._state.stored.documents import LIGHTNING_POSITION as _POSITION
from .._state.stored.reading import NothingToApply, read_values
from .._state.survey import Survey
from .._state.trainers.drift import weights_of_majority
from .._state.trainers.groups import Unaveraged
from .._state.trainers.model import restore_gradients
from .._state.trainers.wrappers import Wrappers
from .._state.values import Node
from .._types import Checkpoint, Ranks
from . import _gradients, _metrics
from ._data import Position
from ._loop import Loop
from ._shards import Shards
from ._state import State, parameter_names


class Fit:
    """Rank 0 saves Lightning's checkpoint, and every rank saves its own position.

    If the model is sharded, every rank saves the checkpoint as it has it.
    """

    def __init__(
        self, trainer: pl.Trainer, saver: Saver, when: ScheduleOptions, after_validation: bool
    ) -> None:
        self._trainer, self._saver, self._session = trainer, saver, session_of(saver)
        self._schedule = Schedule(self._session, when, lambda: [trainer.lightning_module, *trainer.callbacks])  # type: ignore[attr-defined]
        self._after_epoch = when.every is None and when.every_seconds is None
        self._after_validation = after_validation
        self._wrappers = Wrappers()
        self._loop = Loop(trainer, self, self._wrappers)
        self._shards = Shards(trainer) if isinstance(trainer.strategy, ModelParallelStrategy) else None
        self._state = State(trainer, self._wrappers, self._shards)
        self._users_handler = signal.getsignal(signal.SIGTERM)
        self._user_takes_usr1 = signal.getsignal(signal.SIGUSR1) != signal.SIG_DFL

        self._resumed: Checkpoint | None = None
        self._loaded: dict[str, Any] = {}
        self._position: Position | None = None
        self._untried_until = 0  # the step up to which the state may hold what cannot be stored
        self._unaveraged: Unaveraged | None = None
        self._exemptions: Exemptions = {}
        self._validated_step: int | None = None
        self._older_metrics: dict[str, object] = {}

    def set_up(self) -> None:
        if not self._shards:  # else it is not known yet which parts this rank needs
            self._load()

    def _load(self) -> None:
        """Leaves the newest checkpoint where Lightning restores from."""
        self._resumed = self._session.load(self._stage, None)
        loaded, self._loaded = self._loaded, {}
        if self._resumed:
            self._state.resume(loaded)
            self._loop.resume(loaded["loops"]["fit_loop"], self._position)
        else:  # this rank may have staged a save that another could not
            self._position = None

    def _stage(self, candidate: Candidate) -> Staged:
        first = candidate.values(0)
        if not isinstance(first, dict) or first.get("format") != FORMAT or _POSITION not in first["state"]:
            raise IncompatibleError("it was not saved by ckpt.lightning, or needs a newer release of ckpt")
        own, named = self._own_document(candidate, first), first["state"][_POSITION].get("sharded_as", {})
        self._loaded, self._position = self._read(candidate, first, named, lambda key: key != _POSITION), None
        if own:
            self._position = self._read(candidate, own, named, lambda key: key == _POSITION)[_POSITION]
            self._loaded["state_dict"].update(self._position.pop("buffers", {}))
        return NothingToApply()

    def _own_document(self, candidate: Candidate, first: Node) -> Node:
        """Returns None if the ranks that saved had split the data in another way."""
        ranks = self._saver.ranks
        saved = candidate.world_size, first["state"][_POSITION].get("data_ranks", candidate.world_size)
        if saved != (ranks.world_size, self._shards.data_ranks if self._shards else ranks.world_size):
            return None
        return candidate.values(ranks.rank) if ranks.rank else first

    def _read(
        self, candidate: Candidate, document: Node, named: dict[str, str], wanted: Callable[[str], bool]
    ) -> dict[str, Any]:
        models = None
        if self._shards:
            state = {key: node for key, node in document["state"].items() if wanted(key)}
            models = self._shards.models_for(candidate, state, parameter_names(state, self._trainer), named)
        return read_values(candidate, document, wanted, models)

    def prepare(self) -> None:
        """Runs once the strategy has set the model up. Lightning has restored it, unless it is sharded."""
        if self._shards:
            self._load()
        owners = {"": self._trainer.lightning_module, "datamodule_": self._trainer.datamodule}  # type: ignore[attr-defined]
        self._try_encoding({f"{name}hyper_parameters": dict(x.hparams) for name, x in owners.items() if x})
        if self._saver.ranks.rank > 0 and not self._shards:
            self._unaveraged = Unaveraged(self._trainer.lightning_module)
        _gradients.watch(self._trainer, self._wrappers)
        if self._resumed and self._trainer.ckpt_path is not None:
            # Otherwise a job that names its starting point would go back there at every restart.
            log.warning(
                "resuming from step %d in %s, and not from %s",
                self._resumed.step,
                self._saver.root,
                self._trainer.ckpt_path,
            )
        if self._resumed and self._position is None:
            log.warning(
                "%d rank(s) saved and %d resume%s, so the epoch starts over, with new random numbers",
                self._resumed.world_size,
                self._saver.ranks.world_size,
                " on another mesh" if self._resumed.world_size == self._saver.ranks.world_size else "",
            )

    def start(self) -> None:
        """Runs before the first epoch."""
        if self._resumed and self._resumed.step != self._trainer.global_step:
            raise Error(f"Lightning {lightning.__version__} has not resumed from step {self._resumed.step}")
        self._untried_until = self._trainer.global_step
        self._schedule.start_from(
            self._trainer.global_step, is_stored=not self._resumed or self._resumed.number > 0
        )
        self._exemptions = find_exemptions(self._survey_model(), is_resumed=self._resumed is not None)
        self._loop.start()
        # Lightning's own handler stops the ranks at different steps, and saves nothing.
        # Under Slurm it also takes SIGUSR1, to save a file of its own in mid-step.
        its_own = signal.SIG_DFL if self._user_takes_usr1 else signal.getsignal(signal.SIGUSR1)
        self._schedule.signals.catch(also_call=self._users_handler, replaceable=its_own)

    def note_validation(self) -> None:
        self._validated_step = self._trainer.global_step

    def before_start_hooks(self) -> None:
        self._state.before_start_hooks()

    def after_start_hooks(self) -> None:
        self._state.after_start_hooks()

    def before_epoch_hooks(self, is_repeat: bool) -> None:
        self._state.before_epoch_hooks(is_repeat)

    def complete_resume(self, *, has_finished: bool = False) -> None:
        self._state.complete_resume(has_finished=has_finished)
        position, self._position = self._position, None
        if position and "metrics" in position:
            _metrics.restore(self._trainer, position["metrics"])
            restore_gradients(self._trainer.lightning_module, position["gradients"])
            if self._unaveraged:
                self._unaveraged.restore(self._trainer.optimizers, position.get("unaveraged", {}))
            self._older_metrics = dict(self._trainer._logger_connector._callback_metrics)

    def at_rest(self, ends_epoch: bool) -> None:
        step = self._trainer.global_step
        if self._shards and self._untried_until >= 0 and (peers := self._session.peers()):
            self._shards.check_replicas(peers, has_stepped=step > self._untried_until)
        is_validated = self._after_validation and self._validated_step == step
        decision = self._schedule.decide(step, wants_save=is_validated or (ends_epoch and self._after_epoch))
        if decision is Decision.STOP:
            self._schedule.finish(step, self._save)
            # Lightning's launcher would kill this process, its parent, once another rank has exited with 75.
            getattr(self._trainer.strategy.launcher, "procs", []).clear()
            raise self._schedule.stopped(step)
        if decision is Decision.SAVE:
            self._schedule.save_and_go_on(step, self._save)
        elif decision is Decision.SAVE_TO_MEMORY:
            self._schedule.memory.save(self._save)
        elif self._untried_until >= 0:
            self._try_state()
        if step > self._untried_until:
            self._untried_until = -1
        self._older_metrics = dict(self._trainer.callback_metrics)

    def at_end(self) -> None:
        self._schedule.save_last(self._trainer.global_step, self._save)

    def _try_state(self) -> None:
        """A value that cannot be stored is better refused now, on all ranks, than after hours of training."""
        generators = global_generators.capture()
        try:
            checkpoint, own = self._capture()
        except Error:
            raise
        except Exception:  # noqa: BLE001 (a hook may need what only a validation sets)
            log.debug("Lightning has no checkpoint yet", exc_info=True)
        else:
            self._try_encoding(checkpoint | own)
        global_generators.restore(generators)

    def _save(self, background: bool) -> Outcome:
        trainer = self._trainer
        # Lightning keeps each metric's last value. An old one could make worse weights the best.
        metrics = {
            name: value
            for name, value in trainer.callback_metrics.items()
            if value is not self._older_metrics.get(name) and torch.as_tensor(value).numel() == 1
        }
        status = Status(trainer.global_step, self._loop.completed_epochs(), metrics)
        with weights_of_majority(self._session, trainer.strategy.model) as drifts:
            overlap = None if drifts else self._schedule.overlap  # the weights are put back after this
            return self._session.save(
                lambda: self._encode(drifts),
                status,
                background=background,
                overlap=overlap,
                to=self._schedule.memory.destination,
            )

    def _capture(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns what rank 0 stores for all, and what this rank stores for itself."""
        checkpoint = self._state.capture(is_preempted=self._schedule.signals.is_received)
        position = self._loop.position(checkpoint["loops"]["fit_loop"]) | {
            "metrics": _metrics.capture(self._trainer),
            "gradients": _gradients.pending(self._trainer.lightning_module),
        }
        if self._shards:
            position["data_ranks"] = self._shards.data_ranks
            position["buffers"] = self._shards.buffers_in(checkpoint) if self._saver.ranks.rank else {}
            position["sharded_as"] = self._shards.name_models(checkpoint | {_POSITION: position})
        if self._unaveraged:
            position["unaveraged"] = self._unaveraged.capture(self._trainer.optimizers)
        return checkpoint, {_POSITION: position}

    def _encode(self, drifts: Mapping[str, int]) -> Encoded:
        encoded = self._encode_shards(self._shards) if self._shards else self._encode_whole(drifts)
        findings = find_collapse({"scaler": getattr(self._trainer.precision_plugin, "scaler", None)})
        return dataclasses.replace(encoded, findings=findings)

    def _encode_whole(self, drifts: Mapping[str, int]) -> Encoded:
        checkpoint, own = self._capture()
        is_first = self._saver.ranks.rank == 0
        state = {key: Replicated(value) for key, value in checkpoint.items() if is_first} | own
        ranks = Ranks() if is_first else self._saver.ranks
        encoded = encode(state, ranks, allow_pickle=self._session.allow_pickle, roles=self._roles())
        return Encoded(encoded.blocks, encoded.values, drifts=drifts)

    def _encode_shards(self, shards: Shards) -> Encoded:
        peers = self._session.peers()
        try:
            checkpoint, own = self._capture()
            state, roles = shards.mark_replicas(checkpoint) | own, self._roles()
        except BaseException:
            if peers:  # or the other ranks would wait
                replicas.compare([], peers, has_failed=True)
            raise
        return encode(
            state, self._saver.ranks, allow_pickle=self._session.allow_pickle, peers=peers, roles=roles
        )

    def _roles(self) -> Roles:
        return Roles(self._survey_model(), self._exemptions, exempt_prefix=f"{_POSITION}.")

    def _survey_model(self) -> Survey:
        if self._shards:
            self._shards.reshard()
        return Survey({"state_dict": self._trainer.lightning_module})

    def _try_encoding(self, state: dict[str, Any]) -> None:
        encode(state, self._saver.ranks if self._shards else Ranks(), allow_pickle=self._session.allow_pickle)

    def close(self) -> None:
        """Returns once every save is in the store."""
        self._wrappers.remove()
        self._schedule.close()
        self._saver.close()
