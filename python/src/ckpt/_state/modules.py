"""PyTorch's modules."""

from collections.abc import Iterable, Iterator

from .._arrays.lookup import derives_from
from .._arrays.torch import outline
from . import values, wrappers
from .changes import Aspect
from .module_load import ModuleLoad
from .object_kind import Filling, ObjectKind, Saving, Surveying, Writer
from .values import Node, Value, child_path
from .wrappers import plain_name, unwrap


class ModuleKind(ObjectKind):
    def owns(self, cls: type) -> bool:
        return derives_from(cls, "torch.nn", "Module")

    def survey(self, walk: Surveying, value: Value, path: str) -> None:
        modes, trainable, classes = walk.facts("training"), walk.facts("trainable"), walk.facts("class")
        for prefix, module in submodules(value, path):
            modes[prefix], classes[prefix] = module.training, wrappers.plain_class(module)
            # private: the public lists leave out those that are None, and are slow
            members: dict[Aspect, Value] = {"parameter": module._parameters, "buffer": module._buffers}
            for aspect, tensors in members.items():
                outlines = walk.facts(aspect)
                for name, tensor in tensors.items():
                    full = f"{prefix}.{name}"
                    outlines[full] = None if tensor is None else outline(tensor)
                    if tensor is not None and aspect == "parameter":
                        walk.arrays[full], trainable[full] = tensor, tensor.requires_grad

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        module, writers = unwrap(value), {}
        wrappers.check_shows_its_state(module)
        if walk.writers:
            named = (
                *module.named_parameters(remove_duplicate=False),
                *module.named_buffers(remove_duplicate=False),
            )
            writers = {plain_name(name): walk.writers.get(id(tensor), writer) for name, tensor in named}
        items = {plain_name(key): item for key, item in module.state_dict().items()}
        nodes = {
            key: walk.encode(item, child_path(path, key), writers.get(key, writer))
            for key, item in items.items()
        }
        return values.encode_container({}, nodes)

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> None:
        if values.is_mapping(node):
            ModuleLoad(walk, unwrap(value), path).plan(values.children_of(node) or {})
        else:
            walk.plan.misfit(path, "is a module here, and not in the checkpoint")

    def contents(self, value: Value) -> Iterable[Value]:
        return [*value.parameters(), *value.buffers()]

    def shared_arrays(self, value: Value, world_size: int) -> dict[int, Writer]:
        """DDP keeps parameters equal, and overwrites buffers with rank 0's before each step."""
        writers: dict[int, Writer] = {}
        for ddp in wrappers.layers(value):
            if not wrappers.is_ddp(ddp) or not wrappers.averages_over_all_ranks(ddp, world_size):
                continue
            ignored = ddp.parameters_to_ignore
            parameters = ddp.module.named_parameters()
            buffers = ddp.module.named_buffers() if ddp.broadcast_buffers else ()
            writers |= {id(tensor): Writer.ANY_RANK for name, tensor in parameters if name not in ignored}
            writers |= {id(tensor): Writer.RANK_0 for name, tensor in buffers if name not in ignored}
        return writers


def submodules(module: Value, path: str) -> Iterator[tuple[str, Value]]:
    """A wrapper comes before what it wraps, with the same path."""
    for name, part in unwrap(module).named_modules(remove_duplicate=False):
        plain = plain_name(name)
        yield f"{path}.{plain}" if plain else path, part


KIND = ModuleKind()
