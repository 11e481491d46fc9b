"""The objects that a state may hold, and what is known of how they are replicated."""

import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .values import Value, items_of

T = TypeVar("T")


@dataclass
class Replicated(Generic[T]):
    """Marks part of a state as the same on every rank. That is not checked.

    A save stores its tensors once. A load on another number of ranks gives all of them
    rank 0's, and puts a plain value in .value.
    """

    value: T


@dataclass
class Accessors:
    """How to get and set an object's state."""

    get: Callable[[], Value]
    set: Callable[[Value], object]


def _is_instance(value: Value, module: str, name: str) -> bool:
    """Imports nothing: without its module, there can be no such object."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_module(value: Value) -> bool:
    return _is_instance(value, "torch.nn", "Module")


def is_optimizer(value: Value) -> bool:
    return _is_instance(value, "torch.optim", "Optimizer")


def _is_ddp(value: Value) -> bool:
    return _is_instance(value, "torch.nn.parallel", "DistributedDataParallel")


def accessors_of(value: Value) -> Accessors | None:
    """Returns None for a value that is not an object with state."""
    if _is_instance(value, "torchdata.stateful_dataloader", "StatefulDataLoader"):
        return Accessors(value.state_dict, lambda state: _load_data_loader(value, state))
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return Accessors(value.state_dict, value.load_state_dict)
    if _is_instance(value, "torch", "Generator"):
        return Accessors(value.get_state, value.set_state)
    if _is_instance(value, "numpy.random", "RandomState"):
        return Accessors(lambda: value.get_state(legacy=False), value.set_state)
    if _is_instance(value, "numpy.random", "Generator"):
        bits = value.bit_generator
        return Accessors(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if type(value) is random.Random:
        return Accessors(value.getstate, value.setstate)
    return None


def _load_data_loader(loader: Value, state: Value) -> None:
    loader.load_state_dict(state)
    # This makes the iterator that the next iter() returns. Making it draws from torch's
    # generator, which must happen before that is restored.
    loader.state_dict()


def _wrappers(module: Value) -> Iterator[Value]:
    """Yields module and, while it is one of DDP's or torch.compile's wrappers, what it wraps."""
    yield module
    if _is_ddp(module):
        yield from _wrappers(module.module)
    elif _is_instance(module, "torch._dynamo.eval_frame", "OptimizedModule"):
        yield from _wrappers(module._orig_mod)


def unwrap(module: Value) -> Value:
    """Returns the user's own module, so that the stored names do not depend on wrappers."""
    return list(_wrappers(module))[-1]


def parameters_of(optimizer: Value) -> list[Any]:
    """Returns the parameters in the order that numbers them in the optimizer's state_dict."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def leaves(value: Value) -> Iterator[Value]:
    """Yields all that is in a state and is not a container."""
    items = items_of(value)
    if isinstance(value, Replicated):
        yield from leaves(value.value)
    elif items is None:
        yield value
    else:
        for _, item in items:
            yield from leaves(item)


def kept_equal_by_ddp(state: Value, world_size: int) -> tuple[set[int], set[int]]:
    """Returns the IDs of the parameters that DDP keeps equal on all ranks, and of the
    buffers that it overwrites with rank 0's before each step."""
    parameters: set[int] = set()
    buffers: set[int] = set()
    for leaf in leaves(state):
        for ddp in _wrappers(leaf):
            if not _is_ddp(ddp) or not _averages_over_all_ranks(ddp, world_size):
                continue
            ignored = ddp.parameters_to_ignore
            parameters.update(id(p) for name, p in ddp.module.named_parameters() if name not in ignored)
            if ddp.broadcast_buffers:
                buffers.update(id(b) for name, b in ddp.module.named_buffers() if name not in ignored)
    return parameters, buffers


def _averages_over_all_ranks(ddp: Value, world_size: int) -> bool:
    # A hook such as post-local SGD's lets the ranks drift apart. These built-in ones do not.
    hooks = [
        getattr(hook, "__module__", "").rpartition(".")[2] for hook, _ in getattr(ddp, "_comm_hooks", [])
    ]
    averaging = ("default_hooks", "powerSGD_hook")
    return ddp.process_group.size() == world_size and all(hook in averaging for hook in hooks)
