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
    return scores | {"rank_pattern": _config_of(tuner).rank_pattern}


def restore(tuner: Value, captured: dict[str, Value]) -> None:
    devices = {name: parameter.device for name, parameter in tuner.model.named_parameters()}
    for name in _SCORES:
        scores = {key: score.to(devices.get(key)) for key, score in captured[name].items()}
        setattr(tuner.rankallocator, name, scores)
    _config_of(tuner).rank_pattern = captured["rank_pattern"]


def _config_of(tuner: Value) -> Value:
    return tuner.peft_config[tuner.trainable_adapter_name]
