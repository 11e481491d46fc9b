"""The wrappers that PyTorch puts around modules, and that leave no trace in stored names."""

from collections.abc import Iterator

from .._arrays.dtensor import is_dtensor
from .._arrays.lookup import derives_from
from .._arrays.view import Array, LacksData
from .values import Value

# The attributes under which torch.compile and activation checkpointing keep a module.
CHECKPOINTED = "_checkpoint_wrapped_module"
_ATTRIBUTES = ("_orig_mod", CHECKPOINTED)


def plain_name(name: str) -> str:
    """Returns what a module, a tensor or a key would be called without inner wrappers."""
    if "_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part not in _ATTRIBUTES)


def unwrap(module: Value) -> Value:
    """Returns the user's own module."""
    return list(layers(module))[-1]


def layers(module: Value) -> Iterator[Value]:
    """Yields module and, while it is one of DDP's or torch.compile's wrappers, what it wraps."""
    yield module
    if is_ddp(module):
        yield from layers(module.module)
    elif derives_from(type(module), "torch._dynamo.eval_frame", "OptimizedModule"):
        yield from layers(module._orig_mod)  # private: torch.compile has no public way back


def is_ddp(module: Value) -> bool:
    return derives_from(type(module), "torch.nn.parallel", "DistributedDataParallel")


def averages_over_all_ranks(ddp: Value, world_size: int) -> bool:
    # A hook such as post-local SGD's lets the ranks drift apart. These built-in ones do not.
    averaging = ("default_hooks", "powerSGD_hook")
    hooks = getattr(ddp, "_comm_hooks", [])  # private: DDP has no public list of them
    sources = [getattr(hook, "__module__", "").rpartition(".")[2] for hook, _ in hooks]
    return ddp.process_group.size() == world_size and all(source in averaging for source in sources)


def check_shows_its_state(module: Value, *, saves_unreduced: bool = True) -> None:
    """Refuses a module whose state_dict would be saved without complaint, and not bring the training back."""
    for part in module.modules():
        if derives_from(type(part), "torch.distributed.fsdp", "FullyShardedDataParallel"):
            raise LacksData(
                "wrapped in FSDP1, whose state_dict gathers the whole model on every rank; "
                "use fully_shard, or save through ckpt.dcp"
            )
        if any(
            hasattr(parameter, "ds_tensor") for parameter in part._parameters.values()
        ):  # private: for speed
            raise LacksData(
                "partitioned by DeepSpeed's ZeRO-3, which leaves its weights empty; "
                "call the engine's save_checkpoint in a folder of a ckpt.Store"
            )
        if _hides_gradients(part, saves_unreduced):
            raise LacksData(
                "in the middle of an accumulation whose gradients only FSDP can see; "
                "make each step a whole accumulation, or leave set_requires_gradient_sync on, "
                "as Accelerate's sync_each_batch does"
            )


def fsdp_groups(module: Value) -> list[Value]:
    """Returns FSDP2's records of the parameters that it shards for this very module."""
    # private: FSDP2 has no public way to them
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    return list(getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]))


def unreduced_gradient(record: Value) -> Array | None:
    """Takes FSDP2's record of a parameter."""
    # private: FSDP2 has no public way to the gradients that it has not reduced yet
    accumulated = record.unsharded_accumulated_grad
    if accumulated is None:
        return getattr(getattr(record, "_unsharded_param", None), "grad", None)
    return accumulated


def _hides_gradients(module: Value, saves_unreduced: bool) -> bool:
    """No load could make those that are half reduced, or that tensor parallelism has split."""
    groups = fsdp_groups(module)
    held = (unreduced_gradient(record) for group in groups for record in group.fsdp_params)
    return any(getattr(group, "_partial_reduce_output", None) is not None for group in groups) or any(
        gradient is not None and (is_dtensor(gradient) or not saves_unreduced) for gradient in held
    )


def plain_class(value: Value) -> str:
    """Returns the name of its class, as it is before PyTorch wraps, shards or initializes it."""
    name = type(unwrap(value)).__name__
    return name.removeprefix("FSDP").removeprefix("Parametrized").removeprefix("Lazy")
