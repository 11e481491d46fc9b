"""PyTorch's modules, and the wrappers of DDP and torch.compile."""

import copy
import functools
from collections.abc import Iterable, Iterator

from .._arrays.lookup import derives_from
from .._arrays.registry import can_be_weight
from . import values
from .object_kind import Filling, ObjectKind, Saving, Writer
from .plan import Call
from .stateful import copy_state
from .values import Node, Value, child_path


class ModuleKind(ObjectKind):
    def owns(self, cls: type) -> bool:
        return derives_from(cls, "torch.nn", "Module")

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        module, writers = unwrap(value), {}
        if walk.writers:
            named = (
                *module.named_parameters(remove_duplicate=False),
                *module.named_buffers(remove_duplicate=False),
            )
            writers = {name: walk.writers.get(id(tensor), writer) for name, tensor in named}
        nodes = {
            key: walk.encode(item, child_path(path, key), writers.get(key, writer))
            for key, item in module.state_dict().items()
        }
        return values.encode_container({}, nodes)

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> None:
        if not values.is_mapping(node):
            walk.plan.misfit(path, "is a module here, and not in the checkpoint")
            return
        module = unwrap(value)
        stored, current = values.children_of(node) or {}, module.state_dict()
        new = copy.copy(current)  # with its _metadata
        walk.plan.check_keys(current, stored, path)
        for key in (key for key in current if key in stored):
            is_weight = can_be_weight(current[key]) and not key.endswith("_extra_state")
            if is_weight and values.tag_of(stored[key]) != "$pickle":
                walk.fill(current[key], stored[key], child_path(path, key))
            else:
                new[key] = walk.make(stored[key], child_path(path, key), current[key])
        extras = [key for key in current if new[key] is not current[key]]
        if extras:
            # The weights are still the old ones in this call, which finds out whether
            # the module takes the rest.
            remember = functools.partial(_with_copies_of, walk, current, extras)
            walk.plan.calls.append(Call(path, module.load_state_dict, new, remember))
        # Mostly this copies tensors onto themselves, which is free. It runs the module's hooks.
        walk.plan.last.append(functools.partial(module.load_state_dict, new))

    def contents(self, value: Value) -> Iterable[Value]:
        return [*value.parameters(), *value.buffers()]

    def shared_arrays(self, value: Value, world_size: int) -> dict[int, Writer]:
        """DDP keeps parameters equal, and overwrites buffers with rank 0's before each step."""
        writers: dict[int, Writer] = {}
        for ddp in _wrappers(value):
            if not _is_ddp(ddp) or not _averages_over_all_ranks(ddp, world_size):
                continue
            ignored = ddp.parameters_to_ignore
            parameters = ddp.module.named_parameters()
            buffers = ddp.module.named_buffers() if ddp.broadcast_buffers else ()
            writers |= {id(tensor): Writer.ANY_RANK for name, tensor in parameters if name not in ignored}
            writers |= {id(tensor): Writer.RANK_0 for name, tensor in buffers if name not in ignored}
        return writers


def _with_copies_of(walk: Filling, state: Value, keys: list[str]) -> Value:
    before = copy.copy(state)
    before.update({key: copy_state(walk, state[key]) for key in keys})
    return before


def unwrap(module: Value) -> Value:
    """Returns the user's own module, so that the stored names do not depend on wrappers."""
    return list(_wrappers(module))[-1]


def _wrappers(module: Value) -> Iterator[Value]:
    """Yields module and, while it is one of DDP's or torch.compile's wrappers, what it wraps."""
    yield module
    if _is_ddp(module):
        yield from _wrappers(module.module)
    elif derives_from(type(module), "torch._dynamo.eval_frame", "OptimizedModule"):
        yield from _wrappers(module._orig_mod)  # private: torch.compile has no public way back


def _is_ddp(module: Value) -> bool:
    return derives_from(type(module), "torch.nn.parallel", "DistributedDataParallel")


def _averages_over_all_ranks(ddp: Value, world_size: int) -> bool:
    # A hook such as post-local SGD's lets the ranks drift apart. These built-in ones do not.
    averaging = ("default_hooks", "powerSGD_hook")
    hooks = getattr(ddp, "_comm_hooks", [])  # private: DDP has no public list of them
    sources = [getattr(hook, "__module__", "").rpartition(".")[2] for hook, _ in hooks]
    return ddp.process_group.size() == world_size and all(source in averaging for source in sources)


KIND = ModuleKind()
