"""What the scan of a folder cannot know: the optimizer's state is a pickle, and weights have no roles."""

from transformers import Trainer

from .._arrays.registry import can_be_weight
from .._arrays.torch import count_not_finite
from .._engine.findings import Finding, not_finite
from .._state.roles import find_exemptions
from .._state.scalers import find_collapse
from .._state.survey import Survey


def exempt_weights(trainer: Trainer) -> list[str]:
    """Returns the names of those that are infinite by design. Call it before the first step."""
    exemptions = find_exemptions(Survey({"model": trainer.model}), is_resumed=False)
    return [path.removeprefix("model.") for path in exemptions]


def scan_optimizer(trainer: Trainer) -> list[Finding]:
    assert trainer.model is not None
    state = getattr(trainer.optimizer, "state", {})
    tensors = {
        f"optimizer.state.{name}.{key}": value
        for name, weight in trainer.model.named_parameters()
        for key, value in (state.get(weight) or {}).items()
        if can_be_weight(value) and value.dim() > 0
    }
    counts = zip(tensors, count_not_finite(tensors.values()), strict=True)
    return find_collapse({"scaler": trainer.accelerator.scaler}) + [
        not_finite(name, nans, infinities, values)
        for name, (nans, infinities, values) in counts
        if nans or infinities
    ]
