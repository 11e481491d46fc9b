"""The code that is known to write to weights or optimizer state outside an optimizer's step."""

from collections.abc import Iterable

from .._arrays.lookup import derives_from
from .._arrays.view import Array
from .families import has_groups, parameters_of
from .values import Value

# The methods by which moving averages put their values into the model for a while.
_SWAPS = (
    "copy_to",
    "average_parameters",
    "apply_shadow",
    "_swap_models",
    "swap_model_weights",
    "swap_swa_sgd",
)


def swaps_weights(value: Value) -> bool:
    """Such an object may write to any weight, and put it back before a check could see that."""
    cls = type(value)
    is_schedule_free = all(hasattr(cls, name) for name in ("step", "train", "eval", "zero_grad"))
    is_only_a_wrapper = derives_from(cls, "accelerate.optimizer", "AcceleratedOptimizer")
    is_module = derives_from(cls, "torch.nn", "Module")
    return (is_schedule_free and not (is_only_a_wrapper or is_module)) or any(hasattr(cls, n) for n in _SWAPS)


def written_by(value: Value) -> Iterable[Array]:
    """Returns parameters that a module's forward pass writes to, or that a step may update unseen."""
    if derives_from(type(value), "torch.nn", "Module"):
        layers = (layer for layer in value.modules() if getattr(layer, "max_norm", None) is not None)
        return [weight for layer in layers for weight in layer.parameters(recurse=False)]
    # The replay of a CUDA graph runs no hook.
    if has_groups(value) and any(group.get("capturable") for group in value.param_groups):
        return parameters_of(value)
    return ()
