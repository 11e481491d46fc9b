"""Gradients that manual optimization has accumulated for a later step."""

import torch

from .._state.trainers.model import gradients_of
from .._state.trainers.wrappers import Wrappers
from .._state.values import Value

_USED_AT = "ckpt_used_at"


def watch(trainer: Value, wrappers: Wrappers) -> None:
    """Marks the gradients that a step has used. They will be cleared, so they need no saving."""

    def step(method: Value, optimizer: Value, /, *args: object, **kwargs: object) -> object:
        result = method(optimizer, *args, **kwargs)
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if parameter.grad is not None:
                setattr(parameter.grad, _USED_AT, parameter.grad._version)  # private: it counts changes
        return result

    if not trainer.lightning_module.automatic_optimization:
        wrappers.around(trainer.strategy, "optimizer_step", step)


def pending(model: Value) -> dict[str, torch.Tensor]:
    """With automatic optimization, no save comes while gradients accumulate."""
    gradients = {} if model.automatic_optimization else gradients_of(model)
    return {name: grad for name, grad in gradients.items() if getattr(grad, _USED_AT, None) != grad._version}
