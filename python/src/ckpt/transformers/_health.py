"""What the scan of a folder cannot know: the optimizer's state is a pickle, and weights have no roles."""

from transformers import Trainer

from .._arrays.registry import can_be_weight
from .._arrays.torch import count_not_finite
from .._engine.findings import Finding, not_finite
from .._state.roles import find_exemptions
from .._state.scalers import find_collapse
from .._state.survey import Survey
from .._state.wrappers import plain_name


def exempt_weights(trainer: Trainer) -> list[str]:
    """Returns the names of those that are infinite by design. Call it before the first step."""
    exemptions = find_exemptions(Survey({"model": trainer.model}), is_resumed=False)
    return [path.removeprefix("model.") for path in exemptions]


def scan(trainer: Trainer, exempt: list[str], *, with_weights: bool) -> list[Finding]:
    """with_weights is for a sharded model, whose folder may have them in no safetensors file."""
    assert trainer.model is not None
    state = getattr(trainer.optimizer, "state", {})
    tensors = {
        f"optimizer.state.{name}.{key}": value
        for name, weight in trainer.model.named_parameters()
        for key, value in (state.get(weight) or {}).items()
        if can_be_weight(value) and value.dim() > 0
    }
    for name, weight in trainer.model.named_parameters() if with_weights else ():
        if plain_name(name) not in exempt:
            tensors[f"model.{name}"] = getattr(weight, "ds_tensor", weight)  # this rank's part under ZeRO-3
    counts = zip(tensors, count_not_finite(tensors.values()), strict=True)
    return find_collapse({"scaler": trainer.accelerator.scaler}) + [
        not_finite(name, nans, infinities, values)
        for name, (nans, infinities, values) in counts
        if nans or infinities
    ]
