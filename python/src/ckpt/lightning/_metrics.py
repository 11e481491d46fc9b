"""One rank's running metrics, by which schedulers and stoppers go at the end of the epoch.

Lightning keeps them in private members, and saves none.
"""

from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric, MetricCollection

from .._errors import UsageError
from .._state.trainers.compare import is_same
from .._state.trainers.model import plain_name
from .._state.values import Value

_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_PLACE = ("_first_loop_iter", "_current_fx")  # by which self.log tells that an epoch has begun


def capture(trainer: pl.Trainer) -> dict[str, Value]:
    metrics = _torchmetrics(trainer)
    names = {id(metric): name for name, metric in metrics.items()}
    return {
        "latest": {name: getattr(trainer._logger_connector, name) for name in _LATEST + _PLACE},
        "logged": {
            key: _describe(result, names.get(id(result.value)))
            for key, result in trainer.fit_loop.epoch_loop._results.items()
            if not result.has_reset and (result.is_tensor or id(result.value) in names)
        },
        "torchmetrics": {
            name: (metric.update_count, metric.metric_state)
            for name, metric in metrics.items()
            if metric.update_count or not is_same(metric.metric_state, metric._defaults)
        },
    }


def restore(trainer: pl.Trainer, stored: dict[str, Value]) -> None:
    device, metrics = trainer.strategy.root_device, _torchmetrics(trainer)
    for name, metric in metrics.items():
        metric.reset()
        metric._update_count, state = stored["torchmetrics"].get(name, (0, {}))
        for key, value in state.items():
            stays_on_cpu = metric.compute_on_cpu and isinstance(value, list)
            setattr(metric, key, _copy_to(torch.device("cpu") if stays_on_cpu else metric.device, value))
    results = trainer.fit_loop.epoch_loop._results
    results.clear()
    for key, logged in stored["logged"].items():
        if logged["metric"] is None or logged["metric"] in metrics:
            results[key] = _rebuild(trainer, _copy_to(device, logged), metrics.get(logged["metric"]))
    for name, value in stored["latest"].items():
        setattr(trainer._logger_connector, name, _copy_to(device, value))


def _torchmetrics(trainer: pl.Trainer) -> dict[str, Metric]:
    holders: dict[str, torch.nn.Module] = {"": trainer.lightning_module}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for name, value in vars(callback).items():
            if isinstance(value, Metric | MetricCollection):
                holders[f"{callback.state_key}.{name}"] = value
    found = {}
    for prefix, holder in holders.items():
        for name, module in holder.named_modules(prefix=prefix):
            if isinstance(module, MetricCollection):
                module.values(copy_state=False)  # it updates only one of its metrics that have the same state
            elif isinstance(module, Metric):
                found[plain_name(name)] = module
    return found


def _describe(result: _ResultMetric, metric: str | None) -> dict[str, Value]:
    meta, sync = result.meta, result.meta.sync
    if sync.group not in (None, dist.group.WORLD):
        raise UsageError(
            f"{meta.name} is logged with a sync_dist_group, which cannot be saved: leave that out"
        )
    return {
        "options": {key: value for key, value in vars(meta).items() if key != "_sync"}
        | {"reduce_fx": meta.reduce_fx.__name__},
        "is_builtin": meta.reduce_fx in (min, max, sum),
        "sync": (sync.should, sync.rank_zero_only, sync.group is not None),
        "metric": metric,
        "state": result.metric_state | {"_forward_cache": result._forward_cache},
    }


def _rebuild(trainer: pl.Trainer, logged: dict[str, Any], metric: Metric | None) -> _ResultMetric:
    """The next self.log must find the same options."""
    meta = _Metadata(**logged["options"])
    if logged["is_builtin"]:
        meta.reduce_fx = {"min": min, "max": max, "sum": sum}[meta.reduce_fx.__name__]  # type: ignore[assignment]
    should, rank_zero_only, has_group = logged["sync"]
    group = dist.group.WORLD if has_group else None
    meta.sync = _Sync(fn=trainer.strategy.reduce, _should=should, rank_zero_only=rank_zero_only, _group=group)
    result = _ResultMetric(meta, is_tensor=metric is None)
    vars(result).update(logged["state"], _update_count=1)
    if metric is not None:
        result.value = metric
    return result


def _copy_to(device: torch.device, value: Value) -> Value:
    """Tensors that were stored as one must not be counted into twice."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), value)
