"""What training changes in a model, and its state_dict does not hold."""

from collections.abc import Iterator

import torch
from torch import nn

from .. import adalora
from ..values import Value

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """Neither pruning nor a wrapper changes a parameter's name here."""
    masks = {name for name, _ in model.named_buffers() if name.endswith("_mask")}
    named = {}
    for name, parameter in model.named_parameters():
        unpruned = name.removesuffix("_orig")
        named[plain_name(unpruned if f"{unpruned}_mask" in masks else name)] = parameter
    return named


class Settings:
    """What is frozen, each module's mode, layers' numbers such as a dropout's rate, and AdaLoRA's scores.

    Only changes since training began are stored, so a script that restarts with another
    choice of its own keeps that choice.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._at_start = {path: getattr(owner, name) for path, owner, name in self._places()}

    def changes(self) -> dict[str, Value]:
        now = {path: getattr(owner, name) for path, owner, name in self._places()}
        changed = {path: value for path, value in now.items() if value != self._at_start.get(path)}
        return changed | {path: adalora.capture(tuner) for path, tuner in self._tuners().items()}

    def restore(self, changes: dict[str, Value]) -> None:
        wanted = self._at_start | changes
        for path, owner, name in list(self._places()):
            if path in wanted and getattr(owner, name) != wanted[path]:
                setattr(owner, name, wanted[path])
        for path, tuner in self._tuners().items():
            if path in changes:
                adalora.restore(tuner, changes[path])

    def _tuners(self) -> dict[str, Value]:
        tuners = adalora.tuners_among(self._model.named_modules())
        return {f"{plain_name(path)}.rankallocator": tuner for path, tuner in tuners.items()}

    def _places(self) -> Iterator[tuple[str, object, str]]:
        for path, parameter in parameters_by_name(self._model).items():
            yield f"{path}.requires_grad", parameter, "requires_grad"
        for path, module in self._model.named_modules():
            is_layer = type(module).__module__.startswith("torch.nn.")
            for name, value in vars(module).items():
                if name == "training" or (is_layer and name[0] != "_" and isinstance(value, int | float)):
                    yield f"{plain_name(path)}.{name}", module, name


def gradients_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: p.grad for name, p in parameters_by_name(model).items() if p.grad is not None}


def restore_gradients(model: nn.Module, gradients: dict[str, torch.Tensor]) -> None:
    for name, parameter in parameters_by_name(model).items():
        if name in gradients:
            parameter.grad = gradients[name].to(parameter.device)
