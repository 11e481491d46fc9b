"""What an Accelerator has prepared or registered. It lists that only in private members."""

import gc
from collections.abc import Iterable

import accelerate
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from .._errors import UsageError
from .._state.trainers.wrappers import require
from .._state.values import Value

_LISTS = {
    "model": "_models",
    "optimizer": "_optimizers",
    "scheduler": "_schedulers",
    "loader": "_dataloaders",
    "registered": "_custom_objects",
}
_HOOKS = ("_save_model_state_pre_hook", "_load_model_state_pre_hook")
_IN_A_STORE = "call accelerator.save_state in a folder of a ckpt.Store"
# These keep weights or optimizer state where no state_dict shows it, or where no save can copy it.
_OWN_WAYS = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


class Prepared:
    """Has each object once, without Accelerate's wrapper, by its key in the state."""

    def __init__(self, accelerator: Accelerator) -> None:
        if not isinstance(accelerator, Accelerator):
            raise UsageError(f"state needs an Accelerator, not a {type(accelerator).__qualname__}")
        framework = f"Accelerate {accelerate.__version__}"
        require(accelerator, (*_LISTS.values(), *_HOOKS), framework, "Accelerator")
        self._accelerator = accelerator
        self.by_sort: dict[str, dict[str, Value]] = {}
        seen = set()
        for sort, name in _LISTS.items():
            found = self.by_sort[sort] = {}
            for part in map(_unwrapped, getattr(accelerator, name)):
                if id(part) not in seen:
                    seen.add(id(part))
                    found[f"{sort}_{len(found)}" if found else sort] = part

    def check(self) -> None:
        """Refuses what would be stored only in part."""
        accelerator = self._accelerator
        way = accelerator.distributed_type.name
        if way in _OWN_WAYS:
            raise UsageError(f"ckpt.accelerate does not work with {_OWN_WAYS[way]}: {_IN_A_STORE}")
        if way == "FSDP" and not accelerator.is_fsdp2:
            raise UsageError(
                f"ckpt.accelerate does not work with FSDP1: set fsdp_version=2, or {_IN_A_STORE}"
            )
        if any(getattr(accelerator, name) for name in _HOOKS):
            raise UsageError(
                "the accelerator has hooks for save_state or load_state, which ckpt does not call: "
                "remove them, and pass what they save to register_for_checkpointing"
            )
        if not any(self.by_sort.values()):
            raise UsageError("the accelerator has prepared nothing: call state after accelerator.prepare")


def prepared_optimizers(accelerator: Accelerator) -> list[AcceleratedOptimizer]:
    return list(getattr(accelerator, _LISTS["optimizer"]))


def _unwrapped(part: Value) -> Value:
    if isinstance(part, AcceleratedOptimizer):
        return _unwrapped(part.optimizer)
    return _unwrapped(part.scheduler) if isinstance(part, AcceleratedScheduler) else part


def find_ddp(models: Iterable[Module]) -> dict[int, DistributedDataParallel]:
    """Returns the wrappers, by the ID of their model. prepare keeps no reference to those that it makes."""
    wanted = set(map(id, models))
    wrappers = _wrappers_of(wanted)
    if len({id(ddp.module) for ddp in wrappers}) < len(wrappers):
        wrappers.clear()
        gc.collect()  # one that the script has dropped must not be taken
        wrappers = _wrappers_of(wanted)
    return {id(ddp.module): ddp for ddp in wrappers}


def _wrappers_of(wanted: set[int]) -> list[DistributedDataParallel]:
    wrappers = (found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel))
    return [ddp for ddp in wrappers if id(getattr(ddp, "module", None)) in wanted]
