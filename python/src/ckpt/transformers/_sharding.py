"""The Trainer's ways to shard a model. Under those that ckpt admits, its own files hold the whole state."""

from pathlib import Path

from transformers import Trainer

from .._errors import Error, IncompatibleError, UsageError
from .._state.values import Value

# DeepSpeed writes it last, once all of a checkpoint's files are complete.
_DEEPSPEED_TAG = "latest"


def check(trainer: Trainer) -> None:
    """Refuses, before the root is opened, a Trainer whose folders would lack a part of the state."""
    if trainer.is_deepspeed_enabled:
        _check_deepspeed(trainer.accelerator.state.deepspeed_plugin.deepspeed_config)
        return
    model: Value = trainer.model
    has_dtensors = any(map(_is_sharded, model.parameters()))
    if (getattr(model, "tp_size", None) or 1) > 1 and not has_dtensors:
        raise UsageError(
            "tensor parallelism has split the model into plain tensors, of whose optimizer the Trainer "
            "saves only one rank's part: train with ckpt.accelerate"
        )
    is_fsdp1 = any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())
    if (has_dtensors or is_fsdp1) and trainer.args.world_size > 1 and not trainer.is_fsdp_enabled:
        raise UsageError(
            "the model is sharded, and without its own FSDP the Trainer saves only rank 0's part of the "
            "optimizer: set fsdp in the TrainingArguments, or train with ckpt.accelerate"
        )


def _is_sharded(weight: Value) -> bool:
    return any(not placement.is_replicate() for placement in getattr(weight, "placements", ()))


def _check_deepspeed(config: dict[str, Value]) -> None:
    checkpoint, zero = config.get("checkpoint") or {}, config.get("zero_optimization") or {}
    offloads = (zero.get(name) or {} for name in ("offload_optimizer", "offload_param"))
    late_writers = {
        "nebula": (config.get("nebula") or {}).get("enabled"),
        "datastates_ckpt": config.get("datastates_ckpt", False) is not False,
        "checkpoint.writer.decoupled": (checkpoint.get("writer") or {}).get("decoupled"),
    }
    for name, is_on in late_writers.items():
        if is_on:
            raise UsageError(f"with {name}, DeepSpeed returns before its files are written: turn that off")
    if checkpoint.get("use_node_local_storage") and any(each.get("device") == "nvme" for each in offloads):
        raise UsageError(
            "with use_node_local_storage, DeepSpeed gives the NVMe files of all nodes the same names: "
            "turn that off, since ckpt needs no shared disk"
        )


def check_is_complete(trainer: Trainer, folder: Path) -> None:
    """Call it on rank 0, once all ranks have written their files."""
    if trainer.is_deepspeed_enabled and not (folder / _DEEPSPEED_TAG).is_file():
        raise Error(f"DeepSpeed has not finished writing {folder}")


def check_can_resume(trainer: Trainer, folder: Path) -> None:
    """The Trainer would take the weights of DeepSpeed's folder, and start a new optimizer without a word."""
    if any(folder.glob("global_step*/")) and not trainer.is_deepspeed_enabled:
        raise IncompatibleError("the checkpoint's optimizer is DeepSpeed's, and only DeepSpeed can load it")
