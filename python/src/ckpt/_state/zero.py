"""ZeroRedundancyOptimizer. Each rank saves the state of its own parameters, with no consolidation."""

import functools
import sys
from collections.abc import Iterable

from .._arrays.lookup import derives_from
from .._arrays.view import Array, LacksData
from .families import parameters_of
from .object_kind import Filling, Saving, Writer
from .optimizer_state import by_name
from .optimizers import OptimizerKind
from .plan import Call
from .values import Node, Value, children_of


class ZeroKind(OptimizerKind):
    def owns(self, cls: type) -> bool:
        return derives_from(cls, "torch.distributed.optim", "ZeroRedundancyOptimizer")

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        if value._overlap_with_ddp:  # private: there is no public way to ask
            raise LacksData("a ZeroRedundancyOptimizer that steps inside DDP; turn overlap_with_ddp off")
        names, inner = self._describe(walk, value, path), value.optim
        own = {names.of(parameter): inner.state.get(parameter) for parameter in parameters_of(inner)}
        walk.encode_extra(own, f"{path}.state", Writer.EACH_RANK)
        groups = sys.modules["torch.optim"].Optimizer.state_dict(value) | {"state": {}}
        return walk.encode(by_name(groups, {"": value}, names), path, writer)

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> None:
        # Another order of the parameters is another deal among the ranks, so only the names count.
        arrangement = self._arrange(walk, value, path)
        if arrangement.is_regrouped:
            walk.plan.misfit(path, "gained or lost parameters during training; do the same before the load")
        stored_groups = (children_of(node) or {}).get("param_groups")
        if walk.plan.misfits or stored_groups is None:
            walk.plan.misfits += (
                [] if stored_groups else [f"{path} is an optimizer here, and not in the checkpoint"]
            )
            return
        groups = []
        for i, group_node in enumerate(stored_groups):
            settings = walk.make(group_node, f"{path}.param_groups.{i}")
            settings.pop("param_names", None)
            groups.append(
                (
                    arrangement.group_with([arrangement.parameters[n] for n in settings.pop("params")]),
                    settings,
                )
            )

        mine = set(map(id, parameters_of(value.optim)))
        wanted = {
            name: parameter for name, parameter in arrangement.parameters.items() if id(parameter) in mine
        }
        nodes = _find_entries(walk, f"{path}.state", wanted.keys())
        entries = {
            parameter: walk.make(nodes[name], f"{path}.state.{name}", parameter=parameter)
            for name, parameter in wanted.items()
            if nodes.get(name) is not None
        }
        load = functools.partial(_load, value, groups)
        walk.plan.calls.append(
            Call(path, load, entries, lambda: None, lambda _: arrangement.undo(lambda: None))
        )

    def arrays_to_come(self, value: Value) -> Iterable[Array]:
        return super().arrays_to_come(value.optim) if hasattr(value, "optim") else ()


def _find_entries(walk: Filling, path: str, names: Iterable[str]) -> dict[str, Node]:
    """Reads what other ranks saved only if the parameters were dealt in another way."""
    nodes, wanted = dict(children_of(walk.document["extras"][path]) or {}), set(names)
    for rank in range(walk.saved_world_size):
        if wanted <= nodes.keys():
            break
        nodes = (children_of(walk.document_of(rank)["extras"][path]) or {}) | nodes
    return nodes


def _load(optimizer: Value, groups: list[tuple[Value, Value]], entries: dict[Array, Value]) -> None:
    for group, settings in groups:
        group.update(settings)  # each step hands them on to the optimizer within
    optimizer.optim.state.clear()
    optimizer.optim.state.update(entries)


KIND = ZeroKind()
