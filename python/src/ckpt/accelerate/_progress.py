"""What an Accelerator knows beside its objects: how far an accumulation has come, and which loaders run."""

from collections.abc import Iterator

from accelerate import Accelerator
from torch.nn.parallel import DistributedDataParallel

from .._errors import UsageError
from .._state.values import Value
from ._place import Place, place_of
from ._prepared import Prepared, find_ddp, prepared_optimizers

_ATTRIBUTE = "ckpt_progress"
# An evaluation may prepare a model or a loader at any time. These are only ever for training.
_TRAINING = ("optimizer", "scheduler", "registered")


def progress_of(accelerator: Accelerator) -> "Progress":
    """A script may build its state anew for each save, and must then get the same objects."""
    progress: Progress = vars(accelerator).setdefault(_ATTRIBUTE, Progress(accelerator))
    return progress


class Progress:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._first_length = accelerator.gradient_accumulation_steps
        self._known: dict[int, Value] = {}
        self._in_state: dict[int, Value] = {}  # by the ID of what was prepared
        self._has_been_used = False
        self.parts: dict[str, Value] = {}

    def follow(self, prepared: Prepared, *, may_restart_epoch: bool) -> dict[str, Value]:
        """Returns the other keys of the state."""
        accelerator, by_sort = self._accelerator, prepared.by_sort
        new = [model for model in by_sort["model"].values() if id(model) not in self._known]
        wrappers = find_ddp(new) if new and accelerator.num_processes > 1 else {}
        places = {id(loader): place_of(loader, key) for key, loader in by_sort["loader"].items()}
        for place in places.values():
            place.may_restart_epoch |= may_restart_epoch
        objects = {key: part for found in by_sort.values() for key, part in found.items()}
        self._known = {id(part): part for part in objects.values()}
        stand_ins = self._in_state | wrappers | places
        self._in_state = {key: stand_ins.get(key, part) for key, part in self._known.items()}
        self.parts = {key: self._in_state[id(part)] for key, part in objects.items()}
        self._has_been_used = False
        return self.parts | ({} if accelerator.scaler is None else {"scaler": accelerator.scaler})

    def check(self) -> None:
        """Refuses a state that has come to lack something."""
        sorts = Prepared(self._accelerator).by_sort
        for sort in _TRAINING if self._has_been_used else sorts:
            for key, part in sorts[sort].items():
                if id(part) not in self._known:
                    raise UsageError(
                        f"{key} was prepared or registered after ckpt.accelerate.state: call that last"
                    )
        self._has_been_used = True
        active = self._accelerator.gradient_state.active_dataloader
        if active is None or any(active is loader for loader in sorts["loader"].values()):
            return
        for key, place in self._of_class(Place):
            if active.dataset is place.loader.dataset:
                raise UsageError(
                    f"the loop reads a copy of {key}, such as skip_first_batches makes: "
                    "read the prepared loader itself, which a load takes to the right batch"
                )

    def _of_class(self, cls: type) -> Iterator[tuple[str, Value]]:
        return ((key, part) for key, part in self.parts.items() if isinstance(part, cls))

    def shared(self) -> dict[str, Value]:
        """Returns what is the same on all ranks."""
        accelerator, gradients = self._accelerator, self._accelerator.gradient_state
        keys = {id(place.loader): key for key, place in self._of_class(Place) if place.is_in_loop}
        return {
            "step": accelerator.step,
            "sync_gradients": gradients.sync_gradients,
            "gradient_accumulation_steps": accelerator.gradient_accumulation_steps,
            "at_start": self._first_length,
            # The last one ends an accumulation with its last batch.
            "reading": [keys[id(each)] for each in gradients.dataloader_references if id(each) in keys],
            "skipped": [optimizer.step_was_skipped for optimizer in prepared_optimizers(accelerator)],
        }

    def unsynced_buffers(self) -> dict[str, dict[str, Value]]:
        """Within an accumulation DDP does not broadcast its buffers, so each rank goes on with its own."""
        return {
            key: dict(ddp.module.named_buffers())
            for key, ddp in self._of_class(DistributedDataParallel)
            if not (self._accelerator.sync_gradients or ddp.require_forward_param_sync)
        }

    def misfit(self, shared: dict[str, Value]) -> str | None:
        if shared["sync_gradients"] or shared["at_start"] == self._first_length:
            return None
        return (
            f"was saved within an accumulation of {shared['gradient_accumulation_steps']} batches: "
            f"keep gradient_accumulation_steps={shared['at_start']} until a save falls on its end"
        )

    def restore(self, shared: dict[str, Value], buffers: dict[str, dict[str, Value]]) -> None:
        """Call it once the models and the loaders are loaded. A length that the script has edited stays."""
        accelerator, gradients = self._accelerator, self._accelerator.gradient_state
        is_edited = shared["at_start"] != self._first_length
        accelerator.step = 0 if is_edited else shared["step"]
        accelerator.sync_gradients = shared["sync_gradients"]
        if not is_edited:
            accelerator.gradient_accumulation_steps = shared["gradient_accumulation_steps"]
        running = {key: place.loader for key, place in self._of_class(Place) if place.is_in_loop}
        gradients.dataloader_references = [None, *(running[k] for k in shared["reading"] if k in running)]
        for optimizer, was_skipped in zip(prepared_optimizers(accelerator), shared["skipped"], strict=False):
            optimizer._is_overflow = was_skipped  # private: step_was_skipped cannot be set
        for key, ddp in self._of_class(DistributedDataParallel):
            ddp.require_forward_param_sync = key not in buffers
            for name, buffer in ddp.module.named_buffers():
                own = buffers.get(key, {}).get(name)
                if own is not None and own.shape == buffer.shape:
                    buffer.detach().copy_(own)
