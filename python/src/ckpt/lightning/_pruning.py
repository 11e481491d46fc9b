"""The masks of torch.nn.utils.prune. ModelPruning multiplies them into the weights that it saves."""

from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelPruning
from torch.nn.utils import prune

from .._state.values import Value


def capture(trainer: pl.Trainer) -> dict[str, Value]:
    masked = {}
    for prefix, module in trainer.lightning_module.named_modules():
        for name in _pruned(module):
            path = f"{prefix}.{name}".removeprefix(".")
            masked[path] = getattr(module, f"{name}_orig").detach(), getattr(module, f"{name}_mask")
    # On the CPU, ModelPruning lets the weights share their memory with the first ones.
    first = [
        None if old.data_ptr() == new.data_ptr() else old.detach() for old, new in _first_weights(trainer)
    ]
    return {"masked": masked, "first_weights": first}


def fit_to_model(weights: dict[str, Value], model: torch.nn.Module, stored: dict[str, Value]) -> None:
    """Gives the stored weights the keys that the model has now, pruned or not."""
    for path, (whole, mask) in stored["masked"].items():
        for key in (path, f"{path}_orig", f"{path}_mask"):
            weights.pop(key, None)
        prefix, _, name = path.rpartition(".")
        if name in _pruned(model.get_submodule(prefix)):
            weights |= {f"{path}_orig": whole, f"{path}_mask": mask}
        else:
            weights[path] = whole


def restore(trainer: pl.Trainer, stored: dict[str, Value]) -> None:
    for path, (whole, mask) in stored["masked"].items():
        prefix, _, name = path.rpartition(".")
        module = trainer.lightning_module.get_submodule(prefix)
        if name not in _pruned(module):
            prune.identity(module, name)  # type: ignore[no-untyped-call]
        getattr(module, f"{name}_orig").detach().copy_(whole)
        getattr(module, f"{name}_mask").copy_(mask)
        setattr(module, name, _pruned(module)[name].apply_mask(module))
    for (old, new), saved in zip(_first_weights(trainer), stored["first_weights"], strict=False):
        old.data = new.data if saved is None else saved


def _pruned(module: torch.nn.Module) -> dict[str, Any]:
    hooks = module._forward_pre_hooks.values()  # private: nothing else says which tensors are pruned
    return {hook._tensor_name: hook for hook in hooks if isinstance(hook, prune.BasePruningMethod)}


def _first_weights(trainer: pl.Trainer) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields those to which the lottery ticket hypothesis goes back, each with the one in training."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        # private: ModelPruning has no state_dict
        layers = callback._original_layers if isinstance(callback, ModelPruning) else None
        for layer in (layers or {}).values():
            for index, name in layer["names"]:
                module = callback._parameters_to_prune[index][0]
                yield getattr(layer["data"], name), getattr(module, f"{name}_orig", getattr(module, name))
