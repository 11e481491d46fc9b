"""The scores by which PEFT's AdaLoRA prunes ranks, and its choice so far. No state_dict holds them."""

import sys
from collections.abc import Iterable

from .values import Value

_SCORES = ("ipt", "exp_avg_ipt", "exp_avg_unc")


def tuners_among(modules: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    """Returns, by path, the AdaLoRA models that are being trained."""
    if "peft" not in sys.modules:
        return {}
    return {path: module for path, module in modules if "rankallocator" in vars(module)}


def capture(tuner: Value) -> dict[str, Value]:
    scores = {name: dict(getattr(tuner.rankallocator, name)) for name in _SCORES}
    return scores | {"rank_pattern": _config_of(tuner).rank_pattern, "shapes": _adapter_shapes(tuner)}


def restore(tuner: Value, captured: dict[str, Value]) -> None:
    """A model with other adapters begins its own pruning, since they all share one budget."""
    if captured["shapes"] != _adapter_shapes(tuner):
        return
    devices = {name: parameter.device for name, parameter in tuner.model.named_parameters()}
    for name in _SCORES:
        scores = {key: score.to(devices.get(key)) for key, score in captured[name].items()}
        setattr(tuner.rankallocator, name, scores)
    _config_of(tuner).rank_pattern = captured["rank_pattern"]


def _adapter_shapes(tuner: Value) -> dict[str, list[int]]:
    marks = ("lora_", tuner.trainable_adapter_name)
    parameters = tuner.model.named_parameters()
    return {name: list(p.shape) for name, p in parameters if all(mark in name for mark in marks)}


def _config_of(tuner: Value) -> Value:
    return tuner.peft_config[tuner.trainable_adapter_name]
