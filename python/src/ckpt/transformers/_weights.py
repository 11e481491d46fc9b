"""The weights that the Trainer saves and then does not load, or does not save.

It loads one PEFT adapter at most, and passes over tensors that save_pretrained has renamed.
"""

import json
from collections.abc import Callable
from pathlib import Path

import safetensors
import torch
from transformers import Trainer

from .._errors import IncompatibleError
from .._state.trainers.model import plain_name
from .._state.values import Value


class Weights:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Value = trainer
        self._changed: set[str] = set()
        self._versions: dict[str, int] = {}

    def start(self) -> None:
        # private: it counts the changes made in place
        self._versions = {name: tensor._version for name, tensor in self._tensors().items()}
        self._note_changes()

    def left_out_of(self, folder: Path) -> dict[str, torch.Tensor]:
        """Returns what training may have changed, unless the Trainer will load it from that folder."""
        self._note_changes()
        tensors = self._unloaded(folder)
        return {name: tensors[name].detach() for name in sorted(self._changed & tensors.keys())}

    def load(self, folder: Path, left_out: dict[str, torch.Tensor] | None, load: Callable[[], None]) -> None:
        """left_out is None for a folder that only the Trainer has written. load is the Trainer's own way."""
        if not self._has_adapters(folder):
            load()
        elif left_out is None:
            self._load_adapters(folder)
        if left_out is None:
            left_out = {} if self._has_adapters(folder) else self._read_renamed(folder)
        tensors = self._tensors()
        for name, stored in left_out.items():
            if name not in tensors or tensors[name].shape != stored.shape:
                raise IncompatibleError(
                    f"the model lacks the checkpoint's {name}, of shape {[*stored.shape]}"
                )
        for name, stored in left_out.items():
            tensors[name].detach().copy_(stored)
        self._changed.update(left_out)

    def _tensors(self) -> dict[str, torch.Tensor]:
        state = self._trainer.model.state_dict(keep_vars=True)
        return {plain_name(name): value for name, value in state.items() if isinstance(value, torch.Tensor)}

    def _note_changes(self) -> None:
        model, optimizer = self._trainer.model, self._trainer.optimizer
        changing = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for module in model.modules():  # a quantized model may keep its frozen weights in buffers
            if not getattr(model, "is_quantized", False) or hasattr(module, "track_running_stats"):
                changing.update(map(id, module.buffers(recurse=False)))
        adapters = set(getattr(model, "peft_config", ()))
        for name, tensor in self._tensors().items():
            is_written = isinstance(tensor, torch.nn.Parameter) and tensor._version != self._versions.get(
                name
            )
            if is_written or id(tensor) in changing or not adapters.isdisjoint(name.split(".")):
                self._changed.add(name)

    def _has_adapters(self, folder: Path) -> bool:
        return hasattr(self._trainer.model, "peft_config") and any(folder.glob("**/adapter_config.json"))

    def _unloaded(self, folder: Path) -> dict[str, torch.Tensor]:
        tensors = self._tensors()
        if self._has_adapters(folder):
            return tensors
        # private: a subclass that has its own knows its own files
        if type(self._trainer)._load_from_checkpoint is not Trainer._load_from_checkpoint:
            return {}
        loaded = {tensors[name].data_ptr() for name in map(plain_name, _names_in(folder)) if name in tensors}
        return {name: tensor for name, tensor in tensors.items() if tensor.data_ptr() not in loaded}

    def _load_adapters(self, folder: Path) -> None:
        import peft  # only a model with adapters needs it installed

        model = self._trainer.model
        for config in folder.glob("**/adapter_config.json"):
            # The top of the folder has a PeftModel's default adapter, or another model's active one.
            top = "default" if isinstance(model, peft.PeftModel) else model.active_adapters()[0]
            name = top if config.parent == folder else config.parent.name
            if name not in model.peft_config:
                raise IncompatibleError(f"the model lacks the checkpoint's adapter {name}")
            weights = peft.load_peft_weights(str(config.parent), device="cpu")
            if not isinstance(model, peft.PeftModel):
                weights = {key.removeprefix("base_model.model."): value for key, value in weights.items()}
            peft.set_peft_model_state_dict(model, weights, adapter_name=name)

    def _read_renamed(self, folder: Path) -> dict[str, torch.Tensor]:
        model = self._trainer.model
        unloaded = {name: tensor for name, tensor in self._unloaded(folder).items() if tensor.requires_grad}
        if not unloaded or not hasattr(model, "from_pretrained"):
            return {}
        widest = max((tensor.dtype for tensor in unloaded.values()), key=lambda dtype: dtype.itemsize)
        twin, report = type(model).from_pretrained(folder, dtype=widest, output_loading_info=True)
        found = twin.state_dict()
        return {name: found[name] for name in unloaded.keys() & found.keys() - set(report["missing_keys"])}


def _names_in(folder: Path) -> list[str]:
    for index in folder.glob("*.index.json"):
        return list(json.loads(index.read_bytes())["weight_map"])
    for file in folder.glob("model.safetensors"):
        with safetensors.safe_open(file, "pt") as opened:  # type: ignore[no-untyped-call, attr-defined, unused-ignore]
            return list(opened.keys())
    for file in folder.glob("pytorch_model.bin"):
        return list(torch.load(file, map_location="cpu", weights_only=True, mmap=True))
    return []
